"""Every event reaches every saga of the store that takes it, whoever publishes it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from attrs import frozen

from occurrent_saga import (
    END,
    STAY,
    Admin,
    Delivery,
    Disposition,
    Reply,
    Runner,
    Status,
    flow,
    on,
    stateless,
    stored,
)
from tests.runtime.support import (
    DAY,
    HOUR,
    MINUTE,
    Count,
    Do,
    Opened,
    Told,
    drain,
    eventually,
    puppet,
)

WAITING = Disposition.WAITING


@pytest.fixture
def publisher(open_store, clock):
    """It has no definitions."""
    with Runner([], store=open_store(), clock=clock, dispatch=False) as publisher:
        yield publisher


def test_a_kept_event_is_counted_deduplicated_and_applied(publisher, start, sent):
    worker = start()
    receipt = publisher.publish(Opened("k", send=("x",)), id="1")
    assert receipt.deliveries == (Delivery("puppet", None, WAITING),)
    assert worker.publish(Opened("k", send=("x",)), id="1").duplicate
    assert publisher.stats().waiting == {"puppet": 1}
    with pytest.raises(TimeoutError):
        publisher.wait(receipt, timeout=0)
    worker.run_pending()
    publisher.wait(receipt, timeout=0)
    assert (sent, publisher.stats().waiting) == (["x"], {})


def test_what_comes_before_the_stores_first_saga_is_kept_for_it(publisher, start, sent):
    assert publisher.publish(Opened("k", send=("a",)))["puppet"] is WAITING
    publisher.publish(Count())
    worker = start()
    worker.publish(Told("k", send=("b",)))
    publisher.publish(Told("k", send=("c",)))
    assert worker.run_pending() is None
    assert (sent, worker.stats().waiting) == (["a", "b", "c"], {})


def test_an_event_that_no_saga_takes_is_only_logged(runner, publisher):
    assert publisher.publish(Count()).deliveries == ()
    assert (publisher.stats().waiting, len(list(publisher.events()))) == ({}, 1)


def test_later_events_and_replies_stay_behind_a_kept_one(runner, publisher, sent):
    def answer(*_):
        publisher.publish(Told("k", send=("kept first",)))
        return Reply(Told("k", send=("reply",)))

    sent.script["ask"] = answer
    runner.publish(Opened("k"))
    publisher.publish(Told("k", send=("kept",)))
    assert runner.publish(Told("k", send=("ask",)))["puppet"] is WAITING
    runner.run_pending()
    assert sent == ["kept", "ask", "kept first", "reply"]
    assert runner.publish(Told("k"))["puppet"] is Disposition.APPLIED


@pytest.mark.parametrize(("after", "expected"), [(59, []), (61, ["A"])])
def test_a_kept_event_meets_a_timer_as_of_its_arrival(
    runner, publisher, sent, clock, after, expected
):
    publisher.publish(Opened("kept start", arm=(("A", HOUR),)))
    runner.run_pending()
    publisher.publish_all(Opened(str(n)) for n in range(1500))
    clock.advance(after * MINUTE)
    publisher.publish(Told("kept start", cancel=("A",)))
    clock.advance(DAY)
    assert (runner.run_pending(), sent) == (None, expected)


@pytest.mark.parametrize("ahead", [1, 1500])
def test_a_held_timer_waits_for_a_kept_event_that_happened_in_time(
    runner, publisher, sent, clock, ahead
):
    runner.publish_all([Opened("a", arm=(("A", HOUR),)), Opened("b")])
    in_time = clock.now() + MINUTE
    clock.advance(2 * HOUR)
    with runner.holding_timers():
        publisher.publish_all([Told("b")] * ahead)
        runner.publish(Told("a", cancel=("A",)), time=in_time)
    assert (runner.run_pending(), sent) == (None, [])


def test_so_does_one_whose_hold_ends_during_a_run(runner, publisher, sent, clock):
    def catch_up(*_):  # As a broker's feed does, from its own thread.
        publisher.publish(Told("b"))
        runner.publish(Told("a", cancel=("A",)), time=in_time)
        hold.close()

    sent.script["x"] = catch_up
    runner.publish_all([Opened("a", arm=(("A", HOUR),)), Opened("b", send=("x",))])
    in_time = clock.now() + MINUTE
    clock.advance(2 * HOUR)
    with ExitStack() as hold:
        hold.enter_context(runner.holding_timers())
        drain(runner, clock)
    assert sent == ["x"]


def test_a_reply_reaches_a_saga_of_another_worker_and_waiting_follows_it(start, sent):
    relay = stateless("relay").on(Count, lambda _: Do("k", "ask")).build()
    first = start(relay, handlers={Do: lambda *_: Reply(Opened("k", send=("x",)))})
    second = start()
    receipt = first.publish(Count())
    first.run_pending()
    with pytest.raises(TimeoutError):
        first.wait(receipt, until="settled", timeout=0)
    second.run_pending(limit=1)
    first.wait(receipt, until="settled", timeout=0)
    assert sent == ["x"]


@frozen
class Refunded:
    key: str


def orders(*more):
    opened = flow("orders").correlate_all(lambda e: e.key).starts_on(Opened)
    told = on(Told, lambda e, _: [Do(e.key, "told")], then=STAY)
    return opened.step("open", told, *more).build()


NEW = orders(on(Refunded, lambda e, _: [Do(e.key, "refunded")], then=END))


def test_old_code_keeps_an_event_for_the_new_and_overtakes_it_with_none(start, sent, caplog):
    old = start(orders())
    old.publish(Opened("k"))
    new = start(NEW)
    assert old.publish(Refunded("k"))["orders"] is WAITING
    assert old.publish(Told("k"))["orders"] is WAITING
    assert (old.run_pending(), sent) == (None, [])
    assert "Admin.retire" in caplog.text
    new.run_pending()
    assert sent == ["refunded"]


def test_retiring_a_withdrawn_release_frees_its_saga(start, sent):
    old = start(orders())
    old.publish(Opened("k"))
    assert "not gone" in Admin(old, actor="ops").retire("orders").failure()
    start(NEW).close()
    old.publish_all([Refunded("k"), Told("k")])
    old.run_pending()
    assert Admin(old, actor="ops").retire("orders").unwrap() == 0
    eventually(lambda: old.run_pending() or sent)
    assert sent == ["told"]
    assert old.publish(Refunded("k"))["orders"] is Disposition.IGNORED


def test_retiring_a_saga_drops_what_waits_until_it_comes_back(start, publisher):
    start().close()
    admin = Admin(publisher, actor="ops")
    publisher.publish(Opened("dropped"))
    assert "no saga 'typo'" in admin.retire("typo").failure()
    assert admin.retire("puppet").unwrap() == 1
    assert publisher.publish(Opened("ignored")).deliveries == ()
    worker = start()
    assert publisher.publish(Opened("k"))["puppet"] is WAITING
    worker.run_pending()
    assert [instance.id for instance in worker.instances()] == ["k"]


def test_one_that_the_worker_cannot_read_parks_a_stand_in_and_blocks_nothing(
    runner, publisher, sent
):
    @stored("Told")
    @frozen
    class Misspelt:
        key: int

    publisher.publish(Misspelt(7), id="bad")
    runner.publish(Opened("k", send=("x",)))
    runner.run_pending()
    assert (runner.instance("puppet", "unrouted:bad").status, sent) == (Status.PARKED, ["x"])


def test_pruning_leaves_a_kept_event_whole(runner, publisher, sent, clock):
    publisher.publish(Opened("k", send=("x",)))
    clock.advance(DAY)
    Admin(publisher, actor="cron").prune(HOUR, forget_after=HOUR)
    runner.run_pending()
    assert sent == ["x"]


def test_racing_workers_route_each_event_once_and_in_order(start, publisher):
    sent = {key: [] for key in "abcd"}
    handlers = {Do: lambda command, _: sent[command.key].append(int(command.what))}
    full, *_ = [start(puppet().build(), handlers=handlers).start() for _ in range(3)]

    def publish(key):
        for number in range(40):
            (full if number % 3 else publisher).publish(Opened(key, send=(str(number),)))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(publish, sent))
    eventually(lambda: sum(map(len, sent.values())) >= 160)
    assert list(sent.values()) == [list(range(40))] * 4
