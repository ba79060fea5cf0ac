"""The sagas under test, and a worker process that runs them. Each call is written to a file."""

import asyncio
import os
import signal
import sys
import time
from datetime import datetime, timedelta
from pathlib import Path

from attrs import frozen
from faststream.nats import NatsBroker
from returns.result import Failure, Success

from occurrent_saga import (
    END,
    AsyncRunner,
    Direction,
    FailedNoEffect,
    Issue,
    Succeeded,
    flow,
    on,
    saga,
    stateless,
    timeout,
    transaction,
)
from occurrent_saga.integrations.faststream import NatsSource, feed
from occurrent_saga.stores.postgres import PostgresStore

LEASE = timedelta(seconds=2)
SUBJECT = "shop.events"
HOT = -1
"""The number under which the hot instance's calls are noted."""


@frozen
class Placed:
    number: int
    deadline: datetime


@frozen
class Paid:
    number: int


@frozen
class Do:
    number: int
    what: str


@frozen
class Basket:
    number: int


@frozen
class DayOpened:
    orders: int


@frozen
class Counted:
    number: int


def _do(what):
    return lambda event, *_: [Do(event.number, what)]


order = (
    flow("order")
    .correlate_all(lambda event: event.number)
    .starts_on(Placed, _do("bill"))
    .step(
        "awaiting-payment",
        on(Paid, _do("ship"), then=END),
        timeout(
            lambda received: [Do(received.initiating(Placed).number, "cancel")],
            at=lambda received: received.initiating(Placed).deadline,
            then=END,
        ),
    )
    .build()
)
till = stateless("till").on(Placed, lambda placed: Basket(placed.number)).build()
tally = (
    saga("tally", state=int, initial=0, commands=Do)
    .correlate_all(lambda _: "day")
    .starts_on(DayOpened)
    .evolve(DayOpened, lambda _, opened: opened.orders)
    .evolve(Counted, lambda left, _: left - 1)
    .react(Counted, lambda _, counted: [Issue(Do(HOT, f"count-{counted.number}"))])
    .is_terminal(lambda left: left == 0)
    .build()
)
"""Its one instance is hot: it takes an event and sends a command for every order."""


def is_undeliverable(number):
    return number % 7 == 0


class World:
    """The calls that were made. The kernel has each line at once, so a kill loses none."""

    def __init__(self, path):
        self.path, self._read = Path(path), 0
        self.path.touch()
        self._calls = {}

    def note(self, number, what, context):
        with self.path.open("ab", buffering=0) as file:
            file.write(f"{number} {what} {context.idempotency_key}\n".encode())

    def catch_up(self):
        """For each number, what was called and with which key, in order."""
        with self.path.open("rb") as file:
            file.seek(self._read)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            number, what, key = line.decode().split()
            self._calls.setdefault(int(number), []).append((what, key))
            self._read += len(line) + 1
        return self._calls

    def checkout(self):
        def step(what):
            def call(basket, context):
                time.sleep(0.002)  # So that faults fall on both sides of the effect.
                if what == "deliver" and is_undeliverable(basket.number):
                    return Failure("no such address")
                self.note(basket.number, what, context)
                time.sleep(0.002)
                return Success(basket)

            return call

        def ask(doubt):
            what = "charge" if doubt.direction is Direction.FORWARD else "refund"
            made = (what, doubt.idempotency_key) in self.catch_up()[doubt.input.number]
            return Succeeded() if made else FailedNoEffect()

        return (
            transaction("checkout", entity=Basket)
            .step("hold", step("hold"), undo=step("free"), idempotent=True, undo_idempotent=True)
            .step("charge", step("charge"), undo=step("refund"))
            .step("deliver", step("deliver"), idempotent=True)
            .reconcile(ask)
            .build()
        )

    def runner(self, dsn):
        def begin(basket, _):
            runner.sync.begin("checkout", basket, id=basket.number)

        runner = AsyncRunner(
            [order, till, tally, self.checkout()],
            handlers={Do: lambda do, it: self.note(do.number, do.what, it), Basket: begin},
            store=PostgresStore(dsn, lease=LEASE),
        )
        return runner


async def work(dsn, nats_url, path):
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    parent = os.getppid()
    async with NatsBroker(nats_url, logger=None) as broker, World(path).runner(dsn) as runner:
        source = NatsSource(broker, SUBJECT, durable="shop", batch=50, ack_wait=LEASE)
        async with feed(runner, source):
            print("ready", flush=True)
            while not stopping.is_set() and os.getppid() == parent:
                await asyncio.sleep(0.1)


if __name__ == "__main__":
    asyncio.run(work(*sys.argv[1:]))
