"""Building blocks for conversions. A pair is two functions: to JSON data, and back."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Sized
from decimal import Decimal
from math import isfinite, isnan
from threading import local
from typing import Any

from ..model.storage import stored_name
from .stand_ins import plain

Hook = Callable[[Any], Any]
Pair = tuple[Hook, Hook]

COLLECTIONS = (list, tuple, set, frozenset, deque)
"""The classes that are stored as JSON arrays."""
MAX_ITEMS = 1_000_000
MAX_DEPTH = 100
INTS = range(-(2**63), 2**64)
"""The ints that are written as JSON numbers. Few parsers take a larger one."""


class ConversionError(Exception):
    """Why a value does not fit, and the path to it."""

    def __init__(self, why: str, path: str = "") -> None:
        self.why = why
        self.path = path

    @staticmethod
    def of(error: Exception, within: str = "") -> "ConversionError":
        if isinstance(error, ConversionError):
            return ConversionError(error.why, within + error.path)
        if isinstance(error, RecursionError):
            return ConversionError("it is nested too deeply, or holds itself", within)
        return ConversionError(str(error).rstrip(".") or type(error).__name__, within)


class Budget(local):
    """Counts the items of the value being written, to refuse a huge one before it is walked."""

    left = MAX_ITEMS

    def spend(self, items: Sized) -> None:
        self.left -= len(items)
        if self.left < 0:
            raise ConversionError(f"its collections hold more than {MAX_ITEMS:,} items in all")


def failure(value: object, wanted: str) -> ConversionError:
    name = type(value).__name__
    found = "None" if value is None else f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"
    return ConversionError(f"it is {found}, not {wanted}")


def tag_of(cls: type) -> str:
    # Many programs have a Counter of their own.
    return "collections.Counter" if cls is Counter else stored_name(cls)


def has_tags(data: Any) -> bool:
    """Whether JSON data has a "$type" at any depth."""
    if type(data) is dict:
        return "$type" in data or any(map(has_tags, data.values()))
    return type(data) is list and any(map(has_tags, data))


def json_scalar(cls: type) -> Pair:
    def dump(value: Any) -> Any:
        if type(value) is int and (cls is int or cls is float):
            return value if value in INTS else {"$type": "int", "$value": str(value)}
        if type(value) is not cls:
            if type(plain(value)) is cls:
                return dump(plain(value))
            raise failure(value, cls.__name__)
        if type(value) is float and not isfinite(value):
            if isnan(value):
                raise ConversionError("it is NaN, which equals nothing; use None")
            return {"$type": "float", "$value": str(value)}
        return value

    def load(data: Any) -> Any:
        if type(data) is cls:
            return data
        if type(data) is dict and data.get("$type") in ("int", "float"):
            data = (int if data["$type"] == "int" else float)(data["$value"])
        if type(data) is cls or (type(data) is int and cls is float):
            return data
        if type(data) is Decimal and cls is float:  # Foreign JSON with more digits than it needs.
            return float(data)
        raise failure(data, cls.__name__)

    return dump, load


def conversion(dump: Hook, load: Hook) -> Pair:
    """Wrap a user's conversion, and check that its `dump` gives plain JSON data.

    Otherwise the JSON encoder would silently turn a Decimal or an int key into text, and `load`
    would be given something other than what `dump` gave.
    """

    def checked(data: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise ConversionError(f"it is nested more than {MAX_DEPTH} deep")
        if isinstance(data, list | tuple):
            return [checked(it, depth + 1) for it in data]
        if isinstance(data, dict) and all(isinstance(key, str) for key in data):
            return {key: checked(item, depth + 1) for key, item in data.items()}
        if isinstance(data, str | bool | None) or (isinstance(data, float) and isfinite(data)):
            return float(data) if isinstance(data, float) else data
        if isinstance(data, int):
            return int(data)
        found = {dict: "a dict with keys that are not text", float: "NaN or infinity"}
        what = found.get(type(data), f"a {type(data).__name__}")
        raise ConversionError(f"its conversion's dump gave {what}, which is not JSON data")

    return lambda value: checked(dump(value)), load


def exactly(cls: type, dump: Hook, load: Hook) -> Pair:
    """A pair that refuses subclasses, and whose errors never quote the value."""

    def checked(value: Any) -> Any:
        if type(value) is not cls:
            raise failure(value, cls.__name__)
        return dump(value)

    def load_unquoted(data: Any) -> Any:
        try:
            return load(data)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            # Their own messages quote the value, which may be a secret.
            raise ConversionError(f"it is not a valid {cls.__name__}") from None

    return checked, untagging(cls, load_unquoted)


def untagging(cls: type, load: Hook) -> Hook:
    """Make `load` also accept tagged data, as written when the annotation was wider."""
    tag = tag_of(cls)
    return lambda data: load(
        data["$value"] if type(data) is dict and data.get("$type") == tag else data
    )


def optional(dump: Hook, load: Hook) -> Pair:
    return (
        lambda value: None if value is None else dump(value),
        lambda data: None if data is None else load(data),
    )


def literal(allowed: tuple[Any, ...], dump: Hook, load: Hook) -> Pair:
    def checked(data: Any) -> Any:
        if (value := load(data)) not in allowed:
            raise ConversionError(f"it is not one of {', '.join(map(repr, allowed))}")
        return value

    def checked_dump(value: Any) -> Any:
        checked(data := dump(value))
        return data

    return checked_dump, checked


def collection(cls: type, budget: Budget, dump_item: Hook, load_item: Hook) -> Pair:
    def dump(value: Any) -> Any:
        if cls is deque and value.maxlen is not None:
            raise ConversionError("its maxlen would be lost; use a tuple")
        if not value:
            return []
        budget.spend(value)
        return list(map(dump_item, value))

    def load(data: Any) -> Any:
        if type(data) is not list:
            raise failure(data, cls.__name__)
        return cls(map(load_item, data))

    return exactly(cls, dump, load)


def mapping(cls: Any, budget: Budget, keys: Pair, items: Pair) -> Pair:
    (dump_key, load_key) = keys
    (dump_item, load_item) = items

    def dump(value: Any) -> Any:
        if type(value) is not cls:
            raise failure(value, cls.__name__)
        if not value:
            return {}
        budget.spend(value)
        pairs = [(dump_key(key), dump_item(item)) for key, item in value.items()]
        if all(type(key) is str and key[:1] != "$" for key, _ in pairs):
            return dict(pairs)
        return {"$type": "dict", "$value": [list(pair) for pair in pairs]}

    def load(data: Any) -> Any:
        if type(data) is not dict:
            raise failure(data, "a mapping")
        pairs = data["$value"] if data.get("$type") == "dict" else data.items()
        value = {load_key(key): load_item(item) for key, item in pairs}
        return value if cls is dict else cls(value)

    return dump, untagging(cls, load) if cls is not dict else load


def is_secret(cls: type) -> bool:
    """Whether this is one of pydantic's secret types, such as SecretStr."""
    return hasattr(cls, "get_secret_value")


def _secret_error(name: str) -> ConversionError:
    example = f"Codec().convert({name}, dump={name}.get_secret_value, load={name})"
    conversion = example if name == "SecretStr" else f"a Codec with a conversion for {name}"
    return ConversionError(
        f"it is a {name}, which gives only asterisks to store. To store its value unencrypted, "
        f"and masked when shown, pass {conversion} as codec="
    )


def pydantic_type(cls: type, ordinary: Collection[type], dump_any: Hook, load_any: Hook) -> Pair:
    """The pair for one of pydantic's own types.

    Some, such as AwareDatetime, only constrain an `ordinary` value, which is stored as usual.
    """
    from pydantic import TypeAdapter

    adapter: TypeAdapter[Any] = TypeAdapter(cls)

    def dump(value: Any) -> Any:
        if is_secret(type(value)) and value.get_secret_value():
            raise _secret_error(type(value).__name__)
        if type(value) not in ordinary:
            return adapter.dump_python(value, mode="json")
        data = dump_any(value)
        # Loading validates untagged data, and may refuse or change one text but keep another.
        if type(data) is type(value) and type(read := load(data)) is type(value) and read != value:
            raise ConversionError("it would not read back equal")
        return data

    def load(data: Any) -> Any:
        tagged = type(data) is dict and "$type" in data
        return load_any(data) if tagged else adapter.validate_python(data)

    return dump, load
