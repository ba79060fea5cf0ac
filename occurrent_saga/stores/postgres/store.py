"""The SQL store in the dialect of PostgreSQL."""

from asyncio import AbstractEventLoop
from collections.abc import Callable, Collection, Sequence
from copy import copy
from datetime import timedelta
from functools import partial
from itertools import chain, repeat
from typing import Any, Self, TypeVar
from urllib.parse import quote, urlencode

from ...model.errors import StoreError
from ...model.events import Key
from ...model.moments import CENTURY, LONGEST_LOCK_WAIT, require_duration
from ..sizes import too_large
from ..sql import ROW_OF_I, Run, SqlStore
from ..values import FORMAT, Batch, IdPattern, Quota, Row, Scope, Work
from . import commits, polls, row_locks
from .faults import locked
from .joined import Joined
from .leases import Leases
from .notices import Announcer, Listener, is_news
from .schema import Schema
from .server import Retries, Server
from .tables import parameters, subquery
from .writer import NOT_DURABLE, UNLESS_SETTLED, Receipt, Writer, receipt_query

T = TypeVar("T")

_FITS = "sum(coalesce(octet_length(i.state), 0) + octet_length(i.progress)) OVER () <= ?"
_RELEASE_TIMEOUT = 0.01
"""Seconds for which `release` tries again, for rows that another runner was just writing."""


class PostgresStore(SqlStore):
    """Keeps its tables in `schema`, which it creates. `read_only` creates and changes nothing.

    A dead or frozen worker's claims lapse after `lease`. A call waits up to `busy_timeout` for a
    lock, or for a server that has gone away. The pool holds at most `connections`.

    `dsn` is a URL or `key=value` pairs, as libpq reads them, and `PG*` variables and `~/.pgpass`
    fill the gaps. No error or repr shows the password. Unless the DSN says otherwise, a connection
    that is silent for about 15 seconds counts as dropped. `busy_timeout` is 24 days at most, and a
    pooler's own queueing adds to it. A store from before a `fork` raises in the child.

    Leases run on the database's clock, and are renewed five times in their length. Behind a pooler,
    the store leaves no setting, lock, prepared statement or LISTEN on a session. If the connection
    drops during `prune`, its count may be too low.

    A database that is set read-only gives `StoreError`. PostgreSQL applies that setting to new
    sessions only, so end the open ones too. A commit, or a duplicate, is acknowledged only once any
    synchronous standby has it. Its own connections wait 10 ms for a lock, and then give up their
    other locks and try again. An idle worker looks for work once a second, in case it missed a
    notice.
    """

    _BYTES = "octet_length({})"
    _FIND = "strpos"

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
        busy_timeout = min(require_duration(busy_timeout, "busy_timeout"), LONGEST_LOCK_WAIT)
        self.busy_timeout = busy_timeout
        self._schema = Schema(schema)
        self._server = server = Server(
            dsn,
            self._schema,
            read_only=read_only,
            busy_timeout=busy_timeout.total_seconds(),
            connections=connections,
        )
        self._writer = Writer(server)
        self._leases = Leases(server, min(lease, CENTURY))
        self._listener = Listener(server)
        self._announcer = Announcer(server)
        self._joined: Joined | None = None
        try:
            server.attempt(partial(self._schema.open, create=not read_only))
            if not read_only and self._schema.format == FORMAT:
                self._writer.prepare()
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"PostgresStore({self._server.address!r}, schema={self._schema.name!r})"

    @property
    def url(self) -> str:
        """The store's address as the command line takes it, without its password."""
        parameters = {**self._server.parameters, "schema": self._schema.name}
        return f"postgresql://?{urlencode(parameters, quote_via=quote, safe='/')}"

    @property
    def has_password(self) -> bool:
        """Whether the DSN held one."""
        return self._server.has_password

    def within(self, transaction: object, loop: AbstractEventLoop | None = None) -> Self:
        """This store, reading and committing in a psycopg transaction that the caller will end.

        An async connection is used on `loop`, which must be running in another thread.

        This is what `publish(within=)` uses. The store never commits the transaction, and neither
        uses nor changes the connection's settings. An observer hears of the event even if you roll
        back.

        If another writer changes the instance first, the event is decided again under READ
        COMMITTED. It raises `StoreError` under a stricter level, on a deadlock, on a dropped
        connection, and in autocommit mode with no transaction open. Anything but psycopg 3's
        connection or transaction raises `TypeError`. If a signal handler raises during the call,
        the event is in the transaction whole or not at all, but close the connection.

        Until you commit, a publish to the same instances waits for up to `busy_timeout`, even in
        your own thread. Workers and `prune` skip them, and come back later.
        """
        self._server.check_open()
        self._migrate()
        self._writer.settle_interrupted()
        joined = copy(self)
        joined._joined = Joined(self._server, transaction, loop)
        return joined

    # The dialect

    def _format(self, *, refresh: bool = False) -> int:
        if refresh:
            self._server.attempt(self._schema.refresh, writes=False)
        return self._schema.format

    def _migrate(self) -> None:
        if self._writer.uptime:
            return
        if self._server.read_only:
            raise StoreError(f"{self._server} is read-only here.")
        # A short wait for the tables holds up the processes that use them least. But only one
        # longer than a second makes an autovacuum give way.
        waits = chain([0.05, 0.1, 0.2, 0.4, 0.8], repeat(2.0))
        self._server.attempt(lambda connection: self._schema.migrate(connection, next(waits)))
        self._writer.prepare()

    def _fetch(self, sql: str, params: Sequence[Any], often: bool) -> list[Any]:
        if self._joined:
            return self._joined.run(sql, params)
        self._writer.settle_interrupted()
        return self._server.run(sql, params, often=often, writes=False)

    def _transact(self, work: Callable[[Run], T]) -> T:
        self._migrate()
        return self._server.transact(work)

    def _table(self, rows: Sequence[Sequence[Any]], **columns: type) -> tuple[str, list[Any]]:
        named = tuple(columns.items())
        return subquery(named, len(rows) == 1), parameters(named, rows)

    def _join(self, table: str, alias: str, on: str, kind: str = "INNER") -> str:
        found = f"SELECT * FROM {table} {alias} WHERE {on} OFFSET 0"
        return f"{kind} JOIN LATERAL ({found}) {alias} ON true"

    def _id_matches(self, pattern: IdPattern) -> tuple[str, list[Any]]:
        return "id ~ ?", [pattern.regex.pattern]

    def _unless_locked(self, condition: str) -> str:
        unlocked = f"SELECT ctid FROM saga_instances WHERE {condition} FOR UPDATE SKIP LOCKED"
        return f"ctid = ANY(ARRAY({unlocked}))"

    # Instances and events

    def commit(self, batch: Batch) -> None:
        if self._joined:
            self._joined.commit(batch, self._commit_alone)
        else:
            self._commit_alone(batch)

    def _commit_alone(self, batch: Batch) -> None:
        self._migrate()
        if statement := commits.statement(batch, self._writer.uptime):
            sql, params = statement
            self._writer.write(sql, lambda receipt: [*receipt, *params], wait=batch.wait)
            if is_news(batch):
                self._announcer.announce()

    def load(self, keys: Sequence[Key], max_bytes: int | None = None) -> list[Row]:
        rows, params = self._rows_by_key(keys)
        if max_bytes is None:
            return self._rows(self._read(f"SELECT {ROW_OF_I} FROM {rows}", params, often=True))
        # Rows that are too large come back without their texts. Measuring does not read those.
        columns = [
            f"CASE WHEN fits THEN {name} END" if name in ("state", "progress") else name
            for name in Row.__struct_fields__
        ]
        sql = f"SELECT {', '.join(columns)} FROM (SELECT {ROW_OF_I}, {_FITS} AS fits FROM {rows}) i"
        found = self._rows(self._read(sql, [max_bytes, *params], often=True))
        if found and found[0].progress is None:
            raise too_large(max_bytes)
        return found

    def reserve(self, keys: Sequence[Key]) -> list[Row]:
        self._migrate()
        sql, params = self._reserve_statement(keys)
        if self._joined:
            return self._rows(self._joined.run(sql, params))
        self._writer.settle_interrupted()
        found = self._server.run(f"{sql}, {NOT_DURABLE}", params, wait=False)
        return self._rows([row[:-1] for row in found])

    def locked(self, keys: Sequence[Key], *, again: bool = False) -> set[Key]:
        self._migrate()
        return row_locks.locked(self._server, keys, again)

    def seen(self, ids: Sequence[Key]) -> set[Key]:
        found = super().seen(ids)
        # A commit can be read before any standby has it, if its session ended while it waited. To
        # call an event a duplicate is to acknowledge it, so that waits as the commit would have.
        if found and not self._server.read_only:
            self._writer.await_standby()
        return found

    # Claims

    def join(self) -> str:
        self._migrate()
        return self._leases.join()

    def leave(self, worker: str) -> None:
        self._leases.leave(worker)
        self._announcer.announce()

    def holds(self, worker: str) -> bool:
        return not self._server.is_inherited() and self._leases.holds(worker)

    def live_workers(self) -> set[str]:
        return {id for (id,) in self._read("SELECT id FROM saga_workers w WHERE expires > now()")}

    def poll(self, worker: str, scope: Scope, quotas: Sequence[Quota]) -> Work:
        self._migrate()
        look = polls.look_params(scope, self._writer.uptime)
        quotas = [quota for quota in quotas if quota.queue.saga in scope and quota.limit > 0]
        if not (quotas and self._leases.holds(worker)):
            return polls.read_work(self._writer.read(polls.LOOK, look))

        def params(receipt: Receipt) -> list[Any]:
            return polls.claim_params(worker, scope, quotas, receipt) + look

        sql = polls.claim_and_look(len(quotas) == 1)
        while isinstance(found := self._writer.write(sql, params), Receipt):
            self._server.run(polls.UNDO_CLAIM, [worker, found.serial])
        return polls.read_work(found)

    def release(self, worker: str, keep: Collection[Key]) -> None:
        self._migrate()
        claims, params = self._claims_except(worker, keep)
        sql = (
            f"WITH claims AS (SELECT ctid FROM saga_instances WHERE {claims}),"
            " released AS (UPDATE saga_instances SET owner = NULL, repeatable = false"
            f" WHERE {self._unless_locked('ctid = ANY(ARRAY(SELECT * FROM claims))')} RETURNING 1),"
            f" {receipt_query()}"
            " SELECT (SELECT count(*) FROM claims) - (SELECT count(*) FROM released),"
            f" CASE {UNLESS_SETTLED} END"
        )
        retries = None
        while True:
            found = self._writer.write(sql, lambda receipt: [*params, *receipt])
            self._announcer.announce()
            if isinstance(found, Receipt):
                continue
            if not (left := found[0][0]):
                return
            retries = retries or Retries(_RELEASE_TIMEOUT)
            if not retries.pause(_RELEASE_TIMEOUT):
                raise locked(self._server, f"{left} of a worker's claims could not be released")

    def due(self, scope: Scope, until: int, limit: int) -> list[tuple[str, str, int]]:
        table, params = self._table(list(scope.items()), saga=str, edition=int)
        return self._read(
            f"SELECT k.saga, id, due FROM {table} k, LATERAL (SELECT id, due"
            " FROM saga_instances i WHERE saga = k.saga AND needs <= k.edition AND due <= ?"
            " ORDER BY due LIMIT ?) first ORDER BY due LIMIT ?",
            [*params, until, limit, limit],
            often=True,
        )

    def changes(self) -> int:
        return self._listener.changes()

    def scrub(self) -> None:
        """Does nothing. The files are the server's, and only its administrator can clear them."""

    def close(self) -> None:
        if not self._server.is_inherited():  # Or else the connections are the parent's.
            self._leases.close()
            self._announcer.close()
            self._server.close()
            self._listener.close()
