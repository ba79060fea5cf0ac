"""The calls that a cancel leads to in children, and that a decision leads to in a fan-out."""

import re
from collections import Counter

import pytest
from attrs import evolve, frozen
from returns.result import Success

from occurrent_saga import (
    END,
    Admin,
    CancelRequested,
    Handler,
    Issue,
    Reader,
    RetryAfter,
    Runner,
    Spawn,
    flow,
    on,
    saga,
    transaction,
)
from occurrent_saga.console.actions import offers
from occurrent_saga.console.cli import options
from occurrent_saga.console.window import instance_page, trace_window
from tests.runtime.support import HOUR

from .test_consequences import announced_calls, names_in
from .test_window import OWN, ask, link, text

CALLS = []


@frozen
class Ordered:
    id: str
    trips: int = 0
    groups: tuple[str, ...] = ()


@frozen
class Grouped(Ordered):
    pass


@frozen
class Disband:
    pass


def does(name):
    def call(value, _):
        if value == "lost" and "undo" not in name:
            raise TimeoutError
        CALLS.append(name)
        return Success(value)

    return call


def spawns(event):
    groups = [Spawn("group", Grouped(id, trips=1)) for id in event.groups]
    return [*(Spawn("trip", n) for n in range(event.trips)), *groups]


trip = (
    transaction("trip")
    .step("pay", does("step pay in trip"), undo=does("the undo of step pay in trip"))
    .step("fly", lambda *_: RetryAfter(HOUR), undo=does("the undo of step fly in trip"))
    .build()
)
group = (
    saga("group", state=bool, initial=False, commands=Disband)
    .correlate(Grouped, lambda it: it.id)
    .starts_on(Grouped)
    .react(Grouped, lambda _, it: spawns(it))
    .evolve(CancelRequested, lambda *_: True)
    .react(CancelRequested, lambda state, _: [Issue(Disband())])
    .is_terminal(bool)
    .build()
)
order = (
    flow("order")
    .correlate(Ordered, lambda it: None if isinstance(it, Grouped) else it.id)
    .starts_on(Ordered, lambda it: [*spawns(it), Spawn("trip", 0, detached=True)])
    .step("open", on(Ordered, then=END))
    .build()
)
packing = (
    transaction("packing")
    .step("pay", does("step pay"), undo=does("the undo of step pay"))
    .each("box", does("step box"), items=list, undo=does("the undo of step box"))
    .build()
)
app = {
    "sagas": [trip, group, order, packing],
    "handlers": {Disband: Handler(lambda *_: CALLS.append("Disband in group"))},
}


@pytest.fixture
def runner(open_store, clock, monkeypatch):
    monkeypatch.setattr(options, "open_store", lambda *_, **__: open_store())
    with Runner(**app, store=open_store(), clock=clock) as runner:
        yield runner


def page_of(runner, saga, id):
    window = trace_window(runner.store, actions=runner)
    return window, ask(window, f"/instance?saga={saga}&id={id}")


def test_a_parents_cancel_names_the_calls_that_its_children_then_make(cli, runner):
    runner.publish(Ordered("o", trips=2, groups=("g",)))
    runner.run_pending()
    before = list(runner.instances())
    (cancel,) = runner.actions("order", "o")
    assert cancel.consequence in text(page_of(runner, "order", "o")[1])
    assert cancel.consequence in cli(f"cancel order o --app {__name__}:app", answer="n\n").err
    assert "named before you confirm" in Reader(runner.store).actions("order", "o")[0].consequence
    assert list(runner.instances()) == before

    announced = re.search(r"In its children, if each call succeeds: (.*)\.$", cancel.consequence)
    CALLS.clear()
    Admin(runner, actor="ann").cancel("order", "o").unwrap()
    runner.run_pending()
    assert Counter(names_in(announced[1])) == Counter(CALLS)
    assert Counter(CALLS) == {"the undo of step pay in trip": 3, "Disband in group": 1}


def test_children_that_are_not_tried_out_are_counted(clock):
    with Runner(**app, clock=clock) as runner:
        runner.publish(Ordered("o", trips=130))
        runner.run_pending()
        said = runner.actions("order", "o")[0].consequence
        assert "in trip (100 times). The calls of 30 children are not named" in said
        with Runner([order], store=runner.store, dispatch=False) as without_trips:
            said = without_trips.actions("order", "o")[0].consequence
        assert "130 children are not named" in said and "no call" not in said


def test_no_effect_on_an_item_names_the_undos_that_follow(cli, runner):
    runner.begin(packing, ["a", "lost", "b", "c"], id="p")
    runner.run_pending()
    said = "this follows: the undo of step box (3 times); the undo of step pay."
    assert said in text(page_of(runner, "packing", "p")[1])
    CALLS.clear()
    question = cli(f"resolve packing p no-effect --item 1 --app {__name__}:app", answer="y\n").err
    runner.run_pending()
    assert said in question and announced_calls(question) == CALLS


def test_a_large_fan_out_is_tried_out_only_for_the_decision_that_is_asked_for(runner, monkeypatch):
    monkeypatch.setattr(instance_page, "LARGE_RUN", 5)
    runner.begin(packing, ["lost", "lost", "a"], id="p")
    runner.run_pending()
    window, page = page_of(runner, "packing", "p")
    assert "this follows" not in text(page) and "Confirm: it had no effect" not in text(page)
    asked = text(ask(window, link(page, "Work out the calls that follow")))
    assert asked.count("this follows") == asked.count("Confirm: it had no effect") == 1
    assert "step box took effect; the undo of step box (2 times); the undo of step pay." in asked
    form = {"action": "no-effect", "item": "0", "version": runner.instance(packing, "p").version}
    assert ask(window, "/instance?saga=packing&id=p", form, headers=OWN).status_code == 303


def test_a_cancelled_run_from_format_1_is_not_offered_another_call():
    with Runner(**app) as runner:
        runner.begin(packing, "lost", id="p")
        runner.run_pending()
        Admin(runner, actor="ann").cancel("packing", "p").unwrap()
        as_read = evolve(Reader(runner.store).instance("packing", "p"), winding_down=False)
        assert [it.action.name for it in offers(runner, as_read)] == ["succeeded", "no-effect"]
