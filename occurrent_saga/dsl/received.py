"""A flow's view of the events that it has received."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar, overload

from msgspec.structs import replace
from typing_extensions import TypeForm

from ..model.errors import ReactionError
from ..model.history import EventHistory
from ..model.inputs import NO_METADATA, Metadata, Timeout
from ..model.types import classes, event_classes, related

T = TypeVar("T")


class Received(Sequence[Any]):
    """A flow's events, in order of arrival. Each method takes a class or a union.

    Asking about a type that the saga does not take raises `ReactionError`, since a zero would
    mislead. A `Timeout` is not an event, and is never received.

    Nothing is ever dropped, and each method but `all` takes the same time however many events there
    are. After a restart, the first question reads the instance's events from the store.
    """

    __slots__ = ("_start", "_taken", "history", "metadata", "stop", "visits")

    def __init__(
        self,
        history: EventHistory,
        start: int,
        stop: int,
        taken: tuple[type, ...],
        metadata: Metadata = NO_METADATA,
        visits: int = 1,
    ) -> None:
        self.history = history
        self._start = start
        self.stop = stop
        self._taken = taken
        self.metadata = metadata
        self.visits = visits
        """How often the current step has been entered, this time included."""

    def initiating(self, cls: TypeForm[T]) -> T:
        """The event that began the instance. Raises `ReactionError` if it is not of this type."""
        if not self.stop:
            raise ReactionError(
                "This instance has not begun, so it has no initiating event. In a reject for a "
                "start event, read that event, or first test `if received`."
            )
        event: T = self.history.first()
        if type(event) is not cls and not isinstance(event, classes(cls)):
            raise ReactionError(
                f"This instance began with {type(event).__name__}, not {_shown(cls)}. "
                "Ask for that type, or for a base class of all the start events."
            )
        return event

    def first(self, cls: TypeForm[T]) -> T | None:
        """The earliest event of this type, or None."""
        found, count = self._find(cls)
        return self.history.events()[found[0]] if count else None

    def last(self, cls: TypeForm[T]) -> T | None:
        """The latest event of this type, or None."""
        found, count = self._find(cls)
        return self.history.events()[found[count - 1]] if count else None

    def all(self, cls: TypeForm[T]) -> tuple[T, ...]:
        """Every event of this type, in order of arrival."""
        found, count = self._find(cls)
        return tuple(map(self.history.events().__getitem__, found[:count]))

    def count(self, value: TypeForm[object]) -> int:
        """How many events of this type there are, including the one being handled."""
        return self._find(value)[1]

    def any(self, cls: TypeForm[object]) -> bool:
        """Whether there is an event of this type."""
        return self.count(cls) > 0

    def none(self, cls: TypeForm[object]) -> bool:
        """Whether there is no event of this type."""
        return self.count(cls) == 0

    def _find(self, cls: Any) -> tuple[list[int], int]:
        if cls not in self._taken:
            cls = event_classes(cls)
            for asked in cls:
                if asked is Timeout:
                    raise ReactionError(
                        "A Timeout is not an event, so it is never received. To count timeouts, "
                        "let each enter its step again with goto, and read received.visits."
                    )
                if not related(asked, self._taken):
                    name = asked.__name__
                    raise ReactionError(
                        f"This saga does not take {name}, so it never receives one. "
                        f"Name it in events=, or add .correlate({name}, ...)."
                    )
        found = self.history.matches(cls, lambda e: isinstance(e, cls), self._start, self.stop)
        return found, bisect_left(found, self.stop)

    def __len__(self) -> int:
        return self.stop - self._start

    def __iter__(self) -> Iterator[Any]:
        return map(self.history.events().__getitem__, range(self._start, self.stop))

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Any, ...]: ...
    def __getitem__(self, index: int | slice) -> Any:
        at = range(self._start, self.stop)[index]
        events = self.history.events()
        return events[at] if isinstance(at, int) else tuple(events[each] for each in at)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Received | list | tuple):
            return NotImplemented
        return len(self) == len(other) and list(self) == list(other)

    def __hash__(self) -> int:
        return len(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle with the events loaded, so that the copy does not refer to a store."""
        history = EventHistory(self.history.events()[: self.stop])
        metadata = replace(self.metadata, headers=dict(self.metadata.headers))
        return Received, (history, self._start, self.stop, self._taken, metadata, self.visits)

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, islice(self, 10)))
        return f"Received([{shown}{f', and {len(self) - 10} more' if len(self) > 10 else ''}])"


def _shown(form: object) -> str:
    return " or ".join(cls.__name__ for cls in classes(form))
