"""Describing an instance and its timeline, for both the terminal and the browser."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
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
    Subscribe,
    Timeout,
    Unsubscribe,
    Withdraw,
)
from .formatting import clipped, counted, span, stamp, visible
from .transactions import RUN, SUMMARY, FanOutProgress, call_name, progress_of, run_of
from .values import Change, compare, inline, name_of, type_of

Tone: TypeAlias = Literal["plain", "quiet", "warn", "bad", "operator"]

_FLOW = "saga.Flow"
_LOOK_BACK = 100
_BOOKKEEPING = {
    RUN: ("id", "step", "key", "finished", "repeatable", "doubt", "undo_in_doubt", "fan_out"),
    _FLOW: ("step", "entered", "visits"),
}
_VERBS = {
    "saga.RunStep": "run",
    "saga.RunItem": "run",
    "saga.UndoStep": "undo",
    "saga.UndoItem": "undo",
}
_SUBJECTS = {
    "saga.RunStep": ("a step", "step"),
    "saga.UndoStep": ("an undo", "the undo of"),
    "saga.RunItem": ("a call", "a call of"),
    "saga.UndoItem": ("an undo", "an undo of"),
    "saga.ItemSucceeded": ("a call's outcome", "a call's outcome in"),
    "saga.ItemUndone": ("an undo's outcome", "an undo's outcome in"),
    "saga.ChildEnded": ("a child's end", "a child's end in"),
}
"""For each class: its name alone, and the words to put before the name of its step."""


@frozen
class Entry:
    record: Record
    title: str
    tone: Tone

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
    def effects(self) -> list[tuple[str, str]]:
        effects = list(map(_effect, self.record.effects))
        if self.record.kind == "withdrawn":
            return [("drop", what) for _, what in effects]
        return effects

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
        return compare(self.record.before, self.record.state)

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
    """The same, described. A state that follows summaries is compared with the last whole one."""
    whole = run = None
    for record in read_records(reader, saga, id, first - _LOOK_BACK, last):
        if type_of(record.before) == SUMMARY:
            record = evolve(record, before=whole)
        if type_of(record.state) == RUN:
            whole = record.state
        if record.version >= first:
            entry = describe(record)
            restarts = run not in (None, record.run)
            yield (
                evolve(entry, title=f"{entry.title} began run {record.run}") if restarts else entry
            )
        run = record.run


def timeline_length(reader: Reader, saga: str, id: str, instance: Instance | None) -> int:
    """The number of entries. An id with no instance may still have early events or audits."""
    return instance.version if instance else sum(1 for _ in reader.timeline(saga, id))


def describe(record: Record) -> Entry:
    subject = subject_name(record.trouble.subject, record.step) if record.trouble else ""
    name = input_name(record.input)
    match record.kind:
        case "applied":
            title, tone = _applied(record.input, record.step_before or "the step")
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
            return Entry(record, f"{name} came after the end, and was not applied", "warn")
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
            call = _sentence(record.subject) if " " in record.subject else record.subject
            return Entry(record, f"{call} was postponed until {stamp(record.until)} UTC", "quiet")
        case "failed":
            return Entry(record, f"Error in {subject}", "warn")
        case "parked":
            return Entry(record, f"Parked by {subject}", "bad")
        case "audit":
            assert record.audit
            detail = f" ({record.audit.detail})" if record.audit.detail else ""
            return Entry(record, f"{record.audit.actor}: {record.audit.action}{detail}", "operator")
        case "migrated":
            return Entry(record, "Migrated", "operator")
        case "requeued":
            return Entry(record, "Queued again for the new version", "quiet")
        case "ended":
            return Entry(record, "Ended", "quiet")
    assert_never(record.kind)


def subject_name(subject: str, step: str | None = None) -> str:
    """What an error or a postponement is about, without the names of a transaction's classes."""
    if subject not in _SUBJECTS:
        return subject.removeprefix("saga.")
    alone, of_step = _SUBJECTS[subject]
    return f"{of_step} {step}" if step else alone


def in_plain_words(text: str, instance: Instance) -> str:
    """An instance's reason, or an action's consequence, with `subject_name` for its subjects."""
    for subject in {trouble.subject for trouble in instance.troubles} & _SUBJECTS.keys():
        name = subject_name(subject)
        text = re.sub(rf"(?m)(^|(?<= )(input|command) ){re.escape(subject)}\b", name, text)
    return text


def input_name(input: Any) -> str:
    match input:
        case Timeout():
            return f"Timer {input.name}"
        case {"$type": "saga.ChildEnded", "$value": child}:
            return f"The end of child {_child_name(child)}"
        case {"$type": "saga.ItemSucceeded" | "saga.ItemUndone"}:
            return f"The outcome of {_call_name(input)}"
    return name_of(input) or "An input"


def _applied(input: Any, step: str) -> tuple[str, Tone]:
    match input:
        case Timeout():
            return f"Timer {input.name} fired", "plain"
        case {"$type": "saga.StepSucceeded"}:
            return f"Step {input['step']} succeeded", "plain"
        case {"$type": "saga.StepUndone"}:
            return f"Step {input['step']} was undone", "plain"
        case {"$type": "saga.ItemSucceeded"}:
            return f"{_sentence(_call_name(input))} succeeded", "plain"
        case {"$type": "saga.ItemUndone"}:
            return f"{_sentence(_call_name(input))} was undone", "plain"
        case {"$type": "saga.ChildEnded", "$value": {"success": _} as child}:
            return f"Child {_child_name(child)} succeeded", "plain"
        case {"$type": "saga.ChildEnded", "$value": child}:
            return f"Child {_child_name(child)} failed", "warn"
        case {"$type": "saga.CommandFailed", "command": command, "certain": certain}:
            verb = _VERBS.get(type_of(command))
            call = f"{verb} {_call_name(command)}" if verb else name_of(command)
            return (f"Refused: {call}", "warn") if certain else (f"Outcome unknown: {call}", "bad")
        case {"$type": "saga.Resolved", "decision": decision}:
            effect = "took effect" if name_of(decision) == "Succeeded" else "had no effect"
            return (
                f"Resolved: the call for {call_name(step, input.get('item'))} {effect}",
                "operator",
            )
    return input_name(input), "plain"


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _child_name(child: dict[str, Any]) -> str:
    return f"{child['saga']} {child['saga_id']}".rstrip()


def _call_name(data: dict[str, Any]) -> str:
    return call_name(data["step"], data.get("item"))


def _call_with_item(command: dict[str, Any]) -> str:
    """The calls of a `parallel` are all given the entity, so only an `each` shows its item."""
    has_item = isinstance(command.get("item"), int)
    return (
        f"{_call_name(command)}: {inline(command['entity'])}" if has_item else _call_name(command)
    )


def _timer_name(effect: StartTimeout | StartTimeoutAt | CancelTimeout) -> str:
    """As an instance lists it."""
    return effect.name if effect.key is None else f"{effect.name}[{effect.key}]"


def _effect(effect: Effect) -> tuple[str, str]:
    match effect:
        case Issue():
            command = effect.command
            verb = _VERBS.get(type_of(command), "send")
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
            return "arm", f"{_timer_name(effect)} for {span(effect.after)}"
        case StartTimeoutAt():
            return "arm", f"{_timer_name(effect)} for {stamp(effect.at)} UTC"
        case CancelTimeout():
            return "disarm", _timer_name(effect)
    assert_never(effect)


def status_label(instance: Instance) -> str:
    """The instance's status, or a more specific word such as "retrying" or "unknown"."""
    if instance.outcome in (Outcome.FAILED, Outcome.CANCELLED):
        return str(instance.outcome.value)
    phase = run_of(instance).get("phase")
    if phase in ("unknown", "compensating", "failed") and not instance.troubles:
        return str(phase)
    if instance.cancelled and instance.status is Status.ACTIVE:
        return "cancelling"
    if instance.retry_at and not instance.reason:
        return "retrying" if instance.attempts else "postponed"
    return instance.status.value


def lane_notes(instance: Instance) -> list[tuple[str, str]]:
    """Each named lane that has unsent commands, with how it stands. A run's lanes are its own."""
    if run_of(instance):
        return []
    parked = {trouble.lane for trouble in instance.troubles}
    return [
        (
            visible(name),
            f"{counted(unsent, 'command')} to send{', parked' if name in parked else ''}",
        )
        for name, unsent in sorted(instance.lanes.items())
    ]


def status_note(instance: Instance) -> str:
    """One line on why an instance is stuck, being undone or still sending. Empty if it is not."""
    if instance.reason:
        return in_plain_words(instance.reason, instance).partition("\n")[0]
    if instance.attempts and instance.retry_at:
        return f"A command has failed {counted(instance.attempts, 'time')}, and will be retried."
    if reason := run_of(instance).get("reason"):
        return str(reason)
    return f"{counted(instance.unsent, 'command')} to send." if instance.unsent else ""
