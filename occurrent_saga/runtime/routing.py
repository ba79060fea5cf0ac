"""Bringing each event to every saga of the store that takes it.

An event goes straight to the instances of the sagas that this runner has. For any other saga it is
kept, until a worker that has that saga routes it. While a saga has kept events, later ones are kept
behind them, as nobody knows yet which instances the earlier ones are for.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import TypeAlias

from msgspec.structs import replace

from ..engine.children import could_not_start
from ..engine.correlation import Route, first_arrivals, route
from ..engine.inputs import EventRejected
from ..engine.messages import (
    DUPLICATE,
    FROM_A_SAGA,
    IGNORED,
    WAITING,
    Addressed,
    Disposition,
    Message,
    metadata_of,
)
from ..engine.observations import Kind, Observation
from ..engine.registry import Registry
from ..model.moments import to_moment
from ..operations.views import Delivery
from ..stores.interface import Store
from ..stores.values import ANY_SAGA, Kept
from .delivery import by_key, delivery_of, is_broadcast, is_large, load_holders, unapplied
from .directory import Directory
from .erased_ids import renew_children
from .unit_of_work import BATCH, UnitOfWork

_ROUNDS = 10
"""How long a chain of events that publish events may grow in one commit. The rest is kept."""
_EVENTS_PER_EVENT = 3
"""With `BATCH`, how far such chains may branch."""

Deliveries: TypeAlias = tuple[Delivery, ...]


class Router:
    def __init__(
        self, registry: Registry, store: Store, *, observed: bool, has_worker: bool
    ) -> None:
        self._registry = registry
        self._store = store
        self._observed = observed
        self._has_worker = has_worker
        self._found_kept = False
        self._starts_were_new = False
        self.directory = Directory(registry, [])

    def refresh(self) -> None:
        registrations = self._store.editions()
        if registrations and registrations[-1].generation != self.directory.generation:
            self.directory = Directory(self._registry, registrations)

    def publish(
        self,
        unit: UnitOfWork,
        messages: Sequence[Message],
        *,
        keep: bool = False,
        answers: bool = False,
        is_following: bool = False,
    ) -> list[Deliveries | None]:
        """Log events and deliver them. A duplicate gives None. With `keep`, all are only kept.
        Without `answers`, only the sagas that an event is kept for are among its deliveries.

        A single event is expected to be new, as is an instance that it starts. So are those that a
        batch starts, if the last batch's were. The commit fails if that is wrong, which costs less
        than looking first every time.
        """
        if unit.is_careful:
            self.refresh()
        directory = self.directory
        is_new = self._are_new(unit, messages)
        if self._observed:
            unit.observations += _observations(messages, is_new)
        classes = {message.to or message.value.__class__ for message in messages}
        behind = self._sagas_behind(unit, directory, classes)
        keep = keep or (is_following and unit.keeps_following)
        kept: list[Kept] = []
        waiting: dict[int, Deliveries] = {}
        direct: list[Route] = []
        places: list[int] = []  # For each of those routes, that of its event among `messages`.
        for place, message in compress(enumerate(messages), is_new):
            unit.batch.events.append(message.event)
            takers = directory.takers(message.to or message.value.__class__)
            if message.to and not (takers.own or takers.others):
                self._undeliverable(unit, message)
            keep_for = takers.others
            for saga in takers.own:
                if keep or (behind and (saga.name in behind or ANY_SAGA in behind)):
                    keep_for += (saga.name,)
                    continue
                if directory.outdated and directory.is_for_newer_code(saga, message):
                    keep_for += (saga.name,)
                    continue
                found = route(saga, message)
                if saga.has_broadcasts and any(map(is_broadcast, found)):
                    if unit.keeps_following or any(is_large(unit.store, each) for each in found):
                        keep_for += (saga.name,)
                        continue
                    unit.reaches_further = True
                for each in found:
                    direct.append(each)
                    places.append(place)
            if keep_for:
                names = (ANY_SAGA,) if ANY_SAGA in behind else keep_for
                kept += [Kept(name, message.event) for name in names]
                behind.update(names)
                waiting[place] = _unrouted(keep_for, WAITING)
        unit.batch.kept = [*unit.batch.kept, *kept]
        if unit.batch.generation is None:
            unit.batch.generation = directory.generation
        if is_following:
            renew_children(unit, direct)
        self._load(unit, direct, all(directory.takers(cls).starts for cls in classes))
        if is_following and direct:
            unit.reaches_further = True
        made: list[Deliveries] = [()] * len(messages)
        loaded = unit.loaded
        for place, each in zip(places, direct, strict=True):
            if unit.published and not is_following and self._would_overtake(unit, each):
                self.publish_following(unit)
            input = each.input
            now = messages[place].event.arrived
            if each.subscription:
                changes = by_key(unit, each, input, now)
                if answers:
                    reached = tuple(delivery_of(self._store, it, input) for it in changes)
                    made[place] += reached or (unapplied(each, IGNORED),)
            else:
                change = unit.apply(loaded[each.key], input, now)
                if answers:
                    made[place] += (delivery_of(self._store, change, input),)
        for place, deliveries in waiting.items():
            made[place] += deliveries
        return [deliveries if new else None for deliveries, new in zip(made, is_new, strict=True)]

    def publish_following(self, unit: UnitOfWork, *, keep: bool = False) -> None:
        """Publish `unit.published`, and what follows from that."""
        rounds = 0
        allowance = BATCH + _EVENTS_PER_EVENT * len(unit.published)
        while messages := [_arriving(it, unit.now) for it in unit.published]:
            unit.published = []
            unit.parents_to_tell.clear()
            rounds += 1
            allowance -= len(messages)
            is_enough = rounds > _ROUNDS or allowance < 0
            self.publish(unit, messages, keep=keep or is_enough, is_following=True)

    def _undeliverable(self, unit: UnitOfWork, message: Message) -> None:
        value: Addressed = message.value
        if value.kind == "spawn":
            why = f"the store has no saga {value.saga!r}. Give it to a runner first."
            values = self._registry.child_values
            unit.published.append(could_not_start(values, message, value.id or "", why, unit.now))

    def _load(self, unit: UnitOfWork, routes: list[Route], are_starts: bool) -> None:
        keys = [each.key for each in routes if not each.subscription]
        new = are_starts and (len(keys) == 1 or self._starts_were_new)
        # With no worker here, a copy is outdated as soon as its commands have been sent.
        fresh = not (self._has_worker or new)
        unit.load(keys, new=new, fresh=fresh)
        if len(keys) < len(routes):
            load_holders(unit, routes, fresh=fresh)
        if are_starts and len(keys) > 1:
            self._starts_were_new = not any(unit.loaded[key].row for key in keys)

    def _would_overtake(self, unit: UnitOfWork, route: Route) -> bool:
        """Whether an event may depend on what follows from earlier ones of its batch.

        That is delivered after the batch if possible, as it is then looked up in few requests.
        """
        if is_broadcast(route):
            return True
        loaded = unit.loaded[route.key]
        if route.subscription:
            return (route.key[0], loaded.instance.progress.holder) in unit.parents_to_tell
        if loaded.instance.started or isinstance(route.input, EventRejected):
            return route.key in unit.parents_to_tell
        return not isinstance(route.input.message.value, unit.sagas[loaded.saga].latest.saga.starts)

    def routes(self, message: Message) -> list[Route]:
        """An event's routes in the sagas that this runner has."""
        takers = self.directory.takers(message.value.__class__)
        return [each for saga in takers.own for each in route(saga, message)]

    def duplicate(self, message: Message) -> Deliveries:
        """Where an event went that was published before."""
        own = (unapplied(each, DUPLICATE) for each in self.routes(message))
        return (*own, *_unrouted(self.directory.takers(message.value.__class__).others, DUPLICATE))

    def _are_new(self, unit: UnitOfWork, messages: Sequence[Message]) -> list[bool]:
        earlier = unit.batch.events
        if len(messages) == 1 and not (unit.is_careful or earlier):
            return [True]
        # An id that we made is not looked up, unless a conflict says that something is amiss.
        ids = [it.event.key for it in messages if it.identified or unit.is_retry]
        if not ids:
            return [True] * len(messages)
        return list(first_arrivals(messages, unit.store.seen(ids) | {it.key for it in earlier}))

    def _sagas_behind(
        self, unit: UnitOfWork, directory: Directory, classes: set[type | str]
    ) -> set[str]:
        """Of the sagas that these events could go straight to, those that have kept events."""
        names = {saga.name for cls in classes for saga in directory.takers(cls).own}
        names.add(ANY_SAGA)
        behind = set()
        if unit.is_careful or self._found_kept:
            behind = {name for name in names if unit.store.kept(name, 1)}
            self._found_kept = bool(behind)
        unit.batch.none_kept_for = sorted({*unit.batch.none_kept_for, *(names - behind)})
        return behind | {kept.saga for kept in unit.batch.kept}


def _arriving(message: Message, now: int) -> Message:
    """A kept event is applied as of its own arrival, but what it publishes arrives only now."""
    if message.event.source != FROM_A_SAGA or message.event.arrived == now:
        return message
    event = replace(message.event, arrived=now)
    return replace(message, event=event, metadata=metadata_of(event))


def _observations(messages: Sequence[Message], is_new: list[bool]) -> Iterator[Observation]:
    for message, new in zip(messages, is_new, strict=True):
        if not message.to:
            kind: Kind = "published" if new else "duplicate"
            at = to_moment(message.event.arrived)
            yield Observation(kind, at, None, None, message.name, message.metadata)


def _unrouted(sagas: tuple[str, ...], disposition: Disposition) -> Deliveries:
    return tuple(Delivery(saga, None, disposition) for saga in sagas)
