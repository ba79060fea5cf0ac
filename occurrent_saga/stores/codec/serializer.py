"""The checked round trip."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import product
from operator import attrgetter
from types import NoneType
from typing import Any

import orjson

from ...model.errors import EncodingError, UnreadableError
from ...model.storage import Codec, stored_name
from ...model.types import members
from .evolution import Leftovers
from .hooks import Hooks, Misfit, heading
from .names import Names
from .records import is_record

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 100

_EXACT = frozenset({str, int, bool, NoneType})


class Serializer:
    """Reads and writes values of the given types, their fields' types and their subclasses."""

    def __init__(self, types: Iterable[Any] = (), codec: Codec | None = None) -> None:
        self._codec = codec or Codec()
        self.names = Names(self._codec.conversions)
        for form in (*self._codec.conversions, *types):
            self.names.declare(form)
        for cls in self._codec.conversions:
            self.names.learn(cls)
        self._dump, self._load = Hooks(self._codec, self.names).pair(Any)
        self._shortcuts: dict[type, Callable[[Any], bytes | None] | None] = {}
        self._fields = cache(lambda cls: [it.name for it in self.names.record(cls).fields])

    def write(self, value: Any, *, learn: bool = False) -> tuple[str, Any]:
        """The value's text, and an equal value that the caller cannot change any more.

        With `learn`, the value's own class need not have been declared.
        """
        cls: Any = type(value)
        if shortcut := self._shortcuts.get(cls):
            text = shortcut(value)
            if text is not None and len(text) <= MAX_BYTES:
                return text.decode(), value
        try:
            if learn and self.names.is_named(cls):
                self.names.learn(cls)
            text = _dumps(self._dump(value))
            if len(text) > MAX_BYTES:
                raise Misfit(f"it takes {len(text):,} bytes, and the limit is {MAX_BYTES:,}")
            copy = self._load(orjson.loads(text))
            self._compare(value, copy, 0)
        except Exception as error:
            misfit = Misfit.of(error)
            message = f"{cls.__name__}{misfit.path[:200]} cannot be stored: {misfit.why}."
            raise EncodingError(message) from None
        if cls not in self._shortcuts:
            self._shortcuts[cls] = self._shortcut(cls)
        return text.decode(), copy

    def knows(self, cls: type) -> bool:
        return self.names.classes.get(stored_name(cls)) is cls

    def read(self, data: Any) -> Any:
        """The value of parsed JSON data."""
        try:
            return self._load(data)
        except Exception as error:
            misfit = Misfit.of(error)
            name = data.get("$type", "A value") if type(data) is dict else "A value"
            message = f"{name}{misfit.path} cannot be read: {misfit.why}."
            raise UnreadableError(message) from None

    def leftovers(self, into: Leftovers, data: Any, value: Any) -> None:
        """Note the parts of `data` that `value`, which was read from it, does not hold."""
        into.collect(data, self._dump(value))

    def _shortcut(self, cls: type) -> Callable[[Any], bytes | None] | None:
        """A frozen record of strings, ints and bools that has the right types needs no reading."""
        if not is_record(cls) or cls in self._codec.conversions:
            return None
        record = self.names.record(cls)
        options = [members(field.form) for field in record.fields]
        if not record.plain or not all(_EXACT.issuperset(each) for each in options):
            return None
        if sum(len(each) > 1 for each in options) > 8:
            return None
        allowed, head, names = set(product(*options)), heading(cls, record), self._fields(cls)
        # Two more names make attrgetter give a tuple, however few fields there are.
        get = attrgetter(*names, "__class__", "__class__")
        allowed = {(*types, type(cls), type(cls)) for types in allowed}

        def write(value: Any) -> bytes | None:
            values = get(value)
            if tuple(map(type, values)) not in allowed:
                return None
            data = head.copy()
            data.update(zip(names, values, strict=False))
            try:
                return orjson.dumps(data)
            except orjson.JSONEncodeError:
                return None

        return write

    def _compare(self, value: Any, copy: Any, depth: int) -> None:
        cls: Any = value.__class__
        if type(value) is not type(copy):
            raise Misfit(f"it is a {cls.__name__}, and would read back as a {type(copy).__name__}")
        if depth > MAX_DEPTH:
            raise Misfit(f"it is nested more than {MAX_DEPTH} deep")
        pairs: Iterable[tuple[Any, Any, Any]] = ()
        if cls in self._codec.conversions:
            same = value == copy or cls.__eq__ is object.__eq__
        elif is_record(cls):
            pairs = [(it, getattr(value, it), getattr(copy, it)) for it in self._fields(cls)]
            # Fields are all that is stored, so a value must hold nothing else.
            same = _extras(value) == _extras(copy)
        elif isinstance(value, dict):
            same = list(value) == list(copy)
            pairs = zip(value, value.values(), copy.values(), strict=False)
        elif cls in (list, tuple, deque):
            same = len(value) == len(copy)
            pairs = zip(range(len(value)), value, copy, strict=False)
        elif cls is datetime:
            same = value.isoformat() == copy.isoformat()
        else:
            same = value == copy
        for key, item, other in pairs:
            if type(item) is type(other) and type(item) in _EXACT and item == other:
                continue
            try:
                self._compare(item, other, depth + 1)
            except Misfit as misfit:
                raise Misfit.of(misfit, f".{key}" if is_record(cls) else "[...]") from None
        if not same:
            raise Misfit("it would not read back equal")


def _extras(record: Any) -> Any:
    return getattr(record, "__pydantic_extra__", 0), getattr(record, "__pydantic_private__", 0)


def _dumps(data: Any) -> bytes:
    try:
        return orjson.dumps(data)
    except orjson.JSONEncodeError as error:
        if "Recursion" in str(error):
            raise Misfit(f"it is nested more than {MAX_DEPTH} deep") from None
        for key, item in data.items() if type(data) is dict else ():
            with suppress(orjson.JSONEncodeError):
                orjson.dumps(item)
                continue
            raise Misfit(str(error), f".{key}") from None
        raise
