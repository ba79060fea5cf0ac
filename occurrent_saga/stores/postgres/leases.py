"""Workers as leases on the database's clock.

This process counts a lease from before it asked for it, so it gives the lease up before the
database does. One that has lapsed here is never renewed.
"""

from contextlib import suppress
from datetime import timedelta
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from time import monotonic
from uuid import uuid4

from ...model.errors import StoreError
from .server import Server

_RENEWALS = 5
"""Renewals in the length of one lease."""
_LEAVE_TIMEOUT = 1
"""Seconds to wait for the server when leaving. Leaving only spares others the rest of a lease."""


class Leases:
    def __init__(self, server: Server, length: timedelta) -> None:
        self._server = server
        self._length = length
        self._seconds = length.total_seconds()
        self._ends: dict[str, float] = {}
        self._lock = Lock()
        self._stop = SimpleQueue[None]()
        if not server.read_only:
            Thread(target=self._keep_renewing, name="saga-heartbeat", daemon=True).start()

    def join(self) -> str:
        worker = uuid4().hex[:16]
        asked = monotonic()
        self._server.run(
            "WITH dead AS (DELETE FROM saga_workers WHERE expires < now() - interval '1 hour')"
            " INSERT INTO saga_workers VALUES (?, now() + ?) ON CONFLICT DO NOTHING",
            [worker, self._length],
        )
        with self._lock:
            self._ends[worker] = asked + self._seconds
        return worker

    def holds(self, worker: str) -> bool:
        with self._lock:
            return monotonic() < self._ends.get(worker, 0)

    def leave(self, worker: str) -> None:
        with self._lock:
            self._ends.pop(worker, None)
        self._server.run("DELETE FROM saga_workers WHERE id = ?", [worker], timeout=_LEAVE_TIMEOUT)

    def _keep_renewing(self) -> None:
        while True:
            with suppress(Empty):
                return self._stop.get(timeout=self._seconds / _RENEWALS)
            with suppress(StoreError):  # The next renewal may still be in time.
                self._renew()

    def _renew(self) -> None:
        with self._lock:
            asked = monotonic()
            self._ends = {worker: end for worker, end in self._ends.items() if asked < end}
            workers = list(self._ends)
        for worker in workers:
            renewed = self._server.run(
                "UPDATE saga_workers SET expires = now() + ? WHERE id = ? AND expires > now()"
                " RETURNING id",
                [self._length, worker],
            )
            with self._lock:
                if renewed and monotonic() < self._ends.get(worker, 0):
                    self._ends[worker] = asked + self._seconds
                else:
                    self._ends.pop(worker, None)

    def close(self) -> None:
        self._stop.put(None)
        for worker in list(self._ends):
            with suppress(StoreError):  # Then its lease runs out.
                self.leave(worker)
