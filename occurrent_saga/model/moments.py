"""Instants as whole microseconds since 1970, which no zone or daylight saving can shift."""

from datetime import UTC, datetime, timedelta

MICROSECOND = timedelta(microseconds=1)
FOREVER = 2**62
CENTURY = timedelta(days=36_525)
"""As good as for ever, and within what threads and servers can wait for."""
LONGEST_LOCK_WAIT = timedelta(days=24)
"""SQLite and PostgreSQL count a wait for a lock in milliseconds, in 31 bits."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
EARLIEST = (datetime(1, 1, 1, tzinfo=UTC) - _EPOCH) // MICROSECOND
LATEST = (datetime(9999, 12, 31, 23, 59, 59, 999_999, tzinfo=UTC) - _EPOCH) // MICROSECOND
"""With `EARLIEST`, the range of a datetime."""


def to_micros(moment: datetime) -> int:
    """Microseconds since 1970, which is how the engine and the stores give times."""
    return (moment - _EPOCH) // MICROSECOND


def to_moment(micros: int) -> datetime:
    return _EPOCH + timedelta(0, 0, micros)


def require_zone(moment: datetime, what: str) -> datetime:
    if not isinstance(moment, datetime):
        raise TypeError(f"{what} must be a datetime, not {type(moment).__name__}.")
    if moment.utcoffset() is None:
        raise ValueError(f"{what} has no time zone. Give it one, such as tzinfo=UTC.")
    return moment


def require_duration(duration: timedelta, what: str) -> timedelta:
    if not isinstance(duration, timedelta):
        raise TypeError(f"{what} must be a timedelta, not {type(duration).__name__}.")
    if duration.days < 0:
        raise ValueError(f"{what} is negative. Give zero or more.")
    return duration


def before(now: int, duration: timedelta) -> int:
    """That long ago, or a time before any other if that is too long ago for a store."""
    return max(now - duration // MICROSECOND, -FOREVER)
