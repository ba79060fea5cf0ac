"""A runner's dealings with its store as a worker: claims, timers, intents and outcomes.

An instance is claimed for as long as one of its calls is queued, running or unrecorded. So its
commands leave in order, and an outcome is only stored while the claim still holds.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cached_property
from threading import Condition
from typing import Protocol

from ..model.errors import StoreError
from ..model.moments import FOREVER, require_zone, to_micros
from ..stores.interface import Key, RewoundError, Row, Scope, Work
from .calls import UNSTARTED, Call, Outcome, is_current, next_call, record
from .desk import Desk, Unit
from .engine import Process
from .wheel import TimerWheel

BATCH = 1000
_NEAR = 60 * 10**6
"""Timers due within this many microseconds wait on the wheel, and the others in the store."""
_WHEEL_SIZE = 10 * BATCH


class Serving(Protocol):
    def ring(self) -> None:
        """A commit here has made new work."""

    def stop(self) -> None: ...


class Dispatcher:
    def __init__(self, desk: Desk, reviews: bool) -> None:
        self.desk, self._store = desk, desk.store
        self.reviews = reviews
        self._shifts: tuple[Serving, ...] = ()
        self._roster = Condition()
        self.stirs = 0
        self._holds: dict[int, list[int]] = {}
        self._unsaved: list[Outcome] = []
        """Outcomes that the store could not take yet."""
        self._wheel = TimerWheel[Key](desk.now())
        self._near = 0
        self._worker: str | None = None
        self._held: set[Key] = set()
        """The instances for which `_worker` has a call out."""
        self._sure_at: int | None = 0
        """The count of rewinds at which `_held` was last known to be all of the claims."""
        desk.on_news = self._on_news

    @cached_property
    def scope(self) -> Scope:
        programs = self.desk.catalog.programs
        return Scope({name: program.edition for name, program in programs.items()}, self.reviews)

    @contextmanager
    def holding_timers(self) -> Iterator[Callable[[datetime], None]]:
        hold = [-FOREVER]

        def allow(moment: datetime) -> None:
            hold[0] = to_micros(require_zone(moment, "The moment up to which timers may fire"))
            self.stir()

        self._holds[id(hold)] = hold
        try:
            yield allow
        finally:
            del self._holds[id(hold)]
            self.stir()

    def horizon(self) -> int:
        """The time up to which timers may fire."""
        return min(list(self._holds.values()))[0] if self._holds else FOREVER

    def sign_on(self, shift: Serving) -> list[Outcome]:
        """Gives the outcomes that earlier shifts could not store, for this one to take over."""
        with self._roster:
            self.desk.check_open()
            unsaved, self._unsaved, self._shifts = self._unsaved, [], (*self._shifts, shift)
        return unsaved

    def sign_off(self, shift: Serving, unsaved: list[Outcome]) -> None:
        with self._roster:
            self._shifts = tuple([it for it in self._shifts if it is not shift])
            self._unsaved += unsaved
            self._roster.notify_all()

    def _on_news(self, moved: list[Row]) -> None:
        wheel, near = self._wheel, self._near
        for row in moved if wheel else [it for it in moved if (it.due or FOREVER) <= near]:
            if row.due is not None and row.due <= near and len(wheel) < _WHEEL_SIZE:
                wheel.arm(row.key, row.due)
            else:
                wheel.cancel(row.key)
        self.stir()

    def stir(self) -> None:
        self.stirs += 1
        for shift in self._shifts:
            shift.ring()

    def claim(self, limit: int) -> tuple[list[Call], Work]:
        """Calls for up to `limit` instances that are ready, and the store's outlook after that."""
        desk = self.desk
        with desk.lock:
            if self._worker is None or not self._store.holds(self._worker):
                self._worker, self._held = self._store.join(), set()
            worker = self._worker
            # A rewind may bring back claims that were given up. And a poll that was cut short may
            # have taken rows that we never saw.
            if self._sure_at != desk.rewinds:
                self._store.release(worker, self._held)
            rewinds, self._sure_at = desk.rewinds, None
            try:
                work = self._store.poll(worker, self.scope, desk.now(), limit)
            except RewoundError:
                desk.rewind()
                return self.claim(limit)
            # A rewind may also have lost the claim of a call that is out. It gets no second one.
            keys = [it.key for it in desk.adopt(work.rows) if it.key not in self._held]
            calls = self._advance(worker, dict.fromkeys(keys), True, set(work.orphans))
            self._sure_at = rewinds
        return calls, work

    def settle(self, outcomes: list[Outcome], keep: bool, calls: list[Call]) -> None:
        """Store outcomes, taking them off the list. With `keep`, claims go on to more `calls`."""
        while outcomes:
            worker = outcomes[0].call.worker
            own = {it.call.key: it for it in outcomes if it.call.worker == worker}
            with self.desk.lock:
                calls += self._advance(worker, own, keep and self._store.holds(worker))
            outcomes[:] = [it for it in outcomes if it.call.worker != worker]

    def _advance(
        self,
        worker: str,
        outcomes: Mapping[Key, Outcome | None],
        keep: bool,
        orphans: Container[Key] = (),
    ) -> list[Call]:
        """Take in each instance's outcome, if it has one. Then give its next call, or free it."""

        def work(unit: Unit, keys: Sequence[Key]) -> list[Call]:
            claimed, now, replies, calls = self._claimed(unit, worker, keys), unit.now, [], []
            for key, process in claimed.items():
                if key in orphans and process.ledger.unsent:
                    process.ledger.deaths += 1
                    process.dirty = True
                elif (outcome := outcomes[key]) and is_current(process, outcome.call):
                    process.dirty = True
                    record(process, outcome, now)
                    if outcome.call.handler.once:
                        unit.batch.durable = True
                    for reply in outcome.replies:
                        if reply.logged:
                            replies.append(reply)
                        else:
                            unit.inputs += 1
            if replies:
                unit.publish(replies)
            for key, process in claimed.items():
                if process.ledger.waiting:
                    process.resume(now)
                goes_on = keep and not ((outcome := outcomes[key]) and outcome.ending is UNSTARTED)
                if goes_on and (call := next_call(process, now, self.reviews)):
                    call.worker = worker
                    calls.append(call)
                else:
                    process.owner, process.dirty = None, True
            return calls

        calls: list[Call] = []
        if outcomes:
            self.desk.transact_all(list(outcomes), work, calls)
        if worker == self._worker:
            self._held.difference_update(outcomes)
            self._held.update([call.key for call in calls])
        return calls

    def _claimed(self, unit: Unit, worker: str, keys: Sequence[Key]) -> dict[Key, Process]:
        """Those that are still this worker's, with their next commands in memory."""
        unit.load(keys)
        claimed = {key: it for key, it in unit.processes.items() if it.owner == worker}
        unit.batch.worker, unit.claimed = worker, claimed
        if cold := [(it, it.ledger.outbox, 4) for it in claimed.values() if it.is_cold()]:
            unit.read_ahead(cold)
        return claimed

    def unsent(self) -> int:
        """Roughly how many commands the claimed instances have."""
        with self.desk.lock:
            return sum(it.ledger.unsent for key in self._held if (it := self.desk.cache[key]))

    def mark(self, call: Call) -> bool:
        """Store the intent to make a marked call. False if it is off."""

        def work(unit: Unit) -> bool:
            process = self._claimed(unit, call.worker, [call.key]).get(call.key)
            if process is None or not is_current(process, call):
                return False
            process.ledger.calling = unit.batch.durable = call.handler.once
            process.ledger.watched, process.dirty = not call.handler.once, True
            return True

        return self.desk.transact(work)

    def fire(self, outlook: Work, limit: int) -> int:
        """Fire up to `limit` timers, and give the number of instances that were looked at."""
        with self.desk.lock:
            now, wheel = min(self.desk.now(), self.horizon()), self._wheel
            self._near = now + _NEAR
            if outlook.due is not None and outlook.due <= self._near:
                earliest = wheel.earliest()
                if earliest is None or outlook.due < earliest:
                    for saga, id, due in self._store.due(self.scope, self._near, BATCH):
                        wheel.arm((saga, id), due)
            keys = wheel.advance(now, limit) if wheel else []

        def work(unit: Unit, keys: Sequence[Key]) -> list[None]:
            unit.load(keys, fresh=True)
            processes = [unit.processes[key] for key in keys]
            unit.read_ahead((it, 1, 1) for it in processes if it.will_look_back())
            unit.inputs += sum(process.tick(unit.now, now) for process in processes)
            return []

        if keys:
            self.desk.transact_all(keys, work, [])
            self.stir()
        return len(keys)

    def close(self) -> None:
        """End every shift, store what they could not, and give up all claims."""
        with self._roster:
            while self._shifts:
                for shift in self._shifts:
                    shift.stop()
                self._roster.wait()
            self.desk.closed = True
        self.settle(self._unsaved, False, [])
        if self._worker:
            with suppress(StoreError):  # Then its claims lapse as a dead worker's do.
                self._store.leave(self._worker)
            self._worker = None
