"""Which workers on one SQLite file are alive.

Each holds a lock on an empty file beside the database. The system lets go of it the moment the
process dies, so there is no lease to wait out. SQLite takes the lock, as it does that portably.
"""

import sqlite3
from collections.abc import Iterator
from pathlib import Path


class Presence:
    def __init__(self, database: Path) -> None:
        self._database = database
        self._locks: dict[str, sqlite3.Connection] = {}

    def __contains__(self, worker: str) -> bool:
        return worker in self._locks

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._locks))

    def announce(self, worker: str) -> None:
        self._locks[worker] = self._lock(worker)

    def is_alive(self, worker: str) -> bool:
        if worker in self._locks:
            return True
        try:
            self._lock(worker).close()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                return True
            raise
        return False

    def withdraw(self, worker: str) -> None:
        if lock := self._locks.pop(worker, None):
            lock.close()
        self._path(worker).unlink(missing_ok=True)

    def disown(self) -> None:
        """In a forked child: the locks are the parent's, and closing them here leaves them so."""
        while self._locks:
            self._locks.popitem()[1].close()

    def _path(self, worker: str) -> Path:
        return self._database.with_name(f"{self._database.name}-worker-{worker}")

    def _lock(self, worker: str) -> sqlite3.Connection:
        path = self._path(worker)
        lock = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
        except BaseException:
            lock.close()
            raise
        return lock
