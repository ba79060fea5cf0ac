"""Values made from type annotations: ones that can be stored, and that a publisher might send."""

from collections import deque
from collections.abc import Callable, Collection, Mapping, Set
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from inspect import isabstract
from string import ascii_letters, digits
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin
from uuid import UUID

from attrs import define, field
from hypothesis import strategies as st
from typing_extensions import is_typeddict

from ...model.types import members, subclasses
from ...stores.codec.names import Names
from ...stores.codec.records import is_record
from ..script import START
from ..values import construct, leaves
from .dice import Dice

_DEEPEST = 5
_HOUR = timedelta(hours=1)


@define
class Memory:
    """What a run has seen. A value that comes again is what makes two events match."""

    now: datetime = START
    values: dict[type, list[Any]] = field(factory=dict)

    def note(self, record: object) -> None:
        for _, leaf in leaves(record):
            for value in leaf if type(leaf) in (list, tuple) else [leaf]:
                known = self.values.setdefault(type(value), [])
                if value != "" and value not in known:
                    known.append(value)


class Refused(Exception):
    """A constructor did not accept what was made up for it."""


def _number(dice: Dice) -> int:
    return dice.below(10 ** dice.among([1, 2, 2, 2, 3, 4, 5, 6])) * dice.among([1, 1, 1, 1, -1])


def _text(dice: Dice) -> str:
    letters = f"{ascii_letters}{digits} -_/:\u00e9"
    return "x" + "".join(dice.among(letters) for _ in range(dice.below(6)))


_RANDOM: dict[type, Callable[[Dice], Any]] = {
    str: _text,
    int: _number,
    float: lambda dice: _number(dice) / 100,
    Decimal: lambda dice: Decimal(_number(dice)).scaleb(-2),
    bytes: lambda dice: _text(dice).encode(),
    UUID: lambda dice: UUID(int=dice.below(2**32), version=4),
    timedelta: lambda dice: timedelta(seconds=abs(_number(dice))),
    time: lambda dice: time(dice.below(24), dice.below(60)),
}
_NUMBERS = [1, 2, 0, 3, 5, 10, 100, -1]
USUAL: dict[type, list[Any]] = {
    bool: [False, True],
    str: ["a", "b", "c"],
    int: _NUMBERS,
    float: list(map(float, _NUMBERS)),
    Decimal: list(map(Decimal, _NUMBERS)),
    bytes: [b"a", b"b"],
    UUID: [UUID(int=number, version=4) for number in (1, 2, 3)],
    timedelta: [_HOUR, timedelta(0), _HOUR / 60, _HOUR * 24, _HOUR * 24 * 30],
    time: [time(12), time(0)],
}
"""The simplest comes first."""


class Maker:
    def __init__(
        self, strategies: Mapping[Any, st.SearchStrategy[Any]], names: Names, literals: list[Any]
    ) -> None:
        self.strategies, self._names, self.notable = strategies, names, _notable(literals)

    def kinds(self, cls: type) -> list[type]:
        """The classes whose objects stand for `cls`. One with subclasses is taken as abstract."""
        if cls in self.strategies:
            return [cls]
        below = [kind for each in subclasses(cls) for kind in self.kinds(each)]
        return below or [cls] * (is_record(cls) and not isabstract(cls))

    def make(self, form: Any, dice: Dice, memory: Memory, depth: int = 0) -> Any:
        def part(form: Any) -> Any:
            return self.make(form, dice, memory, depth + 1)

        options = sorted(members(form), key=lambda it: (it is NoneType) != (depth > _DEEPEST))
        if form not in self.strategies:
            form = dice.among(options[: 1 if depth > _DEEPEST else None])
        if form in self.strategies:
            return dice.draw(self.strategies[form])
        cls, args = get_origin(form) or form, get_args(form)
        if form in _RANDOM or form in (datetime, date):
            return self._scalar(form, dice, memory)
        if form is NoneType:
            return None
        if form in (Any, object) or isinstance(form, TypeVar):
            return part(str)
        if hasattr(form, "__supertype__"):
            return part(form.__supertype__)
        if form is bool or cls is Literal or (isinstance(cls, type) and issubclass(cls, Enum)):
            return dice.among([False, True] if form is bool else args or list(cls))
        if is_typeddict(cls):
            return {name: part(hint) for name, hint in self._names.hints(cls).items()}
        if cls is tuple and args and args[-1] is not ...:
            return tuple(map(part, args))
        if isinstance(cls, type) and cls.__module__ in (
            "builtins",
            "collections",
            "collections.abc",
        ):
            if issubclass(cls, Collection) and cls is not bytearray:
                size = 0 if depth > _DEEPEST else dice.among([1, 0, 2, 3])
                return _collection(cls, [*args, Any, Any], size, part)
        elif isinstance(cls, type) and (kinds := self.kinds(cls)):
            return self.record(dice.among(kinds), dice, memory, depth, args)
        return dice.draw(st.from_type(form))

    def record(
        self, cls: type, dice: Dice, memory: Memory, depth: int = 0, args: tuple[Any, ...] = ()
    ) -> Any:
        """Of this very class, whatever subclasses it has."""
        if cls in self.strategies:
            return dice.draw(self.strategies[cls])
        if not is_record(cls):
            return dice.draw(st.from_type(cls))
        bound = dict(zip(getattr(cls, "__parameters__", ()), args, strict=False))
        values = {
            it.name: self.make(bound.get(it.form, it.form), dice, memory, depth + 1)
            for it in self._names.record(cls).fields
        }
        try:
            return construct(cls, values)
        except Exception as error:
            raise Refused(f"{cls.__name__} refused its fields: {error}") from error

    def _scalar(self, cls: type, dice: Dice, memory: Memory) -> Any:
        # Most often a usual value or one that this run has seen. Else a constant, or any at all.
        source = dice.among("uuusssccrr")
        if source == "s" and cls in memory.values and memory.values[cls]:
            return dice.among(memory.values[cls])
        if cls in (datetime, date):
            offset = self._scalar(timedelta, dice, memory) * dice.among([1, 1, 1, -1])
            return memory.now + offset if cls is datetime else (memory.now + offset).date()
        if source in "cs" and self.notable.get(cls):
            return dice.among(self.notable[cls])
        return dice.among(USUAL[cls]) if source in "us" else _RANDOM[cls](dice)


def _collection(cls: Any, args: list[Any], size: int, part: Callable[[Any], Any]) -> Any:
    if issubclass(cls, Mapping):
        return {part(args[0]): part(args[1]) for _ in range(size)}
    concrete = cls if cls in (list, set, deque) else frozenset if issubclass(cls, Set) else tuple
    return concrete(part(args[0]) for _ in range(size))


def _notable(literals: list[Any]) -> dict[type, list[Any]]:
    """The constants by type. A number brings its neighbours, for either side of a comparison."""
    numbers: dict[Decimal, None] = {}
    for each in literals:
        with suppress(ArithmeticError):
            if (number := Decimal(str(each))).is_finite() and abs(number) < 2**53:
                numbers |= dict.fromkeys([number, number + 1, number - 1])
    texts = [it for it in literals if type(it) is str and 0 < len(it) <= 40 and it.isprintable()]
    spans = [it for it in literals if type(it) is timedelta and 0 <= it.days < 10_000]
    return {
        str: texts,
        int: list(dict.fromkeys(map(int, numbers))),
        float: list(map(float, numbers)),
        Decimal: list(numbers),
        timedelta: [span + timedelta(seconds=more) for span in spans for more in (0, 1)],
    }
