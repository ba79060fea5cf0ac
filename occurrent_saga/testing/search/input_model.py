"""The inputs that a search may give its sagas: events, entities, and replies to commands."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from inspect import isabstract
from typing import Any, TypeAlias
from warnings import warn

from attrs import evolve
from hypothesis import strategies as st
from msgspec import Struct

from ...codec.names import Names
from ...codec.records import is_record
from ...model.effects import Issue, Publish, Spawn, Subscribe
from ...model.errors import EncodingError
from ...model.inputs import NO_HEADERS, Begun, Envelope, Metadata, Signal
from ...model.outline import BranchOutline, Outline
from ...model.saga import Saga
from ...model.storage import stored_name
from ...model.types import ByType, classes
from ..moves import event_of
from ..script import START, Fault
from ..simulation import Applied
from ..system import System
from ..values import changed, fields
from .choices import ChoiceSource, Sampler
from .correlation import Correlation, IdFields
from .generator import Refused, SeenValues, ValueGenerator, remedy
from .literals import literals, may_publish

Strategies: TypeAlias = Mapping[Any, st.SearchStrategy[Any]]
Replies: TypeAlias = Mapping[Any, Any]

_TRIES = 25
_KEYS_REMEMBERED = 4


class Target(Struct, frozen=True):
    """Where an event should go. `id` is a key if the saga finds that class of event by key."""

    saga: str
    id: str | None = None


class InputModel:
    """The event types of some sagas, how to generate each, and which commands each answers."""

    def __init__(
        self,
        system: System,
        strategies: Strategies | None,
        replies: Replies | None,
        sampler: Sampler,
        *,
        instances: int,
        repeats: bool,
    ) -> None:
        if instances < 1:
            raise ValueError("instances must be 1 or more.")
        self.system = system
        self.instances = instances
        """How many instances of each saga a run starts from outside."""
        self.repeats = repeats
        """Whether an event may be published twice with no id to show it."""
        self.strategies = dict(strategies or {})
        for form, strategy in self.strategies.items():
            if not isinstance(strategy, st.SearchStrategy):
                raise TypeError(f"strategies= gives {form} no strategy. Try st.just(value).")
        sagas = system.sagas.values()
        self.entities = {saga.name: saga.entity for saga in sagas if saga.entity}
        names = Names(())
        for saga in sagas:
            for form in (*saga.events, *saga.stored_types):
                names.declare(form)
        self.generator = ValueGenerator(self.strategies, names, literals(sagas))
        self.samples: dict[type, list[Any]] = {}
        self.correlations = {saga.name: self._correlation(saga, sampler) for saga in sagas}
        self.replies = self._replies(replies or {})
        self.answers = {cls for kinds in self.replies.registered.values() for cls in kinds or ()}
        self.awaited = {
            (saga.name, step.name): [
                cls
                for cls in self.correlations[saga.name].events
                if any(is_named(cls, branch.events) for branch in step.branches)
                or (cls in self.correlations[saga.name].topics and not saga.entity)
            ]
            for saga in sagas
            for step in saga.outline.steps
        }
        """The events that each step names. A flow also waits for whatever it subscribes to."""

        # A saga does not declare the rest, so it is learnt from runs.
        self.commands: dict[type, None] = {}
        """The classes that have been issued, apart from transactions' calls."""
        self.keys: dict[tuple[str, str], list[str]] = {}
        """Some of the keys that have been held, by saga and topic."""
        self._internal: set[type | str] = set()
        """The events that the sagas give each other, and the names of the sagas they spawn."""

    def _correlation(self, saga: Saga, sampler: Sampler) -> Correlation:
        events = {}
        for cls in self._event_classes(saga):
            if cls not in self.samples:
                self.samples[cls] = self._samples(cls, sampler)
            events[cls] = list(map(event_of, self.samples[cls]))
        return Correlation(saga, events, self.generator.constants[str])

    def _event_classes(self, saga: Saga) -> list[type]:
        named = {name for branch in branches_of(saga.outline) for name in branch.events}
        found = list[type]()
        for cls in saga.events:
            if _takes(saga, cls):
                itself = stored_name(cls) in named and is_record(cls) and not isabstract(cls)
                found += [*[cls] * itself, *(self.generator.kinds(cls) or [cls])]
        found += [it for it in self.strategies if isinstance(it, type) and _takes(saga, it)]
        # Classes with a strategy come first, so that the instance's id comes from the user's
        # values.
        return sorted(dict.fromkeys(found), key=lambda cls: cls not in self.strategies)

    def _samples(self, cls: type, sampler: Sampler) -> list[Any]:
        """Some events of a class that a runner would accept, the simplest first."""
        found = []
        cause = None
        for attempt in range(40 * _TRIES):
            try:
                made = self.generator.record(
                    cls, sampler.choices if attempt else sampler.simplest, SeenValues()
                )
                self.system.check(event_of(made))
                found.append(made)
            except (Refused, EncodingError) as error:
                cause = error
            if len(found) == _TRIES:
                break
        if not found:
            raise Fault(type(cause), f"{cause}\n{remedy(cls)}") from cause
        return found

    def _replies(self, given: Replies) -> ByType[list[type]]:
        events = dict.fromkeys(cls for it in self.correlations.values() for cls in it.events)
        replies = {}
        for form, answering in given.items():
            bases = classes(tuple(answering) if isinstance(answering, Iterable) else answering)
            for command in classes(form):
                replies[command] = [cls for cls in events if issubclass(cls, bases)]
                if not replies[command] and self.system.registry.takes(command):
                    raise TypeError(
                        "replies= maps a command to the events that answer it, but "
                        f"{command.__name__} is an event. Swap the two."
                    )
                if bases and not replies[command]:
                    named = " | ".join(base.__name__ for base in bases)
                    warn(f"replies= names {named}, which no saga takes.", stacklevel=4)
        return ByType(replies.items())

    def learn(self, applied: Iterable[Applied]) -> None:
        """Note the commands, keys, events and children that a run has shown."""
        for each in applied:
            saga = self.system.sagas[each.key[0]]
            for effect in each.transition.effects:
                if isinstance(effect, Issue) and not saga.own_handlers:
                    self.commands[type(effect.command)] = None
                elif isinstance(effect, Subscribe):
                    for topic in saga.routing.topics_of(effect.event_type, saga.name):
                        keys = self.keys.setdefault((saga.name, topic), [])
                        if effect.key not in keys and len(keys) < _KEYS_REMEMBERED:
                            keys.append(effect.key)
                elif isinstance(effect, Publish) and len(self.system.sagas) > 1:
                    self._internal.add(type(event_of(effect.event)))
                elif isinstance(effect, Spawn) and effect.saga in self.system.sagas:
                    self._internal |= {effect.saga, type(effect.start)}

    def is_external(self, cls: type) -> bool:
        """Whether events of a class come from outside, and in answer to no command."""
        if cls in self.answers:
            return False
        return self._is_given(cls) or cls not in self._internal

    def notes_on(self, script: Iterable[object]) -> list[str]:
        """One for each class of event that was made up, though one of the sagas may publish it."""
        return [
            f"{cls.__name__} was made up, as no run was seen to publish it, but saga {name!r} may. "
            "If nothing else does, this is a false alarm: give strategies= that reach its Publish."
            for cls in dict.fromkeys(type(event_of(move)) for move in script)
            if cls in self.samples and cls not in self.answers and not self._is_given(cls)
            for name, saga in self.system.sagas.items()
            if may_publish(saga, cls)
        ]

    def _is_given(self, cls: type) -> bool:
        return cls in self.strategies or issubclass(cls, self.system.first.starts)

    def is_child(self, saga: Saga) -> bool:
        return saga.name in self._internal and saga is not self.system.first

    def event(
        self,
        cls: type,
        choices: ChoiceSource,
        seen: SeenValues,
        target: Target,
        command: object = None,
    ) -> Any:
        """Generate an event for a target, or None if that fails.

        A reply copies the fields of its `command` that have the same name and type.
        """
        for _ in range(_TRIES):
            try:
                made = self.generator.record(cls, choices, seen)
            except Refused:
                continue
            copied = {} if cls in self.strategies else shared_fields(command, made)
            if (event := self.fitted(made, copied, target)) is not None:
                return event
        return None

    def fitted(self, made: Any, changes: IdFields, target: Target) -> Any:
        """The event with these changes, for that target. None if the saga would not take it.

        An id overrules the changes, and the changes overrule a key.
        """
        cls = type(event_of(made))
        correlation = self.correlations[target.saga]
        aimed = (target.id and correlation.fields_for(cls, target.id)) or {}
        by_key = cls in correlation.topics
        first, last = (aimed, changes) if by_key else (changes, aimed)
        try:
            event = changed(changed(event_of(made), first), last)
            self.system.check(event)
        except Exception:
            return None
        fitted = evolve(made, event=event) if isinstance(made, Envelope) else event
        with suppress(Exception):  # Publishing it will show what the correlator raises.
            id = _correlated(self.system.sagas[target.saga], fitted)
            if not by_key and (id is None or target.id not in (None, id)):
                return None
        return fitted

    def target_of(self, move: object) -> Target:
        """That of an event, in the first saga that finds it by id, or else that takes it."""
        sagas = [it for it in self.system.sagas.values() if isinstance(event_of(move), it.events)]
        for saga in sagas:
            with suppress(Exception):
                if not saga.routing.per_event and (id := _correlated(saga, move)):
                    return Target(saga.name, id)
        return Target(sagas[0].name)

    def entity(self, form: Any, choices: ChoiceSource, seen: SeenValues) -> Any:
        """A transaction's entity, or None if none could be made."""
        for _ in range(_TRIES):
            with suppress(Refused):
                return self.generator.make(form, choices, seen)
        return None

    def first_entity(self, saga: Saga) -> Any:
        """The type that a run begins with."""
        if Begun in self.strategies:
            return Begun
        form = self.entities[saga.name].first if saga.entity else Any
        steps = saga.outline.steps
        if form is Any and any(it.conditional or it.kind in ("each", "wait") for it in steps):
            raise TypeError(
                f"{saga.name!r} does not say what its entity is. "
                "Declare entity=, or give strategies={Begun: a strategy of entities}."
            )
        return form


def _takes(saga: Saga, cls: type) -> bool:
    return issubclass(cls, saga.events) and not issubclass(cls, Signal)


def _correlated(saga: Saga, move: object) -> str | None:
    if not isinstance(move, Envelope):
        return saga.correlate(move, Metadata(id="any", time=START))
    metadata = Metadata(
        id="any", source=move.source, time=move.time or START, headers=move.headers or NO_HEADERS
    )
    return saga.correlate(move.event, metadata)


def shared_fields(command: object, event: object) -> IdFields:
    """A command's values for the event's fields of the same name and type."""
    if command is None:
        return {}
    own = fields(event)
    return {
        (name,): value
        for name, value in fields(command).items()
        if name in own and type(value) is type(own[name])
    }


def branches_of(outline: Outline) -> list[BranchOutline]:
    in_steps = (branch for step in outline.steps for branch in step.branches)
    return [*outline.starts, *outline.branches, *in_steps]


def is_named(cls: type, names: tuple[str, ...]) -> bool:
    return any(stored_name(base) in names for base in cls.__mro__)
