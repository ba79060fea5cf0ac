"""Making the queues that a feed needs, and refusing one that would lose events."""

from aiormq.abc import AbstractConnection
from aiormq.exceptions import (
    ChannelAccessRefused,
    ChannelNotFoundEntity,
    ChannelPreconditionFailed,
)
from faststream.rabbit import RabbitQueue

from ...model.errors import SagaError
from .amqp import ignore
from .feeding import BROKER_TIMEOUT

_STREAM = "is a stream, which does not keep track of what has been read"
_TRANSIENT = "is not durable, so a restart of the server empties it"
_TEMPORARY = "is deleted when its reader stops"


async def exists(connection: AbstractConnection, name: str) -> bool:
    channel = await connection.channel(timeout=BROKER_TIMEOUT)  # The server closes it on any error.
    try:
        await channel.queue_declare(name, passive=True, timeout=BROKER_TIMEOUT)
    except ChannelNotFoundEntity:
        return False
    await channel.close()
    return True


async def ensure(connection: AbstractConnection, name: str) -> None:
    """Make a durable classic queue, unless one of any type has that name."""
    if not await exists(connection, name):
        channel = await connection.channel(timeout=BROKER_TIMEOUT)
        await channel.queue_declare(
            name, durable=True, arguments={"x-queue-type": "classic"}, timeout=BROKER_TIMEOUT
        )
        await channel.close()


def check_definition(queue: RabbitQueue) -> None:
    """Refuse a queue that is about to be declared, if it would lose events."""
    if queue.arguments.get("x-queue-type") == "stream":
        raise _unfit(queue.name, _STREAM)
    if queue.auto_delete or queue.exclusive:
        raise _unfit(queue.name, _TEMPORARY)
    if not queue.durable:
        raise _unfit(queue.name, _TRANSIENT)
    if queue.arguments.get("x-delivery-limit") == 0:
        raise _unfit(queue.name, "has an x-delivery-limit of 0, so it delivers nothing again")


async def check_existing(connection: AbstractConnection, name: str) -> None:
    """Refuse a queue that somebody else declared, if it would lose events.

    AMQP has no way to ask for a queue's settings, but the server names them when it refuses a
    request. Neither of these requests changes the queue.
    """
    if not await exists(connection, name):
        raise SagaError(f"There is no queue {name!r}. Declare it, or leave out declare=False.")
    refusal = await _refusal_to_declare(connection, name)
    if "arg 'auto_delete'" in refusal:
        raise _unfit(name, _TEMPORARY)
    if "arg 'durable'" in refusal:
        raise _unfit(name, _TRANSIENT)
    if "prefetch count is not set" in await _refusal_to_read_as_stream(connection, name):
        raise _unfit(name, _STREAM)


async def _refusal_to_declare(connection: AbstractConnection, name: str) -> str:
    channel = await connection.channel(timeout=BROKER_TIMEOUT)
    try:
        await channel.queue_declare(name, durable=True, timeout=BROKER_TIMEOUT)
    except (ChannelPreconditionFailed, ChannelAccessRefused) as error:
        return str(error)
    await channel.close()
    return ""


async def _refusal_to_read_as_stream(connection: AbstractConnection, name: str) -> str:
    """The server's error on reading a queue as a stream, which reveals its type.

    A stream complains of the missing prefetch count, and any other queue of the offset.
    """
    channel = await connection.channel(timeout=BROKER_TIMEOUT)
    try:
        await channel.basic_consume(
            name, ignore, arguments={"x-stream-offset": "next"}, timeout=BROKER_TIMEOUT
        )
    except ChannelPreconditionFailed as error:
        return str(error)
    await channel.close()
    return ""


def _unfit(name: str, cause: str) -> SagaError:
    return SagaError(
        f"Queue {name!r} would lose events: it {cause}. Use a durable classic or quorum queue."
    )
