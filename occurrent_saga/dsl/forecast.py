"""Which calls a run that is being undone has ahead of it, in words for an operator."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from .fan_out import ItemName, call_of
from .run import FORWARD, Finished, FinishedItems, Run, RunItem, words_for
from .steps import Step


def later_calls(steps: Mapping[str, Step], run: Run, called: Sequence[object]) -> Iterator[str]:
    """Those of a cancelled run, after its commands that are still `called`."""
    step = steps[run.step or ""]
    fan_out = run.fan_out
    doubts = list(fan_out.doubts) if fan_out else [""] * (run.doubt is not None)
    if run.direction is not FORWARD:
        # The run has only just turned back, so whatever is in doubt lacks an undo.
        ahead = fan_out.items[fan_out.begun :] if fan_out else ()
        yield from _undos_of(step, [*doubts, *(item.name for item in ahead)])
        yield from undos(steps, run.finished[:-1])
        return
    for item in doubts:
        yield f"a stop for you to say whether {words_for(step.name, call_of(item))} took effect"
    if fan_out:
        done = [item.name for item, _ in fan_out.answers()]
        done += [command.item for command in called if isinstance(command, RunItem)]
        yield from _undos_of(step, [*done, *doubts])
    elif step.kind == "command":
        yield from _undos_of(step, [""])
    yield from undos(steps, run.finished)


def undos(steps: Mapping[str, Step], finished: Sequence[Finished]) -> Iterator[str]:
    """The calls that reverse some finished steps."""
    for done in reversed(finished):
        items = (
            [it.name for it in reversed(done.items)] if isinstance(done, FinishedItems) else [""]
        )
        yield from _undos_of(steps[done.step], items)


def _undos_of(step: Step, items: Iterable[ItemName]) -> Iterator[str]:
    """The item of a step that has none is the empty name."""
    calls = list(map(call_of, items))
    for call in calls if step.is_undoable else [""] * bool(calls):
        if step.is_undoable and step.calls[call].undo:
            yield words_for(step.name, call, undo=True)
        else:
            yield f"a stop for you to reverse {words_for(step.name, call)}, which has no undo"
