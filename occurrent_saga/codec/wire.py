"""The pairs for data that is exchanged with other programs.

A store keys each field by its name in Python, so that changing an alias strands nothing. On the
wire, a class's own rules hold instead, and a whole number may be written as 250.0.
"""

from collections.abc import Callable
from decimal import Decimal
from functools import cache
from typing import Any, Union, get_args, get_origin

from msgspec import Struct

from ..model.storage import Codec, schema_of
from ..model.types import members
from .evolution import Data
from .generics import with_arguments
from .hooks import Hooks
from .names import Names
from .pairs import Hook, Pair, failure, has_tags
from .records import is_pydantic, is_record
from .wire_keys import Keys
from .wire_msgspec import StructRules, constraint_check
from .wire_pydantic import PydanticRules

_EXACT_FLOATS = 2**53
"""From here on, a float may be the rounding of another whole number."""
_MAX_DIGITS = 4300


class WireHooks(Hooks):
    def __init__(self, codec: Codec, names: Names) -> None:
        super().__init__(codec, names)
        self._pydantic = PydanticRules(names, self._conversions, self._part)
        self._struct: Callable[[Any], StructRules] = cache(StructRules)

    def _pair(self, form: Any) -> Pair:
        dump, load = super()._pair(form)
        options = members(form)
        if options == (int,) and int not in self._conversions:
            return dump, lambda data: load(_as_int(data))
        bare = {cls for option in options if self._is_bare(cls := get_origin(option) or option)}
        if not bare or (len(options) == 2 and type(None) in options):
            return dump, load

        def dump_bare(value: Any) -> Any:
            data = dump(value)
            if type(value) not in bare:
                return data
            is_struct = isinstance(value, Struct)
            content = self._struct(type(value)).to_array(data) if is_struct else data.get("root")
            return content if len(options) == 1 else {"$type": data["$type"], "$value": content}

        if len(options) > 1:
            return dump_bare, load
        (wrapper,) = bare

        def load_bare(data: Any) -> Any:
            # A tag may be that of the content.
            tag = data.get("$type") if type(data) is dict else None
            if issubclass(self._names.classes.get(str(tag), object), wrapper):
                return load(data)
            return self._record_loader(wrapper, options[0])(data)

        return dump_bare, load_bare

    def _is_bare(self, cls: Any) -> bool:
        """Whether a field holds this class's content alone, with no object around it."""
        if not is_record(cls) or cls in self._conversions or schema_of(cls).version != 1:
            return False
        if issubclass(cls, Struct):
            return bool(cls.__struct_config__.array_like)
        return getattr(cls, "__pydantic_root_model__", False)

    def _record_loader(self, cls: type, form: Any) -> Hook:
        declared = self._names.parametrised.get(cls)
        if declared and not get_args(form):
            # The data does not say whether it is a Page[Item] or a Page[User], so it may be either.
            columns = zip(*map(get_args, declared), strict=False)
            form = cls[tuple(Union[column] for column in columns)]  # type: ignore[index]  # noqa: UP007
        return self.record(form)[1]

    def _hints(self, form: Any) -> dict[str, Any]:
        return with_arguments(form, super()._hints(form))

    def _field_loaders(self, form: Any) -> dict[str, Hook]:
        fields = self._names.record(get_origin(form) or form).fields
        exact = with_arguments(form, {field.name: field.form for field in fields})
        return {field.name: self._field_loader(field.form, exact[field.name]) for field in fields}

    def _field_loader(self, written: Any, exact: Any) -> Hook:
        load_written = self._part(written)[1]
        if exact == written:
            return load_written

        def load(data: Any) -> Any:
            try:
                return self._part(exact)[1](data)
            except Exception:
                # A value does not know its type arguments, so `encode` tags what they describe.
                if not has_tags(data):
                    raise
                return load_written(data)

        return load

    def _record_pair(self, form: Any) -> Pair:
        cls = get_origin(form) or form
        if is_pydantic(cls):
            return self._pydantic.pair(form)
        dump_stored, load_stored = super()._record_pair(form)
        keys = Keys(self._names.record(cls), schema_of(cls))
        struct = self._struct(cls) if issubclass(cls, Struct) else None
        check = constraint_check(with_arguments(form, self._names.hints(cls, include_extras=True)))

        def dump(value: Any) -> Data:
            data = dump_stored(value)
            return keys.to_wire(struct.without_omitted(value, data) if struct else data)

        def load(data: Any) -> Any:
            if struct:
                data = struct.as_object(data)
            if type(data) is not dict:
                raise failure(data, cls.__name__)
            value = load_stored(keys.from_wire(data))
            check(value)
            return value

        return dump, load


def _as_int(data: Any) -> Any:
    """A whole number as an int. Anything else is left as it is."""
    if type(data) is float and data.is_integer() and abs(data) < _EXACT_FLOATS:
        return int(data)
    if type(data) is Decimal and data.is_finite() and data.adjusted() < _MAX_DIGITS:
        return int(data) if data == data.to_integral_value() else data
    return data
