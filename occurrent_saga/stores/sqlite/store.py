"""The SQL store in the dialect of SQLite."""

import os
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from sqlite3 import Connection
from typing import Any, TypeVar
from uuid import uuid4

from attrs import evolve

from ...model.errors import StoreError
from ...model.events import Key
from ...model.moments import LONGEST_LOCK_WAIT, require_duration
from ...model.text import to_json
from ..sizes import take_rows
from ..sql import ROW_OF_I, Run, SqlStore
from ..values import ENDED, Batch, IdPattern, Query, Quota, Row, Scope, Work
from . import commits, polls
from .database import Database

T = TypeVar("T")

_FEW = 30_000
"""Up to so many rows are found through a narrow index, and then sorted."""
_HARDLY_ANY = 1000
"""A query that leaves out fewer rows than this is answered from the whole table."""
_DUE = (
    "SELECT saga, id, due FROM saga_instances i INDEXED BY instances_due"
    " WHERE saga = ? AND needs <= ? AND due <= ? ORDER BY due LIMIT ?"
)


class SqliteStore(SqlStore):
    """A durable store in one file, for any number of processes on one machine.

    The file must be on a local disk. A call waits up to `busy_timeout` (24 days at most) for
    another writer. A dead worker is noticed at the next look for work, through a lock on a small
    "-worker-" file beside the database. `read_only` creates and changes nothing.
    """

    _BYTES = "length(CAST({} AS BLOB))"
    _FIND = "instr"

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        read_only: bool = False,
        busy_timeout: timedelta = timedelta(seconds=60),
    ) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise StoreError("SqliteStore needs a file. For a store in memory, use MemoryStore().")
        busy_timeout = min(require_duration(busy_timeout, "busy_timeout"), LONGEST_LOCK_WAIT)
        self.path = Path(path).resolve()
        self._database = Database(
            self.path, read_only=read_only, busy_timeout=busy_timeout.total_seconds()
        )
        self._locks = self._database.worker_locks

    # The dialect

    def _format(self, *, refresh: bool = False) -> int:
        if refresh:
            self._database.refresh_format()
        return self._database.format

    def _migrate(self) -> None:
        self._database.migrate()

    def _fetch(self, sql: str, params: Sequence[Any], often: bool) -> list[Any]:
        return self._database.read(lambda db: db.execute(sql, params).fetchall())

    def _transact(self, work: Callable[[Run], T]) -> T:
        return self._database.write(lambda db: work(partial(_run, db)))

    def _table(self, rows: Sequence[Sequence[Any]], **columns: type) -> tuple[str, list[Any]]:
        if len(rows) == 1:
            return _subquery(tuple(columns), True), list(rows[0])
        return _subquery(tuple(columns), False), [to_json(rows).decode()]

    def _rows(self, found: list[Any]) -> list[Row]:
        return list(map(_row, found))

    def _id_matches(self, pattern: IdPattern) -> tuple[str, list[Any]]:
        """LIKE knows only the cases of ASCII, but rules most ids out five times as fast."""
        like = "".join(
            chars[0] if chars.isascii() and len(set(chars.lower())) == 1 else "_"
            for chars in pattern.choices
        )
        glob = "".join(map(_one_of, pattern.choices))
        params = [like, glob] if pattern.whole else [f"%{like}%", f"*{glob}*"]
        return "id LIKE ? AND id GLOB ?", params

    def _index_for(self, query: Query, ordered: bool) -> str:
        """Few rows are found by what sets them apart, and sorted. Many turn up soon by id."""
        if query.id_prefix or (query.progress_contains and not query.has_held):
            return "INDEXED BY instances_id"
        if query.trouble_prefix:
            hint = "INDEXED BY instances_trouble"
        elif query.has_held:
            hint = "INDEXED BY instances_held"
        elif query.due_by is not None:
            hint = "INDEXED BY instances_due"
        elif query.ready_by is not None:
            if query.statuses == ENDED and self._has_more_ready_than_ended():
                return "INDEXED BY instances_group"
            hint = "INDEXED BY instances_ready"
        elif query.id_pattern or (ordered and self._is_nearly_all(query)):
            return "INDEXED BY instances_id"
        else:
            hint = "INDEXED BY instances_group"
            query = evolve(query, changed_by=None, stalled_by=None)
        if ordered:
            where, params = self._where(query)
            some = f"SELECT 1 FROM saga_instances i {hint} WHERE {where} LIMIT {_FEW}"
            if self._read(f"SELECT count(*) FROM ({some})", params)[0][0] == _FEW:
                return "INDEXED BY instances_id"
        return hint

    def _count_others(self, statuses: Collection[str]) -> tuple[str, list[Any]]:
        """A query, with its parameters, that counts rows of other statuses up to `_HARDLY_ANY`."""
        gaps = list(pairwise(["", *sorted(statuses), chr(sys.maxunicode)]))
        table, params = self._table(gaps, low=str, high=str)
        rows = self._join("saga_instances", "i", "i.status > k.low AND i.status < k.high")
        some = f"SELECT 1 FROM {table} k {rows} LIMIT {_HARDLY_ANY}"
        return f"SELECT count(*) AS others FROM ({some})", params

    def _is_nearly_all(self, query: Query) -> bool:
        """Whether it leaves out hardly any row of its saga."""
        if query != Query(statuses=query.statuses, saga=query.saga):
            return False
        return bool(self._read(*self._count_others(query.statuses))[0][0] < _HARDLY_ANY)

    def count(self, query: Query, most: int | None = None) -> int:
        """SQLite counts a whole table by its pages, which is far quicker than by its rows."""
        if most is None and query == Query(statuses=query.statuses):
            others, params = self._count_others(query.statuses)
            # One statement, so that both counts see the same rows.
            rest = "(SELECT count(*) FROM saga_instances i) - others"
            sql = f"SELECT {rest} FROM ({others}) WHERE others < {_HARDLY_ANY}"
            if found := self._read(sql, params):
                return int(found[0][0])
        return super().count(query, most)

    def _has_more_ready_than_ended(self) -> bool:
        ready = self._read("SELECT count(*) FROM saga_instances i WHERE ready IS NOT NULL")[0][0]
        return bool(self.count(Query(statuses=ENDED), ready) < ready)

    # Instances

    def commit(self, batch: Batch) -> None:
        self._database.write(partial(commits.write, batch), durable=batch.durable)

    def load(self, keys: Sequence[Key], max_bytes: int | None = None) -> list[Row]:
        rows, params = self._rows_by_key(keys)

        def take(sql: str, db: Connection) -> list[Row]:
            cursor = db.cursor()
            try:
                return take_rows(map(_row, cursor.execute(sql, params)), max_bytes)
            finally:
                cursor.close()  # A query that is left half read keeps its snapshot.

        return self._in_any_format(
            lambda sql: self._database.read(partial(take, sql)), f"SELECT {ROW_OF_I} FROM {rows}"
        )

    def reserve(self, keys: Sequence[Key]) -> list[Row]:
        sql, params = self._reserve_statement(keys)
        return self._rows(self._database.write(lambda db: _run(db, sql, params), durable=False))

    def locked(self, keys: Sequence[Key], *, again: bool = False) -> set[Key]:
        return set()

    # Claims

    def join(self) -> str:
        worker = uuid4().hex[:12]

        def register(db: Connection) -> None:
            self._locks.acquire(worker)
            db.execute("INSERT INTO saga_workers VALUES (?)", [worker])

        self._database.write(register, durable=False)  # A power cut ends every worker anyway.
        return worker

    def leave(self, worker: str) -> None:
        with self._database.lock:
            self._locks.remove(worker)
            self._write_lightly("DELETE FROM saga_workers WHERE id = ?", [worker])

    def holds(self, worker: str) -> bool:
        return self._locks.holds(worker)

    def live_workers(self) -> set[str]:
        joined = self._read("SELECT id FROM saga_workers w")
        return {worker for (worker,) in joined if self._locks.is_alive(worker)}

    def poll(self, worker: str, scope: Scope, quotas: Sequence[Quota]) -> Work:
        poll = partial(polls.poll, self._locks, worker, scope, quotas)
        if quotas:
            return self._database.write(poll, durable=False)
        return self._database.read_snapshot(poll)

    def release(self, worker: str, keep: Collection[Key]) -> None:
        claims, params = self._claims_except(worker, keep)
        sql = f"UPDATE saga_instances SET owner = NULL, repeatable = false WHERE {claims}"
        self._write_lightly(sql, params)

    def _write_lightly(self, sql: str, params: Sequence[Any]) -> None:
        """Does not wait for the disk. A power cut ends every claim anyway."""
        self._database.write(lambda db: _run(db, sql, params), durable=False)

    def due(self, scope: Scope, until: int, limit: int) -> list[tuple[str, str, int]]:
        found = []
        for saga, edition in scope.items():
            found += self._read(_DUE, [saga, edition, until, limit])
        return sorted(found, key=itemgetter(2))[:limit]

    def changes(self) -> int:
        return int(self._fetch("PRAGMA data_version", (), True)[0][0])

    # Upkeep

    def _pruned_below(self) -> int:
        noted = self._read(
            "SELECT json_extract(headers, '$.pruned_below') FROM saga_events e"
            " WHERE source = '' AND id = '' AND headers IS NOT NULL"
        )
        return int(noted[0][0]) if noted else 0

    def _prune_events(self, positions: list[Any], forget: int | None, run: Run) -> None:
        """Also keeps a marker in the log: an empty event with no id, which is never old.

        SQLite would use the last position again if its event were deleted, so the marker takes it.
        AUTOINCREMENT would do the same by one more page in every commit. The marker also tells the
        next prune where the events that have their content begin.
        """
        ((end,),) = run("SELECT coalesce(max(position), 0) + 1 FROM saga_events", ())
        super()._prune_events(positions, forget, run)
        ((first_whole,),) = run(
            "SELECT min(position) FROM saga_events WHERE position >= ? AND body <> ''",
            [self._pruned_below()],
        )
        run(
            "INSERT OR REPLACE INTO saga_events (position, source, id, body, arrived, headers)"
            " VALUES (?, '', '', '', ?, json_object('pruned_below', ?))",
            [end, 2**63 - 1, first_whole or end],
        )

    def scrub(self) -> None:
        self._database.scrub()

    def close(self) -> None:
        with self._database.lock:
            for worker in self._locks.workers():
                with suppress(StoreError):  # Its file is gone, so the next worker removes its row.
                    self.leave(worker)
            self._database.close()


def _run(db: Connection, sql: str, params: Sequence[Any]) -> list[Any]:
    return db.execute(sql, params).fetchall()


def _one_of(chars: str) -> str:
    """A GLOB has no escapes. Between brackets, "]" is plain if first, and "^" and "-" if last."""
    if len(chars) == 1 and chars not in "*?[":
        return chars
    return f"[{''.join(sorted(chars, key=lambda char: (char != ']', char in '^-', char == '-')))}]"


_DELAYED = Row.__struct_fields__.index("delayed")


def _row(columns: Any) -> Row:
    """SQLite gives the two flags as ints."""
    values = list(columns)
    values[_DELAYED] = values[_DELAYED] == 1
    values[-1] = values[-1] == 1
    return Row(*values)


@cache
def _subquery(columns: tuple[str, ...], single: bool) -> str:
    if single:
        return f"(SELECT 0 AS n, {', '.join(f'? AS {name}' for name in columns)})"
    picks = (f"json_extract(value, '$[{at}]') AS {name}" for at, name in enumerate(columns))
    return f"(SELECT key AS n, {', '.join(picks)} FROM json_each(?))"
