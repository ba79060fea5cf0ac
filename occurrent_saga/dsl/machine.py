"""A built flow: its state, and the rules that apply one input to it.

The first satisfied branch in declared order wins. Effects come as: commands, the cancels of the
left step's timers, the starts of the entered step's.
"""

from collections.abc import Callable
from typing import TypeAlias

from attrs import field, frozen
from msgspec import Struct

from ..model.effects import CancelTimeout, Effect, StartTimeout, StartTimeoutAt, Transition
from ..model.errors import ReactionError
from ..model.history import EventHistory
from ..model.inputs import NO_METADATA, Metadata, Timeout
from ..model.outline import BranchOutline
from ..model.saga import HasSteps
from ..model.storage import stored
from ..model.types import ByType
from .branches import STAY, Branch, Deadline, On, When
from .builder import EventReaction, missing_step
from .conditions import counts_last, holds
from .received import Received

_Visits: TypeAlias = tuple[tuple[str, int], ...]


class FlowState(Struct, HasSteps, frozen=True, gc=False, repr_omit_defaults=True):
    """A flow's state: the `step` that it waits in, and the events that it has `received`.

    `step` is None once the flow has ended. `entered` counts the events before this step's.

    In a state that was read from a store, `received` is fetched on first use. So in a listing, or
    past 1,000 events, read it before you close the runner.
    """

    step: str | None
    received: Received
    entered: int
    visits: _Visits = ()
    """How often each step was entered. Only a flow that can enter one again counts."""

    def renamed(self, old: str, new: str) -> "FlowState":
        visits = tuple((new if step == old else step, count) for step, count in self.visits)
        return FlowState(
            new if self.step == old else self.step, self.received, self.entered, visits
        )


@stored("saga.Flow")
class Saved(Struct, frozen=True, gc=False):
    step: str | None
    entered: int
    visits: _Visits = ()


class Route(Struct, frozen=True):
    """A branch, with the outline that says where it leads."""

    branch: Branch
    outline: BranchOutline


class FlowStep:
    def __init__(self, name: str, routes: list[Route]) -> None:
        self.routes = routes
        self.deadlines: dict[str, Route] = {}
        self.cancels: list[CancelTimeout] = []
        self.starts: list[Callable[[Received], Effect | None]] = []
        for route in routes:
            if isinstance(route.branch, Deadline):
                timer = route.branch.timer(name)
                self.deadlines[timer] = route
                self.cancels.append(CancelTimeout(timer))
                self.starts.append(_starting(timer, route.branch))

    def choose(self, event: object, received: Received, entered: int) -> Route | None:
        for route in self.routes:
            branch = route.branch
            if isinstance(branch, On):
                if isinstance(event, branch.types) and (
                    branch.only_if is None or branch.only_if(event, received)
                ):
                    return route
            elif isinstance(branch, When):
                span = received.history, entered, len(received)
                # After a STAY the condition still holds, so only an event that it counts fires it.
                concerned = branch.then is not STAY or counts_last(branch.condition, event, *span)
                if concerned and holds(branch.condition, *span):
                    return route
        return None


@frozen
class StateMachine:
    name: str
    steps: dict[str, FlowStep] = field(repr=False)
    taken: tuple[type, ...]
    start_reactions: ByType[EventReaction | None]
    checked: Callable[[object, object, str | None], list[Effect]]
    has_loops: bool = field(init=False)

    @has_loops.default
    def _leads_back(self) -> bool:
        order = {name: position for position, name in enumerate(self.steps)}
        outlines = (route.outline for step in self.steps.values() for route in step.routes)
        return any(it.step and it.target and order[it.target] <= order[it.step] for it in outlines)

    def start(self, event: object, metadata: Metadata, reacting: bool) -> Transition[FlowState]:
        received = Received(EventHistory([event]), 0, 1, self.taken, metadata)
        state = FlowState(next(iter(self.steps)), received, 1)
        if not reacting:
            return Transition(state)
        reaction = self.start_reactions[type(event)]
        effects = self.checked(reaction.call(event, metadata), event, None) if reaction else []
        return Transition(state, self._entering(state, event, effects))

    def advance(
        self, state: FlowState, input: object, metadata: Metadata, reacting: bool
    ) -> Transition[FlowState]:
        step = self.steps.get(state.step or "")
        if step is None:
            raise missing_step(self.name, state.step)
        history = state.received.history
        length = state.received.stop
        visit = state.received.visits
        taken = self.taken
        fired = None
        if type(input) is Timeout:
            received = Received(history, 0, length, taken, metadata, visit)
            route = step.deadlines.get(fired := input.name)
        elif isinstance(input, taken):
            history = history.extended(length, input)
            length += 1
            received = Received(history, 0, length, taken, metadata, visit)
            route = step.choose(input, received, state.entered)
        else:
            return Transition(state)
        if route is None:
            return Transition(FlowState(state.step, received, state.entered, state.visits))

        branch = route.branch
        effects = []
        if reacting and branch.reaction:
            if isinstance(branch, On):
                commands = branch.reaction(input, received)
            elif isinstance(branch, When):
                commands = branch.reaction(
                    Received(history, state.entered, length, taken, metadata, visit)
                )
            else:
                commands = branch.reaction(received)
            effects = self.checked(commands, input, state.step)
        if branch.then is STAY:
            state = FlowState(state.step, received, state.entered, state.visits)
            return Transition(state, tuple(effects), route.outline)
        effects += [it for it in step.cancels if it.name != fired] if fired else step.cancels
        target = route.outline.target
        visits = state.visits
        if self.has_loops or visits:  # An earlier release may have had loops.
            visits = _after_leaving(state, target)
            received = Received(history, 0, length, taken, metadata, _count(visits, target))
        state = FlowState(target, received, length, visits)
        all_effects = self._entering(state, input, effects) if reacting else ()
        return Transition(state, all_effects, route.outline)

    def attach(self, saved: Saved, history: EventHistory, length: int) -> FlowState:
        visit = _count(saved.visits, saved.step) if saved.visits else 1
        received = Received(history, 0, length, self.taken, NO_METADATA, visit)
        return FlowState(saved.step, received, saved.entered, saved.visits)

    def before_receiving(
        self, state: FlowState, input: object, metadata: Metadata
    ) -> tuple[object, Received]:
        earlier = state.received
        return input, Received(
            earlier.history, 0, earlier.stop, self.taken, metadata, earlier.visits
        )

    def receive_late(
        self, state: FlowState, input: object, metadata: Metadata
    ) -> tuple[FlowState, tuple[object, Received]]:
        length = state.received.stop
        history = state.received.history.extended(length, input)
        received = Received(history, 0, length + 1, self.taken, metadata)
        return FlowState(state.step, received, state.entered, state.visits), (input, received)

    def _entering(
        self, state: FlowState, input: object, effects: list[Effect]
    ) -> tuple[Effect, ...]:
        try:
            for start in self.steps[state.step].starts if state.step else ():
                if effect := start(state.received):
                    effects.append(effect)
        except (TypeError, ValueError) as error:
            raise ReactionError(
                f"Saga {self.name!r} entering step {state.step!r} "
                f"on {type(input).__name__}: {error}"
            ) from error
        return tuple(effects)


def _count(visits: _Visits, step: str | None) -> int:
    return dict(visits).get(step or "", 1)


def _after_leaving(state: FlowState, target: str | None) -> _Visits:
    """A step's first visit is only noted as it is left."""
    visits = {state.step or "": 1} | dict(state.visits)
    if target and target in visits:
        visits[target] += 1
    return tuple(sorted(visits.items()))


def _starting(timer: str, branch: Deadline) -> Callable[[Received], Effect | None]:
    after = branch.after
    fixed = None if after is None or callable(after) else StartTimeout(timer, after)

    def start(received: Received) -> Effect | None:
        if branch.only_if and not branch.only_if(received):
            return None
        if branch.at:
            return StartTimeoutAt(timer, branch.at(received))
        return StartTimeout(timer, after(received)) if callable(after) else fixed

    return start
