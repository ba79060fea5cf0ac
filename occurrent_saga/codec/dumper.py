"""The function that turns a record into JSON data.

It runs several times for each event, so it is compiled for its class, as attrs compiles `__init__`.
"""

from collections.abc import Callable, Collection, Sequence
from keyword import iskeyword
from typing import Any

from .pairs import INTS, ConversionError, Hook
from .records import Record
from .unknown_fields import CurrentUnknownFields

_FIELD = """
    try:
        if type(f{at} := {get}) not in plain{at}{unless_small}:
            f{at} = dump{at}(f{at})
    except Exception as error:
        raise ConversionError.of(error, {path!r}) from None"""
_SMALL = f" and not (type(f{{at}}) is int and {INTS.start} <= f{{at}} < {INTS.stop})"
_UNDECLARED = """
    if ({may_hold_more}) and (name := record.undeclared(value)):
        raise ConversionError("it is not a field, so it would be lost; declare it", "." + name)"""
_DATA = """
    data = {{{items}}}"""
_FLAG = """
    if data[{name!r}] is False:
        del data[{name!r}]"""
_END = """
    return data | current.writing.of(value) if current.writing else data"""


def field_of_value(name: str) -> str:
    """The source of an expression that reads a field of the variable `value`."""
    is_spelled = name.isascii() and name.isidentifier() and not iskeyword(name)
    return f"value.{name}" if is_spelled else f"getattr(value, {name!r})"


def record_dumper(
    cls: type,
    record: Record,
    header: dict[str, Any],
    fields: Sequence[tuple[Collection[type], Hook]],
    current: CurrentUnknownFields,
) -> Hook:
    """Compile the function that dumps records of one class.

    `fields` has a pair for each field: the classes whose values need no conversion, and the hook
    that converts any other value. `header` holds the "$" keys that the data starts with.
    """
    names = [field.name for field in record.fields]
    scope: dict[str, Any] = {
        "ConversionError": ConversionError,
        "record": record,
        "current": current,
    }
    scope["names"] = set(names)
    source = "def dump(value):"
    for at, (name, (plain, dump)) in enumerate(zip(names, fields, strict=True)):
        scope |= {f"plain{at}": {*plain} - {int}, f"dump{at}": dump}
        small = _SMALL.format(at=at) if int in plain else ""
        source += _FIELD.format(
            at=at, get=field_of_value(name), unless_small=small, path=f".{name}"
        )
    scope |= {f"header{at}": it for at, it in enumerate(header.values())}
    items = [f"{key!r}: header{at}" for at, key in enumerate(header)]
    items += [f"{name!r}: f{at}" for at, name in enumerate(names)]
    if cls.__dictoffset__:  # Without a __dict__, a value can hold nothing but its fields.
        may_hold_more = "vars(value).keys() != names" if record.plain else "True"
        if record.tracks_unset:
            may_hold_more += " or value.__pydantic_extra__"
        source += _UNDECLARED.format(may_hold_more=may_hold_more)
    source += _DATA.format(items=", ".join(items))
    source += "".join(_FLAG.format(name=it.name) for it in record.fields if it.only_if_set)
    exec(source + _END, scope)
    compiled: Callable[[Any], Any] = scope["dump"]
    return compiled
