"""What can happen next in a run."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Any, TypeAlias

from msgspec import Struct
from returns.result import Failure

from ...engine.subscriptions import topic_and_key
from ...model.effects import Spawn
from ...model.events import Key
from ...model.inputs import (
    Begun,
    CancelRequested,
    ChildEnded,
    CommandFailed,
    FailedNoEffect,
    RetryRequested,
    Timeout,
)
from ...model.saga import Saga
from ..moves import event_of
from .choices import ChoiceSource
from .generator import COMMON_VALUES
from .input_model import Target
from .move_maker import MoveMaker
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
        self._moves = MoveMaker(walk)
        self._timers: dict[tuple[Key, Timeout], datetime] = {}
        for key in walk.states:
            for timeout, due in walk.simulation.timers(key).items():
                self._timers[key, timeout] = due
        self.awaited: list[Option] = []
        """Those that some instance waits for."""
        self.others: list[Option] = []
        if self._timers and min(self._timers.values()) <= walk.simulation.now:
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
                return (choices.below(odds) == 1 and self._moves.outage(choices)) or move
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
            self.awaited.append(Option(partial(self._moves.begun, saga, f"run-{len(started) + 1}")))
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
        events = self._events(saga, key)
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
            self.others.append(_just(self._moves.to(key, CancelRequested()), key))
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
        ignored = []
        for option in events:
            assert option.event
            if saga.restarts_on(option.event):
                self.awaited.append(option)
            if issubclass(option.event, late):
                self.others.append(option)
            elif not issubclass(option.event, saga.starts):
                ignored.append(option)
        if repeats := self._repeats(counting):
            self.others.append(_any_of(repeats, key))
        if issubclass(CommandFailed, late):
            self.others += self._failures(key)
        if issubclass(ChildEnded, late):
            self.others += self._children_ending(key)
        if not walk.idle:
            self.others += _one_of(ignored, key)

    def _repeats(self, classes: tuple[type, ...]) -> list[Any]:
        """The earlier events of these classes, which may be published again."""
        earlier = self._walk.events if self._model.repeats else ()
        return [move for move in earlier if isinstance(event_of(move), classes)]

    def _events(self, saga: Saga, key: Key) -> list[Option]:
        """The new events for an instance: from outside, or in reply to a command."""
        walk = self._walk
        options = []
        correlation = self._model.correlations[saga.name]
        subscriptions = walk.simulation.instances.instance(key).progress.subscriptions
        held = list(map(topic_and_key, subscriptions))
        for cls in correlation.events:
            topic = correlation.topics.get(cls)
            ids: list[str | None] = [id for it, id in held if it == topic] if topic else [key[1]]
            if self._model.is_external(cls):
                for id in ids:
                    options.append(self._event(cls, Target(saga.name, id), None, key))
            for request in walk.unanswered if cls in self._model.answers else ():
                is_siblings = request.key[0] == saga.name and request.key != key
                if cls in walk.replies_to(request) and not is_siblings:
                    for id in ids or [None]:
                        options.append(self._event(cls, Target(saga.name, id), request, key))
        return options

    def _event(
        self, cls: type, target: Target, request: Unanswered | None = None, key: Key | None = None
    ) -> Option:
        command = request.request if request else None
        return Option(partial(self._moves.event, cls, target, command), key, cls)

    def _add_time(self) -> None:
        walk = self._walk
        if self._timers:
            (key, timeout), due = min(self._timers.items(), key=lambda pair: pair[1])
            left = due - walk.simulation.now
            # A child's id may change when a script is shrunk, so its timers are not named.
            is_first = key == next(iter(walk.states))
            self.awaited.append(_just(timeout if is_first else left, key))
            spans = [left / 2, max(left / 2, left - timedelta(seconds=1))]
            self.others.append(_any_of(spans))
            return
        for key in walk.states:
            if not (walk.has_ended(key) or walk.saga_of(key).own_handlers):
                constants = self._model.generator.constants[timedelta]
                self.others.append(_any_of([*filter(None, COMMON_VALUES[timedelta]), *constants]))
                return

    def _unheld(self, saga: Saga, cls: type) -> Option:
        return Option(partial(self._moves.unheld, saga, cls))

    def _failures(self, key: Key) -> list[Option]:
        commands = [it for it in self._requests(key) if not isinstance(it, Spawn)]
        return [Option(partial(self._moves.failure, key, commands), key)] if commands else []

    def _children_ending(self, key: Key) -> list[Option]:
        spawns = (it for it in self._requests(key) if isinstance(it, Spawn))
        return [Option(partial(self._moves.child_ended, key, spawn), key) for spawn in spawns]

    def _requests(self, key: Key) -> list[Any]:
        return [it.request for it in self._walk.unanswered if it.key == key]

    def _add_outcomes(self, saga: Saga, key: Key) -> None:
        """Add every outcome of a transaction's calls, and every decision about those in doubt."""
        walk = self._walk
        calls = [call for call in walk.simulation.sender.under_way.values() if call.key == key]
        # However many steps and items there are, a fair share of runs get through them all.
        weight = len(saga.outline.steps) + 2 * len(calls)
        for call in calls:
            self.awaited += [Option(partial(self._moves.success, call), key)] * weight
            for failure in Failure("refused"), TimeoutError("no answer"):
                self.awaited.append(_just(self._moves.outcome(call, failure), key))
        for item in (doubts := walk.doubts(key)):
            self.awaited.append(Option(partial(self._moves.succeeded, key, item), key))
            self.awaited.append(_just(self._moves.to(key, FailedNoEffect(), item), key))
        if doubts:
            self.others.append(_just(self._moves.to(key, RetryRequested()), key))


def _just(move: object, key: Key | None = None) -> Option:
    return Option(lambda _: move, key)


def _any_of(moves: list[Any], key: Key | None = None) -> Option:
    return Option(lambda choices: choices.among(moves), key)


def _one_of(options: list[Option], key: Key | None = None) -> list[Option]:
    """Many options with the weight of one."""
    return [Option(lambda choices: choices.among(options).make(choices), key)] if options else []
