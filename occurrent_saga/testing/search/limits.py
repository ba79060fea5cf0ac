"""Keeping to the limits that pydantic declares for a field. Chance alone seldom meets a few."""

import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from hypothesis import strategies as st

from .dice import Dice

_NAMES = "ge", "gt", "le", "lt", "min_length", "max_length", "pattern"


def within(value: Any, notes: Iterable[object], dice: Dice) -> Any:
    """The value, or one like it that an `Annotated` type with these notes allows."""
    limits = {
        name: limit
        for note in notes
        for each in getattr(note, "metadata", [note])
        for name in _NAMES
        if (limit := getattr(each, name, None)) is not None
    }
    with suppress(re.error):  # pydantic's patterns are Rust's, and Python cannot read them all.
        if type(value) is str and not re.search(limits.get("pattern", ""), value):
            value = dice.draw(st.from_regex(limits["pattern"], fullmatch=True))
    if type(value) in (str, bytes, list, tuple):
        least = limits.get("min_length", 0)
        longer = value if len(value) >= least else (value * least)[:least]
        return longer[: limits.get("max_length")]
    return _number(value, limits, dice) if type(value) in (int, float, Decimal) else value


def _number(value: Any, limits: dict[str, Any], dice: Dice) -> Any:
    """One that is out of range gives way to an end of the range, where faults tend to lie."""
    cls = type(value)
    step = cls("1" if cls is int else "0.01")
    inward = {"ge": 0, "gt": step, "le": 0, "lt": -step}
    ends = {it: cls(Decimal(str(limits[it]))) + inward[it] for it in inward if it in limits}
    if all(value >= end if name in ("ge", "gt") else value <= end for name, end in ends.items()):
        return value
    return dice.among(list(ends.values()))
