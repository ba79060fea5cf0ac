"""Passing observations on to the log and to the user's observer."""

import logging
from collections.abc import Callable, Iterable
from typing import TypeAlias

from ..engine.observations import Kind, Observation
from ..model.errors import reraise_if_interrupt

log = logging.getLogger("occurrent_saga")

Observer: TypeAlias = Callable[[Observation], object]

_LINES: dict[Kind, tuple[int, str]] = {
    "failed": (
        logging.WARNING,
        "Saga %(saga)r instance %(id)r: a call of %(name)s failed with %(error)s.",
    ),
    "parked": (
        logging.ERROR,
        "Saga %(saga)r instance %(id)r is parked at %(name)s (%(error)s). runner.instance(...) "
        "gives the reason. runner.actions(...) lists what is allowed, such as Admin.retry.",
    ),
    "left": (
        logging.WARNING,
        "Saga %(saga)r instance %(id)r: %(name)s is left for a newer release (%(error)s).",
    ),
    "unapplied": (
        logging.WARNING,
        "Saga %(saga)r instance %(id)r: %(name)s came before its start, and is not applied.",
    ),
}


def announce(observations: Iterable[Observation], observer: Observer | None) -> None:
    for seen in observations:
        if seen.kind in _LINES:
            facts = {"saga": seen.saga, "id": seen.saga_id, "name": seen.name, "error": seen.error}
            log.log(*_LINES[seen.kind], facts)
        if observer:
            try:
                observer(seen)
            except Exception as error:
                reraise_if_interrupt(error)
                log.exception("The observer failed on a %r record.", seen.kind)
