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


class Patience:
    """Keeps the several tries of a shutdown from each waiting for a whole `busy_timeout`."""

    def __init__(self) -> None:
        self.is_spent = False
        """Whether the store has failed, and no work has been done since."""

    @contextmanager
    def unless_spent(self) -> Iterator[None]:
        """Wait in full, or briefly if the store has just failed."""
        try:
            with impatiently() if self.is_spent else nullcontext():
                yield
        except StoreError:
            self.is_spent = True
            raise
