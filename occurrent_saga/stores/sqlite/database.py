"""The file and the one connection to it: opening, migrating, and running transactions.

A signal handler's exception can come between any two Python calls. So a transaction is a function
call and not a context manager, and the first thing that its `finally` does is to roll back.
"""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from threading import RLock
from typing import TypeVar
from weakref import WeakSet

from ...model.errors import ConflictError, StoreError
from .. import version1
from ..interface import RefusedError
from ..patience import LONGEST_WAIT
from ..sql import check_format, definitions
from ..values import FORMAT
from .wal import WriteAheadLog
from .worker_locks import WorkerLocks

T = TypeVar("T")

_APPLICATION_ID = 0x53414741  # "SAGA"
_SCHEMA = Path(__file__).with_name("schema.sql")
_EMPTY = 0
"""The format version of a file that has nothing in it."""
_OLDEST_SQLITE = (3, 35)
"""The first with RETURNING."""


class Database:
    def __init__(self, path: Path, *, read_only: bool, busy_timeout: float) -> None:
        _check_library()
        self.path = path
        self.format = _EMPTY
        """The format version as it was last seen."""
        self.lock = RLock()
        self.worker_locks = WorkerLocks(path)
        self._read_only = read_only
        self._busy_timeout = busy_timeout
        self._wal = WriteAheadLog(path)
        self._connection: sqlite3.Connection | None = None
        self._is_writable = False
        """Whether the connection is in WAL mode, on a file of the current format."""
        self._is_durable: bool | None = None
        """Whether the connection's commits wait for the disk, or None if that is not known."""
        self._wait: float | None = None
        """How long the connection waits for a lock, or None if that is not known."""
        self._is_closed = False
        _databases.add(self)
        try:
            self.refresh_format()
            if self.format == _EMPTY:
                self.migrate()
        except BaseException:
            self.close()
            raise

    def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Call `work` outside any transaction, or inside the one that this thread has open."""
        with self.lock:
            try:
                return work(self._connected())
            except (sqlite3.Error, OverflowError) as error:
                raise self._fault(error) from error

    def read_snapshot(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Call `work` in a transaction that takes no write lock."""
        return self.read(lambda db: _in_transaction(db, "BEGIN", work))

    def write(self, work: Callable[[sqlite3.Connection], T], *, durable: bool = True) -> T:
        """Make `work` one commit. The first one migrates the file."""
        with self.lock:
            try:
                db = self._connected()
                if not self._is_writable:
                    self._make_writable(db)
                if durable is not self._is_durable:
                    self._set_durable(db, durable)
                result = _in_transaction(db, "BEGIN IMMEDIATE", work)
            except (sqlite3.Error, OverflowError) as error:
                raise self._fault(error) from error
            self._wal.checkpoint_if_long(db)
            return result

    def scrub(self) -> None:
        """Write the file anew from its live rows, and drop the log of earlier writes.

        `secure_delete` would not do: it misses the copies that a row leaves as it moves between
        pages, and whatever a connection without it has freed.
        """
        with self.lock:
            self.write(lambda db: None)  # Sets the connection up for durable writes.
            self.read(_vacuum)
            self.read(lambda db: self._wal.discard(db, self._busy_timeout))

    def migrate(self) -> None:
        if self.format < FORMAT:
            self.write(lambda db: None)

    def refresh_format(self) -> None:
        with self.lock:
            self.format = self.read(self._read_format)

    def _connected(self) -> sqlite3.Connection:
        db = self._connection or self._open()
        wait = min(self._busy_timeout, LONGEST_WAIT.get())
        if wait != self._wait:
            self._wait = None
            db.execute(f"PRAGMA busy_timeout = {int(wait * 1000)}")
            self._wait = wait
        return db

    def _open(self) -> sqlite3.Connection:
        if self._is_closed:
            raise StoreError(f"The store {self.path} is closed.")
        if self._read_only and not self.path.is_file():
            raise StoreError(f"There is no store at {self.path}.")
        db = sqlite3.connect(
            self.path, timeout=self._busy_timeout, isolation_level=None, check_same_thread=False
        )
        try:
            db.execute(f"PRAGMA query_only = {self._read_only}")
            db.execute("PRAGMA fullfsync = ON")
            db.execute("PRAGMA cache_size = -32768")
            db.execute("PRAGMA temp_store = MEMORY")
        except BaseException:
            db.close()
            raise
        self._is_writable = False
        self._is_durable = None
        self._wait = self._busy_timeout
        self._connection = db
        return db

    def _read_format(self, db: sqlite3.Connection) -> int:
        """A file that is neither ours nor empty is refused untouched."""
        ((application, version, tables),) = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchall()
        if (application, version, tables) == (0, 0, 0) and not self._read_only:
            return _EMPTY
        if application != _APPLICATION_ID:
            raise StoreError(f"{self.path} is not a saga store. Give the store a file of its own.")
        return check_format(version, self.path)

    def _make_writable(self, db: sqlite3.Connection) -> None:
        if self._read_only:
            raise StoreError(f"The store {self.path} is read-only here.")
        self._wal.enable(db, self._busy_timeout)
        if self._read_format(db) < FORMAT:
            self._set_durable(db, True)
            _in_transaction(db, "BEGIN IMMEDIATE", self._bring_up_to_date)
        self.format = FORMAT
        self._is_writable = True

    def _bring_up_to_date(self, db: sqlite3.Connection) -> None:
        found = self._read_format(db)  # Another process may have come first.
        if found == FORMAT:
            return
        schema = definitions(_SCHEMA)
        statements = list(schema.values())
        if found != _EMPTY:
            statements = version1.migration(schema, text="TEXT", flag="INTEGER")
        for statement in statements:
            db.execute(statement)
        db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {FORMAT}")

    def _set_durable(self, db: sqlite3.Connection, durable: bool) -> None:
        # In WAL mode, NORMAL can lose the last commits to a power cut but damages nothing.
        self._is_durable = None
        db.execute("PRAGMA synchronous = FULL" if durable else "PRAGMA synchronous = NORMAL")
        self._is_durable = durable

    def _fault(self, error: Exception) -> StoreError:
        extended_code = getattr(error, "sqlite_errorcode", 0)
        code = extended_code & 0xFF
        if extended_code in (
            sqlite3.SQLITE_CONSTRAINT_UNIQUE,
            sqlite3.SQLITE_CONSTRAINT_PRIMARYKEY,
        ):
            return ConflictError(f"Another writer came first: {error}.")
        if isinstance(error, sqlite3.IntegrityError | sqlite3.DataError | OverflowError):
            return RefusedError(f"The store {self.path} refused a value ({error}).")
        waited = self._wait or self._busy_timeout
        cause = {
            sqlite3.SQLITE_FULL: "cannot grow, as the disk is full. Make room, and try again",
            sqlite3.SQLITE_IOERR: "cannot be read or written. The disk may be full or failing",
            sqlite3.SQLITE_BUSY: f"stayed busy for {waited:g} s, locked by another process",
            sqlite3.SQLITE_NOTADB: "is not a saga store, or is damaged",
            sqlite3.SQLITE_CORRUPT: "is damaged. Restore it from a backup",
            sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check its folder and its permissions",
        }.get(code, "failed")
        return StoreError(f"The store {self.path} {cause} ({error}).")

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            self.disconnect()

    def disconnect(self) -> None:
        """The next call connects again."""
        self._wal.close()
        db = self._connection
        self._connection = None
        if db:
            db.close()


def _in_transaction(
    db: sqlite3.Connection, begin: str, work: Callable[[sqlite3.Connection], T]
) -> T:
    try:
        db.execute(begin)
        result = work(db)
        db.execute("COMMIT")
    finally:
        db.rollback()
    return result


def _vacuum(db: sqlite3.Connection) -> None:
    try:
        db.execute("PRAGMA temp_store = FILE")  # The copy is as large as the store.
        db.execute("VACUUM")
    finally:
        db.execute("PRAGMA temp_store = MEMORY")


def _check_library() -> None:
    needs = (
        f"SqliteStore needs SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later, with its JSON "
        "functions. Use a Python that is built with one, or PostgresStore."
    )
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise StoreError(f"This Python has SQLite {sqlite3.sqlite_version}. {needs}")
    with closing(sqlite3.connect(":memory:")) as db:
        try:
            db.execute("SELECT json_array()")
        except sqlite3.OperationalError as error:
            raise StoreError(f"This Python's SQLite was built without JSON. {needs}") from error


# A connection that crosses a fork can damage its file, so none does: both sides reconnect.
_databases: WeakSet[Database] = WeakSet()
_forking: list[Database] = []


def _before_fork() -> None:
    for database in list(_databases):
        database.lock.acquire()
        _forking.append(database)
        database.disconnect()


def _after_fork(child: bool) -> None:
    while _forking:
        database = _forking.pop()
        if child:
            database.worker_locks.forget()
        database.lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(False),
        after_in_child=lambda: _after_fork(True),
    )
