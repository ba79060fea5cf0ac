"""The serializer, which checks that whatever it writes reads back equal."""

from collections import deque
from collections.abc import Iterable
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from msgspec import json

from ..model.errors import EncodingError, UnreadableError
from ..model.storage import Codec, stored_name
from ..model.text import to_json
from .hooks import Hooks
from .names import Names
from .pairs import COLLECTIONS, MAX_DEPTH, ConversionError, Hook, Pair
from .records import Record, is_pydantic, is_record, validate
from .round_trips import JSON_EXACT, RoundTripCache
from .stand_ins import plain
from .unknown_fields import UnknownFields
from .wire import WireHooks

MAX_BYTES = 16 * 2**20


class Serializer:
    """Reads and writes values of the given types, their fields' types and their subclasses."""

    def __init__(
        self,
        types: Iterable[Any] = (),
        codec: Codec | None = None,
        records: dict[type, Record] | None = None,
    ) -> None:
        """`records` is as for `Names`."""
        self._codec = codec or Codec()
        self.names = Names(self._codec.conversions, types, records)
        self._hooks = hooks = Hooks(self._codec, self.names)
        (self._dump, self._load) = hooks.pair(Any)
        self._current = hooks.current
        self._round_trips = RoundTripCache(self.names, self._codec.conversions)
        self._flat: dict[type, Hook] = {}
        """Dump hooks of the records whose values all have one signature, which has read back."""
        self._fields = cache(lambda cls: [it.name for it in self.names.record(cls).fields])

    def write(self, value: Any, *, learn: bool = False, copy: bool = True) -> tuple[str, Any]:
        """The value's text, and an equal value that the caller cannot change any more.

        With `learn`, the value's own class need not have been declared. Without `copy`, None is
        given in place of a copy that was not needed to check the value.
        """
        cls = type(value)
        try:
            flat = self._flat.get(cls)
            if not flat and learn and self.names.is_named(cls):
                self.names.learn(cls)
            data = flat(value) if flat else self._dump(value)
            try:
                text = to_json(data)
            except (TypeError, ValueError) as error:
                raise _unencodable(data, error) from None
            if len(text) > MAX_BYTES:
                raise ConversionError(
                    f"it takes {len(text):,} bytes, and the limit is {MAX_BYTES:,}"
                )
            return text.decode(), value if flat else self._checked(value, text, copy)
        except Exception as error:
            failure = ConversionError.of(error)
            message = f"{cls.__name__}{failure.path[:200]} cannot be stored: {failure.why}."
            raise EncodingError(message) from None

    def _checked(self, value: Any, text: bytes, copy: bool) -> Any:
        signature = self._round_trips.signature(value)
        immutable = self._round_trips.proven.get(signature)
        if immutable:
            return value
        if immutable is not None and not copy:
            return None
        read = self._load(json.decode(text))
        if immutable is None:
            self._compare(value, read, 0)
            if signature:
                self._round_trips.prove(signature)
            if isinstance(signature, type) and is_record(signature):
                self._flat[signature] = self._hooks.record(signature)[0]
        return read

    def knows(self, cls: type) -> bool:
        return self.names.classes.get(stored_name(cls)) is cls

    def read(self, data: Any, unknown_fields: UnknownFields | None = None) -> Any:
        """The value of parsed JSON data. What it has no place for is added to `unknown_fields`."""
        self._current.reading = unknown_fields
        try:
            if type(data) is dict and data.get("$class"):
                self.names.find(data["$type"], data["$class"])
            return self._load(data)
        except Exception as error:
            raise _unreadable(data, error) from None
        finally:
            self._current.reading = None

    def encode(self, value: Any) -> Any:
        """A value as JSON data for another program, with the keys that its classes ask for."""
        checked = self.write(value, learn=True, copy=False)[1]
        dump, _ = self._wire
        try:
            return json.decode(to_json(dump(value if checked is None else checked)))
        except Exception as error:
            failure = ConversionError.of(error)
            message = f"{type(value).__name__}{failure.path} cannot be sent: {failure.why}."
            raise EncodingError(message) from None

    def decode(self, data: Any) -> Any:
        """The validated value of JSON data from `encode`, or from another program."""
        _, load = self._wire
        try:
            value = load(_with_plain_dicts(data))
        except Exception as error:
            raise _unreadable(data, error) from None
        self._validate(value, pydantic=False)
        return value

    def decode_stored(self, data: Any) -> Any:
        """The validated value of stored data that has left the store, and may have been edited.

        Its keys are the fields' own names, so the naming rules of `decode` must not apply.
        """
        try:
            plain = _with_plain_dicts(data)
        except RecursionError as error:
            raise _unreadable(data, error) from None
        value = self.read(plain)
        self._validate(value)
        return value

    @cached_property
    def _wire(self) -> Pair:
        return WireHooks(self._codec, self.names).pair(Any)

    def unknown_fields(self) -> UnknownFields:
        return UnknownFields(self._fields)

    def restored(self, value: Any, unknown_fields: UnknownFields) -> str:
        """The text of a value that `write` has accepted, with its unknown fields put back."""
        self._current.writing = unknown_fields
        try:
            return to_json(self._dump(value)).decode()
        finally:
            self._current.writing = None

    def _validate(self, value: Any, *, pydantic: bool = True) -> None:
        """Run the classes' validators. `read` skips them, as it trusts the store.

        Without `pydantic`, its classes are passed over, since it has built them itself.
        """
        cls: Any = type(value)
        parts: Iterable[Any] = ()
        if is_record(cls) and cls not in self._codec.conversions:
            fields = {name: getattr(value, name) for name in self._fields(cls)}
            try:
                if pydantic or not is_pydantic(cls):
                    validate(value, fields)
            except (TypeError, ValueError) as error:
                # A validator's message may quote any field.
                secret = "$hide" in self.names.header(cls)
                why = "a validator refused it" if secret else error
                raise UnreadableError(f"{cls.__name__} is not valid: {why}") from None
            parts = fields.values()
        elif isinstance(value, (dict, *COLLECTIONS)):
            parts = value.values() if isinstance(value, dict) else value
        for part in parts:
            if type(part) not in JSON_EXACT:
                self._validate(part, pydantic=pydantic)

    def _compare(self, value: Any, copy: Any, depth: int) -> None:
        cls: Any = value.__class__
        if type(value) is not type(copy) and type(plain(value)) is not type(copy):
            raise ConversionError(
                f"it is a {cls.__name__}, and would read back as a {type(copy).__name__}"
            )
        if depth > MAX_DEPTH:
            raise ConversionError(f"it is nested more than {MAX_DEPTH} deep")
        pairs: Iterable[tuple[Any, Any, Any]] = ()
        if cls in self._codec.conversions:
            same = value == copy or cls.__eq__ is object.__eq__
        elif is_record(cls):
            pairs = [
                (name, getattr(value, name), getattr(copy, name)) for name in self._fields(cls)
            ]
            same = True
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
            if type(item) is type(other) and type(item) in JSON_EXACT and item == other:
                continue
            try:
                self._compare(item, other, depth + 1)
            except ConversionError as failure:
                raise ConversionError.of(
                    failure, f".{key}" if is_record(cls) else "[...]"
                ) from None
        if not same:
            raise ConversionError("it would not read back equal")


def _with_plain_dicts(data: Any) -> Any:
    """A parser, or a `Reader`, may give a subclass of dict."""
    if isinstance(data, dict):
        return {
            key: value if type(value) in JSON_EXACT else _with_plain_dicts(value)
            for key, value in data.items()
        }
    return list(map(_with_plain_dicts, data)) if isinstance(data, list) else data


def _unreadable(data: Any, error: Exception) -> UnreadableError:
    failure = ConversionError.of(error)
    name = data.get("$type", "A value") if type(data) is dict else "A value"
    return UnreadableError(f"{name}{failure.path} cannot be read: {failure.why}.")


def _unencodable(data: Any, error: Exception) -> ConversionError:
    why = "it holds half a surrogate pair" if isinstance(error, UnicodeError) else str(error)
    for key, item in data.items() if type(data) is dict else ():
        try:
            to_json(item)
        except (TypeError, ValueError):
            return ConversionError(why, f".{key}")
    return ConversionError(why)
