"""Taking the user's values apart: to compare them, change them and print them as code."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from datetime import UTC, date, time, timedelta
from enum import Enum
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

import attrs
from returns.result import Failure, Success

from ..codec.records import field_infos, is_pydantic, is_record
from ..model.inputs import FailedNoEffect, Timeout
from .moves import To

T = TypeVar("T")
Path: TypeAlias = tuple[str, ...]

_SCALARS = frozenset({str, int, bool, float, bytes, type(None), type})
_CONTAINERS = list, dict, set, deque


@lru_cache(maxsize=1024)
def arguments(cls: Any) -> dict[str, str | None]:
    """A record's fields, each with the constructor's argument for it, if there is one."""
    if attrs.has(cls):
        return {
            attribute.name: attribute.alias if attribute.init else None
            for attribute in attrs.fields(cls)
        }
    if is_pydantic(cls):
        return {
            name: None if info.init is False else _alias(info.validation_alias) or name
            for name, info in field_infos(cls).items()
            if not info.init_var
        }
    if dataclasses.is_dataclass(cls):
        return {field.name: field.name if field.init else None for field in dataclasses.fields(cls)}
    if issubclass(cls, tuple):
        return {name: name for name in cls._fields}
    return {name: name for name in cls.__struct_fields__}


def _alias(alias: Any) -> str | None:
    return next(
        (choice for choice in getattr(alias, "choices", [alias]) if isinstance(choice, str)), None
    )


def fields(value: Any) -> dict[str, Any]:
    """A record's field values by name. Empty for any other value."""
    cls: Any = type(value)
    return {name: getattr(value, name) for name in arguments(cls)} if is_record(cls) else {}


def construct(cls: Any, values: Mapping[str, Any]) -> Any:
    """Build a record through its constructor, so that the class's own validation runs."""
    return cls(**{argument: values[name] for name, argument in arguments(cls).items() if argument})


def leaves(value: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The fields of a record and of the records nested in it."""
    for name, part in fields(value).items():
        if type(part) in _SCALARS or not fields(part):
            yield (*path, name), part
        else:
            yield from leaves(part, (*path, name))


def changed(value: object, changes: Mapping[Path, Any]) -> Any:
    """A copy of a record with new values at the given paths."""
    if not changes or () in changes:
        return changes.get((), value)
    parts = fields(value)
    inner: dict[str, dict[Path, Any]] = {}
    for path, new in changes.items():
        inner.setdefault(path[0], {})[path[1:]] = new
    for name in inner:
        if name in parts:
            parts[name] = changed(parts[name], inner[name])
    return construct(type(value), parts)


def snapshot(value: Any) -> Any:
    """A deep copy for comparing. It is equal for values of equal content, even without `__eq__`."""
    cls: Any = type(value)
    return value if cls in _SCALARS else _snapshot_function(cls)(value)


@lru_cache(maxsize=1024)
def _snapshot_function(cls: Any) -> Callable[[Any], Any]:
    if is_record(cls):
        if not arguments(cls):
            return lambda _: (cls,)
        class_and_fields = attrgetter("__class__", *arguments(cls))

        def of_record(record: object) -> tuple[Any, ...]:
            parts: tuple[Any, ...] = class_and_fields(record)
            for part in parts:
                if type(part) not in _SCALARS:
                    return _snapshots(parts)
            return parts

        return of_record
    if issubclass(cls, Mapping):
        return lambda mapping: {key: snapshot(each) for key, each in mapping.items()}
    if issubclass(cls, Set):
        return frozenset
    if issubclass(cls, Sequence) and not issubclass(cls, str):
        return lambda items: (cls, *_snapshots(items)) if items else (cls,)
    if cls.__eq__ is object.__eq__ and not issubclass(cls, Enum | type):
        return lambda value: (cls, snapshot(getattr(value, "__dict__", None)))
    return lambda value: value


def _snapshots(values: Iterable[Any]) -> tuple[Any, ...]:
    """The `snapshot` of each. A search spends much of its time here, so it saves that call."""
    snapshots = []
    for value in values:
        cls: Any = type(value)
        snapshots.append(value if cls in _SCALARS else _snapshot_function(cls)(value))
    return tuple(snapshots)


def forked(value: T) -> T:
    """A shallow copy of an object, with lists, dicts and sets of its own."""
    fork = object.__new__(type(value))
    for name, part in vars(value).items():
        setattr(fork, name, part.copy() if isinstance(part, _CONTAINERS) else part)
    return fork


def classes_in(value: Any) -> Iterator[type]:
    """The classes that a value's `source` may name."""
    yield value if isinstance(value, type) else type(value)
    parts: Iterable[Any] = fields(value).values()
    if isinstance(value, Success | Failure):
        parts = [value.unwrap() if isinstance(value, Success) else value.failure()]
    elif isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, list | tuple | Set):
        parts = value
    for part in parts:
        yield from classes_in(part)


def source(value: Any) -> str:
    """Python code for a value, which a `repr` often is not."""
    cls: Any = type(value)
    if isinstance(value, Enum):
        named = value.name in cls.__members__
        return f"{cls.__name__}.{value.name}" if named else f"{cls.__name__}({value.value!r})"
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, FailedNoEffect):
        return repr(value)
    if isinstance(value, To):
        _, *address = fields(value).items()
        keywords = "".join(f", {name}={it!r}" for name, it in address if it is not None)
        return f"To({source(value.input)}{keywords})"
    if is_record(cls):
        shown = {name: arg for name, arg in arguments(cls).items() if arg}
        if isinstance(value, Timeout) and value.key is None:
            del shown["key"]
        given = (f"{arg}={source(getattr(value, name))}" for name, arg in shown.items())
        return f"{cls.__name__}({', '.join(given)})"
    if isinstance(value, Success):
        return f"Success({source(value.unwrap())})"
    if isinstance(value, Failure):
        return f"Failure({source(value.failure())})"
    if isinstance(value, date | time | timedelta):
        return repr(value).replace(repr(UTC), "UTC").replace("datetime.", "")
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{source(key)}: {source(item)}' for key, item in value.items())}}}"
    if cls in (list, tuple, set, frozenset) and value:
        items = ", ".join(map(source, value)) + "," * (cls is tuple and len(value) == 1)
        return {list: "[%s]", tuple: "(%s)", set: "{%s}", frozenset: "frozenset({%s})"}[cls] % items
    return repr(value)
