"""What a saga would have done with a recorded log."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from attrs import evolve, field, frozen
from msgspec.structs import replace

from ..engine import Change, InstanceState, Message, encode
from ..engine.change import Prepared
from ..engine.instance import Progress
from ..engine.journal import Rejected
from ..engine.messages import RESERVED_PREFIX
from ..model.effects import Issue, Publish, Spawn, Withdraw
from ..model.errors import EncodingError
from ..model.events import Key
from ..model.inputs import Envelope, Timeout
from ..model.moments import require_zone
from ..model.saga import Saga
from ..model.storage import Codec, stored_name
from ..operations.views import Status
from .simulation import Simulation, is_late
from .system import System
from .values import snapshot

COMPARED_EFFECTS = Publish, Withdraw, Spawn
"""Besides commands, the effects that can be seen from outside an instance."""


@frozen
class Issued:
    """A command, `Publish`, `Withdraw` or `Spawn` that instance `saga_id` would give at `time`."""

    time: datetime
    saga_id: str
    command: Any
    target: str | None = None


@frozen
class Difference:
    """An instance whose `Backtest.effects`, or their times, differ between two definitions."""

    saga_id: str
    commands: tuple[Issued, ...]
    against: tuple[Issued, ...]


@frozen(kw_only=True)
class Backtest:
    """What a saga would have done with a log: its `commands`, and where its instances got to.

    With `against=`, `against` is the second definition's backtest, and `differences` has the
    instances whose effects, or their times, differ.
    """

    events: int
    late: int
    """Events whose time is before an earlier one's. Each arrived at the later time."""
    commands: tuple[Issued, ...] = field(repr=False)
    effects: tuple[Issued, ...] = field(repr=False)
    """The commands, with each `Publish`, `Withdraw` and `Spawn` in its place among them."""
    statuses: Counter[Status]
    outcomes: Counter[str]
    """Completed runs, by the input that ended them."""
    steps: Counter[str]
    """Unfinished instances, by the step that they wait in."""
    rejections: Counter[str]
    """Rejected events, by the reason."""
    errors: Mapping[str, Exception] = field(repr=False)
    """What parked each parked instance."""
    unstarted: int
    """The number of ids that received events but never a start event."""
    against: "Backtest | None" = field(default=None, repr=False)
    differences: tuple[Difference, ...] = field(default=(), repr=False)


class _Replay(Simulation):
    """The replay of the log through one definition. A comparison has two.

    It keeps only what it must, as a log can be far larger than memory.
    """

    def __init__(
        self, saga: Saga, codec: Codec | None, on_command: Callable[[Issued], object] | None
    ) -> None:
        if isinstance(saga, list | tuple):
            raise TypeError("A backtest takes one saga. The log has what the others published.")
        super().__init__(System(saga, codec), _EARLIEST)
        if saga.outline.kind == "transaction":
            raise TypeError(
                f"{saga.name!r} is a transaction, which needs its steps' outcomes, and a log has "
                "none. Test it with scenario or explore."
            )
        self.saga = saga
        self.events = deque(maxlen=0)
        self._has_keys = bool(saga.routing.by_key)
        self._reacts_after_the_end = bool(saga.late or saga.routing.restartable)
        self._commands: list[Issued] = []
        self._effects: list[Issued] = []
        self._on_command = on_command
        self._outcomes = Counter[str]()
        self._rejections = Counter[str]()
        self._endings: dict[int, tuple[Progress, Progress]] = {}
        """By number of events, how an instance last ended: with its commands, and without."""
        self._completed = 0
        """Of the instances that have been forgotten."""
        self._unrecorded = Counter[str]()
        """The bodies of the events that it published, until the log's copy of each turns up."""

    def replay(self, envelope: Envelope, id: str) -> None:
        """Publish an event of the log, unless it is the copy of one that the saga has published.

        A copy has another id if the log has none, or the saga had another name. So its content
        counts too, unless the log says that no saga published it.
        """
        message = encode(self.system.registry.events, envelope, id, self.now)
        event = message.event
        if event.body in self._unrecorded and (event.source == "saga" or not message.identified):
            self._unrecorded[event.body] -= 1
            if not self._unrecorded[event.body]:
                del self._unrecorded[event.body]
            self._seen.add(event.key)
        else:
            self._publish(message)

    def _pass_on(self, message: Message) -> None:
        if self.system.registry.takes(type(message.value)):
            self._unrecorded[message.event.body] += 1
            super()._pass_on(message)

    def _send(self, key: Key) -> None:
        """Every command succeeds at once."""
        instance = self.instances.states[key]
        progress = instance.progress
        can_react = self._reacts_after_the_end or key in self.errors
        if progress.ended and not (can_react or key[1].startswith(RESERVED_PREFIX)):
            self._completed += instance.started
            self.instances.forget(key)
            return
        if progress.unsent or progress.lanes:
            self.instances.states[key] = self._without_commands(instance)
        # Unless it takes a key, the state in memory is all that a late input needs.
        if progress.ended and not (progress.waiting or self._has_keys):
            self.instances.drop_journal(key)

    def _without_commands(self, instance: InstanceState) -> InstanceState:
        """Most instances end alike, so they can share their progress, which is the largest part."""
        progress = instance.progress
        if not progress.ended:
            return instance.without_commands()
        ending = self._endings.get(progress.received)
        if ending is None or ending[0] != progress:
            ending = progress, instance.without_commands().progress
            self._endings[progress.received] = ending
        return replace(instance, progress=ending[1])

    def _record(self, key: Key, change: Change) -> None:
        """Count what has happened, and keep none of it."""
        for each in change.applied:
            self._count(key[1], each)
        for stored in change.entries:
            if not stored.commands and type(stored.entry) is Rejected:
                self._rejections[stored.entry.reason] += 1

    def _count(self, saga_id: str, applied: Prepared) -> None:
        for effect in applied.transition.effects:
            if isinstance(effect, Issue):
                issued = Issued(self.now, saga_id, effect.command, effect.target)
                if self._on_command:
                    self._on_command(issued)
                else:
                    self._commands.append(issued)
                    self._effects.append(issued)
            elif not self._on_command and isinstance(effect, COMPARED_EFFECTS):
                self._effects.append(Issued(self.now, saga_id, effect))
        if applied.instance.progress.ended and not is_late(applied.transition):
            input = applied.cause.value
            name = f"timer {input.name}" if type(input) is Timeout else stored_name(type(input))
            self._outcomes[name] += 1

    def result(self, events: int, late: int) -> Backtest:
        errors = {id: error for (_, id), error in self.errors.items()}
        kept = [
            instance
            for instance in self.instances.states.values()
            if not instance.id.startswith(RESERVED_PREFIX)
        ]
        sound = [instance for instance in kept if instance.id not in errors]
        live = [it for it in kept if it.started and not it.progress.ended]
        statuses = {
            Status.ACTIVE: sum(instance.id not in errors for instance in live),
            Status.PARKED: len(errors),
            Status.COMPLETED: self._completed + sum(it.started and it.is_done for it in sound),
        }
        return Backtest(
            events=events,
            late=late,
            commands=tuple(self._commands),
            effects=tuple(self._effects),
            statuses=+Counter(statuses),
            outcomes=self._outcomes,
            steps=Counter(instance.step for instance in live if instance.step),
            rejections=self._rejections,
            errors=errors,
            unstarted=sum(not (it.started or it.progress.ended) for it in sound),
        )


_EARLIEST = datetime.fromisoformat("0001-01-01T00:00Z")


def backtest(
    saga: Saga,
    events: Iterable[object],
    *,
    against: Saga | None = None,
    time: Callable[[Any], datetime] | None = None,
    until: datetime | None = None,
    on_command: Callable[[Issued], object] | None = None,
    codec: Codec | None = None,
) -> Backtest:
    """Run a saga over a log, read once and in order, in simulated time. No handler is called.

    An event's time is its `Envelope`'s, or else `time(event)`. The clock stops at `until`, or else
    at the log's last time. `on_command` is given each command, which is then not kept.

    It holds the unfinished instances in memory, and the completed ones too if the saga is
    restartable or has an `on_late`. No child is run, so a parent goes on waiting. Events that the
    saga does not take only move the clock, and a log of nothing else is refused.

    What the saga publishes reaches it as in a runner, and the log's copy of that event is left out.
    A copy has the same source and id, or else the same content and either the source "saga" or no
    id.
    """
    if against is not None and on_command is not None:
        raise TypeError("A comparison keeps the commands. Give against= or on_command=, not both.")
    if until is not None:
        require_zone(until, "until")
    replays = [
        _Replay(definition, codec, on_command)
        for definition in (saga, against)
        if definition is not None
    ]
    count = 0
    late = 0
    now = _EARLIEST
    taken = False
    for number, given in enumerate(events, 1):
        envelope = given if isinstance(given, Envelope) else Envelope(given)
        if envelope.time is None and time:
            envelope = evolve(envelope, time=time(envelope.event))
        if envelope.time is None:
            raise ValueError(
                f"Event {number:,} has no time. Give Envelope(event, time=...), or time=a function."
            )
        moment = envelope.time
        if type(moment) is not datetime or moment.tzinfo is not UTC:
            require_zone(moment, f"The time of event {number:,}")
        if until is not None and moment > until:
            continue
        count += 1
        if moment < now:
            late += 1
        else:
            now = moment
        for replay in replays:
            replay.advance(now)
            if isinstance(envelope.event, replay.saga.events):
                taken = True
                try:
                    replay.replay(envelope, f"e-{number}")
                except EncodingError as error:
                    error.add_note(f"It is event {number:,} of the log.")
                    raise
    if count and not taken:
        raise ValueError(
            f"Saga {saga.name!r} takes no event of the log, which ends with one of the type "
            f"{type(envelope.event).__name__}. Give objects of the saga's own event classes."
        )
    for replay in replays:
        replay.advance(until or now)
    first, *others = (replay.result(count, late) for replay in replays)
    if not others:
        return first
    return evolve(first, against=others[0], differences=_differences(first, others[0]))


def _differences(*results: Backtest) -> tuple[Difference, ...]:
    by_instance: dict[str, tuple[list[Issued], list[Issued]]] = defaultdict(lambda: ([], []))
    for side, result in enumerate(results):
        for issued in result.effects:
            by_instance[issued.saga_id][side].append(issued)
    return tuple(
        Difference(saga_id=saga_id, commands=tuple(ours), against=tuple(theirs))
        for saga_id, (ours, theirs) in by_instance.items()
        if snapshot(ours) != snapshot(theirs)
    )
