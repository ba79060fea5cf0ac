"""A worker's calls, from their claims to their outcomes: made in its own thread, or in the pool."""

from collections import deque
from queue import Empty, SimpleQueue
from time import monotonic

from ..engine.inputs import CallEnded, Ending
from .claims import Claims, Job
from .executor import Control, Executor
from .pool import Pool
from .repository import Repository
from .schedule import ROUND

_NOT_STARTED = Ending.NOT_STARTED
_INTERRUPTED = Ending.INTERRUPTED


class Alarm:
    """Lets any thread wake one that waits."""

    def __init__(self) -> None:
        self._rung: SimpleQueue[None] = SimpleQueue()

    def ring(self) -> None:
        if self._rung.empty():
            self._rung.put(None)

    def wait(self, seconds: float) -> bool:
        """True if it was rung."""
        try:
            self._rung.get(timeout=seconds)
        except Empty:
            return False
        return True


class Caller:
    def __init__(
        self,
        repository: Repository,
        executor: Executor,
        pool: Pool[Job],
        claims: Claims,
        alarm: Alarm,
    ) -> None:
        """`alarm` is rung when calls in the pool have ended."""
        self._repository = repository
        self._executor = executor
        self._pool = pool
        self._claims = claims
        self._alarm = alarm
        self._is_gathering = False
        self.control: Control
        """Set at the start of each run."""
        self.waiting: deque[Job] = deque()
        self.in_pool = 0
        """The jobs given to the pool, until they are taken from `ended` or withdrawn."""
        self.ended: deque[Job] = deque()
        """The jobs that have an outcome. The pool's threads add to it."""
        self.errors: deque[BaseException] = deque()
        """Raised in other threads, for the worker to raise in its own."""

    def call(self, job: Job, faults: type[BaseException]) -> float:
        """Make a job's call if it is still wanted, and give the time at which that ended."""
        call = job.call
        assert call
        began = monotonic()
        ending = _NOT_STARTED
        try:
            is_allowed = not self.control.stopping and self._repository.store.holds(job.worker)
            if is_allowed and (not call.needs_intent or self._claims.record_intent(job)):
                ending = _INTERRUPTED
                if job.permits:
                    job.permits.began = self._repository.now()
                job.outcome = self._executor.perform(call, self.control, faults)
                job.seconds = monotonic() - began
        finally:
            if job.permits:
                job.permits.ended = self._repository.now()
            if job.outcome is None:
                job.outcome = CallEnded(call, ending)
            self.ended.append(job)
        return began + job.seconds

    def submit(self) -> None:
        """Give the waiting calls to the pool.

        If they outnumber its threads they are quick ones, so wait a round for them to end. Storing
        them as they come would slow them.
        """
        self._is_gathering = len(self.waiting) > self._pool.size
        self.in_pool += len(self.waiting)
        self._pool.submit(self.waiting, self._call_in_pool)
        self.waiting.clear()
        end = monotonic() + ROUND
        while self._is_gathering and len(self.ended) < self.in_pool and monotonic() < end:
            self._alarm.wait(max(end - monotonic(), 0))
        self._is_gathering = False

    def _call_in_pool(self, job: Job) -> None:
        try:
            self.call(job, BaseException)
        except BaseException as error:
            self.errors.append(error)
        if not self._is_gathering or len(self.ended) >= self.in_pool:
            self._alarm.ring()

    def withdraw(self, waited: float) -> list[Job]:
        """Take back from the pool the calls that have not begun, if they have waited that long."""
        jobs = self._pool.withdraw(self._call_in_pool, waited) if self.in_pool else []
        self.in_pool -= len(jobs)
        return jobs

    def take_ended(self) -> list[Job]:
        ended = [self.ended.popleft() for _ in range(len(self.ended))]
        if self.in_pool:
            self.in_pool -= len(ended)
        return ended
