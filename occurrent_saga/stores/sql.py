"""What the SQL stores share: every statement that reads the same in both dialects."""

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain, starmap
from operator import attrgetter
from typing import Any, ClassVar, TypeAlias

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

_Revision: TypeAlias = tuple[str, str, int, int]
"""A row's saga, id, birth and revision."""

_PRUNE_AT_ONCE = 2000
_EARLIEST = -(2**63)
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
        self._run(*self._release_statement(worker, keep))

    def _release_statement(self, worker: str, keep: Collection[Key]) -> tuple[str, list[Any]]:
        table, params = self._table(list(keep), saga=str, id=str)
        return (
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
        forget = None if forget_before is None else min(before, forget_before)
        pruned = self._delete_rows(Query(statuses=(EARLY, GONE), changed_by=before))
        if forget is not None:
            pruned += self._delete_rows(Query(statuses=(COMPLETED,), changed_by=forget))
        pruned += sum(map(self._empty_rows, self._completed_with_history(before)))
        positions = self._unnamed_events(before, forget)
        for start in range(0, len(positions), _PRUNE_AT_ONCE):
            with self._transaction():
                self._prune_events(positions[start : start + _PRUNE_AT_ONCE], forget)
        return pruned

    def _delete_rows(self, query: Query) -> int:
        count = 0
        after = None
        while rows := self.select(query, _PRUNE_AT_ONCE, after):
            after = rows[-1].key
            idle = [(*row.key, row.born, row.revision) for row in rows if row.ready is None]
            if idle:
                with self._transaction():
                    deleted = self._write_unchanged("DELETE FROM instances", idle)
                    self._delete_journals(deleted)
                count += len(deleted)
        return count

    def _completed_with_history(self, before: int) -> Iterator[list[_Revision]]:
        """In batches. It goes by the journal, where a row that is already pruned has nothing."""
        rows = self._join("instances", "i", "i.saga = j.saga AND i.id = j.id")
        after = (_EARLIEST, "", "")
        while found := self._run(
            f"SELECT j.saga, j.id, j.born, i.revision FROM journal j {rows}"
            " WHERE (j.born, j.saga, j.id) > (?, ?, ?) AND i.born = j.born"
            " AND i.status = ? AND i.changed <= ? AND i.ready IS NULL"
            " ORDER BY j.born, j.saga, j.id LIMIT ?",
            [*after, COMPLETED, before, _PRUNE_AT_ONCE],
        ):
            saga, id, born, _ = found[-1]
            after = (born, saga, id)
            yield list(dict.fromkeys(found))

    def _empty_rows(self, rows: list[_Revision]) -> int:
        with self._transaction():
            emptied = self._write_unchanged("UPDATE instances SET state = NULL", rows)
            return self._delete_journals(emptied)

    def _write_unchanged(self, statement: str, rows: list[_Revision]) -> list[Any]:
        """Run it on the rows that still have these revisions. Gives their saga, id and birth."""
        table, params = self._table(rows, saga=str, id=str, born=int, rev=int)
        return self._run(
            f"{statement} WHERE (saga, id, born, revision) IN"
            f" (SELECT saga, id, born, rev FROM {table} k) RETURNING saga, id, born",
            params,
        )

    def _delete_journals(self, rows: list[Any]) -> int:
        """Gives the number of these rows that had one."""
        table, params = self._table(rows, saga=str, id=str, born=int)
        entries = self._run(
            "DELETE FROM journal WHERE (born, saga, id) IN"
            f" (SELECT born, saga, id FROM {table} k) RETURNING saga, id, born",
            params,
        )
        return len(set(entries))

    def _pruned_below(self) -> int:
        """A position below which no event has its content."""
        return 0

    def _unnamed_events(self, before: int, forget: int | None) -> list[Any]:
        """The positions of the events to empty or delete, each as a row of one column."""
        # A journal only ever names a new event, or one that it names already. So an event that no
        # journal names now never will be named, and the list can be made outside any transaction.
        if forget is None:
            old = "position >= ? AND body <> ''"
            bound = self._pruned_below()
        else:
            old = "(body <> '' OR arrived <= ?)"
            bound = forget
        named = self._join("events", "e", "e.source = j.source AND e.id = j.event_id")
        return self._run(
            f"SELECT position FROM events WHERE arrived <= ? AND {old}"
            f" EXCEPT SELECT e.position FROM journal j {named}",
            [before, bound],
        )

    def _prune_events(self, positions: list[Any], forget: int | None) -> None:
        """Runs inside a transaction."""
        table, params = self._table(positions, position=int)
        among = f"position IN (SELECT position FROM {table} k)"
        if forget is not None:
            self._run(f"DELETE FROM events WHERE arrived <= ? AND {among}", [forget, *params])
        self._run(
            "UPDATE events SET body = '', correlation = NULL, causation = NULL,"
            f" headers = NULL WHERE {among}",
            params,
        )
