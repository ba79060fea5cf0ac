"""Connections to the server, and riding out their loss.

Outside `transaction`, each statement is a commit of its own, so a process that freezes between two
holds no lock. A statement whose connection drops is run again only after the server process that
had it is gone. So by then it has either happened or never will.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from secrets import randbits
from threading import local
from time import monotonic, sleep
from typing import Any, TypeVar

import psycopg
from psycopg import ClientCursor, RawCursor, errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.numeric import Int8BinaryDumper
from psycopg_pool import ConnectionPool, PoolTimeout

from ...model.errors import ConflictError, StoreError
from .schema import Schema

T = TypeVar("T")

STALE, REWOUND = "SG001", "SG002"
"""The codes with which our own statements refuse a commit."""
_CONFLICTS = (STALE, REWOUND, errors.UniqueViolation.sqlstate, errors.DeadlockDetected.sqlstate)
RECONNECT = 0.5
"""Seconds between tries to connect. Left alone, the pool would wait longer each time."""

_DEFAULTS = {
    "fallback_application_name": "occurrent-saga",
    "connect_timeout": 10,
    "target_session_attrs": "primary",
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 15_000,
}
_SETTINGS = {
    "default_transaction_isolation": "read committed",
    # A plan is made once, perhaps for an empty table, and must still be right at a million rows.
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
    # A client that freezes in a transaction, or with an answer half read, must not keep its locks.
    "idle_in_transaction_session_timeout": "15s",
    "tcp_user_timeout": "15s",
}


class Connection(psycopg.Connection[Any]):
    badge: int
    """The key of an advisory lock that its session holds, by which another session can find it."""
    prepared: RawCursor[Any]


class Server:
    def __init__(
        self, dsn: str, schema: Schema, *, read_only: bool, patience: float, connections: int
    ) -> None:
        self.schema, self.patience, self.read_only = schema, patience, read_only
        self._options: dict[str, Any] = _DEFAULTS | _parse(dsn)
        self._options |= {"client_encoding": "UTF8", "autocommit": True}
        self._settings = _SETTINGS | {
            "default_transaction_read_only": str(read_only),
            "lock_timeout": f"{max(patience * 1000, 1):.0f}ms",
        }
        where = (f"{it}={self._options.get(it)}" for it in ("host", "port", "dbname"))
        self.address = " ".join(it for it in where if not it.endswith("=None"))
        self._pid, self._thread = os.getpid(), local()
        self._pool = ConnectionPool(
            connection_class=Connection,
            kwargs=self._options,
            configure=self._configure,
            min_size=1,
            max_size=connections,
            num_workers=1,
            reconnect_timeout=RECONNECT,
            open=False,
        )
        try:
            with self.connect() as connection:
                self.store_id = schema.open(connection, create=not read_only)
            self._pool.open(wait=True)
        except psycopg.Error as error:
            raise self.fault(error) from error

    def connect(self) -> Connection:
        """A connection outside the pool."""
        connection = Connection.connect(**self._options)
        try:
            self._configure(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _configure(self, connection: Connection) -> None:
        connection.badge, connection.prepared = randbits(63), RawCursor(connection)
        connection.adapters.register_dumper(int, Int8BinaryDumper)  # One plan for every size.
        connection.execute(
            "SELECT pg_advisory_lock(%s),"
            " (SELECT count(set_config(n, v, false)) FROM unnest(%s::text[], %s::text[]) s(n, v)),"
            " CASE current_setting('synchronous_commit')"
            "  WHEN 'off' THEN set_config('synchronous_commit', 'on', false) END",
            [connection.badge, list(self._settings), list(self._settings.values())],
        )

    def run(
        self,
        sql: str,
        params: Sequence[Any] = (),
        *,
        often: bool = False,
        patience: float | None = None,
    ) -> list[Any]:
        """Run a statement that does no harm when it is run twice."""
        if connection := getattr(self._thread, "connection", None):
            return self.execute(connection, sql, params, often=often)
        return self.attempt(lambda it, _: self.execute(it, sql, params, often=often), patience)

    def execute(
        self, connection: Connection, sql: str, params: Sequence[Any], *, often: bool = False
    ) -> list[Any]:
        """One that is run `often` is planned once. Any other is planned for its values."""
        cursor = connection.prepared if often else ClientCursor(connection)
        cursor.execute(self.schema.render(sql, numbered=often), params, prepare=often)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def attempt(self, work: Callable[[Connection, bool], T], patience: float | None = None) -> T:
        """Call `work` until it keeps its connection. It is told if an earlier call was cut off."""
        self.check_open()
        lost: list[int] = []
        deadline, patience = None, self.patience if patience is None else patience
        while True:
            connection = None
            try:
                connection = self._pool.getconn(RECONNECT)
                for badge in lost:
                    self._terminate(connection, badge)
                return work(connection, bool(lost))
            except psycopg.Error as error:
                if connection and connection.broken:
                    lost.append(connection.badge)
                elif not isinstance(error, PoolTimeout):
                    raise self.fault(error) from error
                deadline = deadline or monotonic() + patience
                if monotonic() >= deadline:
                    raise self._unreachable(patience, bool(lost)) from error
            finally:
                if connection:
                    self._pool.putconn(connection)

    def _terminate(self, connection: Connection, badge: int) -> None:
        sql = (
            "SELECT pg_terminate_backend(pid) FROM pg_locks"
            " WHERE locktype = 'advisory' AND classid::bigint = ? AND objid::bigint = ?"
        )
        for _ in self.pauses("did not end the session of a dropped connection"):
            if not self.execute(connection, sql, divmod(badge, 2**32)):
                return

    def pauses(self, complaint: str) -> Iterator[None]:
        """Yields at once, and then after growing pauses, until patience runs out."""
        deadline, pause = monotonic() + self.patience, 0.001
        yield
        while monotonic() < deadline:
            sleep(pause := min(pause * 1.5, 0.05))
            yield
        raise StoreError(f"{self} {complaint} within {self.patience:g} s.")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make this thread's statements one commit, on a new connection. It is not retried."""
        self.check_open()
        try:
            with self.connect() as connection, connection.transaction():
                self._thread.connection = connection
                yield
        except psycopg.Error as error:
            raise self.fault(error) from error
        finally:
            self._thread.connection = None

    def _unreachable(self, seconds: float, cut_off: bool) -> StoreError:
        try:  # The pool does not say why it has no connection.
            self.connect().close()
            cause = "Its connections kept dropping, or were all in use"
        except psycopg.Error as error:
            cause = _summary(error)
        doubt = " A write that was under way may or may not be stored." if cut_off else ""
        return StoreError(f"{self} was out of reach for {seconds:g} s. {cause}.{doubt}")

    def fault(self, error: psycopg.Error) -> StoreError:
        if error.sqlstate in _CONFLICTS:
            return ConflictError(f"Another writer came first ({_summary(error)}).")
        causes: dict[type, str] = {
            errors.LockNotAvailable: "stayed locked by another transaction. Keep those short",
            errors.DiskFull: "cannot grow, as the disk is full. Make room, and try again",
            errors.ReadOnlySqlTransaction: "is read-only here",
            errors.InsufficientPrivilege: "is closed to this role. Grant it what it lacks",
            errors.UndefinedTable: "is not in this database",
            psycopg.OperationalError: "cannot be reached",
        }
        return StoreError(f"{self} {causes.get(type(error), 'failed')} ({_summary(error)}).")

    def check_open(self) -> None:
        if self.is_inherited():
            raise StoreError("This store was opened before a fork. Open one in each process.")
        if self._pool.closed:
            raise StoreError(f"{self} is closed.")

    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    def close(self) -> None:
        self._pool.close()

    def __str__(self) -> str:
        return f"The store {self.schema.quoted} in PostgreSQL ({self.address or 'default address'})"


def _parse(dsn: str) -> dict[str, Any]:
    """libpq quotes what it cannot read, and takes part of an unescaped password for an address."""
    try:
        options = conninfo_to_dict(dsn)
    except (psycopg.Error, UnicodeError):
        options = None
    if options is None or not (
        re.fullmatch(r"[\d,]*", str(options.get("port", "")))
        and "@" not in f"{options.get('host')}{options.get('dbname')}"[1:]
    ):
        raise StoreError(
            "The DSN cannot be read. Write postgresql://user:password@host:port/database, with "
            "special characters percent-encoded, or key=value pairs."
        )
    return options


def _summary(error: psycopg.Error) -> str:
    """Without the details, which quote users' data."""
    return error.diag.message_primary or " ".join(str(error).split())
