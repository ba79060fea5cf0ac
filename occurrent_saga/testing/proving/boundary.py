"""Running a saga's functions on symbolic values, under the plain engine.

The engine cannot store a symbolic value, and has no need to look inside one. So it runs untraced,
with a serializer that only holds values, and with a stand-in for the instance's id.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from attrs import evolve
from crosshair import ResumedTracing, deep_realize, realize
from msgspec.structs import replace

from ...codec import Serializer
from ...codec.names import Names
from ...engine.messages import checked_id
from ...model.effects import (
    Effect,
    Issue,
    Publish,
    Rejection,
    Spawn,
    StartTimeoutAt,
    Subscribe,
    Transition,
    Withdraw,
)
from ...model.errors import EncodingError
from ...model.features import Attention, ByKey, Correlator
from ...model.inputs import CommandFailed, Envelope, Metadata, Timeout
from ...model.saga import Saga
from ...model.types import ByType
from ..system import System
from .paths import SOLVER_ERRORS, Path
from .texts import Text, Texts
from .unknowns import Unknown

T = TypeVar("T")

STAND_IN = "run-1"
"""The id that the engine knows the instance by."""


class Suspect(BaseException):
    """Ends a path that seems to have a fault. The plain engine has the last word."""


def traced(function: Callable[..., T], *arguments: object) -> T:
    """Call the user's code, with the solver following its branches."""
    try:
        with ResumedTracing():
            return function(*arguments)
    except SOLVER_ERRORS:
        raise
    except Exception as error:
        raise Suspect(type(error).__name__) from None


def is_true(function: Callable[..., object], *arguments: object) -> bool:
    return bool(realize(traced(lambda: bool(function(*arguments)))))


class Boundary:
    """One path's saga: `system` is what the engine runs, and the rest is what the saga saw."""

    def __init__(self, plain: System, path: Path, texts: Texts) -> None:
        self.saga_id: Any = texts.new(lambda: STAND_IN)
        self.rejected: list[tuple[Any, str]] = []
        self._saga = plain.first
        self._path = path
        self._texts = texts
        self._metadata = Unknown(path, "an input's metadata")
        self._key: Any = None
        """What the correlator gave for the first event."""
        self._decisions: list[tuple[Transition, Any, Transition]] = []
        """Each as what the engine was told, the saga's input, and the saga's answer."""
        self.system = System(self._traced_saga(), plain.codec)
        versions = self.system.registry[self._saga.name]
        self.system.registry.events = versions.events = _Holder(versions.events.names)
        versions.latest.serializer = _Holder(versions.latest.serializer.names)

    def decision(self, told: Transition) -> tuple[Any, Transition]:
        """The saga's own input and answer, for a transition that the engine applied."""
        return next((input, answer) for it, input, answer in self._decisions if it is told)

    def example_id(self) -> str:
        """The instance's id, once the path is finished."""
        if self._key is None:
            return STAND_IN
        try:
            return checked_id(deep_realize(self._key), "An instance's id")
        except EncodingError:
            if type(self._key) is str:  # It is the saga's own, and so is the fault.
                return self._key
            self._path.abandon("The solver gave an id that cannot be stored.")

    def _traced_saga(self) -> Saga:
        saga = self._saga
        routing = saga.routing
        correlators = ByType[Correlator](
            (cls, rule if isinstance(rule, ByKey) else partial(self._correlate, rule))
            for cls, rule in routing.correlators.registered.items()
        )
        filters = tuple(partial(self._accepts, accepts) for accepts in routing.filters)
        own = saga.own_handlers
        handlers = {
            name: evolve(it, interpret=it.interpret and partial(traced, it.interpret))
            for name, it in (own.by_name.items() if own else ())
        }
        supervision = saga.supervision
        return evolve(
            saga,
            on_start=partial(self._decide, saga.on_start),
            on_input=partial(self._decide, saga.on_input),
            is_terminal=partial(is_true, saga.is_terminal),
            result=None,  # It bears on no later input.
            routing=evolve(routing, correlators=correlators, filters=filters),
            late=saga.late and evolve(saga.late, react=partial(self._decide, saga.late.react)),
            own_handlers=own and evolve(own, by_name=handlers),
            entity=saga.entity and evolve(saga.entity, check=partial(traced, saga.entity.check)),
            supervision=supervision
            and evolve(supervision, attention=partial(_attention, supervision.attention)),
        )

    def _accepts(self, accepts: Callable[..., bool], event: object, _: Metadata) -> bool:
        return is_true(accepts, event, self._metadata)

    def _correlate(self, correlator: Callable[[Any], Any], event: object) -> str | None:
        """Paths on which an event is for another instance, or has an empty id, do not count."""
        key = traced(correlator, event)
        if key is None:
            return None
        is_id = is_true(lambda: isinstance(key, str | int | UUID) and type(key) is not bool)
        if not is_id or (type(key) is str and not key):
            raise Suspect("an unusable id")
        if self._key is not None:
            if not self._is_the_key(key):
                self._texts.exclude(
                    "An event was for another instance",
                    (event, self._key),
                    lambda plain: str(correlator(plain[0])) != str(plain[1]),
                )
        elif is_true(isinstance, key, str):
            if not self._path.prefer(traced(lambda: len(key) > 0)):
                self._texts.exclude("An id was empty", event, lambda plain: correlator(plain) == "")
            self._key = self.saga_id = key
        else:
            self._key = key
            self.saga_id = self._texts.new(self.example_id)
        return STAND_IN

    def _is_the_key(self, key: Any) -> bool:
        first = self._key
        if isinstance(key, Text) and isinstance(first, Text):
            return self._texts.are_equal(first, key, if_possible=True)
        if is_true(lambda: type(key) is type(first)):
            return self._path.prefer(traced(lambda: key == first))
        return is_true(lambda: str(key) == str(first))

    def _decide(self, decide: Callable[..., Transition], *arguments: Any) -> Transition:
        *state, input, _, reacting = arguments
        if type(input) is Timeout:
            input = evolve(input, saga_id=self.saga_id)
        elif type(input) is CommandFailed and type(input.reason) is str:
            input = evolve(input, reason=self._texts.new(partial(str, input.reason)))
        answer = traced(decide, *state, input, self._metadata, reacting)
        if isinstance(answer, Rejection):
            self.rejected.append((input, answer.reason))
            return replace(answer, reason="rejected")
        effects = traced(lambda: [*answer.effects])
        told = replace(answer, effects=tuple(filter(None, map(self._for_the_engine, effects))))
        self._decisions.append((told, input, answer))
        return told

    def _for_the_engine(self, effect: Effect) -> Effect | None:
        """The part of an effect that bears on which inputs can come next."""
        if isinstance(effect, Issue):
            return effect if self._saga.own_handlers else Issue(effect.command)
        if isinstance(effect, Withdraw):  # Any command may fail, whether withdrawn or not.
            return None
        if isinstance(effect, Publish):
            event = effect.event.event if type(effect.event) is Envelope else effect.event
            if isinstance(event, self._saga.events):
                self._path.abandon("It publishes an event to itself, which is not modelled.")
            return None
        if isinstance(effect, Spawn):
            self._path.abandon("It spawns a child, and children are not modelled.")
        if isinstance(effect, Subscribe):
            self._path.abandon("It subscribes to a key, and keys are not modelled.")
        if isinstance(effect, StartTimeoutAt):
            self._path.gaps.add(f"Timer {effect.name!r} reads the clock, which is not modelled.")
        return deep_realize(effect)


def _attention(attention: Callable[[Any], Attention | None], state: object) -> Attention | None:
    asked = traced(attention, state)
    return asked and evolve(asked, reason="in doubt")


class _Holder(Serializer):
    """Keeps values as they are. The text of each is its place in a list."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self._values: list[Any] = []

    def write(self, value: Any, *, learn: bool = False, copy: bool = True) -> tuple[str, Any]:
        self._values.append(value)
        return str(len(self._values) - 1), value

    def read(self, data: Any, unknown_fields: object = None) -> Any:
        return self._values[data]
