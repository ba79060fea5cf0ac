"""How the runner behaves when there is a great deal of something."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter, process_time

from attrs import frozen

from examples import orders
from examples.orders import OrderCommand, OrderPlaced
from occurrent_saga import END, ManualClock, Runner, SqliteStore, flow, on, timeout

from . import ours
from .jobs import measure
from .ours import calls, fulfil, new_ids, order_runner
from .places import place


def fill(where: str, n: int, kind: str = "sqlite") -> None:
    with order_runner(kind, where) as runner:
        for _ in range(n // 1000):
            runner.publish_all(OrderPlaced(id, 100) for id in new_ids(1000))
            runner.run_pending()


def million() -> dict[str, str]:
    with place("sqlite") as full, place("sqlite") as empty:
        measure(("scale", "fill", full, 1_000_000))
        began = perf_counter()
        with ExitStack() as runners:
            runner = runners.enter_context(order_runner("sqlite", full))
            runner.run_pending()
            opened = perf_counter() - began
            other = runners.enter_context(order_runner("sqlite", empty))
            rates = [[fulfil(it, new_ids(2000), 1) for it in (runner, other)] for _ in range(3)]
            runner.start()
            began = process_time()
            time.sleep(10)
            idle = (process_time() - began) / 10
            peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
            runner.stop()
            bulk = [[fulfil(it, new_ids(10_000), 1000) for it in (runner, other)] for _ in range(3)]
        edited = order_flow(timedelta(minutes=31))
        began = perf_counter()
        Runner([edited], handlers={OrderCommand: print}, store=SqliteStore(full)).close()
        checked = perf_counter() - began
    return {
        "1,000,000 waiting: open, and first `run_pending`": f"{opened * 1000:.0f} ms",
        "1,000,000 waiting: open with a changed definition": f"{checked:.2f} s",
        "1,000,000 waiting: peak memory": f"{int(peak) / 1024:.0f} MB",
        "1,000,000 waiting: idle": f"{idle:.1%} of a core",
        "1,000,000 waiting: one-at-a-time rate, against an empty store": _share(rates),
        "1,000,000 waiting: bulk rate, against an empty store": _share(bulk),
    }


def _share(rates: list[list[float]]) -> str:
    loaded, unloaded = map(median, zip(*rates, strict=True))
    return f"{loaded / unloaded:.0%}"


def order_flow(patience: timedelta):
    return (
        flow("order-fulfillment", commands=OrderCommand)
        .correlate_all(lambda e: e.order_id)
        .starts_on(OrderPlaced)
        .step("awaiting-payment", timeout(orders.cancel_unpaid, after=patience, then=END))
        .build()
    )


def timer_storm(n: int = 100_000) -> dict[str, str]:
    bulk = ours.order("sqlite", n, 1000)
    clock = ManualClock()
    with place("sqlite") as where, order_runner("sqlite", where, clock=clock) as runner:
        runner.publish_all(OrderPlaced(id, 100) for id in new_ids(n))
        clock.set(runner.run_pending())
        began = perf_counter()
        assert runner.run_pending() is None and calls["CancelOrder"] == n
        rate = n / (perf_counter() - began)
    share = f"{rate:,.0f} per second, {rate / bulk:.0%} of the bulk rate of orders"
    return {"100,000 timers due at one instant, with their commands": share}


def punctuality(n: int = 300) -> dict[str, str]:
    late = []

    def observe(it):
        if it.kind == "timer_fired":
            late.append((datetime.now(UTC) - it.metadata.time).total_seconds() * 1000)

    saga, handlers = order_flow(timedelta(seconds=0.5)), {OrderCommand: ours.count}
    with place("sqlite") as where:
        store = SqliteStore(where)
        with Runner([saga], handlers=handlers, store=store, observer=observe).start() as runner:
            for id in new_ids(n):
                runner.publish(OrderPlaced(id, 100))
                time.sleep(0.017)
            runner.wait_for(saga, id)
    assert len(late) == n and min(late) >= 0
    return {
        "Timer lateness on a quiet runner, 99th percentile": f"{quantiles(late, n=100)[98]:.1f} ms"
    }


@frozen
class Ticked:
    key: str


def long_life() -> dict[str, str]:
    saga = flow("ticking").correlate_all(lambda e: e.key).starts_on(Ticked)
    saga = saga.step("on", on(Ticked, then=END, only_if=lambda _, r: r.count(Ticked) < 0)).build()

    def written() -> int:
        return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])

    costs: dict[str, list[tuple[float, int]]] = {"young": [], "old": []}
    with place("sqlite") as where, Runner([saga], store=SqliteStore(where)) as runner:
        runner.publish_all([*[Ticked("old")] * 100_000, *[Ticked("young")] * 50])
        for key in ["young", "old"] * 100:
            before, began = written(), perf_counter()
            runner.publish(Ticked(key))
            costs[key].append((perf_counter() - began, written() - before))
        assert runner.instance(saga, "old").version == 100_100
    young, old = (list(map(median, zip(*each, strict=True))) for each in costs.values())
    ratios = f"{old[0] / young[0]:.2f}x the time, {old[1] / young[1]:.2f}x the bytes"
    return {"An instance's 100,000th event, against its 100th": ratios}


def work(where: str, start: float) -> tuple[int, float]:
    done = []

    def handle(*_: object) -> None:
        time.sleep(0.01)
        done.append(1)

    with order_runner("postgres", where, handlers={OrderCommand: handle}) as runner:
        time.sleep(start - time.time())
        runner.run_pending()
        return len(done), time.time() - start


def workers(n: int = 1200) -> dict[str, str]:
    rates = []
    for count in (1, 4):
        with place("postgres") as where, ThreadPoolExecutor(count) as threads:
            with order_runner("postgres", where) as runner:
                runner.publish_all(OrderPlaced(id, 100) for id in new_ids(n))
            jobs = [("scale", "work", where, time.time() + 5)] * count
            done, seconds = zip(*threads.map(measure, jobs), strict=True)
        assert sum(done) == n
        rates.append(n / max(seconds))
    return {"Four PostgreSQL workers against one, 10 ms handlers": f"{rates[1] / rates[0]:.1f}x"}
