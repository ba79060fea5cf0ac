"""Uses that both type checkers must accept, with every lambda's arguments inferred."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, assert_type

from attrs import frozen
from returns.result import Failure, Result, Success

from examples.orders import (
    CancelOrder,
    Done,
    OrderCommand,
    OrderEvent,
    OrderPlaced,
    PaymentFailed,
    PaymentReserved,
    ReservePayment,
    ShipOrder,
    Waiting,
    cancel_unpaid,
)
from occurrent_saga import (
    END,
    NEXT,
    STAY,
    CancelTimeout,
    CommandFailed,
    Context,
    FailedNoEffect,
    FlowState,
    Issue,
    Metadata,
    Publish,
    Rate,
    Received,
    RetryAfter,
    Runner,
    Saga,
    StartTimeout,
    StartTimeoutAt,
    Succeeded,
    Timeout,
    UndoContext,
    Withdraw,
    all_of,
    any_of,
    event,
    flow,
    goto,
    on,
    saga,
    stateless,
    timeout,
    transaction,
    when,
)

WAIT, NOON = timedelta(minutes=30), datetime(2030, 1, 1, 12, tzinfo=UTC)

declared_flow = (
    flow("order-fulfillment", events=OrderEvent, commands=OrderCommand)
    .correlate_all(lambda e: assert_type(e, OrderEvent).order_id)
    .correlate(PaymentReserved | PaymentFailed, lambda e: e.order_id)
    .only_if(lambda e, metadata: assert_type(metadata, Metadata).source != e.order_id)
    .starts_on(OrderPlaced, lambda e: [ReservePayment(e.order_id, assert_type(e.amount, int))])
    .step(
        "awaiting-payment",
        on(PaymentReserved, lambda e, _: [ShipOrder(assert_type(e.order_id, str))], then=END),
        on(PaymentFailed, lambda e, _: [CancelOrder(e.order_id, e.reason)], then=NEXT),
        timeout(cancel_unpaid, after=timedelta(minutes=30), then=END),
    )
    .step(
        "every-other-form",
        on(
            PaymentReserved,
            then=goto("awaiting-payment"),
            only_if=lambda e, r: r.none(PaymentFailed),
        ),
        on(
            OrderPlaced,
            lambda e, _: [ShipOrder(""), Issue(CancelOrder("", ""), target="t")],
            then=STAY,
        ),
        when(
            all_of(
                event(PaymentFailed, 2, where=lambda e: assert_type(e.reason, str) == "no funds"),
                any_of(event(OrderPlaced), event(PaymentReserved)),
            ),
            lambda r: [ShipOrder(assert_type(r, Received).initiating(OrderPlaced).order_id)],
            then=END,
        ),
        timeout(at=lambda r: NOON, then=END),
    )
    .anytime(on(PaymentReserved | PaymentFailed, lambda e, _: [], then=END))
    .build()
)
assert_type(declared_flow, Saga[OrderEvent, FlowState, OrderCommand])

bare_flow = (
    flow("order-fulfillment")
    .correlate_all(lambda e: e.order_id)
    .starts_on(OrderPlaced, lambda e: [ReservePayment(e.order_id, assert_type(e.amount, int))])
    .step(
        "awaiting-payment",
        on(PaymentReserved, lambda e, _: [ShipOrder(assert_type(e.order_id, str))], then=END),
        on(
            PaymentFailed, lambda e, _: [ShipOrder(""), CancelOrder(e.order_id, e.reason)], then=END
        ),
        timeout(cancel_unpaid, after=timedelta(minutes=30), then=END),
    )
    .build()
)
assert_type(bare_flow, Saga[Any, FlowState, Any])

bare_core = (
    saga("order-fulfillment", state=Waiting | Done | None, initial=None)
    .correlate_all(lambda e: e.order_id)
    .starts_on(OrderPlaced)
    .evolve(OrderPlaced, lambda state, e: Waiting(e.order_id))
    .react(
        OrderPlaced,
        lambda state, e: [
            Issue(ReservePayment(e.order_id, e.amount)),
            StartTimeout("payment", timedelta(minutes=30)),
        ],
    )
    .evolve(PaymentReserved, lambda state, e: Done())
    .react(
        PaymentReserved, lambda state, e: [Issue(ShipOrder(e.order_id)), CancelTimeout("payment")]
    )
    .evolve_on_timeout("payment", lambda state, t: Done())
    .react_on_timeout(
        "payment", lambda state, t: [Issue(CancelOrder(t.saga_id, "payment timeout"))]
    )
    .is_terminal(lambda state: isinstance(state, Done))
    .build()
)
first = bare_core.start(OrderPlaced("o-1", 100))
later = bare_core.handle(first.state, Timeout("o-1", "payment"))
assert_type(bare_core.replay([OrderPlaced("o-1", 100)]), Waiting | Done | None)

declared_core = (
    saga("counter", state=int, initial=0, events=OrderEvent, commands=OrderCommand)
    .correlate_all(lambda e: e.order_id)
    .starts_on(OrderPlaced, PaymentFailed)
    .on_start(lambda n, e: [Issue(ShipOrder(e.order_id)), StartTimeoutAt("t", NOON)])
    .evolve(OrderPlaced, lambda n, e: n + e.amount)
    .evolve(PaymentFailed, lambda n, e, m: n + len(m.id), with_metadata=True)
    .react(PaymentFailed, lambda n, e, m: [Issue(CancelOrder(m.id, e.reason))], with_metadata=True)
    .react(OrderPlaced | PaymentReserved, lambda n, e: [Issue(ShipOrder(e.order_id))] if n else [])
    .react_on_timeout("t", lambda n, t: [StartTimeout(t.name, WAIT)])
    .build()
)
assert_type(declared_core.start(OrderPlaced("o-1", 1)).commands, tuple[OrderCommand, ...])


def ship_twice(e: PaymentReserved) -> Iterator[ShipOrder]:
    yield from [ShipOrder(e.order_id)] * 2


declared_stateless = (
    stateless("s", events=OrderEvent, commands=OrderCommand)
    .on(
        OrderPlaced, lambda e: ReservePayment(e.order_id, 1) if assert_type(e.amount, int) else None
    )
    .on(PaymentFailed, lambda e: [ShipOrder(""), Issue(CancelOrder(e.order_id, e.reason))])
    .on(PaymentReserved, ship_twice)
    .build()
)
bare_stateless = (
    stateless("s").on(OrderPlaced, lambda e: ShipOrder(assert_type(e.order_id, str))).build()
)


@frozen
class Order:
    amount: int


@frozen
class Invoice:
    number: str


def reserve(order: Order, context: Context) -> Result[Order, str]:
    return Success(order) if order.amount else Failure("nothing to reserve")


def release(order: Order, context: UndoContext) -> None: ...


async def bill(order: Order, context: Context) -> Result[Invoice, str]:
    return Success(Invoice(context.idempotency_key))


checkout = (
    transaction("checkout", entity=Order)
    .query("address", lambda order, context: Success(assert_type(order, Order)))
    .step("reserve", reserve, undo=release, idempotent=True, undo_idempotent=True)
    .step("charge", reserve, undo=release, when=lambda order: assert_type(order.amount, int) > 0)
    .step("bill", bill, output=Invoice, undo=lambda order, context: (order.amount, context.hints))
    .step("send", lambda it, _: Success(it), when=lambda it: assert_type(it.number, str) != "")
    .reconcile(lambda doubt: Succeeded(doubt.input) if doubt.version else FailedNoEffect())
    .build()
)


withdrawing = (
    flow("withdrawing", events=OrderEvent, commands=OrderCommand)
    .starts_on(OrderPlaced, lambda e: [Issue(ShipOrder(""), lane=e.order_id), Publish(e)])
    .step(
        "open",
        on(PaymentFailed, lambda e, _: [Withdraw(ShipOrder(e.order_id))], then=END),
        timeout(
            lambda _: [Withdraw(ReservePayment | ShipOrder), CancelOrder("", ""), Publish(Done())],
            after=WAIT,
            then=END,
        ),
    )
    .on_late(PaymentReserved, lambda e, r: [ShipOrder(assert_type(e, PaymentReserved).order_id)])
    .on_late(PaymentFailed, lambda e, r: [Publish(assert_type(r, Received).first(OrderPlaced))])
    .on_late(CommandFailed, lambda e, _: [CancelOrder("", assert_type(e.reason, str))])
    .build()
)
assert_type(withdrawing, Saga[OrderEvent, FlowState, OrderCommand])

saga("late", state=int, initial=0, commands=OrderCommand).react(
    OrderPlaced, lambda state, e: [Withdraw(ShipOrder), Publish(e), Issue(ShipOrder(""))]
).on_late(PaymentFailed, lambda state, e: [CancelOrder(str(assert_type(state, int)), e.reason)])
stateless("relay", commands=OrderCommand).on(OrderPlaced, lambda e: [Publish(e), ShipOrder("")])


def bill_politely(order: Order, context: Context) -> Result[Invoice, str] | RetryAfter:
    return RetryAfter(WAIT)


async def send_politely(invoice: Invoice, context: Context) -> Result[Invoice, str] | RetryAfter:
    return RetryAfter(WAIT)


limited = (
    transaction("limited", entity=Order)
    .step("bill", bill_politely, output=Invoice, rate=Rate(10, per=WAIT), concurrency=2)
    .query("send", send_politely, when=lambda it: assert_type(it, Invoice).number != "")
    .step("file", lambda it, _: Success(assert_type(it, Invoice)) if it else RetryAfter(WAIT))
    .build()
)


def ship(command: ShipOrder, context: Context) -> None: ...


def other(command: ReservePayment | CancelOrder, context: Context) -> None: ...


runner = Runner(
    [declared_flow, declared_core, declared_stateless, checkout],
    handlers={ShipOrder: ship, ReservePayment | CancelOrder: other},
)
assert_type(runner.begin(checkout, Order(1)), str)


def questions(received: Received) -> None:
    assert_type(received.initiating(OrderPlaced), OrderPlaced)
    assert_type(received.first(PaymentFailed), PaymentFailed | None)
    assert_type(received.all(PaymentFailed), tuple[PaymentFailed, ...])
    assert_type(received.count(PaymentFailed | PaymentReserved), int)
