"""What a saga would have done with a recorded log."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any

from attrs import evolve, field, frozen

from ..model.effects import Issue
from ..model.errors import EncodingError
from ..model.inputs import Envelope, Timeout
from ..model.moments import require_zone
from ..model.saga import Saga
from ..model.storage import Codec, stored_name
from ..operations.views import Status
from .simulation import Applied, PreparedSaga, Simulation
from .values import snapshot


@frozen
class Issued:
    """A command that instance `saga_id` would have issued at `time`."""

    time: datetime
    saga_id: str
    command: Any
    target: str | None = None


@frozen
class Difference:
    """An instance whose commands, or their times, differ between two definitions."""

    saga_id: str
    commands: tuple[Issued, ...]
    against: tuple[Issued, ...]


@frozen(kw_only=True)
class Backtest:
    events: int
    late: int
    """Events whose time is before an earlier one's. Each arrived at the later time."""
    commands: tuple[Issued, ...] = field(repr=False)
    statuses: Counter[Status]
    outcomes: Counter[str]
    """Completed instances, by the input that ended them."""
    steps: Counter[str]
    """Unfinished instances, by the step that they wait in."""
    errors: Mapping[str, Exception] = field(repr=False)
    """What parked each parked instance."""
    unstarted: int
    """The number of ids that received events but never a start event."""
    against: "Backtest | None" = field(default=None, repr=False)
    differences: tuple[Difference, ...] = field(default=(), repr=False)


class _Replay:
    """The replay of the log through one definition. A comparison has two."""

    def __init__(
        self, saga: Saga, codec: Codec | None, on_command: Callable[[Issued], object] | None
    ) -> None:
        self.commands: list[Issued] = []
        self._on_command = on_command or self.commands.append
        self._outcomes = Counter[str]()
        self.simulation = Simulation(PreparedSaga(saga, codec), _EARLIEST, self._note)
        self.saga = saga
        if saga.outline.kind == "transaction":
            raise TypeError(
                f"{saga.name!r} is a transaction, which takes its steps' outcomes and no events. "
                "Test it with scenario or explore."
            )

    def _note(self, applied: Applied) -> None:
        for effect in applied.transition.effects:
            if isinstance(effect, Issue):
                self._on_command(
                    Issued(
                        time=applied.time,
                        saga_id=applied.saga_id,
                        command=effect.command,
                        target=effect.target,
                    )
                )
        if self.saga.is_terminal(applied.transition.state) and not applied.is_late:
            input = applied.input
            name = f"timer {input.name}" if type(input) is Timeout else stored_name(type(input))
            self._outcomes[name] += 1

    def result(self, events: int, late: int) -> Backtest:
        unfinished = self.simulation.unfinished()
        errors = self.simulation.errors
        statuses = {
            Status.ACTIVE: len(unfinished.keys() - errors.keys()),
            Status.PARKED: len(errors),
            Status.COMPLETED: self._outcomes.total() - sum(map(self.simulation.has_ended, errors)),
        }
        return Backtest(
            events=events,
            late=late,
            commands=tuple(self.commands),
            statuses=+Counter(statuses),
            outcomes=self._outcomes,
            steps=Counter(filter(None, unfinished.values())),
            errors=errors,
            unstarted=len(self.simulation.unstarted()),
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
        moment = require_zone(envelope.time, f"The time of event {number:,}")
        if until is not None and moment > until:
            continue
        count = count + 1
        late = late + (moment < now)
        now = max(now, moment)
        for replay in replays:
            replay.simulation.advance(now)
            if isinstance(envelope.event, replay.saga.events):
                taken = True
                try:
                    replay.simulation.replay(envelope, f"e-{number}")
                except EncodingError as error:
                    error.add_note(f"It is event {number:,} of the log.")
                    raise
    if count and not taken:
        raise ValueError(
            f"Saga {saga.name!r} takes no event of the log, which ends with one of the type "
            f"{type(envelope.event).__name__}. Give objects of the saga's own event classes."
        )
    for replay in replays:
        replay.simulation.advance(until or now)
    first, *others = (replay.result(count, late) for replay in replays)
    if not others:
        return first
    return evolve(first, against=others[0], differences=_differences(first, others[0]))


def _differences(*results: Backtest) -> tuple[Difference, ...]:
    by_instance: dict[str, tuple[list[Issued], list[Issued]]] = defaultdict(lambda: ([], []))
    for side, result in enumerate(results):
        for issued in result.commands:
            by_instance[issued.saga_id][side].append(issued)
    return tuple(
        Difference(saga_id=saga_id, commands=tuple(ours), against=tuple(theirs))
        for saga_id, (ours, theirs) in by_instance.items()
        if snapshot(ours) != snapshot(theirs)
    )
