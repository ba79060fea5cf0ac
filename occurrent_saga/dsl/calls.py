"""The user's functions in a transaction, as handlers: what they are given, and what they answer."""

from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from typing import Any, ClassVar, Generic, Self, TypeAlias

from attrs import evolve, frozen
from msgspec.structs import astuple
from returns.result import Failure, Result, Success
from typing_extensions import TypeForm, TypeVar

from ..model.errors import ReactionError
from ..model.handlers import Context, Handler, InPlaceOf, Rate, Reply, Retry, RetryAfter, unwrapped
from ..model.text import plain
from .builder import UNDECLARED, T, takes
from .run import (
    ItemSucceeded,
    ItemUndone,
    RunItem,
    RunStep,
    StepSucceeded,
    StepUndone,
    UndoItem,
    UndoStep,
)
from .steps import Calls

U = TypeVar("U", default=Any)
T_contra = TypeVar("T_contra", contravariant=True, default=Any)
_StepAnswer: TypeAlias = Result[U, Any] | RetryAfter
StepFunction: TypeAlias = Callable[[T, Context], _StepAnswer[U] | Awaitable[_StepAnswer[U]]]


class UndoContext(Context, frozen=True, kw_only=True):
    """What an undo is told: a handler's `Context`, with its step's `output` and the `reason`.

    An undo has succeeded if it returns anything but a `Failure`. If it returns a mapping, later
    undos find that in `hints`. If it returns a `Reply`, those events are published.
    """

    output: Any
    """What its step returned."""
    last_entity: Any
    """The run's latest entity. None for an item of an `each`."""
    reason: str
    hints: Mapping[str, Any]
    """The mappings that earlier undos of this run returned, merged."""

    _SHOWN: ClassVar[tuple[str, ...]] = *Context._SHOWN, "reason"

    @classmethod
    def of(cls, command: UndoStep, context: Context) -> Self:
        """The context for this command's undo function."""
        return cls(
            *astuple(context),
            output=command.output,
            last_entity=command.last_entity,
            reason=command.reason,
            hints=command.hints,
        )


@frozen(kw_only=True)
class Call(Generic[T_contra]):
    """One of the calls of a `parallel` step. `call` makes one."""

    name: str
    fn: StepFunction[T_contra, Any]
    calls: Calls
    output: Any


def call(
    name: str,
    fn: StepFunction[T, U],
    *,
    undo: Callable[[T, UndoContext], object] | None = None,
    idempotent: bool = False,
    undo_idempotent: bool = False,
    output: TypeForm[U] = UNDECLARED,
    retry: Retry | None = None,
    time_limit: timedelta | None = None,
    concurrency: int | None = None,
    rate: Rate | None = None,
) -> Call[T]:
    """One call of a `parallel` step: `fn(entity, context)` gives a `Success` or a `Failure`.

    The options are those of a transaction's `step`, except `when`. As there, a call that leaves
    nothing to take back needs an `undo` that does nothing.
    """
    handler = Handler(
        _forward(name, fn),
        retry=retry,
        time_limit=time_limit,
        concurrency=concurrency,
        rate=rate,
        once=not idempotent,
    )
    reverse = None
    if undo is not None:
        reverse = evolve(
            handler, fn=_backward(name, undo), once=not undo_idempotent, interpret=_undone
        )
    return Call(name=plain(name), fn=fn, calls=Calls(handler, reverse), output=output)


def succeeded(
    saga: str, checked: Callable[[Any, str, str], Any], command: RunStep, result: object
) -> object:
    """Interprets a forward call's answer. `checked` raises for what cannot be the entity."""
    if isinstance(result, Failure):
        return result
    if not isinstance(result, Success):
        raise ReactionError(
            f"Step {command.step!r} of {saga!r} returned {type(result).__name__}, "
            "not a Result. Return Success(entity), or Failure(why) if it had no effect."
        )
    if type(command) is RunItem:
        return Reply(ItemSucceeded(command.step, result.unwrap(), command.item))
    entity = checked(result.unwrap(), f"step {command.step!r}", command.step)
    return Reply(StepSucceeded(command.step, entity))


def _forward(name: str, fn: Callable[[Any, Context], object]) -> Callable[[Any, Context], object]:
    if not callable(fn):
        raise TypeError(f"Step {name!r} needs a function, not a {type(fn).__name__}.")
    if not takes(fn, "entity", "context"):
        raise TypeError(f"Step {name!r} needs a function of (entity, context).")
    return lambda command, context: fn(command.entity, context)


def _backward(
    name: str, fn: Callable[[Any, UndoContext], object]
) -> Callable[[Any, Context], object]:
    if not callable(fn):
        raise TypeError(f"The undo of {name!r} must be a function, not a {type(fn).__name__}.")
    if not takes(fn, "entity", "context"):
        raise TypeError(f"The undo of {name!r} must be a function of (entity, context).")
    return lambda command, context: fn(command.entity, UndoContext.of(command, context))


def _undone(command: UndoStep, result: object) -> object:
    answer = unwrapped(result)
    if isinstance(answer, Failure):
        return answer
    hints = dict(answer) if isinstance(answer, Mapping) else {}
    undone = StepUndone(command.step, hints)
    if type(command) is UndoItem:
        undone = ItemUndone(command.step, hints, item=command.item)
    if isinstance(answer, Reply):
        return Reply(undone, *answer.events)
    is_entity = type(answer) in (type(command.entity), type(command.output))
    return InPlaceOf(Reply(undone), None if hints or is_entity else answer)
