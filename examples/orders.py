"""Order fulfillment: cancel the order unless it is paid within 30 minutes. Written both ways."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from attrs import frozen

from occurrent_saga import (
    END,
    CancelTimeout,
    Context,
    Effect,
    Issue,
    ManualClock,
    Received,
    Runner,
    Saga,
    SqliteStore,
    StartTimeout,
    flow,
    on,
    saga,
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


OrderEvent = OrderPlaced | PaymentReserved | PaymentFailed
OrderCommand = ReservePayment | ShipOrder | CancelOrder
PATIENCE = timedelta(minutes=30)


def cancel_unpaid(received: Received) -> list[CancelOrder]:
    return [CancelOrder(received.initiating(OrderPlaced).order_id, "payment timeout")]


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
    .build()
)


@frozen
class Waiting:
    order_id: str
    placed_again: bool = False


@frozen
class Done:
    pass


OrderState = Waiting | Done | None


def reserve(state: OrderState, e: OrderPlaced) -> list[Effect[OrderCommand]]:
    if isinstance(state, Waiting) and state.placed_again:
        return []
    return [Issue(ReservePayment(e.order_id, e.amount)), StartTimeout("payment", PATIENCE)]


by_core = (
    saga("order-fulfillment", state=OrderState, events=OrderEvent, commands=OrderCommand)
    .correlate_all(lambda e: e.order_id)
    .starts_on(OrderPlaced)
    .evolve(OrderPlaced, lambda state, e: Waiting(e.order_id, placed_again=state is not None))
    .react(OrderPlaced, reserve)
    .evolve(PaymentReserved, lambda _, e: Done())
    .react(PaymentReserved, lambda _, e: [Issue(ShipOrder(e.order_id)), CancelTimeout("payment")])
    .evolve(PaymentFailed, lambda _, e: Done())
    .react(
        PaymentFailed,
        lambda _, e: [Issue(CancelOrder(e.order_id, e.reason)), CancelTimeout("payment")],
    )
    .evolve_on_timeout("payment", lambda _, t: Done())
    .react_on_timeout("payment", lambda _, t: [Issue(CancelOrder(t.saga_id, "payment timeout"))])
    .is_terminal(lambda state: isinstance(state, Done))
    .build()
)


def show(command: OrderCommand, context: Context) -> None:
    print(f"  {command}")


def play(definition: Saga, path: Path) -> None:
    clock = ManualClock(datetime(2030, 1, 1, tzinfo=UTC))

    def start() -> Runner:
        return Runner(
            [definition], handlers={OrderCommand: show}, store=SqliteStore(path), clock=clock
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


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        print("As a flow:")
        play(by_flow, Path(folder, "flow.db"))
        print("As a core saga:")
        play(by_core, Path(folder, "core.db"))
