import subprocess
import sys
from collections import Counter
from datetime import UTC, datetime, timedelta
from random import Random

import pytest

from examples.auction import AuctionOpened, BidPlaced, Sell, auction
from examples.cart import Order, OrderConfirmed, RemoveFromCart, cart
from examples.checkout import checkout
from examples.traffic_fines import FineCreated, FinePaid, FineSent, FlagOverdue, Noted, overdue
from occurrent_saga import (
    END,
    EncodingError,
    Envelope,
    ManualClock,
    Runner,
    Status,
    flow,
    on,
    timeout,
)
from occurrent_saga.testing import Difference, Issued, backtest


def day(number):
    return datetime(2010, 1, 1, tzinfo=UTC) + timedelta(days=number)


def at(number, event, **more):
    return Envelope(event, time=day(number), **more)


def flagging(days, flag=FlagOverdue):
    def react(received):
        return [flag(received.initiating(FineCreated).case)]

    branches = on(FinePaid, then=END), timeout(react, after=timedelta(days), then=END)
    fines = flow("fines").correlate_all(lambda e: e.case).starts_on(FineCreated)
    return fines.step("open", *branches).build()


LOG = [
    at(0, FineCreated("prompt")),
    at(0, FineCreated("slow")),
    at(1, FineCreated("never")),
    at(2, FinePaid("stray")),
    at(5, FinePaid("prompt")),
    at(10, FinePaid("slow")),
    at(15, FineCreated("recent")),
    at(16, FineCreated("prompt")),
    at(21, Noted("recent", "appeal")),
]


def test_commands_come_with_their_times_and_instances_are_counted():
    result = backtest(flagging(10), iter(LOG))
    assert result.commands == (
        Issued(day(10), "slow", FlagOverdue("slow")),
        Issued(day(11), "never", FlagOverdue("never")),
    )
    assert (result.events, result.late, result.unstarted) == (9, 0, 1)
    assert result.statuses == {Status.COMPLETED: 3, Status.ACTIVE: 1}
    assert result.outcomes == {"FinePaid": 1, "timer step:open": 2}
    assert result.steps == {"open": 1}


def test_until_says_where_the_clock_stops():
    assert backtest(flagging(10), LOG, until=day(99)).commands[-1].time == day(25)
    cut = backtest(flagging(10), LOG, until=day(9))
    assert (cut.events, cut.commands, cut.steps) == (5, (), {"open": 2})


def test_two_definitions_are_compared_in_one_pass():
    result = backtest(flagging(10), iter(LOG), against=flagging(20))
    slow, never = result.commands
    assert result.differences == (
        Difference("slow", (slow,), ()),
        Difference("never", (never,), (Issued(day(21), "never", never.command),)),
    )
    assert result.against.outcomes["FinePaid"] == 2
    assert backtest(flagging(10), LOG, against=flagging(10)).differences == ()


def test_it_streams():
    read, told = [], []
    log = (read.append(each) or each for each in LOG)
    result = backtest(flagging(10), log, on_command=lambda it: told.append((it.saga_id, len(read))))
    assert (told, result.commands) == ([("slow", 6), ("never", 7)], ())


def test_it_agrees_with_a_runner_on_a_generated_log():
    random, log = Random(1), []
    for case in map(str, range(300)):
        created = random.randrange(100)
        log.append(at(created, FineCreated(case), id=case))
        for kind in random.sample([FinePaid, FineSent], random.randrange(3)):
            log.append(at(created + random.choice([0, 30, 89, 90, 91]), kind(case)))
    log = sorted(random.sample(log * 2, len(log) * 2), key=lambda each: each.time)

    clock, issued = ManualClock(day(0)), []
    handlers = {FlagOverdue: lambda it, context: issued.append((clock.now(), context.saga_id, it))}
    with Runner([overdue], handlers=handlers, clock=clock) as runner:
        for today in map(day, range((log[-1].time - day(0)).days + 1)):
            clock.set(today)
            runner.publish_all(each for each in log if each.time == today)
            runner.run_pending()
    result = backtest(overdue, log)
    assert Counter((it.time, it.saga_id, it.command) for it in result.commands) == Counter(issued)
    assert 50 < len(issued) < 300


def test_bare_events_get_their_times_from_a_function():
    log = [AuctionOpened("a", day(3)), BidPlaced("a", "me", 7, day(1))]
    result = backtest(auction, log, time=lambda e: getattr(e, "at", day(0)), until=day(9))
    assert result.commands == (Issued(day(3), "a", Sell("a", "me", 7)),)


def test_an_event_out_of_order_arrives_late_and_is_counted():
    result = backtest(flagging(10), [at(5, FinePaid("a")), at(1, FineCreated("a"))])
    assert (result.late, result.outcomes) == (1, {"FinePaid": 1})


def test_a_reaction_that_raises_parks_only_its_instance():
    result = backtest(flagging(10, lambda case: FlagOverdue({"slow": case}[case])), LOG)
    assert [each.saga_id for each in result.commands] == ["slow"]
    assert result.statuses[Status.PARKED] == 1
    assert isinstance(result.errors["never"], KeyError)


def test_a_stateless_saga_counts_each_new_event_once():
    confirmed = at(0, OrderConfirmed("o", Order("c", ("tea",), True)), id="e")
    result = backtest(cart, [confirmed, confirmed])
    assert result.commands == (Issued(day(0), "e", RemoveFromCart("tea"), "c"),)


def test_an_empty_log_gives_nothing():
    result = backtest(overdue, [])
    assert (result.events, result.commands, result.statuses) == (0, (), {})


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: backtest(overdue, [*LOG, FinePaid("a")]), "Event 10 has no time"),
        (lambda: backtest(overdue, [FinePaid("a")], time=lambda _: day(0).date()), "datetime"),
        (lambda: backtest(overdue, LOG, until=day(0).replace(tzinfo=None)), "no time zone"),
        (lambda: backtest(overdue, LOG, against=overdue, on_command=print), "not both"),
        (lambda: backtest(checkout, LOG), "is a transaction"),
    ],
)
def test_what_cannot_be_backtested_says_why(call, says):
    with pytest.raises((TypeError, ValueError), match=says):
        call()


def test_backtests_and_scenarios_need_no_extra():
    code = """if True:
        import sys
        sys.modules["hypothesis"] = sys.modules["pytest"] = None
        from occurrent_saga.testing import backtest, diagram, scenario
        print("loaded")
        from occurrent_saga.testing import explore
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "loaded\n"
    assert "pip install 'occurrent-saga[testing]'" in done.stderr


def test_a_log_with_none_of_the_sagas_events_is_refused():
    with pytest.raises(ValueError, match=r"takes no event of the log.*dict"):
        backtest(flagging(7), [at(0, {"case": "raw"})])


def test_an_event_that_a_runner_would_refuse_is_named_by_its_place():
    with pytest.raises(EncodingError, match="event 2 of the log"):
        backtest(flagging(7), [at(0, FineCreated("a")), at(1, FineCreated(None))])
