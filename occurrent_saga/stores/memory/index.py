"""Keys in order of a time: what an index on `ready` or `due` is to a database."""

from collections.abc import Hashable, Iterable, KeysView
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Generic, TypeAlias, TypeVar

from ...model.events import Key

G = TypeVar("G", bound=Hashable)

_Item: TypeAlias = tuple[int, int, Key, int, G]
"""A time, a serial number that breaks ties, a key, the edition that it needs, and its group."""

_STALE_ITEMS = 10_000
"""So many stale items are always tolerated before the heaps are built anew."""


class TimeIndex(Generic[G]):
    """A heap for each group. An item that was replaced or discarded stays until it is next met.

    Each method orders its steps so that an exception between any two of them loses no key.
    """

    def __init__(self) -> None:
        self._items: dict[Key, _Item[G]] = {}
        self._heaps: dict[G, list[_Item[G]]] = {}
        self._lifted: list[_Item[G]] = []
        """Taken off their heap to see what lies beneath. The next search puts them back."""
        self._serials = count()
        self._rebuild_at = _STALE_ITEMS

    def keys(self) -> KeysView[Key]:
        return self._items.keys()

    def groups(self) -> list[G]:
        """Some may have no key left."""
        return list(self._heaps)

    def put(self, key: Key, group: G, time: int, needs: int) -> None:
        old = self._items.get(key)
        if old and old[0] == time and old[3] == needs and old[4] == group:
            return
        serial = next(self._serials)
        item = (time, serial, key, needs, group)
        heappush(self._heaps.get(group) or self._heaps.setdefault(group, []), item)
        self._items[key] = item
        if serial > self._rebuild_at:
            self._rebuild()
            self._rebuild_at = serial + 2 * len(self._items) + _STALE_ITEMS

    def discard(self, keys: Iterable[Key]) -> None:
        for key in self._items.keys() & keys:
            del self._items[key]

    def first(self, group: G, edition: int, limit: int, until: float) -> dict[Key, int]:
        """The earliest keys that need no higher edition, with their times."""
        if self._lifted:
            self._put_back()
        items = self._items
        heap = self._heaps.get(group)
        found: dict[Key, int] = {}
        while heap and limit > 0:
            time, _, key, needs, _ = item = heap[0]
            if items.get(key) is item:
                if time > until:
                    break
                if needs <= edition:
                    found[key] = time
                    if len(found) == limit:
                        break
                self._lifted.append(item)
            heappop(heap)
        return found

    def _put_back(self) -> None:
        for item in self._lifted:
            if self._items.get(item[2]) is item:
                heappush(self._heaps[item[4]], item)
        self._lifted = []

    def _rebuild(self) -> None:
        heaps: dict[G, list[_Item[G]]] = {}
        for item in self._items.values():
            heaps.setdefault(item[4], []).append(item)
        for heap in heaps.values():
            heapify(heap)
        self._heaps = heaps
        self._lifted = []
