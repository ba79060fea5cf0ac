"""Both type checkers must report each marked line, and no other."""

from datetime import timedelta

from returns.result import Result, Success

from examples.orders import (
    Done,
    OrderCommand,
    OrderEvent,
    OrderPlaced,
    PaymentFailed,
    PaymentReserved,
    ShipOrder,
    Waiting,
    by_core,
)
from occurrent_saga import (
    END,
    Context,
    Issue,
    Received,
    RetryAfter,
    StartTimeout,
    event,
    flow,
    on,
    saga,
    stateless,
    timeout,
    transaction,
    when,
)

WAIT, SHIP, FOREIGN = timedelta(minutes=30), ShipOrder("o-1"), Done()

steps = flow("f", events=OrderEvent, commands=OrderCommand)
steps.correlate_all(lambda e: e.amount)  # wrong
steps.correlate(OrderPlaced, lambda e: e.amount / 2)  # wrong
steps.only_if(lambda e, metadata: metadata.tenant)  # wrong
steps.starts_on(OrderPlaced, lambda e: [ShipOrder(e.reason)])  # wrong
steps.starts_on(OrderPlaced, lambda e: [FOREIGN])  # wrong
steps.step("s", on(PaymentReserved, lambda e, _: [ShipOrder(e.reason)], then=END))  # wrong
steps.step("s", on(PaymentReserved, lambda e, _: [FOREIGN], then=END))  # wrong
steps.step("s", on(PaymentReserved, lambda e, _: SHIP, then=END))  # wrong
steps.step("s", on(PaymentReserved, lambda e, _: None, then=END))  # wrong
steps.step("s", on(PaymentReserved, lambda e: [SHIP], then=END))  # wrong
steps.step("s", on(PaymentReserved, then="next"))  # wrong
steps.step("s", on(Done, then=END))  # wrong
steps.step("s", when(event(OrderPlaced, where=lambda e: e.reason), then=END))  # wrong
steps.step("s", when(event(OrderPlaced), lambda _: [FOREIGN], then=END))  # wrong
steps.step("s", when(OrderPlaced, then=END))  # wrong
steps.step("s", timeout(lambda _: [FOREIGN], after=WAIT, then=END))  # wrong
steps.step("s", timeout(after=30, then=END))  # wrong
steps.on_late(PaymentReserved, lambda e, _: [ShipOrder(e.reason)])  # wrong
steps.on_late(PaymentReserved, lambda e, _: [FOREIGN])  # wrong
steps.on_late(PaymentReserved, lambda e, _: [StartTimeout("t", WAIT)])  # wrong
steps.on_late(PaymentReserved, lambda e: [SHIP])  # wrong
steps.starts_on(OrderPlaced, lambda e: [Issue(SHIP, lane=e.amount)])  # wrong
steps.anytime(timeout(after=WAIT, then=END))  # wrong
flow("f").step("s", on(PaymentReserved, lambda e, _: [e.reason], then=END))  # wrong
flow("f").step("s", on(PaymentReserved, lambda e, _: SHIP, then=END))  # wrong

core = saga("c", state=Waiting | None, events=OrderEvent, commands=OrderCommand)
core.starts_on(Done)  # wrong
core.evolve(OrderPlaced, lambda state, e: Done())  # wrong
core.evolve(OrderPlaced, lambda state, e: Waiting(state.order_id))  # wrong
core.evolve(OrderPlaced, lambda state, e, metadata: state)  # wrong
core.react(OrderPlaced, lambda state, e: [SHIP])  # wrong
core.react(OrderPlaced, lambda state, e: [Issue(FOREIGN)])  # wrong
core.react(OrderPlaced, lambda state, e: [Issue(ShipOrder(e.reason))])  # wrong
core.react_on_timeout("t", lambda state, t: StartTimeout("t", WAIT))  # wrong
saga("c", state=int, initial=0).react(OrderPlaced, lambda state, e: [SHIP])  # wrong
core.evolve_on_timeout("t", lambda state, t: Waiting(t.order_id))  # wrong
core.evolve(OrderPlaced, lambda state, e, m: Waiting(m.tenant), with_metadata=True)  # wrong
core.on_late(OrderPlaced, lambda state, e: [ShipOrder(state.order_id)])  # wrong
core.on_late(OrderPlaced, lambda state, e: [FOREIGN])  # wrong
by_core.start(FOREIGN)  # wrong
by_core.handle("waiting", PaymentReserved("o-1"))  # wrong

mapper = stateless("s", commands=OrderCommand)
mapper.on(OrderPlaced, lambda e: ShipOrder(e.reason))  # wrong
mapper.on(OrderPlaced, lambda e: FOREIGN)  # wrong
mapper.on(OrderPlaced, lambda e: {SHIP})  # wrong


def finish(waiting: Waiting, context: Context) -> Result[Done, str]:
    return Success(Done())


run = transaction("t", entity=Waiting)
run.step("a", lambda waiting, _: waiting)  # wrong
run.step("a", finish, when=lambda waiting: waiting.amount > 0)  # wrong
run.step("a", finish, undo=lambda waiting, context: context.nothing)  # wrong
run.step("a", finish, output=Done).step("b", finish)  # wrong
run.step("a", lambda waiting, _: RetryAfter(30))  # wrong
run.step("a", finish, rate=10)  # wrong
run.reconcile(lambda doubt: True)  # wrong


def reason(received: Received) -> str:
    return received.last(PaymentFailed).reason  # wrong
