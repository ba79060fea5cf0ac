"""The runner for asyncio. It awaits a `Runner` on other threads, and adds no rule of its own."""

import asyncio
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import copy_context
from datetime import datetime, timedelta
from functools import partial, wraps
from threading import Lock
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from returns.result import Result

from ..model.moments import to_moment
from ..model.saga import Saga, SagaId
from . import waits
from .clock import Clock
from .dispatcher import BATCH
from .intake import enveloped
from .runner import WAIT, Runner
from .views import Instance, Receipt, Totals

P = ParamSpec("P")
T = TypeVar("T")


class _Unopened(Runner):
    def _open(self) -> None:
        """Left until first use, as it reads the store."""


def _awaited(
    method: Callable[Concatenate[Runner, P], T],
) -> Callable[Concatenate["AsyncRunner", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def awaited(self: "AsyncRunner", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._call(lambda: method(self.sync, *args, **kwargs), kwargs.get("within"))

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
    """

    @_like(Runner)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._runner = _Unopened(*args, **kwargs)
        self._opening, self._opened = Lock(), False
        self._threads = ThreadPoolExecutor(8, "async-runner")
        self._publishing: list[tuple[object, asyncio.Future[Receipt]]] = []
        self._flusher: asyncio.Task[None] | None = None

    @property
    def sync(self) -> Runner:
        """The same runner, for plain handlers and other code that may block."""
        with self._opening:
            if not self._opened:
                Runner._open(self._runner)
                self._opened = True
        return self._runner

    @property
    def sagas(self) -> tuple[Saga, ...]:
        return self._runner.sagas

    @property
    def clock(self) -> Clock:
        return self._runner.clock

    @property
    def running(self) -> bool:
        return self._runner.running

    def decode(self, type_name: str, data: Mapping[str, Any], *, saga: Saga | None = None) -> Any:
        """As `Runner.decode`."""
        return self._runner.decode(type_name, data, saga=saga)

    def encode(self, value: object) -> Any:
        """As `Runner.encode`."""
        return self._runner.encode(value)

    async def _call(self, fn: Callable[[], T], within: object = None) -> T:
        self._runner._desk.check_open()
        self._runner._desk.loop = loop = asyncio.get_running_loop()
        if within is None:
            return await loop.run_in_executor(self._threads, copy_context().run, fn)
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
        within: object = None,
    ) -> Receipt:
        """As `Runner.publish`. Publishes that wait at the same time share a commit."""
        given = enveloped(event, id, source, time, headers, correlation_id, causation_id)
        if within is not None:
            return await self._call(lambda: self.sync.publish(given, within=within), within)
        receipt: asyncio.Future[Receipt] = asyncio.get_running_loop().create_future()
        self._publishing.append((given, receipt))
        if self._flusher is None or self._flusher.done():
            self._flusher = asyncio.create_task(self._flush())
        return await receipt

    async def _flush(self) -> None:
        while self._publishing:
            batch, self._publishing = self._publishing[:BATCH], self._publishing[BATCH:]
            given = [each for each, _ in batch]
            try:
                answers = await self._call(partial(self._publish_each, given))
            except Exception as error:
                answers = [error] * len(batch)
            for (_, receipt), answer in zip(batch, answers, strict=True):
                if receipt.done():
                    continue
                if isinstance(answer, Exception):
                    receipt.set_exception(answer)
                else:
                    receipt.set_result(answer)
            await asyncio.sleep(0)  # The callers just answered may each have another event.

    def _publish_each(self, given: list[object]) -> list[Receipt | Exception]:
        return self.sync._intake.publish_each(given)

    async def publish_all(
        self, events: Iterable[object] | AsyncIterable[object], *, within: object = None
    ) -> Totals:
        """As `Runner.publish_all`. Also takes an async iterable."""
        if not isinstance(events, AsyncIterable):
            return await self._call(lambda: self.sync.publish_all(events, within=within), within)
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
        shift = await self._call(lambda: self.sync._shift(pooled=True, limit=limit, timers=timers))
        # On a thread of its own, as its handlers may need all of ours in order to publish.
        work = _on_its_own_thread(shift.run_pending, "saga-runner")
        try:
            wake = await asyncio.shield(work)
        finally:
            shift.stop()
        return None if wake is None else to_moment(wake)

    async def start(self) -> Self:
        """Do the work in the background until `stop` or `close`."""
        await self._call(lambda: self.sync.start())
        return self

    stop = _awaited(Runner.stop)
    begin = _awaited(Runner.begin)
    begin_all = _awaited(Runner.begin_all)
    instance = _awaited(Runner.instance)
    history = _awaited(Runner.history)
    audits = _awaited(Runner.audits)
    stats = _awaited(Runner.stats)
    instances = _listed(Runner.instances)
    timeline = _listed(Runner.timeline)
    events = _listed(Runner.events)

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
        await self._poll(lambda: waits.has_reached(self.sync._desk, receipt, until), timeout)

    async def wait_for(
        self, saga: Saga | str, saga_id: SagaId, *, timeout: timedelta | float = WAIT
    ) -> Instance:
        """As `Runner.wait_for`."""
        return await self._poll(lambda: self.sync._end_of(saga, saga_id)(), timeout)

    async def result(
        self, saga: Saga | str, saga_id: SagaId, *, timeout: timedelta | float = WAIT
    ) -> Result[Any, str]:
        """As `Runner.result`."""
        return self._runner._result(await self.wait_for(saga, saga_id, timeout=timeout))

    async def _poll(self, check: Callable[[], T | None], timeout: timedelta | float) -> T:
        pauses = waits.pauses(timeout)
        while (answer := await self._call(check)) is None:
            await asyncio.sleep(next(pauses))
        return answer

    async def close(self) -> None:
        """Let running handlers and publishes finish, and close the store, even if cancelled."""
        await _to_the_end(asyncio.ensure_future(self._close()))

    async def _close(self) -> None:
        await asyncio.gather(*filter(None, [self._flusher]), return_exceptions=True)
        await asyncio.to_thread(self._runner.close)
        self._threads.shutdown(wait=False)

    async def __aenter__(self) -> Self:
        await self._call(lambda: self.sync)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _on_its_own_thread(fn: Callable[[], T], name: str) -> asyncio.Future[T]:
    thread = ThreadPoolExecutor(1, name)
    work = asyncio.get_running_loop().run_in_executor(thread, fn)
    thread.shutdown(wait=False)
    return work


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
