"""What is the same in every broker's messages, coming in and going out."""

from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from typing import Any, TypeAlias

from attrs import evolve, frozen
from cloudevents.core.base import BaseCloudEvent

from ...model.handlers import Context
from ...model.inputs import Envelope
from ...model.storage import stored_name
from ...runtime.async_runner import AsyncRunner
from ...runtime.messages import checked_headers
from ..cloudevents.attributes import CORRELATION
from ..cloudevents.reading import STRUCTURED, checked, from_cloudevent, json_object, structured

Types: TypeAlias = Mapping[str, type | None]
Route: TypeAlias = str | Callable[[Any, Context], str]
Sender: TypeAlias = Callable[[Any, Context], Awaitable[object]]

PREFIXES = ("ce-", "cloudevents_", "cloudevents:")
"""Of the headers that hold a binary CloudEvent's attributes, in the bindings that brokers use."""
_TRANSPORT = ("nats-", "x-death", "x-first-death-", "x-last-death-", "x-delivery-", "dead-letter-")
_PROPERTIES = frozenset({"content-type", "message_id", "correlation_id", "reply_to", "type"})


@frozen(kw_only=True)
class Incoming:
    """A message, and what its broker knows of it. A CloudEvent's own attributes come first."""

    raw: Any
    route: str
    body: bytes
    headers: Mapping[str, str]
    attributes: Mapping[str, str]
    """Those of a binary CloudEvent, if it is one."""
    content_type: str | None
    id: str
    time: datetime | None
    type: str | None
    correlation_id: str | None


def attributes_in(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name.lower().removeprefix(prefix): value
        for name, value in headers.items()
        for prefix in PREFIXES
        if name.lower().startswith(prefix)
    }


def envelope_of(runner: AsyncRunner, message: Incoming, types: Types) -> Envelope | None:
    """None if `types` says to pass over it."""
    event = _cloudevent(message)
    attributes = event.get_attributes()
    if event.get_type() in types:
        if (cls := types[event.get_type()]) is None:
            return None
        attributes["type"] = stored_name(cls)
    attributes.setdefault("time", message.time)
    attributes.setdefault(CORRELATION, message.correlation_id)
    envelope = from_cloudevent(runner, event)
    headers = {**_own(message.headers), **(envelope.headers or {})}
    checked_headers(headers)
    return evolve(envelope, headers=headers)


def _cloudevent(message: Incoming) -> BaseCloudEvent:
    if (message.content_type or "").lower().startswith(STRUCTURED):
        return structured(message.body)
    if message.attributes:
        return checked(message.attributes, message.body)
    data = json_object(message.body or {}, "Its body")
    if "specversion" in data:  # Publishers seldom set the content type.
        return structured(message.body)
    name = message.type or data.get("$type") or message.route
    attributes = {"specversion": "1.0", "id": message.id, "source": message.route, "type": name}
    return checked(attributes, data)


def _own(headers: Mapping[str, str]) -> dict[str, str]:
    """Without those that describe this delivery only, as commands inherit the rest."""
    return {
        name: value
        for name, value in headers.items()
        if name.lower() not in _PROPERTIES and not name.lower().startswith(PREFIXES + _TRANSPORT)
    }


def route_of(route: Route, command: object, context: Context) -> str:
    return route(command, context) if callable(route) else context.target or route


def tracing(context: Context) -> dict[str, str]:
    """The headers that instrumented consumers look for outside a CloudEvent."""
    headers = context.headers
    return {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}


def last_words(message: Incoming, reason: str) -> dict[str, str]:
    """The headers that are added to a dead letter."""
    return {"dead-letter-reason": ascii(reason[:500])[1:-1], "dead-letter-route": message.route}
