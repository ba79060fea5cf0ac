"""Reading an instance's state, inputs and commands from its text and its journal."""

from collections.abc import Callable, Container, Iterator
from itertools import islice
from operator import attrgetter
from typing import Any, TypeVar

from msgspec import json
from msgspec.structs import replace

from ..codec import UnknownFields
from ..model.errors import ReactionError, UnreadableError
from ..model.events import Event
from ..model.history import EventHistory, MissingEvents
from ..model.inputs import NO_METADATA, Metadata
from .change import Change, NeedHistory, Stop, lane_in
from .instance import EarlierEvents, EarlierState, InstanceState, Lane
from .journal import UNREAD, Applied, InputEntry, Outgoing, StoredEntry, Waiting
from .messages import Message, is_event, metadata_of
from .registry import CompiledSaga, SagaVersions

T = TypeVar("T")


def compiled_for(saga: SagaVersions, instance: InstanceState) -> CompiledSaga:
    """The version that the instance runs on, or would start on."""
    needed = instance.requirements
    if not needed.version:
        return saga.latest
    compiled = saga.versions.get(needed.version)
    if compiled is None:
        raise UnreadableError(f"Version {needed.version} of {saga.name!r} is not registered.")
    if compiled.fingerprint != needed.fingerprint and compiled.saga.outline.rigid:
        raise UnreadableError(f"The steps of {saga.name!r} differ from those it began on.")
    return compiled


def entries(change: Change, first: int, expected: int = 1) -> Iterator[StoredEntry]:
    """From a position to the present end. If they must be fetched, `expected` are asked for."""
    for position in range(first, change.instance.version + 1):
        yield _entry_at(change, position, first + expected - 1)


def _entry_at(change: Change, position: int, fetch_to: int = 0) -> StoredEntry:
    last_stored = change.instance.version - len(change.entries)
    if position > last_stored:
        return change.entries[position - last_stored - 1]
    if stored := change.history.get(position):
        return stored
    if position in change.history:
        raise UnreadableError("This instance's history has been pruned, or is damaged.")
    raise Stop(NeedHistory(position, min(max(position, fetch_to), last_stored)))


def inbox(change: Change, limit: int | None = None) -> Iterator[StoredEntry]:
    """The first inputs that wait."""
    progress = change.instance.progress
    count = progress.waiting if limit is None else min(progress.waiting, limit)
    found = entries(change, progress.inbox, count)
    return islice((stored for stored in found if type(stored.entry) is Waiting), count)


def unsent(change: Change, name: str) -> Iterator[Outgoing]:
    """The commands of one lane, in order."""
    lane = lane_in(change, name)
    dropped = set(lane.dropped)
    position, number = lane.outbox, lane.sent
    for _ in range(lane.unsent):
        outgoing = command_from(change, name, position, number, dropped)
        position, number = outgoing.position, outgoing.number + 1
        yield outgoing


def command_from(
    change: Change, lane: str, position: int, number: int, dropped: Container[tuple[int, int]]
) -> Outgoing:
    """A lane's first command that has this position and number, or comes later. There is one."""
    while position <= change.instance.version:
        commands = (change.history.get(position) or _entry_at(change, position)).commands
        index = number - commands[0].number if commands and number > commands[0].number else 0
        while index < len(commands):
            outgoing = commands[index]
            if outgoing.effect.lane == lane and not (
                dropped and (position, outgoing.number) in dropped
            ):
                return outgoing
            index += 1
        position, number = position + 1, 0
    raise UnreadableError("This instance's history lacks a command that it has not sent.")


def all_unsent(change: Change) -> Iterator[Outgoing]:
    for name in change.instance.lanes:
        yield from unsent(change, name)


def first_unsent(change: Change, name: str, lane: Lane) -> Outgoing:
    return command_from(change, name, lane.outbox, lane.sent, lane.dropped)


def kind_of(change: Change, outgoing: Outgoing) -> str:
    """The kind of call that a command needs, even if this worker lacks its class."""
    if outgoing.kind:
        return outgoing.kind
    try:
        compiled = compiled_for(change.saga, change.instance)
        return compiled.kind_of(command_of(change, outgoing))
    except UnreadableError:
        data = json.decode(outgoing.effect.issue)
        is_named = isinstance(data, dict) and not change.saga.latest.saga.own_handlers
        return str(data.get("$type", "")) if is_named else ""


def command_of(change: Change, outgoing: Outgoing, unknown: UnknownFields | None = None) -> Any:
    if outgoing.command is not UNREAD:
        return outgoing.command
    serializer = compiled_for(change.saga, change.instance).serializer
    return serializer.read(json.decode(outgoing.effect.issue), unknown)


def value_of(
    change: Change, event: Event, logged: bool, unknown: UnknownFields | None = None
) -> Any:
    saga = change.saga
    serializer = (
        saga.events if is_event(event, logged) else compiled_for(saga, change.instance).serializer
    )
    return serializer.read(json.decode(event.body), unknown)


def message_of(change: Change, stored: StoredEntry) -> Message:
    assert stored.event and isinstance(stored.entry, InputEntry)
    value = value_of(change, stored.event, stored.logged)
    return Message(value, stored.event, metadata_of(stored.event), stored.logged, stored.entry.call)


def origin(change: Change) -> Metadata:
    """The metadata of the run's first input. An operator's input inherits from it."""
    found = entries(change, change.instance.progress.run_start or 1)
    first = next((stored.event for stored in found if stored.event), None)
    return metadata_of(first) if first else NO_METADATA


def may_have_unknown_fields(change: Change) -> bool:
    """Whether another release may have written fields that this one does not know."""
    instance = change.instance
    edition = instance.requirements.edition
    return instance.progress.has_unknown_fields or 0 != edition != change.saga.edition


def state_of(change: Change, compiled: CompiledSaga) -> Any:
    instance = change.instance
    if instance.state is not UNREAD:
        return instance.state
    saga = compiled.saga
    if instance.text is None and instance.progress.ended:
        raise UnreadableError("It has no state, as it was pruned, or cancelled before its start.")
    if (instance.step or None) not in compiled.steps:
        raise UnreadableError(f"Saga {saga.name!r} has no step {instance.step!r}.")
    unknown = compiled.serializer.unknown_fields() if may_have_unknown_fields(change) else None
    if instance.progress.summarised:
        state = _replayed(change, compiled, unknown)
        earlier = None if unknown else EarlierState(state, instance.version)
        change.instance = replace(instance, state=state, unknown_fields=unknown, earlier=earlier)
        return state
    state = compiled.serializer.read(json.decode(instance.text or "null"), unknown)
    if saga.memory:
        change.instance = replace(instance, unknown_fields=unknown)
        state = saga.memory.attach(state, _events_in_memory(change), instance.progress.received)
    change.instance = replace(instance, state=state, unknown_fields=unknown, earlier=None)
    return state


def _replayed(change: Change, compiled: CompiledSaga, unknown: UnknownFields | None) -> Any:
    """The state that a summary stands for."""
    instance = change.instance
    earlier = instance.earlier
    snapshot = instance.progress.snapshot
    if isinstance(earlier, EarlierState) and earlier.version >= snapshot:
        later = list(entries(change, earlier.version + 1, instance.version))
        state = earlier.state
    else:
        whole, *later = entries(change, snapshot, instance.version)
        assert isinstance(whole.entry, Applied)
        state = compiled.serializer.read(json.decode(whole.entry.state), unknown)
    for stored in later:
        if stored.event and type(stored.entry) is Applied:
            value = value_of(change, stored.event, stored.logged, unknown)
            state = compiled.saga.on_input(state, value, metadata_of(stored.event), False).state
    return state


def _events_in_memory(change: Change) -> EventHistory:
    instance = change.instance
    earlier = instance.earlier
    if not isinstance(earlier, EarlierEvents) or earlier.version < instance.progress.run_start:
        events = EventHistory([], missing=instance.progress.received)
        start = change.history.get(instance.progress.run_start or 1)
        if start and type(start.entry) is Applied:  # Most reactions that look back want only this.
            events.supply(received_events(change, 1))
        return events
    events = earlier.events
    newer = instance.progress.received - earlier.count
    values = _applied_values(change, earlier.version + 1, instance.version - earlier.version)
    for count, value in enumerate(islice(values, newer), earlier.count):
        events = events.extended(count, value)
    return events


def received_events(change: Change, count: int) -> list[Any]:
    """The first inputs that the instance has applied in this run, timers aside."""
    first = change.instance.progress.run_start or 1
    return list(islice(_applied_values(change, first, count), count))


def _applied_values(change: Change, first: int, expected: int) -> Iterator[Any]:
    for stored in entries(change, first, expected):
        if stored.event and type(stored.entry) is Applied and not stored.entry.timer:
            yield value_of(change, stored.event, stored.logged, change.instance.unknown_fields)


def with_events(change: Change, compiled: CompiledSaga, state: Any, run: Callable[[], T]) -> T:
    """Call a user's function that may read the events in `state`, until it has all that it reads.

    An answer from a run that missed some is never used, even if the function caught the error.
    """
    if compiled.saga.memory is None:
        return run()
    events = compiled.saga.memory.events(state)
    while True:
        try:
            answer = run()
            if not events.wanted:
                return answer
        except MissingEvents:
            if not events.wanted:  # It must not reach the runner, as it is no `Exception`.
                raise ReactionError(
                    "It read the `received` of another input or instance."
                ) from None
        except Exception:
            if not events.wanted:
                raise
        wanted, events.wanted = events.wanted, 0
        events.supply(received_events(change, wanted))


def remembered(
    saga: SagaVersions, latest: InstanceState, committed: InstanceState
) -> EarlierEvents | EarlierState | None:
    """The events or state that `latest` has in memory, cut back to the older `committed`.

    A newer copy of the instance that has this as its `earlier` need not read them from the journal.
    """
    if committed.progress.summarised:
        known = (committed.without_state().earlier, latest.earlier)
        states = [
            it for it in known if type(it) is EarlierState and it.version <= committed.version
        ]
        return max(states, key=attrgetter("version"), default=None)
    compiled = saga.versions.get(latest.requirements.version)
    memory = compiled and compiled.saga.memory
    count = committed.progress.received
    if memory and latest.state is not UNREAD and latest.progress.run == committed.progress.run:
        events = memory.events(latest.state)
        if events.missing <= count:
            return EarlierEvents(events.prefix(count), count, committed.version)
    earlier = committed.earlier
    if not isinstance(earlier, EarlierEvents):
        return None
    return replace(earlier, events=earlier.events.prefix(earlier.count))
