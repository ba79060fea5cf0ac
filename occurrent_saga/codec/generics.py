"""Putting a generic class's type arguments into the annotations of its fields."""

from inspect import get_annotations
from typing import Any, Generic, Protocol, TypeVar, get_args, get_origin


def with_arguments(form: Any, hints: dict[str, Any]) -> dict[str, Any]:
    """The hints of a class such as `Page[Item]`, or of one that extends it, with `Item` for `T`."""
    cls = get_origin(form) or form
    arguments: dict[type, dict[Any, Any]] = {}

    def bind(base: Any) -> None:
        origin = get_origin(base) or base
        given = dict(zip(getattr(origin, "__parameters__", ()), get_args(base), strict=False))
        arguments.setdefault(origin, given)
        for parent in vars(origin).get("__orig_bases__", getattr(origin, "__bases__", ())):
            if get_origin(parent) not in (Generic, Protocol):
                bind(_substituted(parent, given))

    bind(form)
    # Two classes of one hierarchy may use the same variable for different things.
    owners = {name: base for base in reversed(cls.__mro__) for name in _annotated(base)}
    return {
        name: _substituted(hint, arguments.get(owners.get(name, cls), {}))
        for name, hint in hints.items()
    }


def _annotated(cls: type) -> list[str]:
    """The names that a class itself annotates."""
    try:
        return list(get_annotations(cls))
    except NameError:  # From Python 3.14, this evaluates them.
        return []


def _substituted(form: Any, arguments: dict[Any, Any]) -> Any:
    if isinstance(form, TypeVar):
        return arguments.get(form, form)
    variables = getattr(form, "__parameters__", ()) if get_origin(form) else ()
    if arguments and variables and all(isinstance(each, TypeVar) for each in variables):
        return form[tuple(arguments.get(each, each) for each in variables)]
    return form
