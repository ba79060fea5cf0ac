"""Limits on calls that hold over all the workers of a store.

A permit is a row, which is claimed as any other is, and so is freed when its worker dies. A
`concurrency` of n is n rows, each held for the length of a call. A `Rate` of n is n rows, each of
which has the time of its last call as its `ready`, and can be claimed one period after that.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from attrs import define, frozen
from msgspec.structs import replace

from ..engine.registry import Registry
from ..model.events import Key
from ..model.handlers import Handler
from ..model.moments import CENTURY, FOREVER, MICROSECOND
from ..stores.interface import LockedError
from ..stores.values import LIMITS, PERMIT, Queue, Quota
from .repository import Repository
from .rows import bare_row
from .unit_of_work import UnitOfWork

_LONGEST_TRANSIT = 10**6
_TRANSITS_PER_PERIOD = 12
"""A call has reached its receiver when it returns. One that is slow to return is taken to have
done so in a twelfth of the period, or in a second if that is less."""
_RECREATE_AFTER = 60 * 10**6
"""Microseconds after which to replace the rows that a release with a lower limit has removed."""


@frozen(cache_hash=True)
class Limit:
    """One set of permits. `period` is in microseconds, and 0 for a limit on concurrency."""

    queue: Queue
    size: int
    period: int

    def key(self, number: int) -> Key:
        return LIMITS, f"{self.queue.name} {number}"

    def last_used_by(self, now: int) -> int:
        """The latest `ready` of a permit that may be used now."""
        return now - self.period if self.period else FOREVER

    def has(self, key: Key) -> bool:
        """False for a row that a release with a higher limit has left behind."""
        return int(key[1].rpartition(" ")[2]) < self.size


def _limits_of(name: str, handler: Handler) -> Iterator[Limit]:
    if handler.concurrency:
        yield Limit(Queue(LIMITS, f"concurrency {name}", False), handler.concurrency, 0)
    if rate := handler.rate:
        period = min(rate.per, CENTURY) // MICROSECOND
        yield Limit(Queue(LIMITS, f"rate {name}", True), rate.calls, period)


class Limits:
    """The limits of a runner's calls. Kinds of call that share a limit have one object for it."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._by_name = {
            found[0]: tuple(_limits_of(*found))
            for compiled in sorted(registry.compiled, key=lambda it: it.version)
            for kind in compiled.kinds
            if compiled.serves(kind) and (found := compiled.limit_of(kind))
        }
        self.all = [limit for limits in self._by_name.values() for limit in limits]

    def of(self, saga: str, kind: str) -> tuple[Limit, ...]:
        for compiled in self._registry.sagas[saga].versions.values() if self.all else ():
            if found := compiled.limit_of(kind):
                return self._by_name.get(found[0], ())
        return ()


@define(eq=False)
class Use:
    """When the call that has some permits began and ended. The thread that makes it sets these."""

    began: int | None = None
    ended: int | None = None


@define(eq=False)
class _Permit:
    limit: Limit
    ready: int
    use: Use | None = None

    def next_ready(self, now: int) -> int | None:
        """Its `ready` once it is given back. None while its call needs it."""
        use = self.use
        if use is None or (use.began is None and use.ended is not None):
            return self.ready
        period = self.limit.period
        if use.began is None or not period:
            return use.ended
        arrived = use.began + min(_LONGEST_TRANSIT, period // _TRANSITS_PER_PERIOD)
        if use.ended is not None:
            return min(arrived, use.ended)
        return arrived if arrived <= now else None


class Permits:
    """Those of one worker. For use by one thread."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._created_at = -FOREVER
        self.held: dict[Key, _Permit] = {}

    def claim(self, worker: str, wanted: Mapping[tuple[Limit, ...], int]) -> None:
        """Try for the permits of a number of calls under each set of limits."""
        now = self._repository.now()
        counts = {limit: count for limits, count in wanted.items() for limit in limits}
        quotas = [
            Quota(limit.queue, count, limit.last_used_by(now), False)
            for limit, count in counts.items()
        ]
        by_name = {limit.queue.name: limit for limit in counts}
        for claim in self._repository.store.poll(worker, {LIMITS: 0}, quotas).claims:
            key = claim.saga, claim.id
            limit = by_name[claim.id.rpartition(" ")[0]]
            # The worker that died with it may have begun a call at any time until now.
            is_spent = (claim.orphaned and limit.period) or not limit.has(key)
            self.held[key] = _Permit(limit, claim.ready, Use(now, now) if is_spent else None)

    def create(self, limits: Iterable[Limit]) -> None:
        """Add the rows that the store lacks."""

        def work(limit: Limit, unit: UnitOfWork) -> None:
            keys = [limit.key(number) for number in range(limit.size)]
            stored = {row.key for row in unit.store.load(keys)}
            for key in (key for key in keys if key not in stored):
                row = bare_row(key, unit.now, PERMIT)
                _, name, delayed = limit.queue
                unit.batch.created.append(replace(row, ready=-FOREVER, queue=name, delayed=delayed))

        now = self._repository.now()
        if now - self._created_at >= _RECREATE_AFTER:
            for limit in limits:
                self._repository.transact(partial(work, limit))
            self._created_at = now

    def spare(self, limits: Sequence[Limit]) -> int:
        """For how many more calls this worker has permits."""
        return min(len(self._spare(limit)) for limit in limits)

    def _spare(self, limit: Limit) -> list[_Permit]:
        return [it for it in self.held.values() if it.use is None and it.limit is limit]

    def assign(self, limits: Sequence[Limit], count: int) -> list[Use]:
        """Give spare permits to that many calls."""
        uses = [Use() for _ in range(count)]
        for limit in limits:
            for use, permit in zip(uses, self._spare(limit)[:count], strict=True):
                permit.use = use
        return uses

    def end_all(self) -> None:
        """After an interruption, once no call is running."""
        now = self._repository.now()
        for permit in self.held.values():
            if permit.use and permit.use.ended is None:
                permit.use.ended = now

    def give_back(self, worker: str, *, only_spare: bool = False) -> bool:
        """Those that no call needs any more. True if there were any."""
        now = self._repository.now()
        times = {
            key: permit.next_ready(now)
            for key, permit in self.held.items()
            if not (only_spare and permit.use)
        }
        free = {key: ready for key, ready in times.items() if ready is not None}

        def work(unit: UnitOfWork) -> None:
            unit.batch.worker = worker
            for row in unit.store.load(list(free)):
                if row.owner == worker:
                    rows = unit.batch.worked if self._is_wanted(row.key) else unit.batch.removed
                    revision = row.revision + 1
                    rows.append(replace(row, revision=revision, ready=free[row.key], owner=None))

        if free:
            with suppress(LockedError):
                self._repository.transact(work, wait=False)
                self.held = {key: it for key, it in self.held.items() if key not in free}
                return True
        return False

    def _is_wanted(self, key: Key) -> bool:
        return self.held[key].limit.has(key)
