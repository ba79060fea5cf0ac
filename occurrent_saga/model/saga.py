"""The one kind of value that all builders make, and all that a runner needs to know.

A saga touches no I/O, clock or randomness, and a terminal state ignores every input.
"""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, Generic, TypeAlias
from uuid import UUID

from attrs import evolve, field, frozen
from returns.result import Result, Success
from typing_extensions import TypeVar

from .effects import Transition
from .errors import ReactionError
from .handlers import Handler
from .inputs import NO_METADATA, Decision, Metadata, Signal, Timeout, Uncertainty
from .outline import Outline
from .storage import Codec
from .text import id_text
from .trail import Trail
from .types import ByType

E = TypeVar("E", default=Any)
S = TypeVar("S", default=Any)
C = TypeVar("C", default=Any)

SagaId: TypeAlias = str | int | UUID
Correlator: TypeAlias = Callable[[Any], SagaId | None]
Reconciler: TypeAlias = Callable[[Uncertainty], Decision | Any]


class HasSteps:
    """A state or command that names steps, and so must follow when one is renamed."""

    __slots__ = ()

    def renamed(self, old: str, new: str) -> Any:
        value: Any = self
        return evolve(value, step=new) if value.step == old else value


def _as_they_are(_: object, __: object, commands: tuple[Any, ...], ___: object) -> tuple[Any, ...]:
    return commands


def _nothing(*_: object) -> None:
    return None


@frozen(kw_only=True, eq=False, repr=False)
class Saga(Generic[E, S, C]):
    """An immutable process definition. Make one with a builder."""

    outline: Outline
    initial: S
    on_start: Callable[[Any, Metadata, bool], Transition[S, C]]
    on_input: Callable[[S, Any, Metadata, bool], Transition[S, C]]
    """These two decide. Their last argument is false in a replay, which calls no reaction."""
    is_terminal: Callable[[S], bool]

    starts: tuple[type, ...]
    events: tuple[type, ...]
    commands: tuple[type, ...] = ()
    stored_types: tuple[Any, ...] = ()
    """Type annotations of whatever else it stores, such as its states."""
    codec: Codec = field(factory=Codec)

    correlators: ByType[Correlator] = field(factory=ByType)
    filters: tuple[Callable[[Any, Metadata], bool], ...] = ()
    hold_early: timedelta | None = None
    transient: bool = False
    """Each event gets an instance of its own, which is removed once its commands have left."""

    step_of: Callable[[S], str | None] = _nothing
    adopt: Callable[[Any, S, tuple[Any, ...], "Saga"], tuple[Any, ...]] = _as_they_are
    """Given a state before and after a migration, its unsent commands and its old saga: gives the
    commands to send, or raises if this saga cannot take it on."""
    detach: Callable[[S], object] | None = None
    attach: Callable[[Any, Trail, int], S] | None = None
    """For a state that holds its events: what to save, and how to join that to the events."""

    handler_for: Callable[[Any], Handler | None] = _nothing
    attention: Callable[[S], str | None] = _nothing
    """Why a state needs an operator, if it does."""
    uncertainty: Callable[[S, int], Uncertainty | None] = _nothing
    reconciler: Reconciler | None = None
    settle: timedelta = timedelta(0)
    result: Callable[[S], Result[Any, str]] = Success
    id_prefix: str = ""
    check_entity: Callable[[Any], object] = _nothing
    """Raises if `Runner.begin` must refuse this value."""

    @property
    def name(self) -> str:
        return self.outline.name

    @property
    def version(self) -> int:
        return self.outline.version

    def start(self, event: E | Signal, metadata: Metadata = NO_METADATA) -> Transition[S, C]:
        """Begin an instance."""
        if not isinstance(event, self.starts):
            starts = " or ".join(cls.__name__ for cls in self.starts)
            raise ReactionError(
                f"Saga {self.name!r} starts on {starts}, not on {type(event).__name__}."
            )
        return self.on_start(event, metadata, True)

    def handle(
        self, state: S, input: E | Timeout | Signal, metadata: Metadata = NO_METADATA
    ) -> Transition[S, C]:
        """Apply one input. One that the saga does not take changes nothing."""
        if self.is_terminal(state):
            return Transition(state)
        return self.on_input(state, input, metadata, True)

    def replay(self, inputs: Iterable[E | Timeout | Signal]) -> S:
        """The state after these inputs, from the first start among them. Issues nothing."""
        state, started = self.initial, False
        for each in inputs:
            if not started:
                if started := isinstance(each, self.starts):
                    state = self.on_start(each, NO_METADATA, False).state
            elif not self.is_terminal(state):
                state = self.on_input(state, each, NO_METADATA, False).state
        return state

    def correlate(self, event: object, metadata: Metadata = NO_METADATA) -> str | None:
        """The id of the instance that an event is for, or None if the saga does not take it."""
        if not isinstance(event, self.events):
            return None
        for accepts in self.filters:
            if not accepts(event, metadata):
                return None
        if self.transient:
            return metadata.id
        correlator = self.correlators[type(event)]
        key = correlator(event) if correlator else None
        if key is None or (type(key) is str and key):
            return key
        if isinstance(key, bool) or not isinstance(key, str | int | UUID) or key == "":
            raise ReactionError(
                f"Saga {self.name!r} correlated {type(event).__name__} to "
                f"{'an empty string' if key == '' else 'a ' + type(key).__name__}. "
                'Return a str, int or UUID, or None for "no instance".'
            )
        return id_text(key)

    def __repr__(self) -> str:
        parts: Mapping[str, Iterable[str]] = {
            "starts on": [start.label for start in self.outline.starts],
            "steps": [step.name for step in self.outline.steps],
            "timers": self.outline.timers,
        }
        shown = "".join(f"; {what} {', '.join(names)}" for what, names in parts.items() if names)
        return f"<Saga {self.name!r} v{self.version} ({self.outline.kind}){shown}>"
