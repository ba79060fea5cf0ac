"""Handlers that publish commands.

A server answers a message that is past its limits by closing the connection, which the whole
application shares. So such a command is refused before it is sent.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from cloudevents.core.bindings import http, rabbitmq
from cloudevents.core.v1.event import CloudEvent
from faststream.nats import NatsBroker
from faststream.rabbit import RabbitBroker, RabbitExchange
from pamqp.commands import Basic
from returns.result import Failure

from ...model.errors import SagaError
from ...model.handlers import Context
from ...model.ids import digest
from ...model.storage import Codec
from ..cloudevents.attributes import TRACING
from ..cloudevents.writing import to_cloudevent
from . import amqp, jetstream
from .feeding import BROKER_TIMEOUT

Route: TypeAlias = str | Callable[[Any, Context], str]
Sender: TypeAlias = Callable[[Any, Context], Awaitable[object]]

_UNCONFIRMED: WeakValueDictionary[tuple[int, str], asyncio.Lock] = WeakValueDictionary()
"""A lock for each RabbitMQ broker and message id.

The client tells which message was returned by its id. If two with one id were under way, the one
that no queue took could count as sent.
"""


def nats_sender(
    broker: NatsBroker,
    subject: Route,
    *,
    stream: str,
    structured: bool = False,
    source: str | None = None,
    codec: Codec | None = None,
) -> Sender:
    """A handler that publishes each command as a CloudEvent, and waits until `stream` has it.

    `subject` may be a function of the command and its context, and `Issue(target=)` overrides it.
    The event is binary, unless `structured`. Trace headers are passed on.

    `Nats-Msg-Id` is the idempotency key. With `Issue(request_id=)` it is a digest of the key, the
    subject and the command, so that the stream keeps different commands that share a key.

    It returns `Failure` for a command that does not fit in `max_payload` with 1 KB to spare, or
    whose headers pass 64 KB.
    """
    encode = http.to_structured_event if structured else http.to_binary_event

    async def send(command: object, context: Context) -> object:
        to = _route(subject, command, context)
        if to.split() != [to]:  # The protocol would read what follows a space as something else.
            return Failure(f"{to!r} is not a NATS subject: it is empty, or has white space.")
        if len(to.encode()) > jetstream.LONGEST_SUBJECT:
            return Failure(f"Its subject is longer than {jetstream.LONGEST_SUBJECT:,} bytes.")
        event = to_cloudevent(command, context, source=source, codec=codec)
        message = encode(event)
        headers = {
            **message.headers,
            **_tracing(event),
            "Nats-Msg-Id": _deduplication_id(event, to, context),
            "message_id": context.idempotency_key,
            "correlation_id": context.correlation_id,
        }
        header_size = jetstream.size_of(headers) + jetstream.RESERVED_BYTES
        if header_size > jetstream.MAX_HEADER_BYTES:
            return Failure(
                f"Its headers take more than NATS's {jetstream.MAX_HEADER_BYTES:,} bytes."
            )
        limit = broker.connection.max_payload if broker.connection else None
        if isinstance(limit, int) and header_size + len(message.body) > limit:
            return Failure(f"With its headers, it is past the server's max_payload of {limit:,}.")
        return await broker.publish(
            message.body,
            to,
            headers=headers,
            correlation_id=context.correlation_id,
            stream=stream,
            timeout=BROKER_TIMEOUT,
        )

    return send


def _deduplication_id(event: CloudEvent, subject: str, context: Context) -> str:
    """The Nats-Msg-Id, by which a stream drops duplicates.

    Different commands may share a `request_id`, so with one the id also covers the content.
    """
    if context.idempotency_key == context.command_id:
        return context.command_id
    return digest(context.idempotency_key, subject, event.get_type(), repr(event.get_data()))


def rabbit_sender(
    broker: RabbitBroker,
    routing_key: Route,
    *,
    exchange: RabbitExchange | str | None = None,
    structured: bool = False,
    source: str | None = None,
    codec: Codec | None = None,
) -> Sender:
    """A handler that publishes each command as a CloudEvent, and waits until a queue has it.

    `routing_key` may be a function of the command and its context, and `Issue(target=)` overrides
    it. The message is persistent, and binary unless `structured`. Trace headers are passed on.

    `message_id` is the idempotency key. A key or correlation id of over 255 bytes goes as its
    SHA-256. It returns `Failure` for a command whose headers do not fit in `frame_max` with 2 KB to
    spare.
    """
    encode = rabbitmq.to_structured_event if structured else rabbitmq.to_binary_event

    async def send(command: object, context: Context) -> object:
        to = _route(routing_key, command, context)
        if not amqp.is_short(to):
            return Failure(f"Its routing key is longer than {amqp.LONGEST_PROPERTY} bytes.")
        event = to_cloudevent(command, context, source=source, codec=codec)
        message = encode(event)
        headers: dict[str, Any] = {**message.headers, **_tracing(event)}
        transport = (await broker.connect()).transport
        if transport is None:
            raise SagaError("RabbitMQ is out of reach.")
        if amqp.size_of(headers) > amqp.room_for_headers(transport.connection):
            return Failure("Its headers are past the server's frame_max.")
        message_id = amqp.shortened(context.idempotency_key)
        async with _UNCONFIRMED.setdefault((id(broker), message_id), asyncio.Lock()):
            answer = await broker.publish(
                message.body,
                exchange=exchange,
                routing_key=to,
                headers=headers,
                content_type=message.content_type,
                message_id=message_id,
                correlation_id=amqp.shortened(context.correlation_id),
                persist=True,
                mandatory=True,
                timeout=BROKER_TIMEOUT,
            )
        if not isinstance(answer, Basic.Ack):  # By default, FastStream does not raise for these.
            raise SagaError(
                f"RabbitMQ did not confirm that a queue took the command for {to!r}. "
                "Bind a queue to that key, and keep publisher_confirms on."
            )
        return None

    return send


def _route(route: Route, command: object, context: Context) -> str:
    return route(command, context) if callable(route) else context.target or route


def _tracing(event: CloudEvent) -> dict[str, str]:
    """The headers that instrumented consumers look for outside a CloudEvent."""
    attributes = event.get_attributes()
    return {name: attributes[name] for name in TRACING if name in attributes}
