"""What a saga asks for, as plain data."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, Generic, Protocol, TypeAlias, get_origin
from uuid import UUID

from attrs import field, frozen
from msgspec import Struct
from msgspec.structs import asdict
from typing_extensions import TypeVar

from .inputs import SagaId, checked_event
from .moments import require_duration, require_zone
from .outline import BranchOutline
from .text import ShortRepr, id_text, plain
from .types import COLLECTIONS, classes, event_classes, members

C_co = TypeVar("C_co", covariant=True, default=Any)
S_co = TypeVar("S_co", covariant=True, default=Any)

MOST_LANES = 1000
"""How many named lanes of one instance may have unsent commands."""


@frozen(repr=False, slots=False)  # A frozen class is quicker to build without slots.
class Issue(Generic[C_co]):
    """Send a command, with options. Flows and stateless sagas may also give a bare command.

    - `lane`: commands leave in order within a lane, and an instance's lanes run side by side. If a
      failed command parks the instance, its other lanes go on.
    - `target` reaches the handler as `context.target`.
    - `request_id` replaces the idempotency key.
    - `headers` add to the event's, for this command only.
    """

    command: C_co
    target: str | None = field(default=None, kw_only=True)
    request_id: str | None = field(default=None, kw_only=True)
    headers: Mapping[str, str] | None = field(default=None, kw_only=True, hash=False)
    lane: str | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        options = {
            "target": self.target,
            "request_id": self.request_id,
            "headers": self.headers,
            "lane": self.lane,
        }
        given = "".join(f", {name}={it!r}" for name, it in options.items() if it is not None)
        return f"Issue({self.command!r}{given})"


@frozen
class Withdraw:
    """Stop this instance's unsent commands of a class or union, or those equal to one value.

    They get no further attempt, in any lane. A call that a worker has already claimed is still
    made. If an earlier attempt may have had its effect, a saga that takes `CommandFailed` is told.
    Naming a class that the saga never issues is a `ReactionError`.
    """

    what: Any

    def __attrs_post_init__(self) -> None:
        if self.what is None or self.what is Any or type(self.what) in (Issue, list, tuple, set):
            raise TypeError(
                f"Withdraw takes a command, its class or a union of classes, not {self.what!r}."
            )

    @property
    def classes(self) -> tuple[type, ...] | None:
        """The classes that it withdraws, or None if it names one value."""
        if isinstance(self.what, type):
            return (self.what,)
        is_form = get_origin(self.what) is not None or members(self.what) != (self.what,)
        return classes(self.what) if is_form else None


@frozen
class Publish:
    """Store an event, or an `Envelope`, in the same commit. It reaches sagas like any other.

    Its id is the same on every replay. A long chain of such events is finished by a worker, so two
    sagas that answer each other for ever do not block `publish` or `run_pending`. Timers wait for
    the events that were kept before they fell due.
    """

    event: Any

    def __attrs_post_init__(self) -> None:
        event = checked_event(self.event)
        if isinstance(event, Issue | UntimedEffect):
            raise TypeError(f"Publish takes an event, not the effect {type(event).__name__}.")
        # A reader that lacks an event's class gives its stored data.
        is_stored = isinstance(event, dict) and "$type" in event
        if type(event) in COLLECTIONS and not is_stored:
            raise TypeError(f"Publish takes one event, not a {type(event).__name__} of them.")


def _checked_key(key: SagaId, what: str) -> SagaId:
    if isinstance(key, bool) or not isinstance(key, str | int | UUID) or key == "":
        raise TypeError(f"{what} must be an int, a UUID or a str that is not empty, not {key!r}.")
    return plain(key) if isinstance(key, str) else key


def _key_text(key: SagaId) -> str:
    return id_text(_checked_key(key, "A subscription's key"))


@frozen
class _Subscription:
    event_type: Any
    key: str = field(converter=_key_text)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.event_type, str):  # A reader that lacks the class gives its name.
            event_classes(self.event_type)


@frozen
class Subscribe(_Subscription):
    """Receive the events of a class or union that have this key, by the saga's `correlate_by`.

    A key is a str, an int or a UUID. The instance holds it until it unsubscribes or ends. If the
    type has an `on_late`, it holds the key after the end too, until a live instance takes it.

    If another live instance holds the key, this one is parked, and nothing of its reaction is
    applied. Retry it once the key is free.
    """


@frozen
class Unsubscribe(_Subscription):
    """Give up a key, if this instance holds it."""


class _Named(Protocol):
    @property
    def name(self) -> str: ...


def _saga_name(saga: _Named | str) -> str:
    name = saga if isinstance(saga, str) else getattr(saga, "name", None)
    if not isinstance(name, str) or not name:
        raise TypeError(
            f"Spawn takes a saga or its name, not a {type(saga).__name__}. "
            "If that is a builder, call .build() on it."
        )
    return plain(name)


def _child_id(id: SagaId | None) -> str | None:
    return None if id is None else id_text(_checked_key(id, "A child's id"))


@frozen
class Spawn:
    """Start a child, exactly once. This instance gets a `ChildEnded` when the child ends.

    - `saga` is the child's saga or its name. Some runner with it must have opened the store.
    - `start` is its start event, or a transaction's entity. No other saga sees it, and it is not in
      the event log.
    - `id` is the child's id. By default, the start event is correlated, and a transaction's id is
      derived from the parent's input.
    - The parent cancels the child by ending first, unless it is `detached`. A detached child also
      begins again at depth zero.
    """

    saga: str = field(converter=_saga_name)
    start: Any
    id: str | None = field(default=None, kw_only=True, converter=_child_id)
    detached: bool = field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.start is None or isinstance(self.start, type):
            raise TypeError(f"Spawn needs a start event or an entity, not {self.start!r}.")


def _check_timer(name: object, key: SagaId | None) -> None:
    if key is not None:
        _checked_key(key, "A timer's key")
    if not isinstance(name, str):
        raise TypeError(
            f"A timer's name must be a string, not {name!r}. "
            "Give the name that its evolve_on_timeout or react_on_timeout has."
        )


@frozen(repr=False)
class StartTimeout(ShortRepr):
    """Arm the timer `name`, or arm it anew, to fire `after` the runner's present time.

    Each `key` is a timer of its own under that name, whose handler reads `timeout.key`.

    A key is a str, an int or a UUID.
    """

    name: str
    after: timedelta
    key: SagaId | None = field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        _check_timer(self.name, self.key)
        require_duration(self.after, "A timer's delay")


@frozen(repr=False)
class StartTimeoutAt(ShortRepr):
    """Arm the timer `name`, or arm it anew, to fire at an instant, which must have a zone."""

    name: str
    at: datetime
    key: SagaId | None = field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        _check_timer(self.name, self.key)
        require_zone(self.at, f"The deadline of timer {self.name!r}")


@frozen(repr=False)
class CancelTimeout(ShortRepr):
    """Disarm the timer `name`, if it is armed."""

    name: str
    key: SagaId | None = field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        _check_timer(self.name, self.key)


TimerEffect: TypeAlias = StartTimeout | StartTimeoutAt | CancelTimeout
UntimedEffect: TypeAlias = Withdraw | Publish | Subscribe | Unsubscribe | Spawn
"""The effects that any reaction may give among its commands."""
Effect: TypeAlias = Issue[C_co] | UntimedEffect | TimerEffect


class Transition(Struct, Generic[S_co, C_co], frozen=True, eq=False):
    """A saga's answer to one input: its next `state`, and its `effects`.

    `branch` is the part of the outline that gave the answer, if any did.
    """

    state: S_co
    effects: tuple[Effect[C_co], ...] = ()
    branch: BranchOutline | None = None

    def _parts(self) -> dict[str, Any]:
        """All but `branch`, so that a test can compare it with one that it makes itself."""
        return {name: value for name, value in asdict(self).items() if name != "branch"}

    def __eq__(self, other: object) -> bool:
        return self._parts() == other._parts() if isinstance(other, Transition) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.state, self.effects))

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self._parts().items())
        return f"{type(self).__name__}({shown})"

    @property
    def commands(self) -> tuple[C_co, ...]:
        """The commands among the effects, without their `Issue`."""
        return tuple(effect.command for effect in self.effects if isinstance(effect, Issue))

    @property
    def timers(self) -> tuple[TimerEffect, ...]:
        """The effects that arm or cancel a timer."""
        return tuple(effect for effect in self.effects if isinstance(effect, TimerEffect))


class Rejection(Transition[S_co, C_co], frozen=True, kw_only=True):
    """The answer to an event that a `reject` turned down. Nothing changes."""

    reason: str
