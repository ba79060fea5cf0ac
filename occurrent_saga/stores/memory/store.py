"""The store as dicts and lists under one lock.

A write first checks all that can refuse it, and then runs as one action that can safely be run
again. If an exception interrupts that action, the next call to the store finishes it.

A key's two parts are joined into one text, since a tuple for each would keep the garbage collector
busy. They are joined by a NUL, which no name or id holds, so the texts sort as the pairs do.
"""

from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from heapq import nlargest, nsmallest
from itertools import compress, islice, starmap, takewhile
from math import inf
from operator import attrgetter, gt, itemgetter, lt
from threading import Lock
from typing import TypeVar
from uuid import uuid4

from msgspec.structs import replace

from ...model.errors import ConflictError
from ...model.events import Event, Key
from ..sizes import take_rows
from ..values import (
    ANY_SAGA,
    EARLY,
    ENDED,
    GONE,
    PARKED,
    Batch,
    Claim,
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
from .index import TimeIndex
from .ordered import OrderedKeys

K = TypeVar("K")
T = TypeVar("T")

_GENERATION = attrgetter("generation")
_OWNER = attrgetter("owner")
_READY = attrgetter("ready")
_SAGA_AND_ID = attrgetter("saga", "id")
_SOURCE_AND_ID = attrgetter("source", "id")


class MemoryStore:
    """Keeps its contents when closed, so a test can hand it to the next runner as a restart."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._unfinished: Callable[[], object] | None = None
        self._changes = 0

        self._events: dict[str, Event] = {}
        self._log: list[str | None] = []
        self._correlated: dict[str, list[int]] = {}
        self._kept: dict[str, dict[int, Kept]] = {}
        """By saga and position. A saga with none is left out."""
        self._kept_for: dict[Key, dict[int, str]] = {}
        """The sagas of the same items, by event and position."""
        self._last_kept = 0

        self._rows: dict[str, Row] = {}
        self._keys = OrderedKeys()
        self._journals: dict[str, dict[int, Entry]] = {}
        """By position. Unlike a list, a dict of entries costs the garbage collector nothing."""
        self._new_entries: list[Entry] = []
        """Most are never read, so they only go into `_journals` when a journal is needed."""
        self._claimed: set[str] = set()
        self._queues = TimeIndex[tuple[str, str, bool]](
            attrgetter("saga", "queue", "delayed"), _READY
        )
        """The rows that have work, and no live owner."""
        self._timers = TimeIndex[str](attrgetter("saga"), attrgetter("due"))

        self._editions: list[Edition] = []
        """In order of generation."""
        self._workers: set[str] = set()

    def _write(self, action: Callable[[], T]) -> T:
        self._unfinished = action
        result = action()
        self._unfinished = None
        return result

    def _finish(self) -> None:
        """Call first, whenever the lock is taken."""
        if self._unfinished:
            self._write(self._unfinished)

    # Instances

    def commit(self, batch: Batch) -> None:
        with self._lock:
            self._finish()
            self._check_conditions(batch)
            events = _by_key(batch.events, _SOURCE_AND_ID)
            if len(events) < len(batch.events) or not self._events.keys().isdisjoint(events):
                raise ConflictError("An event of this batch is already stored.")
            rows = self._rows_to_store(batch)
            self._write(partial(self._apply, batch, events, rows, len(self._log), self._last_kept))

    def _check_conditions(self, batch: Batch) -> None:
        latest = self._editions[-1].generation if self._editions else 0
        if batch.generation is not None and latest > batch.generation:
            raise ConflictError("An edition was registered since this batch was decided.")
        if self._kept and not self._kept.keys().isdisjoint(batch.none_kept_for):
            raise ConflictError("An earlier event is kept for a saga of this batch.")
        for kept in batch.routed:
            if kept.position not in self._kept.get(kept.saga, ()):
                raise ConflictError("Another writer routed an event of this batch.")
        if batch.removed:
            self._predecessors(_by_key(batch.removed))
        for id in batch.emptied:
            if _key(*id) not in self._events:
                raise ConflictError("Another writer deleted an event of this batch.")

    def _rows_to_store(self, batch: Batch) -> dict[str, Row]:
        """Those that it creates come first."""
        rows = _by_key(batch.created)
        if len(rows) < len(batch.created) or not self._rows.keys().isdisjoint(rows):
            raise ConflictError("Another writer created an instance of this batch.")
        if batch.changed:
            rows |= (changed := _by_key(batch.changed))
            for (key, row), old in zip(changed.items(), self._predecessors(changed), strict=True):
                if row.owner != old.owner or row.repeatable != old.repeatable:
                    rows[key] = replace(row, owner=old.owner, repeatable=old.repeatable)
        if batch.worked:
            rows |= (worked := _by_key(batch.worked))
            if set(map(_OWNER, self._predecessors(worked))) != {batch.worker or ""}:
                raise ConflictError("An instance of this batch is not claimed by its worker.")
        return rows

    def _predecessors(self, rows: dict[str, Row]) -> list[Row]:
        """The stored rows that these follow."""
        found = []
        for key, row in rows.items():
            old = self._rows.get(key)
            if old is None or old.revision + 1 != row.revision or old.born != row.born:
                raise ConflictError("Another writer changed an instance of this batch.")
            found.append(old)
        return found

    def _apply(
        self,
        batch: Batch,
        events: dict[str, Event],
        rows: dict[str, Row],
        last_logged: int,
        last_kept: int,
    ) -> None:
        if events:
            self._append_events(events, last_logged)
        self._put(rows)
        self._keys.add(islice(rows, len(batch.created)))
        self._new_entries += batch.entries
        for row in batch.removed:
            self._remove(_key(row.saga, row.id))
        if batch.kept or batch.routed:
            self._update_kept(batch, last_kept)
        if batch.emptied:
            self._empty_events({*batch.emptied})
        self._changes += 1

    def _append_events(self, events: dict[str, Event], last_logged: int) -> None:
        self._events |= events
        self._log[last_logged:] = events
        for position, event in enumerate(events.values(), last_logged + 1):
            if event.correlation:
                positions = self._correlated.setdefault(event.correlation, [])
                if not positions or positions[-1] < position:
                    positions.append(position)

    def _file_entries(self) -> None:
        """Call before any use of `_journals`. An entry that was added twice is filed once."""
        for entry in self._new_entries:
            journal = self._journals.setdefault(_key(entry.saga, entry.id), {})
            journal.setdefault(entry.position, entry)
        self._new_entries = []

    def _update_kept(self, batch: Batch, last_kept: int) -> None:
        for position, kept in enumerate(batch.kept, last_kept + 1):
            self._kept.setdefault(kept.saga, {})[position] = replace(kept, position=position)
            self._kept_for.setdefault(kept.event.key, {})[position] = kept.saga
        self._last_kept = last_kept + len(batch.kept)
        for kept in batch.routed:
            _discard_nested(self._kept, kept.saga, kept.position)
            _discard_nested(self._kept_for, kept.event.key, kept.position)

    def _empty_events(self, ids: set[Key]) -> None:
        for key in starmap(_key, ids):
            self._events[key] = _emptied(self._events[key])
        for entry, event in self._entries_naming(ids):
            journal = self._journals[_key(entry.saga, entry.id)]
            journal[entry.position] = replace(entry, event=_emptied(event))
        self._unlist_empty_events()

    def _put(self, rows: dict[str, Row]) -> None:
        self._rows |= rows
        self._timers.update(rows)
        self._queues.update(rows)
        claimed = list(compress(rows, map(_OWNER, rows.values())))
        self._queues.discard([key for key in claimed if rows[key].owner in self._workers])
        self._claimed.difference_update(rows)
        self._claimed.update(claimed)

    def _remove(self, key: str) -> None:
        self._keys.discard(key)
        self._timers.discard([key])
        self._queues.discard([key])
        self._claimed.discard(key)
        self._file_entries()
        self._journals.pop(key, None)
        self._rows.pop(key, None)

    def load(self, keys: Sequence[Key], max_bytes: int | None = None) -> list[Row]:
        with self._lock:
            self._finish()
            return take_rows(self._find(keys), max_bytes)

    def _find(self, keys: Iterable[Key]) -> list[Row]:
        return [self._rows[key] for key in starmap(_key, keys) if key in self._rows]

    def reserve(self, keys: Sequence[Key]) -> list[Row]:
        with self._lock:
            self._finish()
            reserved = {
                _key(row.saga, row.id): replace(row, revision=row.revision + 1)
                for row in self._find(keys)
            }
            self._rows.update(reserved)
            return list(reserved.values())

    def locked(self, keys: Sequence[Key], *, again: bool = False) -> set[Key]:
        return set()

    def journal(self, spans: Sequence[Span]) -> list[list[Entry]]:
        with self._lock:
            self._finish()
            self._file_entries()
            return [self._entries(span) for span in spans]

    def _entries(self, span: Span) -> list[Entry]:
        journal = self._journals.get(_key(span.saga, span.id))
        if not journal:
            return []
        positions = range(max(span.first, 0), min(span.last, next(reversed(journal))) + 1)
        found = map(journal.get, positions)
        return [entry for entry in found if entry and entry.born == span.born]

    def references(self, events: Collection[Key]) -> list[tuple[Key, Key]]:
        with self._lock:
            self._finish()
            found = self._entries_naming({*events})
            return [(event.key, (entry.saga, entry.id)) for entry, event in found]

    def _entries_naming(self, ids: set[Key]) -> list[tuple[Entry, Event]]:
        self._file_entries()
        return [
            (entry, entry.event)
            for journal in self._journals.values()
            for entry in journal.values()
            if entry.event and entry.event.key in ids
        ]

    # The event log

    def seen(self, ids: Sequence[Key]) -> set[Key]:
        with self._lock:
            self._finish()
            return {id for id in ids if _key(*id) in self._events}

    def log(
        self, after: int, limit: int, correlation: str | None = None
    ) -> list[tuple[int, Event]]:
        with self._lock:
            self._finish()
            positions: Sequence[int] = range(1, len(self._log) + 1)
            if correlation is not None:
                positions = self._correlated.get(correlation, [])
            page: list[tuple[int, Event]] = []
            for position in positions[bisect_right(positions, after) :]:
                if len(page) == limit:
                    break
                if key := self._log[position - 1]:
                    page.append((position, self._events[key]))
            return page

    def kept(self, saga: str, limit: int, after: int = 0, skip: Collection[int] = ()) -> list[Kept]:
        with self._lock:
            self._finish()
            every = self._kept.get(saga, {}).values()
            wanted = (it for it in every if it.position > after and it.position not in skip)
            return list(islice(wanted, limit))

    def kept_for(self, id: Key) -> set[str]:
        with self._lock:
            self._finish()
            return set(self._kept_for.get(id, {}).values())

    def count_kept(self) -> dict[str, int]:
        with self._lock:
            self._finish()
            return {saga: len(kept) for saga, kept in self._kept.items()}

    # Claims

    def join(self) -> str:
        worker = uuid4().hex
        self._workers.add(worker)
        return worker

    def leave(self, worker: str) -> None:
        def remove_worker() -> None:
            self._workers.discard(worker)
            self._put(self._claimed_by(worker))
            self._changes += 1

        with self._lock:
            self._finish()
            self._write(remove_worker)

    def holds(self, worker: str) -> bool:
        return worker in self._workers

    def live_workers(self) -> set[str]:
        return self._workers.copy()

    def poll(self, worker: str, scope: Scope, quotas: Sequence[Quota]) -> Work:
        with self._lock:
            self._finish()
            claims = self._claim(worker, scope, quotas) if quotas and self.holds(worker) else []
            queues = {}
            for group in self._queues.groups():
                if group[0] in scope:
                    for ready in self._queues.first(group, scope[group[0]], 1, inf).values():
                        queues[Queue(*group)] = ready
            due = None
            for saga, edition in scope.items():
                for time in self._timers.first(saga, edition, 1, inf).values():
                    due = time if due is None else min(due, time)
            kept: tuple[str, ...] = ()
            if self._kept:
                kept = tuple(sorted(self._kept.keys() & {ANY_SAGA, *scope}))
            return Work(claims, queues, due, kept)

    def _claim(self, worker: str, scope: Scope, quotas: Sequence[Quota]) -> list[Claim]:
        claims = []
        rows = {}
        for queue, limit, until, asked_repeatable in quotas:
            if queue.saga not in scope:
                continue
            for key, ready in self._queues.first(queue, scope[queue.saga], limit, until).items():
                row = self._rows[key]
                orphaned = row.owner is not None
                repeatable = asked_repeatable or (orphaned and row.repeatable)
                rows[key] = replace(row, owner=worker, repeatable=repeatable)
                claims.append(
                    Claim(row.saga, row.id, row.born, row.revision, ready, orphaned, repeatable)
                )
        if rows:
            self._write(partial(self._put_claimed, rows))
        claims.sort(key=_READY)
        return claims

    def _put_claimed(self, rows: dict[str, Row]) -> None:
        self._rows |= rows
        self._claimed.update(rows)
        self._queues.discard(rows)

    def release(self, worker: str, keep: Collection[Key]) -> None:
        with self._lock:
            self._finish()
            released = {
                key: replace(row, owner=None, repeatable=False)
                for key, row in self._claimed_by(worker).items()
                if row.key not in keep
            }
            self._changes += 1
            self._write(partial(self._put, released))

    def _claimed_by(self, worker: str) -> dict[str, Row]:
        return {key: row for key in self._claimed if (row := self._rows[key]).owner == worker}

    def due(self, scope: Scope, until: int, limit: int) -> list[tuple[str, str, int]]:
        with self._lock:
            self._finish()
            found = [
                (saga, self._rows[key].id, due)
                for saga, edition in scope.items()
                for key, due in self._timers.first(saga, edition, limit, until).items()
            ]
            return sorted(found, key=itemgetter(2))[:limit]

    def changes(self) -> int:
        return self._changes

    # Listings

    def select(self, query: Query, limit: int, after: Key | None = None) -> list[Row]:
        with self._lock:
            self._finish()
            return list(islice(self._matching(query, self._keys_in_range(query, after)), limit))

    def _keys_in_range(self, query: Query, after: Key | None) -> Iterator[str]:
        """In order. If the query names a saga, they are only those with its saga and prefix."""
        prefix = "" if query.saga is None else _key(query.saga, query.id_prefix or "")
        least = max(prefix, _key(*after) + "\0") if after else prefix
        return takewhile(lambda key: key.startswith(prefix), self._keys.starting_at(least))

    def count(self, query: Query, most: int | None = None) -> int:
        with self._lock:
            self._finish()
            keys: Iterable[str] = self._rows
            if query.due_by is not None:
                keys = self._timers.keys()
            elif query.ready_by is not None:
                keys = self._queues.keys() | self._claimed
            return sum(1 for _ in islice(self._matching(query, keys), most))

    def _matching(self, query: Query, keys: Iterable[str]) -> Iterator[Row]:
        return filter(query.matches, map(self._rows.__getitem__, keys))

    def page(self, query: Query, order: Order, limit: int, after: Place | None = None) -> list[Row]:
        follows, first = (lt, nlargest) if order.backwards else (gt, nsmallest)
        with self._lock:
            self._finish()
            rows = self._matching(query, self._rows)
            later = (row for row in rows if after is None or follows(order.place_of(row), after))
            return first(limit, later, key=order.place_of)

    def count_troubles(self) -> dict[tuple[str, str], Count]:
        with self._lock:
            self._finish()
            rows = self._rows.values()
            return _counts(((it.saga, it.trouble), it.stalled_since) for it in rows if it.trouble)

    def count_ready(self, until: int) -> dict[Queue, Count]:
        with self._lock:
            self._finish()
            return _counts(
                (Queue(row.saga, row.queue, row.delayed), row.ready)
                for row in self._rows.values()
                if row.ready is not None and (row.ready <= until or not row.delayed)
            )

    def count_held(self) -> dict[tuple[str, str], int]:
        with self._lock:
            self._finish()
            held = Counter[tuple[str, str]]()
            for row in filter(attrgetter("held"), self._rows.values()):
                is_unstarted = row.status == PARKED and row.state is None
                held[row.saga, EARLY if is_unstarted else row.status] += row.held
            return dict(held)

    def groups(self) -> list[Group]:
        with self._lock:
            self._finish()
            found = set(map(attrgetter(*Group._fields), self._rows.values()))
            return sorted(map(Group._make, found))

    # Editions

    def editions(self) -> list[Edition]:
        with self._lock:
            return list(self._editions)

    def register(self, edition: Edition) -> None:
        with self._lock:
            if edition.generation in map(_GENERATION, self._editions):
                raise ConflictError("Another writer registered an edition first.")
            insort(self._editions, edition, key=_GENERATION)

    # Upkeep

    def prune(
        self, before: int, forget_before: int | None, early_before: Mapping[str, int] | None = None
    ) -> int:
        forget = -inf if forget_before is None else forget_before

        def prune_all() -> int:
            self._file_entries()
            pruned = self._prune_rows(before, forget, early_before or {})
            self._prune_events(before, forget)
            return pruned

        with self._lock:
            self._finish()
            return self._write(prune_all)

    def _prune_rows(self, before: int, forget: float, early_before: Mapping[str, int]) -> int:
        pruned = 0
        for key, row in list(self._rows.items()):
            if row.ready is not None or row.changed > before:
                continue
            if (
                row.status == GONE
                or (row.status == EARLY and row.changed <= early_before.get(row.saga, before))
                or (row.status in ENDED and row.changed <= forget)
            ):
                self._remove(key)
                pruned += 1
            elif row.status in ENDED and key in self._journals:
                self._rows[key] = replace(row, state=None, held=0)
                del self._journals[key]
                pruned += 1
        return pruned

    def _prune_events(self, before: int, forget: float) -> None:
        needed = set(self._kept_for)
        for journal in self._journals.values():
            needed.update([entry.event.key for entry in journal.values() if entry.event])
        for key, event in list(self._events.items()):
            if event.arrived > before or event.key in needed:
                continue
            if event.arrived <= forget:
                del self._events[key]
            else:
                self._events[key] = _emptied(event)
        self._unlist_empty_events()

    def _unlist_empty_events(self) -> None:
        self._log = [
            key if key in self._events and self._events[key].body else None for key in self._log
        ]
        self._correlated = {
            correlation: positions
            for correlation, positions in self._correlated.items()
            if any(self._log[position - 1] for position in positions)
        }

    def scrub(self) -> None:
        with self._lock:
            self._finish()
            self._queues.rebuild()
            self._timers.rebuild()

    def close(self) -> None:
        pass


def _key(first: str, second: str) -> str:
    return f"{first}\0{second}"


def _by_key(items: Sequence[T], parts: Callable[[T], Key] = _SAGA_AND_ID) -> dict[str, T]:
    return dict(zip(map("\0".join, map(parts, items)), items, strict=True))


def _emptied(event: Event) -> Event:
    return replace(event, body="", correlation=None, causation=None, headers=None)


def _discard_nested(outer: dict[K, dict[int, T]], key: K, position: int) -> None:
    """An inner dict that this leaves empty is discarded too."""
    inner = outer.get(key, {})
    inner.pop(position, None)
    if not inner:
        outer.pop(key, None)


def _counts(times: Iterable[tuple[T, int]]) -> dict[T, Count]:
    counts: dict[T, Count] = {}
    for group, time in times:
        rows, earliest = counts.get(group, (0, time))
        counts[group] = Count(rows + 1, min(earliest, time))
    return counts
