"""A batch as one statement."""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias, get_type_hints

from msgspec.structs import astuple

from ...model.text import to_json
from ..interface import Batch, Event, Row
from .notices import Announcer, is_news
from .server import STALE, Server
from .writer import DURABLE, NOT_DURABLE, UNLESS_REWOUND, UNLESS_SETTLED, Writer, receipt_query

Columns: TypeAlias = tuple[tuple[str, Any], ...]
"""Names, each with its Python type."""

_TYPES = {int: "bigint", int | None: "bigint", bool: "boolean"}
_ROW, _EVENT = (tuple(get_type_hints(it).items()) for it in (Row, Event))
_ENTRY = (*_ROW[:3], ("position", int), ("doc", str), ("source", str), ("event_id", str))


@cache
def unpacked(columns: Columns) -> str:
    """A subquery that turns a parameter made by `packed` into rows, each with its number `n`."""
    picks = (
        f"(r->>{at})::{_TYPES.get(kind, 'text')} AS {name}"
        for at, (name, kind) in enumerate(columns)
    )
    return (
        f"(SELECT n - 1 AS n, {', '.join(picks)}"
        " FROM jsonb_array_elements(?::jsonb) WITH ORDINALITY AS given(r, n))"
    )


def packed(rows: Sequence[object]) -> str:
    return to_json(rows).decode()


def _insert(table: str, columns: Columns) -> str:
    names = ", ".join(name for name, _ in columns)
    return f"INSERT INTO {table} ({names}) SELECT {names} FROM {unpacked(columns)} k"


# Going by address leaves the planner no choice but to look up each key, in the order given.
_FOLLOWED = (
    "k, LATERAL (SELECT ctid FROM instances WHERE saga = k.saga AND id = k.id OFFSET 0) found"
    " WHERE i.ctid = found.ctid AND i.born = k.born AND i.revision = k.revision - 1"
)


def _update(columns: Columns) -> str:
    """Each row comes with the worker that must have it, or None to leave its owner alone."""
    changes = ", ".join(f"{name} = k.{name}" for name, _ in columns[3:-1])
    return (
        f"UPDATE instances i SET {changes},"
        " owner = CASE WHEN k.worker IS NULL THEN i.owner ELSE k.owner END"
        f" FROM {unpacked((*columns, ('worker', str)))} {_FOLLOWED}"
        " AND (k.worker IS NULL OR i.owner = k.worker)"
    )


_READY = Row.__struct_fields__.index("ready")
_PARTS = {
    "updated": _update(_ROW),
    "advanced": _update(_ROW[:4] + _ROW[_READY:]),
    "removed": f"DELETE FROM instances i USING {unpacked(_ROW[:4])} {_FOLLOWED}",
    "created": _insert("instances", _ROW),
    "logged": _insert("events", _EVENT),
    "entered": _insert("journal", _ENTRY),
}
_FORGET = (
    "forgotten AS (DELETE FROM journal WHERE ctid = ANY(ARRAY(SELECT found.ctid FROM removed k,"
    " LATERAL (SELECT ctid FROM journal WHERE born = k.born AND saga = k.saga AND id = k.id"
    " OFFSET 0) found)))"
)


@cache
def _statement(parts: tuple[str, ...], own: bool, durable: bool) -> str:
    """The tests run the parts in turn. With sorted keys, all writers lock rows in one order."""
    returning = {"removed": "i.saga, i.id, i.born"}
    writes = [f"{it} AS ({_PARTS[it]} RETURNING {returning.get(it, 1)})" for it in parts]
    tests = [f"WHEN (SELECT count(*) FROM {it}) <> ? THEN refuse('{STALE}')" for it in parts]
    if "removed" in parts:
        writes.append(_FORGET)
    setting = ""
    if own:
        writes.insert(0, receipt_query())
        tests = [UNLESS_REWOUND, *tests, UNLESS_SETTLED]
        setting = f", {DURABLE if durable else NOT_DURABLE}"
    return f"WITH {', '.join(writes)} SELECT CASE {' '.join(tests)} END{setting}"


def statement(batch: Batch, uptime: str | None = None) -> tuple[str, list[Any]]:
    """With an `uptime` it is for `Writer.write`, and takes a receipt before these parameters."""
    updated: list[tuple[Any, ...]] = [(*astuple(row), None) for row in batch.changed]
    advanced, worker = [], batch.worker or ""
    if batch.entries or updated:
        updated += [(*astuple(row), worker) for row in batch.worked]
    else:  # Only a journal entry changes a state, so there is no need to send it.
        advanced = [(*row[:4], *row[_READY:], worker) for row in map(astuple, batch.worked)]
    every: tuple[Sequence[object], ...] = (
        sorted(updated),
        sorted(advanced),
        sorted(astuple(row)[:4] for row in batch.removed),
        sorted(batch.created),
        batch.events,
        [
            (it.saga, it.id, it.born, it.position, it.doc, *(it.event.key if it.event else ()))
            for it in batch.entries
        ],
    )
    parts = {name: rows for name, rows in zip(_PARTS, every, strict=True) if rows}
    own = uptime is not None
    sql = _statement(tuple(parts), own, batch.durable)
    uptimes = [uptime] if own else []
    return sql, [*map(packed, parts.values()), *uptimes, *map(len, parts.values())]


class OwnSession:
    """Reads and commits on the store's own connections, where `Joined` uses the caller's."""

    def __init__(self, server: Server, writer: Writer, announcer: Announcer) -> None:
        self.run = server.run
        self._writer = writer
        self._announcer = announcer

    def commit(self, batch: Batch) -> None:
        sql, params = statement(batch, self._writer.uptime)
        self._writer.write(sql, lambda receipt: [*receipt, *params])
        if is_news(batch):
            self._announcer.announce()
