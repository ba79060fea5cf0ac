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
from .engine import Disposition, Process
from .journal import Doc
from .messages import Message
from .observe import Kind, Observation, Observer, announce
from .working_copy import AT_ONCE

T = TypeVar("T")
R = TypeVar("R")
Deliveries: TypeAlias = list[tuple[Route, Disposition]] | None
"""What became of an event, or None if it is a duplicate."""

Written: TypeAlias = list[tuple[Key, Process, Row]]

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
        self.on_commit: Callable[[Written], None] = lambda _: None
        """Told of each commit, while the working copies still have their old rows."""
        self.turn = -AT_ONCE
        """The time, or just after it, at which work last became ready here. Keeps that in order."""
        self.loop: AbstractEventLoop | None = None
        """The user's event loop, on which async handlers run if there is one."""
        self.closed = False
        self._pid = os.getpid()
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
                    for process in unit.processes.values():
                        process.stale = True
                    if isinstance(error, RewoundError):
                        self._young, self._old = {}, {}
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

    def cached(self, key: Key) -> Process | None:
        return self._young.get(key) or self._old.get(key)

    def adopt(self, row: Row) -> Process:
        """The working copy of a row that was just read."""
        key = row.key
        old = self.cached(key)
        if old and old.row and not old.stale and replace(old.row, owner=row.owner) == row:
            old.owner = row.owner
            return old
        process = self.process(key, row, 0)
        if old:
            process.inherit(old)
        self.keep(key, process, len(row.state or ""))
        return process

    def process(self, key: Key, row: Row | None, now: int) -> Process:
        program, observed = self.catalog.programs[key[0]], self.observer is not None
        return Process(program, key, row, self.store.journal, now, observed)

    def keep(self, key: Key, process: Process, size: int) -> None:
        self._young[key] = process
        self._weight += size + _BYTES_PER_WRITE
        if self._weight > _GENERATION_BYTES:
            # A few with long histories stay, as reading those again would cost the most.
            long = [
                it
                for it in self._old.items()
                if it[1].ledger.heard > 1000 and it[0] not in self._young
            ]
            self._young, self._old, self._weight = {}, dict(long[-64:]) | self._young, 0

    def evict(self, key: Key, process: Process) -> None:
        process.forget_state()  # Its trail refers back to it, which would keep it from being freed.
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
        self._logged: set[Key] = set()

    def load(self, keys: Iterable[Key], *, fresh: bool = False, new: bool = False) -> None:
        """Fill `processes`. One that is not stored has no `row`. `new` keys are ones we made up."""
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
        desk, seen, processes = self._desk, self._logged, self.processes
        # An id that we made is not looked up, unless a conflict says that something is amiss.
        if ids := [it.event.key for it in messages if it.identified or self._retrying]:
            seen |= desk.store.seen(ids)
        routed: list[list[Route] | None] = []
        for message in messages:
            id = message.event.key
            routed.append(None if id in seen else desk.catalog.routes(message))
            seen.add(id)
        self.load([it.key for routes in routed if routes for it in routes])
        results: list[Deliveries] = []
        for message, routes in zip(messages, routed, strict=True):
            if desk.observer:
                self._note("duplicate" if routes is None else "published", message)
            if routes is None:
                results.append(None)
                continue
            self.batch.events.append(message.event)
            now = message.event.arrived
            results.append([(it, processes[it.key].deliver(it, message, now)) for it in routes])
        self.inputs += len(messages)
        return results

    def _note(self, kind: Kind, message: Message) -> None:
        at = to_moment(message.event.arrived)
        self.notes.append(Observation(kind, at, None, None, message.name, message.metadata))

    def commit(self) -> None:
        desk, batch, now = self._desk, self.batch, self.now
        desk.turn = max(desk.turn, now)
        written: Written = []
        for key, process in self.processes.items():
            if process.notes:
                self.notes += process.notes
                process.notes = None
            if not process.dirty:
                if process.ledger.is_done():
                    desk.evict(key, process)
                continue
            spent = process.is_spent()
            if spent and process.ledger.audited:
                process.write(Doc("ended", now))
            row = process.to_row(now, desk.turn + len(written))
            written.append((key, process, row))
            if spent and not process.ledger.audited:
                batch.removed += [row] if process.row else []
                continue
            if key in self.claimed:
                batch.worked.append(row)
            else:
                (batch.changed if process.row else batch.created).append(row)
            batch.entries += process.journal.fresh or ()
        if written or batch.events:
            batch.durable = batch.durable or bool(batch.events or batch.entries)
            desk.store.commit(batch)
        desk.inputs += self.inputs
        desk.turn += len(written)
        desk.on_commit(written)
        for key, process, row in written:
            if process.ledger.is_done():
                desk.evict(key, process)
            else:
                desk.keep(key, process, process.journal.weight)
            process.committed(row)
