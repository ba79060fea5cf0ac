"""A worker's claims on the lanes of instances, and the commits that it makes under them.

A lane is claimed for as long as one of its calls is waiting, running or unrecorded. So its
commands leave in order, and an outcome is only stored while the claim still holds.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Literal, TypeAlias

from msgspec import Struct

from ..engine.answers import subject_of
from ..engine.faults import describe
from ..engine.inputs import (
    Call,
    CallEnded,
    CallStarting,
    Ending,
    Proceed,
    TimerDue,
    Unstorable,
    WorkerDied,
)
from ..engine.instance import NO_COMMANDS, InstanceState
from ..engine.messages import RESERVED_PREFIX
from ..model.errors import StoreError
from ..model.events import Key
from ..stores.interface import LockedError, RefusedError, RewoundError
from ..stores.values import LIMITS, Claim, Quota, Scope, Work
from .cache import Loaded
from .lane_rows import instance_and_lane
from .observe import log
from .permits import Limit, Limits, Permits, Use, take
from .repository import Repository
from .routing import Router
from .rows import UNCLAIMED, Ownership
from .unit_of_work import RequestRefused, UnitOfWork

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5
_APPLY_INPUTS = Proceed(calls=False)
_NOT_STARTED = Ending.NOT_STARTED

_Next: TypeAlias = Call | Literal["later"] | None
"""What follows a job's commit: a call, that commit once more, or the end of the claim."""


class Job(Struct, gc=False):
    """An instance in a worker's hands: just claimed, or with a call to make or to record.

    A handler's traceback can lead back to it, so it lets go of its call when its claim ends.
    """

    key: Key
    """Of the row that is claimed."""
    instance: Key
    lane: str
    worker: str
    claim: Claim | None = None
    timers_until: int | None = None
    """Up to when its saga's timers could fire as it was claimed, if any were due."""
    state: InstanceState | None = None
    """As it was when its call was last chosen."""
    call: Call | None = None
    kind: str = ""
    limits: tuple[Limit, ...] = ()
    permits: Use | None = None
    outcome: CallEnded | None = None
    seconds: float = 0
    """How long the call took."""
    pause: float = 0
    retry_at: float = 0
    """If its commit found a lock: when to try that again."""

    @property
    def size(self) -> int:
        """The bytes of its state and its command."""
        text = self.state.text if self.state else None
        return len(text or "") + (len(self.call.outgoing.effect.issue) if self.call else 0)

    @property
    def unsent(self) -> int:
        """How many commands its lane has left, with this one."""
        return self.state.lanes.get(self.lane, NO_COMMANDS).unsent if self.state else 0


class Claims:
    """For use by one thread, except for `record_intent`."""

    def __init__(
        self, repository: Repository, router: Router, limits: Limits, reconcile: bool
    ) -> None:
        self._repository = repository
        self._store = repository.store
        self._router = router
        self._limits = limits
        self._permits = Permits(repository)
        self._proceed = Proceed(reconcile=reconcile, lane="")
        self._worker: str | None = None
        self._known_at: int | None = 0
        """The count of rewinds at which `held` was last known to be all of the claims."""
        self._release_at = 0.0
        self.held: dict[Key, Job] = {}
        """The jobs of the present `_worker`."""
        self.postponed: list[Job] = []

    def poll(self, scope: Scope, quotas: list[Quota]) -> tuple[list[Job], Work]:
        """Cuts `quotas` down to the permits, so that a queue which gets none keeps its turn."""
        repository = self._repository
        if self._worker is None or not self._store.holds(self._worker):
            self.leave()
            self._worker = self._store.join()
        worker = self._worker
        # A rewind may bring back claims that were given up. And a poll that was cut short may have
        # taken rows that we never saw.
        rewinds = repository.rewinds
        is_known = self._known_at == rewinds or self.release_unknown()
        self._known_at = None
        try:
            if self._limits.all:
                quotas[:] = self._permitted(worker, quotas)
                scope = {**scope, LIMITS: 0}
            work = self._store.poll(worker, scope, quotas)
        except RewoundError:
            repository.rewind()
            return self.poll(scope, quotas)
        jobs = []
        for claim in work.claims:
            # A rewind may also have lost the claim of a call that is out. It gets no second one.
            if (key := (claim.saga, claim.id)) not in self.held:
                instance, lane = (
                    instance_and_lane(key) if RESERVED_PREFIX in claim.id else (key, "")
                )
                jobs.append(job := Job(key, instance, lane, worker, claim))
                self.held[key] = job
        self._known_at = rewinds if is_known else None
        if self._permits.held and not jobs:  # Returned later, they would be cause to poll again.
            self._permits.give_back(worker, only_spare=True)
        return jobs, work

    def _permitted(self, worker: str, quotas: list[Quota]) -> list[Quota]:
        """Claim permits, and cut each quota of limited calls down to those."""
        self._permits.create(self._limits.all.values())
        limited = [(it, self._limits.of(it.queue.saga, it.queue.name)) for it in quotas]
        wanted = Counter[tuple[Limit, ...]]()
        for quota, limits in limited:
            if limits:
                wanted[limits] += quota.limit
        if wanted:
            self._permits.claim(worker, wanted)
        spare = self._permits.spare()
        permitted = []
        for quota, limits in limited:
            if limits:
                quota = quota._replace(limit=take(spare, limits, quota.limit))
            permitted += [quota] if quota.limit else []
        return permitted

    def return_permits(self) -> bool:
        """Those that no call needs any more. True if there were any."""
        return bool(self._permits.held and self._worker and self._permits.give_back(self._worker))

    def keep_only(self, jobs: list[Job]) -> None:
        """After an interruption, which may have lost track of other claims."""
        self._known_at = None
        self._permits.end_all()
        self.held = {job.key: job for job in jobs if job.worker == self._worker}

    def release_unknown(self) -> bool:
        """Give up every claim that is not `held`. False if some could not be reached."""
        self.return_permits()
        if monotonic() < self._release_at:
            return False
        try:
            if self._worker:
                self._store.release(self._worker, {*self.held, *self._permits.held})
        except LockedError:
            self._release_at = monotonic() + _LONGEST_PAUSE
            return False
        return True

    def record_intent(self, job: Job) -> bool:
        """Store that a call is about to be made. False if it must not be."""

        def work(unit: UnitOfWork) -> bool:
            assert job.call
            (loaded,) = self._load(unit, [job])
            if loaded:
                unit.apply(loaded, CallStarting(job.call), unit.now)
                unit.batch.durable = job.call.handler.once
                _write(unit, job, loaded, (job.worker, not job.call.handler.once))
            return loaded is not None

        try:
            return self._repository.transact(work, wait=False)
        except (LockedError, RefusedError, RequestRefused):
            return False

    def take_postponed(self) -> list[Job]:
        """Those whose commit is to be tried again now."""
        now = monotonic()
        locked = self._repository.locks.known()
        due: list[Job] = []
        later: list[Job] = []
        for job in self.postponed:
            (later if job.retry_at > now or job.instance in locked else due).append(job)
        self.postponed = later
        return due

    def begin_cached(self, jobs: list[Job], into: list[Job]) -> list[Job]:
        """Move `into` those of the jobs just claimed that need no commit first. Gives the rest."""
        if self._limits.all:
            return jobs
        cached_call = self._repository.cached_call
        now = self._repository.now()
        rest = []
        for job in jobs:
            claim = job.claim
            assert claim
            is_plain = not claim.orphaned and job.timers_until is None
            change = cached_call(job.key, claim, self._proceed, now) if is_plain else None
            if change and (call := change.call) and claim.repeatable == _is_repeatable(call):
                job.state = change.instance
                job.claim = None
                job.call = call
                job.kind = call.kind
                into.append(job)
            else:
                rest.append(job)
        return rest

    def advance(self, jobs: list[Job], keep: bool, into: list[Job], *, wait: bool = False) -> None:
        """Store the jobs' outcomes, taking them off the list.

        With `keep`, an instance that has a further call stays claimed, and its job goes `into`.
        """
        contended = self._repository.contended
        while jobs:
            # One that meets races or locks is committed apart, so that it delays no other.
            worker = jobs[0].worker
            group = [job for job in jobs if job.worker == worker]
            if len(group) > 1 and (contended or group[0].pause or group[-1].pause):
                now = monotonic()
                calm = [it for it in group if not it.pause and contended.get(it.key, 0) < now]
                group = calm or group[:1]
            may_keep = keep and self._store.holds(worker)
            calls: list[_Next] = []
            try:
                self._repository.transact_all(
                    group,
                    partial(self._work, may_keep),
                    calls,
                    on_failure=self._on_failure,
                    wait=wait,
                )
            finally:
                done = {id(job) for job in group[: len(calls)]} if len(calls) < len(jobs) else None
                jobs[:] = [] if done is None else [job for job in jobs if id(job) not in done]
                self._go_on(group, calls, into)

    def _go_on(self, jobs: list[Job], calls: list[_Next], into: list[Job]) -> None:
        limited = []
        for job, call in zip(jobs, calls, strict=False):
            if call is None:
                job.call = job.outcome = None
                if job.worker == self._worker:
                    self.held.pop(job.key, None)
            elif isinstance(call, Call):
                job.outcome = job.claim = job.permits = None
                job.seconds = job.pause = 0
                job.call = call
                job.kind = call.kind
                into.append(job)
                if job.limits:
                    limited.append(job)
            else:
                self.postponed.append(job)
        if limited:
            uses = self._permits.assign(job.limits for job in limited)
            for job, use in zip(limited, uses, strict=True):
                job.permits = use

    def _load(self, unit: UnitOfWork, jobs: Sequence[Job]) -> list[Loaded | None]:
        """Each job's instance, if it is still claimed. Of a cached copy, the commit checks that."""
        unit.batch.worker = worker = jobs[0].worker
        claims = {job.key: job.claim for job in jobs if job.claim}
        unit.load([job.instance for job in jobs], claims=claims)
        lane_keys = [job.key for job in jobs if job.lane]
        owners = {row.key: row.owner for row in unit.store.load(lane_keys)} if lane_keys else {}
        ours: list[Loaded | None] = []
        cold = []
        for job in jobs:
            loaded = unit.loaded[job.instance]
            if job.lane:
                ours.append(loaded if owners.get(job.key) == worker else None)
            elif loaded.weight or (loaded.row and loaded.row.owner == worker):
                ours.append(loaded)
                progress = loaded.instance.progress
                if progress.unsent and progress.outbox not in loaded.history:
                    cold.append((loaded, progress.outbox, progress.outbox))
            else:
                ours.append(None)
        if cold:
            unit.read_ahead(cold)
        return ours

    def _work(
        self, keep: bool, unit: UnitOfWork, jobs: Sequence[Job], keep_replies: bool = False
    ) -> list[_Next]:
        """Apply every outcome, and its replies, before choosing any instance's next call."""
        if unit.locked and any(job.instance in unit.locked for job in jobs):
            free = [job for job in jobs if job.instance not in unit.locked]
            calls = iter(self._work(keep, unit, free, keep_replies) if free else ())
            return ["later" if job.instance in unit.locked else next(calls) for job in jobs]
        ours = self._load(unit, jobs)
        for job, loaded in zip(jobs, ours, strict=True):
            if loaded:
                _catch_up(unit, job, loaded)
        if unit.published:
            self._router.publish_following(unit, keep=keep_replies)
        spare = self._permits.spare() if self._limits.all else None
        return [
            self._next_call(unit, job, loaded, keep, spare) if loaded else None
            for job, loaded in zip(jobs, ours, strict=True)
        ]

    def _next_call(
        self, unit: UnitOfWork, job: Job, loaded: Loaded, keep: bool, spare: Counter[Limit] | None
    ) -> Call | None:
        """Have the commit keep the claim if there is one, and give it up if not."""
        outcome = job.outcome
        call = None
        if not (outcome and loaded.instance.next_work() is None):
            proceed = Proceed(lane=job.lane) if job.lane else self._proceed
            if not keep or (outcome and outcome.ending is _NOT_STARTED):
                proceed = _APPLY_INPUTS
            call = unit.apply(loaded, proceed, unit.now).call
            if spare is not None and call:
                job.limits = self._limits.of(call.key[0], call.kind)
                if job.limits and not take(spare, job.limits, 1):
                    call = None  # It waits in its queue.
            job.state = loaded.instance
        if call is None:
            _write(unit, job, loaded, UNCLAIMED)
            return None
        repeatable = _is_repeatable(call)
        is_as_claimed = job.claim and job.claim.repeatable == repeatable
        if not (is_as_claimed and loaded.instance.progress is loaded.stored.progress):
            _write(unit, job, loaded, (job.worker, repeatable))
        return call

    def _on_failure(self, job: Job, error: StoreError) -> list[_Next]:
        """If the store refuses it, keep its replies to route later, or else park the instance."""
        if isinstance(error, RefusedError):
            fallbacks = [partial(self._park, job, error)]
            if job.outcome and job.outcome.replies:
                fallbacks.insert(0, partial(self._work, False, jobs=[job], keep_replies=True))
            for work in fallbacks:
                with suppress(LockedError, RefusedError):
                    return self._repository.transact(work, wait=False)
            if not job.pause:
                log.error("Saga %r instance %r cannot be written: %s", *job.key, error)
        job.pause = min(job.pause * 2 or _FIRST_PAUSE, _LONGEST_PAUSE)
        job.retry_at = monotonic() + job.pause
        return ["later"]

    def _park(self, job: Job, error: StoreError, unit: UnitOfWork) -> list[_Next]:
        (loaded,) = self._load(unit, [job])
        if loaded is None:
            return [None]
        if outcome := job.outcome:
            if outcome.replies or outcome.decision:
                fault = describe(error, subject_of(outcome.call))
                outcome = CallEnded(outcome.call, Ending.UNUSABLE, outcome.started, fault=fault)
            unit.apply(loaded, outcome, unit.now)
        unit.apply(loaded, Unstorable("input", describe(error, "")), unit.now)
        _write(unit, job, loaded, UNCLAIMED)
        return [None]

    def leave(self) -> None:
        self._permits.end_all()
        with suppress(StoreError):
            self.return_permits()
        worker, self._worker = self._worker, None
        self.held = {}
        self._permits.held = {}
        if worker:
            with suppress(StoreError):  # Then its claims lapse, as a dead worker's do.
                self._store.leave(worker)


def _is_repeatable(call: Call) -> bool:
    return not (call.handler.once or call.reconciles)


def _catch_up(unit: UnitOfWork, job: Job, loaded: Loaded) -> None:
    """Tell an instance its call's outcome, or what happened before it was claimed."""
    if outcome := job.outcome:
        unit.apply(loaded, outcome, unit.now)
        if outcome.call.handler.once:
            unit.batch.durable = True
    elif job.claim:
        if job.claim.orphaned:
            unit.apply(loaded, WorkerDied(job.claim.repeatable, job.lane), unit.now)
        if job.timers_until is not None:
            _fire_timers_before_retry(unit, loaded, job.lane, job.timers_until)


def _fire_timers_before_retry(unit: UnitOfWork, loaded: Loaded, name: str, until: int) -> None:
    """Those that were due no later than a lane's retry. One of them may withdraw its command."""
    due = loaded.instance.due
    lane = None if due is None else loaded.instance.lanes.get(name)
    if due is not None and lane and lane.retry_at is not None and due <= min(lane.retry_at, until):
        unit.apply(loaded, TimerDue(min(lane.retry_at, until)), unit.now)


def _write(unit: UnitOfWork, job: Job, loaded: Loaded, claim: Ownership) -> None:
    """Have the commit keep a job's claim, or give it up."""
    if job.lane:
        unit.lane_claims[job.key] = claim
    else:
        loaded.claim = claim
