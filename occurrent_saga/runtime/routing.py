"""Bringing each event to every saga of the store that takes it.

An event goes straight to the instances of the sagas that this runner has. For any other saga it is
kept, until a worker that has that saga routes it. While a saga has kept events, later ones are kept
behind them, as nobody knows yet which instances the earlier ones are for.
"""

from collections.abc import Sequence
from typing import TypeAlias

from ..engine.correlation import first_arrivals, route
from ..engine.inputs import EventArrived, EventRejected
from ..engine.messages import DUPLICATE, WAITING, Disposition, Message
from ..engine.observations import Kind, Observation
from ..engine.registry import Registry
from ..model.events import Key
from ..model.moments import to_moment
from ..stores.interface import Store
from ..stores.values import ANY_SAGA, Kept
from .directory import Directory
from .unit_of_work import UnitOfWork

Deliveries: TypeAlias = list[tuple[str, str | None, Disposition]]
"""What became of an event, by saga and instance. One that is kept has no instance yet."""


class Router:
    def __init__(
        self, registry: Registry, store: Store, *, observed: bool, has_worker: bool
    ) -> None:
        self._registry = registry
        self._store = store
        self._observed = observed
        self._has_worker = has_worker
        self._found_kept = False
        self.directory = Directory(registry, [])

    def refresh(self) -> None:
        registrations = self._store.editions()
        if registrations and registrations[-1].generation != self.directory.generation:
            self.directory = Directory(self._registry, registrations)

    def publish(
        self, unit: UnitOfWork, messages: Sequence[Message], *, keep: bool = False
    ) -> list[Deliveries | None]:
        """Log events and deliver them. A duplicate gives None. With `keep`, all are only kept.

        A single event is expected to be new, as is an instance that it starts. The commit fails if
        that is wrong, which costs less than looking first every time.
        """
        if unit.is_careful:
            self.refresh()
        directory = self.directory
        is_new = self._are_new(unit, messages)
        behind = self._sagas_behind(unit, directory, messages)
        kept: list[Kept] = []
        plans: list[
            tuple[list[tuple[Key, EventArrived | EventRejected]], tuple[str, ...]] | None
        ] = []
        keys = []
        starts_only = len(messages) == 1
        for message, new in zip(messages, is_new, strict=True):
            if self._observed:
                unit.observations.append(_observation("published" if new else "duplicate", message))
            if not new:
                plans.append(None)
                continue
            unit.batch.events.append(message.event)
            takers = directory.takers(message.value.__class__)
            keep_for = takers.others
            routes = []
            for saga in takers.own:
                if keep or (behind and (saga.name in behind or ANY_SAGA in behind)):
                    keep_for += (saga.name,)
                    continue
                for id, input in route(saga, message):
                    keys.append(key := (saga.name, id))
                    routes.append((key, input))
                starts_only = starts_only and isinstance(message.value, saga.latest.saga.starts)
            if keep_for:
                names = (ANY_SAGA,) if ANY_SAGA in behind else keep_for
                kept += [Kept(name, message.event) for name in names]
                behind.update(names)
            plans.append((routes, keep_for))
        unit.batch.kept = [*unit.batch.kept, *kept] if kept else unit.batch.kept
        unit.batch.generation = directory.generation
        # With no worker here, a copy is outdated as soon as its commands have been sent.
        unit.load(keys, new=starts_only, fresh=not (self._has_worker or starts_only))
        return [
            plan and self._deliver(unit, message, *plan)
            for message, plan in zip(messages, plans, strict=True)
        ]

    def _deliver(
        self,
        unit: UnitOfWork,
        message: Message,
        routes: list[tuple[Key, EventArrived | EventRejected]],
        kept_for: tuple[str, ...],
    ) -> Deliveries:
        deliveries: Deliveries = []
        for key, input in routes:
            disposition = unit.apply(unit.loaded[key], input, message.event.arrived).disposition
            assert disposition
            deliveries.append((key[0], key[1], disposition))
        for saga in kept_for:
            deliveries.append((saga, None, WAITING))
        return deliveries

    def duplicate(self, message: Message) -> Deliveries:
        """The deliveries to report for an event that was published before."""
        takers = self.directory.takers(message.value.__class__)
        found: Deliveries = [
            (saga.name, id, DUPLICATE) for saga in takers.own for id, _ in route(saga, message)
        ]
        return [*found, *((saga, None, DUPLICATE) for saga in takers.others)]

    def _are_new(self, unit: UnitOfWork, messages: Sequence[Message]) -> list[bool]:
        if len(messages) == 1 and not unit.is_careful:
            return [True]
        # An id that we made is not looked up, unless a conflict says that something is amiss.
        ids = [it.event.key for it in messages if it.identified or unit.is_retry]
        if not ids:
            return [True] * len(messages)
        return list(first_arrivals(messages, unit.store.seen(ids)))

    def _sagas_behind(
        self, unit: UnitOfWork, directory: Directory, messages: Sequence[Message]
    ) -> set[str]:
        """Of the sagas that these events could go straight to, those that have kept events."""
        classes = {message.value.__class__ for message in messages}
        names = {saga.name for cls in classes for saga in directory.takers(cls).own}
        names.add(ANY_SAGA)
        behind = set()
        if unit.is_careful or self._found_kept:
            behind = {name for name in names if unit.store.kept(name, 1)}
            self._found_kept = bool(behind)
        unit.batch.none_kept_for = sorted(names - behind)
        return behind


def _observation(kind: Kind, message: Message) -> Observation:
    at = to_moment(message.event.arrived)
    return Observation(kind, at, None, None, message.name, message.metadata)
