"""The core builder: `evolve` gives the next state, and `react` gives the effects."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self, TypeAlias, cast, overload

import attrs
from attrs import field, frozen
from returns.result import Result
from typing_extensions import TypeForm

from ..model.effects import Effect, Issue, Transition, UntimedEffect
from ..model.inputs import Metadata, Timeout
from ..model.outline import BranchOutline
from ..model.saga import C, E, R, S, Saga
from ..model.storage import stored_name
from ..model.types import ByType, event_classes
from .branches import Commands
from .builder import (
    LISTS,
    TIMER_EFFECTS,
    UNDECLARED,
    F,
    T,
    duplicate_problems,
    event_branch,
    function_problems,
    is_name,
)
from .correlating import CorrelatingBuilder

Effects: TypeAlias = Sequence[Effect[C]]


@frozen
class _Rule:
    """One registered function. `trigger` is an event class, a timer's name, or None."""

    method: str
    trigger: type | str | None
    fn: Callable[..., Any] = field(eq=False)
    with_metadata: bool = field(eq=False)

    @property
    def arguments(self) -> list[str]:
        if self.method == "is_terminal":
            return ["state"]
        input = "timeout" if self.method.endswith("_on_timeout") else "event"
        return ["state", input, "metadata"] if self.with_metadata else ["state", input]

    def __str__(self) -> str:
        if self.trigger is None:
            return self.method
        shown = self.trigger.__name__ if isinstance(self.trigger, type) else repr(self.trigger)
        return f"{self.method}({shown})"

    def call(self, state: object, input: object, metadata: Metadata) -> Any:
        return self.fn(state, input, metadata) if self.with_metadata else self.fn(state, input)


@frozen(kw_only=True)
class CoreBuilder(CorrelatingBuilder[E, S, C, R]):
    """What `saga` gives. Each method returns a new builder, and `build` gives the `Saga`."""

    _state: Any
    _initial: S
    _starts: tuple[type, ...] = ()
    _rules: tuple[_Rule, ...] = ()

    def starts_on(self, *types: TypeForm[E]) -> Self:
        """Name the events that begin an instance."""
        added = (cls for form in types for cls in event_classes(form))
        return attrs.evolve(self._declaring(*types), starts=(*self._starts, *added))

    @overload
    def on_start(self, fn: Callable[[S, E], Effects[C]]) -> Self: ...
    @overload
    def on_start(
        self, fn: Callable[[S, E, Metadata], Effects[C]], *, with_metadata: Literal[True]
    ) -> Self: ...
    def on_start(self, fn: Callable[..., Any], *, with_metadata: bool = False) -> Self:
        """`fn(state, event)` gives the effects of the start, ahead of those of `react`.

        It sees the state that the start event evolved.
        """
        return self._add("on_start", [None], fn, with_metadata)

    @overload
    def evolve(self, cls: TypeForm[T], fn: Callable[[S, T], S]) -> Self: ...
    @overload
    def evolve(
        self, cls: TypeForm[T], fn: Callable[[S, T, Metadata], S], *, with_metadata: Literal[True]
    ) -> Self: ...
    def evolve(self, cls: Any, fn: Callable[..., Any], *, with_metadata: bool = False) -> Self:
        """`fn(state, event)` gives the state that follows an event of this type."""
        return self._declaring(cls)._add("evolve", event_classes(cls), fn, with_metadata)

    @overload
    def react(self, cls: TypeForm[T], fn: Callable[[S, T], Effects[C]]) -> Self: ...
    @overload
    def react(
        self,
        cls: TypeForm[T],
        fn: Callable[[S, T, Metadata], Effects[C]],
        *,
        with_metadata: Literal[True],
    ) -> Self: ...
    def react(self, cls: Any, fn: Callable[..., Any], *, with_metadata: bool = False) -> Self:
        """`fn(state, event)` gives a list of effects, from the state that `evolve` just made.

        Wrap each command in `Issue`. Unlike `on_start`, it also runs when a start event comes
        again.
        """
        return self._declaring(cls)._add("react", event_classes(cls), fn, with_metadata)

    @overload
    def evolve_on_timeout(self, name: str, fn: Callable[[S, Timeout], S]) -> Self: ...
    @overload
    def evolve_on_timeout(
        self, name: str, fn: Callable[[S, Timeout, Metadata], S], *, with_metadata: Literal[True]
    ) -> Self: ...
    def evolve_on_timeout(
        self, name: str, fn: Callable[..., Any], *, with_metadata: bool = False
    ) -> Self:
        """`fn(state, timeout)` gives the state that follows the timer of this name."""
        return self._add("evolve_on_timeout", [name], fn, with_metadata)

    @overload
    def react_on_timeout(self, name: str, fn: Callable[[S, Timeout], Effects[C]]) -> Self: ...
    @overload
    def react_on_timeout(
        self,
        name: str,
        fn: Callable[[S, Timeout, Metadata], Effects[C]],
        *,
        with_metadata: Literal[True],
    ) -> Self: ...
    def react_on_timeout(
        self, name: str, fn: Callable[..., Any], *, with_metadata: bool = False
    ) -> Self:
        """`fn(state, timeout)` gives a list of effects when the timer of this name fires."""
        return self._add("react_on_timeout", [name], fn, with_metadata)

    def on_late(self, cls: TypeForm[T], fn: Callable[[S, T], Commands[C]]) -> Self:
        """Answer an event, a `CommandFailed` or a `ChildEnded` that comes after the end.

        `fn(state, event)` returns commands, or any effect but a timer's. The state stays as it is.
        A late event parks an instance that has been pruned, as its state is gone.
        """
        return self._on_late(cls, fn)

    def reject(self, cls: TypeForm[T], fn: Callable[[S, T], str | None]) -> Self:
        """Check events of a type first: `fn(state, event)` gives a reason to refuse, or None.

        It sees the state before the event, which for a start event is the initial one. A rejected
        event changes nothing, and its `Delivery` has the reason. The rest is as in a flow's
        `reject`.
        """
        return self._reject(cls, fn)

    def result(self, fn: Callable[[S], Result[T, F]]) -> "CoreBuilder[E, S, C, Result[T, F]]":
        """Give an instance's result from its last state, for its parent and `Runner.result`."""
        return cast("CoreBuilder[E, S, C, Any]", attrs.evolve(self, results=(*self._results, fn)))

    def is_terminal(self, fn: Callable[[S], bool]) -> Self:
        """`fn(state)` says whether the instance has ended. It then has no timers."""
        return self._add("is_terminal", [None], fn, False)

    def _add(
        self,
        method: str,
        triggers: Iterable[type | str | None],
        fn: Callable[..., Any],
        with_metadata: bool,
    ) -> Self:
        rules = (
            _Rule(method=method, trigger=trigger, fn=fn, with_metadata=with_metadata)
            for trigger in triggers
        )
        return attrs.evolve(self, rules=(*self._rules, *rules))

    def _named_types(self) -> Iterable[type]:
        return [*self._starts, *(r.trigger for r in self._rules if isinstance(r.trigger, type))]

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from self._shared_problems(list(self._starts), "state", "event")
        yield from duplicate_problems(self._rules)
        for rule in self._rules:
            yield from function_problems(rule, rule.fn, *rule.arguments)
            if rule.method.endswith("_on_timeout") and not is_name(rule.trigger):
                yield f"has an unusable timer name in {rule}. Give a short, printable string."

    def _checked(self, effects: Any, input: object) -> tuple[Effect[C], ...]:
        if type(effects) not in LISTS:
            remedy = 'and not a list. Return a list of effects; [] means "nothing".'
            raise self._bad_reaction(input, None, effects, remedy)
        for effect in effects:
            cls = type(effect)
            if cls in TIMER_EFFECTS or (cls is Issue and type(effect.command) in self._commands):
                continue
            if isinstance(effect, Issue | UntimedEffect):
                self._issue(effect, input)
            elif not isinstance(effect, TIMER_EFFECTS):
                remedy = "as an effect. Wrap a command in Issue(...)."
                raise self._bad_reaction(input, None, effect, remedy)
        return tuple(effects)

    def _assemble(self) -> Saga[E, S, C, R]:
        def table(method: str) -> dict[Any, _Rule]:
            return {rule.trigger: rule for rule in self._rules if rule.method == method}

        evolvers = ByType(table("evolve").items())
        reactors = ByType(table("react").items())
        timer_evolvers = table("evolve_on_timeout")
        timer_reactors = table("react_on_timeout")
        start_reaction = table("on_start").get(None)
        terminal = table("is_terminal").get(None)
        timers = sorted({*timer_evolvers, *timer_reactors})
        on_timer = {name: BranchOutline(step=None, kind="timeout", label=name) for name in timers}
        on_event = ByType(
            (cls, event_branch(cls, "on", "stay"))
            for cls in sorted({*evolvers.registered, *reactors.registered}, key=stored_name)
        )

        def on_input(
            state: S,
            input: Any,
            metadata: Metadata,
            reacting: bool,
            start_reaction: _Rule | None = None,
        ) -> Transition[S, C]:
            cls = type(input)
            if cls is Timeout:
                evolver = timer_evolvers.get(input.name)
                reactor = timer_reactors.get(input.name)
                branch = on_timer.get(input.name)
            else:
                evolver = evolvers[cls]
                reactor = reactors[cls]
                branch = on_event[cls]
            if evolver:
                state = evolver.call(state, input, metadata)
            effects: tuple[Effect[C], ...] = ()
            if reacting and start_reaction:
                effects = self._checked(start_reaction.call(state, input, metadata), input)
            if reacting and reactor:
                effects += self._checked(reactor.call(state, input, metadata), input)
            return Transition(state, effects, branch)

        def on_start(event: object, metadata: Metadata, reacting: bool) -> Transition[S, C]:
            return on_input(self._initial, event, metadata, reacting, start_reaction)

        branches = (
            *on_event.registered.values(),
            *on_timer.values(),
            *self._late_branches().registered.values(),
        )
        built = self._saga(
            self._starts,
            {"kind": "core", "timers": tuple(timers), "branches": branches},
            initial=self._initial,
            on_start=on_start,
            on_input=on_input,
            late=self._late_inputs(lambda state, input, _: (state, (state, input))),
            is_terminal=terminal.fn if terminal else lambda _: False,
            stored_types=(self._state, type(self._initial)),
            result=self._result_of(lambda state: state),
        )
        return self._rejecting(built, lambda state, input, _: (state, input))


def saga(
    name: str,
    *,
    state: TypeForm[S] = UNDECLARED,
    initial: Any = None,
    version: int = 1,
    events: TypeForm[E] = UNDECLARED,
    commands: TypeForm[C] = UNDECLARED,
) -> CoreBuilder[E, S, C]:
    """Begin building a saga with a state of your own.

    `state` is the state's class or union, and `initial` is the state before the start event.
    `events` and `commands` are as for `flow`.

    For each input, `evolve` gives the next state, and `react` then gives the effects. A function
    that is registered for a base class takes its subclasses, and the nearest base wins. With
    `with_metadata=True`, a function gets the input's `Metadata` as its last argument.
    """
    return CoreBuilder(
        name=name,
        version=version,
        events=events,
        commands=commands,
        parametrised=(events, commands),
        state=state,
        initial=initial,
    )
