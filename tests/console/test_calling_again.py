"""Having a call made again, from the command line and the window."""

import re
from contextlib import closing

import pytest

from occurrent_saga import Admin, Outcome, Runner, SqliteStore
from occurrent_saga.console.window import trace_window
from tests.runtime.test_call_again import ITEMS, Bank, every_kind, in_doubt, outcome

from .test_window import OWN, ask, text

PAGE = "/instance?saga=t&id=r"
sagas = []
"""What the command line is given as --app."""


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def runner(db, monkeypatch, bank, kind):
    sagas[:] = [bank.payout(kind).build()]
    monkeypatch.setenv("OCCURRENT_SAGA_STORE", "own.db")
    monkeypatch.setenv("OCCURRENT_SAGA_APP", f"{__name__}:sagas")
    with closing(SqliteStore("own.db")) as store, Runner(sagas, store=store) as runner:
        yield in_doubt(runner)


@every_kind
def test_the_suggested_command_has_the_call_made_again(cli, runner, bank):
    pasted = re.search(r"occurrent-saga (resolve t r call-again .*)", cli("show t r").out)[1]
    done = cli(pasted, answer="y\n")
    assert re.search(r"and calls .*pay again", done.err)
    assert "The retry is queued." in done.out
    runner.run_pending()
    assert (outcome(runner), len(bank.keys)) == (Outcome.SUCCEEDED, 2)
    assert "had no effect, and is to be made again" in cli("show t r").out


@every_kind
def test_a_cancelled_run_does_not_offer_it_and_says_what_it_does_instead(cli, runner, bank):
    Admin(runner, actor="ops").cancel("t", "r").unwrap()
    assert "call-again" not in cli("show t r").out
    done = cli("resolve t r call-again", answer="y\n")
    assert "as failed" in done.err and "is not made again" in done.out
    runner.run_pending()
    assert (outcome(runner), len(bank.keys)) == (Outcome.CANCELLED, 1)


@every_kind
def test_a_form_that_is_sent_twice_has_one_call_made(runner, bank, kind):
    window = trace_window(runner.store, actions=runner)
    assert "Confirm: no effect, call again" in text(ask(window, PAGE))
    form = {"action": "call-again", "version": runner.instance("t", "r").version}
    form |= {} if kind == "step" else {"item": str(ITEMS[kind])}
    for _ in range(2):
        assert ask(window, PAGE, form, headers=OWN).status_code == 303
        runner.run_pending()
    assert (outcome(runner), len(bank.keys)) == (Outcome.SUCCEEDED, 2)
