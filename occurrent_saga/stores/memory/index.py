"""Keys in order of a time: what an index on `ready` or `due` is to a database."""

from collections.abc import Callable, Hashable, Iterable, KeysView, Mapping
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Generic, TypeVar

from msgspec import Struct

from ..values import Row

G = TypeVar("G", bound=Hashable)


class _Item(Struct, Generic[G], order=True, gc=False):
    time: int
    serial: int
    """Breaks ties."""
    key: str
    needs: int
    group: G


_STALE_ITEMS = 100
"""So many stale items are always tolerated."""


class TimeIndex(Generic[G]):
    """A heap for each group. An item that was replaced or discarded stays until it is next met,
    or until most are stale.

    Each method orders its steps so that an exception between any two of them loses no key.
    """

    def __init__(self, group_of: Callable[[Row], G], time_of: Callable[[Row], int | None]) -> None:
        self._group_of = group_of
        self._time_of = time_of
        self._items: dict[str, _Item[G]] = {}
        self._heaps: dict[G, list[_Item[G]]] = {}
        self._lifted: list[_Item[G]] = []
        """Taken off their heap to see what lies beneath. The next search puts them back."""
        self._serials = count()

    def keys(self) -> KeysView[str]:
        return self._items.keys()

    def groups(self) -> list[G]:
        """Some may have no key left."""
        return list(self._heaps)

    def update(self, rows: Mapping[str, Row]) -> None:
        """Give each row its place, or take it out if it has no time."""
        items = self._items
        time_of = self._time_of
        group_of = self._group_of
        for key, row in rows.items():
            if (time := time_of(row)) is None:
                items.pop(key, None)
                continue
            group = group_of(row)
            old = items.get(key)
            if old and old.time == time and old.needs == row.needs and old.group == group:
                continue
            if heap := self._heaps.get(group):
                group = heap[0].group  # One object for all, so that the collector sees few.
            else:
                heap = self._heaps[group] = []
            item = _Item(time, next(self._serials), key, row.needs, group)
            heappush(heap, item)
            items[key] = item
        self._rebuild_if_stale()

    def discard(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._items.pop(key, None)
        self._rebuild_if_stale()

    def first(self, group: G, edition: int, limit: int, until: float) -> dict[str, int]:
        """The earliest keys that need no higher edition, with their times."""
        if self._lifted:
            self._put_back()
        items = self._items
        heap = self._heaps.get(group)
        if heap and len(heap) <= 2 * limit and limit > 1:  # Quicker than popping most of them.
            heap[:] = live = sorted([item for item in heap if items.get(item.key) is item])
            wanted = [item for item in live if item.time <= until and item.needs <= edition]
            return {item.key: item.time for item in wanted[:limit]}
        found: dict[str, int] = {}
        while heap and limit > 0:
            item = heap[0]
            if items.get(item.key) is item:
                if item.time > until:
                    break
                if item.needs <= edition:
                    found[item.key] = item.time
                    if len(found) == limit:
                        break
                self._lifted.append(item)
            heappop(heap)
        return found

    def _put_back(self) -> None:
        for item in self._lifted:
            if self._items.get(item.key) is item:
                heappush(self._heaps[item.group], item)
        self._lifted = []

    def _rebuild_if_stale(self) -> None:
        if sum(map(len, self._heaps.values())) > 2 * len(self._items) + _STALE_ITEMS:
            self.rebuild()

    def rebuild(self) -> None:
        """Drop the stale items."""
        heaps: dict[G, list[_Item[G]]] = {}
        for item in self._items.values():
            heaps.setdefault(item.group, []).append(item)
        for heap in heaps.values():
            heapify(heap)
        self._heaps = heaps
        self._lifted = []
