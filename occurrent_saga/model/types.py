"""Looking things up by class."""

from collections import deque
from collections.abc import Iterable
from types import NoneType, UnionType
from typing import Annotated, Any, Generic, TypeVar, Union, get_args, get_origin

V = TypeVar("V")

COLLECTIONS = frozenset({list, tuple, set, frozenset, dict, deque, type({}.values())})
"""The containers that are never an event. A subclass, such as a `NamedTuple`, may be one."""


def members(form: Any) -> tuple[Any, ...]:
    """The alternatives of a union, seen through aliases; any other type is its own only one."""
    if type(form) is type:
        return (form,)
    origin = get_origin(form)
    if origin in (Union, UnionType):
        return tuple(member for arg in get_args(form) for member in members(arg))
    if origin is Annotated:
        return members(get_args(form)[0])
    if type(form).__name__ == "TypeAliasType":
        return members(form.__value__)
    return (type(None) if form is None else form,)


def classes(form: Any) -> tuple[type, ...]:
    """The classes of a class, a union or a tuple of them. `Any` names none."""
    if isinstance(form, tuple):
        return tuple(cls for each in form for cls in classes(each))
    found = tuple(get_origin(each) or each for each in members(form) if each is not Any)
    if not all(isinstance(each, type) for each in found):
        raise TypeError(f"Expected a class or a union of classes, not {form!r}.")
    return found


def event_classes(form: Any) -> tuple[type, ...]:
    """Like `classes`, but it refuses a form that includes None or names no class."""
    found = classes(form)
    if NoneType in found and len(set(found)) > 1:
        raise TypeError(f"None is never an event. Leave it out of {form!r}.")
    if all(cls is NoneType for cls in found):
        raise TypeError(f"{form!r} names no event. Give an event's class, or a union of classes.")
    return found


def parametrised(form: Any) -> tuple[Any, ...]:
    """The members such as `Page[Item]`, whose arguments `classes` leaves out."""
    if isinstance(form, tuple):
        return tuple(member for each in form for member in parametrised(each))
    return tuple(member for member in members(form) if get_args(member))


def related(cls: type, others: tuple[type, ...]) -> bool:
    """Whether a value of `cls` can also be one of `others`."""
    return issubclass(cls, others) or any(issubclass(other, cls) for other in others)


def subclasses(cls: type) -> list[type]:
    """The direct subclasses. Adding slots replaces a class, and the one replaced is left out."""
    found: list[type] = type.__subclasses__(cls)
    return list({(it.__module__, it.__qualname__): it for it in found}.values())


def with_subclasses(bases: Iterable[type]) -> list[type]:
    """These classes and their subclasses at any depth, except the subclasses of `object`."""
    found = list(bases)
    for cls in found:
        found += [] if cls is object else subclasses(cls)
    return found


class ByType(dict[type, V | None], Generic[V]):
    """Maps a class to the value of its nearest registered base class, or to None."""

    def __init__(self, pairs: Iterable[tuple[type, V]] = ()) -> None:
        self.registered = dict(pairs)

    def __missing__(self, cls: type) -> V | None:
        bases = [base for base in cls.__mro__[:-1] if base in self.registered]
        bases += [base for base in self.registered if base is not object and issubclass(cls, base)]
        found = self[cls] = self.registered.get(bases[0] if bases else object)
        return found
