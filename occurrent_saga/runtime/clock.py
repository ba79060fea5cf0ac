"""Where a runner gets the time."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from time import time_ns
from typing import Protocol

from ..model.moments import require_zone, to_micros


class Clock(Protocol):
    def now(self) -> datetime:
        """The present time, with a zone."""


class SystemClock:
    now = staticmethod(partial(datetime.now, UTC))


def microsecond_clock(clock: Clock) -> Callable[[], int]:
    """A function that gives the clock's time in microseconds since 1970."""
    if type(clock) is SystemClock:
        return lambda: time_ns() // 1000
    return lambda: to_micros(clock.now())


class ManualClock:
    """Moves only when told to. It keeps UTC, so `advance` is elapsed time across a clock change."""

    def __init__(self, start: datetime = datetime(2000, 1, 1, tzinfo=UTC)) -> None:
        self.set(start)

    def now(self) -> datetime:
        return self._now

    def advance(self, delta: timedelta) -> None:
        self._now += delta

    def set(self, moment: datetime) -> None:
        self._now = require_zone(moment, "A clock's time").astimezone(UTC)
