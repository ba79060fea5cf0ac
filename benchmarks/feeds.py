"""Events in from each broker, and commands out to it, with a runner on PostgreSQL."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from faststream.nats import NatsBroker
from faststream.rabbit import RabbitBroker, RabbitQueue

from examples.orders import OrderPlaced, PaymentReserved, ShipOrder
from occurrent_saga import END, AsyncRunner, Status, flow, on
from occurrent_saga.integrations.faststream import (
    NatsSource,
    RabbitSource,
    feed,
    nats_sender,
    rabbit_sender,
)
from tests.servers.brokers import nats_server, rabbitmq_server

from .ours import new_ids
from .places import place, store_at

SIZES = 1000, 10_000

prepaid = (
    flow("prepaid")
    .correlate_all(lambda e: e.order_id)
    .starts_on(OrderPlaced)
    .step("paying", on(PaymentReserved, lambda e, _: [ShipOrder(e.order_id)], then=END))
    .build()
)


class Broker(NamedTuple):
    source: NatsSource | RabbitSource
    sender: Any
    place_order: Callable[[str], Awaitable[object]]
    count_commands: Callable[[], Awaitable[int]]


@asynccontextmanager
async def nats(url: str, name: str) -> AsyncIterator[Broker]:
    events, commands = f"{name}.events", f"{name}.commands"

    async def place_order(id: str) -> None:
        headers = {"type": "OrderPlaced", "Nats-Msg-Id": id}
        await broker.publish({"order_id": id, "amount": 100}, events, headers, stream=events_stream)

    async def count_commands() -> int:
        return (await streams.stream_info(name)).state.messages

    async with NatsBroker(url) as broker:
        streams = broker.connection.jetstream()
        events_stream = f"{name}-events"
        await streams.add_stream(name=events_stream, subjects=[events])
        await streams.add_stream(name=name, subjects=[commands])
        source = NatsSource(broker, events, durable="sagas")
        sender = nats_sender(broker, commands, stream=name)
        yield Broker(source, sender, place_order, count_commands)


@asynccontextmanager
async def rabbit(url: str, name: str) -> AsyncIterator[Broker]:
    events, commands = f"{name}.events", f"{name}.commands"

    async def place_order(id: str) -> None:
        await broker.publish(
            {"order_id": id, "amount": 100},
            events,
            message_type="OrderPlaced",
            message_id=id,
            timestamp=datetime.now(UTC),
            persist=True,
        )

    async def count_commands() -> int:
        return (await queue.declare()).message_count

    async with RabbitBroker(url) as broker:
        await broker.declare_queue(RabbitQueue(events, durable=True))
        queue = await broker.declare_queue(RabbitQueue(commands, durable=True))
        source = RabbitSource(broker, events)
        yield Broker(source, rabbit_sender(broker, commands), place_order, count_commands)


async def events_in(runner: AsyncRunner, broker: Broker, ids: list[str]) -> float:
    """A backlog of events, each of which starts an order and sends nothing."""
    for first in range(0, len(ids), 200):
        await asyncio.gather(*map(broker.place_order, ids[first : first + 200]))
    began = perf_counter()
    async with feed(runner, broker.source), asyncio.timeout(120):
        while not await runner.instance(prepaid, ids[-1]):
            await asyncio.sleep(0.01)
        seconds = perf_counter() - began
    await _check(runner, Status.ACTIVE, len(ids))
    return len(ids) / seconds


async def commands_out(runner: AsyncRunner, broker: Broker, ids: list[str]) -> float:
    """A backlog of commands, each confirmed by the broker and recorded as sent."""
    await runner.publish_all(map(PaymentReserved, ids))
    began = perf_counter()
    await runner.run_pending()
    seconds = perf_counter() - began
    await _check(runner, Status.COMPLETED, len(ids))
    assert await broker.count_commands() == len(ids)
    return len(ids) / seconds


async def _check(runner: AsyncRunner, status: Status, n: int) -> None:
    stats = await runner.stats()
    assert [(tally.status, tally.count) for tally in stats.tallies] == [(status, n)], stats
    assert not any(stats.backlog.values()), stats


async def _rates(connect: Any, url: str, n: int) -> list[float]:
    ids = new_ids(n)
    with place("postgres") as where:
        store = store_at("postgres", where)
        async with (
            connect(url, f"shop{n}") as broker,
            AsyncRunner([prepaid], handlers={ShipOrder: broker.sender}, store=store) as runner,
        ):
            return [await way(runner, broker, ids) for way in (events_in, commands_out)]


def feeds() -> dict[str, str]:
    rows = {}
    sizes = " / ".join(f"{n:,}" for n in SIZES)
    for name, server, connect in ("NATS", nats_server, nats), ("RabbitMQ", rabbitmq_server, rabbit):
        with place("files") as where, server(Path(where).parent) as url:
            runs = [asyncio.run(_rates(connect, url, n)) for n in SIZES]
        for way, rates in zip(("events from", "commands to"), zip(*runs, strict=True), strict=True):
            figures = " / ".join(f"{rate:,.0f}" for rate in rates)
            rows[f"{sizes} {way} {name}, on PostgreSQL"] = f"{figures} a second"
    return rows
