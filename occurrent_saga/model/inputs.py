"""What a saga reacts to, besides the user's own events."""

from collections.abc import Mapping
from datetime import datetime
from enum import Enum
from types import MappingProxyType
from typing import Any, TypeAlias
from uuid import UUID

from attrs import field, frozen
from msgspec import Struct
from returns.result import Result

from .errors import EncodingError
from .storage import stored
from .text import ShortRepr

SagaId: TypeAlias = str | int | UUID

NO_HEADERS: Mapping[str, str] = MappingProxyType({})


class Metadata(Struct, frozen=True, gc=False):
    """What is known about an input. `time` is the publisher's, or else the time of arrival."""

    id: str = ""
    source: str = ""
    time: datetime | None = None
    headers: Mapping[str, str] = NO_HEADERS
    correlation_id: str = ""
    causation_id: str | None = None


NO_METADATA = Metadata()


@frozen(kw_only=True)
class Envelope:
    """An event with what its publisher knows about it."""

    event: Any = field(kw_only=False)
    id: str | int | UUID | None = None
    source: str = ""
    time: datetime | None = None
    headers: Mapping[str, str] | None = field(default=None, hash=False)
    correlation_id: str | None = None
    causation_id: str | None = None


@stored("saga.Timeout")
@frozen(repr=False)
class Timeout(ShortRepr):
    """The timer `name` of instance `saga_id` fired. `key` is the one that it was armed with."""

    saga_id: str
    name: str
    key: Any = None


class Signal:
    """An input addressed to one instance: never published, correlated or seen by other sagas."""

    __slots__ = ()


_NEVER_EVENTS = (Signal, Timeout, type, type(None))


def checked_event(given: object) -> object:
    """The event in something to publish, bare or in an envelope."""
    event = given.event if type(given) is Envelope else given
    if isinstance(event, _NEVER_EVENTS):
        name = getattr(event, "__name__", type(event).__name__)
        raise EncodingError(f"{name} cannot be published. Give an instance of an event class.")
    return event


@stored("saga.Begun")
@frozen
class Begun(Signal):
    """`Runner.begin` started this instance."""

    saga_id: str
    entity: Any


@stored("saga.BegunAgain")
@frozen
class BegunAgain(Begun):
    """It was begun under an id that was erased. `erasure` makes its idempotency keys differ."""

    erasure: int


@stored("saga.CommandFailed")
@frozen
class CommandFailed(Signal):
    """A command was given up. A saga that takes this input gets it in place of being parked.

    `certain` is true when the handler returned `Failure`, and so vouches that it had no effect.
    """

    command: Any
    reason: str
    certain: bool


@stored("saga.ChildEnded")
@frozen
class ChildEnded(Signal):
    """A child that this instance spawned has ended, was cancelled, or could not start."""

    saga: str
    saga_id: str
    result: Result[Any, Any]


@stored("saga.CancelRequested")
@frozen
class CancelRequested(Signal):
    """`Admin.cancel` or a parent's end, for a saga that takes this input and winds itself down."""


@stored("saga.RetryRequested")
@frozen
class RetryRequested(Signal):
    """`Admin.retry`, for an instance whose own state asks for attention."""


@stored("saga.Succeeded")
@frozen
class Succeeded:
    """The uncertain call took effect. `entity` is its result; none means "as it was given"."""

    entity: Any = None


@stored("saga.FailedNoEffect")
@frozen
class FailedNoEffect:
    """The uncertain call had no effect, and never will."""


@frozen
class Unresolved:
    """The evidence does not say."""


Decision: TypeAlias = Succeeded | FailedNoEffect | Unresolved


@stored("saga.Resolved")
@frozen(repr=False)
class Resolved(ShortRepr, Signal):
    """An operator, or a reconciler acting for one, settled an uncertain call."""

    decision: Succeeded | FailedNoEffect
    item: int | str | None = None
    """In a fan-out: the item's index, or the call's name."""


@stored("saga.Direction")
class Direction(Enum):
    FORWARD = "forward"
    UNDO = "undo"


@frozen(repr=False)
class Uncertainty(ShortRepr):
    """A call whose outcome is not known. A decision about it holds only for `version`."""

    saga_id: str
    step: str
    direction: Direction
    idempotency_key: str
    input: Any
    version: int
    since: datetime | None = field(default=None, eq=False)
    """When the runner stopped waiting for the call."""
    item: int | str | None = None
    """In a fan-out: the item's index, or the call's name. `input` is then that item."""
