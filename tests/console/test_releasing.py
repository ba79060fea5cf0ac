import os
import signal
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest

from examples import showcase
from examples.showcase import Delivered, Notify, OrderPaid, Packed
from occurrent_saga import END, NEXT, Runner, SqliteStore, flow, on, timeout
from occurrent_saga.model.diagram import diagram

HERE = "tests.console.test_releasing"


def delivery(version, last_step):
    return (
        flow("delivery", version=version, events=showcase.Scanned | showcase.Returned)
        .correlate_all(lambda e: e.id)
        .starts_on(OrderPaid, lambda e: [showcase.Pack(e.id)])
        .step("packing", on(Packed, then=NEXT), timeout(after=timedelta(days=2), then=END))
        .step(last_step, on(Delivered, then=END), timeout(after=timedelta(days=7), then=END))
        .build()
    )


renamed = delivery(1, "on-its-way")
versions = [showcase.delivery, delivery(2, "on-its-way")]
both = showcase.app | {"sagas": versions}
unhandled = {"sagas": showcase.thanks, "handlers": {}}
misspelled = {"sagas": showcase.thanks, "handler": {}}
unbuilt = flow("delivery")


def rename(snapshot):
    return snapshot.rename_step("in-transit", "on-its-way")


def test_diagram_prints_mermaid_of_a_saga_in_the_current_folder(cli):
    Path("local_sagas.py").write_text("from examples.showcase import delivery\n")
    expected = f"{diagram(showcase.delivery)}\n"
    assert cli("diagram local_sagas:delivery").out == expected
    assert cli("diagram examples.showcase:app --saga delivery").out == expected


def test_check_exits_with_1_for_a_release_that_would_strand_instances(cli):
    assert cli("check")[:2] == (0, "All 30 live instances can go on with these definitions.\n")
    refused = cli(f"check {HERE}:renamed")
    assert refused.status == 1 and "step 'in-transit', which is gone" in refused.out
    (report,) = cli(f"check {HERE}:renamed --json").objects
    assert (report["ok"], report["findings"][0]["count"]) == (False, 16)


def test_check_fails_a_release_that_must_leave_instances_to_a_newer_one(cli, db):
    with Runner(**both, store=SqliteStore(db)) as runner:
        runner.publish(OrderPaid("d-newer", 1))
    outcome = cli("check")
    assert outcome.status == 1 and "must wait for a newer release" in outcome.out


def test_check_names_the_sagas_that_it_was_not_given(cli):
    outcome = cli("check examples.showcase:delivery")
    assert outcome.status == 0 and "'dunning' has live instances, and is not defined" in outcome.out
    (report,) = cli("check examples.showcase:delivery --json").objects
    assert (report["ok"], report["unchecked"]) == (True, ["checkout", "dunning"])


def test_a_module_that_exits_as_it_loads_does_not_pass_the_check(cli):
    Path("script.py").write_text("raise SystemExit(0)\n")
    assert "Cannot load script:app: SystemExit" in cli("check script:app").error


@pytest.mark.parametrize(
    ("name", "message"),
    [("unhandled", "has no handler"), ("misspelled", "has 'handler'"), ("unbuilt", ".build()")],
)
def test_wrong_definitions_are_named_and_create_no_store(cli, name, message):
    assert message in cli(f"run {HERE}:{name} --store new.db").error
    assert not Path("new.db").exists()


def test_migrate_has_a_dry_run_asks_first_and_reports_what_stays(cli, reader):
    def moved():
        return {it.saga_version for it in reader.instances("delivery", step="on-its-way")}

    command = f"migrate {HERE}:both {HERE}:rename --from 1"
    assert "Would move 25 instances from version 1 to 2" in cli(f"{command} --dry-run").out
    assert cli(command, answer="n\n").status == 1
    assert moved() == set()
    unfit = cli(f"migrate {HERE}:both copy:copy --from 1 --dry-run")
    assert unfit.status == 1 and "d-1050 stays: Version 2 has no step 'in-transit'" in unfit.out
    assert cli(f"{command} --yes")[:2] == (0, "Moved 25 instances from version 1 to 2.\n")
    assert moved() == {2}


def test_an_exported_log_imports_once_and_bad_lines_are_named(cli):
    log = cli("export").out
    count = len(log.splitlines())
    Path("log.jsonl").write_text(f"{log}oops\n", encoding="utf-8-sig", newline="\r\n")
    first = cli("import examples.showcase:app log.jsonl --store new.db")
    assert first.out == f"Stored {count} events; 0 seen before, 1 bad line.\n"
    assert first.error.startswith(f"Line {count + 1}: ")
    (again,) = cli("import examples.showcase:app log.jsonl --store new.db --json").objects
    assert (again["stored"], again["duplicates"]) == (0, count)
    assert cli("export --store new.db").out == log


def test_import_reads_a_pipe(cli, spawn):
    exporting = spawn("export")
    importing = spawn("import examples.showcase:app - --store new.db", stdin=exporting.stdout)
    assert importing.communicate()[0].startswith("Stored") and importing.returncode == 0
    assert cli("export --store new.db").out == cli("export").out


def test_importing_a_file_that_is_not_there_creates_no_store(cli):
    assert "typo.jsonl" in cli("import examples.showcase:app typo.jsonl --store new.db").error
    assert os.listdir() == ["sagas.db"]


def test_backtest_reads_a_store_or_an_exported_log(cli):
    cli("export log.jsonl")
    command = "backtest --saga dunning --commands --json examples.showcase:app"
    *commands, summary = cli(command).objects
    assert sorted(it["saga_id"] for it in commands) == ["i-overdue", "i-overdue", "i-paid"]
    assert summary["commands"] == {"Notify": 3} and summary["outcomes"] == {"InvoicePaid": 2}
    assert summary["untaken"]["OrderPaid"] == 65
    assert cli(f"{command} log.jsonl --store typo.db").objects == [*commands, summary]


def test_backtest_names_what_would_be_parked_or_differ(cli):
    parked = cli("backtest examples.showcase:delivery")
    assert parked.status == 1 and "d-poisoned would be parked: ZeroDivisionError" in parked.out
    same = cli(f"backtest {HERE}:renamed --against {HERE}:versions")
    assert same.status == 0 and "with 0 differences" in same.out
    differing = cli(f"backtest {HERE}:renamed --against examples.showcase:delivery")
    assert differing.status == 1 and "d-1001 differs" in differing.out
    assert 'd-1001  BuyLabels(id="d-1001", kilos_each=4.0)' in differing.out


def slowly(command, context):
    print("called", flush=True)
    input()


slow = {"sagas": [showcase.thanks], "handlers": {Notify: slowly}}


@pytest.mark.parametrize("impatient", [False, True])
def test_run_stores_a_running_handlers_outcome_unless_told_twice_to_stop(spawn, impatient):
    worker = spawn(f"run {HERE}:slow --store new.db", stdin=subprocess.PIPE)
    assert worker.stderr.readline() == "Running thank-you.\n"
    with Runner(**slow, store=SqliteStore("new.db"), dispatch=False) as runner:
        runner.publish(Delivered("d-1"))
        assert worker.stdout.readline() == "called\n"
        worker.terminate()
        assert worker.stderr.readline().startswith("Stopping")
        if impatient:
            worker.terminate()
        else:
            print(file=worker.stdin, flush=True)
        assert worker.wait() == (-signal.SIGTERM if impatient else 0)
        assert len(list(runner.instances(backlog=True))) == impatient
