"""Taking in events and new runs: checked one by one, and committed in batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from enum import Enum
from functools import partial
from itertools import count
from secrets import randbits, token_hex
from time import time_ns
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, runtime_checkable

from attrs import evolve, frozen

from ..engine.inputs import EventArrived
from ..engine.messages import Message, checked_id, encode
from ..model.errors import DefinitionError, EncodingError, StoreError, reraise_if_interrupt
from ..model.events import Key
from ..model.ids import uuid7
from ..model.inputs import Begun, Envelope, Metadata, SagaId, checked_event
from ..model.moments import to_micros
from ..model.saga import Saga
from ..model.types import COLLECTIONS
from ..operations.views import Receipt, Totals
from ..stores.interface import LockedError, RefusedError, Store
from .erased_ids import load_named, start_of
from .repository import Repository
from .routing import Deliveries, Router
from .unit_of_work import BATCH, BATCH_BYTES, UnitOfWork

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

R = TypeVar("R")
_Work: TypeAlias = Callable[[UnitOfWork, Sequence[Message]], list[Deliveries | None]]

_BEGIN = Metadata(source="begin")
_USE_AN_OUTBOX = (
    "With Django, use integrations.django.publish. With SQLAlchemy, use "
    "integrations.sqlalchemy.Outbox."
)


class _Within(Enum):
    ALONE = "alone"


ALONE = _Within.ALONE
"""The default of `within=`. It is not None, which is what an ORM gives before it has connected."""


@runtime_checkable
class Joinable(Protocol):
    def within(self, transaction: Any, loop: "AbstractEventLoop | None") -> Store:
        """This store, with its commits made part of a transaction that the user has open.

        `loop` is the event loop of an `AsyncRunner`'s caller.
        """


@frozen
class OnLoop:
    """A transaction to join, from a caller on an event loop."""

    transaction: object
    loop: "AbstractEventLoop"


class Publisher:
    def __init__(self, repository: Repository, router: Router) -> None:
        self._repository = repository
        self._router = router
        self._publish_and_answer = partial(router.publish, answers=True)
        self._event_classes: set[type] = set()
        # Ids that sort by time keep the writes to their index close together.
        self._ids = map(f"{time_ns() // 10**6:011x}{token_hex(6)}-".__add__, map(str, count(10**9)))

    def publish(self, given: object, within: object = ALONE) -> Receipt:
        joined = self._joined(within)
        message = self._encode(given, alone=True)
        done: list[Deliveries | None] = []
        self._commit_events([message], done, joined, self._publish_and_answer)
        return self._receipt(message, done[0])

    def publish_each(self, given: Sequence[object]) -> list[Receipt | Exception]:
        """Publish for many callers in one commit. One's bad event is no concern of the others.

        It waits for no open transaction: the first event that would have to gets a `LockedError`,
        and so do all that follow it.
        """
        self._repository.check_open()
        encoded: list[Message | Exception] = []
        for item in given:
            try:
                encoded.append(self._encode(item, alone=True))
            except Exception as error:
                encoded.append(error)
        messages = [item for item in encoded if isinstance(item, Message)]
        done: list[Any] = []
        try:
            self._repository.transact_all(
                messages, self._publish_and_answer, done, on_failure=self._keep_or_tell, wait=False
            )
        except Exception as error:
            done += [error] * (len(messages) - len(done))
        results = iter(done)
        answers: list[Receipt | Exception] = []
        for item in encoded:
            if isinstance(item, Exception):
                answers.append(item)
            elif isinstance(result := next(results), Exception):
                answers.append(result)
            else:
                answers.append(self._receipt(item, result))
        return answers

    def instances_of(self, given: object) -> set[Key]:
        """Those that an event is known to be for. One that cannot be stored is for none."""
        try:
            return {each.key for each in self._router.routes(self._encode(given, alone=True))}
        except Exception:
            return set()

    def publish_all(self, events: Iterable[object], within: object = ALONE) -> Totals:
        commit = partial(
            self._commit_events, joined=self._joined(within), work=self._router.publish
        )
        given = duplicates = 0
        for done in _in_batches(map(self._encode, events), commit):
            given += len(done)
            duplicates += done.count(None)
        return Totals(stored=given - duplicates, duplicates=duplicates)

    def begin_all(
        self, saga: Saga | str, entities: Iterable[object], within: object = ALONE
    ) -> list[str]:
        joined = self._joined(within)
        name = saga if isinstance(saga, str) else saga.name
        compiled = self._repository.registry[name].latest
        if (feature := compiled.saga.entity) is None:
            raise DefinitionError(f"Saga {name!r} starts on an event. Publish that.")

        def encoded(given: object) -> Message:
            now = self._repository.clock.now()
            envelope = given if type(given) is Envelope else None
            entity = envelope.event if envelope else given
            if envelope and envelope.id is not None:
                id = checked_id(envelope.id, "A run's id")
            else:
                id = f"{feature.id_prefix}-{uuid7(to_micros(now), randbits(74))}"
            feature.check(entity)
            begun: object = Begun(id, entity)
            if envelope:
                begun = evolve(envelope, event=begun, source=_BEGIN.source)
            return encode(compiled.serializer, begun, id, now, _BEGIN, logged=False)

        def work(unit: UnitOfWork, messages: Sequence[Message]) -> list[str]:
            ids = [message.event.id for message in messages]
            load_named(unit, [(name, it.event.id) for it in messages if it.identified])
            unit.load([(name, id) for id in ids], new=True)
            for id, message in zip(ids, messages, strict=True):
                loaded = unit.loaded[name, id]
                if not loaded.instance.version:
                    start = start_of(unit, (name, id), message) if message.identified else message
                    unit.apply(loaded, EventArrived(start), message.event.arrived)
            return ids

        def commit(messages: list[Message], done: list[str]) -> None:
            self._repository.transact_all(messages, work, done, within=joined)

        return [id for done in _in_batches(map(encoded, entities), commit) for id in done]

    def _joined(self, within: object) -> Store | None:
        self._repository.check_open()
        if within is ALONE:
            return None
        transaction = within.transaction if isinstance(within, OnLoop) else within
        if transaction is None:
            raise TypeError(
                "within= is None, so there is no transaction to join. To commit the event by "
                f"itself, leave within= out. {_USE_AN_OUTBOX}"
            )
        store = self._repository.store
        if not isinstance(store, Joinable):
            raise StoreError(
                f"{type(store).__name__} cannot join your transaction. {_USE_AN_OUTBOX}"
            )
        return store.within(transaction, within.loop if isinstance(within, OnLoop) else None)

    def _encode(self, given: object, alone: bool = False) -> Message:
        event = given.event if type(given) is Envelope else given
        if type(event) not in self._event_classes:
            self._check_class(event, alone)
        repository = self._repository
        try:
            return encode(
                repository.registry.events, given, next(self._ids), repository.clock.now()
            )
        except Exception as error:
            reraise_if_interrupt(error)
            if isinstance(event, Iterator):
                raise _not_one_event(event) from None
            raise

    def _check_class(self, event: object, alone: bool) -> None:
        cls = type(checked_event(event))
        if cls not in COLLECTIONS:
            self._event_classes.add(cls)
        # An imported log may hold plain JSON data.
        elif (alone or cls is not dict) and not self._router.directory.is_taken(cls):
            raise _not_one_event(event)

    def _commit_events(
        self,
        messages: list[Message],
        done: list[Deliveries | None],
        joined: Store | None,
        work: _Work,
    ) -> None:
        self._repository.transact_all(
            messages,
            work,
            done,
            on_failure=lambda message, _: self._keep(message, joined),
            within=joined,
        )

    def _keep(self, message: Message, joined: Store | None = None) -> list[Deliveries | None]:
        """The store refuses what the event leads to. A worker will park the instance at fault."""
        return self._repository.transact(
            lambda unit: self._router.publish(unit, [message], keep=True), within=joined
        )

    def _keep_or_tell(self, message: Message, error: StoreError) -> list[Any]:
        if isinstance(error, LockedError):
            raise error
        try:
            return self._keep(message)
        except RefusedError as refusal:
            return [refusal]

    def _receipt(self, message: Message, deliveries: Deliveries | None) -> Receipt:
        duplicate = deliveries is None
        if deliveries is None:
            deliveries = self._router.duplicate(message)
        about = message.metadata
        return Receipt(about.id, about.source, about.correlation_id, duplicate, deliveries)


def _not_one_event(given: object) -> EncodingError:
    return EncodingError(
        f"A {type(given).__name__} is not an event. Give an instance of an event class, "
        "or give several to publish_all."
    )


def _in_batches(
    messages: Iterator[Message], commit: Callable[[list[Message], list[R]], None]
) -> Iterator[list[R]]:
    """If `messages` raises, those before the error are committed."""
    total = 0
    is_full = True
    while is_full:
        batch: list[Message] = []
        done: list[R] = []
        size = 0
        is_full = False
        try:
            try:
                for message in messages:
                    batch.append(message)
                    size += len(message.event.body)
                    if is_full := len(batch) == BATCH or size > BATCH_BYTES:
                        break
            finally:
                if batch:
                    commit(batch, done)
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
