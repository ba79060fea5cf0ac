"""NATS JetStream. Workers share one durable consumer, and each sees the progress of all."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from time import monotonic
from typing import Any, ClassVar

from attrs import field, frozen, validators
from faststream.nats import NatsBroker
from nats.aio.msg import Msg
from nats.errors import Error as NatsError
from nats.js import JetStreamContext
from nats.js.api import (
    AckPolicy,
    ConsumerConfig,
    ConsumerInfo,
    DiscardPolicy,
    RetentionPolicy,
    StreamConfig,
)
from nats.js.errors import APIError, NotFoundError

from ...model.errors import SagaError, UnreadableError
from ...model.moments import CENTURY
from ..cloudevents.reading import REPLACED, decoded
from .feeding import POLL_INTERVAL, Progress, Session
from .jetstream import MAX_HEADER_BYTES, RESERVED_BYTES, JetStream, Puller, size_of
from .messages import Incoming, Types, attributes_in, dead_letter_headers, fitting

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
"""The header names that the client can write. It accepts others when reading."""
_MAX_BYTES_REQUIRED = 10113
"""The server's error for a stream without `max_bytes`, in an account that demands it."""
_CHECK_STREAMS_EVERY = 1


@frozen(kw_only=True)
class NatsSource:
    """The events on a subject, for `feed`. It shares the broker's connection.

    One stream must hold the subject, in the domain that the broker's `js_options` name. `durable`
    names a pull consumer, which is made if it does not exist. A dead or frozen worker's messages
    return after `ack_wait`, and timers wait until then. `batch` is how many messages share a
    commit. `types` maps other names to classes, or to None to drop them.

    A consumer is refused if it pushes, filters another subject or has no explicit acknowledgement.
    So is one with `max_deliver`, `headers_only` or priority groups, or with `inactive_threshold` on
    an interest stream. If a second stream comes under a wildcard later, the feed logs an error and
    waits. It also waits at a subject that is not UTF-8, until that message is removed.

    Dead letters go to the stream `<stream>-<durable>-dead`, which has at least as many replicas as
    its source. They have the headers `dead-letter-time` and `dead-letter-part` too, as a message
    near the size limit is kept in parts.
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
        """For `feed`: make what is missing on the broker, and name the stream for dead letters."""
        jetstream = JetStream(self.broker, await self.broker.connect())
        consumer = await self._consumer(jetstream)
        name = await _dead_letters(jetstream.context, consumer)
        await _replicate(jetstream.context, name, like=consumer.stream_name)
        return name

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        """For `feed`: read from the consumer until the block ends."""
        jetstream = JetStream(self.broker, await self.broker.connect())
        consumer = await self._consumer(jetstream)
        puller = await Puller.open(jetstream, consumer.stream_name, consumer.name, self.batch)
        try:
            yield _Session(jetstream, puller, consumer, self.subject)
        finally:
            with suppress(NatsError):
                await puller.close()

    async def _consumer(self, jetstream: JetStream) -> ConsumerInfo:
        """The durable consumer, created if it is missing. Raises if it could lose messages."""
        stream = await _only_stream(jetstream, self.subject)
        try:
            consumer: ConsumerInfo = await jetstream.context.consumer_info(stream, self.durable)
        except NotFoundError:
            config = ConsumerConfig(
                name=self.durable,
                durable_name=self.durable,
                filter_subject=self.subject,
                ack_policy=AckPolicy.EXPLICIT,
                ack_wait=min(self.ack_wait, CENTURY).total_seconds(),
            )
            consumer = await jetstream.context.add_consumer(stream, config)
        settings = await jetstream.settings_of(stream, self.durable)
        self._check(settings, (await jetstream.context.stream_info(stream)).config)
        return consumer

    def _check(self, consumer: Mapping[str, Any], stream: StreamConfig) -> None:
        unfit = {
            "pushes its messages": consumer.get("deliver_subject"),
            "has no explicit acknowledgement": consumer.get("ack_policy") != AckPolicy.EXPLICIT,
            "has a max_deliver": consumer.get("max_deliver", -1) > 0,
            "is headers_only": consumer.get("headers_only"),
            "has priority groups": consumer.get("priority_groups"),
            "has an inactive_threshold, on a stream that keeps only what a consumer awaits": (
                consumer.get("inactive_threshold") and stream.retention == RetentionPolicy.INTEREST
            ),
        }
        if causes := [cause for cause, holds in unfit.items() if holds]:
            raise SagaError(
                f"Consumer {self.durable!r} cannot deliver every message: it "
                f"{' and '.join(causes)}. Change that, or name another, which is then made."
            )
        subjects = consumer.get("filter_subjects") or [consumer.get("filter_subject", self.subject)]
        if self.subject not in subjects:
            raise SagaError(
                f"Consumer {self.durable!r} reads {', '.join(map(repr, subjects))}, not "
                f"{self.subject!r}. Give each source a durable name of its own."
            )


async def _only_stream(jetstream: JetStream, subject: str) -> str:
    names = await jetstream.streams_of(subject)
    # The widest subjects match those of dead letters too.
    streams = [
        name
        for name in names
        if not any(re.fullmatch(f"{re.escape(other)}-.+-dead", name) for other in names)
    ]
    if not streams:
        raise SagaError(f"No stream holds the subject {subject!r}. Add one.")
    if len(streams) > 1:
        raise SagaError(
            f"The subject {subject!r} is in the streams {', '.join(map(repr, streams))}, and a "
            "consumer reads one. Give feed(...) a NatsSource for each stream's subject."
        )
    return streams[0]


class _Session:
    def __init__(
        self, jetstream: JetStream, puller: Puller, start: ConsumerInfo, subject: str
    ) -> None:
        self._jetstream = jetstream
        self._puller = puller
        self._start = start
        self._subject = subject
        self._streams_checked = monotonic()
        # What a dead worker held returns only after ack_wait. Later messages must not overtake it.
        longest_wait = max([start.config.ack_wait or 0, *(start.config.backoff or ())])
        self._wait_until = monotonic() + longest_wait + 0.5 if start.num_ack_pending else 0

    async def fetch(self) -> list[Incoming]:
        if monotonic() < self._wait_until:
            await asyncio.sleep(POLL_INTERVAL)
            return []
        return list(map(_incoming, await self._puller.pull()))

    async def extend_lease(self, batch: Sequence[Incoming]) -> None:
        for message in batch:
            await message.raw.in_progress()

    async def acknowledge(self, batch: Sequence[Incoming]) -> None:
        for message in batch:
            await message.raw.ack()

    async def dead_letter(self, message: Incoming, reason: str) -> None:
        place = await _dead_letters(self._jetstream.context, self._start)
        position = message.raw.metadata.sequence.stream
        time = message.raw.metadata.timestamp.isoformat()
        limit = self._jetstream.client.max_payload - RESERVED_BYTES
        headers = {
            name: value
            for name, value in message.headers.items()
            if not name.lower().startswith("nats-") and _HEADER_NAME.fullmatch(name)
        }
        headers |= dead_letter_headers(message, reason)
        headers |= {"message_id": message.id, "dead-letter-time": time}
        headers = fitting(headers, min(MAX_HEADER_BYTES - RESERVED_BYTES, limit // 2), size_of)
        # With the added headers, a message that was near the server's limit needs two parts.
        parts = range(0, len(message.body) or 1, limit - size_of(headers))
        for number, first in enumerate(parts, 1):
            part = {
                "dead-letter-part": f"{number}/{len(parts)}",
                "Nats-Msg-Id": f"{position}-{number}-{time}",
            }
            body = message.body[first : first + parts.step]
            await self._jetstream.context.publish(place, body, headers=headers | part)

    async def progress(self) -> Progress:
        await self._check_streams()
        streams = self._jetstream.context
        info = await streams.consumer_info(self._start.stream_name, self._start.name)
        delivered = info.delivered.stream_seq if info.delivered else 0
        floor = info.ack_floor.stream_seq if info.ack_floor else 0
        done = floor if info.num_ack_pending else delivered
        if self._start.delivered and done >= self._start.delivered.stream_seq:
            self._wait_until = 0
        if not info.num_pending:
            return Progress(done, delivered)
        return Progress(done, (await streams.stream_info(info.stream_name)).state.last_seq)

    async def _check_streams(self) -> None:
        """Raises if a stream has been added that a wildcard covers, as nobody reads that one."""
        wildcard = not {"*", ">"}.isdisjoint(self._subject.split("."))
        if wildcard and monotonic() - self._streams_checked >= _CHECK_STREAMS_EVERY:
            await _only_stream(self._jetstream, self._subject)
            self._streams_checked = monotonic()


async def _dead_letters(streams: JetStreamContext, consumer: ConsumerInfo) -> str:
    """The name of the stream and subject for dead letters.

    The stream is created whenever it is missing, as operators may delete it.
    """
    name = f"{consumer.stream_name}-{consumer.name}-dead"
    try:
        await streams.stream_info(name)
    except NotFoundError:
        source = await streams.stream_info(consumer.stream_name)
        await _add_dead_letters(streams, name, source.config)
    return name


async def _replicate(streams: JetStreamContext, name: str, *, like: str) -> None:
    """Give dead letters as many replicas as their source, as each may be the only copy."""
    needed = (await streams.stream_info(like)).config.num_replicas or 1
    config = (await streams.stream_info(name)).config
    if (config.num_replicas or 1) < needed:
        await streams.update_stream(config, num_replicas=needed)


async def _add_dead_letters(streams: JetStreamContext, name: str, source: StreamConfig) -> None:
    config = StreamConfig(
        name=name,
        subjects=[name],
        num_replicas=source.num_replicas,
        placement=source.placement,
        discard=DiscardPolicy.NEW,
    )
    try:
        try:
            await streams.add_stream(config)
        except APIError as error:
            if error.err_code != _MAX_BYTES_REQUIRED:
                raise
            await streams.add_stream(config, max_bytes=source.max_bytes)
    except APIError as error:
        raise SagaError(
            f"NATS refused a stream for dead letters: {error.description}. "
            f"Add one whose name and subject are {name!r}."
        ) from None


def _incoming(message: Msg) -> Incoming:
    headers = message.headers or {}
    metadata = message.metadata
    named = {name.lower(): value for name, value in headers.items()}
    # The time tells a message from one in the same position of an earlier stream of that name.
    place = f"{metadata.stream}-{metadata.sequence.stream}-{metadata.timestamp:%Y%m%dT%H%M%S.%f}"
    id = named.get("nats-msg-id") or named.get("message_id") or place
    attributes: dict[str, str] = {}
    problem = None
    try:
        attributes = decoded(attributes_in(headers))
    except UnreadableError as error:
        problem = str(error)
    return Incoming(
        raw=message,
        route=message.subject,
        body=message.data,
        headers=headers,
        attributes=attributes,
        content_type=named.get("content-type"),
        id=place if REPLACED in id else id,  # Different binary ids may read as the same text.
        time=metadata.timestamp,
        type=named.get("type"),
        correlation_id=named.get("correlation_id"),
        problem=problem,
    )
