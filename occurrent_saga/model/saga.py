"""The one kind of value that all builders make, and all that a runner needs to know.

A saga touches no I/O, clock or randomness, and a terminal state stays terminal.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic
from uuid import UUID

from attrs import evolve, field, frozen
from msgspec.structs import replace
from returns.result import Result
from typing_extensions import TypeVar

from .effects import Rejection, Transition
from .errors import ReactionError
from .features import (
    ByKey,
    Entity,
    EventMemory,
    LateInputs,
    OwnHandlers,
    Routing,
    Summaries,
    Supervision,
)
from .inputs import NO_METADATA, Metadata, Signal, Timeout
from .outline import Outline
from .storage import Codec
from .text import id_text

E = TypeVar("E", default=Any)
S = TypeVar("S", default=Any)
C = TypeVar("C", default=Any)
R = TypeVar("R", bound=Result[Any, Any], default=Result[Any, Any])
R_co = TypeVar("R_co", bound=Result[Any, Any], covariant=True, default=Result[Any, Any])
B = TypeVar("B", default=Any)


class HasSteps:
    """A state or command that names steps, and so must follow when one is renamed."""

    __slots__ = ()

    def renamed(self, old: str, new: str) -> Any:
        """A copy in which the step `old` is called `new`, for a migration."""
        value: Any = self
        return evolve(value, step=new) if value.step == old else value


def _no_step(_: object) -> None:
    return None


@frozen(kw_only=True, eq=False, repr=False)
class Saga(Generic[E, S, C, R_co, B]):
    """An immutable process definition. Make one with a builder.

    Its type parameters, each optional, are its events, state, commands, the `Result` of an
    instance, and the entity that a transaction begins with.
    """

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

    step_of: Callable[[S], str | None] = _no_step
    routing: Routing = field(factory=Routing)

    memory: EventMemory | None = None
    late: LateInputs | None = None
    own_handlers: OwnHandlers | None = None
    entity: Entity | None = None
    supervision: Supervision | None = None
    summaries: Summaries | None = None
    result: Callable[[S], Result[Any, Any]] | None = None
    """Gives an instance's result, from its terminal state."""

    @property
    def name(self) -> str:
        """The name that its instances are stored under."""
        return self.outline.name

    @property
    def version(self) -> int:
        """The builder's `version=`. An instance stays on the version that it began on."""
        return self.outline.version

    def start(self, event: E | Signal, metadata: Metadata = NO_METADATA) -> Transition[S, C]:
        """Apply a start event, with no runner, and give the first state and its effects."""
        if not isinstance(event, self.starts):
            starts = " or ".join(cls.__name__ for cls in self.starts)
            raise ReactionError(
                f"Saga {self.name!r} starts on {starts}, not on {type(event).__name__}."
            )
        return self.on_start(event, metadata, True)

    def handle(
        self, state: S, input: E | Timeout | Signal, metadata: Metadata = NO_METADATA
    ) -> Transition[S, C]:
        """Apply one input to a state, with no runner, and give the next state and its effects.

        States never change, so one can be tried with many inputs. An input that the saga does not
        take changes nothing.
        """
        if self.is_terminal(state):
            return self._after_the_end(state, input, metadata, reacting=True)
        return self.on_input(state, input, metadata, True)

    def _after_the_end(
        self, state: S, input: object, metadata: Metadata, reacting: bool
    ) -> Transition[S, C]:
        if self.restarts_on(type(input)):
            answer = self.on_start(input, metadata, reacting)
            return replace(answer, state=state) if type(answer) is Rejection else answer
        if self.late and isinstance(input, self.late.types):
            return self.late.react(state, input, metadata, reacting)
        return Transition(state)

    def restarts_on(self, cls: type) -> bool:
        """Whether an event of this class begins a new run of a completed instance."""
        return self.routing.restartable and issubclass(cls, self.starts)

    def replay(self, inputs: Iterable[E | Timeout | Signal]) -> S:
        """The state after these inputs, from the first start among them. Issues nothing."""
        state, started = self.initial, False
        for each in inputs:
            if not started:
                if isinstance(each, self.starts):
                    answer = self.on_start(each, NO_METADATA, False)
                    state, started = answer.state, type(answer) is not Rejection
            elif self.is_terminal(state):
                state = self._after_the_end(state, each, NO_METADATA, reacting=False).state
            else:
                state = self.on_input(state, each, NO_METADATA, False).state
        return state

    def correlate(self, event: object, metadata: Metadata = NO_METADATA) -> str | None:
        """The id of the instance that an event is for, or None if no correlator names one."""
        if not isinstance(event, self.events):
            return None
        routing = self.routing
        for accepts in routing.filters:
            if not accepts(event, metadata):
                return None
        if routing.per_event:
            return metadata.id
        correlator = routing.correlators[type(event)]
        key = correlator(event) if correlator else None
        if key is None or (type(key) is str and key):
            return key
        return self._id_text(key, event)

    def keys_of(self, event: object, metadata: Metadata = NO_METADATA) -> list[tuple[str, str]]:
        """The topics and keys by which an event finds its subscribers."""
        rule = self.routing.correlators[type(event)]
        if not isinstance(rule, ByKey):
            return []
        if not all(accepts(event, metadata) for accepts in self.routing.filters):
            return []
        keys = (key_of(event) for key_of in rule.keys)
        return [(rule.topic, self._id_text(key, event)) for key in keys if key is not None]

    def _id_text(self, key: object, event: object) -> str:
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
