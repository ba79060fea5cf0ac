"""The calls that a cancelled or failed run has ahead of it, in words for an operator.

They are found by running the transaction's own rules to the end, as if each call succeeded. For
such a run, those rules need none of the user's steps.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping

from attrs import evolve

from ..model.effects import Issue, Transition
from ..model.inputs import Resolved, Succeeded
from .fan_out import call_of
from .run import (
    FORWARD,
    ItemSucceeded,
    ItemUndone,
    Phase,
    Run,
    StepSucceeded,
    StepUndone,
    describe,
    words_for,
)
from .steps import Step


def later_calls(
    advance: Callable[[Run, object], Transition[Run]],
    steps: Mapping[str, Step],
    run: Run,
    first_inputs: Iterable[object],
) -> Iterator[str]:
    """The calls that the run has yet to issue, and its stops for an operator."""
    inputs = deque(first_inputs)
    while run.step is not None:
        if inputs:
            input = inputs.popleft()
        elif run.phase is not Phase.UNKNOWN:
            input = _success(run, run.step)
        elif run.fan_out:
            item = next(iter(run.fan_out.doubts))
            yield _stop(run, steps[run.step], call_of(item))
            input = Resolved(Succeeded(), item)
        else:
            yield _stop(run, steps[run.step], "")
            input = _success(run, run.step)
            run = without_doubt(run)
        transition = advance(run, input)
        yield from (describe(it.command) for it in transition.effects if isinstance(it, Issue))
        run = transition.state


def without_doubt(run: Run) -> Run:
    """As if its uncertain call were still under way.

    It then takes any output as that call's, where a decision would need one of the right class.
    """
    return evolve(run, phase=Phase.IN_PROGRESS, doubt=None)


def _success(run: Run, step: str) -> object:
    """That of a call which is under way. Its output is made up, as no later call depends on it."""
    is_forward = run.direction is FORWARD
    if not run.fan_out:
        return StepSucceeded(step, run.entity) if is_forward else StepUndone(step)
    item = next(run.fan_out.items[it.position] for it in run.fan_out.open if not it.doubt)
    if is_forward:
        return ItemSucceeded(step, item.input, item.name)
    return ItemUndone(step, item=item.name)


def _stop(run: Run, step: Step, call: str) -> str:
    is_undo = run.direction is not FORWARD
    if is_undo and not (step.is_undoable and step.calls[call].undo):
        return f"a stop for you to reverse {words_for(step.name, call)}, which has no undo"
    return f"a stop for you to say whether {words_for(step.name, call, undo=is_undo)} took effect"
