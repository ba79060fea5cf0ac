"""From a CloudEvent to an envelope that the runner is sure to accept."""

import json
from base64 import b64decode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NoReturn

from cloudevents.core.base import BaseCloudEvent
from cloudevents.core.bindings import http
from cloudevents.core.exceptions import CloudEventValidationError
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

from ...model.errors import UnreadableError
from ...model.inputs import Envelope, Signal, Timeout
from ...model.moments import require_zone
from ...runtime.async_runner import AsyncRunner
from ...runtime.messages import checked_headers, checked_id
from ...runtime.runner import Runner
from ...stores.codec import MAX_BYTES
from .attributes import BARE, CAUSATION, CORE, CORRELATION, HEADERS, NO_SOURCE, NOT_HEADERS, VERSION

MAX_MESSAGE = 2 * MAX_BYTES
"""Leaves room for the attributes, and for the escapes and spaces of other programs' JSON."""
STRUCTURED = "application/cloudevents"


def from_message(
    runner: Runner | AsyncRunner, body: bytes | str, headers: Mapping[str, str] | None = None
) -> Envelope:
    """The event in an HTTP message, in structured or binary mode. Raises `UnreadableError`."""
    named = {name.lower(): value for name, value in (headers or {}).items()}
    content_type = named.get("content-type", "").lower()
    if content_type.startswith(STRUCTURED) or not any(it.startswith("ce-") for it in named):
        return from_cloudevent(runner, structured(body))
    return from_cloudevent(runner, binary(body.encode() if isinstance(body, str) else body, named))


def from_cloudevent(runner: Runner | AsyncRunner, event: BaseCloudEvent) -> Envelope:
    """An envelope for `publish`, with the extensions as headers. Raises `UnreadableError`."""
    with _unreadable():
        given = {name: it for name, it in event.get_attributes().items() if it is not None}
        headers = {name: as_text(it) for name, it in given.items() if name not in NOT_HEADERS}
        if HEADERS in given:
            headers |= json_object(given[HEADERS], HEADERS)
        checked_headers(headers)
        ids = {
            name: checked_id(given[name], f"Its {name}")
            for name in ("id", "source", CORRELATION, CAUSATION)
            if given.get(name)
        }
        return Envelope(
            _value(runner, event),
            id=ids["id"],
            source="" if ids["source"] == NO_SOURCE else ids["source"],
            time=given["time"].astimezone(UTC) if "time" in given else None,
            headers=headers,
            correlation_id=ids.get(CORRELATION),
            causation_id=ids.get(CAUSATION),
        )


def _value(runner: Runner | AsyncRunner, event: BaseCloudEvent) -> object:
    data = json_object(event.get_data() or {}, "Its data")
    if (version := event.get_extension(VERSION)) is not None:
        data = {**data, "$v": int(version)}
    if event.get_type() == BARE:
        (value,) = runner.decode("list", {"$value": [data.get("$value")]})
    else:
        value = runner.decode(event.get_type(), data)
    if value is None or isinstance(value, Signal | Timeout):
        raise UnreadableError("It holds no event that can be published.")
    runner.encode(value)  # Refused now, it is one bad event. Refused later, it stops its batch.
    return value


def structured(body: bytes | str) -> CloudEvent:
    """As the SDK reads it, but a null attribute is absent, as the specification has it."""
    with _unreadable():
        given = {name.lower(): it for name, it in json_object(body, "It").items()}
        data, encoded = given.pop("data", None), given.pop("data_base64", None)
        return checked(given, data if encoded is None else b64decode(encoded, validate=True))


def binary(body: bytes, headers: Mapping[str, str]) -> BaseCloudEvent:
    with _unreadable():
        # The body is left for `json_object`, since the SDK hides why JSON does not parse.
        message = http.HTTPMessage(dict(headers), b"")
        return http.from_binary(message, JSONFormat(), lambda given, _: checked(given, body))


def checked(attributes: Mapping[str, Any], data: Any) -> CloudEvent:
    """The SDK's checks, without the id and time that it makes up where they are missing.

    A made-up id would turn each redelivery into a new event.
    """
    given = {name: it for name, it in attributes.items() if it is not None}
    if missing := [it for it in ("specversion", "id", "source", "type") if it not in given]:
        raise UnreadableError(f"It is not a CloudEvent: it has no {', '.join(missing)}.")
    with _unreadable():
        if "time" in given:
            given["time"] = _moment(given["time"])
        event = CloudEvent({name: it for name, it in given.items() if name in CORE}, data)
    # An extension's name is not checked: any text is good for a header's.
    del event.get_attributes()["time"]
    event.get_attributes().update(given)
    return event


def _moment(time: object) -> datetime:
    if not isinstance(time, datetime):
        try:
            time = datetime.fromisoformat(str.upper(time).strip())  # type: ignore[arg-type]
        except (TypeError, ValueError):
            example = "2030-01-31T09:30:00Z"
            raise ValueError(f"Its time, {time!r:.60}, is not written as {example} is.") from None
    return require_zone(time, f"Its time, {time.isoformat()},")


def json_object(data: object, what: str) -> dict[str, Any]:
    if isinstance(data, bytes | str):
        if len(data) > MAX_MESSAGE:
            raise UnreadableError(f"{what} is longer than the limit of {MAX_MESSAGE:,}.")
        try:
            text = (data.encode() if isinstance(data, str) else data).decode("utf-8-sig")
            data = json.loads(text, parse_float=_exact, parse_constant=_not_json)
        except UnicodeError:
            raise UnreadableError(f"{what} is not a JSON object: it is not UTF-8 text.") from None
        except (ValueError, ArithmeticError, RecursionError) as error:
            why = str(error).replace(": line 1 column", ": column")  # A file numbers its own lines.
            raise UnreadableError(f"{what} is not a JSON object: {why}.") from None
    if not isinstance(data, dict):
        raise UnreadableError(f"{what} is a JSON {type(data).__name__}, not an object.")
    return data


def _exact(literal: str) -> float | Decimal:
    """A float, unless that would round an amount on its way to a Decimal field."""
    near, exact = float(literal), Decimal(literal)
    return near if Decimal(repr(near)) == exact else exact


def _not_json(literal: str) -> NoReturn:
    raise ValueError(f"{literal} is not a JSON number")


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, datetime):
        return value.isoformat()
    return json.dumps(value, default=str, separators=(",", ":"))


@contextmanager
def _unreadable() -> Iterator[None]:
    try:
        yield
    except CloudEventValidationError as error:
        problems = (str(it) for each in error.errors.values() for it in each)
        raise UnreadableError(f"It is not a CloudEvent: {'; '.join(problems)}.") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise UnreadableError(str(error)) from None
