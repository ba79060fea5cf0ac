"""What flows and core sagas share: how events find an instance, and how an instance ends."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Self, TypeAlias

from attrs import evolve, frozen
from returns.result import Result
from typing_extensions import TypeForm

from ..model.effects import Rejection, Transition
from ..model.errors import ReactionError
from ..model.features import ByKey, Correlator, LateInputs, Routing
from ..model.inputs import Metadata, SagaId, Signal, Timeout
from ..model.moments import require_duration
from ..model.outline import BranchOutline
from ..model.saga import C, E, R, S, Saga
from ..model.storage import stored_name
from ..model.types import ByType, event_classes, subclasses
from .builder import (
    LISTS,
    TIMER_EFFECTS,
    EventBuilder,
    T,
    duplicate_problems,
    each_class,
    event_branch,
    function_problems,
    kind_of,
)

_Functions: TypeAlias = tuple[tuple[type, Callable[[Any, Any], Any]], ...]


@frozen(kw_only=True)
class CorrelatingBuilder(EventBuilder[E, S, C, R]):
    _correlators: tuple[tuple[type, Correlator], ...] = ()
    _hold_early: timedelta | None = None
    _restartable: bool = False
    _late: _Functions = ()
    _rejections: _Functions = ()
    _results: tuple[Callable[[Any], Any], ...] = ()

    def correlate(self, cls: TypeForm[T], key: Callable[[T], SagaId | None]) -> Self:
        """Say which instance events of one type are for. Wins over `correlate_all`."""
        correlators = (*self._correlators, *each_class(cls, key))
        return evolve(self._declaring(cls), correlators=correlators)

    def correlate_all(self, key: Callable[[E], SagaId | None]) -> Self:
        """`fn(event)` gives the id of the instance that an event is for, or None for no instance.

        An id is a str, an int or a UUID. `7` and `"7"` are the same id.
        """
        return evolve(self, correlators=(*self._correlators, (object, key)))

    def correlate_by(
        self, cls: TypeForm[T], key: Callable[[T], SagaId | None], *, many: bool = False
    ) -> Self:
        """Send events of one type to the instance that has subscribed to their key.

        An event whose key nobody holds waits for a subscriber, and is never pruned. So does one
        that comes after its key was given up. A start event cannot be found by key.

        With `many`, any number of instances may hold a key, and an event goes to those that hold it
        when it is published.
        """
        rules = ((each, ByKey(cls=each, keys=(key,), many=many)) for each in event_classes(cls))
        return evolve(self._declaring(cls), correlators=(*self._correlators, *rules))

    def hold_early(self, duration: timedelta) -> Self:
        """Apply events that arrived up to `duration` before the start, whatever their times.

        Zero means never. Without this, an event that may belong after the start parks its instance.
        """
        return evolve(self, hold_early=require_duration(duration, "hold_early's duration"))

    def restartable(self) -> Self:
        """Let a start event for a completed instance begin a new run under the same id.

        The new run has a fresh state and new idempotency keys, and a flow's `received` starts
        empty.

        The earlier run's unsent commands leave first. If one fails for good, the instance is
        parked, even if the saga takes `CommandFailed`. The earlier run's keys are given up, so its
        `on_late` is no longer called. The ends of its children only show in the timeline.
        """
        return evolve(self, restartable=True)

    def _taken(self) -> tuple[type, ...]:
        correlated = (cls for cls, _ in self._correlators if cls is not object)
        # A signal that is only answered after the end must go on parking a live instance.
        late = (cls for cls, _ in self._late if not issubclass(cls, Signal))
        rejected = (cls for cls, _ in self._rejections)
        return tuple(dict.fromkeys([*super()._taken(), *correlated, *late, *rejected]))

    def _routing(self) -> Routing:
        return Routing(
            correlators=ByType(self._correlators),
            filters=self._filters,
            hold_early=self._hold_early,
            restartable=self._restartable,
        )

    def _on_late(self, cls: Any, fn: Callable[[Any, Any], Any]) -> Self:
        return evolve(self._declaring(cls), late=(*self._late, *each_class(cls, fn)))

    def _reject(self, cls: Any, fn: Callable[[Any, Any], Any]) -> Self:
        return evolve(self._declaring(cls), rejections=(*self._rejections, *each_class(cls, fn)))

    def _late_branches(self) -> ByType[BranchOutline]:
        return ByType((cls, event_branch(cls, "late", "end")) for cls, _ in self._late)

    def _late_inputs(
        self, prepare: Callable[[S, Any, Metadata], tuple[S, tuple[Any, Any]]]
    ) -> LateInputs | None:
        """`prepare` gives the state after a late input, and the arguments for its function."""
        functions = ByType(self._late)
        branches = self._late_branches()

        def react(state: S, input: object, metadata: Metadata, reacting: bool) -> Transition[S, C]:
            state, arguments = prepare(state, input, metadata)
            fn = functions[type(input)]
            given = fn(*arguments) if fn and reacting else []
            for effect in given if type(given) in LISTS else ():
                if isinstance(effect, TIMER_EFFECTS):
                    remedy = "from on_late, but there are no timers after the end. Remove it."
                    raise self._bad_reaction(input, None, effect, remedy)
            effects = self._commands_of(given, input, None)
            return Transition(state, tuple(effects), branches[type(input)])

        return LateInputs(types=tuple(functions.registered), react=react) if self._late else None

    def _rejecting(
        self, saga: Saga[E, S, C, R], arguments: Callable[[S, Any, Metadata], tuple[Any, Any]]
    ) -> Saga[E, S, C, R]:
        """The saga, with the `reject` functions asked ahead of each of its reactions."""
        if not self._rejections:
            return saga
        functions = ByType(self._rejections)

        def guarded(react: Callable[[S, Any, Metadata, bool], Transition[S, C]]) -> Any:
            def answer(
                state: S, input: Any, metadata: Metadata, reacting: bool
            ) -> Transition[S, C]:
                fn = None if type(input) is Timeout else functions[type(input)]
                if fn is None or (reason := fn(*arguments(state, input, metadata))) is None:
                    return react(state, input, metadata, reacting)
                if not (isinstance(reason, str) and reason):
                    raise ReactionError(
                        f"Saga {self._name!r}: reject({type(input).__name__}) gave {reason!r}. "
                        "Return the reason as text, or None to accept the event."
                    )
                return Rejection(state, reason=reason)

            return answer

        start = guarded(lambda _, *rest: saga.on_start(*rest))
        rejected = tuple(sorted(map(stored_name, functions.registered)))
        return evolve(
            saga,
            outline=evolve(saga.outline, rejects=rejected),
            on_start=lambda *given: start(saga.initial, *given),
            on_input=guarded(saga.on_input),
            late=saga.late and evolve(saga.late, react=guarded(saga.late.react)),
        )

    def _result_of(self, argument: Callable[[S], Any]) -> Callable[[S], Result[Any, Any]] | None:
        def result(state: S) -> Result[Any, Any]:
            answer = self._results[0](argument(state))
            if not isinstance(answer, Result):
                raise ReactionError(
                    f"Saga {self._name!r}: its result function gave {kind_of(answer)}. "
                    "Return Success(value) or Failure(why)."
                )
            return answer

        return result if self._results else None

    def _shared_problems(self, starts: list[type], *arguments: str) -> Iterator[str]:
        """`arguments` are those of an `on_late` or a `reject` function."""
        if not starts:
            yield "has no start type. Add .starts_on(...)."
        yield from duplicate_problems(starts, lambda cls: f"starts_on({cls.__name__})")
        yield from self._correlation_problems(starts)
        for method, functions in ("on_late", self._late), ("reject", self._rejections):
            calls = [f"{method}({cls.__name__})" for cls, _ in functions]
            yield from duplicate_problems(calls)
            for call, (_, fn) in zip(calls, functions, strict=True):
                yield from function_problems(call, fn, *arguments)
        for cls, _ in self._rejections:
            if issubclass(cls, Signal):
                yield f"rejects {cls.__name__}, which nobody published. React to it instead."
        for cls, _ in self._late if self._restartable else ():
            if issubclass(cls, tuple(starts)):
                name = cls.__name__
                yield f"restarts on {name}, so on_late({name}) is never called. Remove one."
        yield from duplicate_problems("result" for _ in self._results)
        for result in self._results:
            yield from function_problems(
                "result", result, *(it for it in arguments if it != "event")
            )

    def _correlation_problems(self, starts: list[type]) -> Iterator[str]:
        registered: dict[type, str] = {}
        for cls, key in self._correlators:
            call = _correlate_call(cls, key)
            if registered.get(cls) == call:
                yield f"registers {call} twice. Remove one, or merge them."
            elif cls in registered:
                yield f"has both {registered[cls]} and {call}. Remove one."
            registered[cls] = call
            yield from function_problems(
                call, key.keys[0] if isinstance(key, ByKey) else key, "event"
            )
            if isinstance(key, ByKey) and issubclass(cls, Signal):
                yield f"has {call}, but a signal needs no correlation. Remove it."
        correlators = ByType(self._correlators)
        for cls in (*starts, *correlators.registered):
            if isinstance(correlators[cls], ByKey) and issubclass(cls, tuple(starts)):
                name = cls.__name__
                yield f"finds its start {name} by key. Use .correlate({name}, ...) for that."
        named = {*self._named_types(), *(cls for cls, _ in (*self._late, *self._rejections))}

        def covered(cls: type) -> bool:
            """Whether a class has a correlator.

            A base class that only `events=` names needs none if each of its subclasses has one.
            """
            if correlators[cls] is not None or issubclass(cls, Signal):
                return True
            kinds = [] if cls in named else subclasses(cls)
            return bool(kinds) and all(map(covered, kinds))

        for cls in self._taken():
            name = cls.__name__
            if issubclass(cls, Timeout):
                yield "takes Timeout as an event. Use the builder's own way to react to a timer."
            elif not covered(cls):
                yield f"has no correlation for {name}. Add .correlate({name}, ...)."


def _correlate_call(cls: type, key: Correlator) -> str:
    if isinstance(key, ByKey):
        return f"correlate_by({cls.__name__})"
    return "correlate_all" if cls is object else f"correlate({cls.__name__})"
