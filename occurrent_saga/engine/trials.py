"""Trying an input out with `step`, to tell an operator which calls it would lead to."""

from collections.abc import Iterator

from ..model.errors import UnreadableError
from ..model.inputs import CommandFailed
from .calls import is_unwanted
from .change import Change, NeedHistory, Refusal, Stop
from .inputs import Input, Proceed
from .instance import untried
from .reading import command_of, compiled_for, origin, state_of, unsent
from .step import step


def try_out(view: Change, input: Input, now: int) -> Change | None:
    """A view of the instance after this input and those that it frees, with their `replies`.

    None if the input is refused, or this code cannot read the instance.
    """
    try:
        if view.instance.progress.summarised:  # Read in this order, it is replayed only once.
            origin(view)
            state_of(view, compiled_for(view.saga, view.instance))
        after = Change(view.saga, view.instance.without_state(), now, view.history)
        for each in input, Proceed(calls=False):
            change = step(view.saga, after.instance, each, now, after.history)
            if isinstance(change, NeedHistory):
                raise Stop(change)
            if isinstance(change, Refusal):
                return None
            after.instance = change.instance
            after.history = {**after.history, **{it.position: it for it in change.entries}}
            after.replies = [*after.replies, *change.replies]
    except UnreadableError:
        return None
    return after


def calls_to_come(view: Change) -> Iterator[str]:
    """The words for its unsent commands and, if it is winding down, for the calls after those."""
    instance = view.instance
    progress = instance.progress
    compiled = compiled_for(view.saga, instance)
    not_started = []
    for name, lane in instance.lanes.items():
        for outgoing in unsent(view, name):
            command = command_of(view, outgoing)
            if is_unwanted(view, command, lane):
                not_started.append(CommandFailed(command, "", certain=True))
            elif not lane.withdrawn:
                has_begun = lane.calling and progress.is_open(name, lane)
                yield compiled.name_of(command) + ", which has begun" * has_begun
            lane = untried(lane)
    supervision = compiled.saga.supervision
    if supervision and progress.winding_down and not progress.ended:
        yield from supervision.later_calls(state_of(view, compiled), not_started)
