"""A batch as statements.

Python binds None and bools several times slower than text and ints. So an absent value is given as
"", or as 0 where "" is a value, and the statement turns it into NULL. A bool is given as an int.
Parameters are not numbered, as Python 3.12.0 to 3.12.3 warn of those.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from sqlite3 import Connection
from typing import Any, TypeVar

from ...model.errors import ConflictError
from ...model.events import Event
from ..sql import EMPTY_EVENTS
from ..values import Batch, Entry, Row

T = TypeVar("T")

_ROWS_PER_INSERT = 50
"""SQLite opens a table and its indexes anew for each statement, which costs as much as a row."""

_MAYBE = "nullif(?, '')"
_FOLLOWED = "saga = ? AND id = ? AND born = ? AND revision = ? - 1"
_SET_CLAIM = f"owner = {_MAYBE}, repeatable = ?"
_SET_CONTENT = (
    "version = ?, status = ?, step = ?, requirements = ?, changed = ?,"
    f" due = {_MAYBE}, state = {_MAYBE}, held = ?"
)
_SET_WORK = (
    f"ready = {_MAYBE}, queue = ?, delayed = ?, needs = ?, progress = ?,"
    f" trouble = {_MAYBE}, progressed = {_MAYBE}, revision = revision + 1"
)

# Any error rolls the transaction back. OR FAIL spares SQLite preparing to undo just one statement.
_CREATE = (
    "INSERT OR FAIL INTO saga_instances (owner, repeatable,"
    " version, status, step, requirements, changed, due, state, held,"
    " ready, queue, delayed, needs, progress, trouble, progressed, saga, id, born, revision)"
    f" VALUES ({_MAYBE}, ?, ?, ?, ?, ?, ?, {_MAYBE}, {_MAYBE}, ?, {_MAYBE}, ?, ?, ?, ?,"
    f" {_MAYBE}, {_MAYBE}, ?, ?, ?, ?)"
)
_CHANGE = f"UPDATE saga_instances SET {_SET_CONTENT}, {_SET_WORK} WHERE {_FOLLOWED}"
_WORK = (
    f"UPDATE saga_instances SET {_SET_CLAIM}, {_SET_CONTENT}, {_SET_WORK}"
    f" WHERE {_FOLLOWED} AND owner = ?"
)
# SQLite rewrites each index whose column is set, even to the same value.
_WORK_WITHOUT_ENTRY = (
    f"UPDATE saga_instances SET {_SET_CLAIM}, {_SET_WORK} WHERE {_FOLLOWED} AND owner = ?"
)
_REMOVE = f"DELETE FROM saga_instances WHERE {_FOLLOWED}"
_REMOVE_JOURNAL = "DELETE FROM saga_journal WHERE saga = ? AND id = ? AND born = ?"
_LOG = (
    "INSERT OR FAIL INTO saga_events"
    f" VALUES (NULL, ?, ?, ?, {_MAYBE}, ?, {_MAYBE}, {_MAYBE}, {_MAYBE})"
)
_ENTER = "INSERT OR FAIL INTO saga_journal VALUES (?, ?, ?, ?, nullif(?, 0), nullif(?, 0), ?)"
_EMPTY = f"{EMPTY_EVENTS} WHERE source = ? AND id = ?"
_KEEP = "INSERT INTO saga_kept VALUES (NULL, ?, ?, ?)"
_ROUTE = "DELETE FROM saga_kept WHERE position = ? AND saga = ?"
_CONDITIONS = (
    "SELECT (SELECT max(generation) FROM saga_editions), (SELECT max(position) FROM saga_kept)"
)
_IS_KEPT_FOR = "SELECT 1 FROM saga_kept WHERE saga = ? LIMIT 1"


def write(batch: Batch, db: Connection) -> None:
    if batch.generation is not None or batch.none_kept_for:
        _check_conditions(batch, db)
    if batch.changed:
        _each(db, _CHANGE, list(map(_whole, batch.changed)))
    if batch.worked:
        _write_worked(batch, db)
    if batch.created:
        _insert(db, _CREATE, _created, batch.created)
    if batch.events:
        _insert(db, _LOG, _event, batch.events)
    if batch.entries:
        _insert(db, _ENTER, _entry, batch.entries)
    if batch.removed:
        _each(db, _REMOVE, [(row.saga, row.id, row.born, row.revision) for row in batch.removed])
        db.executemany(_REMOVE_JOURNAL, [(row.saga, row.id, row.born) for row in batch.removed])
    if batch.routed:
        _each(db, _ROUTE, [(kept.position, kept.saga) for kept in batch.routed])
    if batch.kept:
        _each(db, _KEEP, [(kept.saga, *kept.event.key) for kept in batch.kept])
    if batch.emptied:
        _each(db, _EMPTY, batch.emptied)


def _each(db: Connection, sql: str, rows: Sequence[Any]) -> None:
    """Run a statement that must write one row for each of `rows`."""
    if db.executemany(sql, rows).rowcount != len(rows):
        raise ConflictError("Another writer changed an instance or an event of this batch.")


def _insert(
    db: Connection, sql: str, params: Callable[[T], tuple[Any, ...]], items: list[T]
) -> None:
    """Run an INSERT of one row for all items, in order, with many rows to a statement."""
    left_over = len(items) % _ROWS_PER_INSERT
    if left_over:
        db.executemany(sql, map(params, items[:left_over]))
    for first in range(left_over, len(items), _ROWS_PER_INSERT):
        rows = map(params, items[first : first + _ROWS_PER_INSERT])
        db.execute(_for_many_rows(sql), list(chain.from_iterable(rows)))


@cache
def _for_many_rows(insert: str) -> str:
    head, row = insert.split(" VALUES ")
    return f"{head} VALUES {', '.join([row] * _ROWS_PER_INSERT)}"


def _check_conditions(batch: Batch, db: Connection) -> None:
    ((generation, any_kept),) = db.execute(_CONDITIONS).fetchall()
    if batch.generation is not None and (generation or 0) > batch.generation:
        raise ConflictError("An edition was registered since this batch was decided.")
    if any_kept:
        for saga in batch.none_kept_for:
            if db.execute(_IS_KEPT_FOR, [saga]).fetchall():
                raise ConflictError("An earlier event is kept for a saga of this batch.")


def _write_worked(batch: Batch, db: Connection) -> None:
    journalled = {(entry.saga, entry.id) for entry in batch.entries}
    whole = []
    without_entry = []
    for row in batch.worked:
        if journalled and (row.saga, row.id) in journalled:
            whole.append((row.owner or "", +row.repeatable, *_whole(row), batch.worker))
        else:
            without_entry.append((row.owner or "", +row.repeatable, *_work(row), batch.worker))
    if whole:
        _each(db, _WORK, whole)
    if without_entry:
        _each(db, _WORK_WITHOUT_ENTRY, without_entry)


def _created(row: Row) -> tuple[Any, ...]:
    return row.owner or "", +row.repeatable, *_whole(row)


def _whole(row: Row) -> tuple[Any, ...]:
    """The parameters of `_SET_CONTENT`, `_SET_WORK` and `_FOLLOWED`."""
    return (
        row.version,
        row.status,
        row.step,
        row.requirements,
        row.changed,
        "" if row.due is None else row.due,
        row.state or "",
        row.held,
        *_work(row),
    )


def _work(row: Row) -> tuple[Any, ...]:
    """The parameters of `_SET_WORK` and `_FOLLOWED`."""
    return (
        "" if row.ready is None else row.ready,
        row.queue,
        +row.delayed,
        row.needs,
        row.progress,
        row.trouble or "",
        "" if row.progressed is None else row.progressed,
        row.saga,
        row.id,
        row.born,
        row.revision,
    )


def _event(event: Event) -> tuple[Any, ...]:
    return (
        event.source,
        event.id,
        event.body,
        "" if event.time is None else event.time,
        event.arrived,
        event.correlation or "",
        event.causation or "",
        event.headers or "",
    )


def _entry(entry: Entry) -> tuple[Any, ...]:
    source, id = (entry.event.source, entry.event.id) if entry.event else (0, 0)
    return entry.saga, entry.id, entry.born, entry.position, source, id, entry.doc
