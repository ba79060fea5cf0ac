"""AMQP's limits, and a connection that no message can break.

RabbitMQ delivers whatever bytes a publisher gave. The client drops its connection on those that it
cannot decode, such as a binary correlation id, and would get the same message again for ever. So
each incoming frame is made decodable before the client sees it.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from hashlib import sha256
from typing import Any, SupportsIndex

import aiormq
from aiormq.abc import AbstractConnection, DeliveredMessage
from faststream.rabbit import RabbitBroker
from pamqp import constants, decode, encode
from pamqp.commands import Basic
from yarl import URL

from ..cloudevents.reading import as_text
from .feeding import BROKER_TIMEOUT

LONGEST_PROPERTY = 255
"""The bytes that a routing key, or a property such as the message id, may have."""
UNDECODED_HEADERS = "undecoded-headers"
"""The one header of a message whose headers cannot be decoded. It holds their bytes."""

_RESERVED_BYTES = 2_048
"""Bytes of a frame kept free for the properties, and the headers that middlewares add."""
_DELIVER = Basic.Deliver.index.to_bytes(4)
_FRAME_START = 7
"""A frame starts with its type in one byte, its channel in two and its size in four."""


def is_short(text: str) -> bool:
    return len(text.encode()) <= LONGEST_PROPERTY


def shortened(text: str) -> str:
    """The text if a property can hold it, or else its SHA-256."""
    return text if is_short(text) else sha256(text.encode()).hexdigest()


def size_of(headers: Mapping[str, Any]) -> int:
    return len(encode.field_table(dict(headers)))


def room_for_headers(connection: AbstractConnection) -> int:
    return connection.connection_tune.frame_max - _RESERVED_BYTES


def writable(value: Any) -> Any:
    """A header's value as the client can write it again: unchanged if possible, or as text."""
    if isinstance(value, bytes):
        return bytearray(value)
    try:
        _, again = decode.embedded_value(encode.encode_table_value(value))
    except (TypeError, ValueError, OverflowError):
        return as_text(value)
    return value if again == value else as_text(value)


async def ignore(message: DeliveredMessage) -> None:
    """The callback of a consumer that expects no messages."""


@asynccontextmanager
async def connected(broker: RabbitBroker) -> AsyncIterator[AbstractConnection]:
    """A new connection with the broker's address and options. It does not restore itself."""
    shared: Any = await broker.connect()
    async with asyncio.timeout(BROKER_TIMEOUT):
        connection = await aiormq.connect(
            shared.url, transport_factory=_Transport(), **shared.kwargs
        )
    try:
        yield connection
    finally:
        await connection.close(timeout=BROKER_TIMEOUT)


class _Transport(aiormq.TransportFactory):
    async def create(
        self, url: URL, **options: Any
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        tls = options.pop("ssl_context_provider")
        if url.scheme == "amqps":
            options["ssl"] = await tls.get_context()
        loop = asyncio.get_running_loop()
        reader = _FrameReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        options.update(host=url.host, port=url.port)
        transport, _ = await loop.create_connection(lambda: protocol, **options)
        return reader, asyncio.StreamWriter(transport, protocol, reader, loop)


class _FrameReader(asyncio.StreamReader):
    """Passes on whole frames, each made decodable."""

    def __init__(self) -> None:
        super().__init__()
        self._received = bytearray()

    def feed_data(self, data: Iterable[SupportsIndex]) -> None:
        received = self._received
        received.extend(data)
        while len(received) > _FRAME_START:
            end = _FRAME_START + int.from_bytes(received[3:_FRAME_START])
            if len(received) <= end:
                return
            payload = _decodable(received[0], bytes(received[_FRAME_START:end]))
            size = len(payload).to_bytes(4)
            super().feed_data(received[:3] + size + payload + received[end : end + 1])
            del received[: end + 1]


def _decodable(frame_type: int, payload: bytes) -> bytes:
    if frame_type == constants.FRAME_HEADER:
        # The properties follow the class, the weight and the body's size.
        return payload[:12] + _decodable_properties(payload[12:])
    if frame_type == constants.FRAME_METHOD and payload.startswith(_DELIVER):
        # The routing key follows the consumer's tag, nine more bytes, and the exchange.
        exchange = 5 + payload[4] + 9
        routing_key = exchange + 1 + payload[exchange]
        return payload[:routing_key] + _decodable_text(payload[routing_key:])
    return payload


def _decodable_properties(data: bytes) -> bytes:
    """`data` has two bytes of flags, and then the value of each property whose flag is set."""
    flags = int.from_bytes(data[:2])
    rest = data[2:]
    values = []
    for name, flag in Basic.Properties.flags.items():
        if not flags & flag:
            continue
        kind = Basic.Properties.amqp_type(name)
        size = _size(kind, rest)
        value = rest[:size]
        rest = rest[size:]
        if _decodes(kind, value):
            values.append(value)
        elif kind == "shortstr":
            values.append(_decodable_text(value))
        elif kind == "table":
            values.append(encode.field_table({UNDECODED_HEADERS: bytearray(value)}))
        else:  # A timestamp past the year 9999, as one in nanoseconds is.
            flags &= ~flag
    return flags.to_bytes(2) + b"".join(values)


def _size(kind: str, data: bytes) -> int:
    """The size in bytes of the value that `data` starts with."""
    if kind == "shortstr":
        return 1 + data[0]
    if kind == "table":
        return 4 + int.from_bytes(data[:4])
    return 8 if kind == "timestamp" else 1


def _decodes(kind: str, value: bytes) -> bool:
    try:
        decode.by_type(value, kind)
    except Exception:
        return False
    return True


def _decodable_text(value: bytes) -> bytes:
    """`value` starts with its length. Bytes that are not UTF-8 become escapes such as `\\xff`."""
    return encode.short_string(shortened(as_text(value[1:])))
