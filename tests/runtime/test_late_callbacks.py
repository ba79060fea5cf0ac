"""A callback for a wait that is over never answers a later one, and held events can be dropped."""

import pytest
from attrs import frozen
from returns.result import Success

from occurrent_saga import Admin, Disposition, Envelope, Reader, Runner, transaction
from occurrent_saga.stores.values import KEY, Query
from occurrent_saga.testing import To, backtest, scenario
from tests.runtime.effects import Asked, Began, Paid, late, node, seen
from tests.runtime.support import DAY, MINUTE, Do


@frozen
class Invoice:
    key: str
    paid: int = 0


PAYMENT = (
    transaction("payment", entity=Invoice)
    .wait_for(
        "paid",
        Paid,
        by=lambda paid: paid.key,
        key=lambda invoice: invoice.key,
        within=MINUTE,
        apply=lambda invoice, paid: Success(Invoice(invoice.key, paid.amount)),
    )
    .build()
)
REFUNDING = node().on_late(Paid, lambda state, paid: [Do(state.id, f"refund {paid.amount}")])


def admin(runner):
    return Admin(runner, actor="ann")


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_callback_after_a_timeout_does_not_complete_the_next_run(
    start, open_store, clock, is_kept
):
    runner = start(PAYMENT)
    runner.begin(PAYMENT, Invoice("k"), id="first")
    clock.advance(2 * MINUTE)
    with Runner([], store=open_store(), clock=clock, dispatch=False) as publisher:
        (publisher if is_kept else runner).publish(Paid("k", 1))
    runner.run_pending()
    runner.begin(PAYMENT, Invoice("k"), id="second")
    assert runner.instance(PAYMENT, "second").step == "paid"
    runner.publish(Paid("k", 2))
    assert runner.result(PAYMENT, "second") == Success(Invoice("k", 2))
    assert late(runner, "first", "payment") == [Paid("k", 1)]


def test_it_reaches_the_on_late_of_the_run_that_gave_the_key_up_and_no_other(start, sent):
    runner = start(REFUNDING.restartable().build())
    runner.publish_all([Began("a", ("hold k",)), Asked("a", ("drop k", "end")), Paid("k", 1)])
    runner.publish_all([Began("a", ("end",)), Paid("k", 2)])
    runner.run_pending()
    assert (sent, late(runner, "a")) == (["refund 1"], [Paid("k", 2)])


def test_it_does_not_answer_a_later_wait_of_the_same_instance(start):
    runner = start(node().build())
    runner.publish_all([Began("a", ("hold k",)), Asked("a", ("drop k",)), Paid("k", 1)])
    runner.publish_all([Asked("a", ("hold k",)), Paid("k", 2)])
    assert (seen(runner, "a"), late(runner, "a")) == (["asked", "asked", "paid 2"], [Paid("k", 1)])


def test_a_child_that_takes_the_key_earlier_in_a_batch_gets_the_event(start):
    runner = start(node().build())
    runner.publish_all([Began("a", ("hold k",)), Asked("a", ("end",))])
    runner.publish_all([Began("b", ("spawn node c hold k",)), Paid("k")])
    assert (seen(runner, "c"), late(runner, "a")) == (["paid 1"], [])


def test_a_key_knows_its_last_holder_until_that_is_forgotten(start, clock):
    runner = start(node().build())
    runner.publish_all([Paid("k", 1, ("end",)), Began("a", ("hold k",))])
    clock.advance(DAY)
    assert admin(runner).prune(MINUTE, forget_after=2 * DAY) == Success(1)
    assert list(runner.events()) == []
    assert runner.publish(Paid("k", 2)).deliveries[0].saga_id == "a"
    clock.advance(DAY)
    admin(runner).prune(MINUTE, forget_after=2 * DAY).unwrap()
    assert runner.store.count(Query(statuses=(KEY,))) == 0
    assert runner.publish(Paid("k", 3))["node"] is Disposition.HELD


def test_erasing_the_last_holder_takes_its_keys_and_their_late_events(start):
    runner = start(node().build())
    runner.publish_all([Began("a", ("hold k",)), Asked("a", ("end",)), Paid("k")])
    runner.publish_all([Began("ab", ("hold l",)), Asked("ab", ("drop l",))])
    admin(runner).erase("node", "a").unwrap()
    assert not any(isinstance(it.event, Paid) for it in runner.events())
    assert runner.store.count(Query(statuses=(KEY,))) == 1


def test_the_testing_kit_follows_the_same_rule(clock):
    after = (
        scenario(PAYMENT)
        .given(To(Invoice("k"), saga_id="first"), MINUTE, Paid("k", 1))
        .when(To(Invoice("k"), saga_id="second"))
        .of(PAYMENT, "second")
        .then_step("paid")
    )
    assert after.when(Paid("k", 2)).state.entity == Invoice("k", 2)

    log = [Began("a", ("hold k",)), Asked("a", ("drop k", "end")), Paid("k", 1)]
    log += [Began("b", ("hold k",))]
    refunded = backtest(REFUNDING.build(), log, time=lambda _: clock.now())
    assert [it.command for it in refunded.commands] == [Do("a", "refund 1")]
    log[2] = Paid("k", 1, ("end",))
    assert backtest(node().build(), log, time=lambda _: clock.now()).outcomes == {"Asked": 1}


def test_held_events_are_listed_and_dropped_one_by_one(start, open_store, clock):
    runner = start(node().hold_early(DAY).build())
    events = [Paid("k", 1), Paid("k", 2), Paid("k", 3), Asked("a", ("end",)), Asked("a")]
    runner.publish_all(Envelope(it, id=n, source="shop") for n, it in enumerate(events))
    listed = sorted(runner.held("node"), key=lambda it: it.id)
    assert [it.event for it in listed] == events
    assert [it.saga_id for it in listed] == [None, None, None, "a", "a"]
    assert {(it.saga, it.source, it.arrived) for it in listed} == {("node", "shop", clock.now())}
    assert sorted(it.type for it in Reader(open_store()).held()) == ["Asked"] * 2 + ["Paid"] * 3

    for id in 1, 3:
        assert admin(runner).drop_held("node", id, source="shop") == Success(1)
    assert "holds no event" in admin(runner).drop_held("node", 1, source="shop").failure()
    assert (runner.stats().held, len(list(runner.held()))) == ({"node": 3}, 3)
    assert runner.publish(events[1], id=1, source="shop").duplicate
    runner.publish(Began("a", ("hold k",)))
    assert seen(runner, "a") == ["asked", "paid 1", "paid 3"]
    assert list(runner.held()) == []
    assert [(it.actor, it.action) for it in runner.erasures()] == [("ann", "drop-held")] * 2


def test_old_held_events_are_dropped_together(start, clock):
    runner = start(node().build())
    runner.publish_all([Paid("k", 1), Paid("l"), Asked("a")])
    clock.advance(DAY)
    runner.publish(Paid("k", 2))
    for wrong in {}, {"event_id": "e", "older_than": DAY}:
        assert "either" in admin(runner).drop_held("node", **wrong).failure()
    assert "no saga" in admin(runner).drop_held("other", older_than=DAY).failure()
    assert admin(runner).drop_held("node", older_than=DAY) == Success(3)
    assert [it.event for it in runner.held()] == [Paid("k", 2)]
    assert runner.store.count(Query(statuses=(KEY,))) == 1
    assert admin(runner).erase("node", "a") == Success(1)
