"""The command that runs a saga over a recorded log."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer
from attrs import asdict, evolve
from msgspec.json import decode as decode_json
from typer import Argument, Option

from ... import Envelope, Publish, Reader, Runner, Spawn, SqliteStore, UnreadableError, Withdraw
from ...model.storage import stored_name
from ..formatting import RequestError, counted, stamp
from ..values import inline, name_of
from .options import STORE, Definitions, Json, Which, load_app, newest, open_reader
from .terminal import print_json, print_line, print_note, progress, table

if TYPE_CHECKING:
    from ...testing import Issued


def backtest(
    app: Definitions,
    file: Annotated[
        Path | None, Argument(metavar="[FILE]", help="An exported log. Default: the store's.")
    ] = None,
    *,
    store: Annotated[str | None, STORE] = None,
    saga: Which = None,
    against: Annotated[
        str | None, Option(metavar="MODULE:NAME", help="List the instances where this one differs.")
    ] = None,
    commands: Annotated[bool, Option("--commands", help="Print each command.")] = False,
    json: Json = False,
) -> None:
    """Run a saga over a recorded log, in simulated time.

    Calls no handler and changes nothing. Exits with 1 if an instance would be parked or differ,
    or a line was bad.

    \b
    occurrent-saga backtest shop.sagas:delivery events.jsonl --commands
    occurrent-saga backtest shop.next:delivery --against shop.sagas:delivery --store sagas.db
    """
    from ...testing import backtest

    apps = [app, *filter(None, [against])]
    sagas = [newest(it, saga) for it in apps]
    codec = load_app(app).get("codec")
    sent = Counter[str]()
    untaken = Counter[str]()
    bad_lines = 0
    with ExitStack() as stack:
        runners = [
            stack.enter_context(Runner([definition], dispatch=False, codec=codec))
            for definition in sagas
        ]
        _require_same_classes(
            *({it.__name__: it for it in definition.events} for definition in sagas)
        )

        def shown(issued: "Issued", side: int = 0) -> "Issued":
            return evolve(issued, command=_as_data(runners[side], issued.command))

        def on_command(issued: "Issued") -> None:
            issued = shown(issued)
            sent[name_of(issued.command)] += 1
            if commands:
                print_json(issued) if json else _print_issued("", issued)

        if file:
            store = str(Path(stack.enter_context(TemporaryDirectory()), "log.db"))
            bad_lines = _import(app, file, store)
        if store is None:
            raise RequestError("Name a log: an exported FILE, or --store.")
        events = _decoded(stack.enter_context(open_reader(store)), runners, untaken)
        with nullcontext() if commands else progress("Backtesting"):
            result = backtest(
                sagas[0],
                events,
                against=sagas[1] if against else None,
                on_command=None if against else on_command,
                codec=codec,
            )
    for issued in result.commands:
        on_command(issued)
    for difference in result.differences:
        ours = [shown(one) for one in difference.commands]
        theirs = [shown(one, 1) for one in difference.against]
        if json:
            print_json(evolve(difference, commands=tuple(ours), against=tuple(theirs)))
        else:
            print_line((f"{difference.saga_id} differs", "heading"))
            for sign, side in {"  + ": ours, "  - ": theirs}.items():
                for issued in side:
                    _print_issued(sign, issued)
    counts = {
        "statuses": {status.value: count for status, count in result.statuses.items()},
        "outcomes": result.outcomes,
        "steps": result.steps,
        "commands": sent,
        "rejections": result.rejections,
        "untaken": untaken,
    }
    errors = {id: f"{type(error).__name__}: {error}" for id, error in result.errors.items()}
    if json:
        print_json({"events": result.events, **counts, "errors": errors})
    else:
        for id, error in errors.items():
            print_line((f"{id} would be parked: ", "bad"), error)
        rows = (
            [kind, name, str(n)] for kind, by_name in counts.items() for name, n in by_name.items()
        )
        table(["of", "name", "count"], rows)
        differing = f", with {counted(len(result.differences), 'difference')}" if against else ""
        print_line(f"Read {counted(result.events, 'event')}{differing}.")
    raise typer.Exit(1 if errors or result.differences or bad_lines else 0)


def _as_data(runner: Runner, command: object) -> Any:
    """A command, or an effect that a comparison covers, as JSON data."""
    registry = runner.services.repository.registry
    match command:
        case Publish(event):
            value = event.event if isinstance(event, Envelope) else event
            body, _ = registry.events.write(value, learn=True)
            return {"$type": "saga.Publish", "event": decode_json(body)}
        case Spawn(saga, start):
            start = registry.child_values.write(saga, start)
            if isinstance(start, dict):
                start.pop("$class", None)
            return {**asdict(command, recurse=False), "$type": "saga.Spawn", "start": start}
        case Withdraw(what):
            named = " | ".join(map(stored_name, command.classes or ()))
            return {"$type": "saga.Withdraw", "what": named or runner.encode(what)}
    return runner.encode(command)


def _require_same_classes(ours: dict[str, type], theirs: dict[str, type] | None = None) -> None:
    for name, cls in (theirs or {}).items():
        if ours.get(name, cls) is not cls:
            raise RequestError(f"Each definition has its own class {name}. They must share one.")


def _import(app: str, file: Path, store: str) -> int:
    """Import a log file into a scratch store, and give the number of bad lines.

    That way a backtest reads the file, and drops duplicates, exactly as `import` does. No saga
    reacts there, as what it published would join the log.
    """
    from ...integrations.cloudevents import import_log

    given = load_app(app)
    sagas = [
        evolve(saga, routing=evolve(saga.routing, filters=(lambda *_: False,)))
        for saga in given["sagas"]
    ]
    with (
        closing(SqliteStore(store)) as scratch,
        Runner(sagas, store=scratch, dispatch=False, codec=given.get("codec")) as runner,
        progress("Reading"),
    ):
        bad_lines = import_log(runner, file).bad_lines
    for bad in bad_lines:
        print_note(f"Line {bad.number}: {bad.reason}")
    return len(bad_lines)


def _decoded(reader: Reader, runners: list[Runner], untaken: Counter[str]) -> Iterator[Envelope]:
    """The log's events as objects. One of an unknown class stays data, and only moves the clock."""

    def decode(data: Any) -> Any:
        name = data.get("$type", "") if isinstance(data, dict) else ""
        for runner in runners if name else ():
            try:
                return runner.services.repository.registry.events.decode_stored(data)
            except UnreadableError:
                if name in runner.sagas[0].outline.events:
                    raise
        untaken[name] += 1
        return data

    return (evolve(envelope, event=decode(envelope.event)) for envelope in reader.events())


def _print_issued(lead: str, issued: "Issued") -> None:
    print_line(
        lead, (f"{stamp(issued.time)}Z", "quiet"), f"  {issued.saga_id}  {inline(issued.command)}"
    )
