"""Deciding how much to claim from which queue.

Queues take turns, so no backlog holds up another kind of call, and due retries are not left behind
new work. A worker claims about as many calls of a kind as it can begin in the next moments,
and no more bytes of them than it gets through in a short turn.
"""

from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import TypeVar

from ..engine.reconciling import reconciler_of
from ..engine.registry import Registry
from ..model.moments import FOREVER, LATEST
from ..stores.values import IN_LANES, LIMITS, RECONCILE, Queue, Quota, Work
from .claims import Job
from .permits import Limits
from .unit_of_work import BATCH

T = TypeVar("T")

ROUND = 0.02
"""Seconds that claimed calls may wait, so that slow ones keep no work from other workers."""
UNMEASURED = 16
"""How many calls of a kind to claim before it is known how slow or how large they are."""
_TURN_BYTES = 2 * 2**20
"""About how much of one queue, or of one saga's timers, a worker takes on while others wait."""
_PERMIT_BYTES = 1000
"""A permit takes about as long to claim and give back as this much of a state does."""
_GROWTH = 16
_SAMPLE = 100
_HELD_FOR = 50_000
_LOCKED_FOR = 0.05
"""Seconds after which to look again at rows that another transaction had locked."""


def sample_of(items: Sequence[T]) -> Sequence[T]:
    return items[:: len(items) // _SAMPLE + 1]


def fitting_a_turn(size: int, count: int) -> int:
    """How many items to take on at once, if the last `count` of them had `size` bytes in all.

    A few items say little about a backlog, so the number grows in steps.
    """
    return min(max(_TURN_BYTES * count // (size or 1), 1), max(count, 4) * _GROWTH, BATCH)


class Schedule:
    def __init__(self, registry: Registry, limits: Limits, reconcile: bool) -> None:
        self._registry = registry
        self._limits = limits
        self._permits: dict[Queue, int | None] = {}
        """Each limit's earliest `ready` at the last poll, or None if all its permits were held."""
        self._reconcile = reconcile
        self._heads: dict[Queue, int] = {}
        """Each queue's earliest `ready`, from the queue that has waited longest for a turn."""
        self._locked_until: dict[Queue, float] = {}
        self._terms: dict[Queue, tuple[str, bool]] = {}
        self.ahead: dict[str, int] = {}
        """By kind, how many calls one thread gets through in half a round."""
        self.likely_kinds: set[str] | None = None
        """While a queue with no kind has a backlog: the kinds of call that it last led to."""
        self._fitting: dict[tuple[str, str], int] = {}
        """By saga and kind, how many instances to claim at once, going by their size."""

    def learn(self, heads: Mapping[Queue, int]) -> None:
        for queue, ready in sorted(heads.items(), key=lambda head: head[1]):
            if queue not in self._heads and self._is_served(queue):
                self._heads[queue] = ready
            elif queue in self._heads:
                self._heads[queue] = min(ready, self._heads[queue])

    def _is_served(self, queue: Queue) -> bool:
        if queue.saga == LIMITS or queue.name == IN_LANES:
            return False
        saga = self._registry.sagas[queue.saga]
        return self._reconcile if queue.name == RECONCILE else saga.serves(queue.name)

    def _permitted_at(self, queue: Queue, now: int) -> int:
        """When a call can next have its permits. If all are held, that is when to look again."""
        if not self._limits.all:
            return now
        at = now
        for limit in self._limits.of(queue.saga, queue.name):
            ready = self._permits.get(limit.queue, -FOREVER)
            if ready is None:
                at = max(at, now + _HELD_FOR)
            elif limit.period:
                at = max(at, min(ready + limit.period, LATEST))
        return at

    def quotas(self, now: int, budget: float, room: Callable[[str], int]) -> list[Quota]:
        """`room` says how many more calls of a kind the worker can take."""
        wanted = [
            (queue, size)
            for queue, ready in self._heads.items()
            if (not queue.delayed or ready <= now) and self._permitted_at(queue, now) <= now
            if (size := room(self._terms_of(queue)[0])) > 0
        ]
        left = int(min(budget, BATCH))
        quotas = []
        for served, (queue, size) in enumerate(wanted):
            share = -(-left // (len(wanted) - served))
            fitting = self._fitting.get((queue.saga, self._terms_of(queue)[0]), UNMEASURED)
            if limit := min(size, share, fitting):
                until = now if queue.delayed else FOREVER
                quotas.append(Quota(queue, limit, until, self._terms_of(queue)[1]))
                left -= limit
        return quotas

    def polled(self, quotas: list[Quota], work: Work) -> None:
        """The queues that had their turn go to the back."""
        if self._limits.all:
            self._permits = {queue: work.queues.get(queue) for queue in self._limits.all}
        served = [quota.queue for quota in quotas]
        waiting = {
            it: work.queues[it] for it in self._heads if it in work.queues and it not in served
        }
        self._heads = waiting
        if not work.queues:
            return
        self.learn({queue: ready for queue, ready in work.queues.items() if queue not in served})
        self._heads |= {queue: work.queues[queue] for queue in served if queue in work.queues}
        if not work.claims:  # Whatever is ready there could not be claimed, so it is locked.
            stuck = (
                it.queue for it in quotas if self._heads.get(it.queue, FOREVER + 1) <= it.until
            )
            self._locked_until |= dict.fromkeys(stuck, monotonic() + _LOCKED_FOR)

    def next_ready(self, now: int, room: Callable[[str], int] | None = None) -> int | None:
        """When there is next something to claim. With `room`, only among the kinds that have it."""
        times = []
        for queue, ready in self._heads.items():
            if room is None or room(self._terms_of(queue)[0]) > 0:
                locked_for = self._locked_until.get(queue, 0) - monotonic()
                earliest = max(
                    now + int(max(locked_for, 0) * 10**6), self._permitted_at(queue, now)
                )
                times.append(max(ready, earliest) if queue.delayed else earliest)
        return min(times, default=None)

    def measure(self, jobs: list[Job]) -> None:
        """Learn how long calls take."""
        sample = sample_of(jobs)
        for kind in {job.kind for job in sample}:
            if times := [job.seconds for job in sample if job.kind == kind and job.seconds]:
                self.ahead[kind] = int(min(ROUND / 2 / sum(times) * len(times), BATCH))

    def weigh(self, jobs: list[Job]) -> None:
        """Learn how large the instances and commands are that have just been claimed."""
        sizes: dict[tuple[str, str], list[int]] = {}
        for job in sample_of(jobs):
            size = job.size + len(job.limits) * _PERMIT_BYTES
            sizes.setdefault((job.key[0], job.kind), []).append(size)
        for (saga, kind), found in sizes.items():
            # Any job may have come from the queue that has no kind.
            fitting = fitting_a_turn(sum(found), len(found))
            self._fitting[saga, kind] = self._fitting[saga, ""] = fitting

    def note_kinds(self, quotas: list[Quota], jobs: list[Job]) -> None:
        """Learn what calls followed from the waiting inputs and withdrawals just claimed."""
        has_more = any(not quota.queue.name and quota.queue in self._heads for quota in quotas)
        self.likely_kinds = {job.kind for job in jobs if job.kind} if has_more else None

    def _terms_of(self, queue: Queue) -> tuple[str, bool]:
        """Its kind of call, and whether this runner makes those without storing the intent."""
        if queue not in self._terms:
            versions = self._registry.sagas[queue.saga].versions.values()
            handlers = [compiled.handler_of_kind(queue.name) for compiled in versions]
            repeatable = any(handlers) and not any(it.once for it in handlers if it)
            kind = reconciler_of(queue.saga) if queue.name == RECONCILE else queue.name
            self._terms[queue] = kind, repeatable and queue.name not in ("", RECONCILE)
        return self._terms[queue]
