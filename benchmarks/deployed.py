"""Orders as they are deployed: real events, concurrent publishers, and a worker of its own."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from decimal import Decimal
from multiprocessing import get_context
from statistics import median, quantiles
from time import monotonic, perf_counter
from typing import Any
from uuid import uuid4

from pydantic import BaseModel

from examples import orders
from examples.orders import OrderCommand, OrderPlaced, PaymentReserved, ReservePayment, ShipOrder
from occurrent_saga import END, Envelope, Runner, Status, flow, on, timeout

from .ours import new_ids, order_runner
from .places import place, store_at

BATCH = 1000
_processes = get_context("spawn")


class Line(BaseModel):
    sku: str
    quantity: int
    price: Decimal


class BasketOrdered(BaseModel):
    order_id: str
    customer: str
    lines: list[Line]


def reserve(event: BasketOrdered) -> list[ReservePayment]:
    cents = sum(line.quantity * line.price for line in event.lines) * 100
    return [ReservePayment(event.order_id, int(cents))]


basket = (
    flow("basket", events=BasketOrdered | PaymentReserved, commands=OrderCommand)
    .correlate_all(lambda e: e.order_id)
    .starts_on(BasketOrdered, reserve)
    .step(
        "awaiting-payment",
        on(PaymentReserved, lambda e, _: [ShipOrder(e.order_id)], then=END),
        timeout(after=orders.PATIENCE, then=END),
    )
    .build()
)


def enveloped(event: object, source: str) -> Envelope:
    headers = {"traceparent": f"00-{uuid4().hex}-{uuid4().hex[:16]}-01", "tenant": "north"}
    return Envelope(event, id=str(uuid4()), source=source, time=datetime.now(UTC), headers=headers)


def basket_of(id: str) -> BasketOrdered:
    lines = [Line(sku=f"sku-{at}", quantity=at + 1, price=Decimal("9.95")) for at in range(5)]
    return BasketOrdered(order_id=id, customer=f"customer-{id[:8]}", lines=lines)


@contextmanager
def running(*programs: tuple[Callable[..., None], tuple[Any, ...]]) -> Iterator[None]:
    """Each gets a process, and a barrier at which to wait, once ready, for the block to begin."""
    ready = _processes.Barrier(len(programs) + 1)
    processes = [
        _processes.Process(target=program, args=(ready, *arguments), daemon=True)
        for program, arguments in programs
    ]
    for process in processes:
        process.start()
    ready.wait(120)
    yield
    for process in processes:
        process.join(120)
        assert process.exitcode == 0


def _publisher(where: str) -> Runner:
    return Runner([basket], store=store_at("postgres", where), dispatch=False)


def _shop(ready: Any, where: str, n: int) -> None:
    events = [enveloped(basket_of(id), "shop") for id in new_ids(n)]
    with _publisher(where) as runner:
        ready.wait()
        runner.publish_all(events)


def _gateway(ready: Any, where: str, n: int, reserved: Any) -> None:
    with _publisher(where) as runner:
        payments = iter([enveloped(None, "gateway") for _ in range(n)])
        ready.wait()
        for _ in range(n // BATCH):
            runner.publish_all(
                Envelope(
                    PaymentReserved(id),
                    id=it.id,
                    source=it.source,
                    time=it.time,
                    headers=it.headers,
                )
                for id, it in zip(reserved.get(), payments, strict=False)
            )


def _worker(ready: Any, where: str, n: int, reserved: Any, shipped: Any) -> None:
    reservations: list[str] = []
    shipments: list[str] = []

    def handle(command: Any, _: object) -> None:
        (shipments if type(command) is ShipOrder else reservations).append(command.order_id)

    store = store_at("postgres", where)
    with Runner([basket], handlers={OrderCommand: handle}, store=store).start() as runner:
        ready.wait()
        told = 0
        while len(shipments) < n:
            time.sleep(0.005)
            while len(reservations) >= told + BATCH:
                reserved.put(reservations[told : told + BATCH])
                told += BATCH
        runner.stop()
        shipped.put(monotonic())
        assert len(set(reservations)) == len(reservations) == len(set(shipments)) == len(shipments)
        assert [(it.status, it.count) for it in runner.stats().tallies] == [(Status.COMPLETED, n)]


def order(n: int) -> float:
    """A shop publishes orders, a gateway their payments once it is asked to, and a worker sends."""
    reserved = _processes.Queue()
    shipped = _processes.Queue()
    with place("postgres") as where:
        _publisher(where).close()
        with running(
            (_shop, (where, n)),
            (_gateway, (where, n, reserved)),
            (_worker, (where, n, reserved, shipped)),
        ):
            began = monotonic()
            seconds = shipped.get(timeout=300) - began
    return n / seconds


def publish(kind: str, n: int, threads: int) -> float:
    """Events per second, each from its own call of `publish`."""
    events = [OrderPlaced(id, 100) for id in new_ids(n)]

    def publish_share(first: int) -> None:
        for event in events[first::threads]:
            runner.publish(event)

    with place(kind) as where, order_runner(kind, where) as runner:
        began = perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(publish_share, range(threads)))
        seconds = perf_counter() - began
        assert [it.count for it in runner.stats().tallies] == [n]
    return n / seconds


def _timing_worker(ready: Any, kind: str, where: str, n: int, arrivals: Any) -> None:
    times: dict[str, float] = {}

    def handle(command: ReservePayment, _: object) -> None:
        times[command.order_id] = monotonic()

    with order_runner(kind, where, handlers={OrderCommand: handle}).start():
        ready.wait()
        while len(times) < n:
            time.sleep(0.1)
    arrivals.put(times)


def _delays(kind: str, rate: int, seconds: int = 4) -> list[float]:
    arrivals = _processes.Queue()
    published = {}
    with (
        place(kind) as where,
        order_runner(kind, where, dispatch=False) as runner,
        running((_timing_worker, (kind, where, rate * seconds, arrivals))),
    ):
        began = monotonic() + 0.5
        for at, id in enumerate(new_ids(rate * seconds)):
            time.sleep(max(began + at / rate - monotonic(), 0))
            published[id] = monotonic()
            runner.publish(OrderPlaced(id, 100))
        arrived = arrivals.get(timeout=60)
    return [(arrived[id] - at) * 1000 for id, at in published.items()]


def delay(kind: str) -> dict[str, str]:
    runs = [_delays(kind, rate) for rate in (13, 290)]
    medians = " / ".join(f"{median(run):.1f}" for run in runs)
    tails = " / ".join(f"{quantiles(run, n=20)[18]:.1f}" for run in runs)
    name = f"From `publish` to the handler in another process on {kind}, at 13 / 290 a second"
    return {name: f"median {medians} ms; 95th percentile {tails} ms"}
