"""What the builders share: options, and the checks on what a reaction returns."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from inspect import iscoroutinefunction, signature
from types import CoroutineType, GeneratorType
from typing import Any, Generic, Literal, Self

from attrs import evolve, field, frozen
from msgspec import Struct
from returns.result import Failure, Result, Success
from typing_extensions import TypeVar

from ..model.effects import (
    CancelTimeout,
    Effect,
    Issue,
    StartTimeout,
    StartTimeoutAt,
    Subscribe,
    TimerEffect,
    Unsubscribe,
    UntimedEffect,
    Withdraw,
)
from ..model.errors import DefinitionError, ReactionError
from ..model.features import Routing
from ..model.inputs import Metadata, Timeout
from ..model.outline import BranchOutline, Outline
from ..model.saga import B, C, E, R, S, Saga
from ..model.storage import Codec, stored_name
from ..model.types import classes, event_classes, parametrised, related

T = TypeVar("T", default=Any)
F = TypeVar("F", default=Any)

UNDECLARED: Any = Any
"""The default of `events=` and its like. Typed as Any, it leaves the type variable unsolved."""

TIMER_EFFECTS = (StartTimeout, StartTimeoutAt, CancelTimeout)
LISTS = (list, tuple)
"""Test with `type(x) in LISTS`, not `isinstance`: a named tuple is one command."""
_NEVER_COMMANDS: tuple[type, ...] = (
    type(None),
    type,
    list,
    GeneratorType,
    CoroutineType,
    Issue,
)
_EFFECTS = UntimedEffect | TimerEffect
_MAX_NAME_LENGTH = 200


@frozen(kw_only=True)
class Builder(Generic[E, S, C, R, B]):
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

    def build(self) -> Saga[E, S, C, R, B]:
        """Give the saga, or raise a `DefinitionError` that lists every problem with its remedy.

        It finds these:

        - No start type, a type with no correlation, or anything that is registered twice.
        - An unusable name or version.
        - A function that is async, or takes other arguments than it will be given.
        - A `goto` to no step, and a step that is never reached or has no branch.
        - Two timeouts in a step with the same name, or with none.
        - A branch that an earlier one hides.
        - A condition with a count below 1 or no children, or an `all_of` in which one event would
          count for two children.
        """
        problems = [*self._naming_problems(), *self._problems()]
        if problems:
            raise DefinitionError(
                *(f"Saga {self._name!r} {problem}" for problem in dict.fromkeys(problems))
            )
        return self._assemble()

    def validate(self) -> Result[Saga[E, S, C, R, B], DefinitionError]:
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

    def _assemble(self) -> Saga[E, S, C, R, B]:
        raise NotImplementedError

    def _named_types(self) -> Iterable[type]:
        raise NotImplementedError

    def _routing(self) -> Routing:
        return Routing()

    def _taken(self) -> tuple[type, ...]:
        return tuple(dict.fromkeys([*self._named_types(), *self._events]))

    def _saga(
        self, starts: Iterable[type], outline: dict[str, Any], **parts: Any
    ) -> Saga[E, S, C, R, B]:
        starts = tuple(starts)
        steps = outline.get("steps")
        first = steps[0].name if steps else None
        start_branches = tuple(
            event_branch(cls, "start", "goto" if first else "stay", first) for cls in starts
        )
        stored_types = (*parts.pop("stored_types", ()), *self._parametrised)
        return Saga(
            outline=Outline(
                name=self._name,
                version=self._version,
                starts=start_branches,
                events=tuple(sorted(map(stored_name, self._taken()))),
                commands=tuple(sorted(map(stored_name, self._commands))),
                topics=tuple(sorted({rule.topic for rule in self._routing().by_key})),
                restartable=self._routing().restartable,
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
        if type(item) is Withdraw:
            return self._withdrawal(item, input, step)
        if type(item) is Subscribe or type(item) is Unsubscribe:
            if self._routing().per_event:
                remedy = "in a stateless saga, which has no instance to hold a key. Use a flow."
                raise self._bad_reaction(input, step, item, remedy)
            self._routing().topics_of(item.event_type, self._name)
        if isinstance(item, UntimedEffect):
            return item
        if isinstance(item, TIMER_EFFECTS):
            remedy = "among its commands. Use a flow's timeout(...), or a core saga's react."
            raise self._bad_reaction(input, step, item, remedy)
        issue = item if type(item) is Issue else Issue(item)
        command = issue.command
        if self._commands and isinstance(command, self._commands):
            return issue
        if isinstance(command, _EFFECTS):
            raise self._bad_reaction(input, step, command, "as a command. Give it without Issue.")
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
class EventBuilder(Builder[E, S, C, R]):
    _filters: tuple[Callable[[Any, Metadata], bool], ...] = ()

    def only_if(self, accepts: Callable[[E, Metadata], bool]) -> Self:
        """Take only the events that pass this test, and every other one given."""
        return evolve(self, filters=(*self._filters, accepts))

    def _problems(self) -> Iterator[str]:
        for accepts in self._filters:
            yield from function_problems("only_if", accepts, "event", "metadata")

    def _routing(self) -> Routing:
        return Routing(filters=self._filters)


class EventReaction(Struct, frozen=True):
    """A function of an event, and of its metadata if the user asked for that."""

    fn: Any
    with_metadata: bool

    def call(self, event: object, metadata: Metadata) -> Any:
        return self.fn(event, metadata) if self.with_metadata else self.fn(event)

    def problems(self, place: str) -> Iterator[str]:
        arguments = ("event", "metadata") if self.with_metadata else ("event",)
        return function_problems(place, self.fn, *arguments)


def event_branch(
    cls: type,
    kind: Literal["start", "on", "late"],
    then: Literal["goto", "stay", "end"],
    target: str | None = None,
) -> BranchOutline:
    """The outline of a branch that takes one class of event, and belongs to no step."""
    name = stored_name(cls)
    return BranchOutline(step=None, kind=kind, label=name, events=(name,), then=then, target=target)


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
    elif not takes(fn, *arguments):
        yield f"gives {place} a function with other arguments. Give it {wanted}."


def takes(fn: Callable[..., object], *arguments: str) -> bool:
    """Whether `fn` can be called with this many arguments."""
    try:
        signature(fn, follow_wrapped=False).bind(*arguments)
    except TypeError:
        return False
    except ValueError:
        pass  # Some built-in functions do not say what they take.
    return True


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
