"""What a handler's return value or exception comes to."""

from collections.abc import Callable, Iterator
from datetime import datetime
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, cast

from msgspec.structs import replace
from returns.io import IOResult
from returns.result import Failure, Success

from ..codec import Serializer
from ..model.effects import Publish
from ..model.errors import StoreError
from ..model.handlers import (
    DuplicateRequest,
    InPlaceOf,
    Reply,
    RetryAfter,
    command_id_of,
    result_of,
    unwrapped,
)
from ..model.inputs import Envelope, FailedNoEffect, Metadata, Signal, Succeeded, Unresolved
from ..model.moments import LATEST, MICROSECOND, to_micros
from ..model.types import COLLECTIONS
from .faults import REFUSAL, Fault, describe, printable
from .inputs import Call, CallEnded, Ending
from .messages import Message, Timing, encode

DONE = Ending.DONE
_NEVER_DROPPED = (Envelope, Reply, Signal, RetryAfter, Publish)
_NOT_EVENTS = COLLECTIONS | {Reply}


def returned(
    call: Call,
    answer: object,
    events: Serializer,
    is_taken: Callable[[type], bool],
    started: int,
    now: datetime,
) -> CallEnded:
    """`events` encodes a reply's events. `is_taken` says whether some saga takes a class."""
    try:
        if (interpret := call.handler.interpret) and not _is_retry_after(answer):
            answer = interpret(call.command, answer if type(answer) is Success else _result(answer))
            if type(answer) is InPlaceOf:
                if event := _unwrapped_event(answer.answer, is_taken):
                    return _not_published(call, event, started)
                answer = answer.reply
        elif type(answer) is not Reply:
            answer = _result(unwrapped(answer))
        if call.reconciles:
            if not isinstance(answer, Succeeded | FailedNoEffect | Unresolved):
                raise TypeError(f"The reconciler returned {type(answer).__name__}, not a decision.")
            return CallEnded(call, DONE, started, decision=answer)
        if isinstance(answer, Reply):
            for item in answer.events:
                cls = type(item.event if type(item) is Envelope else item)
                if (cls in _NOT_EVENTS and not is_taken(cls)) or cls in (RetryAfter, Publish):
                    return _not_published(call, f"a Reply of a {cls.__name__}", started)
            timing = Timing(call.attempt, started, to_micros(now))
            replies = [
                reply(call, number, item, events, now, timing)
                for number, item in enumerate(answer.events)
            ]
            return CallEnded(call, DONE, started, replies)
        if isinstance(answer, RetryAfter):
            retry_at = min(to_micros(now) + answer.delay // MICROSECOND, LATEST)
            return CallEnded(call, Ending.RETRY_AFTER, started, retry_at=retry_at)
        if isinstance(answer, Failure):
            fault = Fault(subject_of(call), REFUSAL, printable(str(answer.failure())), "")
            return CallEnded(call, Ending.REFUSED, started, fault=fault)
        if event := _unwrapped_event(answer, is_taken):
            return _not_published(call, event, started)
    except Exception as error:
        return CallEnded(call, Ending.UNUSABLE, started, fault=describe(error, subject_of(call)))
    return CallEnded(call, DONE, started)


def raised(call: Call, error: BaseException, started: int) -> CallEnded:
    """For any error but `DuplicateRequest`, which counts as returned."""
    assert not isinstance(error, DuplicateRequest)
    ending = Ending.STORE_FAULT if isinstance(error, StoreError) else Ending.RAISED
    return CallEnded(call, ending, started, fault=describe(error, subject_of(call)))


def subject_of(call: Call) -> str:
    return "the reconciler" if call.reconciles else call.compiled.name_of(call.command)


def _is_retry_after(answer: object) -> bool:
    return type(answer.unwrap() if type(answer) is Success else unwrapped(answer)) is RetryAfter


def _result(answer: object) -> object:
    if type(answer) is GeneratorType or type(answer) is AsyncGeneratorType:
        raise TypeError("The handler is a generator, so none of it ran. Make it a function.")
    if type(answer) is CoroutineType:
        answer.close()
        raise TypeError("The handler's answer holds a coroutine that never ran. Await it.")
    return result_of(answer) if isinstance(answer, IOResult) else answer


def _not_published(call: Call, what: str, started: int) -> CallEnded:
    why = (
        f"The handler returned {what}, but only events that are given to Reply are published. "
        "Return Reply(event), Reply(*events), RetryAfter(delay) or None. "
        "The call has been made."
    )
    fault = Fault(subject_of(call), "UnwrappedEvent", why, "")
    return CallEnded(call, Ending.UNWRAPPED_EVENT, started, fault=fault)


def _unwrapped_event(answer: object, is_taken: Callable[[type], bool]) -> str | None:
    """The name of an event that the answer is or holds, and that would be lost."""
    items = [answer]
    opened = set()
    while items:
        item = unwrapped(items.pop())
        cls = type(item)
        if cls in COLLECTIONS and not is_taken(cls):
            if id(item) not in opened:
                opened.add(id(item))
                items += item.values() if isinstance(item, dict) else cast(Any, item)
        elif cls.__module__ in ("builtins", "itertools") and isinstance(item, Iterator):
            return f"an unread {cls.__name__}"  # Not any iterator: a database's cursor is one.
        elif item is RetryAfter:
            return "the class RetryAfter"
        elif item is not None and (isinstance(item, _NEVER_DROPPED) or is_taken(cls)):
            return (
                cls.__name__ if item is answer else f"a {type(answer).__name__} of {cls.__name__}"
            )
    return None


def reply(
    call: Call, number: int, item: object, events: Serializer, now: datetime, timing: Timing | None
) -> Message:
    """An event of a reply, or a signal for the call's own instance.

    It inherits the headers of the command's cause, and not those given to the command alone.
    """
    cause = call.outgoing.cause
    command_id = command_id_of(*call.key, cause, call.outgoing.number)
    value = item.event if type(item) is Envelope else item
    is_signal = isinstance(value, Signal)
    # The calls of one run share its time, so each keeps its derived id if it is made anew.
    time = cause.time if is_signal and call.handler.interpret else None
    key = call.outgoing.effect.request_id or command_id
    usual = Metadata("", "reply", time, cause.headers, cause.correlation_id, key)
    id = f"{command_id}-{number}"
    if not is_signal:
        return encode(events, item, id, now, usual)
    serializer = call.compiled.serializer
    message = encode(serializer, item, id, now, usual, logged=False, call=timing)
    if call.unknown_fields:
        call.unknown_fields.inherit(call.command, value)
        body = serializer.restored(value, call.unknown_fields)
        return replace(message, event=replace(message.event, body=body))
    return message
