"""Running statements on the server, and riding out locks and lost connections.

Outside `transact`, each statement is a commit of its own. None waits long for a lock: it fails,
frees its connection and its own locks, and is run again after a pause. One whose connection drops
is run again too, and the first may still reach the server later. Where that matters, use `Writer`.
"""

import os
import re
from _thread import start_new_thread
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from threading import current_thread, main_thread
from time import monotonic, sleep
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from ...model.errors import StoreError
from ..patience import LONGEST_WAIT
from ..sql import Run
from .connection import Connection
from .faults import fault, is_lock_timeout, summary, wrapped_interrupt
from .pool import NoConnectionError, Pool
from .schema import Schema

T = TypeVar("T")

RECONNECT = 0.5
"""The most seconds between two tries to connect."""
_LONGEST_LOCK_PAUSE = 0.1

_DEFAULTS = {
    "fallback_application_name": "occurrent-saga",
    "connect_timeout": 10,
    "target_session_attrs": "primary",
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 15_000,
}
_PUBLIC = (
    *("user", "host", "hostaddr", "port", "dbname", "service", "passfile"),
    *("sslmode", "sslrootcert", "sslcert", "sslkey"),
)
IN_DOUBT = "A write that was under way may or may not be stored."


class CutOffError(StoreError):
    """The connection dropped during a statement, which may or may not be committed."""


class Retries:
    """Pauses that grow, for up to `seconds` from the first."""

    def __init__(self, seconds: float) -> None:
        self._deadline = monotonic() + seconds
        self._pause = 0.001

    def pause(self, longest: float) -> bool:
        """False, at once, if the time has run out."""
        left = self._deadline - monotonic()
        if left <= 0:
            return False
        self._pause = min(self._pause * 2, longest)
        sleep(min(self._pause, left))
        return True


class Server:
    def __init__(
        self, dsn: str, schema: Schema, *, read_only: bool, busy_timeout: float, connections: int
    ) -> None:
        self.schema = schema
        self.busy_timeout = busy_timeout
        self.read_only = read_only
        self._options: dict[str, Any] = _DEFAULTS | _parse(dsn)
        self._options |= {"client_encoding": "UTF8", "autocommit": True}
        given = [name for name in ("host", "port", "dbname") if name in self._options]
        self.address = " ".join(f"{name}={self._options[name]}" for name in given)
        self.has_password = "password" in self._options
        self.parameters = {name: self._options[name] for name in _PUBLIC if name in self._options}
        """Enough of the DSN to find the database again, and no secret."""
        self._pid = os.getpid()
        self._pool = Pool(self.connect, connections)
        try:
            self._pool.use(lambda connection: None, 0)  # An absent server is not waited for yet.
        except NoConnectionError as error:
            raise fault(self, psycopg.OperationalError(str(error))) from error
        except psycopg.Error as error:
            raise fault(self, error) from error

    def connect(self) -> Connection:
        """A connection outside the pool."""
        return _away_from_signals(self._connect)

    def _connect(self) -> Connection:
        connection = Connection.connect(**self._options)
        try:
            connection.configure(read_only=self.read_only)
        except BaseException:
            connection.close()
            raise
        return connection

    def run(
        self,
        sql: str,
        params: Sequence[Any] = (),
        *,
        often: bool = False,
        wait: bool = True,
        timeout: float | None = None,
        writes: bool = True,
    ) -> list[Any]:
        """Run a statement that does no harm when it is run twice, or late."""
        return self.attempt(
            lambda connection: self.execute(connection, sql, params, often=often),
            wait=wait,
            timeout=timeout,
            writes=writes,
        )

    def transact(self, work: Callable[[Run], T]) -> T:
        """Make the statements of `work` one commit. They must do no harm when run twice."""
        return self.attempt(
            lambda connection: connection.atomic(lambda: work(partial(self.execute, connection)))
        )

    def execute(
        self, connection: Connection, sql: str, params: Sequence[Any], *, often: bool = False
    ) -> list[Any]:
        """Run a statement that takes `?` parameters, and names our tables without their schema."""
        return connection.run(self.schema.render(sql, numbered=often), params, often=often)

    def attempt(
        self,
        work: Callable[[Connection], T],
        *,
        wait: bool = True,
        repeat: bool = True,
        timeout: float | None = None,
        writes: bool = True,
    ) -> T:
        """Call `work` until it gets its locks and keeps its connection, for up to `timeout`.

        Without `wait`, a lock that is taken raises `LockedError`. Without `repeat`, a connection
        that drops raises `CutOffError`.
        """
        timeout = self.busy_timeout if timeout is None else timeout
        retries = None
        doubt = ""
        while True:
            self.check_open()
            try:
                return self._pool.use(partial(self._noting_drops, work), RECONNECT)
            except psycopg.Error as error:
                timeout = min(timeout, LONGEST_WAIT.get())
                retries = retries or Retries(timeout)
                if interrupt := wrapped_interrupt(error):
                    raise interrupt from None
                if isinstance(error, _DroppedError):
                    if not repeat:
                        raise CutOffError(f"{self} lost its connection. {IN_DOUBT}") from error
                    doubt = f" {IN_DOUBT}" if writes and not self.read_only else ""
                elif not isinstance(error, NoConnectionError):
                    if wait and is_lock_timeout(error) and retries.pause(_LONGEST_LOCK_PAUSE):
                        continue
                    raise fault(self, error) from error
                if not retries.pause(RECONNECT):
                    raise StoreError(
                        f"{self} was out of reach for {timeout:g} s. {summary(error)}.{doubt}"
                    ) from error

    def _noting_drops(self, work: Callable[[Connection], T], connection: Connection) -> T:
        try:
            return work(connection)
        except psycopg.Error as error:
            if connection.closed:
                raise _DroppedError("Its connections kept dropping") from error
            if isinstance(error, errors.ReadOnlySqlTransaction) and not self.read_only:
                connection.close()  # Its session would stay read-only when the database is not.
            raise

    def check_open(self) -> None:
        if self.is_inherited():
            raise StoreError("This store was opened before a fork. Open one in each process.")
        if self._pool.is_closed:
            raise StoreError(f"{self} is closed.")

    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    def close(self) -> None:
        self._pool.close()

    def __str__(self) -> str:
        return f"The store {self.schema.quoted} in PostgreSQL ({self.address or 'default address'})"


class _DroppedError(psycopg.OperationalError):
    pass


def _away_from_signals(connect: Callable[[], Connection]) -> Connection:
    """While psycopg connects, it takes any exception for its own, even a signal handler's.

    Those run only in the main thread, so that one has another thread connect for it.
    """
    if current_thread() is not main_thread():
        return connect()
    outcomes = SimpleQueue[Connection | BaseException]()

    def work() -> None:
        try:
            outcomes.put(connect())
        except BaseException as error:
            outcomes.put(error)

    try:
        start_new_thread(work, ())  # `Thread.start` is not safe from such an exception either.
    except RuntimeError as error:
        if "new thread" not in str(error):
            raise
        return connect()  # No thread can start, as when the program is exiting.
    outcome = outcomes.get()
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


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
