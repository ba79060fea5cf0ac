"""Searching, grouping and sorting, on the command line and in the pages' own text."""

import re
import sqlite3
from contextlib import closing
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

import pytest
from attrs import frozen
from returns.result import Success

from occurrent_saga import (
    END,
    STAY,
    Admin,
    Handler,
    Issue,
    Rate,
    Reader,
    Retry,
    RetryAfter,
    Runner,
    Spawn,
    SqliteStore,
    Subscribe,
    Succeeded,
    flow,
    on,
    transaction,
)
from occurrent_saga.console import listing
from occurrent_saga.console.attention import error_groups
from occurrent_saga.console.listing import Condition, Filters, Listing
from occurrent_saga.console.window import trace_window
from tests.console import incident
from tests.console.test_window import ask, ids, link, text

HOUR = timedelta(hours=1)


@frozen
class Opened:
    id: str
    lanes: tuple[str, ...] = ("",)


@frozen
class Noted:
    id: str
    error: str = ""


@frozen
class Closed:
    id: str


@frozen
class Recalled:
    batch: str


@frozen
class Send:
    id: str
    lane: str


def note(event, _):
    if event.error:
        raise ValueError(event.error)
    return []


tickets = (
    flow("tickets", commands=Send)
    .correlate(Opened | Noted | Closed, lambda e: e.id)
    .correlate_by(Recalled, lambda e: e.batch, many=True)
    .starts_on(
        Opened,
        lambda e: [
            *(Issue(Send(e.id, lane), lane=lane or None) for lane in e.lanes),
            Subscribe(Recalled, "batch-7"),
        ],
    )
    .reject(Noted, lambda e, _: "no" if e.error == "rejected" else None)
    .step("open", on(Noted, note, then=STAY), on(Closed, then=END), on(Recalled, then=END))
    .build()
)


@pytest.fixture
def answers():
    """What the handler gives or raises, by id or by lane."""
    return {}


@pytest.fixture
def runner(tmp_path, clock, answers):
    def send(command, context):
        answer = answers.get(command.lane) or answers.get(command.id)
        if isinstance(answer, Exception):
            raise answer
        return answer

    retry = Retry(attempts=100, first=HOUR / 2, longest=HOUR / 2)
    store = SqliteStore(tmp_path / "tickets.db")
    with Runner([tickets], handlers={Send: send}, store=store, clock=clock, retry=retry) as runner:
        yield runner


def found(reader, **filters):
    return [row.id for row in Listing(reader, Filters(**filters))]


@pytest.fixture(scope="module")
def incident_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("incident") / "sagas.db"
    incident.fill(SqliteStore(path), parked=120)
    return path


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("D-1001", ["D-1001", "d-1001", "ad-1001", "d-10010"]),
        (" 10010\t", ["d-10010"]),
        ("\uff11\uff10\uff10\uff11\uff10", ["d-10010"]),
        ("D-EARLY", ["d-early"]),
        ("山田 太郎", [incident.WIDE_ID]),
        ("山田\\u3000太郎", [incident.WIDE_ID]),
        ("mrn-77", ["k-1"]),
        ("MRN-88", [None]),
        *((odd, []) for odd in ("%", "_1001", "d.1001", "[d]", "*", "\0", "\udc80", "x" * 5000)),
    ],
)
def test_a_search_takes_any_part_of_an_id_or_a_key(cli, incident_store, typed, expected):
    outcome = cli("list --json --store", incident_store, "--search", typed)
    assert (outcome.status, [it["id"] for it in outcome.objects]) == (0, expected)


def test_the_command_line_puts_the_unknown_first_and_counts_like_errors(cli, incident_store):
    outcome = cli("list --attention --limit 2 --store", incident_store)
    assert [line.split()[1] for line in outcome.out.splitlines()] == ["ID", "z-doubt", "d-parked"]
    assert "These are the first 2 of 122" in outcome.err
    assert "120 like this: delivery d-parked, parked. Packed: ZeroDivisionError" in outcome.err
    assert outcome.err.endswith("No worker is running.\n")
    for status, id in {"failed": "c-no", "cancelled": "d-gone", "retrying": "d-failing"}.items():
        (_, row) = cli(f"list --status {status} --store", incident_store).out.splitlines()
        assert row.split()[1:3] == [id, status]
    held = cli("list --status held --store", incident_store).out
    assert 'subscribes to the key. · First: Cleared(reference="MRN-88")' in held


@pytest.mark.parametrize(
    "query", ["id=-0", "id=a-&show=attention", "show=attention", "stalled=1m", "show=parked", ""]
)
def test_pages_lead_forwards_and_back_over_the_same_rows(runner, clock, monkeypatch, query):
    """A search with over 60 matches is here one that is not read whole."""
    monkeypatch.setattr(listing, "_FEW", 60)
    for number in range(110):
        id = f"a-{number * 7 % 110:03}"
        runner.publish_all([Opened(id, ()), Noted(id, "bad")])
        clock.advance(HOUR * (number % 2))
    runner.publish_all([Opened("-0", ()), Opened("A-", ()), Noted("A-", "bad")])
    window = trace_window(runner.store, clock=clock)
    pages = [ask(window, f"/instances?{query}")]
    while following := link(pages[-1], "Next page"):
        pages.append(ask(window, following))
    listed = [id for page in pages for id in ids(page)]
    assert len(set(listed)) == len(listed) >= 100
    assert all(f" of {len(listed)} found" in text(page) for page in pages)
    assert not query.startswith("id=") or listed[0] in ("-0", "A-")
    for earlier, later in pairwise(pages):
        assert ids(ask(window, link(later, "Previous page"))) == ids(earlier)


@pytest.mark.parametrize("position", ["", "[1]", '[0,0,"a","\\u0000"]', f'[0,{2**63},"a","b"]'])
def test_a_wrong_position_is_refused(runner, position):
    assert (
        ask(trace_window(runner.store), "/instances", params={"after": position}).status_code == 400
    )


def test_a_shared_key_finds_all_that_hold_it(runner):
    runner.publish_all([Opened("a"), Opened("b"), Opened("c"), Closed("c"), Opened("batch-70")])
    assert found(runner, search="batch-7") == ["a", "b", "batch-70"]


def test_only_progress_ends_a_stall(runner, clock, answers):
    answers |= {"failing": OSError(), "mail": OSError(), "ended": OSError()}
    answers |= {"postponed": RetryAfter(HOUR / 2), "recovered": OSError()}
    stuck = ["ended", "failing", "lane", "parked", "postponed", "rejecting", "retried"]
    runner.publish_all(Opened(id, ("mail",) if id == "lane" else ("",)) for id in stuck)
    runner.publish_all([Opened("moving"), Opened("recovered"), Closed("ended")])
    runner.publish_all([Noted("parked", "bad"), Noted("retried", "bad")])
    runner.run_pending()
    began = clock.now()
    clock.advance(3 * HOUR)
    del answers["recovered"]
    runner.publish_all(Noted(id) for id in ("failing", "lane", "parked", "postponed", "moving"))
    runner.publish(Noted("rejecting", "rejected"))
    Admin(runner, actor="on-call").retry("tickets", "retried")
    runner.run_pending()
    assert found(runner, stalled_for=HOUR) == stuck
    assert {runner.instance("tickets", id).progressed for id in stuck} == {began}
    assert [it.id for it in runner.instances(stalled_for=HOUR)] == stuck[1:]


def test_a_command_that_waits_for_a_worker_is_a_stall_whatever_else_happens(runner, clock):
    runner.publish(Opened("unsent"))
    clock.advance(6 * HOUR)
    runner.publish(Noted("unsent"))
    assert found(runner, stalled_for=5 * HOUR) == ["unsent"]
    runner.run_pending()
    assert found(runner, stalled_for=HOUR) == []


def test_errors_are_alike_if_they_differ_only_in_their_data(runner):
    def groups():
        return sorted((it.count, it.oldest.why[0]) for it in error_groups(runner).shown)

    def park(id, error):
        runner.publish_all([Opened(id, ()), Noted(id, error)])

    for id, amount in {"ant": 5, "bee": 1200, "cat": "sku-7f"}.items():
        park(id, f"no price for {id} | {amount}")
    park("dog", "no price")
    assert groups() == [
        (1, "Noted: ValueError: no price"),
        (3, "Noted: ValueError: no price for ant | 5"),
    ]
    for number, name in enumerate(["Ann", "Bo", "Cy", "Di"]):
        park(f"e{number}", f"{name} is unknown")
    assert [count for count, _ in groups()] == [8]


def pay(item, context):
    if item == 0:
        raise TimeoutError("no answer")
    return RetryAfter(HOUR) if item == 1 else Success(item)


def test_an_item_in_doubt_needs_attention_while_the_others_go_on(open_store, clock):
    payout = transaction("payout", entity=int).each("pay", pay, items=range).build()
    parent = (
        flow("parent")
        .correlate_all(lambda e: e.id)
        .starts_on(Opened, lambda e: [Spawn(payout, 3, id="p-1")])
        .step("open", on(Closed, then=END))
        .build()
    )
    with Runner([payout, parent], store=open_store(), clock=clock) as runner:
        runner.publish(Opened("boss"))
        runner.run_pending()
        window = trace_window(runner.store, clock=clock)
        assert re.search(
            "p-1 payout unknown pay Item 0 .* no answer Its other items go on.* parent / boss",
            text(ask(window, "/")),
        )
        assert "1 live child" in text(ask(window, "/instances?saga=parent"))
        unknown = frozenset([Condition.UNKNOWN])
        assert found(runner, conditions=unknown) == ["p-1"]
        version = runner.instance(payout, "p-1").version
        admin = Admin(runner, actor="on-call")
        admin.resolve("payout", "p-1", Succeeded(), at_version=version, item=0).unwrap()
        assert found(runner, conditions=unknown) == []


def test_a_limit_that_holds_work_back_is_named(open_store, clock):
    handlers = {Send: Handler(lambda *_: None, rate=Rate(2, per=HOUR), concurrency=5)}
    with Runner([tickets], handlers=handlers, store=open_store(), clock=clock) as runner:
        runner.publish_all(Opened(str(number), ("sms",)) for number in range(9))
        runner.run_pending()
        clock.advance(HOUR / 2 + timedelta(seconds=0.5))
        window = trace_window(runner.store, clock=clock)
        overview = text(ask(window, "/"))
        assert "7 commands unsent for up to 30m: Send, of tickets." in overview
        assert "A limit holds it back: 2 per 1h, 2 used." in overview
        assert "It has a limit: 5 at a time, 0 used." in overview
        rows = text(ask(window, "/instances?show=backlog"))
        assert rows.count("Send is at its limit: 2 per 1h, 2 used. Lanes: sms (1).") == 7


def test_events_that_wait_for_a_worker_are_a_warning(runner, clock):
    with Runner([], store=SqliteStore(runner.store.path), clock=clock, dispatch=False) as publisher:
        publisher.publish_all([Opened("a"), Opened("b")])
    clock.advance(2 * HOUR)
    overview = text(ask(trace_window(runner.store, clock=clock), "/"))
    assert "2 events waiting for up to 2h, for a worker that has tickets." in overview


def test_a_store_of_format_1_has_the_same_troubles_before_and_after_its_migration(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as db:
        db.executescript((Path(__file__).parents[1] / "runtime/upgrade/sqlite.sql").read_text())
    with closing(SqliteStore(tmp_path / "old.db")) as store:
        reader = Reader(store)
        troubled = {it.id for it in reader.instances() if it.reason or it.attempts}
        before = found(reader, conditions=frozenset([Condition.ATTENTION]))
        assert set(before) == troubled and "may or may not" in text(ask(trace_window(store), "/"))
        pages = [trace_window(store)] * 2, ["/", "/instances?show=failed"]
        assert all("has no outcomes" in text(page) for page in map(ask, *pages))
        store.join()
        assert found(reader, conditions=frozenset([Condition.ATTENTION])) == before
        assert not any("has no outcomes" in text(page) for page in map(ask, *pages))


def test_a_large_backlog_is_counted_without_its_lanes_or_parked_instances(runner, clock):
    runner.publish_all(Opened(str(number), ("", "sms")) for number in range(600))
    runner.publish_all([Noted("1", "parks it"), Closed("2")])
    assert runner.stats().backlog == {"tickets": 599}
    clock.advance(HOUR)
    assert len(found(runner, stalled_for=HOUR)) == 600


def test_a_mistyped_duration_keeps_the_filters(runner):
    page = ask(trace_window(runner.store), "/instances?id=abc&stalled=3 weeks")
    assert page.status_code == 400 and "is not a duration" in text(page)
    assert 'value="abc"' in page.text and 'value="3 weeks"' in page.text
