"""A hierarchical timer wheel, exact to the microsecond.

A slot of level n spans 64**n microseconds. A timer sits at the level that fits its distance, in
the slot that holds its due time, and moves down a level when the clock reaches that slot. Only
slots in use exist, so a jump of the clock costs nothing for the time it skips. No slot starts
after its timers, so they are found on time whichever way the clock has moved.
"""

from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

_BITS = 6
_LEVELS = 11


class TimerWheel(Generic[K]):
    """Many timers, each armed and cancelled in constant time. Times are in microseconds."""

    def __init__(self, now: int = 0) -> None:
        self._now = now
        self._levels: list[dict[int, dict[K, int]]] = [{} for _ in range(_LEVELS)]
        self._places: dict[K, tuple[int, int]] = {}

    def __len__(self) -> int:
        return len(self._places)

    def arm(self, key: K, due: int) -> None:
        """Set `key` to fire at `due`, in place of any earlier setting."""
        if key in self._places:
            self.cancel(key)
        level = (max(due - self._now, 1).bit_length() - 1) // _BITS
        start = due >> level * _BITS << level * _BITS
        self._levels[level].setdefault(start, {})[key] = due
        self._places[key] = level, start

    def cancel(self, key: K) -> None:
        """Disarm `key`, if it is armed."""
        if place := self._places.pop(key, None):
            slots = self._levels[place[0]]
            del slots[place[1]][key]
            if not slots[place[1]]:
                del slots[place[1]]

    def earliest(self) -> int | None:
        """When the next timer is due, or None if there is none."""
        firsts = (min(slots[min(slots)].values()) for slots in self._levels if slots)
        return min(firsts, default=None)

    def advance(self, now: int, limit: int | None = None) -> list[K]:
        """Remove and give up to `limit` of the timers due by `now`, earliest first."""
        self._now, reached = now, {}
        for slots in filter(None, self._levels):
            for start in [start for start in slots if start <= now]:
                reached.update(slots.pop(start))
        expired = [key for key, due in reached.items() if due <= now]
        fired = sorted(expired, key=reached.__getitem__)[:limit]
        for key in reached:
            del self._places[key]
        for key in fired:
            del reached[key]
        for key, due in reached.items():
            self.arm(key, due)
        return fired
