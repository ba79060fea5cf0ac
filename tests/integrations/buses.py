"""Each broker behind the same few methods, with names that no other test uses."""

import asyncio
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from functools import wraps
from inspect import Parameter, Signature, signature
from urllib.parse import urlsplit
from uuid import uuid4

import pytest
from faststream.nats import NatsBroker
from faststream.rabbit import QueueType, RabbitBroker, RabbitQueue

from occurrent_saga.integrations.faststream import (
    NatsSource,
    RabbitSource,
    nats_sender,
    rabbit_sender,
)


class Bus:
    def __init__(self, url):
        self.url, self.name = url, f"t{uuid4().hex}"
        self.events, self.commands = f"{self.name}.events", f"{self.name}.commands"

    async def emptied(self):
        async def is_empty():
            return await self.count(self.events) == 0

        await eventually(is_empty)


class Nats(Bus):
    def new_broker(self, url=None):
        return NatsBroker(url or self.url, reconnect_time_wait=0.1, max_reconnect_attempts=-1)

    async def open(self, broker):
        self.broker, self.streams = broker, (await broker.connect()).jetstream(timeout=60)
        await self.streams.add_stream(name=self.name, subjects=[f"{self.name}.>"])
        self.dead = f"{self.name}-sagas-dead"

    def source(self, broker=None, **options):
        options = {"durable": "sagas", "ack_wait": timedelta(seconds=2), **options}
        return NatsSource(broker or self.broker, self.events, **options)

    def sender(self, to=None, **options):
        return nats_sender(self.broker, to or self.commands, stream=self.name, **options)

    async def put(self, body, id=None, headers=None):
        headers = {**(headers or {}), **({"message_id": id} if id else {})}
        await self.broker.publish(body, self.events, headers, stream=self.name, timeout=60)

    async def take(self, place):
        """The next message's body, headers and id."""
        subscription = await self.streams.pull_subscribe(place, place.replace(".", "-"))
        (message,) = await subscription.fetch(timeout=60)
        await message.ack_sync(60)
        return message.data, message.headers, message.headers.get("Nats-Msg-Id")

    async def delete(self, place):
        await self.streams.delete_stream(place)

    async def count(self, place):
        """The messages that are not acknowledged. Only while no feed runs."""
        if place == self.dead:
            return (await self.streams.stream_info(place)).state.messages
        info = await self.streams.consumer_info(self.name, "sagas")
        return info.num_pending + info.num_ack_pending


class Rabbit(Bus):
    queue_type = QueueType.CLASSIC

    def new_broker(self, url=None):
        return RabbitBroker(url or self.url, reconnect_interval=0.1)

    async def open(self, broker):
        self.broker, self.dead = broker, f"{self.events}.dead"
        self.queue = RabbitQueue(self.events, queue_type=self.queue_type, durable=True)
        await broker.declare_queue(self.queue)
        await broker.declare_queue(RabbitQueue(self.commands))

    def source(self, broker=None, **options):
        return RabbitSource(broker or self.broker, self.queue, **options)

    def sender(self, to=None, **options):
        return rabbit_sender(self.broker, to or self.commands, **options)

    async def put(self, body, id=None, headers=None):
        content_type = (headers or {}).get("content-type")
        await self.broker.publish(
            body, self.events, message_id=id, headers=headers, content_type=content_type
        )

    async def take(self, place):
        queue = await self.broker.declare_queue(RabbitQueue(place, durable=True))
        message = await eventually(lambda: queue.get(no_ack=True, fail=False, timeout=60))
        headers = {**message.headers, "content-type": message.content_type or ""}
        return message.body, headers, message.message_id

    async def delete(self, place):
        async with (await self.broker.connect()).channel() as channel:
            await channel.queue_delete(place)

    async def count(self, place):
        async with (await self.broker.connect()).channel() as channel:
            return (await channel.get_queue(place)).declaration_result.message_count


class Quorum(Rabbit):
    queue_type = QueueType.QUORUM


BUSES = {
    "nats": (Nats, "nats_url"),
    "rabbit": (Rabbit, "amqp_url"),
    "quorum": (Quorum, "amqp_url"),
    "rabbit4": (Quorum, "amqp4_url"),
}


def on(*names):
    """Runs an async test on each of these buses, or else on one of each server."""

    def decorate(test):
        @wraps(test)
        def run(bus, request, **fixtures):
            kind, server = BUSES[bus]
            asyncio.run(opened(kind(request.getfixturevalue(server)), test, **fixtures))

        request = Parameter("request", Parameter.KEYWORD_ONLY)
        run.__signature__ = Signature([*signature(test).parameters.values(), request])
        return pytest.mark.parametrize("bus", names or ["nats", "rabbit", "rabbit4"])(run)

    return decorate


async def opened(bus, test, **fixtures):
    async with bus.new_broker() as broker:
        await bus.open(broker)
        await test(bus, **fixtures)


async def eventually(test):
    async with asyncio.timeout(90):
        while True:
            answer = test()
            if answer := await answer if asyncio.iscoroutine(answer) else answer:
                return answer
            await asyncio.sleep(0.02)


class Cable:
    """A way to a server that a test can pull out."""

    def __init__(self, url):
        self._server, self._ends, self.plugged = urlsplit(url), [], True

    def pull(self):
        self.plugged = False
        for end in self._ends:
            end.transport.abort()

    @asynccontextmanager
    async def laid(self):
        async with await asyncio.start_server(self._join, "127.0.0.1") as server:
            port = server.sockets[0].getsockname()[1]
            try:
                yield self._server.geturl().replace(f":{self._server.port}", f":{port}")
            finally:
                self.pull()

    async def _join(self, reader, writer):
        if not self.plugged:
            return writer.close()
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._server.port)
        self._ends += [writer, far_writer]
        await asyncio.gather(_pump(reader, far_writer), _pump(far_reader, writer))


async def _pump(reader, writer):
    with suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
    writer.close()
