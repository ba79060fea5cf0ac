"""From a command, or a logged event, to a CloudEvent that other programs can read."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from cloudevents.core.v1.event import CloudEvent

from ...codec import Serializer
from ...codec.names import classes_in
from ...model.errors import EncodingError, UnreadableError
from ...model.handlers import Context
from ...model.inputs import Envelope
from ...model.storage import Codec
from .attributes import (
    BARE,
    CAUSATION,
    CORRELATION,
    HEADERS,
    NO_SOURCE,
    NOT_HEADERS,
    NOT_INHERITED,
    TRACING,
    VERSION,
)
from .reading import checked

_EXTENSION = re.compile("[a-z0-9]{1,100}")
"""The valid names of extensions. The AMQP client would truncate a much longer one."""


def to_cloudevent(
    command: object, context: Context, *, source: str | None = None, codec: Codec | None = None
) -> CloudEvent:
    """A command, with its idempotency key as the id. It is the same on every attempt.

    `codec` is needed if the runner has one for the command's fields.

    `source` defaults to `/sagas/<saga name>`. `subject` is the header of that name, or else the
    instance's id. There is no `time`.

    The data is plain JSON, by the class's own rules, as in `Runner.encode`. A field keeps its
    "$type" tags only if it would read back differently without them. `sagadataversion` is the
    class's version, if that is above 1.

    Headers become extensions. Those that cannot, such as `X-Request-Id`, go in `sagaheaders`, as a
    JSON object in a string. These attributes describe one event, so they go out only if
    `Issue(headers=)` gives them: dataschema, dataref, expirytime, recordedtime, sequence,
    sequencetype, sampledrate, authtype, authid, authclaims, severitytext, severitynumber,
    deprecated, deprecationfrom, deprecationsunset and deprecationmigration.
    """
    conversions = codec.conversions if codec else {}
    # Annotations may not name all that a command holds: `Paged` does not name its `Filter`.
    serializer = _serializer(classes_in(command, tuple(conversions)), *conversions.items())
    envelope = Envelope(
        _with_fewest_tags(serializer, command),
        id=context.idempotency_key,
        source=source or f"/sagas/{quote(context.saga, safe='')}",
        headers={"subject": context.saga_id, **_headers(context)},
        correlation_id=context.correlation_id or None,
        causation_id=context.causation_id or None,
    )
    return checked(*parts_of(envelope))


def _headers(context: Context) -> dict[str, str]:
    """The command's own headers, and those of its cause that are true of it as well."""
    own = context.issue.headers or {}
    inherited = {
        name: value for name, value in context.headers.items() if name.lower() not in NOT_INHERITED
    }
    return {
        name.lower() if name.lower() in TRACING else name: value
        for name, value in [*inherited.items(), *own.items()]
    }


def parts_of(envelope: Envelope) -> tuple[dict[str, Any], dict[str, Any]]:
    """The attributes and data for an envelope whose event is stored JSON data."""
    stored = envelope.event
    tagged = isinstance(stored, dict) and "$type" in stored
    data = dict(stored) if tagged else {"$value": stored}
    data.pop("$hide", None)
    attributes = {
        "specversion": "1.0",
        "id": envelope.id,
        "source": envelope.source or NO_SOURCE,
        "type": data.pop("$type", BARE),
        "time": envelope.time,
        "datacontenttype": "application/json",
        CORRELATION: envelope.correlation_id,
        CAUSATION: envelope.causation_id,
        VERSION: data.pop("$v", None),
    }
    if envelope.headers:
        attributes |= _extensions(envelope.headers)
    return {name: value for name, value in attributes.items() if value is not None}, data


def _extensions(headers: Mapping[str, str]) -> dict[str, str]:
    extensions = dict[str, str]()
    others = dict[str, str]()
    for name, value in headers.items():
        # Transports trim values, and the specification forbids control characters.
        safe = value and value.isprintable() and value == value.strip()
        fits = safe and name not in NOT_HEADERS and _EXTENSION.fullmatch(name)
        (extensions if fits else others)[name] = value
    if others:
        extensions[HEADERS] = json.dumps(others, separators=(",", ":"))
    return extensions


@lru_cache(maxsize=1024)
def _serializer(classes: tuple[type, ...], *conversions: Any) -> Serializer:
    return Serializer(classes, Codec(dict(conversions)))


def _with_fewest_tags(serializer: Serializer, command: object) -> Any:
    """A command's JSON data. A field keeps its "$type" tags only if it needs them to read back."""

    def read_back(data: Any) -> Any:
        try:
            return serializer.encode(serializer.decode(data))
        except (UnreadableError, EncodingError):
            # With a field masked or left out, a class may not read its own data, tagged or not.
            return None

    data = _without_unset(serializer.encode(command))
    for name, tagged in list(data.items()) if type(data) is dict else ():
        plain = _untagged(tagged)
        if plain != tagged and read_back({**data, name: plain}) == read_back(data):
            data[name] = plain
    return data


def _without_unset(data: Any) -> Any:
    """Remove the "$unset" keys, as another program may refuse a key that it does not know."""
    if type(data) is list:
        return list(map(_without_unset, data))
    if type(data) is not dict:
        return data
    return {name: _without_unset(value) for name, value in data.items() if name != "$unset"}


def _untagged(data: Any) -> Any:
    if type(data) is list:
        return list(map(_untagged, data))
    if type(data) is not dict:
        return data
    if "$value" in data:
        return _untagged(data["$value"])
    return {
        name: _untagged(value) for name, value in data.items() if name not in ("$type", "$hide")
    }
