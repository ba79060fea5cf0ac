"""Threads that publish at once share commits, and each still gets its own answer."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event, Semaphore
from time import sleep

import pytest

from examples.orders import OrderCommand, OrderPlaced, PaymentReserved, by_flow
from occurrent_saga import Disposition, StoreError
from occurrent_saga.stores.interface import RefusedError, RewoundError
from tests.runtime.faulty import Crash


class Gated:
    """A store whose first commit waits until it is let through. `fault` may fail the later ones."""

    def __init__(self, store):
        self.store = store
        self.entered = Event()
        self.opened = Event()
        self.batches = []
        self.fault = lambda batch: None

    def commit(self, batch):
        self.batches.append(batch)
        if not self.entered.is_set():
            self.entered.set()
            assert self.opened.wait(30)
        else:
            self.fault(batch)
        self.store.commit(batch)

    def __getattr__(self, name):
        return getattr(self.store, name)


@pytest.fixture
def store(open_store):
    return Gated(open_store())


@pytest.fixture
def runner(start, store):
    return start(by_flow, store=store, handlers={OrderCommand: lambda *_: None})


@pytest.fixture
def together(runner, store):
    """Publishes events, each with its id, from threads that all wait behind one commit."""

    def together(*events):
        started = Semaphore(0)

        def publish(event, id):
            started.release()
            return runner.publish(event, id=id)

        with ThreadPoolExecutor(len(events) + 1) as threads:
            threads.submit(runner.publish, OrderPlaced("first", 1))
            assert store.entered.wait(30)
            answers = [threads.submit(publish, *each) for each in events]
            assert all(started.acquire(timeout=30) for _ in events)
            sleep(0.02)
            store.opened.set()
        return [answer.exception() or answer.result() for answer in answers]

    return together


def placed(*names):
    return [(OrderPlaced(name, 1), name) for name in names]


def ids(runner):
    return "".join(it.id for it in runner.instances() if it.id != "first")


def test_they_share_commits(runner, store):
    store.entered.set()
    store.fault = lambda batch: sleep(0.005)
    names = [f"{n:03}" for n in range(200)]
    with ThreadPoolExecutor(16) as threads:
        receipts = threads.map(runner.publish, [OrderPlaced(name, 1) for name in names])
    assert [it.deliveries[0].saga_id for it in receipts] == names
    assert ids(runner) == "".join(names)
    assert len(store.batches) < 100


def test_one_event_from_many_threads_is_new_to_just_one(together, runner):
    receipts = together(*placed(*"aaab"))
    assert sorted(it.duplicate for it in receipts) == [False, False, True, True]
    assert runner.instance(by_flow, "a").version == 1


def test_events_for_one_instance_are_each_applied_to_what_the_other_left(together, runner, store):
    store.entered.set()
    runner.publish(OrderPlaced("a", 1))
    store.entered.clear()
    receipts = together(*[(PaymentReserved("a"), f"paid-{n}") for n in range(3)])
    assert {it.deliveries[0].disposition for it in receipts} == {Disposition.APPLIED}
    assert [it.version for it in runner.instances() if it.id == "a"] == [4]
    assert runner.instance(by_flow, "a").unsent == 2


def test_an_event_that_the_store_refuses_fails_no_other(together, runner, store):
    def refuse(batch):
        if any(event.id == "b" for event in batch.events):
            raise RefusedError("Not that one.")

    store.fault = refuse
    answers = together(*placed(*"abc"))
    assert [type(it).__name__ for it in answers] == ["Receipt", "RefusedError", "Receipt"]
    assert ids(runner) == "ac"


@pytest.mark.parametrize("error", [StoreError("It may or may not be stored."), Crash()])
def test_a_commit_in_doubt_is_reported_to_all_and_not_repeated(together, runner, store, error):
    def store_and_fail(batch):
        store.store.commit(batch)
        raise error

    store.fault = store_and_fail
    answers = together(*placed(*"abc"))
    assert all(it is error or "may or may not be stored" in str(it) for it in answers)
    store.fault = lambda batch: None
    assert all(it.duplicate for it in together(*placed(*"abc")))
    assert ids(runner) == "abc"


def test_what_was_decided_before_a_rewind_is_decided_again(together, runner, store):
    def rewind_once(batch):
        store.fault = lambda batch: None
        raise RewoundError("The server has failed over.")

    store.fault = rewind_once
    assert not any(it.duplicate for it in together(*placed(*"abc")))
    lost = {id(row) for row in store.batches[1].created}
    assert not any(id(row) in lost for batch in store.batches[2:] for row in batch.created)
    assert ids(runner) == "abc"


def test_a_commit_that_hangs_holds_up_no_other_thread(runner, store):
    with ThreadPoolExecutor(2) as threads:
        threads.submit(runner.publish, OrderPlaced("first", 1))
        assert store.entered.wait(30)
        try:
            assert not threads.submit(runner.publish, OrderPlaced("a", 1)).result(10).duplicate
        finally:
            store.opened.set()
