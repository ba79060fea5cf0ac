"""Why a saga failed, and which timer is meant, on the command line and in the window."""

import re

import pytest
from attrs import field, frozen
from returns.result import Failure

from occurrent_saga import END, STAY, Admin, Reader, Runner, flow, on, timeout, transaction
from occurrent_saga.console.cli import options
from occurrent_saga.console.window import trace_window
from tests.runtime.support import HOUR, Do, Opened, Told, boom, puppet

from .test_effects import views
from .test_window import ask, text


@frozen
class Declined:
    code: int
    card: str = field(repr=False)


@pytest.fixture
def start(open_store, clock, monkeypatch):
    """Opens a runner on the store that the command line reads."""
    monkeypatch.setattr(options, "open_store", lambda *_, **__: open_store())
    runners = []

    def start(builder):
        handlers = {Do: lambda *_: None}
        store = open_store()
        runners.append(Runner([builder.build()], handlers=handlers, store=store, clock=clock))
        return runners[-1]

    yield start
    for runner in runners:
        runner.close()


def lists(cli, runner):
    return cli("list").out, text(ask(trace_window(runner.store), "/instances"))


def a_flow(*branches, step="open"):
    opened = flow("puppet").correlate_all(lambda told: told.key).starts_on(Opened)
    return opened.step(step, on(Told, then=END), *branches)


@pytest.mark.parametrize(
    ("builder", "value", "said"),
    [
        (a_flow(), "out of <b> stock", "out of <b> stock"),
        (puppet(), Declined(51, "4242"), "Declined(code=51)"),
        (puppet(), KeyError("sku"), "KeyError('sku')"),
    ],
)
def test_a_saga_that_ends_with_a_failure_says_why(cli, start, clock, builder, value, said):
    runner = start(builder.result(lambda _: Failure(value)))
    runner.publish(Opened("k"))
    for _ in range(7):  # All but the first are late.
        runner.publish(Told("k", end=True))
    shown, page = views(cli, runner, "puppet", "k")
    assert f"why     {said}" in shown and f"Failed: {said}" in page
    for view in shown, page:
        assert f"Told, and it ended as failed: {said}" in view and "4242" not in view
    assert all(said in view for view in lists(cli, runner))
    assert cli("show puppet k --json").objects[2]["reason"] == said
    clock.advance(2 * HOUR)
    assert Admin(runner, actor="ann").prune(HOUR).unwrap() == 1
    for view in (*views(cli, runner, "puppet", "k"), *lists(cli, runner)):
        assert "failed" in view.lower() and said not in view


def test_a_failure_may_hold_events_that_must_first_be_read(cli, start):
    failing = a_flow(on(Do, then=STAY)).result(Failure)
    start(failing).publish_all([Opened("k"), Do("k", "x")])
    start(failing).publish(Told("k"))
    assert "what='x'" in cli("list").out


@pytest.mark.parametrize("step", ["open", "a:b"])
def test_a_steps_timers_are_in_words_except_in_json(cli, start, clock, step):
    def shown():
        """All but the page's folded details, which have each input as it is stored."""
        window = trace_window(runner.store, actions=runner)
        page = ask(window, "/instance?saga=puppet&id=k").text
        return cli("show puppet k").out, re.sub(r'(?s)<dl class="fields code">.*?</dl>', "", page)

    def everything():
        actions = [it.consequence for it in Reader(runner.store).actions("puppet", "k")]
        return *shown(), *lists(cli, runner), " ".join(actions)

    nudge = timeout(after=HOUR, name="nudge", then=STAY)
    runner = start(a_flow(nudge, timeout(boom, after=2 * HOUR, then=END), step=step))
    runner.publish(Opened("k"))
    clock.advance(HOUR)
    overdue = text(ask(trace_window(runner.store, clock=clock), "/instances"))
    assert f"Timeout nudge of step {step} is due now" in overdue
    clock.advance(HOUR)
    runner.run_pending()
    for view in everything():
        assert f"timeout of step {step}" in view and "step:" not in view
    assert cli("show puppet k --json").objects[0]["timers"].keys() == {f"step:{step}"}
    assert f'"name": "step:{step}:nudge"' in cli("show puppet k --json").out
    Admin(runner, actor="ann").skip("puppet", "k").unwrap()
    for view in shown():
        assert f"timeout nudge of step {step} for 1h" in view
        assert f"Timeout nudge of step {step} fired" in view
        assert f"skip (timeout of step {step})" in view and "step:" not in view


def test_a_core_sagas_timer_keeps_whatever_name_it_was_given(cli, start):
    runner = start(puppet().react_on_timeout("step:A", lambda *_: []))
    runner.publish(Opened("k", arm=(("step:A", HOUR),)))
    assert all("arm step:A for 1h" in view for view in views(cli, runner, "puppet", "k"))


def test_a_queued_step_is_named_whole_though_its_name_has_a_colon(cli, start):
    runner = start(transaction("pay").step("bank:charge", boom, undo=boom))
    runner.begin("pay", 1)
    assert all("step bank:charge" in view for view in (*lists(cli, runner), cli("stats").out))
