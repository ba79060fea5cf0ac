"""Feeding a runner from brokers.

- A batch is committed in its order, and only then acknowledged.
- A fault of the store is waited out with the batch in hand, so nothing overtakes it.
- A message that cannot be read is acknowledged only once the broker has its dead letter.
- A timer fires only when all that the broker held at its due time is committed. That one rule
  covers a restart, a frozen process, an outage of the broker or the store, and plain lag.

FastStream's own subscribers give each message a task and say nothing of the backlog, so a source
talks to the server through FastStream's client library instead.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from datetime import datetime
from time import monotonic
from typing import ClassVar, NamedTuple, Protocol

from ...model.errors import SagaError, StoreError
from ...model.inputs import Envelope
from ...runtime.async_runner import AsyncRunner
from ...runtime.observe import log
from ..cloudevents.reading import event_serializer
from .messages import Incoming, Types, read

GLANCE = 0.1
"""Seconds that a fetch waits, and that pass between looks at the backlog."""
PATIENCE = 10
"""Seconds that a broker has to answer."""
_KEEP_EVERY, _LONGEST_PAUSE, _LAST_BATCH = 1, 5, 5


class Progress(NamedTuple):
    """Once `done` has reached this `end`, all that the broker holds now is committed."""

    done: int
    end: int


class Link(Protocol):
    """A spell of reading. After any error it is dropped, and the broker delivers again."""

    async def fetch(self) -> list[Incoming]: ...

    async def keep(self, batch: Sequence[Incoming]) -> None:
        """Say that these are still being worked on."""

    async def bury(self, message: Incoming, reason: str) -> None: ...

    async def acknowledge(self, batch: Sequence[Incoming]) -> None: ...

    async def progress(self) -> Progress | None:
        """None if this worker cannot know."""


class Source(Protocol):
    exclusive: ClassVar[bool]
    """Whether one worker at a time reads it, and the others cannot know how far that one is."""

    @property
    def types(self) -> Types: ...

    async def prepare(self) -> str:
        """Make what is missing on the broker, and give the name of the place for dead letters."""

    def link(self) -> AbstractAsyncContextManager[Link]: ...


@asynccontextmanager
async def feed(runner: AsyncRunner, *sources: Source) -> AsyncIterator[None]:
    """Start the runner and feed it from the sources, until the block ends. Then stop it."""
    if runner.running:
        raise SagaError(
            "This runner is already started, so its timers may have overtaken the backlog. "
            "Leave starting it to one feed(...), and give that all the sources."
        )
    if sum(source.exclusive for source in sources) > 1:
        raise SagaError(
            "A feed takes one RabbitSource: if different workers read two queues, none would know "
            "when a timer may fire. Bind all the events to one queue."
        )
    async with AsyncExitStack() as stack:
        for source in sources:
            # A class in `types` may be one that only the sagas of other processes take.
            for cls in filter(None, source.types.values()):
                event_serializer(runner).names.declare(cls)
            dead_letters = await source.prepare()
            feeder = _Feeder(
                runner, source, dead_letters, stack.enter_context(runner.holding_timers())
            )
            stack.push_async_callback(feeder.stop, asyncio.create_task(feeder.run()))
        stack.push_async_callback(runner.stop)  # Before the holds end.
        await runner.start()
        yield


class _Feeder:
    def __init__(
        self,
        runner: AsyncRunner,
        source: Source,
        dead_letters: str,
        allow: Callable[[datetime], object],
    ) -> None:
        self._runner, self._source, self._dead_letters = runner, source, dead_letters
        self._allow = allow
        self._stopping, self._pause = asyncio.Event(), 0.0

    async def run(self) -> None:
        while not self._stopping.is_set():
            # A task of its own, as a client that loses its connection cancels those who wait on it.
            (error,) = await asyncio.gather(self._read(), return_exceptions=True)
            if error:
                await self._rest("broker", error)

    async def stop(self, task: asyncio.Task[None]) -> None:
        self._stopping.set()
        with suppress(TimeoutError):  # What is not acknowledged is delivered again.
            await asyncio.wait_for(task, _LAST_BATCH)

    async def _read(self) -> None:
        mark: tuple[datetime, int] | None = None
        looked = 0.0
        async with self._source.link() as link:
            while not self._stopping.is_set():
                if batch := await link.fetch():
                    await self._take(link, batch)
                if monotonic() - looked >= GLANCE:
                    looked, mark = monotonic(), await self._let_timers_follow(link, mark)
                self._pause = 0

    async def _let_timers_follow(
        self, link: Link, mark: tuple[datetime, int] | None
    ) -> tuple[datetime, int] | None:
        """A mark is a time, and where the backlog then ended. Gives the one to reach next."""
        now = self._runner.clock.now()
        progress = await link.progress()
        if progress is None:
            return None
        if progress.done >= progress.end:
            self._allow(now)
            return None
        if mark and progress.done < mark[1]:
            return mark[0], min(mark[1], progress.end)
        if mark:  # Under steady load the backlog is never empty, but its old end is passed.
            self._allow(mark[0])
        return now, progress.end

    async def _take(self, link: Link, batch: list[Incoming]) -> None:
        envelopes, unreadable = list[Envelope](), list[tuple[Incoming, str]]()
        for message in batch:
            readable, reasons = read(self._runner, message, self._source.types)
            envelopes += readable
            if reasons:
                unreadable.append((message, " ".join(reasons)))
        commit = asyncio.create_task(self._commit(envelopes))
        try:
            while not (await asyncio.wait([commit], timeout=_KEEP_EVERY))[0]:
                await link.keep(batch)
        finally:
            commit.cancel()
        if not commit.result():
            return
        for message, reason in unreadable:
            await link.bury(message, reason)
            # The reason may quote the payload, so it is only in the dead letter.
            what = "Message %.200r on %r cannot be read. It is kept in %r, with the reason."
            log.error(what, message.id, message.route, self._dead_letters)
        await link.acknowledge(batch)

    async def _commit(self, envelopes: list[Envelope]) -> bool:
        """Each envelope has an id, so those that an earlier try stored count as duplicates."""
        while True:
            try:
                await self._runner.publish_all(envelopes)
                return True
            except Exception as error:
                await self._rest("store", error)
            if self._stopping.is_set():
                return False

    async def _rest(self, culprit: str, error: BaseException) -> None:
        self._pause = min(self._pause * 2 or GLANCE, _LONGEST_PAUSE)
        what = "Messages and timers wait %g s for the %s: %r"
        trace = error if culprit == "store" and not isinstance(error, StoreError) else None
        log.error(what, self._pause, culprit, error, exc_info=trace)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), self._pause)
