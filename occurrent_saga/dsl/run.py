"""A transaction's run: its state, its commands and inputs, and the pure rules between them.

Only `Failure` proves that a call had no effect. An exception, a timeout or a crash leaves the
outcome uncertain and makes the run UNKNOWN. It then calls nothing until an operator or a reconciler
decides.
"""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any, Generic

from attrs import evolve, field, frozen
from returns.result import Failure, Result, Success

from ..model.effects import Issue, Transition
from ..model.errors import ReactionError
from ..model.features import Action, Attention
from ..model.handlers import Handler
from ..model.inputs import (
    Begun,
    CancelRequested,
    CommandFailed,
    Direction,
    FailedNoEffect,
    Resolved,
    RetryRequested,
    Signal,
    Succeeded,
    Uncertainty,
)
from ..model.outline import Outline
from ..model.saga import HasSteps
from ..model.storage import stored
from .builder import T, missing_step

FORWARD = Direction.FORWARD
UNDO = Direction.UNDO


@stored("saga.Phase")
class Phase(Enum):
    STARTED = "started"
    IN_PROGRESS = "in-progress"
    COMPENSATING = "compensating"
    UNKNOWN = "unknown"
    COMPLETED = "completed"
    FAILED = "failed"


@stored("saga.Finished")
@frozen
class Finished(HasSteps):
    """A step that took effect and has not been undone.

    To save space, `output` is None when it can be found elsewhere: it is then the `input` of the
    next finished step or, for the last one, the run's entity.
    """

    step: str
    input: Any
    output: Any = None


@stored("saga.Run")
@frozen
class Run(HasSteps, Generic[T]):
    """A transaction's state. `entity` is the last successful step's output, even during undo."""

    id: str
    phase: Phase
    entity: T
    step: str | None = None
    """The step being called or undone, under the idempotency key `key`."""
    key: str = ""
    finished: tuple[Finished, ...] = ()
    reason: str | None = None
    """Why the run is, or was, being undone."""
    doubt: str | None = None
    """Why the run is UNKNOWN."""
    repeatable: bool = False
    """Whether the uncertain call can safely be made again."""
    cancelled: bool = False
    hints: Mapping[str, Any] = field(factory=dict, hash=False)
    undo_in_doubt: bool = field(default=False, repr=False)
    """Whether the undo may have run, so that only an idempotent one can be repeated."""

    @property
    def direction(self) -> Direction:
        return FORWARD if self.reason is None else UNDO

    def renamed(self, old: str, new: str) -> "Run[T]":
        finished = tuple(each.renamed(old, new) for each in self.finished)
        return evolve(self, step=new if self.step == old else self.step, finished=finished)


@stored("saga.RunStep")
@frozen
class RunStep(HasSteps):
    step: str
    entity: Any


@stored("saga.UndoStep")
@frozen
class UndoStep(HasSteps):
    step: str
    entity: Any
    output: Any
    last_entity: Any
    reason: str
    hints: Mapping[str, Any] = field(hash=False)


@stored("saga.StepSucceeded")
@frozen
class StepSucceeded(Signal):
    step: str
    entity: Any


@stored("saga.StepUndone")
@frozen
class StepUndone(Signal):
    step: str
    hints: Mapping[str, Any] = field(factory=dict, hash=False)


@frozen
class Step:
    name: str
    run: Handler
    undo: Handler | None
    when: Callable[[Any], bool] | None
    query: bool
    output: tuple[type, ...] = ()


class Rules:
    """The pure transitions of one transaction's runs."""

    def __init__(
        self,
        name: str,
        steps: tuple[Step, ...],
        entities: tuple[type, ...],
        key: Callable[[str, str, Direction], str],
    ) -> None:
        self._name = name
        self._steps = steps
        self._entities = entities
        self._key = key
        self._positions = {step.name: at for at, step in enumerate(steps)}

    def handlers(self) -> dict[str, Handler]:
        """The handler of each step and undo, under the name that `call_name` gives its command."""
        undos = {f"undo:{step.name}": step.undo for step in self._steps if step.undo}
        return {f"step:{step.name}": step.run for step in self._steps} | undos

    def attention(self, run: Run) -> Attention | None:
        if run.doubt is None or run.step is None:
            return None
        given = run.entity if run.direction is FORWARD else run.finished[-1].input
        return Attention(
            reason=run.doubt,
            uncertainty=Uncertainty(
                saga_id=run.id,
                step=run.step,
                direction=run.direction,
                idempotency_key=run.key,
                input=given,
                version=0,
            ),
            actions=tuple(self._actions(run)),
        )

    def _actions(self, run: Run) -> Iterator[Action]:
        step = run.step
        if run.direction is FORWARD:
            then = "undoes it, as the run is cancelled" if run.cancelled else "goes on"
            yield Action("succeeded", "It took effect", f"Counts {step} as done, and {then}.")
            failed = f"Counts {step} as failed, and undoes the steps before it."
            yield Action("no-effect", "It had no effect", failed)
        else:
            undone = f"Counts the effect of {step} as reversed, and undoes the steps before it."
            if self._step(step).undo is None:
                yield Action("succeeded", "I have undone it by other means", undone)
                return
            yield Action("succeeded", "The undo took effect", undone)
            yield Action("no-effect", "The undo had no effect", f"Calls the undo of {step} again.")
        if self._can_repeat(run):
            yield Action("retry", "Retry", "Makes the same call again, under the same key.")

    def checked(self, entity: object, giver: str, step: str | None = None) -> Any:
        allowed = (step and self._step(step).output) or self._entities or object
        if entity is None or not isinstance(entity, allowed):
            raise ReactionError(
                f"Transaction {self._name!r}: {giver} gave the type {type(entity).__name__}, "
                "which is not a declared entity here. Name it in entity=, or in output=."
            )
        return entity

    def migrated_commands(
        self, old: Run, run: Run, commands: tuple[Any, ...], was: Outline
    ) -> tuple[Any, ...]:
        """The unsent commands after a migration. Raises if it would repeat, skip or lose a step."""
        order = [step.name for step in was.steps]
        at = self._position(run.step)
        pending = order[order.index(old.step or "") + 1 :] if run.direction is FORWARD else []
        faults = {
            "would move to another step": [run.step] if run.step in {*order} - {old.step} else [],
            "may have to undo a step that is gone": [
                done.step for done in run.finished if done.step not in self._positions
            ],
            "would repeat a step": [
                done.step
                for done in run.finished
                if run.direction is FORWARD and self._positions.get(done.step, -1) >= at
            ],
            "would skip a step": [name for name in pending if self._positions.get(name, at) < at],
        }
        for fault, steps in faults.items():
            if steps:
                raise ReactionError(f"It {fault}: {steps[0]!r}. Let it finish on its own version.")
        self.checked(run.entity, "the migration")
        return (_command(run),) if commands else ()

    def start(self, begun: Begun) -> Transition[Run]:
        entity = self.checked(begun.entity, "begin")
        return self._forward(begun.saga_id, Phase.STARTED, entity, (), 0)

    def advance(self, run: Run, input: object) -> Transition[Run]:
        forward = run.reason is None
        if run.step not in self._positions:
            raise missing_step(self._name, run.step)
        if isinstance(input, CancelRequested):
            if is_winding_down(run):
                return Transition(run)
            run = evolve(run, cancelled=True)
            # A query has no effect, so a cancel need not wait to learn its outcome.
            reads = run.phase is Phase.UNKNOWN and self._step(run.step).query
            return self._failed(run, "cancelled") if reads else Transition(run)
        if run.phase is Phase.UNKNOWN:
            return self._decided(run, input)
        match input:
            case StepSucceeded(run.step, entity) if forward:
                return self._succeeded(run, entity)
            case StepUndone(run.step, hints) if not forward:
                return self._undone(run, hints)
            case CommandFailed(RunStep(run.step), reason, True) if forward:
                return self._failed(run, reason)
            case CommandFailed(RunStep(run.step), reason) if forward:
                step = self._step(run.step)
                if step.query and run.cancelled:
                    return self._failed(run, "cancelled")
                why = f"Step {run.step!r} may or may not have run: {reason}"
                return _unknown(run, why, not step.run.once)
            case CommandFailed(UndoStep(run.step), reason, certain) if not forward:
                undo = self._step(run.step).undo
                verdict = "was refused" if certain else "may or may not have run"
                why = f"The undo of step {run.step!r} {verdict}: {reason}"
                run = evolve(run, undo_in_doubt=not certain)
                return _unknown(run, why, certain or not (undo and undo.once))
        return Transition(run)

    def _decided(self, run: Run, input: object) -> Transition[Run]:
        forward = run.reason is None
        match input:
            case Resolved(Succeeded(entity)) if forward:
                given = run.entity if entity is None else entity
                return self._succeeded(run, self.checked(given, "the decision", run.step))
            case Resolved(Succeeded()):
                return self._undone(run, {})
            case Resolved(FailedNoEffect()) if forward:
                return self._failed(run, f"Step {run.step!r} was found to have had no effect.")
            case RetryRequested() if forward and self._can_repeat(run):
                run = evolve(run, phase=Phase.IN_PROGRESS, doubt=None, repeatable=False)
                return _calling(run)
            case Resolved(FailedNoEffect()):
                return self._backward(run, run.key)
            case RetryRequested() if self._can_repeat(run):
                return self._backward(run, run.key)
        return Transition(run)

    def _can_repeat(self, run: Run) -> bool:
        """Whether the uncertain call is safe to repeat, by both its own release and this one."""
        step = self._step(run.step)
        if run.direction is FORWARD:
            return run.repeatable and not step.run.once
        return run.repeatable and not (run.undo_in_doubt and step.undo and step.undo.once)

    def _step(self, name: str | None) -> Step:
        return self._steps[self._position(name)]

    def _position(self, name: str | None) -> int:
        if name not in self._positions:
            raise missing_step(self._name, name)
        return self._positions[name]

    def _succeeded(self, run: Run, entity: object) -> Transition[Run]:
        step = self._step(run.step)
        finished = run.finished
        if step.query:
            finished = _with_output(finished, run.entity)
        else:
            finished += (Finished(step.name, run.entity),)
        if run.cancelled:
            return self._failed(evolve(run, entity=entity, finished=finished), "cancelled")
        following = self._positions[step.name] + 1
        return self._forward(run.id, Phase.IN_PROGRESS, entity, finished, following)

    def _forward(
        self, id: str, phase: Phase, entity: object, finished: tuple[Finished, ...], position: int
    ) -> Transition[Run]:
        for step in self._steps[position:]:
            if step.when is None or step.when(entity):
                run = Run(id, phase, entity, step.name, self._key(id, step.name, FORWARD), finished)
                return _calling(run)
        return Transition(Run(id, Phase.COMPLETED, entity))

    def _failed(self, run: Run, reason: str) -> Transition[Run]:
        return self._backward(evolve(run, reason=reason))

    def _undone(self, run: Run, hints: Mapping[str, Any]) -> Transition[Run]:
        finished = _with_output(run.finished[:-1], run.finished[-1].input)
        return self._backward(evolve(run, finished=finished, hints={**run.hints, **hints}))

    def _backward(self, run: Run, key: str = "") -> Transition[Run]:
        run = evolve(run, doubt=None, repeatable=False, undo_in_doubt=False)
        if not run.finished:
            return Transition(evolve(run, phase=Phase.FAILED, step=None, key=""))
        last = run.finished[-1]
        key = key or self._key(run.id, last.step, UNDO)
        run = evolve(run, phase=Phase.COMPENSATING, step=last.step, key=key)
        if self._step(last.step).undo is None:
            why = f"Step {last.step!r} must be undone, and has no undo. Undo it by other means."
            return _unknown(run, why, True)
        return _calling(run)


def _with_output(finished: tuple[Finished, ...], output: object) -> tuple[Finished, ...]:
    if finished and finished[-1].output is None:
        return (*finished[:-1], evolve(finished[-1], output=output))
    return finished


def _command(run: Run) -> RunStep | UndoStep:
    if run.reason is None:
        return RunStep(run.step or "", run.entity)
    last = run.finished[-1]
    output = run.entity if last.output is None else last.output
    return UndoStep(last.step, last.input, output, run.entity, run.reason, run.hints)


def _calling(run: Run) -> Transition[Run]:
    return Transition(run, (Issue(_command(run), request_id=run.key),))


def _unknown(run: Run, why: str, repeatable: bool) -> Transition[Run]:
    return Transition(evolve(run, phase=Phase.UNKNOWN, doubt=why, repeatable=repeatable))


def call_name(command: RunStep | UndoStep) -> str:
    return f"step:{command.step}" if type(command) is RunStep else f"undo:{command.step}"


def step_of_call(name: str) -> str:
    return name.partition(":")[2]


def is_winding_down(run: Run) -> bool:
    return run.cancelled or run.reason is not None


def result(run: Run) -> Result[Any, str]:
    return Success(run.entity) if run.phase is Phase.COMPLETED else Failure(run.reason or "")
