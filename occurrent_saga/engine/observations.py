"""What a runner tells its observer and its log."""

from datetime import datetime
from typing import Literal, TypeAlias

from attrs import field, frozen

from ..model.inputs import NO_METADATA, Metadata

Kind: TypeAlias = Literal[
    "published",
    "duplicate",
    "started",
    "applied",
    "timer_fired",
    "completed",
    "held",
    "unapplied",
    "waiting",
    "ignored",
    "late",
    "rejected",
    "dispatched",
    "failed",
    "refused",
    "postponed",
    "withdrawn",
    "parked",
    "left",
    "audit",
]

ALWAYS_OBSERVED: frozenset[Kind] = frozenset({"failed", "parked", "left", "unapplied"})
"""The kinds that are made even with no observer, for the log."""


@frozen
class Observation:
    """One thing that happened. The observer is told after the commit, in the thread that made it.

    It holds no payload. If the observer raises, that is logged, and the work goes on. The kinds
    are:

    - published, duplicate: an event was stored, or had been before. These have no `saga`.
    - started, applied, timer_fired: an instance took an input.
    - held, waiting, ignored: it has not started or subscribed, cannot take the input yet, or does
      not take it.
    - rejected, late, unapplied: the input was turned down, came after the end, or belongs before
      the start.
    - dispatched, failed, refused, postponed: a handler returned, raised, returned `Failure`, or
      returned `RetryAfter`.
    - withdrawn: a command was dropped, after a `Withdraw`.
    - completed, parked, left: an instance ended, needs an operator, or needs a newer release.
    - audit: an operator acted.
    """

    kind: Kind
    at: datetime
    saga: str | None
    saga_id: str | None
    name: str
    """Of the event's or command's type, the timer or the operator's action."""
    metadata: Metadata = field(default=NO_METADATA, repr=False)
    """Of the input, or of the input that caused the command. A timer's `time` is its due time."""
    attempt: int | None = None
    started: datetime | None = None
    """When the handler was called."""
    error: str | None = None
    """The class of the error. Its message, which may quote a payload, is only in the store."""
