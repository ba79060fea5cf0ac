"""Making up the details of a move, once its kind has been chosen."""

from collections.abc import Callable
from typing import Any

from returns.result import Failure, Success

from ...dsl.fan_out import call_of
from ...engine import Call
from ...model.effects import Spawn
from ...model.events import Key
from ...model.inputs import (
    Begun,
    ChildEnded,
    CommandFailed,
    Direction,
    Succeeded,
)
from ...model.saga import Saga
from ..moves import Failing, Recovered, To
from ..values import fields
from .choices import ChoiceSource
from .input_model import Target
from .walk import Walk


class MoveMaker:
    """Makes moves for one run. A method gives None if it could not."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._model = walk.model

    def event(self, cls: type, target: Target, command: object, choices: ChoiceSource) -> Any:
        return self._model.event(cls, choices, self._walk.seen, target, command)

    def unheld(self, saga: Saga, cls: type, choices: ChoiceSource) -> Any:
        """An event whose key may be taken later, may have been given up, or may be nobody's."""
        model = self._model
        known = model.keys.get((saga.name, model.correlations[saga.name].topics[cls]), [])
        target = Target(saga.name, choices.among([*known, None, None]))
        return self.event(cls, target, None, choices)

    def failure(self, key: Key, commands: list[Any], choices: ChoiceSource) -> Any:
        return self.to(key, CommandFailed(choices.among(commands), "failed", not choices.below(2)))

    def child_ended(self, key: Key, spawn: Spawn, choices: ChoiceSource) -> Any:
        if (strategy := self._model.strategies.get(ChildEnded)) is not None:
            result = choices.draw(strategy).result
        else:
            result = choices.among([Success(spawn.start), Failure("cancelled")])
        id = spawn.id or f"child-{len(self._walk.script)}"
        return self.to(key, ChildEnded(spawn.saga, id, result))

    def outage(self, choices: ChoiceSource) -> Failing | Recovered | None:
        """The start of an outage, or the end of the present one."""
        if outages := self._walk.simulation.sender.outages:
            return Recovered(tuple(outages))
        if commands := list(self._model.commands):
            down = [choices.among(commands)]
            if len(commands) > 1 and choices.below(2):
                is_total = choices.below(2)
                down += [it for it in commands if it not in down and (is_total or choices.below(2))]
            return Failing(tuple(down), arrives=not choices.below(2))
        return None

    def begun(self, saga: Saga, id: str, choices: ChoiceSource) -> Any:
        model = self._model
        entity = model.entity(model.first_entity(saga), choices, self._walk.seen)
        if entity is None:
            return None
        begun = entity if isinstance(entity, Begun) else Begun(id, entity)
        return begun if saga is model.system.first else To(begun, saga=saga)

    def success(self, call: Call, choices: ChoiceSource) -> Any:
        outcome = self._with_output(Success, call.key, getattr(call.command, "item", None), choices)
        return None if outcome is None else self.outcome(call, outcome)

    def succeeded(self, key: Key, item: int | str | None, choices: ChoiceSource) -> Any:
        decision = self._with_output(Succeeded, key, item, choices)
        return None if decision is None else self.to(key, decision, item)

    def _with_output(
        self, wrap: Callable[[Any], object], key: Key, item: int | str | None, choices: ChoiceSource
    ) -> Any:
        """Wrap a value that a transaction's present call may give."""
        model = self._model
        run = self._walk.states[key]
        if run.direction is Direction.UNDO:
            return wrap(None)
        form = model.entities[key[0]].outputs[run.step, "" if item is None else call_of(item)]
        if form is Any and isinstance(item, int):
            return wrap(run.fan_out.items[item].input)
        if form is Any and item is None:
            if not choices.below(2) or Begun in model.strategies or not fields(run.entity):
                return wrap(run.entity)
            form = type(run.entity)
        output = model.entity(form, choices, self._walk.seen)
        return None if output is None and item is None else wrap(output)

    def outcome(self, call: Call, outcome: object) -> object:
        """Addressed only if it has to be, so that a printed script is plain."""
        if self._walk.call_for(To(outcome)) is call:
            return outcome
        to = self.to(call.key, outcome, getattr(call.command, "item", None))
        return to if isinstance(to, To) else To(to, saga=call.key[0], saga_id=call.key[1])

    def to(self, key: Key, input: object, item: int | str | None = None) -> object:
        """The input, addressed to an instance or an item if there are several."""
        states = self._walk.states
        if len(states) > 1:
            has_siblings = sum(name == key[0] for name, _ in states) > 1
            return To(input, saga=key[0], saga_id=key[1] if has_siblings else None, item=item)
        return input if item is None else To(input, item=item)
