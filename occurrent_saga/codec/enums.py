"""Noticing that an enum's stored values have changed their meaning.

A member is stored by its value, and `auto()` numbers members by their position. So each release
records its enums' values in the store, and the next is compared with them.
"""

import ast
from enum import Enum, Flag
from inspect import getsource
from itertools import pairwise
from textwrap import dedent
from typing import TypeAlias

Values: TypeAlias = dict[str, int | str]
"""The value of each member, by its name."""


def values_of(cls: type[Enum]) -> Values:
    """The members' values that are ints or strings. Aliases and combined flags are left out."""
    return {
        name: member.value
        for name, member in cls.__members__.items()
        if type(member.value) in (int, str)
        and member.name == name
        and not (isinstance(member, Flag) and member.value.bit_count() != 1)
    }


def misreading(cls: type[Enum], recorded: Values) -> tuple[str, str] | None:
    """The cause and the remedy, if a value stored as one member would be read as another.

    A member may be renamed, where its value is written out and so cannot have shifted.
    """
    current = values_of(cls)
    names = {value: name for name, value in current.items()}
    for old, value in recorded.items():
        new = names.get(value)
        if new is None or cls.__members__.get(old) is cls[new]:
            continue
        if old in cls.__members__ or new in recorded or is_numbered_by_position(cls):
            written = ", ".join(f"{name} = {it!r}" for name, it in recorded.items())
            return (
                f"{cls.__name__}.{old} was stored as {value!r}, which would now be read as {new}.",
                f"Write out the values that were stored ({written}), and give new members others",
            )
    return None


def resembles(cls: type[Enum], recorded: Values) -> bool:
    """Whether an enum has most of the members of a recorded one, and so may be it, renamed."""
    return 2 * len(recorded.keys() & cls.__members__.keys()) > len(recorded)


def is_numbered_by_position(cls: type[Enum]) -> bool:
    """Whether an enum's numbers may come from `auto()`.

    A class does not record that, so this reads its source, or else checks for consecutive numbers.
    """
    numbers = [value for value in values_of(cls).values() if isinstance(value, int)]
    if not numbers:
        return False
    # An enum's own __new__ may count its members, whatever is assigned to them.
    if not hasattr(cls, "__new_member__") and (assigned := _assignments(cls)):
        return any(isinstance(node, ast.Call) for value in assigned for node in ast.walk(value))
    if issubclass(cls, Flag):
        numbers = [number.bit_length() for number in numbers]
    return all(later == earlier + 1 for earlier, later in pairwise(numbers))


def _assignments(cls: type) -> list[ast.expr]:
    """What a class's body assigns, if its source can be read."""
    try:
        definition = ast.parse(dedent(getsource(cls))).body[0]
    except (OSError, TypeError, SyntaxError):
        return []
    lines = definition.body if isinstance(definition, ast.ClassDef) else []
    return [line.value for line in lines if isinstance(line, ast.Assign)]
