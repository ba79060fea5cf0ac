"""One made-up run: what can happen next, and which of that leads somewhere new."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from contextlib import suppress
from copy import deepcopy
from datetime import timedelta
from enum import Enum
from functools import partial
from typing import Any, TypeAlias

from returns.result import Failure, Success

from ...dsl.flow import FlowState
from ...model.effects import Transition
from ...model.errors import SagaError
from ...model.inputs import (
    Begun,
    CancelRequested,
    CommandFailed,
    Direction,
    FailedNoEffect,
    Metadata,
    RetryRequested,
    Signal,
    Succeeded,
    Timeout,
)
from ..checks import detached
from ..script import Fault, Impossible, Play
from ..simulation import Applied, Engine
from ..values import fields
from .dice import Dice
from .maker import USUAL, Memory
from .world import World, event_of, is_named

Option: TypeAlias = Callable[[Dice], Any]
"""Makes a move, or gives None if it could not."""

_HIGHEST_COUNT = 30
_SHOTS = 100


class Walk(Play):
    def __init__(self, world: World, engine: Engine) -> None:
        super().__init__(engine)
        self._world, self._memory = world, Memory()
        self._open: list[Any] = []
        """The commands that are not answered yet."""
        self._events: list[Any] = []
        self.marks: list[Hashable] = []
        """Those of the present state. The first is the coarsest."""
        self._visited: set[Hashable] = set()

    def take(self, move: object) -> list[Applied]:
        """As in any play, but only a move that this world allows."""
        event, answers = event_of(move), self._world.answers
        if isinstance(event, self.saga.events) and not isinstance(event, Signal):
            if type(event) in answers and self.saga_id and move not in self._events:
                self._close([it for it in self._open if type(event) in self._answers(it)])
            self._events.append(move)
        elif isinstance(move, CommandFailed):
            self._close([it for it in self._open if it == move.command])
        try:
            applied = super().take(move)
        except SagaError as error:  # An entity that a runner would refuse.
            raise Fault(type(error), str(error)) from error
        self._memory.now = self.simulation.now
        for each in applied:
            self._open += each.transition.commands
            for record in (each.input, *each.transition.commands):
                self._memory.note(record)
        self.marks = self.marks_of(self.state)
        self._visited.update(self.marks)
        return applied

    def _close(self, commands: list[Any]) -> None:
        if not commands:
            raise Impossible("That answers no command.")
        self._open.remove(commands[0])

    def _answers(self, command: object) -> list[type]:
        return self._world.replies[type(command)] or []

    def choose(self, dice: Dice, steer: bool) -> Any:
        """The next move, or None if nothing more can happen."""
        onward, others = self._options()
        if steer and self.saga_id and onward:
            first = dice.below(len(onward))
            for turn in range(max(10, 2 * len(onward))):
                move = onward[(first + turn) % len(onward)](dice)
                if move is not None and self._leads_on(move):
                    return move
        options = [*onward, *onward, *others]
        for _ in range(3 if options else 0):
            if (move := dice.among(options)(dice)) is not None:
                return move
        return None

    def aim(
        self, dice: Dice, wanted: Callable[[Transition], bool], names: tuple[str, ...] = ("object",)
    ) -> Any:
        """An event of these types that gives a wanted transition, if one turns up in many tries."""
        options = [self._event(*it) for it in self._possible() if is_named(it[0], names)]
        if options and self.saga_id and not self.completed and not self._is_overdue():
            for _ in range(_SHOTS):
                move = dice.among(options)(dice)
                if (transition := self._dry_run(move)) and wanted(transition):
                    return move
        return None

    def _possible(self) -> list[tuple[type, Any]]:
        """The types of event that can come now, each with the command that it would answer."""
        world = self._world
        free = (
            []
            if self.saga.routing.per_event
            else [it for it in world.events if it not in world.answers]
        )
        answers = [(cls, command) for command in self._open for cls in self._answers(command)]
        return [*((cls, None) for cls in free), *answers]

    def _is_overdue(self) -> bool:
        return any(due <= self.simulation.now for due in self.timers.values())

    def _options(self) -> tuple[list[Option], list[Option]]:
        """The moves that the instance waits for, and the others that can befall it."""
        world, saga, timers = self._world, self.saga, self.timers
        if not self.saga_id:
            starts = [cls for cls in world.starts if cls not in world.answers] or world.starts
            begin: list[Option] = [self._begun] * (Begun in saga.starts)
            return [*begin, *(self._event(cls, None) for cls in starts)], []
        possible = self._possible()
        if saga.routing.per_event:
            return [self._event(*each) for each in possible], []
        if self.completed:
            return [], []
        if self._is_overdue():
            return [], _just(timedelta(0))
        cancel = _just(CancelRequested()) * (CancelRequested in saga.events)
        if self.is_uncertain:
            decisions: list[Option] = [partial(self._success, Succeeded), *_just(FailedNoEffect())]
            return decisions, [*_just(RetryRequested()), *cancel]
        if saga.outline.kind == "transaction":
            failures = _just(Failure("refused"), TimeoutError("no answer"))
            # However many steps there are, a fair share of runs get through them all.
            successes: list[Option] = [partial(self._success, Success)] * len(saga.outline.steps)
            return [*successes, *failures], cancel

        awaited = world.awaited.get(self.step or "", world.events)
        onward = [self._event(cls, command) for cls, command in possible if cls in awaited]
        onward += _just(*(Timeout(self.saga_id, name) for name in list(timers)[:1]))
        others = [self._wait, *cancel]
        if self._events:
            others += [*_just(self._events[-1]), lambda dice: dice.among(self._events)]
        if stray := [self._event(cls, command) for cls, command in possible if cls not in awaited]:
            others += [lambda dice: dice.among(stray)(dice)] * 2
        if self._open and CommandFailed in saga.events:
            others += [self._failure] * 2
        return onward, others

    def _event(self, cls: type, command: object) -> Option:
        return lambda dice: self._world.event(cls, dice, self._memory, command)

    def _begun(self, dice: Dice) -> Any:
        entity = self._world.entity(self._world.first_entity(), dice, self._memory)
        return entity if entity is None or isinstance(entity, Begun) else Begun("run-1", entity)

    def _success(self, outcome: Callable[[Any], object], dice: Dice) -> Any:
        """That of a transaction's present call, with the entity that its step may give."""
        world, run = self._world, self.state
        if run.direction is Direction.UNDO:
            return outcome(None)
        form = world.entities[1 + list(world.awaited).index(run.step)]
        if form is Any:
            if not dice.below(2) or Begun in world.strategies or not fields(run.entity):
                return outcome(run.entity)
            form = type(run.entity)
        entity = world.entity(form, dice, self._memory)
        return None if entity is None else outcome(entity)

    def _failure(self, dice: Dice) -> CommandFailed:
        return CommandFailed(dice.among(self._open), "failed", certain=not dice.below(2))

    def _wait(self, dice: Dice) -> Any:
        """Less time than it takes for the next timer to fire."""
        if not (timers := self.timers):
            notable = self._world.maker.notable[timedelta]
            return dice.among([*filter(None, USUAL[timedelta]), *notable])
        left = min(timers.values()) - self.simulation.now
        return dice.among([left / 2, max(left / 2, left - timedelta(seconds=1))])

    def _leads_on(self, move: object) -> bool:
        """Whether a move gives a state that is new to this run, and not its last."""
        if (transition := self._dry_run(move)) is None:
            return True
        state = transition.state
        return not self.saga.is_terminal(state) and not self._visited.issuperset(
            self.marks_of(state)
        )

    def _dry_run(self, move: object) -> Transition | None:
        """With no reaction called. None if it is no plain input, or if the saga raises."""
        saga, input = self._world.saga, event_of(move)
        if isinstance(input, (Timeout, *saga.events)):
            with suppress(Exception):
                state, metadata = detached(saga, self.state), Metadata(time=self.simulation.now)
                transition = saga.on_input(state, deepcopy(input), metadata, False)
                saga.is_terminal(transition.state)
                return transition
        return None

    def marks_of(self, state: Any) -> list[Hashable]:
        """What tells a state from others, leaving out the details that any event may bring."""
        step = self.saga.step_of(state) if self.saga_id else None
        if isinstance(state, FlowState):
            counts = Counter(map(type, state.received[state.entered :]))
            awaited = self._world.awaited.get(step or "", [])
            return [step, *((step, cls, counts[cls]) for cls in awaited)]
        traits = list(self._traits(state, ()))
        place = step, *(it for it in traits if isinstance(it[1], type | bool | Enum))
        return [place, *((place, trait) for trait in traits)]

    def _traits(self, value: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
        if isinstance(value, bool | Enum):
            yield path, value
        elif isinstance(value, int):
            yield path, max(-1, min(value, _HIGHEST_COUNT))
        elif isinstance(value, str):
            yield path, value if value in self._world.maker.notable[str] else ""
        elif parts := fields(value):
            yield path, type(value)
            for name, part in parts.items():
                yield from self._traits(part, (*path, name))
        elif isinstance(value, Mapping):
            yield path, len(value)
            for key in self._world.maker.notable[str]:
                yield from self._traits(value[key], (*path, key)) if key in value else ()
        elif isinstance(value, list | tuple | Set):
            yield path, len(value)
        else:
            yield path, type(value)


def _just(*moves: object) -> list[Option]:
    return [partial(lambda move, _: move, move) for move in moves]
