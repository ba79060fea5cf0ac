"""The rows that users' open transactions have locked, so that a worker can pass over them.

A commit that meets a lock waits a moment before it fails. For one transaction that has locked
thousands of rows, those moments would stop the worker. So after the first, it asks about all.
"""

from collections.abc import Collection
from contextlib import suppress
from time import monotonic

from ..model.events import Key
from ..stores.interface import Instances, LockedError

_PAUSE = 0.05
"""The least seconds between two looks at whether the locks are gone."""
_PAUSE_PER_SECOND = 5
"""After a look that took long, the pause is this many times as long."""


class Locks:
    """Any thread may use it. A race between two can only make it forget a row."""

    def __init__(self, store: Instances) -> None:
        self._store = store
        self._rows = frozenset[Key]()
        self._look_at = 0.0

    def known(self) -> frozenset[Key]:
        """Those that were locked a moment ago."""
        if self._rows and (began := monotonic()) >= self._look_at:
            self._look_at = began + _PAUSE
            with suppress(LockedError):
                self._rows = frozenset(self._store.locked(list(self._rows), again=True))
            self._look_at = monotonic() + max(_PAUSE, _PAUSE_PER_SECOND * (monotonic() - began))
        return self._rows

    def learn(self, keys: Collection[Key]) -> bool:
        """Ask about the rows of a commit that met a lock. True if that found any new one."""
        found: set[Key] = set()
        if unknown := [key for key in keys if key not in self._rows]:
            with suppress(LockedError):
                found = self._store.locked(unknown)
        if found and not self._rows:
            self._look_at = monotonic() + _PAUSE
        self._rows |= found
        return bool(found)
