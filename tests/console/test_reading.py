import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from examples import showcase
from examples.orders import OrderPlaced, PaymentReserved, by_flow
from occurrent_saga import Runner, SqliteStore
from occurrent_saga.console.cli import COMMANDS
from occurrent_saga.console.formatting import RequestError, duration, span
from occurrent_saga.stores.postgres import PostgresStore
from tests.console import hostile

PARKED = ["c-unknown", "c-unrefunded", "d-poisoned", "d-refused"]


@pytest.mark.parametrize(
    ("filters", "ids"),
    [
        ("--saga dunning", ["i-new", "i-open", "i-overdue", "i-paid"]),
        ("--status PARKED", PARKED),
        ("--step charge-card", PARKED[:2]),
        ("--saga dunning --stalled-for 10h", ["i-overdue"]),
        ("--attention", [*PARKED, "d-retrying"]),
        ("--attention --status active", ["d-retrying"]),
        ("--attention --saga checkout", PARKED[:2]),
        ("--overdue", ["i-overdue"]),
        ("--id c-unr", ["c-unrefunded"]),
        ("--limit 2", ["c-2001", "c-2002"]),
    ],
)
def test_list_filters(cli, filters, ids):
    assert [it["id"] for it in cli(f"list --json {filters}").objects] == ids
    assert [line.split()[1] for line in cli(f"list {filters}").out.splitlines()] == ["ID", *ids]


def test_show_says_what_happened_why_it_is_stuck_and_what_to_type(cli, reader):
    out = cli("show checkout c-unknown").out
    key = reader.instance("checkout", "c-unknown").state["key"]
    assert "Step reserve-stock succeeded  reserve-stock → charge-card" in out
    assert 'phase: "in-progress" → "unknown"' in out
    assert "checkout c-unknown is UNKNOWN in step charge-card, at version 5" in out
    assert f"the gateway did not answer within 30 s\n  key     {key}" in out
    assert "occurrent-saga resolve checkout c-unknown no-effect --at-version 5" in out
    assert "Traceback" not in out
    assert "Traceback" in cli("show checkout c-unknown --tracebacks").out


def test_show_as_json_is_the_instance_and_then_its_entries(cli):
    instance, *entries = cli("show dunning i-overdue --json --last 1").objects
    assert (instance["status"], list(instance["timers"])) == ("active", ["reminder"])
    assert [(it["before"]["reminders"], it["state"]["reminders"]) for it in entries] == [(0, 1)]


def test_show_finds_an_event_that_waits_for_its_start(cli):
    out = cli("show delivery d-early").out
    assert "Scanned came before the start" in out and "has not started" in out


def test_stats_counts_by_status_and_step(cli):
    counts = {it["saga"]: it for it in cli("stats --json").objects}
    assert counts["delivery"] == {
        "saga": "delivery",
        "parked": 2,
        "active": 23,
        "completed": 40,
        "succeeded": 39,
        "failed": 0,
        "cancelled": 1,
        "unknown": 0,
        "retrying": 1,
        "overdue": 0,
        "backlog": 1,
        "due": [],
        "workers": 0,
        "waiting": 0,
        "held": 1,
        "unapplied": 0,
        "steps": {"packing": {"parked": 1, "active": 8}, "in-transit": {"parked": 1, "active": 15}},
    }
    assert re.search(r"^dunning +\(all\) +0 +1 +0 +2 +2 +2 +0 +0 +0 +0$", cli("stats").out, re.M)


@pytest.mark.parametrize("command", ["list", "show checkout c-unknown", "stats", "export", "check"])
def test_reading_changes_nothing_and_is_quiet_in_a_pipe(cli, db, command):
    before = db.read_bytes()
    outcome = cli(command)
    assert (outcome.status, outcome.err) == (0, "")
    assert outcome.out and "\x1b" not in outcome.out
    assert db.read_bytes() == before
    assert os.listdir() == ["sagas.db"]


@pytest.mark.parametrize(
    "command",
    [
        *("list", "show a b", "stats", "export out.jsonl", "check", "ui", "retry a b"),
        *("retry a --all", "reconcile a b", "prune --older-than 1d --yes"),
        "backtest examples.showcase:delivery",
        "migrate examples.showcase:delivery copy:copy --from 1 --yes",
    ],
)
def test_a_store_that_is_not_there_is_not_created(cli, command):
    assert "There is no store at" in cli(f"{command} --store typo.db").error
    assert os.listdir() == ["sagas.db"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("list --saga chekout", "no saga 'chekout'. It has 'checkout', 'delivery'"),
        ("list --saga delivery --step charge-card", "no step 'charge-card'. It has 'in-transit'"),
        ("show checkout nobody", "has no instance 'nobody'"),
        ("list --stalled-for 5", "Write it like 90s"),
        ("list --status stuck", "stuck"),
        ("lits", "No such command"),
        ("export sagas.db", "exists already"),
        ("check examples/showcase.py", "is not module:attribute"),
        ("check nowhere:app", "No module named 'nowhere'"),
        ("check examples.showcase:nothing", "has no attribute 'nothing'"),
        ("check examples.showcase:GOOD", "Name a saga, a list of sagas, or a dict"),
        ("diagram examples.showcase:app", "Choose one with --saga"),
    ],
)
def test_a_mistake_gets_one_line(cli, command, message):
    assert message in cli(command).error


@pytest.mark.parametrize(
    "arguments",
    [
        ["--store", "postgresql://ada:hunter2@/shop?host={folder}"],
        ["--store", "postgresql:///shop?host={folder}&password=hunter2"],
        ["--store", "postgresql://ada:%hunter2@/shop?host={folder}"],
        ["--store", "postgresql+psycopg://ada:hunter2@/shop?host={folder}"],
        ["--store", "host={folder} password=hunter2"],
        ["postgresql://ada:hunter2@/shop?host={folder}"],
    ],
)
def test_no_error_quotes_a_database_password(cli, tmp_path, arguments):
    assert "hunter2" not in cli("list", *(it.format(folder=tmp_path) for it in arguments)).error


def test_a_postgres_store_is_read_and_operated_by_its_url(cli, postgres_dsn):
    schema = f"s{uuid4().hex}"
    url = f"{postgres_dsn}{'&' if '?' in postgres_dsn else '?'}schema={schema}"
    for _ in range(2):  # The first try created nothing.
        assert schema in cli("cancel delivery d-1050 --yes --store", url).error
    showcase.fill(PostgresStore(postgres_dsn, schema=schema), datetime.now(UTC))
    # The two stores were filled at different times, which shows in the ages after these tables.
    assert cli("stats --store", url).out.split("\n\n")[:2] == cli("stats").out.split("\n\n")[:2]
    assert cli("retry delivery d-refused --store", url).status == 0
    assert [it["id"] for it in cli("list --status parked --json --store", url).objects] == PARKED[
        :3
    ]


@pytest.mark.parametrize(
    "command",
    [
        ["list"],
        ["list --json"],
        ["show --tracebacks notes", hostile.ID],
        ["show --json notes", hostile.ID],
        ["backtest tests.console.hostile:notes --commands"],
        ["backtest tests.console.hostile:notes --commands --json"],
        ["skip --app tests.console.hostile:notes notes", hostile.ID],
    ],
)
def test_stored_text_stays_text_and_secrets_stay_hidden(cli, command):
    outcome = cli(*command, "--store", hostile.fill("hostile.db"), answer="y\n")
    assert outcome.status == 0
    assert "[red]<script>" in outcome.out and hostile.is_tame(outcome.out + outcome.err)
    assert not re.search("^forged", outcome.out, re.M)


def test_a_dash_exports_to_standard_output(cli):
    assert cli("export -").objects == cli("export").objects != []
    assert os.listdir() == ["sagas.db"]


@pytest.mark.parametrize("before", ["--store list --json", "--json --store=list"])
def test_shared_options_may_come_before_the_command(cli, db, before):
    expected = cli("show --json checkout c-unknown")
    db.rename("list")
    assert cli(f"{before} show -- checkout c-unknown") == expected


def test_a_step_that_no_instance_is_in_gives_an_empty_list(cli):
    assert cli("list --json --step reserve-stock") == (0, "", "")


@pytest.mark.parametrize("address", ["", "dbname=shop", "port=1 host=/nowhere"])
def test_what_is_neither_path_nor_url_does_not_become_a_file(cli, address):
    outcome = cli("import examples.showcase:app", os.devnull, "--store", address)
    assert "a URL that begins with postgresql://" in outcome.error
    assert os.listdir() == ["sagas.db"]


def test_an_export_is_whole(cli):
    assert cli("export log.jsonl --store", hostile.fill("hostile.db")).status == 0
    with open("log.jsonl", encoding="utf-8") as log:
        assert [hostile.SECRET in line for line in log] == [True, True]


def on_a_terminal(spawn, words):
    ours, theirs = pty.openpty()
    process = spawn(words, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with open(ours, "rb", 0) as screen, suppress(OSError):  # How Linux says that it has closed.
        while chunk := screen.read(65536):
            shown += chunk
    process.wait()
    return shown.decode()


def test_a_terminal_gets_colour_a_screenful_and_a_progress_bar(spawn, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    listed = on_a_terminal(spawn, "list")
    assert "\x1b[31munknown" in listed and "These are the first 100" in listed
    assert "Exporting" in on_a_terminal(spawn, "export log.jsonl")
    assert "Name a file, or pipe it" in on_a_terminal(spawn, "export")


def test_a_pipe_that_closes_early_ends_it_quietly(spawn, db):
    with Runner(**showcase.app, store=SqliteStore(db)) as runner:
        runner.publish_all(showcase.OrderPaid(f"many-{n}", 1) for n in range(1000))
    process = spawn("list --json")
    assert process.stdout.readline().startswith("{")
    process.stdout.close()
    assert process.stderr.read() == "" and process.wait(60) == 1


def test_a_limit_may_be_of_any_size(cli):
    assert cli(f"list --json --limit {10**20}").out == cli("list --json").out != ""


def test_every_command_has_help_with_an_example(cli):
    for command in COMMANDS:
        assert f"\n  {command} " in cli("--help").out
        assert f"\n  occurrent-saga {command} " in cli(f"{command} --help").out
    assert cli("list -h") == cli("list --help")


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("library", "command", "extra"),
    [("typer", "list", "cli"), ("jinja2", "ui", "ui"), ("psycopg", "list", "postgres")],
)
def test_a_missing_extra_is_named_in_one_line(library, command, extra, tmp_path):
    done = python(
        f"import sys; sys.modules[{library!r}] = None;"
        f"sys.argv[1:] = [{command!r}, '--store', 'postgresql:///shop?host={tmp_path}'];"
        "from occurrent_saga.console import main; main()"
    )
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1
    assert f"pip install 'occurrent-saga[{extra}]'" in done.stderr


def test_listing_loads_no_other_commands_libraries(db):
    done = python(
        "import sys; from occurrent_saga.console.cli import run; run(['stats']);"
        "print({'starlette', 'psycopg', 'cloudevents', 'hypothesis', 'rich',"
        "'occurrent_saga.console.cli.operating'} & set(sys.modules))"
    )
    assert done.stdout.endswith("\nset()\n")


def test_durations_are_read_as_people_type_them():
    assert duration("1h30m") == duration("90 Minutes") == duration("1.5h") == timedelta(minutes=90)
    assert span(timedelta(days=2, hours=3, minutes=4)) == "2d 3h"
    for text in ("", "5", "-1h", "3 months", "10ms"):
        with pytest.raises(RequestError):
            duration(text)


def test_stats_counts_the_events_of_a_saga_that_has_no_instance(cli):
    with Runner([by_flow], store=SqliteStore("new.db"), dispatch=False) as runner:
        runner.publish(PaymentReserved("early"))
    with Runner([], store=SqliteStore("new.db"), dispatch=False) as publisher:
        publisher.publish_all([OrderPlaced("a", 1), OrderPlaced("b", 1)])
    (counts,) = cli("stats --json --store new.db").objects
    assert [counts[name] for name in ("active", "waiting", "held", "unapplied")] == [0, 2, 1, 0]
    assert re.search(r"^order-fulfillment +2 +1 +0$", cli("stats --store new.db").out, re.M)


def test_a_commands_own_headers_are_named_but_not_shown(cli):
    store = hostile.fill("hostile.db")
    shown = cli("show --json --store", store, "notes", hostile.ID).out
    assert '"headers": {"token": "***"}' in shown and hostile.SECRET not in shown
