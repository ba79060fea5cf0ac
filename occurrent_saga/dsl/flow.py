"""The flow builder: named steps, each of which waits for events, conditions or its timers."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, Literal, Self, cast, overload

from attrs import evolve, frozen
from returns.result import Result
from typing_extensions import TypeForm

from ..model.features import EventMemory
from ..model.history import EventHistory
from ..model.inputs import Metadata, Signal
from ..model.outline import BranchOutline, StepOutline
from ..model.saga import C, E, R, Saga
from ..model.storage import stored_name
from ..model.text import plain
from ..model.types import ByType
from .branches import END, STAY, Branch, Commands, Deadline, Goto, On, When, branch_problems
from .builder import (
    UNDECLARED,
    EventReaction,
    F,
    T,
    duplicate_problems,
    each_class,
    step_name_problems,
)
from .conditions import leaves
from .correlating import CorrelatingBuilder
from .machine import FlowState, FlowStep, Route, Saved, StateMachine
from .received import Received


@frozen(kw_only=True)
class FlowBuilder(CorrelatingBuilder[E, FlowState, C, R]):
    """What `flow` gives. Each method returns a new builder, and `build` gives the `Saga`."""

    _starts: tuple[tuple[type, EventReaction | None], ...] = ()
    _steps: tuple[tuple[str, tuple[Branch, ...]], ...] = ()
    _anytime: tuple[On, ...] = ()

    @overload
    def starts_on(
        self, cls: TypeForm[T], reaction: Callable[[T], Commands[C]] | None = None
    ) -> Self: ...
    @overload
    def starts_on(
        self,
        cls: TypeForm[T],
        reaction: Callable[[T, Metadata], Commands[C]],
        *,
        with_metadata: Literal[True],
    ) -> Self: ...
    def starts_on(
        self, cls: Any, reaction: Callable[..., Any] | None = None, *, with_metadata: bool = False
    ) -> Self:
        """Name an event that begins an instance, in the first step. Call it once for each type.

        The optional reaction is `fn(event)`, or with `with_metadata` `fn(event, metadata)`. It
        returns a list of commands.
        """
        added = each_class(
            cls, None if reaction is None else EventReaction(reaction, with_metadata)
        )
        return evolve(self._declaring(cls), starts=(*self._starts, *added))

    def step(self, name: str, *branches: Branch[E | Signal, C]) -> Self:
        """Add a step, made of `on`, `when` and `timeout` branches. The first that matches wins.

        A branch's effects come in this order: its commands, the cancels of the old step's timers,
        and the starts of the new step's.
        """
        _require(branches, (On, When, Deadline), f"Step {name!r} takes on, when and timeout")
        steps = (*self._steps, (plain(name), branches))
        return evolve(self._declaring(*_forms(branches)), steps=steps)

    def anytime(self, *branches: On[E | Signal, C]) -> Self:
        """Add `on` branches to every step, after the step's own."""
        _require(branches, (On,), "anytime takes on")
        return evolve(self._declaring(*_forms(branches)), anytime=(*self._anytime, *branches))

    def on_late(self, cls: TypeForm[T], fn: Callable[[T, Received], Commands[C]]) -> Self:
        """Answer an event, a `CommandFailed` or a `ChildEnded` that comes after the end.

        The reaction is `fn(event, received)`, and returns commands or any effect but a timer's.
        `received` includes the late events so far, and ends with this one. The flow stays ended.

        It needs the instance's state. So a late event parks an instance that has been pruned, or
        whose version is no longer registered.
        """
        return self._on_late(cls, fn)

    def reject(self, cls: TypeForm[T], fn: Callable[[T, Received], str | None]) -> Self:
        """Check events of a type first: `fn(event, received)` gives a reason to refuse, or None.

        It sees the instance as it was before the event. A rejected event changes nothing, and is
        not received. Its `Delivery` and the timeline have the reason. It is still stored, so
        publishing its id again gives `DUPLICATE`.

        A start event is checked too, with an empty `received`, and if rejected begins no instance.
        An event that is held or waiting is checked when its turn comes, so its receipt cannot tell.
        After the end, only a type that has an `on_late` is checked.
        """
        return self._reject(cls, fn)

    def result(self, fn: Callable[[Received], Result[T, F]]) -> "FlowBuilder[E, C, Result[T, F]]":
        """Say how an instance ended: `fn(received)` gives a `Success` or a `Failure`.

        Its parent and `Runner.result` get that. Without it, the parent gets `Success(None)`, and
        `Runner.result` gives `Success(state)`.
        """
        return cast("FlowBuilder[E, C, Any]", evolve(self, results=(*self._results, fn)))

    def _named_types(self) -> Iterable[type]:
        yield from (cls for cls, _ in self._starts)
        for _, branches in (*self._steps, ("", self._anytime)):
            yield from (cls for branch in branches for cls in _types(branch))

    def _target(self, step: str, branch: Branch) -> str | None:
        """The step that a branch of `step` leads to, or None for the end."""
        if isinstance(branch.then, Goto):
            return branch.then.step
        if branch.then in (STAY, END):
            return step if branch.then is STAY else None
        names = [name for name, _ in self._steps]
        return [*names, None][names.index(step) + 1]

    def _problems(self) -> Iterator[str]:
        names = [name for name, _ in self._steps]
        yield from super()._problems()
        yield from self._shared_problems([cls for cls, _ in self._starts], "event", "received")
        yield from step_name_problems(names)
        for cls, reaction in self._starts:
            if reaction and isinstance(reaction.fn, type):
                yield f"gives starts_on({cls.__name__}) no function. Call it once for each type."
            elif reaction is not None:
                yield from reaction.problems(f"starts_on({cls.__name__})")
        yield from (f"anytime {problem}" for problem in branch_problems(self._anytime, names))
        for name, branches in self._steps:
            if not branches and not self._anytime:
                yield f"step {name!r} has no branch. Add on(...), when(...) or timeout(...)."
            yield from (f"step {name!r} {problem}" for problem in branch_problems(branches, names))
        timers = {
            (name, branch.timer(name))
            for name, branches in self._steps
            for branch in branches
            if isinstance(branch, Deadline)
        }
        yield from duplicate_problems(f"the timer {timer!r}" for _, timer in sorted(timers))
        reached = names[:1]
        steps = dict(self._steps)
        for name in reached:
            targets = {self._target(name, branch) for branch in (*steps[name], *self._anytime)}
            reached += [step for step in steps if step in targets and step not in reached]
        for name in names:
            if name not in reached:
                yield f"never reaches step {name!r}. Lead to it with NEXT or goto, or remove it."

    def _route(self, step: str, position: int, branch: Branch) -> Route:
        target = self._target(step, branch)
        kind: Literal["on", "when", "timeout"]
        if isinstance(branch, Deadline):
            kind = "timeout"
            label = branch.label
        else:
            kind = "on" if isinstance(branch, On) else "when"
            label = str(branch.condition)
        outline = BranchOutline(
            step=step,
            kind=kind,
            label=label,
            events=tuple(map(stored_name, _types(branch))),
            then="stay" if branch.then is STAY else "goto" if target else "end",
            target=None if branch.then is STAY else target,
            guarded=not isinstance(branch, When) and branch.only_if is not None,
            position=position,
        )
        return Route(branch, outline)

    def _assemble(self) -> Saga[E, FlowState, C, R]:
        steps = {
            name: FlowStep(
                name,
                [
                    self._route(name, position, branch)
                    for position, branch in enumerate((*branches, *self._anytime))
                ],
            )
            for name, branches in self._steps
        }
        taken = self._taken()
        machine = StateMachine(
            name=self._name,
            steps=steps,
            taken=taken,
            start_reactions=ByType(self._starts),
            checked=self._commands_of,
        )
        built = self._saga(
            (cls for cls, _ in self._starts),
            {
                "kind": "flow",
                "steps": tuple(
                    StepOutline(name, tuple(route.outline for route in step.routes))
                    for name, step in steps.items()
                ),
                "timers": tuple(timer for step in steps.values() for timer in step.deadlines),
                "branches": tuple(self._late_branches().registered.values()),
            },
            initial=FlowState(None, Received(EventHistory([]), 0, 0, taken), 0),
            on_start=machine.start,
            on_input=machine.advance,
            is_terminal=lambda state: state.step is None,
            step_of=attrgetter("step"),
            stored_types=(Saved,),
            late=self._late_inputs(machine.receive_late),
            memory=EventMemory(
                detach=lambda state: Saved(state.step, state.entered, state.visits),
                attach=machine.attach,
                events=attrgetter("received.history"),
            ),
            result=self._result_of(attrgetter("received")),
        )
        return self._rejecting(built, machine.before_receiving)


def _types(branch: Branch) -> list[type]:
    if isinstance(branch, Deadline):
        return []
    return list(dict.fromkeys(cls for leaf in leaves(branch.condition) for cls in leaf.types))


def _forms(branches: tuple[Branch, ...]) -> list[Any]:
    """The branches' event types, as they were written."""
    conditions = (branch.condition for branch in branches if not isinstance(branch, Deadline))
    return [leaf.form for condition in conditions for leaf in leaves(condition)]


def _require(branches: tuple[object, ...], kinds: tuple[type, ...], rule: str) -> None:
    for branch in branches:
        if not isinstance(branch, kinds):
            raise TypeError(f"{rule} branches, not {branch}.")


def flow(
    name: str,
    *,
    version: int = 1,
    events: TypeForm[E] = UNDECLARED,
    commands: TypeForm[C] = UNDECLARED,
) -> FlowBuilder[E, C]:
    """Begin building a saga that waits in named steps, for events and deadlines.

        flow("orders").correlate_all(...).starts_on(...).step(...).build()

    `events` and `commands` are optional classes or unions. With them, a type checker finds a wrong
    field or a foreign command, and a runner refuses to start if a command has no handler.
    """
    return FlowBuilder(
        name=name,
        version=version,
        events=events,
        commands=commands,
        parametrised=(events, commands),
    )
