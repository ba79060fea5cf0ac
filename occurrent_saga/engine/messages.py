"""An event or a signal on its way to an instance: checked, encoded once, and with its metadata."""

from collections.abc import Mapping
from datetime import UTC, datetime
from enum import Enum
from types import MappingProxyType
from typing import Any, Literal
from uuid import UUID

from msgspec import Raw, Struct, json

from ..codec import Serializer
from ..model.errors import EncodingError
from ..model.events import Event
from ..model.inputs import NO_HEADERS, NO_METADATA, Envelope, Metadata
from ..model.moments import require_zone, to_micros, to_moment
from ..model.storage import stored_name
from ..model.text import id_text, to_json

MAX_ID_BYTES = 1000
MAX_HEADER_BYTES = 64 * 1024
FROM_A_SAGA = "saga"
"""The source of the events that sagas publish."""
FROM_A_PARENT = "parent"
"""The source of a child's start event, which is in its journal and not in the log."""
RESERVED_PREFIX = "\x1fsaga "
"""No id begins with it, so a runner can use it for rows and events of its own."""


class Disposition(Enum):
    """What a saga did with an event."""

    STARTED = "started"
    APPLIED = "applied"
    HELD = "held"
    """Its instance does not exist yet, or nobody holds its key yet."""
    WAITING = "waiting"
    """It is kept behind earlier inputs, or for a process that has the right definitions."""
    PARKED = "parked"
    """It parked its instance."""
    IGNORED = "ignored"
    """Its instance has completed, or the saga does not take it."""
    DUPLICATE = "duplicate"
    REJECTED = "rejected"
    """The saga's `reject` turned it down."""


# On Python 3.11, looking a member up on its enum costs as much as a call.
STARTED, APPLIED, HELD, WAITING, PARKED, IGNORED, DUPLICATE, REJECTED = Disposition


class Timing(Struct, frozen=True, gc=False):
    """Which attempt a call was, and when it ran."""

    attempt: int
    started: int
    ended: int


class Message(Struct, frozen=True, gc=False):
    """An input with its encoded form, as `encode` gives it."""

    value: Any
    event: Event
    metadata: Metadata
    logged: bool = True
    """An event is stored in the log. Any other input is stored in its instance's journal."""
    call: Timing | None = None
    """Of the call that gave this input."""
    identified: bool = False
    """Whether its publisher gave it its id."""
    to: str = ""
    """The one saga that it is for, if its value is `Addressed`."""

    @property
    def name(self) -> str:
        """The stored name of its class."""
        return stored_name(type(self.value))


class Parent(Struct, frozen=True, gc=False, array_like=True):
    """The instance that spawned a child."""

    saga: str
    id: str
    run: int
    spawn: str
    """Identifies the `Spawn`."""
    depth: int
    """How many ancestors can cancel the child. 0 if it is detached."""


class Addressed(Struct, frozen=True, tag_field="$type", tag="saga.Addressed"):
    """What a parent and its child tell each other. It is logged, so that it can be kept."""

    kind: Literal["spawn", "cancel", "ended", "refused"]
    parent: Parent
    saga: str
    id: str | None
    """With `saga`, the child's. None if it follows from the start."""
    value: Raw
    """The child's start, or else a `ChildEnded`."""

    @property
    def to(self) -> str:
        return self.saga if self.kind in ("spawn", "cancel") else self.parent.saga


def addressed(value: Addressed, cause: Metadata, now: int) -> Message:
    id = f"{RESERVED_PREFIX}{value.kind} {value.parent.spawn}"
    headers = checked_headers(cause.headers) if cause.headers else None
    body = to_json(value).decode()
    # Events that overtake a child's start are judged by the time of its cause. And a child's end
    # beats its parent's later timers, however long it is on its way.
    time = to_micros(cause.time) if cause.time and value.kind == "spawn" else now
    event = Event(FROM_A_SAGA, id, body, time, now, cause.correlation_id or None, cause.id, headers)
    return Message(value, event, metadata_of(event), identified=True, to=value.to)


def is_addressed(event: Event) -> bool:
    return event.id.startswith(RESERVED_PREFIX)


def is_event(event: Event, logged: bool) -> bool:
    """Whether an input is of a type that is published, and not of one of its saga's own."""
    return logged or event.source == FROM_A_PARENT


def decode(serializer: Serializer, event: Event) -> Message:
    """A stored event of the log. Raises `UnreadableError`."""
    if is_addressed(event):
        value = json.decode(event.body, type=Addressed)
        return Message(value, event, metadata_of(event), to=value.to)
    return Message(serializer.read(json.decode(event.body)), event, metadata_of(event))


def encode(
    serializer: Serializer,
    given: object,
    id: str,
    now: datetime,
    usual: Metadata = NO_METADATA,
    *,
    logged: bool = True,
    call: Timing | None = None,
) -> Message:
    """Check and encode an input, bare or in an envelope.

    `id`, and the rest of `usual`, hold where no envelope says otherwise.
    """
    identified = False
    if type(given) is Envelope:
        if identified := given.id is not None:
            id = checked_id(given.id, "An event's id")
        usual, given = _overruled(usual, given), given.event
    body, value = serializer.write(given, learn=logged)
    if usual is NO_METADATA:
        event = Event("", id, body, None, to_micros(now), None, None, None)
        return Message(value, event, Metadata(id, "", now, NO_HEADERS, id), logged)
    correlation = usual.correlation_id or None
    cause = usual.causation_id
    headers = checked_headers(usual.headers) if usual.headers else None
    time = to_micros(usual.time) if usual.time else None
    event = Event(usual.source, id, body, time, to_micros(now), correlation, cause, headers)
    metadata = Metadata(
        id, usual.source, usual.time or now, _headers(headers), correlation or id, cause
    )
    return Message(value, event, metadata, logged, call, identified)


def _overruled(usual: Metadata, given: Envelope) -> Metadata:
    # An id that is given belongs to the source that is given.
    source = usual.source if given.id is None else ""
    time = usual.time
    correlation = usual.correlation_id
    cause = usual.causation_id
    if given.source:
        source = checked_id(given.source, "An event's source")
    if given.time is not None:
        time = require_zone(given.time, "An event's time").astimezone(UTC)
    if given.correlation_id:
        correlation = checked_id(given.correlation_id, "A correlation id")
    if given.causation_id:
        cause = checked_id(given.causation_id, "A causation id")
    headers = {**usual.headers, **given.headers} if given.headers else usual.headers
    return Metadata("", source, time, headers, correlation, cause)


def _headers(text: str | None) -> Mapping[str, str]:
    return MappingProxyType(json.decode(text)) if text else NO_HEADERS


def time_of(event: Event) -> int:
    """The publisher's time, or else that of its arrival."""
    return event.arrived if event.time is None else event.time


def metadata_of(event: Event) -> Metadata:
    return Metadata(
        event.id,
        event.source,
        to_moment(time_of(event)),
        _headers(event.headers),
        event.correlation or event.id,
        event.causation,
    )


def checked_id(id: object, what: str) -> str:
    """An id as every store can index it. An int or a UUID stands for its text."""
    if (
        type(id) is str
        and 0 < len(id) <= MAX_ID_BYTES
        and id.isascii()
        and "\0" not in id
        and "\x1f" not in id
    ):
        return id
    if isinstance(id, bool) or not isinstance(id, str | int | UUID):
        raise EncodingError(f"{what} must be a str, int or UUID, not {type(id).__name__}.")
    text = id_text(id)
    encoded = text[: MAX_ID_BYTES + 1].encode(errors="replace")
    if not 0 < len(encoded) <= MAX_ID_BYTES:
        raise EncodingError(f"{what} must have 1 to {MAX_ID_BYTES:,} bytes.")
    if "\0" in text or encoded.decode() != text:
        raise EncodingError(f"{what} holds a NUL or half a surrogate pair, which is not text.")
    if text.startswith(RESERVED_PREFIX):
        raise EncodingError(f"{what} must not begin with {RESERVED_PREFIX!r}.")
    return text


def checked_headers(headers: Mapping[str, str]) -> str:
    for name, value in headers.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise EncodingError(f"Header {name!r} must map a str to a str.")
    try:
        text = to_json(dict(headers))
    except (TypeError, UnicodeError) as error:
        raise EncodingError(f"Headers cannot be stored: {error}.") from None
    if len(text) > MAX_HEADER_BYTES:
        raise EncodingError(f"Headers take {len(text):,} bytes; the limit is {MAX_HEADER_BYTES:,}.")
    return text.decode()


def type_name(event: Event) -> str:
    """The stored name of an event's class, for one that is not read."""
    data = json.decode(event.body)
    return str(data.get("$type", "An event")) if isinstance(data, dict) else "An event"
