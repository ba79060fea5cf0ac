"""The standard library's value types, each as one JSON scalar."""

from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from msgspec import UNSET, UnsetType

from ..model.moments import MICROSECOND


def _dump_zoned(value: datetime | time) -> str:
    zone = value.tzinfo
    if isinstance(zone, ZoneInfo) and zone.key:
        return f"{value.isoformat()}[{zone.key}]"
    if zone is not None and zone.utcoffset(None) is None:
        raise ValueError(f"its zone is a {type(zone).__name__}; use ZoneInfo or a fixed offset")
    return value.isoformat()


def _load_datetime(text: str) -> datetime:
    moment, _, key = text.removesuffix("]").partition("[")
    value = datetime.fromisoformat(moment)
    if not key:
        return value
    zone = ZoneInfo(key)
    for fold in (0, 1):
        local = value.replace(tzinfo=zone, fold=fold)
        if local.utcoffset() == value.utcoffset():
            return local
    return value.astimezone(zone)  # The zone's rules have changed; the instant has not.


def _load_time(text: str) -> time:
    moment, _, key = text.removesuffix("]").partition("[")
    value = time.fromisoformat(moment)
    return value.replace(tzinfo=ZoneInfo(key)) if key else value


def _dump_timedelta(value: timedelta) -> str:
    seconds, micros = divmod(abs(value // MICROSECOND), 10**6)
    return f"{'-' if value.days < 0 else ''}{seconds}.{micros:06}".rstrip("0").rstrip(".")


def _dump_decimal(value: Decimal) -> str:
    if value.is_nan():
        raise ValueError("it is NaN, which equals nothing; use None")
    return str(value)


def _load_decimal(data: str | int | float) -> Decimal:
    return Decimal(str(data))


SCALARS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    Decimal: (_dump_decimal, _load_decimal),
    Fraction: (str, Fraction),
    UUID: (str, UUID),
    datetime: (_dump_zoned, _load_datetime),
    date: (date.isoformat, date.fromisoformat),
    time: (_dump_zoned, _load_time),
    timedelta: (_dump_timedelta, lambda data: int(Fraction(str(data)) * 10**6) * MICROSECOND),
    bytes: (lambda value: b64encode(value).decode(), lambda data: b64decode(data, validate=True)),
    UnsetType: (lambda _: "$unset", {"$unset": UNSET}.__getitem__),
}
