"""The outbox as an application sees it. Each method is awaited if it is given something async."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
)
from typing import Any, TypeAlias, TypeVar, Unpack, overload

from sqlalchemy import Connection, Engine, MetaData
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session

from ...model.errors import SagaError
from ...model.saga import B, Saga
from ...model.storage import Codec
from ...runtime.async_runner import AsyncRunner
from ...runtime.clock import Clock, SystemClock
from ...runtime.runner import Runner
from ..outbox.entries import Encoder, Entry, EventOptions, RunOptions
from ..outbox.relay import Relay
from .binds import writer_for
from .savepoints import begin_before_savepoints
from .table import Queries, define_table

T = TypeVar("T")
_Awaited: TypeAlias = Coroutine[Any, Any, T]
_Sync: TypeAlias = Session | scoped_session[Any] | Connection
_Async: TypeAlias = AsyncSession | async_scoped_session[Any] | AsyncConnection
_Engines: TypeAlias = Engine | Sequence[Engine]
_AsyncEngines: TypeAlias = AsyncEngine | Sequence[AsyncEngine]
_Transaction: TypeAlias = Saga[Any, Any, Any, Any, B] | str


class Outbox:
    """A table in your own database, where events wait until a worker takes them to its store.

    `name` is the table's. `codec` has the conversions that your events need. `clock` gives each
    event its time: in a test, give it the runner's.

    Await a method, or use `async with`, whenever its session, engine or runner is async.

    A row is deleted as soon as the store has it. Workers take no locks on the table, so one that
    freezes holds up no other. They try rows that they could not take again, 200 a second.

    Python's SQLite driver begins a transaction only at the first write, so a savepoint before that
    would commit by itself. Once an `Outbox` exists, SQLite engines send BEGIN before such a
    savepoint.

    Your database decides when a deleted row's bytes go: see VACUUM, or SQLite's `secure_delete`.
    """

    def __init__(
        self,
        metadata: MetaData,
        *,
        name: str = "occurrent_saga_outbox",
        codec: Codec | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.table = define_table(name, metadata)
        self._insert = self.table.insert().inline()
        self._clock = clock or SystemClock()
        self._encoder = Encoder([], codec, self._clock)
        begin_before_savepoints()

    @overload
    def publish(self, session: _Sync, event: object, **options: Unpack[EventOptions]) -> str: ...
    @overload
    def publish(
        self, session: _Async, event: object, **options: Unpack[EventOptions]
    ) -> _Awaited[str]: ...
    def publish(
        self, session: _Sync | _Async, event: object, **options: Unpack[EventOptions]
    ) -> str | _Awaited[str]:
        """Add an event to the session's transaction, and give its id.

        It takes a session or a connection, and the options of `Runner.publish`. An event that
        cannot be stored raises at once. Its default time, and the start of its timers, is that of
        this call.

        With `binds=` or your own `get_bind`, the event goes to the database of the models in the
        outbox's metadata, or of all models if that has none. If they are in several databases, or
        the session has shards, it raises `SagaError`. Then add `outbox.table` to `binds`, or give
        `session.connection(bind_arguments={"mapper": Order})` in place of the session.
        """
        return self._add(session, self._encoder.event(event, **options))

    @overload
    def begin(
        self, session: _Sync, saga: _Transaction[B], entity: B, **options: Unpack[RunOptions]
    ) -> str: ...
    @overload
    def begin(
        self, session: _Async, saga: _Transaction[B], entity: B, **options: Unpack[RunOptions]
    ) -> _Awaited[str]: ...
    def begin(
        self,
        session: _Sync | _Async,
        saga: _Transaction[B],
        entity: B,
        **options: Unpack[RunOptions],
    ) -> str | _Awaited[str]:
        """Begin a run of a `transaction` saga if the session commits, and give the run's id.

        The run starts when a worker takes the row. If `saga` is only a name, the entity is checked
        then.
        """
        return self._add(session, self._encoder.beginning(saga, entity, **options))

    def _add(self, session: _Sync | _Async, entry: Entry) -> str | _Awaited[str]:
        def add(session: Session | Connection) -> str:
            writer = writer_for(self.table, session) if isinstance(session, Session) else session
            writer.execute(self._insert, {"entry": entry.text})
            return entry.event.id

        if isinstance(session, scoped_session | async_scoped_session):
            session = session()
        if isinstance(session, AsyncSession | AsyncConnection):
            return session.run_sync(add)
        if not isinstance(session, Session | Connection):
            raise TypeError(
                "The first argument is the Session, AsyncSession or Connection whose transaction "
                f"to join, not {type(session).__name__}."
            )
        return add(session)

    @overload
    def drain(self, engine: _Engines, runner: Runner) -> int: ...
    @overload
    def drain(self, engine: _Engines, runner: AsyncRunner) -> _Awaited[int]: ...
    @overload
    def drain(self, engine: _AsyncEngines, runner: Runner | AsyncRunner) -> _Awaited[int]: ...
    def drain(
        self, engine: _Engines | _AsyncEngines, runner: Runner | AsyncRunner
    ) -> int | _Awaited[int]:
        """Hand over what has been committed, and give the number of rows. Calls no handler."""

        async def drain_on_loop() -> int:
            return await asyncio.to_thread((await self._relay_on_loop(engine, runner)).drain)

        if _is_async(engine) or isinstance(runner, AsyncRunner):
            return drain_on_loop()
        return self._relay(engine, runner).drain()

    @overload
    def relay(
        self, engine: _Engines, runner: Runner, *, start: bool = True
    ) -> AbstractContextManager[None]: ...
    @overload
    def relay(
        self, engine: _Engines, runner: AsyncRunner, *, start: bool = True
    ) -> AbstractAsyncContextManager[None]: ...
    @overload
    def relay(
        self, engine: _AsyncEngines, runner: Runner | AsyncRunner, *, start: bool = True
    ) -> AbstractAsyncContextManager[None]: ...
    def relay(
        self, engine: _Engines | _AsyncEngines, runner: Runner | AsyncRunner, *, start: bool = True
    ) -> AbstractContextManager[None] | AbstractAsyncContextManager[None]:
        """Start the runner and keep handing it events, until the `with` block ends. Then stop it.

        Several engines' outboxes are merged in the order of publishing.
        With `start=False`, you run it yourself inside the block, as with a broker's `feed`.

        The backlog is handed over before the first handler is called. Between databases, order is
        as exact as the publishers' clocks. While a table cannot be read, all events and timers
        wait.
        """
        if runner.running:
            raise SagaError(
                "This runner is already started, so its timers may have overtaken the outbox. "
                "Leave starting it to relay(...)."
            )
        if _is_async(engine) or isinstance(runner, AsyncRunner):
            return self._relaying_on_loop(engine, runner, start)
        return self._relay(engine, runner).in_background(start=start)

    @asynccontextmanager
    async def _relaying_on_loop(
        self, engine: _Engines | _AsyncEngines, runner: Runner | AsyncRunner, start: bool
    ) -> AsyncIterator[None]:
        relay = await self._relay_on_loop(engine, runner)
        stack = ExitStack()
        background = relay.in_background(start=start and isinstance(runner, Runner))
        entering = asyncio.create_task(asyncio.to_thread(stack.enter_context, background))
        try:
            await asyncio.shield(entering)
            if start and isinstance(runner, AsyncRunner):
                await runner.start()
            yield
        finally:
            await asyncio.wait([entering])  # Its thread goes on, even if we were cancelled.
            await asyncio.to_thread(stack.close)
            if isinstance(runner, AsyncRunner):
                await runner.stop()

    async def _relay_on_loop(
        self, engine: _Engines | _AsyncEngines, runner: Runner | AsyncRunner
    ) -> Relay:
        sync = await asyncio.to_thread(
            lambda: runner if isinstance(runner, Runner) else runner.sync
        )
        return self._relay(engine, sync)

    def _relay(self, engine: _Engines | _AsyncEngines, runner: Runner) -> Relay:
        return Relay([Queries(self.table, each) for each in _listed(engine)], runner, self._clock)


def _listed(engine: _Engines | _AsyncEngines) -> Sequence[Engine | AsyncEngine]:
    if not engine:
        raise ValueError("Give at least one engine whose outbox to read.")
    return engine if isinstance(engine, Sequence) else [engine]


def _is_async(engine: _Engines | _AsyncEngines) -> bool:
    return any(isinstance(each, AsyncEngine) for each in _listed(engine))
