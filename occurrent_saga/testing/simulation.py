"""The real engine, driven in simulated time with no store and no handler.

This is the kit's only contact with the runtime's internals. Nothing is ever committed, so each
instance's journal stays in its working copy.
"""

from collections import Counter
from collections.abc import Callable
from datetime import datetime
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import Any, NamedTuple

from attrs import evolve

from ..model.effects import Transition
from ..model.errors import ReactionError
from ..model.handlers import Handler
from ..model.inputs import Begun, Envelope, Signal
from ..model.moments import to_micros, to_moment
from ..model.saga import Saga
from ..model.storage import Codec
from ..runtime.calls import Ending, Outcome, next_call, record, returned
from ..runtime.catalog import Catalog
from ..runtime.engine import TIMERS_IN_A_ROW, Process
from ..runtime.messages import Message, seal
from ..runtime.working_copy import describe

_NEVER_CALLED = Handler(lambda command, context: None)


class Applied(NamedTuple):
    """An input that an instance took, and what came of it."""

    saga_id: str
    time: datetime
    input: Any
    transition: Transition


class Engine:
    """A saga made ready to run. That is the slow part, so many simulations share one."""

    last: tuple[Any, Transition]
    """The saga's latest input and its answer, of which the engine keeps only the text."""

    def __init__(self, saga: Saga, codec: Codec | None) -> None:
        def noted(decide: Callable[..., Transition], *args: Any) -> Transition:
            *_, input, _metadata, _reacting = args
            self.last = input, decide(*args)
            return self.last[1]

        if not isinstance(saga, Saga):
            raise TypeError(f"A {type(saga).__name__} is not a saga. Call .build() on it.")
        watched = evolve(
            saga,
            on_start=partial(noted, saga.on_start),
            on_input=partial(noted, saga.on_input),
            handler_for=lambda command: saga.handler_for(command) or _NEVER_CALLED,
        )
        self.saga, self.codec, self.catalog = saga, codec, Catalog([watched], codec=codec)
        self.program = self.catalog.programs[saga.name]

    def check(self, event: object) -> None:
        """Raises `EncodingError` if a runner would refuse the event."""
        self.catalog.events.write(event, learn=True)


class _Process(Process):
    __slots__ = ("queued", "simulation")

    simulation: "Simulation"
    queued: int | None
    """The due time under which it is in the simulation's agenda."""

    def apply(self, *args: Any, **kwargs: Any) -> None:
        super().apply(*args, **kwargs)
        simulation = self.simulation
        simulation.on_applied(Applied(self.id, simulation.now, *simulation.engine.last))

    def fault(self, side: str, subject: str, error: Exception, now: int) -> None:
        super().fault(side, subject, error, now)
        self.simulation.errors.setdefault(self.id, error)


class Simulation:
    """Any number of instances of one saga. A command counts as handled unless it is answered."""

    def __init__(
        self, engine: Engine, start: datetime, on_applied: Callable[[Applied], None]
    ) -> None:
        self.engine, self.on_applied = engine, on_applied
        self.now, self._now = start, to_micros(start)
        self.errors: dict[str, Exception] = {}
        """What parked each parked instance."""
        self._live: dict[str, _Process] = {}
        self._ended: set[str] = set()
        self._seen: set[tuple[str, str]] = set()
        self._agenda: list[tuple[int, int, _Process]] = []
        self._order, self._ids = count(), count(1)

    def publish(self, envelope: Envelope, id: str | None = None) -> None:
        """Raises `EncodingError` if a runner would refuse the event."""
        id = id or f"e-{next(self._ids)}"
        self._publish(seal(self.engine.catalog.events, envelope, id, self.now))

    def _publish(self, message: Message) -> None:
        if message.identified:
            if message.event.key in self._seen:
                return
            self._seen.add(message.event.key)
        for route in self.engine.catalog.routes(message):
            if process := self._process(route.key[1]):
                process.drop_commands()
                process.deliver(route, message, self._now)
                self._settle(process)

    def signal(self, saga_id: str, signal: Signal) -> None:
        if isinstance(signal, Begun):
            self.engine.saga.check_entity(signal.entity)
        serializer, id = self.engine.program.latest.serializer, f"e-{next(self._ids)}"
        message = seal(serializer, Envelope(signal), id, self.now, logged=False)
        if process := self._process(saga_id):
            process.receive(message, self._now)
            self._settle(process)

    def awaited(self, saga_id: str) -> Any:
        """The first command that is not yet answered, or None."""
        process = self._live.get(saga_id)
        call = process and next_call(process, self._now, False)
        return call.command if call else None

    def answer(self, saga_id: str, result: object) -> None:
        """Give the awaited command's result. An exception stands for the last attempt's."""
        process = self._live[saga_id]
        call = next_call(process, self._now, False)
        assert call
        if isinstance(result, Exception):
            outcome = Outcome(call, Ending.GARBLED, (), describe(result))
        else:
            outcome = returned(call, result, self.engine.catalog.events, self.now)
            if outcome.ending is Ending.GARBLED and outcome.trouble:
                raise ReactionError(outcome.trouble["error"])
        record(process, outcome, self._now)
        if trouble := process.ledger.troubles.get("command"):
            why = f"{trouble['subject']} failed, and the saga does not take CommandFailed."
            self.errors.setdefault(saga_id, ReactionError(why))
        self._settle(process)
        for reply in outcome.replies:
            if reply.logged:
                self._publish(reply)

    def timers(self, saga_id: str) -> dict[str, datetime]:
        """An instance's armed timers, in the order in which they would fire."""
        armed = self._live[saga_id].ledger.timers if saga_id in self._live else {}
        return {
            name: to_moment(armed[name].due) for name in sorted(armed, key=lambda n: armed[n].due)
        }

    def advance(self, until: datetime, stop: Callable[[], bool] = bool) -> None:
        """Step from deadline to deadline, up to `until` or to where `stop()` first holds."""
        agenda, end, in_a_row = self._agenda, to_micros(until), Counter[str]()
        while agenda and agenda[0][0] <= max(end, self._now):
            due, _, process = heappop(agenda)
            if due != process.queued:
                continue
            if due > self._now:
                self.now, self._now = to_moment(due), due
                in_a_row.clear()
            process.queued = None
            process.drop_commands()
            in_a_row[process.id] += 1
            if in_a_row[process.id] > TIMERS_IN_A_ROW:
                name = process.ledger.next_timer()[0]
                error = ReactionError(
                    f"Timer {name!r} keeps being armed for a time that has passed."
                )
                process.fault("timer", name, error, self._now)
            process.tick(self._now)
            self._settle(process)
            if stop():
                return
        if end > self._now:
            self.now, self._now = to_moment(end), end

    def unfinished(self) -> dict[str, str | None]:
        """The step of each instance that has started and not ended."""
        return {id: it.step or None for id, it in self._live.items() if it.shape.version}

    def unstarted(self) -> set[str]:
        """The ids that events came for, and no start."""
        return self._live.keys() - self.unfinished().keys() - self.errors.keys()

    def _process(self, saga_id: str) -> _Process | None:
        """None once it has ended."""
        if saga_id not in self._live and saga_id not in self._ended:
            program = self.engine.program
            process = _Process(program, (program.name, saga_id), None, lambda _: [[]], self._now)
            process.simulation, process.queued = self, None
            self._live[saga_id] = process
        return self._live.get(saga_id)

    def _settle(self, process: _Process) -> None:
        ledger = process.ledger
        while process.resume(self._now):
            pass
        due = ledger.next_timer()[1].due if ledger.timers and not ledger.troubles else None
        if due is not None and due != process.queued:
            heappush(self._agenda, (due, next(self._order), process))
        process.queued = due
        if ledger.ended:
            del self._live[process.id]
            if not self.engine.saga.transient:
                self._ended.add(process.id)
