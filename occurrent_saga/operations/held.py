"""Listing and dropping the events that are held for a start, or for a key that nobody holds."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial
from itertools import islice
from typing import Any

from attrs import frozen
from msgspec import json
from returns.result import Failure, Result, Success

from ..engine.early import held_events
from ..engine.inputs import DropHeld
from ..engine.instance import read_progress
from ..engine.messages import checked_id, type_name
from ..model.events import Event, Key
from ..model.inputs import SagaId
from ..model.moments import before, require_duration, to_moment
from ..runtime.repository import Repository
from ..runtime.rows import RemovedError, read, scan
from ..runtime.unit_of_work import BATCH, UnitOfWork
from ..stores.interface import Store
from ..stores.values import EARLY, KEY, PARKED, Query, Row
from .audit_trail import audit_trail, record

_IDS_IN_AN_AUDIT = 100


@frozen(kw_only=True)
class HeldEvent:
    """An event that no instance has taken yet, as `stats().held` counts it."""

    saga: str
    saga_id: str | None
    """The id whose start it waits for. None if it waits for an instance to take its key."""
    type: str
    """The stored name of its class."""
    event: Any
    id: str
    source: str
    arrived: datetime


def list_held(
    store: Store, saga: str | None, read_event: Callable[[Any], Any]
) -> Iterator[HeldEvent]:
    for row in _holding_rows(store, saga):
        for event in held_by(store, row):
            yield HeldEvent(
                saga=row.saga,
                saga_id=None if row.status == KEY else row.id,
                type=type_name(event),
                event=read_event(json.decode(event.body)),
                id=event.id,
                source=event.source,
                arrived=to_moment(event.arrived),
            )


def drop_held(
    repository: Repository,
    actor: str,
    saga: str,
    event_id: SagaId | None,
    source: str,
    older_than: timedelta | None,
) -> Result[int, str]:
    """As `Admin.drop_held`."""
    repository.check_open()
    if saga not in repository.registry.sagas:
        return Failure(f"This runner has no saga {saga!r}.")
    if older_than is not None and event_id is None and not source:
        cutoff = before(repository.now(), require_duration(older_than, "older_than"))
        return Success(_drop_all(repository, actor, saga, lambda event: event.arrived <= cutoff))
    if older_than is not None or event_id is None:
        return Failure("Give either an event's id and source, or older_than.")
    id = checked_id(event_id, "An event's id")
    if dropped := _drop_all(repository, actor, saga, lambda event: event.key == (source, id)):
        return Success(dropped)
    return Failure(
        f"Saga {saga!r} holds no event with the id {id!r} and the source {source!r}. "
        "An instance may have taken it."
    )


def _drop_all(
    repository: Repository, actor: str, saga: str, is_chosen: Callable[[Event], bool]
) -> int:
    store = repository.store
    rows = _holding_rows(store, saga)
    keys = (row.key for row in rows if any(map(is_chosen, held_by(store, row))))
    dropped: list[Key] = []
    while batch := list(islice(keys, BATCH)):
        repository.transact_all(batch, partial(_drop, actor, is_chosen), dropped)
    return len(dropped)


def _drop(
    actor: str, is_chosen: Callable[[Event], bool], unit: UnitOfWork, keys: Sequence[Key]
) -> list[Key]:
    unit.load(keys, fresh=True)
    dropped: list[Key] = []
    for loaded in (unit.loaded[key] for key in keys):
        held = held_by(unit.store, loaded.row) if loaded.row else []
        if chosen := [event.key for event in held if is_chosen(event)]:
            unit.apply(loaded, DropHeld(frozenset(chosen)), unit.now)
            dropped += chosen
    if dropped:
        ids = ", ".join(repr(id) for _, id in dropped[:_IDS_IN_AN_AUDIT])
        more = ", and more" if len(dropped) > _IDS_IN_AN_AUDIT else ""
        detail = f"Saga {keys[0][0]!r}. Held events dropped: {len(dropped)}. Ids: {ids}{more}."
        record(unit, audit_trail(unit.store), actor, "drop-held", detail)
    return dropped


def _holding_rows(store: Store, saga: str | None) -> Iterator[Row]:
    """The rows that may hold events. An instance that is parked on its start is one of them."""
    return scan(store, Query(statuses=(EARLY, PARKED, KEY), saga=saga, has_held=True))


def held_by(store: Store, row: Row) -> list[Event]:
    """The events that a row holds, in the order of their arrival."""
    if not row.held or not (row.status == KEY or read_progress(row.progress).has_early):
        return []
    try:
        return [event for event, _ in read(store, None, row, held_events)]
    except RemovedError:
        return []
