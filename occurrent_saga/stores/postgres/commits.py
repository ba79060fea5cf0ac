"""A batch as one statement."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, get_type_hints

from msgspec.structs import astuple

from ...model.events import Event
from ..sql import EMPTY_EVENTS
from ..values import Batch, Entry, Row
from .faults import STALE
from .tables import Columns, parameters, subquery, text_array
from .writer import DURABLE, NOT_DURABLE, UNLESS_REWOUND, UNLESS_SETTLED, receipt_query

_ROW: Columns = tuple(get_type_hints(Row).items())
_EVENT: Columns = tuple(get_type_hints(Event).items())
_EVENT_KEY: Columns = (("source", str), ("event_id", str))
_ENTRY: Columns = (*_ROW[:3], ("position", int), ("doc", str), *_EVENT_KEY)

# A row's fields begin with its saga, id, birth and revision, and end with those of its claim.
_CONTENT = Row.__struct_fields__.index("version")
_WORK = Row.__struct_fields__.index("ready")
_CLAIM = Row.__struct_fields__.index("owner")

# Going by address leaves the planner no choice but to look up each key, in the order given. `i` is
# compared only with `found`. A user's session could otherwise begin by pairing `i` and `k` on birth
# and revision, which all rows of a batch may share.
_FOLLOWED = (
    "k, LATERAL (SELECT ctid, k.born, k.revision - 1 AS revision FROM saga_instances"
    " WHERE saga = k.saga AND id = k.id OFFSET 0) found"
    " WHERE i.ctid = found.ctid AND i.born = found.born AND i.revision = found.revision"
)


class _Part(NamedTuple):
    """A statement, with `{}` in place of a subquery that has these columns."""

    sql: str
    columns: Columns


def _insert(table: str, columns: Columns) -> _Part:
    names = ", ".join(name for name, _ in columns)
    return _Part(f"INSERT INTO {table} ({names}) SELECT {names} FROM {{}} k", columns)


def _update(columns: Columns, also: str = "") -> _Part:
    changes = ", ".join(f"{name} = k.{name}" for name, _ in columns[_CONTENT - 1 :])
    return _Part(f"UPDATE saga_instances i SET {changes} FROM {{}} {_FOLLOWED} {also}", columns)


_PARTS = {
    "changed": _update(_ROW[:_CLAIM]),
    "worked": _update(_ROW, "AND i.owner = ?"),
    "worked_without_entry": _update(_ROW[:_CONTENT] + _ROW[_WORK:], "AND i.owner = ?"),
    "removed": _Part(f"DELETE FROM saga_instances i USING {{}} {_FOLLOWED}", _ROW[:_CONTENT]),
    "routed": _Part(
        "DELETE FROM saga_kept d USING {} k,"
        " LATERAL (SELECT ctid FROM saga_kept WHERE saga = k.saga AND position = k.position"
        " OFFSET 0) found WHERE d.ctid = found.ctid",
        (("saga", str), ("position", int)),
    ),
    "created": _insert("saga_instances", _ROW),
    "logged": _insert("saga_events", _EVENT),
    "entered": _insert("saga_journal", _ENTRY),
    "kept": _insert("saga_kept", (("saga", str), *_EVENT_KEY)),
    "emptied": _Part(
        f"{EMPTY_EVENTS} WHERE ctid = ANY(ARRAY(SELECT found.ctid FROM {{}} k, LATERAL"
        " (SELECT ctid FROM saga_events WHERE source = k.source AND id = k.event_id OFFSET 0)"
        " found))",
        _EVENT_KEY,
    ),
}
_REMOVE_JOURNALS = (
    "journals AS (DELETE FROM saga_journal WHERE ctid = ANY(ARRAY(SELECT found.ctid FROM removed k,"
    " LATERAL (SELECT ctid FROM saga_journal WHERE born = k.born AND saga = k.saga AND id = k.id"
    " OFFSET 0) found)))"
)
_CONDITIONS = {
    "generation": "EXISTS (SELECT FROM saga_editions WHERE generation > ?)",
    "none_kept_for": "EXISTS (SELECT FROM saga_kept WHERE saga = ANY(?::text[]))",
}


def statement(batch: Batch, uptime: str | None = None) -> tuple[str, list[Any]] | None:
    """None if the batch asks for nothing.

    With an `uptime` it is for `Writer.write`, and takes a receipt before these parameters.
    """
    parts = _parts(batch)
    conditions: dict[str, Any] = {}
    if batch.generation is not None:
        conditions["generation"] = batch.generation
    if batch.none_kept_for:
        conditions["none_kept_for"] = text_array(batch.none_kept_for)
    if not parts and not conditions:
        return None
    params: list[Any] = []
    for name, rows in parts.items():
        params += parameters(_PARTS[name].columns, rows)
        if name.startswith("worked"):
            params.append(batch.worker or "")
    if uptime is not None:
        params.append(uptime)
    params += conditions.values()
    params += map(len, parts.values())
    single = tuple([name for name, rows in parts.items() if len(rows) == 1])
    sql = _statement(tuple(parts), single, tuple(conditions), uptime is not None, batch.durable)
    return sql, params


def _parts(batch: Batch) -> dict[str, Sequence[Sequence[Any]]]:
    """The rows for each of `_PARTS` that has any. Keys are sorted, so that few writers deadlock."""
    parts: dict[str, Sequence[Sequence[Any]]] = {}
    if batch.changed:
        parts["changed"] = sorted([astuple(row)[:_CLAIM] for row in batch.changed])
    if batch.worked:
        parts |= _worked(batch)
    if batch.removed:
        parts["removed"] = sorted([astuple(row)[:_CONTENT] for row in batch.removed])
    if batch.routed:
        parts["routed"] = sorted([(kept.saga, kept.position) for kept in batch.routed])
    if batch.created:
        parts["created"] = sorted(map(astuple, batch.created))
    if batch.events:
        parts["logged"] = list(map(astuple, batch.events))
    if batch.entries:
        parts["entered"] = list(map(_entry, batch.entries))
    if batch.kept:
        parts["kept"] = [(kept.saga, *kept.event.key) for kept in batch.kept]
    if batch.emptied:
        parts["emptied"] = batch.emptied
    return parts


def _worked(batch: Batch) -> dict[str, list[tuple[Any, ...]]]:
    journalled = {(entry.saga, entry.id) for entry in batch.entries}
    whole = []
    without_entry = []
    for row in sorted(map(astuple, batch.worked)):
        if row[:2] in journalled:
            whole.append(row)
        else:
            without_entry.append(row[:_CONTENT] + row[_WORK:])
    parts = {"worked": whole, "worked_without_entry": without_entry}
    return {name: rows for name, rows in parts.items() if rows}


def _entry(entry: Entry) -> tuple[Any, ...]:
    source, id = (entry.event.source, entry.event.id) if entry.event else (None, None)
    return entry.saga, entry.id, entry.born, entry.position, entry.doc, source, id


@cache
def _statement(
    parts: tuple[str, ...],
    single: tuple[str, ...],
    conditions: tuple[str, ...],
    has_receipt: bool,
    durable: bool,
) -> str:
    """`single` names the parts that have one row.

    A part runs when its count is tested. So they run in order, and stop at the first to fail.
    """
    returning = {"removed": "i.saga, i.id, i.born"}
    writes = []
    for name in parts:
        sql = _PARTS[name].sql.format(subquery(_PARTS[name].columns, name in single))
        writes.append(f"{name} AS ({sql} RETURNING {returning.get(name, 1)})")
    if "removed" in parts:
        writes.append(_REMOVE_JOURNALS)
    failures = [_CONDITIONS[name] for name in conditions]
    failures += [f"(SELECT count(*) FROM {name}) <> ?" for name in parts]
    tests = [f"WHEN {failure} THEN refuse('{STALE}')" for failure in failures]
    setting = ""
    if has_receipt:
        writes.insert(0, receipt_query())
        tests = [UNLESS_REWOUND, *tests, UNLESS_SETTLED]
        setting = f", {DURABLE if durable else NOT_DURABLE}"
    with_writes = f"WITH {', '.join(writes)} " if writes else ""
    return f"{with_writes}SELECT CASE {' '.join(tests)} END{setting}"
