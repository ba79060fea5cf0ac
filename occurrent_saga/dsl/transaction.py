"""The transaction builder: the user's functions as steps, each with the undo that reverses it."""

import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Generic, Self, TypeAlias, Union, cast

from attrs import astuple, evolve, field, frozen
from returns.result import Failure, Result, Success
from typing_extensions import TypeForm, TypeVar, is_typeddict

from ..model.errors import ReactionError
from ..model.features import Entity, OwnHandlers, Reconciler, Supervision
from ..model.handlers import Context, Handler, InPlaceOf, Rate, Reply, Retry, RetryAfter, unwrapped
from ..model.ids import digest
from ..model.inputs import (
    Begun,
    CancelRequested,
    CommandFailed,
    Decision,
    Direction,
    Resolved,
    RetryRequested,
    Uncertainty,
)
from ..model.moments import require_duration
from ..model.outline import StepOutline
from ..model.saga import Saga
from ..model.text import plain
from ..model.types import classes
from . import run
from .annotations import success_types, unknown_names
from .builder import UNDECLARED, Builder, T, duplicate_problems, step_name_problems
from .run import Phase, Rules, Run, RunStep, Step, StepSucceeded, StepUndone, UndoStep

U = TypeVar("U", default=Any)
_StepAnswer: TypeAlias = Result[U, Any] | RetryAfter
StepFunction: TypeAlias = Callable[[T, Context], _StepAnswer[U] | Awaitable[_StepAnswer[U]]]
KeyFunction: TypeAlias = Callable[[str, str, Direction], str]

_INPUTS = Begun, StepSucceeded, StepUndone, CommandFailed, CancelRequested, RetryRequested, Resolved


@frozen(kw_only=True)
class UndoContext(Context):
    """What an undo is told, besides what every handler is."""

    output: Any = field(repr=False)
    """What its step returned."""
    last_entity: Any = field(repr=False)
    reason: str
    hints: Mapping[str, Any] = field(repr=False)
    """The mappings that earlier undos of this run returned, merged."""

    @classmethod
    def of(cls, command: UndoStep, context: Context) -> Self:
        return cls(
            *astuple(context, recurse=False),
            output=command.output,
            last_entity=command.last_entity,
            reason=command.reason,
            hints=command.hints,
        )


@frozen(kw_only=True)
class TransactionBuilder(Builder[Any, Run[Any], Any], Generic[T]):
    """Builds a transaction. `T` is the type of the entity that the next step will be given."""

    _entities: tuple[Any, ...]
    _prefix: str | None
    _key: KeyFunction | None
    _steps: tuple[Step, ...] = ()
    _reconcilers: tuple[Reconciler, ...] = ()
    _settle: timedelta = timedelta(0)

    def query(
        self,
        name: str,
        fn: StepFunction[T, U],
        *,
        when: Callable[[T], bool] | None = None,
        output: TypeForm[U] = UNDECLARED,
        retry: Retry | None = None,
        time_limit: timedelta | None = None,
        concurrency: int | None = None,
        rate: Rate | None = None,
    ) -> "TransactionBuilder[U]":
        """Add a step that only reads: it can be repeated, and needs no undo."""
        call = Handler(
            _forward(name, fn),
            retry=retry,
            time_limit=time_limit,
            concurrency=concurrency,
            rate=rate,
        )
        return self._add(Step(name=name, run=call, undo=None, when=when, query=True), output, fn)

    def step(
        self,
        name: str,
        fn: StepFunction[T, U],
        *,
        undo: Callable[[T, UndoContext], object] | None = None,
        idempotent: bool = False,
        undo_idempotent: bool = False,
        when: Callable[[T], bool] | None = None,
        output: TypeForm[U] = UNDECLARED,
        retry: Retry | None = None,
        time_limit: timedelta | None = None,
        concurrency: int | None = None,
        rate: Rate | None = None,
    ) -> "TransactionBuilder[U]":
        """Add a step that has side effects. Only a call declared idempotent is ever repeated."""
        call = Handler(
            _forward(name, fn),
            retry=retry,
            time_limit=time_limit,
            concurrency=concurrency,
            rate=rate,
            once=not idempotent,
        )
        undo_call = None
        if undo is not None:
            undo_call = evolve(call, fn=_backward(name, undo), once=not undo_idempotent)
        return self._add(
            Step(name=name, run=call, undo=undo_call, when=when, query=False), output, fn
        )

    def reconcile(
        self,
        fn: Callable[[Uncertainty], Decision | Awaitable[Decision]],
        *,
        settle: timedelta = timedelta(minutes=5),
    ) -> Self:
        """Say how to find out what an uncertain call did.

        `settle` is how long a call may still take effect after it was last seen under way. Until
        then, a runner that reconciles by itself does not accept `FailedNoEffect`.
        """
        settle = require_duration(settle, "reconcile's settle")
        return evolve(self, reconcilers=(*self._reconcilers, fn), settle=settle)

    def _add(self, step: Step, output: object, fn: Callable[..., Any]) -> "TransactionBuilder[Any]":
        if output is UNDECLARED:
            output = _output_of(fn, _runtime_classes(self._entities))
        step = evolve(step, name=plain(step.name), output=_runtime_classes(output))
        return evolve(self, steps=(*self._steps, step), entities=(*self._entities, output))

    def _named_types(self) -> Iterable[type]:
        return _INPUTS

    def _problems(self) -> Iterator[str]:
        yield from step_name_problems([step.name for step in self._steps])
        for step, output in zip(self._steps, self._entities[1:], strict=True):
            for name in unknown_names(output):
                yield (
                    f"step {step.name!r} is annotated to give {name}, which cannot be found at run "
                    "time. Import it outside TYPE_CHECKING, or name the class in output=."
                )
        yield from duplicate_problems("reconcile" for _ in self._reconcilers)
        if self._prefix is not None and not re.fullmatch("[A-Za-z0-9-]{1,64}", self._prefix):
            yield f"has the id prefix {self._prefix!r}. Use 1 to 64 letters, digits and hyphens."

    def _key_of(self, saga_id: str, step: str, direction: Direction) -> str:
        if self._key is None:
            return digest(self._name, saga_id, step, direction.value)
        key = self._key(saga_id, step, direction)
        if not isinstance(key, str) or not key:
            raise ReactionError(f"The key function of {self._name!r} must return a string.")
        return key

    def _assemble(self) -> Saga[Any, Run[Any], Any]:
        def answer(command: RunStep, result: object) -> object:
            if isinstance(result, Failure):
                return result
            if not isinstance(result, Success):
                raise ReactionError(
                    f"Step {command.step!r} of {self._name!r} returned {type(result).__name__}, "
                    "not a Result. Return Success(entity), or Failure(why) if it had no effect."
                )
            entity = rules.checked(result.unwrap(), f"step {command.step!r}", command.step)
            return Reply(StepSucceeded(command.step, entity))

        steps = tuple(
            evolve(
                step,
                run=evolve(step.run, interpret=answer),
                undo=step.undo and evolve(step.undo, interpret=_undone),
            )
            for step in self._steps
        )
        declared = _runtime_classes(self._entities[0]) and _runtime_classes(self._entities)
        rules = Rules(self._name, steps, declared, self._key_of)
        outlines = tuple(
            StepOutline(
                step.name,
                kind="query" if step.query else "command",
                undoable=step.undo is not None,
                conditional=step.when is not None,
            )
            for step in steps
        )
        prefix = self._prefix or re.sub("[^A-Za-z0-9]", "", self._name)[:4] or "saga"
        return self._saga(
            [Begun],
            {"kind": "transaction", "steps": outlines, "rigid": True},
            initial=cast(Run, None),
            on_start=lambda begun, *_: rules.start(begun),
            on_input=lambda state, input, *_: rules.advance(state, input),
            is_terminal=lambda state: state.phase in (Phase.COMPLETED, Phase.FAILED),
            stored_types=(Run, RunStep, UndoStep, *self._entities),
            step_of=lambda state: state.step,
            own_handlers=OwnHandlers(
                name_of=run.call_name, by_name=rules.handlers(), limit_of=run.step_of_call
            ),
            entity=Entity(
                check=lambda entity: rules.checked(entity, "begin"),
                id_prefix=prefix.lower(),
                result=run.result,
            ),
            supervision=Supervision(
                attention=rules.attention,
                is_winding_down=run.is_winding_down,
                migrated_commands=rules.migrated_commands,
                reconciler=self._reconcilers[0] if self._reconcilers else None,
                settle=self._settle,
            ),
        )


def _runtime_classes(form: object) -> tuple[type, ...]:
    """The classes of an annotation, for `isinstance`. Empty if it cannot be checked that way."""
    try:
        found = [dict if is_typeddict(cls) else cls for cls in classes(form)]
    except TypeError:
        return ()
    return (*found, int) if float in found else tuple(found)


def _output_of(fn: Callable[..., Any], known: tuple[type, ...]) -> object:
    """The entity that a function's annotation promises, if that names classes."""
    forms = success_types(fn, known)
    if forms and all(map(_runtime_classes, forms)):
        return Union[forms]  # noqa: UP007
    return UNDECLARED


def _forward(name: str, fn: Callable[[Any, Context], object]) -> Callable[[Any, Context], object]:
    if not callable(fn):
        raise TypeError(f"Step {name!r} needs a function, not a {type(fn).__name__}.")
    return lambda command, context: fn(command.entity, context)


def _backward(
    name: str, fn: Callable[[Any, UndoContext], object]
) -> Callable[[Any, Context], object]:
    if not callable(fn):
        raise TypeError(f"The undo of {name!r} must be a function, not a {type(fn).__name__}.")

    return lambda command, context: fn(command.entity, UndoContext.of(command, context))


def _undone(command: UndoStep, result: object) -> object:
    answer = unwrapped(result)
    if isinstance(answer, Failure):
        return answer
    hints = dict(answer) if isinstance(answer, Mapping) else {}
    undone = StepUndone(command.step, hints)
    if isinstance(answer, Reply):
        return Reply(undone, *answer.events)
    is_entity = type(answer) in (type(command.entity), type(command.output))
    return InPlaceOf(Reply(undone), None if hints or is_entity else answer)


def transaction(
    name: str,
    *,
    entity: TypeForm[T] = UNDECLARED,
    version: int = 1,
    events: Any = UNDECLARED,
    commands: Any = UNDECLARED,
    prefix: str | None = None,
    key: KeyFunction | None = None,
) -> TransactionBuilder[T]:
    """Begin a saga of steps that either all take effect or are all undone.

    `prefix` begins its generated ids. `key(saga_id, step, direction)` makes its idempotency keys.
    """
    return TransactionBuilder(
        name=name,
        version=version,
        events=events,
        commands=commands,
        parametrised=(events, commands),
        entities=(entity,),
        prefix=prefix,
        key=key,
    )
