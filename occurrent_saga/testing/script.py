"""Playing a script, as scenarios, traces and `explore` all do.

A script is a list of moves. A move is an event, a timeout, a call's outcome, an operator's
decision, a duration that passes, or the start or end of an outage.
"""

from datetime import datetime, timedelta
from types import NoneType
from typing import Any, Self

from attrs import evolve
from returns.result import Result

from ..dsl.run import Run
from ..engine import Call
from ..model.events import Key
from ..model.handlers import Reply, RetryAfter
from ..model.inputs import Begun, Envelope, FailedNoEffect, Resolved, Signal, Succeeded, Timeout
from ..model.moments import require_duration, require_zone
from ..model.saga import Saga
from ..model.text import id_text
from ..runtime.clock import ManualClock
from .moves import Failing, Recovered, To, event_of
from .simulation import Applied, Simulation, Unsound
from .system import System
from .trace import Record, Trace
from .values import forked, source

START = ManualClock().now()
_OUTCOMES = Result, Reply, RetryAfter, Exception
_DECISIONS = Succeeded, FailedNoEffect
_NEVER_INPUTS = type, list, NoneType


class Impossible(AssertionError):
    """A move that cannot happen at this point of the run."""


class Fault(AssertionError):
    """The saga broke a rule. `kind` is the invariant, or the class of the error."""

    def __init__(self, kind: object, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Playback:
    """Applies moves to a simulation, and follows the instances that start."""

    def __init__(self, system: System, start: datetime = START) -> None:
        self.system = system
        self.script: list[Any] = []
        """The moves so far, with the one that failed, if one did."""
        self.simulation = Simulation(system, start)
        self.applied = self.simulation.applied
        self.states: dict[Key, Any] = {}
        """The state of each instance, in the order of their starts."""

    def fork(self) -> Self:
        """A copy that goes on by itself. It shares the states and the inputs so far."""
        fork = forked(self)
        fork.simulation = self.simulation.fork()
        fork.applied = fork.simulation.applied
        return fork

    def saga_of(self, key: Key) -> Saga:
        return self.system.sagas[key[0]]

    def has_ended(self, key: Key) -> bool:
        return self.simulation.instances.instance(key).progress.ended

    def step_of(self, key: Key) -> str | None:
        return self.saga_of(key).step_of(self.states[key])

    def doubts(self, key: Key) -> list[int | str | None]:
        """The items of an instance whose outcome is not known. None stands for a whole step."""
        state = self.states[key]
        if isinstance(state, Run) and state.fan_out:
            return list(state.fan_out.doubts)
        return [None] if self.simulation.instances.instance(key).progress.attention else []

    def record(self) -> Record:
        simulation = self.simulation
        return Record(
            system=self.system,
            applied=tuple(self.applied),
            sent=tuple(simulation.sender.sent.values()),
            rejected=tuple(simulation.rejected),
            events=tuple(simulation.events),
            states=dict(self.states),
            instances=dict(simulation.instances.states),
        )

    def trace(self) -> Trace:
        return self.record().trace()

    def take(self, move: object) -> list[Applied]:
        """Make a move, and give what it led to. Raises `Fault` if it parks an instance."""
        __tracebackhide__ = True
        before = len(self.applied)
        self.script.append(move)
        try:
            self._make(move if isinstance(move, To) else To(move))
        finally:
            applied = self.applied[before:]
            for each in applied:
                self.states[each.key] = each.transition.state
        for (saga, _), error in self.simulation.errors.items():
            why = f"{type(error).__name__}: {error}"
            verb = "breaks a rule on" if isinstance(error, Unsound) else "would be parked by"
            raise Fault(type(error), f"Saga {saga!r} {verb} {source(move)}.\n{why}") from error
        return applied

    def _make(self, to: To) -> None:
        simulation = self.simulation
        move = to.input
        saga = self.system.named(to.saga) if to.saga else self.system.first
        if isinstance(move, timedelta):
            simulation.advance(simulation.now + require_duration(move, "The time that passes"))
        elif isinstance(move, Failing):
            simulation.sender.outages |= dict.fromkeys(move.classes, move.arrives)
        elif isinstance(move, Recovered):
            for cls in set(move.classes) - simulation.sender.outages.keys():
                raise Impossible(f"{cls.__name__} is not failing, so it cannot recover.")
            simulation.recover(move.classes)
        elif isinstance(move, Timeout):
            self._fire(evolve(move, saga_id=id_text(move.saga_id)), to)
        elif isinstance(move, _OUTCOMES):
            if (call := self.call_for(to)) is None:
                raise Impossible(f"No command is waiting for the outcome {_shown(to)}.")
            simulation.answer(call, move)
        elif isinstance(move, _DECISIONS):
            self._resolve(Resolved(move, to.item), to)
        elif isinstance(move, Resolved):
            self._resolve(move, to)
        elif isinstance(move, Begun):
            simulation.signal((saga.name, move.saga_id), move)
        elif isinstance(move, Signal):
            simulation.signal(self._started(to)[0], move)
        elif saga.entity and (to.saga or not self._is_event(move)):
            if not (to.saga or to.saga_id) and self.states:
                raise TypeError(
                    f"The run has begun, and {source(move)} is no outcome. "
                    "Give Success(entity), Failure(why) or an exception."
                )
            self._make(To(Begun(to.saga_id or "run-1", move), saga=saga))
        elif to.saga or to.saga_id or to.item is not None:
            raise TypeError(f"An event finds its own instances. Give {source(move)} without To.")
        else:
            self._publish(move)

    def _is_event(self, move: object) -> bool:
        return isinstance(move, Envelope) or self.system.takes(type(move))

    def _publish(self, move: object) -> None:
        if isinstance(event := event_of(move), _NEVER_INPUTS):
            raise TypeError(f"{event!r} is no input. Give each event as an object of its own.")
        if isinstance(move, Envelope) and move.time is not None:
            self.simulation.advance(require_zone(move.time, "An event's time"))
        self.simulation.publish(move)

    def _started(self, to: To) -> list[Key]:
        if not (keys := list(filter(to.matches, self.states))):
            raise Impossible(f"No instance has started that could take {_shown(to)}.")
        return keys

    def call_for(self, to: To) -> Call | None:
        """The call that an outcome is for: the first that waits, of those that `to` allows."""
        for call in self.simulation.sender.answerable():
            if to.matches(call.key) and to.item in (None, getattr(call.command, "item", None)):
                return call
        return None

    def _resolve(self, resolved: Resolved, to: To) -> None:
        for key in self._started(to):
            for item in self.doubts(key):
                if resolved.item in (None, item):
                    return self.simulation.signal(key, evolve(resolved, item=item))
        raise Impossible("No call has an unknown outcome, so there is nothing to decide.")

    def _fire(self, timeout: Timeout, to: To) -> None:
        before = len(self.applied)
        keys = [(name, timeout.saga_id) for name in self.system.sagas if to.saga in (None, name)]
        timers = {key: self.simulation.timers(key) for key in keys}
        key = next((key for key in keys if timeout in timers[key]), None)

        def fired() -> bool:
            return any(it.key == key and it.input == timeout for it in self.applied[before:])

        if key:
            self.simulation.advance(timers[key][timeout], fired)
        if not fired() and not self.simulation.errors:
            armed = (timer_name(it) for key in keys for it in self.simulation.timers(key))
            raise Impossible(
                f"{source(timeout)} is not armed, or is cancelled before it is due. Instance "
                f"{timeout.saga_id!r} has these timers: {', '.join(map(repr, armed)) or 'none'}."
            )


def timer_name(timeout: Timeout) -> str:
    return timeout.name if timeout.key is None else f"{timeout.name}[{timeout.key}]"


def _shown(to: To) -> str:
    return source(to.input if to == To(to.input) else to)
