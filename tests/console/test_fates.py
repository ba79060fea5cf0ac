"""What became of commands and of operators' requests, on the command line and in the window."""

import re
import shlex
import sqlite3
from contextlib import closing
from datetime import timedelta
from io import StringIO
from threading import Event

import pytest
from returns.result import Failure, Success

from examples import showcase
from occurrent_saga import Admin, Handler, Rate, Reader, Runner, SqliteStore, call, transaction
from occurrent_saga.console.cli.options import open_store
from occurrent_saga.console.window import trace_window
from occurrent_saga.operations.commands import commands_of
from tests.runtime.support import HOUR, MINUTE, Do, Opened, Told, boom, puppet

from .test_effects import views
from .test_window import OWN, ask, text


@pytest.fixture
def start(db, clock, tmp_path, monkeypatch):
    """Opens a runner on the store that the command line reads."""
    monkeypatch.setenv("OCCURRENT_SAGA_STORE", str(tmp_path / "shop.db"))
    runners = []

    def start(definition, send=lambda *_: None):
        store = SqliteStore(tmp_path / "shop.db")
        runners.append(Runner([definition], handlers={Do: send}, store=store, clock=clock))
        return runners[-1]

    yield start
    for runner in runners:
        runner.close()


@pytest.mark.parametrize(("inputs", "each"), [(1, 150), (30, 1)])
def test_every_command_keeps_the_time_at_which_it_was_sent(start, clock, inputs, each):
    times = []

    def send(*_):
        times.append(clock.now())
        clock.advance(MINUTE)

    runner = start(puppet().build(), send)
    for number in range(inputs):
        runner.publish((Told if number else Opened)("k", send=("x",) * each))
        runner.run_pending()
    issued = commands_of(runner, "puppet", "k").issued(1, 1000)
    assert [(it.status, it.at) for it in issued] == [("sent", at) for at in times]
    (row,) = runner.store.load([("puppet", "k")])
    assert len(times) == inputs * each and len(row.progress) < 1500


def test_a_command_that_a_cancel_came_too_late_for_counts_as_sent(cli, start):
    runner = start(puppet().build(), lambda *_: Admin(runner, actor="ann").cancel("puppet", "k"))
    runner.publish(Opened("k", send=("first", "second")))
    runner.run_pending()
    for view in views(cli, runner, "puppet", "k"):
        assert 'what="first") — sent at' in view and 'what="second") — dropped by a cancel' in view
    statuses = cli("show puppet k --json").objects[1]["commands"]
    assert [it["status"] for it in statuses] == ["sent", "dropped"]


def test_a_cancel_is_stale_once_the_call_that_it_would_have_stopped_has_begun(start):
    seen = []

    def charge(amount, _):
        seen.append(Admin(runner, actor="ann").cancel("pay", "k", etag=shown.etag).failure())
        seen.append(runner.actions("pay", "k")[0].consequence)
        return Success(amount)

    runner = start(transaction("pay").step("charge", charge, undo=print).build())
    runner.begin("pay", 1, id="k")
    shown = runner.instance("pay", "k")
    assert runner.actions("pay", "k")[0].consequence.endswith("No call follows.")
    runner.run_pending()
    assert "its call has begun" in seen[0]
    assert seen[1].endswith("step charge, which has begun; the undo of step charge.")


def test_a_limit_on_concurrency_is_named_while_it_is_used_up(cli, start):
    entered, leave = Event(), Event()
    runner = start(
        puppet().build(), Handler(lambda *_: (entered.set(), leave.wait(60)), concurrency=1)
    )
    runner.publish(Opened("first", send=("x",)))
    runner.start()
    try:
        assert entered.wait(60)
        runner.publish(Opened("second", send=("x",)))
        assert "with a worker now" in cli("show puppet first").out
        assert "held back by the limit of 1 call at a time" in cli("show puppet second").out
    finally:
        leave.set()


def test_a_rate_that_another_saga_has_used_up_is_shown_until_a_worker_starts_without_it(cli, start):
    def shown():
        return cli("show other k").out

    limited = Handler(lambda *_: None, rate=Rate(1, per=timedelta(days=9999)), limit_name="bank")
    first = start(puppet().build(), limited)
    first.publish(Opened("j", send=("x",)))
    first.run_pending()
    start(puppet("other").build(), limited).publish(Opened("k", send=("x",)))
    assert "held back by the limit of 1 call" in shown()
    start(puppet("other").build())
    assert "queued, not sent yet" in shown()


def test_the_window_leaves_an_event_that_it_cannot_route_to_a_worker(start):
    def routed_by(correlator):
        return puppet().correlate(Opened, correlator).build()

    old = start(routed_by(boom))
    old.publish(Opened("k"), id="e")
    window = trace_window(old.store, actions=old)
    path = "/instance?saga=puppet&id=unrouted:e"

    def retry():
        form = {"action": "retry", "version": old.instance("puppet", "unrouted:e").version}
        following = "/" + ask(window, path, form, headers=OWN).headers["location"]
        assert "The retry is queued" in text(ask(window, following))
        return following

    following = retry()
    old.run_pending()
    assert "It failed again" in text(ask(window, following))
    following = retry()
    start(routed_by(lambda event: event.key)).run_pending()
    assert old.instance("puppet", "k") and "Done." in text(ask(window, following))


def test_each_call_to_reverse_is_shown_with_the_key_that_it_was_made_under(cli, start):
    keys = {}

    def make(name):
        return lambda value, context: Success(
            keys.setdefault((name, value), context.idempotency_key)
        )

    runner = start(
        transaction("t")
        .each("hold", make("hold"), items=lambda _: [1, 2])
        .parallel("book", call("car", make("car"), undo=print), call("room", make("room")))
        .step("pay", lambda *_: Failure("no"))
        .build()
    )
    runner.begin("t", 0, id="k")
    runner.run_pending()
    shown = cli("show t k").out
    assert re.findall(r"key +(\S+) for (.*)", shown) == [
        (keys["room", 0], "call room of book, to reverse")
    ]
    assert "by other means" in shown and "no-effect" not in shown
    version = runner.instance("t", "k").version
    window = trace_window(runner.store, actions=runner)
    ask(window, "/instance?saga=t&id=k", {"action": "succeeded", "version": version}, headers=OWN)
    for view in views(cli, runner, "t", "k"):
        assert "Resolved: call room of book has been undone" in view
    assert re.findall(r"key +(\S+) for item", cli("show t k").out) == [
        keys["hold", 1],
        keys["hold", 2],
    ]


def test_logs_and_reasons_name_the_step_and_no_class_of_ours(start, clock, caplog):
    runner = start(
        transaction("t")
        .step("hold", lambda n, _: Success(n), undo=boom)
        .step("pay", lambda *_: Failure("no"), when=lambda n: 1 / n)
        .build()
    )
    for n in (0, 1):
        runner.begin("t", n, id=str(n))
    runner.run_pending()
    clock.advance(HOUR)
    assert "a call of the undo of step hold failed" in caplog.text
    assert "is parked at a step's outcome" in caplog.text
    said = [caplog.messages, runner.instance("t", "0").reason, runner.actions("t", "0")]
    assert "saga." not in str(said)


def test_the_command_line_says_what_came_of_a_request(cli):
    assert "It failed again. Retry by night-shift" in cli("retry delivery d-poisoned").out
    assert "No worker is running" in cli("retry delivery d-refused").out
    assert "Done. Skip by night-shift" in cli("skip delivery d-poisoned --at-version 6 --yes").out
    assert "Since then: Skip by night-shift" in cli("skip delivery d-poisoned --at-version 6").error
    asked = cli("cancel checkout c-unsent", answer="y\n")
    assert "this follows: step check-address." in asked.err and "CANCELLING" in asked.out


def test_a_cancel_is_refused_if_a_command_leaves_while_it_asks(cli, db, reader):
    class Slow(StringIO):
        def readline(self, *_):
            runner.run_pending()
            return "y\n"

    with Runner(**showcase.app, store=SqliteStore(db)) as runner:
        runner.publish(showcase.OrderPaid("new", 1))
        assert "A command has left" in cli("cancel delivery new", answer=Slow()).err
    assert reader.audits("delivery", "new") == []


def test_a_suggested_command_finds_the_store_and_holds_no_password(cli, postgres_dsn, monkeypatch):
    address = postgres_dsn.replace("@", ":hunter2@") + "?schema=suggested"
    with closing(open_store(address, read_only=False)) as store:
        runner = Runner(**showcase.app, store=store)
        runner.publish_all([showcase.OrderPaid("d", 1), showcase.Packed("d", 0)])
        page = ask(trace_window(store), "/instance?saga=delivery&id=d")
        shown = cli("show delivery d --store", address).out
        for view in (text(page), shown):
            assert "hunter2" not in view and "The password is left out" in view
        monkeypatch.setenv("OCCURRENT_SAGA_STORE", address)
        assert "--store" not in cli("show delivery d").out
        monkeypatch.delenv("OCCURRENT_SAGA_STORE")
        monkeypatch.delenv("OCCURRENT_SAGA_APP")
        pasted = re.search(r"occurrent-saga (cancel .*)", shown)[1]
        assert cli("", *shlex.split(pasted), answer="y\n").status == 0
        assert Reader(store).instance("delivery", "d").cancelled
        assert "so it asks for them" in cli("show delivery d-poisoned --store sagas.db").out


def test_a_retry_is_not_called_done_if_a_worker_fails_it_while_the_page_is_read(start, monkeypatch):
    runner = start(puppet(poison=["bad"]).build())
    runner.publish_all([Opened("k"), Told("k", send=("bad",))])
    version = runner.instance("puppet", "k").version
    Admin(runner, actor="ann", apply_inputs=False).retry("puppet", "k").unwrap()
    window = trace_window(runner.store)
    read_journal = runner.store.journal

    def journal_and_then_a_workers_turn(spans):
        entries = read_journal(spans)
        monkeypatch.undo()
        runner.run_pending()
        return entries

    monkeypatch.setattr(runner.store, "journal", journal_and_then_a_workers_turn)
    path = f"/instance?saga=puppet&id=k&after={version}"
    assert "The retry is queued." in text(ask(window, path))
    assert "It failed again." in text(ask(window, path))


@pytest.mark.parametrize("once", [False, True])
def test_a_command_whose_worker_died_is_not_called_unsent(cli, start, once):
    def send(*_):
        with (
            closing(sqlite3.connect(runner.store.path)) as db,
            closing(sqlite3.connect("copy.db")) as copy,
        ):
            db.backup(copy)

    runner = start(puppet().build(), Handler(send, once=once))
    runner.publish(Opened("k", send=("x",)))
    runner.run_pending()
    shown = cli("show puppet k --store copy.db").out
    assert "queued again; an attempt may have had its effect" in shown and "not sent" not in shown


def test_a_call_that_must_not_be_repeated_says_that_it_is_in_doubt(cli, start):
    runner = start(puppet().build(), Handler(lambda *_: 1 / 0, once=True))
    runner.publish(Opened("k", send=("x",)))
    runner.run_pending()
    assert "The call may have had its effect." in cli("list --status unknown").out
    for view in views(cli, runner, "puppet", "k"):
        assert "parked; an attempt may have had its effect" in view
        assert 'This is about entry #1: send Do(key="k", what="x")' in " ".join(view.split())


def test_a_cancel_does_not_warn_that_a_parked_command_may_leave(start):
    runner = start(puppet().build(), lambda *_: Failure("no"))
    runner.publish(Opened("k", send=("x",)))
    runner.run_pending()
    assert runner.actions("puppet", "k")[-1].consequence.endswith("Drops 1 unsent command: Do.")
