"""Which workers on one SQLite file are alive.

Each holds a lock on an empty file beside the database. The system lets go of it the moment the
process dies, so there is no lease to wait out. SQLite takes the lock, as it does that portably.
A worker whose file is gone counts as dead, in its own process as in the others.
"""

import os
import sqlite3
from pathlib import Path
from time import monotonic

_TRUSTED_FOR = 0.001
"""Seconds for which a worker's file is taken to be there still."""


class WorkerLocks:
    def __init__(self, database: Path) -> None:
        self._prefix = f"{database}-worker-"
        self._locks: dict[str, sqlite3.Connection] = {}
        self._last_seen = "", 0.0

    def workers(self) -> list[str]:
        """Those that took their lock here."""
        return list(self._locks)

    def acquire(self, worker: str) -> None:
        self._locks[worker] = lock = self._connect(worker, "rwc")
        _lock(lock)

    def holds(self, worker: str) -> bool:
        if worker not in self._locks:
            return False
        # A look at the file lets other threads run, which would halve the rate of quick calls.
        seen, at = self._last_seen
        if seen != worker or monotonic() - at > _TRUSTED_FOR:
            if not os.access(self._prefix + worker, os.F_OK):
                return False
            self._last_seen = worker, monotonic()
        return True

    def is_alive(self, worker: str) -> bool:
        if not os.access(self._prefix + worker, os.F_OK):
            return False
        if worker in self._locks:
            return True
        try:
            # Reading needs no right to write, and two probes do not take each other for a worker.
            probe = self._connect(worker, "ro")
            try:
                probe.execute("PRAGMA schema_version")
            finally:
                probe.close()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                return True
            if os.access(self._prefix + worker, os.F_OK):  # Or else it left just now.
                raise
        return False

    def remove(self, worker: str) -> None:
        """Delete the file of a worker that is leaving, or dead."""
        if lock := self._locks.pop(worker, None):
            lock.close()
        Path(self._prefix + worker).unlink(missing_ok=True)

    def forget(self) -> None:
        """In a forked child: the locks are the parent's, and closing them here leaves them so."""
        while self._locks:
            self._locks.popitem()[1].close()

    def _connect(self, worker: str, mode: str) -> sqlite3.Connection:
        uri = f"{Path(self._prefix + worker).as_uri()}?mode={mode}"
        return sqlite3.connect(
            uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False
        )


def _lock(file: sqlite3.Connection) -> None:
    file.execute("PRAGMA journal_mode = OFF")
    file.execute("BEGIN EXCLUSIVE")
