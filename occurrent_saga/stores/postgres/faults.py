"""What an error of psycopg means to a store."""

import psycopg
from psycopg import errors

from ...model.errors import ConflictError, StoreError
from ..interface import LockedError, RefusedError

STALE = "SG001"
"""The code with which our own statements refuse a commit that another writer has outdated."""
REWOUND = "SG002"
"""The same, for one that was decided before the server crashed."""

_CONFLICTS = (STALE, REWOUND, errors.UniqueViolation.sqlstate, errors.DeadlockDetected.sqlstate)
_REFUSALS = ("22", "23", "54", "P0001")
"""How the codes begin for bad data, a broken constraint, a limit, and a trigger's own error."""
_WRAPAROUND_GUARDS = ("GetNewTransactionId", "GetNewMultiXactId")
"""These report a limit too, but one that stops every write, and only until a vacuum."""

_CAUSES: dict[type, str] = {
    errors.DiskFull: "cannot grow, as the disk is full. Make room, and try again",
    errors.ReadOnlySqlTransaction: "is read-only here",
    errors.InsufficientPrivilege: "is closed to this role. Grant it what it lacks",
    errors.UndefinedTable: "is not in this database",
    psycopg.OperationalError: "cannot be reached",
}


def fault(store: object, error: psycopg.Error) -> BaseException:
    """The exception to raise in place of `error`."""
    if interrupt := wrapped_interrupt(error):
        return interrupt
    if error.sqlstate in _CONFLICTS:
        return ConflictError(f"Another writer came first ({summary(error)}).")
    if is_lock_timeout(error):
        return locked(store, summary(error))
    if _is_refusal(error):
        return RefusedError(f"{store} refused a value ({summary(error)}).")
    return StoreError(f"{store} {_CAUSES.get(type(error), 'failed')} ({summary(error)}).")


def locked(store: object, detail: str) -> LockedError:
    return LockedError(
        f"{store} stayed locked by another transaction. Keep those short ({detail})."
    )


def is_lock_timeout(error: psycopg.Error) -> bool:
    # A timeout that fires between the waits for two locks is reported as a request to cancel.
    return isinstance(error, errors.LockNotAvailable) or (
        isinstance(error, errors.QueryCanceled) and summary(error).endswith("user request")
    )


def _is_refusal(error: psycopg.Error) -> bool:
    if error.sqlstate is None:
        return isinstance(error, psycopg.DataError)
    if error.sqlstate.startswith(_REFUSALS):
        return error.diag.source_function not in _WRAPAROUND_GUARDS
    return summary(error).startswith("invalid memory alloc request size")


def wrapped_interrupt(error: BaseException | None) -> BaseException | None:
    """A signal handler's `TimeoutError` is an `OSError`, which psycopg takes for a socket's."""
    while isinstance(error, psycopg.Error):
        error = error.__cause__
    return error if isinstance(error, OSError) and error.errno is None else None


def summary(error: psycopg.Error) -> str:
    """Without the details, which quote users' data."""
    return error.diag.message_primary or " ".join(str(error).split())
