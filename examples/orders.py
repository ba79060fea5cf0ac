"""Order fulfillment: cancel the order unless it is paid within 30 minutes. Written both ways.

Every order ends paid and shipped, or cancelled with no money kept, even if the gateway is down or
answers late. That rests on the receivers: the gateway charges once for each idempotency key,
and cancelling or refunding the same order twice does no harm. A slow charge can land after its
refund, so the gateway must also refuse to charge a refunded order, or report every charge as a
`PaymentReserved`. What the saga cannot safely repeat goes to the help desk, so run that saga too. A
charge that fails for good before the deadline parks its order for an operator.
"""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from attrs import frozen

from occurrent_saga import (
    END,
    CancelTimeout,
    CommandFailed,
    Context,
    Effect,
    Issue,
    ManualClock,
    Publish,
    Received,
    Runner,
    Saga,
    SqliteStore,
    StartTimeout,
    Timeout,
    Withdraw,
    flow,
    on,
    saga,
    stateless,
    timeout,
)


@frozen
class OrderPlaced:
    order_id: str
    amount: int


@frozen
class PaymentReserved:
    order_id: str


@frozen
class PaymentFailed:
    order_id: str
    reason: str


@frozen
class ReservePayment:
    order_id: str
    amount: int


@frozen
class ShipOrder:
    order_id: str


@frozen
class CancelOrder:
    order_id: str
    reason: str


@frozen
class RefundPayment(CancelOrder):
    """Cancel an order that may have been charged: give back whatever the gateway took for it."""


@frozen
class StaffNeeded:
    order_id: str
    problem: str


@frozen
class OpenTicket:
    order_id: str
    problem: str


OrderEvent = OrderPlaced | PaymentReserved | PaymentFailed
OrderCommand = ReservePayment | ShipOrder | CancelOrder | RefundPayment
PATIENCE = timedelta(minutes=30)


def cancel_unpaid(received: Received) -> list[Withdraw | CancelOrder]:
    order_id = received.initiating(OrderPlaced).order_id
    return [Withdraw(ReservePayment), CancelOrder(order_id, "payment timeout")]


def refund_late_payment(e: PaymentReserved, received: Received) -> list[RefundPayment]:
    """A second report of the payment needs nothing: the first one was shipped or refunded."""
    is_repeat = received.count(PaymentReserved) > 1
    return [] if is_repeat else [RefundPayment(e.order_id, "paid too late")]


def recover(failure: CommandFailed, payment_seen: bool) -> list[OrderCommand | Publish]:
    """Answer a command that was withdrawn in doubt, was refused, or ran out of attempts."""
    command = failure.command
    if isinstance(command, ReservePayment):
        is_settled = failure.certain or payment_seen
        return [] if is_settled else [RefundPayment(command.order_id, "payment in doubt")]
    # A command that is issued anew has a new idempotency key, which could ship the order twice.
    if failure.certain or isinstance(command, ShipOrder):
        problem = f"{type(command).__name__} failed: {failure.reason}"
        return [Publish(StaffNeeded(command.order_id, problem))]
    return [command]


by_flow = (
    flow("order-fulfillment", events=OrderEvent, commands=OrderCommand)
    .correlate_all(lambda e: e.order_id)
    .starts_on(OrderPlaced, lambda e: [ReservePayment(e.order_id, e.amount)])
    .step(
        "awaiting-payment",
        on(PaymentReserved, lambda e, _: [ShipOrder(e.order_id)], then=END),
        on(PaymentFailed, lambda e, _: [CancelOrder(e.order_id, e.reason)], then=END),
        timeout(cancel_unpaid, after=PATIENCE, then=END),
    )
    .on_late(PaymentReserved, refund_late_payment)
    .on_late(CommandFailed, lambda e, received: recover(e, received.any(PaymentReserved)))
    .build()
)

help_desk = (
    stateless("help-desk", events=StaffNeeded, commands=OpenTicket)
    .on(StaffNeeded, lambda e: OpenTicket(e.order_id, e.problem))
    .build()
)


@frozen
class Waiting:
    order_id: str
    placed_again: bool = False


@frozen
class Done:
    paid: bool = False


OrderState = Waiting | Done | None


def reserve(state: OrderState, e: OrderPlaced) -> list[Effect[OrderCommand]]:
    if isinstance(state, Waiting) and state.placed_again:
        return []
    return [Issue(ReservePayment(e.order_id, e.amount)), StartTimeout("payment", PATIENCE)]


def give_up(state: OrderState, timer: Timeout) -> list[Effect[OrderCommand]]:
    return [Withdraw(ReservePayment), Issue(CancelOrder(timer.saga_id, "payment timeout"))]


def refund_unless_shipped(state: OrderState, e: PaymentReserved) -> list[RefundPayment]:
    return [] if state == Done(paid=True) else [RefundPayment(e.order_id, "paid too late")]


by_core = (
    saga("order-fulfillment", state=OrderState, events=OrderEvent, commands=OrderCommand)
    .correlate_all(lambda e: e.order_id)
    .starts_on(OrderPlaced)
    .evolve(OrderPlaced, lambda state, e: Waiting(e.order_id, placed_again=state is not None))
    .react(OrderPlaced, reserve)
    .evolve(PaymentReserved, lambda _, e: Done(paid=True))
    .react(PaymentReserved, lambda _, e: [Issue(ShipOrder(e.order_id)), CancelTimeout("payment")])
    .evolve(PaymentFailed, lambda _, e: Done())
    .react(
        PaymentFailed,
        lambda _, e: [Issue(CancelOrder(e.order_id, e.reason)), CancelTimeout("payment")],
    )
    .evolve_on_timeout("payment", lambda _, t: Done())
    .react_on_timeout("payment", give_up)
    .is_terminal(lambda state: isinstance(state, Done))
    .on_late(PaymentReserved, refund_unless_shipped)
    .on_late(CommandFailed, lambda state, e: recover(e, state == Done(paid=True)))
    .build()
)


def show(command: OrderCommand | OpenTicket, context: Context) -> None:
    print(f"  {command}")


def play(definition: Saga, path: Path) -> None:
    clock = ManualClock(datetime(2030, 1, 1, tzinfo=UTC))

    def start() -> Runner:
        return Runner(
            [definition, help_desk],
            handlers={OrderCommand | OpenTicket: show},
            store=SqliteStore(path),
            clock=clock,
        )

    with start() as runner:
        runner.publish_all(OrderPlaced(name, 100) for name in ("paid", "declined", "forgotten"))
        runner.publish(PaymentReserved("paid"))
        runner.publish(PaymentFailed("declined", "no funds"))
        runner.run_pending()
    print("  ... the process restarts, 30 minutes later ...")
    clock.advance(PATIENCE)
    with start() as runner:
        runner.run_pending()
        print("  ... and the gateway reports a payment after all ...")
        runner.publish(PaymentReserved("forgotten"))
        runner.run_pending()


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        print("As a flow:")
        play(by_flow, Path(folder, "flow.db"))
        print("As a core saga:")
        play(by_core, Path(folder, "core.db"))
