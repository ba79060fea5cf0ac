"""Workers as leases on the database's clock.

This process counts a lease from before it asked for it, so it gives the lease up before the
database does. One that has lapsed here is never renewed.
"""

from contextlib import suppress
from datetime import timedelta
from threading import Event, Lock, Thread
from time import monotonic
from uuid import uuid4

from ...model.errors import StoreError
from .server import Server

_BEATS = 5
"""Renewals in the length of one lease."""
_FAREWELL = 1
"""Seconds to wait for the server when leaving. Leaving only spares others the rest of a lease."""


class Leases:
    def __init__(self, server: Server, length: timedelta) -> None:
        self._server, self._length, self._seconds = server, length, length.total_seconds()
        self._ends: dict[str, float] = {}
        self._lock, self._closing = Lock(), Event()
        self._heart: Thread | None = None

    def join(self) -> str:
        worker, asked = uuid4().hex[:16], monotonic()
        self._server.run(
            "WITH dead AS (DELETE FROM workers WHERE expires < now() - interval '1 hour')"
            " INSERT INTO workers VALUES (?, now() + ?) ON CONFLICT DO NOTHING",
            [worker, self._length],
        )
        with self._lock:
            self._ends[worker] = asked + self._seconds
            if self._heart is None:
                self._heart = Thread(target=self._beat, name="saga-heartbeat", daemon=True)
                self._heart.start()
        return worker

    def holds(self, worker: str) -> bool:
        with self._lock:
            return monotonic() < self._ends.get(worker, 0)

    def leave(self, worker: str) -> None:
        with self._lock:
            self._ends.pop(worker, None)
        self._server.run("DELETE FROM workers WHERE id = ?", [worker], patience=_FAREWELL)

    def _beat(self) -> None:
        while not self._closing.wait(self._seconds / _BEATS):
            with suppress(StoreError):  # The next beat may still be in time.
                self._renew()

    def _renew(self) -> None:
        with self._lock:
            asked = monotonic()
            self._ends = {worker: end for worker, end in self._ends.items() if asked < end}
            workers = list(self._ends)
        for worker in workers:
            renewed = self._server.run(
                "UPDATE workers SET expires = now() + ? WHERE id = ? AND expires > now()"
                " RETURNING id",
                [self._length, worker],
            )
            with self._lock:
                if renewed and monotonic() < self._ends.get(worker, 0):
                    self._ends[worker] = asked + self._seconds
                else:
                    self._ends.pop(worker, None)

    def close(self) -> None:
        self._closing.set()
        for worker in list(self._ends):
            with suppress(StoreError):  # Then its lease runs out.
                self.leave(worker)
