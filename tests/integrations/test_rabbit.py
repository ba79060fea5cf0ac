"""RabbitMQ's settings, and the messages that it lets through."""

import asyncio
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from unittest.mock import patch

import pamqp.frame
import pytest
from faststream.rabbit import QueueType, RabbitQueue

from examples.orders import CancelOrder, OrderPlaced, ShipOrder
from occurrent_saga import Context, Issue, ManualClock, SagaError
from occurrent_saga.integrations.faststream import RabbitSource, feed
from tests.integrations.buses import Cable, eventually, on
from tests.integrations.shop import HOUR, FlakyStore, Pinged, Shop, paid, placed, put_all

on_both = on("rabbit", "rabbit4")


@contextmanager
def rewriting(old, new):
    """Publishes bytes that this client refuses to write, as other clients do."""
    marshal = pamqp.frame.marshal
    assert len(old) == len(new)
    with patch("pamqp.frame.marshal", lambda *frame: marshal(*frame).replace(old, new)):
        yield


async def quorum_queue(bus, **arguments):
    bus.events = f"{bus.name}.quorum"
    arguments = {f"x-{name.replace('_', '-')}": value for name, value in arguments.items()}
    bus.queue = RabbitQueue(bus.events, queue_type=QueueType.QUORUM, arguments=arguments)
    await bus.broker.declare_queue(bus.queue)


@on("quorum", "rabbit4")
async def test_workers_that_die_while_the_store_is_down_use_up_no_delivery_limit(bus):
    await quorum_queue(bus, delivery_limit=2, single_active_consumer=True)
    clock = ManualClock(datetime.now(UTC))
    store = FlakyStore()
    async with Shop(store=store, clock=clock) as shop:
        await shop.publish_all(OrderPlaced(str(n), 1) for n in range(13))
        await shop.run_pending()
    for n in range(12):
        await bus.put({"order_id": str(n)}, f"m-{n}", {"type": "PaymentReserved", "n": n})
    clock.advance(HOUR)
    for _ in range(5):
        cable = Cable(bus.url)
        async with cable.laid() as url, bus.new_broker(url) as broker:
            async with Shop(store=store, clock=clock) as shop:
                store.down = True
                store.refusals = 0
                async with feed(shop, bus.source(broker, batch=2)):
                    await eventually(lambda: store.refusals)
                    cable.pull()
            store.down = False
    async with Shop(store=store, clock=clock) as shop, feed(shop, bus.source(batch=2)):
        assert await shop.ended(13) == {ShipOrder: 12, CancelOrder: 1}
        payments = (await shop.events())[13:]
    assert [(it.id, it.source, it.headers) for it in payments] == [
        (f"m-{n}", bus.events, {"n": str(n)}) for n in range(12)
    ]
    assert await bus.count(f"{bus.events}.redelivered") == 0


@on("rabbit4")
async def test_the_default_delivery_limit_loses_nothing(bus):
    await put_all(bus, map(paid, range(3)))
    store = FlakyStore()
    async with Shop(store=store) as shop:
        store.down = True
        for _ in range(22):
            store.refusals = 0
            async with feed(shop, bus.source()):
                await eventually(lambda: store.refusals)
        store.down = False
        async with feed(shop, bus.source()):
            assert [it.event.order_id for it in await shop.logged(3)] == ["0", "1", "2"]


@on_both
async def test_queues_that_an_operator_made_are_taken_as_they_are(bus):
    await quorum_queue(bus, max_length=1000)
    dead = RabbitQueue(f"{bus.events}.dead", queue_type=QueueType.QUORUM)
    await bus.broker.declare_queue(dead)
    await put_all(bus, [b"bad", paid(1)])
    async with Shop() as shop, feed(shop, RabbitSource(bus.broker, bus.events)):
        await shop.logged(1)
        await eventually(lambda: bus.count(dead.name))


@on_both
async def test_a_queue_that_would_lose_events_is_refused_however_it_is_named(bus):
    kinds = {
        "stream": {"queue_type": QueueType.STREAM},
        "deleted": {"auto_delete": True},
        "not durable": {"durable": False},
    }
    async with Shop() as shop:
        for number, (cause, options) in enumerate(kinds.items()):
            queue = RabbitQueue(f"{bus.name}.{number}", **options)
            await bus.broker.declare_queue(queue)
            for given in (queue, queue.name, RabbitQueue(queue.name, declare=False)):
                with pytest.raises(SagaError, match=cause):
                    await feed(shop, RabbitSource(bus.broker, given)).__aenter__()


@on_both
async def test_a_delivery_limit_of_0_is_found_among_the_arguments_of_a_named_queue(bus):
    others = {"x-dead-letter-exchange": "7", "x-max-length": 999, "x-single-active-consumer": True}
    async with Shop() as shop:
        for suffix, arguments in [("plain", {}), ("busy", others), ("long" * 40, {})]:
            for limit in (0, 1):
                name = f"{bus.name}.{suffix}.{limit}"
                declared = {**arguments, "x-delivery-limit": limit}
                queue = RabbitQueue(name, queue_type=QueueType.QUORUM, arguments=declared)
                await bus.broker.declare_queue(queue)
                refused = pytest.raises(SagaError, match="x-delivery-limit of 0")
                with nullcontext() if limit else refused:
                    async with feed(shop, RabbitSource(bus.broker, name)):
                        pass


@on("rabbit")
async def test_a_name_that_cannot_be_sent_is_refused(bus):
    async with Shop() as shop:
        for name, advice in [("q" * 244, "shorter name"), ("größe", "ASCII")]:
            with pytest.raises(SagaError, match=advice):
                await feed(shop, RabbitSource(bus.broker, name)).__aenter__()
        async with feed(shop, RabbitSource(bus.broker, "q" * 243)):
            pass


@on_both
async def test_a_dead_letter_is_not_routed_by_its_cc_header(bus):
    await bus.broker.publish(b"bad", bus.commands, headers={"CC": [bus.events]})
    async with Shop() as shop, feed(shop, bus.source()):
        await bus.take(bus.dead)
        await bus.put(paid(1))
        await shop.logged(1)
    assert await bus.count(bus.dead) == 0


@on_both
async def test_a_message_is_kept_whatever_its_headers_hold(bus):
    with rewriting(b"M?ller", "Müller".encode("latin-1")):
        await bus.put(b"value", headers={"name": "M?ller", "names": ["M?ller"], "n": 1})
        await bus.put(paid("key"), headers={"M?ller": "x"})
    await bus.put(paid("large"), headers={"large": "x" * 130_900, "small": "x"})
    await bus.put(paid("good"))
    async with Shop() as shop, feed(shop, bus.source()):
        (event,) = await shop.logged(1)
        value, key, large = [(await bus.take(bus.dead))[1] for _ in range(3)]
    assert event.event.order_id == "good"
    assert (value["name"], value["n"]) == ("Müller".encode("latin-1"), 1)
    assert "Müller".encode("latin-1") in key["undecoded-headers"]
    assert (large["small"], large["dead-letter-omitted"]) == ("x", "1")


@on_both
async def test_an_event_is_taken_whatever_its_properties_hold(bus):
    time = datetime(2020, 1, 1, tzinfo=UTC)
    seconds = int(time.timestamp())
    with rewriting(b"id-??", b"id-\xff\xfe"):
        await bus.broker.publish(placed(1), bus.events, message_id="id-??", correlation_id="id-??")
    with rewriting(seconds.to_bytes(8), (seconds * 10**9).to_bytes(8)):
        await bus.broker.publish(placed(2), bus.events, timestamp=time)
    async with Shop() as shop, feed(shop, bus.source()):
        binary, nanoseconds = await shop.logged(2)
    assert binary.id == binary.correlation_id == r"id-\xff\xfe"
    assert nanoseconds.event.order_id == "2"


@on("rabbit")
async def test_an_event_is_taken_whatever_its_routing_key_holds(bus):
    queue = await bus.broker.declare_queue(bus.queue)
    await queue.bind("amq.fanout")
    with rewriting(b"key-?", b"key-\xff"):
        await bus.broker.publish(placed(1), exchange="amq.fanout", routing_key="key-?")
    async with Shop() as shop, feed(shop, bus.source()):
        (event,) = await shop.logged(1)
    assert event.source == r"key-\xff"


@on_both
async def test_a_command_that_no_queue_took_is_told_from_another_with_its_key(bus):
    def send(target):
        context = Context("s", "1", issue=Issue(None, target=target, request_id="r"))
        return bus.sender()(Pinged(""), context)

    lost, kept = await asyncio.gather(send("nowhere"), send(bus.commands), return_exceptions=True)
    assert isinstance(lost, Exception)
    assert kept is None
