"""What the SQL stores share: every statement that reads the same in both dialects."""

import sys
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from itertools import chain, starmap
from operator import attrgetter
from typing import Any, ClassVar

from msgspec.structs import astuple

from .interface import (
    COMPLETED,
    EARLY,
    GONE,
    Edition,
    Entry,
    Event,
    Group,
    Key,
    Query,
    Row,
    Scope,
    Span,
    Work,
)

ROW = ", ".join(f"i.{name}" for name in Row.__struct_fields__)
EVENT = ", ".join(f"e.{name}" for name in Event.__struct_fields__)

_PRUNE_AT_ONCE = 2000
_POSITION, _READY = attrgetter("position"), attrgetter("ready")


def served(scope: Scope) -> str:
    """Takes the parameters `editions(scope)`."""
    cases = " WHEN ? THEN ?" * len(scope.editions) or " WHEN '' THEN 0"
    return f"needs <= CASE saga{cases} END"


def editions(scope: Scope) -> list[Any]:
    return list(chain(*scope.editions.items()))


def claimed_work(claimed: list[Any], ready: int | None, due: int | None) -> Work:
    """Each of `claimed` has a row's columns, and then whether it had an owner."""
    rows = sorted([Row(*it[:-1]) for it in claimed], key=_READY)
    return Work(rows, ready, due, tuple([it[:2] for it in claimed if it[-1]]))


class SqlStore:
    """Statements take `?` parameters. A subclass runs them, and writes commits and claims."""

    ABANDONED: ClassVar[str] = "owner NOT IN (SELECT id FROM workers)"

    def _run(self, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        """Run one statement and give its rows."""
        raise NotImplementedError

    def _transaction(self) -> AbstractContextManager[object]:
        """Make the statements that this thread runs inside it one durable commit."""
        raise NotImplementedError

    def _table(self, rows: Sequence[Sequence[Any]], **columns: type) -> tuple[str, list[Any]]:
        """A subquery, with its parameters, that yields `rows` with their number `n` from 0."""
        raise NotImplementedError

    def _join(self, table: str, alias: str, on: str, kind: str = "CROSS") -> str:
        """A join that looks up the rows on its left one by one, whatever the planner believes."""
        return f"{kind} JOIN {table} {alias} ON {on}"

    def _look_up(self, sql: str, params: Sequence[Any]) -> list[Any]:
        """Run a frequent query, whose best plan does not depend on its parameters."""
        return self._run(sql, params)

    def _log_end(self) -> int:
        """A position up to which no further event can appear."""
        return sys.maxsize

    def load(self, keys: Sequence[Key]) -> list[Row]:
        table, params = self._table(keys, saga=str, id=str)
        rows = self._join("instances", "i", "i.saga = k.saga AND i.id = k.id")
        return list(starmap(Row, self._look_up(f"SELECT {ROW} FROM {table} k {rows}", params)))

    def seen(self, ids: Sequence[Key]) -> set[Key]:
        table, params = self._table(ids, source=str, id=str)
        events = self._join("events", "e", "e.source = k.source AND e.id = k.id")
        return set(self._look_up(f"SELECT e.source, e.id FROM {table} k {events}", params))

    def journal(self, spans: Sequence[Span]) -> list[list[Entry]]:
        table, params = self._table(spans, saga=str, id=str, born=int, first=int, last=int)
        entries_in_span = self._join(
            "journal",
            "j",
            "j.born = k.born AND j.saga = k.saga AND j.id = k.id"
            " AND j.position BETWEEN k.first AND k.last",
        )
        events = self._join("events", "e", "e.source = j.source AND e.id = j.event_id", "LEFT")
        found: list[list[Entry]] = [[] for _ in spans]
        for row in self._look_up(
            f"SELECT k.n, j.position, j.doc, {EVENT} FROM {table} k {entries_in_span} {events}",
            params,
        ):
            saga, id, born, *_ = spans[row[0]]
            event = None if row[4] is None else Event(*row[3:])
            found[row[0]].append(Entry(saga, id, born, row[1], row[2], event))
        for entries in found:
            entries.sort(key=_POSITION)
        return found

    def log(
        self, after: int, limit: int, correlation: str | None = None
    ) -> list[tuple[int, Event]]:
        only, params = ("", []) if correlation is None else ("AND correlation = ?", [correlation])
        rows = self._run(
            f"SELECT position, {EVENT} FROM events e WHERE position > ? AND position <= ?"
            f" AND body <> '' {only} ORDER BY position LIMIT ?",
            [after, self._log_end(), *params, limit],
        )
        return [(row[0], Event(*row[1:])) for row in rows]

    def _claimable(self, scope: Scope) -> str:
        """Takes the parameters `editions(scope)`."""
        reviews = "" if scope.reviews else " AND NOT review"
        free = f"(owner IS NULL OR {self.ABANDONED})"
        return f"ready IS NOT NULL AND {served(scope)}{reviews} AND {free}"

    def release(self, worker: str, keep: Collection[Key]) -> None:
        table, params = self._table(list(keep), saga=str, id=str)
        self._run(
            "UPDATE instances SET owner = NULL WHERE owner = ?"
            f" AND (saga, id) NOT IN (SELECT saga, id FROM {table} k)",
            [worker, *params],
        )

    def due(self, scope: Scope, until: int, limit: int) -> list[tuple[str, str, int]]:
        return self._look_up(
            f"SELECT saga, id, due FROM instances WHERE due <= ? AND {served(scope)}"
            " ORDER BY due LIMIT ?",
            [until, *editions(scope), limit],
        )

    def _where(self, query: Query, after: Key | None = None) -> tuple[str, list[Any]]:
        tests = {
            "saga = ?": query.saga,
            "step = ?": query.step,
            "shape = ?": query.shape,
            "id >= ?": query.id_prefix,
            "id < ?": query.id_prefix + chr(sys.maxunicode) if query.id_prefix else None,
            "changed <= ?": query.changed_by,
            "due <= ?": query.due_by,
            "ready <= ?": query.ready_by,
            "ready >= ?": query.ready_from,
        }
        given = {test: [value] for test, value in tests.items() if value is not None}
        marks = ", ".join("?" for _ in query.statuses) or "NULL"
        given[f"status IN ({marks})"] = list(query.statuses)
        if after and after[0] == query.saga:
            given["id > ?"] = [after[1]]
        elif after:
            given["(saga, id) > (?, ?)"] = list(after)
        return " AND ".join(given), [value for values in given.values() for value in values]

    def _index_for(self, query: Query, ordered: bool) -> str:
        """A hint for a planner that keeps no statistics."""
        return ""

    def select(self, query: Query, limit: int, after: Key | None = None) -> list[Row]:
        where, params = self._where(query, after)
        sql = f"SELECT {ROW} FROM instances i {self._index_for(query, True)} WHERE {where}"
        return list(starmap(Row, self._run(f"{sql} ORDER BY saga, id LIMIT ?", [*params, limit])))

    def count(self, query: Query) -> int:
        where, params = self._where(query)
        sql = f"SELECT count(*) FROM instances {self._index_for(query, False)} WHERE {where}"
        return int(self._run(sql, params)[0][0])

    def groups(self) -> list[Group]:
        """Hops along the index, from each group to the first text that sorts after it."""
        columns, found, least = ", ".join(Group._fields), [], Group("", "", "", "")
        while rows := self._run(
            f"SELECT {columns} FROM instances WHERE ({columns}) >= (?, ?, ?, ?)"
            f" AND status IS NOT NULL ORDER BY {columns} LIMIT 1",
            least,
        ):
            found.append(group := Group(*rows[0]))
            least = group._replace(shape=group.shape + "\x01")
        return found

    def editions(self) -> list[Edition]:
        return list(map(Edition._make, self._run("SELECT saga, number, doc FROM editions")))

    def register(self, edition: Edition) -> None:
        self._run("INSERT INTO editions (saga, number, doc) VALUES (?, ?, ?)", edition)

    def prune(self, before: int, forget_before: int | None) -> int:
        """Works in short transactions, so that other writers are never kept waiting long."""
        forget = min(before, -(2**62) if forget_before is None else forget_before)
        old = Query(statuses=(COMPLETED, EARLY, GONE), changed_by=before)
        pruned, after = 0, None
        while rows := self.select(old, _PRUNE_AT_ONCE, after):
            after = rows[-1].key
            pruned += self._prune_rows(rows, forget)
        self._prune_events(before, forget)
        return pruned

    def _prune_rows(self, rows: list[Row], forget: int) -> int:
        def unchanged(rows: list[Row]) -> tuple[str, list[Any]]:
            stamps = [astuple(row)[:4] for row in rows]
            table, params = self._table(stamps, saga=str, id=str, born=int, rev=int)
            among = f"(saga, id, born, revision) IN (SELECT saga, id, born, rev FROM {table} k)"
            return f"WHERE {among} AND ready IS NULL RETURNING saga, id, born", params

        with self._transaction():
            where, params = unchanged(
                [r for r in rows if r.status != COMPLETED or r.changed <= forget]
            )
            deleted = self._run(f"DELETE FROM instances {where}", params)
            where, params = unchanged([r for r in rows if r.status == COMPLETED])
            emptied = self._run(f"UPDATE instances SET state = NULL {where}", params)
            table, params = self._table([*deleted, *emptied], saga=str, id=str, born=int)
            journals = self._run(
                "DELETE FROM journal WHERE (born, saga, id) IN"
                f" (SELECT born, saga, id FROM {table} k) RETURNING saga, id, born",
                params,
            )
        return len({*deleted, *journals})

    def _prune_events(self, before: int, forget: int) -> None:
        # A journal only ever names a new event, or one that it names already. So an event that no
        # journal names now never will be named, and the list can be made outside any transaction.
        unnamed = self._run(
            "SELECT position FROM events WHERE arrived <= ? AND (body <> '' OR arrived <= ?)"
            " EXCEPT SELECT e.position FROM journal j CROSS JOIN events e"
            " WHERE e.source = j.source AND e.id = j.event_id",
            [before, forget],
        )
        for start in range(0, len(unnamed), _PRUNE_AT_ONCE):
            table, params = self._table(unnamed[start : start + _PRUNE_AT_ONCE], position=int)
            among = f"position IN (SELECT position FROM {table} k)"
            with self._transaction():
                self._run(f"DELETE FROM events WHERE arrived <= ? AND {among}", [forget, *params])
                self._run(
                    "UPDATE events SET body = '', correlation = NULL, causation = NULL,"
                    f" headers = NULL WHERE {among}",
                    params,
                )
