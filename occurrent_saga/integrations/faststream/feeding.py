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

POLL_INTERVAL = 0.1
"""Seconds that a fetch waits for messages, and between checks of the backlog."""
BROKER_TIMEOUT = 10
"""Seconds that a broker has to answer."""
_LEASE_INTERVAL = 1
_LONGEST_PAUSE = 5
_STOP_TIMEOUT = 5


class Progress(NamedTuple):
    """Positions in a source. Once `done` reaches this `end`, the present backlog is committed."""

    done: int
    end: int


class Session(Protocol):
    """One period of reading a source. Any error ends it, and the broker then redelivers."""

    async def fetch(self) -> list[Incoming]: ...

    async def extend_lease(self, batch: Sequence[Incoming]) -> None:
        """Tell the broker that these messages are still being worked on."""

    async def dead_letter(self, message: Incoming, reason: str) -> None: ...

    async def acknowledge(self, batch: Sequence[Incoming]) -> None: ...

    async def progress(self) -> Progress | None:
        """How far the source has been read, or None if another worker reads it."""


class Source(Protocol):
    exclusive: ClassVar[bool]
    """Whether one worker at a time reads it, and the others cannot know how far that one is."""

    @property
    def types(self) -> Types: ...

    async def prepare(self) -> str:
        """Make what is missing on the broker, and give the name of the place for dead letters."""

    def session(self) -> AbstractAsyncContextManager[Session]: ...


@asynccontextmanager
async def feed(runner: AsyncRunner, *sources: Source) -> AsyncIterator[None]:
    """Start the runner and feed it from the sources, until the block ends. Then stop it.

    It refuses a runner that is already started, whose timers may have overtaken the backlog.
    Following the backlog makes timers a few tenths of a second later than they would be.

    Sources talk to the server themselves, to see the backlog and keep its order. So FastStream's
    middlewares, parsers and test brokers do not apply to incoming messages.

    While the store is down, the feed keeps its batch and retries, with pauses of up to 5 seconds.
    An event whose class the runner lacks is a dead letter, even if another saga of the store takes
    it. To feed such a saga, name its classes in the source's `types`. The readable events of a
    batch are applied all the same. If a dead letter's headers leave no room, the largest are left
    out, and `dead-letter-omitted` counts them.

    A plain message's `correlation_id` and headers become the event's.
    """
    if not runner.sync.services.dispatch:
        raise SagaError(
            "A feed needs a runner without dispatch=False. It holds back only its own runner's "
            "timers, so a worker elsewhere would fire them while timely events wait in the broker. "
            "Run each worker under a feed."
        )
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
                runner=runner,
                source=source,
                dead_letters=dead_letters,
                allow=stack.enter_context(runner.holding_timers()),
            )
            stack.push_async_callback(feeder.stop, asyncio.create_task(feeder.run()))
        # Callbacks run in reverse, so the runner stops before its timers are released.
        stack.push_async_callback(runner.stop)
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
        self._runner = runner
        self._source = source
        self._dead_letters = dead_letters
        self._allow = allow
        self._stopping = asyncio.Event()
        self._pause = 0.0

    async def run(self) -> None:
        while not self._stopping.is_set():
            # A task of its own, as a client that loses its connection cancels those who wait on it.
            (error,) = await asyncio.gather(self._read(), return_exceptions=True)
            if error:
                await self._back_off("broker", error)

    async def stop(self, task: asyncio.Task[None]) -> None:
        self._stopping.set()
        with suppress(TimeoutError):  # What is not acknowledged is delivered again.
            await asyncio.wait_for(task, _STOP_TIMEOUT)

    async def _read(self) -> None:
        checkpoint: tuple[datetime, int] | None = None
        last_checked = 0.0
        async with self._source.session() as session:
            while not self._stopping.is_set():
                if batch := await session.fetch():
                    await self._take(session, batch)
                if monotonic() - last_checked >= POLL_INTERVAL:
                    last_checked = monotonic()
                    checkpoint = await self._release_timers(session, checkpoint)
                self._pause = 0

    async def _release_timers(
        self, session: Session, checkpoint: tuple[datetime, int] | None
    ) -> tuple[datetime, int] | None:
        """Let timers fire up to the latest time whose backlog has been committed.

        A checkpoint is a time, with the position at which the backlog then ended. Gives the
        checkpoint to reach next, if any.
        """
        now = self._runner.clock.now()
        progress = await session.progress()
        if progress is None:
            return None
        if progress.done >= progress.end:
            self._allow(now)
            return None
        if checkpoint and progress.done < checkpoint[1]:
            return checkpoint[0], min(checkpoint[1], progress.end)
        if checkpoint:  # Under steady load the backlog is never empty, but its old end is passed.
            self._allow(checkpoint[0])
        return now, progress.end

    async def _take(self, session: Session, batch: list[Incoming]) -> None:
        envelopes = list[Envelope]()
        unreadable = list[tuple[Incoming, str]]()
        for message in batch:
            readable, reasons = read(self._runner, message, self._source.types)
            envelopes += readable
            if reasons:
                unreadable.append((message, " ".join(reasons)))
        commit = asyncio.create_task(self._commit(envelopes))
        try:
            while not (await asyncio.wait([commit], timeout=_LEASE_INTERVAL))[0]:
                await session.extend_lease(batch)
        finally:
            commit.cancel()
        if not commit.result():
            return
        for message, reason in unreadable:
            await session.dead_letter(message, reason)
            # The reason may quote the payload, so it is only in the dead letter.
            what = "Message %.200r on %r cannot be read. It is kept in %r, with the reason."
            log.error(what, message.id, message.route, self._dead_letters)
        await session.acknowledge(batch)

    async def _commit(self, envelopes: list[Envelope]) -> bool:
        """Publish, retrying until it works or the feed stops. Gives whether it worked.

        Retrying is safe: each envelope has an id, so one that is already stored is a duplicate.
        """
        while True:
            try:
                await self._runner.publish_all(envelopes)
                return True
            except Exception as error:
                await self._back_off("store", error)
            if self._stopping.is_set():
                return False

    async def _back_off(self, dependency: str, error: BaseException) -> None:
        self._pause = min(self._pause * 2 or POLL_INTERVAL, _LONGEST_PAUSE)
        what = "Messages and timers wait %g s for the %s: %r"
        trace = error if dependency == "store" and not isinstance(error, StoreError) else None
        log.error(what, self._pause, dependency, error, exc_info=trace)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), self._pause)
