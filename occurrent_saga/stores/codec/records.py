"""One view of attrs classes, dataclasses, named tuples and pydantic models."""

import dataclasses
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, get_type_hints

import attrs
from attrs import frozen


@frozen
class Field:
    name: str
    form: Any
    required: bool
    hidden: bool


@frozen
class Record:
    fields: tuple[Field, ...]
    make: Callable[[dict[str, Any]], Any]
    """Builds the value from its fields, and does not convert them a second time."""
    plain: bool = False
    """Frozen, compared by value, and built with no code of the user's."""


@lru_cache(maxsize=4096)
def is_record(cls: object) -> bool:
    return isinstance(cls, type) and (
        attrs.has(cls)
        or dataclasses.is_dataclass(cls)
        or hasattr(cls, "__pydantic_fields__")
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


def describe(cls: Any, known: dict[str, type]) -> Record:
    """`known` resolves annotations that name classes defined inside a function."""

    def hints() -> dict[str, Any]:
        module = vars(sys.modules[cls.__module__]) if cls.__module__ in sys.modules else {}
        local = {name: each for name, each in known.items() if name not in module}
        return get_type_hints(cls, localns={**local, cls.__name__: cls})

    if attrs.has(cls):
        return _attrs(cls, hints())
    if dataclasses.is_dataclass(cls):
        return _dataclass(cls, hints())
    if issubclass(cls, tuple):
        return _named_tuple(cls, hints())
    return _pydantic(cls)


def _attrs(cls: Any, hints: dict[str, Any]) -> Record:
    declared = attrs.fields(cls)
    fields = tuple(
        Field(it.name, hints.get(it.name, it.type or Any), it.default is attrs.NOTHING, not it.repr)
        for it in declared
    )
    converts = any(it.converter for it in declared)
    build = _builder(cls, {it.name: it.alias for it in declared if it.init})

    def restore(values: dict[str, Any]) -> Any:
        value = object.__new__(cls)
        for it in declared:
            object.__setattr__(value, it.name, values.get(it.name))
        for it in declared:
            if it.name not in values:
                object.__setattr__(value, it.name, _default(it, value))
        if attrs.inspect(cls).hashability.name == "HASHABLE_CACHED":
            object.__setattr__(value, "_attrs_cached_hash", None)
        return value

    plain = (
        cls.__setattr__ is _Frozen.__setattr__
        and not hasattr(cls, "__attrs_post_init__")
        and not converts
    )
    own_init = hasattr(cls, "__attrs_init__")
    return Record(fields, restore if converts or own_init else build, plain)


@frozen
class _Frozen:
    pass


def _default(attribute: Any, value: Any) -> Any:
    default = attribute.default
    if isinstance(default, attrs.Factory):  # type: ignore[arg-type]
        default = default.factory(value) if default.takes_self else default.factory()
    converter = attribute.converter
    if isinstance(converter, attrs.Converter):
        return converter(default, value, attribute)
    return converter(default) if converter else default


def _dataclass(cls: Any, hints: dict[str, Any]) -> Record:
    declared, missing = dataclasses.fields(cls), dataclasses.MISSING
    fields = tuple(
        Field(it.name, hints[it.name], it.default is it.default_factory is missing, not it.repr)
        for it in declared
    )
    plain = cls.__dataclass_params__.frozen and not hasattr(cls, "__post_init__")
    return Record(fields, _builder(cls, {it.name: it.name for it in declared if it.init}), plain)


def _named_tuple(cls: Any, hints: dict[str, Any]) -> Record:
    fields = tuple(
        Field(name, hints.get(name, Any), name not in cls._field_defaults, False)
        for name in cls._fields
    )
    return Record(fields, lambda values: cls(**values), plain=True)


def _pydantic(cls: Any) -> Record:
    fields = tuple(
        Field(name, it.annotation, it.is_required(), not it.repr)
        for name, it in cls.model_fields.items()
    )
    return Record(fields, lambda values: cls.model_construct(**values))


def _builder(cls: type, arguments: dict[str, str]) -> Callable[[dict[str, Any]], Any]:
    direct = {name for name, argument in arguments.items() if name == argument}

    def build(values: dict[str, Any]) -> Any:
        if values.keys() <= direct:
            return cls(**values)
        value = cls(**{arguments[name]: it for name, it in values.items() if name in arguments})
        for name in values.keys() - arguments.keys():
            object.__setattr__(value, name, values[name])
        return value

    return build
