"""What goes into a store and comes out of it. Times are microseconds since 1970."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from attrs import frozen
from msgspec import Struct

from ..model.events import Event, Key

FORMAT = 2

ACTIVE = "active"
PARKED = "parked"
COMPLETED = "completed"
FAILED = "failed"
CANCELLED = "cancelled"
ENDED = (COMPLETED, FAILED, CANCELLED)
"""The statuses of an instance that has ended, by its outcome. A store treats them alike."""
EARLY = "early"
"""Not an instance yet: the row only holds events that came before their start."""
GONE = "gone"
"""Not an instance any more: the row only holds an audit trail."""
LANE = "lane"
"""Not an instance: the row stands in a queue for one lane of an instance."""
PERMIT = "permit"
"""Not an instance: whoever claims the row may make one limited call."""
KEY = "key"
"""Not an instance: the row names a key's holder, and keeps the events that came before one."""
SUBSCRIBER = "subscriber"
"""Not an instance: the row says that an instance holds a key which many may."""
CURSOR = "cursor"
"""Not an instance: the row says how far a saga's broadcasts have got."""
ERASURES = "erasures"
"""Not an instance: the row's journal has an audit record for each erasure."""
VISIBLE = (ACTIVE, PARKED, *ENDED)

RECONCILE = ":reconcile"
"""The name of the queue in which instances wait for their saga's reconciler."""
IN_LANES = ":lanes"
"""The name of a queue that nobody claims from. All the work of its rows is in named lanes."""
LIMITS = ":limits"
"""Stands for a saga's name, for permits."""
ANY_SAGA = ""
"""Stands for a saga's name, for an event that was kept while the store knew of no saga."""

Scope: TypeAlias = Mapping[str, int]
"""The sagas that a worker has, each with its edition. It serves rows that need no higher one."""


class Row(Struct, frozen=True, gc=False, array_like=True, order=True):
    """An instance. The fields from `version` to `held` change only along with a journal entry."""

    saga: str
    id: str
    born: int
    revision: int
    """Goes up by one with every write."""

    version: int
    """The position of the last journal entry."""
    status: str
    step: str
    requirements: str
    """What code must have to run it, so that a release is checked by groups and not by rows."""
    changed: int
    due: int | None
    """When its next timer fires."""
    state: str | None
    held: int
    """How many events came before its start, and have not been applied."""

    ready: int | None
    """Its place in its queue, or None if it has no work. For a delayed queue, when that is due."""
    queue: str
    delayed: bool
    needs: int
    """The lowest edition that may claim it or fire its timers."""
    progress: str

    owner: str | None
    repeatable: bool
    """Whether its owner may make a call without storing the intent first."""

    @property
    def key(self) -> Key:
        return self.saga, self.id


class Entry(Struct, frozen=True, gc=False):
    saga: str
    id: str
    born: int
    position: int
    doc: str
    event: Event | None
    """The event of the log that it names. That is stored once, however many entries name it."""


class Span(NamedTuple):
    """An instance's journal from position `first` to `last`, both included."""

    saga: str
    id: str
    born: int
    first: int
    last: int


class Kept(Struct, frozen=True, gc=False):
    """An event of the log that waits for a process which can route it to a saga's instances."""

    saga: str
    event: Event
    position: int = 0
    """Given by the store. It rises in the order of keeping, and no two ever have the same."""


class Batch(Struct):
    """All of this is stored, or none of it.

    Each changed, worked or removed row must follow the stored one: it has the same `born`, and a
    `revision` that is one higher.
    """

    events: list[Event] = []
    entries: list[Entry] = []
    created: list[Row] = []
    changed: list[Row] = []
    """Written without their `owner` and `repeatable`."""
    worked: list[Row] = []
    """Must be claimed by `worker`. Written whole, with that worker or None as their `owner`."""
    removed: list[Row] = []
    """Deleted, with their journals."""
    kept: Sequence[Kept] = ()
    routed: Sequence[Kept] = ()
    """These must still be kept, and are then no longer."""
    emptied: Sequence[Key] = ()
    """These events must be stored, and are then as if pruned. Entries may go on naming them."""

    generation: int | None = None
    """If given, no edition may have a higher one."""
    none_kept_for: Sequence[str] = ()
    """These sagas must have had no kept event before this batch."""

    worker: str | None = None
    durable: bool = False
    """If false, a power cut may take the whole batch back."""
    wait: bool = True
    """If false, a row that another transaction has locked raises `LockedError` within moments."""


class Queue(NamedTuple):
    """The rows that have work of one kind, in the order of their `ready`."""

    saga: str
    name: str
    delayed: bool


class Quota(NamedTuple):
    """Asks for up to `limit` rows of a queue, whose `ready` is at most `until`."""

    queue: Queue
    limit: int
    until: int
    repeatable: bool
    """The value to give that field of the claimed rows."""


class Claim(Struct, frozen=True, gc=False):
    saga: str
    id: str
    born: int
    revision: int
    ready: int
    orphaned: bool
    """Whether a worker still had the row when it died."""
    repeatable: bool
    """The row's field now: true if the quota's is, or if that of the worker that died was."""


class Work(NamedTuple):
    """What a poll took, and what is left in its scope."""

    claims: list[Claim]
    """In order of `ready`."""
    queues: dict[Queue, int]
    """Each queue that has a row left to claim, with the earliest `ready` of those."""
    due: int | None
    """The earliest `due`."""
    kept: tuple[str, ...] = ()
    """The sagas that have kept events, in order of name. `ANY_SAGA` is in every scope."""


@frozen(kw_only=True)
class Query:
    statuses: tuple[str, ...] = VISIBLE
    saga: str | None = None
    step: str | None = None
    requirements: str | None = None
    id_prefix: str | None = None
    progress_contains: str | None = None
    """No index serves this, so the store may read every row."""
    changed_by: int | None = None
    due_by: int | None = None
    ready_by: int | None = None
    delayed: bool | None = None
    """Only given along with `ready_by`."""


class Group(NamedTuple):
    status: str
    saga: str
    step: str
    requirements: str


class Edition(NamedTuple):
    """One release's definitions of a saga. A higher `number` is a newer release."""

    saga: str
    number: int
    doc: str
    generation: int
    """Counts the store's registrations, from 1. A later one of an edition replaces the earlier."""
    retired: bool = False
