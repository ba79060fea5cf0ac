"""Where a transaction stands with the items of one `each` or `parallel` step, or with their undos.

A change takes about the same time however many items there are.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

from attrs import evolve, field, frozen

from ..model.storage import stored

ItemName: TypeAlias = int | str
"""An item's index in an `each`, or a call's name in a `parallel`."""

MOST_ITEMS = 100_000
_CHUNK = 256


def call_of(item: ItemName) -> str:
    """The name of the call that handles an item. An `each` has one call, whose name is empty."""
    return item if isinstance(item, str) else ""


def item_key(step_key: str, item: ItemName) -> str:
    """The idempotency key of an item's call, or of its undo."""
    return f"{step_key}-{item}"


@stored("saga.Item")
@frozen
class Item:
    name: ItemName
    input: Any
    output: Any = None


@stored("saga.OpenItem")
@frozen
class OpenItem:
    """An item that has begun and has no outcome yet. One that is in `doubt` keeps its lane too."""

    position: int
    lane: int
    doubt: str | None = None
    """Why it waits for an operator or a reconciler."""
    certain: bool = False
    """Whether the call in doubt is known to have had no effect, as with a refused undo."""


@stored("saga.FanOut")
@frozen
class FanOut:
    items: tuple[Item, ...] = field(repr=False)
    """In the order in which they begin."""
    limit: int
    idempotent: tuple[str, ...]
    """The calls that were declared safe to repeat when it began."""
    begun: int = 0
    open: tuple[OpenItem, ...] = ()
    outcomes: tuple[tuple[tuple[int, Any], ...], ...] = field(default=(), repr=False)
    """The position and answer of each item that succeeded, in chunks, so that few are copied."""
    failure: str | None = None
    """The first item's that failed."""

    @property
    def doubts(self) -> dict[ItemName, str]:
        """The items whose outcome is not known, each with the reason."""
        return {self.items[it.position].name: it.doubt for it in self.open if it.doubt}

    def find(self, name: ItemName) -> OpenItem | None:
        """An operator may give an index as text."""
        text = str(name)
        return next((it for it in self.open if str(self.items[it.position].name) == text), None)

    def filled(self) -> tuple["FanOut", list[OpenItem]]:
        """With further items begun in the lanes that are free, and those items."""
        used = {it.lane for it in self.open}
        free = (lane for lane in range(self.limit) if lane not in used)
        added = list(map(OpenItem, range(self.begun, len(self.items)), free))
        return evolve(self, begun=self.begun + len(added), open=(*self.open, *added)), added

    def replaced(self, item: OpenItem) -> "FanOut":
        return evolve(self, open=tuple(item if it.lane == item.lane else it for it in self.open))

    def succeeded(self, item: OpenItem, answer: object) -> "FanOut":
        chunks = self.outcomes
        if not chunks or len(chunks[-1]) == _CHUNK:
            chunks += ((),)
        outcomes = (*chunks[:-1], (*chunks[-1], (item.position, answer)))
        return evolve(self, open=self._without(item), outcomes=outcomes)

    def failed(self, item: OpenItem, reason: str) -> "FanOut":
        failure = reason if self.failure is None else self.failure
        return evolve(self, open=self._without(item), failure=failure)

    def _without(self, item: OpenItem) -> tuple[OpenItem, ...]:
        return tuple(it for it in self.open if it is not item)

    def answers(self) -> Iterator[tuple[Item, Any]]:
        """The items that succeeded, in order, each with its answer."""
        by_position = dict(outcome for chunk in self.outcomes for outcome in chunk)
        return ((self.items[position], by_position[position]) for position in sorted(by_position))


@stored("saga.FanOutSummary")
@frozen
class FanOutSummary:
    """What is stored of a run after an item's outcome, in place of its whole state."""

    step: str | None
    phase: str
    items: int
    succeeded: int
    open: int
    unknown: tuple[ItemName, ...]
    undoing: bool = False
    key: str = ""
    """If any item is unknown: the run's key, from which that of its call is made."""
