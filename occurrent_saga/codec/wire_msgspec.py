"""The options and constraints of msgspec, on the wire.

msgspec cannot be given a whole struct: it refuses annotations that can be stored, such as a union
of untagged structs, and has no hook for a conversion of a type that it knows.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_args

from msgspec import NODEFAULT, UNSET, Meta, ValidationError, convert

from ..model.storage import schema_of
from .evolution import Data, fields_of
from .pairs import ConversionError


class StructRules:
    """What a struct's configuration asks for, beside the names of its keys."""

    def __init__(self, cls: Any) -> None:
        self._config = cls.__struct_config__
        self._version = schema_of(cls).version
        self._keys: tuple[str, ...] = cls.__struct_encode_fields__
        self._names: tuple[str, ...] = cls.__struct_fields__
        defaults = zip(reversed(self._names), reversed(cls.__struct_defaults__), strict=False)
        self._defaults = dict(defaults) if self._config.omit_defaults else {}
        if self._config.tag is not None:
            self._keys = (self._config.tag_field, *self._keys)

    def without_omitted(self, struct: Any, stored: Data) -> Data:
        """A struct's stored data, less the fields that msgspec would not write."""
        if self._config.array_like:
            return stored
        omitted = {name for name in self._names if self._omits(name, getattr(struct, name))}
        return {key: value for key, value in stored.items() if key not in omitted}

    def _omits(self, name: str, value: Any) -> bool:
        default = self._defaults.get(name, NODEFAULT)
        if (factory := getattr(default, "factory", None)) in (list, set, dict):
            default = factory()
        return value is UNSET or (type(value) is type(default) and value == default)

    def to_array(self, data: Data) -> list[Any]:
        return [data[key] for key in self._keys]

    def as_object(self, data: Any) -> Any:
        """Incoming data with a key for each field, though it came as an array."""
        items = data.get("$value", data) if type(data) is dict else data
        forbids = self._config.forbid_unknown_fields
        if self._config.array_like and type(items) is list:
            if forbids and len(items) > len(self._keys):
                raise ConversionError(f"it has more than {len(self._keys)} items")
            return dict(zip(self._keys, items, strict=False))
        # In data of another version, a key may be one for a caster to remove.
        if forbids and type(data) is dict and data.get("$v", 1) == self._version == 1:
            for key in fields_of(data).keys() - {*self._keys, *self._names}:
                raise ConversionError("it is not a field", f".{key}")
        return data


def constraint_check(hints: dict[str, Any]) -> Callable[[Any], None]:
    """A function that has msgspec check a record's fields against their `Meta` constraints."""
    constrained = {name: hint for name, hint in hints.items() if _has_meta(hint)}

    def check(record: Any) -> None:
        for name, hint in constrained.items():
            try:
                # A TypeError says that msgspec has no rules for this annotation.
                with suppress(TypeError):
                    if (value := getattr(record, name, UNSET)) is not UNSET:
                        convert(value, hint)
            except ValidationError as error:
                raise ConversionError.of(error, f".{name}") from None

    return check


def _has_meta(form: Any) -> bool:
    return isinstance(form, Meta) or any(map(_has_meta, get_args(form)))
