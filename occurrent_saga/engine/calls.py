"""The rules for commands: which call comes next, and what each outcome leads to.

- The commands of one lane leave one at a time, in order.
- The intent to make a call that must not be repeated is stored first. Whoever finds that intent
  and no outcome knows only that the call may have happened.
- After three workers have died during one command, each attempt at it is recorded before it is
  made, so that it counts. A handler that kills its process is then retried, and at last parked.
"""

from msgspec.structs import replace

from ..model.errors import UnreadableError
from ..model.handlers import Handler
from ..model.inputs import CommandFailed
from ..model.moments import to_moment
from .answers import DONE, reply, subject_of
from .change import (
    Change,
    append,
    fail,
    is_left,
    is_outranked,
    lane_in,
    observe,
    park,
    refuse,
    update,
    update_lane,
)
from .departures import record_departures
from .events import is_answered_late, receive, resume
from .faults import Fault, printable
from .inputs import Call, CallEnded, CallStarting, Ending, Proceed, WorkerDied
from .instance import NO_COMMANDS, Lane
from .journal import UNREAD, Failed, Outgoing, Postponed
from .lanes import open_lane, pop_command, pop_sent, record_withdrawn
from .messages import Message, Timing
from .observations import Kind
from .reading import (
    command_from,
    command_of,
    compiled_for,
    first_unsent,
    kind_of,
    may_have_unknown_fields,
)
from .reconciling import on_reconciled, reconciling_calls

_DEATHS_BEFORE_WATCHING = 3
_POSTPONEMENT = 5 * 10**6
_BRIEF_ERROR = 200
_TRACEBACKS_PER_COMMAND = 4
_CUT_SHORT = "The process stopped during the call, before its outcome was stored."
_NO_HANDLER = Handler(lambda *_: None)
_WITHDRAWN = "It was withdrawn after an attempt that may have had its effect."


def on_proceed(change: Change, input: Proceed) -> None:
    if change.instance.progress.waiting:
        resume(change)
    if not input.calls:
        return
    if input.lane is None:
        for name in change.instance.lanes:
            change.call = change.call or _next_command(change, name)
    else:
        change.call = _next_command(change, input.lane)
    if change.call or not input.reconcile:
        return
    progress = change.instance.progress
    if progress.reconcile_at is not None:
        is_due = not progress.reconciled or progress.reconcile_at <= change.now
        if is_due and not progress.troubles:
            try:
                calls = reconciling_calls(change)
            except Exception as error:
                return fail(change, "input", "its state", error)
            if calls:
                change.call = calls[progress.reconciled % len(calls)]
            else:
                update(change, reconcile_at=None)


def _next_command(change: Change, name: str) -> Call | None:
    while (lane := open_lane(change, name)) is not None:
        if change.instance.needs and is_left(change):
            return None
        if lane.retry_at is not None and lane.retry_at > change.now:
            return None
        try:
            outgoing = command_from(change, name, lane.outbox, lane.sent, lane.dropped)
            if lane.withdrawn:
                _drop_withdrawn(change, outgoing)
                continue
            if not change.saga.serves_all and not change.saga.serves(
                kind := kind_of(change, outgoing)
            ):
                if kind != lane.call:
                    update_lane(change, name, call=kind)
                return None
            call = call_for(change, outgoing, lane)
        except Exception as error:
            fail(change, "command", "a queued command", error, name)
            return None
        if change.instance.progress.winding_down and is_unwanted(change, call.command, lane):
            signal = _failure(change, call, "It was not started.", certain=True, timing=None)
            record_withdrawn(change, [outgoing])
            pop_command(change, name)
            receive(change, signal)
            continue
        if lane.calling or lane.watched:
            why = _CUT_SHORT
        elif call.handler.once and (lane.attempts or lane.maybe_sent):
            why = "An earlier attempt may have had its effect, and the call must not be repeated."
        else:
            if call.kind != lane.call:
                update_lane(change, name, call=call.kind)
            return call
        ending = Ending.RAISED if lane.watched else Ending.UNUSABLE
        fault = Fault(subject_of(call), "Interrupted", why, traceback="")
        _failed(change, CallEnded(call, ending, change.now, fault=fault))
    return None


def is_unwanted(change: Change, command: object, lane: Lane) -> bool:
    """Whether an instance that is winding down drops a lane's first command, as never tried."""
    if not change.instance.progress.winding_down or lane.may_have_happened:
        return False
    supervision = compiled_for(change.saga, change.instance).saga.supervision
    return supervision is not None and supervision.drops_untried(command)


def _drop_withdrawn(change: Change, outgoing: Outgoing) -> None:
    """Drop a lane's withdrawn first command. This needs no handler, so any worker can do it."""
    name = outgoing.effect.lane
    lane = lane_in(change, name)
    is_told = lane.may_have_happened and _takes_failures(change, outgoing)
    if lane.calling and not is_told:
        fault = Fault(kind_of(change, outgoing), "Interrupted", _CUT_SHORT, traceback="")
        update_lane(change, name, errors=(*lane.errors, fault.kind))  # So that the doubt lasts.
        return park(change, "command", fault, name)
    signal = None
    if is_told:
        call = call_for(change, outgoing, lane, _NO_HANDLER)
        signal = _failure(change, call, _WITHDRAWN, certain=False, timing=None)
    record_withdrawn(change, [outgoing], lane.may_have_happened)
    pop_command(change, name)
    if signal:
        receive(change, signal)


def _takes_failures(change: Change, outgoing: Outgoing) -> bool:
    if outgoing.position < change.instance.progress.run_start:
        return False  # This run would take it for one of its own.
    if change.instance.progress.ended:
        return is_answered_late(change, CommandFailed)
    return CommandFailed in compiled_for(change.saga, change.instance).signals


def call_for(
    change: Change, outgoing: Outgoing, lane: Lane = NO_COMMANDS, handler: Handler | None = None
) -> Call:
    """Raises if this code cannot send the command."""
    instance = change.instance
    compiled = compiled_for(change.saga, instance)
    unknown = compiled.serializer.unknown_fields() if may_have_unknown_fields(change) else None
    command = outgoing.command
    if command is UNREAD:
        command = command_of(change, outgoing, unknown)
    handler = handler or compiled.handler_for(command)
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
        lane.attempts + 1,
        outgoing.kind or compiled.kind_of(command),
        handler.once or lane.deaths >= _DEATHS_BEFORE_WATCHING,
        unknown,
    )


def on_worker_died(change: Change, input: WorkerDied) -> None:
    lane = lane_in(change, input.lane)
    if lane.unsent:
        maybe_sent = lane.maybe_sent or input.repeatable
        update_lane(change, input.lane, deaths=lane.deaths + 1, maybe_sent=maybe_sent)


def on_starting(change: Change, input: CallStarting) -> None:
    call = input.call
    lane = lane_in(change, call.lane)
    if not _is_current(change, call) or lane.withdrawn or is_unwanted(change, call.command, lane):
        raise refuse("The call is no longer wanted.")
    update_lane(change, call.lane, calling=call.handler.once, watched=not call.handler.once)


def on_ended(change: Change, outcome: CallEnded) -> None:
    call = outcome.call
    ending = outcome.ending
    name = call.outgoing.effect.lane
    if call.reconciles:
        on_reconciled(change, outcome)
    elif not _is_current(change, call):
        if ending is DONE and change.instance.progress.audited:  # A cancel came too late for it.
            record_departures(change, (call.outgoing,), "sent", at=outcome.started)
    elif ending is DONE:
        pop_sent(change, call.outgoing, outcome.started)
        if change.saga.observed:
            _observe_call(change, "dispatched", outcome)
        if outcome.replies:
            change.replies = [message for message in outcome.replies if message.logged]
            for message in outcome.replies:
                if not message.logged:
                    receive(change, message)
    elif ending is Ending.INTERRUPTED:
        update_lane(change, name, maybe_sent=True)
    elif ending is Ending.POSTPONED:
        _call_again(change, name, change.now + _POSTPONEMENT)
    elif ending is Ending.RETRY_AFTER:
        append(
            change,
            Postponed(change.now, subject_of(call), outcome.retry_at, _timing(change, outcome)),
        )
        _observe_call(change, "postponed", outcome)
        _call_again(change, name, outcome.retry_at)
        if is_unwanted(change, call.command, lane_in(change, name)):
            update_lane(change, name, retry_at=None)
    elif ending is not Ending.NOT_STARTED:
        _failed(change, outcome)
    elif call.needs_intent:
        update_lane(change, name, calling=False, watched=False)


def _call_again(change: Change, name: str, at: int) -> None:
    retry_at = None if lane_in(change, name).withdrawn else at
    update_lane(change, name, retry_at=retry_at, calling=False, watched=False)


def _is_current(change: Change, call: Call) -> bool:
    made = call.outgoing
    name = made.effect.lane
    lane = open_lane(change, name)
    if lane is None or call.attempt != lane.attempts + 1:
        return False
    if lane.outbox == made.position and lane.sent == made.number:
        return True
    first = first_unsent(change, name, lane)
    return (first.position, first.number) == (made.position, made.number)


def _failed(change: Change, outcome: CallEnded) -> None:
    call = outcome.call
    ending = outcome.ending
    name = call.lane
    assert outcome.fault
    _record_failure(change, outcome, outcome.fault)
    refused = ending is Ending.REFUSED
    _observe_call(change, "refused" if refused else "failed", outcome)
    lane = lane_in(change, name)
    in_doubt = not refused and (call.handler.once or lane.calling)
    update_lane(change, name, attempts=call.attempt, retry_at=None, calling=in_doubt, watched=False)

    retry = call.handler.retry or change.saga.retry
    has_attempts = ending is Ending.RAISED and (call.attempt < retry.attempts or lane.withdrawn)
    if (has_attempts or ending is Ending.STORE_FAULT) and not in_doubt:
        seed = call.context().command_id
        _call_again(change, name, retry.next_attempt(change.now, call.attempt, seed))
    elif _takes_failures(change, call.outgoing) and ending is not Ending.UNWRAPPED_EVENT:
        _tell_saga(change, outcome, outcome.fault)
    elif refused and lane.withdrawn:
        record_withdrawn(change, [call.outgoing])
        pop_command(change, name)
    else:
        park(change, "command", outcome.fault, name)


def _timing(change: Change, outcome: CallEnded) -> Timing:
    return Timing(outcome.call.attempt, outcome.started, change.now)


def _record_failure(change: Change, outcome: CallEnded, fault: Fault) -> None:
    """An outage fails the same way many times, so each class of error is told in full once."""
    errors = lane_in(change, outcome.call.lane).errors
    brief = replace(fault, error=printable(fault.error, _BRIEF_ERROR), traceback="")
    update_lane(change, outcome.call.lane, failure=brief)
    if fault.kind in errors or len(errors) >= _TRACEBACKS_PER_COMMAND:
        fault = brief
    else:
        update_lane(change, outcome.call.lane, errors=(*errors, fault.kind))
    append(
        change, Failed(change.now, fault, change.instance.step or None, _timing(change, outcome))
    )


def _tell_saga(change: Change, outcome: CallEnded, fault: Fault) -> None:
    call = outcome.call
    certain = outcome.ending is Ending.REFUSED
    try:
        message = _failure(change, call, fault.error, certain, _timing(change, outcome))
    except Exception as error:
        return fail(change, "command", fault.subject, error, call.lane)
    if lane_in(change, call.lane).withdrawn:
        record_withdrawn(change, [call.outgoing], uncertain=not certain)
    else:
        record_departures(change, [call.outgoing], "failed", uncertain=not certain)
    pop_command(change, call.lane)
    receive(change, message)


def _failure(change: Change, call: Call, why: str, certain: bool, timing: Timing | None) -> Message:
    failure = CommandFailed(command_of(change, call.outgoing), why, certain=certain)
    return reply(call, 0, failure, change.saga.events, to_moment(change.now), timing)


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
