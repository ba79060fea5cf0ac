"""The SQL store in the dialect of PostgreSQL, with its claims, and a log that never skips."""

from asyncio import AbstractEventLoop
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from copy import copy
from datetime import timedelta
from functools import cache
from typing import Any, Self

from ...model.moments import require_duration
from ..interface import Batch, Key, Scope, Work
from ..sql import ROW, SqlStore, claimed_work, editions, served
from .commits import OwnSession, packed, unpacked
from .joined import Joined
from .leases import Leases
from .notices import Announcer, Listener
from .schema import Schema
from .server import Server
from .writer import NOT_DURABLE, UNLESS_REWOUND, UNLESS_SETTLED, Receipt, Writer, receipt_query

_LOCKED_FOR = 20_000
"""Microseconds after which to look again at ready rows that another transaction has locked."""

# A transaction locks the sequence from before it draws a position until it ends.
_LOG_WRITERS = (
    "SELECT virtualtransaction FROM pg_locks WHERE relation = ?::regclass"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    " AND mode = 'RowExclusiveLock'"
)
_UNDO_CLAIM = (
    "UPDATE instances SET owner = NULL WHERE ready IS NOT NULL AND owner = ? AND claim = ?"
)


class PostgresStore(SqlStore):
    """Keeps its tables in `schema`, which it creates. `read_only` creates and changes nothing.

    A dead or frozen worker's claims lapse after `lease`. A call waits up to `busy_timeout` for a
    lock, or for a server that has gone away. The pool holds at most `connections`.
    """

    ABANDONED = "NOT EXISTS (SELECT FROM workers w WHERE w.id = owner AND w.expires > now())"

    def __init__(
        self,
        dsn: str,
        *,
        schema: str = "occurrent_saga",
        read_only: bool = False,
        lease: timedelta = timedelta(seconds=15),
        busy_timeout: timedelta = timedelta(seconds=60),
        connections: int = 8,
    ) -> None:
        if require_duration(lease, "lease") < timedelta(milliseconds=100):
            raise ValueError("lease must be 100 ms or more.")
        if connections < 2:
            raise ValueError("connections must be 2 or more, as the heartbeat needs one.")
        self._server = server = Server(
            dsn,
            Schema(schema),
            read_only=read_only,
            patience=require_duration(busy_timeout, "busy_timeout").total_seconds(),
            connections=connections,
        )
        self._leases, self._listener = Leases(server, lease), Listener(server)
        self._announcer = Announcer(server)
        self._writer = writer = Writer(server)
        self._session: OwnSession | Joined = OwnSession(server, writer, self._announcer)
        try:
            if not read_only:
                writer.prepare()
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"PostgresStore({self._server.address!r}, schema={self._server.schema.name!r})"

    def within(self, transaction: object, loop: AbstractEventLoop | None = None) -> Self:
        """This store, reading and committing in a psycopg transaction that the caller will end.

        An async connection is used on `loop`, which must be running in another thread.
        """
        joined = copy(self)
        joined._session = Joined(self._server, transaction, loop)
        return joined

    def _run(self, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        return self._session.run(sql, params)

    def _look_up(self, sql: str, params: Sequence[Any]) -> list[Any]:
        return self._session.run(sql, params, often=True)

    def _transaction(self) -> AbstractContextManager[None]:
        return self._server.transaction()

    def _table(self, rows: Sequence[Sequence[Any]], **columns: type) -> tuple[str, list[Any]]:
        return unpacked(tuple(columns.items())), [packed(rows)]

    def _join(self, table: str, alias: str, on: str, kind: str = "INNER") -> str:
        found = f"SELECT * FROM {table} {alias} WHERE {on} OFFSET 0"
        return f"{kind} JOIN LATERAL ({found}) {alias} ON true"

    def commit(self, batch: Batch) -> None:
        if any(
            (batch.events, batch.entries, batch.created, batch.changed, batch.worked, batch.removed)
        ):
            self._session.commit(batch)

    def seen(self, ids: Sequence[Key]) -> set[Key]:
        found = super().seen(ids)
        # A commit can be read before any standby has it, if its session ended while it waited. To
        # call an event a duplicate is to acknowledge it, so that waits as the commit would have.
        if found and not self._server.read_only:
            self._writer.await_standby()
        return found

    def _log_end(self) -> int:
        """Positions are drawn before their commit, so wait for all that drew one before now."""
        sequence = f"{self._server.schema.quoted}.positions"
        ((end, writers),) = self._run(
            f"SELECT (SELECT max(position) FROM events), ARRAY({_LOG_WRITERS})", [sequence]
        )
        pauses = self._server.pauses("has a transaction that published an event, and did not end")
        while writers:
            next(pauses)
            writers = set(writers) & {it for (it,) in self._run(_LOG_WRITERS, [sequence])}
        return int(end or 0)

    def join(self) -> str:
        return self._leases.join()

    def leave(self, worker: str) -> None:
        self._leases.leave(worker)
        self._announcer.announce()

    def holds(self, worker: str) -> bool:
        return not self._server.is_inherited() and self._leases.holds(worker)

    def poll(self, worker: str, scope: Scope, now: int, limit: int) -> Work:
        sql, params = _poll(self._claimable(scope), served(scope)), editions(scope)

        def values(receipt: Receipt) -> list[Any]:
            claim = [worker, receipt.serial, now, *params, limit]
            return [*claim, *receipt, *params, *params, self._writer.uptime]

        while isinstance(found := self._writer.write(sql, values), Receipt):
            self._server.run(_UNDO_CLAIM, [worker, found.serial])
        ready, due, *_ = found[0]
        rows = [it[3:] for it in found if it[3] is not None]
        if len(rows) < limit and ready is not None and ready <= now:
            ready = now + _LOCKED_FOR
        return claimed_work(rows, ready, due)

    def release(self, worker: str, keep: Collection[Key]) -> None:
        update, params = self._release_statement(worker, keep)
        self._writer.write(
            f"WITH released AS ({update} RETURNING 1), {receipt_query()}"
            f" SELECT (SELECT count(*) FROM released), CASE {UNLESS_SETTLED} END",
            lambda receipt: [*params, *receipt],
        )
        self._announcer.announce()

    def changes(self) -> int:
        return self._listener.changes()

    def close(self) -> None:
        if not self._server.is_inherited():  # Or else the connections are the parent's.
            self._leases.close()
            self._announcer.close()
            self._server.close()
            self._listener.close()


@cache
def _poll(claimable: str, served: str) -> str:
    # A row that changes during the statement gets a new address, which the update cannot see. So
    # it is never taken from a worker that joined too lately for this statement to know of it.
    return (
        "WITH claimed AS (UPDATE instances i SET orphaned = owner IS NOT NULL, owner = ?, claim = ?"
        f" WHERE ctid = ANY(ARRAY(SELECT ctid FROM instances WHERE ready <= ? AND {claimable}"
        f"  ORDER BY ready LIMIT ? FOR UPDATE SKIP LOCKED)) RETURNING {ROW}, orphaned),"
        f" {receipt_query('EXISTS (SELECT FROM claimed)')}"
        " SELECT * FROM (SELECT"
        f"  (SELECT ready FROM instances WHERE {claimable}"
        "   ORDER BY ready OFFSET (SELECT count(*) FROM claimed) LIMIT 1),"
        f"  (SELECT due FROM instances WHERE due IS NOT NULL AND {served} ORDER BY due LIMIT 1),"
        f"  CASE {UNLESS_REWOUND} WHEN NOT EXISTS (SELECT FROM claimed) THEN false {UNLESS_SETTLED}"
        f"   ELSE {NOT_DURABLE} = '' END) outlook LEFT JOIN claimed ON true"
    )
