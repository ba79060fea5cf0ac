"""An exception from a signal handler, at any moment of any method, leaves the store sound."""

import gc
import signal
from contextlib import contextmanager
from random import Random
from time import perf_counter

import pytest
from msgspec.structs import replace

from occurrent_saga.stores import Batch, Kept, Query
from occurrent_saga.stores.postgres import PostgresStore
from occurrent_saga.testing.contract.samples import (
    SCOPE,
    entry,
    event,
    journal,
    quota,
    row,
    successor,
    take,
)

# The default method of pytest-timeout uses the same signal.
pytestmark = pytest.mark.timeout(300, method="thread")


class JobTimeout(TimeoutError):
    """An `OSError`, which code that handles files and sockets is the most likely to swallow."""


class Alarm:
    def __init__(self):
        self.interrupts = 0
        self._random = Random(0)
        self._seconds = {}
        self._raised = None
        self._is_armed = False

    def ring(self, *_):
        if self._is_armed:  # A signal can arrive a little after its timer was stopped.
            self._raised = JobTimeout()
            raise self._raised

    def call(self, method, *args):
        """Call it with an interrupt at a random moment of the time that it usually takes."""
        self._raised = None
        usual = self._seconds.get(method.__name__, 0.0001)
        try:
            self._is_armed = True
            began = perf_counter()
            signal.setitimer(signal.ITIMER_REAL, self._random.uniform(1e-6, 1.2 * usual))
            method(*args)
            self._is_armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            self._seconds[method.__name__] = perf_counter() - began
        except JobTimeout as caught:
            self._is_armed = False
            assert caught is self._raised
            self.interrupts += 1
            self._seconds[method.__name__] = 1.05 * usual
        else:
            assert self._raised is None, "the exception was swallowed"


@contextmanager
def alarm():
    alarm = Alarm()
    before = signal.signal(signal.SIGALRM, alarm.ring)
    gc.disable()  # Python swallows an exception in another library's finaliser or callback.
    try:
        yield alarm
    finally:
        gc.enable()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_an_interrupted_write_is_whole_or_absent_at_once(open_store):
    store, other = open_store(), open_store()
    worker = store.join()
    # On PostgreSQL, most interrupts cost a new connection.
    rounds = 100 if isinstance(store, PostgresStore) else 600
    with alarm() as interrupting:
        for number in range(rounds):
            cause = event(str(number), correlation=str(number))
            rows = [row(f"{number}{part}", version=1, ready=1, due=1) for part in "ab"]
            keys = [each.key for each in rows]
            entries = [entry(each, 1, cause) for each in rows]
            batch = Batch([cause], entries, rows, kept=[Kept("s", cause)])
            interrupting.call(store.commit, batch)
            if not store.seen([cause.key]):
                assert (store.load(keys), store.count_kept()) == ([], {})
                store.commit(batch)
            assert [journal(store, each) for each in rows] == [[each] for each in entries]
            kept = store.kept("s", 9)
            assert len(store.log(0, 9, str(number))) == len(kept) == 1

            interrupting.call(store.poll, worker, SCOPE, [quota(2)])
            assert len({each.owner for each in store.load(keys)}) == 1
            interrupting.call(store.release, worker, ())
            assert len({each.owner for each in store.load(keys)}) == 1
            store.release(worker, ())
            interrupting.call(store.load, keys, 1000)
            interrupting.call(store.due, SCOPE, 1, 9)
            interrupting.call(store.select, Query(), 9)
            interrupting.call(store.changes)
            claimed = take(store, worker)
            assert len(store.due(SCOPE, 1, 9)) == len(claimed) == 2

            done = [replace(successor(each), ready=None, owner=None) for each in claimed]
            store.commit(Batch(worked=done, routed=kept, worker=worker))
            other.commit(Batch(removed=list(map(successor, done))))  # No lock is left behind.
            if number % 10 == 0:
                interrupting.call(store.prune, 10, None)
                interrupting.call(store.reserve, keys)
                interrupting.call(store.leave, store.join())
                interrupting.call(store.join)
    assert interrupting.interrupts > rounds
    store.close()
