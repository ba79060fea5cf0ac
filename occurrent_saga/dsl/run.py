"""A transaction's run: its state, its commands and its inputs."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, Generic

from attrs import evolve, field, frozen
from returns.result import Failure, Result, Success

from ..model.inputs import (
    Direction,
    Signal,
)
from ..model.saga import HasSteps
from ..model.storage import stored
from .builder import T
from .fan_out import FanOut, Item, ItemName, call_of

FORWARD = Direction.FORWARD
UNDO = Direction.UNDO


@stored("saga.Phase")
class Phase(Enum):
    """How far a transaction's run has come.

    `COMPENSATING` means that it is being undone, and `FAILED` that it has been. `UNKNOWN` means
    that it is parked until someone decides what a call did.
    """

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


@stored("saga.FinishedItems")
@frozen
class FinishedItems(Finished):
    """A fan-out, with those of its items that took effect."""

    items: tuple[Item, ...] = ()


@stored("saga.Run")
@frozen
class Run(HasSteps, Generic[T]):
    """A transaction's state. `entity` is the last successful step's output, even during undo.

    It keeps the input of each finished step, for that step's undo, and must stay under 16 MiB. So
    keep documents out of an entity.
    """

    id: str
    phase: Phase
    entity: T
    step: str | None = None
    """The step being called or undone, under the idempotency key `key`; or waiting for `key`."""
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
    fan_out: FanOut | None = field(default=None, repr=False)
    """The items of `step`, if that is an `each` or a `parallel`."""
    erasure: int = field(default=0, repr=False)
    """The number of the erasure that freed its id, if one did. It is part of its keys."""

    @property
    def direction(self) -> Direction:
        """Whether the run is going forward, or being undone."""
        return FORWARD if self.reason is None else UNDO

    def renamed(self, old: str, new: str) -> "Run[T]":
        finished = tuple(each.renamed(old, new) for each in self.finished)
        return evolve(self, step=new if self.step == old else self.step, finished=finished)


@stored("saga.RunStep")
@frozen
class RunStep(HasSteps):
    """A transaction's own command: call this step with this entity."""

    step: str
    entity: Any


@stored("saga.UndoStep")
@frozen
class UndoStep(HasSteps):
    """A transaction's own command: call this step's undo. `entity` is what the step was given."""

    step: str
    entity: Any
    output: Any
    last_entity: Any
    reason: str
    hints: Mapping[str, Any] = field(hash=False)


@stored("saga.StepSucceeded")
@frozen
class StepSucceeded(Signal):
    """A transaction's own input: this step returned `Success(entity)`."""

    step: str
    entity: Any


@stored("saga.StepUndone")
@frozen
class StepUndone(Signal):
    """A transaction's own input: this step's undo succeeded."""

    step: str
    hints: Mapping[str, Any] = field(factory=dict, hash=False)


@stored("saga.RunItem")
@frozen
class RunItem(RunStep):
    """One call of a fan-out. `entity` is what it is given."""

    item: ItemName
    repeated: bool = field(default=False, repr=False)


@stored("saga.UndoItem")
@frozen
class UndoItem(UndoStep):
    """Undo one call of a fan-out. `item` is the item's index, or the call's name."""

    item: ItemName


@stored("saga.ItemSucceeded")
@frozen
class ItemSucceeded(StepSucceeded):
    """One call of a fan-out succeeded. `entity` is its output."""

    item: ItemName


@stored("saga.ItemUndone")
@frozen
class ItemUndone(StepUndone):
    """One call of a fan-out has been undone."""

    item: ItemName = field(kw_only=True)


def handler_name(verb: str, step: str, call: str) -> str:
    return f"{verb}:{step}:{call}" if call else f"{verb}:{step}"


def call_name(command: RunStep | UndoStep) -> str:
    if type(command) is RunStep:
        return f"step:{command.step}"
    call = call_of(command.item) if isinstance(command, RunItem | UndoItem) else ""
    return handler_name("step" if isinstance(command, RunStep) else "undo", command.step, call)


def describe(command: RunStep | UndoStep) -> str:
    call = call_of(command.item) if isinstance(command, RunItem | UndoItem) else ""
    return words_for(command.step, call, undo=isinstance(command, UndoStep))


def words_for(step: str, call: str = "", *, undo: bool = False) -> str:
    """What messages call a step, one call of a `parallel`, or the undo of either."""
    words = f"call {call} of {step}" if call else f"step {step}"
    return f"the undo of {words}" if undo else words


def step_of_call(name: str) -> str:
    return name.partition(":")[2]


def is_winding_down(run: Run) -> bool:
    if run.fan_out and run.fan_out.failure is not None:
        return True
    return run.cancelled or run.reason is not None


def is_new_item(command: object) -> bool:
    return type(command) is RunItem and not command.repeated


def result(run: Run) -> Result[Any, str]:
    return Success(run.entity) if run.phase is Phase.COMPLETED else Failure(run.reason or "")
