"""What a store holds, as frozen values for people and tools to read."""

from collections.abc import Callable, Mapping
from datetime import datetime
from enum import Enum
from functools import partial
from operator import getitem
from typing import Any, Generic, Literal

from attrs import evolve, field, frozen
from msgspec import Struct

from ..codec import MASK_TEXT
from ..engine.faults import Fault, plain_name
from ..engine.instance import lane_of
from ..engine.messages import Disposition
from ..model.effects import Effect, Issue, S_co
from ..model.inputs import Metadata


class Status(Enum):
    """Whether an instance is going on, needs an operator, or has ended."""

    ACTIVE = "active"
    PARKED = "parked"
    """It needs an operator."""
    COMPLETED = "completed"
    """It has ended, with any `Outcome`."""


class Outcome(Enum):
    """How a completed instance ended."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    """Its result is a `Failure`, as is that of a transaction which was undone."""
    CANCELLED = "cancelled"


@frozen
class Trouble:
    """An error that parked an instance, or failed an attempt. `subject` names what was at fault."""

    side: Literal["input", "timer", "routing", "command"]
    subject: str
    error: str
    traceback: str = field(repr=False)
    lane: str | None = field(default=None, repr=False)


def trouble_of(side: str, fault: Fault) -> Trouble:
    lane = lane_of(side)
    kind: Any = side if lane is None else "command"
    return Trouble(
        side=kind,
        lane=lane or None,
        subject=plain_name(fault.subject),
        error=fault.error,
        traceback=fault.traceback,
    )


@frozen(kw_only=True, slots=False)  # A frozen class is quicker to build without slots.
class Instance(Generic[S_co]):
    """One instance of a saga, as it was when it was read.

    `timers` maps each armed timer's name to its due time. Give `version` to `Admin` as
    `at_version`, to act only if the instance has not changed since.
    """

    saga: str
    id: str
    status: Status
    state: S_co
    """None if it never started, or has been pruned."""
    step: str | None
    version: int
    """Grows with each entry of its timeline."""
    timers: Mapping[str, datetime] = field(hash=False)
    reason: str | None
    """Why it is parked, or that it waits for a newer release."""
    troubles: tuple[Trouble, ...] = field(repr=False)
    waiting: int
    """How many inputs wait their turn."""
    unsent: int
    """How many commands are yet to leave. The first of some lane has failed `attempts` times."""
    lanes: Mapping[str, int] = field(factory=dict, hash=False, repr=False)
    """How many of those are in each named lane."""
    attempts: int = field(repr=False)
    retry_at: datetime | None = field(repr=False)
    started: datetime = field(repr=False)
    changed: datetime = field(repr=False)
    saga_version: int = field(repr=False)
    fingerprint: str = field(repr=False)
    progressed: datetime = field(repr=False)
    """When it last applied an input or sent a command. A failed attempt does not count."""
    failures: tuple[Trouble, ...] = field(default=(), repr=False)
    """The last error of each command that has failed and will be tried again."""
    doubt: str | None = field(default=None, repr=False)
    """Why the outcome of a fan-out's item is not known, while other items are still called."""
    run: int = field(default=1, repr=False)
    """Counts from 1, and grows with each restart."""
    subscriptions: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """The keys that it holds, each after the name of its type of event."""
    parent: tuple[str, str] | None = field(default=None, repr=False)
    """The saga and id of the instance that spawned it."""
    children: int = field(default=0, repr=False)
    """How many live children it would cancel by ending."""
    cancelled: bool = field(default=False, repr=False)
    """Whether an operator or its parent has cancelled it."""
    winding_down: bool = field(default=False, repr=False)
    """Whether it is a run that is cancelled or has failed, and so begins no further step."""
    outcome: Outcome | None = field(default=None, repr=False)
    """None unless it is completed. It outlasts pruning."""
    etag: str = field(default="", repr=False, eq=False)
    """Changes with `version`, and also when a command leaves or a call is begun."""


@frozen
class Audit:
    """A record of what an operator did: when, who, and which `action`. It holds no payload."""

    at: datetime
    actor: str
    action: str
    detail: str


def _without_header_values(effects: tuple[Effect, ...]) -> str:
    """A command's own header may be a credential."""
    masked = (
        evolve(effect, headers=dict.fromkeys(effect.headers, MASK_TEXT))
        if isinstance(effect, Issue) and effect.headers
        else effect
        for effect in effects
    )
    return repr(tuple(masked))


@frozen(kw_only=True)
class Record:
    """One entry of an instance's timeline. Fields that its `kind` has no use for are empty."""

    kind: Literal[
        "applied",
        "waiting",
        "early",
        "unapplied",
        "ignored",
        "late",
        "rejected",
        "withdrawn",
        "departed",
        "postponed",
        "failed",
        "parked",
        "audit",
        "migrated",
        "requeued",
        "ended",
    ]
    version: int
    at: datetime
    input: Any = None
    metadata: Metadata | None = field(default=None, repr=False)
    effects: tuple[Effect, ...] = field(default=(), repr=_without_header_values)
    before: Any = field(default=None, repr=False)
    state: Any = None
    step_before: str | None = field(default=None, repr=False)
    step: str | None = None
    branch: tuple[int, str] | None = field(default=None, repr=False)
    """The position and label of the branch of `step_before` that was taken, if one was."""
    attempt: int | None = field(default=None, repr=False)
    """With `started` and `ended`: of the call that failed, or that gave this input."""
    started: datetime | None = field(default=None, repr=False)
    ended: datetime | None = field(default=None, repr=False)
    trouble: Trouble | None = None
    audit: Audit | None = None
    uncertain: bool = field(default=False, repr=False)
    """Whether an earlier attempt at the withdrawn command in `effects` may have had its effect."""
    subject: str | None = field(default=None, repr=False)
    """With `until`: the name of the command that was postponed, and the time of its next call."""
    until: datetime | None = field(default=None, repr=False)
    reason: str | None = field(default=None, repr=False)
    """Why the event was rejected, or the `Failure` with which this input ended the instance."""
    about: tuple[int, ...] = field(default=(), repr=False)
    """For a retry or a skip: the `version` of its input, or that and number of its command."""
    run: int = field(default=1, repr=False)
    """The run that it belongs to, from 1."""

    @property
    def commands(self) -> tuple[Any, ...]:
        """The commands among the effects, without their `Issue`."""
        return tuple(effect.command for effect in self.effects if isinstance(effect, Issue))


@frozen
class Tally:
    """How many of a saga's instances have this status and step."""

    saga: str
    status: Status
    step: str | None
    count: int


@frozen
class Stats:
    """Each mapping is by saga. The last five leave out the sagas that have none."""

    tallies: tuple[Tally, ...]
    overdue: Mapping[str, int] = field(hash=False)
    """Instances with a timer past its time."""
    backlog: Mapping[str, int] = field(hash=False)
    """Instances with commands to send."""
    waiting: Mapping[str, int] = field(factory=dict, hash=False)
    """Events that are kept for a worker that has the saga."""
    held: Mapping[str, int] = field(factory=dict, hash=False)
    """Events that wait for their instance's start, or for a subscriber to their key."""
    unapplied: Mapping[str, int] = field(factory=dict, hash=False)
    """Events that came before their instance's start or after its end, and were never applied."""
    failed: Mapping[str, int] = field(factory=dict, hash=False)
    """The completed instances that have this outcome, as with `cancelled`."""
    cancelled: Mapping[str, int] = field(factory=dict, hash=False)


class Delivery(Struct, frozen=True, gc=False):
    """What one instance did with a published event."""

    saga: str
    """Empty if the store has no saga yet, and the event is kept for the first that come."""
    saga_id: str | None
    """None if its instance is not known yet: it is kept for a worker, or nobody holds its key."""
    disposition: Disposition
    reason: str | None = None
    """Why it was rejected."""
    _read_state: Callable[[], Any] | None = None

    @property
    def state(self) -> Any:
        """The instance's state as this very event left it. None if the event was not applied."""
        return self._read_state() if self._read_state else None

    def _compared(self) -> tuple[Any, ...]:
        return self.saga, self.saga_id, self.disposition, self.reason

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Delivery) and self._compared() == other._compared()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._compared())

    def __repr__(self) -> str:
        reason = "" if self.reason is None else f", reason={self.reason!r}"
        return (
            f"Delivery(saga={self.saga!r}, saga_id={self.saga_id!r}, "
            f"disposition={self.disposition!r}{reason})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle with the state read, so that the copy does not refer to a store."""
        state = partial(getitem, [self.state], 0)
        return Delivery, (*self._compared(), state)


class Receipt(Struct, frozen=True, gc=False):
    """The event is stored. `deliveries` has an item for each instance that it was for."""

    id: str
    source: str
    correlation_id: str
    duplicate: bool
    deliveries: tuple[Delivery, ...]

    def __getitem__(self, saga: str) -> Disposition:
        """What one saga did with the event."""
        other = Disposition.DUPLICATE if self.duplicate else Disposition.IGNORED
        return next((it.disposition for it in self.deliveries if it.saga in (saga, "")), other)


@frozen
class Totals:
    """How many events `publish_all` stored, and how many had been stored before."""

    stored: int
    duplicates: int
