"""One instance's inputs, shared by all of its successive states so that none holds a copy."""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from typing import Any


class Trail:
    """An append-only list. A state sees only its own prefix of it, and so never changes.

    A runner starts one with `missing` events still in the store. `fetch(n)` gives the first n of
    them, and is not called until someone looks.
    """

    __slots__ = ("_first", "_items", "_matches", "fetch", "missing")

    def __init__(
        self, items: list[Any], missing: int = 0, fetch: Callable[[int], list[Any]] | None = None
    ) -> None:
        self._items = items
        self.missing = missing
        self.fetch = fetch
        self._first: list[Any] | None = None
        self._matches: dict[tuple[Hashable, int], tuple[int, list[int]]] | None = None

    def extended(self, length: int, event: object) -> "Trail":
        """The trail that has `event` after the first `length` events of this one."""
        items, at = self._items, length - self.missing
        if len(items) == at:
            items.append(event)
        if items[at] is event:
            return self
        return Trail([*items[:at], event], self.missing, self.fetch)

    def events(self) -> list[Any]:
        if self.missing and self.fetch:
            self._items[:0] = self.fetch(self.missing)
            self.missing = 0
        return self._items

    def first(self) -> Any:
        if self.missing and self.fetch:
            self._first = self._first or self.fetch(1)
            return self._first[0]
        return self._items[0]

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

    def rewrite(self, length: int, events: list[Any]) -> None:
        """Replace what follows `length`. Only for a runner that lost a race, and holds no state."""
        self._items[length - self.missing :] = events
        matches = self._matches or {}
        for (key, start), (scanned, found) in matches.items():
            del found[bisect_left(found, length) :]
            matches[key, start] = min(scanned, max(length, start)), found
