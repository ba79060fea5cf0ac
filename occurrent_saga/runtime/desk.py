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

from ..model.errors import ConflictError, SagaError
from ..model.moments import to_micros, to_moment
from ..stores.interface import Batch, Key, RewoundError, Row, Store
from .cache import Cache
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


class Desk:
    def __init__(
        self, catalog: Catalog, store: Store, clock: Clock, observer: Observer | None
    ) -> None:
        self.catalog, self.store, self.clock, self.observer = catalog, store, clock, observer
        self.lock, self.cache = RLock(), Cache()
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
        self.cache, self.rewinds = Cache(), self.rewinds + 1
        self.on_news([])

    def adopt(self, rows: list[Row]) -> list[Process]:
        """The working copies of rows that were just read."""
        processes, new, size = [], [], 0
        for row in rows:
            process = old = self.cache[row.saga, row.id]
            if process and process.is_copy_of(row):
                process.owner = row.owner
            else:
                new.append(process := self.process(row.key, row, 0))
                size += len(row.state or "")
                if old:
                    process.inherit(old)
            processes.append(process)
        self.cache.keep(new, size)
        return processes

    def process(self, key: Key, row: Row | None, now: int) -> Process:
        program, observed = self.catalog.programs[key[0]], self.observer is not None
        return Process(program, key, row, self._read, now, observed)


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
        desk, processes, missing = self._desk, self.processes, {}
        for key in keys:
            if key not in processes:
                process = desk.cache[key]
                if process is None or process.stale or fresh:
                    missing[key] = True
                else:
                    processes[key] = process
        if missing:
            if self._retrying or not new:
                processes |= {it.key: it for it in desk.adopt(desk.store.load(list(missing)))}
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
            desk.cache.keep(written, sum(map(Process.committed, written, rows)))
        desk.inputs, desk.turn = desk.inputs + self.inputs, turn
        if moved or freed:
            desk.on_news(moved)
