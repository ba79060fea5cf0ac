"""The rules for commands: which call comes next, and what each outcome leads to.

- An instance's commands leave one at a time, in order.
- The intent to make a call that must not be repeated is stored first. Whoever finds that intent
  and no outcome knows only that the call may have happened.
- After three workers have died during one command, each attempt at it is recorded before it is
  made, so that it counts. A handler that kills its process is then retried, and at last parked.
"""

from msgspec.structs import replace

from ..model.errors import UnreadableError
from ..model.inputs import CommandFailed
from ..model.moments import to_moment
from .answers import DONE, reply, subject_of
from .change import Change, append, fail, is_left, is_outranked, observe, park, refuse, update
from .events import receive, resume
from .faults import Fault, printable
from .inputs import Call, CallEnded, CallStarting, Ending, Proceed, WorkerDied
from .instance import at_command
from .journal import UNREAD, Failed, Outgoing
from .messages import Timing
from .observations import Kind
from .reading import command_of, compiled_for, first_unsent, may_have_unknown_fields
from .reconciling import on_reconciled, reconciling_call

_DEATHS_BEFORE_WATCHING = 3
_POSTPONEMENT = 5 * 10**6
_BRIEF_ERROR = 200
_TRACEBACKS_PER_COMMAND = 4


def on_proceed(change: Change, input: Proceed) -> None:
    if change.instance.progress.waiting:
        resume(change)
    if not input.calls:
        return
    change.call = _next_command(change)
    if change.call or not input.reconcile:
        return
    progress = change.instance.progress
    if progress.reconcile_at is not None:
        is_due = not progress.reconciled or progress.reconcile_at <= change.now
        if is_due and not progress.troubles:
            try:
                change.call = reconciling_call(change)
            except Exception as error:
                return fail(change, "input", "its state", error)
            if change.call is None:
                update(change, reconcile_at=None)


def _next_command(change: Change) -> Call | None:
    progress = change.instance.progress
    while progress.unsent and "command" not in progress.troubles:
        if (change.instance.needs and is_left(change)) or (
            progress.retry_at or change.now
        ) > change.now:
            return None
        try:
            call = call_for(change, first_unsent(change))
        except Exception as error:
            fail(change, "command", "a queued command", error)
            return None
        if progress.calling or progress.watched:
            why = "The process stopped during the call, before its outcome was stored."
        elif call.handler.once and (progress.attempts or progress.maybe_sent):
            why = "An earlier attempt may have had its effect, and the call must not be repeated."
        else:
            if call.kind != progress.call:
                update(change, call=call.kind)
            return call
        ending = Ending.RAISED if progress.watched else Ending.UNUSABLE
        fault = Fault(subject_of(call), "Interrupted", why, traceback="")
        _failed(change, CallEnded(call, ending, change.now, fault=fault))
        progress = change.instance.progress
    return None


def call_for(change: Change, outgoing: Outgoing) -> Call:
    """Raises if this code cannot send the command."""
    instance = change.instance
    compiled = compiled_for(change.saga, instance)
    unknown = compiled.serializer.unknown_fields() if may_have_unknown_fields(change) else None
    command = outgoing.command
    if command is UNREAD:
        command = command_of(change, outgoing, unknown)
    handler = compiled.handler_for(command)
    # An interpreter gives the command's values back, and their unknown fields go with them.
    if unknown and is_outranked(change) and not handler.interpret:
        name = type(command).__name__
        raise UnreadableError(f"A {name} has fields that this code would not send.")
    return Call(
        (change.saga.name, instance.id),
        compiled,
        handler,
        command,
        outgoing,
        instance.progress.attempts + 1,
        outgoing.kind or compiled.kind_of(command),
        handler.once or instance.progress.deaths >= _DEATHS_BEFORE_WATCHING,
        unknown,
    )


def on_worker_died(change: Change, input: WorkerDied) -> None:
    progress = change.instance.progress
    if progress.unsent:
        maybe_sent = progress.maybe_sent or input.repeatable
        update(change, deaths=progress.deaths + 1, maybe_sent=maybe_sent)


def on_starting(change: Change, input: CallStarting) -> None:
    if not _is_current(change, input.call):
        raise refuse("The call is no longer wanted.")
    update(change, calling=input.call.handler.once, watched=not input.call.handler.once)


def on_ended(change: Change, outcome: CallEnded) -> None:
    call = outcome.call
    ending = outcome.ending
    if call.reconciles:
        on_reconciled(change, outcome)
    elif not _is_current(change, call):
        return
    elif ending is DONE:
        pop_command(change)
        if change.saga.observed:
            _observe_call(change, "dispatched", outcome)
        if outcome.replies:
            change.replies = [message for message in outcome.replies if message.logged]
            for message in outcome.replies:
                if not message.logged:
                    receive(change, message)
    elif ending is Ending.INTERRUPTED:
        update(change, maybe_sent=True)
    elif ending is Ending.POSTPONED:
        update(change, retry_at=change.now + _POSTPONEMENT)
    elif ending is not Ending.NOT_STARTED:
        _failed(change, outcome)
    elif call.needs_intent:
        update(change, calling=False, watched=False)


def _is_current(change: Change, call: Call) -> bool:
    progress = change.instance.progress
    if not progress.unsent or "command" in progress.troubles:
        return False
    made = call.outgoing
    if progress.outbox == made.position and progress.sent == made.number:
        return call.attempt == progress.attempts + 1
    first = first_unsent(change)
    is_first = (first.position, first.number) == (made.position, made.number)
    return is_first and call.attempt == progress.attempts + 1


def pop_command(change: Change) -> None:
    """Go on to the next command."""
    instance = change.instance
    if instance.progress.unsent == 1:
        change.instance = instance.without_commands()
        return
    following = first_unsent(change, skip=1)
    try:
        compiled = compiled_for(change.saga, instance)
        kind = following.kind or compiled.kind_of(command_of(change, following))
    except UnreadableError:
        kind = ""  # It is found out when its turn comes.
    left = instance.progress.unsent - 1
    progress = at_command(instance.progress, left, following.position, following.number, kind)
    change.instance = replace(instance, progress=progress)


def _failed(change: Change, outcome: CallEnded) -> None:
    call = outcome.call
    ending = outcome.ending
    assert outcome.fault
    _record_failure(change, outcome, outcome.fault)
    refused = ending is Ending.REFUSED
    _observe_call(change, "refused" if refused else "failed", outcome)
    in_doubt = not refused and (call.handler.once or change.instance.progress.calling)
    update(change, attempts=call.attempt, retry_at=None, calling=in_doubt, watched=False)

    retry = call.handler.retry or change.saga.retry
    has_attempts = ending is Ending.RAISED and call.attempt < retry.attempts
    if (has_attempts or ending is Ending.STORE_FAULT) and not in_doubt:
        seed = call.context().command_id
        update(change, retry_at=retry.next_attempt(change.now, call.attempt, seed))
    elif (
        CommandFailed in call.compiled.signals
        and not change.instance.progress.ended
        and ending is not Ending.UNWRAPPED_EVENT
    ):
        _tell_saga(change, outcome, outcome.fault)
    else:
        park(change, "command", outcome.fault)


def _record_failure(change: Change, outcome: CallEnded, fault: Fault) -> None:
    """An outage fails the same way many times, so each class of error is told in full once."""
    errors = change.instance.progress.errors
    if fault.kind in errors or len(errors) >= _TRACEBACKS_PER_COMMAND:
        fault = replace(fault, error=printable(fault.error, _BRIEF_ERROR), traceback="")
    else:
        update(change, errors=(*errors, fault.kind))
    timing = Timing(outcome.call.attempt, outcome.started, change.now)
    append(change, Failed(change.now, fault, change.instance.step or None, timing))


def _tell_saga(change: Change, outcome: CallEnded, fault: Fault) -> None:
    call = outcome.call
    timing = Timing(call.attempt, outcome.started, change.now)
    try:
        command = command_of(change, call.outgoing)
        failure = CommandFailed(command, fault.error, certain=outcome.ending is Ending.REFUSED)
        message = reply(call, 0, failure, change.saga.events, to_moment(change.now), timing)
    except Exception as error:
        return fail(change, "command", fault.subject, error)
    pop_command(change)
    receive(change, message)


def _observe_call(change: Change, kind: Kind, outcome: CallEnded) -> None:
    call = outcome.call
    observe(
        change,
        kind,
        subject_of(call),
        replace(call.outgoing.cause, headers=call.context().headers),
        attempt=call.attempt,
        started=to_moment(outcome.started),
        error=outcome.fault.kind if outcome.fault else None,
    )
