from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from uuid import UUID

import pytest
from attrs import evolve
from returns.result import Failure, Success

from examples.auction import AuctionOpened, BidPlaced, Sell, auction
from examples.orders import (
    PATIENCE,
    CancelOrder,
    OrderPlaced,
    PaymentReserved,
    RefundPayment,
    ReservePayment,
    ShipOrder,
    Waiting,
    by_core,
    by_flow,
)
from occurrent_saga import (
    END,
    STAY,
    CancelRequested,
    CancelTimeout,
    CommandFailed,
    EncodingError,
    Envelope,
    FailedNoEffect,
    Issue,
    Phase,
    ReactionError,
    Reply,
    RetryRequested,
    StartTimeout,
    Succeeded,
    Timeout,
    flow,
    on,
    stateless,
    timeout,
    transaction,
)
from occurrent_saga.testing import scenario
from tests.testing.planted import Order, never_called

PLACED, PAID, RESERVE = OrderPlaced("o", 5), PaymentReserved("o"), ReservePayment("o", 5)
EXPIRED = CancelOrder("o", "payment timeout")
REFUND = RefundPayment("o", "paid too late")
TICK = timedelta(microseconds=1)

both = pytest.mark.parametrize("saga", [by_flow, by_core], ids=["flow", "core"])
pay = (
    transaction("pay", entity=Order)
    .step("reserve", never_called, undo=never_called, idempotent=True)
    .step("charge", never_called, undo=never_called)
    .build()
)
orders = flow("orders").correlate_all(lambda e: e.order_id)


def test_effects_state_step_and_completion_can_be_checked():
    placed = scenario(by_core).when(PLACED).then(Issue(RESERVE), StartTimeout("payment", PATIENCE))
    placed.then_state(Waiting("o")).then_completed(False)
    placed.when(PAID).then(Issue(ShipOrder("o")), CancelTimeout("payment")).then_completed()
    scenario(by_flow).given(PLACED).then_step("awaiting-payment").when(PAID).then_step(None)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda it: it.then(Issue(RESERVE)),
        lambda it: it.then(StartTimeout("payment", PATIENCE), Issue(RESERVE)),
        lambda it: it.then(Issue(RESERVE, target="x"), StartTimeout("payment", PATIENCE)),
        lambda it: it.then_commands(),
        lambda it: it.then_commands(RESERVE, RESERVE),
        lambda it: it.then_calls("reserve"),
        lambda it: it.then_state(Waiting("p")),
        lambda it: it.then_step("shipping"),
        lambda it: it.then_phase(Phase.FAILED),
        lambda it: it.then_completed(),
        lambda it: it.then_holds(lambda trace: not trace.commands),
    ],
)
def test_every_check_is_exact(wrong):
    with pytest.raises(AssertionError):
        wrong(scenario(by_core).when(PLACED))


def test_a_mismatch_shows_a_diff():
    with pytest.raises(AssertionError) as caught:
        scenario(by_flow).when(PLACED, PAID).then_commands(ReservePayment("o", 6), ShipOrder("o"))
    assert [line for line in str(caught.value).splitlines() if line[0] != "?"] == [
        "Saga 'order-fulfillment': wrong commands (- expected, + actual).",
        "- ReservePayment(order_id='o', amount=6)",
        "+ ReservePayment(order_id='o', amount=5)",
        "  ShipOrder(order_id='o')",
    ]


def test_commands_that_are_equal_as_tuples_still_differ():
    class Hold(NamedTuple):
        id: str

    class Drop(NamedTuple):
        id: str

    held = scenario(stateless("s").on(OrderPlaced, lambda e: [Hold("o")]).build()).when(PLACED)
    held.then_commands(Hold("o")).then_completed()
    with pytest.raises(AssertionError):
        held.then_commands(Drop("o"))


@both
def test_a_timer_fires_on_time_and_once(saga):
    waiting = scenario(saga).given(PLACED).after(PATIENCE - TICK).then()
    waiting.after(TICK).then_commands(EXPIRED).after(PATIENCE).then().when(PAID).then(Issue(REFUND))
    waiting.when(PAID).then_commands(ShipOrder("o")).after(PATIENCE).then()


def test_a_timeout_as_input_moves_the_clock_to_its_timer():
    placed = scenario(by_core).given(PLACED)
    fired = placed.when(Timeout("o", "payment")).then_commands(EXPIRED)
    assert placed.timers == {"payment": fired.trace.times[-1]}
    with pytest.raises(AssertionError, match=r"is not armed.*timers: 'payment'"):
        placed.when(Timeout("o", "paymnet"))


def test_deadlines_follow_the_given_start():
    noon, minute = datetime(2031, 5, 1, 12, tzinfo=UTC), timedelta(minutes=1)
    bidding = scenario(auction, start=noon).given(AuctionOpened("a", noon + minute))
    bidding = bidding.when(BidPlaced("a", "me", 3, noon)).after(minute).then()
    bidding.after(minute).then_commands(Sell("a", "me", 3))


@both
def test_the_runners_rules_for_late_early_and_repeated_events_apply(saga):
    noon = datetime(2031, 5, 1, 12, tzinfo=UTC)
    placed = Envelope(PLACED, id="1", time=noon)
    scenario(saga).given(placed).when(Envelope(PAID, time=noon + PATIENCE)).then_commands(
        EXPIRED, REFUND
    )
    scenario(saga).given(placed).when(Envelope(PAID, id="1")).then()
    scenario(saga).given(PLACED).when(PaymentReserved("other")).then().then_completed(False)
    early = scenario(saga).when(Envelope(PAID, time=noon + TICK)).then()
    early.when(placed).then_commands(RESERVE, ShipOrder("o"))
    with pytest.raises(EncodingError, match="amount"):
        scenario(saga).when(OrderPlaced("o", "five"))


def test_an_input_that_would_park_the_instance_fails_with_its_cause():
    broken = orders.starts_on(OrderPlaced, lambda e: 1 / 0).step("s", on(OrderPlaced, then=END))
    with pytest.raises(AssertionError, match="would be parked by OrderPlaced") as caught:
        scenario(broken.build()).given(PLACED)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_command_can_be_answered_or_fail():
    placed = scenario(by_flow).given(PLACED)
    placed.when(Reply(PAID)).then_commands(ShipOrder("o"))
    with pytest.raises(AssertionError, match="does not take CommandFailed"):
        placed.when(Failure("no"))
    careful = orders.starts_on(OrderPlaced, lambda e: [RESERVE]).step(
        "s",
        on(CommandFailed, lambda e, _: [CancelOrder("o", e.reason)], then=END),
        on(PaymentReserved, then=STAY),
    )
    scenario(careful.build()).given(PLACED).when(Failure("no")).then_commands(
        CancelOrder("o", "no")
    )


def test_a_transaction_is_scripted_step_by_step():
    order, reserved = Order(), Order(stage=1)
    charging = scenario(pay).when(order).then_calls("reserve")
    charging = charging.when(Success(reserved)).then_calls("charge").then_step("charge")
    done = charging.when(Success(evolve(reserved, paid=True))).then_calls().then_completed()
    assert done.then_phase(Phase.COMPLETED).state.entity.paid
    undoing = charging.when(Failure("declined")).then_calls("undo reserve")
    assert undoing.when(Success(None)).then_phase(Phase.FAILED).state.reason == "declined"
    cancelled = charging.when(CancelRequested()).then_calls()
    cancelled.when(Success(reserved)).then_calls("undo charge")


def test_an_exception_leaves_a_transaction_unknown_until_it_is_decided():
    unknown = scenario(pay).given(Order(), Success(Order())).when(TimeoutError())
    unknown.then_calls().then_phase(Phase.UNKNOWN).when(RetryRequested()).then_calls()
    unknown.when(Succeeded()).then_phase(Phase.COMPLETED)
    unknown.when(FailedNoEffect()).then_calls("undo reserve")
    scenario(pay).given(Order(), OSError()).when(RetryRequested()).then_calls("reserve")


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda: scenario(orders), TypeError, r"Call \.build\(\)"),
        (lambda: scenario(by_flow).given(PLACED).then(), TypeError, r"Call \.when"),
        (lambda: scenario(by_flow).given([PLACED]), TypeError, "an object of its own"),
        (lambda: scenario(by_flow).after(-TICK), ValueError, "negative"),
        (lambda: scenario(by_flow).after(30), TypeError, "must be a timedelta"),
        (lambda: scenario(by_flow).when(PAID).then_step("a"), AssertionError, "No instance has"),
        (lambda: scenario(pay).when(Success(Order())), AssertionError, "No command is waiting"),
        (lambda: scenario(pay).when(CancelRequested()), AssertionError, "No instance has"),
        (lambda: scenario(pay).given(Order(), Succeeded()), AssertionError, "nothing to decide"),
        (lambda: scenario(pay).given(Order(), Order()), TypeError, "is no outcome"),
        (lambda: scenario(pay).given(Order(), Success(3)), ReactionError, "not a declared entity"),
    ],
)
def test_a_script_that_makes_no_sense_says_why(call, error, says):
    with pytest.raises(error, match=says):
        call()


@pytest.mark.parametrize("id", [7, UUID(int=7)])
def test_a_timeout_names_its_instance_as_the_correlation_does(id):
    waiting = flow("waiting").correlate_all(lambda _: id).starts_on(OrderPlaced)
    waiting = waiting.step("open", timeout(after=PATIENCE, then=END)).build()
    scenario(waiting).given(PLACED).when(Timeout(id, "step:open")).then_completed()
