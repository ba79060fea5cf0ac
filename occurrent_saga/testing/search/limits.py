"""Fitting generated values to pydantic's field constraints, which random values seldom meet."""

import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from hypothesis import strategies as st

from .choices import ChoiceSource

_NAMES = "ge", "gt", "le", "lt", "min_length", "max_length", "pattern"


def within(value: Any, notes: Iterable[object], choices: ChoiceSource) -> Any:
    """The value, adjusted if need be to meet the constraints in `Annotated` metadata."""
    limits = {
        name: limit
        for note in notes
        for constraint in getattr(note, "metadata", [note])
        for name in _NAMES
        if (limit := getattr(constraint, name, None)) is not None
    }
    with suppress(re.error):  # pydantic's patterns are Rust's, and Python cannot read them all.
        if type(value) is str and not re.search(limits.get("pattern", ""), value):
            value = choices.draw(st.from_regex(limits["pattern"], fullmatch=True))
    if type(value) in (str, bytes, list, tuple):
        least = limits.get("min_length", 0)
        longer = value if len(value) >= least else (value * least)[:least]
        return longer[: limits.get("max_length")]
    return _number(value, limits, choices) if type(value) in (int, float, Decimal) else value


def _number(value: Any, limits: dict[str, Any], choices: ChoiceSource) -> Any:
    """Replace a number that is out of range with one of the bounds, where faults tend to lie."""
    cls = type(value)
    step = cls("1" if cls is int else "0.01")
    inward = {"ge": 0, "gt": step, "le": 0, "lt": -step}
    ends = {
        bound: cls(Decimal(str(limits[bound]))) + inward[bound]
        for bound in inward
        if bound in limits
    }
    if all(value >= end if name in ("ge", "gt") else value <= end for name, end in ends.items()):
        return value
    return choices.among(list(ends.values()))
