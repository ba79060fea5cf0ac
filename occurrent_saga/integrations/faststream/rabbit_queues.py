"""Making the queues that a feed needs, and refusing one that would lose events."""

import re
from typing import Any

from aiormq.abc import AbstractConnection
from aiormq.exceptions import (
    ChannelAccessRefused,
    ChannelNotFoundEntity,
    ChannelPreconditionFailed,
)
from faststream.rabbit import RabbitQueue
from pamqp.commands import Queue

from ...model.errors import SagaError
from .amqp import LONGEST_PROPERTY, ignore, is_short
from .feeding import BROKER_TIMEOUT

_STREAM = "is a stream, which does not keep track of what has been read"
_TRANSIENT = "is not durable, so a restart of the server empties it"
_TEMPORARY = "is deleted when its reader stops"
_NO_REDELIVERY = "has an x-delivery-limit of 0, so it delivers nothing again"
_DELIVERY_LIMIT = "x-delivery-limit"
_DIFFERING_ARGUMENT = re.compile(r"inequivalent arg '(x-[\w-]+)'")
_CURRENT_VALUE = re.compile(r"current is the value '(.*)' of type '(\w+)'$")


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


def check_name(name: str) -> None:
    """Refuse a name that the client cannot send."""
    if not is_short(name):
        raise SagaError(
            f"The feed needs a queue {name!r}, but a name may have at most {LONGEST_PROPERTY} "
            "bytes. Give the source's queue a shorter name."
        )
    try:
        Queue.Declare(queue=name)
    except ValueError:
        raise SagaError(
            f"The AMQP client refuses the queue name {name!r}. "
            "Use ASCII letters, digits, '-', '_', '.' and ':'."
        ) from None


def check_definition(queue: RabbitQueue) -> None:
    """Refuse a queue that is about to be declared, if it would lose events."""
    if queue.arguments.get("x-queue-type") == "stream":
        raise _unfit(queue.name, _STREAM)
    if queue.auto_delete or queue.exclusive:
        raise _unfit(queue.name, _TEMPORARY)
    if not queue.durable:
        raise _unfit(queue.name, _TRANSIENT)
    if queue.arguments.get(_DELIVERY_LIMIT) == 0:
        raise _unfit(queue.name, _NO_REDELIVERY)


async def check_existing(connection: AbstractConnection, name: str) -> None:
    """Refuse a queue that somebody else declared, if it would lose events.

    AMQP has no way to ask for a queue's settings, but the server names them when it refuses a
    request. None of these requests changes the queue. What a policy sets is never named.
    """
    if not await exists(connection, name):
        raise SagaError(f"There is no queue {name!r}. Declare it, or leave out declare=False.")
    refusal = await _refusal_to_declare(connection, name, {})
    if "arg 'auto_delete'" in refusal:
        raise _unfit(name, _TEMPORARY)
    if "arg 'durable'" in refusal:
        raise _unfit(name, _TRANSIENT)
    if "prefetch count is not set" in await _refusal_to_read_as_stream(connection, name):
        raise _unfit(name, _STREAM)
    if (await _quorum_arguments(connection, name)).get(_DELIVERY_LIMIT) == 0:
        raise _unfit(name, _NO_REDELIVERY)


async def _quorum_arguments(connection: AbstractConnection, name: str) -> dict[str, Any]:
    """The arguments that a quorum queue was declared with, as far as the server reveals them.

    A refusal names the first argument that differs, so each request adds the one last named.
    """
    arguments: dict[str, Any] = {"x-queue-type": "quorum"}
    while True:
        refusal = await _refusal_to_declare(connection, name, arguments)
        if not (differing := _DIFFERING_ARGUMENT.search(refusal)):
            return arguments
        if differing[1] in arguments:
            del arguments[differing[1]]
            return arguments
        arguments[differing[1]] = _current_value(refusal)


def _current_value(refusal: str) -> str | int:
    """The server cuts a long refusal short. Then it is 0, a guess that the next request tests."""
    if not (found := _CURRENT_VALUE.search(refusal)):
        return 0
    value, kind = found.groups()
    if kind == "bool":
        return value == "true"
    return int(value) if kind != "longstr" and value.lstrip("-").isdecimal() else value


async def _refusal_to_declare(
    connection: AbstractConnection, name: str, arguments: dict[str, Any]
) -> str:
    channel = await connection.channel(timeout=BROKER_TIMEOUT)
    try:
        await channel.queue_declare(name, durable=True, arguments=arguments, timeout=BROKER_TIMEOUT)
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
    remedy = (
        "a limit of 1 or more" if cause == _NO_REDELIVERY else "a durable classic or quorum queue"
    )
    return SagaError(f"Queue {name!r} would lose events: it {cause}. Use {remedy}.")
