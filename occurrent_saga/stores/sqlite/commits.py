"""A batch as statements.

Python binds None and bools several times slower than text and ints. So an absent value is given as
"", which no column that may be NULL ever holds, and the statement turns it into NULL.
"""

from sqlite3 import Connection
from typing import Any

from ...model.errors import ConflictError
from ..interface import Batch, Entry, Event, Row

_FOLLOWED = "saga = ?1 AND id = ?2 AND born = ?3 AND revision = ?4 - 1"
_WORK = "revision = ?4, ready = nullif(?5, ''), needs = ?6, review = ?7, ledger = ?8"
_SUMMARY = (
    "version = ?11, status = ?12, step = ?13, shape = ?14, changed = ?15,"
    " due = nullif(?16, ''), state = nullif(?17, '')"
)
_CLAIMED = f"owner = nullif(?9, '') WHERE {_FOLLOWED} AND owner = ?10"

_CREATE = (
    "INSERT INTO instances VALUES (?1, ?2, ?3, ?4, ?11, ?12, ?13, ?14, ?15,"
    " nullif(?16, ''), nullif(?17, ''), nullif(?5, ''), ?6, ?7, ?8, nullif(?9, ''), NULL)"
)
_CHANGE = f"UPDATE instances SET {_SUMMARY}, {_WORK} WHERE {_FOLLOWED}"
_WORK_ON = f"UPDATE instances SET {_SUMMARY}, {_WORK}, {_CLAIMED}"
# SQLite rewrites each index whose column is set, even to the same value.
_WORK_ON_LIGHTLY = f"UPDATE instances SET {_WORK}, {_CLAIMED}"
_REMOVE = f"DELETE FROM instances WHERE {_FOLLOWED}"
_FORGET = "DELETE FROM journal WHERE saga = ? AND id = ? AND born = ?"
_LOG = (
    "INSERT INTO events VALUES"
    " (NULL, ?, ?, ?, nullif(?, ''), ?, nullif(?, ''), nullif(?, ''), nullif(?, ''))"
)
_ENTER = "INSERT INTO journal VALUES (?, ?, ?, ?, iif(?6 = '', NULL, ?5), nullif(?6, ''), ?7)"


def write(db: Connection, batch: Batch) -> None:
    def run(sql: str, rows: list[Any]) -> None:
        if rows and db.executemany(sql, rows).rowcount != len(rows):
            raise ConflictError("Another writer changed an instance of this batch.")

    if batch.changed:
        run(_CHANGE, [_whole(row, "") for row in batch.changed])
    if worked := batch.worked:
        worker = batch.worker or ""
        if journalled := {(entry.saga, entry.id) for entry in batch.entries}:
            run(_WORK_ON, [_whole(it, worker) for it in worked if (it.saga, it.id) in journalled])
            worked = [it for it in worked if (it.saga, it.id) not in journalled]
        run(_WORK_ON_LIGHTLY, [_work(row, worker) for row in worked])
    if batch.created:
        run(_CREATE, [_whole(row, "") for row in batch.created])
    run(_LOG, list(map(_event, batch.events)))
    run(_ENTER, list(map(_entry, batch.entries)))
    if batch.removed:
        run(_REMOVE, [(row.saga, row.id, row.born, row.revision) for row in batch.removed])
        db.executemany(_FORGET, [(row.saga, row.id, row.born) for row in batch.removed])


def _work(it: Row, worker: str) -> tuple[Any, ...]:
    """Parameters 1 to 10."""
    ready, review, owner = "" if it.ready is None else it.ready, +it.review, it.owner or ""
    return it.saga, it.id, it.born, it.revision, ready, it.needs, review, it.ledger, owner, worker


def _whole(it: Row, worker: str) -> tuple[Any, ...]:
    """Parameters 1 to 17."""
    due, state = "" if it.due is None else it.due, it.state or ""
    return *_work(it, worker), it.version, it.status, it.step, it.shape, it.changed, due, state


def _event(it: Event) -> tuple[Any, ...]:
    time, correlation = "" if it.time is None else it.time, it.correlation or ""
    causation, headers = it.causation or "", it.headers or ""
    return it.source, it.id, it.body, time, it.arrived, correlation, causation, headers


def _entry(it: Entry) -> tuple[Any, ...]:
    source, id = (it.event.source, it.event.id) if it.event else ("", "")
    return it.saga, it.id, it.born, it.position, source, id, it.doc
