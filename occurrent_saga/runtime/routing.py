"""Bringing each event to every saga of the store that takes it.

An event goes straight to the instances of the sagas that this runner has. For any other saga it is
kept, until a worker that has that saga routes it. While a saga has kept events, later ones are kept
behind them, as nobody knows yet which instances the earlier ones are for.
"""

from collections.abc import Sequence
from typing import TypeAlias

from msgspec.structs import replace

from ..engine.children import could_not_start
from ..engine.correlation import Route, first_arrivals, route
from ..engine.inputs import EventArrived, EventRejected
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

Routes: TypeAlias = tuple[Route, ...]
"""What became of an event. One that is kept for a saga has no instance yet, and "" as its id."""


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
    ) -> list[Routes | None]:
        """Log events and deliver them. A duplicate gives None. With `keep`, all are only kept.
        With `answers`, each route is given its `deliveries`.

        A single event is expected to be new, as is an instance that it starts. So are those that a
        batch starts, if the last batch's were. The commit fails if that is wrong, which costs less
        than looking first every time.
        """
        if unit.is_careful:
            self.refresh()
        directory = self.directory
        is_new = self._are_new(unit, messages)
        classes = {message.to or message.value.__class__ for message in messages}
        behind = self._sagas_behind(unit, directory, classes)
        keep = keep or (is_following and unit.keeps_following)
        kept: list[Kept] = []
        routed: list[Routes | None] = []
        direct: list[Route] = []
        for message, new in zip(messages, is_new, strict=True):
            if self._observed and not message.to:
                unit.observations.append(_observation("published" if new else "duplicate", message))
            if not new:
                routed.append(None)
                continue
            unit.batch.events.append(message.event)
            takers = directory.takers(message.to or message.value.__class__)
            if message.to and not (takers.own or takers.others):
                self._undeliverable(unit, message)
            keep_for = takers.others
            routes: Routes = ()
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
                routes += found
            direct += routes
            if keep_for:
                names = (ANY_SAGA,) if ANY_SAGA in behind else keep_for
                kept += [Kept(name, message.event) for name in names]
                behind.update(names)
                routes += _unrouted(keep_for, message, WAITING)
            routed.append(routes)
        unit.batch.kept = [*unit.batch.kept, *kept]
        if unit.batch.generation is None:
            unit.batch.generation = directory.generation
        if is_following:
            renew_children(unit, direct)
        self._load(unit, direct, all(directory.takers(cls).starts for cls in classes))
        if is_following and direct:
            unit.reaches_further = True
        loaded = unit.loaded
        for each in direct:
            if unit.published and not is_following and self._would_overtake(unit, each):
                self.publish_following(unit)
            input = each.input
            now = (input.event if isinstance(input, EventRejected) else input.message.event).arrived
            if each.subscription:
                changes = by_key(unit, each, input, now)
                if answers and changes:
                    each.deliveries = tuple(delivery_of(self._store, it, input) for it in changes)
                elif answers:
                    unapplied(each, IGNORED)
            else:
                change = unit.apply(loaded[each.key], input, now)
                if answers:
                    each.deliveries = (delivery_of(self._store, change, input),)
        return routed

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
        return not isinstance(route.input.message.value, loaded.saga.latest.saga.starts)

    def duplicate(self, message: Message) -> Routes:
        """Where an event went that was published before."""
        takers = self.directory.takers(message.value.__class__)
        own = (unapplied(each, DUPLICATE) for saga in takers.own for each in route(saga, message))
        return (*own, *_unrouted(takers.others, message, DUPLICATE))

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


def _observation(kind: Kind, message: Message) -> Observation:
    at = to_moment(message.event.arrived)
    return Observation(kind, at, None, None, message.name, message.metadata)


def _unrouted(sagas: tuple[str, ...], message: Message, disposition: Disposition) -> Routes:
    return tuple(unapplied(Route((saga, ""), EventArrived(message)), disposition) for saga in sagas)
