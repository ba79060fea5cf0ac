"""The real engine, driven in simulated time with no store and no handler."""

from collections import deque
from collections.abc import Callable
from datetime import datetime
from heapq import heappop, heappush
from itertools import count
from typing import Any, NamedTuple, Self
from weakref import ref

from msgspec import Struct
from msgspec.structs import replace

from ..engine import (
    Call,
    CancelRequest,
    Change,
    Ending,
    EventArrived,
    InstanceState,
    Message,
    TimerDue,
    encode,
    raised,
    returned,
    route,
)
from ..engine.children import could_not_start
from ..engine.correlation import first_arrivals
from ..engine.instance import side_of
from ..engine.journal import Rejected, key_of
from ..engine.messages import decode
from ..model.effects import Transition
from ..model.errors import ReactionError
from ..model.events import Key
from ..model.inputs import Begun, CancelRequested, Signal, Timeout
from ..model.moments import to_micros, to_moment
from .instances import MemoryInstances, RequestRefused
from .sending import Sender, has_commands
from .system import System
from .values import forked


class Unsound(Exception):
    """A broken rule that a runner would not notice. It is raised in place of a transition."""


class EndlessExchange(Unsound):
    pass


class OrderInDoubt(ReactionError):
    """An event came just before its instance's start, and the saga has no `hold_early`."""


class Applied(Struct, frozen=True):
    """An input that an instance took, and what came of it."""

    key: Key
    time: datetime
    input: Any
    transition: Transition


def is_late(transition: Transition) -> bool:
    """Whether it is the answer of an `on_late`."""
    return transition.branch is not None and transition.branch.kind == "late"


class TurnedDown(NamedTuple):
    """An event that a `reject` function turned down."""

    key: Key
    event: Any
    reason: str


class Simulation:
    """Any number of instances of some sagas. Each method returns once nothing is left to do."""

    def __init__(self, system: System, start: datetime) -> None:
        self.system = system
        self.now = start
        self.instances = MemoryInstances(system.registry, self._listener())
        self.sender = Sender(self.instances)
        self.applied: list[Applied] = []
        self.rejected: list[TurnedDown] = []
        self.events = deque[Any]()
        """Each event that was published, whatever became of it. Duplicates are left out."""
        self.errors: dict[Key, Exception] = {}
        """What parked each parked instance."""
        self.longest_exchange = 10_000
        """How many published events may each lead to another, after one input."""
        self._now = to_micros(start)
        self._seen: set[Key] = set()
        self._published: deque[tuple[Key, Message]] = deque()
        """What instances have published, with who did, until it is delivered."""
        self._changed: dict[Key, None] = {}
        """The instances that may have commands to send, or a new deadline."""
        self._due: dict[Key, int] = {}
        self._deadlines: list[tuple[int, int, Key]] = []
        """A heap of due time, serial number and instance. One that `_due` contradicts is stale."""
        self._serials = count()
        self._inputs = 0

    def fork(self) -> Self:
        """A copy that goes on by itself."""
        fork = forked(self)
        fork.instances = self.instances.fork(fork._listener())
        fork.sender = self.sender.fork(fork.instances)
        return fork

    def _listener(self) -> Callable[[Key, Change], None]:
        """It holds the simulation weakly, so that a finished run is freed without a collection."""
        simulation: Callable[[], Any] = ref(self)
        return lambda key, change: simulation()._note(key, change)

    def _next_id(self) -> str:
        self._inputs += 1
        return f"e-{self._inputs}"

    def publish(self, event: object) -> None:
        """It may be in an envelope. Raises `EncodingError` if a runner would refuse it."""
        self._publish(encode(self.system.registry.events, event, self._next_id(), self.now))

    def _publish(self, message: Message) -> None:
        if not message.identified or all(first_arrivals([message], self._seen)):
            self._deliver(message)
            self._settle()

    def signal(self, key: Key, signal: Signal) -> None:
        compiled = self.system.registry[key[0]].latest
        if isinstance(signal, Begun) and compiled.saga.entity:
            compiled.saga.entity.check(signal.entity)
        if not (isinstance(signal, CancelRequested) and self._cancel_with_relatives(key)):
            id = self._next_id()
            message = encode(compiled.serializer, signal, id, self.now, logged=False)
            self.instances.apply(key, EventArrived(message), self._now)
        self._settle()

    def _cancel_with_relatives(self, key: Key) -> bool:
        """Cancel a parent or a child as an operator does, so that the other hears of it."""
        progress = self.instances.instance(key).progress
        if not (progress.parent or progress.children):
            return False
        try:
            self.instances.apply(key, CancelRequest("test"), self._now)
        except RequestRefused:
            return False
        return True

    def answer(self, call: Call, result: object) -> None:
        """Give an answerable call its result. An exception stands for the last attempt's."""
        registry = self.system.registry
        if isinstance(result, Exception):
            outcome = replace(raised(call, result, self._now), ending=Ending.UNUSABLE)
        else:
            outcome = returned(call, result, registry.events, registry.takes, self._now, self.now)
            if outcome.fault and outcome.ending is not Ending.REFUSED:
                raise ReactionError(outcome.fault.error)
        self.sender.reopen(call)
        change = self.instances.apply(call.key, outcome, self._now)
        if fault := change.instance.progress.troubles.get(side_of(call.lane)):
            why = f"{fault.subject} failed, and the saga does not take CommandFailed."
            self.errors[call.key] = change.error or ReactionError(why)
        if outcome.replies and not call.compiled.saga.own_handlers:
            self._send(call.key)  # The next outcome is then for what the reply leads to.
        self._settle()

    def recover(self, classes: tuple[type, ...]) -> None:
        """End the outages of these classes of command."""
        for cls in classes:
            del self.sender.outages[cls]
        self._changed |= self.sender.held_back
        self._settle()

    def timers(self, key: Key) -> dict[Timeout, datetime]:
        return timers_of(self.instances.instance(key))

    def advance(self, until: datetime, stop: Callable[[], object] = bool) -> None:
        """Step from deadline to deadline, up to `until` or to where `stop()` first holds."""
        end = max(to_micros(until), self._now)
        in_a_row: dict[Key, int] = {}
        while self._deadlines and self._deadlines[0][0] <= end:
            due, _, key = heappop(self._deadlines)
            if self._due.get(key) != due:
                continue
            del self._due[key]
            if due > self._now:
                self._set_clock(due)
                in_a_row.clear()
            fired = in_a_row.get(key, 0)
            in_a_row[key] = fired + 1
            self.instances.apply(key, TimerDue(self._now, fired), self._now)
            self._settle()
            if stop():
                return
        if end > self._now:
            self._set_clock(end)

    def _set_clock(self, now: int) -> None:
        self._now = now
        self.now = to_moment(now)

    def _note(self, key: Key, change: Change) -> None:
        self._changed[key] = None
        self._record(key, change)
        for message in change.replies:
            self._published.append((key, message))
        progress = change.instance.progress
        if progress.troubles and key not in self.errors:
            fault = next(iter(progress.troubles.values()))
            cls = OrderInDoubt if progress.order_in_doubt else ReactionError
            self.errors[key] = change.error or cls(f"{fault.subject}: {fault.error}")

    def _record(self, key: Key, change: Change) -> None:
        for each in change.applied:
            self.applied.append(Applied(key, self.now, each.cause.value, each.transition))
        for stored in change.entries:
            if not stored.commands and type(stored.entry) is Rejected and stored.event:
                event = decode(change.saga.events, stored.event).value
                self.rejected.append(TurnedDown(key, event, stored.entry.reason))

    def _settle(self) -> None:
        """Deliver what has been published, and what follows from it. Then let commands leave."""
        while self._published or self._changed:
            if self._published:
                self._exchange()
            for key in list(self._changed):
                self._send(key)
                self._plan(key)
                del self._changed[key]

    def _exchange(self) -> None:
        first = self._published[0][0]
        answered = 0
        while self._published:
            _, message = self._published.popleft()
            waiting = len(self._published)
            if all(first_arrivals([message], self._seen)):
                self._pass_on(message)
            answered += len(self._published) > waiting
            if answered > self.longest_exchange:
                self._published.clear()
                whom = "itself" if len(self.system.sagas) == 1 else "itself or another saga"
                self.errors[first] = EndlessExchange(
                    f"It keeps publishing events to {whom}: {answered:,} have each led to another, "
                    f"the last a {message.name}. Let some reaction publish nothing."
                )

    def _pass_on(self, message: Message) -> None:
        """Deliver an instance's event, or its message to its parent or child."""
        registry = self.system.registry
        if message.to and not self.system.runs_children:
            return
        if not message.to or message.to in registry.sagas:
            self._deliver(message)
        elif message.value.kind == "spawn":
            why = f"the test has no saga {message.to!r}. Add it to the list."
            id = message.value.id or ""
            self._deliver(could_not_start(registry.child_values, message, id, why, self._now))

    def _deliver(self, message: Message) -> None:
        sagas = self.system.registry.sagas
        if not message.to:
            self.events.append(message.value)
        for saga in [sagas[message.to]] if message.to else sagas.values():
            for routed in route(saga, message):
                self.instances.deliver(routed, self._now)

    def _send(self, key: Key) -> None:
        self.sender.send(key, self._now)

    def _plan(self, key: Key) -> None:
        """Note when an instance next has a timer to fire or a postponed command to send."""
        instance = self.instances.instance(key)
        due = instance.due
        for lane in instance.open_lanes().values() if has_commands(instance) else ():
            if lane.retry_at is not None and lane.retry_at > self._now:
                due = lane.retry_at if due is None else min(due, lane.retry_at)
        if due is None:
            self._due.pop(key, None)
        elif due != self._due.get(key):
            self._due[key] = due
            heappush(self._deadlines, (due, next(self._serials), key))


def timers_of(instance: InstanceState) -> dict[Timeout, datetime]:
    """Those that are armed, in the order in which they would fire."""
    if not instance.progress.timers:
        return {}
    in_order = sorted(instance.progress.timers.items(), key=lambda pair: pair[1].due)
    return {
        Timeout(instance.id, timer.name or id, key_of(timer.key)): to_moment(timer.due)
        for id, timer in in_order
    }
