"""Text for the store, and a few phrases that messages share.

In stored text, a subclass of `str`, such as a str enum, stands for its plain value.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from attrs import fields
from msgspec import json

_MOST_LISTED = 30


def plain(name: str) -> str:
    """A subclass of `str` as a plain `str`. Any other value is left for `build` to report."""
    return str.__str__(name) if isinstance(name, str) else name


def is_storable(text: str) -> bool:
    """No name or id holds a NUL or half a surrogate pair, and databases refuse both."""
    return "\0" not in text and text.encode(errors="replace").decode() == text


def id_text(id: object) -> str:
    return plain(id) if isinstance(id, str) else str(id)


class ShortRepr:
    """For an attrs class: its `repr` leaves out the optional fields that are None."""

    __slots__ = ()

    def __repr__(self: Any) -> str:
        values = ((it, getattr(self, it.name)) for it in fields(type(self)))
        shown = (
            f"{it.name}={value!r}"
            for it, value in values
            if it.repr and not (value is None and it.default is None)
        )
        return f"{type(self).__name__}({', '.join(shown)})"


to_json = json.Encoder(enc_hook=str.__str__).encode


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"


def listed(names: Iterable[str], total: int = 0) -> str:
    """The first few, with repeats counted. `total` is their number, if only some are given."""
    groups = [(name, len(list(alike))) for name, alike in groupby(names)]
    shown = groups[:_MOST_LISTED]
    more = (total or sum(times for _, times in groups)) - sum(times for _, times in shown)
    parts = [name if times == 1 else f"{name} ({times:,} times)" for name, times in shown]
    return "; ".join([*parts, f"and {more:,} more"] if more else parts)


def timer_words(name: str, steps: Iterable[str | None], prefix: str = "") -> str:
    """A timer in words, if it is that of one of these steps. Otherwise its name, after `prefix`."""
    owners = (step for step in steps if step and f"{name}:".startswith(f"step:{step}:"))
    if (step := max(owners, key=len, default=None)) is None:
        return prefix + name
    own_name = name.removeprefix(f"step:{step}")[1:]
    return f"timeout {own_name} of step {step}" if own_name else f"timeout of step {step}"


def what_follows(calls: Iterable[str]) -> str:
    """The sentence that tells an operator which calls an action leads to."""
    names = listed(calls)
    return f"If each call succeeds, this follows: {names}." if names else "No call follows."
