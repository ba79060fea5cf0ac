"""pydantic's classes on the wire, which pydantic itself reads and writes.

It is helped only with what it cannot know: conversions, "$type" tags, schema versions, and the
forms that bytes, durations and named zones have in every other kind of class.
"""

from collections import abc
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import datetime, time, timedelta
from functools import cache
from math import isfinite
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from typing_extensions import is_typeddict

from ..model.storage import schema_of
from ..model.text import to_json
from ..model.types import members
from .evolution import Data, fields_of
from .generics import with_arguments
from .names import Names
from .pairs import COLLECTIONS, ConversionError, Pair, failure, has_tags
from .records import field_infos, is_pydantic, is_record
from .wire_keys import Keys

_FORMATS = {
    bytes: ("ser_json_bytes", "val_json_bytes"),
    timedelta: ("ser_json_timedelta", "ser_json_temporal"),
    datetime: ("ser_json_temporal",),
    time: ("ser_json_temporal",),
}
"""The types whose JSON differs in pydantic, and the settings by which a class chooses it."""


class PydanticRules:
    def __init__(
        self, names: Names, converted: Collection[type], part: Callable[[Any], Pair]
    ) -> None:
        self._names = names
        self._converted = converted
        self._part = part
        self._keys = cache(lambda cls: Keys(names.record(cls), schema_of(cls)))
        self._customised = cache(self._customised_fields)
        self._by_name = cache(self._takes_names)
        self._reachable = cache(lambda form: names.reachable(form, into_records=True))

    def pair(self, form: Any) -> Pair:
        from pydantic import TypeAdapter

        cls = get_origin(form) or form
        adapter: TypeAdapter[Any] = TypeAdapter(form)

        def guarded(call: Callable[[Any, Any, Any], Any], argument: Any) -> Any:
            try:
                return call(cls, adapter, argument)
            except (ConversionError, RecursionError):
                raise
            except Exception as error:
                raise _explained(error, secret=self._names.holds_hidden(cls)) from None

        return lambda value: guarded(self._dump, value), lambda data: guarded(self._load, data)

    def _dump(self, cls: Any, adapter: Any, value: Any) -> Data:
        """pydantic writes each field that the class has a rule for, and leaves out what it says."""
        is_root = _is_root(cls)
        header = self._names.header(cls)
        infos = field_infos(cls)
        keys = self._keys(cls)
        plain = infos.keys() - self._customised(cls)
        own = None
        if not (is_root and plain):
            own = adapter.dump_python(
                value,
                mode="json",
                by_alias=True,
                exclude=plain or None,
                warnings=False,
                fallback=lambda part: self._part(type(part))[0](part),
            )
        if is_root and not plain:
            own = {"root": own}
        elif not is_root and type(own) is not dict:
            return header | {"$value": own}
        others = dict(own or {})
        data = {}
        for field in self._names.record(cls).fields:
            part = getattr(value, field.name)
            if field.name not in plain:
                if keys.written[field.name] in others:
                    data[field.name] = others.pop(keys.written[field.name])
            elif not _is_excluded(infos[field.name], part):
                data[field.name] = self._part(field.form)[0](part)
        given = getattr(value, "model_fields_set", infos)
        unset = [name for name in infos if name not in given]
        return keys.to_wire(header | data | {"$unset": unset}) | others

    def _load(self, cls: Any, adapter: Any, data: Any) -> Any:
        keys = self._keys(cls)
        unset: list[str] = []
        is_current = True
        if type(data) is dict:
            is_current = data.get("$v", 1) == schema_of(cls).version
            upcast = keys.from_wire(data)
            unset = upcast["$unset"]
            data = data if is_current else upcast
        elif schema_of(cls).version != 1:
            raise failure(data, cls.__name__)
        by_name = self._by_name(cls)
        prepared = self._prepare_model(cls, data, by_name, is_upcast=not is_current)
        if _is_json(prepared):
            value = adapter.validate_json(to_json(prepared), by_name=by_name or None)
        else:
            value = adapter.validate_python(prepared, strict=False, by_name=by_name or None)
        getattr(value, "model_fields_set", set()).difference_update(unset)
        self._drop_extras(value)
        return value

    def _prepare_model(self, cls: Any, data: Any, by_name: bool, is_upcast: bool = False) -> Any:
        """A class's data for pydantic. Keys that are not fields stay, for its validators."""
        fields = {field.name: field for field in self._names.record(cls).fields}

        def prepare(name: str, part: Any) -> Any:
            if name in self._customised(cls) and not has_tags(part):
                return part
            try:
                return self._prepare(fields[name].form, part, by_name)
            except ConversionError as error:
                raise ConversionError.of(error, f".{name}") from None

        is_tagged = type(data) is dict and self._names.classes.get(str(data.get("$type"))) is cls
        if is_tagged and "$value" in data:
            data = data["$value"]
        elif _is_root(cls) and (is_tagged or is_upcast or _is_wrapped(cls, data)):
            data = data.get("root", fields_of(data))
        if _is_root(cls):
            return prepare("root", data)
        if type(data) is not dict:
            return data
        located = {name: name for name in fields if name in data}
        if not is_upcast:
            located = self._keys(cls).locate(data)
        computed = cls.__pydantic_decorators__.computed_fields
        dropped = {*located.values(), *(it.info.alias or name for name, it in computed.items())}
        prepared = {key: part for key, part in fields_of(data).items() if key not in dropped}
        if is_upcast and _config(cls).get("extra") == "forbid":
            prepared = {}
        for name, key in located.items():
            read = [str(path[0]) for path in fields[name].sources if len(path) == 1]
            target = key if key in read else next(iter(read), name)
            prepared[target] = prepare(name, data[key])
        return prepared

    def _prepare(self, form: Any, data: Any, by_name: bool) -> Any:
        """The data as it came, but for the parts that pydantic cannot read, which become values."""
        options = [option for option in members(form) if option is not NoneType]
        if data is None or not options:
            return data
        load = self._part(form)[1]
        cls: Any = get_origin(options[0]) or options[0]
        if len(options) == 1 and cls not in self._converted:
            if hasattr(cls, "__supertype__"):
                return self._prepare(cls.__supertype__, data, by_name)
            if is_pydantic(cls) and schema_of(cls).version == 1 and not _is_marked(cls, data):
                return self._prepare_model(cls, data, by_name)
            if (prepared := self._prepare_parts(options[0], data, by_name)) is not None:
                return prepared
        if has_tags(data):
            return load(data)
        # pydantic does not read a Literal's enum member from its value.
        if cls is Literal or any(self._needs_help(it, data) for it in self._reachable(form)):
            if len(options) == 1 and (cls in self._converted or is_pydantic(cls)):
                return load(data)
            with suppress(Exception):  # It may be in one of pydantic's forms, such as "P1D".
                return load(data)
        return data

    def _prepare_parts(self, form: Any, data: Any, by_name: bool) -> Any:
        """A collection or a standard record with each part prepared, or None for anything else."""
        cls = get_origin(form) or form
        args = get_args(form)

        def prepare(part_form: Any, part: Any) -> Any:
            return self._prepare(part_form, part, by_name)

        if is_typeddict(cls) or _is_standard_record(cls):
            if type(data) is dict and schema_of(cls).version == 1 and not _is_marked(cls, data):
                hints = with_arguments(form, self._names.hints(cls))
                parts = fields_of(data).items()
                return {key: prepare(hints.get(key, Any), part) for key, part in parts}
        elif _is_subclass(cls, abc.Mapping):
            if type(data) is dict and len(args) == 2 and "$type" not in data:
                return {prepare(args[0], key): prepare(args[1], part) for key, part in data.items()}
        elif _is_subclass(cls, abc.Collection) and args and type(data) is list:
            forms = args if cls is tuple and args[-1] is not ... else args[:1] * len(data)
            if len(forms) == len(data):
                return list(map(prepare, forms, data))
        return None

    def _needs_help(self, cls: type, data: Any) -> bool:
        if cls in self._converted:
            return True
        if is_record(cls):
            is_known = is_pydantic(cls) or _is_standard_record(cls)
            return not is_known or schema_of(cls).version != 1
        if cls in (datetime, time):
            return not isinstance(data, str | int | float) or str(data).endswith("]")
        if cls is int:
            return not isinstance(data, int | str | list | dict)
        return cls in _FORMATS and not isinstance(data, int | float)

    def _customised_fields(self, cls: Any) -> set[str]:
        """The fields whose JSON the class has its own rules for."""
        infos = field_infos(cls)
        decorators = cls.__pydantic_decorators__
        named = {name for it in decorators.field_serializers.values() for name in it.info.fields}
        if decorators.model_serializers or "*" in named:
            return set(infos)
        return {
            name
            for name, info in infos.items()
            if name in named
            or any(map(_is_rule, info.metadata))
            or self._has_rules(info.annotation, _config(cls), ())
        }

    def _has_rules(self, form: Any, config: Data, within: tuple[Any, ...]) -> bool:
        """Whether an annotation has pydantic rules. A nested pydantic class applies its own."""
        cls: Any = get_origin(form) or form
        if form in within or is_pydantic(cls):
            return False
        parts = [*get_args(form)]
        if type(cls).__name__ == "TypeAliasType":
            parts.append(cls.__value__)
        elif hasattr(cls, "__supertype__"):
            parts.append(cls.__supertype__)
        elif not isinstance(cls, type):
            if _is_rule(form):
                return True
        elif cls in self._converted:
            return False
        elif cls in config.get("json_encoders", ()) or config.keys() & _FORMATS.get(cls, ()):
            return True
        elif is_dataclass(cls) or is_typeddict(cls):
            config = getattr(cls, "__pydantic_config__", config)
            decorated = any(hasattr(it, "decorator_info") for it in vars(cls).values())
            if decorated or config.get("alias_generator"):
                return True
            parts += self._names.hints(cls, include_extras=True).values()
            parts += [it.default for it in getattr(cls, "__dataclass_fields__", {}).values()]
        return any(self._has_rules(part, config, (*within, form)) for part in parts)

    def _takes_names(self, cls: type) -> bool:
        """Whether pydantic may take a field's name for its alias, with no fear of a mix-up."""
        reached = self._reachable(cls)
        return not any(self._keys(each).shadows for each in reached if is_pydantic(each))

    def _drop_extras(self, value: Any) -> None:
        """Drop the unknown keys that `extra="allow"` has kept, since they could not be stored."""
        cls: Any = type(value)
        parts: Any = ()
        if extras := getattr(value, "__pydantic_extra__", None):
            value.model_fields_set.difference_update(extras)
            extras.clear()
        if is_record(cls) and cls not in self._converted:
            parts = [getattr(value, field.name) for field in self._names.record(cls).fields]
        elif isinstance(value, abc.Mapping):
            parts = value.values()
        elif isinstance(value, COLLECTIONS):
            parts = value
        for part in parts:
            self._drop_extras(part)


def _config(cls: Any) -> Data:
    config: Data = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    return config


def _is_standard_record(cls: Any) -> bool:
    """Whether it is a dataclass or a named tuple, which take the rules of the model they are in."""
    is_standard = is_record(cls) and (is_dataclass(cls) or issubclass(cls, tuple))
    return is_standard and not is_pydantic(cls)


def _is_root(cls: type) -> bool:
    return getattr(cls, "__pydantic_root_model__", False)


def _is_wrapped(root_model: Any, data: Any) -> bool:
    """Whether data is {"root": content}, and cannot itself be the content."""
    if type(data) is not dict or "root" not in data:
        return False
    forms = members(field_infos(root_model)["root"].annotation)
    kinds = (get_origin(form) or form for form in forms)
    return not any(cls is Any or is_record(cls) or _is_subclass(cls, abc.Mapping) for cls in kinds)


def _is_subclass(cls: Any, base: type) -> bool:
    return isinstance(cls, type) and issubclass(cls, base)


def _is_marked(cls: type, data: Any) -> bool:
    """Whether data has "$" keys that say more than that it is of this class."""
    name = schema_of(cls).name
    return type(data) is dict and (
        data.get("$type", name) != name or "$v" in data or "$unset" in data
    )


def _is_rule(metadata: Any) -> bool:
    """Whether something in `Annotated` changes the JSON, as an alias or a serializer does."""
    if type(metadata).__name__ == "FieldInfo":
        settings = ("alias", "validation_alias", "serialization_alias", "exclude", "exclude_if")
        return any(getattr(metadata, setting, None) for setting in settings)
    is_validator = type(metadata).__name__.endswith("Validator")
    return hasattr(type(metadata), "__get_pydantic_core_schema__") and not is_validator


def _is_excluded(info: Any, value: Any) -> bool:
    condition = getattr(info, "exclude_if", None)
    return bool(info.exclude or (condition and condition(value)))


def _is_json(data: Any) -> bool:
    if type(data) is dict:
        return all(type(key) is str and _is_json(value) for key, value in data.items())
    if type(data) is list:
        return all(map(_is_json, data))
    return type(data) in (str, int, bool, NoneType) or (type(data) is float and isfinite(data))


def _explained(error: Exception, *, secret: bool) -> ConversionError:
    """pydantic's error, without the input that it quotes. The user's code may quote it too."""
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return ConversionError("its class refused it") if secret else ConversionError.of(error)
    first = error.errors()[0]
    if secret:
        why = "it is missing" if first["type"] == "missing" else "a validator refused it"
        return ConversionError(why, "".join(f".{key}" for key in first["loc"][:1]))
    why = f"it is not valid ({first['msg']})"
    return ConversionError(why, "".join(f".{key}" for key in first["loc"]))
