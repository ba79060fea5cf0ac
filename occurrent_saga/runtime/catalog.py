"""A runner's sagas and handlers, checked against each other and made ready to run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import cache, reduce
from operator import or_
from typing import Any, TypeAlias, get_origin
from urllib.parse import quote

from msgspec import Struct

from ..model.errors import DefinitionError, UnreadableError
from ..model.handlers import Context, Handler, Retry
from ..model.ids import digest
from ..model.inputs import Signal, Timeout
from ..model.saga import Saga
from ..model.storage import Codec, stored_name
from ..model.types import ByType, classes, parametrised, subclasses
from ..codec import Serializer
from ..stores.interface import Key
from .messages import DUPLICATE, MAX_ID_BYTES, Disposition, Message, checked_id

Handlers: TypeAlias = Mapping[Any, Callable[[Any, Context], object] | Handler]


class Definition:
    """One version of a saga."""

    def __init__(
        self, saga: Saga, handlers: ByType[Handler], keys: tuple[Any, ...], codec: Codec
    ) -> None:
        """`keys` are those of `handlers`, as they were written."""
        self.saga, self._handlers = saga, handlers
        self.fingerprint = saga.outline.fingerprint
        self.steps = {None, *(step.name for step in saga.outline.steps)}
        self.signals = tuple(cls for cls in saga.events if issubclass(cls, Signal))
        commands = saga.commands or (() if saga.outline.rigid else handlers.registered)
        self.types = (Timeout, *self.signals, *saga.stored_types, *_with_arguments(commands, keys))
        self.serializer = Serializer(self.types, codec | saga.codec)

    def handler_for(self, command: object) -> Handler:
        handler = self.saga.handler_for(command) or self._handlers[type(command)]
        if handler is None:
            name = type(command).__name__
            raise UnreadableError(f"{name} has no handler. Add handlers={{{name}: ...}}.")
        return handler

    def may_handle(self, name: str) -> bool:
        """Whether commands stored under this name can be read, and have a handler."""
        cls = self.serializer.names.classes.get(name)
        return cls is not None and (cls in self.saga.stored_types or bool(self._handlers[cls]))


class Program:
    """Every version of one saga that a runner has."""

    def __init__(self, versions: list[Definition], events: Serializer, retry: Retry) -> None:
        self.versions = {each.saga.version: each for each in versions}
        self.latest = self.versions[max(self.versions)]
        self.name, self.events, self.retry = self.latest.saga.name, events, retry
        self.transient = self.latest.saga.transient
        self.edition = 0
        """This code's rank among the releases that share a store."""


class Route(Struct, gc=False):
    key: Key
    opens: bool = False
    """Whether the event is one that starts an instance."""
    versions: set[int] | None = None
    """The versions that chose this id, if not all did."""
    disposition: Disposition = DUPLICATE
    """What came of delivering the event, once that is done."""


class Misroute(Route, gc=True, kw_only=True):
    """A correlator raised. The key is that of a stand-in, which keeps the event."""

    error: Exception


class Catalog:
    def __init__(
        self,
        sagas: Iterable[Saga],
        handlers: Handlers | None = None,
        codec: Codec | None = None,
        retry: Retry | None = None,
    ) -> None:
        """With no `handlers`, unlike with an empty mapping, no command is expected to have one."""
        sagas, codec = list(sagas), codec or Codec()
        pairs = [
            (cls, each if isinstance(each, Handler) else Handler(each))
            for form, each in (handlers or {}).items()
            for cls in classes(form)
        ]
        self.handlers = None if handlers is None else ByType(pairs)
        if problems := list(self._problems(sagas, [cls for cls, _ in pairs])):
            raise DefinitionError(*problems)
        events = [form for saga in sagas for form in event_types(saga)]
        keys = tuple(handlers or ())
        self.events = Serializer(events, reduce(or_, (it.codec for it in sagas), Codec()) | codec)
        Serializer([cls for cls, _ in pairs], codec)  # Refuses two commands under one name.
        self.programs = {
            name: Program(
                [Definition(it, ByType(pairs), keys, codec) for it in sagas if it.name == name],
                self.events,
                retry or Retry(),
            )
            for name in dict.fromkeys(it.name for it in sagas)
        }
        self._codec = codec
        self._takers = cache(self._programs_for)

    def _problems(self, sagas: list[Saga], handled: list[type]) -> Iterable[str]:
        for cls in {cls for cls in handled if handled.count(cls) > 1}:
            yield f"{cls.__name__} has two handlers. Keep one."
        seen = set()
        for saga in sagas:
            if not isinstance(saga, Saga):
                yield f"A {type(saga).__name__} is not a saga. Call .build() on it."
                continue
            if (saga.name, saga.version) in seen:
                yield f"Saga {saga.name!r} version {saga.version} is given twice. Keep one."
            seen.add((saga.name, saga.version))
            for cls in saga.commands:
                if self.handlers is not None and not self._handles(cls, self.handlers):
                    name = stored_name(cls)
                    yield (
                        f"Saga {saga.name!r} issues {name}, which has no handler. "
                        f"Add handlers={{{cls.__name__}: ...}}."
                    )

    def _handles(self, cls: type, handlers: ByType[Handler]) -> bool:
        """A base class is covered by a handler of its own, or by one for each kind of it."""
        kinds = subclasses(cls)
        return handlers[cls] is not None or (
            bool(kinds) and all(self._handles(each, handlers) for each in kinds)
        )

    def layout(self, saga: Saga, types: Iterable[Any]) -> dict[str, Any]:
        return Serializer(types, self._codec | saga.codec).names.layout()

    def enums(self, saga: Saga, types: Iterable[Any]) -> dict[str, type[Enum]]:
        return Serializer(types, self._codec | saga.codec).names.enums()

    def program(self, name: str) -> Program:
        if name not in self.programs:
            known = ", ".join(map(repr, self.programs)) or "none"
            raise DefinitionError(f"This runner has no saga {name!r}. It has {known}.")
        return self.programs[name]

    def _programs_for(self, cls: type) -> list[Program]:
        return [
            program
            for program in self.programs.values()
            if any(issubclass(cls, it.saga.events) for it in program.versions.values())
        ]

    def routes(self, message: Message) -> tuple[Route, ...]:
        """The instances that an event is for."""
        routes: tuple[Route, ...] = ()
        for program in self._takers(message.value.__class__):
            routes += route(program, message)
        return routes


def event_types(saga: Saga) -> list[Any]:
    """The types of the published events that a saga takes."""
    published = [cls for cls in saga.events if not issubclass(cls, Signal)]
    return _with_arguments(published, saga.stored_types)


def _with_arguments(named: Iterable[type], forms: tuple[Any, ...]) -> list[Any]:
    """Some classes, and each of `forms` that parametrises one of them or a subclass."""
    bases = tuple(named)
    origins = ((get_origin(form), form) for form in parametrised(forms))
    return [
        *bases,
        *(form for cls, form in origins if isinstance(cls, type) and issubclass(cls, bases)),
    ]


def route(program: Program, message: Message) -> tuple[Route, ...]:
    name, chosen = program.name, {}
    try:
        for version, definition in program.versions.items():
            saga = definition.saga
            if (id := saga.correlate(message.value, message.metadata)) is not None:
                id = _event_key(message) if saga.transient else checked_id(id, "An instance's id")
                if len(program.versions) == 1:
                    return (Route((name, id), isinstance(message.value, saga.starts)),)
                chosen[version] = id
    except Exception as error:
        return (Misroute((name, f"unrouted:{_event_key(message)}"), error=error),)
    return tuple(_split(name, chosen))


def _split(name: str, chosen: dict[int, str]) -> Iterator[Route]:
    for id in dict.fromkeys(chosen.values()):
        yield Route((name, id), False, {version for version in chosen if chosen[version] == id})


def _event_key(message: Message) -> str:
    source, id = message.event.key
    key = f"{quote(source, safe='')}/{quote(id, safe='')}".removeprefix("/")
    return key if len(key) < MAX_ID_BYTES // 2 else digest(source, id)
