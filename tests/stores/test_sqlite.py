import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from datetime import timedelta

import pytest

from occurrent_saga import (
    Handler,
    ManualClock,
    Retry,
    Runner,
    SagaError,
    SqliteStore,
    Status,
    StoreError,
)
from tests.runtime.kills import kill_and_check
from tests.runtime.support import Count, Do, Opened, Sent, Told, drain, eventually, puppet


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sagas ?#%.db"


def start(path, handler=None, **options):
    handlers = {Do: Sent() if handler is None else handler}
    return Runner([puppet().build()], handlers=handlers, store=SqliteStore(path, **options))


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def pragma(runner, text):
    """Run it on the store's own connection."""
    return runner.store._fetch(f"PRAGMA {text}", (), often=False)


def in_child(target, *args):
    child = multiprocessing.get_context("fork").Process(target=target, args=args)
    child.start()
    return child


def test_a_publish_is_committed_with_full_sync_in_wal_mode(path):
    with start(path) as runner:
        runner.publish(Opened("k", send=("x",)))
        runner.run_pending()
        runner.publish(Told("k"))
        assert pragma(runner, "synchronous") == [(2,)]
        assert sql(path, "PRAGMA journal_mode") == [("wal",)]
    assert os.listdir(path.parent) == [path.name]


@pytest.fixture
def on_connect(monkeypatch):
    """Takes a function to call with each connection that is opened from then on."""
    connect = sqlite3.connect

    def watch(prepare):
        def connect_and_prepare(*args, **options):
            db = connect(*args, **options)
            prepare(db)
            return db

        monkeypatch.setattr(sqlite3, "connect", connect_and_prepare)

    return watch


def test_a_copy_made_by_vacuum_into_runs_in_wal_mode(path, tmp_path):
    copy = tmp_path / "copy.db"
    with start(path) as runner:
        runner.publish(Opened("k"))
        sql(path, f"VACUUM INTO '{copy}'")
    untouched = copy.read_bytes()
    SqliteStore(copy, read_only=True).close()
    assert copy.read_bytes() == untouched
    with start(copy) as runner:
        runner.publish(Told("k"))
        assert runner.instance("puppet", "k").state == Count(2)
    assert sql(copy, "PRAGMA journal_mode") == [("wal",)]


def test_an_old_sqlite_is_refused_before_a_file_is_made(path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(StoreError, match=r"has SQLite 3\.34\.1.*needs SQLite 3\.35 or later"):
        SqliteStore(path)
    assert not path.exists()


def test_no_other_process_can_write_during_a_checkpoint(path, on_connect):
    """Before SQLite 3.51.3, a write at that moment can damage the file."""
    start(path).close()
    rival = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    could_write = []

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            try:
                rival.executescript("BEGIN IMMEDIATE; ROLLBACK")
                could_write.append(True)
            except sqlite3.OperationalError:
                could_write.append(False)

    on_connect(lambda db: db.set_trace_callback(try_to_write))
    with closing(rival), start(path) as runner:
        for number in range(200):
            runner.publish(Opened(str(number), send=("x" * 100_000,)))
        assert pragma(runner, "wal_autocheckpoint") == [(0,)]
    assert 2 < len(could_write) < 10 and not any(could_write)


def test_the_log_stays_short_however_few_commits_each_process_makes(path):
    with start(path):
        for number in range(30):
            with start(path) as runner:
                runner.publish(Opened(str(number), send=("x" * 300_000,)))
            assert os.path.getsize(f"{path}-wal") < 10 * 2**20


def test_a_long_read_holds_up_no_commit_and_the_log_shrinks_after_it(path):
    with start(path) as runner, closing(sqlite3.connect(path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM saga_events").fetchall()
        for number in range(30):
            runner.publish(Opened(str(number), send=("x" * 300_000,)))
        assert os.path.getsize(f"{path}-wal") > 14 * 2**20
        reader.execute("COMMIT")
        runner.publish(Opened("a"))
        runner.publish(Opened("b"))
        assert os.path.getsize(f"{path}-wal") < 10 * 2**20


def test_a_prune_with_nothing_to_do_writes_nothing_and_skips_what_was_pruned(path, on_connect):
    def steps_of_an_idle_prune(count):
        with start(path) as runner:
            runner.publish_all(Opened(f"{count}-{number}", end=True) for number in range(count))
            assert runner.store.prune(2**62, None) == count
        with closing(SqliteStore(path, read_only=True)) as store:
            steps.clear()
            assert store.prune(2**62, None) == 0
            return len(steps)

    steps = []
    on_connect(lambda db: db.set_progress_handler(lambda: steps.append(1), 10))
    after_few = steps_of_an_idle_prune(10)
    assert steps_of_an_idle_prune(3000) <= 2 * after_few


def test_an_event_that_one_prune_had_to_keep_goes_in_a_later_one(path):
    with start(path) as runner:
        runner.publish_all([Opened("slow"), Opened("quick", end=True)])
        assert runner.store.prune(2**62, None) == 1
        runner.publish(Told("slow", end=True))
        assert runner.store.prune(2**62, None) == 1
        assert list(runner.events()) == []


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda path: path.write_text("case,activity\n" * 100), "not a saga store"),
        (lambda path: path.unlink() or sql(path, "CREATE TABLE mine (x)"), "not a saga store"),
        (lambda path: sql(path, "PRAGMA user_version = 3"), "newer release"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged"),
    ],
)
def test_a_foreign_newer_or_damaged_file_is_refused_untouched(path, spoil, why):
    start(path).close()
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=why):
        SqliteStore(path)
    assert path.read_bytes() == before


def test_a_read_only_store_creates_and_changes_nothing(path):
    with pytest.raises(StoreError, match="no store at"):
        SqliteStore(path, read_only=True)
    assert not path.exists()
    start(path).close()
    with start(path, read_only=True) as runner, pytest.raises(StoreError):
        runner.publish(Opened("k"))


@pytest.mark.parametrize("patience", [timedelta(minutes=1), timedelta(days=25), timedelta.max])
def test_a_busy_file_is_waited_out_or_else_named(path, patience):
    with (
        start(path, busy_timeout=patience) as patient,
        start(path, busy_timeout=timedelta(0)) as hasty,
    ):
        other = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="busy"):
            hasty.publish(Opened("k"))
        threading.Timer(0.1, other.close).start()
        patient.publish(Opened("k"))
        assert hasty.instance("puppet", "k").state == Count(1)


def test_processes_that_create_and_share_one_file_lose_nothing(path):
    def web():
        with start(path) as runner:
            for _ in range(30):
                runner.publish(Opened("k", send=("x",)))

    children, sent = [in_child(web) for _ in range(4)], Sent()
    with start(path, sent).start() as runner:
        for child in children:
            child.join()
        assert [child.exitcode for child in children] == [0] * 4
        eventually(lambda: not runner.instance("puppet", "k").unsent)
    assert len(sent) == len(set(sent.keys)) == 120


def test_a_runner_from_before_a_fork_refuses_in_the_child_and_goes_on_in_the_parent(path):
    def child():
        with pytest.raises(SagaError, match="fork"):
            runner.publish(Told("k"))
        runner.close()
        with start(path) as own:
            own.publish(Told("k"))

    with start(path) as runner:
        runner.publish(Opened("k", send=("x",)))
        runner.run_pending()
        (forked := in_child(child)).join()
        runner.publish(Told("k"))
        assert (forked.exitcode, runner.instance("puppet", "k").state) == (0, Count(3))
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]


def test_a_handler_that_kills_its_process_is_parked_and_the_rest_goes_on(path):
    def work():
        sent, clock = Sent(b=lambda *_: os.kill(os.getpid(), signal.SIGKILL)), ManualClock()
        handlers = {Do: Handler(sent, retry=Retry(attempts=2))}
        store = SqliteStore(path)
        drain(Runner([puppet().build()], handlers=handlers, store=store, clock=clock), clock)

    def survives():
        child = in_child(work)
        child.join()
        return child.exitcode == 0

    with start(path) as runner:
        runner.publish_all(Opened(key, send=(key,)) for key in "abcd")
        assert [survives() for _ in range(6)] == [False] * 5 + [True]
        assert [it.unsent for it in runner.instances()] == [0, 1, 0, 0]
        (parked,) = runner.instances(status=Status.PARKED)
        assert (parked.id, parked.attempts) == ("b", 2)
        assert "The process stopped during the call" in parked.reason


@pytest.mark.parametrize("once", [False, True])
def test_a_killed_workers_calls_are_taken_up_at_once(path, once):
    def doomed():
        handler = Handler(lambda *_: os.kill(os.getpid(), signal.SIGKILL), once=once)
        start(path, handler).run_pending()

    sent = Sent()
    with start(path, Handler(sent, once=once)) as runner:
        runner.publish_all(Opened(key, send=(key,)) for key in "abc")
        in_child(doomed).join()
        runner.run_pending()
        parked = [instance.id for instance in runner.instances(status=Status.PARKED)]
    assert (parked, sent) == ((["a"], ["b", "c"]) if once else ([], ["a", "b", "c"]))


def test_kills_at_random_moments_lose_nothing(tmp_path):
    counts = kill_and_check(tmp_path, kills=10)
    assert all(counts[it] for it in ("acknowledged", "hot", "stranger", "interrupts"))


def test_a_full_database_is_named_and_work_resumes_when_there_is_room(path):
    sent, acknowledged = Sent(), 0
    with start(path, sent) as runner:
        pragma(runner, "max_page_count = 40")
        with pytest.raises(StoreError, match="disk is full"):
            while True:
                runner.publish(Opened(str(acknowledged), send=("x" * 2000,)))
                acknowledged += 1
        pragma(runner, "max_page_count = 100000")
        runner.publish(Opened(str(acknowledged), send=("x",)))
        runner.run_pending()
        assert {instance.state for instance in runner.instances()} == {Count(1)}
    assert len(sent) == acknowledged + 1 > 2


REFUSED_WRITES = """
import resource, sys
from occurrent_saga import Reply, StoreError
from tests.stores.test_sqlite import Count, Opened, Sent, Told, eventually, start

def room(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

sent = Sent(x=lambda *_: room(0) or Reply(Told("k")))
with start(sys.argv[1], sent) as runner:
    runner.publish(Opened("k", send=("x",)))
    for attempt in (runner.run_pending, lambda: runner.publish(Told("k"))):
        try:
            attempt()
        except StoreError as error:
            print(error)
    runner.start()
    room(resource.RLIM_INFINITY)
    eventually(lambda: runner.instance("puppet", "k").state == Count(2))
    print(sent)
"""


def test_an_outcome_that_the_disk_refused_is_stored_later_and_not_repeated(path):
    done = subprocess.run(
        [sys.executable, "-c", REFUSED_WRITES, path], capture_output=True, text=True
    )
    assert done.stdout.count("disk may be full") == 2, done.stderr
    assert done.stdout.endswith("['x']\n")
