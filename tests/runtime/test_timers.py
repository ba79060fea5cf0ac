from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from examples import orders
from occurrent_saga import Disposition, Envelope, Status
from tests.runtime.support import DAY, HOUR, MINUTE, SECOND, Count, Opened, Told, drain, puppet

TICK = timedelta(microseconds=1)


@pytest.mark.parametrize("after", [TICK, SECOND, HOUR, 36525 * DAY])
def test_a_timer_fires_once_and_never_early(runner, sent, clock, after):
    due = clock.now() + after
    runner.publish(Opened("k", arm=(("A", after),)))
    clock.set(due - TICK)
    assert (runner.run_pending(), sent) == (due, [])
    clock.set(due)
    assert (runner.run_pending(), runner.run_pending(), sent) == (None, None, ["A"])


def test_a_timer_cancelled_or_armed_anew_elsewhere_does_nothing(start, sent, clock):
    here, there = start(), start()
    here.publish_all(Opened(key, arm=(("A", SECOND),)) for key in "ab")
    here.run_pending()
    there.publish_all([Told("a", cancel=("A", "B")), Told("b", arm=(("A", HOUR),))])
    clock.advance(MINUTE)
    assert (here.run_pending(), sent) == (clock.now() + 59 * MINUTE, [])


def test_of_two_timers_each_fires_once_across_a_restart(start, sent, clock):
    with start() as runner:
        runner.publish(Opened("k", arm=(("B", HOUR), ("A", MINUTE))))
        clock.advance(MINUTE)
        runner.run_pending()
    drain(start(), clock)
    assert sent == ["A", "B"]


@pytest.mark.parametrize(
    ("local", "fold", "utc"),
    [
        ("2030-10-27 02:30", 0, "00:30"),
        ("2030-10-27 02:30", 1, "01:30"),
        ("2030-03-31 02:30", 0, "01:30"),
    ],
)
def test_a_deadline_in_a_clock_change_fires_at_its_instant(start, sent, clock, local, fold, utc):
    due = datetime.fromisoformat(local).replace(tzinfo=ZoneInfo("Europe/Stockholm"), fold=fold)
    with start() as runner:
        runner.publish(Opened("k", arm=(("A", due),)))
    drain(start(), clock)
    assert sent == ["A"]
    assert clock.now() == datetime.fromisoformat(f"{local[:10]} {utc}").replace(tzinfo=UTC)


def test_a_clock_that_steps_back_delays_timers_but_not_commands(runner, sent, clock):
    due = clock.now() + SECOND
    runner.publish(Opened("k", send=("x",), arm=(("A", SECOND),)))
    clock.advance(-DAY)
    assert (runner.run_pending(), sent) == (due, ["x"])


@pytest.mark.parametrize(
    ("paid_after", "last"),
    [(None, "CancelOrder"), (30, "CancelOrder"), (29, "ShipOrder"), (500, "CancelOrder")],
)
def test_an_events_time_decides_its_race_with_a_timer(start, clock, paid_after, last):
    sent, placed = [], clock.now()
    runner = start(orders.by_flow, handlers={orders.OrderCommand: lambda it, _: sent.append(it)})
    runner.publish(orders.OrderPlaced("o", 1))
    runner.run_pending()
    clock.advance(HOUR)
    runner.publish(orders.PaymentReserved("o"), time=paid_after and placed + paid_after * MINUTE)
    runner.run_pending()
    refund = ["RefundPayment"] if last == "CancelOrder" else []
    assert [type(command).__name__ for command in sent] == ["ReservePayment", last, *refund]


def test_an_event_dated_in_the_future_fires_no_timer_early(runner, sent, clock):
    runner.publish(Opened("k", arm=(("A", HOUR),)))
    runner.publish(Told("k"), time=clock.now() + DAY)
    runner.run_pending()
    assert sent == []


def test_timers_can_be_held_while_a_backlog_drains(runner, sent, clock):
    runner.publish(Opened("k", send=("x",), arm=(("A", MINUTE), ("B", HOUR))))
    clock.advance(HOUR)
    assert runner.run_pending(timers=False) is None
    with runner.holding_timers() as allow:
        assert (runner.run_pending(), sent) == (None, ["x"])
        allow(clock.now() - 59 * MINUTE)
        assert (runner.run_pending(), sent) == (None, ["x", "A"])
    runner.run_pending()
    assert sent == ["x", "A", "B"]


def test_more_timers_than_the_wheel_holds_all_fire_in_order(runner, sent, clock):
    runner.publish_all(Opened(str(n), arm=(("A", HOUR - n * TICK),)) for n in range(2500))
    clock.advance(DAY)
    assert runner.run_pending() is None
    assert len(set(sent.keys)) == len(sent) == 2500
    assert {int(context.saga_id) for context in sent.contexts[:1000]} == set(range(1500, 2500))


def test_an_early_event_starts_nothing_and_is_applied_if_it_was_only_overtaken(start, sent, clock):
    began = clock.now() - HOUR
    early = {"third": began + 2 * MINUTE, "stale": began, "undated": None, "second": began + MINUTE}
    with start() as runner:
        for what, time in early.items():
            assert runner.publish(Told("k", send=(what,)), time=time)["puppet"] is Disposition.HELD
        assert runner.instance("puppet", "k") is None
    runner = start()
    clock.advance(6 * MINUTE)
    runner.publish(Opened("k", send=("first",)), time=began)
    runner.run_pending()
    assert sent == ["first", "second", "third"]
    assert len(runner.history("puppet", "k")) == 3


def test_hold_early_applies_events_whatever_their_times_for_that_long(start, sent, clock):
    runner = start(puppet().hold_early(HOUR).build())
    runner.publish(Told("k", send=("expired",)))
    clock.advance(2 * HOUR)
    runner.publish_all(
        [Told("k", send=("b",)), Envelope(Told("k", send=("a",)), time=clock.now() - DAY)]
    )
    clock.advance(HOUR)
    runner.publish(Opened("k", send=("start",)))
    runner.run_pending()
    assert sent == ["start", "a", "b"]


def test_a_long_queue_of_early_events_is_applied_whole(start):
    runner = start(puppet().hold_early(HOUR).build())
    runner.publish_all([*[Told("k")] * 2100, Opened("k"), Told("k", end=True)])
    runner.run_pending()
    instance = runner.instance("puppet", "k")
    assert (instance.state, instance.status) == (Count(2102, True), Status.COMPLETED)
