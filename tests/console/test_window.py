import asyncio
import html
import re
import signal
from contextlib import closing
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from fastapi import FastAPI

from examples import showcase
from occurrent_saga import Admin, AsyncRunner, Runner, SqliteStore, Status
from occurrent_saga.console.window import trace_window
from tests.console import hostile

OWN = {"sec-fetch-site": "same-origin"}
POISONED = "/instance?saga=delivery&id=d-poisoned"


def ask(app, path, form=None, *, host="localhost", **options):
    async def send():
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url=f"http://{host}") as client:
            return await client.request("POST" if form else "GET", path, data=form, **options)

    return asyncio.run(send())


def text(response):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", response.text)).split())


def link(response, label):
    found = re.search(f'href="([^"]*)"[^>]*>{label}<', response.text)
    return found and "/" + html.unescape(found[1])


def ids(response):
    return re.findall(r'class="id"><a [^>]*>([^<]*)<', response.text)


def places(response):
    return re.findall(
        r'class="place (\w+)".*?<title>(.*?)<.*?y="23">([^<]*)</text>\s*<[/p]', response.text, re.S
    )


@pytest.fixture
def runner(db):
    with Runner(**showcase.app, store=SqliteStore(db)) as runner:
        yield runner


@pytest.fixture
def window(runner):
    return trace_window(runner.store, actions=runner)


def test_the_overview_puts_what_needs_attention_first_on_every_store(open_store):
    store = open_store()
    showcase.fill(store, datetime.now(UTC))
    page = ask(trace_window(open_store()), "/")
    assert ids(page) == ["c-unknown", "c-unrefunded", "d-poisoned", "d-refused", "d-retrying"]
    assert "2 Unknown 4 Parked 1 Retrying 1 Timer overdue 3 Work to send" in text(page)
    assert "26 Active 82 Succeeded 3 Failed 1 Cancelled" in text(page)
    assert "delivery flow v1 0 2 1 0 1 23 39 0 1 packing 1 8 in-transit 1 15" in text(page)


def test_the_overview_counts_events_that_no_instance_has_taken(open_store):
    with Runner([], store=open_store(), dispatch=False) as publisher:
        publisher.publish(showcase.OrderPaid("o", 1))
        page = ask(trace_window(publisher.store), "/")
    assert "Waiting Held Unapplied (any saga) 1 0 0" in text(page)


def test_an_empty_store_says_so(open_store):
    assert "No saga has run against this store yet" in text(ask(trace_window(open_store()), "/"))


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("id=+d-re", ["d-refused", "d-retrying", "d-returned"]),
        ("saga=delivery&show=parked&step=packing", ["d-poisoned"]),
        ("saga=dunning&stalled=10h", ["i-overdue"]),
        ("show=overdue", ["i-overdue"]),
        ("show=backlog", ["c-unsent", "d-retrying", "e-unsent"]),
        ("id=%25", []),
    ],
)
def test_the_list_filters(window, query, found):
    assert ids(ask(window, f"/instances?{query}")) == found


def test_pages_keep_their_filter_and_miss_nothing(window, runner):
    pages = [ask(window, "/instances?show=completed")]
    while following := link(pages[-1], "Next page"):
        pages.append(ask(window, following))
    completed = [it.id for it in runner.instances(status=Status.COMPLETED)]
    assert [ids(it) for it in pages] == [completed[:50], completed[50:]]


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("checkout&id=c-undone", 'Undo hints refund_id "re_'),
        ("checkout&id=c-undone", 'phase "in-progress" → "compensating"'),
        ("checkout&id=c-resolved", "on-call: resolve (FailedNoEffect for step 'charge-card'"),
        ("delivery&id=d-refused", "Error in BuyLabels attempt 3"),
        ("delivery&id=d-retrying", "A command has failed 1 time. Next attempt due"),
        ("delivery&id=d-poisoned", "Traceback (most recent call last)"),
        ("delivery&id=d-returned", 'send BuyLabels(id="d-returned", kilos_each=2.0) — sent at'),
        ("delivery&id=d-returned", " UTC disarm timeout of step packing"),
        ("delivery&id=d-early", "Scanned came before the start"),
        ("dunning&id=i-overdue", "Timer reminder due 2h"),
    ],
)
def test_an_instances_page_tells_its_story(window, key, expected):
    assert expected in text(ask(window, f"/instance?saga={key}"))


def test_only_what_changed_is_marked(window):
    page = ask(window, "/instance?saga=dunning&id=i-overdue").text.partition('id="v2"')[2]
    assert set(re.findall("<(del|ins)>(.*?)<", page)) == {("del", "0"), ("ins", "1")}


@pytest.mark.parametrize(
    ("id", "fates"),
    [
        ("c-2001", ["done", "done", "skipped", "done", ""]),
        ("c-undone", ["done", "undone", "undone", "failed", ""]),
        ("c-unknown", ["done", "done", "unknown", "", ""]),
        ("c-unrefunded", ["done", "done", "undo unknown", "failed", ""]),
        ("c-unsent", ["now", "", "", "", ""]),
    ],
)
def test_the_picture_of_a_transaction_gives_each_steps_fate(window, id, fates):
    assert [it[2] for it in places(ask(window, f"/instance?saga=checkout&id={id}"))] == fates


def test_the_picture_of_a_flow_marks_the_branches_taken(window):
    page = ask(window, "/instance?saga=delivery&id=d-returned")
    assert [it[:2] for it in places(page)] == [
        *[("past", "packing"), ("here", "in-transit"), ("ahead", "end")]
    ]
    taken = re.findall(r'class="exit taken".*?<title>(.*?)<', page.text, re.S)
    assert taken == ["Packed", "Scanned", "Returned"] and "Packed ×2" in text(page)  # noqa: RUF001


def test_the_picture_of_a_core_saga_shows_the_states_that_it_was_in(window):
    page = ask(window, "/instance?saga=dunning&id=i-paid")
    assert [it[1] for it in places(page)] == ["Unpaid", "Settled"]


def test_a_long_timeline_is_paged_from_its_end(window, runner):
    runner.publish_all(showcase.Scanned("d-1050", str(n)) for n in range(1100))
    page, seen = ask(window, "/instance?saga=delivery&id=d-1050"), []
    assert "The path of the last 1,000 entries" in text(page)
    for _ in range(3):
        assert "<ins>" not in page.text  # No page takes its first state for a new one.
        seen = [*map(int, re.findall(r'<li id="v(\d+)"', page.text)), *seen]
        page = ask(window, link(page, "Earlier"))
    assert seen == list(range(953, 1103))
    assert "OrderPaid" in text(ask(window, link(page, "First")))


def test_every_instance_has_a_page_even_when_pruned(window, runner):
    Admin(runner, actor="tidy").prune(timedelta(hours=10)).unwrap()
    assert "has been pruned" in text(ask(window, "/instance?saga=checkout&id=c-declined"))
    for it in runner.instances():
        if not it.id[-1].isdigit():
            assert ask(window, f"/instance?saga={it.saga}&id={it.id}").status_code == 200


def test_stored_text_is_escaped_and_secrets_are_masked(tmp_path):
    with closing(SqliteStore(hostile.fill(tmp_path / "hostile.db"))) as store:
        window = trace_window(store)
        pages = [ask(window, "/"), ask(window, "/instances", params={"id": hostile.ID})]
        pages.append(ask(window, link(pages[1], r"\.\./a b[^<]*")))
    for page in pages:
        assert page.status_code == 200 and "&lt;script&gt;" in page.text
        assert "<script" not in page.text and hostile.is_tame(page.text)
        assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "password=***" in pages[2].text and "to &lt;b&gt;" in pages[2].text


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("/instance", 400),
        ("/instance?saga=checkout&id=nobody", 404),
        ("/instance?saga=checkout&id=%00", 400),
        (f"{POISONED}&to=-1", 400),
        ("/instances?show=stuck", 400),
        ("/instances?stalled=soon", 400),
        ("/no/such/page", 404),
    ],
)
def test_a_wrong_address_gets_a_page_that_says_so(window, path, code):
    response = ask(window, path)
    assert response.status_code == code and 'role="alert"' in response.text


def test_a_store_that_is_away_is_reported(window, runner):
    runner.store.close()
    response = ask(window, "/")
    assert response.status_code == 503 and "is closed" in text(response)


@pytest.mark.parametrize("action", ["retry", "skip", "cancel"])
def test_an_action_holds_only_for_the_version_that_the_page_showed(window, runner, action):
    shown = re.search(r'name="version" value="(\d+)"', ask(window, POISONED).text)[1]
    runner.publish(showcase.Scanned("d-poisoned", "Lund"))
    stale = ask(window, POISONED, {"action": action, "version": shown}, headers=OWN)
    assert stale.status_code == 409 and "Look again" in text(stale)
    assert ask(window, POISONED, {"action": action}, headers=OWN).status_code == 400
    assert runner.audits("delivery", "d-poisoned") == []
    fresh = ask(window, POISONED, {"action": action, "version": int(shown) + 1}, headers=OWN)
    assert fresh.status_code == 303
    assert [it.action for it in runner.audits("delivery", "d-poisoned")] == [action]


SKIP = {"action": "skip", "version": 4}


def test_actions_are_off_unless_switched_on(runner):
    window = trace_window(runner.store)
    page = ask(window, POISONED)
    assert 'method="post"' not in page.text
    assert "occurrent-saga skip delivery d-poisoned --at-version 4" in text(page)
    assert ask(window, POISONED, SKIP, headers=OWN).status_code == 403


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"sec-fetch-site": "same-site", "origin": "http://localhost"}, 403),
        ({"origin": "http://localhost:81"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost"}, 303),
    ],
)
def test_a_form_is_taken_only_from_the_windows_own_pages(window, runner, headers, code):
    assert ask(window, POISONED, SKIP, headers=headers).status_code == code
    assert len(runner.audits("delivery", "d-poisoned")) == (code == 303)


def test_it_answers_only_to_its_own_names(window, runner):
    assert ask(window, "/", host="ops.example").status_code == 400
    assert ask(window, "/", host="[::1]:80").status_code == 200
    named = trace_window(runner.store, hosts=["ops.example"])
    assert ask(named, "/", host="ops.example").status_code == 200


def test_it_mounts_behind_a_login_that_names_the_actor(db, reader):
    runner, site = AsyncRunner(**showcase.app, store=SqliteStore(db)), FastAPI()
    window = trace_window(reader.store, actions=runner, actor=lambda it: it.headers.get("x-user"))
    site.mount("/ops/sagas", window)
    page = f"/ops/sagas{POISONED}"
    assert not re.search('(href|action)="/', ask(site, page).text)
    assert ask(site, page, SKIP, headers=OWN).status_code == 403
    done = ask(site, page, SKIP, headers=OWN | {"x-user": "ops-1"}, follow_redirects=True)
    asyncio.run(runner.close())
    assert done.url.path == "/ops/sagas/instance" and "ops-1: skip" in text(done)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_it_stops_cleanly_however_soon_it_is_told_to(spawn, stop):
    window = spawn("ui")
    assert window.stdout.readline().startswith("http://127.0.0.1:")
    window.send_signal(stop)
    assert (window.communicate(), window.returncode) == (("", ""), 0)


def test_a_page_before_the_first_entry_does_not_claim_that_history_was_pruned(window):
    page = ask(window, f"{POISONED}&to=0")
    assert 'id="v1"' in page.text and "pruned" not in page.text
