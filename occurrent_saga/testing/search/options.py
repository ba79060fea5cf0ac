"""What can happen next in a run."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, TypeAlias

from attrs import evolve
from msgspec import Struct
from returns.result import Failure, Success

from ...dsl.fan_out import call_of
from ...engine import Call
from ...engine.subscriptions import topic_and_key
from ...model.effects import Spawn
from ...model.events import Key
from ...model.inputs import (
    Begun,
    CancelRequested,
    ChildEnded,
    CommandFailed,
    Direction,
    FailedNoEffect,
    RetryRequested,
    Succeeded,
)
from ...model.saga import Saga
from ..moves import Failing, Recovered, To
from ..values import fields
from .choices import ChoiceSource
from .generator import COMMON_VALUES
from .input_model import Target, event_of
from .walk import Unanswered, Walk

Make: TypeAlias = Callable[[ChoiceSource], Any]
"""Generates a move, or gives None if it could not."""

_MOST_IDLE_MOVES = 2
_MOVES_PER_OUTAGE = 10
_RUNS_PER_OUTAGE = 4
"""One in so many runs begins with an outage, as only that can hold back its first commands."""


class Option(Struct, frozen=True):
    make: Make
    key: Key | None = None
    """The instance that the move is for, if that has started."""
    event: type | None = None
    """The class of the move, if it is a new event."""


class Options:
    """The moves that are possible at one point of a run."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._model = walk.model
        self._timers = {
            (key, timeout): due
            for key in walk.states
            for timeout, due in walk.simulation.timers(key).items()
        }
        self.awaited: list[Option] = []
        """Those that some instance waits for."""
        self.others: list[Option] = []
        if any(due <= walk.simulation.now for due in self._timers.values()):
            self.others.append(_just(timedelta(0)))
            return
        for saga in self._model.system.sagas.values():
            self._add_starts(saga)
        for key in walk.states:
            self._add_instance(key)
        self._add_time()

    def choose(self, choices: ChoiceSource) -> Any:
        """Any of the moves, or None if nothing more can happen."""
        weighted = [*self.awaited, *self.awaited, *self.others]
        for _ in range(3 if weighted else 0):
            if (move := choices.among(weighted).make(choices)) is not None:
                odds = _MOVES_PER_OUTAGE if self._walk.script else _RUNS_PER_OUTAGE
                return (choices.below(odds) == 1 and self._outage(choices)) or move
        return None

    def _add_starts(self, saga: Saga) -> None:
        """Add the moves that start an instance of a saga, and those that may overtake them."""
        model = self._model
        walk = self._walk
        started = [id for name, id in walk.states if name == saga.name]
        if len(started) >= model.instances and not saga.routing.per_event:
            return
        correlation = model.correlations[saga.name]
        starts = [cls for cls in correlation.events if issubclass(cls, saga.starts)]
        if saga.routing.per_event or not started:
            for request in walk.unanswered:
                replies = (cls for cls in walk.replies_to(request) if cls in starts)
                self.awaited += [self._event(cls, Target(saga.name), request) for cls in replies]
        external = list(filter(model.is_external, starts))
        if len(started) >= model.instances or model.is_child(saga):
            if saga.routing.per_event and len(model.system.sagas) > 1:
                self.others += [self._event(cls, Target(saga.name)) for cls in external]
            return
        if Begun in saga.starts:
            self.awaited.append(Option(partial(self._begun, saga, f"run-{len(started) + 1}")))
        if saga is model.system.first and not walk.states:
            external = external or starts
        id = next((id for id in correlation.ids if id not in started), None)
        self.awaited += [self._event(cls, Target(saga.name, id)) for cls in external]
        if walk.idle < _MOST_IDLE_MOVES:
            early = [
                self._unheld(saga, cls)
                if cls in correlation.topics
                else self._event(cls, Target(saga.name, id))
                for cls in correlation.early
                if model.is_external(cls)
            ]
            self.others += _one_of(early)

    def _add_instance(self, key: Key) -> None:
        walk = self._walk
        saga = self._model.system.sagas[key[0]]
        if saga.routing.per_event:
            return
        events = list(self._events(saga, key))
        if walk.has_ended(key):
            return self._add_late(saga, key, events)
        correlation = self._model.correlations[saga.name]
        awaited = self._model.awaited.get((saga.name, walk.step_of(key) or ""), correlation.events)
        self.awaited += [it for it in events if it.event in awaited]
        unexpected = [it for it in events if it.event not in awaited]
        unexpected += [
            self._unheld(saga, cls) for cls in correlation.topics if self._model.is_external(cls)
        ]
        self.others += _one_of(unexpected, key) * 2
        if repeats := self._repeats(saga.events):
            self.others += [_just(repeats[-1]), _any_of(repeats, key)]
        if CancelRequested in saga.events:
            self.others.append(_just(self._to(key, CancelRequested()), key))
        if saga.own_handlers:
            self._add_outcomes(saga, key)
        if ChildEnded in saga.events:
            self.awaited += self._children_ending(key)
        if CommandFailed in saga.events:
            self.others += self._failures(key) * 2

    def _add_late(self, saga: Saga, key: Key, events: list[Option]) -> None:
        walk = self._walk
        late = saga.late.types if saga.late else ()
        counting = (*late, *saga.starts) if saga.routing.restartable else late
        restarts = [it for it in events if it.event and saga.restarts_on(it.event)]
        self.awaited += restarts
        self.others += [it for it in events if it.event and issubclass(it.event, late)]
        if repeats := self._repeats(counting):
            self.others.append(_any_of(repeats, key))
        if issubclass(CommandFailed, late):
            self.others += self._failures(key)
        if issubclass(ChildEnded, late):
            self.others += self._children_ending(key)
        if not walk.idle:
            ignored = [
                it
                for it in events
                if it.event and not issubclass(it.event, (*counting, *saga.starts))
            ]
            self.others += _one_of(ignored, key)

    def _repeats(self, classes: tuple[type, ...]) -> list[Any]:
        """The earlier events of these classes, which may be published again."""
        earlier = self._walk.events if self._model.repeats else ()
        return [move for move in earlier if isinstance(event_of(move), classes)]

    def _events(self, saga: Saga, key: Key) -> Iterator[Option]:
        """The new events for an instance: from outside, or in reply to a command."""
        walk = self._walk
        correlation = self._model.correlations[saga.name]
        subscriptions = walk.simulation.instances.instance(key).progress.subscriptions
        held = [topic_and_key(it) for it in subscriptions]
        for cls in correlation.events:
            topic = correlation.topics.get(cls)
            keys: list[str | None] = [id for it, id in held if it == topic]
            ids = keys if topic else [key[1]]
            if self._model.is_external(cls):
                yield from (self._event(cls, Target(saga.name, id), key=key) for id in ids)
            for request in walk.unanswered if cls in self._model.answers else ():
                is_siblings = request.key[0] == saga.name and request.key != key
                if cls in walk.replies_to(request) and not is_siblings:
                    for id in ids or [None]:
                        yield self._event(cls, Target(saga.name, id), request, key)

    def _event(
        self, cls: type, target: Target, request: Unanswered | None = None, key: Key | None = None
    ) -> Option:
        command = request.request if request else None
        make = partial(self._model.event, cls, seen=self._walk.seen, target=target, command=command)
        return Option(make, key, cls)

    def _unheld(self, saga: Saga, cls: type) -> Option:
        """An event whose key may be taken later, may have been given up, or may be nobody's."""
        model = self._model
        known = model.keys.get((saga.name, model.correlations[saga.name].topics[cls]), [])

        def make(choices: ChoiceSource) -> Any:
            target = Target(saga.name, choices.among([*known, None, None]))
            return model.event(cls, choices, self._walk.seen, target)

        return Option(make)

    def _add_time(self) -> None:
        walk = self._walk
        if self._timers:
            (key, timeout), due = min(self._timers.items(), key=lambda pair: pair[1])
            left = due - walk.simulation.now
            # A child's id may change when a script is shrunk, so its timers are not named.
            is_first = key == next(iter(walk.states))
            self.awaited.append(_just(timeout if is_first else left, key))
            spans = [left / 2, max(left / 2, left - timedelta(seconds=1))]
        else:
            constants = self._model.generator.constants[timedelta]
            spans = [*filter(None, COMMON_VALUES[timedelta]), *constants]
        live = (key for key in walk.states if not walk.has_ended(key))
        if self._timers or any(not walk.saga_of(key).own_handlers for key in live):
            self.others.append(_any_of(spans))

    def _outage(self, choices: ChoiceSource) -> Failing | Recovered | None:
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

    def _failures(self, key: Key) -> list[Option]:
        commands = [it for it in self._requests(key) if not isinstance(it, Spawn)]

        def make(choices: ChoiceSource) -> Any:
            failure = CommandFailed(choices.among(commands), "failed", not choices.below(2))
            return self._to(key, failure)

        return [Option(make, key)] if commands else []

    def _children_ending(self, key: Key) -> list[Option]:
        def make(spawn: Spawn, choices: ChoiceSource) -> Any:
            if (strategy := self._model.strategies.get(ChildEnded)) is not None:
                result = choices.draw(strategy).result
            else:
                result = choices.among([Success(spawn.start), Failure("cancelled")])
            id = spawn.id or f"child-{len(self._walk.script)}"
            return self._to(key, ChildEnded(spawn.saga, id, result))

        spawns = (it for it in self._requests(key) if isinstance(it, Spawn))
        return [Option(partial(make, spawn), key) for spawn in spawns]

    def _requests(self, key: Key) -> list[Any]:
        return [it.request for it in self._walk.unanswered if it.key == key]

    def _begun(self, saga: Saga, id: str, choices: ChoiceSource) -> Any:
        model = self._model
        entity = model.entity(model.first_entity(saga), choices, self._walk.seen)
        if entity is None:
            return None
        begun = entity if isinstance(entity, Begun) else Begun(id, entity)
        return begun if saga is model.system.first else To(begun, saga=saga)

    def _add_outcomes(self, saga: Saga, key: Key) -> None:
        """Add every outcome of a transaction's calls, and every decision about those in doubt."""
        walk = self._walk
        calls = [call for call in walk.simulation.sender.under_way.values() if call.key == key]
        # However many steps and items there are, a fair share of runs get through them all.
        weight = len(saga.outline.steps) + 2 * len(calls)
        for call in calls:
            self.awaited += [Option(partial(self._success, call), key)] * weight
            for failure in Failure("refused"), TimeoutError("no answer"):
                self.awaited.append(_just(self._outcome(call, failure), key))
        for item in (doubts := walk.doubts(key)):
            self.awaited.append(Option(partial(self._succeeded, key, item), key))
            self.awaited.append(_just(self._to(key, FailedNoEffect(), item), key))
        if doubts:
            self.others.append(_just(self._to(key, RetryRequested()), key))

    def _success(self, call: Call, choices: ChoiceSource) -> Any:
        outcome = self._with_output(Success, call.key, getattr(call.command, "item", None), choices)
        return None if outcome is None else self._outcome(call, outcome)

    def _succeeded(self, key: Key, item: int | str | None, choices: ChoiceSource) -> Any:
        decision = self._with_output(Succeeded, key, item, choices)
        return None if decision is None else self._to(key, decision, item)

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

    def _outcome(self, call: Call, outcome: object) -> object:
        """Addressed only if it has to be, so that a printed script is plain."""
        if self._walk.call_for(To(outcome)) is call:
            return outcome
        to = self._to(call.key, outcome, getattr(call.command, "item", None))
        return to if isinstance(to, To) else To(to, saga=call.key[0], saga_id=call.key[1])

    def _to(self, key: Key, input: object, item: int | str | None = None) -> object:
        states = self._walk.states
        to = To(input, item=item)
        if len(states) > 1:
            has_siblings = sum(name == key[0] for name, _ in states) > 1
            return evolve(to, saga=key[0], saga_id=key[1] if has_siblings else None)
        return input if item is None else to


def _just(move: object, key: Key | None = None) -> Option:
    return Option(lambda _: move, key)


def _any_of(moves: list[Any], key: Key | None = None) -> Option:
    return Option(lambda choices: choices.among(moves), key)


def _one_of(options: list[Option], key: Key | None = None) -> list[Option]:
    """Many options with the weight of one."""
    return [Option(lambda choices: choices.among(options).make(choices), key)] if options else []
