"""The events that one instance has received, shared by its states so that none holds a copy."""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from typing import Any

from msgspec import Struct


class MissingEvents(BaseException):
    """Stops a reaction that reads events which are not in memory, so that it can be run again.

    It is no `Exception`, so that a reaction's own error handling lets it through.
    """


class EventHistory(Struct, eq=False, gc=False):
    """An append-only list. A state sees only its own prefix of it, and so never changes.

    The first `missing` events may still be in the store. Reading one calls `fetch(n)`, which gives
    the first n. With no `fetch`, it sets `wanted` to n and raises `MissingEvents`.
    """

    _items: list[Any]
    missing: int = 0
    fetch: Callable[[int], list[Any]] | None = None
    wanted: int = 0
    _start: list[Any] | None = None
    _matches: dict[tuple[Hashable, int], tuple[int, list[int]]] | None = None
    _original: "EventHistory | None" = None
    """The history that `extended` copied this from. The engine looks for `wanted` on that one."""

    def extended(self, length: int, event: object) -> "EventHistory":
        """The history that has `event` after the first `length` events of this one."""
        items = self._items
        at = length - self.missing
        if len(items) == at:
            items.append(event)
        if items[at] is event:
            return self
        copy = self.prefix(length)
        copy._original = self if self.missing else None
        self._original = None
        return copy.extended(length, event)

    def prefix(self, length: int) -> "EventHistory":
        """A copy of the first `length` events, which keeps what has been counted among them."""
        copy = EventHistory(self._items[: length - self.missing], self.missing, self.fetch)
        copy._start = self._start
        copy._matches = {
            (key, start): (min(scanned, length), found[: bisect_left(found, length)])
            for (key, start), (scanned, found) in (self._matches or {}).items()
            if start <= length
        }
        return copy

    def supply(self, events: list[Any]) -> None:
        """Take in the first event, or all that are missing."""
        self.wanted = 0
        if len(events) == self.missing:
            self._items[:0] = events
            self.missing = 0
        else:
            self._start = events

    def events(self) -> list[Any]:
        if self.missing:
            self._require(self.missing)
        return self._items

    def first(self) -> Any:
        if self.missing and not self._start:
            self._require(1)
        return self._start[0] if self._start else self._items[0]

    def _require(self, count: int) -> None:
        if self.fetch is None:
            for history in (self, self._original or self):
                history.wanted = max(history.wanted, count)
            raise MissingEvents
        self.supply(self.fetch(count))

    def matches(
        self, key: Hashable, test: Callable[[Any], bool], start: int, stop: int
    ) -> list[int]:
        """Positions from `start` that pass `test`, perhaps beyond `stop`. Each is tested once."""
        if self._matches is None:
            self._matches = {}
        scanned, found = self._matches.get((key, start)) or (start, [])
        if scanned < stop:
            events = self.events() if scanned < self.missing else self._items
            passed = [at for at in range(scanned, stop) if test(events[at - self.missing])]
            # Replacing the tail, and not appending to it, is right even if two threads race.
            found[bisect_left(found, scanned) : bisect_left(found, stop)] = passed
            self._matches[key, start] = stop, found
        return found
