"""Reading events from an incoming message, whichever broker it came from."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, TypeAlias, TypeVar

from attrs import evolve, frozen
from cloudevents.core.base import BaseCloudEvent

from ...engine.messages import checked_headers
from ...model.inputs import Envelope
from ...model.storage import stored_name
from ...runtime.async_runner import AsyncRunner
from ..cloudevents.attributes import CORRELATION
from ..cloudevents.reading import (
    BATCHED,
    STRUCTURED,
    checked,
    from_cloudevent,
    json_array,
    json_object,
    structured,
)

Types: TypeAlias = Mapping[str, type | None]
V = TypeVar("V")

_PREFIXES = ("ce-", "cloudevents_", "cloudevents:")
"""The prefixes of the headers that hold a binary CloudEvent's attributes."""
_TRANSPORT = (
    "nats-",
    "x-death",
    "x-first-death-",
    "x-last-death-",
    "x-delivery-",
    "x-acquired-count",
    "dead-letter-",
)
_PROPERTIES = frozenset({"content-type", "message_id", "correlation_id", "reply_to", "type"})
_ARRAY = re.compile(rb"\s*\[")


@frozen(kw_only=True)
class Incoming:
    """A message, and what its broker knows of it. A CloudEvent's own attributes come first."""

    raw: Any
    route: str
    body: bytes
    headers: Mapping[str, str]
    attributes: Mapping[str, str]
    """The CloudEvent attributes, if it is a CloudEvent in binary mode."""
    content_type: str | None
    id: str
    time: datetime | None
    type: str | None
    correlation_id: str | None
    problem: str | None
    """Why its headers cannot be read, if they cannot."""


def attributes_in(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name.lower().removeprefix(prefix): value
        for name, value in headers.items()
        for prefix in _PREFIXES
        if name.lower().startswith(prefix)
    }


def read(runner: AsyncRunner, message: Incoming, types: Types) -> tuple[list[Envelope], list[str]]:
    """The events of a message that can be read, and the reason for each that cannot."""
    if message.problem:
        return [], [message.problem]
    try:
        members = _batch(message)
        if members is None:
            return _envelopes(runner, message, _cloudevent(message), types), []
    except Exception as error:
        return [], [str(error)]
    envelopes: list[Envelope] = []
    reasons: list[str] = []
    for number, member in enumerate(members, 1):
        try:
            envelopes += _envelopes(runner, message, structured(member), types)
        except Exception as error:
            reasons.append(f"Event {number} of the batch: {error}")
    return envelopes, reasons


def _batch(message: Incoming) -> list[object] | None:
    """The members of a batch of CloudEvents, or None if the message is not one."""
    if (message.content_type or "").lower().startswith(BATCHED):
        return json_array(message.body, "The batch")
    if not message.attributes and _ARRAY.match(message.body):
        members = json_array(message.body, "Its body")  # Publishers seldom set the content type.
        if any(isinstance(member, dict) and "specversion" in member for member in members):
            return members
    return None


def _cloudevent(message: Incoming) -> BaseCloudEvent:
    if (message.content_type or "").lower().startswith(STRUCTURED):
        return structured(message.body)
    if message.attributes:
        return checked(message.attributes, message.body)
    data = json_object(message.body or {}, "Its body")
    if "specversion" in data:  # Publishers seldom set the content type.
        return structured(data)
    name = message.type or data.get("$type") or message.route
    attributes = {"specversion": "1.0", "id": message.id, "source": message.route, "type": name}
    return checked(attributes, data)


def _envelopes(
    runner: AsyncRunner, message: Incoming, event: BaseCloudEvent, types: Types
) -> list[Envelope]:
    """The event's envelope, or none if `types` says to pass over it."""
    attributes = event.get_attributes()
    if event.get_type() in types:
        if (cls := types[event.get_type()]) is None:
            return []
        attributes["type"] = stored_name(cls)
    attributes.setdefault("time", message.time)
    attributes.setdefault(CORRELATION, message.correlation_id)
    envelope = from_cloudevent(runner, event)
    headers = {**_own(message.headers), **(envelope.headers or {})}
    checked_headers(headers)
    return [evolve(envelope, headers=headers)]


def _own(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers that commands should inherit: all but those about this one delivery."""
    return {
        name: value
        for name, value in headers.items()
        if name.lower() not in _PROPERTIES and not name.lower().startswith(_PREFIXES + _TRANSPORT)
    }


def dead_letter_headers(message: Incoming, reason: str) -> dict[str, str]:
    """The headers that are added to a dead letter."""
    printable = ascii(reason[:500])[1:-1]
    return {"dead-letter-reason": printable[:1000], "dead-letter-route": message.route}


def fitting(
    headers: Mapping[str, V], room: int, size: Callable[[Mapping[str, V]], int]
) -> dict[str, V | str]:
    """Drop the largest headers until the rest fit in `room` bytes.

    The header "dead-letter-omitted" then says how many were dropped.
    """
    sizes = {name: size({name: value}) for name, value in headers.items()}
    kept: dict[str, V | str] = dict(headers)
    total = sum(sizes.values())
    for count, name in enumerate(sorted(sizes, key=sizes.__getitem__, reverse=True), 1):
        if total <= room:
            break
        total -= sizes[name]
        del kept[name]
        kept["dead-letter-omitted"] = str(count)
    return kept
