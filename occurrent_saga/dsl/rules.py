"""The pure rules by which a transaction's run goes from step to step, and back.

Only `Failure` proves that a call had no effect. An exception, a timeout or a crash leaves the
outcome uncertain and makes the run UNKNOWN. It then calls nothing until an operator or a reconciler
decides.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from itertools import islice
from typing import Any

from attrs import evolve
from msgspec.structs import replace
from returns.result import Failure, Success

from ..model.effects import (
    CancelTimeout,
    Effect,
    Issue,
    StartTimeout,
    Subscribe,
    Transition,
    Unsubscribe,
)
from ..model.errors import ReactionError
from ..model.features import Action, Attention
from ..model.handlers import Handler
from ..model.inputs import (
    Begun,
    BegunAgain,
    CancelRequested,
    CommandFailed,
    Direction,
    FailedNoEffect,
    Resolved,
    RetryRequested,
    Succeeded,
    Timeout,
    Uncertainty,
)
from ..model.outline import Outline, StepOutline
from ..model.text import id_text, what_follows
from . import forecast, items
from .builder import kind_of, missing_step
from .decisions import decisions
from .fan_out import MOST_ITEMS, Item
from .run import (
    FORWARD,
    UNDO,
    Finished,
    FinishedItems,
    Phase,
    Run,
    RunStep,
    StepSucceeded,
    StepUndone,
    UndoStep,
    handler_name,
    is_winding_down,
)
from .steps import LACKS_UNDO, Step, Wait


class Rules:
    """The pure transitions of one transaction's runs."""

    def __init__(
        self,
        name: str,
        steps: tuple[Step, ...],
        entities: tuple[type, ...],
        key: Callable[[str, str, Direction, int], str],
    ) -> None:
        self._name = name
        self._steps = steps
        self._entities = entities
        self._key = key
        self._positions = {step.name: at for at, step in enumerate(steps)}

    def handlers(self) -> dict[str, Handler]:
        """The handler of each step and undo, under the name that `call_name` gives its command."""
        return {
            handler_name(verb, step.name, name): handler
            for step in self._steps
            for name, calls in step.calls.items()
            for verb, handler in (("step", calls.run), ("undo", calls.undo))
            if handler
        }

    def attention(self, run: Run) -> Attention | None:
        if run.fan_out and run.step is not None:
            return items.attention(run, self._step(run.step), run.fan_out)
        if run.doubt is None or run.step is None:
            return None
        uncertainty = Uncertainty(
            saga_id=run.id,
            step=run.step,
            direction=run.direction,
            idempotency_key=run.key,
            input=run.entity if run.direction is FORWARD else run.finished[-1].input,
            version=0,
        )
        actions = tuple(self._actions(run))
        return Attention(reason=run.doubt, uncertainties=(uncertainty,), actions=actions)

    def _actions(self, run: Run) -> Iterator[Action]:
        step = self._step(run.step)
        undoing = run.direction is not FORWARD
        for action in decisions(
            step.name, undoing=undoing, has_undo=step.is_undoable, winding_down=is_winding_down(run)
        ):
            yield replace(action, consequence=self._consequence(run, action))
        if self._can_repeat(run) and (step.is_undoable or not undoing):
            yield Action("retry", "Retry", "Makes the same call again, under the same key.")

    def _consequence(self, run: Run, decision: Action) -> str:
        """For a whole step, with the calls that would follow."""
        if decision.name == "no-effect" and run.direction is FORWARD:
            rest = self._then(run, Resolved(FailedNoEffect()))
            return f"Counts {run.step} as failed, and undoes the steps before it. {rest}"
        if decision.name != "succeeded":
            return decision.consequence
        if not is_winding_down(run):
            return f"Counts {run.step} as done, and goes on."
        rest = self._then(forecast.without_doubt(run))
        if run.direction is FORWARD:
            return f"Counts {run.step} as done, and undoes it, as the run is cancelled. {rest}"
        undone = f"Counts the effect of {run.step} as reversed"
        return f"{undone}, and undoes the steps before it. {rest}"

    def _then(self, run: Run, *inputs: object) -> str:
        return what_follows(self.later_calls(run, inputs))

    def later_calls(self, run: Run, inputs: Iterable[object]) -> Iterator[str]:
        """As in `Supervision`. It makes no keys, as that may be a user's function."""
        rules = Rules(self._name, self._steps, self._entities, key=lambda *_: "-")
        steps = {step.name: step for step in self._steps}
        return forecast.later_calls(rules.advance, steps, run, inputs)

    def checked(self, entity: object, giver: str, step: str | None = None) -> Any:
        allowed = (step and self._step(step).entity_classes) or self._entities or object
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
            "would change the kind of a step that it has begun": [
                step.name
                for step in was.steps
                if step.name in {run.step, *(done.step for done in run.finished)}
                and step.name in self._positions
                and not _is_like(self._step(step.name), step)
            ],
            "would skip a call that was added to its step": [
                name
                for step in was.steps
                if step.name == old.step and run.direction is FORWARD
                for name in self._steps[at].calls.keys() - {"", *step.calls}
            ],
        }
        for fault, steps in faults.items():
            if steps:
                raise ReactionError(f"It {fault}: {steps[0]!r}. Let it finish on its own version.")
        self.checked(run.entity, "the migration")
        if (wait := self._steps[at].wait) and id_text(wait.key(run.entity)) != run.key:
            raise ReactionError(
                f"It would wait for another key than {run.key!r}. Let it finish on its own version."
            )
        return (_command(run),) if commands and not run.fan_out else commands

    def start(self, begun: Begun) -> Transition[Run]:
        entity = self.checked(begun.entity, "begin")
        erasure = begun.erasure if isinstance(begun, BegunAgain) else 0
        return self._forward(begun.saga_id, erasure, Phase.STARTED, entity, (), 0)

    def advance(self, run: Run, input: object) -> Transition[Run]:
        forward = run.reason is None
        if run.step not in self._positions:
            raise missing_step(self._name, run.step)
        step = self._steps[self._positions[run.step]]
        if is_cancel := isinstance(input, CancelRequested):
            if is_winding_down(run):
                return Transition(run)
            run = evolve(run, cancelled=True)
        if run.fan_out:
            return self._after_items(items.advance(run, step, run.fan_out, input))
        if step.wait:
            return self._waited(run, step, step.wait, input)
        if is_cancel:
            # A query has no effect, so a cancel need not wait to learn its outcome.
            reads = run.phase is Phase.UNKNOWN and step.kind == "query"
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
                if step.kind == "query" and run.cancelled:
                    return self._failed(run, "cancelled")
                why = f"Step {run.step!r} may or may not have run: {reason}"
                return _unknown(run, why, not step.calls[""].run.once)
            case CommandFailed(UndoStep(run.step), reason, certain) if not forward:
                undo = step.calls[""].undo
                verdict = "was refused" if certain else "may or may not have run"
                why = f"The undo of step {run.step!r} {verdict}: {reason}"
                run = evolve(run, undo_in_doubt=not certain)
                return _unknown(run, why, certain or not (undo and undo.once))
        return Transition(run)

    def _decided(self, run: Run, input: object) -> Transition[Run]:
        forward = run.reason is None
        match input:
            case Resolved(item=item) if item is not None:
                raise ReactionError(
                    f"No single item of step {run.step!r} is in doubt. Leave out item=."
                )
            case Resolved(Succeeded(entity)) if forward:
                given = run.entity if entity is None else entity
                return self._succeeded(run, self.checked(given, "the decision", run.step))
            case Resolved(Succeeded()):
                return self._undone(run, {})
            case Resolved(FailedNoEffect(call_again=True)) if not is_winding_down(run):
                return _calling_again(run)
            case Resolved(FailedNoEffect()) if forward:
                return self._failed(run, f"Step {run.step!r} was found to have had no effect.")
            case RetryRequested() if forward and self._can_repeat(run):
                return _calling_again(run)
            case Resolved(FailedNoEffect()):
                return self._backward(run, run.key)
            case RetryRequested() if self._can_repeat(run):
                return self._backward(run, run.key)
        return Transition(run)

    def _can_repeat(self, run: Run) -> bool:
        """Whether the uncertain call is safe to repeat, by both its own release and this one."""
        calls = self._step(run.step).calls.values()
        if run.direction is FORWARD:
            return run.repeatable and not any(it.run.once for it in calls)
        is_once = any(it.undo and it.undo.once for it in calls)
        return run.repeatable and not (run.undo_in_doubt and is_once)

    def _step(self, name: str | None) -> Step:
        return self._steps[self._position(name)]

    def _position(self, name: str | None) -> int:
        if name not in self._positions:
            raise missing_step(self._name, name)
        return self._positions[name]

    def _succeeded(self, run: Run, entity: object, done: Finished | None = None) -> Transition[Run]:
        """`done` stands for what a fan-out has done."""
        step = self._step(run.step)
        finished = run.finished
        if step.kind == "command":
            finished += (Finished(step.name, run.entity),)
        else:
            finished = (*finished, done) if done else _with_output(finished, run.entity)
        if run.cancelled:
            return self._failed(evolve(run, entity=entity, finished=finished), "cancelled")
        following = self._positions[step.name] + 1
        return self._forward(run.id, run.erasure, Phase.IN_PROGRESS, entity, finished, following)

    def _forward(
        self,
        id: str,
        erasure: int,
        phase: Phase,
        entity: object,
        finished: tuple[Finished, ...],
        position: int,
    ) -> Transition[Run]:
        for step in self._steps[position:]:
            if step.when is None or step.when(entity):
                if step.wait:
                    run = Run(id, phase, entity, step.name, "", finished, erasure=erasure)
                    return self._waiting(run, step, step.wait)
                key = self._key(id, step.name, FORWARD, erasure)
                run = Run(id, phase, entity, step.name, key, finished, erasure=erasure)
                if step.kind in ("each", "parallel"):
                    return self._after_items(items.begin(run, step, self._items(step, entity)))
                return _calling(run)
        return Transition(Run(id, Phase.COMPLETED, entity))

    def _items(self, step: Step, entity: object) -> list[Item]:
        if step.items is None:
            return [Item(name, entity) for name in step.calls]
        given = step.items(entity)
        where = f"Transaction {self._name!r}: the items= of step {step.name!r} gave"
        if not isinstance(given, Iterable) or isinstance(given, str | bytes | set | frozenset):
            raise ReactionError(f"{where} {kind_of(given)}. Return a list of items, in order.")
        listed = [Item(*numbered) for numbered in enumerate(islice(given, MOST_ITEMS + 1))]
        if len(listed) > MOST_ITEMS:
            raise ReactionError(
                f"{where} more than {MOST_ITEMS:,}. Let an item be a group of them."
            )
        return listed

    def _after_items(self, transition: Transition[Run]) -> Transition[Run]:
        """Go on to another step, if no item is left open."""
        fan_out = transition.state.fan_out
        assert fan_out
        if fan_out.open:
            return transition
        run = evolve(transition.state, fan_out=None)
        if run.direction is UNDO:
            hints = {key: it for _, answer in fan_out.answers() for key, it in answer.items()}
            return self._undone(run, hints)
        step = self._step(run.step)
        succeeded = tuple(Item(it.name, it.input, output) for it, output in fan_out.answers())
        done = FinishedItems(step.name, run.entity, None, succeeded) if succeeded else None
        if run.cancelled or fan_out.failure is not None:
            finished = (*run.finished, done) if done else run.finished
            reason = "cancelled" if run.cancelled else (fan_out.failure or "")
            return self._failed(evolve(run, finished=finished), reason)
        # The user's functions get copies, as a runner may replay this from the same state.
        entity, outputs = deepcopy((run.entity, {it.name: it.output for it in succeeded}))
        if step.collect:
            entity = step.collect(entity, list(outputs.values()) if step.items else outputs)
            self.checked(entity, f"the collect= of step {step.name!r}", step.name)
        return self._succeeded(run, entity, done)

    def _waiting(self, run: Run, step: Step, wait: Wait) -> Transition[Run]:
        key = wait.key(run.entity)
        try:
            subscribe = Subscribe(wait.event_type, key)
        except TypeError:
            raise ReactionError(
                f"Transaction {self._name!r}: the key= of step {step.name!r} gave "
                f"{'an empty string' if key == '' else kind_of(key)}. Return a str, int or UUID."
            ) from None
        timers = [] if wait.within is None else [StartTimeout(step.timer, wait.within)]
        return Transition(evolve(run, key=subscribe.key), (subscribe, *timers))

    def _waited(self, run: Run, step: Step, wait: Wait, input: object) -> Transition[Run]:
        effects: list[Effect] = [Unsubscribe(wait.event_type, run.key)]
        if type(input) is Timeout and input.name == step.timer:
            awaited = " or ".join(cls.__name__ for cls in wait.types)
            after = self._failed(run, f"Step {step.name!r} timed out: no {awaited} came in time.")
            return Transition(after.state, (*effects, *after.effects))
        if run.cancelled:
            after = self._failed(run, "cancelled")
        elif wait.key_of(input) == run.key:
            after = self._applied(run, step, wait, input)
        else:
            return Transition(run)
        if wait.within is not None:
            effects.append(CancelTimeout(step.timer))
        return Transition(after.state, (*effects, *after.effects))

    def _applied(self, run: Run, step: Step, wait: Wait, event: object) -> Transition[Run]:
        where = f"the apply= of step {step.name!r}"
        # A copy, as the entity is also the output of the step before, which an undo is given.
        answer = wait.apply(deepcopy(run.entity), event) if wait.apply else Success(run.entity)
        if isinstance(answer, Failure):
            return self._failed(run, str(answer.failure()))
        if not isinstance(answer, Success):
            raise ReactionError(
                f"Transaction {self._name!r}: {where} gave {kind_of(answer)}. "
                "Return Success(entity), or Failure(why) to undo the earlier steps."
            )
        return self._succeeded(run, self.checked(answer.unwrap(), where, step.name))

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
        key = key or self._key(run.id, last.step, UNDO, run.erasure)
        run = evolve(run, phase=Phase.COMPENSATING, step=last.step, key=key)
        step = self._step(last.step)
        if not step.is_undoable:
            return _unknown(run, f"Step {last.step!r} {LACKS_UNDO}", True)
        if isinstance(last, FinishedItems):
            run = evolve(run, finished=(*run.finished[:-1], evolve(last, items=())))
            return items.begin(run, step, reversed(last.items))
        return _calling(run)


def _is_like(step: Step, outline: StepOutline) -> bool:
    """Whether what a run has stored about one also holds for the other."""
    single = {"query", "command"}
    is_same_kind = step.kind == outline.kind or {step.kind, outline.kind} == single
    return is_same_kind and set(outline.calls) <= step.calls.keys()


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


def _calling_again(run: Run) -> Transition[Run]:
    return _calling(evolve(run, phase=Phase.IN_PROGRESS, doubt=None, repeatable=False))


def _unknown(run: Run, why: str, repeatable: bool) -> Transition[Run]:
    return Transition(evolve(run, phase=Phase.UNKNOWN, doubt=why, repeatable=repeatable))
