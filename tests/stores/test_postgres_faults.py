"""Dropped connections, restarts and crashes of the server."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
from psycopg.conninfo import make_conninfo

from occurrent_saga import Disposition, Handler, Status, StoreError
from occurrent_saga.stores import Batch, Event
from occurrent_saga.testing.contract.samples import SCOPE, claim_of, quota, row, take
from tests.runtime.support import HOUR, SECOND, Opened, Sent, Told, eventually
from tests.servers.postgres import Postgres, require_postgres
from tests.stores.postgres_support import Sandbox

LOSSES = pytest.mark.parametrize("lose", ["request", "answer"])


@pytest.fixture(scope="module")
def own_server():
    require_postgres()
    with Postgres(fsync="off", autovacuum="off", bgwriter_lru_maxpages=0) as server:
        yield server


@pytest.fixture
def fragile(own_server):
    with Sandbox(own_server.dsn) as sandbox:
        yield sandbox


@LOSSES
def test_a_commit_that_is_cut_off_is_stored_once_and_reported_as_it_was(postgres, lose):
    relay = postgres.relay()
    runner = postgres.runner(store=postgres.store(relay.dsn))
    runner.publish(Opened("a"))
    relay.cut(b"in doubt", lose)
    receipt = runner.publish(Told("a", send=("in doubt",)))
    runner.run_pending()
    assert (relay.cuts, receipt["puppet"], postgres.sent) == (1, Disposition.APPLIED, ["in doubt"])
    assert runner.instance("puppet", "a").state.inputs == len(list(runner.events())) == 2


def test_a_request_that_arrives_after_its_retry_does_nothing(postgres):
    relay = postgres.relay()
    store = postgres.store(relay.dsn)
    relay.cut(b"in doubt", "request")
    store.commit(Batch(events=[Event("", "e", "in doubt", None, 0, None, None, None)]))
    store.prune(1, 1)  # Now nothing in the tables would stop it.
    relay.deliver_late()
    assert postgres.sql("SELECT * FROM {}.saga_events") == []


def test_a_claim_that_arrives_late_takes_nothing(postgres):
    relay = postgres.relay()
    store = postgres.store(relay.dsn)
    worker = store.join()
    take(store, worker)
    relay.cut(worker.encode(), "request")
    assert take(store, worker) == []
    postgres.store().commit(Batch(created=[row("a", ready=1)]))
    relay.deliver_late()
    assert postgres.sql("SELECT owner FROM {}.saga_instances") == [(None,)]


def test_a_claim_whose_answer_is_lost_still_tells_of_the_worker_that_died(postgres):
    relay = postgres.relay()
    store = postgres.store(relay.dsn)
    store.commit(Batch(created=[orphan := row("a", ready=1), free := row("b", ready=2)]))
    dead, worker = store.join(), store.join()
    store.poll(dead, SCOPE, [quota(1, repeatable=True)])
    store.leave(dead)
    relay.cut(worker.encode(), "answer")
    claims = store.poll(worker, SCOPE, [quota(2)]).claims
    assert claims == [claim_of(orphan, orphaned=True, repeatable=True), claim_of(free)]
    assert relay.cuts == 1


def test_a_release_that_arrives_late_frees_nothing(postgres):
    relay = postgres.relay()
    store = postgres.store(relay.dsn)
    worker = store.join()
    store.release(worker, [])
    relay.cut(worker.encode(), "request")
    store.release(worker, [])
    postgres.store().commit(Batch(created=[row("a", ready=1)]))
    assert take(store, worker)
    relay.deliver_late()
    assert postgres.sql("SELECT owner FROM {}.saga_instances") == [(worker,)]


@LOSSES
def test_a_role_that_logs_in_as_another_recovers_from_a_cut(postgres, lose):
    postgres.sql(
        "CREATE ROLE {0}; CREATE SCHEMA AUTHORIZATION {0};"
        "CREATE ROLE {0}_login LOGIN IN ROLE {0}; ALTER ROLE {0}_login SET role = {0}"
    )
    relay = postgres.relay()
    store = postgres.store(make_conninfo(relay.dsn, user=f"{postgres.schema}_login"))
    runner = postgres.runner(store=store)
    relay.cut(b"in doubt", lose)
    assert runner.publish(Opened("in doubt"))["puppet"] is Disposition.STARTED
    assert (relay.cuts, len(list(runner.events()))) == (1, 1)


@contextmanager
def standby_away(sandbox):
    """Durable commits wait for a synchronous standby until the block ends."""
    sandbox.sql("ALTER SYSTEM SET synchronous_standby_names = 'away'")
    try:
        sandbox.sql("SELECT pg_reload_conf()")
        eventually(lambda: waits_for_standby(sandbox))
        yield
    finally:
        sandbox.sql("ALTER SYSTEM RESET synchronous_standby_names")
        sandbox.sql("SELECT pg_reload_conf()")


def waits_for_standby(sandbox):
    """Whether a commit does. The server takes a moment to act on the setting."""
    probe = sandbox.connect(autocommit=True, application_name="probe")
    waiting = "FROM pg_stat_activity WHERE application_name = 'probe' AND wait_event = 'SyncRep'"
    with ThreadPoolExecutor(1) as pool:
        commit = pool.submit(probe.execute, "SELECT pg_logical_emit_message(true, '', '')")
        while not commit.done():
            if sandbox.sql(f"SELECT pg_cancel_backend(pid) {waiting}"):
                return True
    return False


def until_waiting_for_standby(sandbox, call, but=None):
    """Gives the session that waits. Fails if `call` returns instead."""
    waiting = f"wait_event = 'SyncRep' AND pid <> {but or 0}"
    eventually(lambda: call.done() or sandbox.sessions(waiting))
    assert not call.done(), call.result()
    return sandbox.sessions(waiting)[0][0]


def test_a_cut_commit_that_no_standby_has_is_reported_as_in_doubt(fragile):
    relay = fragile.relay()
    runner = fragile.runner(store=fragile.store(relay.dsn, busy_timeout=SECOND))
    with ThreadPoolExecutor(1) as pool, standby_away(fragile):
        published = pool.submit(runner.publish, Opened("a"), id="e")
        until_waiting_for_standby(fragile, published)
        relay.drop_clients()
        with pytest.raises(StoreError, match="may or may not be stored"):
            published.result(60)
    runner.publish(Opened("a"), id="e")
    assert runner.instance("puppet", "a").state.inputs == 1


@pytest.mark.parametrize("stop", ["pg_terminate_backend", "pg_cancel_backend"])
def test_a_commit_that_stopped_waiting_for_its_standby_is_not_reported_yet(fragile, stop):
    runner = fragile.runner()
    with ThreadPoolExecutor(1) as pool, standby_away(fragile):
        published = pool.submit(runner.publish, Opened("a"))
        first = until_waiting_for_standby(fragile, published)
        fragile.sql(f"SELECT {stop}({first})")
        until_waiting_for_standby(fragile, published, but=first)
    assert published.result()["puppet"] is Disposition.STARTED
    assert runner.instance("puppet", "a").state.inputs == 1


def test_an_event_that_no_standby_has_is_not_called_a_duplicate_yet(fragile):
    runner = fragile.runner()
    with ThreadPoolExecutor(1) as pool, standby_away(fragile):
        connection = fragile.connect(options="-c synchronous_commit=local")
        runner.publish(Opened("a"), id="e", within=connection)
        connection.commit()
        repeated = pool.submit(runner.publish, Opened("a"), id="e")
        until_waiting_for_standby(fragile, repeated)
    assert repeated.result().duplicate


@LOSSES
def test_a_claim_that_is_cut_off_strands_no_work(postgres, lose):
    relay = postgres.relay()
    runner = postgres.runner(store=postgres.store(relay.dsn))
    runner.run_pending()
    runner.publish(Opened("a", send=("x",)))
    relay.cut(postgres.sql("SELECT id FROM {}.saga_workers")[0][0].encode(), lose)
    assert runner.run_pending() is None
    assert (relay.cuts, postgres.sent) == (1, ["x"])


@LOSSES
@pytest.mark.parametrize("moment", ["intent", "outcome"])
def test_a_call_that_must_not_be_repeated_is_made_once_across_a_cut(postgres, lose, moment):
    relay = postgres.relay()
    sent = Sent(x=lambda *_: moment == "outcome" and relay.cut(b"puppet", lose))
    runner = postgres.runner(Handler(sent, once=True), store=postgres.store(relay.dsn))
    runner.publish(Opened("a", send=("x",)))
    if moment == "intent":
        relay.cut(b"calling", lose)
    runner.run_pending()
    instance = runner.instance("puppet", "a")
    assert (relay.cuts, sent, instance.status, instance.unsent) == (1, ["x"], Status.ACTIVE, 0)


def test_listening_resumes_after_its_connection_drops(postgres):
    store, publisher = postgres.store(), postgres.runner()
    before = store.changes()
    assert store.changes() == before
    postgres.sql(f"SELECT pg_terminate_backend({postgres.sessions('query ~ $$^LISTEN$$')[0][0]})")
    eventually(lambda: store.changes() != before)
    before = store.changes()
    publisher.publish(Opened("a", send=("x",)))
    eventually(lambda: store.changes() != before)


def test_a_started_runner_finds_work_that_nobody_announced(postgres):
    postgres.runner().start()
    eventually(lambda: postgres.sessions("query ~ '^LISTEN'"))
    postgres.runner().publish(Opened("a", arm=(("A", HOUR),)))
    postgres.sql(
        "UPDATE {}.saga_instances SET due = 0, revision = revision + 1,"
        " progress = jsonb_set(progress::jsonb, '{{timers,A,0}}', '0')"
    )
    eventually(lambda: postgres.sent == ["A"])


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_plain_calls_just_after_a_restart_go_through(fragile, own_server, mode):
    runner = fragile.runner()
    runner.publish(Opened("a", send=("x",)))
    runner.run_pending()
    runner.publish(Told("a", send=("y",)))
    own_server.restart(mode)
    runner.publish(Told("a", send=("z",)))
    runner.run_pending()
    assert fragile.sent == ["x", "y", "z"]


def test_an_outage_is_waited_out_or_else_named(fragile, own_server):
    patient, started = fragile.runner(), fragile.runner().start()
    hasty = fragile.runner(store=fragile.store(busy_timeout=timedelta(milliseconds=100)))
    own_server.stop()
    with ThreadPoolExecutor(1) as pool:
        try:
            waiting = pool.submit(patient.publish, Opened("a", send=("x",)))
            with pytest.raises(StoreError, match=r"out of reach for 0.1 s.*refused"):
                hasty.publish(Opened("b"))
            with pytest.raises(StoreError, match=r"cannot be reached.*refused"):
                fragile.store()
        finally:
            own_server.start()
        assert waiting.result()["puppet"] is Disposition.STARTED
    eventually(lambda: fragile.sent == ["x"])
    assert [it.id for it in started.instances()] == ["a"]


@contextmanager
def crash_after(sandbox, server):
    """Takes back the block's last commits, if they did not wait for the disk."""
    ((writer,),) = sandbox.sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")
    os.kill(writer, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(writer, signal.SIGKILL)
        server.restart("immediate")


@pytest.mark.parametrize("first_news", ["poll", "commit"])
def test_a_claim_that_a_crash_brought_back_strands_no_work(fragile, own_server, first_news):
    # The handler's publish waits for the disk, and takes the claim there with it.
    sent = Sent(x=lambda *_: runner.publish(Opened("b")))
    runner = fragile.runner(sent, store=fragile.store(lease=HOUR))
    runner.run_pending()
    runner.publish(Opened("a", send=("x",)))
    with crash_after(fragile, own_server):
        runner.run_pending()
    assert fragile.sql("SELECT id FROM {}.saga_instances WHERE owner IS NOT NULL") == [("a",)]
    if first_news == "commit":
        runner.publish(Opened("c"))
    runner.run_pending()
    assert (sent, runner.instance("puppet", "a").unsent) == (["x", "x"], 0)


def test_what_a_crash_took_back_is_not_written_over_what_came_after(fragile, own_server):
    """Two histories reach the same revision. Only the one in the store has the mark of a call."""

    def second_call(*_):
        first.publish(Opened("b"))  # It learns of the crash through another instance.
        first.publish(Told("a"))
        marks.extend(
            fragile.sql("SELECT progress::jsonb ? 'calling' FROM {}.saga_instances WHERE id = 'a'")
        )

    first, marks = fragile.runner(store=fragile.store(lease=HOUR)), []
    second = fragile.runner(Handler(Sent(x=second_call), once=True))
    first.run_pending()
    first.publish(Opened("a", send=("x",)))
    with crash_after(fragile, own_server):
        first.run_pending()
    assert second.instance("puppet", "a").unsent == 1
    second.run_pending()
    assert marks == [(True,)]
