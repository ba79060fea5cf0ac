"""A runner's sagas and handlers, checked against each other and made ready to run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache, reduce
from operator import or_
from typing import Any, TypeAlias, get_origin

from ..codec import Serializer
from ..codec.names import Names
from ..codec.records import Record
from ..model.errors import DefinitionError, UnreadableError
from ..model.handlers import Context, Handler, Retry
from ..model.inputs import CancelRequested, Signal, Timeout
from ..model.saga import Saga
from ..model.storage import Codec, stored_name
from ..model.types import ByType, classes, parametrised, related, subclasses, with_subclasses
from .child_values import ChildValues

Handlers: TypeAlias = Mapping[Any, Callable[[Any, Context], object] | Handler]


class CompiledSaga:
    """One version of a saga, with its handlers and the serializer of its own values."""

    def __init__(
        self,
        saga: Saga,
        handlers: ByType[Handler],
        keys: tuple[Any, ...],
        codec: Codec,
        fallback: Handler | None,
        served: tuple[type, ...] | None,
        child_values: ChildValues,
        records: dict[type, Record],
    ) -> None:
        """`keys` are those of `handlers`, as they were written. `records` is as for `Names`."""
        self.saga = saga
        self.version = saga.version
        self.codec = codec | saga.codec
        self.fingerprint = saga.outline.fingerprint
        self.steps = {None, *(step.name for step in saga.outline.steps)}
        self.signals = tuple(cls for cls in saga.events if issubclass(cls, Signal))
        late = [cls for cls in saga.late.types if issubclass(cls, Signal)] if saga.late else []
        commands = saga.commands or (() if saga.own_handlers else handlers.registered)
        self.types = (
            Timeout,
            *self.signals,
            *late,
            *saga.stored_types,
            *_with_arguments(commands, keys),
        )
        self.serializer = Serializer(
            (*self.types, CancelRequested), self.codec | child_values.codec, records
        )
        self._records = records
        self.child_values = child_values
        self.shared_text = lru_cache(maxsize=1024)(lambda saved: self.serializer.write(saved)[0])
        """For the part of a state that `EventMemory` saves."""
        self._handlers = handlers
        self._fallback = fallback
        self._served = served
        self.serves_all = served is None
        self._served_names = {stored_name(cls) for cls in with_subclasses(served or ())}
        own = saga.own_handlers.by_name if saga.own_handlers else ()
        self._own_kinds = {name: f"{saga.name} {name}" for name in own}

    @cached_property
    def declared_names(self) -> dict[str, Names]:
        """The classes of its events under "events", and of its own data under its version."""
        scopes = {"events": event_types(self.saga), str(self.version): self.types}
        return {scope: self.names_of(types) for scope, types in scopes.items()}

    def names_of(self, types: Iterable[Any]) -> Names:
        """The classes that are stored with these types."""
        return Names(self.codec.conversions, types, self._records)

    @property
    def kinds(self) -> list[str]:
        """Every kind of call that it is known to have, and perhaps more."""
        if self.saga.own_handlers:
            return list(self._own_kinds.values())
        return [*self.serializer.names.classes]

    def kind_of(self, command: object) -> str:
        """A command's type is one kind of call in all sagas. A saga's own calls are its alone."""
        own = self.saga.own_handlers
        return self._own_kinds.get(own.name_of(command), "") if own else stored_name(type(command))

    def name_of(self, command: object) -> str:
        """What messages call a command."""
        own = self.saga.own_handlers
        return own.describe(command) if own else stored_name(type(command))

    def handler_for(self, command: object) -> Handler:
        own = self.saga.own_handlers
        handler = own.by_name.get(own.name_of(command)) if own else self._handlers[type(command)]
        handler = handler or self._fallback
        if handler is None:
            if own:
                raise UnreadableError(f"This code has no function for {own.describe(command)}.")
            name = type(command).__name__
            raise UnreadableError(f"{name} has no handler. Add handlers={{{name}: ...}}.")
        return handler

    def handler_of_kind(self, kind: str) -> Handler | None:
        if own := self.saga.own_handlers:
            return own.by_name.get(kind.removeprefix(f"{self.saga.name} "))
        return self._handlers[self.serializer.names.classes.get(kind, object)]

    def serves(self, kind: str) -> bool:
        """Whether this runner makes calls of a kind."""
        if self._served is None:
            return True
        if self.saga.own_handlers:
            return False
        cls = self.serializer.names.classes.get(kind)
        return issubclass(cls or object, self._served) or kind in self._served_names

    def may_issue(self, cls: type) -> bool:
        """False only if the saga's commands, or else this runner's handlers, rule a class out."""
        handled = self._handlers.registered if self._served is None and not self._fallback else ()
        known = self.saga.commands or tuple(handled)
        return not known or related(cls, known)

    def may_handle(self, name: str) -> bool:
        """Whether commands stored under this name can be read, and have a handler."""
        cls = self.serializer.names.classes.get(name)
        return cls is not None and (cls in self.saga.stored_types or bool(self._handlers[cls]))


class SagaVersions:
    """Every version of one saga that a runner has, and the runner's settings for it."""

    def __init__(
        self, versions: list[CompiledSaga], events: Serializer, retry: Retry, observed: bool
    ) -> None:
        self.versions = {compiled.saga.version: compiled for compiled in versions}
        self.latest = self.versions[max(self.versions)]
        self.name = self.latest.saga.name
        self.per_event = self.latest.saga.routing.per_event
        self.has_memory = any(compiled.saga.memory for compiled in versions)
        self.has_broadcasts = any(it.many for each in versions for it in each.saga.routing.by_key)
        self.serves_all = self.latest.serves_all
        self.events = events
        self.retry = retry
        self.observed = observed
        """If false, the engine makes only the observations that are worth a log line."""
        self.edition = 0
        """This code's rank among the releases that share a store. Set once, before any work."""

    def or_latest(self, version: int) -> CompiledSaga:
        """That version, or the latest if this runner lacks it."""
        return self.versions.get(version, self.latest)

    def serves(self, kind: str) -> bool:
        """A kind that is not known is any runner's to look into."""
        return (
            self.serves_all
            or not kind
            or any(compiled.serves(kind) for compiled in self.versions.values())
        )

    def takes(self, cls: type) -> bool:
        """Whether any version takes events of this class."""
        return any(issubclass(cls, compiled.saga.events) for compiled in self.versions.values())


class Registry:
    """Raises `DefinitionError` for sagas and handlers that do not fit together.

    With no `handlers`, unlike with an empty mapping, no command is expected to have one. `fallback`
    handles every command that has none. With `serves`, a class or union, no others are sent.
    """

    def __init__(
        self,
        sagas: Iterable[Saga],
        handlers: Handlers | None = None,
        *,
        codec: Codec | None = None,
        retry: Retry | None = None,
        observed: bool = False,
        fallback: Callable[[Any, Context], object] | None = None,
        serves: Any = None,
    ) -> None:
        served = None if serves is None else _served_classes(serves)
        sagas = list(sagas)
        codec = codec or Codec()
        pairs = [
            (cls, handler if isinstance(handler, Handler) else Handler(handler))
            for form, handler in (handlers or {}).items()
            for cls in classes(form)
        ]
        handled = [cls for cls, _ in pairs]
        self.handlers = None if handlers is None else ByType(pairs)
        if problems := list(_problems(sagas, handled, self.handlers, served)):
            raise DefinitionError(*problems)
        event_codec = reduce(or_, (saga.codec for saga in sagas), Codec()) | codec
        records: dict[type, Record] = {}
        events = [form for saga in sagas for form in event_types(saga)]
        self.events = Serializer(events, event_codec, records)
        Names(codec.conversions, handled, records)  # Refuses two commands under one name.
        keys = tuple(handlers or ())
        self.child_values = ChildValues(sagas, event_codec)
        compiled = [
            CompiledSaga(
                saga,
                ByType(pairs),
                keys,
                codec,
                fallback and Handler(fallback),
                served,
                self.child_values,
                records,
            )
            for saga in sagas
        ]
        self.sagas = {
            name: SagaVersions(
                versions=[version for version in compiled if version.saga.name == name],
                events=self.events,
                retry=retry or Retry(),
                observed=observed,
            )
            for name in dict.fromkeys(saga.name for saga in sagas)
        }
        self.compiled = [it for saga in self.sagas.values() for it in saga.versions.values()]

    def __getitem__(self, name: str) -> SagaVersions:
        if name not in self.sagas:
            known = ", ".join(map(repr, self.sagas)) or "none"
            raise DefinitionError(f"This runner has no saga {name!r}. It has {known}.")
        return self.sagas[name]

    def takes(self, cls: type) -> bool:
        """Whether any of the sagas takes events of this class."""
        return any(saga.takes(cls) for saga in self.sagas.values())


def _problems(
    sagas: list[Saga],
    handled: list[type],
    handlers: ByType[Handler] | None,
    served: tuple[type, ...] | None,
) -> Iterator[str]:
    for cls in {cls for cls in handled if handled.count(cls) > 1}:
        yield f"{cls.__name__} has two handlers. Keep one."
    yield from _limit_problems(handlers.registered.values() if handlers is not None else ())
    built = [saga for saga in sagas if isinstance(saga, Saga) and not saga.own_handlers]
    for cls in served or ():
        if not any(not saga.commands or related(cls, saga.commands) for saga in built):
            yield f"serves= names {cls.__name__}, which none of these sagas issues."
    seen = set()
    for saga in sagas:
        if not isinstance(saga, Saga):
            yield f"A {type(saga).__name__} is not a saga. Call .build() on it."
            continue
        if (saga.name, saga.version) in seen:
            yield f"Saga {saga.name!r} version {saga.version} is given twice. Keep one."
        seen.add((saga.name, saga.version))
        needed = saga.commands
        if served is not None:
            narrower = (cls for cls in served if issubclass(cls, saga.commands))
            needed = (*(cls for cls in needed if issubclass(cls, served)), *narrower)
        for cls in dict.fromkeys(needed):
            if handlers is not None and not _is_handled(cls, handlers):
                yield (
                    f"Saga {saga.name!r} issues {stored_name(cls)}, which has no handler. "
                    f"Add handlers={{{cls.__name__}: ...}}."
                )


def _limit_problems(handlers: Iterable[Handler]) -> Iterator[str]:
    terms = {(it.limit_name, it.concurrency, it.rate) for it in handlers if it.limit_name}
    names = [name for name, _, _ in terms]
    for name in sorted({name for name in names if names.count(name) > 1}):
        yield (
            f"The handlers with limit_name={name!r} have different limits. "
            "Give them the same concurrency and rate."
        )


def _served_classes(serves: Any) -> tuple[type, ...]:
    if not (served := classes(serves)):
        raise TypeError(f"serves= takes a command's class, or a union of classes, not {serves!r}.")
    return served


def _is_handled(cls: type, handlers: ByType[Handler]) -> bool:
    """A base class is covered by a handler of its own, or by one for each kind of it."""
    kinds = subclasses(cls)
    return handlers[cls] is not None or (
        bool(kinds) and all(_is_handled(kind, handlers) for kind in kinds)
    )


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
