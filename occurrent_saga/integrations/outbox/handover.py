"""Committing the outbox's entries to a runner's store, in their order."""

from collections.abc import Mapping
from functools import partial
from itertools import groupby

from msgspec import Struct, json
from msgspec.structs import replace

from ...engine.messages import Message, metadata_of, type_name
from ...model.errors import (
    DefinitionError,
    EncodingError,
    StoreError,
    UnreadableError,
    reraise_if_interrupt,
)
from ...model.events import Event
from ...model.inputs import Envelope
from ...runtime.clock import Clock
from ...runtime.routing import Deliveries
from ...runtime.runner import Runner
from ...runtime.unit_of_work import UnitOfWork
from ...stores.interface import RefusedError
from ...stores.values import ANY_SAGA, Kept
from .entries import Entry


class _Start(Struct, frozen=True):
    saga: str
    entity: Envelope


class Handover:
    def __init__(self, runner: Runner, clock: Clock) -> None:
        """`clock` is the one by which the entries were made."""
        self._runner = runner
        self._repository = runner.services.repository
        self._router = runner.services.router
        self._shares_clock = type(clock) is type(runner.clock)

    def commit(self, texts: Mapping[int, str]) -> dict[int, str]:
        """Store entries, given by number. Gives the reason for each that cannot be stored.

        A fault of the store is raised, so that nothing overtakes the entry that met it.
        """
        self._repository.check_open()
        errors: dict[int, str] = {}
        items: dict[int, Message | Event | _Start] = {}
        for number, text in texts.items():
            try:
                items[number] = self._read(json.decode(text, type=Entry))
            except StoreError:
                raise
            except Exception as error:
                reraise_if_interrupt(error)
                errors[number] = str(error)
        for _, numbers in groupby(items, key=lambda number: _kind(items[number])):
            errors |= self._commit_alike({number: items[number] for number in numbers})
        return errors

    def _read(self, entry: Entry) -> Message | Event | _Start:
        """Gives a bare `Event` if a saga of the store takes it, but it cannot be read here."""
        registry = self._repository.registry
        now = self._repository.now()
        # As if it had been published straight to the store, so its timers run from then. Only in
        # a test can the runner's clock be of another kind, whose times mean nothing to the outbox.
        arrived = min(entry.event.arrived, now) if self._shares_clock else now
        event = replace(entry.event, arrived=arrived)
        metadata = metadata_of(event)
        if entry.begins:
            compiled = registry[entry.begins].latest
            unknown = compiled.serializer.unknown_fields()
            entity = entry.value(compiled.serializer, unknown)
            if unknown:
                self._router.refresh()
                if entry.begins in self._router.directory.outdated:
                    raise UnreadableError("Its entity has fields that only a newer release knows.")
            if compiled.saga.entity:
                compiled.saga.entity.check(entity)
            given = Envelope(entity, id=event.id, time=metadata.time, headers=metadata.headers)
            return _Start(entry.begins, given)
        try:
            return Message(entry.value(registry.events), event, metadata, identified=True)
        except UnreadableError:
            self._router.refresh()
            if self._router.directory.taking(frozenset([type_name(event)])):
                return event
            raise

    def _commit_alike(self, items: Mapping[int, Message | Event | _Start]) -> dict[int, str]:
        """All together, or else one by one, so that only those at fault are left."""
        starts = [item for item in items.values() if isinstance(item, _Start)]
        messages = [item for item in items.values() if isinstance(item, Message)]
        unread = [item for item in items.values() if isinstance(item, Event)]
        try:
            if starts:
                self._runner.begin_all(starts[0].saga, [start.entity for start in starts])
            if messages:
                self._repository.transact_all(
                    messages, self._router.publish, [], on_failure=self._keep, wait=False
                )
            for event in unread:
                self._repository.transact(partial(_keep_unread, event))
        except (DefinitionError, EncodingError, RefusedError) as error:
            if len(items) == 1:
                return dict.fromkeys(items, str(error))
            alone = [self._commit_alike({number: item}) for number, item in items.items()]
            return {number: why for errors in alone for number, why in errors.items()}
        return {}

    def _keep(self, message: Message, _: StoreError) -> list[Deliveries | None]:
        """Its instance is locked, or cannot be stored. In the store it delays no other."""
        return self._repository.transact(
            lambda unit: self._router.publish(unit, [message], keep=True)
        )


def _kind(item: Message | Event | _Start) -> object:
    """Neighbours of one kind can share a commit."""
    return item.saga if isinstance(item, _Start) else type(item)


def _keep_unread(event: Event, unit: UnitOfWork) -> None:
    """A worker of each saga that takes it will read it, or else park it for an operator."""
    if not unit.store.seen([event.key]):
        unit.batch.events.append(event)
        unit.batch.kept = [Kept(ANY_SAGA, event)]
