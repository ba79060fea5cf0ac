"""What a caller can wait for. Each check gives its answer, or None for "not yet"."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from itertools import chain
from time import monotonic
from typing import Literal, TypeAlias

from ..engine.change import Change
from ..engine.correlation import route
from ..engine.messages import decode, metadata_of
from ..engine.reading import all_unsent, inbox
from ..model.errors import ParkedError, UnreadableError
from ..model.events import Event, Key
from ..model.inputs import Metadata
from ..model.moments import FOREVER
from ..runtime.rows import read, scan
from ..runtime.worker import Services
from ..stores.interface import Store
from ..stores.values import ANY_SAGA, ENDED, PARKED, RECONCILE, Query, Row
from .paging import logged_events
from .views import Receipt

Stage: TypeAlias = Literal["dispatched", "settled"]


def seconds(timeout: timedelta | float) -> float:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def pauses(timeout: timedelta | float) -> Iterator[float]:
    """How long to sleep before each further check, until the time is up."""
    end = monotonic() + seconds(timeout)
    pause = 0.0005
    while (left := end - monotonic()) > 0:
        pause = min(pause * 1.5, 0.05)
        yield min(pause, left)
    raise TimeoutError(
        f"Gave up after {seconds(timeout):g} s of waiting. The work goes on once its event is "
        "committed, if a runner is started, or calls run_pending."
    )


def has_reached(services: Services, receipt: Receipt, stage: Stage) -> Literal[True] | None:
    """Whether the work that follows from an event has reached a stage.

    It checks kept events, then instances, then replies. Work moves in that same order, so none can
    slip between two checks.
    """
    if stage not in ("dispatched", "settled"):
        raise ValueError(f'until must be "dispatched" or "settled", not {stage!r}.')
    store = services.repository.store
    first = receipt.source, receipt.id

    def is_ours(cause: Metadata) -> bool:
        if stage == "settled":
            return cause.correlation_id == receipt.correlation_id
        return (cause.source, cause.id) == first

    # An event that joined the user's transaction may be uncommitted, or rolled back.
    if not store.seen([first]):
        return None
    ids = [first]
    known: set[Key] = set()
    targets = {(delivery.saga, delivery.saga_id) for delivery in receipt.deliveries}
    while ids:
        if any(map(store.kept_for, ids)):
            return None
        if any(_is_pending(store, row, is_ours) for row in _rows(store, targets)):
            return None
        known.update(ids)
        # A reply is stored with its command's completion, so by now each is in the log.
        log = logged_events(store, correlation=receipt.correlation_id)
        events = [event for event in log if event.key not in known] if stage == "settled" else []
        ids = [event.key for event in events]
        targets = {target for event in events for target in _targets(services, event)}
    return True


def _targets(services: Services, event: Event) -> list[tuple[str, str | None]]:
    """The sagas and instances that an event is for. The id is None where this code cannot say."""
    services.router.refresh()
    with suppress(UnreadableError):
        message = decode(services.repository.registry.events, event)
        takers = services.router.directory.takers(message.to or message.value.__class__)
        routes = (each for saga in takers.own for each in route(saga, message))
        own = [(each.key[0], None) if each.subscription else each.key for each in routes]
        return [*own, *((saga, None) for saga in takers.others)]
    return [(ANY_SAGA, None)]


def _rows(store: Store, targets: set[tuple[str, str | None]]) -> Iterable[Row]:
    """The targets' rows. For a target with no id, its saga's busy and parked rows."""
    rows: Iterable[Row] = store.load([(saga, id) for saga, id in targets if id is not None])
    for saga in {saga or None for saga, id in targets if id is None}:
        busy = scan(store, Query(saga=saga, ready_by=FOREVER))
        rows = chain(rows, busy, scan(store, Query(statuses=(PARKED,), saga=saga)))
    return rows


def _is_pending(store: Store, row: Row, is_ours: Callable[[Metadata], bool]) -> bool:
    def has_ours(view: Change) -> bool:
        waiting = (metadata_of(stored.event) for stored in inbox(view) if stored.event)
        return any(map(is_ours, chain((outgoing.cause for outgoing in all_unsent(view)), waiting)))

    try:
        pending = read(store, None, row, has_ours)
    except UnreadableError:
        return True  # It was removed between the two reads, so look again.
    if pending and row.status == PARKED:
        raise _parked(row)
    return pending


def has_ended(services: Services, key: Key) -> bool:
    repository = services.repository
    if key[0] not in repository.registry.sagas:
        services.router.refresh()
        if key[0] not in services.router.directory.sagas:
            repository.registry[key[0]]  # Raises, and names the sagas that there are.
    for row in repository.store.load([key]):
        is_being_reconciled = (
            services.reconcile and row.ready is not None and row.queue == RECONCILE
        )
        if row.status == PARKED and not is_being_reconciled:
            raise _parked(row)
        return row.status in ENDED
    return False


def _parked(row: Row) -> ParkedError:
    return ParkedError(
        f"Saga {row.saga!r} instance {row.id!r} is parked, and needs an operator. "
        "runner.instance(...) gives the reason."
    )
