"""A runner's workers: one for each run that goes on at the same time, and their shutdown."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar, copy_context
from math import inf
from threading import Lock
from time import monotonic, sleep
from typing import TypeVar

from ..stores.values import Queue
from .event_loops import EventLoop
from .executor import Control
from .worker import Services, Worker

T = TypeVar("T")

_INSIDE: ContextVar["Workers | None"] = ContextVar("inside", default=None)
"""Set for the handlers and observers that a worker runs, which cannot wait for it to end."""
_GRACE = 1.0
"""Seconds for a worker to wind up once its running calls have been abandoned."""


class Workers:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._lock = Lock()
        self._runs: dict[Worker, Control | None] = {}
        self._closing = False

    def is_inside(self) -> bool:
        return _INSIDE.get() is self

    def control(self, loop: EventLoop | None = None) -> Control:
        """For a new run, whose handlers get the caller's context variables."""
        context = copy_context()
        context.run(_INSIDE.set, self)
        return Control(context, loop)

    def tell(self, queues: dict[Queue, int]) -> None:
        for worker in list(self._runs):
            worker.tell(queues)

    def run(self, control: Control, work: Callable[[Worker], T]) -> T:
        try:
            result = control.context.copy().run(work, self._take(control))
            self._give_back(control)
        except BaseException:  # Unlike `finally`, this also covers an interrupt of the line above.
            self._give_back(control)
            raise
        return result

    def _take(self, control: Control) -> Worker:
        with self._lock:
            self._services.repository.check_open()
            control.stopping |= self._closing
            idle = [worker for worker, running in self._runs.items() if running is None]
            worker = max(idle, key=lambda it: it.has_unstored) if idle else Worker(self._services)
            self._runs[worker] = control
        return worker

    def _give_back(self, control: Control) -> None:
        for worker, running in list(self._runs.items()):
            if running is control:
                self._runs[worker] = None

    def close(self, timeout: float = inf) -> None:
        """End every run, store what they could not, and give up all claims.

        Calls that still run after `timeout` seconds are abandoned, as if the process had died.
        """
        deadline = monotonic() + timeout
        self._closing = True
        while monotonic() < deadline + _GRACE:
            with self._lock:
                running = [control for control in self._runs.values() if control]
                if not running:
                    self._services.repository.closed = True
                    break
            for control in running:
                control.abandoned = monotonic() >= deadline
                control.stop()
            sleep(0.005)
        with ExitStack() as closing:
            for worker, running_now in list(self._runs.items()):
                if running_now is None:
                    closing.callback(worker.close)
