"""Rows as a subquery and its parameters.

Many rows take one parameter for each column, so that a statement's text and plan are the same for
any number. A single row has one for each value, which takes the server much less time to start on.

A column of texts is joined by a random boundary, as the parts of a MIME message are. Quoting each
text, as an array or JSON would need, took a third of the server's time.
"""

from collections.abc import Sequence
from functools import cache
from secrets import token_urlsafe
from typing import Any, TypeAlias

from ...model.text import id_text, to_json
from ..interface import RefusedError

Columns: TypeAlias = tuple[tuple[str, Any], ...]
"""Names, each with its Python type."""

_TYPES = {int: "bigint", int | None: "bigint", bool: "boolean"}
"""Any other is text, which may be None."""
_MOST_CHARACTERS = 2**28 - 1
"""Past a gigabyte, the server would drop the connection and not say why."""


@cache
def subquery(columns: Columns, single: bool) -> str:
    """Takes `parameters`, and yields the rows, each with its number `n` from 0."""
    picks = []
    for name, kind in columns:
        if single:
            picks.append(f"?::{_TYPES.get(kind, 'text')} AS {name}")
        elif kind in _TYPES:
            picks.append(f"unnest(?::{_TYPES[kind]}[]) AS {name}")
        else:
            picks.append(f"unnest(string_to_array(?::text, boundary, absent)) AS {name}")
    if single:
        return f"(SELECT 0 AS n, {', '.join(picks)})"
    return (
        f"(SELECT unnest(?::integer[]) AS n, {', '.join(picks)}"
        " FROM (SELECT ?::text AS boundary, ?::text AS absent) marks)"
    )


def parameters(columns: Columns, rows: Sequence[Sequence[Any]]) -> list[Any]:
    """For a `subquery` that is `single` if there is just one row.

    All are text, since psycopg prepares a statement anew for each combination of types.
    """
    if len(rows) == 1:
        texts = [it if it is None or type(it) is str else id_text(it) for it in rows[0]]
    else:
        texts = _by_column(columns, rows)
    if (size := sum(map(len, filter(None, texts)))) > _MOST_CHARACTERS:
        raise RefusedError(f"{size:,} characters are more than PostgreSQL takes at once.")
    return texts


def _by_column(columns: Columns, rows: Sequence[Sequence[Any]]) -> list[str | None]:
    token = token_urlsafe(9)
    boundary = f"<{token}"  # No token holds a "<", so no text can run into a boundary.
    absent = f">{token}"
    texts: list[str | None] = [_array(list(range(len(rows))))]
    transposed = zip(*rows, strict=True) if rows else [()] * len(columns)
    for (_, kind), values in zip(columns, transposed, strict=True):
        if kind in _TYPES:
            texts.append(_array(values))
        elif None in values:
            texts.append(boundary.join([absent if it is None else it for it in values]))
        else:
            texts.append(boundary.join(values))
    return [*texts, boundary, absent]


def _array(values: Sequence[int | None]) -> str:
    """PostgreSQL reads JSON's numbers, booleans and nulls."""
    return f"{{{to_json(values)[1:-1].decode()}}}"


def text_array(texts: Sequence[str]) -> str:
    """A parameter for `?::text[]`. psycopg takes ten times as long to make one of a list."""
    escaped = [text.replace("\\", "\\\\").replace('"', '\\"') for text in texts]
    return '{"' + '","'.join(escaped) + '"}' if escaped else "{}"
