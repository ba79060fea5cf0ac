"""A thread that stands in for a worker while that is stuck in one call of `run_pending`."""

from _thread import start_new_thread
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from threading import Lock
from time import sleep

_INTERVAL = 0.25
"""Seconds between its looks. A call that is running at two looks in a row counts as stuck."""


class Watchdog:
    """Its thread ends at the first look after `stop`, so runs in quick succession share one.

    It has a bare thread and a bare lock, which an exception from a signal handler cannot break.
    """

    def __init__(self) -> None:
        self.call: object = None
        """The worker sets this as a call begins. Until `end_call`, the thread may stand in."""
        self._stand_in: Callable[[], None] | None = None
        self._looking = Lock()
        self._has_thread = False

    def start(self, stand_in: Callable[[], None]) -> None:
        """Call `stand_in`, which must not raise, at each look that finds a stuck call."""
        with self._looking:
            self._stand_in = partial(copy_context().run, stand_in)
            if not self._has_thread:
                with suppress(RuntimeError):  # No thread can start, as when the program is exiting.
                    start_new_thread(self._watch, ())
                    self._has_thread = True

    def end_call(self) -> None:
        """Waits until the thread is no longer standing in."""
        self.call = None
        if self._looking.locked():  # If it is not, the thread's next look finds no call.
            with self._looking:
                pass

    def stop(self) -> None:
        with self._looking:
            self.call = self._stand_in = None

    def _watch(self) -> None:
        earlier = None
        while True:
            sleep(_INTERVAL)
            with self._looking:
                if self._stand_in is None:
                    self._has_thread = False
                    return
                if (call := self.call) is not None and call is earlier:
                    self._stand_in()
                earlier = call
