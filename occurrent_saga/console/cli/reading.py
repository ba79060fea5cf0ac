"""Commands that need only the store, and change nothing."""

import sys
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ... import Instance, Status
from ..actions import needing_attention
from ..counts import EVENT_COUNTS, INSTANCE_COUNTS, count_sagas
from ..formatting import RequestError, clipped, counted, relative, stamp
from ..timeline import (
    status_label,
    status_note,
)
from .options import Json, StoreAt, duration_option, open_reader
from .terminal import Part, print_json, print_line, print_note, progress, table

_SCREENFUL = 100


def list_(
    store: StoreAt,
    saga: Annotated[str | None, Option(help="Only this saga's.")] = None,
    status: Annotated[
        Status | None, Option(case_sensitive=False, help="Only these. An unknown run is parked.")
    ] = None,
    step: Annotated[str | None, Option(help="Only those in this step.")] = None,
    id: Annotated[str | None, Option(metavar="PREFIX", help="Only ids that begin so.")] = None,
    stalled_for: Annotated[
        timedelta | None, duration_option("Only those unchanged for this long, such as 2h.")
    ] = None,
    attention: Annotated[
        bool, Option("--attention", help="Only those parked, or with a command that is failing.")
    ] = False,
    overdue: Annotated[bool, Option("--overdue", help="Only those with a late timer.")] = False,
    limit: Annotated[
        int | None, Option(min=1, show_default=f"{_SCREENFUL} on a terminal, else all")
    ] = None,
    json: Json = False,
) -> None:
    """List instances, in order of saga and id.

    \b
    occurrent-saga list --attention
    occurrent-saga list --saga delivery --step packing --stalled-for 2d --json
    """
    filters = dict[str, Any](step=step, id_prefix=id, stalled_for=stalled_for, overdue=overdue)
    cut = limit is None and sys.stdout.isatty() and not json
    with open_reader(store, saga, step) as reader:
        found = reader.instances(saga, status=status, **filters)
        if attention:
            troubled = needing_attention(reader, saga, **filters)
            found = (it for it in troubled if status in (None, it.status))
        shown = islice(found, _SCREENFUL if cut else limit)
        now = reader.clock.now()
        if json:
            for instance in shown:
                print_json(instance)
            return
        table(["saga", "id", "status", "step", "changed", "why"], (_row(it, now) for it in shown))
        if cut and next(found, None):
            print_note(f"These are the first {_SCREENFUL}. For more, add --limit or use a pipe.")


def _row(instance: Instance, now: datetime) -> list[Part]:
    status = status_label(instance)
    changed = relative(instance.changed, now)
    why = clipped(status_note(instance), 120)
    return [instance.saga, instance.id, (status, status), instance.step or "-", changed, why]


def stats(store: StoreAt, json: Json = False) -> None:
    """Count instances by saga, status and step, and events not yet applied.

    "overdue" counts instances with a timer past its time, and "backlog" those with work to send.
    Events are "waiting" for a worker that has the saga, "held" until their instance starts or
    subscribes, or "unapplied" because they belong before its start, or came after its end and found
    no on_late.

    \b
    occurrent-saga stats --json | jq 'select(.parked > 0)'
    """
    with open_reader(store) as reader:
        sagas = count_sagas(reader)
    if json:
        for saga in sagas:
            print_json({"saga": saga.name, **saga.instances, **saga.events, "steps": saga.steps})
        return
    rows: list[list[Part]] = []
    for saga in sagas:
        rows.append([saga.label, "(all)", *map(str, saga.instances.values())])
        for step, counts in saga.steps.items():
            rows.append([saga.name, step, *(str(counts.get(it, "-")) for it in INSTANCE_COUNTS)])
    table(["saga", "step", *INSTANCE_COUNTS], rows)
    print_line()
    event_rows = ([saga.label, *map(str, saga.events.values())] for saga in sagas)
    table(["events for", *EVENT_COUNTS], event_rows)


def erasures(store: StoreAt, json: Json = False) -> None:
    """List who has erased an instance, and when. The records hold no ids.

    \b
    occurrent-saga erasures --json
    """
    with open_reader(store) as reader:
        audits = reader.erasures()
    if json:
        for audit in audits:
            print_json({"at": audit.at, "actor": audit.actor, "detail": audit.detail})
    elif audits:
        rows = ([stamp(audit.at), audit.actor, audit.detail] for audit in audits)
        table(["at (UTC)", "actor", "detail"], rows)
    else:
        print_note("Nothing has been erased.")


def export(
    store: StoreAt,
    name: Annotated[
        str, Argument(metavar="[FILE]", help="A new file, or - for standard output.")
    ] = "-",
) -> None:
    """Write the event log as CloudEvents JSON Lines.

    This is a backup, so it is whole: fields marked repr=False are NOT masked.

    \b
    occurrent-saga export events.jsonl
    occurrent-saga export | gzip > events.jsonl.gz
    """
    from ...integrations.cloudevents import export_log

    file = None if name == "-" else Path(name)
    if file is None and sys.stdout.isatty():
        raise RequestError("The log is not masked or fit for a terminal. Name a file, or pipe it.")
    if file and file.exists():
        raise RequestError(f"{file} exists already. Name a new file.")
    with open_reader(store) as reader, progress("Exporting"):
        try:
            count = export_log(reader, file or sys.stdout.buffer)
        except BaseException:
            if file:
                file.unlink(missing_ok=True)  # Half a log would pass for a backup.
            raise
    if file:
        print_line(f"Wrote {counted(count, 'event')} to {file}.")
