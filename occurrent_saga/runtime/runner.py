"""The runner: the one object that an application talks to."""

import atexit
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from contextvars import Context
from datetime import datetime, timedelta
from math import inf
from threading import TIMEOUT_MAX, Lock, Thread
from time import sleep
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from returns.result import Result, Success

from ..engine.children import CANCELLED
from ..engine.registry import Handlers, Registry
from ..model.errors import SagaError
from ..model.handlers import Retry
from ..model.inputs import Envelope, SagaId
from ..model.moments import require_zone, to_moment
from ..model.saga import B, R, S, Saga
from ..model.storage import Codec
from ..operations import waits
from ..operations.reader import Reader, key_of
from ..operations.release import enrol
from ..operations.views import Instance, Receipt, Totals
from ..stores.interface import Store
from ..stores.memory import MemoryStore
from ..stores.patience import ShutdownWait
from .clock import Clock
from .event_loops import EventLoop
from .executor import Control, Executor
from .observe import Observer
from .pool import Pool, count_kinds
from .publisher import ALONE, Publisher, enveloped
from .repository import Repository
from .routing import Router
from .timers import TimerHolds
from .worker import Services
from .workers import Workers

T = TypeVar("T")

WAIT = timedelta(seconds=30)
_AFTER_GIVING_UP = 2.0
"""Seconds that `close` still waits for the handlers on which `stop` has given up."""


class Runner(Reader):
    """Runs sagas against a store. Safe to use from many threads.

    `concurrency` bounds the handlers that a started runner has running at once, and `time_limit`
    each call that has no limit of its own. With `reconcile`, it acts on what reconcilers decide.
    Without `dispatch`, it only publishes and reads, and needs no handlers. With `serves`, a class
    or union, it sends only those commands, and needs handlers for no others.

    `handlers` is keyed by class, base class or union. With `object` as a key, still name the
    commands in the saga's `commands=`, or moving a queued one's class to another module parks its
    instance. Commands that a runner does not serve wait for another, and so do those behind them in
    their lane. The store is closed with the runner. A runner from before a `fork` raises in the
    child.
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
        concurrency: int | None = None,
        reconcile: bool = False,
        dispatch: bool = True,
        serves: Any = None,
        observer: Observer | None = None,
        codec: Codec | None = None,
    ) -> None:
        super().__init__(MemoryStore() if store is None else store, clock=clock)
        require_zone(self.clock.now(), "The clock's time")
        observed = observer is not None
        expected = (handlers or {}) if dispatch else handlers
        registry = Registry(
            sagas, expected, codec=codec, retry=retry, observed=observed, serves=serves
        )
        repository = Repository(registry, self.store, self.clock, observer)
        router = Router(registry, self.store, observed=observed, has_worker=dispatch)
        repository.deliver = router.publish_following
        self._registry = registry
        self.services = Services(
            repository=repository,
            router=router,
            executor=Executor(repository, lambda cls: router.directory.is_taken(cls), time_limit),
            pool=Pool(concurrency, count_kinds(registry, reconcile)),
            holds=TimerHolds(lambda: repository.on_news({})),
            shutdown_wait=ShutdownWait(),
            reconcile=reconcile,
            dispatch=dispatch,
        )
        """Its parts, for `Admin` and `AsyncRunner`. They may change in any release."""
        self._publisher = Publisher(repository, router)
        self._workers = Workers(self.services)
        repository.on_news = self._workers.tell
        self._starting = Lock()
        self._background: tuple[Control, Thread] | None = None
        self._gave_up = False
        self._is_closed = False
        self._open()

    def _open(self) -> None:
        enrol(self.services.repository.registry, self.store)
        self.services.router.refresh()

    @property
    def sagas(self) -> tuple[Saga, ...]:
        """The sagas that it was given, in all their versions."""
        return tuple(compiled.saga for compiled in self.services.repository.registry.compiled)

    if TYPE_CHECKING:
        # A runner has the saga's classes. A plain `Reader` gives a state as its JSON data.
        def instance(self, saga: Saga[Any, S] | str, saga_id: SagaId) -> Instance[S] | None: ...

    def decode(self, type_name: str, data: Mapping[str, Any], *, saga: Saga | None = None) -> Any:
        """An event from another program's JSON data; or, given a `saga`, one of its own values.

        The class's own rules hold, at every depth:

        - pydantic validates the data as it came, so aliases, validators, coercion and
          `extra="forbid"` apply, also to a dataclass or `TypedDict` inside a model.
        - For msgspec, they are renames, tags, `array_like`, `forbid_unknown_fields`, `UNSET` and
          `Meta`.
        - For attrs, they are aliases and validators. A private `_name` is `name`.
        - A generic class's field is read as its type argument says.

        It takes `250.0` for an `int`, and refuses `1.9`. Unknown keys are dropped, unless the class
        forbids them. Where a field's alias is absent, it takes the key that `encode` writes, and
        then the field's own name, unless that is another field's alias. So do not use it on stored
        data, in which every field has its Python name.
        """
        registry = self.services.repository.registry
        own = saga and registry[saga.name].versions[saga.version].serializer
        return (own or registry.events).decode({**data, "$type": type_name})

    def encode(self, value: object) -> Any:
        """An event or a command as JSON data, with the keys that its class asks for.

        It follows aliases and renames, msgspec's `omit_defaults`, and pydantic's `exclude`,
        serializers and computed fields. Bytes are base64 and a timedelta is seconds, unless a
        pydantic model has its own rule for that field. Conversions hold in every kind of class. In
        a field, a `RootModel` is its content and an `array_like` struct is an array. As a whole
        value, or above version 1, each is an object.

        An unset pydantic field whose value is None is left out. Other unset fields are written, and
        listed under "$unset", since a receiver may not know their defaults.
        """
        registry = self.services.repository.registry
        own = (compiled.serializer for compiled in registry.compiled)
        return next((it for it in own if it.knows(type(value))), registry.events).encode(value)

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
        within: object = ALONE,
    ) -> Receipt:
        """Store an event, or an `Envelope`, with all that follows from it, in one durable commit.

        `within` is an open database transaction to join, where the store supports that.

        - An event whose `source` and `id` were seen before is a duplicate, and changes nothing.
        - `time` is when it happened. It decides whether the event came before a deadline.
        - `headers` and `correlation_id` pass on to its commands, their replies and its timers.

        It calls no handler. If it raises `StoreError`, publish again under the same `id`. A store's
        very first sagas also get the events from before their first runner.
        """
        given = enveloped(event, id, source, time, headers, correlation_id, causation_id)
        return self._publisher.publish(given, within)

    def publish_all(self, events: Iterable[object], *, within: object = ALONE) -> Totals:
        """Publish events or envelopes in order, with one commit for each batch of them.

        If one cannot be stored, or the iterable raises, those before it are stored.
        """
        return self._publisher.publish_all(events, within)

    def begin(
        self,
        saga: Saga[Any, Any, Any, Any, B] | str,
        entity: B,
        *,
        id: SagaId | None = None,
        headers: Mapping[str, str] | None = None,
        within: object = ALONE,
    ) -> str:
        """Durably start a transaction, and give its id. Beginning an id again does nothing."""
        return self.begin_all(saga, [Envelope(entity, id=id, headers=headers)], within=within)[0]

    def begin_all(
        self, saga: Saga | str, entities: Iterable[object], *, within: object = ALONE
    ) -> list[str]:
        """Begin a run for each entity, or `Envelope(entity, id=, headers=)`, in batches."""
        return self._publisher.begin_all(saga, entities, within)

    def run_pending(self, *, limit: int | None = None, timers: bool = True) -> datetime | None:
        """Fire due timers and call handlers, in this thread, until nothing is ready.

        Gives the time at which to call again, or None. `limit` bounds the timers and calls
        together. With `timers=False`, timers wait.

        It also returns, with the present as the time to call again, after 10,000 inputs, and 100
        more for each instance that had work when it began. The first Ctrl-C lets the running
        handler finish, and the second does not.

        It claims the calls that it expects to make in the next 20 ms. If one hangs and the store
        has another worker, a helper thread stores the outcomes so far within half a second, and
        leaves the rest to that worker. Otherwise it uses a thread only for an async handler or a
        time limit.
        """
        return self._run_pending(self._control(), pooled=False, limit=limit, timers=timers)

    def _control(self, loop: EventLoop | None = None) -> Control:
        self.services.repository.check_open()
        if not self.services.dispatch:
            raise SagaError("This runner was made with dispatch=False, so it runs nothing.")
        return self._workers.control(loop)

    def _run_pending(
        self, control: Control, *, pooled: bool, limit: int | None, timers: bool
    ) -> datetime | None:
        if limit is not None and limit < 1:
            raise ValueError("limit must be 1 or more.")
        wake = self._workers.run(
            control,
            lambda worker: worker.run_pending(control, pooled=pooled, limit=limit, timers=timers),
        )
        return None if wake is None else to_moment(wake)

    def start(self) -> Self:
        """Do the work in a background thread, with a pool of handlers, until `stop` or `close`.

        It wakes at once for this runner's work, and on SQLite within 50 ms for another process's.

        One thread is kept in reserve for each other type of command or step, up to a quarter of
        `concurrency`. So of the default 16, a receiver that hangs takes 12 to 15. Unless you give
        `concurrency`, a type that has no call running gets a thread even when all 16 are busy.
        """
        self._start(self._control())
        return self

    def _start(self, control: Control) -> None:
        def run() -> None:
            with suppress(SagaError):  # The runner was closed before this thread began.
                self._workers.run(control, lambda worker: worker.run_forever(control))

        with self._starting:
            if not self.running:
                thread = Thread(target=run, name="saga-runner", daemon=True)
                thread.start()
                self._background = control, thread
                self._gave_up = False
                atexit.register(self._stop_at_exit)

    def stop(self, timeout: timedelta | float | None = None) -> None:
        """Start no more calls, and wait until the running ones have ended and been stored.

        After `timeout` it raises `TimeoutError`, and nothing waits long for those calls any more.

        `close` then waits a few seconds more, and those calls count as a crashed worker's. A
        program that exits without `stop` waits 30 seconds.
        """
        if self._background is None:
            return
        control, thread = self._background
        control.stop()
        if not self._workers.is_inside():
            thread.join(None if timeout is None else min(waits.seconds(timeout), TIMEOUT_MAX))
            atexit.unregister(self._stop_at_exit)
            if thread.is_alive():
                self._gave_up = True
                raise TimeoutError(
                    "A handler is still running, or the store is locked or out of reach. Outcomes "
                    "can still be stored until the runner is closed."
                )

    def _stop_at_exit(self) -> None:
        with suppress(TimeoutError):
            self.stop(WAIT)

    @property
    def running(self) -> bool:
        """Whether it has been started, and not stopped."""
        return self._background is not None and not self._background[0].stopping

    def holding_timers(self) -> AbstractContextManager[Callable[[datetime], None]]:
        """Keep this runner from firing timers, such as while a backlog of events drains.

        Gives `allow(moment)`, which frees the timers that are due by that moment.
        """
        return self.services.holds.hold()

    def wait(
        self,
        receipt: Receipt,
        *,
        until: waits.Stage = "dispatched",
        timeout: timedelta | float = WAIT,
    ) -> None:
        """Wait until an event's commands have left; if "settled", those of their replies too.

        Replies count as far as they share the event's correlation id. It does no work itself, so
        some runner must be started. Raises `TimeoutError`, or `ParkedError` if an operator is
        needed.
        """
        self._poll(lambda: waits.has_reached(self.services, receipt, until), timeout)

    def wait_for(
        self, saga: Saga[Any, S] | str, saga_id: SagaId, *, timeout: timedelta | float = WAIT
    ) -> Instance[S]:
        """Wait until an instance has completed."""
        return self._poll(lambda: self._if_ended(saga, saga_id), timeout)

    def result(
        self,
        saga: Saga[Any, Any, Any, R] | str,
        saga_id: SagaId,
        *,
        timeout: timedelta | float = WAIT,
    ) -> R:
        """Wait for an instance's result.

        A transaction's is `Success(entity)`, or `Failure(why)` once it has been undone.
        """
        return cast(R, self._result(self.wait_for(saga, saga_id, timeout=timeout)))

    def _if_ended(self, saga: Saga | str, saga_id: SagaId) -> Instance | None:
        key = key_of(saga, saga_id)
        return self.instance(*key) if waits.has_ended(self.services, key) else None

    def _result(self, instance: Instance) -> Result[Any, str]:
        saga = self.services.repository.registry[instance.saga]
        compiled = saga.versions.get(instance.saga_version)
        if compiled is None or instance.state is None or isinstance(instance.state, dict):
            raise SagaError(f"The result of {instance.id!r} was pruned, or cannot be read here.")
        definition = compiled.saga
        if definition.result is None:
            return Success(instance.state)
        is_cancelled = instance.cancelled or not definition.is_terminal(instance.state)
        return (
            CANCELLED
            if is_cancelled and not definition.entity
            else definition.result(instance.state)
        )

    def _poll(self, check: Callable[[], T | None], timeout: timedelta | float) -> T:
        pauses = waits.pauses(timeout)
        while (answer := check()) is None:
            sleep(next(pauses))
        return answer

    def close(self) -> None:
        """Let running handlers finish, store their outcomes, and close the store.

        If the store stays locked or out of reach for its `busy_timeout`, this raises `StoreError`.
        The runner is closed all the same, and those calls count as a crashed worker's.
        """
        repository = self.services.repository
        if self._is_closed or repository.is_inherited():
            return
        if self._workers.is_inside():  # The runner closes once that handler has returned.
            self.stop()
            closer = Thread(
                target=Context().run, args=[self.close], name="saga-closer", daemon=False
            )
            return closer.start()
        atexit.unregister(self._stop_at_exit)
        with ExitStack() as closing:
            closing.callback(self.store.close)
            closing.callback(self.services.executor.close)
            closing.callback(self.services.pool.close)
            closing.callback(setattr, repository, "closed", True)
            if self._background:
                self._background[0].stop()
            self._workers.close(_AFTER_GIVING_UP if self._gave_up else inf)
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
