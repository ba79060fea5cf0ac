"""What `step` gives, and the few things that every rule does to it."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from ..model.effects import Transition
from ..model.errors import UnreadableError
from ..model.events import Event
from ..model.features import Attention
from ..model.inputs import NO_METADATA, Metadata
from ..model.moments import to_moment
from ..model.text import to_json
from .faults import Fault, Side, describe, plain_name
from .inputs import Call
from .instance import EMPTY, NO_COMMANDS, InstanceState, Lane, side_of, with_lane
from .journal import History, InputEntry, JournalEntry, Outgoing, Parked, StoredEntry, Waiting
from .messages import IGNORED, RESERVED_PREFIX, Disposition, Message
from .observations import ALWAYS_OBSERVED, Kind, Observation
from .registry import SagaVersions


class NeedHistory(Struct, frozen=True):
    """Add the entries from `first` to `last` to `history`, and call `step` again."""

    first: int
    last: int


class Refusal(Struct, frozen=True):
    """Why a request cannot be granted. Nothing has changed."""

    reason: str


class Stop(BaseException):
    """Ends a step with no change. It is no `Exception`, so nothing takes it for a saga's fault."""

    def __init__(self, answer: NeedHistory | Refusal) -> None:
        self.answer = answer


def refuse(reason: str) -> Stop:
    return Stop(Refusal(reason))


class Prepared(Struct, frozen=True, gc=False):
    """A transition in the form in which it will be stored."""

    instance: InstanceState
    entry: StoredEntry
    transition: Transition
    cause: Message
    attention: Attention | None
    published: Sequence[Message] = ()
    withdrawn: Sequence[Outgoing] = ()
    subscriptions: Sequence[str] = ()


class Change(Struct):
    """The result of one input. Store `instance`, `entries` and `replies` in one commit.

    The rules fill it in during one call of `step`. It is never changed after that.
    """

    saga: SagaVersions
    instance: InstanceState
    now: int
    history: History
    holders: Mapping[str, str] = EMPTY

    entries: list[StoredEntry] = []
    """To append to the journal."""
    disposition: Disposition = IGNORED
    """What became of an event."""
    call: Call | None = None
    """The call to make, after `Proceed`."""
    replies: Sequence[Message] = ()
    """The events to publish: of a `Reply`, of `Publish` effects, and for a parent or children."""
    subscriptions: Sequence[str] = ()
    """Those that the instance has taken or given up."""
    observations: Sequence[Observation] = ()
    applied: tuple[Prepared, ...] = ()
    """Each input that the saga was given, with its answer."""
    error: Exception | None = None
    """What parked the instance, if that was an exception."""


def update(change: Change, **progress: Any) -> None:
    instance = change.instance
    change.instance = replace(instance, progress=replace(instance.progress, **progress))


def lane_in(change: Change, name: str) -> Lane:
    progress = change.instance.progress
    return progress.lanes.get(name, NO_COMMANDS) if name else progress


def set_lane(change: Change, name: str, lane: Lane) -> None:
    instance = change.instance
    change.instance = replace(instance, progress=with_lane(instance.progress, name, lane))


def update_lane(change: Change, name: str, **fields: Any) -> None:
    set_lane(change, name, replace(lane_in(change, name), **fields))


def append(
    change: Change,
    entry: JournalEntry,
    event: Event | None = None,
    logged: bool = False,
    commands: Sequence[Outgoing] = (),
) -> int:
    """Add an entry to the journal, about the input `event`, and give its position."""
    position = change.instance.version + 1
    change.instance = replace(change.instance, version=position)
    change.entries.append(stored_entry(position, entry, event, logged, commands))
    return position


def stored_entry(
    position: int,
    entry: JournalEntry,
    event: Event | None,
    logged: bool,
    commands: Sequence[Outgoing],
) -> StoredEntry:
    if event and not logged:
        assert isinstance(entry, InputEntry)
        entry = replace(entry, input=Raw(event.body), meta=replace(event, body=""))
    # One with commands stays in memory until they have left, and is seldom read.
    parsed = None if commands else entry
    return StoredEntry(position, parsed, to_json(entry).decode(), event, logged, commands)


def observe(
    change: Change, kind: Kind, name: str, metadata: Metadata = NO_METADATA, **more: Any
) -> None:
    if change.saga.observed or kind in ALWAYS_OBSERVED:
        at = to_moment(change.now)
        id = None if change.instance.id.startswith(RESERVED_PREFIX) else change.instance.id
        made = Observation(kind, at, change.saga.name, id, name, metadata, **more)
        if isinstance(change.observations, list):
            change.observations.append(made)
        else:
            change.observations = [made]


def park(change: Change, side: Side, fault: Fault, lane: str = "") -> None:
    key = side_of(lane) if side == "command" else side
    update(change, troubles={**change.instance.progress.troubles, key: fault})
    append(change, Parked(change.now, fault, side))
    observe(change, "parked", plain_name(fault.subject), error=fault.kind)


def fail(change: Change, side: Side, subject: str, error: Exception, lane: str = "") -> None:
    """Park the instance, or leave it for the newer release that wrote what cannot be read."""
    fault = describe(error, subject)
    change.instance = instance = change.instance.without_state()
    if isinstance(error, UnreadableError) and is_outranked(change):
        change.instance = replace(instance, needs=instance.requirements.edition)
        observe(change, "left", plain_name(subject), error=fault.kind)
    else:
        change.error = error
        park(change, side, fault, lane)


def is_outranked(change: Change) -> bool:
    """Whether a newer release has written the instance."""
    return change.instance.requirements.edition > change.saga.edition


def is_on_newer_version(change: Change) -> bool:
    """Whether only a newer release has its version, and so knows what the instance takes."""
    version = change.instance.requirements.version
    return version > 0 and version not in change.saga.versions and is_outranked(change)


def is_left(change: Change) -> bool:
    """Whether the instance waits for a newer release."""
    return change.instance.needs > change.saga.edition


def queue(change: Change, entry: Waiting, event: Event | None, logged: bool) -> None:
    """Put an input behind those that wait."""
    position = append(change, entry, event, logged)
    progress = change.instance.progress
    update(change, waiting=progress.waiting + 1, inbox=progress.inbox or position)
