"""What the overview and the list show. A list is read a page at a time."""

from base64 import b64encode
from collections.abc import Mapping
from hashlib import sha256
from typing import Annotated, Any, TypeAlias

from markupsafe import Markup
from msgspec import DecodeError, Meta, json

from ... import Reader
from ...model.text import is_storable
from ...operations.editions import outlines
from ...stores.patience import impatiently
from ..attention import delays, error_groups, workers_note
from ..counts import INSTANCE_COUNTS, count_sagas, format_note
from ..formatting import RequestError, duration
from ..lines import lines_of
from ..listing import Condition, Filters, Listing, Position
from ..queues import backlogs

PAGE_SIZE = 50
DELAYS_SHOWN = 6

# After Back, Chromium shows a page from its memory, with the choices that were made to leave it.
# Only a script can undo those. This is the window's only one, and the policy allows no other.
_RESET_FILTERS = "if (event.persisted) for (const form of document.forms) form.reset()"
_RESET_HASH = b64encode(sha256(_RESET_FILTERS.encode()).digest()).decode()
SCRIPT_POLICY = f"script-src 'unsafe-hashes' 'sha256-{_RESET_HASH}'"

LABELS = {
    Condition.ATTENTION: "Needs attention",
    Condition.UNKNOWN: "Unknown",
    Condition.PARKED: "Parked",
    Condition.RETRYING: "Retrying",
    Condition.OVERDUE: "Timer overdue",
    Condition.BACKLOG: "Work to send",
    Condition.ACTIVE: "Active",
    Condition.COMPLETED: "Ended in any way",
    Condition.SUCCEEDED: "Succeeded",
    Condition.FAILED: "Failed",
    Condition.CANCELLED: "Cancelled",
    Condition.HELD: "Held events",
    Condition.UNAPPLIED: "Unapplied events",
}
_COUNTED = {
    condition.value: label
    for condition, label in LABELS.items()
    if condition in INSTANCE_COUNTS and condition is not Condition.COMPLETED
}
_FIELDS = "id", "saga", "show", "step", "stalled", "error"
_Number: TypeAlias = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


@impatiently()
def overview(reader: Reader) -> dict[str, Any]:
    sagas = count_sagas(reader)
    workers = reader.live_workers()
    ready = backlogs(reader)
    late = delays(reader, sagas, ready, workers)
    return {
        "kinds": _COUNTED,
        "format_note": format_note(reader),
        "sagas": sagas,
        "totals": {name: sum(saga.instances[name] for saga in sagas) for name in _COUNTED},
        "with_events": [saga for saga in sagas if any(saga.events.values())],
        "errors": error_groups(reader),
        "delays": late[:DELAYS_SHOWN],
        "more_delays": len(late[DELAYS_SHOWN:]),
        "backlogs": ready,
        "workers": workers_note(workers),
    }


@impatiently()
def instances(reader: Reader, query: Mapping[str, str]) -> dict[str, Any]:
    fields = {name: query.get(name, "") for name in _FIELDS}
    saga, step = fields["saga"], fields["step"]
    known = outlines(reader.store).values()
    steps = [it.name for outline in known if saga in ("", outline.name) for it in outline.steps]
    context = {
        "filters": fields,
        "format_note": format_note(reader),
        "choices": {
            "saga": {name: name for name in sorted({saga, *(it.name for it in known)}) if name},
            "show": {condition.value: label for condition, label in LABELS.items()},
            "step": {name: name for name in (*steps, step) if name},
        },
        "on_page_show": _RESET_FILTERS,
    }
    try:
        filters = _filters(fields)
    except RequestError as error:
        return context | {"mistake": str(error)}
    return context | _page(reader, Listing(reader, filters), query)


def _filters(fields: Mapping[str, str]) -> Filters:
    show = fields["show"]
    if show and show not in LABELS:
        raise RequestError(f"There is no filter {show!r}. There are {', '.join(LABELS)}.")
    return Filters(
        conditions=frozenset([Condition(show)] if show else []),
        saga=fields["saga"] or None,
        step=fields["step"] or None,
        search=fields["id"] if fields["id"].strip(" ") else "",
        stalled_for=duration(fields["stalled"]) if fields["stalled"].strip() else None,
        trouble=fields["error"] or None,
    )


def _page(reader: Reader, listing: Listing, query: Mapping[str, str]) -> dict[str, Any]:
    """One page of a list. It is found by position, so no row is missed as others come and go."""
    after = _position(query["after"]) if "after" in query else None
    if "before" in query:
        earlier = listing.page(PAGE_SIZE + 1, _position(query["before"]), backwards=True)
        after = earlier[-1][0] if len(earlier) > PAGE_SIZE else None
    found = listing.page(PAGE_SIZE + 1, after)
    shown = found[:PAGE_SIZE]
    has_next = len(found) > PAGE_SIZE
    first = shown[0][0] if shown else after
    return {
        "listing": listing,
        "lines": list(lines_of(reader, (row for _, row in shown))),
        "total": listing.total() if after or has_next else None,
        "previous": json.encode(first).decode() if after else None,
        "next": json.encode(shown[-1][0]).decode() if has_next else None,
    }


def _position(text: str) -> Position:
    try:
        position: Position = json.decode(text, type=tuple[_Number, _Number, str, str])
        if all(map(is_storable, position[2:])):
            return position
    except DecodeError:
        pass
    raise RequestError("This address names no page of a list. Start from the first.")


def verbatim(text: str) -> Markup:
    """For a form's value, which must come back as it was. Other text is shown with escapes."""
    return Markup().join(char if char.isprintable() else Markup(f"&#{ord(char)};") for char in text)


def number(text: str, name: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise RequestError(f"{name!r} must be a whole number.")
    return int(text)
