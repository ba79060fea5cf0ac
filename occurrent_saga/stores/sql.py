"""What the SQL stores share: every statement that reads the same in both dialects."""

import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import starmap
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, TypeAlias, TypeVar

from attrs import evolve

from ..model.errors import StoreError
from ..model.events import Event, Key
from ..model.moments import FOREVER
from . import version1
from .sizes import KEPT_BYTES
from .values import (
    EARLY,
    ENDED,
    FORMAT,
    GONE,
    IN_LANES,
    PARKED,
    Count,
    Edition,
    Entry,
    Group,
    IdPattern,
    Kept,
    Order,
    Place,
    Query,
    Queue,
    Row,
    Span,
)

T = TypeVar("T")

Run: TypeAlias = Callable[[str, Sequence[Any]], list[Any]]
"""Runs one statement with its parameters, and gives its rows."""
_Revision: TypeAlias = tuple[str, str, int, int]
"""A row's saga, id, birth and revision."""

ROW = ", ".join(Row.__struct_fields__)
ROW_OF_I = ", ".join(f"i.{name}" for name in Row.__struct_fields__)
"""The same columns, for a query in which the rows are `i`."""
_EVENT = ", ".join(f"e.{name}" for name in Event.__struct_fields__)
EMPTY_EVENTS = (
    "UPDATE saga_events SET body = '', correlation = NULL, causation = NULL, headers = NULL"
)
_EDITION = ", ".join(Edition._fields)

# Timers are indexed by saga first. This hops from each saga in that index to the next.
_NEXT_SAGA = "SELECT saga FROM saga_instances t WHERE due IS NOT NULL {} ORDER BY saga, due LIMIT 1"
_SAGAS_WITH_TIMERS = (
    f"WITH RECURSIVE sagas(name) AS (SELECT ({_NEXT_SAGA.format('')}) UNION ALL"
    f" SELECT ({_NEXT_SAGA.format('AND saga > name')}) FROM sagas WHERE name IS NOT NULL)"
    " SELECT name FROM sagas"
)

_LAST_PROGRESS = "coalesce(progressed, changed)"
_STALLED_SINCE = (
    f"CASE WHEN ready < {_LAST_PROGRESS} AND trouble IS NULL AND NOT delayed"
    f" AND queue <> '{IN_LANES}' THEN ready ELSE {_LAST_PROGRESS} END"
)

_PRUNE_AT_ONCE = 2000
_LARGE_BACKLOG = 1000
_EARLIEST = -(2**63)
_SURROGATES = range(0xD800, 0xE000)
"""No stored text holds these code points."""
_POSITION = attrgetter("position")


def definitions(schema: Path) -> dict[str, str]:
    """The statements of a schema's file, by the name of what each creates."""
    statements = re.finditer(
        r"^CREATE [A-Z ]+ (\w+).*?;$(?=\n\n|\nCREATE|\n--|\n\Z)",
        schema.read_text(encoding="utf-8"),
        re.MULTILINE | re.DOTALL,
    )
    return {match[1]: match[0] for match in statements}


def check_format(version: int, store: object) -> int:
    if not 1 <= version <= FORMAT:
        raise StoreError(
            f"{store} has format version {version}, and this release reads up to version "
            f"{FORMAT}. It was written by a newer release: upgrade occurrent-saga."
        )
    return version


def _end_of(prefix: str) -> str | None:
    """The first text after all that start with `prefix`, if there is one."""
    stem = prefix.rstrip(chr(sys.maxunicode))
    if not stem:
        return None
    following = ord(stem[-1]) + 1
    return stem[:-1] + chr(_SURROGATES.stop if following in _SURROGATES else following)


class SqlStore:
    """Statements take `?` parameters. A subclass runs them, and writes commits and claims."""

    _BYTES: ClassVar[str]
    """An expression for the length of a text, with `{}` for the text."""
    _FIND: ClassVar[str]
    """The function that gives the place of one text in another, or 0."""

    def _format(self, *, refresh: bool = False) -> int:
        """The store's format version as it was last seen, or with `refresh` as it is now."""
        raise NotImplementedError

    @property
    def is_migrated(self) -> bool:
        """False while it is still in an earlier format. The first write migrates it."""
        return self._format() == FORMAT or self._format(refresh=True) == FORMAT

    def _fetch(self, sql: str, params: Sequence[Any], often: bool) -> list[Any]:
        """Run a query. One that is run `often` has a best plan that no parameter changes."""
        raise NotImplementedError

    def _transact(self, work: Callable[[Run], T]) -> T:
        """Make `work` one durable commit, in the current format. It may be called again."""
        raise NotImplementedError

    def _table(self, rows: Sequence[Sequence[Any]], **columns: type) -> tuple[str, list[Any]]:
        """A subquery, with its parameters, that yields `rows` with their number `n` from 0."""
        raise NotImplementedError

    def _join(self, table: str, alias: str, on: str, kind: str = "CROSS") -> str:
        """A join that looks up the rows on its left one by one, whatever the planner believes."""
        return f"{kind} JOIN {table} {alias} ON {on}"

    def _id_matches(self, pattern: IdPattern) -> tuple[str, list[Any]]:
        """A condition on rows, with its parameters."""
        raise NotImplementedError

    def _read(self, sql: str, params: Sequence[Any] = (), *, often: bool = False) -> list[Any]:
        return self._in_any_format(lambda query: self._fetch(query, params, often), sql)

    def _in_any_format(self, fetch: Callable[[str], T], sql: str) -> T:
        """Reading migrates nothing, but another process may migrate the store at any moment."""
        if self._format() < FORMAT:
            try:
                return fetch(version1.translate(sql))
            except StoreError:
                if self._format(refresh=True) < FORMAT:
                    raise
        return fetch(sql)

    # Instances

    def _rows_by_key(self, keys: Sequence[Key]) -> tuple[str, list[Any]]:
        """A FROM clause, with its parameters, in which the rows are `i`."""
        table, params = self._table(keys, saga=str, id=str)
        rows = self._join("saga_instances", "i", "i.saga = k.saga AND i.id = k.id")
        return f"{table} k {rows}", params

    def _reserve_statement(self, keys: Sequence[Key]) -> tuple[str, list[Any]]:
        table, params = self._table(keys, saga=str, id=str)
        return (
            "UPDATE saga_instances SET revision = revision + 1"
            f" WHERE (saga, id) IN (SELECT saga, id FROM {table} k) RETURNING {ROW}",
            params,
        )

    def _rows(self, found: list[Any]) -> list[Row]:
        """Each of `found` has the columns `ROW`."""
        return list(starmap(Row, found))

    def journal(self, spans: Sequence[Span]) -> list[list[Entry]]:
        table, params = self._table(spans, saga=str, id=str, born=int, first=int, last=int)
        entries_in_span = self._join(
            "saga_journal",
            "j",
            "j.born = k.born AND j.saga = k.saga AND j.id = k.id"
            " AND j.position BETWEEN k.first AND k.last",
        )
        events = self._join("saga_events", "e", "e.source = j.source AND e.id = j.event_id", "LEFT")
        found: list[list[Entry]] = [[] for _ in spans]
        for row in self._read(
            f"SELECT k.n, j.position, j.doc, {_EVENT} FROM {table} k {entries_in_span} {events}",
            params,
            often=True,
        ):
            span = spans[row[0]]
            event = None if row[4] is None else Event(*row[3:])
            found[row[0]].append(Entry(span[0], span[1], span[2], row[1], row[2], event))
        for entries in found:
            entries.sort(key=_POSITION)
        return found

    def references(self, events: Collection[Key]) -> list[tuple[Key, Key]]:
        """One pass over the journal. An index for it would slow every commit."""
        table, params = self._table(list(events), source=str, id=str)
        found = self._read(
            "SELECT source, event_id, saga, id FROM saga_journal j"
            f" WHERE (source, event_id) IN (SELECT source, id FROM {table} k)",
            params,
        )
        return [(row[:2], row[2:]) for row in found]

    # The event log

    def seen(self, ids: Sequence[Key]) -> set[Key]:
        table, params = self._table(ids, source=str, id=str)
        events = self._join("saga_events", "e", "e.source = k.source AND e.id = k.id")
        return set(self._read(f"SELECT e.source, e.id FROM {table} k {events}", params, often=True))

    def log(
        self, after: int, limit: int, correlation: str | None = None
    ) -> list[tuple[int, Event]]:
        only, params = ("", []) if correlation is None else ("AND correlation = ?", [correlation])
        rows = self._read(
            f"SELECT position, {_EVENT} FROM saga_events e WHERE position > ?"
            f" AND body <> '' {only} ORDER BY position LIMIT ?",
            [after, *params, limit],
        )
        return [(row[0], Event(*row[1:])) for row in rows]

    def kept(self, saga: str, limit: int, after: int = 0, skip: Collection[int] = ()) -> list[Kept]:
        events = self._join("saga_events", "e", "e.source = k.source AND e.id = k.event_id")
        size = self._BYTES.format("e.body")
        skipped = f" AND position NOT IN ({','.join(f'{it:d}' for it in skip)})" if skip else ""
        first = (
            "SELECT position, source, event_id FROM saga_kept k"
            f" WHERE saga = ? AND position > ?{skipped} ORDER BY position LIMIT ?"
        )
        measured = (
            f"SELECT k.*, sum({size}) OVER (ORDER BY k.position) - {size} AS earlier"
            f" FROM ({first}) k {events}"
        )
        rows = self._read(
            f"SELECT k.position, {_EVENT} FROM ({measured}) k {events}"
            f" WHERE k.earlier < {KEPT_BYTES}",
            [saga, after, limit],
            often=not skip,
        )
        return sorted([Kept(saga, Event(*row[1:]), row[0]) for row in rows], key=_POSITION)

    def kept_for(self, id: Key) -> set[str]:
        sql = "SELECT saga FROM saga_kept k WHERE source = ? AND event_id = ?"
        return {saga for (saga,) in self._read(sql, id, often=True)}

    def count_kept(self) -> dict[str, int]:
        return dict(self._read("SELECT saga, count(*) FROM saga_kept k GROUP BY saga"))

    # Claims

    def _claims_except(self, worker: str, keep: Collection[Key]) -> tuple[str, list[Any]]:
        """A condition on rows, with its parameters."""
        table, params = self._table(list(keep), saga=str, id=str)
        return (
            f"owner = ? AND (saga, id) NOT IN (SELECT saga, id FROM {table} k)",
            [worker, *params],
        )

    # Listings

    def _where(self, query: Query, after: Key | None = None) -> tuple[str, list[Any]]:
        prefix = query.id_prefix or None
        trouble = query.trouble_prefix or None
        tests = {
            "saga = ?": query.saga,
            "step = ?": query.step,
            "requirements = ?": query.requirements,
            "id >= ?": prefix,
            "id < ?": _end_of(prefix) if prefix else None,
            f"{self._FIND}(progress, ?) > 0": query.progress_contains,
            "trouble >= ?": trouble,
            "trouble < ?": _end_of(trouble) if trouble else None,
            f"{_STALLED_SINCE} <= ?": query.stalled_by,
            "changed <= ?": query.changed_by,
            "due <= ?": query.due_by,
            "ready <= ?": query.ready_by,
            "delayed = ?": query.delayed,
        }
        given = {test: [value] for test, value in tests.items() if value is not None}
        if query.id_pattern:
            given.update([self._id_matches(query.id_pattern)])
        if query.has_held:
            given["held > 0"] = []
        marks = ", ".join("?" for _ in query.statuses) or "NULL"
        has_status = f"status IN ({marks})"
        if prefix:  # No index serves a CASE, so the planner is left with the one on the id.
            has_status = f"CASE WHEN {has_status} THEN true ELSE false END"
        given[has_status] = list(query.statuses)
        if query.due_by is not None and query.saga is None:
            given[f"saga IN ({_SAGAS_WITH_TIMERS})"] = []
        if after and after[0] == query.saga:
            # Given two lower bounds, SQLite may seek to the lower one and step on from there.
            if after[1] >= (prefix or ""):
                given.pop("id >= ?", None)
                given["id > ?"] = [after[1]]
        elif after:
            given["(saga, id) > (?, ?)"] = list(after)
        return " AND ".join(given), [value for values in given.values() for value in values]

    def _index_for(self, query: Query, ordered: bool) -> str:
        """A hint for a planner that keeps no statistics."""
        return ""

    def select(self, query: Query, limit: int, after: Key | None = None) -> list[Row]:
        where, params = self._where(query, after)
        sql = f"SELECT {ROW} FROM saga_instances i {self._index_for(query, True)} WHERE {where}"
        # PostgreSQL takes a limit that it cannot see for a small share of the rows. So it reads
        # them in order, and does not fetch and sort all that have the prefix.
        most = "(SELECT ?)" if query.id_prefix else "?"
        return self._rows(self._read(f"{sql} ORDER BY saga, id LIMIT {most}", [*params, limit]))

    def page(self, query: Query, order: Order, limit: int, after: Place | None = None) -> list[Row]:
        if order.by_age or query.saga is not None:
            return self._page(query, order, limit, after)
        # In one walk along the ids, a planner would step over all of a saga that has no match.
        sagas = {
            group.saga
            for group in self.groups()
            if group.status in query.statuses and query.step in (None, group.step)
        }
        rows: list[Row] = []
        for saga in sorted(sagas, reverse=order.backwards):
            is_passed = after and (saga > after[1] if order.backwards else saga < after[1])
            if len(rows) < limit and not is_passed:
                start = after if after and saga == after[1] else None
                rows += self._page(evolve(query, saga=saga), order, limit - len(rows), start)
        return rows

    def _page(self, query: Query, order: Order, limit: int, after: Place | None) -> list[Row]:
        where, params = self._where(query)
        age = "progressed" if query.trouble_prefix else _STALLED_SINCE
        is_one_saga = query.saga is not None and (after is None or after[1] == query.saga)
        columns = [age, "saga", "id"] if order.by_age else ["id"] if is_one_saga else ["saga", "id"]
        follows, direction = ("<", " DESC") if order.backwards else (">", "")
        if after:
            where += f" AND ({', '.join(columns)}) {follows} ({', '.join('?' * len(columns))})"
            params += after[-len(columns) :]
        # To sort only the keys is quicker than to sort whole rows.
        keys = (
            "SELECT saga AS its_saga, id AS its_id FROM saga_instances i"
            f" {self._index_for(query, not order.by_age)}"
            f" WHERE {where} ORDER BY {', '.join(it + direction for it in columns)} LIMIT ?"
        )
        whole = self._join("saga_instances", "i", "i.saga = its_saga AND i.id = its_id")
        rows = self._rows(self._read(f"SELECT {ROW} FROM ({keys}) k {whole}", [*params, limit]))
        return sorted(rows, key=order.place_of, reverse=order.backwards)

    def count_troubles(self) -> dict[tuple[str, str], Count]:
        found = self._read(
            "SELECT saga, trouble, count(*), min(progressed) FROM saga_instances i"
            " WHERE trouble IS NOT NULL GROUP BY trouble, saga"
        )
        return {(saga, trouble): Count(*count) for saga, trouble, *count in found}

    def count_ready(self, until: int) -> dict[Queue, Count]:
        found = self._read(
            "SELECT saga, queue, delayed, count(*), min(ready) FROM saga_instances i"
            " WHERE ready IS NOT NULL AND (ready <= ? OR NOT delayed) GROUP BY 1, 2, 3",
            [until],
        )
        return {Queue(row[0], row[1], bool(row[2])): Count(*row[3:]) for row in found}

    def count(self, query: Query, most: int | None = None) -> int:
        if most is None and (backlog := self._count_large_backlog(query)) is not None:
            return backlog
        where, params = self._where(query)
        rows = f"saga_instances i {self._index_for(query, False)} WHERE {where}"
        if most is not None:
            rows = f"(SELECT 1 FROM {rows} LIMIT {most:d}) found"
        return int(self._read(f"SELECT count(*) FROM {rows}", params)[0][0])

    def _count_large_backlog(self, query: Query) -> int | None:
        """The index of ready rows lacks their status, and to fetch every row for it is slow.

        So count all of a saga's in the index, less those of another status. None if that does not
        answer the query, or is no quicker.
        """
        backlog = Query(statuses=query.statuses, saga=query.saga, ready_by=FOREVER)
        if query != backlog or query.saga is None:
            return None
        all_ready = "SELECT count(*) FROM saga_instances i WHERE saga = ? AND ready IS NOT NULL"
        ready = self._read(all_ready, [query.saga])[0][0]
        if ready < _LARGE_BACKLOG:
            return None
        statuses = {group.status for group in self.groups()} - set(query.statuses)
        others = Query(statuses=tuple(statuses), saga=query.saga)
        if self.count(others, ready) == ready:
            return None
        where, params = self._where(evolve(others, ready_by=FOREVER))
        unwanted = f"SELECT count(*) FROM saga_instances i {self._index_for(others, False)}"
        difference = f"SELECT ({all_ready}) - ({unwanted} WHERE {where})"
        return int(self._read(difference, [query.saga, *params])[0][0])

    def count_held(self) -> dict[tuple[str, str], int]:
        sums = self._read(
            f"SELECT saga, CASE WHEN status = '{PARKED}' AND state IS NULL THEN '{EARLY}'"
            " ELSE status END, sum(held) FROM saga_instances i WHERE held > 0 GROUP BY 1, 2"
        )
        return {(saga, status): int(held) for saga, status, held in sums}

    def groups(self) -> list[Group]:
        """Hops along the index, from each group to the first text that sorts after it."""
        columns = ", ".join(Group._fields)
        found = []
        least = Group("", "", "", "")
        while rows := self._read(
            f"SELECT {columns} FROM saga_instances i WHERE ({columns}) >= (?, ?, ?, ?)"
            f" AND status IS NOT NULL ORDER BY {columns} LIMIT 1",
            least,
        ):
            group = Group(*rows[0])
            found.append(group)
            least = group._replace(requirements=group.requirements + "\x01")
        return found

    # Editions

    def editions(self) -> list[Edition]:
        rows = self._read(f"SELECT {_EDITION} FROM saga_editions e ORDER BY generation")
        return [Edition(*row[:-1])._replace(retired=bool(row[-1])) for row in rows]

    def register(self, edition: Edition) -> None:
        sql = f"INSERT INTO saga_editions ({_EDITION}) VALUES (?, ?, ?, ?, ?)"
        self._transact(lambda run: run(sql, edition))

    # Pruning

    def _migrate(self) -> None:
        """Bring the store to the current format, if it is not there yet."""
        raise NotImplementedError

    def _unless_locked(self, condition: str) -> str:
        """The same condition on instances, without those that another transaction has locked."""
        return condition

    def prune(
        self, before: int, forget_before: int | None, early_before: Mapping[str, int] | None = None
    ) -> int:
        """Works in short transactions, so that other writers are never kept waiting long."""
        self._migrate()
        forget = None if forget_before is None else min(before, forget_before)
        pruned = self._delete_all(Query(statuses=(GONE,), changed_by=before), {})
        pruned += self._delete_all(Query(statuses=(EARLY,), changed_by=before), early_before or {})
        if forget is not None:
            pruned += self._delete_all(Query(statuses=ENDED, changed_by=forget), {})
        for rows in self._completed_with_history(before):
            pruned += self._transact(partial(self._empty_rows, rows))
        positions = self._unneeded_events(before, forget)
        for start in range(0, len(positions), _PRUNE_AT_ONCE):
            some = positions[start : start + _PRUNE_AT_ONCE]
            self._transact(partial(self._prune_events, some, forget))
        return pruned

    def _delete_all(self, query: Query, changed_by: Mapping[str, int]) -> int:
        """Delete the query's idle rows, but none that changed after the time for its saga."""
        deleted = 0
        after = None
        while rows := self.select(query, _PRUNE_AT_ONCE, after):
            after = rows[-1].key
            idle = [
                (row.saga, row.id, row.born, row.revision)
                for row in rows
                if row.ready is None and row.changed <= changed_by.get(row.saga, row.changed)
            ]
            if idle:
                deleted += self._transact(partial(self._delete_rows, idle))
        return deleted

    def _completed_with_history(self, before: int) -> Iterator[list[_Revision]]:
        """The rows to empty, in batches. They are found by their journals, so none is empty."""
        rows = self._join("saga_instances", "i", "i.saga = j.saga AND i.id = j.id")
        after = (_EARLIEST, "", "")
        while found := self._read(
            f"SELECT j.saga, j.id, j.born, i.revision FROM saga_journal j {rows}"
            " WHERE (j.born, j.saga, j.id) > (?, ?, ?) AND i.born = j.born"
            " AND i.status IN (?, ?, ?) AND i.changed <= ? AND i.ready IS NULL"
            " ORDER BY j.born, j.saga, j.id LIMIT ?",
            [*after, *ENDED, before, _PRUNE_AT_ONCE],
        ):
            saga, id, born, _ = found[-1]
            after = (born, saga, id)
            yield list(dict.fromkeys(found))

    def _delete_rows(self, rows: list[_Revision], run: Run) -> int:
        deleted = self._write_unchanged("DELETE FROM saga_instances", rows, run)
        self._delete_journals(deleted, run)
        return len(deleted)

    def _empty_rows(self, rows: list[_Revision], run: Run) -> int:
        statement = "UPDATE saga_instances SET state = NULL, held = 0"
        return self._delete_journals(self._write_unchanged(statement, rows, run), run)

    def _write_unchanged(self, statement: str, rows: list[_Revision], run: Run) -> list[Any]:
        """Run it on the rows that still have these revisions. Gives their saga, id and birth."""
        table, params = self._table(rows, saga=str, id=str, born=int, rev=int)
        unchanged = f"(saga, id, born, revision) IN (SELECT saga, id, born, rev FROM {table} k)"
        return run(
            f"{statement} WHERE {self._unless_locked(unchanged)} RETURNING saga, id, born", params
        )

    def _delete_journals(self, rows: list[Any], run: Run) -> int:
        """Gives the number of these rows that had one."""
        table, params = self._table(rows, saga=str, id=str, born=int)
        entries = run(
            "DELETE FROM saga_journal WHERE (born, saga, id) IN"
            f" (SELECT born, saga, id FROM {table} k) RETURNING saga, id, born",
            params,
        )
        return len(set(entries))

    def _pruned_below(self) -> int:
        """A position below which no event has its content."""
        return 0

    def _unneeded_events(self, before: int, forget: int | None) -> list[Any]:
        """The positions of the events to empty or delete, each as a row of one column."""
        # A commit only names or keeps an event that is new, named or kept. So one that is neither
        # named nor kept now never will be, and the list can be made outside any transaction.
        if forget is None:
            old = "position >= ? AND body <> ''"
            bound = self._pruned_below()
        else:
            old = "(body <> '' OR arrived <= ?)"
            bound = forget
        events = self._join("saga_events", "e", "e.source = j.source AND e.id = j.event_id")
        return self._read(
            f"SELECT position FROM saga_events e WHERE arrived <= ? AND {old}"
            f" EXCEPT SELECT e.position FROM saga_journal j {events}"
            f" EXCEPT SELECT e.position FROM saga_kept j {events}",
            [before, bound],
        )

    def _prune_events(self, positions: list[Any], forget: int | None, run: Run) -> None:
        table, params = self._table(positions, position=int)
        among = f"position IN (SELECT position FROM {table} k)"
        if forget is not None:
            run(f"DELETE FROM saga_events WHERE arrived <= ? AND {among}", [forget, *params])
        run(f"{EMPTY_EVENTS} WHERE {among}", params)
