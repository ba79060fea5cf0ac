"""The runner for asyncio. It awaits a `Runner` on other threads, and adds no rule of its own."""

import asyncio
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import copy_context
from datetime import datetime, timedelta
from functools import partial, wraps
from threading import Lock
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

from returns.result import Result

from ..model.events import Key
from ..model.inputs import SagaId
from ..model.saga import R, S, Saga
from ..operations import waits
from ..operations.views import Instance, Receipt, Totals
from .clock import Clock
from .event_loops import EventLoop, on_a_daemon_thread
from .executor import Control
from .publisher import ALONE, OnLoop, enveloped
from .runner import WAIT, Runner
from .shared_commits import Publishing, SharedCommits
from .unit_of_work import BATCH

P = ParamSpec("P")
T = TypeVar("T")

_BUSY_TIMEOUT = timedelta(seconds=60)
"""For a store that has none of its own."""


class _Threaded(Runner):
    """The runner behind an `AsyncRunner`. It reads the store only once it is first used."""

    def _open(self) -> None:
        self._opening = Lock()
        self._is_open = False

    def opened(self) -> Self:
        with self._opening:
            if not self._is_open:
                super()._open()
                self._is_open = True
        return self

    def control_on(self, loop: EventLoop) -> Control:
        self.services.executor.user_loop = loop
        return self._control(loop)

    def run_pooled(self, control: Control, limit: int | None, timers: bool) -> datetime | None:
        return self.opened()._run_pending(control, pooled=True, limit=limit, timers=timers)

    def start_with(self, control: Control) -> None:
        self.opened()._start(control)

    def publish_each(self, given: list[object]) -> list[Receipt | Exception]:
        return self.opened()._publisher.publish_each(given)

    def instances_of(self, given: list[object]) -> list[set[Key]]:
        return [self._publisher.instances_of(each) for each in given]

    def if_ended(self, saga: Saga | str, saga_id: SagaId) -> Instance | None:
        return self.opened()._if_ended(saga, saga_id)

    def result_of(self, instance: Instance) -> Result[Any, str]:
        return self._result(instance)


def _awaited(
    method: Callable[Concatenate[Runner, P], T], *, writes: bool = False
) -> Callable[Concatenate["AsyncRunner", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def awaited(self: "AsyncRunner", /, *args: P.args, **kwargs: P.kwargs) -> T:
        if (within := kwargs.get("within", ALONE)) is not ALONE:
            kwargs["within"] = OnLoop(within, asyncio.get_running_loop())
        return await self._call(lambda: method(self.sync, *args, **kwargs), within, writes)

    return awaited


def _listed(
    method: Callable[Concatenate[Runner, P], Iterable[T]],
) -> Callable[Concatenate["AsyncRunner", P], Coroutine[Any, Any, list[T]]]:
    @wraps(method)
    def listed(self: Runner, /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        return list(method(self, *args, **kwargs))

    return _awaited(listed)


def _like(
    _: Callable[P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    return lambda init: init


class AsyncRunner:
    """Takes `Runner`'s arguments. Async handlers run on the caller's loop, plain ones in a pool.

    A cancelled caller leaves its work either done whole or not begun.

    So repeat a cancelled `publish` under the same `id`. It stops if the loop that started it ends.
    Reading gives lists in place of iterators. `Admin` blocks, so call it through
    `asyncio.to_thread`.
    """

    @_like(Runner)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._runner = _Threaded(*args, **kwargs)
        self._threads = ThreadPoolExecutor(8, "async-runner")
        self._writers = ThreadPoolExecutor(BATCH, "async-runner")
        """For calls that may wait for an open transaction, so that they hold up no others."""
        self._commits: dict[asyncio.AbstractEventLoop, SharedCommits] = {}
        self._watchers: set[asyncio.Task[None]] = set()

    @property
    def sync(self) -> Runner:
        """The same runner, for plain handlers and other code that may block."""
        return self._runner.opened()

    @property
    def sagas(self) -> tuple[Saga, ...]:
        """As `Runner.sagas`."""
        return self._runner.sagas

    @property
    def clock(self) -> Clock:
        """The clock that it was given, or the system's."""
        return self._runner.clock

    @property
    def running(self) -> bool:
        """Whether it has been started, and not stopped."""
        return self._runner.running

    def decode(self, type_name: str, data: Mapping[str, Any], *, saga: Saga | None = None) -> Any:
        """As `Runner.decode`."""
        return self._runner.decode(type_name, data, saga=saga)

    def encode(self, value: object) -> Any:
        """As `Runner.encode`."""
        return self._runner.encode(value)

    async def _call(self, fn: Callable[[], T], within: object = ALONE, writes: bool = False) -> T:
        self._runner.services.repository.check_open()
        loop = asyncio.get_running_loop()
        if within is ALONE:
            threads = self._writers if writes else self._threads
            return await loop.run_in_executor(threads, copy_context().run, fn)
        # It may wait for another user's transaction, whose next call must not queue behind it.
        # And its own transaction must not be rolled back while it still uses the connection.
        return await _to_the_end(_on_its_own_thread(fn, "async-runner"))

    async def publish(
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
        """As `Runner.publish`. Publishes that wait at the same time share a commit."""
        given = enveloped(event, id, source, time, headers, correlation_id, causation_id)
        if within is not ALONE:
            return await self._publish_alone(given, within=within)
        loop = asyncio.get_running_loop()
        if (commits := self._commits.get(loop)) is None:
            self._commits = {it: own for it, own in self._commits.items() if not it.is_closed()}
            commits = self._commits[loop] = SharedCommits(self._publishing())
        return await commits.publish(given, loop)

    _publish_alone = _awaited(Runner.publish)
    _publish_all = _awaited(Runner.publish_all, writes=True)

    def _publishing(self) -> Publishing:
        runner = self._runner
        return Publishing(
            publish_each=lambda given: self._call(partial(runner.publish_each, given)),
            instances_of=lambda given: self._call(partial(runner.instances_of, given)),
            busy_timeout=getattr(runner.store, "busy_timeout", _BUSY_TIMEOUT).total_seconds(),
        )

    async def publish_all(
        self, events: Iterable[object] | AsyncIterable[object], *, within: object = ALONE
    ) -> Totals:
        """As `Runner.publish_all`. Also takes an async iterable."""
        if not isinstance(events, AsyncIterable):
            return await self._publish_all(events, within=within)
        totals, batch = list[Totals](), list[object]()

        async def commit() -> None:
            full, batch[:] = batch[:], []
            totals.append(
                await _to_the_end(asyncio.create_task(self.publish_all(full, within=within)))
            )

        try:
            async for event in events:
                batch.append(event)
                if len(batch) == BATCH:
                    await commit()
        finally:
            await commit()
        return Totals(sum(it.stored for it in totals), sum(it.duplicates for it in totals))

    async def run_pending(
        self, *, limit: int | None = None, timers: bool = True
    ) -> datetime | None:
        """As `Runner.run_pending`, with the handlers of different instances running together."""
        control = self._runner.control_on(EventLoop(asyncio.get_running_loop()))
        # On a thread of its own, as its handlers may need all of ours in order to publish.
        run = partial(self._runner.run_pooled, control, limit, timers)
        try:
            return await asyncio.shield(_on_its_own_thread(run, "saga-runner"))
        finally:
            control.stop()

    async def start(self) -> Self:
        """Do the work in the background until `stop` or `close`. Async handlers use this loop."""
        if not self.running:
            loop = EventLoop(asyncio.get_running_loop())
            control = self._runner.control_on(loop)
            self._watchers.add(asyncio.create_task(_note_shutdown(loop)))
            await self._call(partial(self._runner.start_with, control))
        return self

    async def stop(self, timeout: timedelta | float | None = None) -> None:
        """As `Runner.stop`."""
        await _on_its_own_thread(partial(self._runner.stop, timeout), "async-runner")
        await self._end_watchers()

    async def _end_watchers(self) -> None:
        loop = asyncio.get_running_loop()
        if ours := {task for task in self._watchers if task.get_loop() is loop}:
            self._watchers -= ours
            for task in ours:
                task.cancel(_NOT_A_SHUTDOWN)
            await asyncio.wait(ours)

    begin = _awaited(Runner.begin, writes=True)
    begin_all = _awaited(Runner.begin_all, writes=True)
    instance = _awaited(Runner.instance)
    history = _awaited(Runner.history)
    audits = _awaited(Runner.audits)
    erasures = _awaited(Runner.erasures)
    stats = _awaited(Runner.stats)
    actions = _awaited(Runner.actions)
    instances = _listed(Runner.instances)
    timeline = _listed(Runner.timeline)
    events = _listed(Runner.events)
    held = _listed(Runner.held)

    def holding_timers(self) -> AbstractContextManager[Callable[[datetime], None]]:
        """As `Runner.holding_timers`, in a plain `with`."""
        return self._runner.holding_timers()

    async def wait(
        self,
        receipt: Receipt,
        *,
        until: waits.Stage = "dispatched",
        timeout: timedelta | float = WAIT,
    ) -> None:
        """As `Runner.wait`."""
        await self._poll(lambda: waits.has_reached(self.sync.services, receipt, until), timeout)

    async def wait_for(
        self, saga: Saga[Any, S] | str, saga_id: SagaId, *, timeout: timedelta | float = WAIT
    ) -> Instance[S]:
        """As `Runner.wait_for`."""
        return await self._poll(partial(self._runner.if_ended, saga, saga_id), timeout)

    async def result(
        self,
        saga: Saga[Any, Any, Any, R] | str,
        saga_id: SagaId,
        *,
        timeout: timedelta | float = WAIT,
    ) -> R:
        """As `Runner.result`."""
        return cast(R, self._runner.result_of(await self.wait_for(saga, saga_id, timeout=timeout)))

    async def _poll(self, check: Callable[[], T | None], timeout: timedelta | float) -> T:
        pauses = waits.pauses(timeout)
        while (answer := await self._call(check)) is None:
            await asyncio.sleep(next(pauses))
        return answer

    async def close(self) -> None:
        """Let running handlers and publishes finish, and close the store, even if cancelled."""
        await _to_the_end(asyncio.ensure_future(self._close()))

    async def _close(self) -> None:
        if commits := self._commits.get(asyncio.get_running_loop()):
            await commits.finish()
        try:
            await _on_its_own_thread(self._runner.close, "async-runner")
        finally:
            self._threads.shutdown(wait=False)
            self._writers.shutdown(wait=False)
            await self._end_watchers()

    async def __aenter__(self) -> Self:
        await self._call(self._runner.opened)
        self._runner.services.executor.user_loop = EventLoop(asyncio.get_running_loop())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


_NOT_A_SHUTDOWN = "The runner has stopped."


async def _note_shutdown(loop: EventLoop) -> None:
    """`asyncio.run` cancels every task before it closes its loop. No call may begin after that."""
    try:
        await loop.loop.create_future()
    except asyncio.CancelledError as cancelled:
        loop.is_ending = _NOT_A_SHUTDOWN not in cancelled.args
        raise


def _on_its_own_thread(fn: Callable[[], T], name: str) -> asyncio.Future[T]:
    return asyncio.wrap_future(on_a_daemon_thread(partial(copy_context().run, fn), name))


async def _to_the_end(work: asyncio.Future[T]) -> T:
    """Await `work`. A cancellation is held back until it has ended."""
    cancelled = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled from None if work.cancelled() else work.exception()
    return work.result()
