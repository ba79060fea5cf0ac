"""The `show` command: one instance, its timeline, and what can be done."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated

from typer import Option

from ... import Instance
from ..actions import ITEMS_SHOWN, command_line, offers
from ..formatting import RequestError, counted, relative, stamp, visible
from ..timeline import (
    Entry,
    in_plain_words,
    lane_notes,
    read_entries,
    read_records,
    status_label,
    status_note,
    timeline_length,
)
from ..transactions import progress_of, run_of, uncertain_calls
from ..values import inline
from .options import Id, Json, SagaName, StoreAt, open_reader
from .terminal import Part, print_json, print_line, print_lines


def show(
    saga: SagaName,
    id: Id,
    store: StoreAt,
    last: Annotated[
        int | None, Option(min=0, metavar="N", help="Only the last N entries of the timeline.")
    ] = None,
    tracebacks: Annotated[bool, Option("--tracebacks", help="Print them too.")] = False,
    json: Json = False,
) -> None:
    """Show an instance's timeline, and what can be done.

    With --json, the first line is the instance and each further line an entry.

    \b
    occurrent-saga show checkout c-17
    occurrent-saga show delivery d-4 --last 5 --tracebacks
    """
    with open_reader(store, saga) as reader:
        instance = reader.instance(saga, id)
        total = timeline_length(reader, saga, id, instance)
        if not (instance or total):
            raise RequestError(f"Saga {saga!r} has no instance {id!r}.")
        first = 1 if last is None else total - last + 1
        if json:
            print_json(instance or {"saga": saga, "id": id, "status": None})
            for record in read_records(reader, saga, id, first, total):
                print_json(record)
            return
        for entry in read_entries(reader, saga, id, first, total):
            _entry(entry, tracebacks)
        # The summary comes last, where a long timeline cannot push it off the screen.
        if instance is None:
            return print_line(
                f"{saga} {id} has not started, or nothing is left of it but this record."
            )
        summary(instance, reader.clock.now())
        if instance.reason or instance.attempts or uncertain_calls(instance):
            for offer in offers(reader, instance):
                print_line()
                print_line((f"{offer.action.label}: ", "heading"), offer.action.consequence)
                print_line("  ", command_line(offer.action, instance, offer.item))


def _entry(entry: Entry, tracebacks: bool) -> None:
    record = entry.record
    indent = " " * 6
    aside = "".join(f"  {it}" for it in (entry.move, entry.attempt, entry.progress) if it)
    print_line(
        (f"{record.version:>4}  {stamp(record.at)}Z  ", "quiet"), (entry.title, entry.tone), aside
    )
    if entry.input:
        print_line(indent, entry.input)
    if trouble := record.trouble:
        print_lines(f"{indent}! ", (tracebacks and trouble.traceback) or trouble.error, entry.tone)
    for change in entry.changes:
        before: list[Part] = [(change.before, "bad"), " → "] if change.before else []
        print_line(indent, f"{change.path}: ", *before, (change.after or "gone", "good"))
    for verb, what in entry.effects:
        print_line(indent, (verb, "active"), f" {what}")
    print_line()


def summary(instance: Instance, now: datetime) -> None:
    status = status_label(instance)
    step = f" in step {instance.step}" if instance.step else ""
    since = f"{step}, at version {instance.version}, changed {relative(instance.changed, now)}"
    print_line(
        (f"{instance.saga} {instance.id}", "heading"), " is ", (status.upper(), status), since
    )
    for label, text in _facts(instance, now):
        print_lines(f"  {label:<8}", text, "bad" if label == "why" and instance.reason else "")


def _facts(instance: Instance, now: datetime) -> Iterator[tuple[str, str]]:
    run = run_of(instance)
    yield "why", in_plain_words(instance.reason or "", instance) or status_note(instance)
    if progress := progress_of(run):
        yield "calls", str(progress)
    for call in uncertain_calls(instance)[:ITEMS_SHOWN]:
        yield "key", call.key if call.item is None else visible(f"{call.key} for {call.name}")
    if "entity" in run:
        yield "entity", inline(run["entity"])
        if run["hints"]:
            yield "hints", inline(run["hints"])
    elif instance.state is None:
        yield "state", "none: it has not started, keeps none, or was pruned"
    elif not run:
        yield "state", inline(instance.state)
    if instance.run > 1:
        yield "run", str(instance.run)
    if instance.parent:
        yield "parent", visible(" ".join(instance.parent))
    if instance.children:
        yield (
            "spawned",
            f"{instance.children:,} live {'child' if instance.children == 1 else 'children'}",
        )
    for event, key in instance.subscriptions:
        yield "awaits", visible(f"{event} with key {key}")
    for name, due in instance.timers.items():
        yield "timer", f"{visible(name)}, due {relative(due, now)} ({stamp(due)}Z)"
    for name, note in lane_notes(instance):
        yield "lane", f"{name}: {note}"
    if instance.retry_at:
        yield "retry", f"due {relative(instance.retry_at, now)}"
    if instance.waiting:
        yield "waiting", counted(instance.waiting, "input")
