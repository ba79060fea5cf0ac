"""Rules 28 and 29: events that find their instances by key."""

import pytest
from attrs import frozen

from occurrent_saga import (
    Admin,
    Disposition,
    Envelope,
    ReleaseError,
    Runner,
    Status,
    Subscribe,
    check_release,
    saga,
    stored,
)
from occurrent_saga.stores.values import KEY, SUBSCRIBER, Query
from tests.runtime.effects import Asked, Began, Paid, Seen, Suspended, node, seen
from tests.runtime.faulty import Crash, Faulty
from tests.runtime.support import MINUTE, Do, drain


@pytest.fixture
def runner(start):
    return start(node().build())


def rows(runner):
    return runner.store.count(Query(statuses=(KEY, SUBSCRIBER)))


def test_an_event_goes_to_the_holder_of_its_key(runner):
    runner.publish_all([Began("a", ("hold k",)), Began("b", ("hold l",))])
    (delivery,) = runner.publish(Paid("l", 5)).deliveries
    assert (delivery.saga_id, delivery.disposition) == ("b", Disposition.APPLIED)
    assert (seen(runner, "a"), seen(runner, "b")) == ([], ["paid 5"])
    assert runner.instance("node", "b").subscriptions == (("Paid", "l"),)
    assert runner.history("node", "b")[0].effects == (Subscribe(Paid, "l"),)


def test_events_wait_for_a_subscriber_through_restarts_and_pruning(start, runner, clock):
    (delivery,) = runner.publish(Paid("k", 1)).deliveries
    runner.publish(Paid("k", 2))
    assert (delivery.saga_id, delivery.disposition) == (None, Disposition.HELD)
    assert runner.stats().held == {"node": 2}
    clock.advance(MINUTE * 10**6)
    Admin(runner, actor="ann").prune(MINUTE, forget_after=MINUTE)
    other = start(node().build())
    other.publish_all([Began("a", ("hold k",)), Asked("a"), Paid("k", 3)])
    assert seen(other, "a") == ["paid 1", "paid 2", "asked", "paid 3"]
    assert other.stats().held == {}


def test_held_events_that_the_subscriber_gives_up_on_go_to_the_next(runner):
    runner.publish_all([Paid("k", 1, ("drop k",)), Paid("k", 2, ("end",)), Paid("k", 3)])
    runner.publish_all([Began(id, ("hold k",)) for id in "abc"])
    assert [seen(runner, id) for id in "abc"] == [["paid 1"], ["paid 2"], ["paid 3"]]


def test_a_key_that_one_batch_takes_and_gives_up_still_brings_its_events(runner):
    runner.publish(Paid("k"))
    runner.publish_all([Began("a", ("hold k",)), Asked("a", ("end",))])
    assert seen(runner, "a") == ["paid 1", "asked"]


def test_a_long_chain_of_held_events_is_followed(start):
    runner = start(node().build())
    runner.publish_all(Paid(f"k{n}", n, (f"drop k{n}", f"hold k{n + 1}")) for n in range(600))
    runner.publish(Began("a", ("hold k0",)))
    assert len(seen(runner, "a")) == 600
    assert rows(runner) == 1


def test_a_second_subscriber_parks_and_sends_nothing(runner, sent):
    runner.publish(Began("a", ("hold k",)))
    assert runner.publish(Began("b", ("send charge", "hold k")))["node"] is Disposition.PARKED
    runner.publish(Paid("k"))
    runner.run_pending()
    assert "Instance 'a' holds the key 'k' for Paid" in runner.instance("node", "b").reason
    assert (sent, seen(runner, "a")) == ([], ["paid 1"])
    admin = Admin(runner, actor="ann")
    assert admin.retry("node", "b").unwrap().status is Status.PARKED
    runner.publish_all([Asked("a", ("end",)), Paid("k", 2)])
    assert admin.retry("node", "b").unwrap().status is Status.ACTIVE
    runner.run_pending()
    assert (sent, seen(runner, "b")) == (["charge"], ["paid 2"])


@pytest.mark.parametrize("how", ["unsubscribe", "end", "timer", "cancel"])
def test_giving_a_key_up_leaves_no_row(runner, clock, how):
    runner.publish(Began("a", ("hold k", "follow s", "arm 1")))
    assert rows(runner) == 2
    if how == "timer":
        drain(runner, clock)
    elif how == "cancel":
        Admin(runner, actor="ann").cancel("node", "a").unwrap()
    else:
        runner.publish(Asked("a", ("end",) if how == "end" else ("drop k", "leave s")))
    assert rows(runner) == 0
    assert runner.publish(Paid("k"))["node"] is Disposition.HELD
    assert runner.publish(Suspended("s"))["node"] is Disposition.IGNORED


def test_a_key_with_an_on_late_outlasts_the_end_until_a_live_instance_wants_it(start, sent):
    runner = start(node().on_late(Paid, lambda state, paid: [Do(state.id, "refund")]).build())
    runner.publish_all([Began("a", ("hold k", "follow s")), Asked("a", ("end",)), Paid("k")])
    runner.publish_all([Began("b", ("hold k",)), Paid("k", 2)])
    runner.run_pending()
    assert (sent, seen(runner, "b"), rows(runner)) == (["refund"], ["paid 2"], 1)


def test_a_runner_sees_that_another_has_moved_a_key(start, runner):
    other = start(node().build())
    runner.publish_all([Began("a", ("hold k",)), Began("b"), Paid("k", 1)])
    other.publish_all([Asked("a", ("drop k",)), Asked("b", ("hold k",))])
    runner.publish(Paid("k", 2))
    other.publish_all([Asked("b", ("drop k",)), Asked("a", ("hold k",))])
    assert runner.publish(Asked("b", ("hold k",)))["node"] is Disposition.PARKED
    assert seen(runner, "b") == ["asked", "paid 2", "asked"]


def test_a_publisher_without_definitions_reaches_keys(runner, open_store, clock):
    with Runner([], store=open_store(), clock=clock, dispatch=False) as publisher:
        publisher.publish_all([Paid("k"), Began("a", ("hold k", "follow s")), Suspended("s")])
    runner.run_pending()
    assert seen(runner, "a") == ["paid 1", "suspended"]


def test_a_repeat_of_a_keyed_event_is_a_duplicate(runner):
    runner.publish_all([Envelope(Paid("k"), id="p"), Began("a", ("hold k",))])
    assert runner.publish(Paid("k"), id="p")["node"] is Disposition.DUPLICATE
    assert seen(runner, "a") == ["paid 1"]


def test_a_small_broadcast_reaches_those_who_hold_its_key_then(runner):
    runner.publish_all([Began("a", ("follow s",)), Began("b", ("follow t",))])
    runner.publish_all([Began("c", ("follow s",)), Suspended("s"), Began("d", ("follow s",))])
    assert [len(seen(runner, id)) for id in "abcd"] == [1, 0, 1, 0]
    assert [it.saga_id for it in runner.publish(Suspended("s")).deliveries] == ["a", "c", "d"]


def followers(runner, count):
    ids = [f"n{n:04}" for n in range(count)]
    runner.publish_all(Began(id, ("follow s",)) for id in ids)
    return ids


def test_a_large_broadcast_goes_ahead_of_later_events_and_timers(runner, clock):
    ids = followers(runner, 2100)
    runner.publish(Asked(ids[-2], ("arm 1",)))
    assert runner.publish(Suspended("s"))["node"] is Disposition.WAITING
    runner.publish_all([Asked(ids[-1], ("leave s",)), Began("z", ("follow s",))])
    clock.advance(2 * MINUTE)
    drain(runner, clock)
    states = {it.id: it.state.seen for it in runner.instances("node")}
    assert states.pop("z") == ()
    assert states.pop(ids[-1]) == ("suspended", "asked")
    assert states.pop(ids[-2]) == ("asked", "suspended", "timeout")
    assert set(states.values()) == {("suspended",)}
    assert runner.stats().waiting == {}


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("commits", [0, 1, 2, 3])
def test_a_crash_at_any_commit_of_a_broadcast_repeats_and_loses_nothing(
    runner, open_store, clock, commits, is_stored
):
    followers(runner, 1001)
    runner.publish(Suspended("s"))
    store = Faulty(open_store())
    dying = Runner([node().build()], handlers={Do: print}, store=store, clock=clock)
    made = []

    def commit(batch):
        made.append(batch)
        if len(made) <= commits or is_stored:
            store.store.commit(batch)
        if len(made) > commits:
            store.fuse = 0
            raise Crash

    store.commit = commit
    with pytest.raises(Crash):
        dying.run_pending()
    store.die()
    drain(runner, clock)
    assert {it.state.seen for it in runner.instances("node")} == {("suspended",)}


def test_a_release_that_drops_a_key_is_refused(runner, open_store):
    runner.publish(Began("a", ("hold k",)))
    without = saga("node", state=Seen, initial=Seen()).correlate(Asked, lambda it: it.id)
    without = without.starts_on(Began).build()
    assert "They hold keys for Paid" in str(check_release([without], open_store()))
    with pytest.raises(ReleaseError, match="correlate_by"):
        Runner([without], store=open_store())


def test_a_key_outlasts_the_renaming_of_its_event(runner, start):
    @stored(former=["Paid"])
    @frozen
    class Settled:
        key: str
        amount: int = 1
        does: tuple[str, ...] = ()

    runner.publish(Began("a", ("hold k",)))
    renamed = (
        saga("node", state=Seen, initial=Seen())
        .correlate(Asked, lambda it: it.id)
        .correlate_by(Settled, lambda it: it.key)
        .starts_on(Began)
        .evolve(Settled, lambda state, _: Seen(state.id, ("settled",)))
    )
    newer = start(renamed.build())
    assert newer.publish(Settled("k")).deliveries[0].state.seen == ("settled",)


def test_too_many_keys_park_the_instance(runner):
    runner.publish(Began("a", tuple(f"hold {n}" for n in range(10_001))))
    assert "limit is 10,000" in runner.instance("node", "a").reason


def test_the_release_check_reads_ended_instances_that_a_late_event_can_reach(
    start, open_store, clock
):
    def release(version):
        return [node(version=version).on_late(Paid, lambda *_: []).build()]

    runner = start(*release(1))
    runner.publish(Began("a", ("hold k", "end")))
    assert check_release(release(1), open_store()).findings == ()
    (finding,) = check_release(release(2), open_store()).findings
    assert finding.count == 1 and "on_late needs them" in finding.remedy
    clock.advance(MINUTE)
    Admin(runner, actor="ann").prune(MINUTE)
    assert check_release(release(2), open_store()).findings == ()


def test_a_timer_that_was_due_first_takes_the_key_from_an_event(runner, clock):
    runner.publish_all([Began("a", ("hold k", "arm 1")), Began("b", ("follow s", "arm 1"))])
    clock.advance(2 * MINUTE)
    assert runner.publish(Paid("k"))["node"] is Disposition.HELD
    assert runner.publish(Suspended("s"))["node"] is Disposition.IGNORED
    assert seen(runner, "a") == seen(runner, "b") == ["timeout"]
    assert runner.stats().unapplied == {}


def test_cancelling_a_parked_instance_gives_its_waiting_payment_to_on_late(start, sent):
    runner = start(node().on_late(Paid, lambda state, _: [Do(state.id, "refund")]).build())
    runner.publish_all([Began("a", ("hold k",)), Asked("a", ("fail",)), Paid("k")])
    assert Admin(runner, actor="ann").cancel("node", "a").unwrap().status is Status.COMPLETED
    runner.run_pending()
    assert (sent, runner.stats().unapplied) == (["refund"], {"node": 1})


def test_the_release_check_finds_held_events_that_nobody_could_take(runner, open_store):
    runner.publish(Paid("k"))
    by_id = saga("node").correlate_all(lambda it: it.key).starts_on(Paid).build()
    assert check_release([node().build()], open_store()).findings == ()
    assert "A Paid waits under a key" in str(check_release([by_id], open_store()))
