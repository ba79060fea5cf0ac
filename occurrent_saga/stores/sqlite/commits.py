"""A batch as statements.

Python binds None and bools several times slower than text and ints. So an absent value is given as
"", or as 0 where "" is a value, and the statement turns it into NULL. Parameters are not numbered,
as Python 3.12.0 to 3.12.3 warn of those.
"""

from sqlite3 import Connection
from typing import Any

from ...model.errors import ConflictError
from ..interface import Batch, Entry, Event, Row

_MAYBE = "nullif(?, '')"
_FOLLOWED = "saga = ? AND id = ? AND born = ? AND revision = ? - 1"
_WORK = (
    f"ready = {_MAYBE}, needs = ?, review = ?, ledger = ?, revision = revision + 1"
    f" WHERE {_FOLLOWED}"
)
_WHOLE = (
    "version = ?, status = ?, step = ?, shape = ?, changed = ?,"
    f" due = {_MAYBE}, state = {_MAYBE}, {_WORK}"
)

_CREATE = (
    "INSERT INTO instances (owner, version, status, step, shape, changed, due, state,"
    " ready, needs, review, ledger, saga, id, born, revision)"
    f" VALUES ({_MAYBE}, ?, ?, ?, ?, ?, {_MAYBE}, {_MAYBE}, {_MAYBE}, ?, ?, ?, ?, ?, ?, ?)"
)
_CHANGE = f"UPDATE instances SET {_WHOLE}"
_WORK_ON = f"UPDATE instances SET owner = {_MAYBE}, {_WHOLE} AND owner = ?"
# SQLite rewrites each index whose column is set, even to the same value.
_WORK_ON_LIGHTLY = f"UPDATE instances SET owner = {_MAYBE}, {_WORK} AND owner = ?"
_REMOVE = f"DELETE FROM instances WHERE {_FOLLOWED}"
_FORGET = "DELETE FROM journal WHERE saga = ? AND id = ? AND born = ?"
_LOG = f"INSERT INTO events VALUES (NULL, ?, ?, ?, {_MAYBE}, ?, {_MAYBE}, {_MAYBE}, {_MAYBE})"
_ENTER = "INSERT INTO journal VALUES (?, ?, ?, ?, nullif(?, 0), nullif(?, 0), ?)"


def write(db: Connection, batch: Batch) -> None:
    def run(sql: str, rows: list[Any]) -> None:
        if rows and db.executemany(sql, rows).rowcount != len(rows):
            raise ConflictError("Another writer changed an instance of this batch.")

    if batch.changed:
        run(_CHANGE, list(map(_whole, batch.changed)))
    if light := batch.worked:
        if journalled := {(entry.saga, entry.id) for entry in batch.entries}:
            whole = [it for it in light if (it.saga, it.id) in journalled]
            light = [it for it in light if (it.saga, it.id) not in journalled]
            run(_WORK_ON, [(it.owner or "", *_whole(it), batch.worker) for it in whole])
        run(_WORK_ON_LIGHTLY, [(it.owner or "", *_work(it), batch.worker) for it in light])
    if batch.created:
        run(_CREATE, [(it.owner or "", *_whole(it)) for it in batch.created])
    run(_LOG, list(map(_event, batch.events)))
    run(_ENTER, list(map(_entry, batch.entries)))
    if batch.removed:
        run(_REMOVE, [(it.saga, it.id, it.born, it.revision) for it in batch.removed])
        db.executemany(_FORGET, [(it.saga, it.id, it.born) for it in batch.removed])


def _work(it: Row) -> tuple[Any, ...]:
    ready = "" if it.ready is None else it.ready
    return ready, it.needs, +it.review, it.ledger, it.saga, it.id, it.born, it.revision


def _whole(it: Row) -> tuple[Any, ...]:
    due, state = "" if it.due is None else it.due, it.state or ""
    return it.version, it.status, it.step, it.shape, it.changed, due, state, *_work(it)


def _event(it: Event) -> tuple[Any, ...]:
    time, correlation = "" if it.time is None else it.time, it.correlation or ""
    causation, headers = it.causation or "", it.headers or ""
    return it.source, it.id, it.body, time, it.arrived, correlation, causation, headers


def _entry(it: Entry) -> tuple[Any, ...]:
    source, id = (it.event.source, it.event.id) if it.event else (0, 0)
    return it.saga, it.id, it.born, it.position, source, id, it.doc
