"""The command line and the window with Withdraw, Publish, lanes, RetryAfter and on_late."""

from contextlib import closing

import pytest
from returns.result import Failure

from occurrent_saga import (
    STAY,
    Handler,
    Issue,
    Rate,
    RetryAfter,
    Runner,
    SqliteStore,
    Withdraw,
    flow,
    on,
)
from occurrent_saga.console.window import trace_window
from tests.testing.shop import (
    HOUR,
    Charge,
    Notify,
    Paid,
    Placed,
    Refund,
    Ticked,
    order,
    ticking,
    unpaid,
)

from .test_window import ask, text

HERE = "tests.console.test_effects"
HOSTILE = "<b>\x1b[2J\nx"

laned = (
    flow("laned", commands=Charge | Refund | Notify)
    .correlate_all(lambda e: e.id)
    .starts_on(
        Placed,
        lambda e: [
            Issue(Charge(e.id), lane="$hide"),
            Issue(Refund(e.id), lane=HOSTILE),
            Notify(e.id),
            Withdraw(Notify(e.id)),
        ],
    )
    .step("open", on(Paid, then=STAY))
    .build()
)
publishing = ticking()
silent = (
    flow("ticking")
    .correlate_all(lambda e: e.id)
    .starts_on(Placed, lambda e: [Charge(e.id)])
    .step("open", on(Ticked, lambda e, _: [Notify(e.id)], then=STAY))
    .build()
)
never_refunding = {
    "sagas": flow("refunding")
    .correlate_all(lambda e: e.id)
    .starts_on(Placed)
    .step("paying", on(Paid, then=STAY))
    .build(),
    "handlers": {Charge: print},
}
charging = {"sagas": [laned], "handlers": {Charge: print}, "serves": Charge}


@pytest.fixture
def runner(db, clock, tmp_path, monkeypatch):
    def charge(command, context):
        if command.id == "down":
            raise TimeoutError
        return RetryAfter(2 * HOUR)

    monkeypatch.setenv("OCCURRENT_SAGA_STORE", str(tmp_path / "shop.db"))
    handlers = {
        Charge: Handler(charge, rate=Rate(100)),
        Refund: lambda command, _: Failure("no") if command.id == "stuck" else None,
        Notify: lambda *_: None,
    }
    sagas = [order, unpaid("plain").build(), laned]
    with (
        closing(SqliteStore(tmp_path / "shop.db")) as store,
        Runner(sagas, handlers=handlers, store=store, clock=clock) as runner,
    ):
        yield runner


def views(cli, runner, saga, id):
    """What the terminal and the window show."""
    shown = cli("show", saga, id)
    page = ask(trace_window(runner.store), "/instance", params={"saga": saga, "id": id})
    assert (shown.status, page.status_code) == (0, 200)
    assert "\x1b" not in shown.out + page.text and "<b>\\x1b" not in page.text
    return shown.out, text(page)


def expire(runner, clock, id):
    runner.publish(Placed(id))
    runner.run_pending()
    clock.advance(HOUR)
    runner.run_pending()
    runner.publish(Paid(id))
    runner.run_pending()


def test_the_timeline_tells_of_each_effect_and_entry(cli, runner, clock):
    expire(runner, clock, "a")
    for view in views(cli, runner, "order", "a"):
        assert 'send Charge(id="a") · lane money' in view
        assert "Charge was postponed until 2030-01-01 02:00:00 UTC" in view
        assert "withdraw every Charge" in view
        assert 'publish Expired(id="a", token=***)' in view
        assert "Withdrew 1 command" in view and "may have had" not in view
        assert 'drop Charge(id="a")' in view
        assert "Paid, after the end" in view
    for view in views(cli, runner, "plain", "a"):
        assert "Paid came after the end, and was not applied" in view
    for view in views(cli, runner, "laned", "a"):
        assert 'withdraw Notify(id="a")' in view
    data = cli("show order a --json")
    assert "hunter2" not in data.out
    assert {"postponed", "withdrawn"} <= {record["kind"] for record in data.objects[1:]}


def test_a_withdrawal_does_not_hide_its_doubt(cli, runner, clock):
    expire(runner, clock, "down")
    for view in views(cli, runner, "plain", "down"):
        assert "Withdrew 1 command, which may have had its effect" in view


def test_lanes_are_shown_and_their_rows_are_not(cli, runner):
    runner.publish(Placed("stuck"))
    runner.run_pending()
    for view in views(cli, runner, "laned", "stuck"):
        assert r"<b>\x1b[2J\nx" in view and "1 command to send, parked" in view
    listed = cli("list --json").objects
    assert [it["saga"] for it in listed] == ["laned", "order", "plain"]
    assert listed[0]["lanes"] == {"$hide": 1, HOSTILE: 1}
    counts = cli("stats --json").objects
    assert [(it["saga"], it["backlog"]) for it in counts[1:]] == [("order", 1), ("plain", 1)]
    assert ":limits" not in ask(trace_window(runner.store), "/").text


def test_a_postponed_status_has_a_colour_on_a_terminal(cli, runner, monkeypatch):
    runner.publish(Placed("a"))
    runner.run_pending()
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[34mpostponed" in cli("list").out


def test_a_postponed_command_needs_no_attention_and_a_failing_one_does(cli, runner):
    runner.publish_all([Placed("a"), Placed("down")])
    runner.run_pending()
    rows = [line.split()[1:3] for line in cli("list --saga order").out.splitlines()[1:]]
    assert rows == [["a", "postponed"], ["down", "retrying"]]
    assert [it["id"] for it in cli("list --attention --json").objects] == ["down"] * 3


def test_check_needs_handlers_only_for_what_is_served(cli, runner):
    runner.publish(Placed("a"))
    assert cli(f"check {HERE}:charging").status == 0


def test_check_finds_a_command_without_a_handler_in_a_lane_after_the_end(cli, runner, clock):
    refunding = unpaid("refunding").on_late(Paid, lambda e, _: [Issue(Refund(e.id), lane="x")])
    with Runner([refunding.build()], store=runner.store, clock=clock, dispatch=False) as other:
        other.publish_all([Placed("a"), Paid("a"), Paid("a")])
    outcome = cli(f"check {HERE}:never_refunding")
    assert outcome.status == 1 and "Refund cannot be read" in outcome.out


def test_an_imported_log_holds_and_applies_a_published_event_once(cli, clock):
    with closing(SqliteStore("first.db")) as store:
        Runner([publishing], store=store, clock=clock, dispatch=False).publish(Placed("a"))
    assert cli("export log.jsonl --store first.db").out.startswith("Wrote 2 events")
    assert cli(f"import {HERE}:publishing log.jsonl --store second.db").status == 0
    assert len(cli("export --store second.db").objects) == 2
    (summary,) = cli(f"backtest {HERE}:publishing log.jsonl --json").objects
    assert summary["commands"] == {"Charge": 1, "Notify": 1}


def test_a_published_event_is_shown_without_its_class(cli, clock):
    with closing(SqliteStore("first.db")) as store:
        Runner([publishing], store=store, clock=clock, dispatch=False).publish(Placed("a"))
    assert 'publish Ticked(id="a")' in cli("show ticking a --store first.db").out


def test_what_one_definition_publishes_does_not_reach_the_other(cli, clock):
    with closing(SqliteStore("first.db")) as store:
        Runner([silent], store=store, clock=clock, dispatch=False).publish(Placed("a"))
    cli("export log.jsonl --store first.db")
    assert "a differs" in cli(f"backtest {HERE}:publishing log.jsonl --against {HERE}:silent").out
