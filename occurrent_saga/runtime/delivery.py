"""Applying an input to the instances that its route stands for, and saying what came of it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from msgspec import Struct

from ..engine.change import Change
from ..engine.correlation import Route
from ..engine.inputs import EventArrived, Input
from ..engine.instance import InstanceState
from ..engine.journal import Rejected
from ..engine.keys import fire_earlier_timers, is_subscriber, target_of
from ..engine.messages import REJECTED, RESERVED_PREFIX, Disposition
from ..engine.registry import SagaVersions
from ..engine.subscriptions import is_shared
from ..model.history import EventHistory
from ..operations.views import Delivery
from ..stores.interface import Store
from ..stores.values import SUBSCRIBER, Query
from .rows import scan, state_in
from .unit_of_work import UnitOfWork

SMALL_BROADCAST = 100
"""The most subscribers to whom an event goes in the commit that publishes it."""


def is_broadcast(route: Route) -> bool:
    return bool(route.subscription) and is_shared(route.subscription)


def subscribers(store: Store, route: Route, after: str = "", page: int = 500) -> Iterator[str]:
    """The ids that are stored for a broadcast's key, in order, from the next after `after`."""
    saga, prefix = route.key
    query = Query(statuses=(SUBSCRIBER,), saga=saga, id_prefix=prefix)
    return (row.id.removeprefix(prefix) for row in scan(store, query, (saga, prefix + after), page))


def is_large(store: Store, route: Route) -> bool:
    if not is_broadcast(route):
        return False
    found = subscribers(store, route, page=SMALL_BROADCAST + 1)
    return next(islice(found, SMALL_BROADCAST, None), None) is not None


def load_holders(unit: UnitOfWork, routes: Sequence[Route], *, fresh: bool) -> None:
    """Fetch in two requests the keys that routes name, and their holders."""
    keys = [route.key for route in routes if route.subscription and not is_broadcast(route)]
    unit.load(keys)
    holders = ((saga, unit.loaded[saga, id].instance.progress.holder) for saga, id in keys)
    unit.load([key for key in holders if key[1]], fresh=fresh)


def to_holder(unit: UnitOfWork, route: Route, input: Input, now: int) -> Change:
    assert isinstance(route.input, EventArrived)
    key, unheld = target_of(unit, route.key[0], route.subscription, route.input)
    return unit.apply(unit.loaded[key], unheld if key == route.key else input, now)


def to_subscribers(
    unit: UnitOfWork, route: Route, ids: Iterable[str], input: Input, now: int
) -> list[Change]:
    keys = [(route.key[0], id) for id in ids]
    unit.load(keys, fresh=True)
    if isinstance(input, EventArrived):
        for key in keys:
            fire_earlier_timers(unit, key, input.message.event)
    instances = (unit.loaded[key] for key in keys)
    return [
        unit.apply(loaded, input, now)
        for loaded in instances
        if is_subscriber(loaded.instance, route.subscription)
    ]


def by_key(unit: UnitOfWork, route: Route, input: Input, now: int) -> list[Change]:
    """`input` is the route's own, or what parks an instance in its place."""
    if not is_broadcast(route):
        return [to_holder(unit, route, input, now)]
    uncommitted = (
        id
        for (saga, id), loaded in unit.loaded.items()
        if saga == route.key[0] and route.subscription in loaded.instance.progress.subscriptions
    )
    ids = sorted({*subscribers(unit.store, route), *uncommitted})
    return to_subscribers(unit, route, ids, input, now)


def unapplied(route: Route, disposition: Disposition) -> Delivery:
    """For a route by which an event has reached no instance."""
    saga, id = route.key
    return Delivery(saga, None if route.subscription else id, disposition)


def delivery_of(store: Store, change: Change, input: Input) -> Delivery:
    """What a change, made by an event, means to that event's publisher."""
    saga = change.saga
    id = change.instance.id
    disposition = change.disposition
    for prepared in change.applied:
        if type(input) is EventArrived and prepared.cause is input.message:
            memory = saga.versions[prepared.instance.requirements.version].saga.memory
            events = memory.events(prepared.transition.state) if memory else None
            state = _StateAfter(store, saga, prepared.instance, events)
            return Delivery(saga.name, id, disposition, None, state)
    last = change.entries[-1].entry if disposition is REJECTED else None
    reason = last.reason if isinstance(last, Rejected) else None
    return Delivery(saga.name, None if id.startswith(RESERVED_PREFIX) else id, disposition, reason)


class _StateAfter(Struct, frozen=True, gc=False):
    store: Store
    saga: SagaVersions
    instance: InstanceState
    events: EventHistory | None

    def __call__(self) -> Any:
        """A copy, as a later reaction may change the state itself."""
        events = self.events if self.events and not self.events.missing else None
        return state_in(self.store, self.saga, self.instance, None, events)
