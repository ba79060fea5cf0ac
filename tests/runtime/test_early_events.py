"""An event that comes before its start is applied, dropped or asked about, and never guessed at."""

from datetime import timedelta

import pytest

from occurrent_saga import Admin, Disposition, Runner, Status
from occurrent_saga.testing import scenario
from tests.runtime.support import DAY, HOUR, MINUTE, SECOND, Opened, Told, puppet

MILLISECOND = timedelta(milliseconds=1)


@pytest.fixture
def race(start, clock):
    """Publish an event, and its start `gap` later. Their times are given from the present."""

    def race(early=None, begin=None, gap=5 * MILLISECOND, saga=None):
        runner, now = start((saga or puppet()).build()), clock.now()
        held = runner.publish(
            Told("k", send=("early",)), time=None if early is None else now + early
        )
        assert held["puppet"] is Disposition.HELD and runner.stats().held == {"puppet": 1}
        clock.advance(gap)
        runner.publish(Opened("k", send=("start",)), time=None if begin is None else now + begin)
        runner.run_pending()
        return runner

    return race


@pytest.mark.parametrize(
    "times",
    [
        {},
        {"early": 0 * SECOND, "begin": 0 * SECOND},
        {"early": -HOUR},
        {"begin": 0 * SECOND},
        {"early": -MILLISECOND, "begin": 0 * SECOND},
        {"early": MILLISECOND - 2 * SECOND, "begin": 0 * SECOND, "gap": 5 * MINUTE},
    ],
)
def test_an_event_in_doubt_parks_after_the_start_and_retry_applies_it(race, sent, caplog, times):
    runner = race(**times)
    instance = runner.instance("puppet", "k")
    assert (instance.status, sent) == (Status.PARKED, ["start"])
    assert "hold_early" in instance.reason and "is parked at Told" in caplog.text
    assert Admin(runner, actor="ops").retry("puppet", "k").unwrap().status is Status.ACTIVE
    runner.run_pending()
    assert (sent, runner.stats().unapplied) == (["start", "early"], {})


def test_skip_drops_an_event_in_doubt_and_the_later_ones_go_on(race, sent):
    runner = race()
    assert runner.publish(Told("k", send=("later",)))["puppet"] is Disposition.WAITING
    assert [action.name for action in runner.actions("puppet", "k")] == ["retry", "skip", "cancel"]
    Admin(runner, actor="ops").skip("puppet", "k").unwrap()
    runner.run_pending()
    assert (sent, runner.stats().unapplied) == (["start", "later"], {"puppet": 1})


def test_each_event_in_doubt_is_asked_about_and_a_bulk_retry_decides_none(runner, sent):
    admin = Admin(runner, actor="ops")
    runner.publish_all([Told("k", send=("a",)), Told("k", send=("b",)), Opened("k")])
    assert admin.retry("puppet").unwrap() == 0
    assert admin.retry("puppet", "k").unwrap().status is Status.PARKED
    assert admin.retry("puppet", "k").unwrap().status is Status.ACTIVE
    runner.run_pending()
    assert sent == ["a", "b"]


@pytest.mark.parametrize(
    "case",
    [
        {"early": -2 * SECOND, "begin": 0 * SECOND},
        {"gap": 5 * MINUTE + MILLISECOND},
        {"gap": 0 * SECOND, "saga": puppet().hold_early(0 * SECOND)},
        {"gap": 2 * SECOND, "saga": puppet().hold_early(SECOND)},
    ],
)
def test_one_that_belongs_before_the_start_is_logged_counted_and_shown(race, sent, caplog, case):
    runner = race(**case)
    stats = runner.stats()
    assert (runner.instance("puppet", "k").status, sent) == (Status.ACTIVE, ["start"])
    assert (stats.held, stats.unapplied) == ({}, {"puppet": 1})
    assert [it.kind for it in runner.timeline("puppet", "k")] == ["early", "applied", "unapplied"]
    assert "Told came before its start" in caplog.text


@pytest.mark.parametrize(
    "case",
    [
        {"early": MILLISECOND, "begin": 0 * SECOND, "saga": puppet().hold_early(0 * SECOND)},
        {"early": -DAY, "begin": 0 * SECOND, "saga": puppet().hold_early(SECOND)},
        {"saga": puppet().hold_early(timedelta.max)},
    ],
)
def test_one_that_belongs_after_the_start_is_applied(race, sent, case):
    assert race(**case).instance("puppet", "k").status is Status.ACTIVE
    assert sent == ["start", "early"]


@pytest.mark.parametrize("hold", [30 * DAY, timedelta.max])
def test_pruning_keeps_an_event_inside_its_window(start, open_store, sent, clock, hold):
    runner = start(puppet().hold_early(hold).build())
    runner.publish(Told("k", send=("early",)), id="early")
    clock.advance(30 * DAY)
    with Runner([], store=open_store(), clock=clock, dispatch=False) as without_sagas:
        assert Admin(without_sagas, actor="cron").prune(DAY, forget_after=DAY).unwrap() == 0
    runner.publish(Opened("k", send=("start",)))
    runner.run_pending()
    assert sent == ["start", "early"]


def test_pruning_keeps_an_event_that_may_yet_be_in_doubt(runner, clock):
    admin = Admin(runner, actor="cron")
    runner.publish(Told("k"))
    clock.advance(5 * MINUTE)
    assert admin.prune(0 * DAY).unwrap() == 0
    clock.advance(SECOND)
    assert admin.prune(0 * DAY).unwrap() == 1


def test_the_testing_kit_keeps_the_same_rule():
    with pytest.raises(AssertionError, match="hold_early"):
        scenario(puppet().build()).given(Told("k"), Opened("k"))
