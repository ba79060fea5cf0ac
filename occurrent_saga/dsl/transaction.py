"""The transaction builder: the user's functions as steps, each with the undo that reverses it."""

import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from datetime import timedelta
from itertools import permutations
from typing import Any, Generic, Literal, Self, TypeAlias, TypedDict, Unpack, cast, overload

from attrs import evolve, frozen
from returns.result import Result
from typing_extensions import TypeForm, TypeVar

from ..model.errors import ReactionError
from ..model.features import ByKey, Entity, OwnHandlers, Reconciler, Routing, Summaries, Supervision
from ..model.handlers import Rate, Retry
from ..model.ids import digest
from ..model.inputs import (
    Begun,
    CancelRequested,
    CommandFailed,
    Decision,
    Direction,
    Resolved,
    RetryRequested,
    SagaId,
    Uncertainty,
)
from ..model.moments import require_duration
from ..model.saga import B, Saga
from ..model.types import ByType, event_classes, members
from . import run
from .annotations import return_type, runtime_classes, success_type
from .builder import UNDECLARED, Builder, T, duplicate_problems, kind_of, step_name_problems
from .calls import Call, StepFunction, U, UndoContext, call, succeeded
from .fan_out import FanOutSummary
from .items import summarise
from .rules import Rules
from .run import Phase, Run, RunStep, StepSucceeded, StepUndone, UndoStep
from .steps import Calls, Step, Wait

I = TypeVar("I")  # noqa: E741
V = TypeVar("V")
A = TypeVar("A", default=Any)
KeyFunction: TypeAlias = Callable[[str, str, Direction], str]

_INPUTS = Begun, StepSucceeded, StepUndone, CommandFailed, CancelRequested, RetryRequested, Resolved


class _EachOptions(TypedDict, total=False):
    limit: int
    idempotent: bool
    undo_idempotent: bool
    output: Any
    retry: Retry | None
    time_limit: timedelta | None
    concurrency: int | None
    rate: Rate | None


@frozen(kw_only=True)
class TransactionBuilder(Builder[Any, Run[A], Any, Result[T, str], B], Generic[T, B, A]):
    """Builds a transaction.

    The next step will be given a `T`. A run begins with a `B`, and `A` is any entity so far.
    """

    _entity: Any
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
    ) -> "TransactionBuilder[U, B, A | U]":
        """Add a step that only reads: it can be repeated, and needs no undo."""
        made = call(
            name,
            fn,
            idempotent=True,
            output=output,
            retry=retry,
            time_limit=time_limit,
            concurrency=concurrency,
            rate=rate,
        )
        return self._add_call("query", made, when)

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
    ) -> "TransactionBuilder[U, B, A | U]":
        """Add a step with side effects: `fn(entity, context)`, plain or async.

        It returns `Success(next_entity)`, or `Failure(why)` to promise that it had no effect. If it
        raises, passes its time limit, returns no `Result` or is cut short by a crash, the run is
        `UNKNOWN`, unless the step is idempotent and has attempts left. If the receiver reports a
        duplicate, still return `Success` with the entity.

        - `undo(entity, context)` reverses it, and is given the entity that the step was given. With
          no undo, a later failure leaves the run `UNKNOWN`. If there is nothing to take back, say
          so with `undo=lambda *_: None, undo_idempotent=True`.
        - `idempotent` and `undo_idempotent` say that the receiver honours
          `context.idempotency_key`, so the call may be repeated.
        - `when(entity)` says whether to run the step at all.
        - `output` is the next entity's class, if neither `entity=` nor the return annotation names
          it.
        - `retry`, `time_limit`, `concurrency` and `rate` are as for a `Handler`. The step and its
          undo share the limits.
        """
        made = call(
            name,
            fn,
            undo=undo,
            idempotent=idempotent,
            undo_idempotent=undo_idempotent,
            output=output,
            retry=retry,
            time_limit=time_limit,
            concurrency=concurrency,
            rate=rate,
        )
        return self._add_call("command", made, when)

    @overload
    def each(
        self,
        name: str,
        fn: StepFunction[I, V],
        *,
        items: Callable[[T], Iterable[I]],
        undo: Callable[[I, UndoContext], object] | None = None,
        collect: Callable[[T, list[V]], U],
        when: Callable[[T], bool] | None = None,
        **options: Unpack[_EachOptions],
    ) -> "TransactionBuilder[U, B, A | U]": ...
    @overload
    def each(
        self,
        name: str,
        fn: StepFunction[I, Any],
        *,
        items: Callable[[T], Iterable[I]],
        undo: Callable[[I, UndoContext], object] | None = None,
        when: Callable[[T], bool] | None = None,
        **options: Unpack[_EachOptions],
    ) -> Self: ...
    def each(
        self,
        name: str,
        fn: StepFunction[I, V],
        *,
        items: Callable[[T], Iterable[I]],
        undo: Callable[[I, UndoContext], object] | None = None,
        collect: Callable[[T, list[V]], U] | None = None,
        limit: int = 16,
        idempotent: bool = False,
        undo_idempotent: bool = False,
        when: Callable[[T], bool] | None = None,
        output: Any = UNDECLARED,
        retry: Retry | None = None,
        time_limit: timedelta | None = None,
        concurrency: int | None = None,
        rate: Rate | None = None,
    ) -> "TransactionBuilder[Any, B, Any]":
        """Add a step that calls `fn(item, context)` for each of `items(entity)`, side by side.

        Each call gives `Success(output)` or `Failure(why)`. If one fails, no more are started, and
        those that succeeded are undone by `undo(item, context)`. `collect(entity, outputs)` makes
        the next entity from the outputs, in the items' order. Without it, the entity stays. The
        other options are those of `step`, and `retry` and `time_limit` apply to each item. As in
        a `step`, calls that leave nothing to take back need an `undo` that does nothing.

        The items must have an order, so they cannot be a set. With none, the step succeeds at once.
        `limit` is how many may be under way. An item in doubt keeps its place among those, and the
        run becomes `UNKNOWN` once only such items are left under way.

        Items and outputs are stored. Their classes must be named by the entity's fields, by the
        return annotation of `fn`, `items` or `collect`, or by `output`. If they take the state past
        16 MiB, the run is parked, and `Admin.cancel` undoes the calls that were made.
        """
        made = call(
            name,
            fn,
            undo=undo,
            idempotent=idempotent,
            undo_idempotent=undo_idempotent,
            retry=retry,
            time_limit=time_limit,
            concurrency=concurrency,
            rate=rate,
        )
        step = Step(
            name=name, kind="each", when=when, calls={"": made.calls}, items=items, limit=limit
        )
        item_types = return_type(items, self._entity_classes())
        return self._add_fan_out(step, collect, output, self._output_of(made), item_types)

    @overload
    def parallel(
        self,
        name: str,
        *calls: Call[T],
        collect: Callable[[T, dict[str, Any]], U],
        when: Callable[[T], bool] | None = None,
        output: Any = UNDECLARED,
    ) -> "TransactionBuilder[U, B, A | U]": ...
    @overload
    def parallel(
        self,
        name: str,
        *calls: Call[T],
        when: Callable[[T], bool] | None = None,
        output: Any = UNDECLARED,
    ) -> Self: ...
    def parallel(
        self,
        name: str,
        *calls: Call[T],
        collect: Callable[[T, dict[str, Any]], U] | None = None,
        when: Callable[[T], bool] | None = None,
        output: Any = UNDECLARED,
    ) -> "TransactionBuilder[Any, B, Any]":
        """Add a step of several `call`s on the entity, side by side.

        `collect` makes the next entity from their outputs, by name. If one fails, those that
        succeeded are undone. `output` names classes that no annotation does.
        """
        for given in calls:
            if not isinstance(given, Call):
                raise TypeError(f"Step {name!r} takes call(name, fn), not {kind_of(given)}.")
        step = Step(
            name=name,
            kind="parallel",
            when=when,
            calls={made.name: made.calls for made in calls},
            call_names=tuple(made.name for made in calls),
            limit=len(calls),
        )
        return self._add_fan_out(step, collect, output, *map(self._output_of, calls))

    @overload
    def wait_for(
        self,
        name: str,
        cls: TypeForm[V],
        *,
        by: Callable[[V], SagaId | None],
        key: Callable[[T], SagaId],
        within: timedelta | None = None,
        apply: Callable[[T, V], Result[U, Any]],
        when: Callable[[T], bool] | None = None,
        output: TypeForm[U] = UNDECLARED,
    ) -> "TransactionBuilder[U, B, A | U]": ...
    @overload
    def wait_for(
        self,
        name: str,
        cls: TypeForm[V],
        *,
        by: Callable[[V], SagaId | None],
        key: Callable[[T], SagaId],
        within: timedelta | None = None,
        when: Callable[[T], bool] | None = None,
    ) -> Self: ...
    def wait_for(
        self,
        name: str,
        cls: TypeForm[V],
        *,
        by: Callable[[V], SagaId | None],
        key: Callable[[T], SagaId],
        within: timedelta | None = None,
        apply: Callable[[T, V], Result[U, Any]] | None = None,
        when: Callable[[T], bool] | None = None,
        output: TypeForm[U] = UNDECLARED,
    ) -> "TransactionBuilder[Any, B, Any]":
        """Add a step that waits for the event whose `by` equals the entity's `key`.

        The event may come first. `apply` gives the next entity. If it gives a `Failure`, or the
        time passes, the earlier steps are undone.

        `apply(entity, event)` must be pure. Without it the entity stays, and without `within` the
        run waits for ever. A cancel also undoes the earlier steps. Two runs cannot wait for the
        same key at once. An event that comes after the wait is held, and answers the next run that
        waits for its key, unless `Admin.drop_held` drops it. So use a key for one wait only.
        """
        if within is not None:
            require_duration(within, "wait_for's within")
        wait = Wait(
            event_type=cls, types=event_classes(cls), by=by, key=key, within=within, apply=apply
        )
        if output is UNDECLARED:
            output = success_type(apply, self._entity_classes())
        step = Step(name=name, kind="wait", when=when, wait=wait, entity_type=output)
        return self._declaring(cls)._add(step)

    def reconcile(
        self,
        fn: Callable[[Uncertainty], Decision | Awaitable[Decision]],
        *,
        settle: timedelta = timedelta(minutes=5),
    ) -> Self:
        """Say how to find out what an uncertain call did: `fn(uncertainty)` gives a decision.

        It is asked by `Admin.reconcile`, and by a `Runner(reconcile=True)`. Such a runner asks at
        once, and then with the pauses and attempts of its `Retry`. It does not ask while the call
        still runs in its own threads. In a fan-out, it asks about each item in doubt.

        `settle` is how long a call may still take effect after it was last seen under way. Until
        then, the runner does not accept `FailedNoEffect`, and it asks again afterwards. `Succeeded`
        counts at once, and so does any answer to `Admin.reconcile`.

        After `FailedNoEffect(call_again=True)` the same call may be in doubt again. `settle` then
        begins anew, but the attempts do not. When they run out, the run waits for an operator.
        """
        settle = require_duration(settle, "reconcile's settle")
        return evolve(self, reconcilers=(*self._reconcilers, fn), settle=settle)

    def _add(self, step: Step) -> "TransactionBuilder[Any, B, Any]":
        return evolve(self, steps=(*self._steps, step))

    def _add_call(
        self, kind: Literal["query", "command"], made: Call, when: Callable[[T], bool] | None
    ) -> "TransactionBuilder[Any, B, Any]":
        output = self._output_of(made)
        return self._add(
            Step(name=made.name, kind=kind, when=when, calls={"": made.calls}, entity_type=output)
        )

    def _add_fan_out(
        self, step: Step, collect: Any, output: Any, *part_types: Any
    ) -> "TransactionBuilder[Any, B, Any]":
        collected = return_type(collect, self._entity_classes())
        is_checkable = all(map(runtime_classes, members(collected)))
        return self._add(
            evolve(
                step,
                collect=collect,
                entity_type=collected if is_checkable else UNDECLARED,
                named_types=output,
                part_types=part_types,
            )
        )

    def _output_of(self, made: Call) -> Any:
        is_named = made.output is not UNDECLARED
        return made.output if is_named else success_type(made.fn, self._entity_classes())

    def _entity_classes(self) -> tuple[type, ...]:
        """Those that the entity may have at any step so far."""
        later = ((step.entity_type, step.named_types) for step in self._steps)
        return runtime_classes((self._entity, *later))

    def _waits(self) -> list[Wait]:
        return [step.wait for step in self._steps if step.wait]

    def _named_types(self) -> Iterable[type]:
        return (*_INPUTS, *(cls for wait in self._waits() for cls in wait.types))

    def _routing(self) -> Routing:
        waits = self._waits()
        rules = (
            ByKey(cls=cls, keys=tuple(it.by for it in waits if cls in it.types))
            for wait in waits
            for cls in wait.types
        )
        return Routing(correlators=ByType((rule.cls, rule) for rule in rules))

    def _problems(self) -> Iterator[str]:
        yield from step_name_problems([step.name for step in self._steps])
        owners: dict[str, str] = {}
        for step in self._steps:
            yield from (f"step {step.name!r} {problem}" for problem in step.problems())
            for name in (f"{step.name}:{part}" if part else step.name for part in step.calls):
                if (owner := owners.setdefault(name, step.name)) != step.name:
                    yield (
                        f"has calls in steps {owner!r} and {step.name!r} that are both "
                        f"{name!r}. Rename one."
                    )
        awaited = {cls for wait in self._waits() for cls in wait.types}
        for one, other in permutations(awaited, 2):
            if issubclass(one, other):
                yield f"waits for {one.__name__} and its base class. Use {other.__name__} for both."
        yield from duplicate_problems("reconcile" for _ in self._reconcilers)
        if self._prefix is not None and not re.fullmatch("[A-Za-z0-9-]{1,64}", self._prefix):
            yield f"has the id prefix {self._prefix!r}. Use 1 to 64 letters, digits and hyphens."

    def _key_of(self, saga_id: str, step: str, direction: Direction, erasure: int) -> str:
        if self._key is None:
            parts = self._name, saga_id, step, direction.value
            return digest(*parts, erasure) if erasure else digest(*parts)
        key = self._key(saga_id, step, direction)
        if not isinstance(key, str) or not key:
            raise ReactionError(f"The key function of {self._name!r} must return a string.")
        return f"{key}-again{erasure}" if erasure else key

    def _assemble(self) -> Saga[Any, Run[A], Any, Result[T, str], B]:
        def answer(command: RunStep, result: object) -> object:
            return succeeded(self._name, rules.checked, command, result)

        def interpreted(step: Step) -> Step:
            calls = {
                name: Calls(evolve(it.run, interpret=answer), it.undo)
                for name, it in step.calls.items()
            }
            return evolve(step, calls=calls)

        steps = tuple(map(interpreted, self._steps))
        declared = runtime_classes(self._entity) and self._entity_classes()
        rules = Rules(self._name, steps, declared, self._key_of)
        has_each = any(step.kind == "each" for step in steps)
        stored_types = [Run, RunStep, UndoStep, self._entity]
        stored_types += (form for step in steps for form in step.stored_types)
        stored_types += [FanOutSummary] if has_each else []
        outline = {
            "kind": "transaction",
            "steps": tuple(step.outline() for step in steps),
            "timers": tuple(it.timer for it in steps if it.wait and it.wait.within is not None),
            "rigid": True,
        }
        prefix = self._prefix or re.sub("[^A-Za-z0-9]", "", self._name)[:4] or "saga"
        return self._saga(
            [Begun],
            outline,
            initial=cast(Run, None),
            on_start=lambda begun, *_: rules.start(begun),
            on_input=lambda state, input, *_: rules.advance(state, input),
            is_terminal=lambda state: state.phase in (Phase.COMPLETED, Phase.FAILED),
            stored_types=_flattened(stored_types),
            step_of=lambda state: state.step,
            own_handlers=OwnHandlers(
                name_of=run.call_name,
                by_name=rules.handlers(),
                describe=run.describe,
                limit_of=run.step_of_call,
            ),
            entity=Entity(
                check=lambda entity: rules.checked(entity, "begin"),
                id_prefix=prefix.lower(),
                first=self._entity,
                outputs={(it.name, name): form for it in steps for name, form in it.output_types},
            ),
            result=run.result,
            summaries=Summaries(summarise=summarise) if has_each else None,
            supervision=Supervision(
                attention=rules.attention,
                is_winding_down=run.is_winding_down,
                drops_untried=run.is_new_item,
                later_calls=rules.later_calls,
                migrated_commands=rules.migrated_commands,
                reconciler=self._reconcilers[0] if self._reconcilers else None,
                settle=self._settle,
            ),
        )


def _flattened(forms: list[Any]) -> list[Any]:
    """Several classes may be named as a tuple."""
    return [each for form in forms for each in (form if isinstance(form, tuple) else [form])]


def transaction(
    name: str,
    *,
    entity: TypeForm[T] = UNDECLARED,
    version: int = 1,
    events: Any = UNDECLARED,
    commands: Any = UNDECLARED,
    prefix: str | None = None,
    key: KeyFunction | None = None,
) -> TransactionBuilder[T, T, T]:
    """Begin building a saga of steps that either all take effect or are all undone.

    `entity` is the class of the value that a run begins with.

    A run that is begun with no `id` gets `<prefix>-<UUIDv7>`. By default the prefix is the first
    four letters or digits of the name, in lower case. An idempotency key is 32 characters that
    depend only on the run's id, the step and the `Direction`. `key=fn(saga_id, step, direction)`
    makes your own.
    """
    return TransactionBuilder(
        name=name,
        version=version,
        events=events,
        commands=commands,
        parametrised=(events, commands),
        entity=entity,
        prefix=prefix,
        key=key,
    )
