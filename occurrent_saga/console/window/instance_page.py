"""What an instance's page shows. Its timeline is read a page at a time."""

from collections.abc import Mapping
from typing import Any

from msgspec import json
from starlette.exceptions import HTTPException

from ... import Reader, Record, Spawn
from ...model.diagram import notes
from ...operations.editions import outlines
from ..actions import ITEMS_SHOWN, command_line, offers
from ..formatting import RequestError
from ..timeline import lane_notes, read_entries, read_records, timeline_length
from ..transactions import progress_of, run_of, uncertain_calls
from .pages import PAGE_SIZE, number
from .picture import draw
from .route import route

PATH_ENTRIES = 1000
PATH_BYTES = 4 * 2**20


def instance(reader: Reader, query: Mapping[str, str]) -> dict[str, Any]:
    saga, id = key(query)
    found = reader.instance(saga, id)
    total = timeline_length(reader, saga, id, found)
    if not (found or total):
        raise HTTPException(404, f"Saga {saga!r} has no instance {id!r}.")
    last = min(total, number(query["to"], "to") or 1) if "to" in query else total
    first = max(1, last - PAGE_SIZE + 1)
    context: dict[str, Any] = {
        "saga": saga,
        "id": id,
        "instance": found,
        "entries": list(read_entries(reader, saga, id, first, last)),
        "paging": {"first": first, "last": last, "total": total, "size": PAGE_SIZE},
        "acted": "after" in query,
    }
    if found:
        # Each entry holds a whole state, so read fewer entries of a large one. A transaction is
        # exempt: few of its entries have a whole state, and its picture needs them all.
        size = 1 if run_of(found) else len(json.encode(found.state))
        depth = max(PAGE_SIZE, min(PATH_ENTRIES, PATH_BYTES // size))
        recent = list(read_records(reader, saga, id, total - depth + 1, total))
        outline = outlines(reader.store).get((saga, found.saga_version))
        failures = (record.trouble for record in reversed(recent) if record.kind == "failed")
        context |= {
            "outline": outline,
            "picture": draw(*route(found, outline, recent)),
            "path_limit": depth if total > depth else None,
            "offers": offers(reader, found),
            "command_line": command_line,
            "uncertain": uncertain_calls(found),
            "items_shown": ITEMS_SHOWN,
            "progress": progress_of(found.state),
            "children": _children(recent),
            "notes": notes(outline) if outline else [],
            "run": run_of(found),
            "lanes": lane_notes(found),
            "failure": next(failures, None) if found.attempts else None,
        }
    return context


def _children(records: list[Record]) -> list[tuple[str, str]]:
    """The latest children whose ids these entries give: as they are spawned, or when they end."""
    found = []
    for record in records:
        match record.input:
            case {"$type": "saga.ChildEnded", "$value": child}:
                found.append((child["saga"], child["saga_id"]))
        found += [(it.saga, it.id) for it in record.effects if isinstance(it, Spawn)]
    return [(saga, id) for saga, id in dict.fromkeys(found) if id][-PAGE_SIZE:]


def key(query: Mapping[str, str]) -> tuple[str, str]:
    if not (query.get("saga") and query.get("id")):
        raise RequestError("The address must name a saga and an id.")
    return query["saga"], query["id"]
