"""Where a runner gets the time."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from time import time_ns
from typing import Protocol

from ..model.moments import require_zone, to_micros


class Clock(Protocol):
    """Where a runner gets the time: any object with `now()`."""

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
    """A clock for tests, which moves only when told to.

    It keeps UTC, so `advance` is elapsed time, even across a change of daylight saving time. A
    timer that another timer arms runs from the clock's present time. So to play out a chain of
    them, step from one to the next: `while wake := runner.run_pending(): clock.set(wake)`.
    """

    def __init__(self, start: datetime = datetime(2000, 1, 1, tzinfo=UTC)) -> None:
        self.set(start)

    def now(self) -> datetime:
        """The time that it was last moved to."""
        return self._now

    def advance(self, delta: timedelta) -> None:
        """Move it forward. Timers fire at the next `run_pending`."""
        self._now += delta

    def set(self, moment: datetime) -> None:
        """Move it to a moment, which must have a zone."""
        self._now = require_zone(moment, "A clock's time").astimezone(UTC)
