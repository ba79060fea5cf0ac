"""The rules for events and timers.

- An input is applied whole or not at all. One that fails parks its instance, and stays first among
  those that wait.
- Inputs are applied in the order they came, each after the timers that were due by its time.
- One that comes after the end restarts the instance, goes to its `on_late`, or is only recorded.
"""

from msgspec.structs import replace

from ..model.effects import Rejection
from ..model.errors import ReactionError, UnreadableError
from ..model.events import Event
from ..model.ids import digest
from ..model.inputs import CancelRequested, CommandFailed, Timeout
from .change import Change, append, fail, is_left, is_on_newer_version, observe, park, queue, update
from .early import admit_early, ask_about_order, hold
from .faults import Fault, printable
from .inputs import EventArrived, EventRejected, TimerDue, Unstorable
from .instance import InstanceState
from .journal import Ignored, Late, Rejected, StoredEntry, Waiting, key_of
from .messages import (
    APPLIED,
    IGNORED,
    PARKED,
    REJECTED,
    STARTED,
    WAITING,
    Disposition,
    Message,
    metadata_of,
    time_of,
)
from .observations import Kind
from .reading import compiled_for, inbox, message_of
from .transitions import decide, enact, end, prepare

TIMERS_IN_A_ROW = 10_000
_INPUTS_AT_ONCE = 1000
_BYTES_AT_ONCE = 4 * 2**20


def on_event(change: Change, input: EventArrived) -> None:
    if input.versions is not None:
        instance = change.instance
        version = instance.requirements.version or change.saga.latest.saga.version
        if version in change.saga.versions and version not in input.versions:
            change.disposition = IGNORED if instance.started else hold(change, input.message)
            return
    change.disposition = receive(change, input.message)


def on_rejected(change: Change, input: EventRejected) -> None:
    progress = change.instance.progress
    saga = change.saga.latest.saga
    may_count = saga.late or saga.routing.restartable or is_on_newer_version(change)
    if progress.ended and input.side != "routing" and not may_count:
        change.disposition = IGNORED
        return
    queue(change, Waiting(change.now), input.event, logged=True)
    change.disposition = WAITING
    if not (progress.troubles or progress.waiting):
        change.disposition = PARKED
        park(change, input.side, input.fault)


def on_timer(change: Change, input: TimerDue) -> None:
    if change.instance.progress.waiting:
        resume(change)
    due = change.instance.due
    if due is not None and due <= input.until and not change.instance.progress.waiting:
        _fire(change, input.in_a_row)


def on_unstorable(change: Change, input: Unstorable) -> None:
    progress = change.instance.progress
    if progress.troubles:
        return
    if progress.waiting:
        park(change, "input", replace(input.fault, subject="a waiting input"))
    elif input.side == "timer" and progress.timers:
        park(change, "timer", replace(input.fault, subject=_next_timer(change)))


def receive(change: Change, message: Message) -> Disposition:
    """Apply an input, or put it behind those that wait."""
    progress = change.instance.progress
    if progress.ended and not _counts_after_the_end(change, message):
        disposition: Disposition | None = _record_late(change, message)
    elif progress.troubles or progress.waiting:
        return _wait(change, message, WAITING)
    else:
        disposition = _consume(change, message)
    if disposition is None:
        return _wait(change, message, PARKED if change.instance.progress.troubles else WAITING)
    if disposition is IGNORED and not _keeps_late_inputs(change):
        observe(change, "ignored", message.name, message.metadata)
    elif disposition is STARTED and progress.has_early:
        admit_early(change, message)
        resume(change)
    return disposition


def resume(change: Change) -> bool:
    """Apply a batch of the inputs that wait. True if more could be applied at once."""
    progress = change.instance.progress
    if not progress.waiting or progress.troubles or is_left(change):
        return False
    try:
        batch = list(inbox(change, _INPUTS_AT_ONCE))
    except UnreadableError as error:
        fail(change, "input", "a waiting input", error)
        return False
    written = 0
    for stored in batch:
        if written > _BYTES_AT_ONCE:
            return True
        count = len(change.entries)
        try:
            message = message_of(change, stored)
        except Exception as error:
            fail(change, "input", "a waiting input", error)
            return False
        assert isinstance(stored.entry, Waiting)
        matters = not change.instance.progress.ended or _counts_after_the_end(change, message)
        if stored.entry.in_doubt and matters and not ask_about_order(change, message):
            return False
        had_early = change.instance.progress.has_early
        disposition = (
            _unapplied(change, message)
            if _is_unawaited(change, message)
            else _consume(change, message)
        )
        if disposition is None:
            return False
        written += sum(entry.size for entry in change.entries[count:])
        drop_input(change, stored)
        if disposition is STARTED and had_early:
            admit_early(change, message)
            return resume(change)
    return change.instance.progress.waiting > 0


def drop_input(change: Change, first: StoredEntry) -> None:
    waiting = max(change.instance.progress.waiting - 1, 0)
    position = first.position + 1 if waiting else 0
    update(change, waiting=waiting, inbox=position, order_in_doubt=False)


def _consume(change: Change, message: Message) -> Disposition | None:
    """Apply an input, after the timers due before it. None if that failed, and it must wait."""
    if change.instance.progress.timers:
        event = message.event
        fired = 0
        while (due := change.instance.due) is not None and due <= event.arrived:
            if due > time_of(event):
                break
            if not _fire(change, fired):
                return None
            fired += 1
    before = change.instance
    is_late = before.progress.ended
    if is_late and _restarts(change, message):
        change.instance = _restarted(before)
        is_late = False
    elif is_late and not is_answered_late(change, type(message.value)):
        return _unanswered(change, message)
    starting = not change.instance.requirements.version
    prepared = None
    try:
        compiled = compiled_for(change.saga, change.instance)
        if is_late or isinstance(
            message.value, compiled.saga.starts if starting else compiled.saga.events
        ):
            transition = decide(change, compiled, message)
            if type(transition) is Rejection:
                change.instance = before if starting else change.instance
                return _reject(change, message, transition.reason)
            prepared = prepare(change, compiled, transition, message)
    except Exception as error:
        change.instance = before if starting else change.instance
        fail(change, "input", message.name, error)
        return None
    if prepared:
        enact(change, compiled, prepared)
        if is_late:
            observe(change, "late", message.name, message.metadata)
        elif change.saga.observed:
            observe_applied(change, "started" if starting else "applied", message.name, message)
        return STARTED if starting else APPLIED
    if starting:
        return hold(change, message)
    append(change, Ignored(change.now, call=message.call), message.event, message.logged)
    if isinstance(message.value, CancelRequested) and before.progress.cancelled:
        end(change)  # Older code could not tell that this version does not wind itself down.
    return IGNORED


def _restarted(instance: InstanceState) -> InstanceState:
    """The instance as if it had not started, though it keeps its journal and unsent commands."""
    progress = instance.progress
    progress = replace(
        progress,
        ended=False,
        received=0,
        has_unknown_fields=False,
        run=progress.run + 1,
        run_start=instance.version + 1,
        barriers=(*progress.barriers, instance.version + 1) if instance.unsent else (),
        parent=None if progress.reported else progress.parent,
        reported=False,
        cancelled=False,
        failed=False,
    )
    needed = replace(instance.requirements, version=0)
    return replace(instance.without_state(), progress=progress, requirements=needed, earlier=None)


def _reject(change: Change, message: Message, reason: str) -> Disposition:
    append(change, Rejected(change.now, reason=printable(reason)), message.event, message.logged)
    observe(change, "rejected", message.name, message.metadata)
    return REJECTED


def _counts_after_the_end(change: Change, message: Message) -> bool:
    return is_answered_late(change, type(message.value)) or _restarts(change, message)


def _restarts(change: Change, message: Message) -> bool:
    is_start = change.saga.latest.saga.restarts_on(type(message.value))
    return is_start and not is_on_newer_version(change)


def is_answered_late(change: Change, cls: type) -> bool:
    """Whether the saga has an `on_late` for a class of input, or may have in a newer release."""
    if is_on_newer_version(change):
        return True
    version = change.instance.requirements.version
    late = change.saga.or_latest(version).saga.late
    return bool(version and late and issubclass(cls, late.types))


def _unanswered(change: Change, message: Message) -> Disposition | None:
    """Deal with an input that was still waiting at the end, and that no `on_late` takes.

    An uncertain `CommandFailed` parks the instance, as a command that fails after the end does.
    """
    failure = message.value
    if isinstance(failure, CommandFailed) and not failure.certain:
        why = f"It came after the end, and the saga has no on_late for it. {failure.reason}"
        park(change, "input", Fault(message.name, "LateFailure", why, traceback=""))
        return None
    return _record_late(change, message)


def _keeps_late_inputs(change: Change) -> bool:
    return change.instance.progress.ended and change.instance.started and not change.saga.per_event


def _record_late(change: Change, message: Message) -> Disposition:
    return _unapplied(change, message) if _keeps_late_inputs(change) else IGNORED


def _is_unawaited(change: Change, message: Message) -> bool:
    """Whether an event has waited until the step that it came for was over."""
    progress = change.instance.progress
    is_rigid = change.saga.latest.saga.outline.rigid
    return is_rigid and message.logged and not progress.subscriptions


def _unapplied(change: Change, message: Message) -> Disposition:
    append(change, Late(change.now, call=message.call), message.event, message.logged)
    change.instance = replace(change.instance, held=change.instance.held + 1)
    observe(change, "late", message.name, message.metadata)
    return IGNORED


def _next_timer(change: Change) -> str:
    timers = change.instance.progress.timers
    if len(timers) == 1 or change.instance.progress.timer_names:
        return next(iter(timers))
    return min(timers, key=lambda name: timers[name].due)


def _fire(change: Change, in_a_row: int) -> bool:
    instance = change.instance
    id = _next_timer(change)
    timer = instance.progress.timers[id]
    name = timer.name or id
    try:
        compiled = compiled_for(change.saga, instance)
        if name not in compiled.saga.outline.timers:
            raise UnreadableError(
                f"Timer {name!r} has no handler. Add .react_on_timeout({name!r}, ...)."
            )
        if in_a_row >= TIMERS_IN_A_ROW:
            raise ReactionError(f"Timer {name!r} keeps being armed for a time that has passed.")
        body, value = compiled.serializer.write(Timeout(instance.id, name, key_of(timer.key)))
        event = Event(
            source="timer",
            id=digest(change.saga.name, instance.id, timer.source, timer.cause, id),
            body=body,
            time=timer.due,
            arrived=change.now,
            correlation=timer.correlation or timer.cause,
            causation=timer.cause,
            headers=timer.headers,
        )
        message = Message(value, event, metadata_of(event), logged=False)
        prepared = prepare(change, compiled, decide(change, compiled, message), message, id)
    except Exception as error:
        fail(change, "timer", id, error)
        return False
    enact(change, compiled, prepared)
    observe_applied(change, "timer_fired", name, message)
    return True


def observe_applied(change: Change, kind: Kind, name: str, message: Message) -> None:
    observe(change, kind, name, message.metadata)
    if change.instance.progress.ended:
        observe(change, "completed", name, message.metadata)


def _wait(change: Change, message: Message, disposition: Disposition) -> Disposition:
    queue(change, Waiting(change.now, call=message.call), message.event, message.logged)
    observe(change, "waiting", message.name, message.metadata)
    return disposition
