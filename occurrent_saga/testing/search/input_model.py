"""The inputs that a search may give a saga: events for one instance, and replies to commands."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from inspect import isabstract
from typing import Any, TypeAlias

from attrs import evolve
from hypothesis import strategies as st

from ...codec.names import Names
from ...codec.records import is_record
from ...dsl.run import Run, RunStep, UndoStep
from ...model.errors import EncodingError
from ...model.inputs import NO_HEADERS, Begun, Envelope, Metadata, Signal
from ...model.saga import Saga
from ...model.storage import Codec, stored_name
from ...model.types import ByType, classes
from ..script import START, Fault
from ..simulation import PreparedSaga
from ..values import changed, fields
from .choices import ChoiceSource, Sampler
from .correlation import IdFields, find_shared_id
from .generator import Refused, SeenValues, ValueGenerator, remedy
from .literals import literals

Strategies: TypeAlias = Mapping[Any, st.SearchStrategy[Any]]
Replies: TypeAlias = Mapping[Any, Any]

_TRIES = 25


class InputModel:
    """The event types of a saga, how to generate each, and which commands each answers."""

    def __init__(
        self,
        saga: Saga,
        strategies: Strategies | None,
        replies: Replies | None,
        codec: Codec | None,
        sampler: Sampler,
    ) -> None:
        self.saga = saga
        self.prepared = PreparedSaga(saga, codec)
        self.strategies = dict(strategies or {})
        for form, strategy in self.strategies.items():
            if not isinstance(strategy, st.SearchStrategy):
                raise TypeError(f"strategies= gives {form} no strategy. Try st.just(value).")
        outline = saga.outline
        self.branches = [*outline.starts, *outline.branches]
        self.branches += [branch for step in outline.steps for branch in step.branches]
        self.entities = [
            stored for stored in saga.stored_types if stored not in (Run, RunStep, UndoStep)
        ]
        """A transaction's entity type, and then each step's output type."""
        names = Names(())
        for form in (*saga.events, *self.entities):
            names.declare(form)
        self.generator = ValueGenerator(self.strategies, names, literals(saga))
        self._id = "any"
        self.id_fields = dict[type, IdFields]()
        self.samples = {cls: self._samples(cls, sampler) for cls in self._event_classes()}
        if not saga.routing.per_event:
            self._correlate()
        self.events = [
            cls for cls in self.samples if saga.routing.per_event or cls in self.id_fields
        ]
        self.starts = [cls for cls in self.events if issubclass(cls, saga.starts)]
        self.replies: ByType[list[type]] = ByType(
            (
                command,
                self._among(
                    classes(tuple(answering) if isinstance(answering, Iterable) else answering)
                ),
            )
            for form, answering in (replies or {}).items()
            for command in classes(form)
        )
        for command, answers in self.replies.registered.items():
            if not answers and self._takes(command):
                raise TypeError(
                    f"replies= maps a command to the events that answer it, but {command.__name__} "
                    "is an event. Swap the two."
                )
        self.answers = {cls for kinds in self.replies.registered.values() for cls in kinds or ()}
        self.awaited = {
            step.name: [
                cls
                for cls in self.events
                if any(is_named(cls, branch.events) for branch in step.branches)
            ]
            for step in outline.steps
        }

    def _among(self, bases: tuple[type, ...]) -> list[type]:
        return [cls for cls in self.events if issubclass(cls, bases)]

    def _event_classes(self) -> list[type]:
        named = {name for branch in self.branches for name in branch.events}
        found = list[type]()
        for cls in filter(self._takes, self.saga.events):
            itself = stored_name(cls) in named and is_record(cls) and not isabstract(cls)
            found += [*[cls] * itself, *(self.generator.kinds(cls) or [cls])]
        found += [form for form in self.strategies if isinstance(form, type) and self._takes(form)]
        # Classes with a strategy come first, so that the instance's id comes from the user's
        # values.
        return sorted(dict.fromkeys(found), key=lambda cls: cls not in self.strategies)

    def _takes(self, cls: type) -> bool:
        return issubclass(cls, self.saga.events) and not issubclass(cls, Signal)

    def _samples(self, cls: type, sampler: Sampler) -> list[Any]:
        """Some events of a class that a runner would accept, the simplest first."""
        found = []
        cause = None
        for attempt in range(40 * _TRIES):
            try:
                made = self.generator.record(
                    cls, sampler.choices if attempt else sampler.simplest, SeenValues()
                )
                self.prepared.check(event_of(made))
                found.append(made)
            except (Refused, EncodingError) as error:
                cause = error
            if len(found) == _TRIES:
                break
        if not found:
            raise Fault(type(cause), f"{cause}\n{remedy(cls)}") from cause
        return found

    def _correlate(self) -> None:
        events = {cls: list(map(event_of, moves)) for cls, moves in self.samples.items()}
        self._id, self.id_fields = find_shared_id(self.saga, events, self.generator.constants[str])
        for cls in [cls for cls in events if cls not in self.id_fields]:
            try:
                ids = {self.saga.correlate(each) for each in events[cls]}
            except Exception:
                self.id_fields[cls] = {}  # Publishing one will show what the correlator raises.
                continue
            if ids != {None}:
                raise ValueError(
                    f"No {cls.__name__} could be made that has the same id as the other events of "
                    f"{self.saga.name!r}. {remedy(cls)}"
                )

    def event(
        self, cls: type, choices: ChoiceSource, seen: SeenValues, command: object = None
    ) -> Any:
        """Generate an event that the saga takes, or None if that fails.

        A reply copies the fields of its `command` that have the same name and type.
        """
        for _ in range(_TRIES):
            with suppress(Refused):
                made = self.generator.record(cls, choices, seen)
                own = {} if cls in self.strategies else fields(made)
                copied: IdFields = {
                    (name,): value
                    for name, value in fields(command).items()
                    if name in own and type(value) is type(own[name])
                }
                if (event := self.fitted(made, copied)) is not None:
                    return event
        return None

    def fitted(self, made: Any, changes: IdFields) -> Any:
        """The event with these changes and the instance's id. None if the saga refuses it."""
        envelope = made if isinstance(made, Envelope) else Envelope(made)
        try:
            event = changed(
                changed(envelope.event, changes), self.id_fields.get(type(envelope.event), {})
            )
            self.prepared.check(event)
        except Exception:
            return None
        headers = envelope.headers or NO_HEADERS
        with suppress(Exception):  # Publishing it will show what the correlator raises.
            metadata = Metadata(
                id=self._id, source=envelope.source, time=envelope.time or START, headers=headers
            )
            if self.saga.correlate(event, metadata) != self._id:
                return None
        return evolve(envelope, event=event) if made is envelope else event

    def entity(self, form: Any, choices: ChoiceSource, seen: SeenValues) -> Any:
        """A transaction's entity, or None if none could be made."""
        for _ in range(_TRIES):
            with suppress(Refused):
                return self.generator.make(form, choices, seen)
        return None

    def first_entity(self) -> Any:
        """The type that a run begins with."""
        if Begun in self.strategies:
            return Begun
        form = self.entities[0] if self.saga.outline.kind == "transaction" else Any
        if form is Any and any(step.conditional for step in self.saga.outline.steps):
            raise TypeError(
                f"{self.saga.name!r} does not say what its entity is. "
                "Declare entity=, or give strategies={Begun: a strategy of entities}."
            )
        return form


def event_of(move: Any) -> Any:
    return move.event if isinstance(move, Envelope) else move


def is_named(cls: type, names: tuple[str, ...]) -> bool:
    return any(stored_name(base) in names for base in cls.__mro__)
