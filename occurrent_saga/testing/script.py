"""Playing a script, as scenarios, traces and `explore` all do.

A script is a list of moves. A move is an event, a timeout, a call's outcome, an operator's
decision, or a duration that passes.
"""

from datetime import datetime, timedelta
from typing import Any

from attrs import frozen
from returns.result import Result

from ..model.effects import Effect, Transition
from ..model.handlers import Reply, RetryAfter
from ..model.inputs import (
    Begun,
    Envelope,
    FailedNoEffect,
    Resolved,
    Signal,
    Succeeded,
    Timeout,
)
from ..model.moments import require_duration, require_zone
from ..model.text import id_text
from ..runtime.clock import ManualClock
from .simulation import Applied, PreparedSaga, Simulation, Unsound
from .values import source

START = ManualClock().now()


@frozen
class Trace:
    """A run of one instance. `inputs`, `transitions` and `times` have one item for each input."""

    inputs: tuple[Any, ...]
    transitions: tuple[Transition, ...]
    times: tuple[datetime, ...]
    state: Any
    step: str | None
    completed: bool

    @property
    def effects(self) -> tuple[Effect, ...]:
        return tuple(effect for transition in self.transitions for effect in transition.effects)

    @property
    def commands(self) -> tuple[Any, ...]:
        return tuple(command for transition in self.transitions for command in transition.commands)


class Impossible(AssertionError):
    """A move that cannot happen at this point of the run."""


class Fault(AssertionError):
    """The saga broke a rule. `kind` is the invariant, or the class of the error."""

    def __init__(self, kind: object, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Playback:
    """Applies moves to a simulation, and follows the first instance that starts."""

    def __init__(self, prepared: PreparedSaga, start: datetime = START) -> None:
        self.saga = prepared.saga
        self.script: list[Any] = []
        """The moves so far, with the one that failed, if one did."""
        self.applied: list[Applied] = []
        self.simulation = Simulation(prepared, start, self.applied.append)
        self.saga_id = ""
        self.state = self.saga.initial

    @property
    def completed(self) -> bool:
        return bool(self.saga_id) and self.saga.is_terminal(self.state)

    @property
    def step(self) -> str | None:
        return self.saga.step_of(self.state) if self.saga_id else None

    @property
    def is_uncertain(self) -> bool:
        supervision = self.saga.supervision
        return bool(supervision and supervision.attention(self.state))

    @property
    def timers(self) -> dict[str, datetime]:
        return self.simulation.timers(self.saga_id)

    def trace(self) -> Trace:
        inputs = tuple([each.input for each in self.applied])
        transitions = tuple([each.transition for each in self.applied])
        times = tuple([each.time for each in self.applied])
        return Trace(
            inputs=inputs,
            transitions=transitions,
            times=times,
            state=self.state,
            step=self.step,
            completed=self.completed,
        )

    def take(self, move: object) -> list[Applied]:
        """Make a move, and give what it led to. Raises `Fault` if it parks an instance."""
        __tracebackhide__ = True
        before = len(self.applied)
        self.script.append(move)
        self._make(move)
        for applied in self.applied[before:]:
            self.saga_id = self.saga_id or applied.saga_id
            if applied.saga_id == self.saga_id:
                self.state = applied.transition.state
        for error in self.simulation.errors.values():
            why = f"{type(error).__name__}: {error}"
            verb = "breaks a rule on" if isinstance(error, Unsound) else "would be parked by"
            message = f"Saga {self.saga.name!r} {verb} {source(move)}.\n{why}"
            raise Fault(type(error), message) from error
        return self.applied[before:]

    def _make(self, move: object) -> None:
        simulation = self.simulation
        if isinstance(move, timedelta):
            simulation.advance(simulation.now + require_duration(move, "The time that passes"))
        elif isinstance(move, Timeout):
            self._fire(Timeout(id_text(move.saga_id), move.name))
        elif isinstance(move, Result | Reply | RetryAfter | Exception):
            if simulation.awaited(self.saga_id) is None:
                raise Impossible(f"No command is waiting for the outcome {source(move)}.")
            simulation.answer(self.saga_id, move)
        elif isinstance(move, Succeeded | FailedNoEffect):
            self._make(Resolved(move))
        elif isinstance(move, Begun):
            simulation.signal(move.saga_id, move)
        elif isinstance(move, Signal):
            if not self.saga_id:
                raise Impossible(f"No instance has started that could take {source(move)}.")
            if isinstance(move, Resolved) and not self.is_uncertain:
                raise Impossible("No call has an unknown outcome, so there is nothing to decide.")
            simulation.signal(self.saga_id, move)
        elif self.saga.outline.kind == "transaction":
            if self.saga_id:
                raise TypeError(
                    f"The run has begun, and {source(move)} is no outcome. "
                    "Give Success(entity), Failure(why) or an exception."
                )
            self._make(Begun("run-1", move))
        else:
            envelope = move if isinstance(move, Envelope) else Envelope(move)
            if isinstance(envelope.event, type | list | None):
                raise TypeError(f"{move!r} is no input. Give each event as an object of its own.")
            if envelope.time is not None:
                simulation.advance(require_zone(envelope.time, "An event's time"))
            simulation.publish(envelope)

    def _fire(self, timeout: Timeout) -> None:
        before = len(self.applied)

        def fired() -> bool:
            return any(applied.input == timeout for applied in self.applied[before:])

        if due := self.simulation.timers(timeout.saga_id).get(timeout.name):
            self.simulation.advance(due, fired)
        if not fired() and not self.simulation.errors:
            armed = ", ".join(map(repr, self.timers)) or "none"
            raise Impossible(
                f"{source(timeout)} is not armed, or is cancelled before it is due. "
                f"Instance {self.saga_id!r} has these timers: {armed}."
            )
