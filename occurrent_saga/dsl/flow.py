"""The flow builder: named steps, each of which waits for events, conditions or its timer.

The first satisfied branch in declared order wins. Effects come as: commands, the cancel of the
left step's timer, the start of the entered step's.
"""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, Literal, Self

from attrs import evolve, field, frozen
from msgspec import Struct
from typing_extensions import TypeForm

from ..model.effects import CancelTimeout, Effect, StartTimeout, StartTimeoutAt, Transition
from ..model.errors import ReactionError
from ..model.features import EventMemory
from ..model.history import EventHistory
from ..model.inputs import Metadata, Signal, Timeout
from ..model.outline import BranchOutline, StepOutline
from ..model.saga import C, E, HasSteps, Saga
from ..model.storage import stored, stored_name
from ..model.text import plain
from ..model.types import ByType
from .branches import END, STAY, Branch, Commands, Deadline, Goto, On, When, branch_problems
from .builder import (
    UNDECLARED,
    CorrelatingBuilder,
    T,
    each_class,
    function_problems,
    missing_step,
    step_name_problems,
)
from .conditions import holds, leaves
from .received import Received


@frozen
class FlowState(HasSteps):
    """`step` is None once the flow has ended. `entered` counts the events before this step's."""

    step: str | None
    received: Received
    entered: int


@stored("saga.Flow")
class _Saved(Struct, frozen=True, gc=False):
    step: str | None
    entered: int


@frozen(kw_only=True)
class FlowBuilder(CorrelatingBuilder[E, FlowState, C]):
    _starts: tuple[tuple[type, Callable[[Any], Any] | None], ...] = ()
    _steps: tuple[tuple[str, tuple[Branch, ...]], ...] = ()
    _anytime: tuple[On, ...] = ()

    def starts_on(
        self, cls: TypeForm[T], reaction: Callable[[T], Commands[C]] | None = None
    ) -> Self:
        """Name an event that begins an instance, in the first step."""
        return evolve(self._declaring(cls), starts=(*self._starts, *each_class(cls, reaction)))

    def step(self, name: str, *branches: Branch[E | Signal, C]) -> Self:
        """Add a step, made of `on`, `when` and `timeout` branches."""
        _require(branches, (On, When, Deadline), f"Step {name!r} takes on, when and timeout")
        steps = (*self._steps, (plain(name), branches))
        return evolve(self._declaring(*_forms(branches)), steps=steps)

    def anytime(self, *branches: On[E | Signal, C]) -> Self:
        """Add `on` branches to every step, after the step's own."""
        _require(branches, (On,), "anytime takes on")
        return evolve(self._declaring(*_forms(branches)), anytime=(*self._anytime, *branches))

    def on_late(self, cls: TypeForm[T], fn: Callable[[T, Received], Commands[C]]) -> Self:
        """Answer an event, or a `CommandFailed`, that comes after the end. The flow stays ended."""
        return self._on_late(cls, fn)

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
        yield from self._correlation_problems([cls for cls, _ in self._starts])
        yield from step_name_problems(names)
        yield from self._late_problems("event", "received")
        for cls, reaction in self._starts:
            if isinstance(reaction, type):
                yield f"gives starts_on({cls.__name__}) no function. Call it once for each type."
            elif reaction is not None:
                yield from function_problems(f"starts_on({cls.__name__})", reaction, "event")
        yield from (f"anytime {problem}" for problem in branch_problems(self._anytime, names))
        for name, branches in self._steps:
            if not branches and not self._anytime:
                yield f"step {name!r} has no branch. Add on(...), when(...) or timeout(...)."
            yield from (f"step {name!r} {problem}" for problem in branch_problems(branches, names))
        reached = names[:1]
        steps = dict(self._steps)
        for name in reached:
            targets = {self._target(name, branch) for branch in (*steps[name], *self._anytime)}
            reached += [step for step in steps if step in targets and step not in reached]
        for name in names:
            if name not in reached:
                yield f"never reaches step {name!r}. Lead to it with NEXT or goto, or remove it."

    def _route(self, step: str, position: int, branch: Branch) -> "_Route":
        target = self._target(step, branch)
        kind: Literal["on", "when", "timeout"]
        if isinstance(branch, Deadline):
            kind = "timeout"
            label = (
                "at its deadline"
                if branch.at
                else f"after {branch.after}".removesuffix(", 0:00:00")
            )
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
            guarded=isinstance(branch, On) and branch.only_if is not None,
            position=position,
        )
        return _Route(branch, outline)

    def _assemble(self) -> Saga[E, FlowState, C]:
        steps = {
            name: _Step(
                name,
                [
                    self._route(name, position, branch)
                    for position, branch in enumerate((*branches, *self._anytime))
                ],
            )
            for name, branches in self._steps
        }
        taken = self._taken()
        machine = _StateMachine(
            name=self._name,
            steps=steps,
            taken=taken,
            start_reactions=ByType(self._starts),
            checked=self._commands_of,
        )
        return self._saga(
            (cls for cls, _ in self._starts),
            {
                "kind": "flow",
                "steps": tuple(
                    StepOutline(name, tuple(route.outline for route in step.routes))
                    for name, step in steps.items()
                ),
                "timers": tuple(step.cancel.name for step in steps.values() if step.deadline),
                "branches": tuple(self._late_branches().registered.values()),
            },
            initial=FlowState(None, Received(EventHistory([]), 0, 0, taken), 0),
            on_start=machine.start,
            on_input=machine.advance,
            is_terminal=lambda state: state.step is None,
            step_of=attrgetter("step"),
            stored_types=(_Saved,),
            late=self._late_inputs(machine.receive_late),
            memory=EventMemory(
                detach=lambda state: _Saved(state.step, state.entered),
                attach=lambda saved, history, length: FlowState(
                    saved.step, Received(history, 0, length, taken), saved.entered
                ),
                events=attrgetter("received.history"),
            ),
        )


@frozen
class _Route:
    """A branch, with the outline that says where it leads."""

    branch: Branch
    outline: BranchOutline


class _Step:
    def __init__(self, name: str, routes: list[_Route]) -> None:
        self.routes = routes
        self.cancel = CancelTimeout(f"step:{name}")
        self.deadline: _Route | None = None
        self.arm: Callable[[Received], Effect] | None = None
        for route in routes:
            if isinstance(route.branch, Deadline):
                self.deadline = route
                self.arm = _arming(self.cancel.name, route.branch)

    def choose(self, event: object, received: Received, entered: int) -> _Route | None:
        for route in self.routes:
            branch = route.branch
            if isinstance(branch, On):
                if isinstance(event, branch.types) and (
                    branch.only_if is None or branch.only_if(event, received)
                ):
                    return route
            elif isinstance(branch, When):
                # After a STAY the condition still holds, so only an event that it counts fires it.
                concerned = branch.then is not STAY or any(
                    leaf.matches(event) for leaf in leaves(branch.condition)
                )
                if concerned and holds(branch.condition, received.history, entered, len(received)):
                    return route
        return None


@frozen
class _StateMachine:
    """A built flow: applies one input to a `FlowState`."""

    name: str
    steps: dict[str, _Step] = field(repr=False)
    taken: tuple[type, ...]
    start_reactions: ByType[Callable[[Any], Any] | None]
    checked: Callable[[object, object, str | None], list[Effect]]

    def start(self, event: object, metadata: Metadata, reacting: bool) -> Transition[FlowState]:
        state = FlowState(
            next(iter(self.steps)), Received(EventHistory([event]), 0, 1, self.taken, metadata), 1
        )
        if not reacting:
            return Transition(state)
        start_reaction = self.start_reactions[type(event)]
        effects = self.checked(start_reaction(event), event, None) if start_reaction else []
        return Transition(state, self._entering(state, event, effects))

    def advance(
        self, state: FlowState, input: object, metadata: Metadata, reacting: bool
    ) -> Transition[FlowState]:
        step = self.steps.get(state.step or "")
        if step is None:
            raise missing_step(self.name, state.step)
        history = state.received.history
        length = state.received.stop
        taken = self.taken
        if type(input) is Timeout:
            received = Received(history, 0, length, taken, metadata)
            route = step.deadline if input.name == step.cancel.name else None
        elif isinstance(input, taken):
            history = history.extended(length, input)
            length += 1
            received = Received(history, 0, length, taken, metadata)
            route = step.choose(input, received, state.entered)
        else:
            return Transition(state)
        if route is None:
            return Transition(FlowState(state.step, received, state.entered))

        branch = route.branch
        effects = []
        if reacting and branch.reaction:
            if isinstance(branch, On):
                commands = branch.reaction(input, received)
            elif isinstance(branch, When):
                commands = branch.reaction(
                    Received(history, state.entered, length, taken, metadata)
                )
            else:
                commands = branch.reaction(received)
            effects = self.checked(commands, input, state.step)
        if branch.then is STAY:
            state = FlowState(state.step, received, state.entered)
            return Transition(state, tuple(effects), route.outline)
        if step.deadline and route is not step.deadline:
            effects.append(step.cancel)
        state = FlowState(route.outline.target, received, length)
        all_effects = self._entering(state, input, effects) if reacting else ()
        return Transition(state, all_effects, route.outline)

    def receive_late(
        self, state: FlowState, input: object, metadata: Metadata
    ) -> tuple[FlowState, tuple[object, Received]]:
        length = state.received.stop
        history = state.received.history.extended(length, input)
        received = Received(history, 0, length + 1, self.taken, metadata)
        return FlowState(state.step, received, state.entered), (input, received)

    def _entering(
        self, state: FlowState, input: object, effects: list[Effect]
    ) -> tuple[Effect, ...]:
        if state.step is None or (arm := self.steps[state.step].arm) is None:
            return tuple(effects)
        try:
            return (*effects, arm(state.received))
        except (TypeError, ValueError) as error:
            raise ReactionError(
                f"Saga {self.name!r} entering step {state.step!r} "
                f"on {type(input).__name__}: {error}"
            ) from error


def _arming(name: str, branch: Deadline) -> Callable[[Received], Effect]:
    if at := branch.at:
        return lambda received: StartTimeoutAt(name, at(received))
    assert branch.after is not None
    effect = StartTimeout(name, branch.after)
    return lambda _: effect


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
    """Begin a saga that moves through named steps."""
    return FlowBuilder(
        name=name,
        version=version,
        events=events,
        commands=commands,
        parametrised=(events, commands),
    )
