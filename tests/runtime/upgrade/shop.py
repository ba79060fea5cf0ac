"""The program that both releases run. It uses only names that both of them have."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta
from threading import Event

from attrs import evolve, frozen
from returns.result import Failure, Success

from occurrent_saga import (
    END,
    NEXT,
    Admin,
    FailedNoEffect,
    Handler,
    Reader,
    Reply,
    Retry,
    Runner,
    Status,
    Succeeded,
    Unresolved,
    all_of,
    event,
    flow,
    on,
    stateless,
    timeout,
    transaction,
    when,
)
from tests.runtime.support import DAY, HOUR, MINUTE, Do, Opened, Told, drain, puppet

NOW = datetime(2030, 1, 1, tzinfo=UTC)
"""When the old release stopped."""


@frozen
class Placed:
    key: str


@frozen
class Paid:
    key: str


@frozen
class Approved:
    key: str


@frozen
class Shipped:
    key: str


@frozen
class Invoiced:
    key: str


@frozen
class Settled:
    key: str


@frozen
class SignedUp:
    key: str


@frozen
class Pay:
    """Its handler is `once`."""

    key: str
    what: str = "pay"


@frozen
class Basket:
    key: str
    done: tuple[str, ...] = ()


def send(*names):
    return lambda event, *_: [Do(event.key, name) for name in names]


def send_for(start, *names):
    return lambda received: [Do(received.initiating(start).key, name) for name in names]


def billing(version, step):
    return (
        flow("billing", version=version)
        .correlate_all(lambda event: event.key)
        .starts_on(Invoiced, send("draft", "print", "post"))
        .step(
            step,
            on(Settled, send("thank"), then=END),
            timeout(send_for(Invoiced, "remind"), after=2 * DAY, then=END),
        )
        .build()
    )


class Shop:
    """While it `is_broken`, the instances that are named for a fault meet that fault."""

    def __init__(self, *, is_broken=False):
        self.is_broken = is_broken
        self.calls = defaultdict(list)
        self.script = {}
        """What a call does first, by its instance's key and its name."""
        self.hanging = Event()

    def hang(self):
        self.hanging.set()
        Event().wait()

    def call(self, key, what, context):
        self.calls[key].append([what, context.idempotency_key, context.attempt])
        self.script.get((key, what), lambda: None)()

    def handle(self, command, context):
        self.call(command.key, command.what, context)
        return Reply(Shipped(command.key)) if command.what == "ship" else None

    def step(self, what):
        def call(basket, context):
            self.call(basket.key, what, context)
            if what == "deliver" and "undo" in basket.key:
                return Failure("no such address")
            return Success(evolve(basket, done=(*basket.done, what)))

        return call

    def ask(self, doubt):
        if self.is_broken:
            return Unresolved()
        self.calls[doubt.input.key].append([f"ask:{doubt.step}", doubt.idempotency_key, 1])
        return FailedNoEffect() if "no-effect" in doubt.input.key else Succeeded()

    def correlate(self, event):
        if self.is_broken and event.key == "unrouted":
            raise KeyError(event.key)
        return event.key

    def transaction(self, name):
        safe = {"idempotent": True, "undo_idempotent": True}
        return (
            transaction(name, entity=Basket)
            .step("hold", self.step("hold"), undo=self.step("free"), **safe)
            .step("charge", self.step("charge"), undo=self.step("refund"))
            .step("deliver", self.step("deliver"), idempotent=True)
        )

    def sagas(self):
        order = (
            flow("order")
            .correlate_all(self.correlate)
            .starts_on(Placed, send("reserve", "bill", "notify"))
            .step(
                "open",
                when(all_of(event(Paid, 2), event(Approved)), send_for(Placed, "ship"), then=NEXT),
                timeout(send_for(Placed, "cancel"), after=DAY, then=END),
            )
            .step("shipping", on(Shipped, send("close"), then=END))
            .build()
        )
        return [
            order,
            puppet(poison={"poison"} if self.is_broken else ()).build(),
            stateless("welcome")
            .on(SignedUp, lambda it: [Do(it.key, "greet"), Pay(it.key)])
            .build(),
            self.transaction("checkout").reconcile(self.ask).build(),
            self.transaction("transfer").build(),
            billing(1, "open"),
            billing(2, "awaiting-payment"),
        ]

    def handlers(self):
        return {Do: self.handle, Pay: Handler(self.handle, once=True)}

    def runner(self, store, clock, sagas=None, **options):
        retry = Retry(attempts=3, first=MINUTE)
        sagas = sagas or self.sagas()
        return Runner(
            sagas, handlers=self.handlers(), store=store, clock=clock, retry=retry, **options
        )


def finish(runner, clock):
    """What happens after the stop, once the faults have been mended."""
    admin = Admin(runner, actor="ops")
    clock.advance(10 * MINUTE)
    events = [
        Approved("half-met"),
        Paid("half-met"),
        Settled("migrated"),
        Told("core", send=("second",)),
        Told("parked-input", send=("later",), end=True),
    ]
    for number, each in enumerate(events):
        runner.publish(each, id=f"after-{number}")
    runner.publish(Opened("early", send=("start",)), id="early-start", time=NOW - HOUR)
    runner.publish(Opened("stale", send=("start",), end=True), id="stale-start", time=NOW)
    runner.run_pending()
    for parked in list(runner.instances(status=Status.PARKED)):
        if parked.saga == "transfer":
            admin.resolve("transfer", parked.id, Succeeded(), at_version=parked.version).unwrap()
        elif parked.saga == "welcome":
            admin.skip("welcome", parked.id).unwrap()
        elif parked.saga != "checkout":
            admin.retry(parked.saga, parked.id).unwrap()
    drain(runner, clock)
    runner.publish(Told("core", end=True), id="last")


def plain(value):
    """As JSON data, so that two releases' answers can be compared."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, datetime | timedelta | Status):
        return str(value)
    return value


def look(store, clock):
    """What a reader with no definitions sees."""
    reader = Reader(store, clock=clock)
    fields = "status state step version waiting unsent attempts retry_at saga_version reason"
    instances = {}
    for each in reader.instances():
        instances[f"{each.saga}/{each.id}"] = {
            **{name: getattr(each, name) for name in fields.split()},
            "timers": dict(each.timers),
            "troubles": [[it.side, it.subject, it.error, it.traceback] for it in each.troubles],
            "timeline": [
                [
                    record.kind,
                    record.at,
                    record.metadata and record.metadata.id,
                    record.input if isinstance(record.input, dict) else None,
                    record.commands,
                    record.step,
                    record.attempt,
                    record.trouble and record.trouble.error,
                    record.audit and record.audit.action,
                ]
                for record in reader.timeline(each.saga, each.id)
            ],
        }
    stats = reader.stats()
    return plain(
        {
            "instances": instances,
            "events": [[it.source, it.id, it.time, it.event] for it in reader.events()],
            "tallies": [[it.saga, it.status, it.step, it.count] for it in stats.tallies],
            "overdue": dict(stats.overdue),
            "backlog": dict(stats.backlog),
        }
    )


def ends(runner):
    return {
        f"{it.saga}/{it.id}": [it.status.value, it.step, it.unsent, it.waiting]
        for it in runner.instances()
    }
