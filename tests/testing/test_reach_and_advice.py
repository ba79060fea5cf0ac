"""Faults that need a wide outage or many items, and what a tester is told of a mistake."""

from datetime import timedelta

import pytest
from attrs import frozen
from hypothesis import strategies as st
from returns.result import Failure, Success

from occurrent_saga import (
    END,
    STAY,
    Issue,
    Phase,
    Publish,
    Withdraw,
    call,
    flow,
    on,
    stateless,
    timeout,
    transaction,
)
from occurrent_saga.testing import explore, scenario


@frozen
class Placed:
    id: str
    lines: tuple[int, ...] = ()


@frozen
class Charged:
    id: str
    amount: int


@frozen
class PaidUp:
    id: str


@frozen
class Charge:
    id: str


@frozen
class Ship:
    id: str


@frozen
class Apologise:
    id: str


def shop(*branches, start=lambda e: [Charge(e.id)]):
    builder = flow("the-shop").correlate_all(lambda e: e.id).starts_on(Placed, start)
    return builder.step("open", *branches or [on(Charged, then=END)]).build()


def report(*arguments, **options):
    with pytest.raises(AssertionError) as caught:
        explore(*arguments, **options)
    return str(caught.value)


def test_a_mistyped_saga_has_no_instances_to_check():
    trace = scenario(shop()).when(Placed("a")).trace
    for each in trace, *trace.instances("the-shop"):
        with pytest.raises(ValueError, match="no saga 'teh-shop'"):
            each.instances("teh-shop")


def test_an_event_cannot_fail():
    with pytest.raises(TypeError, match="Charged is an event"):
        scenario(shop()).failing(Charged)


def test_a_command_is_no_input():
    with pytest.warns(UserWarning, match="Charge is a command"):
        scenario(shop()).given(Placed("a")).when(Charge("a")).then()


def test_a_reply_that_no_saga_takes():
    with pytest.warns(UserWarning, match="names PaidUp"):
        explore(shop(), replies={Charge: PaidUp}, runs=1)


def test_a_helpers_variable_is_not_printed():
    def helper():
        local = shop()
        explore(local, [lambda trace: False])

    with pytest.raises(AssertionError, match=r"scenario\(the_shop\)"):
        helper()
    elsewhere = {"explore": explore}
    exec("def check(given): explore(given, [lambda trace: False])", elsewhere)
    own = shop()
    with pytest.raises(AssertionError, match=r"scenario\(own\)"):
        elsewhere["check"](own)


def test_several_classes_of_command_go_down_at_once():
    def something_left(trace):
        return not trace.completed or any(isinstance(it, Charge | Ship) for it in trace.sent)

    def give_up(_):
        return [Withdraw(Charge | Ship), Apologise("a")]

    both = shop(
        timeout(give_up, after=timedelta(hours=1), then=END),
        start=lambda e: [Issue(Charge(e.id), lane="a"), Issue(Ship(e.id), lane="b")],
    )
    for seed in range(5):
        text = report(both, [something_left], seed=seed)
        assert ".failing(Charge | Ship)" in text or ".failing(Ship | Charge)" in text


@pytest.mark.parametrize(
    ("size", "start"),
    [
        (4, lambda e: [Ship(e.id)] * len(e.lines[3:])),
        (11, lambda e: [Ship(e.id)] * len(e.lines[10:])),
    ],
)
def test_a_collection_can_be_large(size, start):
    text = report(shop(start=start), [lambda trace: not trace.commands])
    assert f"lines={(1,) * size}" in text


def test_a_dead_end_may_only_be_far_from_the_end():
    assert "raise max_moves" in str(explore(shop(on(Charged, then=STAY)), runs=5))


def test_a_report_says_that_an_event_was_made_up_which_a_saga_may_publish():
    def is_rare(e, _):
        return e.amount * 7 + 13 == 9176

    def ships_when_charged(trace):
        return not trace.instances("shipping") or Charged in map(type, trace.events)

    paying = shop(on(Charged, lambda e, _: [Publish(PaidUp(e.id))], only_if=is_rare, then=END))
    sagas = [paying, stateless("shipping").on(PaidUp, lambda e: Ship(e.id)).build()]
    assert "PaidUp was made up" in report(sagas, [ships_when_charged])
    outside = {PaidUp: st.just(PaidUp("a"))}
    assert "made up" not in report(sagas, [ships_when_charged], strategies=outside)


def nothing(*_):
    return None


def steps():
    return transaction("claim", entity=int)


@pytest.mark.parametrize(
    ("builder", "missing"),
    [
        (steps().step("ask", nothing).step("pay", nothing), ("ask",)),
        (steps().step("ask", nothing, undo=nothing).step("pay", nothing), ()),
        (steps().query("ask", nothing).step("pay", nothing), ()),
        (steps().each("ask", nothing, items=lambda _: [1, 2]), ("ask",)),
        (steps().each("ask", nothing, items=lambda _: [1, 2], undo=nothing), ()),
        (steps().parallel("ask", call("a", nothing, undo=nothing), call("b", nothing)), ("ask",)),
        (steps().parallel("ask", *(call(name, nothing, undo=nothing) for name in "ab")), ()),
    ],
)
def test_a_search_names_the_steps_at_which_a_failure_finds_no_undo(builder, missing):
    coverage = explore(builder.build(), runs=60)
    assert coverage.missing_undos == missing
    assert ("undo=lambda *_: None" in str(coverage)) == bool(missing)


@pytest.mark.parametrize(
    ("undo", "why"), [(None, "has no undo"), (nothing, "Give each undo an outcome")]
)
def test_a_scenario_says_why_a_failed_run_has_not_ended(undo, why):
    claim = steps().step("ask", nothing, undo=undo).step("pay", nothing).build()
    with pytest.raises(AssertionError, match=why):
        scenario(claim).when(1, Success(1), Failure("no")).then_phase(Phase.FAILED)


def test_wrong_effects_are_not_blamed_on_the_one_saga_that_was_picked():
    both = scenario([shop(), steps().step("pay", nothing).build()]).when(Placed("a"))
    with pytest.raises(AssertionError, match="Sagas 'the-shop', 'claim': wrong commands"):
        both.of("claim").then_commands()
