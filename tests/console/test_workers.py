"""Which workers the console counts as alive."""

import subprocess
import sys
import time

from occurrent_saga import Reader
from tests.console.sites import Site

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
