"""Writes that happen exactly once, however often their connection drops.

Each thread of a store has a row in `receipts`. A write's last step is to raise that row to its own
serial number, which is even, and it is refused if the row is already higher. After a dropped
connection, a second statement settles the matter. It needs the row's lock, and so comes after a
commit that is under way. Then it either finds the write's number, or raises the row to the odd
number above, so that the write can never happen, however late it reaches the server.

Settling is itself a durable write. So when it returns, the disk and any synchronous standby have
all that was committed before it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from threading import get_ident
from typing import Any, NamedTuple
from uuid import uuid4

from ...model.errors import ConflictError, StoreError
from ..interface import RewoundError
from .connection import durable
from .faults import REWOUND, STALE
from .server import IN_DOUBT, RECONNECT, CutOffError, Retries, Server

DURABLE = durable(local=True)
NOT_DURABLE = "set_config('synchronous_commit', 'off', true)"

UNLESS_REWOUND = (
    f"WHEN (SELECT id FROM uptime WHERE one) IS DISTINCT FROM ? THEN refuse('{REWOUND}')"
)
"""A branch of a CASE. Takes the parameter `Writer.uptime`."""
UNLESS_SETTLED = f"WHEN NOT EXISTS (SELECT FROM receipt) THEN refuse('{STALE}')"
"""A branch of a CASE, which comes after those that run the statement's other writes."""

_SETTLE = (
    "INSERT INTO receipts AS r VALUES (?, ? + 1, now()) ON CONFLICT (writer) DO UPDATE"
    " SET serial = CASE r.serial + 1 WHEN excluded.serial THEN r.serial"
    "  ELSE greatest(r.serial, excluded.serial) END,"
    f" at = excluded.at RETURNING serial, {DURABLE}"
)
_AWAIT_STANDBY = (
    "INSERT INTO receipts SELECT ?, 0, now()"
    " WHERE current_setting('synchronous_standby_names') <> ''"
    f" ON CONFLICT (writer) DO UPDATE SET at = excluded.at RETURNING {DURABLE}"
)


class Receipt(NamedTuple):
    writer: str
    serial: int


def receipt_query(condition: str = "true") -> str:
    """The query `receipt`, for a WITH clause. Takes a `Receipt` as its parameters."""
    return (
        f"receipt AS (INSERT INTO receipts AS r SELECT ?, ?, now() WHERE {condition}"
        " ON CONFLICT (writer) DO UPDATE SET serial = excluded.serial, at = excluded.at"
        " WHERE r.serial < excluded.serial RETURNING 1)"
    )


class Writer:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._id = uuid4().hex
        self._serials = count(2, 2)
        self._interrupted: set[Receipt] = set()
        self.uptime = ""
        """Names the stretch of time in which the server has lost nothing. Empty until `prepare`."""

    def prepare(self) -> None:
        """Learn the server's uptime, and clear away the receipts that nobody will ask for."""
        ((self.uptime,),) = self._server.run(
            "WITH old AS (DELETE FROM receipts WHERE at < now() - interval '7 days')"
            " INSERT INTO uptime DEFAULT VALUES ON CONFLICT (one) DO UPDATE SET one = true"
            " RETURNING id"
        )

    def write(
        self, sql: str, params: Callable[[Receipt], Sequence[Any]], *, wait: bool = True
    ) -> list[Any] | Receipt:
        """Run a statement that has a `receipt_query` and tests `UNLESS_SETTLED`.

        Gives its rows, or its receipt if it was committed and the rows were lost on the way.
        """
        self.settle_interrupted()
        retries = None
        while True:
            receipt = Receipt(self._name(), next(self._serials))
            try:
                try:
                    return self._attempt(sql, params(receipt), wait=wait, repeat=False)
                except CutOffError:
                    if self._settle(receipt):
                        return receipt
            except StoreError:
                raise
            except BaseException:
                self._interrupted.add(receipt)
                raise
            retries = retries or Retries(self._server.busy_timeout)
            if not retries.pause(RECONNECT):
                raise StoreError(f"{self._server} kept losing its connections. Nothing was stored.")

    def read(self, sql: str, params: Sequence[Any]) -> list[Any]:
        """Run a frequent query that tests `UNLESS_REWOUND`."""
        self.settle_interrupted()
        return self._attempt(sql, params, wait=True, repeat=True)

    def _attempt(self, sql: str, params: Sequence[Any], *, wait: bool, repeat: bool) -> list[Any]:
        server = self._server
        execute = partial(server.execute, sql=sql, params=params, often=True)
        try:
            return server.attempt(execute, wait=wait, repeat=repeat)
        except ConflictError as error:
            if getattr(error.__cause__, "sqlstate", None) != REWOUND:
                raise
        self.prepare()
        raise RewoundError(f"{server} has crashed or failed over.")

    def _settle(self, sent: Receipt) -> bool:
        """Whether the write was committed. If it was not, it never will be."""
        try:
            ((stored, _),) = self._server.run(_SETTLE, sent)
        except StoreError as error:
            # Not its subclass, each of which says that nothing was stored.
            raise StoreError(f"{str(error).removesuffix(IN_DOUBT).strip()} {IN_DOUBT}") from error
        return bool(stored == sent.serial)

    def settle_interrupted(self) -> None:
        """The server may still be running a write whose caller has left. See that it is over."""
        if self._interrupted:
            for receipt in list(self._interrupted):
                self._settle(receipt)
                self._interrupted.discard(receipt)

    def await_standby(self) -> None:
        """Wait until the synchronous standbys, if there are any, have all that can be read here."""
        self._server.run(_AWAIT_STANDBY, [self._name()], often=True)

    def _name(self) -> str:
        return f"{self._id}-{get_ident()}"
