"""What a runner needs of a store, as a few small protocols. A store holds no saga logic.

It keeps a log of events, a row for each instance, and each instance's journal. Every method is safe
to call from any thread, and reports its own faults as `StoreError`. Whatever interrupts a method,
such as an exception from a signal handler, leaves its write whole or absent, and the store usable.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from ..model.errors import ConflictError, StoreError
from ..model.events import Event, Key
from .values import (
    Batch,
    Count,
    Edition,
    Entry,
    Group,
    Kept,
    Order,
    Place,
    Query,
    Queue,
    Quota,
    Row,
    Scope,
    Span,
    Work,
)


class RewoundError(ConflictError):
    """The store may have lost its last commits, so nothing read from it before can be trusted."""


class LockedError(StoreError):
    """Another open transaction has locked a row or an event's id. Nothing was stored."""


class RefusedError(StoreError):
    """The database will never take this request, as it is too large or holds a value it rejects."""


class Instances(Protocol):
    """The rows, and their journals."""

    def commit(self, batch: Batch) -> None:
        """Raises `ConflictError` if a row or event exists, or a condition of the batch fails."""

    def load(self, keys: Sequence[Key], max_bytes: int | None = None) -> list[Row]:
        """The rows that exist, in any order.

        Raises `RefusedError`, without fetching them all, if their `state` and `progress` together
        are longer than `max_bytes`.
        """

    def reserve(self, keys: Sequence[Key]) -> list[Row]:
        """Raise the revisions of these rows by one, and load them, in one step.

        That outdates other writers' copies, so a writer that keeps losing races gets its turn.
        It need not be durable. A row that stays locked raises `LockedError` within moments.
        """

    def locked(self, keys: Sequence[Key], *, again: bool = False) -> set[Key]:
        """Those whose rows another open transaction has locked, or is creating.

        A store that never raises `LockedError` gives none. With `again`, all were locked a moment
        ago, and it may save time by giving some that no longer are, as long as not always the same.
        """

    def journal(self, spans: Sequence[Span]) -> list[list[Entry]]:
        """For each span, its entries in order."""

    def references(self, events: Collection[Key]) -> list[tuple[Key, Key]]:
        """For each entry that names one of these events, the keys of that event and of its row.

        They are all of one moment, and in any order. It may read every journal.
        """


class EventLog(Protocol):
    """The published events, and those of them that are kept for a saga."""

    def seen(self, ids: Sequence[Key]) -> set[Key]:
        """Those of these events that were stored, pruned ones included."""

    def log(
        self, after: int, limit: int, correlation: str | None = None
    ) -> list[tuple[int, Event]]:
        """Committed events with their positions, in order. It waits for no open transaction.

        So an event may yet appear at a position below one that was given.
        """

    def kept(self, saga: str, limit: int, after: int = 0, skip: Collection[int] = ()) -> list[Kept]:
        """The first events that are kept for a saga after a position, in order.

        Those at the positions in `skip` are left out, and do not count.

        It may give fewer than `limit` if they are large, but gives one if there is one.
        """

    def kept_for(self, id: Key) -> set[str]:
        """The sagas for which an event is kept."""

    def count_kept(self) -> dict[str, int]:
        """For each saga that has kept events, their number."""


class Claims(Protocol):
    """Which workers are alive, and which rows each of them has."""

    def join(self) -> str:
        """Register a worker. Its claims hold until it leaves or dies."""

    def leave(self, worker: str) -> None:
        """End a worker, so that others may claim its rows."""

    def holds(self, worker: str) -> bool:
        """Whether the worker's claims are sure to hold still. Asked before every call."""

    def live_workers(self) -> set[str]:
        """Those that have joined, and have neither left nor died. It writes nothing."""

    def poll(self, worker: str, scope: Scope, quotas: Sequence[Quota]) -> Work:
        """Claim rows that no live worker has, for each quota. No revision changes.

        Its cost does not grow with the rows of other queues or other sagas. Quotas name different
        queues. With none it writes nothing, and a worker that does not hold claims nothing.

        A row that another transaction has locked is not claimed, but stays its queue's head.
        """

    def release(self, worker: str, keep: Collection[Key]) -> None:
        """Give up the worker's claims, except those in `keep`.

        If another transaction has locked some, it gives up the rest and raises `LockedError`.
        """

    def due(self, scope: Scope, until: int, limit: int) -> list[tuple[str, str, int]]:
        """The saga, id and `due` of the rows due by `until`, earliest first."""

    def changes(self) -> int:
        """A number that differs after another process has committed work. Cheap to ask often."""


class Listings(Protocol):
    """Finding and counting rows, for operators and release checks."""

    def select(self, query: Query, limit: int, after: Key | None = None) -> list[Row]:
        """Rows in order of saga and id.

        Given a `saga` and an `id_prefix`, it looks at no row without those, and at none up to
        `after` or beyond the last that it gives. So its cost does not grow with the store.
        """

    def page(self, query: Query, order: Order, limit: int, after: Place | None = None) -> list[Row]:
        """The rows that follow a place in an order. To sort by age, it may read all that match."""

    def count(self, query: Query, most: int | None = None) -> int:
        """The number of rows that match. It stops counting at `most`."""

    def count_troubles(self) -> dict[tuple[str, str], Count]:
        """For each saga and `trouble`, its rows and their earliest `progressed`."""

    def count_ready(self, until: int) -> dict[Queue, Count]:
        """For each queue, its rows and their earliest `ready`, whether they are claimed or not.

        In a delayed queue, only those count that are ready by `until`.
        """

    def count_held(self) -> dict[tuple[str, str], int]:
        """The sum of the rows' `held` for each saga and status, where that is above zero.

        A row that is parked on its start, and so has no state, counts as `EARLY`.
        """

    def groups(self) -> list[Group]:
        """Each combination that some row has, at a cost that does not grow with the rows."""


class Editions(Protocol):
    """The definitions that releases have registered."""

    def editions(self) -> list[Edition]:
        """Every registration, in order of generation."""

    def register(self, edition: Edition) -> None:
        """Raises `ConflictError` if a registration has that generation."""


class Store(Instances, EventLog, Claims, Listings, Editions, Protocol):
    """All that a runner needs of a store."""

    def prune(
        self, before: int, forget_before: int | None, early_before: Mapping[str, int] | None = None
    ) -> int:
        """Empty the rows that are `ENDED`, have nothing `ready` and last changed by `before`.

        Each loses its journal, its state and its count of held events, and is deleted if it changed
        by `forget_before`. Gone and early rows that changed by `before` are deleted, but an early
        one only if it also changed by the time that `early_before` has for its saga. Events that
        are not kept, and that no journal names, lose their content or are deleted by the same two
        times. Gives the number of rows emptied or deleted.
        """

    def scrub(self) -> None:
        """Destroy the copies of deleted data that the store's own files or memory still hold.

        What is stored does not change. It may take long, and keep writers waiting.
        """

    def close(self) -> None:
        """Let go of its files and connections. The workers that joined through it leave."""
