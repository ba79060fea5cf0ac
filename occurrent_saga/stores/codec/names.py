"""Which class a stored name stands for.

Only classes that the program has declared, and their loaded subclasses, are ever found. Stored
text never causes an import.
"""

from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any, Literal, get_args, get_origin, get_type_hints

from typing_extensions import is_typeddict

from ...model.errors import DefinitionError
from ...model.storage import schema_of, stored_name
from ...model.types import members, subclasses
from .records import Record, describe, is_record


class Names:
    def __init__(self, converted: Iterable[type]) -> None:
        self.classes: dict[str, type] = {}
        self._converted = set(converted)
        self._declared: set[type] = set()
        self._records: dict[type, Record] = {}

    def declare(self, form: Any) -> None:
        """Make every class in a type annotation, and in those classes' fields, known."""
        for member in members(form):
            cls = get_origin(member) or member
            if cls is Literal:
                for value in get_args(member):
                    self.declare(type(value))
                continue
            for inner in (*get_args(member), getattr(member, "__supertype__", None)):
                if inner not in (None, ...):
                    self.declare(inner)
            if isinstance(cls, type) and cls is not Any and cls not in self._declared:
                self._declare_class(cls)

    def _declare_class(self, cls: type) -> None:
        builtin = cls.__module__ in ("builtins", "collections", "collections.abc")
        if builtin and cls is not object:
            return
        self._declared.add(cls)
        if is_typeddict(cls):
            for form in get_type_hints(cls).values():
                self.declare(form)
        elif cls is not object:
            for each in (cls, *_descendants(cls)):
                if self.is_named(each):
                    self.learn(each)

    def learn(self, cls: type) -> None:
        if self.classes.get(stored_name(cls)) is cls:
            return
        schema = schema_of(cls)
        for name in (schema.name, *schema.former):
            other = self.classes.get(name, cls)
            if other is not cls and (other in self._declared or _place(other) != _place(cls)):
                raise DefinitionError(
                    f"{'.'.join(_place(other))} and {'.'.join(_place(cls))} would both be stored "
                    f'as {name!r}. Give one another name with @stored("...").'
                )
        self.classes.update(dict.fromkeys((schema.name, *schema.former), cls))
        if is_record(cls) and cls not in self._converted:
            for field in self.record(cls).fields:
                self.declare(field.form)

    def record(self, cls: type) -> Record:
        if cls not in self._records:
            known = {each.__name__: each for each in (*self._declared, *self.classes.values())}
            try:
                self._records[cls] = describe(cls, known)
            except NameError as error:
                raise DefinitionError(
                    f"The annotations of {cls.__name__} cannot be resolved: {error}. "
                    "Import that name where the class is defined."
                ) from error
        return self._records[cls]

    def require(self, cls: type) -> None:
        """Learn a class that is about to be written, if a later process will find it too."""
        name = stored_name(cls)
        if self.classes.get(name) is not cls:
            if not issubclass(cls, tuple(self._declared - {object})):
                raise ValueError(
                    f"{name} is not declared, so it could not be read back; name it in the "
                    "field's annotation, or in state=, entity=, events= or commands="
                )
            self.learn(cls)

    def find(self, name: str) -> type:
        if name not in self.classes:
            found = {
                cls
                for base in self._declared
                for cls in _descendants(base)
                if self.is_named(cls) and name in (stored_name(cls), *schema_of(cls).former)
            }
            modules = {cls.__module__ for cls in self._declared}
            found = {cls for cls in found if cls.__module__ in modules} or found
            if len(found) != 1:
                raise ValueError(
                    f"{'several classes are' if found else 'no class is'} known as {name!r}; "
                    f"declare it, or if it was renamed add @stored(former=[{name!r}])"
                )
            self.learn(found.pop())
        return self.classes[name]

    def is_named(self, cls: type) -> bool:
        return is_record(cls) or issubclass(cls, Enum) or cls in self._converted

    def layout(self) -> dict[str, Any]:
        """The declared classes' schema versions and shapes, as plain data."""
        return {name: self._shape(cls) for name, cls in sorted(self.classes.items())}

    def _shape(self, cls: type) -> Any:
        if issubclass(cls, Enum):
            return [1, list(cls.__members__)]
        if cls in self._converted:
            return [1, None]
        fields = {field.name: _spelled(field.form) for field in self.record(cls).fields}
        return [schema_of(cls).version, fields]


def _spelled(form: Any) -> Any:
    """An annotation in words that no module path or Python version changes."""
    spellings: list[str] = []
    for member in members(form):
        origin = get_origin(member) or member
        if origin is Literal:
            spellings += map(repr, get_args(member))
        else:
            name = stored_name(origin) if isinstance(origin, type) else "?"
            spellings.append(name + "".join(f"[{_spelled(arg)}]" for arg in get_args(member)))
    return "|".join(sorted(spellings))


def _place(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


def _descendants(cls: type) -> Iterator[type]:
    for each in subclasses(cls):
        yield each
        yield from _descendants(each)
