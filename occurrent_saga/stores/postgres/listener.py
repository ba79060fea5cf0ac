"""Hearing of other processes' commits. Only a hint: a runner that hears nothing still polls."""

from threading import Lock
from time import monotonic

import psycopg
from psycopg.sql import SQL, Identifier

from .server import Connection, Server

_RECONNECT = 0.5


class Listener:
    def __init__(self, server: Server) -> None:
        self._server, self._lock = server, Lock()
        self._connection: Connection | None = None
        self._heard, self._next_try = 0, 0.0

    def changes(self) -> int:
        self._server.check_open()
        with self._lock:
            try:
                if self._connection:
                    self._heard += sum(1 for _ in self._connection.notifies(timeout=0))
                elif monotonic() >= self._next_try:
                    self._connection = self._server.connect()
                    channel = Identifier(self._server.store_id)
                    self._connection.execute(SQL("LISTEN {}").format(channel))
                    self._heard += 1  # For whatever was said while nobody listened.
            except psycopg.Error:
                self._disconnect()
                self._next_try = monotonic() + _RECONNECT
            return self._heard

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def close(self) -> None:
        with self._lock:
            self._disconnect()
