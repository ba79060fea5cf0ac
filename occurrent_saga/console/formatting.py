"""Formatting text, times and durations for people, and parsing durations."""

import re
from datetime import UTC, datetime, timedelta

from ..model.errors import SagaError
from ..model.text import counted as counted

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d{1,6}(?:\.\d+)?) *(d(?:ays?)?|h(?:ours?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) *"


class RequestError(SagaError):
    """What someone asked for cannot be done. The message says why."""


def visible(text: str) -> str:
    """Escape the characters that could break a line, control a terminal or reorder text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def sentence(text: str) -> str:
    """With a capital first. Unlike `str.capitalize`, it leaves names as they are."""
    return text[:1].upper() + text[1:]


def stamp(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S}"


def span(delta: timedelta) -> str:
    """A length of time in its two largest units, such as `2h 5m`."""
    left = abs(delta.total_seconds())
    if left < 1:
        return f"{left * 1000:.0f}ms"
    parts: list[str] = []
    for unit, seconds in _UNITS.items():
        number, left = divmod(left, seconds)
        if number or parts:
            parts.append(f"{number:.0f}{unit}" if number else "")
    return " ".join(parts[:2]).strip()


def is_now(moment: datetime, now: datetime) -> bool:
    return abs(moment - now) < timedelta(seconds=1)


def relative(moment: datetime, now: datetime) -> str:
    if is_now(moment, now):
        return "just now"
    return f"in {span(moment - now)}" if moment > now else f"{span(now - moment)} ago"


def duration(text: str) -> timedelta:
    """The reverse of `span`. A bare number is refused, as its unit would be a guess."""
    spelled = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART}){{1,4}}", spelled):
        raise RequestError(f"{text!r} is not a duration. Write it like 90s, 30m, 1h30m or 7d.")
    parts = re.findall(_PART, spelled)
    return timedelta(seconds=sum(float(number) * _UNITS[unit[0]] for number, unit in parts))
