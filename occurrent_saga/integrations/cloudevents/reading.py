"""From a CloudEvent to an envelope that the runner is sure to accept."""

import json
import re
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NoReturn
from urllib.parse import unquote

from cloudevents.core.base import BaseCloudEvent
from cloudevents.core.exceptions import CloudEventValidationError
from cloudevents.core.v1.event import CloudEvent

from ...codec import MAX_BYTES, Serializer
from ...engine.messages import checked_headers, checked_id
from ...model.errors import UnreadableError
from ...model.inputs import Envelope, Signal, Timeout
from ...model.moments import require_zone
from ...runtime.async_runner import AsyncRunner
from ...runtime.runner import Runner
from .attributes import (
    BARE,
    CAUSATION,
    CORE,
    CORRELATION,
    FORMAT,
    HEADERS,
    NO_SOURCE,
    NOT_HEADERS,
    STORED,
    TRACING,
    VERSION,
)

MAX_MESSAGE = 2 * MAX_BYTES
"""Leaves room for the attributes, and for the escapes and spaces of other programs' JSON."""
STRUCTURED = "application/cloudevents"
BATCHED = "application/cloudevents-batch"

REPLACED = "\N{REPLACEMENT CHARACTER}"
"""What a client puts in a header in place of bytes that are not UTF-8."""

_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"')
_LEAP_SECOND = re.compile(r"(?<=\d\d:\d\d:)60(\.\d+)?")


def from_message(
    runner: Runner | AsyncRunner, body: bytes | str, headers: Mapping[str, str] | None = None
) -> Envelope:
    """The event in an HTTP message, in structured or binary mode. Raises `UnreadableError`.

    An event with no id is refused. In binary mode, a header's value is unquoted and
    percent-decoded, and must then be UTF-8. An event with no `traceparent` or `baggage` of its own
    takes the request's. The rest is as in `from_cloudevent`.
    """
    named = _in_lower_case(headers)
    content_type = named.get("content-type", "").lower()
    if content_type.startswith(BATCHED):
        raise UnreadableError("It is a batch of events. Read it with from_batch.")
    attributes = {
        name.removeprefix("ce-"): value for name, value in named.items() if name.startswith("ce-")
    }
    if content_type.startswith(STRUCTURED) or not attributes:
        event = structured(body)
    else:
        event = checked(decoded(attributes), body or None)
    return from_cloudevent(runner, _traced(event, named))


def from_batch(
    runner: Runner | AsyncRunner, body: bytes | str, headers: Mapping[str, str] | None = None
) -> list[Envelope]:
    """The events in an HTTP message in any mode, for `publish_all`.

    Raises `UnreadableError` if one of them cannot be read.
    """
    named = _in_lower_case(headers)
    if not named.get("content-type", "").lower().startswith(BATCHED):
        return [from_message(runner, body, headers)]
    envelopes = []
    for number, member in enumerate(json_array(body, "The batch"), 1):
        try:
            envelopes.append(from_cloudevent(runner, _traced(structured(member), named)))
        except UnreadableError as error:
            raise UnreadableError(f"Event {number} of the batch: {error}") from None
    return envelopes


def _in_lower_case(headers: Mapping[str, str] | None) -> dict[str, str]:
    return {name.lower(): value for name, value in (headers or {}).items()}


def _traced(event: CloudEvent, headers: Mapping[str, str]) -> CloudEvent:
    """Give an event the request's tracing headers, where it has none of its own."""
    attributes = event.get_attributes()
    in_own_trace = "traceparent" in attributes
    for name in ("baggage",) if in_own_trace else TRACING:
        if name in headers:
            attributes.setdefault(name, headers[name])
    return event


def from_cloudevent(runner: Runner | AsyncRunner, event: BaseCloudEvent) -> Envelope:
    """An envelope for `publish`, with the extensions as headers. Raises `UnreadableError`.

    - `type` is a class's stored name, or one of its former names.
    - `data` or `data_base64` has the fields, which are read as by `Runner.decode`. A `Decimal`
      takes a string or a number, with all its digits. An event with no data has its fields'
      defaults, but is refused if it has a `dataref`.
    - `time` needs a zone. A leap second reads as the microsecond before it.
    - `correlationid` and `causationid` become the envelope's. `subject`, `dataschema` and other
      extensions become headers.
    - Data with no `sagadataversion` is taken as version 1 of its class, and is upcast.

    The SDK's readers make up an id where it is missing, which turns each redelivery into a new
    event. So prefer `from_message` where it fits.
    """
    with _AsUnreadable():
        given = {name: value for name, value in event.get_attributes().items() if value is not None}
        headers = {name: as_text(value) for name, value in given.items() if name not in NOT_HEADERS}
        if HEADERS in given:
            headers |= json_object(given[HEADERS], HEADERS)
        if headers:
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


def event_serializer(runner: Runner | AsyncRunner) -> Serializer:
    """The serializer that knows a runner's event classes."""
    sync = runner if isinstance(runner, Runner) else runner.sync
    return sync.services.repository.registry.events


def _value(runner: Runner | AsyncRunner, event: BaseCloudEvent) -> object:
    data = _fields(event)
    if (version := event.get_extension(VERSION)) is not None:
        data = {**data, "$v": int(version)}
    serializer = event_serializer(runner)
    is_stored = event.get_extension(FORMAT) == STORED
    decode = serializer.decode_stored if is_stored else serializer.decode
    if event.get_type() == BARE:
        (value,) = decode([data.get("$value")])
    else:
        value = decode({**data, "$type": event.get_type()})
    if value is None or isinstance(value, Signal | Timeout):
        raise UnreadableError("It holds no event that can be published.")
    # Check that it can be stored. A refusal in `publish_all` would stop the whole batch.
    serializer.write(value, learn=True, copy=False)
    return value


def _fields(event: BaseCloudEvent) -> dict[str, Any]:
    data = event.get_data()
    if data is not None and data != b"":
        return json_object(data, "Its data")
    if event.get_extension("dataref") is not None:
        raise UnreadableError("It has a dataref and no data. Fetch the data, and put it in.")
    return {}


def structured(body: object) -> CloudEvent:
    """Parse a structured CloudEvent. Unlike the SDK, treat a null attribute as absent."""
    with _AsUnreadable():
        given = {name.lower(): value for name, value in json_object(body, "It").items()}
        data = given.pop("data", None)
        encoded = given.pop("data_base64", None)
        if data is not None and encoded is not None:
            raise UnreadableError("It is not a CloudEvent: it has both data and data_base64.")
        return checked(given, data if encoded is None else b64decode(encoded, validate=True))


def decoded(attributes: Mapping[str, str]) -> dict[str, str]:
    """Undo the quoting and percent-encoding that the HTTP and NATS bindings give attributes."""
    return {name: _decoded_value(name, value) for name, value in attributes.items()}


def _decoded_value(name: str, value: str) -> str:
    value = value.strip(" \t")
    if quoted := _QUOTED.fullmatch(value):
        value = re.sub(r"\\(.)", r"\1", quoted[1])
    # Replacing the bytes that are not UTF-8 would give different events one id.
    if REPLACED not in value:
        with suppress(UnicodeError):
            return unquote(value, errors="strict")
    raise UnreadableError(f"Its {name} is not percent-encoded UTF-8.")


def checked(attributes: Mapping[str, Any], data: Any) -> CloudEvent:
    """Build a CloudEvent with the SDK's validation, but without inventing an id or a time.

    An invented id would turn each redelivery into a new event.
    """
    given = {name: value for name, value in attributes.items() if value is not None}
    if missing := [name for name in ("specversion", "id", "source", "type") if name not in given]:
        raise UnreadableError(f"It is not a CloudEvent: it has no {', '.join(missing)}.")
    with _AsUnreadable():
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
            text = str.upper(time).strip()  # type: ignore[arg-type]
            # A datetime has no leap second, so it becomes the last instant before it.
            if ":60" in text:
                text = _LEAP_SECOND.sub("59.999999", text)
            time = datetime.fromisoformat(text)
        except (TypeError, ValueError):
            example = "2030-01-31T09:30:00Z"
            raise ValueError(f"Its time, {time!r:.60}, is not written as {example} is.") from None
    if time.utcoffset() is None:  # The message takes longer to make than the time to read.
        require_zone(time, f"Its time, {time.isoformat()},")
    return time


def json_object(data: object, what: str) -> dict[str, Any]:
    value = _parsed(data, what, "object")
    if not isinstance(value, dict):
        raise UnreadableError(f"{what} is a JSON {type(value).__name__}, not an object.")
    return value


def json_array(data: object, what: str) -> list[Any]:
    value = _parsed(data, what, "array")
    if not isinstance(value, list):
        raise UnreadableError(f"{what} is a JSON {type(value).__name__}, not an array.")
    return value


def _parsed(data: object, what: str, expected: str) -> object:
    """Text is read as JSON. Anything else has been read already."""
    if not isinstance(data, bytes | str):
        return data
    if len(data) > MAX_MESSAGE:
        raise UnreadableError(f"{what} is longer than the limit of {MAX_MESSAGE:,}.")
    try:
        text = (data.encode() if isinstance(data, str) else data).decode()
        return _DECODER.decode(text.removeprefix("\N{BYTE ORDER MARK}"))
    except UnicodeError:
        raise UnreadableError(f"{what} is not a JSON {expected}: it is not UTF-8 text.") from None
    except (ValueError, ArithmeticError, RecursionError) as error:
        why = str(error).replace(": line 1 column", ": column")  # A file numbers its own lines.
        raise UnreadableError(f"{what} is not a JSON {expected}: {why}.") from None


def _exact(literal: str) -> float | Decimal:
    """Parse a JSON number as a float, or as a Decimal if a float would round it."""
    near = float(literal)
    exact = Decimal(literal)
    return near if Decimal(repr(near)) == exact else exact


def _not_json(literal: str) -> NoReturn:
    raise ValueError(f"{literal} is not a JSON number")


_DECODER = json.JSONDecoder(parse_float=_exact, parse_constant=_not_json)


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, datetime):
        return value.isoformat()
    return json.dumps(value, default=str, separators=(",", ":"))


class _AsUnreadable:
    """Turns the errors that a bad event causes in its block into `UnreadableError`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, CloudEventValidationError):
            problems = (str(cause) for causes in error.errors.values() for cause in causes)
            raise UnreadableError(f"It is not a CloudEvent: {'; '.join(problems)}.") from None
        if isinstance(error, ValueError | TypeError | OverflowError | RecursionError):
            raise UnreadableError(str(error)) from None
