"""Commands that are about a set of definitions: drawing, checking and bringing them into use."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from attrs import asdict
from typer import Argument, Option

from ... import Admin, check_release
from ...model.diagram import diagram as diagram_of
from ..actions import unwrap_answer
from ..formatting import RequestError, counted
from .options import (
    Actor,
    Definitions,
    Json,
    StoreAt,
    Which,
    Yes,
    load,
    load_app,
    newest,
    open_reader,
    open_runner,
)
from .terminal import confirm, print_json, print_line, print_lines, print_note, progress


def diagram(app: Definitions, saga: Which = None) -> None:
    """Print a saga's diagram, as Mermaid.

    \b
    occurrent-saga diagram shop.sagas:checkout > checkout.mmd
    """
    print_lines("", str(diagram_of(newest(app, saga))))


def check(app: Definitions, store: StoreAt, json: Json = False) -> None:
    """Check that definitions can run every live instance.

    Changes nothing. Exits with 1 if any instance would be stranded or must wait for a newer
    release, so it suits CI. Sagas that are not among the definitions are named, and not checked.

    \b
    occurrent-saga check shop.sagas:app --store "$PRODUCTION_URL"
    """
    given = load_app(app)
    with open_reader(store) as reader, progress("Checking"):
        options = {name: given.get(name) for name in ("handlers", "codec", "serves")}
        report = check_release(given["sagas"], reader.store, **options)
    if json:
        print_json({"ok": report.ok, **asdict(report, recurse=False)})
    else:
        print_lines("", str(report))
    raise typer.Exit(0 if report.ok else 1)


def migrate(
    app: Definitions,
    function: Annotated[
        str, Argument(metavar="MODULE:FUNCTION", help="Takes a Snapshot, and gives one.")
    ],
    *,
    saga: Which = None,
    from_version: Annotated[int, Option("--from", min=1, metavar="VERSION")],
    to_version: Annotated[
        int | None, Option("--to", min=1, metavar="VERSION", show_default="the highest")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would happen.")] = False,
    store: StoreAt,
    actor: Actor,
    yes: Yes = False,
) -> None:
    """Move live instances to a newer version.

    The definitions must hold both versions. Exits with 1 if any instance had to stay. Run it again
    to take up the rest.

    \b
    occurrent-saga migrate shop.sagas:app shop.sagas:to_v2 --saga delivery --from 1 --dry-run
    """
    target = newest(app, saga)
    fn = load(function)
    if not callable(fn):
        raise RequestError(f"{function} is not a function.")
    versions = f"from version {from_version} to {to_version or target.version}"
    with open_runner(app, store) as runner:
        confirm(f"Move every live instance of {target.name} {versions}?", yes or dry_run)
        with progress("Migrating", counts=True) as update:
            answer = Admin(runner, actor=actor).migrate(
                target.name,
                fn,
                from_version=from_version,
                to_version=to_version,
                dry_run=dry_run,
                progress=lambda done: update(advance=done),
            )
    report = unwrap_answer(answer)
    for id, why in report.refused.items():
        print_line((f"{id} stays: ", "warn"), why)
    print_line(
        f"{'Would move' if dry_run else 'Moved'} {counted(report.migrated, 'instance')} {versions}."
    )
    raise typer.Exit(1 if report.refused else 0)


def import_(
    app: Definitions,
    file: Annotated[Path, Argument(metavar="FILE", help="JSON Lines, or - for standard input.")],
    store: StoreAt,
    json: Json = False,
) -> None:
    """Publish the events of a CloudEvents log.

    Sagas react to them as to any event, so the next worker will SEND THE COMMANDS that follow.
    Events that the store has seen change nothing. Exits with 1 if a line was bad; the good ones
    are stored. Creates the store if there is none.

    \b
    occurrent-saga import shop.sagas:app events.jsonl --store sagas.db
    """
    from ...integrations.cloudevents import import_log

    with (
        nullcontext(sys.stdin.buffer) if str(file) == "-" else file.open("rb") as lines,
        open_runner(app, store, create=True) as runner,
    ):
        size = os.fstat(lines.fileno()).st_size if lines.seekable() else None
        with progress("Importing", size, counts=True) as update:
            report = import_log(
                runner,
                lines,
                progress=lambda done: update(completed=lines.tell() if size else done),
            )
    if json:
        print_json(report)
    else:
        for bad in report.bad_lines:
            print_note(f"Line {bad.number}: {bad.reason}")
        counts = f"{report.duplicates:,} seen before, {counted(len(report.bad_lines), 'bad line')}"
        print_line(f"Stored {counted(report.stored, 'event')}; {counts}.")
    raise typer.Exit(1 if report.bad_lines else 0)
