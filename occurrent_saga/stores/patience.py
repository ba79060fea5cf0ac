"""A shorter wait than `busy_timeout`, for a store that is locked or out of reach."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from math import inf

from ..model.errors import StoreError

LONGEST_WAIT = ContextVar("longest_wait", default=inf)
"""Seconds. A store waits for the shorter of this and its own `busy_timeout`."""


@contextmanager
def impatiently(seconds: float = 1) -> Iterator[None]:
    """A write that is given up on may or may not be stored."""
    token = LONGEST_WAIT.set(seconds)
    try:
        yield
    finally:
        LONGEST_WAIT.reset(token)


class ShutdownWait:
    """Keeps the several tries of a shutdown from each waiting for a whole `busy_timeout`."""

    def __init__(self) -> None:
        self._store_has_failed = False

    def note_failure(self, error: BaseException) -> None:
        self._store_has_failed = isinstance(error, StoreError)

    def reset(self) -> None:
        self._store_has_failed = False

    @contextmanager
    def short_after_failure(self) -> Iterator[None]:
        """Wait in full, or briefly if the store has just failed."""
        try:
            with impatiently() if self._store_has_failed else nullcontext():
                yield
        except StoreError as error:
            self.note_failure(error)
            raise
