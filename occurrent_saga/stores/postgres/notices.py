"""Telling other processes of new work. Only a hint: a runner that hears nothing still polls."""

from contextlib import suppress
from threading import Event, Lock, Thread
from time import monotonic

import psycopg
from psycopg.sql import SQL, Identifier

from ...model.errors import StoreError
from ..interface import Batch
from .connection import Connection
from .server import RECONNECT, Server

NOTIFY = "SELECT pg_notify(?, NULL)"
_SPACING = 0.02
"""The least seconds between two notices. One stands for all the commits since the last."""
_POLL_INTERVAL = 0.1
"""Seconds between looks for work, where there is no listening."""


def is_news(batch: Batch) -> bool:
    """Whether it may leave something to claim, or move a timer."""
    return any(
        (row.ready is not None and row.owner is None) or (row.due is not None and batch.entries)
        for rows in (batch.created, batch.changed, batch.worked)
        for row in rows
    )


class Announcer:
    """Notifies apart from the commits.

    A transaction that notifies holds one lock of the whole server until it is on disk. Commits that
    did so would reach the disk one by one, and not in groups.
    """

    def __init__(self, server: Server) -> None:
        self._server, self._bell = server, Event()
        self._news, self._closing = False, Event()
        self._thread = Thread(target=self._work, name="saga-announcer", daemon=True)
        self._thread.start()

    def announce(self) -> None:
        if not self._news:
            self._news = True
            self._bell.set()

    def _work(self) -> None:
        while self._news or not self._closing.is_set():
            self._bell.wait(0 if self._closing.is_set() else None)
            self._bell.clear()
            if self._news:
                self._news = False
                with suppress(StoreError):
                    self._server.run(NOTIFY, [self._server.store_id], often=True, patience=0)
                self._closing.wait(_SPACING)

    def close(self) -> None:
        self._closing.set()
        self._bell.set()
        self._thread.join(RECONNECT)


class Listener:
    """Counts notices.

    A session that a pooler shares out cannot listen for one client. There the count rises with the
    time instead, so that a runner polls.
    """

    def __init__(self, server: Server) -> None:
        self._server, self._lock = server, Lock()
        self._connection: Connection | None = None
        self._heard, self._next_try = 0, 0.0
        self._can_listen = True

    def changes(self) -> int:
        self._server.check_open()
        with self._lock:
            if not self._can_listen:
                return int(monotonic() / _POLL_INTERVAL)
            try:
                if self._connection:
                    self._heard += sum(1 for _ in self._connection.notifies(timeout=0))
                elif monotonic() >= self._next_try:
                    self._listen()
                    self._heard += 1  # For whatever was said while nobody listened.
            except psycopg.Error:
                self._disconnect()
                self._next_try = monotonic() + RECONNECT
            return self._heard

    def _listen(self) -> None:
        self._connection = self._server.connect()
        if self._connection.is_shared:
            self._can_listen = False
            self._disconnect()
        else:
            self._connection.execute(SQL("LISTEN {}").format(Identifier(self._server.store_id)))

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def close(self) -> None:
        with self._lock:
            self._disconnect()
