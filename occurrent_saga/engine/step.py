"""The engine's one entry point."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from ..model.errors import UnreadableError, reraise_if_interrupt
from . import calls, cancelling, events, keys, migration, reconciling, relatives, requests
from .change import Change, NeedHistory, Refusal, Stop, append
from .inputs import (
    AddressedArrived,
    CallEnded,
    CallStarting,
    CancelRequest,
    DropHeld,
    EventArrived,
    EventRejected,
    ForwardHeld,
    HolderChanged,
    Input,
    KeyUnheld,
    MigrateRequest,
    Proceed,
    Request,
    ResolveRequest,
    RetryRequest,
    SkipRequest,
    TimerDue,
    Unstorable,
    WorkerDied,
)
from .instance import EMPTY, InstanceState
from .journal import Ended, History
from .registry import SagaVersions

T = TypeVar("T")

_RULES: dict[type, Callable[[Change, Any], None]] = {
    EventArrived: events.on_event,
    EventRejected: events.on_rejected,
    AddressedArrived: relatives.on_addressed,
    DropHeld: keys.on_drop,
    KeyUnheld: keys.on_unheld,
    HolderChanged: keys.on_holder_changed,
    ForwardHeld: keys.on_forward,
    TimerDue: events.on_timer,
    Unstorable: events.on_unstorable,
    Proceed: calls.on_proceed,
    WorkerDied: calls.on_worker_died,
    CallStarting: calls.on_starting,
    CallEnded: calls.on_ended,
    RetryRequest: requests.on_retry,
    SkipRequest: requests.on_skip,
    CancelRequest: cancelling.on_cancel,
    ResolveRequest: reconciling.on_resolve,
    MigrateRequest: migration.on_migrate,
}


def step(
    saga: SagaVersions,
    instance: InstanceState,
    input: Input,
    now: int,
    history: History = EMPTY,
    holders: Mapping[str, str] = EMPTY,
) -> Change | NeedHistory | Refusal:
    """What one input does to an instance. It uses no I/O, clock or randomness.

    `now` is in microseconds since 1970. `history` has any of the instance's journal entries, and
    `holders` any subscriptions that other instances hold. A saga's error parks the instance, and is
    not raised.
    """
    change = Change(saga, instance, now, history, holders)
    try:
        _RULES[type(input)](change, input)
    except Stop as stop:
        return stop.answer
    except UnreadableError as error:
        reraise_if_interrupt(error)
        if not isinstance(input, Request):
            raise
        return Refusal(str(error))
    if (after := change.instance) is instance:
        return change
    if saga.per_event and after.progress.audited and after.is_done:
        append(change, Ended(now))
    if change.entries and after.requirements.edition < saga.edition:
        needed = replace(after.requirements, edition=saga.edition)
        change.instance = replace(change.instance, requirements=needed)
    return change


def query(
    saga: SagaVersions, instance: InstanceState, read: Callable[[Change], T], history: History
) -> T | NeedHistory:
    """Run one of the functions that read an instance, such as `unsent` or `inbox`."""
    try:
        return read(Change(saga, instance, 0, history))
    except Stop as stop:
        assert isinstance(stop.answer, NeedHistory)
        return stop.answer
