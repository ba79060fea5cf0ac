"""What the builders share: options, correlation, and the checks on what a reaction returns."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from datetime import timedelta
from inspect import iscoroutinefunction, signature
from types import CoroutineType, GeneratorType
from typing import Any, Generic, Self

from attrs import evolve, field, frozen
from returns.result import Failure, Result, Success
from typing_extensions import TypeForm, TypeVar

from ..model.effects import (
    CancelTimeout,
    Effect,
    Issue,
    Publish,
    StartTimeout,
    StartTimeoutAt,
    Transition,
    Withdraw,
)
from ..model.errors import DefinitionError, ReactionError
from ..model.features import Correlator, LateInputs, Routing, SagaId
from ..model.inputs import Metadata, Signal, Timeout
from ..model.moments import require_duration
from ..model.outline import BranchOutline, Outline
from ..model.saga import C, E, S, Saga
from ..model.storage import Codec, stored_name
from ..model.types import ByType, classes, event_classes, parametrised, related, subclasses

T = TypeVar("T", default=Any)

UNDECLARED: Any = Any
"""The default of `events=` and its like. Typed as Any, it leaves the type variable unsolved."""

TIMER_EFFECTS = (StartTimeout, StartTimeoutAt, CancelTimeout)
LISTS = (list, tuple)
"""Test with `type(x) in LISTS`, not `isinstance`: a named tuple is one command."""
_NEVER_COMMANDS = (
    type(None),
    type,
    list,
    GeneratorType,
    CoroutineType,
    Issue,
    Withdraw,
    Publish,
    *TIMER_EFFECTS,
)
_MAX_NAME_LENGTH = 200


@frozen(kw_only=True)
class Builder(Generic[E, S, C]):
    _name: str
    _version: int
    _events: tuple[type, ...] = field(converter=classes)
    _commands: tuple[type, ...] = field(converter=classes)
    _codec: Codec = field(factory=Codec)
    _parametrised: tuple[Any, ...] = field(default=(), converter=parametrised)
    """The types such as `Page[Item]` that were named. Each declares its arguments for storage."""

    def codec(self, codec: Codec) -> Self:
        """Store this saga's values with its own conversions, on top of the runner's."""
        return evolve(self, codec=codec)

    def build(self) -> Saga[E, S, C]:
        """The saga, or a `DefinitionError` that lists every problem."""
        problems = [*self._naming_problems(), *self._problems()]
        if problems:
            raise DefinitionError(
                *(f"Saga {self._name!r} {problem}" for problem in dict.fromkeys(problems))
            )
        return self._assemble()

    def validate(self) -> Result[Saga[E, S, C], DefinitionError]:
        """What `build` gives or raises, as a `Result`."""
        try:
            return Success(self.build())
        except DefinitionError as error:
            return Failure(error)

    def _declaring(self, *forms: Any) -> Self:
        return evolve(self, parametrised=(*self._parametrised, *forms))

    def _naming_problems(self) -> Iterator[str]:
        if not is_name(self._name):
            yield f"has an unusable name. Give 1 to {_MAX_NAME_LENGTH} printable characters."
        if type(self._version) is not int or not 0 < self._version < 2**31:
            yield f"has version {self._version!r}. Give a whole number from 1."

    def _problems(self) -> Iterator[str]:
        raise NotImplementedError

    def _assemble(self) -> Saga[E, S, C]:
        raise NotImplementedError

    def _named_types(self) -> Iterable[type]:
        raise NotImplementedError

    def _routing(self) -> Routing:
        return Routing()

    def _taken(self) -> tuple[type, ...]:
        return tuple(dict.fromkeys([*self._named_types(), *self._events]))

    def _saga(self, starts: Iterable[type], outline: dict[str, Any], **parts: Any) -> Saga[E, S, C]:
        starts = tuple(starts)
        steps = outline.get("steps")
        first = steps[0].name if steps else None
        start_branches = tuple(
            BranchOutline(
                step=None,
                kind="start",
                label=name,
                events=(name,),
                then="goto" if first else "stay",
                target=first,
            )
            for name in map(stored_name, starts)
        )
        stored_types = (*parts.pop("stored_types", ()), *self._parametrised)
        return Saga(
            outline=Outline(
                name=self._name,
                version=self._version,
                starts=start_branches,
                events=tuple(sorted(map(stored_name, self._taken()))),
                commands=tuple(sorted(map(stored_name, self._commands))),
                **outline,
            ),
            starts=starts,
            events=self._taken(),
            commands=self._commands,
            stored_types=stored_types,
            routing=self._routing(),
            codec=self._codec,
            **parts,
        )

    def _issue(self, item: object, input: object, step: str | None = None) -> Effect:
        """One command of a reaction, or any effect but a timer's, checked."""
        if type(item) in self._commands:
            return Issue(item)
        if type(item) is Publish:
            return item
        if type(item) is Withdraw:
            return self._withdrawal(item, input, step)
        issue = item if type(item) is Issue else Issue(item)
        command = issue.command
        if self._commands and isinstance(command, self._commands):
            return issue
        if isinstance(command, _NEVER_COMMANDS) or type(command) is tuple:
            raise self._bad_reaction(input, step, command, "as a command. Give a command object.")
        if self._commands:
            remedy = "as a command, which is not among its commands=. Declare it there."
            raise self._bad_reaction(input, step, command, remedy)
        return issue

    def _withdrawal(self, effect: Withdraw, input: object, step: str | None) -> Withdraw:
        for cls in effect.classes or [type(effect.what)]:
            if self._commands and not related(cls, self._commands):
                remedy = "to Withdraw, which is not among its commands=, so it never issues one."
                raise self._bad_reaction(input, step, cls, remedy)
        return effect

    def _commands_of(self, commands: Any, input: object, step: str | None) -> list[Effect]:
        if type(commands) not in LISTS:
            remedy = 'and not a list. Return a list of commands; [] means "nothing".'
            raise self._bad_reaction(input, step, commands, remedy)
        effects: list[Effect] = []
        for command in commands:
            effects.append(self._issue(command, input, step))
        return effects

    def _bad_reaction(
        self, input: object, step: str | None, gave: object, remedy: str
    ) -> ReactionError:
        where = f" in step {step!r}" if step else ""
        cause = f"timer {input.name!r}" if isinstance(input, Timeout) else type(input).__name__
        return ReactionError(
            f"Saga {self._name!r}{where}: the reaction to {cause} gave {kind_of(gave)} {remedy}"
        )


@frozen(kw_only=True)
class EventBuilder(Builder[E, S, C]):
    _filters: tuple[Callable[[Any, Metadata], bool], ...] = ()

    def only_if(self, accepts: Callable[[E, Metadata], bool]) -> Self:
        """Take only the events that pass this test, and every other one given."""
        return evolve(self, filters=(*self._filters, accepts))

    def _problems(self) -> Iterator[str]:
        for accepts in self._filters:
            yield from function_problems("only_if", accepts, "event", "metadata")

    def _routing(self) -> Routing:
        return Routing(filters=self._filters)


@frozen(kw_only=True)
class CorrelatingBuilder(EventBuilder[E, S, C]):
    _correlators: tuple[tuple[type, Correlator], ...] = ()
    _hold_early: timedelta | None = None
    _late: tuple[tuple[type, Callable[[Any, Any], Any]], ...] = ()

    def correlate(self, cls: TypeForm[T], key: Callable[[T], SagaId | None]) -> Self:
        """Say which instance events of one type are for. Wins over `correlate_all`."""
        correlators = (*self._correlators, *each_class(cls, key))
        return evolve(self._declaring(cls), correlators=correlators)

    def correlate_all(self, key: Callable[[E], SagaId | None]) -> Self:
        """Say which instance any event is for."""
        return evolve(self, correlators=(*self._correlators, (object, key)))

    def hold_early(self, duration: timedelta) -> Self:
        """Apply events that arrived up to `duration` before the start, whatever their times.

        Zero means never. Without this, an event that may belong after the start parks its instance.
        """
        return evolve(self, hold_early=require_duration(duration, "hold_early's duration"))

    def _taken(self) -> tuple[type, ...]:
        correlated = (cls for cls, _ in self._correlators if cls is not object)
        # A signal that is only answered after the end must go on parking a live instance.
        late = (cls for cls, _ in self._late if not issubclass(cls, Signal))
        return tuple(dict.fromkeys([*super()._taken(), *correlated, *late]))

    def _on_late(self, cls: Any, fn: Callable[[Any, Any], Any]) -> Self:
        return evolve(self._declaring(cls), late=(*self._late, *each_class(cls, fn)))

    def _late_problems(self, *arguments: str) -> Iterator[str]:
        late = [cls for cls, _ in self._late]
        yield from duplicate_problems(late, lambda cls: f"on_late({cls.__name__})")
        for cls, fn in self._late:
            yield from function_problems(f"on_late({cls.__name__})", fn, *arguments)

    def _late_branches(self) -> ByType[BranchOutline]:
        names = {cls: stored_name(cls) for cls, _ in self._late}
        return ByType(
            (cls, BranchOutline(step=None, kind="late", label=name, events=(name,), then="end"))
            for cls, name in names.items()
        )

    def _late_inputs(
        self, prepare: Callable[[S, Any, Metadata], tuple[S, tuple[Any, Any]]]
    ) -> LateInputs | None:
        """`prepare` gives the state after a late input, and the arguments for its function."""
        functions = ByType(self._late)
        branches = self._late_branches()

        def react(state: S, input: object, metadata: Metadata, reacting: bool) -> Transition[S, C]:
            state, arguments = prepare(state, input, metadata)
            fn = functions[type(input)]
            effects = self._commands_of(fn(*arguments), input, None) if fn and reacting else []
            return Transition(state, tuple(effects), branches[type(input)])

        return LateInputs(types=tuple(functions.registered), react=react) if self._late else None

    def _correlation_problems(self, starts: list[type]) -> Iterator[str]:
        if not starts:
            yield "has no start type. Add .starts_on(...)."
        yield from duplicate_problems(starts, lambda cls: f"starts_on({cls.__name__})")
        yield from duplicate_problems((cls for cls, _ in self._correlators), _correlate_call)
        for cls, key in self._correlators:
            yield from function_problems(_correlate_call(cls), key, "event")
        correlators = ByType(self._correlators)
        named = {*self._named_types(), *(cls for cls, _ in self._late)}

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

    def _routing(self) -> Routing:
        correlators = ByType(self._correlators)
        return Routing(correlators=correlators, filters=self._filters, hold_early=self._hold_early)


def each_class(form: Any, value: T) -> list[tuple[type, T]]:
    return [(cls, value) for cls in event_classes(form)]


def is_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()


def kind_of(value: object) -> str:
    if isinstance(value, type):
        return f"the class {value.__name__}"
    return "None" if value is None else f"a {type(value).__name__}"


def function_problems(place: object, fn: Any, *arguments: str) -> Iterator[str]:
    """Check that `fn` is a plain function that takes these arguments.

    Otherwise the mistake would park an instance when the function is first called, perhaps weeks
    after a release.
    """
    wanted = f"a function of ({', '.join(arguments)})"
    if not callable(fn):
        yield f"gives {place} {kind_of(fn)}. Give it {wanted}."
    elif iscoroutinefunction(fn):
        yield f"gives {place} an async function. Give it a plain one, and do I/O in a handler."
    else:
        try:
            signature(fn, follow_wrapped=False).bind(*arguments)
        except TypeError:
            yield f"gives {place} a function with other arguments. Give it {wanted}."
        except ValueError:
            pass  # Some built-in functions do not say what they take.


def _correlate_call(cls: type) -> str:
    return "correlate_all" if cls is object else f"correlate({cls.__name__})"


def duplicate_problems(
    registrations: Iterable[Hashable], shown: Callable[[Any], str] = str
) -> Iterator[str]:
    for registration, count in Counter(registrations).items():
        if count > 1:
            yield f"registers {shown(registration)} twice. Remove one, or merge them."


def missing_step(saga: str, step: str | None) -> ReactionError:
    return ReactionError(
        f"Saga {saga!r} has no step {step!r}, which this state names. Handle the state with the "
        f"version that has that step, or rename the step in it: state.renamed({step!r}, ...)."
    )


def step_name_problems(names: list[str]) -> Iterator[str]:
    if not names:
        yield "has no step. Add .step(...)."
    yield from duplicate_problems(f"step {name!r}" for name in names)
    for name in names:
        if not is_name(name):
            yield f"has a step named {name!r}. Give 1 to {_MAX_NAME_LENGTH} printable characters."
