"""A shutdown waits for a whole `busy_timeout` once, however often it tries the store."""

import sqlite3
from contextlib import closing, suppress
from datetime import timedelta
from math import inf
from threading import Event

import pytest

from occurrent_saga import Runner, SqliteStore, StoreError
from occurrent_saga.stores import LockedError
from occurrent_saga.stores.patience import LONGEST_WAIT
from tests.runtime.support import Do, Opened, Told, puppet

BUSY_TIMEOUT = timedelta(seconds=1.2)


def note_failed_waits(store):
    """The longest wait that was allowed to each commit or poll which failed."""
    waits = []

    def noting(method):
        def call(*args):
            try:
                return method(*args)
            except StoreError as error:
                if not isinstance(error, LockedError) or args[0].wait:
                    waits.append(LONGEST_WAIT.get())
                raise

        return call

    store.commit, store.poll = noting(store.commit), noting(store.poll)
    return waits


def shut_down(store, obstruct, how):
    """`obstruct` is called during a call, whose outcome the store then never takes."""
    waits, obstructed = note_failed_waits(store), Event()

    def handle(*_):
        obstruct()
        obstructed.set()

    runner = Runner([puppet().build()], handlers={Do: handle}, store=store)
    runner.publish(Opened("a", send=("x",)))
    if how == "run_pending":
        with suppress(StoreError):
            runner.run_pending()
    else:
        runner.start()
    assert obstructed.wait(30)
    if how == "stop":
        runner.stop()
    with pytest.raises(StoreError) as raised:
        runner.close()
    assert waits.count(inf) == 1
    return str(raised.value)


pytestmark = pytest.mark.parametrize("how", ["close", "stop", "run_pending"])


def test_a_locked_file(tmp_path, how):
    store = SqliteStore(tmp_path / "sagas.db", busy_timeout=BUSY_TIMEOUT)
    with closing(sqlite3.connect(store.path, check_same_thread=False)) as other:
        error = shut_down(store, lambda: other.execute("BEGIN IMMEDIATE"), how)
    assert "stayed busy for 1 s" in error


def test_a_locked_instance(postgres, how):
    web, connection = postgres.runner(dispatch=False), postgres.connect()
    store = postgres.store(busy_timeout=BUSY_TIMEOUT)
    error = shut_down(store, lambda: web.publish(Told("a"), within=connection), how)
    assert "stayed locked" in error


def test_a_server_that_is_out_of_reach(postgres, how):
    relay = postgres.relay()
    store = postgres.store(relay.dsn, busy_timeout=BUSY_TIMEOUT)
    assert "out of reach for 1 s" in shut_down(store, relay.close, how)
