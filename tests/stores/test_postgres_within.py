"""Publishing inside the user's own transaction."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from threading import Event

import psycopg
import pytest
from attrs import frozen
from psycopg.conninfo import make_conninfo
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row
from returns.result import Success

from occurrent_saga import (
    STAY,
    Admin,
    AsyncRunner,
    Disposition,
    Envelope,
    ManualClock,
    Reply,
    Retry,
    Runner,
    Status,
    StoreError,
    flow,
    on,
    transaction,
)
from tests.runtime.effects import Asked, Began, Suspended, node, seen
from tests.runtime.support import HOUR, Count, Do, Opened, Told, boom, eventually, puppet


@frozen
class Padded(Told):
    padding: str = ""


@pytest.fixture
def runner(postgres):
    runner = postgres.runner()
    postgres.sql("CREATE TABLE {}.business (what text)")
    return runner


def write(postgres, connection):
    connection.execute(f"INSERT INTO {postgres.schema}.business VALUES ('row')")


def stored(postgres, runner):
    return len(postgres.sql("SELECT * FROM {}.business")), len(list(runner.events()))


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_write_and_its_event_commit_or_roll_back_together(postgres, runner, ending):
    connection = postgres.connect()
    runner.publish(Opened("a", send=("x",)), within=connection)  # It opens the transaction.
    write(postgres, connection)
    runner.publish_all([Told("a", send=("y",))], within=connection)
    runner.run_pending()
    assert (postgres.sent, runner.instance("puppet", "a")) == ([], None)
    getattr(connection, ending)()
    runner.run_pending()
    kept = ending == "commit"
    assert (stored(postgres, runner), postgres.sent) == (
        ((1, 2), ["x", "y"]) if kept else ((0, 0), [])
    )


def test_a_run_begins_with_the_transaction_and_wakes_a_worker(postgres):
    counting = transaction("count", entity=Count).query("one", lambda *_: Success(Count(1))).build()
    listener = postgres.store()
    with Runner([counting], store=postgres.store()) as runner:
        connection, before = postgres.connect(autocommit=True), listener.changes()
        with connection.transaction(force_rollback=True) as undone:
            runner.begin(counting, Count(), id="undone", within=undone)
        with connection.transaction() as kept:
            runner.begin(counting, Count(), id="kept", within=kept)
        eventually(lambda: listener.changes() != before)
        runner.run_pending()
        assert [(it.id, it.state.entity) for it in runner.instances()] == [("kept", Count(1))]


def test_the_connection_is_left_as_it_was(postgres, runner):
    connection = postgres.connect(row_factory=dict_row, cursor_factory=psycopg.ClientCursor)
    connection.execute("SET search_path = ''; CREATE TEMPORARY TABLE events (mine int)")
    show = "SELECT name, setting FROM pg_settings WHERE name !~ 'plpgsql'"
    settings = connection.execute(show).fetchall()
    for number in range(8):
        runner.publish(Opened("a", send=("x",)), id=number, within=connection)
    assert connection.execute(show).fetchall() == settings
    assert connection.execute("SELECT * FROM pg_prepared_statements").fetchall() == []
    connection.commit()
    assert stored(postgres, runner) == (0, 8)


def test_a_conflict_is_tried_again_without_aborting_the_transaction(postgres, runner):
    first, second = postgres.connect(), postgres.connect(application_name=postgres.schema)
    runner.publish(Opened("a"), within=first)
    write(postgres, second)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(runner.publish, Opened("a"), within=second)
        postgres.until_blocked()
        first.commit()
        assert waiting.result()["puppet"] is Disposition.APPLIED
    second.commit()
    assert stored(postgres, runner) == (1, 2)


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
@pytest.mark.parametrize("key", ["old", "new"])
def test_a_conflict_under_a_fixed_snapshot_is_an_error_and_not_a_loop(postgres, runner, level, key):
    runner.publish(Opened("old"))
    connection = postgres.connect()
    connection.execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
    write(postgres, connection)
    runner.publish(Opened(key))
    with pytest.raises(StoreError, match="Roll your transaction back"):
        runner.publish(Told(key), within=connection)
    assert connection.info.transaction_status is TransactionStatus.INTRANS


def test_a_deadlock_with_the_users_own_locks_is_an_error_and_not_a_loop(postgres, runner):
    first = postgres.connect(application_name=postgres.schema, options="-c deadlock_timeout=1min")
    second = postgres.connect(options="-c deadlock_timeout=10ms")
    runner.publish(Opened("a"), within=first)
    runner.publish(Opened("b"), within=second)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(runner.publish, Opened("b"), within=first)
        postgres.until_blocked()
        with pytest.raises(StoreError, match="Roll your transaction back"):
            runner.publish(Opened("a"), within=second)
        second.rollback()
        assert waiting.result()["puppet"] is Disposition.STARTED


def test_what_cannot_be_joined_is_refused(postgres, runner):
    postgres.sql("CREATE DATABASE {}")
    elsewhere = postgres.connect(dbname=postgres.schema)
    with pytest.raises(StoreError, match="not in this database"):
        runner.publish(Opened("a"), within=elsewhere)
    elsewhere.rollback()
    postgres.store(make_conninfo(postgres.dsn, dbname=postgres.schema))
    with pytest.raises(StoreError, match="not in the database of the connection"):
        runner.publish(Opened("a"), within=elsewhere)
    with pytest.raises(StoreError, match="no transaction to join"):
        runner.publish(Opened("a"), within=postgres.connect(autocommit=True))
    with pytest.raises(TypeError, match="psycopg connection or transaction, not str"):
        runner.publish(Opened("a"), within=postgres.dsn)
    with pytest.raises(StoreError, match="read-only"):
        reader = postgres.runner(store=postgres.store(read_only=True))
        reader.publish(Opened("a"), within=postgres.connect())
    assert stored(postgres, runner) == (0, 0)


def test_an_async_runner_joins_an_async_connection(postgres, runner):
    async def main():
        async with (
            AsyncRunner([puppet().build()], store=postgres.store(), dispatch=False) as mine,
            await psycopg.AsyncConnection.connect(postgres.dsn) as connection,
        ):
            async with connection.transaction(force_rollback=True) as undone:
                await mine.publish(Opened("undone"), within=undone)
            await mine.publish(Opened("kept"), within=connection)
            with pytest.raises(TypeError, match="AsyncRunner"):
                mine.sync.publish(Opened("blocking"), within=connection)

    asyncio.run(main())
    assert [it.id for it in runner.instances()] == ["kept"]


def test_a_cancelled_caller_leaves_nothing_behind_its_rollback(postgres, runner):
    async def publish(mine, connection):
        async with connection.transaction():
            await mine.publish(Opened("a"), id="cancelled", within=connection)

    async def main():
        async with (
            AsyncRunner([puppet().build()], store=postgres.store(), dispatch=False) as mine,
            await psycopg.AsyncConnection.connect(postgres.dsn, autocommit=True) as connection,
        ):
            task = asyncio.create_task(publish(mine, connection))
            await asyncio.to_thread(postgres.until_blocked)
            task.cancel()
            await asyncio.sleep(0.01)
            rival.rollback()
            with pytest.raises(asyncio.CancelledError):
                await task

    rival = postgres.connect()
    rival.execute(f"LOCK {postgres.schema}.saga_events")  # It waits at its look for duplicates.
    asyncio.run(main())
    assert stored(postgres, runner) == (0, 0)


def test_transactions_that_wait_for_one_do_not_keep_it_from_publishing(postgres, runner):
    async def publish(mine):
        async with await psycopg.AsyncConnection.connect(postgres.dsn) as connection:
            await mine.publish(Opened("a"), within=connection)

    async def main():
        first = postgres.connect()
        async with AsyncRunner([puppet().build()], store=postgres.store(), dispatch=False) as mine:
            await mine.publish(Opened("a"), within=first)
            others = asyncio.gather(*(publish(mine) for _ in range(10)))
            blocked = partial(postgres.sessions, "wait_event_type = 'Lock'")
            await asyncio.to_thread(eventually, lambda: len(blocked()) >= 8)
            await mine.publish(Told("a"), within=first)
            first.commit()
            await others

    asyncio.run(main())
    assert runner.instance("puppet", "a").state.inputs == 12


def test_a_role_with_only_the_documented_grants_can_be_joined(postgres, runner):
    postgres.sql(
        "CREATE ROLE {0} LOGIN; GRANT USAGE ON SCHEMA {0} TO {0};"
        "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {0} TO {0}"
    )
    theirs = postgres.runner(
        store=postgres.store(make_conninfo(postgres.dsn, user=postgres.schema))
    )
    with postgres.connect(user=postgres.schema) as connection:
        theirs.publish(Opened("a", send=("x",)), within=connection)
    theirs.run_pending()
    assert (postgres.sent, stored(postgres, theirs)) == (["x"], (0, 1))


def test_reading_the_log_does_not_wait_for_an_event_that_commits_late(postgres, runner):
    connection = postgres.connect()
    runner.publish(Opened("a"), id="late", within=connection)
    runner.publish(Opened("b"), id="prompt")
    assert [event.id for _, event in runner.store.log(0, 9)] == ["prompt"]
    connection.commit()
    assert [event.id for _, event in runner.store.log(0, 9)] == ["late", "prompt"]


def test_an_open_transaction_holds_up_only_its_own_instances(postgres, runner):
    hasty = postgres.runner(store=postgres.store(busy_timeout=timedelta(milliseconds=100)))
    runner.publish_all([Opened("a", send=("x",)), Opened("b", send=("y",))])
    connection = postgres.connect()
    runner.publish(Told("a"), within=connection)
    assert runner.run_pending() is not None
    assert postgres.sent == ["y"]
    with pytest.raises(StoreError, match="locked by another transaction"):
        hasty.publish(Told("a"))
    assert len(list(hasty.events())) == 2
    connection.commit()
    runner.run_pending()
    assert postgres.sent == ["y", "x"]


def test_a_duplicate_after_many_new_events_does_not_cost_the_transaction(postgres, runner):
    runner.publish(Opened("old"), id="old")
    connection = postgres.connect()
    connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    events = [*(Opened(str(n)) for n in range(1000)), Envelope(Opened("old"), id="old")]
    assert runner.publish_all(events, within=connection).duplicates == 1


@pytest.mark.parametrize("until", ["dispatched", "settled"])
def test_waiting_does_not_end_before_the_commit_or_after_a_rollback(postgres, runner, until):
    runner.start()
    connection = postgres.connect()
    rolled_back = runner.publish(Opened("a", send=("never",)), within=connection)
    connection.rollback()
    committed = runner.publish(Opened("b", send=("x",)), within=connection)
    for receipt in (rolled_back, committed):
        with pytest.raises(TimeoutError):
            runner.wait(receipt, until=until, timeout=0.05)
    connection.commit()
    runner.wait(committed, until=until)
    assert postgres.sent == ["x"]


def test_timers_kept_events_and_replies_pass_an_instance_that_is_locked(postgres, clock):
    postgres.sent.script["ask"] = lambda command, _: Reply(Told(command.key[0], send=("told",)))
    worker = postgres.runner(clock=clock)
    worker.publish_all(Opened(key, arm=(("A", HOUR),)) for key in "ab")
    connection = postgres.connect()
    worker.publish(Told("a"), within=connection)
    worker.publish_all(Opened(key, send=("ask",)) for key in ("a asks", "b asks"))
    with Runner([], store=postgres.store(), clock=clock, dispatch=False) as publisher:
        worker.run_pending()
        publisher.publish_all(Told(key, send=("kept",)) for key in "aab")
    clock.advance(HOUR)

    def sent_for(key):
        pairs = zip(postgres.sent, postgres.sent.contexts, strict=True)
        return [what for what, context in pairs if context.saga_id == key]

    eventually(lambda: worker.run_pending() and sent_for("b") == ["told", "kept", "A"])
    assert sent_for("a") == []
    connection.commit()
    eventually(lambda: worker.run_pending() is None)
    assert sorted(sent_for("a")) == ["A", "kept", "kept", "told"]
    assert postgres.sent.count("ask") == 2


def test_an_async_publish_that_waits_for_a_transaction_holds_up_no_other(postgres, runner):
    runner.publish(Opened("a"))
    connection = postgres.connect()
    runner.publish(Told("a"), within=connection)

    async def main():
        async with AsyncRunner([puppet().build()], store=postgres.store(), dispatch=False) as web:
            locked = asyncio.create_task(web.publish(Told("a")))
            await asyncio.gather(*(web.publish(Opened(key)) for key in "bcd"))
            assert not locked.done()
            connection.commit()
            assert (await locked)["puppet"] is Disposition.APPLIED

    asyncio.run(main())


def test_a_long_history_is_read_once_and_a_rollback_leaves_nothing_in_it(postgres, monkeypatch):
    counting = on(Told, lambda _, received: [Do("k", str(received.count(Told)))], then=STAY)
    votes = flow("votes").correlate_all(lambda e: e.key).starts_on(Opened).step("s", counting)
    store, spans = postgres.store(), []
    runner = postgres.enter_context(Runner([votes.build()], store=store, dispatch=False))
    runner.publish_all([Opened("k"), *[Told("k")] * 299])
    journal = type(store).journal
    monkeypatch.setattr(type(store), "journal", lambda s, it: spans.extend(it) or journal(s, it))
    connection = postgres.connect()
    for ending in (connection.commit, connection.rollback, connection.commit):
        runner.publish(Told("k"), within=connection)
        runner.publish(Told("k"), within=connection)
        ending()
    runner.publish(Told("k"))
    assert all(span.first > 300 for span in spans)
    counts = [record.commands[0].what for record in runner.history("votes", "k")[300:]]
    assert counts == ["301", "302", "303", "304", "305"]


@pytest.mark.parametrize("queued", [["x"] * 2500, ["x" * 3_000_000] * 4], ids=["many", "large"])
def test_events_kept_behind_a_lock_hold_up_no_other_instance_or_its_order(postgres, queued):
    clock, sent = ManualClock(), []
    handlers = {Do: lambda command, _: sent.append(command.what)}
    with (
        Runner(
            [puppet().build()], handlers=handlers, store=postgres.store(), clock=clock
        ) as worker,
        Runner([], store=postgres.store(), dispatch=False, clock=clock) as publisher,
    ):
        worker.publish_all([Opened("locked"), Opened("free", arm=(("A", HOUR),))])
        connection = postgres.connect()
        worker.publish(Told("locked"), within=connection)
        publisher.publish_all(Padded("locked", padding=it) for it in queued)
        worker.run_pending()
        publisher.publish_all([Told("free", ("paid",), cancel=("A",)), Told("locked", ("last",))])
        clock.advance(2 * HOUR)
        worker.run_pending()
        assert sent == ["paid"]
        connection.commit()
        eventually(lambda: worker.run_pending() is None)
        assert sent == ["paid", "last"]
        assert worker.instance("puppet", "locked").state == Count(len(queued) + 3)


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_an_old_snapshot_overtakes_no_kept_event(postgres, runner, level):
    runner.publish(Opened("k"))
    connection = postgres.connect()
    connection.execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
    connection.execute("SELECT 1")
    with Runner([], store=postgres.store(), dispatch=False) as publisher:
        publisher.publish(Told("k", send=("first",)))
    with pytest.raises(StoreError, match="run it again"):
        runner.publish(Told("k", send=("second",)), within=connection)


def test_retrying_a_whole_saga_passes_over_a_locked_instance(postgres):
    options = {"handlers": {Do: boom}, "retry": Retry(attempts=1)}
    with Runner([puppet().build()], store=postgres.store(), **options) as runner:
        runner.publish_all(Opened(key, send=("x",)) for key in "abc")
        runner.run_pending()
        runner.publish(Told("b"), within=postgres.connect())
        assert Admin(runner, actor="test").retry("puppet") == Success(2)
        assert [it.id for it in runner.instances(status=Status.PARKED)] == ["b"]


def test_async_calls_that_wait_for_a_lock_hold_up_no_others(postgres, runner):
    runner.publish(Opened("locked"))
    connection = postgres.connect()
    runner.publish(Told("locked"), within=connection)

    async def main():
        async with AsyncRunner([puppet().build()], store=postgres.store(), dispatch=False) as other:
            waiting = [asyncio.create_task(other.publish_all([Told("locked")])) for _ in range(9)]
            await asyncio.sleep(0.1)
            await other.publish(Opened("free"))
            assert not any(task.done() for task in waiting)
            connection.commit()
            await asyncio.gather(*waiting)

    asyncio.run(main())
    assert runner.instance("puppet", "locked").state == Count(11)


def test_a_locked_parent_or_subscriber_holds_up_no_event_for_another(postgres):
    with Runner([node().build()], handlers={Do: print}, store=postgres.store()) as runner:
        runner.publish_all([Began("p", ("spawn node c", "follow s")), Began("q", ("follow s",))])
        connection = postgres.connect()
        runner.publish(Asked("p"), within=connection)
        assert runner.publish(Asked("c", ("end",)))["node"] is Disposition.APPLIED
        assert runner.publish(Suspended("s"))["node"] is Disposition.WAITING
        runner.run_pending()
        assert seen(runner, "q") == ["suspended"]
        connection.commit()
        runner.start()
        eventually(lambda: seen(runner, "p") == ["asked", "c gave None", "suspended"])


@pytest.mark.parametrize("commits_in_time", [True, False])
def test_stop_waits_for_an_outcome_that_a_transaction_holds_up(postgres, commits_in_time):
    web, connection, locked = postgres.runner(dispatch=False), postgres.connect(), Event()

    def lock(*_):
        web.publish(Told("a"), within=connection)
        locked.set()

    worker = Runner([puppet().build()], handlers={Do: lock}, store=postgres.store()).start()
    worker.publish(Opened("a", send=("x",)))
    assert locked.wait(30)
    with pytest.raises(TimeoutError):
        worker.stop(timeout=0.5)
    if commits_in_time:
        connection.commit()
    worker.close()
    connection.commit()
    assert web.instance("puppet", "a").unsent == (0 if commits_in_time else 1)


@pytest.mark.parametrize("analyzed", [False, True])
def test_a_batch_costs_the_server_a_few_lookups_for_each_event(postgres, analyzed):
    runner, connection = postgres.runner(dispatch=False), postgres.connect()
    ids = list(map(str, range(500)))
    runner.publish_all(map(Opened, ids))
    if analyzed:
        postgres.sql("ANALYZE {}.saga_instances")
    runner.publish_all(map(Told, ids), within=connection)
    ((rows,),) = connection.execute(
        "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"
        " WHERE schemaname = %s",
        [postgres.schema],
    )
    assert len(ids) <= rows < 20 * len(ids)


def test_a_batch_that_waited_for_another_is_decided_again(postgres):
    runner = postgres.runner(dispatch=False)
    first, second = postgres.connect(), postgres.connect()
    ids = list(map(str, range(300)))
    runner.publish_all(map(Opened, ids))
    runner.publish_all(map(Told, ids[::2]), within=first)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(runner.publish_all, map(Told, ids), within=second)
        eventually(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        first.commit()
        waiting.result()
    second.commit()
    assert [runner.instance("puppet", id).state.inputs for id in ids] == [3, 2] * 150
