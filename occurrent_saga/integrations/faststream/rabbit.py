"""RabbitMQ. It does not tell one consumer what another holds, so one worker reads at a time.

That worker alone fires timers. The others send commands, and stand by to take over.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import ClassVar
from uuid import uuid4

from aio_pika import Channel, DeliveryMode, Message
from aio_pika.abc import AbstractIncomingMessage
from aio_pika.exceptions import AMQPError
from attrs import field, frozen, validators
from cloudevents.core.bindings import rabbitmq
from faststream.rabbit import RabbitBroker, RabbitExchange, RabbitQueue
from pamqp.commands import Basic

from ...model.errors import SagaError
from ...model.handlers import Context
from ...model.storage import Codec
from ..cloudevents.reading import as_text
from ..cloudevents.writing import to_cloudevent
from .feeding import GLANCE, PATIENCE, Link, Progress
from .messages import Incoming, Route, Sender, Types, attributes_in, last_words, route_of, tracing

_STANDBY = 0.5
_LONGEST_PROPERTY = 255


def rabbit_sender(
    broker: RabbitBroker,
    routing_key: Route,
    *,
    exchange: RabbitExchange | str | None = None,
    structured: bool = False,
    source: str | None = None,
    codec: Codec | None = None,
) -> Sender:
    """A handler that publishes each command as a CloudEvent, and waits until a queue has it."""
    encode = rabbitmq.to_structured_event if structured else rabbitmq.to_binary_event

    async def send(command: object, context: Context) -> None:
        to, correlation = route_of(routing_key, command, context), context.correlation_id
        message = encode(to_cloudevent(command, context, source=source, codec=codec))
        answer = await broker.publish(
            message.body,
            exchange=exchange,
            routing_key=to,
            headers={**message.headers, **tracing(context)},
            content_type=message.content_type,
            message_id=context.idempotency_key,
            correlation_id=correlation if len(correlation.encode()) <= _LONGEST_PROPERTY else None,
            persist=True,
            mandatory=True,
            timeout=PATIENCE,
        )
        if not isinstance(answer, Basic.Ack):  # By default, FastStream does not raise for these.
            raise SagaError(
                f"RabbitMQ did not confirm that a queue took the command for {to!r}. "
                "Bind a queue to that key, and keep publisher_confirms on."
            )

    return send


def _as_queue(queue: RabbitQueue | str) -> RabbitQueue:
    return RabbitQueue(queue, durable=True) if isinstance(queue, str) else queue


@frozen(kw_only=True)
class RabbitSource:
    """The events in a queue. It is declared, and bound to `exchange` if one is given."""

    broker: RabbitBroker = field(kw_only=False)
    queue: RabbitQueue = field(kw_only=False, converter=_as_queue)
    exchange: RabbitExchange | None = None
    types: Types = field(factory=dict)
    batch: int = field(default=200, validator=[validators.ge(1), validators.le(30_000)])
    exclusive: ClassVar[bool] = True

    async def prepare(self) -> str:
        await self.broker.connect()
        queue = await self.broker.declare_queue(self.queue)
        if self.exchange:
            exchange = await self.broker.declare_exchange(self.exchange)
            await queue.bind(exchange, self.queue.routing(), arguments=self.queue.bind_arguments)
        return (await self.broker.declare_queue(_as_queue(_dead_letters(queue.name)))).name

    @asynccontextmanager
    async def link(self) -> AsyncIterator[Link]:
        # Not a channel that restores itself: its claim, and what it held, must end with it.
        channel = Channel(await self.broker.connect(), on_return_raises=True)
        await channel.initialize(PATIENCE)
        try:
            # The next batch arrives while one is being committed.
            await channel.set_qos(2 * self.batch, timeout=PATIENCE)
            yield _Link(channel, self.queue.name, self.batch)
        finally:
            with suppress(AMQPError, RuntimeError):
                await channel.close()


class _Link:
    def __init__(self, channel: Channel, queue: str, size: int) -> None:
        self._channel, self._queue, self._size = channel, queue, size
        self._arrived = asyncio.Queue[AbstractIncomingMessage]()
        self._reading, self._done = False, 0

    async def fetch(self) -> list[Incoming]:
        if not self._reading and not await self._take_over():
            await asyncio.sleep(_STANDBY)
        batch = []
        with suppress(TimeoutError):
            async with asyncio.timeout(GLANCE):
                batch.append(await self._arrived.get())
        while len(batch) < self._size and not self._arrived.empty():
            batch.append(self._arrived.get_nowait())
        return list(map(_incoming, batch))

    async def _take_over(self) -> bool:
        # Quorum queues have no exclusive consumers, so the claim is on an empty classic queue.
        lock = await self._channel.declare_queue(
            f"{self._queue}.lock",
            durable=True,
            arguments={"x-queue-type": "classic"},
            timeout=PATIENCE,
        )
        queue = await self._channel.declare_queue(self._queue, passive=True, timeout=PATIENCE)
        if not lock.declaration_result.consumer_count:
            await lock.consume(_pass_over, exclusive=True, timeout=PATIENCE)
            await queue.consume(self._arrived.put, timeout=PATIENCE)
            self._reading = True
        return self._reading

    async def keep(self, batch: Sequence[Incoming]) -> None:
        """They are ours for as long as the channel is open."""

    async def acknowledge(self, batch: Sequence[Incoming]) -> None:
        await batch[-1].raw.ack(multiple=True)
        self._done += len(batch)

    async def bury(self, message: Incoming, reason: str) -> None:
        raw: AbstractIncomingMessage = message.raw
        letter = Message(
            raw.body,
            headers={**raw.headers, **last_words(message, reason)},
            content_type=raw.content_type,
            content_encoding=raw.content_encoding,
            correlation_id=raw.correlation_id,
            message_id=message.id,
            timestamp=raw.timestamp,
            type=raw.type,
            delivery_mode=DeliveryMode.PERSISTENT,
        )
        name = _dead_letters(self._queue)
        await self._channel.declare_queue(name, durable=True, timeout=PATIENCE)  # If deleted.
        await self._channel.default_exchange.publish(letter, name, timeout=PATIENCE)

    async def progress(self) -> Progress | None:
        if not self._reading:
            return None
        ready = await self._ready()
        await self._ready()  # Deliveries that the count left out may follow it, but not this.
        return Progress(self._done, self._done + self._arrived.qsize() + ready)

    async def _ready(self) -> int:
        queue = await self._channel.declare_queue(self._queue, passive=True, timeout=PATIENCE)
        if not queue.declaration_result.consumer_count:
            raise SagaError(f"RabbitMQ has stopped delivering from {self._queue!r}.")
        return queue.declaration_result.message_count or 0


async def _pass_over(message: AbstractIncomingMessage) -> None:
    """Nothing is sent to the queue that is only a lock."""


def _dead_letters(queue: str) -> str:
    return f"{queue}.dead"


def _incoming(message: AbstractIncomingMessage) -> Incoming:
    headers = {name: as_text(it) for name, it in message.headers.items() if it is not None}
    return Incoming(
        raw=message,
        route=message.routing_key or message.exchange or "amqp",
        body=message.body,
        headers=headers,
        attributes=attributes_in(headers),
        content_type=message.content_type,
        id=message.message_id or uuid4().hex,
        time=message.timestamp,
        type=message.type or headers.get("type"),
        correlation_id=message.correlation_id,
    )
