"""An operator can list the events that are held, and drop them."""

from attrs import frozen
from returns.result import Success

from occurrent_saga import Admin, Disposition, Envelope, Reader, transaction
from occurrent_saga.stores.values import KEY, Query
from occurrent_saga.testing import To, scenario
from tests.runtime.effects import Asked, Began, Paid, node, seen
from tests.runtime.support import DAY, MINUTE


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


def admin(runner):
    return Admin(runner, actor="ann")


def test_a_callback_after_its_wait_is_listed_and_once_dropped_answers_no_other(start, clock):
    runner = start(PAYMENT)
    runner.begin(PAYMENT, Invoice("k"), id="first")
    clock.advance(2 * MINUTE)
    assert runner.publish(Paid("k", 1))["payment"] is Disposition.HELD
    (held,) = runner.held()
    assert held.event == Paid("k", 1)
    assert admin(runner).drop_held("payment", held.id) == Success(1)
    runner.begin(PAYMENT, Invoice("k"), id="second")
    assert runner.instance(PAYMENT, "second").step == "paid"
    runner.publish(Paid("k", 2))
    assert runner.result(PAYMENT, "second") == Success(Invoice("k", 2))


def test_a_scenario_shows_that_a_callback_which_is_not_dropped_answers_the_next_run():
    after = (
        scenario(PAYMENT)
        .given(To(Invoice("k"), saga_id="first"), MINUTE, Paid("k", 1))
        .when(To(Invoice("k"), saga_id="second"))
        .of(PAYMENT, "second")
    )
    assert after.then_completed().state.entity == Invoice("k", 1)


def test_of_the_events_that_a_subscriber_has_left_only_those_not_dropped_go_on(start):
    runner = start(node().build())
    events = [Paid("k", 1, ("end",)), Paid("k", 2), Paid("k", 3)]
    runner.publish_all([*(Envelope(it, id=it.amount) for it in events), Began("a", ("hold k",))])
    assert [it.event for it in runner.held()] == events[1:]
    assert admin(runner).drop_held("node", 2) == Success(1)
    runner.publish(Began("b", ("hold k",)))
    assert (seen(runner, "a"), seen(runner, "b")) == (["paid 1"], ["paid 3"])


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
