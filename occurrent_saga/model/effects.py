"""What a saga asks for, as plain data."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, Generic, TypeAlias, get_origin

from attrs import field, frozen
from typing_extensions import TypeVar

from .inputs import checked_event
from .moments import require_duration, require_zone
from .outline import BranchOutline
from .types import COLLECTIONS, classes, members

C_co = TypeVar("C_co", covariant=True, default=Any)
S_co = TypeVar("S_co", covariant=True, default=Any)


@frozen(repr=False)
class Issue(Generic[C_co]):
    """Send a command. `request_id` replaces its idempotency key; `headers` add to the event's.

    Commands leave in order within a `lane`, and an instance's lanes run side by side.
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
    """Give no further attempt to this instance's earlier commands of a class, union or value."""

    what: Any

    def __attrs_post_init__(self) -> None:
        if self.what is None or self.what is Any or type(self.what) in (Issue, list, tuple, set):
            raise TypeError(
                f"Withdraw takes a command, its class or a union of classes, not {self.what!r}."
            )

    @property
    def classes(self) -> tuple[type, ...] | None:
        """None if it names one value."""
        is_type = isinstance(self.what, type) or get_origin(self.what) is not None
        return classes(self.what) if is_type or members(self.what) != (self.what,) else None


@frozen
class Publish:
    """Store an event, or an `Envelope`, in the same commit. It reaches sagas like any other."""

    event: Any

    def __attrs_post_init__(self) -> None:
        event = checked_event(self.event)
        if isinstance(event, Issue | Withdraw | Publish):
            raise TypeError(f"Publish takes an event, not the effect {type(event).__name__}.")
        # A reader that lacks an event's class gives its stored data.
        is_stored = isinstance(event, dict) and "$type" in event
        if type(event) in COLLECTIONS and not is_stored:
            raise TypeError(f"Publish takes one event, not a {type(event).__name__} of them.")


def _require_timer_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(
            f"A timer's name must be a string, not {name!r}. "
            "Give the name that its evolve_on_timeout or react_on_timeout has."
        )


@frozen
class StartTimeout:
    """Arm the timer `name`, or arm it anew, to fire `after` the runner's present time."""

    name: str
    after: timedelta

    def __attrs_post_init__(self) -> None:
        _require_timer_name(self.name)
        require_duration(self.after, "A timer's delay")


@frozen
class StartTimeoutAt:
    """Arm the timer `name`, or arm it anew, to fire at an instant."""

    name: str
    at: datetime

    def __attrs_post_init__(self) -> None:
        _require_timer_name(self.name)
        require_zone(self.at, f"The deadline of timer {self.name!r}")


@frozen
class CancelTimeout:
    """Disarm the timer `name`, if it is armed."""

    name: str

    def __attrs_post_init__(self) -> None:
        _require_timer_name(self.name)


TimerEffect: TypeAlias = StartTimeout | StartTimeoutAt | CancelTimeout
Effect: TypeAlias = Issue[C_co] | Withdraw | Publish | TimerEffect


@frozen
class Transition(Generic[S_co, C_co]):
    """The answer to one input. `branch` is the part of the outline that gave it, if any did."""

    state: S_co
    effects: tuple[Effect[C_co], ...] = ()
    branch: BranchOutline | None = field(default=None, eq=False, repr=False)

    @property
    def commands(self) -> tuple[C_co, ...]:
        return tuple(effect.command for effect in self.effects if isinstance(effect, Issue))

    @property
    def timers(self) -> tuple[TimerEffect, ...]:
        return tuple(effect for effect in self.effects if isinstance(effect, TimerEffect))
