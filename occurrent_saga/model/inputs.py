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
from .storage import ONLY_IF_SET, stored
from .text import ShortRepr

SagaId: TypeAlias = str | int | UUID

NO_HEADERS: Mapping[str, str] = MappingProxyType({})


class Metadata(Struct, frozen=True, gc=False):
    """What is known about an input, besides its content.

    `time` is the one that its publisher gave, or else the time of arrival. A saga reads this in
    place of a clock.
    """

    id: str = ""
    source: str = ""
    time: datetime | None = None
    headers: Mapping[str, str] = NO_HEADERS
    correlation_id: str = ""
    causation_id: str | None = None


NO_METADATA = Metadata()


@frozen(kw_only=True)
class Envelope:
    """An event with the options of `Runner.publish`, for `publish_all`, `Reply` and `Publish`.

    An event whose `source` and `id` were seen before is a duplicate. `time` is when it happened,
    and needs a zone.
    """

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
    """The first input of a transaction: `Runner.begin` or a `Spawn` started it with this entity."""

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
    """A command has been given up. A saga that takes this input gets it in place of being parked.

    The command returned `Failure`, ran out of attempts, or was withdrawn in doubt. `certain` is
    true only for a `Failure`, which promises that the call had no effect.

    The command has left its lane, so `Admin.retry` will not send it again. Issue it anew, which
    gives it a new idempotency key, or raise, which parks the instance until this input is skipped.
    """

    command: Any
    reason: str
    certain: bool


@stored("saga.ChildEnded")
@frozen
class ChildEnded(Signal):
    """A child of this instance has ended, was cancelled, or could not start.

    It needs no correlation. `result` is a transaction's `Result`, or what the child's `.result(fn)`
    gave, or `Success(None)`. It is a `Failure` if the child was cancelled, if the store has no such
    saga, if the id is in use, or if the start was rejected. The result's class must be loaded in
    the parent's process, or the parent is parked until it is.
    """

    saga: str
    saga_id: str
    result: Result[Any, Any]


@stored("saga.CancelRequested")
@frozen
class CancelRequested(Signal):
    """An operator or a parent has cancelled this instance.

    A saga that takes this input decides for itself how to end. Any other is ended at once.
    """


@stored("saga.RetryRequested")
@frozen
class RetryRequested(Signal):
    """The input that `Admin.retry` gives to a transaction in the phase `UNKNOWN`.

    It resumes the run only if repeating the call is safe: the call is idempotent, or it was an undo
    that returned `Failure`.
    """


@stored("saga.Succeeded")
@frozen
class Succeeded:
    """A decision: the uncertain call took effect.

    `entity` is what the call would have returned. Without it, the call's input stands for that.
    """

    entity: Any = None


@stored("saga.FailedNoEffect")
@frozen(repr=False)
class FailedNoEffect:
    """A decision: the uncertain call had no effect, and never will.

    A step, or a whole fan-out, then counts as failed. An undo is tried again.

    With `call_again=True` the step or item does not fail: its call is made again, under the same
    idempotency key. That is ignored once the run is cancelled, or another item has failed.
    """

    call_again: bool = field(default=False, kw_only=True, metadata={ONLY_IF_SET: True})

    @call_again.validator
    def _require_bool(self, _: object, value: object) -> None:
        if not isinstance(value, bool):
            raise TypeError(f"call_again must be True or False, not {value!r}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'call_again=True' if self.call_again else ''})"


@frozen
class Unresolved:
    """A reconciler's answer when it cannot tell yet what the call did. The run stays `UNKNOWN`."""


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
    """Whether a transaction's call is a step, or the undo of one."""

    FORWARD = "forward"
    UNDO = "undo"


@frozen(repr=False)
class Uncertainty(ShortRepr):
    """What a reconciler is asked about: a transaction's call whose outcome is not known.

    Look up `idempotency_key` at the receiver. `input` is what the call was given, and `direction`
    says whether it was the step or its undo. A decision holds only for this `version` of the run.
    """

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
