"""Values made from type annotations: ones that can be stored, and that a publisher might send."""

from collections import deque
from collections.abc import Callable, Collection, Mapping, Set
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from inspect import isabstract
from string import ascii_letters, digits
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin
from uuid import UUID

from attrs import define, field
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument
from typing_extensions import is_typeddict

from ...codec.names import Names
from ...codec.records import is_record
from ...model.types import members, subclasses
from ..script import START
from ..values import construct, leaves
from .dice import Dice
from .limits import within

_DEEPEST = 5
_HOUR = timedelta(hours=1)
_STANDARD = "builtins", "collections", "collections.abc"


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

_AS: dict[str, Any] = {
    "AwareDatetime": datetime,
    "JsonValue": str | int | dict[str, str],
    "EmailStr": Literal["a@example.com", "b@example.com"],
    **dict.fromkeys(["AnyUrl", "AnyHttpUrl", "HttpUrl"], Literal["https://example.com/"]),
}
"""What to give for pydantic's own types."""


def usual(cls: Any) -> list[Any]:
    return list(cls) if isinstance(cls, type(Enum)) else USUAL.get(cls, [])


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

        if form in self.strategies:
            return dice.draw(self.strategies[form])
        cls, args = get_origin(form) or form, get_args(form)
        if getattr(cls, "__module__", "").startswith("pydantic") and cls.__name__ in _AS:
            return self.make(_AS[cls.__name__], dice, memory, depth)
        if cls is Annotated:
            notes = () if args[0] in self.strategies else args[1:]
            return within(self.make(args[0], dice, memory, depth), notes, dice)
        if (options := args if cls in (Union, UnionType) else members(form)) != (form,):
            # None comes last, unless it is time to stop a value from growing.
            ranked = sorted(options, key=lambda it: (it is NoneType) != (depth > _DEEPEST))
            form = ranked[0] if depth > _DEEPEST else dice.among(ranked)
            return self.make(form, dice, memory, depth)
        if form in _RANDOM or form in (datetime, date):
            return self._scalar(form, dice, memory)
        if form is NoneType:
            return None
        if form in (Any, object) or isinstance(form, TypeVar):
            return part(str)
        if hasattr(form, "__supertype__"):
            return part(form.__supertype__)
        if cls is Literal or usual(cls):
            return dice.among(args or usual(cls))
        if is_typeddict(cls):
            return {name: part(hint) for name, hint in self._names.hints(cls).items()}
        if cls is tuple and args and args[-1] is not ...:
            return tuple(map(part, args))
        if isinstance(cls, type) and cls.__module__ in _STANDARD:
            if issubclass(cls, Collection) and cls is not bytearray:
                size = 0 if depth > _DEEPEST else dice.among([1, 0, 2, 3])
                return _collection(cls, [*args, Any, Any], size, part)
        elif isinstance(cls, type) and (kinds := self.kinds(cls)):
            return self.record(dice.among(kinds), dice, memory, depth, args)
        return dice.draw(_inferred(form))

    def record(
        self, cls: type, dice: Dice, memory: Memory, depth: int = 0, args: tuple[Any, ...] = ()
    ) -> Any:
        """Of this very class, whatever subclasses it has."""
        if cls in self.strategies:
            return dice.draw(self.strategies[cls])
        if not is_record(cls):
            return dice.draw(_inferred(cls))
        bound = dict(zip(getattr(cls, "__parameters__", ()), args, strict=False))
        declared, values = getattr(cls, "__pydantic_fields__", {}), {}
        for it in self._names.record(cls).fields:
            form = bound.get(it.form, it.form)
            value = self.make(form, dice, memory, depth + 1)
            limited = it.name in declared and form not in self.strategies
            values[it.name] = within(value, [declared[it.name]], dice) if limited else value
        try:
            return construct(cls, values)
        except Exception as error:
            raise Refused(f"{cls.__name__} refused its fields: {error}") from error

    def _scalar(self, cls: type, dice: Dice, memory: Memory) -> Any:
        # Most often a usual value or one that this run has seen. Else a constant, or any at all.
        source = dice.among("uuusssccrr")
        if source == "s" and memory.values.get(cls):
            return dice.among(memory.values[cls])
        if cls in (datetime, date):
            offset = self._scalar(timedelta, dice, memory) * dice.among([1, 1, 1, -1])
            return memory.now + offset if cls is datetime else (memory.now + offset).date()
        if source in "cs" and self.notable.get(cls):
            return dice.among(self.notable[cls])
        return dice.among(USUAL[cls]) if source in "us" else _RANDOM[cls](dice)


def _inferred(form: Any) -> st.SearchStrategy[Any]:
    strategy = st.from_type(form)
    try:
        strategy.validate()
    except InvalidArgument as error:
        raise TypeError(f"No value of {form} could be made. {remedy(form)}") from error
    return strategy


def remedy(form: Any) -> str:
    return f"Say how to make one, with strategies={{{getattr(form, '__name__', form)}: ...}}."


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
