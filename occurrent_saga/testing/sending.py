"""A simulation's worker: it lets commands leave, in the order in which they were issued.

- A command leaves as soon as its lane lets it, unless its receiver is down.
- It is assumed to succeed. Until its instance's next input, a test can give another outcome.
- A transaction's call stays under way until the test gives its outcome.
"""

from itertools import count
from typing import NamedTuple

from ..engine import Call, CallEnded, CallStarting, Ending, InstanceState, Proceed
from ..model.events import Key
from .instances import MemoryInstances
from .values import forked


class Sent(NamedTuple):
    serial: int
    call: Call


class _Assumed(NamedTuple):
    """Commands of one instance that are assumed to have succeeded."""

    before: InstanceState
    after: InstanceState
    sent: list[Sent]


class Sender:
    def __init__(self, instances: MemoryInstances) -> None:
        self.sent: dict[int, Call] = {}
        """Each call that reached its receiver, by a serial number that only grows."""
        self.outages: dict[type, bool] = {}
        """The classes of command that fail, each with whether it arrives all the same."""
        self.held_back: dict[Key, None] = {}
        """The instances that have a command which waits for the end of an outage."""
        self.under_way: dict[tuple[Key, str], Call] = {}
        """Transactions' calls by instance and lane, the oldest first."""
        self._instances = instances
        self._assumed: dict[Key, _Assumed] = {}
        self._serials = count()

    def fork(self, instances: MemoryInstances) -> "Sender":
        fork = forked(self)
        fork._instances = instances
        return fork

    def send(self, key: Key, now: int) -> None:
        """Let every command of an instance leave that can."""
        instances = self._instances
        self.held_back.pop(key, None)
        if not has_commands(instances.instance(key)):
            return
        blocked = {lane for owner, lane in self.under_way if owner == key}
        before = None
        sent: list[Sent] = []
        while (lane := _oldest_lane(instances.instance(key), blocked)) is not None:
            change = instances.apply(key, Proceed(lane=lane), now)
            if change.entries:  # Dropping a withdrawn command cannot be taken back.
                before = None
            call = change.call
            if call is None:
                if not change.entries:
                    blocked.add(lane)
            elif (arrives := self._outage_of(call)) is not None:
                blocked.add(lane)
                self.held_back[key] = None
                if not change.instance.lanes[lane].maybe_sent:
                    sent += [self._record(call)] if arrives else []
                    instances.apply(key, CallEnded(call, Ending.INTERRUPTED), now)
            elif call.compiled.saga.own_handlers:
                blocked.add(lane)
                self._start(call, now)
            else:
                if before is None:
                    before = instances.instance(key)
                    sent = []
                sent.append(self._record(call))
                instances.apply(key, CallEnded(call, Ending.DONE), now)
        if before:
            self._assumed[key] = _Assumed(before, instances.instance(key), sent)

    def _outage_of(self, call: Call) -> bool | None:
        for cls, arrives in self.outages.items():
            if isinstance(call.command, cls):
                return arrives
        return None

    def _record(self, call: Call) -> Sent:
        serial = next(self._serials)
        self.sent[serial] = call
        return Sent(serial, call)

    def _start(self, call: Call, now: int) -> None:
        if call.needs_intent:
            self._instances.apply(call.key, CallStarting(call), now)
        self._record(call)
        self.under_way[call.key, call.lane] = call

    def answerable(self) -> list[Call]:
        """The calls that a test can give an outcome, those of transactions first."""
        assumed = (
            it.sent[0].call
            for key, it in self._assumed.items()
            if it.after is self._instances.instance(key)
        )
        return [*self.under_way.values(), *assumed]

    def reopen(self, call: Call) -> None:
        """Make an answerable call ready for its outcome. Those behind it have then not left."""
        if self.under_way.pop((call.key, call.lane), None) is None:
            assumed = self._assumed.pop(call.key)
            self._instances.states[call.key] = assumed.before
            for later in assumed.sent[1:]:
                del self.sent[later.serial]


def has_commands(instance: InstanceState) -> bool:
    """Whether any has yet to leave."""
    progress = instance.progress
    return bool(progress.unsent or progress.lanes)


def _oldest_lane(instance: InstanceState, blocked: set[str]) -> str | None:
    if not has_commands(instance):
        return None
    heads = [
        (lane.outbox, lane.sent, name)
        for name, lane in instance.open_lanes().items()
        if name not in blocked
    ]
    return min(heads)[2] if heads else None
