"""The checkout workload on DBOS, with SQLite in WAL mode."""

import sqlite3
from collections import Counter
from contextlib import closing
from time import perf_counter

from dbos import DBOS

from .ours import checkout_calls, new_ids
from .places import place

calls: list[str] = []


@DBOS.step()
def call(name: str, order_id: str, refuse: bool = False) -> None:
    calls.append(name)
    if refuse:
        raise LookupError(order_id)


@DBOS.workflow()
def purchase(order_id: str, doomed: bool) -> bool:
    call("reserve", order_id)
    call("charge", order_id)
    try:
        call("ship", order_id, doomed)
    except LookupError:
        call("refund", order_id)
        call("release", order_id)
        return False
    return True


def checkout(kind: str, n: int, window: int) -> float:
    purchases, results = [(id, at % 10 == 9) for at, id in enumerate(new_ids(n))], []
    with place(kind) as where:
        if kind == "sqlite":
            with closing(sqlite3.connect(where)) as db:
                db.execute("PRAGMA journal_mode = WAL")
        url = where if kind == "postgres" else f"sqlite:///{where}"
        DBOS(
            config={
                "name": "bench",
                "system_database_url": url,
                "log_level": "ERROR",
                "application_version": "1",
                "enable_otlp": False,
            }
        )
        DBOS.launch()
        began = perf_counter()
        for first in range(0, n, window):
            if window == 1:
                results.append(purchase(*purchases[first]))
            else:
                started = [
                    DBOS.start_workflow(purchase, *it) for it in purchases[first : first + window]
                ]
                results += [each.get_result() for each in started]
        seconds = perf_counter() - began
        DBOS.destroy()
    assert Counter(calls) == checkout_calls(n)
    assert sum(results) == n - n // 10
    return n / seconds
