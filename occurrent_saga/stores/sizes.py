"""Bounds on how much one read brings into memory."""

from collections.abc import Iterable

from .interface import RefusedError
from .values import Row

KEPT_BYTES = 8 * 2**20
"""A page of kept events ends with the one that takes their bodies past about this size."""


def too_large(max_bytes: int) -> RefusedError:
    return RefusedError(f"These instances hold more than {max_bytes:,} bytes together.")


def take_rows(rows: Iterable[Row], max_bytes: int | None) -> list[Row]:
    """Raises `RefusedError` at the first row that takes their size past `max_bytes`."""
    if max_bytes is None:
        return list(rows)
    taken = []
    size = 0
    for row in rows:
        for text in (row.state or "", row.progress):
            size += len(text) if text.isascii() else len(text.encode())
        if size > max_bytes:
            raise too_large(max_bytes)
        taken.append(row)
    return taken
