import gzip
import io
import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address
from typing import Generic, TypeVar

import pydantic
import pytest
from attrs import field, frozen
from cloudevents.core.bindings import http, kafka
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent
from hypothesis import given, settings
from hypothesis import strategies as st

from examples.orders import OrderCommand, OrderPlaced, PaymentReserved, ShipOrder, by_flow
from occurrent_saga import (
    Codec,
    Context,
    Envelope,
    Issue,
    Reader,
    Runner,
    Timeout,
    UnreadableError,
    stateless,
    stored,
)
from occurrent_saga.integrations.cloudevents import (
    ImportReport,
    export_log,
    from_batch,
    from_cloudevent,
    from_message,
    import_log,
    to_cloudevent,
)
from occurrent_saga.integrations.cloudevents.reading import MAX_MESSAGE

NOON = datetime(2029, 6, 1, 12, tzinfo=UTC)


class Size(Enum):
    LARGE = "large"


@frozen
class Item:
    name: str
    size: Size = Size.LARGE


@frozen
class Gift(Item):
    pass


@stored("com.example.basket", version=2, upcasters={1: lambda it: {**it, "total": it["sum"]}})
@frozen
class Basket:
    total: Decimal
    items: tuple[Item, ...] = ()
    extra: Item | None = None
    note: str | Decimal = field(default="", repr=False)


baskets = stateless("baskets").on(Basket, lambda _: None).build()


def new_runner(**options):
    return Runner([by_flow, baskets], handlers={OrderCommand: lambda *_: None}, **options)


def line(n=1, **changes):
    event = {
        "specversion": "1.0",
        "id": f"e-{n}",
        "source": "/shop",
        "type": "OrderPlaced",
        "time": "2029-06-01T12:00:00Z",
        "data": {"order_id": f"é-{n}", "amount": n},
    }
    merged = {name: it for name, it in (event | changes).items() if it is not ...}
    return json.dumps(merged, ensure_ascii=False)


@pytest.mark.parametrize("mode", [http.to_structured_event, http.to_binary_event])
def test_an_event_from_the_sdk_comes_in_with_its_extensions_as_headers(mode):
    attributes = {"id": "1", "source": "/shop", "type": "OrderPlaced", "time": NOON}
    extensions = {"tenant": "café 100%", "retries": 3, "correlationid": "c", "causationid": "d"}
    message = mode(CloudEvent(attributes | extensions, {"order_id": "o", "amount": 5}))
    headers = {name.title(): value for name, value in message.headers.items()}
    assert from_message(new_runner(), message.body, headers) == Envelope(
        OrderPlaced("o", 5),
        id="1",
        source="/shop",
        time=NOON,
        headers={"tenant": "café 100%", "retries": "3"},
        correlation_id="c",
        causation_id="d",
    )


def test_an_event_that_another_binding_read_is_taken():
    sent = CloudEvent({"source": "/s", "type": "PaymentReserved"}, {"order_id": "o"})
    event = kafka.from_kafka_event(kafka.to_binary_event(sent))
    assert from_cloudevent(new_runner(), event).event == PaymentReserved("o")


def test_plain_json_becomes_typed_values_and_is_upcast():
    data = {"sum": 19.99, "items": [{"name": "hat", "size": "large"}], "unknown": 1}
    envelope = from_message(new_runner(), line(type="com.example.basket", data=data))
    assert envelope.event == Basket(Decimal("19.99"), (Item("hat"),))


@pytest.mark.parametrize("number", ["12345678901234567.89", "0.10000000000000001", "9" * 30])
def test_a_long_number_is_rounded_only_for_a_float_field(number):
    @frozen
    class Measured:
        exact: Decimal
        near: float

    runner = Runner([stateless("s").on(Measured, lambda _: None).build()])
    body = line(type="Measured", data={"exact": "?", "near": "?"}).replace('"?"', number)
    assert from_message(runner, body).event == Measured(Decimal(number), json.loads(number))


@pytest.mark.parametrize("time", [..., None])
def test_a_missing_time_is_not_made_up(time):
    assert from_message(new_runner(), line(time=time, subject=None)).time is None


@pytest.mark.parametrize(
    "time", ["2029-06-01t12:00:00z", "2029-06-01 14:00:00+02:00", "2029-06-01T12:00:00.000000001Z"]
)
def test_other_spellings_of_a_time_are_the_same_instant(time):
    assert from_message(new_runner(), line(time=time)).time == NOON


@pytest.mark.parametrize("time", ["2016-12-31T23:59:60Z", "2016-12-31T15:59:60.5-08:00"])
def test_a_leap_second_is_the_last_instant_before_it(time):
    expected = datetime(2016, 12, 31, 23, 59, 59, 999_999, tzinfo=UTC)
    assert from_message(new_runner(), line(time=time)).time == expected
    assert from_binary(time=time).time == expected


def from_binary(**attributes):
    usual = {"specversion": "1.0", "id": "1", "source": "/s", "type": "PaymentReserved"}
    headers = {f"ce-{name}": value for name, value in (usual | attributes).items()}
    return from_message(new_runner(), b'{"order_id": "o"}', headers)


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ('"e 1"', "e 1"),
        (r' "a\"b\\c" ', 'a"b\\c'),
        ('"caf%c3%A9"', "café"),
        ("%22e%22", '"e"'),
        ("%2541", "%41"),
        ("100%", "100%"),
    ],
)
def test_a_header_value_is_unquoted_and_then_percent_decoded_once(header, value):
    assert from_binary(id=header).id == value


@pytest.mark.parametrize("header", ["caf%E9", "%C0%A0"])
def test_a_header_value_that_is_not_utf_8_is_refused(header):
    with pytest.raises(UnreadableError, match="Its id is not percent-encoded UTF-8"):
        from_binary(id=header)


def test_a_batch_gives_all_its_events_or_names_the_bad_one():
    runner = new_runner()
    batched = {"Content-Type": "application/cloudevents-batch+json; charset=utf-8"}
    body = f"[{line(1)}, {line(2)}]"
    assert [it.id for it in from_batch(runner, body, batched)] == ["e-1", "e-2"]
    assert from_batch(runner, "[]", batched) == []
    assert from_batch(runner, line()) == [from_message(runner, line())]
    with pytest.raises(UnreadableError, match=r"Event 2 of the batch: .* no id"):
        from_batch(runner, f"[{line(1)}, {line(id=...)}]", batched)
    with pytest.raises(UnreadableError, match="from_batch"):
        from_message(runner, body, batched)


def test_an_event_with_no_trace_of_its_own_takes_its_requests():
    request = {"Traceparent": "request", "tracestate": "a=b", "baggage": "c=d", "cookie": "e"}
    assert from_message(new_runner(), line(), request).headers == {
        "traceparent": "request",
        "tracestate": "a=b",
        "baggage": "c=d",
    }
    own = from_message(new_runner(), line(traceparent="own"), request)
    assert own.headers == {"traceparent": "own", "baggage": "c=d"}


def test_data_may_come_as_base64():
    body = line(type="PaymentReserved", data=..., data_base64="eyJvcmRlcl9pZCI6ICJvIn0=")
    assert from_message(new_runner(), body).event == PaymentReserved("o")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (line(id=...), "has no id"),
        (line(id=7), "'id' must be"),
        (line(id="x" * 1001), "1,000 bytes"),
        (line(specversion="0.3"), "must be '1.0'"),
        (line(type="Unheard"), "no class is known as 'Unheard'"),
        (line(type="saga.Json", data={}), "no event"),
        (line(time="2029-06-01T12:00:00"), "no time zone"),
        (line(time="01/06/2029"), "01/06/2029"),
        (line(time=1875000000), "1875000000"),
        (line(time="0001-01-01T00:00:00+01:00"), "out of range"),
        (line(data={"order_id": "o", "amount": 1.5}), "amount"),
        (line(data={"order_id": "o"}), "amount"),
        (line(data=[1]), "not an object"),
        *((line(data=empty), "Its data is") for empty in (0, False, [], "")),
        (line(data=..., dataref="https://example.com/e"), "dataref and no data"),
        (line(data_base64="e30="), "both data and data_base64"),
        (line(time="2016-12-31T23:59:61Z"), "23:59:61"),
        (line(data="<order/>"), "not a JSON object"),
        (line(big="x" * 70_000), "Headers take"),
        (line(sagaheaders='{"a": 1}'), "must map a str to a str"),
        (line()[:-5], "not a JSON object"),
        (line(data={"order_id": "o", "amount": float("nan")}), "NaN is not a JSON number"),
        ("[" * 100_000, "not a JSON object"),
    ],
    ids=lambda it: it[-20:],
)
def test_a_bad_event_is_refused_with_its_cause(body, cause):
    with pytest.raises(UnreadableError, match=cause):
        from_message(new_runner(), body)


def test_a_runners_own_input_is_refused_even_if_an_event_declares_its_class():
    @frozen
    class Reported:
        timeout: Timeout

    runner = Runner([stateless("s").on(Reported, lambda _: None).build()])
    with pytest.raises(UnreadableError, match="no event that can be published"):
        from_message(runner, line(type="saga.Timeout", data={"saga_id": "1", "name": "a"}))


def test_a_binary_message_without_an_id_is_not_given_one():
    headers = {"ce-specversion": "1.0", "ce-source": "/s", "ce-type": "PaymentReserved"}
    with pytest.raises(UnreadableError, match="has no id"):
        from_message(new_runner(), b'{"order_id": "o"}', headers)


@pytest.mark.parametrize("mode", [http.to_structured_event, http.to_binary_event])
def test_a_command_goes_out_under_its_idempotency_key(mode):
    calls = []
    runner = Runner([by_flow], handlers={OrderCommand: lambda *call: calls.append(call)})
    headers = {"tenant": "a", "X-Trace": "b", "dataschema": "urn:placed"}
    runner.publish(OrderPlaced("o", 5), id="e", headers=headers)
    runner.run_pending()
    ((command, context),) = calls
    message = mode(to_cloudevent(command, context))
    assert message == mode(to_cloudevent(command, context))
    event = http.from_http_event(message)
    del event.get_attributes()["time"]  # The SDK's own reader makes one up.
    assert event.get_data() == {"order_id": "o", "amount": 5}
    assert event.get_attributes() == {
        "specversion": "1.0",
        "id": context.idempotency_key,
        "source": "/sagas/order-fulfillment",
        "type": "ReservePayment",
        "subject": "o",
        "datacontenttype": "application/json",
        "correlationid": "e",
        "causationid": "e",
        "tenant": "a",
        "sagaheaders": '{"X-Trace":"b"}',
    }


@pytest.mark.parametrize("name", ["expirytime", "dataref", "sequence", "authid", "dataschema"])
def test_an_attribute_of_one_event_goes_out_only_if_the_command_was_given_it(name):
    commands = [ShipOrder("o"), Issue(ShipOrder("o"), headers={name: "own"})]
    saga = stateless("s").on(OrderPlaced, lambda _: commands).build()
    sent = []
    runner = Runner([saga], handlers={ShipOrder: lambda *call: sent.append(to_cloudevent(*call))})
    runner.publish(from_message(runner, line(**{name: "urn:event"})))
    runner.run_pending()
    assert [event.get_attributes().get(name) for event in sent] == [None, "own"]
    assert "urn:event" not in str([event.get_attributes() for event in sent])


def test_a_command_goes_out_with_the_keys_that_its_class_asks_for():
    class Line(pydantic.BaseModel):
        unit_price: Decimal = pydantic.Field(alias="unitPrice")
        count: int = 1

    class Bill(pydantic.BaseModel):
        first_line: Line = pydantic.Field(alias="firstLine")
        email: str | None = None
        currency: str = "EUR"

    event = to_cloudevent(Bill(firstLine=Line(unitPrice=Decimal(2))), Context("s", "1"))
    assert event.get_data() == {"firstLine": {"unitPrice": "2", "count": 1}, "currency": "EUR"}


def test_a_tag_goes_out_only_where_the_type_would_be_lost_without_it():
    basket = Basket(Decimal("1.10"), (Item("hat"),), Gift("pin"), Decimal(2))
    event = to_cloudevent(basket, Context("s", "1"))
    assert event.get_data() == {
        "total": "1.10",
        "items": [{"name": "hat", "size": "large"}],
        "extra": {"$type": "Gift", "name": "pin", "size": "large"},
        "note": {"$type": "Decimal", "$value": "2"},
    }
    message = http.to_binary_event(event)
    assert from_message(new_runner(), message.body, message.headers).event == basket


def test_a_command_is_written_with_the_codec_and_source_given():
    @frozen
    class Block:
        address: IPv4Address

    codec = Codec().convert(IPv4Address, dump=str, load=IPv4Address)
    context = Context("s", "1", issue=Issue(None, request_id="r"))
    event = to_cloudevent(Block(IPv4Address("192.0.2.1")), context, source="/me", codec=codec)
    assert (event.get_id(), event.get_source()) == ("r", "/me")
    assert event.get_data() == {"address": "192.0.2.1"}


ids = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=8)
names = st.sampled_from(["id", "data", "subject", "sagaheaders", "correlationid", "A", "a"])
events = st.sampled_from(
    [
        OrderPlaced("o\u2028\n", 2**70),
        Basket(Decimal("0.10"), (Item("a"), Gift("b")), note=Decimal(1)),
        {"plain": Decimal(1)},
        {"$type": "not a tag"},
        "text",
    ]
)
envelopes = st.builds(
    Envelope,
    events,
    id=st.none() | ids,
    source=st.just("") | ids,
    time=st.none() | st.datetimes(timezones=st.just(UTC)),
    headers=st.dictionaries(names | st.text(max_size=4), st.text(max_size=4), max_size=4),
    correlation_id=st.none() | ids,
    causation_id=st.none() | ids,
)


@settings(max_examples=60)
@given(st.lists(envelopes, max_size=5))
def test_export_and_import_lose_nothing(published):
    first, second, file = new_runner(), new_runner(), io.BytesIO()
    totals = first.publish_all(published)
    assert export_log(Reader(first.store), file) == totals.stored
    for exported in file.getvalue().splitlines():
        JSONFormat().read(None, exported)
    file.seek(0)
    assert import_log(second, file) == ImportReport(totals.stored, 0, ())
    assert list(second.events()) == list(first.events())


def test_a_second_import_changes_nothing(new_store, clock, tmp_path):
    first, path = new_runner(store=new_store()(), clock=clock), tmp_path / "log.jsonl"
    first.publish_all([OrderPlaced("a", 1), OrderPlaced("b", 2), PaymentReserved("a")])
    export_log(first, path)
    second = new_runner(store=new_store()(), clock=clock)
    assert import_log(second, path) == ImportReport(3, 0, ())
    clock.advance(timedelta(minutes=1))
    assert import_log(second, str(path)) == ImportReport(0, 3, ())
    assert list(second.instances()) == list(first.instances())


def test_text_files_work_both_ways_and_stay_open():
    first, file = new_runner(), io.StringIO()
    first.publish(OrderPlaced("é", 1))
    export_log(first, file)
    file.seek(0)
    assert import_log(new_runner(), file).stored == 1
    assert json.loads(file.getvalue())["data"] == {"order_id": "é", "amount": 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n\n\t\n", "\n\ufeff"])
def test_a_file_is_read_however_it_was_saved(encoding, end):
    runner, file = new_runner(), io.BytesIO(end.join([line(1), line(2)]).encode(encoding))
    assert import_log(runner, file) == ImportReport(2, 0, ())
    assert [it.event.order_id for it in runner.events()] == ["é-1", "é-2"]
    assert not file.closed


def test_bad_lines_are_reported_by_number_and_the_others_are_stored():
    lines = [line(1), "", "{", line(2, id=...), "x" * (MAX_MESSAGE + 9), line(3)]
    content = "\n".join(lines).encode() + b"\n" + line(4).encode("cp1252")
    report = import_log(new_runner(), io.BytesIO(content))
    assert report.stored == 2
    causes = {3: "one event on each line", 4: "no id", 5: "limit", 7: "UTF-8"}
    assert [it.number for it in report.bad_lines] == list(causes)
    assert all(causes[it.number] in it.reason for it in report.bad_lines)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (gzip.compress(line().encode(), mtime=0), "compressed: gunzip it first."),
        (line().encode("cp1252"), "it is not UTF-8 text."),
        (line().encode()[:20], "Unterminated string starting at: column 17"),
    ],
    ids=["compressed", "cp1252", "cut short"],
)
def test_a_file_that_cannot_be_read_gets_a_reason_in_plain_words(content, reason):
    assert reason in import_log(new_runner(), io.BytesIO(content)).bad_lines[0].reason


def test_a_file_cut_in_the_middle_of_a_character_is_reported():
    content = f"{line(1)}\n{line(2)}".encode("utf-16")[:-1]
    report = import_log(new_runner(), io.BytesIO(content))
    assert (report.stored, [it.number for it in report.bad_lines]) == (1, [2])


def test_an_import_commits_and_reports_progress_before_it_has_read_the_file():
    file = io.BytesIO("\n".join(map(line, range(2500))).encode())
    runner, seen = new_runner(), []

    def progress(lines):
        seen.append((lines, len(list(runner.events())), file.tell() == len(file.getvalue())))

    import_log(runner, file, progress=progress)
    assert seen == [(1000, 1000, False), (2000, 2000, False), (2500, 2500, True)]


class Swapped(pydantic.BaseModel):
    payer: str = pydantic.Field(alias="payee")
    payee: str = pydantic.Field(alias="payer")


def test_an_export_is_read_by_field_names_and_other_data_by_aliases():
    transfers = stateless("s").on(Swapped, lambda _: None).build()
    event = Swapped(payee="ann", payer="bob")
    first, second, file = Runner([transfers]), Runner([transfers]), io.BytesIO()
    first.publish_all([event, {"nested": event}])
    export_log(first, file)
    file.seek(0)
    assert import_log(second, file) == ImportReport(2, 0, ())
    assert list(second.events()) == list(first.events())
    foreign = line(type="Swapped", data={"payee": "ann", "payer": "bob"})
    assert from_message(second, foreign).event == event


@pytest.mark.parametrize("record", [frozen, dataclass])
def test_a_command_may_hold_classes_that_its_annotations_do_not_name(record):
    T = TypeVar("T")

    @record
    class Paged(Generic[T]):
        query: T
        more: tuple[T, ...] = ()

    command = Paged(Item("hat"), (Gift("pin"),))
    saga = stateless("s", commands=Paged[Item]).on(OrderPlaced, lambda _: command).build()
    sent = []
    runner = Runner([saga], handlers={Paged: lambda *call: sent.append(to_cloudevent(*call))})
    runner.publish(OrderPlaced("o", 1))
    runner.run_pending()
    (event,) = sent
    assert runner.decode("Paged", event.get_data(), saga=saga) == command
