"""The rules for a run whose step is a fan-out: which items to call, and what their outcomes mean.

After a failure or a cancel no further item begins. An item in doubt holds up no other, and the run
is UNKNOWN once only such items are left. These rules call none of the user's functions, so they can
be replayed.
"""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy

from attrs import evolve

from ..model.effects import Issue, Transition
from ..model.errors import ReactionError
from ..model.features import Action, Attention
from ..model.handlers import Handler
from ..model.inputs import CommandFailed, Resolved, RetryRequested, Succeeded, Uncertainty
from .decisions import decisions
from .fan_out import FanOut, FanOutSummary, Item, ItemName, OpenItem, call_of, item_key
from .run import (
    FORWARD,
    ItemSucceeded,
    ItemUndone,
    Phase,
    Run,
    RunItem,
    UndoItem,
    is_winding_down,
)
from .steps import LACKS_UNDO, Step

_NAMED_AT_MOST = 20


def begin(run: Run, step: Step, items: Iterable[Item]) -> Transition[Run]:
    """Begin to call the items, or to undo them if the run is being undone."""
    handlers = {name: _handler(run, step, name) for name in step.calls}
    idempotent = tuple(name for name, it in handlers.items() if it and not it.once)
    return _go_on(run, step, FanOut(tuple(items), step.limit, idempotent))


def advance(run: Run, step: Step, fan_out: FanOut, input: object) -> Transition[Run]:
    """When nothing is left `open` in its state's `fan_out`, the step is over."""
    if isinstance(input, RetryRequested):
        repeatable = [it for it in fan_out.open if _can_repeat(run, step, fan_out, it)]
        return _go_on(run, step, fan_out, again=repeatable)
    if not isinstance(input, Resolved):
        return _go_on(run, step, _after_outcome(run, fan_out, input))
    decided = _to_decide(fan_out, input.item)
    item = fan_out.items[decided.position]
    forward = run.direction is FORWARD
    if isinstance(input.decision, Succeeded):
        output = item.input if input.decision.entity is None else input.decision.entity
        return _go_on(run, step, fan_out.succeeded(decided, output if forward else {}))
    if input.decision.call_again and not is_winding_down(run):
        return _go_on(run, step, fan_out, again=[decided], had_no_effect=True)
    if forward:
        why = f"{_named(run, item.name)} was found to have had no effect."
        return _go_on(run, step, fan_out.failed(decided, why))
    return _go_on(run, step, fan_out, again=[decided])


def _after_outcome(run: Run, fan_out: FanOut, input: object) -> FanOut:
    """Any input but the outcome of a call that is under way changes nothing."""
    forward = run.direction is FORWARD
    call = input.command if isinstance(input, CommandFailed) else input
    if not isinstance(call, RunItem | ItemSucceeded | UndoItem | ItemUndone):
        return fan_out
    called = fan_out.find(call.item)
    is_expected = call.step == run.step and isinstance(call, RunItem | ItemSucceeded) == forward
    if not is_expected or called is None or called.doubt:
        return fan_out
    match input:
        case ItemSucceeded(entity=answer) | ItemUndone(hints=answer):
            return fan_out.succeeded(called, answer)
        case CommandFailed(reason=reason, certain=True) if forward:
            return fan_out.failed(called, reason)
        case CommandFailed(reason=reason, certain=certain):
            verdict = "was refused" if certain else "may or may not have run"
            why = f"{_named(run, call.item)}{'' if forward else ': its undo'} {verdict}: {reason}"
            return fan_out.replaced(evolve(called, doubt=why, certain=certain))
    return fan_out


def _go_on(
    run: Run,
    step: Step,
    fan_out: FanOut,
    again: Sequence[OpenItem] = (),
    *,
    had_no_effect: bool = False,
) -> Transition[Run]:
    """Repeat the calls of `again`, and begin further items in the lanes that are free.

    A call that `had_no_effect` is issued as a new one, so a cancel or a failure still stops it.
    """
    forward = run.direction is FORWARD
    is_stopping = forward and (run.cancelled or fan_out.failure is not None)
    repeated = [OpenItem(it.position, it.lane) for it in again]
    for opened in repeated:
        fan_out = fan_out.replaced(opened)
    fan_out, added = (fan_out, []) if is_stopping else fan_out.filled()
    effects = []
    for opened in (*repeated, *added):
        item = fan_out.items[opened.position]
        if _handler(run, step, call_of(item.name)):
            command = _command(run, step, item, repeated=opened in repeated and not had_no_effect)
            effects.append(
                Issue(command, request_id=item_key(run.key, item.name), lane=f"item {opened.lane}")
            )
        else:
            why = f"{_named(run, item.name)} {LACKS_UNDO}"
            fan_out = fan_out.replaced(evolve(opened, doubt=why))
    return Transition(_with_items(run, fan_out), tuple(effects))


def _with_items(run: Run, fan_out: FanOut) -> Run:
    """The run, in the phase that follows from its items."""
    if fan_out.open and all(it.doubt for it in fan_out.open):
        doubt = "\n".join(it.doubt or "" for it in fan_out.open[:_NAMED_AT_MOST])
        return evolve(run, phase=Phase.UNKNOWN, doubt=doubt, fan_out=fan_out)
    if run.phase is Phase.STARTED and not (fan_out.outcomes or is_winding_down(run)):
        phase = Phase.STARTED
    else:
        phase = Phase.IN_PROGRESS if run.direction is FORWARD else Phase.COMPENSATING
    return evolve(run, phase=phase, doubt=None, fan_out=fan_out)


def _command(run: Run, step: Step, item: Item, *, repeated: bool) -> RunItem | UndoItem:
    if run.reason is None:
        return RunItem(step=step.name, entity=item.input, item=item.name, repeated=repeated)
    return UndoItem(
        step=step.name,
        entity=item.input,
        output=item.output,
        # The entity of an `each` is as large as all its items, so no item's command holds it.
        last_entity=run.entity if step.kind == "parallel" else None,
        reason=run.reason,
        hints=run.hints,
        item=item.name,
    )


def _handler(run: Run, step: Step, call: str) -> Handler | None:
    calls = step.calls[call]
    return calls.run if run.direction is FORWARD else calls.undo


def _named(run: Run, name: ItemName) -> str:
    return f"{'Call' if isinstance(name, str) else 'Item'} {name!r} of step {run.step!r}"


def _to_decide(fan_out: FanOut, name: ItemName | None) -> OpenItem:
    doubts = list(fan_out.doubts)
    if name is None and len(doubts) == 1:
        name = doubts[0]
    found = None if name is None else fan_out.find(name)
    if not (found and found.doubt):
        listed = ", ".join(map(repr, doubts[:_NAMED_AT_MOST])) or "none"
        raise ReactionError(f"Say with item= which item is decided. Those in doubt are: {listed}.")
    return found


def _can_repeat(run: Run, step: Step, fan_out: FanOut, it: OpenItem) -> bool:
    """Whether a call in doubt is safe to repeat, by both its own release and this one."""
    call = call_of(fan_out.items[it.position].name)
    handler = _handler(run, step, call)
    return bool(
        it.doubt and handler and (it.certain or (call in fan_out.idempotent and not handler.once))
    )


def attention(run: Run, step: Step, fan_out: FanOut) -> Attention | None:
    doubts = [it for it in fan_out.open if it.doubt]
    if not doubts:
        return None
    items = [fan_out.items[it.position] for it in doubts]
    return Attention(
        reason=run.doubt or doubts[0].doubt or "",
        parks=run.doubt is not None,
        uncertainties=tuple(
            Uncertainty(
                saga_id=run.id,
                step=step.name,
                direction=run.direction,
                idempotency_key=item_key(run.key, item.name),
                input=deepcopy(item.input),
                version=0,
                item=item.name,
            )
            for item in items
        ),
        actions=tuple(_actions(run, step, fan_out)),
    )


def _actions(run: Run, step: Step, fan_out: FanOut) -> Iterator[Action]:
    names = list(fan_out.doubts)
    what = f"{step.name} item {names[0]}" if len(names) == 1 else f"the named item of {step.name}"
    has_handler = any(_handler(run, step, call_of(name)) for name in names)
    yield from decisions(
        what,
        undoing=run.direction is not FORWARD,
        has_undo=has_handler,
        winding_down=is_winding_down(run),
    )
    if any(_can_repeat(run, step, fan_out, it) for it in fan_out.open):
        yield Action("retry", "Retry", "Repeats the calls that are safe to, under the same keys.")


def summarise(before: Run, input: object, after: Run) -> FanOutSummary | None:
    """What to store within an `each`, or None to store the run whole.

    That includes the turn to undoing it, so items whose outputs are too large to store together can
    still be undone. What a retry does depends on the release, so it is never left to be replayed.
    """
    fan_out = after.fan_out
    if not (before.fan_out and fan_out and after.step == before.step):
        return None
    if isinstance(input, RetryRequested) or call_of(fan_out.items[0].name):
        return None
    unknown = tuple(fan_out.doubts)
    return FanOutSummary(
        step=after.step,
        phase=after.phase.value,
        items=len(fan_out.items),
        succeeded=sum(map(len, fan_out.outcomes)),
        open=len(fan_out.open),
        unknown=unknown,
        undoing=after.direction is not FORWARD,
        key=after.key if unknown else "",
    )
