"""Calling handlers: in this thread, or in a pool, under a time limit, plain or async."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import timedelta
from inspect import isawaitable
from threading import Lock, Thread
from time import monotonic
from typing import Any

from ..model.handlers import DuplicateRequest
from ..model.moments import require_duration
from .calls import Call, Ending, Outcome, returned
from .desk import Desk
from .working_copy import describe


class Crew:
    """Threads and an event loop start only when a time limit, a pool or an async handler asks."""

    def __init__(self, desk: Desk, concurrency: int, time_limit: timedelta | None) -> None:
        if concurrency < 1:
            raise ValueError("concurrency must be 1 or more.")
        self._desk, self.concurrency = desk, concurrency
        self._time_limit = time_limit and require_duration(time_limit, "time_limit")
        self._pool = ThreadPoolExecutor(concurrency, "saga-handler")
        self._lock = Lock()
        self._own_loop: tuple[asyncio.AbstractEventLoop, Thread] | None = None

    def time_limit(self, call: Call) -> timedelta | None:
        return self._time_limit if call.handler.time_limit is None else call.handler.time_limit

    def perform(self, call: Call) -> Outcome:
        """Make the call and wait for it."""
        if self.time_limit(call) is not None:
            return Flight(self, call, self._blocks_loop()).land()
        call.started = self._desk.clock.now()
        try:
            result = call.handler.fn(call.command, call.context)
            if result is None and not call.handler.interpret and not call.is_review:
                return Outcome(call, Ending.DONE)
            if isawaitable(result):
                result = self.schedule(result, self._blocks_loop()).result()
        except Exception as error:
            return self.conclude(call, None, error)
        return self.conclude(call, result, None)

    def conclude(self, call: Call, result: object, error: BaseException | None) -> Outcome:
        if error is not None and not isinstance(error, DuplicateRequest):
            return Outcome(call, Ending.RAISED, (), describe(error))
        return returned(call, error or result, self._desk.catalog.events, self._desk.clock.now())

    def launch(self, call: Call, work: Callable[[], None]) -> None:
        call.started = self._desk.clock.now()
        if self.time_limit(call) is None:
            self._pool.submit(work)
        else:  # It may never return, so it must not use up the pool or keep the process alive.
            Thread(target=work, name="saga-handler", daemon=True).start()

    def schedule(self, awaitable: Awaitable[Any], apart: bool) -> Future[Any]:
        async def awaited() -> Any:
            return await awaitable

        loop = self._loop() if apart or self._desk.loop is None else self._desk.loop
        return asyncio.run_coroutine_threadsafe(awaited(), loop)

    def _blocks_loop(self) -> bool:
        """Whether waiting in this thread would stop the user's loop, so that it cannot be used."""
        return self._desk.loop is not None and asyncio._get_running_loop() is self._desk.loop

    def _loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._own_loop is None:
                loop = asyncio.new_event_loop()
                self._own_loop = (
                    loop,
                    Thread(target=loop.run_forever, name="saga-loop", daemon=True),
                )
                self._own_loop[1].start()
            return self._own_loop[0]

    def close(self) -> None:
        self._pool.shutdown(wait=False)
        if self._own_loop:
            loop, thread = self._own_loop
            loop.call_soon_threadsafe(loop.stop)
            thread.join(1)
            with suppress(RuntimeError):
                loop.close()


class Flight:
    """A call under way on another thread. After its time limit, its result counts for nothing."""

    def __init__(self, crew: Crew, call: Call, apart: bool = False) -> None:
        self._crew, self.call, self._apart = crew, call, apart
        self._limit = limit = crew.time_limit(call)
        self.deadline = None if limit is None else monotonic() + limit.total_seconds()
        self.result: Future[Any] = Future()
        self._task: Future[Any] | None = None
        crew.launch(call, self._fly)

    def _fly(self) -> None:
        try:
            result = self.call.handler.fn(self.call.command, self.call.context)
            if isawaitable(result):
                self._task = self._crew.schedule(result, self._apart)
                self._task.add_done_callback(self._awaited)
            else:
                self.result.set_result(result)
        except BaseException as error:
            self.result.set_exception(error)

    def _awaited(self, task: Future[Any]) -> None:
        try:
            self.result.set_result(task.result())
        except BaseException as error:
            self.result.set_exception(error)

    def is_over(self) -> bool:
        return self.result.done() or (self.deadline is not None and monotonic() >= self.deadline)

    def land(self) -> Outcome:
        """Wait for the result, up to the time limit."""
        wait([self.result], None if self.deadline is None else max(self.deadline - monotonic(), 0))
        if not self.result.done():
            if self._task:
                self._task.cancel()
            late = TimeoutError(f"The call passed its time limit of {self._limit}.")
            return self._crew.conclude(self.call, None, late)
        error = self.result.exception()
        return self._crew.conclude(self.call, None if error else self.result.result(), error)
