"""The store behind PgBouncer in transaction mode, whose sessions the application shares."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from occurrent_saga import Disposition, StoreError
from occurrent_saga.testing import StoreContract
from tests.runtime.support import Do, Opened, Told, eventually
from tests.servers.postgres import PgBouncer, Postgres, require_pgbouncer
from tests.stores.postgres_support import Sandbox

SESSIONS = 3
SESSION_STATE = """
    SELECT pg_backend_pid(),
        ARRAY(SELECT name || '=' || setting FROM pg_settings WHERE source = 'session'
              AND name <> 'application_name'),
        ARRAY(SELECT statement FROM pg_prepared_statements),
        ARRAY(SELECT pg_listening_channels()),
        ARRAY(SELECT objid FROM pg_locks WHERE locktype = 'advisory')
"""


@pytest.fixture(scope="module")
def server():
    """With defaults that the store must override in each of its transactions."""
    require_pgbouncer()
    unsafe = {"default_transaction_isolation": "serializable", "synchronous_commit": "off"}
    with Postgres(fsync="off", **unsafe) as server:
        yield server


@pytest.fixture
def pooled(server):
    with PgBouncer(server, SESSIONS) as pooler, Sandbox(pooler.dsn) as sandbox:
        yield sandbox


class TestContract(StoreContract):
    @pytest.fixture
    def open_store(self, pooled):
        return pooled.store


def test_nothing_is_left_on_the_applications_sessions(pooled):
    pooled.runner().start()
    publisher = pooled.runner(dispatch=False)
    for number in range(10):
        publisher.publish(Opened(str(number), send=("x",), end=True), id=str(number))
    eventually(lambda: len(pooled.sent) == 10)
    publisher.store.prune(2**62, None)
    reader = pooled.runner(store=pooled.store(read_only=True))
    with pytest.raises(StoreError, match="read-only"):
        reader.publish(Opened("refused"))

    with ExitStack() as held:  # An open transaction keeps its session, so these are all of them.
        clients = [held.enter_context(psycopg.connect(pooled.dsn)) for _ in range(SESSIONS)]
        states = [client.execute(SESSION_STATE).fetchone() for client in clients]
    assert len({process for process, *_ in states}) == SESSIONS
    assert [left for _, *left in states] == [[[], [], [], []]] * SESSIONS


def test_each_transaction_has_the_stores_settings(pooled):
    runner = pooled.runner()
    pooled.sql(
        "CREATE TABLE {0}.seen (n serial, settings text);"
        "CREATE FUNCTION {0}.look() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
        " INSERT INTO {0}.seen (settings) SELECT string_agg(current_setting(name), ', ')"
        " FROM unnest('{{synchronous_commit,transaction_isolation,lock_timeout}}'::text[]) name;"
        " RETURN NULL; END $$;"
        "CREATE CONSTRAINT TRIGGER look AFTER INSERT OR UPDATE ON {0}.saga_instances"
        " INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {0}.look()"
    )
    runner.publish(Opened("a", send=("x",)))
    runner.run_pending()  # A claim, and a completion.
    assert pooled.sql("SELECT settings FROM {}.seen ORDER BY n") == [
        (f"{durable}, read committed, 10ms",) for durable in ("on", "off", "off")
    ]


def test_stores_that_open_at_once_create_one_schema(pooled):
    together = Barrier(6)

    def publish(number):
        together.wait()
        pooled.runner().publish(Opened(str(number)))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(publish, range(6)))
    assert len(list(pooled.runner().instances())) == 6


def test_workers_send_what_publishers_store_in_order_and_once(pooled, server):
    sent = []
    for _ in range(2):
        pooled.runner(lambda command, _: sent.append(command)).start()
    direct = pooled.runner(store=pooled.store(server.dsn), dispatch=False)
    publisher = pooled.runner(dispatch=False)
    for number in range(30):
        publisher.publish(Opened(str(number), send=("a", "b")))
        direct.publish(Told(str(number), send=("c",)))
    eventually(lambda: len(set(sent)) == 90)
    assert sorted(sent, key=lambda command: int(command.key)) == [
        Do(str(number), what) for number in range(30) for what in "abc"
    ]


def test_an_event_commits_or_rolls_back_with_a_pooled_transaction(pooled):
    runner = pooled.runner()
    connection = pooled.connect()
    runner.publish(Opened("kept"), within=connection)
    connection.commit()
    runner.publish(Opened("undone"), within=connection)
    connection.rollback()
    assert [instance.id for instance in runner.instances()] == ["kept"]


def test_a_lost_acknowledgement_is_settled_without_ending_a_session(pooled):
    relay = pooled.relay()
    runner = pooled.runner(store=pooled.store(relay.dsn))
    runner.publish(Opened("a"))
    sessions = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend'"
    with psycopg.connect(pooled.dsn) as application:
        before = set(application.execute(sessions))
    relay.cut(b"COMMIT", "answer", after=b"in doubt")
    assert runner.publish(Told("a", send=("in doubt",)))["puppet"] is Disposition.APPLIED
    runner.run_pending()
    assert (relay.cuts, pooled.sent) == (1, ["in doubt"])
    assert runner.instance("puppet", "a").state.inputs == 2
    assert before <= set(pooled.sql(sessions))


def test_a_commit_whose_session_is_ended_is_made_once(pooled, server):
    runner = pooled.runner()
    runner.publish(Opened("a"))
    waiting = "FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    with ThreadPoolExecutor(1) as pool, psycopg.connect(server.dsn) as rival:
        rival.execute(f"SELECT FROM {pooled.schema}.saga_instances FOR UPDATE")
        published = pool.submit(runner.publish, Told("a"))
        eventually(lambda: pooled.sql(f"SELECT pg_terminate_backend(pid) {waiting}"))
    assert published.result()["puppet"] is Disposition.APPLIED
    assert runner.instance("puppet", "a").state.inputs == 2


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_calls_just_after_a_restart_go_through(pooled, server, mode):
    runner = pooled.runner()
    runner.publish(Opened("a", send=("x",)))
    server.restart(mode)
    runner.publish(Told("a", send=("y",)))
    runner.run_pending()
    assert pooled.sent == ["x", "y"]


def test_a_database_set_read_only_is_not_written_to(pooled, server):
    pooled.sql("CREATE DATABASE {}")
    pooled.store(make_conninfo(server.dsn, dbname=pooled.schema))
    pooled.sql("ALTER DATABASE {} SET default_transaction_read_only = on")
    with pytest.raises(StoreError, match="read-only"):
        pooled.store(make_conninfo(pooled.dsn, dbname=pooled.schema))
