"""The workloads on our public API, with default settings. Each gives completed sagas per second."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any
from uuid import uuid4

from attrs import frozen
from returns.result import Failure, Success

from examples import orders
from examples.orders import OrderCommand, OrderPlaced, PaymentReserved
from occurrent_saga import AsyncRunner, Runner, Stats, Status, transaction

from .places import place, store_at

calls = Counter[str]()


def count(command: object, _: object) -> None:
    calls[type(command).__name__] += 1


def new_ids(n: int) -> list[str]:
    return [str(uuid4()) for _ in range(n)]


def check(stats: Stats, n: int, **expected: int) -> None:
    assert [(it.status, it.count) for it in stats.tallies] == [(Status.COMPLETED, n)], stats
    assert calls == expected, calls
    calls.clear()


def pure(style: str, n: int) -> float:
    saga, ids, effects = getattr(orders, style), new_ids(n), 0
    began = perf_counter()
    for id in ids:
        placed = saga.start(OrderPlaced(id, 100))
        paid = saga.handle(placed.state, PaymentReserved(id))
        effects += len(placed.effects) + len(paid.effects)
    seconds = perf_counter() - began
    assert effects == 4 * n and saga.is_terminal(paid.state)
    return n / seconds


def fulfil(runner: Runner, ids: list[str], window: int) -> float:
    began = perf_counter()
    if window == 1:
        for id in ids:
            for event in (OrderPlaced(id, 100), PaymentReserved(id)):
                runner.publish(event)
                runner.run_pending()
    else:
        for first in range(0, len(ids), window):
            runner.publish_all(OrderPlaced(id, 100) for id in ids[first : first + window])
            runner.run_pending()
            runner.publish_all(PaymentReserved(id) for id in ids[first : first + window])
            runner.run_pending()
    return len(ids) / (perf_counter() - began)


def order_runner(kind: str, where: str, **options: Any) -> Runner:
    options = {"handlers": {OrderCommand: count}, **options}
    return Runner([orders.by_flow], store=store_at(kind, where), **options)


def order(kind: str, n: int, window: int) -> float:
    with place(kind) as where, order_runner(kind, where) as runner:
        rate = fulfil(runner, new_ids(n), window)
        check(runner.stats(), n, ReservePayment=n, ShipOrder=n)
    return rate


def order_async(kind: str, n: int, callers: int) -> float:
    async def main(where: str) -> float:
        ids, store = iter(new_ids(n)), store_at(kind, where)

        async def caller() -> None:
            for id in ids:
                await runner.publish(OrderPlaced(id, 100))
                await runner.publish(PaymentReserved(id))

        async with AsyncRunner(
            [orders.by_flow], handlers={OrderCommand: count}, store=store
        ) as runner:
            began = perf_counter()
            await asyncio.gather(*(caller() for _ in range(callers)))
            await runner.run_pending()
            seconds = perf_counter() - began
            check(await runner.stats(), n, ReservePayment=n, ShipOrder=n)
        return n / seconds

    with place(kind) as where:
        return asyncio.run(main(where))


@frozen
class Purchase:
    order_id: str
    doomed: bool


def _call(name: str) -> Any:
    def call(purchase: Purchase, _: object) -> object:
        calls[name] += 1
        return Failure("no stock") if name == "ship" and purchase.doomed else Success(purchase)

    return call


def checkout_calls(n: int) -> dict[str, int]:
    """The calls that `n` checkouts must make, in any library."""
    return {"reserve": n, "charge": n, "ship": n, "refund": n // 10, "release": n // 10}


def checkout(kind: str, n: int, window: int, threads: int = 1) -> float:
    builder = transaction("checkout", entity=Purchase)
    for step, undo in (("reserve", "release"), ("charge", "refund"), ("ship", "recall")):
        builder = builder.step(
            step, _call(step), undo=_call(undo), idempotent=True, undo_idempotent=True
        )
    saga, purchases = (
        builder.build(),
        [Purchase(id, at % 10 == 9) for at, id in enumerate(new_ids(n))],
    )

    def run(share: int) -> None:
        for first in range(share * window, n, threads * window):
            runner.begin_all(saga, purchases[first : first + window])
            runner.run_pending()

    with place(kind) as where, Runner([saga], store=store_at(kind, where)) as runner:
        began = perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            others = pool.map(run, range(1, threads))
            run(0)
            list(others)
        seconds = perf_counter() - began
        check(runner.stats(), n, **checkout_calls(n))
    return n / seconds
