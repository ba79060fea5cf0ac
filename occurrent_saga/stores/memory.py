"""A store in this process's memory. It holds the same text as the others, and behaves the same."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import count, islice
from math import inf
from operator import attrgetter
from threading import Lock
from uuid import uuid4

from msgspec.structs import replace

from ..model.errors import ConflictError
from .interface import (
    COMPLETED,
    EARLY,
    GONE,
    Batch,
    Edition,
    Entry,
    Event,
    Group,
    Key,
    Query,
    Row,
    Scope,
    Span,
    Work,
)


class _Agenda:
    """Rows in order of a time. An item whose row has moved on is dropped when it is next met."""

    def __init__(self, rows: dict[Key, Row], time_of: Callable[[Row], int | None]) -> None:
        self._rows, self._time_of = rows, time_of
        self._heap: list[tuple[int, int, Key]] = []
        self._order, self._tidy_at = count(), 0

    def add(self, key: Key, time: int) -> None:
        heappush(self._heap, (time, next(self._order), key))
        if len(self._heap) > self._tidy_at:
            self._heap = sorted(self.current().values())
            self._tidy_at = 2 * len(self._heap) + 10_000

    def current(self) -> dict[Key, tuple[int, int, Key]]:
        rows, time_of = self._rows, self._time_of
        return {it[2]: it for it in self._heap if it[2] in rows and time_of(rows[it[2]]) == it[0]}

    def first(self, scope: Scope, limit: int, until: float, take: bool = False) -> dict[Key, Row]:
        heap, kept = self._heap, []
        found: dict[Key, Row] = {}
        while heap and len(found) < limit and heap[0][0] <= until:
            time, _, key = item = heappop(heap)
            if (row := self._rows.get(key)) and self._time_of(row) == time and key not in found:
                if row.needs <= scope.editions.get(row.saga, -1) and (
                    scope.reviews or not row.review
                ):
                    found[key] = row
                    if take:
                        continue
                kept.append(item)
        for item in kept:
            heappush(heap, item)
        return found

    def earliest(self, scope: Scope) -> int | None:
        return next(map(self._time_of, self.first(scope, 1, inf).values()), None)


class MemoryStore:
    """Keeps its contents when closed, so a test can hand it to the next runner as a restart."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._events: dict[Key, Event] = {}
        self._log: list[Key | None] = []
        self._correlated: dict[str, list[int]] = {}
        self._rows: dict[Key, Row] = {}
        self._sorted: list[Key] = []
        self._journals: dict[Key, list[Entry]] = {}
        self._claimed: set[Key] = set()
        self._ready = _Agenda(self._rows, lambda row: None if row.owner else row.ready)
        self._due = _Agenda(self._rows, attrgetter("due"))
        self._editions: dict[tuple[str, int], Edition] = {}
        self._workers: set[str] = set()
        self._changes = 0

    def commit(self, batch: Batch) -> None:
        with self._lock:
            events = {(it.source, it.id): it for it in batch.events}
            if len(events) < len(batch.events) or not self._events.keys().isdisjoint(events):
                raise ConflictError("An event of this batch is already stored.")
            writes, removals = self._checked(batch), self._following(batch.removed)
            self._events |= events
            for key, event in events.items():
                self._log.append(key)
                if event.correlation:
                    self._correlated.setdefault(event.correlation, []).append(len(self._log))
            self._put(writes)
            for entry in batch.entries:
                self._journals.setdefault((entry.saga, entry.id), []).append(entry)
            for key in removals:
                self._remove(key)
            self._changes += 1

    def _checked(self, batch: Batch) -> dict[Key, Row]:
        """The rows to store, each with the owner that it will have."""
        stored, created = self._rows, {(it.saga, it.id): it for it in batch.created}
        if not stored.keys().isdisjoint(created):
            raise ConflictError("Another writer created an instance of this batch.")
        changed = self._following(batch.changed)
        for key, row in changed.items():
            if row.owner != stored[key].owner:
                changed[key] = replace(row, owner=stored[key].owner)
        return created | changed | self._following(batch.worked, batch.worker or "")

    def _following(self, rows: list[Row], worker: str | None = None) -> dict[Key, Row]:
        following = {}
        for row in rows:
            old = self._rows.get(key := (row.saga, row.id))
            if not (old and old.revision + 1 == row.revision and old.born == row.born) or (
                worker is not None and old.owner != worker
            ):
                raise ConflictError("Another writer changed an instance of this batch.")
            following[key] = row
        return following

    def _put(self, rows: dict[Key, Row]) -> None:
        stored, due, ready = self._rows, self._due, self._ready
        for key, row in rows.items():
            old, stored[key] = stored.get(key), row
            if row.due is not None and not (old and old.due == row.due):
                due.add(key, row.due)
            if row.owner:
                self._claimed.add(key)
            elif old and old.owner:
                self._claimed.remove(key)
            if row.ready is not None and not row.owner:
                ready.add(key, row.ready)

    def _remove(self, key: Key) -> None:
        self._sorted = []
        del self._rows[key]
        self._journals.pop(key, None)
        self._claimed.discard(key)

    def load(self, keys: Sequence[Key]) -> list[Row]:
        with self._lock:
            return [self._rows[key] for key in keys if key in self._rows]

    def seen(self, ids: Sequence[Key]) -> set[Key]:
        with self._lock:
            return {each for each in ids if each in self._events}

    def journal(self, spans: Sequence[Span]) -> list[list[Entry]]:
        with self._lock:
            return [
                [
                    entry
                    for entry in self._journals.get(span[:2], [])[span.first - 1 : span.last]
                    if entry.born == span.born
                ]
                for span in spans
            ]

    def log(
        self, after: int, limit: int, correlation: str | None = None
    ) -> list[tuple[int, Event]]:
        with self._lock:
            positions: Sequence[int] = range(1, len(self._log) + 1)
            if correlation is not None:
                positions = self._correlated.get(correlation, [])
            keys = ((at, self._log[at - 1]) for at in positions[bisect_right(positions, after) :])
            events = ((position, self._events[key]) for position, key in keys if key)
            return list(islice(events, limit))

    def join(self) -> str:
        self._workers.add(worker := uuid4().hex)
        return worker

    def leave(self, worker: str) -> None:
        self._workers.discard(worker)
        self.release(worker, ())

    def holds(self, worker: str) -> bool:
        return worker in self._workers

    def poll(self, worker: str, scope: Scope, now: int, limit: int) -> Work:
        with self._lock:
            ready = self._ready.first(scope, limit, now, take=True)
            claimed = {key: replace(row, owner=worker) for key, row in ready.items()}
            self._rows.update(claimed)
            self._claimed.update(claimed)
            due = self._due.earliest(Scope(scope.editions, reviews=True))
            return Work(list(claimed.values()), self._ready.earliest(scope), due)

    def release(self, worker: str, keep: Collection[Key]) -> None:
        with self._lock:
            rows = ((key, self._rows[key]) for key in self._claimed if key not in keep)
            self._put({key: replace(row, owner=None) for key, row in rows if row.owner == worker})
            self._changes += 1

    def due(self, scope: Scope, until: int, limit: int) -> list[tuple[str, str, int]]:
        with self._lock:
            rows = self._due.first(Scope(scope.editions, reviews=True), limit, until)
            return [(*key, row.due or 0) for key, row in rows.items()]

    def changes(self) -> int:
        return self._changes

    def _matching(self, query: Query, keys: Iterable[Key]) -> Iterator[Key]:
        def by(time: int | None, bound: int | None) -> bool:
            return bound is None or (time is not None and time <= bound)

        return (
            key
            for key in keys
            if (row := self._rows[key]).status in query.statuses
            and query.saga in (None, row.saga)
            and query.step in (None, row.step)
            and query.shape in (None, row.shape)
            and row.id.startswith(query.id_prefix or "")
            and by(row.changed, query.changed_by)
            and by(row.due, query.due_by)
            and by(row.ready, query.ready_by)
            and (query.ready_from is None or by(query.ready_from, row.ready))
        )

    def select(self, query: Query, limit: int, after: Key | None = None) -> list[Row]:
        with self._lock:
            if len(self._sorted) < len(self._rows):
                # Dicts keep the order of insertion, so the keys not yet sorted are the last ones.
                self._sorted += islice(reversed(self._rows), len(self._rows) - len(self._sorted))
                self._sorted.sort()
            places = range(bisect_right(self._sorted, after) if after else 0, len(self._sorted))
            keys = self._matching(query, map(self._sorted.__getitem__, places))
            return list(map(self._rows.__getitem__, islice(keys, limit)))

    def count(self, query: Query) -> int:
        with self._lock:
            keys: Iterable[Key] = self._rows
            if query.due_by is not None:
                keys = self._due.current()
            elif query.ready_by is not None:
                keys = self._ready.current().keys() | self._claimed
            return sum(1 for _ in self._matching(query, keys))

    def groups(self) -> list[Group]:
        with self._lock:
            return sorted({Group(r.status, r.saga, r.step, r.shape) for r in self._rows.values()})

    def editions(self) -> list[Edition]:
        with self._lock:
            return list(self._editions.values())

    def register(self, edition: Edition) -> None:
        with self._lock:
            if self._editions.setdefault(edition[:2], edition) is not edition:
                raise ConflictError("That edition is already registered.")

    def prune(self, before: int, forget_before: int | None) -> int:
        def forgotten(time: int) -> bool:
            return forget_before is not None and time <= forget_before

        with self._lock:
            pruned = 0
            for key, row in list(self._rows.items()):
                if row.status in (COMPLETED, EARLY, GONE) and row.ready is None:
                    if row.changed <= before and (
                        row.status != COMPLETED or forgotten(row.changed)
                    ):
                        self._remove(key)
                        pruned += 1
                    elif row.changed <= before and key in self._journals:
                        del self._journals[key]
                        self._rows[key] = replace(row, state=None)
                        pruned += 1
            named = {it.event.key for each in self._journals.values() for it in each if it.event}
            for key, event in list(self._events.items()):
                if event.arrived <= before and key not in named:
                    self._events[key] = Event(*key, "", None, event.arrived, None, None, None)
                    if forgotten(event.arrived):
                        del self._events[key]
            self._log = [
                key if key in self._events and self._events[key].body else None for key in self._log
            ]
            self._correlated = {
                correlation: positions
                for correlation, positions in self._correlated.items()
                if any(self._log[at - 1] for at in positions)
            }
            return pruned

    def close(self) -> None:
        pass
