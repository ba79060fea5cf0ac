"""Describing an instance and its timeline, for both the terminal and the browser."""

from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import groupby, islice, takewhile
from typing import Any, Literal, TypeAlias, assert_never

from attrs import evolve, frozen

from .. import (
    CancelTimeout,
    Effect,
    Instance,
    Issue,
    Outcome,
    Publish,
    Reader,
    Record,
    Spawn,
    StartTimeout,
    StartTimeoutAt,
    Status,
    Store,
    Subscribe,
    Timeout,
    Unsubscribe,
    Withdraw,
)
from ..engine.faults import plain_name
from ..engine.journal import stored_key, timer_id
from ..model.text import timer_words
from ..operations.commands import CommandStatus, commands_of
from ..operations.editions import outlines
from ..operations.timeline import failure_of
from ..stores.values import Row
from .formatting import clipped, counted, sentence, span, stamp, visible
from .sending import standing, tone_of
from .transactions import (
    RUN,
    SUMMARY,
    VERBS,
    FanOutProgress,
    call_name,
    calls_again,
    is_undoing,
    progress_of,
    run_of,
)
from .values import Change, compare, inline, name_of, type_of

Tone: TypeAlias = Literal["plain", "quiet", "warn", "bad", "operator"]

_FLOW = "saga.Flow"
_LOOK_BACK = 100
_BOOKKEEPING = {
    RUN: (
        "id",
        "step",
        "key",
        "finished",
        "repeatable",
        "doubt",
        "undo_in_doubt",
        "fan_out",
        "erasure",
    ),
    _FLOW: ("step", "entered", "visits"),
}
_COMMANDS_AT_ONCE = 250


@frozen
class EffectLine:
    verb: str
    what: str
    fate: str = ""
    """For a command: what became of it, or what it is waiting for."""
    tone: str = ""


@frozen
class Entry:
    record: Record
    title: str
    tone: Tone
    before: Any = None
    """The state to compare with."""
    commands: tuple[CommandStatus, ...] = ()
    steps: Collection[str] = ()
    """The names of its saga's steps, in any version."""

    @property
    def input(self) -> str | None:
        """What the input holds, on one line. None if the title says it all."""
        input = self.record.input
        match input:
            case {"$type": "saga.ChildEnded", "$value": {"success": given} | {"failure": given}}:
                return f"gave {inline(given)}"
            case {"$type": "saga.ItemSucceeded", "entity": given}:
                return f"gave {inline(given)}"
            case {"$type": "saga.ItemUndone", "hints": given}:
                return f"gave {inline(given) if given else 'no hints'}"
            case {
                "$type": "saga.CommandFailed",
                "command": {"$type": "saga.RunItem" | "saga.UndoItem"} as command,
            }:
                return f"{_call_with_item(command)} · {clipped(input['reason'], 200)}"
        is_in_title = isinstance(input, Timeout) or type_of(input).startswith("saga.")
        return None if input is None or is_in_title else inline(input)

    @property
    def effects(self) -> list[EffectLine]:
        commands = iter(self.commands)
        lines = []
        for effect in self.record.effects:
            verb, what = effect_words(effect, self.steps)
            if self.record.kind == "withdrawn":
                lines.append(EffectLine("drop", what))
            elif isinstance(effect, Issue) and (command := next(commands, None)):
                lines.append(EffectLine(verb, what, standing(command), tone_of(command)))
            else:
                lines.append(EffectLine(verb, what))
        return lines

    @property
    def attempt(self) -> str | None:
        record = self.record
        if not (record.started and record.ended):
            return None
        took = record.ended - record.started
        usual = record.attempt == 1 and not record.trouble
        parts = ["" if usual else f"attempt {record.attempt}", f"took {span(took)}" if took else ""]
        return ", ".join(filter(None, parts))

    @property
    def move(self) -> str | None:
        record = self.record
        if record.state is None or record.step == record.step_before:
            return None
        return f"{record.step_before or ''} → {record.step or 'end'}".strip()

    @property
    def progress(self) -> FanOutProgress | None:
        return progress_of(self.record.state)

    @cached_property
    def state(self) -> list[Change]:
        if type_of(self.record.state) == SUMMARY:
            return []
        return compare(self.before, self.record.state)

    @property
    def changes(self) -> list[Change]:
        """The changes of state, without the fields that a builder keeps for itself."""
        own = _BOOKKEEPING.get(type_of(self.record.state), ())
        empty = (None, "null", "{}", "false") if own else (None,)
        return [
            change
            for change in self.state
            if change.changed
            and change.path.partition("[")[0] not in own
            and not (change.before in empty and change.after in empty)
        ]


def read_records(reader: Reader, saga: str, id: str, first: int, last: int) -> Iterator[Record]:
    """Entries `first` to `last` of a timeline.

    Reading starts earlier, so that the first entry knows the state before it.
    """
    timeline = reader.timeline(saga, id, max(1, first - _LOOK_BACK))
    return (
        record
        for record in takewhile(lambda record: record.version <= last, timeline)
        if record.version >= first
    )


def read_entries(reader: Reader, saga: str, id: str, first: int, last: int) -> Iterator[Entry]:
    """Entries `first` to `last`, each with its title and the status of its commands."""
    commands = commands_of(reader, saga, id)
    versions = (it for it in outlines(reader.store).values() if it.name == saga)
    steps = {step.name for outline in versions for step in outline.steps}
    entries = _described(read_records(reader, saga, id, first - _LOOK_BACK, last), first, steps)
    while commands and (some := list(islice(entries, _COMMANDS_AT_ONCE))):
        issued = commands.issued(some[0].record.version, some[-1].record.version)
        by_version = {at: tuple(alike) for at, alike in groupby(issued, lambda it: it.version)}
        yield from (evolve(it, commands=by_version.get(it.record.version, ())) for it in some)


def _described(records: Iterator[Record], first: int, steps: Collection[str]) -> Iterator[Entry]:
    """Describe the records from `first` on. Earlier ones only give the state to compare with."""
    whole = run = state = None
    for record in records:
        if record.version >= first:
            before = whole if type_of(record.before) == SUMMARY else record.before
            entry = evolve(_describe(record, state, steps), before=before, steps=steps)
            if run not in (None, record.run):
                entry = evolve(entry, title=f"{entry.title} began run {record.run}")
            yield entry
        if type_of(record.state) == RUN:
            whole = record.state
        state = state if record.state is None else record.state
        run = record.run


def timeline_length(reader: Reader, saga: str, id: str, instance: Instance | None) -> int:
    """The number of entries. An id with no instance may still have early events or audits."""
    return instance.version if instance else sum(1 for _ in reader.timeline(saga, id))


def _describe(record: Record, state: Any, steps: Collection[str]) -> Entry:
    """Give a record its title. `state` is the instance's before it, or None if not known."""
    subject = record.trouble.subject if record.trouble else ""
    if record.trouble and record.trouble.side == "timer":
        subject = timer_words(subject, steps)
    name = input_name(record.input)
    match record.kind:
        case "applied":
            title, tone = _applied(record, state, steps)
            if record.reason is not None and type_of(record.state) != RUN:
                return Entry(record, f"{title}, and it ended as failed: {record.reason}", "warn")
            is_late = type_of(record.before) == _FLOW and record.step_before is None
            return Entry(record, f"{title}, after the end" if is_late else title, tone)
        case "waiting":
            return Entry(record, f"{name} had to wait", "quiet")
        case "early":
            return Entry(record, f"{name} came before the start", "quiet")
        case "unapplied":
            return Entry(record, f"{name} belongs before the start, and was not applied", "warn")
        case "ignored":
            return Entry(record, f"{name} was ignored", "quiet")
        case "late":
            is_running = type_of(state) in (RUN, SUMMARY) and state["step"] is not None
            when = "the wait for it was over" if is_running else "the end"
            return Entry(record, f"{name} came after {when}, and was not applied", "warn")
        case "rejected":
            return Entry(record, f"{name} was rejected: {record.reason}", "quiet")
        case "withdrawn":
            title = f"Withdrew {counted(len(record.effects), 'command')}"
            if record.uncertain:
                return Entry(record, f"{title}, which may have had its effect", "warn")
            return Entry(record, title, "plain")
        case "departed":
            return Entry(record, "Noted what became of earlier commands", "quiet")
        case "postponed":
            assert record.subject and record.until
            call = sentence(record.subject) if type_of(state) in (RUN, SUMMARY) else record.subject
            return Entry(record, f"{call} was postponed until {stamp(record.until)} UTC", "quiet")
        case "failed":
            return Entry(record, f"Error in {subject}", "warn")
        case "parked":
            return Entry(record, f"Parked by {subject}", "bad")
        case "audit":
            assert record.audit
            detail = f" ({record.audit.detail})" if record.audit.detail else ""
            detail += f" of entry #{record.about[0]}" if record.about else ""
            return Entry(record, f"{record.audit.actor}: {record.audit.action}{detail}", "operator")
        case "migrated":
            return Entry(record, "Migrated", "operator")
        case "requeued":
            return Entry(record, "Queued again for the new version", "quiet")
        case "ended":
            return Entry(record, "Ended", "quiet")
    assert_never(record.kind)


def input_name(input: Any) -> str:
    match input:
        case Timeout():
            return f"Timer {input.name}"
        case {"$type": "saga.ChildEnded", "$value": child}:
            return f"The end of child {_child_name(child)}"
        case {"$type": "saga.ItemSucceeded" | "saga.ItemUndone"}:
            return f"The outcome of {_call_name(input)}"
        case {"$type": "saga.StepSucceeded"}:
            return f"The outcome of step {input['step']}"
        case {"$type": "saga.StepUndone"}:
            return f"The outcome of the undo of {input['step']}"
        case {"$type": "saga.CommandFailed", "command": command}:
            return f"The failure of {_command_name(command)}"
        case {"$type": "saga.CancelRequested" | "saga.RetryRequested" | "saga.Resolved" as name}:
            return sentence(plain_name(name))
    return name_of(input) or "An input"


def _applied(record: Record, state: Any, steps: Collection[str]) -> tuple[str, Tone]:
    match input := record.input:
        case Timeout():
            return f"{sentence(timer_words(input.name, steps, 'Timer '))} fired", "plain"
        case {"$type": "saga.StepSucceeded"}:
            return f"Step {input['step']} succeeded", "plain"
        case {"$type": "saga.StepUndone"}:
            return f"Step {input['step']} was undone", "plain"
        case {"$type": "saga.ItemSucceeded"}:
            return f"{sentence(_call_name(input))} succeeded", "plain"
        case {"$type": "saga.ItemUndone"}:
            return f"{sentence(_call_name(input))} was undone", "plain"
        case {"$type": "saga.ChildEnded", "$value": {"success": _} as child}:
            return f"Child {_child_name(child)} succeeded", "plain"
        case {"$type": "saga.ChildEnded", "$value": child}:
            return f"Child {_child_name(child)} failed", "warn"
        case {"$type": "saga.CommandFailed", "command": command, "certain": certain}:
            call = _command_name(command)
            return (f"Refused: {call}", "warn") if certain else (f"Outcome unknown: {call}", "bad")
        case {"$type": "saga.Resolved"}:
            return f"Resolved: {decided(record, state)}", "operator"
        case {"$type": "saga.CancelRequested"}:
            return "It was told to wind down", "operator"
        case {"$type": "saga.RetryRequested"}:
            return "It was told to call again", "operator"
    return input_name(input), "plain"


def decided(record: Record, state: Any) -> str:
    """What the decision in an entry said. `state` is the run as it was before."""
    decision = record.input["decision"]
    call = call_name(record.step_before or "the step", record.input.get("item"))
    succeeded = name_of(decision) == "Succeeded"
    effect = "took effect" if succeeded else "had no effect"
    if not isinstance(state, dict):
        return f"the call or undo that was in doubt {effect}"
    if not is_undoing(state):
        if calls_again(record, state):
            effect += ", and is to be made again"
        elif decision.get("call_again"):
            effect += ", and is not made again, as the run is winding down"
        return f"the call for {call} {effect}"
    return f"{call} has been undone" if succeeded else f"the undo of {call} had no effect"


def _command_name(command: Any) -> str:
    verb = VERBS.get(type_of(command))
    return f"{verb} {_call_name(command)}" if verb else name_of(command)


def _child_name(child: dict[str, Any]) -> str:
    return f"{child['saga']} {child['saga_id']}".rstrip()


def _call_name(data: dict[str, Any]) -> str:
    return call_name(data["step"], data.get("item"))


def _call_with_item(command: dict[str, Any]) -> str:
    """A call's name and, in an `each`, the item that it is given."""
    has_item = isinstance(command.get("item"), int)
    return (
        f"{_call_name(command)}: {inline(command['entity'])}" if has_item else _call_name(command)
    )


def _timer(effect: StartTimeout | StartTimeoutAt | CancelTimeout, steps: Collection[str]) -> str:
    return timer_words(timer_id(effect.name, stored_key(effect.key)), steps)


def effect_words(effect: Effect, steps: Collection[str] = ()) -> tuple[str, str]:
    """A verb, and its object."""
    match effect:
        case Issue():
            command = effect.command
            verb = VERBS.get(type_of(command), "send")
            what = inline(command) if verb == "send" else _call_with_item(command)
            notes = {
                "to": effect.target,
                "key": effect.request_id,
                "lane": verb == "send" and effect.lane,
                "hints": verb == "undo" and command["hints"] and inline(command["hints"]),
            }
            return verb, " · ".join([what, *(f"{k} {it}" for k, it in notes.items() if it)])
        case Withdraw(what):
            # The journal gives the names of classes as one str.
            return "withdraw", f"every {what}" if isinstance(what, str) else inline(what)
        case Publish():
            return "publish", inline(effect.event)
        case Subscribe() | Unsubscribe():
            verb = "subscribe to" if isinstance(effect, Subscribe) else "unsubscribe from"
            return verb, f"{effect.event_type} · key {effect.key}"
        case Spawn():
            child = f"{effect.saga} {effect.id}" if effect.id else effect.saga
            return "spawn", f"{child} from {inline(effect.start)}{' · detached' * effect.detached}"
        case StartTimeout():
            return "arm", f"{_timer(effect, steps)} for {span(effect.after)}"
        case StartTimeoutAt():
            return "arm", f"{_timer(effect, steps)} for {stamp(effect.at)} UTC"
        case CancelTimeout():
            return "disarm", _timer(effect, steps)
    assert_never(effect)


def status_label(instance: Instance) -> str:
    """The instance's status, or a more specific word such as "retrying" or "unknown"."""
    if instance.outcome in (Outcome.FAILED, Outcome.CANCELLED):
        return str(instance.outcome.value)
    phase = run_of(instance).get("phase")
    if phase in ("unknown", "compensating", "failed") and not instance.troubles:
        return str(phase)
    if instance.doubt and not instance.troubles:
        return "unknown"
    if instance.cancelled and instance.status is Status.ACTIVE:
        return "cancelling"
    if instance.retry_at and not instance.reason:
        return "retrying" if instance.attempts else "postponed"
    return instance.status.value


def shown_lanes(instance: Instance) -> dict[str, int]:
    """Unsent commands by named lane. A run shows none, as its lanes only serve its fan-outs."""
    return {} if run_of(instance) else dict(sorted(instance.lanes.items()))


def lane_notes(instance: Instance) -> list[tuple[str, str]]:
    """Each of the `shown_lanes`, with how it stands."""
    parked = {trouble.lane for trouble in instance.troubles}
    return [
        (
            visible(name),
            f"{counted(unsent, 'command')} to send{', parked' if name in parked else ''}",
        )
        for name, unsent in shown_lanes(instance).items()
    ]


def live_children(instance: Instance) -> str:
    return counted(instance.children, "live child", "live children")


def why_parked(instance: Instance) -> str:
    """Its `reason`, with a step's timer in words."""
    reason = instance.reason or ""
    for timer in (it.subject for it in instance.troubles if it.side == "timer"):
        reason = reason.replace(f"{timer}: ", f"{timer_words(timer, [instance.step])}: ", 1)
    return reason


def why_failed(store: Store, row: Row, instance: Instance) -> str:
    """Why a run is or was being undone, or the `Failure` that another saga ended with."""
    reason = run_of(instance).get("reason")
    return (failure_of(store, row) or "") if reason is None else str(reason)


def status_note(instance: Instance, failure: str) -> str:
    """Why an instance is stuck, has failed or is still sending. `failure` is from `why_failed`."""
    if instance.reason:
        return why_parked(instance).partition("\n")[0]
    if instance.attempts and instance.retry_at:
        return f"A command has failed {counted(instance.attempts, 'time')}, and will be retried."
    if failure:
        return failure
    return f"{counted(instance.unsent, 'command')} to send." if instance.unsent else ""
