"""Awaiting an async handler from a thread: on the user's event loop, or on one of our own.

`asyncio` is imported where it is used. It takes an eighth of the time of importing this library,
and a program with no async handler never needs it.
"""

from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from inspect import iscoroutine
from threading import Lock, Thread
from time import monotonic
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Event

P = ParamSpec("P")
T = TypeVar("T")

_CHECK_INTERVAL = 0.1
"""Seconds between checks that the loop is still there."""
_GRACE = 2.0
"""Seconds for which closing our own loop waits for its tasks and generators to clean up."""


class NeverStarted(Exception):
    """The loop did not run a single line of the handler, and now never will."""


class EventLoop:
    def __init__(self, loop: "AbstractEventLoop") -> None:
        self.loop = loop
        self.is_ending = False
        """Whether it has begun to shut down."""

    @property
    def is_gone(self) -> bool:
        return self.is_ending or self.loop.is_closed()

    def can_serve_this_thread(self) -> bool:
        """A thread that waits for the loop must not be the one that runs it."""
        import asyncio

        with suppress(RuntimeError):
            if asyncio.get_running_loop() is self.loop:
                return False
        return self.loop.is_running() and not self.is_ending

    def result(self, awaitable: Awaitable[Any], deadline: float, control: "Stoppable") -> Any:
        """Raises `TimeoutError` at the deadline, after cancelling it."""
        import asyncio

        first = Lock()  # Taken by whoever comes first: the loop to start it, or we to withdraw it.

        async def run() -> Any:
            if not first.acquire(blocking=False):
                return None
            try:
                return await awaitable
            except SystemExit as exit:  # It would stop the loop, and every other handler on it.
                raise RuntimeError("The handler called sys.exit.") from exit

        task = run()
        future: Future[Any] = Future()
        try:
            if not self.is_gone:
                with suppress(RuntimeError):  # The loop has just been closed.
                    future = asyncio.run_coroutine_threadsafe(task, self.loop)
            self._wait(future, deadline, control, first)
        finally:
            future.cancel()
        if first.acquire(blocking=False) and iscoroutine(awaitable):
            awaitable.close()
            if self.is_gone:
                task.close()
            raise NeverStarted
        if not future.cancelled():
            return future.result()
        if monotonic() >= deadline:
            raise TimeoutError("The call passed its time limit.")
        raise RuntimeError("The call was cancelled, or its event loop ended.")

    def _wait(
        self, future: Future[Any], deadline: float, control: "Stoppable", first: Lock
    ) -> None:
        while not future.done() and (left := deadline - monotonic()) > 0:
            if self.loop.is_closed() or control.abandoned:
                return
            if not first.locked() and (self.is_ending or control.stopping):
                return
            if control.stopping and not self.loop.is_running():
                return
            wait([future], min(left, _CHECK_INTERVAL))


class Stoppable:
    """What a waiting call is told of the run that it belongs to."""

    stopping = False
    abandoned = False
    """Nobody waits for its running calls any longer."""


def on_a_daemon_thread(fn: Callable[[], T], name: str) -> Future[T]:
    """For a call that may never return, and must not keep the process alive."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            answer = fn()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(answer)

    Thread(target=run, name=name, daemon=True).start()
    return future


class _DaemonThreads(ThreadPoolExecutor):
    """For `asyncio.to_thread`. A program's exit would wait for the threads of the usual pool."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return on_a_daemon_thread(partial(fn, *args, **kwargs), "saga-handler")


class OwnLoop:
    """An event loop on a thread of its own, which is started when it is first needed."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._started: tuple[EventLoop, Event, Thread] | None = None

    def get(self) -> EventLoop:
        import asyncio

        with self._lock:
            if self._started is None:
                loop = asyncio.new_event_loop()
                loop.set_default_executor(_DaemonThreads())
                closing = asyncio.Event()
                thread = Thread(target=_serve, args=[loop, closing], name="saga-loop", daemon=True)
                thread.start()
                self._started = EventLoop(loop), closing, thread
            return self._started[0]

    def close(self) -> None:
        if self._started:
            event_loop, closing, thread = self._started
            with suppress(RuntimeError):  # It is closed already.
                event_loop.loop.call_soon_threadsafe(closing.set)
            thread.join(_GRACE)


def _serve(loop: "AbstractEventLoop", closing: "Event") -> None:
    """`asyncio.Runner` cancels what is left, and finalises async generators."""
    import asyncio

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(closing.wait())
