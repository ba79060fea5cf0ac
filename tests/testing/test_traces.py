import pydantic
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from pydantic.alias_generators import to_camel

from examples.checkout import checkout
from examples.lobby import lobby
from examples.orders import OrderPlaced, PaymentFailed, ReservePayment, by_core, by_flow
from occurrent_saga import CommandFailed, Resolved, StartTimeout, StepUndone, Timeout, stateless
from occurrent_saga.testing import traces
from tests.testing.planted import BUGS, HOUR, Paid, Refund, charges_once, core


def sample(strategy, size=100):
    found = []
    settings(max_examples=size)(given(strategy)(lambda trace: found.append(trace)))()
    return found


@pytest.mark.parametrize("saga", [by_flow, by_core, lobby, checkout], ids=repr)
def test_a_trace_is_what_the_saga_does_with_its_inputs(saga):
    for trace in sample(traces(saga), 30):
        transitions = [saga.start(trace.inputs[0])]
        for each in trace.inputs[1:]:
            transitions.append(saga.handle(transitions[-1].state, each))
        assert trace.transitions == tuple(transitions)
        assert trace.state == transitions[-1].state == saga.replay(trace.inputs)
        assert trace.effects == tuple(it for each in transitions for it in each.effects)
        assert trace.commands == tuple(it for each in transitions for it in each.commands)
        assert trace.completed == saga.is_terminal(trace.state)


def test_timers_fire_when_they_are_due_and_events_repeat():
    timed = (
        core()
        .on_start(lambda *_: [StartTimeout("late", 2 * HOUR), StartTimeout("soon", HOUR)])
        .react_on_timeout("late", lambda *_: [])
        .react_on_timeout("soon", lambda *_: [])
        .react(Paid, lambda *_: [])
        .build()
    )
    runs, longest = sample(traces(timed, max_moves=10), 40), []
    for trace in runs:
        timeline = zip(trace.inputs, trace.times, strict=True)
        fired = [(it.name, at - trace.times[0]) for it, at in timeline if isinstance(it, Timeout)]
        assert fired == [("soon", HOUR), ("late", 2 * HOUR)][: len(fired)]
        longest = max(longest, fired, key=len)
    assert len(longest) == 2
    assert any(len(set(trace.inputs)) < len(trace.inputs) for trace in runs)


def test_a_transaction_gets_every_kind_of_outcome():
    inputs = [each for trace in sample(traces(checkout), 300) for each in trace.inputs]
    assert {each.certain for each in inputs if isinstance(each, CommandFailed)} == {True, False}
    assert {Resolved, StepUndone} <= set(map(type, inputs))


def test_steering_reaches_a_deep_state():
    """Chance alone would get there once in 390,625 runs."""
    lock = traces(BUGS["eight stages deep"][0].build())
    search = settings(max_examples=1000, phases=[Phase.generate])
    assert len(find(lock, lambda trace: Refund() in trace.commands, settings=search).inputs) >= 9


def test_strategies_and_replies_shape_the_runs():
    placed = st.builds(OrderPlaced, st.just("o-1"), st.integers(5, 6))
    strategy = traces(
        by_flow, strategies={OrderPlaced: placed}, replies={ReservePayment: PaymentFailed}
    )
    runs = sample(strategy, 30)
    assert {trace.inputs[0] for trace in runs} == {OrderPlaced("o-1", 5), OrderPlaced("o-1", 6)}
    assert {it.order_id for each in runs for it in each.inputs if type(it) is PaymentFailed} == {
        "o-1"
    }


def test_hypothesis_shrinks_a_trace():
    charging = BUGS["double charge"][0].build()
    trace = find(traces(charging), lambda trace: len(trace.commands) > 1)
    assert len(trace.inputs) == 3
    with pytest.raises(AssertionError):
        charges_once(trace)


def test_a_run_that_parks_its_instance_fails_the_test():
    with pytest.raises(AssertionError, match=r"(?s)'paymnet' has no handler.*scenario\("):
        sample(traces(BUGS["misspelt timer"][0].build()))


@pydantic.dataclasses.dataclass(config=pydantic.ConfigDict(alias_generator=to_camel))
class Billed:
    amount_due: int = 0


def test_a_field_with_a_generated_alias_is_given_values():
    billing = stateless("s").on(Billed, lambda _: None).build()
    assert find(traces(billing), lambda trace: trace.inputs[0].amount_due != 0)
