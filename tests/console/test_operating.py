import shlex
import sqlite3
import subprocess
from contextlib import closing
from io import StringIO
from pathlib import Path

import pydantic
import pytest
from attrs import evolve
from returns.result import Failure, Success

from examples import showcase
from examples.orders import OrderPlaced, by_flow
from occurrent_saga import (
    Admin,
    Reader,
    Runner,
    SqliteStore,
    Status,
    Succeeded,
    stateless,
    transaction,
)
from occurrent_saga.console.actions import command_line, offers
from tests.console import hostile

reconciling = evolve(
    showcase.checkout,
    supervision=evolve(showcase.checkout.supervision, reconciler=lambda doubt: Succeeded()),
)


def worker(db):
    return Runner(**showcase.app, store=SqliteStore(db))


def test_retry_needs_no_answer_sends_nothing_itself_and_is_audited(cli, reader):
    assert cli("retry delivery d-refused").status == 0
    after = reader.instance("delivery", "d-refused")
    assert (after.status, after.unsent) == (Status.ACTIVE, 1)
    (audit,) = reader.audits("delivery", "d-refused")
    assert (audit.actor, audit.action) == ("night-shift", "retry")


def test_retrying_all_says_what_it_left_in_doubt(cli):
    assert "Still parked" in cli("retry checkout --all --yes").out


def test_the_actor_is_the_login_unless_named(cli, reader, monkeypatch):
    monkeypatch.delenv("OCCURRENT_SAGA_ACTOR")
    monkeypatch.setenv("LOGNAME", "deploy")
    cli("retry delivery d-refused")
    assert reader.audits("delivery", "d-refused")[0].actor == "deploy"


ASKING = [
    "skip delivery d-poisoned",
    "cancel delivery d-1050",
    "resolve checkout c-unknown no-effect --at-version 5",
    "reconcile checkout c-unknown --app tests.console.test_operating:reconciling",
    "retry delivery --all",
    "prune --older-than 1h",
    "erase checkout c-declined",
]


@pytest.mark.parametrize("command", ASKING)
@pytest.mark.parametrize(
    ("flag", "answer", "done"),
    [("", "n\n", False), ("", "", False), ("", "y\n", True), ("--yes", "", True)],
)
def test_what_cannot_be_undone_is_asked_first(cli, reader, command, flag, answer, done):
    before = list(reader.instances())
    outcome = cli(f"{command} {flag}", answer=answer)
    assert (outcome.status == 0, list(reader.instances()) != before) == (done, done)
    assert ("[y/N]" in outcome.err) == (not flag)


def test_an_erasure_is_listed_without_its_id(cli):
    assert "Nothing has been erased." in cli("erasures").err
    assert "It is parked" in cli("erase delivery d-poisoned --yes").error
    assert "Erased 1 instance." in cli("erase checkout c-declined --yes").out
    assert "no such instance" in cli("erase checkout c-declined --yes").error
    listed = cli("erasures").out
    assert "night-shift" in listed and "'checkout'" in listed and "c-declined" not in listed
    (record,) = cli("erasures --json").objects
    assert (record["actor"], record["at"][:2]) == ("night-shift", "20")


def test_a_held_event_is_listed_and_dropped(cli, db):
    with worker(db) as runner:
        runner.publish(showcase.Packed("d-never", 1), id="e-1", source="depot")
    (held,) = (it for it in cli("held delivery --json").objects if it["id"] == "e-1")
    assert (held["source"], held["saga_id"], held["type"]) == ("depot", "d-never", "Packed")
    assert "the start of d-never" in cli("held").out
    assert "Packed(" in cli("held").out.splitlines()[-1]
    assert "either" in cli("drop-held delivery --yes").error
    assert "holds no event" in cli("drop-held delivery e-1 --yes").error
    assert "Dropped 1 event." in cli("drop-held delivery e-1 --source depot --yes").out
    assert "d-never" not in cli("held").out
    assert "'e-1'" in cli("erasures").out


def test_skip_drops_the_poisoned_input_and_applies_the_next(cli, reader):
    assert "Drops input Packed for good" in cli("skip delivery d-poisoned", answer="y\n").err
    assert reader.instance("delivery", "d-poisoned").step == "in-transit"


def test_an_answer_holds_only_for_the_version_that_was_shown(cli, db, reader):
    class Slow(StringIO):
        def readline(self, *_):
            with worker(db) as runner:
                Admin(runner, actor="day-shift").cancel("checkout", "c-unknown").unwrap()
            return "y\n"

    outcome = cli("resolve checkout c-unknown succeeded", answer=Slow())
    assert outcome.status == 1 and "not 5. Look again." in outcome.err
    assert [it.actor for it in reader.audits("checkout", "c-unknown")] == ["day-shift"]


def test_a_resolved_step_can_change_fields_and_keeps_the_masked_ones(cli, db):
    command = "resolve checkout c-unknown succeeded --at-version 5 --yes --entity"
    outcome = cli(command, '{"charge_id": "ch_81"}')
    assert "card=***" in outcome.out and showcase.SILENT not in outcome.out
    with worker(db) as runner:
        runner.run_pending()
        order = runner.result("checkout", "c-unknown", timeout=0).unwrap()
    assert (order.charge_id, order.card) == ("ch_81", showcase.SILENT)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("resolve checkout c-unknown succeeded", "add --at-version"),
        ("resolve checkout c-unknown succeeded --at-version 4", "at version 5, not 4"),
        ("resolve checkout c-unknown succeeded --at-version 5 --entity {", "not JSON"),
        ('resolve checkout c-unknown succeeded --at-version 5 --entity {"id":1}', "no field 'id'"),
        ('resolve checkout c-unknown succeeded --at-version 5 --entity {"country":1}', "country"),
        ("resolve checkout c-unknown succeeded --at-version 5 --entity 5", "not a declared"),
        ("resolve checkout c-unknown no-effect --at-version 5 --entity {}", "Leave out --entity"),
        ("resolve checkout c-unrefunded succeeded --at-version 8 --entity {}", "is an undo"),
        ("retry checkout c-unknown", "must not be repeated blindly"),
        ("skip delivery d-1050", "not parked"),
        ("cancel delivery nobody", "no instance 'nobody'"),
        ("retry delivery", "Give either"),
    ],
)
def test_a_refused_request_changes_nothing(cli, reader, command, message):
    before = list(reader.instances())
    assert message in cli(f"{command} --yes").error
    assert list(reader.instances()) == before


def test_every_command_that_is_suggested_works_as_pasted(cli, db, reader):
    with worker(db) as runner:
        runner.publish(showcase.OrderPaid("--it's $odd", 1))
    suggested = [
        command_line(action, instance)
        for instance in reader.instances()
        if not instance.id[-1].isdigit()
        for action in reader.actions(instance.saga, instance.id)
    ]
    assert len(suggested) > 15
    reader.store.close()
    for number, command in enumerate(suggested):
        copy = Path(f"{number}.db")
        copy.write_bytes(db.read_bytes())
        _, name, *rest = shlex.split(command)
        assert cli(f"{name} --yes --store {copy}", *rest).status == 0, command


def test_a_shell_reads_back_an_id_that_had_to_be_spelled_out(cli):
    shown = cli("show --store", hostile.fill("hostile.db"), "notes", hostile.ID).out
    suggested = next(it for it in shown.splitlines() if it.startswith("  occurrent-saga retry"))
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {suggested}"])
    assert words.decode().split("\0")[2:4] == ["notes", hostile.ID]


def test_a_step_with_no_undo_is_only_offered_to_be_undone_by_other_means():
    paying = transaction("t").step("pay", lambda it, _: Success(it))
    with Runner([paying.step("ship", lambda *_: Failure("no")).build()]) as runner:
        runner.begin("t", 1, id="r")
        runner.run_pending()
        (offered,) = Reader(runner.store).actions("t", "r")
    assert (offered.name, offered.label) == ("succeeded", "I have undone it by other means")


@pytest.mark.parametrize(
    ("undo", "labels"),
    [
        (None, ["I have undone it by other means"]),
        (lambda *_: 1 / 0, ["The undo took effect", "The undo had no effect"]),
    ],
)
def test_a_run_that_recorded_no_decisions_is_offered_those_of_its_step(tmp_path, undo, labels):
    paying = transaction("t").step("pay", lambda it, _: Success(it), undo=undo)
    saga = paying.step("ship", lambda *_: Failure("no")).build()
    with Runner([saga], store=SqliteStore(tmp_path / "t.db")) as runner:
        runner.begin("t", 1, id="r")
        runner.run_pending()
        with closing(sqlite3.connect(tmp_path / "t.db")) as file, file:  # As format 1 has it.
            file.execute("UPDATE saga_instances SET progress = json_remove(progress, '$.actions')")
        reader = Reader(runner.store)
        assert reader.actions("t", "r")[0].label == "It took effect"
        assert [it.action.label for it in offers(reader, reader.instance("t", "r"))] == labels


def test_retire_asks_and_then_drops_what_waits_for_a_saga_that_is_gone(cli, db, reader):
    Runner([by_flow], store=SqliteStore(db), dispatch=False).close()
    with worker(db) as runner:
        runner.publish(OrderPlaced("o", 1))
    assert "drop 1 waiting event?" in cli("retire order-fulfillment", answer="n\n").err
    assert reader.stats().waiting == {"order-fulfillment": 1}
    assert "dropped 1 event." in cli("retire order-fulfillment --yes").out
    assert reader.stats().waiting == {}
    assert "not gone" in cli("retire delivery --yes").error
    assert "no saga 'nobody'" in cli("retire nobody --yes").error


class Transfer(pydantic.BaseModel):
    payer: str = pydantic.Field(alias="payee")
    payee: str = pydantic.Field(alias="payer")
    receipt: str = ""


TRANSFER = Transfer(payee="ann", payer="bob")
transfer = transaction("transfer", entity=Transfer).step("pay", lambda *_: 1 / 0).build()
payers = stateless("payers").on(Transfer, lambda event: event.payer).build()


def test_an_edited_entity_is_read_by_its_field_names_and_not_its_aliases(cli, db):
    with Runner([transfer], store=SqliteStore(db)) as runner:
        runner.begin(transfer, TRANSFER, id="t")
        runner.run_pending()
        command = f"resolve transfer t succeeded --app {__name__}:transfer --entity"
        assert cli(command, '{"receipt": "r"}', answer="y\n").status == 0
        entity = runner.result(transfer, "t", timeout=0).unwrap()
    assert (entity.payer, entity.payee, entity.receipt) == ("ann", "bob", "r")


def test_a_backtest_reads_the_log_by_field_names_and_not_by_aliases(cli):
    with Runner([payers], store=SqliteStore("new.db"), dispatch=False) as runner:
        runner.publish(TRANSFER)
    outcome = cli(f"backtest {__name__}:payers --store new.db --commands --json")
    assert outcome.objects[0]["command"] == "ann"
