"""A pool of connections that no exception can leave short of one, or locked.

A signal handler's exception can come between any two Python calls, and psycopg's pool does not
allow for that. This one uses only locks and queues that are written in C, and it takes and frees a
slot by assignments, which nothing interrupts.
"""

from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Lock
from time import monotonic
from typing import TypeVar

import psycopg

from .connection import Connection

T = TypeVar("T")

_MAX_IDLE = 600
"""Seconds after which a connection that is not needed is closed."""


class NoConnectionError(psycopg.OperationalError):
    """Nothing was sent, as all connections are in use or no new one could be made."""


class _Slot:
    def __init__(self) -> None:
        self.connection: Connection | None = None
        self.user: object = None
        self.last_used = 0.0

    def disconnect(self) -> None:
        if self.connection:
            self.connection.close()


class Pool:
    def __init__(self, connect: Callable[[], Connection], size: int) -> None:
        self.is_closed = False
        self._connect = connect
        self._slots = [_Slot() for _ in range(size)]
        self._lock = Lock()
        """Callers take slots in turn. One that finds none free keeps this while it waits."""
        self._freed = SimpleQueue[None]()
        self._next_trim = monotonic() + _MAX_IDLE

    def use(self, work: Callable[[Connection], T], timeout: float) -> T:
        """Call `work` with a connection, waiting about `timeout` seconds for a free one."""
        ticket = object()
        deadline = monotonic() + timeout
        slot = self._slots[0]
        try:
            with self._lock:
                slot = self._free_slot(deadline)
                slot.user = ticket
            return self._run(slot, work)
        finally:
            if slot.user is ticket:
                slot.user = None
                if self._lock.locked() and self._freed.empty():
                    self._freed.put(None)
            if self.is_closed:
                self.close()

    def _free_slot(self, deadline: float) -> _Slot:
        if deadline > self._next_trim:
            self._next_trim = deadline + _MAX_IDLE
            self._disconnect_unused(since=monotonic() - _MAX_IDLE)
        while True:
            for slot in self._slots:
                if slot.user is None:
                    return slot
            left = deadline - monotonic()
            if left <= 0:
                raise NoConnectionError("All its connections were in use")
            with suppress(Empty):
                self._freed.get(timeout=left)

    def _run(self, slot: _Slot, work: Callable[[Connection], T]) -> T:
        slot.last_used = monotonic()
        connection = slot.connection
        if connection is None or not connection.is_idle():
            slot.disconnect()
            try:
                slot.connection = connection = self._connect()
            except psycopg.OperationalError as error:
                raise NoConnectionError(str(error)) from error
        try:
            return work(connection)
        except psycopg.Error:
            if not connection.is_idle():
                connection.close()
            raise
        except BaseException:
            connection.close()  # It may be in the middle of anything.
            raise

    def _disconnect_unused(self, since: float) -> None:
        for slot in self._slots:
            if slot.user is None and slot.last_used <= since:
                slot.disconnect()

    def close(self) -> None:
        """A connection that is in use is closed when its call ends."""
        self.is_closed = True
        with self._lock:
            self._disconnect_unused(since=monotonic())
