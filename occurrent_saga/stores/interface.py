"""What a runner needs of a store: batches in, one commit out, and no saga logic.

A store holds a log of events, a row for each instance, and each instance's journal. Times are
microseconds since 1970. Every method is safe to call from any thread, and reports its own faults
as `StoreError`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from attrs import frozen
from msgspec import Struct

from ..model.errors import ConflictError

Key: TypeAlias = tuple[str, str]
"""A saga's name and an instance's id, or an event's source and id."""

FORMAT = 1

ACTIVE, PARKED, COMPLETED = "active", "parked", "completed"
EARLY = "early"
"""Not an instance yet: the row only holds events that came before their start."""
GONE = "gone"
"""Not an instance any more: the row only holds an audit trail."""
VISIBLE = (ACTIVE, PARKED, COMPLETED)


class RewoundError(ConflictError):
    """The store may have lost its last commits, so nothing read from it before can be trusted."""


class Event(Struct, frozen=True, gc=False, array_like=True):
    source: str
    id: str
    body: str
    time: int | None
    """The publisher's, if it gave one."""
    arrived: int
    correlation: str | None
    """None if it is the event's own id."""
    causation: str | None
    headers: str | None

    @property
    def key(self) -> Key:
        return self.source, self.id


class Row(Struct, frozen=True, gc=False, array_like=True, order=True):
    """An instance. The fields from `version` to `state` change only along with a journal entry."""

    saga: str
    id: str
    born: int
    revision: int
    """Goes up by one with every write."""
    version: int
    """The position of the last journal entry."""
    status: str
    step: str
    shape: str
    """What code must have to run it, so that a release is checked by groups and not by rows."""
    changed: int
    due: int | None
    """When its next timer fires."""
    state: str | None
    ready: int | None
    """From when a worker may claim it."""
    needs: int
    """The lowest edition that may claim it or fire its timers."""
    review: bool
    """Whether only a worker that reconciles may claim it."""
    ledger: str
    owner: str | None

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


class Batch(Struct):
    """All of this is stored or none. Each changed or removed row must follow the stored one:
    the same `born`, and a `revision` that is one higher."""

    events: list[Event] = []
    entries: list[Entry] = []
    created: list[Row] = []
    changed: list[Row] = []
    """Written without their `owner`."""
    worked: list[Row] = []
    """Must be claimed by `worker`. Written with their `owner`: that worker, or None."""
    removed: list[Row] = []
    """Deleted, with their journals."""
    worker: str | None = None
    durable: bool = False
    """If false, a power cut may take the whole batch back."""


@frozen
class Scope:
    """The rows that a worker can serve: its edition of each saga, and whether it reconciles."""

    editions: Mapping[str, int]
    reviews: bool = False


class Work(NamedTuple):
    rows: list[Row]
    """Now claimed, in order of `ready`."""
    ready: int | None
    """The earliest `ready` among the rows that are left to claim."""
    due: int | None
    """The earliest `due` in scope."""
    orphans: tuple[Key, ...] = ()
    """Those of `rows` that a worker still had when it died."""


@frozen(kw_only=True)
class Query:
    statuses: tuple[str, ...] = VISIBLE
    saga: str | None = None
    step: str | None = None
    shape: str | None = None
    id_prefix: str | None = None
    changed_by: int | None = None
    due_by: int | None = None
    ready_by: int | None = None
    ready_from: int | None = None
    """Only given along with `ready_by`."""


class Group(NamedTuple):
    status: str
    saga: str
    step: str
    shape: str


class Edition(NamedTuple):
    """One release's definitions of a saga. A higher `number` is a newer release."""

    saga: str
    number: int
    doc: str


class Store(Protocol):
    def commit(self, batch: Batch) -> None:
        """Raises `ConflictError` if a row is stale or not claimed, or a row or event exists."""

    def load(self, keys: Sequence[Key]) -> list[Row]:
        """The rows that exist, in any order."""

    def seen(self, ids: Sequence[Key]) -> set[Key]:
        """Those of these events that were stored, pruned ones included."""

    def journal(self, spans: Sequence[Span]) -> list[list[Entry]]:
        """For each span, its entries in order."""

    def log(
        self, after: int, limit: int, correlation: str | None = None
    ) -> list[tuple[int, Event]]:
        """Events with their positions, in order. Paging by position never skips one."""

    def join(self) -> str:
        """Register a worker. Its claims hold until it leaves or dies."""

    def leave(self, worker: str) -> None: ...

    def holds(self, worker: str) -> bool:
        """Whether the worker's claims are sure to hold still. Asked before every call."""

    def poll(self, worker: str, scope: Scope, now: int, limit: int) -> Work:
        """Claim up to `limit` ready rows that no live worker has. No revision changes."""

    def release(self, worker: str, keep: Collection[Key]) -> None:
        """Give up the worker's claims, except those in `keep`."""

    def due(self, scope: Scope, until: int, limit: int) -> list[tuple[str, str, int]]:
        """The saga, id and `due` of the rows due by `until`, earliest first."""

    def changes(self) -> int:
        """A number that differs after another process has committed work. Cheap to ask often."""

    def select(self, query: Query, limit: int, after: Key | None = None) -> list[Row]:
        """Rows in order of saga and id."""

    def count(self, query: Query) -> int: ...

    def groups(self) -> list[Group]:
        """Each combination that some row has, at a cost that does not grow with the rows."""

    def editions(self) -> list[Edition]: ...

    def register(self, edition: Edition) -> None:
        """Raises `ConflictError` if the saga has an edition of that number."""

    def prune(self, before: int, forget_before: int | None) -> int:
        """Empty the rows that are completed, have nothing `ready` and last changed by `before`.

        Each loses its journal and state, and is deleted if it changed by `forget_before`. Early and
        gone rows that changed by `before` are deleted. Events that no journal names lose their
        content, or are deleted, by the same two times. Gives the number of rows emptied or deleted.
        """

    def close(self) -> None: ...
