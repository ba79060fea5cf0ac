"""A shorter wait for a database server that is out of reach, for whoever a person is waiting on."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf

LONGEST_OUTAGE = ContextVar("longest_outage", default=inf)
"""Seconds. A store waits for the shorter of this and its own `busy_timeout`."""


@contextmanager
def impatiently(seconds: float = 1) -> Iterator[None]:
    """For reading only. A write that is given up on may or may not be stored."""
    token = LONGEST_OUTAGE.set(seconds)
    try:
        yield
    finally:
        LONGEST_OUTAGE.reset(token)
