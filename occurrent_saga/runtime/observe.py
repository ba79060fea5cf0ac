"""What a runner tells its observer and its log."""

import logging
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Literal, TypeAlias

from attrs import field, frozen

from ..model.inputs import NO_METADATA, Metadata

log = logging.getLogger("occurrent_saga")

Kind: TypeAlias = Literal[
    "published",
    "duplicate",
    "started",
    "applied",
    "timer_fired",
    "completed",
    "held",
    "waiting",
    "ignored",
    "dispatched",
    "failed",
    "refused",
    "parked",
    "left",
    "audit",
]


@frozen
class Observation:
    """One thing that happened, told after its commit. It holds no payload."""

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


Observer: TypeAlias = Callable[[Observation], object]

LOGGED: dict[Kind, tuple[int, str]] = {
    "failed": (logging.WARNING, "Saga %r instance %r: a call of %s failed with %s."),
    "parked": (
        logging.ERROR,
        "Saga %r instance %r is parked at %s (%s). runner.instance(...) gives the reason. "
        "Resume it with Admin.retry, skip, cancel or resolve.",
    ),
    "left": (logging.WARNING, "Saga %r instance %r: %s is left for a newer release (%s)."),
}


def announce(observations: Iterable[Observation], observer: Observer | None) -> None:
    for each in observations:
        if each.kind in LOGGED:
            log.log(*LOGGED[each.kind], each.saga, each.saga_id, each.name, each.error)
        if observer:
            try:
                observer(each)
            except Exception:
                log.exception("The observer failed on a %r record.", each.kind)
