"""The real engine, driven in simulated time with no store and no handler."""

from collections import Counter, deque
from collections.abc import Callable
from datetime import datetime
from heapq import heappop, heappush
from itertools import count
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..engine import (
    Call,
    Change,
    Ending,
    EventArrived,
    Input,
    InstanceState,
    Message,
    Proceed,
    Registry,
    StoredEntry,
    TimerDue,
    encode,
    raised,
    returned,
    route,
    step,
)
from ..engine.correlation import first_arrivals
from ..engine.instance import Progress, side_of
from ..model.effects import Transition
from ..model.errors import ReactionError
from ..model.events import Key
from ..model.inputs import Begun, Envelope, Signal
from ..model.moments import to_micros, to_moment
from ..model.saga import Saga
from ..model.storage import Codec

_ENDED = Progress(ended=True)


class Unsound(Exception):
    """A broken rule that a runner would not notice. It is raised in place of a transition."""


class EndlessExchange(Unsound):
    pass


class Applied(NamedTuple):
    """An input that an instance took, and what came of it."""

    saga_id: str
    time: datetime
    input: Any
    transition: Transition

    @property
    def is_late(self) -> bool:
        branch = self.transition.branch
        return branch is not None and branch.kind == "late"


class PreparedSaga:
    """A saga with its registry and serializers. Building those is slow, so simulations share it."""

    def __init__(self, saga: Saga, codec: Codec | None) -> None:
        if not isinstance(saga, Saga):
            raise TypeError(f"A {type(saga).__name__} is not a saga. Call .build() on it.")
        self.saga = saga
        self.codec = codec
        self.registry = Registry([saga], codec=codec, fallback=lambda command, context: None)
        self.versions = self.registry[saga.name]

    def check(self, event: object) -> None:
        """Raises `EncodingError` if a runner would refuse the event."""
        self.registry.events.write(event, learn=True)


class Simulation:
    """Any number of instances of one saga. A command counts as handled unless it is answered."""

    def __init__(
        self, prepared: PreparedSaga, start: datetime, on_applied: Callable[[Applied], None]
    ) -> None:
        self.prepared = prepared
        self.now = start
        self.errors: dict[str, Exception] = {}
        """What parked each parked instance."""
        self.longest_exchange = 10_000
        """How many published events may each lead to another, after one input."""
        self._on_applied = on_applied
        self._now = to_micros(start)
        self._instances: dict[str, InstanceState] = {}
        self._journals: dict[str, dict[int, StoredEntry]] = {}
        self._seen: set[Key] = set()
        self._published: deque[Message] = deque()
        """The events of `Publish` effects that the saga takes, until they are delivered."""
        self._unrecorded = Counter[str]()
        """The bodies of those that were delivered, until a log's copy of each turns up."""
        self._due: dict[str, int] = {}
        self._deadlines: list[tuple[int, int, str]] = []
        """A heap of due time, serial number and id. An item that `_due` contradicts is stale."""
        self._serials = count()
        self._ids = count(1)

    def publish(self, envelope: Envelope) -> None:
        """Raises `EncodingError` if a runner would refuse the event."""
        id = f"e-{next(self._ids)}"
        self._publish(encode(self.prepared.registry.events, envelope, id, self.now))

    def replay(self, envelope: Envelope, id: str) -> None:
        """Publish an event of a log, unless it is the copy of one that the saga has published.

        A copy has another id if the log has none, or the saga had another name. So its content
        counts too, unless the log says that no saga published it.
        """
        message = encode(self.prepared.registry.events, envelope, id, self.now)
        event = message.event
        if event.body in self._unrecorded and (event.source == "saga" or not message.identified):
            self._unrecorded[event.body] -= 1
            if not self._unrecorded[event.body]:
                del self._unrecorded[event.body]
            self._seen.add(event.key)
        else:
            self._publish(message)

    def _publish(self, message: Message) -> None:
        if not message.identified or all(first_arrivals([message], self._seen)):
            for routed in route(self.prepared.versions, message):
                self._step(routed.key[1], routed.input, commands_handled=True)

    def signal(self, saga_id: str, signal: Signal) -> None:
        if isinstance(signal, Begun) and self.prepared.saga.entity:
            self.prepared.saga.entity.check(signal.entity)
        serializer = self.prepared.versions.latest.serializer
        id = f"e-{next(self._ids)}"
        message = encode(serializer, Envelope(signal), id, self.now, logged=False)
        self._step(saga_id, EventArrived(message))

    def awaited(self, saga_id: str) -> Any:
        """The first command that is not yet answered, or None."""
        call = self._next_call(saga_id)
        return call.command if call else None

    def _next_call(self, saga_id: str) -> Call | None:
        return self._step(saga_id, Proceed()).call if saga_id in self._journals else None

    def answer(self, saga_id: str, result: object) -> None:
        """Give the awaited command's result. An exception stands for the last attempt's."""
        call = self._next_call(saga_id)
        assert call
        registry = self.prepared.registry
        if isinstance(result, Exception):
            outcome = replace(raised(call, result, self._now), ending=Ending.UNUSABLE)
        else:
            outcome = returned(call, result, registry.events, registry.takes, self._now, self.now)
            if outcome.fault and outcome.ending is not Ending.REFUSED:
                raise ReactionError(outcome.fault.error)
        change = self._step(saga_id, outcome)
        if fault := change.instance.progress.troubles.get(side_of(call.lane)):
            why = f"{fault.subject} failed, and the saga does not take CommandFailed."
            self.errors[saga_id] = change.error or ReactionError(why)
        for reply in outcome.replies:
            if reply.logged:
                self._publish(reply)

    def timers(self, saga_id: str) -> dict[str, datetime]:
        """An instance's armed timers, in the order in which they would fire."""
        armed = self._instances[saga_id].progress.timers if saga_id in self._instances else {}
        in_order = sorted(armed, key=lambda name: armed[name].due)
        return {name: to_moment(armed[name].due) for name in in_order}

    def advance(self, until: datetime, stop: Callable[[], bool] = bool) -> None:
        """Step from deadline to deadline, up to `until` or to where `stop()` first holds."""
        end = max(to_micros(until), self._now)
        in_a_row: dict[str, int] = {}
        while self._deadlines and self._deadlines[0][0] <= end:
            due, _, saga_id = heappop(self._deadlines)
            if self._due.get(saga_id) != due:
                continue
            del self._due[saga_id]
            if due > self._now:
                self._set_clock(due)
                in_a_row.clear()
            fired = in_a_row.get(saga_id, 0)
            in_a_row[saga_id] = fired + 1
            self._step(saga_id, TimerDue(self._now, fired), commands_handled=True)
            if stop():
                return
        if end > self._now:
            self._set_clock(end)

    def _set_clock(self, now: int) -> None:
        self._now = now
        self.now = to_moment(now)

    def unfinished(self) -> dict[str, str | None]:
        """The step of each instance that has started and not ended."""
        live = (self._instances[saga_id] for saga_id in self._journals)
        return {
            instance.id: instance.step or None
            for instance in live
            if instance.started and not instance.progress.ended
        }

    def has_ended(self, saga_id: str) -> bool:
        return saga_id in self._instances and self._instances[saga_id].progress.ended

    def unstarted(self) -> set[str]:
        """The ids that received events but never a start event."""
        ids = {saga_id for saga_id in self._journals if not self._instances[saga_id].started}
        return ids - self.errors.keys()

    def _step(self, saga_id: str, input: Input, *, commands_handled: bool = False) -> Change:
        change = self._apply(saga_id, input, commands_handled)
        if self._published:
            self._exchange(saga_id)
        return change

    def _exchange(self, first_id: str) -> None:
        """Deliver what an instance has published, and what follows. Meanwhile no command leaves."""
        reached = {first_id}
        answered = 0
        while self._published:
            message = self._published.popleft()
            if not all(first_arrivals([message], self._seen)):
                continue
            self._unrecorded[message.event.body] += 1
            waiting = len(self._published)
            for routed in route(self.prepared.versions, message):
                saga_id = routed.key[1]
                self._apply(saga_id, routed.input, commands_handled=saga_id not in reached)
                reached.add(saga_id)
            answered += len(self._published) > waiting
            if answered > self.longest_exchange:
                self._published.clear()
                self.errors[first_id] = EndlessExchange(
                    f"It keeps publishing events to itself: {answered:,} have each led to another, "
                    f"the last a {message.name}. Let some reaction publish nothing."
                )

    def _apply(self, saga_id: str, input: Input, commands_handled: bool = False) -> Change:
        before = self._instances.get(saga_id) or InstanceState(saga_id)
        if commands_handled and (before.progress.unsent or before.progress.lanes):
            before = before.without_commands()
        journal = self._journals.get(saga_id, {})
        change = step(self.prepared.versions, before, input, self._now, journal)
        assert isinstance(change, Change)
        instance = change.instance
        for stored in change.entries:
            journal[stored.position] = stored
        for applied in change.applied:
            self._on_applied(Applied(saga_id, self.now, applied.cause.value, applied.transition))
            for message in applied.published:
                if self.prepared.versions.takes(type(message.value)):
                    self._published.append(message)
        if instance.progress.troubles and saga_id not in self.errors:
            fault = next(iter(instance.progress.troubles.values()))
            self.errors[saga_id] = change.error or ReactionError(f"{fault.subject}: {fault.error}")
        if (due := instance.due) is None:
            self._due.pop(saga_id, None)
        elif due != self._due.get(saga_id):
            self._due[saga_id] = due
            heappush(self._deadlines, (due, next(self._serials), saga_id))
        if self.prepared.saga.late and self.prepared.saga.memory and change.applied:
            # A trace's states hold all their events, and a state that is read anew would not.
            instance = replace(instance, state=change.applied[-1].transition.state)
        self._keep(instance, journal)
        if instance.work == ("inputs", None) and instance.version > before.version:
            self._apply(saga_id, Proceed(calls=False))
        return change

    def _keep(self, instance: InstanceState, journal: dict[int, StoredEntry]) -> None:
        """Store an instance. To save memory, one that can react no more keeps only that fact."""
        if not instance.progress.ended or self.prepared.saga.late:
            self._instances[instance.id] = instance
            self._journals[instance.id] = journal
            return
        self._journals.pop(instance.id, None)
        self._instances.pop(instance.id, None)
        if not self.prepared.versions.per_event:
            self._instances[instance.id] = InstanceState(instance.id, progress=_ENDED)
