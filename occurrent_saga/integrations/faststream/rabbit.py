"""RabbitMQ. It does not tell one consumer what another holds, so one worker reads at a time.

That worker alone fires timers. The others send commands, and stand by to take over.

A quorum queue drops a message that it has delivered too often, as happens when workers restart
while the store is down. So what it delivers for a second time is moved to a queue that has no such
limit, and that queue is read first.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, ClassVar
from uuid import uuid4

from aiormq.abc import AbstractChannel, AbstractConnection, DeliveredMessage
from aiormq.exceptions import AMQPError
from attrs import field, frozen, validators
from faststream.rabbit import RabbitBroker, RabbitExchange, RabbitQueue
from pamqp.commands import Basic

from ...model.errors import SagaError
from ..cloudevents.reading import as_text
from . import amqp
from .feeding import BROKER_TIMEOUT, POLL_INTERVAL, Progress, Session
from .messages import Incoming, Types, attributes_in, dead_letter_headers, fitting
from .rabbit_queues import check_definition, check_existing, check_name, ensure, exists

_STANDBY_PAUSE = 0.5
_PERSISTENT = 2
_ROUTING_HEADERS = ("CC", "BCC")
"""The server sends a message to the routing keys in these as well."""
_ORIGINAL_ROUTE = "x-delivery-route"
"""The header that keeps a moved message's routing key."""


@frozen(kw_only=True)
class RabbitSource:
    """The events in a queue, for `feed`. It opens one more connection, with the broker's options.

    `queue` is a `RabbitQueue`, or a name of up to 243 bytes. A named queue is taken as it is, or
    else made durable and classic. `exchange` binds it. `batch` and `types` are as for a
    `NatsSource`. Bytes that are not UTF-8 in a header read as escapes, and a timestamp past the
    year 9999 counts as none.

    A queue is refused if it is a stream, exclusive, auto-delete or not durable, or has an
    `x-delivery-limit` of 0. To learn this, the source makes a few requests that the server refuses
    and logs. It cannot see a limit that a policy sets (`rabbitmqctl list_queues name
    effective_policy_definition` shows those), or any limit without the `configure` permission. It
    may miss one if the queue has other arguments too, and its name, virtual host and an argument's
    value come to more than about 100 bytes.

    It makes three more queues:

    - `<queue>.lock` is held by the one worker that reads. Others take over when its connection
      ends, which for a frozen worker takes the broker's heartbeat.
    - `<queue>.redelivered` holds a quorum queue's redeliveries until the store has them. To have it
      replicated, make it yourself as a quorum queue with no delivery limit.
    - `<queue>.dead` has the dead letters, without their `CC` header, which would route them.
      Headers that cannot be decoded are in `undecoded-headers`. It is durable and classic, unless
      you have made it.
    """

    broker: RabbitBroker = field(kw_only=False)
    queue: RabbitQueue | str = field(kw_only=False)
    exchange: RabbitExchange | None = None
    types: Types = field(factory=dict)
    batch: int = field(default=200, validator=[validators.ge(1), validators.le(30_000)])
    exclusive: ClassVar[bool] = True

    @property
    def _name(self) -> str:
        return self.queue if isinstance(self.queue, str) else self.queue.name

    async def prepare(self) -> str:
        """For `feed`: make what is missing on the broker, and name the queue for dead letters."""
        check_name(_redelivered(self._name))  # The longest of the names that it uses.
        async with amqp.connected(self.broker) as connection:
            definition = await self._checked_definition(connection)
            queue = await self.broker.declare_queue(definition)
            if self.exchange:
                exchange = await self.broker.declare_exchange(self.exchange)
                arguments = definition.bind_arguments
                await queue.bind(exchange, definition.routing(), arguments=arguments)
            for name in (_dead_letters(self._name), _redelivered(self._name), _lock(self._name)):
                await ensure(connection, name)
        return _dead_letters(self._name)

    async def _checked_definition(self, connection: AbstractConnection) -> RabbitQueue:
        queue = self.queue
        if isinstance(queue, str):
            queue = RabbitQueue(queue, durable=True, declare=not await exists(connection, queue))
        if queue.declare:
            check_definition(queue)
        else:
            await check_existing(connection, queue.name)
        return queue

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        """For `feed`: read from the queue until the block ends."""
        async with amqp.connected(self.broker) as connection:
            for name in (_redelivered(self._name), _lock(self._name)):
                await ensure(connection, name)  # Operators may delete them.
            # One channel, so that the lock and all unacknowledged messages are given up together.
            channel = await connection.channel(timeout=BROKER_TIMEOUT)
            try:
                # The next batch arrives while one is being committed.
                await channel.basic_qos(prefetch_count=2 * self.batch, timeout=BROKER_TIMEOUT)
                yield _Session(connection, channel, self._name, self.batch)
            finally:
                with suppress(AMQPError, RuntimeError, TimeoutError):
                    await asyncio.wait_for(channel.close(), BROKER_TIMEOUT)


class _Session:
    def __init__(
        self, connection: AbstractConnection, channel: AbstractChannel, queue: str, size: int
    ) -> None:
        self._connection = connection
        self._channel = channel
        self._queue = queue
        self._size = size
        self._arrived = deque[DeliveredMessage]()
        self._arrival = asyncio.Event()
        self._has_lock = False
        self._consuming = False
        self._any_moved = True
        self._done = 0

    async def fetch(self) -> list[Incoming]:
        if not self._has_lock and not await self._take_lock():
            await asyncio.sleep(_STANDBY_PAUSE)
            return []
        if self._any_moved and (moved := await self._fetch_moved()):
            return moved
        await self._await_deliveries()
        if any(map(_nears_delivery_limit, self._arrived)):
            await self._move_redelivered()
            return await self._fetch_moved()
        count = min(self._size, len(self._arrived))
        return [_incoming(self._arrived.popleft()) for _ in range(count)]

    async def _take_lock(self) -> bool:
        # Quorum queues have no exclusive consumers, so the lock is on an empty classic queue.
        lock = _lock(self._queue)
        if not (await self._state_of(lock)).consumer_count:
            await self._channel.basic_consume(
                lock, amqp.ignore, exclusive=True, timeout=BROKER_TIMEOUT
            )
            self._has_lock = True
        return self._has_lock

    async def _await_deliveries(self) -> None:
        if not self._consuming:
            await self._channel.basic_consume(self._queue, self._receive, timeout=BROKER_TIMEOUT)
            self._consuming = True
        if not self._arrived:
            self._arrival.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_INTERVAL):
                    await self._arrival.wait()

    async def _receive(self, message: DeliveredMessage) -> None:
        self._arrived.append(message)
        self._arrival.set()

    async def _move_redelivered(self) -> None:
        """Move redelivered messages to the queue that has no delivery limit.

        The messages that arrived with them are moved too, which keeps their order.
        """
        place = _redelivered(self._queue)
        while any(map(_nears_delivery_limit, self._arrived)):
            messages = list(map(_incoming, self._arrived))
            self._arrived.clear()
            await asyncio.gather(
                *(
                    self._copy(message, place, {_ORIGINAL_ROUTE: message.route})
                    for message in messages
                )
            )
            await self._channel.basic_ack(messages[-1].raw.delivery_tag, multiple=True)
            await self._undelivered()

    async def _fetch_moved(self) -> list[Incoming]:
        batch: list[Incoming] = []
        self._any_moved = True
        while self._any_moved and len(batch) < self._size:
            message = await self._channel.basic_get(
                _redelivered(self._queue), timeout=BROKER_TIMEOUT
            )
            if _was_moved(message):
                batch.append(_incoming(message))
            else:
                self._any_moved = False
        return batch

    async def extend_lease(self, batch: Sequence[Incoming]) -> None:
        """Nothing to do: RabbitMQ does not redeliver while the channel is open."""

    async def acknowledge(self, batch: Sequence[Incoming]) -> None:
        if _was_moved(batch[0].raw):  # Messages that arrived before them may still be waiting.
            for message in batch:
                await self._channel.basic_ack(message.raw.delivery_tag)
        else:
            await self._channel.basic_ack(batch[-1].raw.delivery_tag, multiple=True)
        self._done += len(batch)

    async def dead_letter(self, message: Incoming, reason: str) -> None:
        place = _dead_letters(self._queue)
        await ensure(self._connection, place)  # Operators may delete it.
        await self._copy(message, place, dead_letter_headers(message, reason))

    async def _copy(self, message: Incoming, queue: str, added: Mapping[str, str]) -> None:
        """Copy a message to one queue, and wait until the server confirms it."""
        original = message.raw.header.properties
        headers: dict[str, Any] = {
            name: amqp.writable(value)
            for name, value in (original.headers or {}).items()
            if name not in (*_ROUTING_HEADERS, _ORIGINAL_ROUTE)
        }
        room = amqp.room_for_headers(self._connection)
        headers = fitting({**headers, **added}, room, amqp.size_of)
        properties = Basic.Properties(
            headers=headers,
            content_type=original.content_type,
            content_encoding=original.content_encoding,
            correlation_id=original.correlation_id,
            message_id=message.id,
            timestamp=original.timestamp,
            message_type=original.message_type,
            delivery_mode=_PERSISTENT,
        )
        await self._channel.basic_publish(
            message.body,
            routing_key=queue,
            properties=properties,
            mandatory=True,
            timeout=BROKER_TIMEOUT,
        )

    async def progress(self) -> Progress | None:
        if not self._has_lock:
            return None
        moved = (await self._state_of(_redelivered(self._queue))).message_count or 0
        self._any_moved = moved > 0
        undelivered = await self._undelivered()
        return Progress(self._done, self._done + moved + len(self._arrived) + undelivered)

    async def _undelivered(self) -> int:
        """How many messages wait in the queue. All the others have arrived when it returns."""
        state = await self._state_of(self._queue)
        if self._consuming and not state.consumer_count:
            raise SagaError(f"RabbitMQ has stopped delivering from {self._queue!r}.")
        # Deliveries already under way may arrive after the first answer, but they arrive before the
        # answer to a second request.
        await self._state_of(self._queue)
        return state.message_count or 0

    async def _state_of(self, queue: str) -> Any:
        return await self._channel.queue_declare(queue, passive=True, timeout=BROKER_TIMEOUT)


def _dead_letters(queue: str) -> str:
    return f"{queue}.dead"


def _redelivered(queue: str) -> str:
    return f"{queue}.redelivered"


def _lock(queue: str) -> str:
    return f"{queue}.lock"


def _nears_delivery_limit(message: DeliveredMessage) -> bool:
    """Whether a quorum queue, the only kind that counts deliveries, has redelivered this."""
    counted = "x-delivery-count" in (message.header.properties.headers or {})
    return counted and bool(message.redelivered)


def _was_moved(message: DeliveredMessage) -> bool:
    """Whether it is from the queue of redelivered messages, which alone is read by basic.get."""
    return isinstance(message.delivery, Basic.GetOk)


def _incoming(message: DeliveredMessage) -> Incoming:
    properties = message.header.properties
    headers = {
        name: as_text(value)
        for name, value in (properties.headers or {}).items()
        if value is not None and name not in _ROUTING_HEADERS
    }
    route = headers.get(_ORIGINAL_ROUTE) if _was_moved(message) else None
    undecoded = amqp.UNDECODED_HEADERS in headers
    return Incoming(
        raw=message,
        route=route or message.routing_key or message.exchange or "amqp",
        body=message.body,
        headers=headers,
        attributes=attributes_in(headers),
        content_type=properties.content_type,
        id=properties.message_id or uuid4().hex,
        time=properties.timestamp,
        type=properties.message_type or headers.get("type"),
        correlation_id=properties.correlation_id,
        problem="Its headers cannot be decoded." if undecoded else None,
    )
