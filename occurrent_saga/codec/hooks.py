"""For each annotation, a pair of functions: to JSON data, and back.

Writing is lenient and reading is strict, since everything written is read back at once. A record
carries its stored name as "$type". Any other value is tagged, as {"$type": ..., "$value": ...},
only where its annotation does not say what it is.
"""

from collections import Counter, OrderedDict, abc
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cache
from types import GenericAlias, MappingProxyType, NoneType
from typing import Any, Final, Literal, get_args, get_origin

from typing_extensions import is_protocol, is_typeddict

from ..model.storage import Codec, schema_of
from ..model.types import members
from .dumper import record_dumper
from .evolution import cast
from .names import Names
from .pairs import (
    COLLECTIONS,
    MAX_ITEMS,
    Budget,
    ConversionError,
    Hook,
    Pair,
    collection,
    conversion,
    exactly,
    failure,
    json_scalar,
    literal,
    mapping,
    optional,
    pydantic_type,
    tag_of,
)
from .records import is_record
from .scalars import SCALARS
from .stand_ins import StandIn, plain
from .unknown_fields import CurrentUnknownFields
from .unset import mark_unset, noting_unset

_JSON: tuple[type, ...] = (str, bool, NoneType, int, float)
_MAPPINGS: tuple[type, ...] = (dict, OrderedDict, Counter, MappingProxyType)
_ANYTHING = (*_JSON, *SCALARS, *COLLECTIONS, *_MAPPINGS)


class Hooks:
    """Builds and caches the (dump, load) pair of each annotation, for stored data."""

    def __init__(self, codec: Codec, names: Names) -> None:
        self._names = names
        self._conversions = codec.conversions
        self._budget = Budget()
        self.current = CurrentUnknownFields()
        self._part = cache(self._pair)
        self.record: Callable[[Any], Pair] = cache(self._record_pair)

    def pair(self, form: Any) -> Pair:
        """The pair for a top-level value. Each dump resets the count of collection items."""
        (dump, load) = self._part(form)
        budget = self._budget

        def dump_whole(value: Any) -> Any:
            budget.left = MAX_ITEMS
            return dump(value)

        return dump_whole, load

    def _pair(self, form: Any) -> Pair:
        options = members(form)
        if len(options) > 1:
            present = [option for option in options if option is not NoneType]
            return optional(*self._part(present[0])) if len(present) == 1 else self._choice(options)
        form = options[0]
        cls = get_origin(form) or form
        args = get_args(form)
        if cls in self._conversions:
            return conversion(*self._conversions[cls])
        if cls in _JSON:
            return json_scalar(cls)
        if cls in SCALARS:
            return exactly(cls, *SCALARS[cls])
        if hasattr(form, "__supertype__"):
            return self._part(form.__supertype__)
        if cls is Final and args:
            return self._part(args[0])
        if cls is Literal:
            return literal(args, *self._choice(tuple(map(type, args))))
        if cls is tuple and args and args[-1] is not ...:
            return self._fixed_tuple(args)
        if cls in COLLECTIONS:
            return collection(cls, self._budget, *self._part(args[0] if args else Any))
        if cls in _MAPPINGS:
            keys, items = (*args, Any, Any)[:2]
            return mapping(cls, self._budget, self._part(keys), self._part(items))
        if is_typeddict(cls):
            return self._typed_dict(cls, self._hints(form))
        if isinstance(cls, type) and issubclass(cls, Enum) and cls.__members__:
            dump, load = self._part(Any)
            return exactly(cls, lambda member: dump(member._value_), lambda data: cls(load(data)))
        if not is_record(cls) and hasattr(cls, "__get_pydantic_core_schema__"):
            return pydantic_type(cls, _ANYTHING, *self._part(Any))
        return self._choice(options)

    def _choice(self, options: tuple[Any, ...]) -> Pair:
        """The pair for a union, a class that may have subclasses, or `Any`.

        Dumping picks a hook by the value's class, and loading by the data's "$type".
        """
        forms: dict[type, Any] = {}
        for cls, form in (
            alternative for option in options for alternative in _alternatives(option)
        ):
            # list[int] | list[str] is treated as a bare list, whose items carry their own tags.
            forms[cls] = form if forms.get(cls, form) == form else cls
        if float in forms:
            forms.setdefault(int, int)
        bases = tuple(cls for cls in forms if cls not in _ANYTHING)
        tags = {tag_of(cls): cls for cls in forms}
        wanted = " or ".join(getattr(option, "__name__", str(option)) for option in options)

        @cache
        def dumper(cls: Any) -> Hook:
            if issubclass(cls, StandIn) and not (issubclass(cls, bases) and self._is_known(cls)):
                return lambda value: dumper(plain(value).__class__)(plain(value))
            if cls not in forms and not issubclass(cls, bases):
                found = "None" if cls is NoneType else f"a {cls.__name__}"
                raise ConversionError(f"it is {found}, not {wanted}")
            if cls not in _ANYTHING:
                # A conversion for Path must take the PosixPath that Path() makes.
                named = next(filter(self._names.is_named, cls.__mro__), None)
                if named is None:
                    raise ConversionError(f"{cls.__name__} needs a conversion; add one to a Codec")
                cls = named
                self._names.require(cls)
                if is_record(cls) and cls not in self._conversions:
                    return self.record(cls)[0]
            dump = self._part(forms.get(cls, cls))[0]
            tag = tag_of(cls)
            if cls in (*_JSON, list, dict) and cls not in self._conversions:
                return dump
            if cls in self._conversions and self._names.converts_hidden(cls):
                return lambda value: {"$type": tag, "$hide": ["$value"], "$value": dump(value)}
            return lambda value: {"$type": tag, "$value": dump(value)}

        @cache
        def loader(tag: str) -> Hook:
            cls = tags.get(tag) or self._names.find(tag)
            if cls not in forms and not issubclass(cls, bases):
                raise ConversionError(f"it is a {tag}, not {wanted}")
            if is_record(cls) and cls not in self._conversions:
                return self._record_loader(cls, forms.get(cls, cls))
            load = self._part(forms.get(cls, cls))[1]
            return (lambda data: load(data["$value"])) if cls in self._conversions else load

        def untagged(data: Any) -> Any:
            """Load data that has no "$type", by finding the one alternative that fits it.

            Such data comes from another program, or from before the annotation was widened.
            """
            if type(data) in forms:
                return self._part(forms[type(data)])[1](data)
            found = []
            errors = []
            for cls, form in forms.items():
                record = is_record(cls) and cls not in self._conversions
                if record or cls in _ANYTHING or self._names.is_named(cls):
                    try:
                        read = self._record_loader(cls, form) if record else self._part(form)[1]
                        found.append(read(data))
                    except Exception as error:
                        errors.append(error)
            if len(found) > 1 and type(data) is not int:
                # 250.0 is taken for an int only where nothing else takes it.
                found = [value for value in found if type(value) is not int]
            if len(found) == 1:
                return found[0]
            if len(errors) == len(forms) == 1:
                raise errors[0]
            raise ConversionError(f"it fits {'more than one' if found else 'none'} of {wanted}")

        def load(data: Any) -> Any:
            if type(data) is dict and "$type" in data:
                return loader(data["$type"])(data)
            return untagged(data)

        return lambda value: dumper(value.__class__)(value), load

    def _is_known(self, cls: type) -> bool:
        return cls in self._names.classes.values()

    def _record_loader(self, cls: type, form: Any) -> Hook:
        """Stored data needs no type arguments from `form`, as such values carry their own tags."""
        return self.record(cls)[1]

    def _field_loaders(self, form: Any) -> dict[str, Hook]:
        return {field.name: self._part(field.form)[1] for field in self._names.record(form).fields}

    def _record_pair(self, form: Any) -> Pair:
        cls = get_origin(form) or form
        record = self._names.record(cls)
        schema = schema_of(cls)
        fields = list(self._field_loaders(form).items())
        required = {field.name for field in record.fields if field.required}
        names = dict.fromkeys(field.name for field in record.fields)
        aliases = {
            field.name: None if field.alias in names else field.alias for field in record.fields
        }
        header = self._names.header(cls)
        current = self.current
        hooks = [
            (self._passed_through(field.form), self._part(field.form)[0]) for field in record.fields
        ]
        dump = record_dumper(cls, record, header, hooks, current)
        tracks_unset = record.tracks_unset
        if tracks_unset:
            dump = noting_unset(dump)

        def load(data: Any) -> Any:
            if type(data) is not dict:
                raise failure(data, cls.__name__)
            stored = data
            if data.get("$v", 1) != schema.version:
                data = cast(data, schema)
            values = {}
            try:
                for name, load_field in fields:
                    if name in data:
                        values[name] = load_field(data[name])
                    elif aliases[name] in data:
                        values[name] = load_field(data[aliases[name]])
                    elif name in required:
                        raise ConversionError(
                            "it is missing; give the field a default, or add an upcaster"
                        )
            except Exception as error:
                raise ConversionError.of(error, f".{name}") from None
            value = record.make(values)
            if tracks_unset and "$unset" in stored:
                mark_unset(value, stored, data)
            if current.reading is not None:
                newer = stored.get("$v", 1) > schema.version
                current.reading.note(value, stored, dump(value) if newer else header | names)
            return value

        return dump, load

    def _passed_through(self, form: Any) -> set[type]:
        """The classes that need no conversion under this annotation, very large ints aside."""
        options = members(form)
        own = (cls for cls in (str, bool, NoneType, int) if cls in options or Any in options)
        return {it for it in own if it not in self._conversions}

    def _fixed_tuple(self, forms: tuple[Any, ...]) -> Pair:
        def through(side: int, items: Any) -> list[Any]:
            if not isinstance(items, list | tuple) or len(items) != len(forms):
                raise ConversionError(f"it is not a tuple of {len(forms)}")
            return [self._part(form)[side](item) for form, item in zip(forms, items, strict=True)]

        return lambda value: through(0, value), lambda data: tuple(through(1, data))

    def _hints(self, form: Any) -> dict[str, Any]:
        return self._names.hints(get_origin(form) or form)

    def _typed_dict(self, cls: type, forms: dict[str, Any]) -> Pair:
        def through(side: int, items: Any) -> dict[str, Any]:
            if type(items) is not dict:
                raise failure(items, cls.__name__)
            return {key: self._part(forms.get(key, Any))[side](item) for key, item in items.items()}

        return lambda value: through(0, value), lambda data: through(1, data)


def _alternatives(form: Any) -> Iterator[tuple[type, Any]]:
    """The classes that a value of this annotation can have, each with its own annotation."""
    for option in members(form):
        cls = get_origin(option) or option
        args = get_args(option)
        if hasattr(option, "__supertype__"):
            yield from _alternatives(option.__supertype__)
        elif cls is Literal:
            yield from ((type(value), type(value)) for value in args)
        elif is_typeddict(cls):
            yield dict, option
        elif cls is Any or cls is object or not isinstance(cls, type) or is_protocol(cls):
            # Allow any class. That is safe, as every written value is read back and compared.
            yield from ((each, each) for each in (*_ANYTHING, object))
        elif cls.__module__ == abc.__name__:
            kinds = _MAPPINGS if issubclass(cls, abc.Mapping) else COLLECTIONS
            for kind in (each for each in kinds if issubclass(each, cls)):
                yield (
                    kind,
                    GenericAlias(kind, (*args, ...) if kind is tuple else args) if args else kind,
                )
        else:
            yield cls, option
