"""Load, decide, commit: the one way in which a runner changes its store.

Nothing in the store is locked while deciding. A commit names the revisions that it was decided on;
if another writer came first it is refused whole, and decided again on what is stored now.
"""

import os
from asyncio import AbstractEventLoop
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import count
from random import random
from threading import RLock
from time import sleep
from typing import TypeAlias, TypeVar

from msgspec.structs import replace

from ..model.errors import ConflictError, SagaError
from ..model.moments import to_micros, to_moment
from ..stores.interface import Batch, Key, RewoundError, Row, Store
from .catalog import Catalog, Route
from .clock import Clock
from .engine import Process
from .journal import Doc, Read
from .messages import STARTED, Message
from .observe import Kind, Observation, Observer, announce
from .working_copy import AT_ONCE

T = TypeVar("T")
R = TypeVar("R")
Deliveries: TypeAlias = tuple[Route, ...] | None
"""What became of an event, or None if it is a duplicate."""

_GENERATION_BYTES = 12 * 2**20
_BYTES_PER_WRITE = 600


class Desk:
    def __init__(
        self, catalog: Catalog, store: Store, clock: Clock, observer: Observer | None
    ) -> None:
        self.catalog, self.store, self.clock, self.observer = catalog, store, clock, observer
        self.lock = RLock()
        self.inputs = 0
        """How many inputs have been committed here."""
        self.streak = 0
        """How many events in a row were new, and started an instance if they could."""
        self.trusted_streak: float = 100
        self.on_news: Callable[[list[Row]], None] = lambda _: None
        """Told of each commit that makes work ready, or changes the `due` of the given rows."""
        self.turn = -AT_ONCE
        """The time, or just after it, at which work last became ready here. Keeps that in order."""
        self.loop: AbstractEventLoop | None = None
        """The user's event loop, on which async handlers run if there is one."""
        self.closed, self.rewinds = False, 0
        self._pid = os.getpid()
        self._read: Read = lambda spans: store.journal(spans)
        # Recently used instances, in two generations: when the young one is full, the old one goes.
        self._young: dict[Key, Process] = {}
        self._old: dict[Key, Process] = {}
        self._weight = 0

    def now(self) -> int:
        return to_micros(self.clock.now())

    def check_open(self) -> None:
        if self.closed:
            raise SagaError("This runner is closed.")
        if self.is_inherited():
            raise SagaError("This runner was made before a fork. Make one in each process.")

    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    def transact(self, work: Callable[["Unit"], R], *, tries: int | None = None) -> R:
        """Run `work` and commit what it changed. It is run again for as long as that conflicts."""
        for attempt in count():
            with self.lock:
                unit = Unit(self, retrying=attempt > 0)
                try:
                    result = work(unit)
                    unit.commit()
                    break
                except BaseException as error:
                    self.streak = 0
                    for process in unit.processes.values():
                        process.stale = True
                    if isinstance(error, RewoundError):
                        self.rewind()
                    if not isinstance(error, ConflictError) or attempt + 1 == tries:
                        raise
            sleep(random() * min(attempt, 20) / 1000)
        if unit.notes:
            announce(unit.notes, self.observer)
        return result

    def transact_all(
        self, items: Sequence[T], work: Callable[["Unit", Sequence[T]], list[R]], into: list[R]
    ) -> None:
        """One commit for all items; or smaller ones, if other writers keep coming first."""
        try:
            into += self.transact(lambda unit: work(unit, items), tries=3 if items[1:] else None)
        except ConflictError:
            half = len(items) // 2
            self.transact_all(items[:half], work, into)
            self.transact_all(items[half:], work, into)

    def rewind(self) -> None:
        """The store may have lost its last commits."""
        self._young, self._old, self.rewinds = {}, {}, self.rewinds + 1
        self.on_news([])

    def cached(self, key: Key) -> Process | None:
        return self._young.get(key) or self._old.get(key)

    def adopt(self, row: Row) -> Process:
        """The working copy of a row that was just read."""
        key = row.saga, row.id
        old = self.cached(key)
        if old and old.row and not old.stale and replace(old.row, owner=row.owner) == row:
            old.owner = row.owner
            return old
        process = self.process(key, row, 0)
        if old:
            process.inherit(old)
        if process.ledger.is_done():
            self._evict(key)
        else:
            self._young[key] = process
            self._grow(len(row.state or "") + _BYTES_PER_WRITE)
        return process

    def process(self, key: Key, row: Row | None, now: int) -> Process:
        program, observed = self.catalog.programs[key[0]], self.observer is not None
        return Process(program, key, row, self._read, now, observed)

    def committed(self, processes: list[Process], rows: list[Row]) -> None:
        weight = _BYTES_PER_WRITE * len(rows)
        for process, row in zip(processes, rows, strict=True):
            weight += process.committed(row)
            if process.ledger.is_done():
                self._evict(process.key)
            else:
                self._young[process.key] = process
        self._grow(weight)

    def _grow(self, size: int) -> None:
        self._weight += size
        if self._weight > _GENERATION_BYTES:
            # A few with long histories stay, as reading those again would cost the most.
            long = [
                it
                for it in self._old.items()
                if it[1].ledger.heard > 1000 and it[0] not in self._young
            ]
            self._young, self._old, self._weight = {}, dict(long[-64:]) | self._young, 0

    def _evict(self, key: Key) -> None:
        self._young.pop(key, None)
        self._old.pop(key, None)


class Unit:
    """The instances and events of one commit."""

    def __init__(self, desk: Desk, retrying: bool) -> None:
        self._desk, self._retrying = desk, retrying
        self.now = desk.now()
        self.processes: dict[Key, Process] = {}
        self.notes: list[Observation] = []
        self.batch = Batch()
        self.claimed: Container[Key] = ()
        """Instances that are written as part of `batch.worker`'s claim on them."""
        self.inputs = 0

    def load(self, keys: Iterable[Key], *, fresh: bool = False, new: bool = False) -> None:
        """Fill `processes`. One that is not stored has no `row`. `new` keys are taken on trust."""
        desk, processes, missing = self._desk, self.processes, dict[Key, None]()
        for key in keys:
            if key not in processes:
                process = desk.cached(key)
                if process is None or process.stale or fresh:
                    missing[key] = None
                else:
                    processes[key] = process
        if missing:
            for row in () if new and not self._retrying else desk.store.load(list(missing)):
                processes[row.key] = desk.adopt(row)
            for key in missing:
                if key not in processes:
                    processes[key] = desk.process(key, None, self.now)

    def read_ahead(self, wanted: Iterable[tuple[Process, int, int]]) -> None:
        """Fetch parts of many journals, each as (instance, first, count), in one request."""
        if spans := {process: process.journal.span(*part) for process, *part in wanted}:
            pages = self._desk.store.journal(list(spans.values()))
            for process, page in zip(spans, pages, strict=True):
                process.journal.page = page

    def publish(self, messages: Sequence[Message]) -> list[Deliveries]:
        """The commit refuses an event or an instance that exists, so looking first is optional.

        It is skipped after a long streak in which each event was new and each start a first one.
        """
        desk, processes = self._desk, self.processes
        hopeful = desk.streak >= max(desk.trusted_streak, 4 * len(messages))
        routed = self._route(messages, hopeful)
        routes = [route for each in routed if each for route in each]
        self.load([it.key for it in routes if not (hopeful and it.opens)])
        if hopeful:
            self.load([it.key for it in routes if it.opens], new=True)
        desk.streak += len(messages)
        for message, each in zip(messages, routed, strict=True):
            if desk.observer:
                self._note("duplicate" if each is None else "published", message)
            if each is None:
                desk.streak = 0
                continue
            self.batch.events.append(event := message.event)
            for route in each:
                route.disposition = processes[route.key].deliver(route, message, event.arrived)
                if route.opens and route.disposition is not STARTED:
                    desk.streak = 0
        self.inputs += len(messages)
        return routed

    def _route(self, messages: Sequence[Message], hopeful: bool) -> list[Deliveries]:
        routes = self._desk.catalog.routes
        # An id that we made is not looked up, unless a conflict says that something is amiss.
        ids = [it.event.key for it in messages if it.identified or self._retrying]
        if not ids:
            return list(map(routes, messages))
        seen = set() if hopeful else self._desk.store.seen(ids)
        routed: list[Deliveries] = []
        for message in messages:
            routed.append(None if (id := message.event.key) in seen else routes(message))
            seen.add(id)
        return routed

    def _note(self, kind: Kind, message: Message) -> None:
        at = to_moment(message.event.arrived)
        self.notes.append(Observation(kind, at, None, None, message.name, message.metadata))

    def commit(self) -> None:
        desk, batch, now, worker = self._desk, self.batch, self.now, self.batch.worker
        turn, written, rows, moved, freed = max(desk.turn, now), [], [], [], False
        for process in self.processes.values():
            if process.notes:
                self.notes += process.notes
                process.notes = None
            if not process.dirty:
                continue
            spent, old = process.is_spent(), process.row
            if spent and process.ledger.audited:
                process.write(Doc("ended", now))
                spent = False
            row, turn = process.to_row(now, turn), turn + 1
            written.append(process)
            rows.append(row)
            if spent:
                batch.removed += [row] if old else []
                continue
            if worker and process.key in self.claimed:
                batch.worked.append(row)
            else:
                (batch.changed if old else batch.created).append(row)
            if process.journal.fresh:
                batch.entries += process.journal.fresh
            if row.due != (old and old.due):
                moved.append(row)
            elif row.ready is not None and not (worker and row.owner == worker):
                freed = True
        if written or batch.events:
            batch.durable = batch.durable or bool(batch.events or batch.entries)
            desk.store.commit(batch)
            desk.committed(written, rows)
        desk.inputs, desk.turn = desk.inputs + self.inputs, turn
        if moved or freed:
            desk.on_news(moved)
