"""The order example against a model of its gateway, under any outage, crash and timing.

Every order must end paid and shipped, or cancelled with no money kept.
"""

from datetime import timedelta
from enum import Enum, auto

import pytest
from attrs import define, evolve, field, frozen
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from examples.orders import (
    PATIENCE,
    CancelOrder,
    OpenTicket,
    OrderCommand,
    OrderPlaced,
    PaymentFailed,
    PaymentReserved,
    RefundPayment,
    ReservePayment,
    ShipOrder,
    by_core,
    by_flow,
    help_desk,
)
from occurrent_saga import (
    END,
    Admin,
    CommandFailed,
    Handler,
    ManualClock,
    MemoryStore,
    Reply,
    Retry,
    RetryAfter,
    Runner,
    Status,
    flow,
    on,
    timeout,
)
from tests.runtime.support import HOUR, MINUTE, SECOND

SAGA = "order-fulfillment"
ORDER = "o-1"
PRICE = 100


class Fate(Enum):
    """What becomes of one call."""

    ANSWERED = auto()
    UNREACHABLE = auto()
    ANSWER_LOST = auto()
    BUSY = auto()
    CRASH_BEFORE = auto()
    CRASH_AFTER = auto()
    """The receiver acts, and the process dies before the outcome is stored."""
    LANDS_LATER = auto()
    """The caller gives up, and the receiver acts some time afterwards."""


@frozen
class Call:
    fate: Fate = Fate.ANSWERED
    takes: timedelta = timedelta(0)
    """While it runs, another process fires the timers that fall due."""


@frozen
class Plan:
    calls: list[Call]
    """Once these are used up, every call is answered."""
    pauses: list[timedelta]
    """Between the first looks for work."""
    outage: timedelta
    """How long the gateway is down at first."""
    declines: bool
    webhook_after: timedelta | None
    """When the gateway reports a charge by itself. It always reports one that lands later."""
    attempts: int


durations = st.one_of(
    st.sampled_from([0 * SECOND, SECOND, PATIENCE - SECOND, PATIENCE, PATIENCE + SECOND, 5 * HOUR]),
    st.integers(0, 90).map(lambda minutes: minutes * MINUTE),
)
plans = st.builds(
    Plan,
    calls=st.lists(st.builds(Call, st.sampled_from(Fate), durations), max_size=8),
    pauses=st.lists(durations, max_size=5),
    outage=durations,
    declines=st.sampled_from([False, False, False, True]),
    webhook_after=st.none() | durations,
    attempts=st.sampled_from([70, 3, 2]),
)


class Crash(BaseException):
    pass


class Connection:
    """One process's way to the store. Nothing gets through once that process has died."""

    def __init__(self, store):
        self.store = store
        self.workers = []
        self.is_dead = False

    def __getattr__(self, name):
        def call(*args, **options):
            if self.is_dead:
                raise Crash
            result = getattr(self.store, name)(*args, **options)
            if name == "join":
                self.workers.append(result)
            return result

        return call

    def die(self):
        self.is_dead = True
        for worker in self.workers:
            self.store.leave(worker)
        raise Crash


@define
class Outside:
    """The gateway, which charges once for each key, and the warehouse."""

    charged_keys: set[str] = field(factory=set)
    money: int = 0
    shipped: bool = False
    cancelled: bool = False

    @property
    def is_right(self):
        return (self.money, self.shipped, self.cancelled) in [
            (PRICE, True, False),
            (0, False, True),
        ]


class Shop:
    def __init__(self, saga, plan):
        self.saga = saga
        self.plan = plan
        self.calls = list(plan.calls)
        self.outside = Outside()
        self.clock = ManualClock()
        self.gateway_up_at = self.clock.now() + plan.outage
        self.store = MemoryStore()
        self.later = []
        self.web = Runner([saga], store=self.store, clock=self.clock, dispatch=False)
        self.start_worker()

    def start_worker(self):
        self.connection = Connection(self.store)
        retry = Retry(attempts=self.plan.attempts, first=10 * MINUTE)
        handlers = {OrderCommand: Handler(self.handle, retry=retry), OpenTicket: self.ship_by_hand}
        self.worker = Runner(
            [self.saga, help_desk], handlers=handlers, store=self.connection, clock=self.clock
        )

    def handle(self, command, context):
        call = self.calls.pop(0) if self.calls else Call()
        key = context.idempotency_key
        if call.fate is Fate.CRASH_BEFORE:
            self.connection.die()
        self.pass_time(call.takes)
        is_for_gateway = isinstance(command, ReservePayment | RefundPayment)
        if call.fate is Fate.UNREACHABLE or (
            is_for_gateway and self.clock.now() < self.gateway_up_at
        ):
            raise ConnectionError
        if call.fate is Fate.BUSY:
            return RetryAfter(7 * MINUTE)
        if call.fate is Fate.LANDS_LATER:
            self.after(call.takes + MINUTE, lambda: self.act(command, key, must_report=True))
            raise TimeoutError
        answer = self.act(command, key)
        if call.fate is Fate.CRASH_AFTER:
            self.connection.die()
        if call.fate is Fate.ANSWER_LOST:
            raise TimeoutError
        return answer

    def ship_by_hand(self, ticket, context):
        """No receiver here refuses a command, so staff only hear of a shipment out of attempts."""
        assert ticket.problem.startswith("ShipOrder")
        self.outside.shipped = True

    def act(self, command, key, must_report=False):
        outside = self.outside
        match command:
            case ReservePayment() if self.plan.declines:
                return Reply(PaymentFailed(ORDER, "no funds"))
            case ReservePayment():
                if key not in outside.charged_keys:
                    outside.charged_keys.add(key)
                    outside.money += command.amount
                    if must_report or self.plan.webhook_after is not None:
                        delay = self.plan.webhook_after or timedelta(0)
                        self.after(delay, lambda: self.web.publish(PaymentReserved(ORDER)))
                return Reply(PaymentReserved(ORDER))
            case RefundPayment():
                outside.money = 0
            case CancelOrder():
                outside.cancelled = True
            case ShipOrder():
                outside.shipped = True
        return None

    def after(self, delay, action):
        self.later.append((self.clock.now() + delay, action))
        self.later.sort(key=lambda pair: pair[0])

    def pass_time(self, duration):
        until = self.clock.now() + duration
        while self.later and self.later[0][0] <= until:
            moment, action = self.later.pop(0)
            self.clock.set(moment)
            action()
        self.clock.set(until)
        # A repeated start changes nothing, but fires the timers that are due before it.
        if duration and self.instance().timers:
            self.web.publish(OrderPlaced(ORDER, PRICE))

    def instance(self):
        return self.web.instance(SAGA, ORDER)

    def work(self):
        """Gives the time at which there is more to do."""
        try:
            return self.worker.run_pending()
        except Crash:
            self.start_worker()
            return self.clock.now()

    def play(self):
        self.web.publish(OrderPlaced(ORDER, PRICE))
        pauses = list(self.plan.pauses)
        for _ in range(500):
            wake = self.work()
            if pauses:
                self.pass_time(pauses.pop(0))
            elif self.instance().status is Status.PARKED:
                Admin(self.web, actor="on-call").retry(SAGA, ORDER).unwrap()
            elif moments := [moment for moment, _ in self.later] + ([wake] if wake else []):
                self.pass_time(max(min(moments) - self.clock.now(), timedelta(0)))
            else:
                assert self.instance().status is Status.COMPLETED
                assert not self.instance().unsent
                assert not list(self.web.instances(status=Status.PARKED))
                return self.outside
        raise AssertionError(f"The order never came to rest: {self.instance()}")


@pytest.mark.parametrize("saga", [by_flow, by_core], ids=["flow", "core"])
@given(plan=plans)
def test_an_order_ends_paid_and_shipped_or_cancelled_with_no_money_kept(saga, plan):
    outside = Shop(saga, plan).play()
    assert outside.is_right, outside


careless = (
    flow(SAGA, commands=OrderCommand)
    .correlate_all(lambda e: e.order_id)
    .starts_on(OrderPlaced, lambda e: [ReservePayment(ORDER, e.amount)])
    .step(
        "awaiting-payment",
        on(PaymentReserved, lambda *_: [ShipOrder(ORDER)], then=END),
        on(PaymentFailed, lambda e, _: [CancelOrder(ORDER, e.reason)], then=END),
        timeout(lambda _: [CancelOrder(ORDER, "payment timeout")], after=PATIENCE, then=END),
    )
    .build()
)
FLAWED = {
    "no withdrawal and no refund": careless,
    "no refund of a late payment": evolve(
        by_flow, late=evolve(by_flow.late, types=(CommandFailed,))
    ),
    "no refund of a payment in doubt": evolve(
        by_flow, late=evolve(by_flow.late, types=(PaymentReserved,))
    ),
}


@pytest.mark.parametrize("flaw", FLAWED)
def test_the_model_catches_a_saga_that_keeps_the_money_of_a_cancelled_order(flaw):
    def keeps_money(plan):
        outside = Shop(FLAWED[flaw], plan).play()
        return outside.cancelled and outside.money

    find(plans, keeps_money, settings=settings(max_examples=2000, phases=[Phase.generate]))
