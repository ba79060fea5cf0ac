"""What a caller can wait for. Each check gives its answer, or None for "not yet"."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import chain
from time import monotonic
from typing import Literal, TypeAlias

from msgspec import json

from ..model.errors import ParkedError, UnreadableError
from ..model.inputs import Metadata
from ..stores.interface import COMPLETED, PARKED, Event, Key
from .desk import Desk
from .engine import Process
from .messages import Message, metadata_of
from .views import Receipt

Stage: TypeAlias = Literal["dispatched", "settled"]


def seconds(timeout: timedelta | float) -> float:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def pauses(timeout: timedelta | float) -> Iterator[float]:
    """How long to sleep before each further check, until the time is up."""
    end, pause = monotonic() + seconds(timeout), 0.0005
    while (left := end - monotonic()) > 0:
        pause = min(pause * 1.5, 0.05)
        yield min(pause, left)
    raise TimeoutError(
        f"Gave up after {seconds(timeout):g} s of waiting. "
        "The work goes on if a runner is started, or calls run_pending."
    )


def has_reached(desk: Desk, receipt: Receipt, stage: Stage) -> Literal[True] | None:
    if stage not in ("dispatched", "settled"):
        raise ValueError(f'until must be "dispatched" or "settled", not {stage!r}.')

    def is_ours(cause: Metadata) -> bool:
        if stage == "settled":
            return cause.correlation_id == receipt.correlation_id
        return (cause.source, cause.id) == (receipt.source, receipt.id)

    keys = {(it.saga, it.saga_id) for it in receipt.deliveries}
    position = 0
    while True:
        if any(_is_pending(desk, key, is_ours) for key in keys):
            return None
        # A reply is stored with its command's completion, so by now each is in the log.
        page = desk.store.log(position, 1000, receipt.correlation_id) if stage == "settled" else []
        if not page:
            return True
        position = page[-1][0]
        keys = {key for _, event in page for key in _keys(desk, event)}


def _keys(desk: Desk, event: Event) -> list[Key]:
    try:
        value = desk.catalog.events.read(json.decode(event.body))
    except UnreadableError:
        return []  # No saga here takes it.
    routes = desk.catalog.routes(Message(value, event, metadata_of(event)))
    return [route.key for route in routes]


def _is_pending(desk: Desk, key: Key, is_ours: Callable[[Metadata], bool]) -> bool:
    for row in desk.store.load([key]):
        process = desk.process(key, row, 0)
        waiting = (metadata_of(line.event) for line in process.inbox() if line.event)
        if any(map(is_ours, chain((it.cause for it in process.unsent()), waiting))):
            _refuse_parked(process)
            return True
    return False


def has_ended(desk: Desk, key: Key, reconciling: bool) -> bool:
    desk.catalog.program(key[0])
    for row in desk.store.load([key]):
        if row.status == PARKED and not (row.review and reconciling):
            _refuse_parked(desk.process(key, row, 0))
        return row.status == COMPLETED
    return False


def _refuse_parked(process: Process) -> None:
    if process.status() == PARKED:
        raise ParkedError(
            f"Saga {process.program.name!r} instance {process.id!r} is parked, and needs an "
            "operator. runner.instance(...) gives the reason."
        )
