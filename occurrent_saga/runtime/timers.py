"""A worker's firing of timers. Those of the next minute wait on a wheel, and the rest in the store.

A timer needs no claim. If an event or another worker races it, the loser is decided again.
Each saga has a wheel of its own, and they take turns, so that no saga waits for another's backlog.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from time import monotonic

from ..engine.faults import describe
from ..engine.inputs import TimerDue, Unstorable
from ..engine.journal import UNREAD
from ..model.errors import StoreError
from ..model.events import Key
from ..model.moments import FOREVER, require_zone, to_micros
from ..stores.interface import LockedError, RefusedError
from ..stores.values import Scope
from .repository import Repository
from .schedule import UNMEASURED, fitting_a_turn, sample_of
from .unit_of_work import BATCH, UnitOfWork
from .wheel import TimerWheel

_NEAR = 60 * 10**6
_MOST_AT_ONCE = 20
_PAUSE = 0.25
"""Seconds after which to try again a timer whose instance was locked."""


class TimerHolds:
    """The users' requests that a runner fire no timers for now."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._limits: dict[object, int] = {}

    @contextmanager
    def hold(self) -> Iterator[Callable[[datetime], None]]:
        token = object()

        def allow(moment: datetime) -> None:
            moment = require_zone(moment, "The moment up to which timers may fire")
            if token in self._limits:
                self._limits[token] = to_micros(moment)
                self._on_change()

        try:
            self._limits[token] = -FOREVER
            yield allow
        finally:
            self._limits.pop(token, None)
            self._on_change()

    def allowed_until(self) -> int:
        return min(list(self._limits.values()), default=FOREVER)


class Timers:
    def __init__(self, repository: Repository, scope: Scope) -> None:
        self._repository = repository
        self._scope = scope
        self._wheels: dict[str, TimerWheel[Key]] = {}
        self._postponed: dict[Key, float] = {}
        self._stuck_until = 0.0
        self._behind: set[str] = set()
        """The sagas that the last `fire` left with timers that were due."""
        self._batch = dict.fromkeys(scope, UNMEASURED)
        """How many of each saga's timers to fire in one turn, going by the last ones' size."""

    def next_due(self, earliest: int | None) -> int | None:
        """When to call `fire`, given the earliest timer in the store."""
        if earliest is None or (stuck_for := self._stuck_until - monotonic()) <= 0:
            return earliest
        again = self._repository.now() + int(stuck_for * 10**6)
        return min([again, *self._firsts().values()])

    def fire(
        self, earliest: int, until: Mapping[str, int], limit: int, skip: Collection[Key]
    ) -> int:
        """Fire up to `limit` timers, of the sagas in `until`, each up to its time there.

        `earliest` is the earliest timer in the store. Gives the number of instances looked at.
        """
        self._wheels = {saga: wheel for saga, wheel in self._wheels.items() if saga in until}
        for wheel in self._wheels.values():
            wheel.advance(earliest - 1)  # Those have been cancelled, or fired by another worker.
        latest = max(until.values(), default=-FOREVER)
        firsts = self._firsts()
        if not firsts or earliest < min(firsts.values()):
            self._refill(until.keys(), latest + _NEAR, skip)
        elif self._behind:  # Theirs is the earliest, which so tells nothing of others' new timers.
            self._refill(until.keys() - (self._behind & firsts.keys()), latest + _NEAR, skip)
        sagas = [saga for saga, first in self._firsts().items() if first <= until[saga]]
        done = 0
        for served, saga in enumerate(sagas):
            if share := -(-(limit - done) // (len(sagas) - served)):
                done += self._fire(saga, until[saga], share, skip)
        self._behind = {saga for saga, first in self._firsts().items() if first <= latest}
        # If none could be fired, the earliest is one that must be passed over for now.
        self._stuck_until = 0 if done else monotonic() + _PAUSE / 5
        return done

    def _firsts(self) -> dict[str, int]:
        """The earliest time on each saga's wheel, in order of time."""
        firsts = [
            (first, saga)
            for saga, wheel in self._wheels.items()
            if (first := wheel.earliest()) is not None
        ]
        return {saga: first for first, saga in sorted(firsts)}

    def _fire(self, saga: str, until: int, limit: int, skip: Collection[Key]) -> int:
        due = self._wheels[saga].advance(until, min(limit, self._batch[saga]))
        done: list[Key] = []
        if keys := [key for key in due if key not in skip]:
            work = partial(self._work, until)
            self._repository.transact_all(
                keys, work, done, on_failure=self._on_failure, wait=False, whole=False
            )
        return len(done)

    def _refill(self, sagas: Collection[str], until: int, skip: Collection[Key]) -> None:
        now = monotonic()
        self._postponed = {key: end for key, end in self._postponed.items() if end > now}
        limit = BATCH + len(self._postponed) + len(skip)
        while scope := {saga: self._scope[saga] for saga in sagas}:
            found = self._repository.store.due(scope, until, limit)
            for saga, id, due in found:
                if (saga, id) not in self._postponed and (saga, id) not in skip:
                    if saga not in self._wheels:
                        self._wheels[saga] = TimerWheel(self._repository.now())
                    self._wheels[saga].arm((saga, id), due)
            # The sagas that filled the page may hide the others' timers.
            sagas = scope.keys() - {saga for saga, _, _ in found} if len(found) == limit else ()

    def _work(self, until: int, unit: UnitOfWork, keys: Sequence[Key]) -> list[Key]:
        free = [key for key in keys if key not in unit.locked]
        unit.load(free, fresh=True)
        instances = [loaded for key in free if (loaded := unit.loaded[key]).row]
        # Most reactions to a timer look at the event that began the instance.
        unit.read_ahead(
            [
                (loaded, 1, 1)
                for loaded in instances
                if unit.sagas[loaded.saga].has_memory and loaded.instance.state is UNREAD
            ]
        )
        due = TimerDue(until)
        for loaded in instances:
            unit.apply(loaded, due, unit.now)
            # The more timers it has, the longer its row, so the more of them share one write.
            for _ in range(min(len(loaded.instance.progress.timers) // 100, _MOST_AT_ONCE)):
                unit.apply(loaded, due, unit.now)
        if sample := sample_of(instances):
            size = sum([len(it.row.state or "") + it.history_bytes for it in sample if it.row])
            self._batch[sample[0].saga] = fitting_a_turn(size, len(sample))
        return list(keys)

    def _on_failure(self, key: Key, error: StoreError) -> list[Key]:
        def park(unit: UnitOfWork) -> list[Key]:
            unit.load([key], fresh=True)
            unit.apply(unit.loaded[key], Unstorable("timer", describe(error, "")), unit.now)
            return [key]

        if isinstance(error, RefusedError):
            with suppress(LockedError, RefusedError):
                return self._repository.transact(park, wait=False)
        self._postponed[key] = monotonic() + _PAUSE
        return [key]
