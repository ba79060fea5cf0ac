"""Connections to the server, and riding out their loss.

Outside `transaction`, each statement is a commit of its own. One whose connection drops is run
again, and the first may still reach the server later. Where that would matter, use `Writer`.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import local
from time import monotonic, sleep
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool, PoolTimeout

from ...model.errors import ConflictError, StoreError
from .connection import Connection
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
_IN_DOUBT = " A write that was under way may or may not be stored."


class Server:
    def __init__(
        self, dsn: str, schema: Schema, *, read_only: bool, patience: float, connections: int
    ) -> None:
        self.schema, self.patience, self.read_only = schema, patience, read_only
        self._options: dict[str, Any] = _DEFAULTS | _parse(dsn)
        self._options |= {"client_encoding": "UTF8", "autocommit": True}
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
        connection.configure(read_only=self.read_only, lock_timeout=self.patience)

    def run(
        self,
        sql: str,
        params: Sequence[Any] = (),
        *,
        often: bool = False,
        patience: float | None = None,
    ) -> list[Any]:
        """Run a statement that does no harm when it is run twice, or late."""
        if connection := getattr(self._thread, "connection", None):
            return self.execute(connection, sql, params, often=often)
        return self.attempt(lambda pooled: self.execute(pooled, sql, params, often=often), patience)

    def execute(
        self, connection: Connection, sql: str, params: Sequence[Any], *, often: bool = False
    ) -> list[Any]:
        """Run a statement that takes `?` parameters, and names our tables without their schema."""
        return connection.run(self.schema.render(sql, numbered=often), params, often=often)

    def attempt(self, work: Callable[[Connection], T], patience: float | None = None) -> T:
        """Call `work` until it keeps its connection."""
        self.check_open()
        patience = self.patience if patience is None else patience
        deadline = None
        cut_off = False
        while True:
            connection = None
            try:
                connection = self._pool.getconn(RECONNECT)
                return work(connection)
            except psycopg.Error as error:
                if connection and connection.closed:
                    cut_off = True
                elif not isinstance(error, PoolTimeout):
                    if connection and self._is_made_read_only(error):
                        connection.close()  # Its session would stay so when the database is not.
                    raise self.fault(error, cut_off=cut_off) from error
                deadline = deadline or monotonic() + patience
                if monotonic() >= deadline:
                    raise self._unreachable(patience, cut_off) from error
            finally:
                if connection:
                    self._pool.putconn(connection)

    def _is_made_read_only(self, error: psycopg.Error) -> bool:
        return isinstance(error, errors.ReadOnlySqlTransaction) and not self.read_only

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
            with self.connect() as connection, connection.atomic():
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
        doubt = _IN_DOUBT if cut_off else ""
        return StoreError(f"{self} was out of reach for {seconds:g} s. {cause}.{doubt}")

    def fault(self, error: psycopg.Error, *, cut_off: bool = False) -> StoreError:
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
        cause = causes.get(type(error), "failed")
        doubt = _IN_DOUBT if cut_off else ""
        return StoreError(f"{self} {cause} ({_summary(error)}).{doubt}")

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
