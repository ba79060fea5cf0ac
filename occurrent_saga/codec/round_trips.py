"""Skipping the read-back check for values that are sure to pass it.

Dumping already refuses each part that does not fit its annotation. Any other failure depends only
on how types are nested, as long as no user code builds them. That nesting is a value's signature.
Once one value has read back equal, so will every value with the same signature.
"""

from collections.abc import Callable, Container, Hashable, Iterable
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from types import NoneType
from typing import Any
from uuid import UUID

from ..model.types import members
from .dumper import field_of_value
from .names import Names
from .records import is_record

JSON_EXACT = frozenset({str, int, bool, NoneType})
_LEAVES = JSON_EXACT | {float, bytes, UUID, date, timedelta, Decimal}
_TEXT = frozenset({str})
_MAX_PROOFS = 10_000
_MUTABLE = object()
"""In a signature, it marks a record that is not frozen."""


class _Unprovable(Exception):
    pass


def _unprovable(_: object) -> Hashable:
    raise _Unprovable


class RoundTripCache(dict[type, Callable[[Any], Hashable]]):
    """For each class, the function that gives the signature of a value of it."""

    def __init__(self, names: Names, converted: Container[type]) -> None:
        self._names = names
        self._converted = converted
        self._exact = {cls for cls in JSON_EXACT if cls not in converted}
        self.proven: dict[Hashable, bool] = {}
        """For each signature that has read back, whether such a value is immutable throughout."""

    def signature(self, value: Any) -> Hashable | None:
        try:
            return self[type(value)](value)
        except _Unprovable:
            return None

    def prove(self, signature: Hashable) -> None:
        """Note that a value with this signature has read back."""
        if len(self.proven) < _MAX_PROOFS:
            self.proven[signature] = _is_immutable(signature)

    def __missing__(self, cls: Any) -> Callable[[Any], Hashable]:
        sign = self[cls] = _unprovable if cls in self._converted else self._signer(cls)
        return sign

    def _signer(self, cls: Any) -> Callable[[Any], Hashable]:
        def of_items(items: Iterable[Any]) -> Hashable:
            return cls, frozenset([self[type(it)](it) for it in items]) if items else None

        def of_mapping(mapping: dict[Any, Any]) -> Hashable:
            if not mapping:
                return cls, None
            if not _TEXT.issuperset(map(type, mapping)):
                raise _Unprovable
            return of_items(mapping.values())

        if cls in _LEAVES:
            return type
        if cls is tuple or cls is list:
            return of_items
        if cls is dict:
            return of_mapping
        if issubclass(cls, Enum):
            return lambda member: (cls, member._name_)
        if cls is datetime:
            return lambda moment: (cls, str(moment.tzinfo))
        if not (is_record(cls) and (record := self._names.record(cls)).plain):
            return _unprovable
        # Writing has checked the fields whose annotations leave nothing open.
        names = [
            field.name for field in record.fields if not self._exact.issuperset(members(field.form))
        ]

        if not names and record.is_frozen:
            return type
        # It runs as often as the class's dumper does, and is compiled for the same reason.
        parts = [f"signers[type(part := {field_of_value(name)})](part)" for name in names]
        scope = {"cls": cls if record.is_frozen else (cls, _MUTABLE), "signers": self}
        of_fields: Callable[[Any], Hashable] = eval(
            f"lambda value: (cls, {', '.join(parts)})", scope
        )
        return of_fields


def _is_immutable(signature: Any) -> bool:
    if isinstance(signature, tuple | frozenset):
        return all(map(_is_immutable, signature))
    return signature is not list and signature is not dict and signature is not _MUTABLE
