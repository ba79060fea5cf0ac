"""The engine's rules for calls: which comes next, and what each outcome leads to.

A call that must not be repeated is marked before it is made. Whoever finds that mark, and did not
set it, knows only that the call may have happened.

So is a call that several workers have died with, as it may be what kills them. A death during it
then counts as a failed attempt, so it is retried with pauses, and at last parked.
"""

from datetime import datetime
from enum import Enum, auto
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from attrs import evolve
from msgspec import Struct
from msgspec.structs import replace
from returns.io import IOResult
from returns.result import Failure

from ..model.errors import UnreadableError
from ..model.handlers import Context, Handler, Reply, result_of, unwrapped
from ..model.inputs import (
    NO_METADATA,
    CommandFailed,
    Envelope,
    FailedNoEffect,
    Metadata,
    Signal,
    Succeeded,
    Unresolved,
)
from ..model.moments import FOREVER, MICROSECOND, to_micros, to_moment
from ..model.storage import stored_name
from ..codec import Leftovers
from ..stores.interface import Key
from .catalog import Definition
from .engine import Process
from .journal import Doc, EffectDoc
from .messages import Message, Timing, seal
from .operations import Refusal, resolve
from .working_copy import Outgoing, describe, printable

_POSTPONEMENT = 5 * 10**6
_SUSPECT = 3
"""Deaths after which a call is marked."""
_NO_COMMAND = Outgoing(0, 0, EffectDoc(), NO_METADATA)


class Call(Struct):
    """Known to the garbage collector, as a handler's traceback can lead back to it."""

    key: Key
    definition: Definition
    handler: Handler
    command: Any
    outgoing: Outgoing
    attempt: int
    """With `outgoing`, it tells a late outcome from that of the current call."""
    marked: bool = False
    leftovers: Leftovers | None = None
    worker: str = ""
    started: datetime | None = None
    is_review: bool = False
    """It asks a reconciler, and its command is the `Uncertainty`."""

    def context(self) -> Context:
        it, (saga, id) = self.outgoing, self.key
        return Context(saga, id, self.attempt, it.cause, it.number, it.doc)


class Ending(Enum):
    DONE = auto()
    HINDERED = auto()
    """The handler met a fault of the store, and that alone must not park it."""
    REFUSED = auto()
    """The handler returned `Failure`."""
    RAISED = auto()
    GARBLED = auto()
    """The handler returned, but what it returned cannot be used. Asking again would not help."""
    INTERRUPTED = auto()
    UNSTARTED = auto()
    POSTPONED = auto()
    """Not begun either, as too many calls of its handler hang."""


DONE, HINDERED, REFUSED, RAISED, GARBLED, INTERRUPTED, UNSTARTED, POSTPONED = Ending


class Outcome(Struct):
    call: Call
    ending: Ending
    replies: list[Message] | tuple[()] = ()
    trouble: dict[str, Any] | None = None
    decision: Any = None
    seconds: float = 0.0


def next_call(process: Process, now: int, reviews: bool) -> Call | None:
    """The call that a claimed instance is ready for."""
    ledger = process.ledger
    while ledger.unsent and "command" not in ledger.troubles:
        if process.is_left() or (ledger.retry_at or now) > now:
            return None
        head = process.head()
        try:
            call = call_for(process, head)
        except Exception as error:
            process.fault("command", "a queued command", error, now)
            return None
        if ledger.calling or ledger.watched:
            lost = "The process stopped during the call, before its outcome was stored."
        elif call.handler.once and ledger.attempts:
            lost = "An earlier attempt failed, and the call is no longer declared repeatable."
        else:
            return call
        ending = RAISED if ledger.watched else GARBLED
        _failed(process, Outcome(call, ending, (), _trouble("Interrupted", lost)), now)
    if reviews and ledger.review_at is not None and ledger.review_at <= now and not ledger.troubles:
        try:
            if review := review_call(process):
                return review
            ledger.review_at = None
        except Exception as error:
            process.fault("input", "its state", error, now)
    return None


def call_for(process: Process, outgoing: Outgoing) -> Call:
    """Raises if this code cannot send the command."""
    definition, ledger = process.definition(), process.ledger
    leftovers = definition.serializer.leftovers() if process.is_foreign() else None
    command = process.command(outgoing, leftovers)
    handler = definition.handler_for(command)
    # An interpreter gives the command's values back, and their leftovers go with them.
    if leftovers and process.is_outranked() and not handler.interpret:
        raise UnreadableError(
            f"A {type(command).__name__} has fields that this code would not send."
        )
    attempt, marked = ledger.attempts + 1, handler.once or ledger.deaths >= _SUSPECT
    return Call(process.key, definition, handler, command, outgoing, attempt, marked, leftovers)


def review_call(process: Process) -> Call | None:
    """The call that asks the saga's reconciler about its uncertainty, if it has both."""
    definition, version = process.definition(), process.journal.length
    ask, doubt = definition.saga.reconciler, definition.saga.uncertainty(process.state(), version)
    if ask is None or doubt is None:
        return None
    doubt = evolve(doubt, since=to_moment(process.ledger.doubted_at))
    key, handler = process.key, Handler(lambda doubt, _: ask(doubt))
    process.forget_state()  # The reconciler is given part of it.
    return Call(key, definition, handler, doubt, _NO_COMMAND, 1, is_review=True)


def is_current(process: Process, call: Call) -> bool:
    ledger = process.ledger
    if call.is_review:
        return bool(call.command.version == process.journal.length)
    if not ledger.unsent or "command" in ledger.troubles:
        return False
    head, made = process.head(), call.outgoing
    same = made is head or (made.position == head.position and made.number == head.number)
    return same and call.attempt == ledger.attempts + 1


def returned(call: Call, result: object, events: Any, now: datetime) -> Outcome:
    """What a handler's return value comes to. `events` is the serializer for a reply's events."""
    try:
        if isinstance(result, IOResult):
            result = result_of(result)
        if not call.handler.interpret:
            result = unwrapped(result)
        if type(result) is GeneratorType or type(result) is AsyncGeneratorType:
            raise TypeError("The handler is a generator, so none of it ran. Make it a function.")
        if call.is_review:
            if not isinstance(result, Succeeded | FailedNoEffect | Unresolved):
                raise TypeError(f"The reconciler returned {type(result).__name__}, not a decision.")
            return Outcome(call, DONE, decision=result)
        if call.handler.interpret:
            result = call.handler.interpret(call.command, result)
        if isinstance(result, Reply):
            replies = [_reply(call, n, it, events, now) for n, it in enumerate(result.events)]
            return Outcome(call, DONE, replies)
        if isinstance(result, Failure):
            return Outcome(call, REFUSED, (), _trouble("Failure", str(result.failure())))
    except Exception as error:
        return Outcome(call, GARBLED, (), describe(error))
    return Outcome(call, DONE)


def _reply(call: Call, number: int, item: object, events: Any, now: datetime) -> Message:
    context, cause = call.context(), call.outgoing.cause
    value = item.event if type(item) is Envelope else item
    own, command_id = isinstance(value, Signal), context.command_id
    # The calls of one run share its time, so each keeps its derived id if it is made anew.
    time = cause.time if own and call.handler.interpret else None
    key = call.outgoing.doc.request_id or command_id
    usual = Metadata("", "reply", time, cause.headers, cause.correlation_id, key)
    serializer = call.definition.serializer if own else events
    message = seal(serializer, item, f"{command_id}-{number}", now, usual, logged=not own)
    if own and call.leftovers:
        call.leftovers.inherit(call.command, value)
        body = serializer.restored(value, call.leftovers)
        message.event = replace(message.event, body=body)
    if own:
        message.call = _timing(call, to_micros(now))
    return message


def record(process: Process, outcome: Outcome, now: int) -> None:
    """Take in the outcome of the current call. Its logged replies are the caller's to publish."""
    call, ending = outcome.call, outcome.ending
    if ending is UNSTARTED:
        process.ledger.calling = process.ledger.watched = False
    elif ending is POSTPONED:
        process.ledger.retry_at = now + _POSTPONEMENT
    elif ending is INTERRUPTED:
        pass  # Just as after a crash: the mark, if there is one, is found by the next claim.
    elif call.is_review:
        _reviewed(process, outcome, now)
    elif ending is not DONE:
        _failed(process, outcome, now)
    else:
        process.pop_command()
        if process.observed:
            _note(process, "dispatched", call, now)
        for reply in outcome.replies:
            if not reply.logged:
                process.receive(reply, now)


def _failed(process: Process, outcome: Outcome, now: int) -> None:
    call, ledger = outcome.call, process.ledger
    retry, attempt = call.handler.retry or process.program.retry, call.attempt
    trouble = {"subject": stored_name(type(call.command)), **(outcome.trouble or {})}
    if call.handler.once and outcome.ending is not REFUSED:
        trouble["doubt"] = "call"
    process.write(
        Doc("failed", now, step=process.step or None, call=_timing(call, now), trouble=trouble)
    )
    refused = outcome.ending is REFUSED
    _note(process, "refused" if refused else "failed", call, now, trouble["class"])
    ledger.attempts, ledger.retry_at, ledger.calling, ledger.watched = attempt, None, False, False
    raised = outcome.ending is RAISED and attempt < retry.attempts
    if (raised or outcome.ending is HINDERED) and not call.handler.once:
        ledger.retry_at = now + retry.pause(attempt, call.context().command_id) // MICROSECOND
    elif ledger.ended or CommandFailed not in call.definition.signals:
        process.park("command", trouble, now)
    else:
        try:
            command = process.command(process.head())
            failure = CommandFailed(command, trouble["error"], refused)
            message = _reply(call, 0, failure, None, to_moment(now))
        except Exception as error:
            return process.fault("command", trouble["subject"], error, now)
        process.pop_command()
        process.receive(message, now)


def _reviewed(process: Process, outcome: Outcome, now: int) -> None:
    process.ledger.reviews += 1
    process.plan_review(now)
    error, asked = outcome.trouble, _timing(outcome.call, now).started
    settled = process.ledger.doubted_at + outcome.call.definition.saga.settle // MICROSECOND
    if isinstance(outcome.decision, FailedNoEffect) and asked < settled:
        process.ledger.review_at = min(settled, FOREVER)
    elif isinstance(outcome.decision, Succeeded | FailedNoEffect):
        try:
            return resolve(process, outcome.decision, "reconciler", "reconcile", now)
        except Refusal as refusal:
            error = describe(refusal)
    if error:
        process.write(Doc("failed", now, trouble={"subject": "the reconciler", **error}))
        process.note("failed", now, "the reconciler", error=error["class"])


def _note(process: Process, kind: Any, call: Call, now: int, error: str | None = None) -> None:
    context, name = call.context(), stored_name(type(call.command))
    cause = replace(context._cause, headers=context.headers)
    process.note(kind, now, name, cause, attempt=context.attempt, started=call.started, error=error)


def _timing(call: Call, ended: int) -> Timing:
    started = to_micros(call.started) if call.started else ended
    return Timing(call.attempt, started, ended)


def _trouble(kind: str, why: str) -> dict[str, str]:
    return {"class": kind, "error": printable(why), "traceback": ""}
