"""Taking in events and new runs: checked one by one, and committed in batches."""

from asyncio import AbstractEventLoop
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import count
from math import inf
from secrets import randbits, token_hex
from time import time_ns
from typing import Any, Protocol, TypeVar, runtime_checkable

from attrs import evolve

from ..model.errors import DefinitionError, EncodingError, StoreError
from ..model.ids import uuid7
from ..model.inputs import Begun, Envelope, Metadata, Signal, Timeout
from ..model.moments import to_micros
from ..model.saga import Saga, SagaId
from ..codec import MAX_BYTES
from ..stores.interface import Store
from .desk import Deliveries, Desk, Unit
from .dispatcher import BATCH
from .messages import Message, checked_id, seal
from .views import Delivery, Receipt, Totals

R = TypeVar("R")

_BEGIN = Metadata(source="begin")
_NEVER_EVENTS = (Signal, Timeout, type, type(None))


@runtime_checkable
class Joinable(Protocol):
    def within(self, transaction: Any, loop: AbstractEventLoop | None) -> Store:
        """This store, with its commits made part of a transaction that the user has open.

        `loop` is the event loop of an `AsyncRunner`'s caller.
        """


class Intake:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        # Ids that sort by time keep the writes to their index close together.
        self._ids = map(f"{time_ns() // 10**6:011x}{token_hex(6)}-{{:09x}}".format, count())

    def within(self, transaction: object) -> "Intake":
        desk = self._desk
        desk.check_open()
        if transaction is None:
            return self
        if not isinstance(desk.store, Joinable):
            raise StoreError(f"{type(desk.store).__name__} cannot join your transaction.")
        # A desk of its own, so that nothing is remembered of a commit that may yet be rolled back.
        store = desk.store.within(transaction, desk.loop)
        own = Desk(desk.catalog, store, desk.clock, desk.observer)
        own.trusted_streak = inf  # A refused commit may cost the user's transaction.
        return Intake(own)

    def seal(self, given: object) -> Message:
        event = given.event if type(given) is Envelope else given
        if isinstance(event, _NEVER_EVENTS):
            name = getattr(event, "__name__", type(event).__name__)
            raise EncodingError(f"{name} cannot be published. Give an instance of an event class.")
        return seal(self._desk.catalog.events, given, next(self._ids), self._desk.clock.now())

    def publish(self, given: object) -> Receipt:
        message = self.seal(given)
        return self._receipt(message, self._desk.transact(lambda unit: unit.publish([message]))[0])

    def publish_each(self, given: Sequence[object]) -> list[Receipt | Exception]:
        """Publish for many callers in one commit. One's bad event is no concern of the others."""
        self._desk.check_open()
        sealed: list[Message | Exception] = []
        for each in given:
            try:
                sealed.append(self.seal(each))
            except Exception as error:
                sealed.append(error)
        done: list[Deliveries] = []
        fault: Exception = StoreError()
        try:
            self._desk.transact_all(
                [it for it in sealed if type(it) is Message], Unit.publish, done
            )
        except Exception as error:
            fault = error
        done.reverse()
        return [
            it if isinstance(it, Exception) else self._receipt(it, done.pop()) if done else fault
            for it in sealed
        ]

    def _receipt(self, message: Message, deliveries: Deliveries) -> Receipt:
        about, duplicate = message.metadata, deliveries is None
        if deliveries is None:
            deliveries = self._desk.catalog.routes(message)
        made = tuple([Delivery(*it.key, it.disposition) for it in deliveries])
        return Receipt(about.id, about.source, about.correlation_id, duplicate, made)

    def publish_all(self, events: Iterable[object]) -> Totals:
        given = duplicates = 0
        for done in self._in_batches(map(self.seal, events), Unit.publish):
            given, duplicates = given + len(done), duplicates + done.count(None)
        return Totals(given - duplicates, duplicates)

    def begin_all(self, saga: Saga | str, entities: Iterable[object]) -> list[str]:
        program = self._desk.catalog.program(saga if isinstance(saga, str) else saga.name)
        definition, clock = program.latest, self._desk.clock
        if Begun not in definition.saga.starts:
            raise DefinitionError(f"Saga {program.name!r} starts on an event. Publish that.")

        def sealed(given: object) -> Message:
            envelope, now = given if type(given) is Envelope else None, clock.now()
            entity = envelope.event if envelope else given
            if envelope and envelope.id is not None:
                id = checked_id(envelope.id, "A run's id")
            else:
                id = f"{definition.saga.id_prefix}-{uuid7(to_micros(now), randbits(74))}"
            definition.saga.check_entity(entity)
            begun: object = Begun(id, entity)
            if envelope:
                begun = evolve(envelope, event=begun, source=_BEGIN.source)
            return seal(definition.serializer, begun, id, now, _BEGIN, logged=False)

        def work(unit: Unit, messages: Sequence[Message]) -> list[str]:
            keys = [(program.name, message.event.id) for message in messages]
            unit.load(keys, new=not any(message.identified for message in messages))
            for message in messages:
                process = unit.processes[program.name, message.event.id]
                if not process.journal.length:
                    process.receive(message, message.event.arrived)
            unit.inputs += len(messages)
            return [message.event.id for message in messages]

        return [id for done in self._in_batches(map(sealed, entities), work) for id in done]

    def _in_batches(
        self, messages: Iterator[Message], work: Callable[[Unit, Sequence[Message]], list[R]]
    ) -> Iterator[list[R]]:
        total, more = 0, True
        while more:
            batch: list[Message] = []
            done: list[R] = []
            size, more = 0, False
            try:
                try:
                    for message in messages:
                        batch.append(message)
                        size += len(message.event.body)
                        if more := len(batch) == BATCH or size > MAX_BYTES:
                            break
                finally:
                    self._desk.transact_all(batch, work, done)
            except Exception as error:
                if total or done:
                    error.add_note(f"The {total + len(done):,} items before it are stored.")
                raise
            total += len(done)
            yield done


def enveloped(
    event: object,
    id: SagaId | None,
    source: str,
    time: datetime | None,
    headers: Mapping[str, str] | None,
    correlation_id: str | None,
    causation_id: str | None,
) -> object:
    if not (id is not None or source or time or headers or correlation_id or causation_id):
        return event
    if isinstance(event, Envelope):
        raise TypeError("An Envelope carries its own id, source, time and headers.")
    return Envelope(
        event,
        id=id,
        source=source,
        time=time,
        headers=headers,
        correlation_id=correlation_id,
        causation_id=causation_id,
    )
