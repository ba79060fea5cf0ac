"""One view of attrs classes, dataclasses, named tuples, msgspec structs and pydantic models."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from copy import copy
from enum import Enum
from functools import cached_property, lru_cache
from inspect import Parameter, isdatadescriptor, signature
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, TypeAlias, get_args

import attrs
from attrs import frozen
from msgspec import Struct

from ..model.storage import ONLY_IF_SET

Path: TypeAlias = tuple[str | int, ...]
"""The keys and indexes that lead to a value in JSON data."""
_SLOTS = (GetSetDescriptorType, MemberDescriptorType)


@frozen
class Field:
    name: str
    form: Any
    required: bool
    hidden: bool
    alias: str | None = None
    """A key to try in stored data that lacks the field's own name."""
    wire_key: str | None = None
    """The key that the class's own rules give it in JSON, if not its name."""
    sources: tuple[Path, ...] = ()
    """The paths at which those rules read it, if they differ from that key."""
    only_if_set: bool = False
    """Whether it is a flag that is left out of stored data when it is false."""


@frozen
class Record:
    fields: tuple[Field, ...]
    make: Callable[[dict[str, Any]], Any]
    """Builds the value from its fields, without running their converters again."""
    plain: bool = False
    """Built with no code of the user's."""
    is_frozen: bool = False
    tracks_unset: bool = False
    """Whether it is a pydantic model, which remembers the fields that it was not given."""
    tag: tuple[str, str | int] | None = None
    """The key and value by which a tagged msgspec struct names its class in JSON."""

    def undeclared(self, value: Any) -> str | None:
        """The name of an attribute that is not a field, and that reading back would lose."""
        held = _held(value)
        if len(held) == len(self.fields) and all(it.name in held for it in self.fields):
            return None
        fields = {it.name: getattr(value, it.name) for it in self.fields}
        others = [
            name
            for name in held
            if name not in fields
            and name not in ("__orig_class__", "_attrs_cached_hash")
            and not isinstance(getattr(type(value), name, None), cached_property)
        ]
        rebuilt = _held(self.make(fields)) if others else {}
        return next(
            (name for name in others if name not in rebuilt or rebuilt[name] != held[name]), None
        )


def _held(value: Any) -> dict[str, Any]:
    extra, private = (getattr(value, f"__pydantic_{kind}__", None) for kind in ("extra", "private"))
    return {**vars(value), **(extra or {}), **(private or {})}


@lru_cache(maxsize=4096)
def is_record(cls: object) -> bool:
    return isinstance(cls, type) and (
        attrs.has(cls)
        or dataclasses.is_dataclass(cls)
        or issubclass(cls, Struct)
        or is_pydantic(cls)
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


def is_pydantic(cls: object) -> bool:
    return isinstance(cls, type) and hasattr(cls, "__pydantic_fields__")


def validate(value: Any, fields: dict[str, Any]) -> None:
    if attrs.has(type(value)):
        attrs.validate(value)
    elif validator := getattr(value, "__pydantic_validator__", None):
        validator.validate_python(fields, by_name=True, by_alias=False)


def describe(cls: Any, hints: Callable[[Any], dict[str, Any]]) -> Record:
    if attrs.has(cls):
        return _attrs(cls, hints(cls))
    if dataclasses.is_dataclass(cls):
        return _dataclass(cls, hints(cls))
    if issubclass(cls, tuple):
        return _named_tuple(cls, hints(cls))
    if issubclass(cls, Struct):
        return _struct(cls, hints(cls))
    return _pydantic(cls)


@lru_cache(maxsize=4096)
def untyped_fields(cls: Any) -> tuple[Field, ...]:
    """A record's fields, for callers that must work even if its annotations cannot be resolved."""
    return describe(cls, lambda _: defaultdict(lambda: Any)).fields


def _attrs(cls: Any, hints: dict[str, Any]) -> Record:
    declared = attrs.fields(cls)
    fields = tuple(
        Field(
            name=attribute.name,
            form=hints.get(attribute.name, attribute.type or Any),
            required=attribute.default is attrs.NOTHING,
            hidden=attribute.repr is not True,  # A function may be there to mask the value.
            wire_key=attribute.alias if attribute.init else None,
            only_if_set=ONLY_IF_SET in attribute.metadata,
        )
        for attribute in declared
    )
    converts = any(it.converter for it in declared)
    build = _builder(cls, {it.name: it.alias for it in declared if it.init})

    by_name = attrs.fields_dict(cls)
    decorated = next(base for base in cls.__mro__ if "__attrs_attrs__" in vars(base))
    cached = attrs.inspect(decorated).hashability.name == "HASHABLE_CACHED"
    restore = _restorer(
        cls,
        fields,
        lambda name, value: _attrs_default(by_name[name], value),
        {"_attrs_cached_hash": None} if cached else {},
    )
    is_frozen = cls.__setattr__ is _Frozen.__setattr__
    # A mutable value may have changed since its validators passed it.
    is_unchecked = _sets_plainly(cls) and not any(it.validator for it in declared)
    has_hooks = hasattr(cls, "__attrs_pre_init__") or hasattr(cls, "__attrs_post_init__")
    derives = any(getattr(it.default, "takes_self", False) for it in declared if not it.init)
    is_built_plainly = _has_generated_constructor(cls) and not (converts or has_hooks or derives)
    plain = (is_frozen or is_unchecked) and is_built_plainly
    own_init = hasattr(cls, "__attrs_init__")
    return Record(fields, restore if converts or own_init else build, plain, is_frozen)


def _has_generated_constructor(cls: Any) -> bool:
    """Whether calling the class runs only an `__init__` that attrs or dataclasses wrote."""
    code = getattr(cls.__init__, "__code__", None)
    if code is None or cls.__new__ is not object.__new__ or type(cls).__call__ is not type.__call__:
        return False
    is_by_attrs: bool = code.co_filename.startswith("<attrs generated")
    return is_by_attrs or code.co_qualname.startswith("__create_fn__.")


def _sets_plainly(cls: Any) -> bool:
    """Whether a mutable class has nothing that acts on assignments."""
    return cls.__setattr__ is object.__setattr__ and not any(
        isdatadescriptor(member) and not isinstance(member, _SLOTS)
        for base in cls.__mro__
        for member in vars(base).values()
        if not isinstance(member, property) or member.fset
    )


@frozen
class _Frozen:
    pass


def _attrs_default(attribute: Any, value: Any) -> Any:
    default = attribute.default
    if isinstance(default, attrs.Factory):  # type: ignore[arg-type]
        default = default.factory(value) if default.takes_self else default.factory()
    converter = attribute.converter
    if isinstance(converter, attrs.Converter):
        return converter(default, value, attribute)
    return converter(default) if converter else default


def _dataclass(cls: Any, hints: dict[str, Any]) -> Record:
    declared = dataclasses.fields(cls)
    missing = dataclasses.MISSING
    if is_pydantic(cls):
        infos = field_infos(cls)
        fields = _pydantic_fields(infos, cls.__pydantic_config__)
        return Record(
            fields,
            _restorer(
                cls,
                fields,
                lambda name, value: infos[name].get_default(
                    call_default_factory=True, validated_data=vars(value)
                ),
            ),
        )
    fields = tuple(
        Field(
            name=field.name,
            form=hints[field.name],
            required=field.default is field.default_factory is missing,
            hidden=not field.repr,
        )
        for field in declared
    )
    arguments = {it.name: it.name for it in declared if it.init}
    if signature(cls).parameters.keys() == arguments.keys():
        is_frozen = cls.__dataclass_params__.frozen
        is_built_plainly = _has_generated_constructor(cls) and not hasattr(cls, "__post_init__")
        plain = (is_frozen or _sets_plainly(cls)) and is_built_plainly
        return Record(fields, _builder(cls, arguments), plain, is_frozen)

    def default(name: str, _: object) -> Any:
        field = cls.__dataclass_fields__[name]
        return field.default if field.default_factory is missing else field.default_factory()

    # It has an InitVar, or its own __init__.
    return Record(fields, _restorer(cls, fields, default))


def _named_tuple(cls: Any, hints: dict[str, Any]) -> Record:
    fields = tuple(
        Field(
            name=name,
            form=hints.get(name, Any),
            required=name not in cls._field_defaults,
            hidden=False,
        )
        for name in cls._fields
    )
    generated = next(base for base in cls.__mro__ if "_fields" in vars(base))
    plain = cls.__new__ is generated.__new__ and cls.__init__ is tuple.__init__
    return Record(fields, lambda values: cls(**values), plain, is_frozen=True)


def _struct(cls: Any, hints: dict[str, Any]) -> Record:
    names = cls.__struct_fields__
    given = signature(cls).parameters
    fields = tuple(
        Field(
            name=name,
            form=hints[name],
            required=given[name].default is Parameter.empty,
            hidden=False,
            alias=alias,
            wire_key=alias,
        )
        for name, alias in zip(names, cls.__struct_encode_fields__, strict=True)
    )
    config = cls.__struct_config__
    plain = not hasattr(cls, "__post_init__")
    tag = None if config.tag is None else (config.tag_field, config.tag)
    return Record(fields, lambda values: cls(**values), plain, config.frozen, tag=tag)


def _pydantic(cls: Any) -> Record:
    cls.model_rebuild(raise_errors=False)
    infos = field_infos(cls)
    fields = _pydantic_fields(infos, cls.model_config)
    # model_construct looks for aliases first, and one field's alias may be another's name.
    keys = {name: _construct_key(name, info) for name, info in infos.items()}
    if len(set(keys.values())) < len(keys):
        keys = {name: name for name in infos}

    has_aliases = any(name != key for name, key in keys.items())

    def construct(given: dict[str, Any]) -> Any:
        if len(given) == len(infos) and not has_aliases:
            return cls.model_construct(_fields_set=set(given), **given)
        values = dict(given)
        for name, info in infos.items():
            if name not in values:
                values[name] = info.get_default(call_default_factory=True, validated_data=values)
        return cls.model_construct(
            _fields_set=set(given), **{keys[name]: it for name, it in values.items()}
        )

    builder = next(base for base in cls.__mro__ if "model_construct" in vars(base))
    has_hooks = cls.__pydantic_post_init__ or not builder.__module__.startswith("pydantic.")
    plain = not (has_hooks or _aliases_overlap(infos, keys))
    # Even a frozen model has a mutable part: the set of the fields that it was given.
    return Record(fields, construct, plain, tracks_unset=True)


def _construct_key(name: str, info: Any) -> str:
    return next((str(path[0]) for path in _construct_paths(info) if len(path) == 1), name)


def _construct_paths(info: Any) -> tuple[Path, ...]:
    """Where `model_construct` looks for a field, before it tries the field's name."""
    return _alias_paths(info.alias) + _alias_paths(info.validation_alias)


def _aliases_overlap(infos: dict[str, Any], keys: dict[str, str]) -> bool:
    """Whether `model_construct` may fill one field from the value that is given for another."""
    owners = {key: name for name, key in keys.items()}
    return any(
        owners.get(str(path[0]), name) != name
        for name, info in infos.items()
        for path in _construct_paths(info)
    )


def _alias_paths(alias: Any) -> tuple[Path, ...]:
    """The places that a string, an AliasPath or an AliasChoices names."""
    if alias is None:
        return ()
    if hasattr(alias, "choices"):
        return tuple(path for choice in alias.choices for path in _alias_paths(choice))
    return ((alias,) if isinstance(alias, str) else tuple(alias.path),)


def field_infos(cls: Any) -> dict[str, Any]:
    """The `FieldInfo` of each field of a pydantic model or dataclass, with all its aliases.

    Before 2.12, pydantic leaves the aliases that it generates out of a dataclass's `FieldInfo`.
    """
    infos: dict[str, Any] = cls.__pydantic_fields__
    if dataclasses.is_dataclass(cls):
        config = getattr(cls, "__pydantic_config__", {})
        if generator := config.get("alias_generator"):
            return {name: _with_aliases(info, name, generator) for name, info in infos.items()}
    return infos


def _with_aliases(info: Any, name: str, generator: Any) -> Any:
    """A copy with the generated aliases. Those that the field declares win, as in pydantic."""
    if callable(generator):
        alias = validation = serialization = generator(name)
    else:
        alias, validation, serialization = generator.generate_aliases(name)
    generated = {
        "alias": alias,
        "validation_alias": validation or alias,
        "serialization_alias": serialization or alias,
    }
    declared_wins = (info.alias_priority or 1) > 1
    info = copy(info)
    for attribute, value in generated.items():
        if not declared_wins or getattr(info, attribute) is None:
            setattr(info, attribute, value)
    return info


def _pydantic_fields(infos: dict[str, Any], config: dict[str, Any]) -> tuple[Field, ...]:
    def form(annotation: Any) -> Any:
        """Under use_enum_values, a field holds a member's value, or the member if by default."""
        loose = config.get("use_enum_values") and _names_enum(annotation)
        return annotation | Any if loose else annotation

    def sources(name: str, info: Any) -> tuple[Path, ...]:
        alias = info.validation_alias or info.alias
        return _alias_paths(alias if alias and config.get("validate_by_alias", True) else name)

    return tuple(
        Field(
            name=name,
            form=form(info.annotation),
            required=info.is_required(),
            hidden=not info.repr,
            alias=info.alias,
            wire_key=info.serialization_alias or info.alias,
            sources=sources(name, info),
        )
        for name, info in infos.items()
    )


def _names_enum(form: Any) -> bool:
    return isinstance(form, type(Enum)) or any(map(_names_enum, get_args(form)))


def _restorer(
    cls: type,
    fields: tuple[Field, ...],
    default: Callable[[str, Any], Any],
    extras: dict[str, Any] | None = None,
) -> Callable[[dict[str, Any]], Any]:
    """A function that builds a record by setting its attributes directly.

    It is for classes whose `__init__` would convert the fields again, or takes other arguments.
    """

    def restore(values: dict[str, Any]) -> Any:
        value: Any = object.__new__(cls)
        for name, part in (values | (extras or {})).items():
            object.__setattr__(value, name, part)
        for field in fields:
            if field.name not in values:
                object.__setattr__(value, field.name, default(field.name, value))
        return value

    return restore


def _builder(cls: type, arguments: dict[str, str]) -> Callable[[dict[str, Any]], Any]:
    direct = {name for name, argument in arguments.items() if name == argument}

    def build(values: dict[str, Any]) -> Any:
        if values.keys() <= direct:
            return cls(**values)
        value = cls(**{arguments[name]: part for name, part in values.items() if name in arguments})
        for name in values.keys() - arguments.keys():
            object.__setattr__(value, name, values[name])
        return value

    return build
