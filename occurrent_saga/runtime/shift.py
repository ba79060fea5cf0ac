"""The loop under `run_pending`, the background thread and `AsyncRunner`.

Each turn claims what is ready, fires what is due, makes calls, and stores their outcomes in one
commit. However a shift ends, running calls finish and every claim is handed back.
"""

import signal
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from threading import Event, current_thread, main_thread
from time import monotonic

from ..model.errors import StoreError
from ..stores.interface import Query, Work
from .calls import Call, Ending, Outcome
from .crew import Crew, Flight
from .dispatcher import BATCH, Dispatcher
from .observe import log

ROUND = 0.02
"""Seconds that calls in one thread may take before their outcomes are stored."""
GLANCE = 0.025
"""Seconds between looks at the clock and at other processes' commits, while idle."""
_LONGEST_SLEEP = 1.0
CHAIN = 10_000
"""Inputs that one `run_pending` may cause, and `_PER_BACKLOG` more for each instance with work."""
_PER_BACKLOG = 100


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
        self._pooled, self._timers = pooled, timers
        self._budget = float("inf") if limit is None else limit
        self._queued: deque[Call] = deque()
        self._flights: list[Flight] = []
        self._outcomes: list[Outcome] = []
        self._size = crew.concurrency if pooled else 1
        self._outlook, self._polled, self._stirs = Work([], None, None), 0.0, -1
        self._bell = Event() if pooled else None
        self._stopping = False

    def stop(self) -> None:
        self._stopping = True
        if self._bell:
            self._bell.set()

    def run_pending(self) -> int | None:
        """Work until nothing is ready, and give the time at which something will be."""
        desk, limited = self._desk, self._budget < float("inf")
        began, allowance = desk.inputs, 0 if limited else None
        with self._working():
            while not self._stopping and self._budget > 0:
                if not self._turn():
                    if not self._flights:
                        return self._wake()
                    self._sleep()
                if allowance is None:
                    allowance = CHAIN + _PER_BACKLOG * (desk.inputs - began + self._backlog())
                if not limited and desk.inputs - began >= allowance:
                    break
        self._outlook = self._dispatcher.claim(0)[1]
        return self._wake()

    def run_forever(self) -> None:
        pause = 0.0
        with self._working():
            while not self._stopping:
                try:
                    changes = self._desk.store.changes()
                    if not self._turn():
                        self._sleep(changes)
                    pause = 0.0
                except Exception as error:
                    pause = min(pause * 2 or 0.05, 5)
                    trace = not isinstance(error, StoreError)
                    log.error("Work waits for %g s: %s", pause, error, exc_info=trace)
                    self._hand_back()
                    self._rest(pause)

    @contextmanager
    def _working(self) -> Iterator[None]:
        dispatcher = self._dispatcher
        with self._desk.lock:
            self._outcomes, dispatcher.unsaved = dispatcher.unsaved, []
        if self._bell:
            dispatcher.bells.add(self._bell)
        try:
            with nullcontext() if self._pooled else self._deferring_ctrl_c():
                try:
                    yield
                finally:
                    self._finish()
        finally:
            if self._bell:
                dispatcher.bells.discard(self._bell)
            with self._desk.lock:
                dispatcher.unsaved += self._outcomes

    def _finish(self) -> None:
        self._stopping = True
        self._hand_back()
        while self._flights:
            self._rest(GLANCE)
            if self._land() and self._flights:
                with suppress(StoreError):  # Tried again below, when the last call has ended.
                    self._settle()
        self._settle()

    def _turn(self) -> bool:
        """False if there was nothing to do."""
        dispatcher, queued = self._dispatcher, self._queued
        if self._bell:
            self._bell.clear()
        busy = self._land() or bool(self._outcomes)
        self._settle()
        room = int(min(self._size - len(self._flights), self._budget)) - len(queued)
        if (
            dispatcher.stirs != self._stirs
            or monotonic() - self._polled > ROUND
            or self._is_ready()
        ):
            self._stirs, self._polled = dispatcher.stirs, monotonic()
            calls, self._outlook = dispatcher.claim(max(room, 0))
            queued.extendleft(reversed(calls))
            busy |= bool(self._outlook.rows)
        busy |= bool(queued)
        self._make_calls()
        if self._next_due() is not None and self._budget > 0 and not self._stopping:
            self._settle()
            fired = dispatcher.fire(self._outlook, int(min(BATCH, self._budget)))
            self._budget -= fired
            busy |= fired > 0
        return busy

    def _make_calls(self) -> None:
        queued, made, began = self._queued, 0, monotonic()
        holds, overran = self._desk.store.holds, False
        for _ in range(len(queued)):
            if self._stopping or self._budget <= 0 or overran or not holds(queued[0].worker):
                self._hand_back()
                break
            if queued[0].handler.once and not self._pooled:
                self._settle()
            allowed = not queued[0].handler.once or self._dispatcher.mark(queued[0])
            call = queued.popleft()
            if allowed:
                self._make(call)
            else:
                self._outcomes.append(Outcome(call, Ending.UNSTARTED))
            made, self._budget = made + 1, self._budget - 1
            overran = not self._pooled and monotonic() - began > ROUND
        if made and not self._pooled:
            # Claim what one round can do, so that slow handlers keep no work from other workers.
            self._size = made if overran else min(max(self._size, made * 8), BATCH)

    def _make(self, call: Call) -> None:
        try:
            if self._bell:
                flight, ring = Flight(self._crew, call), self._bell.set
                flight.result.add_done_callback(lambda _: ring())
                self._flights.append(flight)
                return
            self._outcomes.append(self._crew.perform(call))
        except BaseException:
            self._outcomes.append(Outcome(call, Ending.INTERRUPTED))
            raise
        if call.handler.once:
            self._settle()

    def _land(self) -> bool:
        over = [flight for flight in self._flights if flight.is_over()]
        for flight in over:
            self._flights.remove(flight)
            self._outcomes.append(flight.land())
        return bool(over)

    def _hand_back(self) -> None:
        self._outcomes += [Outcome(call, Ending.UNSTARTED) for call in self._queued]
        self._queued.clear()

    def _settle(self) -> None:
        if self._outcomes:
            # An instance keeps its claim for its next call, unless that would starve others.
            crowded = len(self._outcomes) + len(self._flights) >= self._size and self._is_ready()
            keep = not (self._stopping or self._budget <= 0 or (crowded and self._size < BATCH))
            self._dispatcher.settle(self._outcomes, keep, self._queued)

    def _is_ready(self) -> bool:
        return self._outlook.ready is not None and self._outlook.ready <= self._desk.now()

    def _next_due(self) -> int | None:
        due = self._outlook.due
        return (
            due if self._timers and due is not None and due <= self._dispatcher.horizon() else None
        )

    def _wake(self) -> int | None:
        ready = self._outlook.ready if len(self._flights) < self._size else None
        times = [time for time in (ready, self._next_due()) if time is not None]
        return max(min(times), self._desk.now()) if times else None

    def _backlog(self) -> int:
        """How many instances have work now. The store is only asked if it has hinted at some."""
        store, now, due = self._desk.store, self._desk.now(), self._next_due()
        ready = store.count(Query(ready_by=now)) if self._is_ready() else len(self._outlook.rows)
        return ready + (store.count(Query(due_by=now)) if due is not None and due <= now else 0)

    def _sleep(self, changes: int | None = None) -> None:
        """Until the bell rings, something falls due, or another process has committed."""
        desk, wake = self._desk, self._wake()
        deadlines = [it.deadline for it in self._flights if it.deadline is not None]
        end = min([monotonic() + _LONGEST_SLEEP, *deadlines])
        self._stirs = -1
        while changes is None or changes == desk.store.changes():
            left = min(end - monotonic(), GLANCE if wake is None else (wake - desk.now()) / 1e6)
            if left <= 0 or self._stopping or not self._bell or self._bell.wait(min(left, GLANCE)):
                return

    def _rest(self, seconds: float) -> None:
        if self._bell:
            self._bell.wait(seconds)
            self._bell.clear()

    @contextmanager
    def _deferring_ctrl_c(self) -> Iterator[None]:
        """The first Ctrl-C waits for the running handler, and the second does not."""
        usual = signal.default_int_handler
        if current_thread() is not main_thread() or signal.getsignal(signal.SIGINT) is not usual:
            yield
            return

        def defer(*_: object) -> None:
            signal.signal(signal.SIGINT, usual)
            self.stop()

        signal.signal(signal.SIGINT, defer)
        try:
            yield
        finally:
            pressed = signal.signal(signal.SIGINT, usual) is usual
        if pressed:
            raise KeyboardInterrupt
