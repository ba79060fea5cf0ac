"""The kit with Withdraw, Publish, lanes, RetryAfter and on_late."""

import time

import pytest
from attrs import evolve
from hypothesis import find
from returns.result import Failure, Success

from occurrent_saga import (
    STAY,
    CommandFailed,
    Envelope,
    Issue,
    Publish,
    RetryAfter,
    Runner,
    Status,
    Withdraw,
    flow,
    on,
    stateless,
    transaction,
)
from occurrent_saga.testing import backtest, explore, scenario, traces

from .shop import (
    HOUR,
    Charge,
    Expired,
    Notify,
    Paid,
    Placed,
    Refund,
    Ticked,
    by_core,
    order,
    ticking,
    unpaid,
)

expired = scenario(order).given(Placed("a")).after(HOUR)


def test_a_scenario_checks_withdrawals_and_published_events():
    expired.then(Withdraw(Charge), Publish(Expired("a"))).then_commands().then_holds()
    with pytest.raises(AssertionError, match=r"- Withdraw\(what=Refund\)"):
        expired.then(Withdraw(Refund), Publish(Expired("a")))


def test_a_late_event_is_answered_and_the_instance_stays_completed():
    refunded = expired.when(Paid("a")).then_commands(Refund("a")).then_completed().then_holds()
    assert refunded.state.received.count(Paid) == 1
    refunded.when(Paid("a")).then()
    scenario(by_core).given(Placed("a")).when(Paid("a")).then_commands(Refund("a 7")).then_holds()
    scenario(unpaid().build()).given(Placed("a"), HOUR).when(Paid("a")).then()


def test_a_failure_after_the_end_is_answered():
    expired.when(CommandFailed(Charge("a"), "lost", certain=False)).then_commands(Notify("a"))
    expired.given(Paid("a")).when(Failure("no such card")).then_commands(Notify("a"))


def test_a_failure_in_a_lane_parks_like_any_other():
    with pytest.raises(AssertionError, match="Charge failed, and the saga does not take"):
        scenario(order).given(Placed("a")).when(Failure("declined"))


def test_commands_in_lanes_count_as_handled():
    wide = (
        flow("wide")
        .correlate_all(lambda e: e.id)
        .starts_on(Placed)
        .step(
            "open",
            on(Paid, lambda e, r: [Issue(Notify(e.id), lane=str(r.count(Paid)))], then=STAY),
        )
        .build()
    )
    scenario(wide).given(Placed("a"), *[Paid("a")] * 1001).then_step("open")


def test_a_postponed_call_waits_for_its_time():
    one_step = transaction("t").step("call", lambda entity, _: Success(entity)).build()
    postponed = scenario(one_step).given(1).when(RetryAfter(HOUR)).then()
    with pytest.raises(AssertionError, match="No command is waiting"):
        postponed.when(Success(2))
    postponed.after(HOUR).when(Success(2)).then_completed()


def test_a_published_event_reaches_its_own_saga_before_any_command_leaves():
    placed = scenario(ticking()).when(Placed("a")).then_commands(Charge("a"), Notify("a"))
    placed.after(HOUR).then(Publish(Ticked("a")), Issue(Refund("a"))).then_holds()
    with pytest.raises(AssertionError, match="Charge failed"):
        placed.when(Failure("declined"))


def test_an_endless_exchange_is_a_fault():
    echo = stateless("echo").on(Ticked, lambda e: [Publish(e), Publish(e)]).build()
    with pytest.raises(AssertionError, match=r"keeps publishing events to itself.*a Ticked"):
        scenario(echo).when(Ticked("a"))
    with pytest.raises(AssertionError, match="keeps publishing events to itself"):
        explore(ticking(lambda e, _: [Publish(e)]), runs=1)


def test_explore_reaches_late_branches():
    for definition in (order, by_core, ticking()):
        assert not explore(definition, runs=100).missed_branches


def test_explore_checks_late_reactions():
    impure = unpaid().on_late(Paid, lambda e, _: [Refund(str(time.time()))]).build()
    with pytest.raises(AssertionError, match=r"It called time\(\)"):
        explore(impure, runs=100)


def test_explore_finds_a_refund_for_a_repeated_reply():
    careless = unpaid().on_late(Paid, lambda e, _: [Refund(e.id)]).build()

    def refunds_once(trace):
        return sum(isinstance(command, Refund) for command in trace.commands) <= 1

    with pytest.raises(AssertionError, match="refunds_once does not hold"):
        explore(careless, [refunds_once], replies={Charge: Paid}, runs=100)


def test_traces_go_on_after_the_end():
    find(traces(order), lambda trace: any(isinstance(it, Refund) for it in trace.commands))


def test_a_backtest_counts_an_instance_once_whatever_comes_late(clock):
    noon = clock.now()
    log = [Envelope(Placed("a"), time=noon), Envelope(Paid("a"), time=noon + 2 * HOUR)]
    result = backtest(order, log)
    assert [issued.command for issued in result.commands] == [Charge("a"), Refund("a")]
    assert result.outcomes == {"timer step:paying": 1}
    assert (result.statuses, result.unstarted) == ({Status.COMPLETED: 1}, 0)
    broken = unpaid().on_late(Paid, lambda e, _: [1 / 0]).build()
    assert backtest(broken, log).statuses == {Status.PARKED: 1}


@pytest.mark.parametrize("name", ["ticking", "renamed"])
@pytest.mark.parametrize("form", ["whole", "without ids", "without what was published"])
def test_a_backtest_applies_a_published_event_once(clock, name, form):
    sent = []
    handlers = {Charge | Notify | Refund: lambda command, _: sent.append(command)}
    with Runner([ticking()], handlers=handlers, clock=clock) as runner:
        runner.publish(Placed("a"))
        runner.publish(Ticked("a"))
        clock.advance(HOUR)
        runner.run_pending()
        log = list(runner.events())
    assert sent == [Charge("a"), Notify("a"), Notify("a"), Refund("a")]
    if form == "without ids":
        log = [evolve(envelope, id=None, source="") for envelope in log]
    elif form != "whole":
        log = [envelope for envelope in log if envelope.source != "saga"]
    result = backtest(ticking(name=name), log, until=clock.now())
    assert [issued.command for issued in result.commands] == sent
