import asyncio
import json
from datetime import UTC, datetime

import aio_pika
import pytest
from cloudevents.core.bindings import http
from cloudevents.core.v1.event import CloudEvent
from faststream.rabbit import ExchangeType, RabbitExchange, RabbitQueue

from examples.orders import (
    CancelOrder,
    OrderCommand,
    OrderPlaced,
    PaymentReserved,
    ShipOrder,
    by_flow,
)
from occurrent_saga import (
    AsyncRunner,
    Context,
    Issue,
    ManualClock,
    MemoryStore,
    Reply,
    Runner,
    SagaError,
    stateless,
)
from occurrent_saga.integrations.faststream import NatsSource, RabbitSource, feed
from tests.integrations.buses import BUSES, Cable, eventually, on
from tests.integrations.shop import HOUR, FlakyStore, Pinged, Shop, paid, placed, put_all


@pytest.fixture
def clock():
    """Brokers stamp messages with the real time."""
    return ManualClock(datetime.now(UTC))


@on()
async def test_a_plain_message_comes_in_with_its_id_time_and_headers(bus, clock):
    before = datetime.now(UTC).replace(microsecond=0)
    headers = {"type": "OrderPlaced", "X-Tenant": "a"}
    await bus.put({"order_id": "o", "amount": 5}, "m-1", headers)
    after = datetime.now(UTC)
    clock.advance(HOUR)
    async with Shop(clock=clock) as shop, feed(shop, bus.source()):
        (event,) = await shop.logged(1)
    assert (event.event, event.id, event.source) == (OrderPlaced("o", 5), "m-1", bus.events)
    assert event.headers == {"X-Tenant": "a"}
    assert before <= event.time <= after
    await bus.emptied()


@on()
async def test_cloudevents_come_in_in_both_modes_and_a_repeat_changes_nothing(bus):
    time = datetime(2020, 1, 1, tzinfo=UTC)
    for id, mode in [
        ("1", http.to_binary_event),
        ("1", http.to_structured_event),
        ("2", http.to_structured_event),
    ]:
        attributes = {"id": id, "source": "/s", "type": "PaymentReserved", "time": time, "a": "b"}
        message = mode(CloudEvent(attributes, {"order_id": "o"}))
        await bus.put(message.body, headers=message.headers)
    async with Shop() as shop, feed(shop, bus.source()):
        events = await shop.logged(2)
    assert [(it.id, it.source, it.time, it.headers) for it in events] == [
        (id, "/s", time, {"a": "b"}) for id in "12"
    ]


@on()
async def test_types_names_the_class_for_a_route_or_passes_a_type_over(bus):
    await bus.put({"$type": "Gossip"})
    await bus.put({"order_id": "o"})
    source = bus.source(types={bus.events: PaymentReserved, "Gossip": None})
    async with Shop() as shop, feed(shop, source):
        assert [it.event for it in await shop.logged(1)] == [PaymentReserved("o")]
    assert await bus.count(bus.dead) == 0


@on()
async def test_an_unreadable_message_is_kept_with_its_reason_and_blocks_nothing(bus, caplog):
    bad = {
        b"\xff secret": "not a JSON object",
        b'{"$type": "Unheard"}': "no class is known",
        json.dumps(placed(1) | {"amount": "secret"}).encode(): "amount",
    }
    async with Shop() as shop, feed(shop, bus.source()):
        await bus.delete(bus.dead)  # As an operator might, to clear it.
        await put_all(bus, [placed(1), *bad, paid(1)])
        assert await shop.ended(1) == {ShipOrder: 1}
    for body, reason in bad.items():
        kept, headers, _ = await bus.take(bus.dead)
        assert (kept, headers["dead-letter-route"]) == (body, bus.events)
        assert reason in headers["dead-letter-reason"]
    await bus.emptied()
    assert bus.dead in caplog.text
    assert "secret" not in caplog.text


@on("nats")
async def test_an_unreadable_message_of_the_largest_size_is_kept_in_parts(bus):
    body = b"x" * (2**20 - 10)
    await bus.streams.publish(bus.events, body)
    await bus.put(placed(1))
    async with Shop() as shop, feed(shop, bus.source()):
        parts = [await bus.take(bus.dead) for _ in range(2)]
    assert b"".join(part for part, _, _ in parts) == body
    assert [headers["dead-letter-part"] for _, headers, _ in parts] == ["1/2", "2/2"]


@on(*BUSES)
async def test_a_backlog_keeps_its_order_and_shares_commits(bus):
    await put_all(bus, map(paid, range(300)))
    store = FlakyStore()
    async with Shop(store=store) as shop, feed(shop, bus.source(batch=50)):
        events = await shop.logged(300)
    assert [int(it.event.order_id) for it in events] == list(range(300))
    assert store.commits < 150


@on()
async def test_a_message_is_not_acknowledged_before_its_commit(bus):
    await put_all(bus, map(paid, range(6)))
    store = FlakyStore()
    async with Shop(store=store) as shop:
        store.down = True
        async with feed(shop, bus.source(batch=2)):
            await eventually(lambda: store.refusals >= 2)
        store.down = False
        async with feed(shop, bus.source(batch=2)):
            events = await shop.logged(6)
    assert [int(it.event.order_id) for it in events] == list(range(6))
    assert await bus.count(bus.dead) == 0


@on("nats")
async def test_workers_keep_the_order_on_a_consumer_of_one_message_at_a_time(bus):
    await bus.streams.add_consumer(bus.name, durable_name="sagas", max_ack_pending=1)
    await put_all(bus, map(paid, range(30)))
    store = MemoryStore()
    async with (
        Shop(store=store) as one,
        Shop(store=store) as two,
        feed(one, bus.source(batch=1)),
        feed(two, bus.source(batch=1)),
    ):
        events = await one.logged(30)
    assert [int(it.event.order_id) for it in events] == list(range(30))


async def place_orders(shop, count):
    """All but the last of them will be paid."""
    await shop.publish_all(OrderPlaced(str(n), 1) for n in range(count + 1))


@on(*BUSES)
async def test_after_downtime_the_backlog_drains_before_overdue_timers_fire(bus, clock):
    store = MemoryStore()
    async with Shop(store=store, clock=clock) as shop:
        await place_orders(shop, 60)
    await put_all(bus, map(paid, range(60)))
    clock.advance(HOUR)
    async with (
        Shop(store=store, clock=clock) as one,
        Shop(one.sent, store=store, clock=clock) as two,
        feed(one, bus.source(batch=2)),
        feed(two, bus.source(batch=2)),
    ):
        assert await one.ended(61) == {ShipOrder: 60, CancelOrder: 1}


@on()
async def test_a_store_outage_loses_nothing_and_cancels_no_order_paid_in_time(bus, clock):
    store = FlakyStore()
    async with Shop(store=store, clock=clock) as shop, feed(shop, bus.source(batch=2)):
        await place_orders(shop, 20)
        store.down = True
        await put_all(bus, map(paid, range(20)))
        clock.advance(HOUR)
        await eventually(lambda: store.refusals >= 4)
        store.down = False
        assert await shop.ended(21) == {ShipOrder: 20, CancelOrder: 1}
    assert await bus.count(bus.dead) == 0


@on(*BUSES)
async def test_timers_wait_while_the_broker_is_out_of_reach(bus, clock):
    cable = Cable(bus.url)
    async with (
        cable.laid() as url,
        bus.new_broker(url) as broker,
        Shop(clock=clock) as shop,
        feed(shop, bus.source(broker)),
    ):
        await bus.put(placed(0))
        await shop.logged(1)
        await place_orders(shop, 3)
        cable.pull()
        await put_all(bus, map(paid, range(3)))
        clock.advance(HOUR)
        await asyncio.sleep(0.5)
        assert not shop.endings()
        cable.plugged = True
        assert await shop.ended(4) == {ShipOrder: 3, CancelOrder: 1}


@on()
async def test_timers_fire_under_a_load_that_never_lets_the_backlog_empty(bus, clock):
    loop = asyncio.get_running_loop()

    def replace(observation):
        if observation.kind == "published":
            asyncio.run_coroutine_threadsafe(bus.put(paid("other")), loop).result()

    async with Shop(clock=clock, observer=replace) as shop:
        await place_orders(shop, 0)
        await put_all(bus, [paid("other")] * 10)
        clock.advance(HOUR)
        async with feed(shop, bus.source(batch=2)):
            assert await shop.ended(1) == {CancelOrder: 1}


@on("rabbit", "rabbit4")
async def test_a_worker_that_stands_by_takes_over(bus, clock):
    store = MemoryStore()
    async with Shop(store=store, clock=clock) as one, Shop(store=store, clock=clock) as two:
        first = feed(one, bus.source())
        await first.__aenter__()
        await bus.put(placed(1))
        await one.logged(1)
        async with feed(two, bus.source()):
            await first.__aexit__(None, None, None)
            await put_all(bus, [placed(2), paid(2)])
            await two.logged(3)
            clock.advance(HOUR)
            assert await two.ended(2) == {ShipOrder: 1, CancelOrder: 1}


@on("rabbit", "rabbit4")
async def test_a_queue_is_bound_to_its_exchange_and_bare_messages_are_taken(bus):
    exchange = RabbitExchange(bus.name, ExchangeType.TOPIC)
    queue = RabbitQueue(f"{bus.name}.bound", routing_key="orders.*")
    async with Shop() as shop, feed(shop, RabbitSource(bus.broker, queue, exchange=exchange)):
        message = aio_pika.Message(b'{"order_id": "o"}', type="PaymentReserved", headers={"n": 1})
        await bus.broker.publish(message, exchange=exchange, routing_key="orders.paid")
        (event,) = await shop.logged(1)
    assert (event.event, event.headers) == (PaymentReserved("o"), {"n": "1"})


@pytest.mark.parametrize("structured", [False, True])
@on()
async def test_a_command_is_published_under_its_idempotency_key(bus, structured):
    contexts, send = [], bus.sender(structured=structured)
    handlers = {OrderCommand: lambda it, context: contexts.append(context) or send(it, context)}
    async with AsyncRunner([by_flow], handlers=handlers) as runner, feed(runner, bus.source()):
        await bus.put(placed(1), headers={"traceparent": "00-1-2-01"})
        body, headers, id = await bus.take(bus.commands)
    assert headers["traceparent"] == "00-1-2-01"
    event = http.from_http_event(http.HTTPMessage(headers, body))
    assert id == event.get_id() == contexts[0].idempotency_key
    assert event.get_type() == "ReservePayment"
    assert event.get_data() == {"order_id": "1", "amount": 1}
    assert ("ce-id" in headers) != structured


@on()
async def test_one_runners_command_is_anothers_event_with_its_headers_intact(bus):
    headers = {"X-Note": " two\r\nlines ", "price": "100%25 €"}
    issue = Issue(None, target=bus.events, request_id="r 1%20", headers=headers)
    await bus.sender()(Pinged("é"), Context("s", "1", issue=issue))
    listener = stateless("listener").on(Pinged, lambda _: None).build()
    async with AsyncRunner([listener]) as runner, feed(runner, bus.source()):
        (event,) = await eventually(runner.events)
    assert (event.event, event.id) == (Pinged("é"), "r 1%20")
    assert event.headers == {**headers, "subject": "1"}


@on()
async def test_a_command_that_the_broker_does_not_keep_is_not_counted_as_sent(bus):
    handlers = {OrderCommand: bus.sender(lambda command, _: f"nowhere-{bus.name}")}
    async with AsyncRunner(
        [by_flow], handlers=handlers, clock=ManualClock(datetime.now(UTC))
    ) as it:
        await it.publish(OrderPlaced("o", 1))
        await it.run_pending()
        instance = await it.instance(by_flow, "o")
    assert (instance.unsent, instance.attempts) == (1, 1)


@on("nats")
async def test_a_subject_with_white_space_is_refused(bus):
    context = Context("s", "1", issue=Issue(None, target=f"{bus.commands} x"))
    assert "white space" in (await bus.sender()(Pinged(""), context)).failure()


@on("nats")
async def test_a_source_that_cannot_work_is_refused_at_the_start(bus):
    await bus.streams.add_consumer(bus.name, durable_name="lossy", max_deliver=3)
    await bus.streams.add_consumer(bus.name, durable_name="other", filter_subject=bus.commands)
    async with Shop() as shop:
        for source, cause in [
            (NatsSource(bus.broker, f"not-{bus.events}", durable="d"), "No stream holds"),
            (bus.source(durable="lossy"), "max_deliver"),
            (bus.source(durable="other"), "a durable name of its own"),
        ]:
            with pytest.raises(SagaError, match=cause):
                async with feed(shop, source):
                    pass


@on("rabbit")
async def test_a_feed_whose_timers_could_not_be_right_is_refused(bus):
    async with Shop() as shop:
        with pytest.raises(SagaError, match="one RabbitSource"):
            await feed(shop, bus.source(), bus.source()).__aenter__()
        await shop.start()
        with pytest.raises(SagaError, match="already started"):
            await feed(shop, bus.source()).__aenter__()


@on("nats")
async def test_a_feed_that_could_hold_no_workers_timers_is_refused(bus):
    async with Shop(dispatch=False) as shop:
        with pytest.raises(SagaError, match="Run each worker under a feed"):
            await feed(shop, bus.source()).__aenter__()


def cloudevent(id, data):
    attributes = {"specversion": "1.0", "id": id, "source": "/s", "type": "PaymentReserved"}
    return {**attributes, "data": data}


@on()
async def test_a_batch_gives_its_good_events_and_is_kept_if_it_has_a_bad_one(bus):
    good = [cloudevent(id, {"order_id": id}) for id in "123"]
    mixed = json.dumps([cloudevent("bad", 0), good[2]]).encode()
    batched = {"content-type": "application/cloudevents-batch+json"}
    await bus.put(json.dumps(good[:2]).encode(), headers=batched)
    await bus.put(mixed)
    async with Shop() as shop, feed(shop, bus.source()):
        assert [it.id for it in await shop.logged(3)] == ["1", "2", "3"]
        body, headers, _ = await bus.take(bus.dead)
    assert body == mixed
    assert "Event 1 of the batch" in headers["dead-letter-reason"]


@on()
async def test_a_trace_is_forwarded_however_it_is_spelled_and_an_expiry_is_not(bus):
    trace = {"Traceparent": "00-1-2-01", "TraceState": "a=b", "baggage": "tenant=north"}
    runner = AsyncRunner([by_flow], handlers={OrderCommand: bus.sender()})
    async with runner, feed(runner, bus.source()):
        await bus.put(placed(1), headers={**trace, "expirytime": "2020-01-01T00:00:00Z"})
        _, headers, _ = await bus.take(bus.commands)
    for name, value in trace.items():
        assert headers[name.lower()] == headers[f"ce-{name.lower()}"] == value
    assert "expirytime" not in str(headers)


@on()
async def test_different_commands_with_one_request_id_all_arrive(bus):
    for text in "ab":
        issue = Issue(None, request_id="r")
        await bus.sender()(Pinged(text), Context("s", "1", issue=issue))
    for text in "ab":
        body, headers, _ = await bus.take(bus.commands)
        assert (json.loads(body), headers["ce-id"]) == ({"text": text}, "r")


@on()
async def test_a_command_past_the_servers_limits_is_refused_and_the_next_is_sent(bus):
    send = bus.sender()
    for issue in [Issue(None, headers={"note": "\1" * 60_000}), Issue(None, target="x" * 5000)]:
        assert (await send(Pinged("big"), Context("s", "1", issue=issue))).failure()
    await send(Pinged("small"), Context("s", "1", issue=Issue(None, request_id="r" * 1000)))
    body, headers, _ = await bus.take(bus.commands)
    assert (json.loads(body), headers["ce-id"]) == ({"text": "small"}, "r" * 1000)


@on()
async def test_a_commands_own_header_is_sent_with_that_command_alone(bus):
    secret = {"authorization": "for-the-bank"}
    saga = (
        stateless("s")
        .on(OrderPlaced, lambda _: Issue(Pinged("bank"), headers=secret))
        .on(PaymentReserved, lambda event: ShipOrder(event.order_id))
        .build()
    )
    send = bus.sender()

    async def charge(command, context):
        await send(command, context)
        return Reply(PaymentReserved("o"))

    async with AsyncRunner([saga], handlers={Pinged: charge, ShipOrder: send}) as runner:
        await runner.publish(OrderPlaced("o", 1), headers={"traceparent": "00-1-2-01"})
        await runner.run_pending()
    _, first, _ = await bus.take(bus.commands)
    _, second, _ = await bus.take(bus.commands)
    assert first["ce-authorization"] == "for-the-bank"
    assert "bank" not in str(second)
    assert first["traceparent"] == second["traceparent"] == "00-1-2-01"


@on("nats")
@pytest.mark.parametrize("types", [{}, {"Pinged": Pinged}], ids=["no class", "class in types"])
async def test_an_event_that_only_another_process_takes_is_not_lost(bus, types):
    store, answered = MemoryStore(), []
    pings = stateless("pings").on(Pinged, lambda event: event).build()
    other = Runner([pings], handlers={Pinged: lambda ping, _: answered.append(ping)}, store=store)
    body = {"$type": "Pinged", "text": "hello"}
    await put_all(bus, [body, placed(1), paid(1)])
    async with Shop(store=store) as shop, feed(shop, bus.source(types=types)):
        await shop.ended(1)
        other.run_pending()
    await bus.emptied()
    if types:
        assert (answered, await bus.count(bus.dead)) == ([Pinged("hello")], 0)
    else:
        kept, _, _ = await bus.take(bus.dead)
        assert (answered, json.loads(kept)) == ([], body)
