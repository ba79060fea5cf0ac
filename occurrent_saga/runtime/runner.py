"""The runner: the one object that an application talks to."""

import atexit
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from threading import Thread
from time import sleep
from typing import Any, Self, TypeVar

from returns.result import Result

from ..model.errors import SagaError
from ..model.handlers import Retry
from ..model.inputs import Envelope
from ..model.moments import require_zone, to_moment
from ..model.saga import Saga, SagaId
from ..model.storage import Codec
from ..stores.interface import Store
from ..stores.memory import MemoryStore
from . import waits
from .catalog import Catalog, Handlers
from .clock import Clock
from .crew import Crew
from .desk import Desk
from .dispatcher import Dispatcher
from .intake import Intake, enveloped
from .observe import Observer
from .reader import Reader, key_of
from .release import enrol
from .shift import INSIDE, Shift
from .views import Instance, Receipt, Totals

T = TypeVar("T")
WAIT = timedelta(seconds=30)


class Runner(Reader):
    """Runs sagas against a store. Safe to use from many threads; starts none unless asked to.

    `concurrency` bounds the handlers that a started runner has running at once, and `time_limit`
    each call that has no limit of its own. With `reconcile`, it acts on what reconcilers decide.
    Without `dispatch`, it only publishes and reads, and needs no handlers.
    """

    def __init__(
        self,
        sagas: Iterable[Saga],
        *,
        handlers: Handlers | None = None,
        store: Store | None = None,
        clock: Clock | None = None,
        retry: Retry | None = None,
        time_limit: timedelta | None = None,
        concurrency: int = 16,
        reconcile: bool = False,
        dispatch: bool = True,
        observer: Observer | None = None,
        codec: Codec | None = None,
    ) -> None:
        super().__init__(MemoryStore() if store is None else store, clock=clock)
        require_zone(self.clock.now(), "The clock's time")
        expected = (handlers or {}) if dispatch else handlers
        self._catalog = catalog = Catalog(sagas, expected, codec, retry)
        self._desk = Desk(catalog, self.store, self.clock, observer)
        self._intake = Intake(self._desk)
        self._crew = Crew(self._desk, concurrency, time_limit)
        self._dispatcher = Dispatcher(self._desk, reconcile)
        self._dispatches = dispatch
        self._background: tuple[Shift, Thread] | None = None
        self._open()

    def _open(self) -> None:
        enrol(self._desk.catalog, self.store)

    @property
    def sagas(self) -> tuple[Saga, ...]:
        programs = self._desk.catalog.programs.values()
        return tuple(it.saga for program in programs for it in program.versions.values())

    def decode(self, type_name: str, data: Mapping[str, Any], *, saga: Saga | None = None) -> Any:
        """An event from its fields as JSON data; or, given a `saga`, one of its own values."""
        catalog = self._desk.catalog
        own = saga and catalog.program(saga.name).versions[saga.version].serializer
        serializer = own or catalog.events
        return serializer.decode({**data, "$type": type_name})

    def encode(self, value: object) -> Any:
        """An event or a command as JSON data, with the keys that its class asks for."""
        catalog = self._desk.catalog
        own = (it.serializer for each in catalog.programs.values() for it in each.versions.values())
        serializer = next((it for it in own if it.knows(type(value))), catalog.events)
        return serializer.encode(value)

    def publish(
        self,
        event: object,
        *,
        id: SagaId | None = None,
        source: str = "",
        time: datetime | None = None,
        headers: Mapping[str, str] | None = None,
        correlation_id: str | None = None,
        causation_id: str | None = None,
        within: object = None,
    ) -> Receipt:
        """Store an event, or an `Envelope`, with all that follows from it, in one durable commit.

        `within` is an open database transaction to join, where the store supports that.
        """
        given = enveloped(event, id, source, time, headers, correlation_id, causation_id)
        return self._intake.within(within).publish(given)

    def publish_all(self, events: Iterable[object], *, within: object = None) -> Totals:
        """Publish events or envelopes in order, with one commit for each batch of them.

        If one cannot be stored, or the iterable raises, those before it are stored.
        """
        return self._intake.within(within).publish_all(events)

    def begin(
        self,
        saga: Saga | str,
        entity: object,
        *,
        id: SagaId | None = None,
        headers: Mapping[str, str] | None = None,
        within: object = None,
    ) -> str:
        """Durably start a transaction, and give its id. Beginning an id again does nothing."""
        return self.begin_all(saga, [Envelope(entity, id=id, headers=headers)], within=within)[0]

    def begin_all(
        self, saga: Saga | str, entities: Iterable[object], *, within: object = None
    ) -> list[str]:
        """Begin a run for each entity, or `Envelope(entity, id=, headers=)`, in batches."""
        return self._intake.within(within).begin_all(saga, entities)

    def run_pending(self, *, limit: int | None = None, timers: bool = True) -> datetime | None:
        """Fire due timers and call handlers, in this thread, until nothing is ready.

        Gives the time at which to call again, or None. `limit` bounds the timers and calls
        together. With `timers=False`, timers wait.
        """
        wake = self._shift(pooled=False, limit=limit, timers=timers).run_pending()
        return None if wake is None else to_moment(wake)

    def _shift(self, **options: Any) -> Shift:
        self._desk.check_open()
        if not self._dispatches:
            raise SagaError("This runner was made with dispatch=False, so it runs nothing.")
        return Shift(self._dispatcher, self._crew, **options)

    def start(self) -> Self:
        """Do the work in a background thread, with a pool of handlers, until `stop` or `close`."""
        shift = self._shift(pooled=True)
        with self._desk.lock:
            if not self.running:
                thread = Thread(target=shift.run_forever, name="saga-runner", daemon=True)
                self._background = shift, thread
                thread.start()
                atexit.register(self.stop)
        return self

    def stop(self, timeout: timedelta | float | None = None) -> None:
        """Start no more calls, and wait until the running ones have ended and been stored."""
        if background := self._background:
            shift, thread = background
            shift.stop()
            if INSIDE.get() is not self._dispatcher:
                thread.join(waits.seconds(timeout) if timeout is not None else None)
                if thread.is_alive():
                    raise TimeoutError("Handlers are still running. Their outcomes will be stored.")
                atexit.unregister(self.stop)

    @property
    def running(self) -> bool:
        """Whether it has been started, and not stopped."""
        return self._background is not None and not self._background[0].stopping

    def holding_timers(self) -> AbstractContextManager[Callable[[datetime], None]]:
        """Keep this runner from firing timers, such as while a backlog of events drains.

        Gives `allow(moment)`, which frees the timers that are due by that moment.
        """
        return self._dispatcher.holding_timers()

    def wait(
        self,
        receipt: Receipt,
        *,
        until: waits.Stage = "dispatched",
        timeout: timedelta | float = WAIT,
    ) -> None:
        """Wait until an event's commands have left; if "settled", those of their replies too."""
        self._poll(lambda: waits.has_reached(self._desk, receipt, until), timeout)

    def wait_for(
        self, saga: Saga | str, saga_id: SagaId, *, timeout: timedelta | float = WAIT
    ) -> Instance:
        """Wait until an instance has completed."""
        return self._poll(self._end_of(saga, saga_id), timeout)

    def result(
        self, saga: Saga | str, saga_id: SagaId, *, timeout: timedelta | float = WAIT
    ) -> Result[Any, str]:
        """Wait for a transaction: `Success(entity)`, or `Failure(why)` once it has been undone."""
        return self._result(self.wait_for(saga, saga_id, timeout=timeout))

    def _end_of(self, saga: Saga | str, saga_id: SagaId) -> Callable[[], Instance | None]:
        key, reviews = key_of(saga, saga_id), self._dispatcher.reviews
        return lambda: self.instance(*key) if waits.has_ended(self._desk, key, reviews) else None

    def _result(self, instance: Instance) -> Result[Any, str]:
        definition = self._desk.catalog.program(instance.saga).versions.get(instance.saga_version)
        if definition is None or instance.state is None or type(instance.state) is dict:
            raise SagaError(f"The result of {instance.id!r} was pruned, or cannot be read here.")
        return definition.saga.result(instance.state)

    def _poll(self, check: Callable[[], T | None], timeout: timedelta | float) -> T:
        pauses = waits.pauses(timeout)
        while (answer := check()) is None:
            sleep(next(pauses))
        return answer

    def close(self) -> None:
        """Let running handlers finish, store their outcomes, and close the store."""
        if self._desk.closed or self._desk.is_inherited():
            return
        if INSIDE.get() is self._dispatcher:  # The runner closes once that handler has returned.
            self.stop()
            return Thread(target=self.close, name="saga-closer").start()
        try:
            self.stop()
            self._dispatcher.close()
        finally:
            self._desk.closed = True
            self._crew.close()
            self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
