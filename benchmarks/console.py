"""How long the trace window's pages take with a million instances.

python -m benchmarks.console sqlite
POSTGRES_DSN=postgresql://... python -m benchmarks.console postgres

Add the word `backlog` for a store in which 840,000 of them have a command to send.
"""

import logging
import sqlite3
import sys
from contextlib import closing
from datetime import UTC, datetime

import psycopg
from starlette.testclient import TestClient

from examples import showcase
from occurrent_saga.console.listing import Condition
from occurrent_saga.console.window import trace_window
from occurrent_saga.stores import Row

from .places import place, store_at
from .tools import timed

PER_THOUSAND = {
    "d-1001": 500,
    "c-2002": 321,
    "c-declined": 20,
    "d-cancelled": 5,
    "d-1050": 100,
    "i-overdue": 3,
    "c-unsent": 10,
    "d-retrying": 10,
    "d-poisoned": 30,
    "c-unknown": 1,
}
"""The showcase's instances that are copied: ended, going on, and in trouble."""
BACKLOG = PER_THOUSAND | {"c-unsent": 840, "d-1001": 0, "c-2002": 0, "d-1050": 91}
LISTS = [
    "",
    "saga=delivery",
    "step=packing",
    "stalled=1m",
    "stalled=1h",
    "id=D-1001",
    "id=7777",
    "id=order",
]


def fill(kind: str, where: str, per_thousand: dict[str, int]) -> None:
    """Copies rows in SQL, which takes seconds where running them would take many minutes."""
    showcase.fill(store_at(kind, where), datetime.now(UTC))
    ids = [id for id, share in per_thousand.items() for _ in range(share)]
    slots = ", ".join(f"({slot}, '{id}')" for slot, id in enumerate(ids))
    own = {
        "id": "'order-' || (n * 7919 % 1000003) || '-' || n",
        "changed": "changed - n",
        "progressed": "progressed - n",
    }
    columns = Row.__struct_fields__
    table = "occurrent_saga.saga_instances" if kind == "postgres" else "saga_instances"
    if kind == "postgres":
        db = psycopg.connect(where, autocommit=True)
    else:
        db = sqlite3.connect(where, isolation_level=None)
    with closing(db):
        db.execute(
            f"CREATE TEMP TABLE slots AS WITH s(slot, model) AS (VALUES {slots})"
            f" SELECT slot, i.* FROM s JOIN {table} i ON i.id = model"
        )
        db.execute("CREATE INDEX slots_slot ON slots (slot)")
        db.execute(
            f"INSERT INTO {table} ({', '.join(columns)}) WITH RECURSIVE numbers(n) AS"
            " (SELECT CAST(0 AS bigint) UNION ALL SELECT n + 1 FROM numbers WHERE n < 999999)"
            f" SELECT {', '.join(own.get(name, name) for name in columns)}"
            " FROM numbers CROSS JOIN slots WHERE slot = n * 7 % 1000"
        )
        if kind == "postgres":
            db.execute(f"VACUUM ANALYZE {table}")


def main(kind: str, mix: str = "usual") -> None:
    logging.disable()
    with place(kind) as where:
        fill(kind, where, {"usual": PER_THOUSAND, "backlog": BACKLOG}[mix])
        with closing(store_at(kind, where)) as store:
            client = TestClient(trace_window(store), base_url="http://localhost")
            queries = [*LISTS, *(f"show={condition}" for condition in Condition)]
            for path in ("/", *(f"/instances?{query}" for query in queries)):
                client.get(path).raise_for_status()
                best = min(timed(client.get, path) for _ in range(3))
                print(f"{best * 1000:6,.0f} ms  {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
