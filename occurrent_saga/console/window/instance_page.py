"""What an instance's page shows, and what its forms ask. Its timeline is read a page at a time."""

from collections.abc import Mapping
from typing import Any, cast, get_args

from attrs import frozen
from msgspec import json
from starlette.exceptions import HTTPException

from ... import Instance, Reader, Record, Runner
from ...model.diagram import notes
from ...model.features import ActionName
from ...operations.editions import outlines
from ...stores.patience import impatiently
from ..actions import ITEMS_SHOWN, ActionRequest, Offer, command_line, offers, tried_out
from ..formatting import RequestError
from ..reports import Act, report
from ..situation import NO_WORKER, situation_of
from ..suggestions import shared_options
from ..timeline import lane_notes, read_entries, read_records, timeline_length
from ..transactions import calls_to_decide, keys_to_check, progress_of, run_of
from .pages import PAGE_SIZE, number
from .picture import draw
from .route import route

PATH_ENTRIES = 1000
PATH_BYTES = 4 * 2**20
LARGE_RUN = 1000
"""In entries, items or children, times the number of trials."""
_MOST_RELOADS = 20
"""How often the page reloads by itself after an action, while a worker has work for it."""


@frozen
class Refused:
    request: ActionRequest
    reason: str
    earlier: Act | None
    """What an operator has done since the page was shown."""


@impatiently()
def instance(
    reader: Reader,
    runner: Runner | None,
    app: str | None,
    query: Mapping[str, str],
    refused: Refused | None,
) -> dict[str, Any]:
    saga, id = _key(query)
    situation = situation_of(reader, saga, id)
    found = situation.instance if situation else None
    total = timeline_length(reader, saga, id, found)
    if not (found or total):
        raise HTTPException(404, f"Saga {saga!r} has no instance {id!r}.")
    last = min(total, number(query["to"], "to") or 1) if "to" in query else total
    first = max(1, last - PAGE_SIZE + 1)
    after = number(query["after"], "after") if "after" in query else None
    result = None if after is None else report(reader, saga, id, after, situation)
    reloads = number(query.get("reloads", "0"), "reloads")
    entries = list(read_entries(reader, saga, id, first, last))
    context: dict[str, Any] = {
        "saga": saga,
        "id": id,
        "instance": found,
        "entries": entries,
        "paging": {"first": first, "last": last, "total": total, "size": PAGE_SIZE},
        "refused": refused,
        "report": result,
        "repeated": "repeated" in query,
        "following": bool(result and result.is_under_way and reloads < _MOST_RELOADS),
        "reload": {"after": after, "repeated": "repeated" in query, "reloads": reloads + 1},
    }
    if found:
        calls = calls_to_decide(reader, found)
        asked = query.get("try"), query.get("item")
        if refused:
            asked = refused.request.action, refused.request.item
        is_stuck = found.reason or found.attempts or calls
        context |= _path(reader, found, [it.record for it in entries]) | {
            "offers": _offers(reader, runner, found, asked) if runner or is_stuck else [],
            "asked": asked,
            "command_line": command_line,
            "shared": shared_options(reader.store, app),
            "uncertain": calls,
            "keys": keys_to_check(reader, found, calls, ITEMS_SHOWN),
            "items_shown": ITEMS_SHOWN,
            "progress": progress_of(found.state),
            "situation": situation,
            "no_worker": NO_WORKER,
            "run": run_of(found),
            "lanes": lane_notes(found),
        }
    return context


def _offers(
    reader: Reader, runner: Runner | None, found: Instance, asked: tuple[str | None, str | None]
) -> list[Offer]:
    """Where their trials could take seconds, only the offer that is `asked` for is tried out."""
    untried = offers(reader, found)
    if runner is None:
        return untried
    progress = progress_of(found.state)
    size = max(found.version, found.children, progress.total if progress else 0)
    trials = sum(offer.needs_trial for offer in untried)
    if not (run_of(found) or found.children) or size * trials <= LARGE_RUN:
        return offers(runner, found)
    chosen = next((offer for offer in untried if offer.is_named_by(*asked)), None)
    return [tried_out(runner, found, offer) if offer is chosen else offer for offer in untried]


def _path(reader: Reader, found: Instance, on_page: list[Record]) -> dict[str, Any]:
    total = found.version
    # Each entry holds a whole state, so read fewer entries of a large one. A transaction is
    # exempt: few of its entries have a whole state, and its picture needs them all.
    size = 1 if run_of(found) else len(json.encode(found.state))
    depth = max(PAGE_SIZE, min(PATH_ENTRIES, PATH_BYTES // size))
    recent = on_page
    if len(on_page) < total:
        recent = list(read_records(reader, found.saga, found.id, total - depth + 1, total))
    outline = outlines(reader.store).get((found.saga, found.saga_version))
    failures = (record.trouble for record in reversed(recent) if record.kind == "failed")
    return {
        "outline": outline,
        "picture": draw(*route(found, outline, recent)),
        "path_limit": depth if total > depth else None,
        "notes": notes(outline) if outline else [],
        "failure": next(failures, None) if found.attempts else None,
    }


def action_request(query: Mapping[str, str], form: Mapping[str, object]) -> ActionRequest:
    action, version, etag, entity, item = (
        str(form.get(name, "")) for name in ("action", "version", "etag", "entity", "item")
    )
    if action not in get_args(ActionName):
        raise RequestError(f"There is no action {action!r}.")
    saga, id = _key(query)
    return ActionRequest(
        action=cast(ActionName, action),
        saga=saga,
        id=id,
        version=number(version, "version"),
        etag=etag or None,
        entity=entity,
        item=item or None,
    )


def _key(query: Mapping[str, str]) -> tuple[str, str]:
    if not (query.get("saga") and query.get("id")):
        raise RequestError("The address must name a saga and an id.")
    return query["saga"], query["id"]
