"""A worker's firing of timers. Those of the next minute wait on a wheel, and the rest in the store.

A timer needs no claim. If an event or another worker races it, the loser is decided again.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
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
from .unit_of_work import BATCH, UnitOfWork
from .wheel import TimerWheel

_NEAR = 60 * 10**6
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
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._wheel = TimerWheel[Key](repository.now())
        self._postponed: dict[Key, float] = {}
        self._stuck_until = 0.0
        self._batch = BATCH
        """How many timers are likely to fit in one commit."""

    def next_due(self, earliest: int | None) -> int | None:
        """When to call `fire`, given the earliest timer in the store."""
        if earliest is None or (stuck_for := self._stuck_until - monotonic()) <= 0:
            return earliest
        again = self._repository.now() + int(stuck_for * 10**6)
        return min(again, self._wheel.earliest() or again)

    def fire(
        self, earliest: int, scope: Scope, until: int, limit: int, skip: Collection[Key]
    ) -> int:
        """Fire up to `limit` timers due by `until`. Gives the number of instances looked at."""
        wheel = self._wheel
        wheel.advance(earliest - 1)  # Those have been cancelled, or fired by another worker.
        first = wheel.earliest()
        if first is None or earliest < first:
            self._refill(scope, until + _NEAR, skip)
        due = wheel.advance(until, min(limit, self._batch))
        keys = [key for key in due if key[0] in scope and key not in skip]
        done: list[Key] = []
        if keys:
            work = partial(self._work, until)
            self._repository.transact_all(
                keys, work, done, on_failure=self._on_failure, wait=False, whole=False
            )
            grown = min(self._batch + self._batch // 8 + 1, BATCH)
            self._batch = grown if len(done) == len(keys) else len(done)
        # If none could be fired, the earliest is one that must be passed over for now.
        self._stuck_until = 0 if keys else monotonic() + _PAUSE / 5
        return len(done)

    def _refill(self, scope: Scope, until: int, skip: Collection[Key]) -> None:
        now = monotonic()
        self._postponed = {key: end for key, end in self._postponed.items() if end > now}
        limit = BATCH + len(self._postponed) + len(skip)
        for saga, id, due in self._repository.store.due(scope, until, limit):
            if (saga, id) not in self._postponed and (saga, id) not in skip:
                self._wheel.arm((saga, id), due)

    def _work(self, until: int, unit: UnitOfWork, keys: Sequence[Key]) -> list[Key]:
        unit.load(keys, fresh=True)
        instances = [loaded for key in keys if (loaded := unit.loaded[key]).row]
        # Most reactions to a timer look at the event that began the instance.
        unit.read_ahead(
            [
                (loaded, 1, 1)
                for loaded in instances
                if loaded.saga.has_memory and loaded.instance.state is UNREAD
            ]
        )
        due = TimerDue(until)
        for loaded in instances:
            unit.apply(loaded, due, unit.now)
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
