"""Formatting stored JSON data for display. Every result has its hidden fields masked."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from enum import Enum
from functools import cache, partial
from operator import attrgetter
from types import NoneType
from typing import Any

import attrs
from attrs import frozen
from msgspec import Struct, structs

from ..codec import MASK_TEXT
from ..codec.round_trips import JSON_EXACT
from ..model.effects import Issue
from ..model.storage import stored_name
from .formatting import clipped


class _Unquoted(str):
    """Text of our own, which is shown without quotes."""


MASK = _Unquoted(MASK_TEXT)
_ABSENT = object()
_literal = json.JSONEncoder(ensure_ascii=False).encode
_LONGEST = 2000
_RESERVED_KEYS = ("$type", "$hide", "$v", "$unset", "$class")


def masked(data: Any) -> Any:
    """JSON data without the values of `repr=False` fields. Also takes the reader's own views.

    The values of a command's own headers are masked too, as they often hold credentials.
    """
    return _masker(data.__class__)(data)


@cache
def _masker(cls: Any) -> Callable[[Any], Any]:
    """The function that masks values of a class. It is cached, to keep a long list quick."""
    for bases, masker in _MASKERS:
        if issubclass(cls, bases):
            return masker
    names = [field.name for field in attrs.fields(cls)]
    keys = "$type", *names
    tag = stored_name(cls)
    read = attrgetter(*names) if len(names) > 1 else partial(attrs.astuple, recurse=False)

    def masked_view(view: Any) -> dict[str, Any]:
        if cls is Issue and view.headers:
            view = attrs.evolve(view, headers=dict.fromkeys(view.headers, MASK))
        return _masked_items(zip(keys, (tag, *read(view)), strict=True))

    return masked_view


def _masked_mapping(data: Mapping[Any, Any]) -> dict[Any, Any]:
    if not data:
        return {}
    shown = _masked_items(data.items())
    if isinstance(hidden := data.get("$hide"), list | tuple):  # A lane may have this name too.
        shown.update({name: MASK for name in shown if name in hidden})
    return shown


def _masked_items(items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    return {key: it if type(it) in JSON_EXACT else _masker(it.__class__)(it) for key, it in items}


_MASKERS: list[tuple[Any, Callable[[Any], Any]]] = [
    (NoneType | str | int | float, lambda data: data),
    (datetime, datetime.isoformat),
    (list | tuple, lambda data: [*map(masked, data)] if data else []),
    (Mapping, _masked_mapping),
    (timedelta, timedelta.total_seconds),
    (Enum, attrgetter("_value_")),
    (Struct, lambda data: masked(structs.asdict(data))),
]


def type_of(data: Any) -> str:
    """The stored name of a record, or "" for any other value."""
    return str(data.get("$type", "")) if isinstance(data, dict) and "$value" not in data else ""


def name_of(data: Any) -> str:
    return type_of(data).removeprefix("saga.")


def inline(data: Any) -> str:
    """A value on one line, much as Python would write it."""
    return clipped(_inline(masked(data)), _LONGEST)


def _inline(data: Any) -> str:
    match data:
        case {"$type": "dict", "$value": list(pairs)}:
            return f"{{{', '.join(f'{_inline(k)}: {_inline(it)}' for k, it in pairs)}}}"
        case {"$type": str(name), "$value": value}:
            return f"{name.removeprefix('saga.')}({_inline(value)})"
        case {"$type": _}:
            return f"{name_of(data)}({', '.join(f'{k}={_inline(it)}' for k, it in _fields(data))})"
        case dict():
            return _inline({"$type": "dict", "$value": list(data.items())})
        case list():
            return f"[{', '.join(map(_inline, data))}]"
    return data if isinstance(data, _Unquoted) else _literal(data)


def _fields(data: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in data.items() if name not in _RESERVED_KEYS)


def _leaves(path: str, data: Any) -> Iterator[tuple[str, Any]]:
    """Flatten a value into (path, value) pairs. The items of a list are not flattened further."""
    if isinstance(data, dict) and "$value" not in data and (type_of(data) or data):
        if type_of(data) and not type_of(data).startswith("saga."):
            yield path or "type", _Unquoted(type_of(data))
        for name, value in _fields(data):
            hidden = name in data.get("$hide", ())
            yield from _leaves(f"{path}.{name}" if path else name, MASK if hidden else value)
    elif isinstance(data, list) and data:
        yield from ((f"{path}[{at}]", item) for at, item in enumerate(data))
    elif path or data is not None:
        yield path or "value", data


@frozen(repr=False)
class Change:
    """One path of a state, before and after. It is formatted lazily, as a state can be large."""

    path: str
    _before: Any
    _after: Any

    @property
    def changed(self) -> bool:
        return bool(self._before != self._after)

    @property
    def before(self) -> str | None:
        """The old value as text, or None if the path did not exist."""
        return None if self._before is _ABSENT else inline(self._before)

    @property
    def after(self) -> str | None:
        return None if self._after is _ABSENT else inline(self._after)


def compare(before: Any, after: Any) -> list[Change]:
    old = dict(_leaves("", before))
    new = dict(_leaves("", after))
    return [Change(path, old.get(path, _ABSENT), new.get(path, _ABSENT)) for path in new | old]


def leaves(data: Any) -> list[Change]:
    return compare(None, data)
