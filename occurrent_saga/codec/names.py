"""Which class a stored name stands for.

Only classes that the program has declared, and their loaded subclasses, are ever found. Stored
text never causes an import.
"""

import sys
from collections import abc
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from typing import Any, Literal, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

from ..model.errors import DefinitionError
from ..model.storage import schema_of, stored_name
from ..model.types import members, parametrised, subclasses
from .pairs import COLLECTIONS, is_secret
from .records import Field, Record, describe, is_record, untyped_fields
from .scalars import SCALARS

_STANDARD_NAMES = {
    cls.__name__: cls for cls in (*SCALARS, abc.Mapping, abc.Sequence, abc.Collection)
}
"""Standard types that linters move under `if TYPE_CHECKING`, where annotations cannot find them."""


class _Unresolved(DefinitionError):
    """An annotation names something that is not known, or not yet."""


class Names:
    """The classes that a serializer knows, by their stored names.

    It starts with the `converted` classes and `forms`. Several can be given the same `records`,
    so that they inspect a class only once.
    """

    def __init__(
        self,
        converted: Collection[type],
        forms: Iterable[Any] = (),
        records: dict[type, Record] | None = None,
    ) -> None:
        self.classes: dict[str, type] = {}
        self.parametrised: dict[type, list[Any]] = {}
        """The forms, such as `Page[Item]`, in which each generic class was itself declared."""
        self._converted = set(converted)
        self._declared: set[type] = set()
        self._records: dict[type, Record] = {}
        self._shared = {} if records is None else records
        """Those whose annotations do not depend on what is declared here."""
        self._unresolved: set[type] = set()
        for form in (*converted, *forms):
            self.declare(form)
        for cls in converted:
            self.learn(cls)

    def declare(self, form: Any) -> None:
        """Make every class in a type annotation, and in those classes' fields, known."""
        self._declare(form, ())
        for member in parametrised(form):
            self.parametrised.setdefault(get_origin(member), []).append(member)
        # Classes defined in a function can name each other only once they are declared.
        for cls in list(self._unresolved):
            self._declare_fields(cls)

    def _declare(self, form: Any, within: tuple[Any, ...]) -> None:
        if form in within:
            return  # An alias that names itself.
        for member in members(form):
            cls = get_origin(member) or member
            inner = get_args(member)
            if cls is Literal:
                inner = tuple(map(type, inner))
            bounds = (getattr(member, name, None) for name in ("__supertype__", "__bound__"))
            for part in (*inner, *filter(None, bounds)):
                self._declare(part, (*within, form))
            if isinstance(cls, type) and cls is not Any and cls not in self._declared:
                self._declare_class(cls)

    def _declare_fields(self, cls: type) -> None:
        try:
            typed = is_typeddict(cls)
            forms = (
                self.hints(cls).values() if typed else [it.form for it in self.record(cls).fields]
            )
        except _Unresolved:
            self._unresolved.add(cls)
            return
        self._unresolved.discard(cls)
        for form in forms:
            self._declare(form, ())
        # A class that extends Page[Item] holds an Item, though no annotation of its own says so.
        for base in cls.__mro__:
            for extended in vars(base).get("__orig_bases__", ()):
                if is_record(get_origin(extended)):
                    for argument in get_args(extended):
                        self._declare(argument, ())

    def _declare_class(self, cls: type) -> None:
        builtin = cls.__module__ in ("builtins", "collections", "collections.abc")
        if builtin and cls is not object:
            return
        self._declared.add(cls)
        if is_typeddict(cls):
            self._declare_fields(cls)
        elif cls is not object:
            for kind in (cls, *_descendants(cls)):
                if self.is_named(kind):
                    self.learn(kind)

    def learn(self, cls: type) -> None:
        """Register a class under its stored name and its former names, and declare its fields."""
        if self.classes.get(stored_name(cls)) is cls:
            return
        schema = schema_of(cls)
        for name in (schema.name, *schema.former):
            other = self.classes.get(name, cls)
            if other is not cls and (
                other in self._declared or _definition_site(other) != _definition_site(cls)
            ):
                first = ".".join(_definition_site(other))
                second = ".".join(_definition_site(cls))
                raise DefinitionError(
                    f"{first} and {second} would both be stored "
                    f'as {name!r}. Give one another name with @stored("...").'
                )
        self.classes.update(dict.fromkeys((schema.name, *schema.former), cls))
        if is_record(cls) and cls not in self._converted:
            self._declare_fields(cls)

    def record(self, cls: type) -> Record:
        if cls not in self._records:
            if cls not in self._shared:
                with suppress(NameError):
                    self._shared[cls] = describe(cls, _resolved)
            self._records[cls] = self._shared.get(cls) or describe(cls, self.hints)
        return self._records[cls]

    def hints(self, cls: type, *, include_extras: bool = False) -> dict[str, Any]:
        """A class's annotations. Declared classes stand in for names that its module lacks."""
        with suppress(NameError):
            return _resolved(cls, include_extras=include_extras)
        known = _STANDARD_NAMES | {
            declared.__name__: declared for declared in (*self._declared, *self.classes.values())
        }
        for home in {base.__module__ for base in cls.__mro__} - {"builtins", "typing"}:
            known = {
                k: found for k, found in known.items() if not hasattr(sys.modules.get(home), k)
            }
        try:
            return _resolved(cls, known, include_extras=include_extras)
        except NameError as error:
            raise _Unresolved(
                f"The annotations of {cls.__name__} cannot be resolved: {error}. "
                "Define or import that name at the top of the class's module."
            ) from error

    def require(self, cls: type) -> None:
        """Learn a class that is about to be written, if a later process will find it too."""
        name = stored_name(cls)
        if self.classes.get(name) is not cls:
            if self._declared.isdisjoint(cls.__mro__[:-1]):
                raise ValueError(
                    f"{name} is not declared, so it could not be read back; name it in the "
                    "field's annotation, or in state=, entity=, events= or commands="
                )
            self.learn(cls)

    def find(self, name: str, place: str | None = None) -> type:
        """The class that is stored under a name.

        `place` is "module:qualname". With it, an undeclared class is also found, if it is loaded
        and defined there.
        """
        if name not in self.classes:
            site = place and tuple(place.split(":", 1))
            found = {
                cls
                for base in self._declared
                if place or base is not object
                for cls in _descendants(base)
                # The place is checked first: even hashing an unrelated class may warn or raise.
                if (base is not object or _definition_site(cls) == site)
                and self.is_named(cls)
                and name in (stored_name(cls), *schema_of(cls).former)
            }
            if len(found) != 1:
                raise ValueError(
                    f"{'several classes are' if found else 'no class is'} known as {name!r}; "
                    f"declare it, or if it was renamed add @stored(former=[{name!r}])"
                )
            self.learn(found.pop())
        return self.classes[name]

    def header(self, cls: type) -> dict[str, Any]:
        """The "$" keys that a record's data starts with.

        "$hide" lists the hidden fields, so that a reader with no classes can mask them.
        """
        schema = schema_of(cls)
        header: dict[str, Any] = {"$type": schema.name}
        if schema.version != 1:
            header["$v"] = schema.version
        fields = self.record(cls).fields
        if hidden := [
            field.name for field in fields if field.hidden or self.converts_hidden(field.form)
        ]:
            header["$hide"] = hidden
        if object in self._declared and self._declared.isdisjoint(cls.__mro__[:-1]):
            header["$class"] = ":".join(
                _definition_site(cls)
                # With `object` declared, any class may be stored, and a name may be ambiguous.
            )
        return header

    def converts_hidden(self, form: Any) -> bool:
        """Whether an annotation names a class that has a conversion, and holds a hidden value.

        A conversion may put that value anywhere in its data, so all of that data is masked.
        """
        converted = self._converted.intersection(self.reachable(form, into_records=False))
        return any(map(self.holds_hidden, converted))

    def holds_hidden(self, form: Any) -> bool:
        """Whether a value of this annotation may hold a hidden one, at any depth."""
        return any(
            is_secret(cls) or any(field.hidden for field in self._fields(cls))
            for cls in self.reachable(form, into_records=True)
        )

    def reachable(self, form: Any, *, into_records: bool) -> list[type]:
        """The classes in an annotation; with `into_records`, their subclasses and fields too."""
        found: list[type] = []
        forms = [form]
        for pending in forms:
            for member in members(pending):
                cls = get_origin(member) or member
                inner = [] if cls is Literal else list(get_args(member))
                inner.append(getattr(member, "__supertype__", None))
                if is_typeddict(cls):
                    with suppress(_Unresolved):
                        inner += self.hints(cls).values()
                elif isinstance(cls, type):
                    found.append(cls)
                    if into_records and (is_record(cls) or cls in self._converted):
                        inner += [*subclasses(cls), *(field.form for field in self._fields(cls))]
                forms += [new for new in inner if new not in forms]
        return found

    def _fields(self, cls: type) -> tuple[Field, ...]:
        """A record's fields, or none for another class. Annotations need not be resolvable."""
        if not is_record(cls):
            return ()
        try:
            return self.record(cls).fields
        except _Unresolved:
            return untyped_fields(cls)

    def enums(self) -> dict[str, type[Enum]]:
        """The declared enums that are stored by value, under their present and former names."""
        return {
            name: cls
            for name, cls in self.classes.items()
            if issubclass(cls, Enum) and cls not in self._converted
        }

    def enum_places(self) -> dict[str, type[Enum]]:
        """The same enums, by the places that hold them. There, a value does not name its enum.

        A place includes its class's schema version, since an upcaster may translate the values.
        """
        enums = self.enums().values()
        places: dict[str, type[Enum]] = {}

        def visit(place: str, form: Any, within: tuple[Any, ...]) -> None:
            options = () if form in within else members(form)
            found: set[Any] = set()
            for member in options:
                if get_origin(member) is Literal:
                    found.update(map(type, get_args(member)))
                elif isinstance(member, type):
                    found.add(member)
                elif hasattr(member, "__supertype__"):
                    visit(place, member.__supertype__, (*within, form))
                else:
                    for index, argument in enumerate(get_args(member)):
                        visit(f"{place}[{index}]", argument, (*within, form))
            if len(held := found.intersection(enums)) == 1:
                places[place] = held.pop()

        for name, cls in self.classes.items():
            for field in () if cls in self._converted else self._fields(cls):
                visit(f"{name}@{schema_of(cls).version}.{field.name}", field.form, ())
        return places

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
        fields = {field.name: _annotation_text(field.form) for field in self.record(cls).fields}
        return [schema_of(cls).version, fields]


def _resolved(
    cls: type, known: dict[str, type] | None = None, *, include_extras: bool = False
) -> dict[str, Any]:
    """Annotations may name the class itself, its nested classes and the `known` ones."""
    own = {cls.__name__: cls} | {
        name: nested
        for base in reversed(cls.__mro__)
        for name, nested in vars(base).items()
        if isinstance(nested, type) and nested.__qualname__ == f"{base.__qualname__}.{name}"
    }
    return get_type_hints(cls, localns=(known or {}) | own, include_extras=include_extras)


def classes_in(value: object, converted: tuple[type, ...]) -> tuple[type, ...]:
    """The class of a value, and those of the records and enum members that it holds at any depth.

    Values of the `converted` classes are not looked into.
    """
    found = {type(value): None}
    visited: set[int] = set()
    parts: list[Any] = [value]
    for part in parts:
        if id(part) in visited or isinstance(part, converted):
            continue
        visited.add(id(part))
        cls: Any = type(part)
        if is_record(cls):
            found[cls] = None
            parts += [getattr(part, field.name, None) for field in untyped_fields(cls)]
        elif isinstance(part, Enum):
            found[cls] = None
        elif isinstance(part, abc.Mapping):
            parts += [*part, *part.values()]
        elif isinstance(part, COLLECTIONS):
            parts += part
    return tuple(found)


def _annotation_text(form: Any, within: tuple[Any, ...] = ()) -> str:
    """An annotation as text that does not depend on module paths or the Python version."""
    spellings: list[str] = []
    for member in () if form in within else members(form):
        origin = get_origin(member) or member
        if origin is Literal:
            spellings += map(repr, get_args(member))
        else:
            name = stored_name(origin) if isinstance(origin, type) else "?"
            inner = (f"[{_annotation_text(arg, (*within, form))}]" for arg in get_args(member))
            spellings.append(name + "".join(inner))
    return "|".join(sorted(spellings))


def _definition_site(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


def _descendants(cls: type) -> Iterator[type]:
    for subclass in subclasses(cls):
        yield subclass
        yield from _descendants(subclass)
