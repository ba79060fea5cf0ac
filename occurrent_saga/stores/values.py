"""What goes into a store and comes out of it. Times are microseconds since 1970."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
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
ERASED_ID = "erased-id"
"""Not an instance: the row says that a transaction with some id was erased."""
VISIBLE = (ACTIVE, PARKED, *ENDED)

RECONCILE = ":reconcile"
"""The name of the queue in which instances wait for their saga's reconciler."""
IN_LANES = ":lanes"
"""The name of a queue that nobody claims from. All the work of its rows is in named lanes."""
LIMITS = ":limits"
"""Stands for a saga's name, for permits."""
ANY_SAGA = ""
"""Stands for a saga's name, for an event that was kept while the store knew of no saga."""

UNKNOWN = "unknown"
RETRYING = "retrying"
TROUBLES = (UNKNOWN, PARKED, RETRYING)
"""The kinds of trouble, the most urgent first. A call of unknown outcome may have moved money."""

Scope: TypeAlias = Mapping[str, int]
"""The sagas that a worker has, each with its edition. It serves rows that need no higher one."""


def trouble_text(*parts: str) -> str:
    """A row's `trouble` has a kind, a subject, an error's class and its message, or the first few.

    Each part ends with a bar, so the text of the first few is a prefix of no other parts' text.
    """
    return "".join(part.replace("|", "/").replace("\0", "") + "|" for part in parts)


def trouble_parts(text: str) -> list[str]:
    return text.split("|")[:-1]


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
    trouble: str | None
    """What is wrong with it, as a `trouble_text`. Few rows have one."""
    progressed: int | None
    """When it last made progress. Without a `trouble` it may be None, which means `changed`."""

    owner: str | None
    repeatable: bool
    """Whether its owner may make a call without storing the intent first."""

    @property
    def key(self) -> Key:
        """Its saga and id."""
        return self.saga, self.id

    @property
    def stalled_since(self) -> int:
        """Its last progress or, if that is earlier, since when its work has waited for a worker."""
        since = self.changed if self.progressed is None else self.progressed
        if self.ready is None or self.trouble or self.delayed or self.queue == IN_LANES:
            return since
        return min(since, self.ready)


class Entry(Struct, frozen=True, gc=False):
    """One entry of a row's journal."""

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
    """A row that a poll has given to a worker."""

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


@frozen
class IdPattern:
    """Matches an id that has one character of each of `choices`, in a row."""

    choices: tuple[str, ...]
    whole: bool = False
    """Whether the id may have nothing before or after them."""

    @cached_property
    def regex(self) -> re.Pattern[str]:
        """Its text means the same to PostgreSQL."""
        spelled = ("".join(f"\\U{ord(char):08x}" for char in chars) for chars in self.choices)
        text = "".join(f"[{chars}]" for chars in spelled)
        return re.compile(rf"\A{text}\Z" if self.whole else text)


@frozen(kw_only=True)
class Query:
    """The rows that meet every condition which is given. A time is an upper bound."""

    statuses: tuple[str, ...] = VISIBLE
    saga: str | None = None
    step: str | None = None
    requirements: str | None = None
    id_prefix: str | None = None
    id_pattern: IdPattern | None = None
    """The store may read every id."""
    trouble_prefix: str | None = None
    has_held: bool = False
    stalled_by: int | None = None
    progress_contains: str | None = None
    """No index serves this, so the store may read every row."""
    changed_by: int | None = None
    due_by: int | None = None
    ready_by: int | None = None
    delayed: bool | None = None
    """Only given along with `ready_by`."""

    def matches(self, row: Row) -> bool:
        """Whether a row meets the query. A store's own answer must agree."""
        return (
            row.status in self.statuses
            and self.saga in (None, row.saga)
            and self.step in (None, row.step)
            and self.requirements in (None, row.requirements)
            and self.delayed in (None, row.delayed)
            and row.id.startswith(self.id_prefix or "")
            and (self.id_pattern is None or self.id_pattern.regex.search(row.id) is not None)
            and (row.trouble or "").startswith(self.trouble_prefix or "")
            and (row.held > 0 or not self.has_held)
            and (self.progress_contains or "") in row.progress
            and (self.stalled_by is None or row.stalled_since <= self.stalled_by)
            and _is_by(row.changed, self.changed_by)
            and _is_by(row.due, self.due_by)
            and _is_by(row.ready, self.ready_by)
        )


def _is_by(time: int | None, bound: int | None) -> bool:
    return bound is None or (time is not None and time <= bound)


Place: TypeAlias = tuple[int, str, str]
"""What an `Order` sorts a row by: a time, its saga and its id."""


@frozen(kw_only=True)
class Order:
    """By saga and id, or with `by_age` first by `stalled_since`."""

    by_age: bool = False
    backwards: bool = False

    def place_of(self, row: Row) -> Place:
        """What the row is sorted by."""
        return row.stalled_since if self.by_age else 0, row.saga, row.id


class Count(NamedTuple):
    """A number of rows, and the earliest of their times."""

    rows: int
    earliest: int


class Group(NamedTuple):
    """The rows that have these four values in common."""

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
