"""NATS JetStream. Workers share one durable consumer, and each sees the progress of all."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from time import monotonic
from typing import ClassVar
from urllib.parse import unquote

from attrs import field, frozen, validators
from cloudevents.core.bindings import http
from faststream.nats import NatsBroker
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import Error as NatsError
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig, ConsumerInfo
from nats.js.errors import NotFoundError
from returns.result import Failure

from ...model.errors import SagaError
from ...model.handlers import Context
from ...model.storage import Codec
from ..cloudevents.writing import to_cloudevent
from .feeding import GLANCE, PATIENCE, Link, Progress
from .messages import Incoming, Route, Sender, Types, attributes_in, last_words, route_of, tracing

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
"""The client reads names that it refuses to write."""


def nats_sender(
    broker: NatsBroker,
    subject: Route,
    *,
    stream: str,
    structured: bool = False,
    source: str | None = None,
    codec: Codec | None = None,
) -> Sender:
    """A handler that publishes each command as a CloudEvent, and waits until `stream` has it."""
    encode = http.to_structured_event if structured else http.to_binary_event

    async def send(command: object, context: Context) -> object:
        to = route_of(subject, command, context)
        if to.split() != [to]:  # The protocol would read what follows a space as something else.
            return Failure(f"{to!r} is not a NATS subject: it is empty, or has white space.")
        message = encode(to_cloudevent(command, context, source=source, codec=codec))
        key = context.idempotency_key
        return await broker.publish(
            message.body,
            to,
            headers={**message.headers, **tracing(context), "Nats-Msg-Id": key, "message_id": key},
            correlation_id=context.correlation_id,
            stream=stream,
            timeout=PATIENCE,
        )

    return send


@frozen(kw_only=True)
class NatsSource:
    """The events on a subject, read by the durable consumer `durable` of the subject's stream.

    A consumer that does not exist is made. Its dead workers' messages return after `ack_wait`.
    """

    broker: NatsBroker = field(kw_only=False)
    subject: str = field(kw_only=False)
    durable: str
    types: Types = field(factory=dict)
    batch: int = field(default=200, validator=validators.ge(1))
    ack_wait: timedelta = field(
        default=timedelta(seconds=10), validator=validators.ge(timedelta(seconds=2))
    )
    exclusive: ClassVar[bool] = False

    async def prepare(self) -> str:
        client = await self.broker.connect()
        subscription = await self._subscribe(client)
        info = await subscription.consumer_info()
        await subscription.unsubscribe()
        config = info.config
        if (
            config.ack_policy != AckPolicy.EXPLICIT
            or (config.max_deliver or -1) > 0
            or config.deliver_subject
        ):
            raise SagaError(
                f"Consumer {self.durable!r} could lose messages. It must be a pull consumer with "
                "explicit acknowledgement and no max_deliver. Name another, and it is made so."
            )
        if self.subject not in (
            config.filter_subject or self.subject,
            *(config.filter_subjects or ()),
        ):
            raise SagaError(
                f"Consumer {self.durable!r} reads {config.filter_subject!r}, not "
                f"{self.subject!r}. Give each source a durable name of its own."
            )
        return await _dead_letters(client.jetstream(timeout=PATIENCE), info)

    async def _subscribe(self, client: Client) -> JetStreamContext.PullSubscription:
        config = ConsumerConfig(
            ack_policy=AckPolicy.EXPLICIT, ack_wait=self.ack_wait.total_seconds()
        )
        try:
            streams = client.jetstream(timeout=PATIENCE)
            return await streams.pull_subscribe(self.subject, self.durable, config=config)
        except NotFoundError:
            raise SagaError(f"No stream holds the subject {self.subject!r}. Add one.") from None

    @asynccontextmanager
    async def link(self) -> AsyncIterator[Link]:
        client = await self.broker.connect()
        subscription = await self._subscribe(client)
        try:
            yield _Link(client, subscription, await subscription.consumer_info(), self.batch)
        finally:
            with suppress(NatsError):
                await subscription.unsubscribe()


class _Link:
    def __init__(
        self,
        client: Client,
        subscription: JetStreamContext.PullSubscription,
        start: ConsumerInfo,
        size: int,
    ) -> None:
        self._client, self._streams = client, client.jetstream(timeout=PATIENCE)
        self._subscription, self._start, self._size = subscription, start, size
        # What a dead worker held returns only after ack_wait. Later messages must not overtake it.
        held = start.num_ack_pending
        self._wait_until = monotonic() + (start.config.ack_wait or 0) + 0.5 if held else 0

    async def fetch(self) -> list[Incoming]:
        if monotonic() < self._wait_until:
            await asyncio.sleep(GLANCE)
            return []
        try:
            return list(map(_incoming, await self._subscription.fetch(self._size, GLANCE)))
        except TimeoutError:
            return []

    async def keep(self, batch: Sequence[Incoming]) -> None:
        for message in batch:
            await message.raw.in_progress()

    async def acknowledge(self, batch: Sequence[Incoming]) -> None:
        for message in batch:
            await message.raw.ack()

    async def bury(self, message: Incoming, reason: str) -> None:
        place = await _dead_letters(self._streams, self._start)
        position = message.raw.metadata.sequence.stream
        headers = {
            name: value
            for name, value in message.headers.items()
            if not name.lower().startswith("nats-") and _HEADER_NAME.fullmatch(name)
        }
        headers |= last_words(message, reason) | {"message_id": message.id}
        headers["dead-letter-time"] = message.raw.metadata.timestamp.isoformat()
        # With the added headers, a message that was near the server's limit needs two parts.
        room = self._client.max_payload - sum(len(f"{it}".encode()) for it in headers.items()) - 500
        parts = range(0, len(message.body) or 1, max(room, 1000))
        for number, first in enumerate(parts, 1):
            part = {"dead-letter-part": f"{number}/{len(parts)}"}
            part["Nats-Msg-Id"] = f"{position}-{number}-{headers['dead-letter-time']}"
            body = message.body[first : first + parts.step]
            await self._streams.publish(place, body, headers=headers | part)

    async def progress(self) -> Progress:
        info = await self._subscription.consumer_info()
        delivered = info.delivered.stream_seq if info.delivered else 0
        floor = info.ack_floor.stream_seq if info.ack_floor else 0
        done = floor if info.num_ack_pending else delivered
        if self._start.delivered and done >= self._start.delivered.stream_seq:
            self._wait_until = 0
        if not info.num_pending:
            return Progress(done, delivered)
        return Progress(done, (await self._streams.stream_info(info.stream_name)).state.last_seq)


async def _dead_letters(streams: JetStreamContext, consumer: ConsumerInfo) -> str:
    """The name of their stream and subject. It is made if need be, as operators may delete it."""
    name = f"{consumer.stream_name}-{consumer.name}-dead"
    try:
        await streams.stream_info(name)
    except NotFoundError:
        await streams.add_stream(name=name, subjects=[name])
    return name


def _incoming(message: Msg) -> Incoming:
    headers, about = message.headers or {}, message.metadata
    named = {name.lower(): value for name, value in headers.items()}
    # The time tells a message from one in the same position of an earlier stream of that name.
    place = f"{about.stream}-{about.sequence.stream}-{about.timestamp:%Y%m%dT%H%M%S.%f}"
    return Incoming(
        raw=message,
        route=message.subject,
        body=message.data,
        headers=headers,
        attributes={name: unquote(it) for name, it in attributes_in(headers).items()},
        content_type=named.get("content-type"),
        id=named.get("nats-msg-id") or named.get("message_id") or place,
        time=about.timestamp,
        type=named.get("type"),
        correlation_id=named.get("correlation_id"),
    )
