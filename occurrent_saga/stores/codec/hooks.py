"""For each annotation, a pair of functions: to JSON data, and back.

Writing is lenient and reading is strict, since everything written is read back at once. A record
carries its stored name as "$type". Any other value is tagged, as {"$type": ..., "$value": ...},
only where its annotation does not say what it is.
"""

from collections import Counter, OrderedDict, abc, deque
from collections.abc import Callable
from enum import Enum
from functools import cache
from math import isfinite
from types import GenericAlias, NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from typing_extensions import is_typeddict

from ...model.storage import Codec, schema_of, stored_name
from ...model.types import members
from .evolution import cast
from .names import Names
from .records import Record, is_record
from .scalars import SCALARS

Hook = Callable[[Any], Any]
Pair = tuple[Hook, Hook]

_JSON: tuple[type, ...] = (str, bool, NoneType, int, float)
_MAPPINGS = (dict, OrderedDict, Counter, abc.Mapping, abc.MutableMapping)
_COLLECTIONS: tuple[type, ...] = (list, tuple, set, frozenset, deque)
_ABSTRACT = (
    abc.Sequence,
    abc.MutableSequence,
    abc.Set,
    abc.MutableSet,
    abc.Collection,
    abc.Iterable,
)
_ANYTHING: dict[type, Any] = {cls: cls for cls in (*_JSON, *SCALARS, *_COLLECTIONS, dict)}


class Misfit(Exception):
    """Why a value does not fit, and the path to it."""

    def __init__(self, why: str, path: str = "") -> None:
        self.why, self.path = why, path

    @staticmethod
    def of(error: Exception, within: str = "") -> "Misfit":
        if isinstance(error, Misfit):
            return Misfit(error.why, within + error.path)
        if isinstance(error, RecursionError):
            return Misfit("it is nested too deeply, or holds itself", within)
        return Misfit(str(error).rstrip(".") or type(error).__name__, within)


class Hooks:
    def __init__(self, codec: Codec, names: Names) -> None:
        self._names, self._conversions = names, codec.conversions
        self.pair = cache(self._pair)
        self._record: Callable[[type], Pair] = cache(self._record_pair)

    def _pair(self, form: Any) -> Pair:
        options = members(form)
        if len(options) > 1:
            present = [option for option in options if option is not NoneType]
            return _optional(*self.pair(present[0])) if len(present) == 1 else self._choice(options)
        form = options[0]
        cls, args = get_origin(form) or form, get_args(form)
        if cls in self._conversions:
            return self._conversions[cls]
        if cls in _JSON:
            return _json_scalar(cls)
        if cls in SCALARS:
            return _exactly(cls, *SCALARS[cls])
        if hasattr(form, "__supertype__"):
            return self.pair(form.__supertype__)
        if cls is Literal:
            return _literal(args, *self._choice(tuple(map(type, args))))
        if cls is tuple and args and args[-1] is not ...:
            return self._fixed_tuple(args)
        if cls in _COLLECTIONS:
            return _collection(cls, *self.pair(args[0] if args else Any))
        if cls in _MAPPINGS:
            return self._mapping(cls, *(args + ((int,) if args else (Any, Any)))[:2])
        if is_typeddict(cls):
            return self._typed_dict(cls)
        if isinstance(cls, type) and issubclass(cls, Enum):
            dump, load = self.pair(Any)
            return _exactly(cls, lambda member: dump(member.value), lambda data: cls(load(data)))
        if not is_record(cls) and hasattr(cls, "__get_pydantic_core_schema__"):
            return _pydantic(cls)
        return self._choice(options)

    def _choice(self, options: tuple[Any, ...]) -> Pair:
        """A union, a class that may have subclasses, or anything: decided by the value's class."""
        forms: dict[type, Any] = {}
        for option in options:
            forms.update(_alternatives(option))
        if float in forms:
            forms.setdefault(int, int)
        bases = tuple(cls for cls in forms if cls not in _ANYTHING)
        tags = {stored_name(cls): cls for cls in forms}
        wanted = " or ".join(getattr(option, "__name__", str(option)) for option in options)

        @cache
        def dumper(cls: Any) -> Hook:
            if cls not in forms and not issubclass(cls, bases):
                raise Misfit(f"it is a {cls.__name__}, not {wanted}")
            if cls not in _ANYTHING and cls not in _MAPPINGS:
                if not self._names.is_named(cls):
                    raise Misfit(f"{cls.__name__} needs a conversion; add one to a Codec")
                self._names.require(cls)
                if is_record(cls) and cls not in self._conversions:
                    return self._record(cls)[0]
            dump, tag = self.pair(forms.get(cls, cls))[0], stored_name(cls)
            if cls in _JSON or cls is list or cls is dict:
                return dump
            return lambda value: {"$type": tag, "$value": dump(value)}

        @cache
        def loader(tag: str) -> Hook:
            cls = tags.get(tag) or self._names.find(tag)
            if cls not in forms and not issubclass(cls, bases):
                raise Misfit(f"it is a {tag}, not {wanted}")
            if is_record(cls) and cls not in self._conversions:
                return self._record(cls)[1]
            load = self.pair(forms.get(cls, cls))[1]
            return load if cls in _JSON or cls is dict else lambda data: load(data["$value"])

        def untagged(data: Any) -> Any:
            """Data from before the annotation was widened, or from another program."""
            if type(data) in forms:
                return self.pair(forms[type(data)])[1](data)
            found, errors = [], []
            for cls, form in forms.items():
                record = is_record(cls) and cls not in self._conversions
                if record or cls in _ANYTHING or self._names.is_named(cls):
                    try:
                        found.append((self._record(cls) if record else self.pair(form))[1](data))
                    except Exception as error:
                        errors.append(error)
            if len(found) == 1:
                return found[0]
            if len(errors) == len(forms) == 1:
                raise errors[0]
            raise Misfit(f"it fits {'more than one' if found else 'none'} of {wanted}")

        def load(data: Any) -> Any:
            if type(data) is dict and "$type" in data:
                return loader(data["$type"])(data)
            return untagged(data)

        return lambda value: dumper(value.__class__)(value), load

    def _record_pair(self, cls: type) -> Pair:
        record, schema = self._names.record(cls), schema_of(cls)
        fields = [(field.name, *self.pair(field.form)) for field in record.fields]
        required = {field.name for field in record.fields if field.required}
        head = heading(cls, record)

        def dump(value: Any) -> Any:
            data = head.copy()
            try:
                for name, dump_field, _ in fields:
                    data[name] = dump_field(getattr(value, name))
            except Exception as error:
                raise Misfit.of(error, f".{name}") from None
            return data

        def load(data: Any) -> Any:
            if type(data) is not dict:
                raise Misfit(f"it is a {type(data).__name__}, not {cls.__name__}")
            if data.get("$v", 1) != schema.version:
                data = cast(data, schema)
            values = {}
            try:
                for name, _, load_field in fields:
                    if name in data:
                        values[name] = load_field(data[name])
                    elif name in required:
                        raise Misfit("it is missing; give the field a default, or add an upcaster")
            except Exception as error:
                raise Misfit.of(error, f".{name}") from None
            return record.make(values)

        return dump, load

    def _fixed_tuple(self, forms: tuple[Any, ...]) -> Pair:
        def through(side: int, items: Any) -> list[Any]:
            if not isinstance(items, list | tuple) or len(items) != len(forms):
                raise Misfit(f"it is not a tuple of {len(forms)}")
            return [self.pair(form)[side](item) for form, item in zip(forms, items, strict=True)]

        return lambda value: through(0, value), lambda data: tuple(through(1, data))

    def _typed_dict(self, cls: type) -> Pair:
        forms = get_type_hints(cls)

        def through(side: int, items: Any) -> dict[str, Any]:
            return {key: self.pair(forms.get(key, Any))[side](it) for key, it in items.items()}

        return lambda value: through(0, value), lambda data: through(1, data)

    def _mapping(self, cls: Any, keys: Any, values: Any) -> Pair:
        (dump_key, load_key), (dump_item, load_item) = self.pair(keys), self.pair(values)

        def dump(value: Any) -> Any:
            pairs = [(dump_key(key), dump_item(item)) for key, item in value.items()]
            if all(type(key) is str and key[:1] != "$" for key, _ in pairs):
                return dict(pairs)
            return {"$type": "dict", "$value": [list(pair) for pair in pairs]}

        def load(data: Any) -> Any:
            pairs = data["$value"] if data.get("$type") == "dict" else data.items()
            value = {load_key(key): load_item(item) for key, item in pairs}
            return cls(value) if cls in (OrderedDict, Counter) else value

        return dump, load


def heading(cls: type, record: Record) -> dict[str, Any]:
    """What a record's data says of itself. "$hide" lets a reader with no classes mask fields."""
    schema = schema_of(cls)
    head: dict[str, Any] = {"$type": schema.name}
    if schema.version != 1:
        head["$v"] = schema.version
    if hidden := [field.name for field in record.fields if field.hidden]:
        head["$hide"] = hidden
    return head


def _alternatives(option: Any) -> dict[type, Any]:
    """The classes that a value of this annotation can have, each with its own annotation."""
    if hasattr(option, "__supertype__"):
        return _alternatives(option.__supertype__)
    cls, args = get_origin(option) or option, get_args(option)
    if cls is Any or cls is object or isinstance(cls, TypeVar):
        return {**_ANYTHING, object: object}
    if cls is Literal:
        return {type(value): type(value) for value in args}
    if cls in _ABSTRACT:
        kinds = (each for each in _COLLECTIONS if issubclass(each, cls))
        return {each: GenericAlias(each, (*(args or [Any]), ...)) for each in kinds}
    if cls in (abc.Mapping, abc.MutableMapping) or is_typeddict(cls):
        return {dict: option}
    if not isinstance(cls, type):
        raise Misfit(f"its annotation {option!r} is not supported")
    return {cls: option}


def _json_scalar(cls: type) -> Pair:
    def dump(value: Any) -> Any:
        if type(value) is int:
            return value if -(2**63) <= value < 2**63 else {"$type": "int", "$value": str(value)}
        if type(value) is float and not isfinite(value):
            return {"$type": "float", "$value": str(value)}
        return load(value)

    def load(data: Any) -> Any:
        if type(data) is cls:
            return data
        if type(data) is dict and data.get("$type") in ("int", "float"):
            data = (int if data["$type"] == "int" else float)(data["$value"])
        if type(data) is cls or (type(data) is int and cls is float):
            return data
        found = "None" if data is None else f"a {type(data).__name__}"
        raise Misfit(f"it is {found}, not {cls.__name__}")

    return dump, load


def _exactly(cls: type, dump: Hook, load: Hook) -> Pair:
    def checked(value: Any) -> Any:
        if type(value) is not cls:
            raise Misfit(f"it is a {type(value).__name__}, not {cls.__name__}")
        return dump(value)

    return checked, load


def _optional(dump: Hook, load: Hook) -> Pair:
    return (
        lambda value: None if value is None else dump(value),
        lambda data: None if data is None else load(data),
    )


def _literal(allowed: tuple[Any, ...], dump: Hook, load: Hook) -> Pair:
    def checked(data: Any) -> Any:
        if (value := load(data)) not in allowed:
            raise Misfit(f"it is not one of {', '.join(map(repr, allowed))}")
        return value

    return dump, checked


def _collection(cls: type, dump_item: Hook, load_item: Hook) -> Pair:
    def load(data: Any) -> Any:
        if type(data) is not list:
            raise Misfit(f"it is a {type(data).__name__}, not {cls.__name__}")
        return cls(map(load_item, data))

    return _exactly(cls, lambda value: list(map(dump_item, value)), load)


def _pydantic(cls: type) -> Pair:
    from pydantic import TypeAdapter

    adapter: TypeAdapter[Any] = TypeAdapter(cls)
    return lambda value: adapter.dump_python(value, mode="json"), adapter.validate_python
