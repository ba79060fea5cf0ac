"""Commands that need only the store, and change nothing."""

import sys
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ... import Reader
from ...stores.values import EARLY, VISIBLE, Row
from ..attention import delays, error_groups, workers_note
from ..counts import EVENT_COUNTS, INSTANCE_COUNTS, SagaCounts, count_sagas, format_note
from ..formatting import RequestError, counted, relative, stamp
from ..lines import Line, lines_of
from ..listing import Condition, Filters, Listing
from ..queues import Backlog, backlogs
from ..sending import describe_limit
from .options import Json, StoreAt, duration_option, open_reader
from .terminal import Part, print_json, print_line, print_note, progress, table

_SCREENFUL = 100
_LINES_PER_WRITE = 100


def list_(
    store: StoreAt,
    search: Annotated[
        str | None,
        Option(metavar="TEXT", help="Any part of an id, in either case, or a subscribed key."),
    ] = None,
    saga: Annotated[str | None, Option(help="Only this saga's.")] = None,
    status: Annotated[
        Condition | None,
        Option(case_sensitive=False, metavar="NAME", help=f"One of {', '.join(Condition)}."),
    ] = None,
    step: Annotated[str | None, Option(help="Only those in this step.")] = None,
    id: Annotated[str | None, Option(metavar="PREFIX", help="Only ids that begin so.")] = None,
    stalled_for: Annotated[
        timedelta | None, duration_option("Only those with no progress for this long, such as 2h.")
    ] = None,
    attention: Annotated[
        bool, Option("--attention", help="Only those unknown, parked, or with a failing command.")
    ] = False,
    overdue: Annotated[bool, Option("--overdue", help="Only those with a late timer.")] = False,
    limit: Annotated[
        int | None, Option(min=1, show_default=f"{_SCREENFUL} on a terminal, else all")
    ] = None,
    json: Json = False,
) -> None:
    """List instances, or search for them.

    Exact matches come first. With --attention or --stalled-for, so do those that have been stuck
    the longest. Others are in order of saga and id.

    \b
    occurrent-saga list --attention
    occurrent-saga list --search 1001
    occurrent-saga list --saga delivery --step packing --stalled-for 2d --json
    """
    conditions = status, attention and Condition.ATTENTION, overdue and Condition.OVERDUE
    filters = Filters(
        conditions=frozenset(it for it in conditions if it),
        saga=saga,
        step=step,
        id_prefix=id,
        search=search or "",
        stalled_for=stalled_for,
    )
    if limit is None and sys.stdout.isatty() and not json:
        limit = _SCREENFUL
    with open_reader(store, saga, step) as reader:
        listing = Listing(reader, filters)
        rows = iter(listing)
        shown = islice(rows, limit and min(limit, sys.maxsize))
        if json:
            found = (_as_data(reader, row) for row in shown)
            while some := list(islice(found, _LINES_PER_WRITE)):
                print_json(*some)
        else:
            now = reader.clock.now()
            lines = (_cells(line, now) for line in lines_of(reader, shown))
            table(["saga", "id", "status", "step", "progress", "why"], lines)
            sys.stdout.flush()
            if next(rows, None):
                print_note(
                    f"These are the first {limit:,} of {listing.total()}. "
                    "For more, give a higher --limit."
                )
            if id and not listing.page(1):
                print_note(
                    "--id is only a prefix. --search finds any part of an id, in either case."
                )
            if Condition.ATTENTION in filters.conditions:
                for note in _attention_notes(reader, count_sagas(reader), saga, least=2):
                    print_note(note)
        for note in filter(None, [listing.note, format_note(reader)]):
            print_note(note)


def _as_data(reader: Reader, row: Row) -> object:
    if row.status in VISIBLE:
        return reader.instance_in(row)
    id = row.id if row.status == EARLY else None
    return {"saga": row.saga, "id": id, "status": None, "held": row.held}


def _cells(line: Line, now: datetime) -> list[Part]:
    parent = [f"Child of {' '.join(line.parent)}."] if line.parent else []
    why = " · ".join([*line.why, *parent])
    status = line.status, line.status
    return [
        line.saga,
        line.id or "-",
        status,
        line.step or "-",
        relative(line.progressed, now),
        why,
    ]


def _attention_notes(
    reader: Reader, sagas: list[SagaCounts], only: str | None = None, least: int = 1
) -> Iterator[str]:
    """The groups of `least` or more like errors, the work that is late, and the workers."""
    errors = error_groups(reader, only)
    for group in errors.shown:
        if group.count >= least:
            line = group.oldest
            yield f"{group.size}: {line.saga} {line.id}, {line.status}. {' '.join(line.why[:1])}"
    if errors.others:
        yield f"Other errors hold up {counted(errors.others, 'more instance')}."
    workers = reader.live_workers()
    for delay in delays(reader, sagas, backlogs(reader), workers):
        if only in (None, delay.saga):
            yield f"Warning: {delay.text}"
    yield workers_note(workers)


def stats(store: StoreAt, json: Json = False) -> None:
    """Count instances and events, and sum up what needs attention.

    "overdue" counts instances with a timer past its time, and "backlog" those with work to send.
    Each completed one has "succeeded", "failed" or been "cancelled". Events are "waiting" for a
    worker that has the saga, "held" until their instance starts or subscribes, or "unapplied"
    because they belong before its start, or came after its end and found no on_late.

    \b
    occurrent-saga stats --json | jq 'select(.parked > 0)'
    """
    with open_reader(store) as reader:
        sagas = count_sagas(reader)
        workers = reader.live_workers()
        due = backlogs(reader)
        if note := format_note(reader):
            print_note(note)
        if json:
            for saga in sagas:
                calls = [_backlog_data(it) for it in due if it.saga == saga.name]
                more = {"steps": saga.steps, "due": calls, "workers": workers}
                print_json({"saga": saga.name, **saga.instances, **saga.events, **more})
            return
        _print_counts(sagas)
        if due:
            now = reader.clock.now()
            table(["calls of", "call", "due", "oldest", "limit"], (_due(it, now) for it in due))
            print_line()
        for note in _attention_notes(reader, sagas):
            print_line(note)


def _print_counts(sagas: list[SagaCounts]) -> None:
    rows: list[list[Part]] = []
    for saga in sagas:
        rows.append([saga.label, "(all)", *map(str, saga.instances.values())])
        for step, counts in saga.steps.items():
            rows.append([saga.name, step, *(str(counts.get(it, "-")) for it in INSTANCE_COUNTS)])
    table(["saga", "step", *INSTANCE_COUNTS], rows)
    print_line()
    event_rows = ([saga.label, *map(str, saga.events.values())] for saga in sagas)
    table(["events for", *EVENT_COUNTS], event_rows)
    print_line()


def _due(backlog: Backlog, now: datetime) -> list[Part]:
    limits = "; ".join(describe_limit(limit) for limit in backlog.limits) or "-"
    return [backlog.saga, backlog.name, str(backlog.count), relative(backlog.since, now), limits]


def _backlog_data(backlog: Backlog) -> dict[str, object]:
    limits = [describe_limit(limit) for limit in backlog.limits]
    return {"call": backlog.name, "count": backlog.count, "since": backlog.since, "limits": limits}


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

    It is whole: fields marked repr=False are NOT masked.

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
                file.unlink(missing_ok=True)  # Half a log would pass for a whole one.
            raise
    if file:
        print_line(f"Wrote {counted(count, 'event')} to {file}.")
