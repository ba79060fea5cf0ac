"""Which workers the console counts as alive."""

import subprocess
import sys
import time

import pytest

from occurrent_saga import Handler, Issue, Reader, Runner
from occurrent_saga.operations.commands import commands_of
from occurrent_saga.operations.limits import limits_on
from tests.console.sites import Site
from tests.runtime.faulty import Crash, Faulty
from tests.runtime.support import Do, Opened, puppet

JOINS = """
import sys
from datetime import timedelta
from occurrent_saga import SqliteStore
from occurrent_saga.stores.postgres import PostgresStore

dsn, _, schema = sys.argv[1].partition("?schema=")
lease = timedelta(seconds=1.5)
store = PostgresStore(dsn, schema=schema, lease=lease) if schema else SqliteStore(dsn)
print(store.join(), flush=True)
sys.stdin.read()
"""


def test_a_killed_worker_is_not_alive_though_nobody_has_removed_it(tmp_path, postgres_dsn):
    for dsn in (None, postgres_dsn):
        with Site(tmp_path, dsn) as site:
            command = [sys.executable, "-c", JOINS, site.store_address]
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
                worker.stdout.readline()
                reader = Reader(site.open_store(read_only=True))
                assert reader.live_workers() == 1
                worker.kill()
            while dsn and reader.live_workers():
                time.sleep(0.05)
            assert reader.live_workers() == 0


@pytest.mark.parametrize("lane", [None, "aside"])
def test_a_claim_and_its_permit_last_only_while_their_own_worker_lives(open_store, lane):
    def standing():
        (command,) = commands_of(reader, "puppet", "k").unsent(1)
        (limit,) = limits_on(reader, "puppet", "Do")
        return command.status, command.uncertain, limit.used

    def die(*_):
        doomed.fuse = 0
        raise Crash

    reader, doomed = Reader(open_store()), Faulty(open_store())
    reader.store.join()  # Another worker, which outlives the call.
    definition = puppet().react(Opened, lambda *_: [Issue(Do("k", "x"), lane=lane)]).build()
    worker = Runner([definition], handlers={Do: Handler(die, concurrency=1)}, store=doomed)
    worker.publish(Opened("k"))
    with pytest.raises(Crash):
        worker.run_pending()
    assert standing() == ("calling", False, 1)
    for id in doomed.workers:
        doomed.store.leave(id)
    assert reader.live_workers() == 1
    assert standing() == ("queued", True, 0)
