"""A store in this process's memory. It holds the same text as the others, and behaves the same."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import count, islice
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
    """Keys in order of a time. A key that moved or left is dropped when it reaches the top."""

    def __init__(self) -> None:
        self.times: dict[Key, int] = {}
        self._heap: list[tuple[int, int, Key]] = []
        self._order = count()

    def set(self, key: Key, time: int | None) -> None:
        if time is None:
            self.times.pop(key, None)
        elif self.times.get(key) != time:
            self.times[key] = time
            heappush(self._heap, (time, next(self._order), key))
            if len(self._heap) > 2 * len(self.times) + 1000:
                self._heap = [it for it in self._heap if self.times.get(it[2]) == it[0]]
                heapify(self._heap)

    def first(
        self, wanted: Callable[[Key], bool], limit: int, until: float, take: bool = False
    ) -> list[Key]:
        heap, times, found = self._heap, self.times, list[Key]()
        popped: dict[Key, tuple[int, int, Key]] = {}
        while heap and len(found) < limit and heap[0][0] <= until:
            time, _, key = item = heappop(heap)
            if times.get(key) == time and key not in popped:
                if wanted(key):
                    found.append(key)
                    if take:
                        del times[key]
                        continue
                popped[key] = item
        for item in popped.values():
            heappush(heap, item)
        return found

    def earliest(self, wanted: Callable[[Key], bool]) -> int | None:
        found = self.first(wanted, 1, float("inf"))
        return self.times[found[0]] if found else None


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
        self._owners: dict[Key, str] = {}
        self._ready, self._due = _Agenda(), _Agenda()
        self._editions: dict[tuple[str, int], Edition] = {}
        self._workers: set[str] = set()
        self._changes = 0

    def commit(self, batch: Batch) -> None:
        with self._lock:
            events = {event.key: event for event in batch.events}
            if len(events) < len(batch.events) or not self._events.keys().isdisjoint(events):
                raise ConflictError("An event of this batch is already stored.")
            if not self._follows(batch):
                raise ConflictError("Another writer changed an instance of this batch.")
            self._events.update(events)
            for key, event in events.items():
                self._log.append(key)
                if event.correlation:
                    self._correlated.setdefault(event.correlation, []).append(len(self._log))
            for row in batch.worked:
                if row.owner is None:
                    del self._owners[row.key]
            for rows in (batch.created, batch.changed, batch.worked):
                for row in rows:
                    key = row.key
                    self._rows[key] = row
                    self._due.set(key, row.due)
                    self._ready.set(key, None if key in self._owners else row.ready)
            for entry in batch.entries:
                self._journals.setdefault((entry.saga, entry.id), []).append(entry)
            for row in batch.removed:
                self._remove(row.key)
            self._changes += 1

    def _follows(self, batch: Batch) -> bool:
        stored = self._rows
        for rows in (batch.changed, batch.worked, batch.removed):
            for row in rows:
                old = stored.get(row.key)
                if old is None or old.revision + 1 != row.revision or old.born != row.born:
                    return False
        return all(row.key not in stored for row in batch.created) and all(
            self._owners.get(row.key, "") == batch.worker for row in batch.worked
        )

    def _remove(self, key: Key) -> None:
        self._sorted = []
        for table in (self._rows, self._journals, self._owners, self._ready.times, self._due.times):
            table.pop(key, None)

    def _row(self, key: Key) -> Row:
        row, owner = self._rows[key], self._owners.get(key)
        return row if row.owner == owner else replace(row, owner=owner)

    def load(self, keys: Sequence[Key]) -> list[Row]:
        with self._lock:
            return [self._row(key) for key in keys if key in self._rows]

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
        def claimable(key: Key) -> bool:
            return self._serves(scope, key) and (scope.reviews or not self._rows[key].review)

        with self._lock:
            keys = self._ready.first(claimable, limit, now, take=True)
            self._owners.update(dict.fromkeys(keys, worker))
            due = self._due.earliest(lambda key: self._serves(scope, key))
            return Work(list(map(self._row, keys)), self._ready.earliest(claimable), due)

    def _serves(self, scope: Scope, key: Key) -> bool:
        return self._rows[key].needs <= scope.editions.get(key[0], -1)

    def release(self, worker: str, keep: Collection[Key]) -> None:
        with self._lock:
            for key, owner in list(self._owners.items()):
                if owner == worker and key not in keep:
                    del self._owners[key]
                    self._ready.set(key, self._rows[key].ready)
            self._changes += 1

    def due(self, scope: Scope, until: int, limit: int) -> list[tuple[str, str, int]]:
        with self._lock:
            keys = self._due.first(lambda key: self._serves(scope, key), limit, until)
            return [(*key, self._due.times[key]) for key in keys]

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
            return list(map(self._row, islice(keys, limit)))

    def count(self, query: Query) -> int:
        with self._lock:
            keys: Iterable[Key] = self._rows
            if query.due_by is not None:
                keys = self._due.times
            elif query.ready_by is not None:
                keys = self._ready.times.keys() | self._owners.keys()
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
