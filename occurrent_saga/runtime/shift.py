"""The loop under `run_pending`, the background thread and `AsyncRunner`.

Each turn stores the outcomes that are in, fires what is due, and claims what is ready. Lanes take
the claimed calls off one queue: the shift's own thread is the only lane, or else a pool has them.
However a shift ends, running calls finish and every claim is handed back.
"""

from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import ContextVar
from math import inf
from threading import Event
from time import monotonic

from ..model.errors import StoreError
from ..stores.interface import Query, Work
from .calls import INTERRUPTED, POSTPONED, UNSTARTED, Call, Outcome
from .crew import Crew
from .dispatcher import BATCH, Dispatcher
from .interrupts import CtrlC
from .observe import log

ROUND = 0.02
"""Seconds that claimed calls may queue, so that slow ones keep no work from other workers."""
GLANCE = 0.05
"""Seconds between looks at the clock and at other processes' commits, while idle."""
CHAIN = 10_000
"""Inputs that one `run_pending` may cause, and `_PER_BACKLOG` more for each instance with work."""
_PER_BACKLOG = 100
_STREAK = 8
"""Commits through which instances may keep their claims while others wait."""
_LONGEST_SLEEP = 0.5

INSIDE: ContextVar[Dispatcher | None] = ContextVar("inside", default=None)
"""Set for the handlers and observers that a shift runs, which cannot wait for it to end."""


class Shift:
    def __init__(
        self,
        dispatcher: Dispatcher,
        crew: Crew,
        *,
        pooled: bool,
        limit: int | None = None,
        timers: bool = True,
    ) -> None:
        if limit is not None and limit < 1:
            raise ValueError("limit must be 1 or more.")
        self._dispatcher, self._crew, self._desk = dispatcher, crew, dispatcher.desk
        self._timers, self._budget = timers, inf if limit is None else limit
        self._queued: deque[Call] = deque()
        self._landed: deque[Outcome] = deque()
        self._unsaved: list[Outcome] = []
        self._lanes: list[Future[None]] = []
        self._size = self._width = crew.concurrency if pooled else 1
        self._outlook, self._polled, self._stirs = Work([], None, None), 0.0, -1
        self._moved, self._streak = 0.0, 0
        self._bell = Event() if pooled else None
        self._ctrl_c: CtrlC | None = None
        self.stopping = False

    def stop(self) -> None:
        self.stopping = True
        self.ring()

    def run_pending(self) -> int | None:
        """Work until nothing is ready, and give the time at which something will be."""
        desk = self._desk
        began, allowance = desk.inputs, inf if self._budget < inf else None
        with self:
            if self._budget < inf:  # So that due timers get their share of it.
                self._outlook = self._dispatcher.claim(0)[1]
            while not self.stopping and (self._budget > 0 or self._queued or self._lanes):
                if not self._turn():
                    if not self._lanes:
                        return self._wake()
                    self._sleep()
                if allowance is None and desk.inputs > began:
                    allowance = CHAIN + _PER_BACKLOG * (desk.inputs - began + self._backlog())
                if allowance and desk.inputs - began >= allowance:
                    break
            self._finish()
            self._outlook = self._dispatcher.claim(0)[1]
            return self._wake()

    def run_forever(self) -> None:
        pause = 0.0
        with self:
            while not self.stopping:
                try:
                    changes = self._desk.store.changes()
                    if not self._turn():
                        self._sleep(changes)
                    pause = 0.0
                except (Exception, SystemExit) as error:
                    pause = min(pause * 2 or 0.05, 5)
                    trace = not isinstance(error, StoreError)
                    log.error("Work waits for %g s: %s", pause, error, exc_info=trace)
                    self._hand_back()
                    if self._bell and not self.stopping:
                        self._bell.wait(pause)

    def __enter__(self) -> None:
        self._unsaved = self._dispatcher.sign_on(self)
        self._outside = INSIDE.set(self._dispatcher)

    def __exit__(self, raised: object, *_: object) -> None:
        try:
            self._finish()
        finally:
            self._dispatcher.sign_off(self, self._unsaved)
            INSIDE.reset(self._outside)
            ctrl_c, self._ctrl_c = self._ctrl_c, None
            if ctrl_c:
                ctrl_c.restore()
        if ctrl_c and ctrl_c.pressed and not raised:
            raise KeyboardInterrupt

    def _finish(self) -> None:
        self.stopping = True
        self._hand_back()
        while self._lanes and wait(self._lanes, GLANCE).not_done:
            with suppress(StoreError):  # Tried again below, when the last call has ended.
                self._settle()
        self._settle()

    def _turn(self) -> bool:
        """False if there is nothing to do until something rings the bell or falls due."""
        dispatcher = self._dispatcher
        if self._bell:
            self._bell.clear()
            self._tend_lanes()
        busy = self._settle()
        if self._is_due():
            self._budget -= dispatcher.fire(self._outlook, int(min(BATCH, self._budget)))
            busy, self._stirs = True, -1
        if (
            dispatcher.stirs != self._stirs
            or monotonic() - self._polled > ROUND
            or self._is_ready()
        ):
            self._stirs, self._polled = dispatcher.stirs, monotonic()
            calls, self._outlook = dispatcher.claim(self._room())
            self._queued.extendleft(reversed(calls))
            self._budget -= len(calls)
            busy |= bool(self._outlook.rows)
        if self._queued and self._bell:
            self._open_lanes()
        elif self._queued:
            busy = True
            self._work_alone()
        return busy or self._is_due()

    def _is_due(self) -> bool:
        due = self._next_due()
        return due is not None and due <= self._desk.now() and self._budget > 0

    def _room(self) -> int:
        return int(max(min(self._size - len(self._queued) - len(self._lanes), self._budget), 0))

    def _work_alone(self) -> None:
        self._ctrl_c = self._ctrl_c or CtrlC(self.stop)
        end = monotonic() + ROUND
        for _ in range(len(self._queued)):
            marked = self._queued[0].marked
            if marked:  # A crash during this call must cast doubt on no other.
                self._settle()
            self._make(self._queued.popleft(), Exception)
            if marked:
                self._settle()
            if self._moved > end:
                return self._hand_back()

    def _open_lanes(self) -> None:
        for _ in range(min(len(self._queued), self._width - len(self._lanes))):
            self._moved = monotonic()
            try:
                self._lanes.append(self._crew.pool.submit(self._lane))
            except RuntimeError as error:
                if "shutdown" not in str(error):
                    raise
                return self.stop()  # The interpreter is exiting.
            self._lanes[-1].add_done_callback(self.ring)

    def _lane(self) -> None:
        INSIDE.set(self._dispatcher)
        while call := _take(self._queued):
            self._make(call, BaseException)
            self.ring()

    def _tend_lanes(self) -> None:
        for lane in [lane for lane in self._lanes if lane.done()]:
            self._lanes.remove(lane)
            lane.result()
        if self._queued and monotonic() - self._moved > 5 * ROUND:
            self._size = self._width
            self._hand_back()

    def _make(self, call: Call, faults: type[BaseException]) -> None:
        outcome, began = None, monotonic()
        ending = UNSTARTED
        try:
            allowed = not self.stopping and self._desk.store.holds(call.worker)
            if self._crew.is_swamped(call):
                ending = POSTPONED
            elif allowed and (not call.marked or self._dispatcher.mark(call)):
                ending = INTERRUPTED
                outcome = self._crew.perform(call, faults)
                self._moved = monotonic()
                outcome.seconds = self._moved - began
        finally:
            self._landed.append(outcome or Outcome(call, ending))

    def _hand_back(self) -> None:
        while call := _take(self._queued):
            self._landed.append(Outcome(call, UNSTARTED))
            self._budget += 1

    def _settle(self) -> bool:
        outcomes, landed = self._unsaved, self._landed
        if not (landed or outcomes):
            return False
        while landed:
            outcomes.append(landed.popleft())
        if times := [outcome.seconds for outcome in outcomes if outcome.seconds]:
            fit = self._width * ROUND / 2 * len(times) / sum(times)
            self._size = int(min(max(fit, self._width), BATCH))
        # An instance keeps its claim for its next call, but not for long while others wait.
        held = len(outcomes) + len(self._queued) + len(self._lanes)
        self._streak += held >= self._size and self._is_ready()
        if crowded := self._streak > _STREAK or held > 2 * self._size:
            self._streak = 0
        keep = not (self.stopping or self._budget < len(outcomes) or crowded)
        calls: list[Call] = []
        try:
            self._dispatcher.settle(outcomes, keep, calls)
        finally:
            self._queued += calls
            self._budget -= len(calls)
        return True

    def ring(self, *_: object) -> None:
        if self._bell and not self._bell.is_set():
            self._bell.set()

    def _is_ready(self) -> bool:
        return self._outlook.ready is not None and self._outlook.ready <= self._desk.now()

    def _next_due(self) -> int | None:
        due = self._outlook.due
        return (
            due if self._timers and due is not None and due <= self._dispatcher.horizon() else None
        )

    def _wake(self) -> int | None:
        times = [time for time in (self._outlook.ready, self._next_due()) if time is not None]
        return max(min(times), self._desk.now()) if times else None

    def _backlog(self) -> int:
        """Roughly how much work there is. The store is only asked if it has hinted at some."""
        store, now = self._desk.store, self._desk.now()
        ready = store.count(Query(ready_by=now)) if self._is_ready() else 0
        due = store.count(Query(due_by=now)) if self._is_due() else 0
        return ready + due + self._dispatcher.unsent()

    def _sleep(self, changes: int | None = None) -> None:
        """Until the bell rings, something falls due, or another process has committed."""
        desk, end = self._desk, monotonic() + (ROUND if self._queued else _LONGEST_SLEEP)
        wake = self._wake() if self._room() else self._next_due() if self._budget > 0 else None
        while changes is None or changes == desk.store.changes():
            left = min(end - monotonic(), GLANCE if wake is None else (wake - desk.now()) / 1e6)
            if left <= 0 or self.stopping or not self._bell:
                break
            if self._bell.wait(min(left, GLANCE)):
                return
        self._stirs = -1


def _take(queue: deque[Call]) -> Call | None:
    try:
        return queue.popleft()
    except IndexError:
        return None
