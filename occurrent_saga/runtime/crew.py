"""Calling a handler: plain or async, with or without a time limit."""

import asyncio
from collections.abc import Awaitable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from datetime import timedelta
from inspect import isawaitable
from threading import Lock, Thread
from time import monotonic
from typing import Any

from ..model.errors import StoreError
from ..model.handlers import DuplicateRequest
from ..model.moments import require_duration
from ..stores.interface import Key
from .calls import DONE, HINDERED, RAISED, Call, Outcome, returned
from .desk import Desk
from .working_copy import describe

MOST_STRAYS = 256


class Crew:
    """Threads and an event loop start only when a time limit, a pool or an async handler asks."""

    def __init__(self, desk: Desk, concurrency: int, time_limit: timedelta | None) -> None:
        if concurrency < 1:
            raise ValueError("concurrency must be 1 or more.")
        self._desk, self.concurrency = desk, concurrency
        self._time_limit = time_limit and require_duration(time_limit, "time_limit")
        self.pool = ThreadPoolExecutor(concurrency, "saga-handler")
        self._lock = Lock()
        self._strays: dict[Future[Any], Call] = {}
        """The calls that passed their time limits, and whose threads run on."""
        self._own_loop: tuple[asyncio.AbstractEventLoop, Thread] | None = None

    def perform(self, call: Call, faults: type[BaseException] = Exception) -> Outcome:
        """Make the call, and wait for it. `faults` are the errors that count as the handler's."""
        handler, desk = call.handler, self._desk
        limit = self._time_limit if handler.time_limit is None else handler.time_limit
        call.started = desk.clock.now()
        try:
            if call.is_review and self._still_runs(call.key):
                raise TimeoutError("The call in doubt is still running, so it was not asked.")
            if limit is None:
                result, deadline = handler.fn(call.command, call.context()), None
            else:
                deadline = monotonic() + limit.total_seconds()
                result = self._limited(call, deadline)
            if result is None and not handler.interpret and not call.is_review:
                return Outcome(call, DONE)
            if isawaitable(result):
                result = _awaited(self._on_a_loop(result), deadline)
        except DuplicateRequest as duplicate:
            result = duplicate
        except faults as error:
            ending = HINDERED if isinstance(error, StoreError) else RAISED
            return Outcome(call, ending, (), describe(error))
        return returned(call, result, desk.catalog.events, desk.clock.now())

    def is_swamped(self, call: Call) -> bool:
        """Whether so many calls of its handler hang that no more may begin."""
        return len(self._strays) >= MOST_STRAYS and (
            sum(it.handler.fn is call.handler.fn for it in [*self._strays.values()]) >= MOST_STRAYS
        )

    def _still_runs(self, key: Key) -> bool:
        return any(it.key == key and not it.is_review for it in [*self._strays.values()])

    def _limited(self, call: Call, deadline: float) -> Any:
        future = _on_its_own_thread(call)
        try:
            return _awaited(future, deadline)
        finally:
            self._strays[future] = call
            future.add_done_callback(self._strays.pop)  # At once, if it has ended.

    def _on_a_loop(self, awaitable: Awaitable[Any]) -> Future[Any]:
        async def awaited() -> Any:
            try:
                return await awaitable
            except SystemExit as exit:  # It would stop the loop, and every other handler on it.
                raise RuntimeError("The handler called sys.exit.") from exit

        loop = self._desk.loop
        # This thread is about to block, so it must not be the one that runs the loop.
        if loop is None or loop is asyncio._get_running_loop():
            loop = self._loop()
        return asyncio.run_coroutine_threadsafe(awaited(), loop)

    def _loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._own_loop is None:
                loop = asyncio.new_event_loop()
                thread = Thread(target=loop.run_forever, name="saga-loop", daemon=True)
                self._own_loop = loop, thread
                thread.start()
            return self._own_loop[0]

    def close(self) -> None:
        self.pool.shutdown(wait=False)
        if self._own_loop:
            loop, thread = self._own_loop
            loop.call_soon_threadsafe(loop.stop)
            thread.join(1)
            with suppress(RuntimeError):
                loop.close()


def _on_its_own_thread(call: Call) -> Future[Any]:
    """It may never return, so it must neither use up the pool nor keep the process alive."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call.handler.fn(call.command, call.context()))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=copy_context().run, args=[run], name="saga-handler", daemon=True).start()
    return future


def _awaited(future: Future[Any], deadline: float | None) -> Any:
    if deadline is not None and not wait([future], max(deadline - monotonic(), 0)).done:
        future.cancel()
        raise TimeoutError("The call passed its time limit.")
    return future.result()
