"""The write-ahead log: turning it on, and copying it into the database without a race.

SQLite's automatic checkpoint runs after its commit has given up the write lock. Before 3.51.3, it
can miss that another process restarts the log at that moment, and then marks pages as copied that
never were. That loses commits or damages the file: SQLite calls it the WAL-reset bug. Only a writer
restarts the log, so the store makes its own checkpoints, and holds the write lock during each.
"""

import os
import sqlite3
from io import FileIO
from pathlib import Path
from time import monotonic, sleep

from ...model.errors import StoreError

_CHECKPOINT_BYTES = 8 * 2**20
"""Twice SQLite's own 1,000 pages, as one batch can write most of those."""


class WriteAheadLog:
    def __init__(self, database: Path) -> None:
        self._database = database
        self._file: FileIO | None = None

    def enable(self, db: sqlite3.Connection, busy_timeout: float) -> None:
        """For every connection that writes, as a copy made by VACUUM INTO is not in WAL mode."""
        if self._switch_mode(db, busy_timeout) != "wal":
            raise StoreError(
                f"{self._database} cannot use SQLite's WAL mode. Keep it on a local disk."
            )
        db.execute("PRAGMA wal_autocheckpoint = 0")
        # A log that restarts is cut back to this size. So a longer file needs a checkpoint.
        db.execute(f"PRAGMA journal_size_limit = {_CHECKPOINT_BYTES}")

    def _switch_mode(self, db: sqlite3.Connection, busy_timeout: float) -> str:
        deadline = monotonic() + busy_timeout
        while True:  # Changing the journal mode does not wait for a busy file by itself.
            try:
                return str(db.execute("PRAGMA journal_mode = WAL").fetchone()[0])
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or monotonic() > deadline:
                    raise
                sleep(0.01)

    def checkpoint_if_long(self, db: sqlite3.Connection) -> None:
        """Call after a commit. It never waits or fails, as the next commit tries again."""
        try:
            if self._size() > _CHECKPOINT_BYTES:
                self._checkpoint(db)
        except sqlite3.Error:
            pass
        except OSError as error:
            if error.errno is None:  # Not the system's: a signal handler's `TimeoutError`, say.
                raise

    def discard(self, db: sqlite3.Connection, busy_timeout: float) -> None:
        """Copy the log into the database, and cut every earlier page off its file.

        A checkpoint in the mode TRUNCATE would do that, but may go on without the write lock. So
        this makes the usual one and then a small commit, which restarts the log and cuts the file.
        It tries again while a reader still needs the log, or another writer comes in between.
        """
        ((page_size,),) = db.execute("PRAGMA page_size").fetchall()
        ((version,),) = db.execute("PRAGMA user_version").fetchall()
        deadline = monotonic() + busy_timeout
        while True:
            try:
                db.execute("PRAGMA journal_size_limit = 0")
                self._checkpoint(db, wait=max(deadline - monotonic(), 0))
                db.execute(f"PRAGMA user_version = {version}")
            finally:
                db.execute(f"PRAGMA journal_size_limit = {_CHECKPOINT_BYTES}")
            if self._size() < 2 * page_size:  # Only that commit's page is left.
                return
            if monotonic() > deadline:
                raise StoreError(
                    f"Deleted data is still in {self._database}-wal, as another connection kept "
                    f"using it for {busy_timeout:g} s. End its transaction, and try again."
                )
            sleep(0.01)

    def _size(self) -> int:
        # After a `stat`, Linux gives the file's next write a new time, which slows the next sync.
        if self._file is None:
            self._file = FileIO(f"{self._database}-wal")
        return self._file.seek(0, os.SEEK_END)

    def _checkpoint(self, db: sqlite3.Connection, wait: float = 0) -> None:
        # A connection cannot make a checkpoint inside a transaction, so a second one holds the
        # lock. The mode FULL would take it too, but waits for readers, and goes on without the lock
        # when it cannot get it.
        uri = f"{self._database.as_uri()}?mode=rw"
        lock = sqlite3.connect(uri, uri=True, timeout=wait, isolation_level=None)
        try:
            lock.execute("BEGIN IMMEDIATE")
            db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        finally:
            lock.close()

    def close(self) -> None:
        """Call before the connection closes, as the last connection deletes the file."""
        file = self._file
        self._file = None
        if file:
            file.close()  # That drops this process's locks on it, but SQLite takes none.
