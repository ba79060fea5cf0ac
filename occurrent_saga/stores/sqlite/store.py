"""The SQL store in the dialect of SQLite, with its file, its connection and its claims."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from threading import RLock
from typing import Any
from uuid import uuid4
from weakref import WeakSet

from attrs import evolve

from ...model.errors import ConflictError, StoreError
from ...model.text import to_json
from ..interface import FORMAT, Batch, Query, Scope, Work
from ..sql import SqlStore, claimed_work, editions, served
from .commits import write
from .presence import Presence
from .wal import WriteAheadLog

_APPLICATION_ID = 0x53414741  # "SAGA"
_FEW = 30_000
_OLDEST_SQLITE = (3, 35)
"""The first with RETURNING."""


class SqliteStore(SqlStore):
    """Waits up to `busy_timeout` for another writer. `read_only` creates and changes nothing."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        read_only: bool = False,
        busy_timeout: timedelta = timedelta(seconds=60),
    ) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise StoreError("SqliteStore needs a file. For a store in memory, use MemoryStore().")
        _check_library()
        self.path = Path(path).resolve()
        self._read_only, self._patience = read_only, busy_timeout.total_seconds()
        self._lock = RLock()
        self._presence = Presence(self.path)
        self._wal = WriteAheadLog(self.path)
        self._connection: sqlite3.Connection | None = None
        self._durable, self._closed = True, False
        self._has_committed = self._is_alone = False
        _stores.add(self)
        try:
            self._run("SELECT 1")
        except BaseException:
            self.close()
            raise

    def _open(self) -> sqlite3.Connection:
        if self._closed:
            raise StoreError(f"The store {self.path} is closed.")
        if self._read_only and not self.path.is_file():
            raise StoreError(f"There is no store at {self.path}.")
        db = sqlite3.connect(
            self.path, timeout=self._patience, isolation_level=None, check_same_thread=False
        )
        try:
            db.execute(f"PRAGMA query_only = {self._read_only}")
            exists = self._recognise(db)
            if not self._read_only:
                self._wal.enable(db, self._patience)
            if not exists:
                self._create(db)
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA fullfsync = ON")
            db.execute("PRAGMA cache_size = -32768")
            db.execute("PRAGMA temp_store = MEMORY")
        except BaseException:
            db.close()
            raise
        self._connection, self._durable = db, True
        return db

    def _recognise(self, db: sqlite3.Connection) -> bool:
        """True for our file and false for an empty one. Any other is refused untouched."""
        application, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if (application, version, tables) == (0, 0, 0) and not self._read_only:
            return False
        if application != _APPLICATION_ID:
            raise StoreError(f"{self.path} is not a saga store. Give the store a file of its own.")
        if version != FORMAT:
            raise StoreError(
                f"{self.path} has format version {version}, and this release reads version "
                f"{FORMAT}. It was written by a newer release: upgrade occurrent-saga."
            )
        return True

    def _create(self, db: sqlite3.Connection) -> None:
        db.execute("BEGIN IMMEDIATE")
        if not self._recognise(db):
            for statement in Path(__file__).with_name("schema.sql").read_text().split(";"):
                db.execute(statement)
            db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {FORMAT}")
        db.execute("COMMIT")

    def _fault(self, error: sqlite3.Error) -> StoreError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_CONSTRAINT:
            return ConflictError(f"Another writer came first: {error}.")
        cause = {
            sqlite3.SQLITE_FULL: "cannot grow, as the disk is full. Make room, and try again",
            sqlite3.SQLITE_IOERR: "cannot be read or written. The disk may be full or failing",
            sqlite3.SQLITE_BUSY: f"stayed busy for {self._patience:g} s, locked by another process",
            sqlite3.SQLITE_NOTADB: "is not a saga store, or is damaged",
            sqlite3.SQLITE_CORRUPT: "is damaged. Restore it from a backup",
            sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check its folder and its permissions",
        }.get(code, "failed")
        return StoreError(f"The store {self.path} {cause} ({error}).")

    def _db(self, durable: bool) -> sqlite3.Connection:
        db = self._connection or self._open()
        if durable is not self._durable and not db.in_transaction:
            # In WAL mode, NORMAL can lose the last commits to a power cut but damages nothing.
            db.execute("PRAGMA synchronous = FULL" if durable else "PRAGMA synchronous = NORMAL")
            self._durable = durable
        return db

    def _run(self, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        with self._lock:
            try:
                return (self._connection or self._open()).execute(sql, params).fetchall()
            except sqlite3.Error as error:
                raise self._fault(error) from error

    @contextmanager
    def _transaction(self, durable: bool = True) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                db = self._db(durable)
                try:
                    db.execute("BEGIN IMMEDIATE")
                    yield db
                    db.execute("COMMIT")
                finally:
                    db.rollback()
            except sqlite3.Error as error:
                raise self._fault(error) from error
            self._wal.checkpoint_if_long(db)

    def _table(self, rows: Sequence[Sequence[Any]], **columns: type) -> tuple[str, list[Any]]:
        if len(rows) == 1:
            return _subquery(tuple(columns), True), list(rows[0])
        return _subquery(tuple(columns), False), [to_json(rows).decode()]

    def commit(self, batch: Batch) -> None:
        with self._transaction(batch.durable) as db:
            write(db, batch)
            self._has_committed = True

    def join(self) -> str:
        worker = uuid4().hex[:12]
        with self._transaction() as db:
            self._presence.announce(worker)
            db.execute("INSERT INTO workers VALUES (?)", [worker])
        return worker

    def leave(self, worker: str) -> None:
        with self._lock:
            self._presence.withdraw(worker)
            self._run("DELETE FROM workers WHERE id = ?", [worker])

    def holds(self, worker: str) -> bool:
        return worker in self._presence

    def poll(self, worker: str, scope: Scope, now: int, limit: int) -> Work:
        (outlook, claim), params = _poll(self._claimable(scope), served(scope)), editions(scope)

        def look() -> Work:
            ((ready, due, others),) = self._run(outlook, [*params, *params, worker])
            self._is_alone = not others
            return look() if others and self._bury(others.split(",")) else Work([], ready, due)

        # Looking first spares an idle worker the write lock, and frees what dead ones had.
        if not (limit and self._has_committed and self._is_alone):
            work = look()
            if not limit or work.ready is None or work.ready > now:
                return work
        with self._transaction(durable=False) as db:
            claimed = db.execute(claim, [worker, now, *params, limit]).fetchall()
            work, self._has_committed = look(), False
        return claimed_work(claimed, work.ready, work.due)

    def _bury(self, workers: list[str]) -> bool:
        with self._lock:
            try:
                dead = [worker for worker in workers if not self._presence.is_alive(worker)]
            except sqlite3.Error as error:
                raise self._fault(error) from error
            for worker in dead:
                self.leave(worker)
        return bool(dead)

    def _pruned_below(self) -> int:
        noted = self._run(
            "SELECT json_extract(headers, '$.pruned_below') FROM events"
            " WHERE source = '' AND id = '' AND headers IS NOT NULL"
        )
        return int(noted[0][0]) if noted else 0

    def _prune_events(self, positions: list[Any], forget: int | None) -> None:
        """Also keeps a marker in the log: an empty event with no id, which is never old.

        SQLite would use the last position again if its event were deleted, so the marker takes it.
        AUTOINCREMENT would do the same by one more page in every commit. The marker also tells the
        next prune where the events that have their content begin.
        """
        ((end,),) = self._run("SELECT coalesce(max(position), 0) + 1 FROM events")
        super()._prune_events(positions, forget)
        ((first_whole,),) = self._run(
            "SELECT min(position) FROM events WHERE position >= ? AND body <> ''",
            [self._pruned_below()],
        )
        self._run(
            "INSERT OR REPLACE INTO events (position, source, id, body, arrived, headers)"
            " VALUES (?, '', '', '', ?, json_object('pruned_below', ?))",
            [end, 2**63 - 1, first_whole or end],
        )

    def changes(self) -> int:
        return int(self._run("PRAGMA data_version")[0][0])

    def _index_for(self, query: Query, ordered: bool) -> str:
        """Few rows are found by what sets them apart, and sorted. Many turn up soon by id."""
        index, indexed = "group", evolve(query, changed_by=None)
        if query.due_by is not None or query.ready_by is not None:
            index, indexed = "ready" if query.due_by is None else "due", query
        if query.id_prefix:
            index = "id"
        elif ordered:
            where, params = self._where(indexed)
            sql = f"SELECT 1 FROM instances INDEXED BY instances_{index} WHERE {where} LIMIT {_FEW}"
            index = (
                index if self._run(f"SELECT count(*) FROM ({sql})", params)[0][0] < _FEW else "id"
            )
        return f"INDEXED BY instances_{index}"

    def close(self) -> None:
        with self._lock:
            for worker in self._presence:
                with suppress(StoreError):  # Its lock is gone, so the next worker buries it.
                    self.leave(worker)
            self._disconnect()
            self._closed = True

    def _disconnect(self) -> None:
        self._wal.close()
        if self._connection:
            self._connection.close()
            self._connection = None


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


@cache
def _poll(claimable: str, served: str) -> tuple[str, str]:
    return (
        f"SELECT (SELECT ready FROM instances WHERE {claimable} ORDER BY ready LIMIT 1),"
        f" (SELECT due FROM instances WHERE due IS NOT NULL AND {served} ORDER BY due LIMIT 1),"
        " (SELECT group_concat(id) FROM workers WHERE id <> ?)",
        "UPDATE instances SET orphaned = owner IS NOT NULL, owner = ? WHERE rowid IN (SELECT rowid"
        f" FROM instances WHERE ready <= ? AND {claimable} ORDER BY ready LIMIT ?)"
        " RETURNING *",
    )


@cache
def _subquery(columns: tuple[str, ...], single: bool) -> str:
    if single:
        return f"(SELECT 0 AS n, {', '.join(f'? AS {name}' for name in columns)})"
    picks = (f"json_extract(value, '$[{at}]') AS {name}" for at, name in enumerate(columns))
    return f"(SELECT key AS n, {', '.join(picks)} FROM json_each(?))"


# A connection that crosses a fork can damage its file, so none does: both sides reconnect.
_stores: WeakSet[SqliteStore] = WeakSet()
_forking: list[SqliteStore] = []


def _before_fork() -> None:
    for store in list(_stores):
        store._lock.acquire()
        _forking.append(store)
        store._disconnect()


def _after_fork(child: bool) -> None:
    while _forking:
        store = _forking.pop()
        if child:
            store._presence.disown()
        store._lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(False),
        after_in_child=lambda: _after_fork(True),
    )
