"""The other things that users wait for, each at a usual size and at ten times that."""

import heapq
import subprocess
import sys
from collections.abc import Callable
from compileall import compile_dir
from datetime import UTC, datetime, timedelta
from functools import partial
from random import Random
from statistics import median
from time import perf_counter

from starlette.testclient import TestClient

from examples import orders
from examples.orders import (
    CancelOrder,
    OrderPlaced,
    PaymentFailed,
    PaymentReserved,
    ReservePayment,
    ShipOrder,
)
from occurrent_saga import END, Envelope, SqliteStore, TimerWheel, flow, on, timeout
from occurrent_saga.console.window import trace_window
from occurrent_saga.integrations.cloudevents import export_log, import_log
from occurrent_saga.testing import backtest, explore

from .ours import new_ids, order_runner
from .places import place
from .scale import fill

SIZES = 10_000, 100_000

plain_order = (
    flow("order-fulfillment", events=orders.OrderEvent, commands=orders.OrderCommand)
    .correlate_all(lambda e: e.order_id)
    .starts_on(OrderPlaced, lambda e: [ReservePayment(e.order_id, e.amount)])
    .step(
        "awaiting-payment",
        on(PaymentReserved, lambda e, _: [ShipOrder(e.order_id)], then=END),
        on(PaymentFailed, lambda e, _: [CancelOrder(e.order_id, e.reason)], then=END),
        timeout(
            lambda received: [CancelOrder(received.initiating(OrderPlaced).order_id, "unpaid")],
            after=orders.PATIENCE,
            then=END,
        ),
    )
    .build()
)
ORDERS = {"a plain order": plain_order, "the order example": orders.by_flow}
"""The example also withdraws its command, and answers late payments and failed commands."""


def timed(work: Callable[..., object], *arguments: object) -> float:
    began = perf_counter()
    work(*arguments)
    return perf_counter() - began


def table(suffix: str, runs: list[dict[str, float]]) -> dict[str, str]:
    return {
        f"{name}, {suffix}": " / ".join(f"{run[name] * 1000:,.0f}" for run in runs) + " ms"
        for name in runs[0]
    }


def wheel() -> dict[str, str]:
    """Arm timers over an hour, cancel nine in ten, and step through the hour by seconds."""
    second = 10**6

    def on_wheel(dues: list[int]) -> None:
        wheel = TimerWheel[int]()
        for key, due in enumerate(dues):
            wheel.arm(key, due)
        for key in range(len(dues) // 10, len(dues)):
            wheel.cancel(key)
        assert sum(len(wheel.advance(at * second)) for at in range(3601)) == len(dues) // 10

    def on_heap(dues: list[int]) -> None:
        heap, armed, fired = [], {}, 0
        for key, due in enumerate(dues):
            heapq.heappush(heap, (due, key))
            armed[key] = due
        for key in range(len(dues) // 10, len(dues)):
            del armed[key]
        for at in range(3601):
            while heap and heap[0][0] <= at * second:
                due, key = heapq.heappop(heap)
                fired += armed.pop(key, None) == due
        assert fired == len(dues) // 10

    inputs = [Random(0).sample(range(3600 * second), n) for n in SIZES]
    runs = [{"Timer wheel": timed(on_wheel, it), "`heapq`": timed(on_heap, it)} for it in inputs]
    return table("10,000 / 100,000 timers", runs)


def exploring() -> dict[str, str]:
    runs = [
        {f"`explore` of {name}": timed(partial(explore, it, runs=n)) for name, it in ORDERS.items()}
        for n in (1000, 10_000)
    ]
    return table("1,000 / 10,000 runs", runs)


def _on_a_store(n: int) -> dict[str, float]:
    start, step = datetime(2030, 1, 1, tzinfo=UTC), timedelta(seconds=1)
    log = [Envelope(OrderPlaced(id, 1), time=start + at * step) for at, id in enumerate(new_ids(n))]
    times = {f"`backtest` of {name}": timed(backtest, it, log) for name, it in ORDERS.items()}
    with place("sqlite") as where, place("sqlite") as other:
        fill(where, n)
        with order_runner("sqlite", where) as runner, order_runner("sqlite", other) as fresh:
            times["Export"] = timed(export_log, runner, f"{where}.jsonl")
            times["Import"] = timed(import_log, fresh, f"{where}.jsonl")
            assert fresh.stats().tallies == runner.stats().tallies
            id = next(runner.instances()).id
        listing = [
            sys.executable,
            "-m",
            "occurrent_saga.console",
            "list",
            "--json",
            "--store",
            where,
        ]
        times["`list --json`, all"] = timed(subprocess.check_output, listing)
        client = TestClient(trace_window(SqliteStore(where, read_only=True)), "http://localhost")
        pages = {
            "overview": "/",
            "list": "/instances",
            "instance": f"/instance?saga=order-fulfillment&id={id}",
        }
        for name, path in pages.items():
            client.get(path).raise_for_status()
            times[f"Trace window's {name}"] = median(timed(client.get, path) for _ in range(5))
    return times


def logs() -> dict[str, str]:
    return table("10,000 / 100,000 orders", list(map(_on_a_store, SIZES)))


def importing() -> dict[str, str]:
    compile_dir("occurrent_saga", quiet=1)  # As an install does.
    code = "from time import perf_counter as t; a = t(); import occurrent_saga; print(t() - a)"
    seconds = median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    return {"`import occurrent_saga`": f"{seconds * 1000:.0f} ms"}
