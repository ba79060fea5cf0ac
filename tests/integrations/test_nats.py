"""NATS's settings, and the messages that it lets through."""

import asyncio
import json
from contextlib import ExitStack, suppress
from datetime import timedelta

import pytest
from faststream.nats import NatsBroker, TestNatsBroker
from nats.errors import Error as NatsError

from occurrent_saga import Context, Issue, SagaError
from occurrent_saga.integrations.faststream import NatsSource, feed, nats_sender
from tests.integrations.buses import eventually, on
from tests.integrations.shop import Pinged, Shop, paid, put_all
from tests.servers.brokers import HOST, NATS, free_ports, nats_server, require_debian


async def add_consumer(bus, name, **settings):
    """With settings that the client has no names for."""
    config = {"durable_name": name, "ack_policy": "explicit", **settings}
    request = json.dumps({"stream_name": bus.name, "config": config}).encode()
    subject = f"$JS.API.CONSUMER.DURABLE.CREATE.{bus.name}.{name}"
    assert b"error" not in (await bus.broker.connection.request(subject, request, 60)).data


async def once_ready(request):
    """Servers that have just started take a moment to find each other."""

    async def succeeds():
        with suppress(NatsError):
            return await request()

    return await eventually(succeeds)


@on("nats")
async def test_a_status_header_is_a_header_like_any_other(bus):
    statuses = ["new", "404", "408", "409", "100", "503"]
    for status in statuses:
        await bus.put(paid(status), headers={"Status": status})
    await bus.put(b"", headers={"Status": "100", "Description": "Idle Heartbeat"})
    async with Shop() as shop, feed(shop, bus.source()):
        assert [it.headers["Status"] for it in await shop.logged(6)] == statuses
        await eventually(lambda: bus.count(bus.dead))
    await bus.emptied()


@pytest.mark.parametrize(
    "limit", [{"max_batch": 2}, {"max_expires": 10**7}, {"max_bytes": 10}, {"max_waiting": 1}]
)
@on("nats")
async def test_a_consumers_limits_on_a_pull_are_kept(bus, limit, caplog):
    await add_consumer(bus, "sagas", **limit)
    await put_all(bus, map(paid, range(5)))
    async with Shop() as shop, feed(shop, bus.source()):
        await shop.logged(5)
    assert not caplog.records


@on("nats")
async def test_a_refused_pull_is_logged_and_made_again_within_the_new_limit(bus, caplog):
    async with Shop() as shop, feed(shop, bus.source()):
        await bus.put(paid(1))
        await shop.logged(1)
        await add_consumer(bus, "sagas", filter_subject=bus.events, max_batch=1)
        await eventually(lambda: "Exceeded MaxRequestBatch" in caplog.text)
        await bus.put(paid(2))
        await shop.logged(2)


@on("nats")
async def test_a_backlog_of_large_messages_comes_in_order(bus, caplog):
    await put_all(bus, ({**paid(n), "padding": "x" * 10**6} for n in range(20)))
    async with Shop() as shop, feed(shop, bus.source()):
        assert [int(it.event.order_id) for it in await shop.logged(20)] == list(range(20))
    assert not caplog.records


@on("nats")
async def test_a_consumer_that_would_lose_events_is_refused(bus):
    await add_consumer(bus, "empty", headers_only=True)
    interest = f"interest-{bus.name}"
    await bus.streams.add_stream(name=interest, subjects=[interest], retention="interest")
    await bus.streams.add_consumer(interest, durable_name="brief", inactive_threshold=60)
    async with Shop() as shop:
        with pytest.raises(SagaError, match="headers_only"):
            await feed(shop, bus.source(durable="empty")).__aenter__()
        with pytest.raises(SagaError, match="inactive_threshold"):
            await feed(shop, NatsSource(bus.broker, interest, durable="brief")).__aenter__()


@on("nats")
async def test_a_wildcard_over_two_streams_is_reported_when_it_arises_and_refused(bus, caplog):
    shop_name = f"shop-{bus.name}"
    await bus.streams.add_stream(name=f"{shop_name}-a", subjects=[f"{shop_name}.a"])
    source = NatsSource(bus.broker, f"{shop_name}.*", durable="sagas")
    async with Shop() as shop:
        async with feed(shop, source):
            await bus.broker.publish(paid(1), f"{shop_name}.a")
            await shop.logged(1)
            await bus.streams.add_stream(name=f"{shop_name}-b", subjects=[f"{shop_name}.b"])
            await eventually(lambda: f"{shop_name}-b" in caplog.text)
        with pytest.raises(SagaError, match="a NatsSource for each stream"):
            await feed(shop, source).__aenter__()


@on("nats")
async def test_a_binary_cloudevents_headers_are_decoded_by_the_bindings_rules(bus):
    usual = {"ce-specversion": "1.0", "ce-source": "/s", "ce-type": "PaymentReserved"}
    for id in ("caf%E9", '"caf%C3%A9 1"'):
        await bus.put({"order_id": "o"}, headers={**usual, "ce-id": id})
    async with Shop() as shop, feed(shop, bus.source()):
        assert [it.id for it in await shop.logged(1)] == ["café 1"]
        _, headers, _ = await bus.take(bus.dead)
    assert headers["ce-id"] == "caf%E9"


@on("nats")
async def test_a_message_whose_headers_leave_no_room_for_the_reason_is_kept(bus):
    await bus.streams.publish(bus.events, b"bad", headers={"large": "x" * 65_450, "small": "x"})
    async with Shop() as shop, feed(shop, bus.source()):
        body, headers, _ = await bus.take(bus.dead)
    assert (body, headers["small"], headers["dead-letter-omitted"]) == (b"bad", "x", "1")


@on("nats")
async def test_a_command_just_under_the_payload_limit_leaves_the_connection_open(bus):
    limit = bus.broker.connection.max_payload
    refused = await bus.sender()(Pinged("x" * (limit - 100)), Context("s", "1"))
    assert "max_payload" in refused.failure()
    await bus.sender()(Pinged("x" * (limit - 2000)), Context("s", "1"))
    await bus.take(bus.commands)


@on("nats")
async def test_a_stream_keeps_one_message_for_a_repeat_of_a_command(bus):
    for saga_id in "12":
        await bus.sender()(Pinged(""), Context("s", saga_id, issue=Issue(None, request_id="r")))
    assert (await bus.streams.stream_info(bus.name)).state.messages == 1


def test_a_sender_works_with_faststreams_test_broker():
    broker = NatsBroker()
    received = []

    @broker.subscriber("commands", stream="shop")
    async def receive(body: dict):
        received.append(body)

    async def main():
        async with TestNatsBroker(broker):
            await nats_sender(broker, "commands", stream="shop")(Pinged("a"), Context("s", "1"))

    asyncio.run(main())
    assert received == [{"text": "a"}]


def test_a_feed_uses_the_brokers_jetstream_domain(tmp_path):
    require_debian(NATS)
    (port,) = free_ports(1)
    hub = f"jetstream {{ domain: hub }}\nleafnodes {{ listen: {HOST}:{port} }}"
    leaf = f'leafnodes {{ remotes: [{{url: "nats://{HOST}:{port}"}}] }}'

    async def main(url):
        async with NatsBroker(url, js_options={"domain": "hub"}) as broker:
            streams = broker.connection.jetstream(domain="hub")
            await once_ready(lambda: streams.add_stream(name="shop", subjects=["shop.>"]))
            # The widest subject, which also matches that of the dead letters.
            async with Shop() as shop, feed(shop, NatsSource(broker, ">", durable="sagas")):
                for body in (b"bad", paid(1)):
                    await broker.publish(body, "shop.events", stream="shop")
                await shop.logged(1)
            assert (await streams.stream_info("shop-sagas-dead")).state.messages == 1

    with (
        nats_server(tmp_path / "hub", hub),
        nats_server(tmp_path / "leaf", leaf, jetstream=False) as url,
    ):
        asyncio.run(main(url))


def test_dead_letters_have_as_many_replicas_as_their_source(tmp_path):
    require_debian(NATS)
    ports = free_ports(3)
    routes = [f"nats://{HOST}:{port}" for port in ports]

    async def main(url):
        async with NatsBroker(url) as broker, Shop() as shop:
            streams = broker.connection.jetstream(timeout=1)
            await once_ready(lambda: streams.add_stream(name="s", subjects=["s"], num_replicas=3))
            streams = broker.connection.jetstream(timeout=60)
            await streams.add_stream(name="s-old-dead", subjects=["s-old-dead"])
            for durable in ("new", "old"):
                async with feed(shop, NatsSource(broker, "s", durable=durable)):
                    dead = await streams.stream_info(f"s-{durable}-dead")
                    assert dead.config.num_replicas == 3

    with ExitStack() as stack:
        for port in ports:
            cluster = f"cluster {{ name: c, listen: {HOST}:{port}, routes: {json.dumps(routes)} }}"
            settings = f"server_name: n{port}\n{cluster}"
            url = stack.enter_context(nats_server(tmp_path / str(port), settings))
        asyncio.run(main(url))


def test_an_account_that_demands_a_size_for_each_stream_has_dead_letters(tmp_path):
    require_debian(NATS)
    settings = """
        accounts { shop { jetstream { max_bytes_required: true }, users: [{user: shop}] } }
        no_auth_user: shop
    """

    async def main(url):
        async with NatsBroker(url) as broker, Shop() as shop:
            streams = broker.connection.jetstream(timeout=60)
            await streams.add_stream(name="s", subjects=["s"], max_bytes=10**6)
            async with feed(shop, NatsSource(broker, "s", durable="d")):
                assert (await streams.stream_info("s-d-dead")).config.max_bytes == 10**6

    with nats_server(tmp_path, settings) as url:
        asyncio.run(main(url))


@on("nats")
async def test_the_longest_ack_wait_works(bus):
    await bus.put(paid(1))
    async with Shop() as shop, feed(shop, bus.source(ack_wait=timedelta.max)):
        await shop.logged(1)
