"""A store of format version 1 is read as it is, and migrated whole at the first write."""

import multiprocessing
import os
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path
from threading import Barrier

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from occurrent_saga import SqliteStore, StoreError
from occurrent_saga.stores import Batch, Edition, Kept, LockedError, Query, Queue, Span
from occurrent_saga.stores.postgres import PostgresStore
from occurrent_saga.stores.values import EARLY, GONE, RECONCILE, VISIBLE
from occurrent_saga.testing.contract.samples import SCOPE, event, quota, row
from tests.servers.postgres import PgBouncer, Postgres, require_pgbouncer
from tests.stores.postgres_support import Sandbox

HERE = Path(__file__).parent
EVERY = Query(statuses=(*VISIBLE, EARLY, GONE))
AT_ONCE = 2**59
ROWS = f"""
    INSERT INTO instances (saga, id, born, revision, version, status, step, shape, changed,
        ready, needs, review, ledger, owner)
    VALUES
        ('s', 'claimed', 1, 1, 1, 'active', '', '[]', 1, {4 - AT_ONCE}, 0, false, '[]', 'old'),
        ('s', 'early', 1, 1, 3, 'early', '', '[]', 1, NULL, 0, false, '[]', NULL),
        ('s', 'fresh', 1, 1, 1, 'active', '', '[]', 1, {5 - AT_ONCE}, 0, false, '[]', NULL),
        ('s', 'idle', 1, 1, 1, 'active', '', '[]', 1, NULL, 0, false, '[]', NULL),
        ('s', 'retry', 1, 1, 1, 'active', '', '[]', 1, 6, 0, false, '[]', NULL),
        ('s', 'review', 1, 1, 1, 'parked', '', '[]', 1, {7 - AT_ONCE}, 0, true, '[]', NULL),
        ('s', 'review later', 1, 1, 1, 'parked', '', '[]', 1, 8, 0, true, '[]', NULL)
"""
OLD_WRITES = [
    "INSERT INTO events (source, id, body, arrived) VALUES ('', 'late', '', 1)",
    "UPDATE events SET body = '' WHERE position = 1",
    "UPDATE instances SET owner = 'old'",
    "DELETE FROM journal",
    "INSERT INTO editions (saga, number, doc) VALUES ('late', 1, '')",
    "UPDATE workers SET id = id",
]


class OldFile(ExitStack):
    """`connection` stands for a process of the old library that has the store open."""

    def __init__(self, folder):
        super().__init__()
        self.path = shutil.copy(HERE.parent / "runtime/format-1.sqlite", folder)
        self.connection = sqlite3.connect(self.path, isolation_level=None)
        self.callback(self.connection.close)
        self.connection.execute("PRAGMA journal_mode = WAL")
        self.connection.execute("INSERT INTO workers VALUES ('old')")

    def store(self, **options):
        return self.enter_context(closing(SqliteStore(self.path, **options)))

    def format(self):
        return self.connection.execute("PRAGMA user_version").fetchone()[0]

    def layouts(self):
        """That of this store, and that of a new one."""
        self.enter_context(closing(SqliteStore(f"{self.path}.new")))
        sql = (
            'SELECT m.name, c.name, c."notnull" FROM sqlite_master m, pragma_table_info(m.name) c'
            " WHERE c.name <> 'orphaned' UNION"
            " SELECT i.name, c.name, c.seqno FROM sqlite_master m, pragma_index_list(m.name) i,"
            " pragma_index_info(i.name) c"
        )
        with closing(sqlite3.connect(f"{self.path}.new")) as new:
            return set(self.connection.execute(sql)), set(new.execute(sql))


class OldSchema(Sandbox):
    def __init__(self, dsn, direct_dsn):
        super().__init__(dsn)
        self.connection = self.enter_context(psycopg.connect(direct_dsn, autocommit=True))
        dump = (HERE / "format-1.sql").read_text(encoding="utf-8")
        self.connection.execute(dump.replace("format_1", self.schema))
        self.connection.execute(f"SET search_path = {self.schema}")
        self.connection.execute("INSERT INTO workers VALUES ('old', now() + interval '1 hour')")

    def format(self):
        return self.connection.execute("SELECT format FROM saga_store").fetchone()[0]

    def layouts(self):
        self.store(schema=f"{self.schema}n")
        sql = (
            "SELECT table_name::text, concat(column_name, data_type, is_nullable, collation_name)"
            " FROM information_schema.columns WHERE table_schema = %(schema)s UNION"
            " SELECT tablename, substring(indexdef FROM 'USING.*') FROM pg_indexes"
            " WHERE schemaname = %(schema)s UNION"
            " SELECT proname, array_to_string(proconfig, ' ') FROM pg_proc"
            " WHERE pronamespace::regnamespace::text = %(schema)s UNION"
            " SELECT relname, unnest(reloptions) FROM pg_class"
            " WHERE relnamespace::regnamespace::text = %(schema)s"
        )
        schemas = (self.schema, f"{self.schema}n")
        return [set(self.connection.execute(sql, {"schema": name})) for name in schemas]


@pytest.fixture(scope="module")
def pooler():
    require_pgbouncer()
    with Postgres(fsync="off") as server, PgBouncer(server) as pooler:
        yield pooler.dsn, server.dsn


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer"])
def old(request, tmp_path):
    if request.param == "sqlite":
        old = OldFile(tmp_path)
    elif request.param == "postgres":
        old = OldSchema(*[request.getfixturevalue("postgres_dsn")] * 2)
    else:
        old = OldSchema(*request.getfixturevalue("pooler"))
    with old:
        old.connection.execute(ROWS)
        yield old


only_sqlite = pytest.mark.parametrize("old", ["sqlite"], indirect=True)
only_postgres = pytest.mark.parametrize("old", ["postgres"], indirect=True)


def contents(store):
    """What every way of reading gives."""
    rows = store.select(EVERY, 100)
    log = store.log(0, 100)
    return {
        "rows": rows,
        "loaded": sorted(store.load([each.key for each in rows], 2**20)),
        "journals": store.journal([Span(*each.key, each.born, 1, 99) for each in rows]),
        "log": log,
        "seen": store.seen([each.key for _, each in log]),
        "kept": (store.kept("s", 9), store.kept_for(log[0][1].key), store.count_kept()),
        "due": sorted(store.due({each.saga: 2**62 for each in rows}, 2**62, 100)),
        "timers": store.count(Query(due_by=2**62)),
        "delayed": store.select(Query(ready_by=2**62, delayed=True), 100),
        "held": store.count_held(),
        "groups": store.groups(),
        "editions": store.editions(),
    }


def test_reading_changes_nothing_and_gives_what_the_migration_will(old):
    readers = [old.store(read_only=True), old.store()]
    before = contents(readers[0])
    assert before["log"] and before["due"] and any(before["journals"])
    assert contents(readers[1]) == before
    with pytest.raises(StoreError, match="read-only"):
        readers[0].join()
    assert old.format() == 1
    old.store().join()
    assert old.format() == 2
    assert [contents(store) for store in (*readers, old.store())] == [before] * 3


def test_the_migration_tells_failed_and_cancelled_instances_from_the_rest(old):
    run = (
        '{"$type":"saga.Run","id":"r","phase":"%s","entity":{"phase":"failed"},"reason":%s,'
        '"doubt":null,"repeatable":false,"cancelled":false,"hints":{}}'
    )
    states = {"completed": run % ("completed", "null"), "failed": run % ("failed", '"no"')}
    for id, state in {**states, "cancelled": "{}"}.items():
        action = "cancel" if id == "cancelled" else "retry"
        old.connection.execute(
            "INSERT INTO instances (saga, id, born, revision, version, status, step, shape,"
            f" changed, state, needs, review, ledger) VALUES ('ended', '{id}', 1, 1, 1,"
            f" 'completed', '', '[]', 1, '{state}', 0, false, '{{\"audited\":true}}')"
        )
        old.connection.execute(
            f"INSERT INTO journal (saga, id, born, position, doc) VALUES ('ended', '{id}', 1, 1,"
            f""" '{{"kind":"audit","at":1,"audit":{{"action":"{action}"}}}}')"""
        )
    store = old.store()
    store.join()
    assert [
        (each.id, each.status, each.progress) for each in store.select(Query(saga="ended"), 9)
    ] == [
        ("cancelled", "cancelled", '{"cancelled":true,"audited":true}'),
        ("completed", "completed", '{"audited":true}'),
        ("failed", "failed", '{"failed":true,"audited":true}'),
    ]


@pytest.mark.parametrize("status", ["active", "parked"])
def test_the_migration_keeps_the_cancel_of_an_instance_that_has_yet_to_end(old, status):
    old.connection.execute(
        f"""UPDATE instances SET status = '{status}', ledger = '{{"audited":true}}'"""
        " WHERE id = 'fresh'"
    )
    old.connection.execute(
        "INSERT INTO journal (saga, id, born, position, doc) VALUES ('s', 'fresh', 1, 1,"
        """ '{"kind":"audit","at":1,"audit":{"action":"cancel"}}')"""
    )
    store = old.store()
    store.join()
    (found,) = store.load([("s", "fresh")])
    assert (found.status, found.progress) == (status, '{"cancelled":true,"audited":true}')


def test_each_row_gets_its_queue_and_each_edition_its_generation(old):
    store = old.store()
    store.join()
    rows = store.select(Query(statuses=EVERY.statuses, saga="s"), 100)
    assert {each.id: (each.ready, each.queue, each.delayed, each.held) for each in rows} == {
        "claimed": (4, "", False, 0),
        "early": (None, "", False, 3),
        "fresh": (5, "", False, 0),
        "idle": (None, "", False, 0),
        "retry": (6, "", True, 0),
        "review": (7, RECONCILE, False, 0),
        "review later": (8, RECONCILE, True, 0),
    }
    assert {each.revision for each in rows} == {1}
    assert [each.id for each in rows if each.repeatable] == ["claimed"]
    editions = store.editions()
    assert [each.generation for each in editions] == list(range(1, len(editions) + 1))
    assert len(editions) > 1 and editions == sorted(editions)


def test_a_migrated_store_has_the_columns_and_indexes_of_a_new_one(old):
    old.store().join()
    migrated, new = old.layouts()
    assert migrated == new


@pytest.mark.parametrize(
    "write",
    [
        lambda store: store.commit(Batch([event("new")], kept=[Kept("s", event("new"))])),
        lambda store: store.register(Edition("s", 1, "{}", generation=99)),
        lambda store: store.reserve([("s", "idle")]),
        lambda store: store.prune(0, None),
    ],
    ids=["commit", "register", "reserve", "prune"],
)
def test_any_write_migrates_and_locks_out_the_old_library(old, write):
    write(old.store())
    assert old.format() == 2
    for statement in OLD_WRITES:
        with pytest.raises((sqlite3.OperationalError, psycopg.errors.UndefinedTable)):
            old.connection.execute(statement)


def test_the_claims_of_a_live_old_worker_pass_to_a_new_one(old):
    store = old.store()
    work = store.poll(store.join(), SCOPE, [quota(9)])
    assert [(each.id, each.orphaned) for each in work.claims] == [
        ("claimed", True),
        ("fresh", False),
    ]
    assert work.queues == {
        Queue("s", "", True): 6,
        Queue("s", RECONCILE, False): 7,
        Queue("s", RECONCILE, True): 8,
    }


def test_stores_that_write_at_once_migrate_once_while_others_read(old):
    stores = [old.store() for _ in range(6)]
    reader = old.store(read_only=True)
    before = reader.select(EVERY, 100)
    together = Barrier(len(stores))

    def write(store, number):
        together.wait()
        store.commit(Batch([event(f"new-{number}")]))

    with ThreadPoolExecutor(len(stores)) as pool:
        writes = [pool.submit(write, store, number) for number, store in enumerate(stores)]
        while not all(each.done() for each in writes):
            assert reader.select(EVERY, 100) == before
    assert [each.result() for each in writes] == [None] * 6
    assert reader.select(EVERY, 100) == before
    assert len(reader.seen([("shop", f"new-{number}") for number in range(6)])) == 6


def in_child(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    return child


@only_sqlite
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("at", ["UPDATE instances", "DROP TABLE", "COMMIT"])
def test_a_kill_during_the_migration_leaves_a_file_as_it_was(old, at):
    def migrate():
        def connect_doomed(*args, **options):
            db = connect(*args, **options)
            db.set_trace_callback(lambda sql: sql.startswith(at) and os.kill(os.getpid(), 9))
            return db

        connect, sqlite3.connect = sqlite3.connect, connect_doomed
        SqliteStore(old.path).join()

    before = contents(old.store())
    old.connection.close()  # A connection must not cross a fork.
    child = in_child(migrate)
    child.join()
    assert child.exitcode == -signal.SIGKILL
    old.connection = old.enter_context(closing(sqlite3.connect(old.path)))
    assert (old.format(), contents(old.store())) == (1, before)
    old.store().join()
    assert (old.format(), contents(old.store())) == (2, before)


@only_postgres
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_during_the_migration_leaves_a_schema_as_it_was(old):
    before = contents(old.store())
    with old.connection.transaction():
        old.connection.execute("SELECT FROM saga_store FOR UPDATE")  # Its last step waits for this.
        child = in_child(lambda: PostgresStore(old.dsn, schema=old.schema).join())
        old.until_blocked()
        child.kill()
        child.join()
    assert (contents(old.store()), old.format()) == (before, 1)
    old.store().join()
    assert (contents(old.store()), old.format()) == (before, 2)


@only_postgres
def test_only_the_rows_that_need_it_are_written(old):
    versions = "SELECT id, xmin::text FROM {} WHERE saga = 's'"
    before = set(old.connection.execute(versions.format("instances")))
    old.store().join()
    after = set(old.connection.execute(versions.format("saga_instances")))
    assert [id for id, _ in before & after] == ["idle"]


@only_postgres
def test_the_migration_waits_for_an_open_transaction_of_the_old_library(old):
    store = old.store()
    with ThreadPoolExecutor(1) as pool:
        with old.connection.transaction():
            old.connection.execute(OLD_WRITES[0])
            with pytest.raises(LockedError):
                old.store(busy_timeout=timedelta(milliseconds=100)).join()
            joined = pool.submit(store.join)
            old.until_blocked()
            old.connection.execute("UPDATE instances SET step = 'late' WHERE id = 'idle'")
        joined.result()
    assert store.seen([("", "late")]) and store.load([("s", "idle")])[0].step == "late"


@only_postgres
def test_joining_a_transaction_migrates_first(old):
    stale = old.connect()
    stale.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    store, connection = old.store(), old.connect()
    store.within(connection).commit(Batch(created=[row("joined")]))
    connection.commit()
    assert (old.format(), store.load([("s", "joined")])) == (2, [row("joined")])
    with pytest.raises(StoreError, match=r"migrated after.*Roll your transaction back"):
        store.within(stale)


@only_postgres
def test_other_roles_keep_their_grants_but_cannot_migrate(old):
    old.sql(
        "CREATE ROLE {0} LOGIN; GRANT USAGE ON SCHEMA {0} TO {0};"
        "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {0} TO {0}"
    )
    theirs = old.store(make_conninfo(old.dsn, user=old.schema))
    with pytest.raises(StoreError, match="role that owns its tables"):
        theirs.join()
    old.store().join()
    theirs.register(Edition("s", 1, "{}", generation=99))
    theirs.commit(Batch([event("new")], kept=[Kept("s", event("new"))], generation=99))
    theirs.commit(Batch(routed=theirs.kept("s", 1)))
    assert theirs.poll(theirs.join(), SCOPE, [quota(1)]).claims


@only_postgres
def test_the_new_tables_belong_to_the_owner_of_the_old_ones(old):
    old.sql("CREATE ROLE {0}; ALTER SCHEMA {0} OWNER TO {0}")
    for (table,) in old.sql("SELECT tablename FROM pg_tables WHERE schemaname = '{}'"):
        old.sql(f"ALTER TABLE {{0}}.{table} OWNER TO {{0}}")
    old.store().join()
    owners = old.sql("SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = '{}'")
    assert owners == [(old.schema,)]
