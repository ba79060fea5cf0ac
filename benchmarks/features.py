"""Each feature at two sizes on both stores, beside a plain order. Each function gives seconds."""

from collections.abc import Sequence
from datetime import timedelta
from statistics import median
from typing import Any

from returns.result import Success
from sqlalchemy import MetaData, create_engine
from sqlalchemy.orm import Session

from examples import orders
from examples.orders import (
    PATIENCE,
    OrderCommand,
    OrderPlaced,
    PaymentFailed,
    PaymentReserved,
    ReservePayment,
    ShipOrder,
)
from occurrent_saga import (
    END,
    Admin,
    Issue,
    ManualClock,
    Publish,
    RetryAfter,
    Runner,
    StartTimeout,
    Status,
    Withdraw,
    call,
    flow,
    on,
    saga,
    transaction,
)
from occurrent_saga.integrations.sqlalchemy import Outbox

from .ours import calls, count, new_ids
from .places import place, store_at
from .tools import timed

SIZES = 1000, 10_000
WINDOW = 1000


class Trial:
    """A new store, and `n` orders' events to publish to it."""

    def __init__(self, kind: str, where: str, n: int) -> None:
        self.kind = kind
        self.where = where
        self.n = n
        self.ids = new_ids(n)
        self.placed = [OrderPlaced(id, 100) for id in self.ids]
        self.paid = [PaymentReserved(id) for id in self.ids]
        self.clock = ManualClock()

    def runner(self, *sagas: Any, **options: Any) -> Runner:
        options = {"handlers": {OrderCommand: count}, "clock": self.clock, **options}
        return Runner(sagas, store=store_at(self.kind, self.where), **options)

    def play(self, runner: Runner, *script: Sequence[object] | timedelta) -> float:
        """Publish each list of events, or let each time pass, and do the work that follows."""

        def work() -> None:
            while (wake := runner.run_pending()) and wake <= self.clock.now():
                pass

        def play() -> None:
            for step in script:
                if isinstance(step, timedelta):
                    self.clock.advance(step)
                    work()
                else:
                    for first in range(0, len(step), WINDOW):
                        runner.publish_all(step[first : first + WINDOW])
                        work()

        return timed(play)

    def check(self, runner: Runner, sagas: int = 1, **calls_each: int) -> None:
        """Each saga has completed all its instances, and each order made these calls."""
        tallies = [(tally.status, tally.count) for tally in runner.stats().tallies]
        assert tallies == [(Status.COMPLETED, self.n)] * sagas, tallies
        assert calls == {name: each * self.n for name, each in calls_each.items()}, calls
        calls.clear()


def by_order(name: str) -> Any:
    return flow(name).correlate_all(lambda e: e.order_id)


def reserve(e: OrderPlaced) -> list[ReservePayment]:
    return [ReservePayment(e.order_id, e.amount)]


def ship(e: Any, _: object) -> list[ShipOrder]:
    return [ShipOrder(e.order_id)]


def plain(trial: Trial) -> float:
    with trial.runner(orders.by_flow) as runner:
        seconds = trial.play(runner, trial.placed, trial.paid)
        trial.check(runner, ReservePayment=1, ShipOrder=1)
    return seconds


def lanes(trial: Trial) -> float:
    def both(e: OrderPlaced) -> list[Issue]:
        return [Issue(*reserve(e), lane="bank"), Issue(ShipOrder(e.order_id), lane="post")]

    order = by_order("order").starts_on(OrderPlaced, both)
    with trial.runner(order.step("paying", on(PaymentReserved, then=END)).build()) as runner:
        seconds = trial.play(runner, trial.placed, trial.paid)
        trial.check(runner, ReservePayment=1, ShipOrder=1)
    return seconds


def withdraw(trial: Trial) -> float:
    """The bank puts off each request, so that it is still unsent when the order is given up."""
    give_up = on(PaymentFailed, lambda *_: [Withdraw(ReservePayment)], then=END)
    order = by_order("order").starts_on(OrderPlaced, reserve).step("paying", give_up).build()
    failed = [PaymentFailed(id, "abandoned") for id in trial.ids]
    handlers = {ReservePayment: lambda *given: count(*given) or RetryAfter(PATIENCE)}
    with trial.runner(order, handlers=handlers) as runner:
        seconds = trial.play(runner, trial.placed, failed, PATIENCE)
        trial.check(runner, ReservePayment=1)
    return seconds


def publish(trial: Trial) -> float:
    tell = on(PaymentReserved, lambda e, _: [Publish(ShipOrder(e.order_id))], then=END)
    order = by_order("order").starts_on(OrderPlaced, reserve).step("paying", tell).build()
    parcel = by_order("parcel").starts_on(OrderPlaced).step("held", on(ShipOrder, ship, then=END))
    with trial.runner(order, parcel.build()) as runner:
        seconds = trial.play(runner, trial.placed, trial.paid)
        trial.check(runner, sagas=2, ReservePayment=1, ShipOrder=1)
    return seconds


def retry_after(trial: Trial) -> float:
    pause = timedelta(seconds=1)
    opens = trial.clock.now() + pause

    def handle(command: object, context: object) -> RetryAfter | None:
        count(command, context)
        return RetryAfter(pause) if trial.clock.now() < opens else None

    with trial.runner(orders.by_flow, handlers={OrderCommand: handle}) as runner:
        seconds = trial.play(runner, trial.placed, pause, trial.paid)
        trial.check(runner, ReservePayment=2, ShipOrder=1)
    return seconds


def on_late(trial: Trial) -> float:
    with trial.runner(orders.by_flow) as runner:
        seconds = trial.play(runner, trial.placed, PATIENCE, trial.paid)
        trial.check(runner, ReservePayment=1, CancelOrder=1, RefundPayment=1)
    return seconds


def restartable(trial: Trial) -> float:
    order = by_order("order").restartable().starts_on(OrderPlaced, reserve)
    with trial.runner(order.step("paying", on(PaymentReserved, ship, then=END)).build()) as runner:
        trial.play(runner, trial.placed, trial.paid)
        seconds = trial.play(runner, trial.placed, trial.paid)
        trial.check(runner, ReservePayment=2, ShipOrder=2)
    return seconds


def reject(trial: Trial) -> float:
    order = (
        by_order("order")
        .starts_on(OrderPlaced, reserve)
        .reject(PaymentFailed, lambda *_: "It is too late to give up.")
        .step("paying", on(PaymentReserved, ship, then=END), on(PaymentFailed, then=END))
        .build()
    )
    failed = [PaymentFailed(id, "abandoned") for id in trial.ids]
    with trial.runner(order) as runner:
        seconds = trial.play(runner, trial.placed, failed, trial.paid)
        trial.check(runner, ReservePayment=1, ShipOrder=1)
    return seconds


def keyed_timers(trial: Trial) -> float:
    instalments = (
        saga("instalments", state=int, initial=0)
        .correlate_all(lambda e: e.order_id)
        .starts_on(OrderPlaced)
        .on_start(lambda *_: [StartTimeout("due", key * PATIENCE, key=key) for key in (1, 2)])
        .evolve_on_timeout("due", lambda _, timer: timer.key)
        .react_on_timeout("due", lambda _, timer: [Issue(ReservePayment(timer.saga_id, 50))])
        .is_terminal(lambda asked: asked == 2)
        .build()
    )
    with trial.runner(instalments) as runner:
        seconds = trial.play(runner, trial.placed, PATIENCE, PATIENCE)
        trial.check(runner, ReservePayment=2)
    return seconds


def book(id: str, _: object) -> Success[str]:
    calls["book"] += 1
    return Success(id)


def parallel(trial: Trial) -> float:
    both = [call(name, book, idempotent=True) for name in ("hotel", "car")]
    trip = transaction("trip", entity=str).parallel("stay", *both).build()
    with trial.runner(trip) as runner:
        seconds = timed(runner.begin_all, trip, trial.ids) + trial.play(runner, timedelta(0))
        trial.check(runner, book=2)
    return seconds


def wait_for(trial: Trial) -> float:
    trip = (
        transaction("trip", entity=str)
        .query("ask", book)
        .wait_for(
            "answer", PaymentReserved, by=lambda e: e.order_id, key=lambda id: id, within=PATIENCE
        )
        .query("confirm", book)
        .build()
    )
    with trial.runner(trip) as runner:
        seconds = timed(runner.begin_all, trip, trial.ids)
        seconds += trial.play(runner, timedelta(0), trial.paid)
        trial.check(runner, book=2)
    return seconds


def without_definitions(trial: Trial) -> float:
    with trial.runner(orders.by_flow) as worker, trial.runner(dispatch=False) as web:
        seconds = 0.0
        for events in trial.placed, trial.paid:
            seconds += timed(web.publish_all, events)
            assert worker.stats().waiting == {orders.by_flow.name: trial.n}
            seconds += trial.play(worker, timedelta(0))
        trial.check(worker, ReservePayment=1, ShipOrder=1)
    return seconds


def _through_outbox(trial: Trial) -> tuple[float, float]:
    """Seconds to publish, all in one transaction of a database like the store's, and to drain."""
    metadata = MetaData()
    outbox = Outbox(metadata, clock=trial.clock)

    def publish_all() -> None:
        with Session(engine) as session, session.begin():
            for event in trial.placed:
                outbox.publish(session, event)

    with place(trial.kind) as where, trial.runner(orders.by_flow) as runner:
        url = f"sqlite:///{where}"
        if trial.kind == "postgres":
            url = f"postgresql+psycopg://{where.partition('://')[2]}"
        engine = create_engine(url)
        metadata.create_all(engine)
        seconds = timed(publish_all), timed(outbox.drain, engine, runner)
        assert outbox.drain(engine, runner) == 0
        engine.dispose()
        trial.play(runner, trial.paid)
        trial.check(runner, ReservePayment=1, ShipOrder=1)
    return seconds


def erase(trial: Trial) -> float:
    plain(trial)
    with trial.runner(orders.by_flow) as runner:
        admin = Admin(runner, actor="benchmark")
        seconds = median(timed(admin.erase, orders.by_flow.name, id) for id in trial.ids[:5])
        assert [tally.count for tally in runner.stats().tallies] == [trial.n - 5]
    return seconds


FEATURES = {
    "A plain order: two events and two commands": plain,
    "An order with its commands in two lanes": lanes,
    "An order that `Withdraw`s its command": withdraw,
    "An order that ships by a `Publish` to a second saga": publish,
    "An order whose first call answers `RetryAfter`": retry_after,
    "An order that times out, and is refunded `on_late`": on_late,
    "The second run of a `restartable` order": restartable,
    "An order that `reject`s a third event": reject,
    "Two keyed timers, with a command for each": keyed_timers,
    "A transaction of two `parallel` calls": parallel,
    "A transaction with a `wait_for` between two calls": wait_for,
    "An order from a publisher without definitions": without_definitions,
    "One event's `publish` to the SQLAlchemy outbox": lambda trial: _through_outbox(trial)[0],
    "One event's `drain` from the SQLAlchemy outbox": lambda trial: _through_outbox(trial)[1],
}


def _seconds(feature: Any, kind: str, n: int) -> float:
    with place(kind) as where:
        return feature(Trial(kind, where, n))


def _row(feature: Any, figure: Any, unit: str) -> str:
    return "; ".join(
        " / ".join(f"{figure(n, _seconds(feature, kind, n)):,.0f}" for n in SIZES)
        + f" {unit} on {name}"
        for kind, name in (("sqlite", "SQLite"), ("postgres", "PostgreSQL"))
    )


def features() -> dict[str, str]:
    sizes = " / ".join(f"{n:,}" for n in SIZES)
    rows = {
        f"{name}, {sizes} times": _row(feature, lambda n, seconds: n / seconds, "a second")
        for name, feature in FEATURES.items()
    }
    rows[f"`Admin.erase`, among {sizes} orders"] = _row(erase, lambda _, s: s * 1000, "ms")
    return rows
