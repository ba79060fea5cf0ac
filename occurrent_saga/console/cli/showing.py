"""The `show` command: one instance, its timeline, and what can be done."""

import os
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated

from typer import Option

from ... import Outcome, Reader
from ...model.text import timer_words
from ..actions import ITEMS_SHOWN, Offer, command_line, offers
from ..formatting import RequestError, counted, relative, stamp, visible
from ..situation import NO_WORKER, Situation, situation_of
from ..suggestions import SharedOptions, shared_options
from ..timeline import (
    Entry,
    lane_notes,
    live_children,
    read_entries,
    status_label,
    status_note,
    timeline_length,
    why_parked,
)
from ..transactions import calls_to_decide, keys_to_check, progress_of, run_of, uncertain_calls
from ..values import inline, masked
from .options import APP, Id, Json, SagaName, StoreAt, open_reader
from .terminal import Part, print_json, print_line, print_lines


def show(
    saga: SagaName,
    id: Id,
    store: StoreAt,
    last: Annotated[
        int | None, Option(min=0, metavar="N", help="Only the last N entries of the timeline.")
    ] = None,
    tracebacks: Annotated[bool, Option("--tracebacks", help="Print them too.")] = False,
    app: Annotated[str | None, APP] = None,
    json: Json = False,
) -> None:
    """Show an instance's timeline, and what can be done.

    With --json, the first line is the instance and each further line an entry. --app is
    only copied into the suggested commands.

    \b
    occurrent-saga show checkout c-17
    occurrent-saga show delivery d-4 --last 5 --tracebacks
    """
    with open_reader(store, saga) as reader:
        situation = situation_of(reader, saga, id)
        instance = situation.instance if situation else None
        total = timeline_length(reader, saga, id, instance)
        if not (instance or total):
            raise RequestError(f"Saga {saga!r} has no instance {id!r}.")
        first = 1 if last is None else total - last + 1
        if json:
            print_json(instance or {"saga": saga, "id": id, "status": None})
            for entry in read_entries(reader, saga, id, first, total):
                print_json(masked(entry.record) | {"commands": entry.commands})
            return
        for entry in read_entries(reader, saga, id, first, total):
            _entry(entry, tracebacks)
        # The summary comes last, where a long timeline cannot push it off the screen.
        if situation is None:
            return print_line(
                f"{saga} {id} has not started, or nothing is left of it but this record."
            )
        summary(reader, situation)
        instance = situation.instance
        if instance.reason or instance.attempts or uncertain_calls(instance):
            in_environment = store == os.environ.get("OCCURRENT_SAGA_STORE")
            _suggest(
                reader, situation, shared_options(reader.store, app, in_environment=in_environment)
            )


def _suggest(reader: Reader, situation: Situation, shared: SharedOptions) -> None:
    instance = situation.instance
    for offer in offers(reader, instance):
        print_line()
        print_line((f"{offer.action.label}: ", "heading"), consequence(offer, situation))
        print_line("  ", command_line(offer.action, instance, offer.item, shared.words))
    for note in shared.notes:
        print_line()
        print_line((note, "quiet"))


def consequence(offer: Offer, situation: Situation) -> str:
    action = offer.action
    if not action.version:
        return action.consequence
    subject = situation.subject_at(action.version)
    return f"{action.consequence} This is about entry #{action.version}{subject and ': '}{subject}."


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
    for line in entry.effects:
        fate: list[Part] = [" — ", (line.fate, line.tone)] if line.fate else []
        print_line(indent, (line.verb, "active"), f" {line.what}", *fate)
    print_line()


def summary(reader: Reader, situation: Situation) -> None:
    """Print how an instance stands. `reader` must be a plain one, which gives JSON data."""
    instance = situation.instance
    now = reader.clock.now()
    status = status_label(instance)
    step = f" in step {instance.step}" if instance.step else ""
    since = f"{step}, at version {instance.version}, changed {relative(instance.changed, now)}"
    print_line(
        (f"{instance.saga} {instance.id}", "heading"), " is ", (status.upper(), status), since
    )
    for label, text in _facts(reader, situation, now):
        print_lines(f"  {label:<8}", text, "bad" if label == "why" and instance.reason else "")


def _facts(reader: Reader, situation: Situation, now: datetime) -> Iterator[tuple[str, str]]:
    instance = situation.instance
    run = run_of(instance)
    note = why_parked(instance) or status_note(instance, situation.failure)
    yield "why", note
    if instance.outcome is Outcome.FAILED and note != situation.failure:
        yield "failed", situation.failure
    if situation.is_cancelling:
        yield "cancel", "pending: it has been cancelled, and has not ended yet"
    if progress := progress_of(run):
        yield "calls", str(progress)
    for name, key in keys_to_check(
        reader, instance, calls_to_decide(reader, instance), ITEMS_SHOWN
    ):
        yield "key", visible(f"{key} for {name}")
    if "entity" in run:
        yield "entity", inline(run["entity"])
        if run["hints"]:
            yield "hints", inline(run["hints"])
    elif instance.state is None:
        yield "state", "none: it was pruned, or had none" if instance.outcome else "none"
    elif not run:
        yield "state", inline(instance.state)
    if instance.run > 1:
        yield "run", str(instance.run)
    if situation.parent:
        yield "parent", visible(str(situation.parent))
    if instance.children:
        yield "spawned", live_children(instance)
    for child in situation.children:
        yield "child", visible(str(child))
    for event, key in instance.subscriptions:
        yield "holds", visible(f"the key {key}, for {event}")
    paused = ", once it is no longer parked" if instance.troubles else ""
    for name, due in instance.timers.items():
        timer = visible(timer_words(name, [instance.step]))
        yield "timer", f"{timer}, due {relative(due, now)} ({stamp(due)}Z){paused}"
    for name, note in lane_notes(instance):
        yield "lane", f"{name}: {note}"
    for command in situation.commands:
        yield "unsent", visible(f"#{command.version} {command.what} — {command.note}")
    if (more := instance.unsent - len(situation.commands)) > 0:
        yield "unsent", f"and {more:,} more"
    if instance.retry_at:
        yield "retry", f"due {relative(instance.retry_at, now)}"
    if instance.waiting:
        yield "waiting", counted(instance.waiting, "input")
    for input in situation.inputs:
        yield "input", visible(f"#{input.version} {input.what}")
    for note in situation.notes:
        yield "events", note
    if situation.lacks_worker:
        yield "workers", NO_WORKER
