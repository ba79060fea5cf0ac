"""The checkout workload on Absurd. Its workers are driven by hand, so none waits for a poll."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from time import perf_counter
from typing import Any

import psycopg
from absurd_sdk import Absurd, TaskContext
from absurdctl import BUNDLED_SCHEMA_SQL

from .ours import checkout_calls, new_ids
from .places import place

calls: list[str] = []


def call(name: str, refuse: bool = False) -> bool:
    calls.append(name)
    return not refuse


def purchase(params: dict[str, Any], task: TaskContext) -> bool:
    task.step("reserve", partial(call, "reserve"))
    task.step("charge", partial(call, "charge"))
    if task.step("ship", partial(call, "ship", params["doomed"])):
        return True
    task.step("refund", partial(call, "refund"))
    task.step("release", partial(call, "release"))
    return False


def checkout(n: int, window: int, workers: int) -> float:
    """Each worker has a thread, a connection and a queue, and spawns `window` runs at once."""
    purchases = [{"id": id, "doomed": at % 10 == 9} for at, id in enumerate(new_ids(n))]
    with place("postgres") as where, ExitStack() as stack:
        connections = [
            stack.enter_context(psycopg.connect(where, autocommit=True)) for _ in range(workers)
        ]
        connections[0].execute(BUNDLED_SCHEMA_SQL)
        queues = [Absurd(each, queue_name=f"q{at}") for at, each in enumerate(connections)]
        for queue in queues:
            queue.create_queue()
            queue.register_task("purchase")(purchase)

        def work(at: int) -> None:
            share = purchases[at::workers]
            for first in range(0, len(share), window):
                with connections[at].transaction() if window > 1 else nullcontext():
                    for each in share[first : first + window]:
                        queues[at].spawn("purchase", each, idempotency_key=each["id"])
                queues[at].work_batch(batch_size=window)

        began = perf_counter()
        with ThreadPoolExecutor(workers) as threads:
            list(threads.map(work, range(workers)))
        seconds = perf_counter() - began
    assert Counter(calls) == checkout_calls(n)
    return n / seconds
