"""What the overview and the list show. Lists are read a page at a time."""

from collections.abc import Mapping
from typing import Any

from ... import Reader, Status
from ...operations.editions import outlines
from ..actions import needing_attention
from ..counts import INSTANCE_COUNTS, count_sagas
from ..formatting import RequestError, duration
from ..transactions import uncertain_calls

PAGE_SIZE = 50
URGENT_SHOWN = 8
URGENT_SEARCHED = 500

SHOW: dict[str, tuple[str, dict[str, Any]]] = {
    **{status.value: (status.value.capitalize(), {"status": status}) for status in Status},
    "overdue": ("Timer overdue", {"overdue": True}),
    "backlog": ("Work to send", {"backlog": True}),
}


def overview(reader: Reader) -> dict[str, Any]:
    sagas = count_sagas(reader)
    totals = {name: sum(saga.instances[name] for saga in sagas) for name in INSTANCE_COUNTS}
    # A call of unknown outcome may have moved money, so it comes first. Then the longest wait.
    urgent = sorted(
        needing_attention(reader, among=URGENT_SEARCHED),
        key=lambda instance: (
            not uncertain_calls(instance),
            instance.status is not Status.PARKED,
            instance.changed,
        ),
    )
    return {
        "sagas": sagas,
        "totals": totals,
        "urgent": urgent[:URGENT_SHOWN],
        "more": urgent[URGENT_SHOWN:],
    }


def instances(reader: Reader, query: Mapping[str, str]) -> dict[str, Any]:
    filters = {name: query.get(name, "") for name in ("saga", "show", "step", "stalled", "id")}
    saga, show, step, stalled, id = filters.values()
    if show and show not in SHOW:
        raise RequestError(f"There is no filter {show!r}. There are {', '.join(SHOW)}.")
    after = (query.get("after_saga", ""), query["after"]) if "after" in query else None
    found = list(
        reader.instances(
            saga or None,
            step=step or None,
            stalled_for=duration(stalled) if stalled else None,
            id_prefix=id.strip() or None,
            after=after,
            limit=PAGE_SIZE + 1,
            **(SHOW[show][1] if show else {}),
        )
    )
    known = outlines(reader.store).values()
    steps = [step.name for outline in known if saga in ("", outline.name) for step in outline.steps]
    return {
        "filters": filters,
        "choices": {
            "saga": {name: name for name in sorted({saga, *(it.name for it in known)}) if name},
            "show": {name: label for name, (label, _) in SHOW.items()},
            "step": {it: it for it in (*steps, step) if it},
            "stalled": {age: age for age in ("5m", "1h", "1d", "7d", "30d", stalled) if age},
        },
        "found": found[:PAGE_SIZE],
        "has_next": len(found) > PAGE_SIZE,
        "has_previous": after is not None,
    }


def number(text: str, name: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise RequestError(f"{name!r} must be a whole number.")
    return int(text)
