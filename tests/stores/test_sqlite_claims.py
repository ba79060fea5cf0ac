"""Workers on one SQLite file, and what a poll costs them."""

import sqlite3
from contextlib import ExitStack, closing

import pytest

from occurrent_saga import SqliteStore
from occurrent_saga.stores import Batch, Kept, Query, RefusedError
from occurrent_saga.testing.contract.samples import (
    QUEUE,
    SCOPE,
    claim_of,
    event,
    quota,
    row,
    take,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sagas ?#%.db"


@pytest.fixture
def open_store(path):
    with ExitStack() as opened:
        yield lambda: opened.enter_context(closing(SqliteStore(path)))


@pytest.fixture
def connections(monkeypatch):
    """Each connection that is opened from now on."""
    connect, opened = sqlite3.connect, []

    def connect_and_note(*args, **options):
        opened.append(connect(*args, **options))
        return opened[-1]

    monkeypatch.setattr(sqlite3, "connect", connect_and_note)
    return opened


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def test_a_worker_whose_file_is_deleted_notices_and_its_claims_pass_on(open_store, path):
    store, other = open_store(), open_store()
    store.commit(Batch(created=[a := row("a", ready=1), b := row("b", ready=2)]))
    worker = store.join()
    take(store, worker, 1)
    path.with_name(f"{path.name}-worker-{worker}").unlink()
    assert not store.holds(worker)
    claims = other.poll(other.join(), SCOPE, [quota(1)]).claims
    assert claims == [claim_of(a, orphaned=True)]
    assert take(store, worker) == [] and not store.holds(worker)
    assert store.poll(store.join(), SCOPE, [quota(9)]).claims == [claim_of(b)]


def test_a_worker_whose_row_is_deleted_claims_nothing_and_notices(open_store, path):
    store = open_store()
    store.commit(Batch(created=[row("a", ready=1)]))
    worker = store.join()
    sql(path, "DELETE FROM saga_workers")
    assert take(store, worker) == [] and not store.holds(worker)


def test_a_poll_with_no_quotas_sees_a_dead_workers_rows_without_the_write_lock(open_store, path):
    store = open_store()
    store.commit(Batch(created=[row("a", ready=1)]))
    worker, dead = store.join(), store.join()
    take(store, dead)
    path.with_name(f"{path.name}-worker-{dead}").unlink()
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        assert store.poll(worker, SCOPE, []).queues == {QUEUE: 1}


def test_other_queues_and_sagas_cost_a_poll_nothing(open_store, connections):
    def steps_after(count):
        cause = event(str(count))
        rows = [
            row(f"{count}-{number}", saga=saga, queue="busy", ready=number, due=due)
            for saga, due in (("s", 50), ("foreign", 1))
            for number in range(count)
        ]
        rows.append(row(str(count), ready=1))
        store.commit(Batch([cause], created=rows, kept=[Kept("foreign", cause)] * count))
        steps.clear()
        assert len(store.poll(worker, SCOPE, [quota(9)]).claims) == 1
        assert store.due(SCOPE, 10, 9) == [] and store.count(Query(due_by=0)) == 0
        return len(steps)

    store, steps = open_store(), []
    connections[-1].set_progress_handler(lambda: steps.append(1), 10)
    worker = store.join()
    after_few = steps_after(3)
    assert steps_after(3000) <= 2 * after_few


def test_a_page_of_a_prefix_costs_the_same_wherever_it_begins(open_store, connections):
    def steps_after(id):
        steps.clear()
        assert len(store.select(Query(saga="s", id_prefix="k"), 10, ("s", id))) == 10
        return len(steps)

    store, steps = open_store(), []
    store.commit(Batch(created=[row(f"{kind}{n:04}") for kind in "jk" for n in range(2000)]))
    connections[-1].set_progress_handler(lambda: steps.append(1), 10)
    assert max(map(steps_after, ["a", "k0000", "k1900"])) < 100


@pytest.mark.parametrize("each", [0, 1, 333, 334, 1200])
def test_rows_of_other_statuses_are_left_out_however_many_they_are(open_store, each):
    wanted, others = ("completed", "gone"), ("active", "failed", "parked")
    sizes = dict.fromkeys(wanted, 4) | dict.fromkeys(others, each)
    rows = [row(f"{n}-{it}", status=it) for it, size in sizes.items() for n in range(size)]
    store = open_store()
    store.commit(Batch(created=rows))
    assert store.count(Query(statuses=wanted)) == 8
    assert store.count(Query(statuses=others)) == 3 * each
    assert store.count(Query(statuses=())) == 0
    ids = [it.id for it in store.select(Query(statuses=wanted), 99)]
    assert ids == [f"{n}-{it}" for n in range(4) for it in wanted]


def test_counting_nearly_all_rows_does_not_visit_each(open_store, connections):
    store, steps = open_store(), []
    rows = [row(str(number)) for number in range(5000)]
    store.commit(Batch(created=[*rows, row("other", status="gone")]))
    connections[-1].set_progress_handler(lambda: steps.append(1), 10)
    assert store.count(Query()) == 5000
    assert len(store.select(Query(), 10)) == 10
    assert len(steps) < 200


def test_a_value_that_the_file_will_never_take_is_refused(open_store, connections, path):
    store = open_store()
    connections[-1].setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10_000)
    sql(
        path,
        "CREATE TRIGGER mine BEFORE INSERT ON saga_instances WHEN NEW.step = 'raise'"
        " BEGIN SELECT RAISE(ABORT, 'no'); END",
    )
    for bad in (row("a", state="x" * 20_000), row("a", due=2**63), row("a", step="raise")):
        with pytest.raises(RefusedError):
            store.commit(Batch([event("e")], created=[bad]))
    assert store.seen([("shop", "e")]) == set()
