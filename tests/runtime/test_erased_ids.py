"""A transaction that is begun again under an erased id is no repeat of the first."""

import pytest
from attrs import evolve, frozen
from returns.result import Failure, Success

from occurrent_saga import END, Admin, Envelope, Issue, Reply, Runner, Spawn, flow, on, transaction
from occurrent_saga.stores.values import ERASED_ID, Query
from tests.runtime.effects import Began, node
from tests.runtime.support import DAY, Do
from tests.runtime.test_erase import ANN, contents, in_memory


@frozen
class Cart:
    lines: tuple[int, ...] = (1, 2)


@frozen
class Refunded:
    pass


@frozen
class Ordered:
    id: str


class Shop:
    """Its transaction makes three calls, fails, and undoes them."""

    def __init__(self, **options):
        self.keys = []
        self.checkout = (
            transaction("checkout", entity=Cart, **options)
            .step("charge", self.call, undo=self.refund)
            .each("reserve", self.call, items=lambda cart: cart.lines, undo=self.call)
            .step("ship", lambda *_: Failure("no"))
            .build()
        )

    def call(self, given, context):
        self.keys.append(context.idempotency_key)
        return Success(given)

    def refund(self, cart, context):
        self.call(cart, context)
        return Reply(Refunded())

    def run(self, runner, id=ANN):
        before = len(self.keys)
        runner.begin(self.checkout, Cart(), id=id)
        runner.run_pending()
        return set(self.keys[before:])


def refunds(runner):
    return sum(it.event == Refunded() for it in runner.events())


@pytest.mark.parametrize("key", [None, lambda id, step, direction: f"{len(id)}{step}{direction}"])
def test_each_life_has_keys_and_replies_of_its_own(start, key):
    shop = Shop(key=key)
    runner = start(shop.checkout)
    other = start(shop.checkout)
    for _ in range(3):
        assert len(shop.run(runner)) == 6
        assert shop.run(other) == set()
        assert refunds(runner) == 1
        assert Admin(other, actor="dpo").erase("checkout", ANN) == Success(1)
    assert len(set(shop.keys)) == 18
    assert ANN not in contents(runner.store)


def test_any_other_id_keeps_the_keys_of_a_fresh_store_as_does_a_forgotten_one(start, clock):
    shop = Shop()
    with Runner([shop.checkout]) as fresh:
        usual = {id: shop.run(fresh, id) for id in (ANN, "bob")}
    runner = start(shop.checkout)
    admin = Admin(runner, actor="dpo")
    assert shop.run(runner) == usual[ANN]
    admin.erase("checkout", ANN).unwrap()
    assert shop.run(runner, "bob") == usual["bob"]
    clock.advance(DAY)
    admin.prune(DAY, forget_after=2 * DAY).unwrap()
    assert runner.store.count(Query(statuses=(ERASED_ID,))) == 1
    assert runner.stats().tallies[0].count == 1
    admin.prune(DAY, forget_after=DAY).unwrap()
    assert shop.run(runner) == usual[ANN]


@in_memory
def test_an_operators_cancel_of_each_life_has_a_reply_of_its_own(start):
    shop = Shop()
    waiting = (
        transaction("checkout", entity=Cart)
        .step("charge", shop.call, undo=shop.refund)
        .wait_for("ordered", Ordered, by=lambda it: it.id, key=lambda _: "k")
        .build()
    )
    runner = start(waiting)
    admin = Admin(runner, actor="dpo")
    for _ in range(2):
        runner.begin_all(waiting, [Envelope(Cart(), id=ANN), Envelope(Cart(), id=ANN)])
        runner.run_pending()
        admin.cancel("checkout", ANN).unwrap()
        runner.run_pending()
        assert refunds(runner) == 1
        admin.erase("checkout", ANN).unwrap()
    assert len(set(shop.keys)) == len(shop.keys) == 4


@pytest.mark.parametrize("is_kept", [False, True])
def test_so_has_a_child_that_is_spawned_under_its_old_id(start, is_kept):
    shop = Shop()
    orders = (
        flow("orders")
        .correlate_all(lambda event: event.id)
        .starts_on(Ordered, lambda it: [Spawn("checkout", Cart(), id=it.id, detached=True)])
        .step("open", on(Ordered, then=END))
        .build()
    )
    worker = start(orders, shop.checkout)
    runner = start(orders) if is_kept else worker
    for _ in range(2):
        runner.publish_all([Ordered(ANN), Ordered(ANN)])
        worker.run_pending()
        assert refunds(worker) == 1
        assert Admin(runner, actor="dpo").erase("orders", ANN) == Success(2)
    assert len(set(shop.keys)) == len(shop.keys) == 12


@in_memory
def test_a_timer_that_a_migration_arms_gives_new_keys_in_each_life(start, sent, clock):
    def version(number):
        reminding = node(version=number).react_on_timeout("end", lambda *_: [Issue(Do("a", "x"))])
        return reminding.build()

    old = start(version(1))
    new = start(version(1), version(2))
    admin = Admin(new, actor="ops")
    for _ in range(2):
        old.publish(Began("a"))
        report = admin.migrate(
            "node", lambda it: evolve(it, timers={"end": clock.now()}), from_version=1
        )
        assert report.unwrap().migrated == 1
        new.run_pending()
        admin.erase("node", "a").unwrap()
    assert len(set(sent.keys)) == len(sent) == 2
