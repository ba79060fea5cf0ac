"""One connection, which gives every statement the store's settings and leaves them to nobody else.

A direct connection has a server session to itself. It is configured once, and keeps its plans.
Behind a pooler such as PgBouncer, each transaction may get another session, which other clients use
too. There each statement runs in a transaction that carries the settings, and nothing is prepared.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import length_hint
from typing import Any, TypeVar

import psycopg
from psycopg import ClientCursor, RawCursor
from psycopg.errors import Diagnostic
from psycopg.pq import TransactionStatus
from psycopg.types.numeric import Int8BinaryDumper

T = TypeVar("T")

_FEW_ROWS = 10
_FEW_CHARACTERS = 2**14

_SETTINGS = {
    # While a statement waits, it keeps a pooled connection and its other rows' locks from others.
    "lock_timeout": "10ms",
    # A plan is made once, perhaps for an empty table, and must still be right at a million rows.
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
    # A client that freezes in a transaction must not keep its locks.
    "idle_in_transaction_session_timeout": "15s",
    # Only a warning says that a commit stopped waiting for its standby.
    "client_min_messages": "warning",
}
# Nor must a client that vanishes with a request half sent, or an answer half read.
_SOCKET_SETTINGS = {
    "tcp_keepalives_idle": "5s",
    "tcp_keepalives_interval": "2s",
    "tcp_user_timeout": "15s",
}


def durable(*, local: bool) -> str:
    """An expression that turns `synchronous_commit` on if it is off, and keeps any other value."""
    return (
        "CASE current_setting('synchronous_commit')"
        f" WHEN 'off' THEN set_config('synchronous_commit', 'on', {local}) END"
    )


def _assignments(settings: dict[str, str], *, local: bool) -> str:
    calls = [f"set_config('{name}', '{value}', {local})" for name, value in settings.items()]
    return f"SELECT {', '.join(calls)}, {durable(local=local)}"


def _is_small(params: Sequence[Any], rows: list[Any]) -> bool:
    """Whether a cursor may be kept, as it holds on to its last parameters and rows."""
    return len(rows) <= _FEW_ROWS and sum(map(length_hint, chain(params, *rows))) <= _FEW_CHARACTERS


class Connection(psycopg.Connection[Any]):
    is_shared: bool
    """Whether a pooler stands between it and the server."""

    # A finaliser that is written in Python would swallow a signal handler's exception. That of
    # psycopg only warns, so a built-in that does nothing takes its place.
    __del__ = tuple  # type: ignore[assignment]

    def configure(self, *, read_only: bool) -> None:
        """Call once, before `run`. A database that is set read-only stays so."""
        self.adapters.register_dumper(int, Int8BinaryDumper)  # One plan for every size.
        self._cursors: dict[str, RawCursor] = {}
        """By statement. A cursor that runs the same one again need not set up its conversions."""
        self._cancelled_waits = cancelled_waits = list[str]()

        def note_cancelled_wait(notice: Diagnostic) -> None:
            # The function's name is the only part of the warning that is never translated.
            if notice.source_function == "SyncRepWaitForLSN":
                cancelled_waits.append(notice.message_primary or "")

        self.add_notice_handler(note_cancelled_wait)

        # A pooler greets each client with a made-up process id, as it has no one process to name.
        ((process_id,),) = self.execute("SELECT pg_backend_pid()", prepare=False)
        self.is_shared = process_id != self.info.backend_pid

        mode = "ISOLATION LEVEL READ COMMITTED" + (", READ ONLY" if read_only else "")
        if self.is_shared:
            self.prepare_threshold = None
            self._begin = f"BEGIN {mode}; {_assignments(_SETTINGS, local=True)}"
        else:
            self._begin = "BEGIN"
            assignments = _assignments(_SETTINGS | _SOCKET_SETTINGS, local=False)
            self.execute(f"SET SESSION CHARACTERISTICS AS TRANSACTION {mode}; {assignments}")

    def run(
        self, sql: str, params: Sequence[Any] | None = None, *, often: bool = False
    ) -> list[Any]:
        """Give a statement's rows. Outside `atomic`, it is a commit of its own.

        One that is run `often` takes `$n` parameters, and its plan does not depend on them. Any
        other takes `%s`, and is planned for its values.
        """
        cursor = self._cursors.pop(sql, None) or (RawCursor if often else ClientCursor)(self)
        if self.is_shared and self.is_idle():
            self.atomic(lambda: cursor.execute(sql, params, prepare=False))
        else:
            cursor.execute(sql, params, prepare=often and not self.is_shared)
            self._check_replicated()
        rows = cursor.fetchall() if cursor.rownumber is not None else []
        if isinstance(cursor, RawCursor) and _is_small(params or (), rows):
            self._cursors[sql] = cursor
        return rows

    def is_idle(self) -> bool:
        """Whether it is open, and has no statement or transaction under way."""
        return self.pgconn.transaction_status == TransactionStatus.IDLE

    def atomic(self, work: Callable[[], T]) -> T:
        """Make the statements of `work` one commit.

        Only an error from the server rolls back. After any other, close the connection.
        """
        try:
            self.execute(self._begin)
            result = work()
        except psycopg.Error:
            if self.pgconn.transaction_status == TransactionStatus.INERROR:
                self.rollback()
            raise
        self.commit()
        self._check_replicated()
        return result

    def _check_replicated(self) -> None:
        """The server reports success for a commit whose wait for a standby was cancelled.

        That commit is as much in doubt as one whose connection dropped, so it is made to look so.
        """
        if self._cancelled_waits:
            self.close()
            raise psycopg.OperationalError(self._cancelled_waits[0])
