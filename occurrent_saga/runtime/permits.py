"""Limits on calls that hold over all the workers of a store.

A permit is a row, which is claimed as any other is, and so is freed when its worker dies. A
`concurrency` of n is n rows, each held for the length of a call. A `Rate` of n is n rows, each of
which has the time of its last call as its `ready`, and can be claimed one period after that.

Each command class has rows of its own, and a call takes a permit of every class that its handler
covers. So two workers share a handler's limit if they give it even one class in common.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from attrs import define, field, frozen
from msgspec.structs import replace

from ..engine.registry import CompiledSaga, Registry
from ..model.events import Key
from ..model.handlers import Handler
from ..model.moments import CENTURY, FOREVER, MICROSECOND
from ..model.storage import schema_of
from ..model.types import with_subclasses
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


@define
class _Group:
    """The names under which some calls take their permits, and the limits of those names."""

    names: set[str] = field(factory=set)
    limits: tuple[Limit, ...] = ()
    """In the order of their queues, which is the same in every worker."""


class Limits:
    """Which limits each of a runner's calls needs a permit of."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._groups: dict[int | str, _Group] = {}
        """By the identity of a runner's handler, or by the name of a saga's own limit."""
        self.all: dict[Queue, Limit] = {}
        """It grows when a handler turns out to cover a class that nothing declares."""
        newest_first = sorted(registry.compiled, key=lambda it: -it.version)
        for compiled in newest_first:
            for kind in compiled.kinds if compiled.saga.own_handlers else ():
                self._of_version(compiled, kind)
        if (handlers := registry.handlers) is not None:
            issued = [cls for compiled in newest_first for cls in compiled.saga.commands]
            for cls in with_subclasses([*handlers.registered, *issued]):
                schema = schema_of(cls)
                for name in (schema.name, *schema.former):
                    self._add(id(handlers[cls]), name, handlers[cls])

    def of(self, saga: str, kind: str) -> tuple[Limit, ...]:
        for compiled in self._registry.sagas[saga].versions.values() if self.all else ():
            if limits := self._of_version(compiled, kind):
                return limits
        return ()

    def _of_version(self, compiled: CompiledSaga, kind: str) -> tuple[Limit, ...]:
        handler = compiled.handler_of_kind(kind)
        if own := compiled.saga.own_handlers:
            prefix = f"{compiled.saga.name} "
            name = prefix + own.limit_of(kind.removeprefix(prefix))
            return self._add(name, name, handler)
        return self._add(id(handler), kind, handler) if kind else ()

    def _add(self, group_key: int | str, name: str, handler: Handler | None) -> tuple[Limit, ...]:
        """Have a group's calls take permits under one more name. Gives all of its limits."""
        if not (handler and (handler.concurrency or handler.rate)):
            return ()
        group = self._groups.get(group_key) or self._groups.setdefault(group_key, _Group())
        if name not in group.names:
            group.names |= {name, f":{handler.limit_name}"} if handler.limit_name else {name}
            limits = [limit for each in group.names for limit in _limits_of(each, handler)]
            limits.sort(key=lambda limit: limit.queue)
            group.limits = tuple(self.all.setdefault(limit.queue, limit) for limit in limits)
        return group.limits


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


def take(spare: Counter[Limit], limits: Sequence[Limit], calls: int) -> int:
    """Count off the permits of up to that many calls. Gives the number that have them all."""
    permitted = min(calls, *(spare[limit] for limit in limits))
    for limit in limits:
        spare[limit] -= permitted
    return permitted


class Permits:
    """Those of one worker. For use by one thread."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._created_at: dict[Limit, int] = {}
        self.held: dict[Key, _Permit] = {}

    def claim(self, worker: str, wanted: Mapping[tuple[Limit, ...], int]) -> None:
        """Try for the permits of a number of calls under each set of limits.

        The first limit of a set decides how many of the others to take. Otherwise workers that
        claim at the same moment could each get some of a call's permits, and none get all.
        """
        firsts = Counter[Limit]()
        for limits, count in wanted.items():
            firsts[limits[0]] += count
        self._claim(worker, firsts)
        spare = self.spare()
        others = Counter[Limit]()
        for limits, count in wanted.items():
            others.update(dict.fromkeys(limits[1:], take(spare, limits[:1], count)))
        self._claim(worker, +others)

    def _claim(self, worker: str, counts: Mapping[Limit, int]) -> None:
        if not counts:
            return
        now = self._repository.now()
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
        for limit in limits:
            if now - self._created_at.get(limit, -FOREVER) >= _RECREATE_AFTER:
                self._repository.transact(partial(work, limit))
                self._created_at[limit] = now

    def spare(self) -> Counter[Limit]:
        """How many permits of each limit this worker has that no call needs."""
        return Counter(permit.limit for permit in self.held.values() if permit.use is None)

    def assign(self, needs: Iterable[Sequence[Limit]]) -> list[Use]:
        """Give spare permits to calls, each of which needs one of some limits."""
        spare: dict[Limit, list[_Permit]] = {}
        for permit in reversed(self.held.values()):
            if permit.use is None:
                spare.setdefault(permit.limit, []).append(permit)
        uses = []
        for limits in needs:
            uses.append(use := Use())
            for limit in limits:
                spare[limit].pop().use = use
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
