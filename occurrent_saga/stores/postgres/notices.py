"""Telling other processes of new work. Only a hint: a runner that hears nothing still polls."""

from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from time import monotonic

import psycopg
from psycopg.sql import SQL, Identifier

from ...model.errors import StoreError
from ..values import Batch
from .connection import Connection
from .faults import wrapped_interrupt
from .server import RECONNECT, Server

NOTIFY = "SELECT pg_notify(?, NULL)"
_SPACING = 0.01
"""The least seconds between two notices. One stands for all the commits since the last."""
_POLL_INTERVAL = 0.1
"""Seconds between looks for work, where there is no listening."""


def is_news(batch: Batch) -> bool:
    """Whether it may leave something to claim or to route, or move a timer."""
    if batch.kept:
        return True
    for row in (*batch.created, *batch.changed, *batch.worked):
        if (row.ready is not None and row.owner is None) or (row.due is not None and batch.entries):
            return True
    return False


class Announcer:
    """Notifies apart from the commits.

    A transaction that notifies holds one lock of the whole server until it is on disk. Commits that
    did so would reach the disk one by one, and not in groups.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self._requests = SimpleQueue[bool]()
        """True asks for a notice, and False for the thread to end."""
        self._closing = SimpleQueue[None]()
        """An item cuts the pauses short. Unlike an `Event`, a queue is safe from interrupts."""
        self._thread = Thread(target=self._work, name="saga-announcer", daemon=True)
        self._thread.start()

    def announce(self) -> None:
        if self._requests.empty():
            self._requests.put(True)

    def _work(self) -> None:
        while self._requests.get():
            with suppress(StoreError):
                self._server.run(NOTIFY, [self._server.schema.store_id], often=True, timeout=0)
            with suppress(Empty):
                self._closing.get(timeout=_SPACING)
                self._closing.put(None)

    def close(self) -> None:
        self._closing.put(None)
        self._requests.put(False)
        self._thread.join(RECONNECT)


class Listener:
    """Counts notices.

    A session that a pooler shares out cannot listen for one client. There the count rises with the
    time instead, so that a runner polls.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self._lock = Lock()
        self._connection: Connection | None = None
        self._can_listen = True
        self._next_try = 0.0
        self._heard = 0

    def changes(self) -> int:
        self._server.check_open()
        with self._lock:
            if not self._can_listen:
                return int(monotonic() / _POLL_INTERVAL)
            try:
                if self._connection:
                    self._heard += len(list(self._connection.notifies(timeout=0)))
                elif monotonic() >= self._next_try:
                    self._listen()
                    self._heard += 1  # For whatever was said while nobody listened.
            except psycopg.Error as error:
                self._disconnect()
                if interrupt := wrapped_interrupt(error):
                    raise interrupt from None
                self._next_try = monotonic() + RECONNECT
            except BaseException:
                self._disconnect()
                raise
            return self._heard

    def _listen(self) -> None:
        self._connection = self._server.connect()
        if self._connection.is_shared:
            self._can_listen = False
            self._disconnect()
        else:
            channel = Identifier(self._server.schema.store_id)
            self._connection.execute(SQL("LISTEN {}").format(channel))

    def _disconnect(self) -> None:
        connection = self._connection
        self._connection = None
        if connection:
            connection.close()

    def close(self) -> None:
        with self._lock:
            self._disconnect()
