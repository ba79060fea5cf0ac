"""The command line and the window with keys, children, restarts, fan-outs and waits."""

import re
import shlex
from contextlib import closing

import pytest
from attrs import field, frozen
from returns.result import Failure, Success

from occurrent_saga import (
    END,
    STAY,
    ChildEnded,
    RetryAfter,
    Runner,
    Spawn,
    SqliteStore,
    StartTimeout,
    Subscribe,
    call,
    flow,
    on,
    saga,
    timeout,
    transaction,
)
from occurrent_saga.console.window import instance_page, trace_window
from tests.testing.shop import HOUR

from .test_effects import HOSTILE, views
from .test_window import OWN, ask, link, places, text

INTERNAL = re.compile(r"RunItem|UndoItem|ItemSucceeded|ItemUndone|FanOutSummary|ChildEnded|\$class")


@frozen
class Line:
    fate: str
    receipt: str = ""
    pin: str = field(default="4711", repr=False)


@frozen
class Basket:
    lines: tuple[Line, ...]


@frozen
class Bought:
    id: str
    key: str = "key"


@frozen
class Confirmed:
    key: str


def hold(line, _):
    if line.fate == "lost":
        raise TimeoutError("no answer")
    return {"slow": RetryAfter(HOUR), "gone": Failure("sold out")}.get(line.fate, Success(line))


def release(line, _):
    if line.fate == "sticky":
        raise TimeoutError("no answer")


def collect(basket, lines):
    return 1 / 0 if lines[0].fate == "poison" else Basket(tuple(lines))


shopping = (
    transaction("shopping", entity=Basket)
    .query("price", lambda basket, _: Success(basket))
    .each("hold", hold, items=lambda basket: basket.lines, undo=release, collect=collect)
    .wait_for("confirm", Confirmed, by=lambda e: e.key, key=lambda _: "bank-1", within=HOUR)
    .build()
)
trip = (
    transaction("trip", entity=Line)
    .parallel("book", call("car", hold, undo=release), call("-<b>", hold))
    .build()
)
order = (
    flow("order")
    .correlate(Bought, lambda e: e.id)
    .correlate_by(Confirmed, lambda e: e.key)
    .starts_on(Bought, lambda e: [Subscribe(Confirmed, e.key), Spawn(trip, Line(e.id), id=e.key)])
    .reject(Bought, lambda e, received: f"twice {e.key}" if received else None)
    .restartable()
    .step(
        "open",
        on(Confirmed, then=END),
        timeout(name="nudge", after=HOUR, only_if=bool, then=STAY),
    )
    .anytime(on(ChildEnded, then=STAY))
    .build()
)
alarms = (
    saga("alarms")
    .correlate(Bought, lambda e: e.id)
    .starts_on(Bought)
    .react(Bought, lambda _, e: [StartTimeout("ring", HOUR, key=7)])
    .react_on_timeout("ring", lambda *_: [])
    .build()
)
app = [shopping, trip, order, alarms]


@pytest.fixture
def runner(db, clock, tmp_path, monkeypatch):
    monkeypatch.setenv("OCCURRENT_SAGA_STORE", str(tmp_path / "shop.db"))
    monkeypatch.setenv("OCCURRENT_SAGA_APP", f"{__name__}:app")
    with (
        closing(SqliteStore(tmp_path / "shop.db")) as store,
        Runner(app, store=store, clock=clock) as runner,
    ):
        yield runner


def shop(runner, *fates):
    runner.begin(shopping, Basket(tuple(map(Line, fates))), id="s")
    runner.run_pending()


def page_of(runner, saga="shopping", id="s"):
    return ask(trace_window(runner.store), "/instance", params={"saga": saga, "id": id})


def test_a_fan_out_is_told_in_plain_words_with_its_progress(cli, runner):
    shop(runner, "fine", "lost", "slow")
    for view in views(cli, runner, "shopping", "s"):
        assert 'run item 1 of hold: Line(fate="lost", receipt="", pin=***)' in view
        assert "Item 0 of hold succeeded" in view
        assert "Outcome unknown: run item 1 of hold" in view
        assert "Step hold was postponed" in view
        assert "1 of 3 done, 1 queued or under way, 1 unknown" in view
        assert not INTERNAL.search(view) and "4711" not in view
    assert "for each item 1/3" in text(page_of(runner))


def test_a_failed_fan_out_shows_its_undos(cli, runner):
    shop(runner, "fine", "sticky", "gone")
    for view in views(cli, runner, "shopping", "s"):
        assert "Refused: run item 2 of hold" in view
        assert "Item 0 of hold was undone" in view
        assert "1 of 2 undone, 1 unknown" in view
        assert "Calls the undo of item 1 of hold again." in view
        assert not INTERNAL.search(view)
    assert cli("resolve shopping s succeeded", answer="y\n").status == 0
    assert places(page_of(runner))[:2] == [("past", "price", "done"), ("failed", "hold", "failed")]


def test_a_run_that_its_collect_parks_names_no_class_of_ours(cli, runner):
    shop(runner, "poison")
    for view in (*views(cli, runner, "shopping", "s"), cli("list").out):
        assert "a call's outcome: ZeroDivisionError" in view
        assert not INTERNAL.search(view)


def test_the_suggested_commands_decide_each_item_under_the_key_that_it_was_given(cli, runner):
    shop(runner, "lost", "fine", "lost")
    keys = [it.request_id for it in runner.history(shopping, "s")[1].effects]
    shown = cli("show shopping s").out
    assert "UNKNOWN" in shown
    assert re.findall(r"key +(\S+) for item", shown) == [keys[0], keys[2]]
    assert "Those in doubt are: 0, 2." in cli("resolve shopping s succeeded").error
    assert "Those in doubt are: 0, 2." in cli("resolve shopping s succeeded --item 1").error

    pasted = re.search(r"occurrent-saga (resolve shopping s succeeded --item 2 .*)", shown)[1]
    assert cli(pasted, "--yes", "--entity", '{"receipt": "r-2"}').status == 0
    assert "Counts item 0 of hold as done." in cli("resolve shopping s succeeded", answer="y\n").err
    lines = runner.instance(shopping, "s").state.entity.lines
    assert lines == (Line("lost"), Line("fine"), Line("lost", "r-2"))
    shown = cli("show shopping s").out
    assert "Resolved: the call for item 2 of hold took effect" in shown
    assert re.findall(r"entity\.lines\[\d]: .* → ", shown) == [
        'entity.lines[2]: Line(fate="lost", receipt="", pin=***) → '
    ]


def test_the_window_decides_an_item_while_others_are_still_being_called(runner):
    shop(runner, "lost", "slow", "lost")
    window = trace_window(runner.store, actions=runner)
    path = "/instance?saga=shopping&id=s"
    assert re.findall(r'name="item" value="(\d)"', ask(window, path).text) == ["0"] * 3 + ["2"] * 3
    form = {"action": "no-effect", "version": runner.instance(shopping, "s").version}
    assert ask(window, path, form, headers=OWN).status_code == 409
    assert ask(window, path, form | {"item": "2"}, headers=OWN).status_code == 303
    assert list(runner.instance(shopping, "s").state.fan_out.doubts) == [0]


def test_the_only_unknown_item_need_not_be_named(cli, runner):
    shop(runner, "slow", "lost")
    said = cli("resolve shopping s succeeded", answer="y\n").out
    assert "1 of 2 done, 1 queued or under way" in said


def test_parallel_calls_are_decided_by_their_names_which_stay_text(cli, runner):
    runner.begin(trip, Line("lost"), id="t")
    runner.run_pending()
    page = page_of(runner, "trip", "t")
    assert "call -<b> no undo" in text(page) and "-<b>" not in page.text
    *_, last = re.findall(r"occurrent-saga (resolve .*)", cli("show trip t").out)
    assert cli("", *shlex.split(last), "--yes").status == 0
    assert list(runner.instance(trip, "t").state.fan_out.doubts) == ["car"]


def test_a_wait_shows_what_it_is_for(cli, runner):
    shop(runner, "fine")
    shown, page = views(cli, runner, "shopping", "s")
    assert "subscribe to Confirmed · key bank-1" in shown
    assert "holds   the key bank-1, for Confirmed" in shown
    assert "Subscribed to Confirmed with key bank-1" in page
    assert "waits for Confirmed" in page and "fails after 1:00:00" in page


def test_the_picture_claims_nothing_of_steps_before_the_entries_that_it_reads(runner, monkeypatch):
    monkeypatch.setattr(instance_page, "PATH_ENTRIES", 50)
    shop(runner, *["fine"] * 60)
    assert places(page_of(runner))[:2] == [("ahead", "price", ""), ("past", "hold", "done")]


def test_a_parent_and_its_child_name_each_other(cli, runner):
    runner.publish(Bought("slow", "c-1"))
    runner.run_pending()
    assert "spawned 1 live child" in cli("show order slow").out
    assert "parent  order slow" in cli("show trip c-1").out
    child = ask(trace_window(runner.store), link(page_of(runner, "order", "slow"), "trip / c-1"))
    assert link(child, "order / slow") == "/instance?saga=order&id=slow"


def test_children_rejections_and_restarts_are_in_the_timeline(cli, runner):
    for event in (
        Bought("gone", "c-1"),
        Bought("gone", HOSTILE),
        Confirmed("c-1"),
        Bought("gone", HOSTILE),
    ):
        runner.publish(event)
        runner.run_pending()
    shown, page = views(cli, runner, "order", "gone")
    for view in shown, page:
        assert 'spawn trip c-1 from Line(fate="gone", receipt="", pin=***)' in view
        assert "Child trip c-1 failed" in view and 'gave "sold out"' in view
        assert "Bought was rejected: twice <b>" in view
        assert view.count("began run") == view.count("Bought began run 2") == 1
    assert "run     2" in shown and "run 2 ·" in page
    assert "nudge, after 1:00:00 if ..." in page
    assert "Confirmed is found by key. Bought may be rejected. Bought restarts it" in page
    assert places(page_of(runner, "order", "gone"))[-1][:2] == ("ahead", "end")


def test_a_timer_shows_its_key(cli, runner, clock):
    runner.publish(Bought("a"))
    clock.advance(HOUR)
    runner.run_pending()
    for view in views(cli, runner, "alarms", "a"):
        assert "arm ring[7] for 1h" in view and "Timer ring[7] fired" in view


def test_a_large_run_tries_a_cancel_out_only_when_asked(runner, monkeypatch):
    monkeypatch.setattr(instance_page, "LARGE_RUN", 5)
    shop(runner, *["fine"] * 6)
    window = trace_window(runner.store, actions=runner)
    page = ask(window, "/instance?saga=shopping&id=s")
    assert "this follows" not in text(page) and "Confirm: cancel" not in text(page)
    asked = ask(window, link(page, "Work out the calls that follow"))
    assert "this follows: the undo of step hold (6 times). Confirm: cancel" in text(asked)
    assert 'class="cancel" open' in asked.text


def test_the_picture_names_no_stored_type_of_ours_and_no_undo_that_is_not_there(runner):
    runner.publish(Bought("slow"))
    assert "saga.ChildEnded" not in page_of(runner, "order", "slow").text
    steps = transaction("post", entity=Line).step("print", hold)
    post = steps.step("send", lambda *_: Failure("no")).build()
    with Runner([post]) as other:
        other.begin(post, Line("fine"), id="p")
        other.run_pending()
        assert places(page_of(other, "post", "p"))[0] == ("stuck", "print", "no undo")
