"""Knowing that a value reads back equal, without reading it back.

Writing already refuses each part that does not fit its annotation. What else can go wrong depends
only on how types are nested, as long as no code of the user's builds them. So a value is sure to
read back if another with the same nesting of types once did.
"""

from collections.abc import Callable, Container, Hashable
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from operator import attrgetter
from types import NoneType
from typing import Any
from uuid import UUID

from msgspec import json

from ...model.types import members
from .names import Names
from .records import is_record

JSON_EXACT = frozenset({str, int, bool, NoneType})
_LEAVES = JSON_EXACT | {float, bytes, UUID, date, timedelta}
_TEXT = frozenset({str})
_MOST_PROOFS = 10_000


class _Unprovable(Exception):
    pass


class Shortcuts:
    def __init__(self, names: Names, converted: Container[type]) -> None:
        self._names, self._converted = names, converted
        self._leaves = frozenset(cls for cls in _LEAVES if cls not in converted)
        self._getters: dict[type, Callable[[Any], tuple[Any, ...]]] = {}
        self.proven: dict[Hashable, bool] = {}
        """For each signature that has read back, whether such a value is immutable throughout."""
        self.flat: dict[type, Callable[[Any], bytes | None]] = {}
        """Writers for frozen records of strings, ints and bools. None means "take the long way"."""

    def signature(self, value: Any) -> Hashable | None:
        try:
            signature: Hashable = self._signature(value)
        except _Unprovable:
            return None
        return signature

    def _signature(self, value: Any) -> Any:
        cls: Any = value.__class__
        leaves = self._leaves
        if get := self._getters.get(cls):
            parts = [cls]
            for part in get(value):
                kind = type(part)
                parts.append(kind if kind in leaves else self._signature(part))
            return tuple(parts)
        if cls in leaves:
            return cls
        if cls in self._converted:
            raise _Unprovable
        if cls is tuple or cls is list:
            return cls, frozenset(map(self._signature, value)) if value else None
        if cls is dict and _TEXT.issuperset(map(type, value)):
            return cls, frozenset(map(self._signature, value.values())) if value else None
        if isinstance(value, Enum):
            return cls, value._name_
        if cls is Decimal and value.is_finite():
            return cls
        if cls is datetime:
            return cls, str(value.tzinfo)
        if is_record(cls) and (record := self._names.record(cls)).plain:
            self._getters[cls] = _getter([field.name for field in record.fields])
            return self._signature(value)
        raise _Unprovable

    def prove(self, value: Any, signature: Hashable) -> None:
        """Note that this value has read back."""
        if len(self.proven) < _MOST_PROOFS:
            self.proven[signature] = _is_immutable(signature)
        cls = type(value)
        if cls in self._getters and cls not in self.flat:
            record = self._names.record(cls)
            options = [set(members(field.form)) for field in record.fields]
            if all(each <= JSON_EXACT & self._leaves for each in options):
                self.flat[cls] = _flat_writer(cls, self._names, options)


def _flat_writer(cls: type, known: Names, options: list[set[Any]]) -> Callable[[Any], Any]:
    """Compiled for its class, as attrs compiles an `__init__`: it runs three times an event."""
    names = [field.name for field in known.record(cls).fields]
    items = [f"{key!r}: {it!r}" for key, it in known.heading(cls).items()]
    items += [f"{name!r}: f{at}" for at, name in enumerate(names)]
    tests = [f"type(f{at} := value.{name}) in types[{at}]" for at, name in enumerate(names)]
    tests += [
        f"(type(f{at}) is not int or {-(2**63)} <= f{at} < {2**64})"
        for at, it in enumerate(options)
        if int in it
    ]
    tests.append(f"len(vars(value)) <= {len(names)}" if cls.__dictoffset__ else "True")
    source = f"lambda value: dumps({{{', '.join(items)}}}) if {' and '.join(tests)} else None"
    writer: Callable[[Any], Any] = eval(source, {"dumps": json.encode, "types": options})
    return writer


def _getter(names: list[str]) -> Callable[[Any], tuple[Any, ...]]:
    if len(names) > 1:
        return attrgetter(*names)
    return (lambda value: (getattr(value, names[0]),)) if names else lambda _: ()


def _is_immutable(signature: Any) -> bool:
    if isinstance(signature, tuple | frozenset):
        return all(map(_is_immutable, signature))
    return signature is not list and signature is not dict
