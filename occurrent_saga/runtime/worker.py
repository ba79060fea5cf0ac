"""The loop under `run_pending`, the background thread and `AsyncRunner`.

Each turn stores the outcomes that are in, routes kept events, fires the timers that are due, claims
what is ready, and begins those calls: in this thread, or in the pool. However a run ends, running
calls finish, and every claim is given up.
"""

from collections import deque
from contextlib import suppress
from math import inf
from time import monotonic

from attrs import frozen

from ..engine.inputs import CallEnded, Ending
from ..model.errors import StoreError
from ..model.moments import FOREVER
from ..stores.patience import ShutdownWait, impatiently
from ..stores.values import Query, Queue, Work
from .caller import Alarm, Caller
from .claims import Claims, Job
from .executor import Control, Executor
from .interrupts import CtrlC
from .kept import KeptEvents
from .observe import log
from .permits import Limits
from .pool import Pool
from .repository import Repository
from .routing import Router
from .schedule import ROUND, UNMEASURED, Schedule
from .timers import TimerHolds, Timers
from .unit_of_work import BATCH
from .watchdog import Watchdog
from .watermarks import Watermarks

CHAIN = 10_000
"""Inputs that one `run_pending` may cause, and `_PER_BACKLOG` more for each instance with work."""
_PER_BACKLOG = 100
_CHECK_INTERVAL = 0.05
"""The most seconds between looks at the clock and at other processes' commits, while idle."""
_FIRST_CHECK = 0.002
_CHECKS_PER_LULL = 20
"""The longer it has had no work, the less often it looks: after a second, at `_CHECK_INTERVAL`."""
_LONGEST_SLEEP = 0.5
_TURNS_WHILE_OTHERS_WAIT = 8
"""Commits through which instances may keep their claims while others wait."""
_NO_WORK = Work([], {}, None)


@frozen
class Services:
    """What the workers of one runner share."""

    repository: Repository
    router: Router
    executor: Executor
    pool: Pool[Job]
    holds: TimerHolds
    shutdown_wait: ShutdownWait
    reconcile: bool
    dispatch: bool


class Worker:
    """It serves one run at a time, and keeps its place among the store's workers between runs."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._repository = repository = services.repository
        self._shutdown_wait = services.shutdown_wait
        self._scope = {name: saga.edition for name, saga in repository.registry.sagas.items()}
        limits = Limits(repository.registry)
        self._claims = Claims(repository, services.router, limits, services.reconcile)
        self._schedule = Schedule(repository.registry, limits, services.reconcile)
        self._kept = KeptEvents(repository, services.router)
        self._timers = Timers(repository, self._scope)
        self._alarm = Alarm()
        self._caller = Caller(
            repository, services.executor, services.pool, self._claims, self._alarm
        )
        self._watchdog = Watchdog()
        self._to_store: list[Job] = []
        self._news: deque[dict[Queue, int]] = deque(maxlen=100)
        self._was_cut_short = False
        self._last_busy = -inf

    @property
    def has_unstored(self) -> bool:
        return bool(self._to_store or self._caller.ended or self._claims.postponed)

    def tell(self, queues: dict[Queue, int]) -> None:
        """A commit in this process has made work. Any thread may call this."""
        self._news.append(queues)
        self._alarm.ring()

    def run_pending(
        self, control: Control, *, pooled: bool, limit: int | None, timers: bool
    ) -> int | None:
        """Work until nothing is ready, and give the time at which something will be."""
        self._begin(control, pooled=pooled, limit=limit, timers=timers)
        try:
            is_drained = self._drain()
            self._end()
            if not is_drained:
                self._poll(budget=0)
            self._ctrl_c.restore()
        except BaseException as error:
            self._ctrl_c.restore()
            self._shutdown_wait.note_failure(error)
            # The next run, or `close`, tries again.
            with suppress(StoreError), self._shutdown_wait.short_after_failure():
                self._recover()
            raise
        if self._ctrl_c.pressed:
            raise KeyboardInterrupt
        return self._next_wake(self._schedule.next_ready(self._repository.now()))

    def run_forever(self, control: Control) -> None:
        self._begin(control, pooled=True, limit=None, timers=True)
        pause = 0.0
        while not control.stopping:
            try:
                if self._was_cut_short:
                    self._recover()
                    self._was_cut_short = False
                changes = self._repository.store.changes()
                if self._turn():
                    self._last_busy = monotonic()
                else:
                    self._sleep(changes)
                pause = 0.0
                self._shutdown_wait.reset()
            except (Exception, SystemExit) as error:
                pause = min(pause * 2 or 0.05, 5)
                self._shutdown_wait.note_failure(error)
                trace = not isinstance(error, StoreError)
                log.error("Work waits for %g s: %s", pause, error, exc_info=trace)
                self._hand_back()
                self._alarm.wait(pause)
        try:
            self._end()
            self._store_the_rest()
        except StoreError as error:
            log.error("Some outcomes are not stored yet: %s", error)

    def close(self) -> None:
        """Store what earlier runs could not, and give up all claims."""
        self._watchdog.stop()
        try:
            self._store_the_rest()
        finally:
            with impatiently():  # Claims that are not given up lapse.
                self._claims.leave()

    def _store_the_rest(self) -> None:
        """Every outcome that is in, waiting for locks for as long as the store may."""
        self._to_store += [*self._caller.take_ended(), *self._claims.postponed]
        self._claims.postponed = []
        with self._shutdown_wait.short_after_failure():
            self._claims.advance(self._to_store, False, [], wait=True)

    def _begin(self, control: Control, *, pooled: bool, limit: int | None, timers: bool) -> None:
        self._control = self._caller.control = control
        self._pooled = pooled
        self._budget = inf if limit is None else limit
        self._fires_timers = timers
        self._ctrl_c = CtrlC(control.stop)
        self._outlook = _NO_WORK
        self._polled = -inf
        """When the store was last polled, by `monotonic`."""
        self._watermarks = Watermarks(self._scope)
        self._crowded_turns = 0
        self._shutdown_wait.reset()
        control.wake = self._alarm.ring

    def _drain(self) -> bool:
        """False if it was stopped, or came to a limit, before nothing was ready."""
        repository = self._repository
        if self._was_cut_short:
            self._recover()
        self._was_cut_short = True
        began = repository.inputs
        exchanged = repository.exchanged
        allowance = None
        if self._budget < inf:
            allowance = CHAIN + _PER_BACKLOG * self._budget
            self._poll(budget=0)  # So that due timers get their share of the budget.
        elif (self._schedule.next_ready(now := repository.now()) or inf) <= now:
            self._poll(budget=0)  # A due timer or a kept event may withdraw a retry that is due.
        while not self._control.stopping and (
            self._budget > 0 or self._caller.waiting or self._caller.in_pool
        ):
            if not self._turn():
                now = repository.now()
                if not self._caller.in_pool and (self._schedule.next_ready(now) or inf) > now:
                    return True
                self._sleep()
            if allowance is None and repository.inputs > began:
                allowance = CHAIN + _PER_BACKLOG * (repository.inputs - began + self._backlog())
            if allowance and repository.inputs - began >= allowance:
                break
            if repository.exchanged - exchanged >= CHAIN:  # Their own backlog earns them no more.
                break
        return False

    def _end(self) -> None:
        self._watchdog.stop()
        self._hand_back()
        self._budget = 0
        while self._caller.in_pool > len(self._caller.ended) and not self._control.abandoned:
            self._alarm.wait(_CHECK_INTERVAL)
            # Tried again below, when the last call has ended.
            with suppress(StoreError), self._shutdown_wait.short_after_failure():
                self._store_outcomes()
        with self._shutdown_wait.short_after_failure():
            self._store_outcomes()
            self._claims.return_permits()
        self._was_cut_short = False

    def _recover(self) -> None:
        """An exception may have come at any point, so trust only the jobs that have an outcome."""
        self._watchdog.stop()
        budget = self._budget
        if self._caller.in_pool:
            self._end()
        self._caller.waiting.clear()
        self._timers = Timers(self._repository, self._scope)  # Its wheels may be half updated.
        self._budget = 0
        self._to_store = [job for job in self._claims.held.values() if job.outcome]
        self._caller.ended.clear()
        self._claims.postponed = []
        self._claims.keep_only(self._to_store)
        try:
            self._store_outcomes()
            self._claims.release_unknown()
        finally:
            self._budget = budget

    def _turn(self) -> bool:
        """False if there is nothing to do until something wakes the worker or falls due."""
        if self._caller.errors:
            raise self._caller.errors.popleft()
        if self._caller.in_pool:
            self._hand_back(waited=5 * ROUND)
        busy = self._store_outcomes()
        self._return_permits()
        if self._outlook.kept or self._kept.is_waiting:
            self._route_kept()
        self._fire_timers()
        if self._has_reason_to_poll():
            busy |= self._poll(self._budget)
            busy |= self._return_permits()
        if self._caller.waiting and self._pooled:
            self._caller.submit()
        elif self._caller.waiting:
            self._call_here()
            busy = True
        return busy or bool(self._caller.ended) or self._has_work_now()

    def _return_permits(self) -> bool:
        if has_returned := self._claims.return_permits():
            self._polled = -inf
        return has_returned

    def _has_work_now(self) -> bool:
        if self._budget <= 0:
            return False
        now = self._repository.now()
        due = self._next_due()
        ready = self._schedule.next_ready(now, self._room)
        is_due = (due is not None and due <= now) or (ready is not None and ready <= now)
        return is_due or bool(self._outlook.kept and self._kept.is_due(self._outlook.kept))

    def _has_reason_to_poll(self) -> bool:
        return bool(self._news) or monotonic() - self._polled > ROUND or self._has_work_now()

    def _poll(self, budget: float) -> bool:
        """Claim what there is room for, and learn what is left. True if it claimed any."""
        while self._news:
            self._schedule.learn(self._news.popleft())
        now = self._repository.now()
        quotas = self._schedule.quotas(now, budget, self._room)
        self._polled = monotonic()
        # Read first, as the events for which timers were held may be kept until just before.
        free_until = min(now, self._services.holds.allowed_until())
        jobs, self._outlook = self._claims.poll(self._scope, quotas)
        self._schedule.polled(quotas, self._outlook)
        self._watermarks.polled(self._outlook.kept, now, free_until)
        if not jobs:
            return False
        if (due := self._outlook.due) is not None and due <= now and self._fires_timers:
            until = self._timers_until()
            passed_over = self._kept.passed_over
            for job in jobs:
                if job.instance not in passed_over:
                    job.timers_until = until.get(job.instance[0])
        ready: list[Job] = []
        self._to_store += self._claims.begin_cached(jobs, ready)
        self._advance(ready, keep=True, first=True)
        self._schedule.weigh(jobs)
        self._schedule.note_kinds(quotas, jobs)
        return True

    def _room(self, kind: str) -> int:
        """How many more rows to claim from a queue. One with no kind may lead to any call."""
        room = self._room_for_calls(kind)
        if kind or (likely := self._schedule.likely_kinds) is None:
            return room
        return max(room, min(map(self._room_for_calls, likely), default=BATCH))

    def _room_for_calls(self, kind: str) -> int:
        pool = self._services.pool
        if self._pooled:
            ahead = min(self._schedule.ahead.get(kind, 0) * pool.size, BATCH)
            return pool.room(kind, ahead - len(self._caller.waiting))
        room = self._schedule.ahead.get(kind, UNMEASURED) - len(self._caller.waiting)
        return room if room > 0 else int(all(job.kind != kind for job in self._caller.waiting))

    def _route_kept(self) -> None:
        sagas = self._outlook.kept
        # No timer fires without a look at the events that were kept before it fell due.
        due = self._next_due()
        has_timer = due is not None and due <= self._watermarks.highest
        if self._kept.is_due(sagas) or has_timer:
            self._watermarks.routed(self._kept.route(sagas))
            self._polled = -inf

    def _next_due(self) -> int | None:
        due = self._outlook.due
        if due is None or not self._fires_timers or due > self._services.holds.allowed_until():
            return None
        return self._timers.next_due(due)

    def _fire_timers(self) -> None:
        earliest = self._outlook.due
        due = self._next_due()
        if earliest is None or due is None or due > self._watermarks.highest or self._budget <= 0:
            return
        limit = int(min(BATCH, self._budget))
        until = self._timers_until()
        skip = self._kept.passed_over | self._repository.locks.known()
        self._budget -= self._timers.fire(earliest, until, limit, skip)
        self._polled = -inf

    def _timers_until(self) -> dict[str, int]:
        """The sagas whose timers may fire, each with the time up to which they may."""
        allowed = self._services.holds.allowed_until()
        return {
            saga: min(self._watermarks.of(saga), allowed)
            for saga in self._scope
            if saga not in self._kept.blocked
        }

    def _call_here(self) -> None:
        """One round of calls. Once its time is up, only kinds that have had no turn get one."""
        self._ctrl_c.defer()
        waiting = self._caller.waiting
        watchdog = self._watchdog
        if len(self._claims.held) > 1 or waiting[0].permits:
            watchdog.start(self._let_go)
        end = monotonic() + ROUND
        is_late = False
        served = set()
        for _ in range(len(waiting)):
            if not waiting:  # The watchdog has handed them back.
                break
            job = waiting.popleft()
            call = job.call
            assert call
            if is_late and job.kind in served:
                self._give_up(job)
                continue
            served.add(job.kind)
            if call.needs_intent:  # A crash during this call must cast doubt on no other.
                self._store_outcomes()
            watchdog.call = call
            is_late = self._caller.call(job, Exception) > end
            watchdog.end_call()
            if call.needs_intent:
                self._store_outcomes()

    def _let_go(self) -> None:
        """While one call is stuck, leave all other work to other workers, if there are any."""
        try:
            with suppress(StoreError):  # Tried again at the watchdog's next look.
                if len(self._repository.store.live_workers()) < 2:
                    return
                self._hand_back()
                self._store_outcomes(may_keep=False)
                self._return_permits()
        except BaseException as error:
            self._caller.errors.append(error)

    def _hand_back(self, waited: float = 0) -> None:
        """Give up the claims of the calls that have not begun, if they have waited that long."""
        for job in self._caller.withdraw(waited):
            self._schedule.ahead[job.kind] = 0
            self._give_up(job)
        while self._caller.waiting and not waited:
            self._give_up(self._caller.waiting.popleft())

    def _give_up(self, job: Job) -> None:
        assert job.call
        if job.permits:
            job.permits.ended = self._repository.now()
        job.outcome = CallEnded(job.call, Ending.NOT_STARTED)
        self._to_store.append(job)
        self._budget += 1

    def _store_outcomes(self, *, may_keep: bool = True) -> bool:
        """True if there were any. Unless `may_keep`, no instance stays claimed for a next call."""
        if self._caller.ended:
            ended = self._caller.take_ended()
            self._to_store += ended
            self._schedule.measure(ended)
        if self._claims.postponed:
            self._to_store += self._claims.take_postponed()
        if not self._to_store:
            return False
        # An instance keeps its claim for its next call, but not for long while others wait.
        now = self._repository.now()
        self._crowded_turns += (self._schedule.next_ready(now) or inf) <= now
        if is_crowded := self._crowded_turns > _TURNS_WHILE_OTHERS_WAIT:
            self._crowded_turns = 0
        can_go_on = not self._control.stopping and self._budget >= len(self._to_store)
        self._advance([], keep=may_keep and can_go_on and not is_crowded, first=False)
        return True

    def _advance(self, jobs: list[Job], *, keep: bool, first: bool) -> None:
        """Queue `jobs` and the calls that follow. With `first`, ahead of those that wait."""
        try:
            self._claims.advance(self._to_store, keep, jobs)
        finally:
            self._budget -= len(jobs)
            if first:
                self._caller.waiting.extendleft(reversed(jobs))
            else:
                self._caller.waiting.extend(jobs)

    def _next_wake(self, ready: int | None) -> int | None:
        now = self._repository.now()
        times = [time for time in (ready, self._next_due()) if time is not None]
        if self._claims.postponed or set(self._outlook.kept) - self._kept.blocked:
            is_due = self._kept.is_due(self._outlook.kept)
            times.append(now if is_due else now + int(_CHECK_INTERVAL * 10**6))
        return max(min(times), now) if times else None

    def _backlog(self) -> int:
        """Roughly how much work there is. The store is only asked if it has hinted at some."""
        store = self._repository.store
        now = self._repository.now()
        total = sum([job.unsent for job in self._claims.held.values()])
        if (self._schedule.next_ready(now) or inf) <= now:
            total += store.count(Query(ready_by=FOREVER))
        if (self._next_due() or inf) <= now:
            total += store.count(Query(due_by=now))
        if self._outlook.kept:
            total += sum(store.count_kept().values())
        return total

    def _sleep(self, changes: int | None = None) -> None:
        """Until something wakes the worker or falls due, or another process has committed."""
        repository = self._repository
        end = monotonic() + (5 * ROUND if self._caller.in_pool else _LONGEST_SLEEP)
        wake = None
        if self._budget > 0:
            wake = self._next_wake(self._schedule.next_ready(repository.now(), self._room))
        while changes is None or changes == repository.store.changes():
            left = min(end - monotonic(), inf if wake is None else (wake - repository.now()) / 1e6)
            if left <= 0 or self._control.stopping:
                break
            pause = max((monotonic() - self._last_busy) / _CHECKS_PER_LULL, _FIRST_CHECK)
            if self._alarm.wait(min(left, pause, _CHECK_INTERVAL)):
                return
        self._polled = -inf
