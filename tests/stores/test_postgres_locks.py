"""An open transaction delays only its own rows, and a value that is refused is named so."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from time import monotonic, sleep

import pytest
from msgspec.structs import replace

from occurrent_saga import StoreError
from occurrent_saga.stores import Batch, LockedError, RefusedError, Work
from occurrent_saga.stores.values import COMPLETED, GONE
from occurrent_saga.testing.contract.samples import (
    QUEUE,
    SCOPE,
    entry,
    event,
    ids,
    logged,
    quota,
    row,
    stored,
    successor,
    take,
)
from tests.runtime.support import eventually

A, B = row("a", ready=1), row("b", ready=2)


@pytest.fixture
def store(postgres):
    store = postgres.store(connections=2, lease=timedelta(seconds=2))
    store.commit(Batch(created=[A, B]))
    return store


def lock(postgres, store, *rows):
    """Gives a connection whose open transaction has changed these rows, and published an event."""
    connection = postgres.connect()
    store.within(connection).commit(Batch([event("open")], changed=list(map(successor, rows))))
    return connection


def test_a_write_that_may_not_wait_fails_at_once_and_stores_nothing(postgres, store):
    lock(postgres, store, B)
    began = monotonic()
    for batch in (Batch(changed=[successor(A), successor(B)]), Batch([event("open")])):
        with pytest.raises(LockedError):
            store.commit(replace(batch, wait=False))
    with pytest.raises(LockedError):
        store.reserve([A.key, B.key])
    assert monotonic() - began < 10
    assert (stored(store, A), logged(store)) == (A, [])


@pytest.mark.parametrize("ending", ["commit", "rollback"])
@pytest.mark.parametrize("again", [False, True])
def test_it_tells_which_rows_are_locked_or_being_created(postgres, store, ending, again):
    new = [row(f"new {number}") for number in range(30)]
    connection = lock(postgres, store, B)
    store.within(connection).commit(Batch(created=new))
    keys = [it.key for it in (B, *new)]
    assert store.locked(keys, again=again) == {*keys}
    assert store.locked([A.key, *keys, ("s", "absent")]) == {*keys}
    getattr(connection, ending)()
    assert store.locked(keys, again=again) == set()
    assert len(store.load([("s", "absent"), *keys])) == (31 if ending == "commit" else 1)


def test_writes_that_wait_keep_no_connection_row_or_heartbeat_from_others(postgres, store):
    worker = store.join()
    connection = lock(postgres, store, B)
    batch = Batch(changed=[successor(B)], created=[row("c")])
    with ThreadPoolExecutor(6) as pool:
        waiting = [pool.submit(store.commit, batch) for _ in range(5)]
        waiting.append(pool.submit(store.commit, Batch(changed=[successor(A), successor(B)])))
        sleep(2.5)
        assert not any(each.done() for each in waiting)
        store.commit(Batch([event("other")], changed=[successor(A)]))
        assert store.holds(worker) and logged(store) == [event("other")]
        connection.rollback()
    assert sum(each.exception() is None for each in waiting) == 1


def test_a_write_waits_no_longer_than_the_busy_timeout(postgres, store):
    lock(postgres, store, A)
    hasty = postgres.store(busy_timeout=timedelta(milliseconds=100))
    with pytest.raises(LockedError, match="stayed locked by another transaction"):
        hasty.commit(Batch(changed=[successor(A)]))


def test_a_poll_skips_a_locked_row_and_reports_it_as_left(postgres, store):
    worker = store.join()
    connection = lock(postgres, store, A)
    assert ids(take(store, worker, 1)) == ["b"]
    assert store.poll(worker, SCOPE, [quota(1)]) == Work([], {QUEUE: 1}, None)
    connection.rollback()
    assert ids(take(store, worker)) == ["a"]


def test_a_release_frees_what_it_can_reach(postgres, store):
    worker = store.join()
    take(store, worker)
    connection = lock(postgres, store, A)
    with pytest.raises(LockedError):
        store.release(worker, ())
    assert (stored(store, A).owner, stored(store, B).owner) == (worker, None)
    connection.commit()
    store.release(worker, ())
    assert stored(store, A).owner is None


@pytest.mark.parametrize("status", [COMPLETED, GONE])
def test_a_prune_leaves_a_locked_row_for_the_next(postgres, store, status):
    rows = [row(id, version=1, status=status) for id in "xy"]
    store.commit(Batch(entries=[entry(each, 1) for each in rows], created=rows))
    connection = lock(postgres, store, rows[0])
    assert store.prune(10, None) == 1
    connection.rollback()
    assert store.prune(10, None) == 1


def test_a_dropped_commit_that_is_still_running_is_settled_and_not_called_locked(postgres):
    relay = postgres.relay()
    store = postgres.store(relay.dsn)
    postgres.sql(
        "CREATE FUNCTION {0}.slow() RETURNS trigger LANGUAGE plpgsql AS"
        " $$ BEGIN PERFORM pg_sleep(1); RETURN NULL; END $$;"
        "CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON {0}.saga_events"
        " INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {0}.slow()"
    )
    with ThreadPoolExecutor(1) as pool:
        commit = pool.submit(store.commit, Batch([event("e")], wait=False))
        eventually(lambda: postgres.sessions("wait_event = 'PgSleep'"))
        relay.drop_clients()
        commit.result()
    assert logged(store) == [event("e")]


@pytest.mark.parametrize(
    "bad",
    [
        row("".join(f"{n * 2654435761 % 2**32:x}" for n in range(2000))),
        row("nul", state="\0"),
        row("far", due=2**63),
        row("checked", step="forbidden"),
        row("triggered", step="raise"),
    ],
    ids=["a key too long for an index", "NUL", "a number out of range", "a check", "a trigger"],
)
def test_a_value_that_the_database_will_never_take_is_refused(postgres, store, bad):
    postgres.sql(
        "ALTER TABLE {0}.saga_instances ADD CHECK (step <> 'forbidden');"
        "CREATE FUNCTION {0}.no() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no'; END $$;"
        "CREATE TRIGGER no BEFORE INSERT ON {0}.saga_instances FOR EACH ROW"
        " WHEN (NEW.step = 'raise') EXECUTE FUNCTION {0}.no()"
    )
    joined = store.within(postgres.connect())
    for each in (store, joined):
        with pytest.raises(RefusedError):
            each.commit(Batch([event("e")], created=[bad]))
    with pytest.raises(RefusedError):
        joined.load([A.key], max_bytes=1)
    assert joined.load([A.key]) == [A]


@pytest.mark.parametrize("code", ["disk_full", "out_of_memory", "too_many_connections"])
def test_a_fault_that_may_pass_is_no_refusal(postgres, store, code):
    postgres.sql(
        "CREATE FUNCTION {0}.no() RETURNS trigger LANGUAGE plpgsql AS"
        f" $$ BEGIN RAISE {code}; END $$;"
        "CREATE TRIGGER no BEFORE INSERT ON {0}.saga_events EXECUTE FUNCTION {0}.no()"
    )
    with pytest.raises(StoreError) as caught:
        store.commit(Batch([event("e")]))
    assert type(caught.value) is StoreError
