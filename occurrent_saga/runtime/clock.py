"""Where a runner gets the time."""

from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Protocol

from ..model.moments import require_zone


class Clock(Protocol):
    def now(self) -> datetime:
        """The present time, with a zone."""


class SystemClock:
    now = staticmethod(partial(datetime.now, UTC))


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
