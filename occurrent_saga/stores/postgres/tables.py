"""Many rows as one parameter, so that a statement's text and plan are the same for any number."""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

from ...model.text import to_json
from ..interface import RefusedError

Columns: TypeAlias = tuple[tuple[str, Any], ...]
"""Names, each with its Python type."""

_TYPES = {int: "bigint", int | None: "bigint", bool: "boolean"}
_MOST_BYTES = 2**28 - 1
"""The limit of jsonb. Far past it, the server would drop the connection and not say why."""


def packed(rows: Sequence[object]) -> str:
    text = to_json(rows)
    if len(text) > _MOST_BYTES:
        raise RefusedError(f"{len(text):,} bytes are more than PostgreSQL takes in one value.")
    return text.decode()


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


def text_array(texts: Sequence[str]) -> str:
    """A parameter for `?::text[]`. psycopg takes ten times as long to make one of a list."""
    escaped = [text.replace("\\", "\\\\").replace('"', '\\"') for text in texts]
    return '{"' + '","'.join(escaped) + '"}' if escaped else "{}"
