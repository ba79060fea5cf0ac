"""Generating realistic, storable values from type annotations."""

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
from .choices import ChoiceSource
from .limits import within

_MAX_DEPTH = 5
_SMALL_SIZES = 1, 0, 2, 3
_LARGE_SIZES = 4, 5, 6, 8
_LARGEST_SIZE = 26
_SOURCES = ("common",) * 3 + ("seen",) * 3 + ("constant",) * 2 + ("random",) * 2
"""Where a scalar comes from, each as often as it is listed."""
_HOUR = timedelta(hours=1)
_STANDARD = "builtins", "collections", "collections.abc"


@define
class SeenValues:
    """The values that a run has seen. Reusing them makes events refer to the same things."""

    now: datetime = START
    values: dict[type, list[Any]] = field(factory=dict)

    def note(self, record: object) -> None:
        for _, leaf in leaves(record):
            for value in leaf if type(leaf) in (list, tuple) else [leaf]:
                known = self.values.setdefault(type(value), [])
                if value != "" and value not in known:
                    known.append(value)


class Refused(Exception):
    """A constructor rejected the generated values."""


def _number(choices: ChoiceSource) -> int:
    return choices.below(10 ** choices.among([1, 2, 2, 2, 3, 4, 5, 6])) * choices.among(
        [1, 1, 1, 1, -1]
    )


def _text(choices: ChoiceSource) -> str:
    letters = f"{ascii_letters}{digits} -_/:\u00e9"
    return "x" + "".join(choices.among(letters) for _ in range(choices.below(6)))


_RANDOM: dict[type, Callable[[ChoiceSource], Any]] = {
    str: _text,
    int: _number,
    float: lambda choices: _number(choices) / 100,
    Decimal: lambda choices: Decimal(_number(choices)).scaleb(-2),
    bytes: lambda choices: _text(choices).encode(),
    UUID: lambda choices: UUID(int=choices.below(2**32), version=4),
    timedelta: lambda choices: timedelta(seconds=abs(_number(choices))),
    time: lambda choices: time(choices.below(24), choices.below(60)),
}
_SCALARS = {*_RANDOM, datetime, date}
_NUMBERS = [1, 2, 0, 3, 5, 10, 100, -1]
COMMON_VALUES: dict[type, list[Any]] = {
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
"""The values to try most often for each type, the simplest first."""

_PYDANTIC_FORMS: dict[str, Any] = {
    "AwareDatetime": datetime,
    "JsonValue": str | int | dict[str, str],
    "EmailStr": Literal["a@example.com", "b@example.com"],
    **dict.fromkeys(["AnyUrl", "AnyHttpUrl", "HttpUrl"], Literal["https://example.com/"]),
}
"""The annotation to generate from, for each of pydantic's own types."""


def common_values(cls: Any) -> list[Any]:
    return list(cls) if isinstance(cls, type(Enum)) else COMMON_VALUES.get(cls, [])


class ValueGenerator:
    def __init__(
        self, strategies: Mapping[Any, st.SearchStrategy[Any]], names: Names, literals: list[Any]
    ) -> None:
        self.strategies = strategies
        self._names = names
        self.constants = _constants_by_type(literals)

    def kinds(self, cls: type) -> list[type]:
        """The classes whose objects stand for `cls`. One with subclasses is taken as abstract."""
        if cls in self.strategies:
            return [cls]
        below = [kind for subclass in subclasses(cls) for kind in self.kinds(subclass)]
        return below or [cls] * (is_record(cls) and not isabstract(cls))

    def make(self, form: Any, choices: ChoiceSource, seen: SeenValues, depth: int = 0) -> Any:
        if form in self.strategies:
            return choices.draw(self.strategies[form])
        if form in _SCALARS:
            return self._scalar(form, choices, seen)

        def part(form: Any) -> Any:
            return self.make(form, choices, seen, depth + 1)

        cls = get_origin(form) or form
        args = get_args(form)
        if (
            getattr(cls, "__module__", "").startswith("pydantic")
            and cls.__name__ in _PYDANTIC_FORMS
        ):
            return self.make(_PYDANTIC_FORMS[cls.__name__], choices, seen, depth)
        if cls is Annotated:
            notes = () if args[0] in self.strategies else args[1:]
            return within(self.make(args[0], choices, seen, depth), notes, choices)
        if (options := args if cls in (Union, UnionType) else members(form)) != (form,):
            # None comes last, unless it is time to stop a value from growing.
            ranked = sorted(
                options, key=lambda option: (option is NoneType) != (depth > _MAX_DEPTH)
            )
            form = ranked[0] if depth > _MAX_DEPTH else choices.among(ranked)
            return self.make(form, choices, seen, depth)
        if form is NoneType:
            return None
        if form in (Any, object) or isinstance(form, TypeVar):
            return part(str)
        if hasattr(form, "__supertype__"):
            return part(form.__supertype__)
        if cls is Literal or common_values(cls):
            return choices.among(args or common_values(cls))
        if is_typeddict(cls):
            return {name: part(hint) for name, hint in self._names.hints(cls).items()}
        if cls is tuple and args and args[-1] is not ...:
            return tuple(map(part, args))
        if isinstance(cls, type) and cls.__module__ in _STANDARD:
            if issubclass(cls, Collection) and cls is not bytearray:
                return _collection(cls, [*args, Any, Any], self._size(choices, depth), part)
        elif isinstance(cls, type) and (kinds := self.kinds(cls)):
            return self.record(choices.among(kinds), choices, seen, depth, args)
        return choices.draw(_inferred(form))

    def record(
        self,
        cls: type,
        choices: ChoiceSource,
        seen: SeenValues,
        depth: int = 0,
        args: tuple[Any, ...] = (),
    ) -> Any:
        """Generate a value of exactly this class, even if it has subclasses."""
        if cls in self.strategies:
            return choices.draw(self.strategies[cls])
        if not is_record(cls):
            return choices.draw(_inferred(cls))
        bound = dict(zip(getattr(cls, "__parameters__", ()), args, strict=False)) if args else {}
        declared = getattr(cls, "__pydantic_fields__", {})
        values = {}
        for declared_field in self._names.record(cls).fields:
            form = bound.get(declared_field.form, declared_field.form)
            value = self.make(form, choices, seen, depth + 1)
            limited = declared_field.name in declared and form not in self.strategies
            values[declared_field.name] = (
                within(value, [declared[declared_field.name]], choices) if limited else value
            )
        try:
            return construct(cls, values)
        except Exception as error:
            raise Refused(f"{cls.__name__} refused its fields: {error}") from error

    def _size(self, choices: ChoiceSource, depth: int) -> int:
        """Mostly small. A large one may be at a limit that the saga's code has as a constant."""
        if depth > _MAX_DEPTH:
            return 0
        if (size := choices.among([*_SMALL_SIZES * 3, None])) is not None:
            return size
        limits = (it for it in self.constants[int] if max(_SMALL_SIZES) < it <= _LARGEST_SIZE)
        return choices.among([*_LARGE_SIZES, *limits])

    def _scalar(self, cls: type, choices: ChoiceSource, seen: SeenValues) -> Any:
        source = choices.among(_SOURCES)
        if source == "seen" and seen.values.get(cls):
            return choices.among(seen.values[cls])
        if cls in (datetime, date):
            offset = self._scalar(timedelta, choices, seen) * choices.among([1, 1, 1, -1])
            return seen.now + offset if cls is datetime else (seen.now + offset).date()
        if source in ("constant", "seen") and self.constants.get(cls):
            return choices.among(self.constants[cls])
        return (
            choices.among(COMMON_VALUES[cls])
            if source in ("common", "seen")
            else _RANDOM[cls](choices)
        )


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


def _constants_by_type(literals: list[Any]) -> dict[type, list[Any]]:
    """A saga's constants by type. Each number comes with its neighbours, to test `<` and `>`."""
    numbers: dict[Decimal, None] = {}
    for literal in literals:
        with suppress(ArithmeticError):
            if (number := Decimal(str(literal))).is_finite() and abs(number) < 2**53:
                numbers |= dict.fromkeys([number, number + 1, number - 1])
    texts = [
        text
        for text in literals
        if type(text) is str and 0 < len(text) <= 40 and text.isprintable()
    ]
    spans = [span for span in literals if type(span) is timedelta and 0 <= span.days < 10_000]
    return {
        str: texts,
        int: list(dict.fromkeys(map(int, numbers))),
        float: list(map(float, numbers)),
        Decimal: list(numbers),
        timedelta: [span + timedelta(seconds=more) for span in spans for more in (0, 1)],
    }
