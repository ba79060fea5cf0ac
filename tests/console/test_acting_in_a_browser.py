"""An instance's page and its actions in real Chromium: on both SQL stores, and behind a login."""

import re
import shlex
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

from attrs import frozen
from playwright.sync_api import expect
from returns.result import Failure, Success

from examples import showcase
from occurrent_saga import (
    END,
    STAY,
    Admin,
    Handler,
    Issue,
    Rate,
    Runner,
    Spawn,
    Subscribe,
    flow,
    on,
    timeout,
    transaction,
)
from tests.console.sites import ACTOR
from tests.runtime.support import HOUR


class Tab:
    def __init__(self, page, address):
        self.page, self.address = page, address

    def open(self, saga, id):
        self.page.goto(f"{self.address}instance?{urlencode({'saga': saga, 'id': id})}")

    def choose(self, label):
        self.page.get_by_text(label, exact=True).click()
        return self.page.get_by_role("button", name=f"Confirm: {label.lower()}")

    def take(self, label):
        with self.page.expect_navigation():
            self.choose(label).click()

    def shows(self, selector, *texts):
        shown = " ".join(self.page.locator(selector).inner_text().split())
        for text in texts:
            assert text in shown
        assert not re.search(r"saga\.[A-Z]", shown)

    @property
    def badge(self):
        return self.page.locator(".heading .badge").inner_text()

    @property
    def reloads(self):
        return self.page.locator("meta[http-equiv=refresh]").count() > 0


def test_the_showcase_is_told_and_operated_truthfully(page, site, cli, monkeypatch):
    showcase.fill(site.open_store(), datetime.now(UTC))
    runner = site.runner(**showcase.app, dispatch=False)
    tab = Tab(page, site.visit(page, runner))

    def work():
        with Runner(**showcase.app, store=site.open_store()) as worker:
            worker.run_pending(timers=False)

    # A mistyped entity is kept, and with no worker nothing reloads.
    tab.open("checkout", "c-unknown")
    confirm = tab.choose("It took effect")
    entity = page.get_by_label("Fields of the entity")
    entity.fill('{"charge": "<ch_81>"}')
    confirm.click()
    expect(page.get_by_role("alert")).to_contain_text("Order has no field 'charge'")
    expect(entity).to_have_value('{"charge": "<ch_81>"}')
    entity.fill('{"charge_id": "ch_81"}')
    confirm.click()
    expect(page.get_by_role("status")).to_contain_text("No worker is running")
    assert not tab.reloads

    # A cancel names the calls that will be made, and shows while it is pending.
    tab.open("checkout", "c-unknown")
    tab.shows(
        "details.cancel summary",
        "this follows: step book-courier; a stop for you to reverse step book-courier, which has "
        "no undo; the undo of step charge-card; the undo of step reserve-stock.",
    )
    tab.take("Cancel it")
    assert tab.badge == "cancelling"
    tab.shows("#cancelling", "A cancel is pending")
    work()
    tab.open("checkout", "c-unknown")
    issued = (it for record in runner.history("checkout", "c-unknown") for it in record.effects)
    (key,) = (it.request_id for it in issued if it.command.step == "book-courier")
    tab.shows("#why", "yours to reverse", f"book-courier, to reverse {key}")

    # A decision about an undo names the undo.
    tab.open("checkout", "c-unrefunded")
    tab.take("The undo had no effect")
    tab.shows("[role=status]", "the undo of charge-card had no effect")
    tab.shows("#timeline", "FailedNoEffect for the undo of step 'charge-card'")
    work()
    page.reload()
    tab.shows("[role=status]", "It failed again.")

    # A form that is sent twice says what was done, and one that was overtaken by whom.
    tab.open("delivery", "d-poisoned")
    tab.shows("details.skip summary", 'entry #3: Packed(id="d-poisoned", parcels=0)')
    confirm = tab.choose("Skip")
    form = {"action": "skip", "version": "4"}
    page.request.post(page.url, form=form, headers={"sec-fetch-site": "same-origin"})
    with page.expect_navigation():
        confirm.click()
    tab.shows("[role=status]", f"Done. Skip by {ACTOR} at", "changed nothing more")
    assert len(runner.audits("delivery", "d-poisoned")) == 1
    tab.open("delivery", "d-refused")
    Admin(runner, actor="day-shift").skip("delivery", "d-refused").unwrap()
    tab.take("Retry")
    tab.shows("[role=alert]", "Nothing was done", "Skip by day-shift at")
    tab.shows("#timeline", "kilos_each=4.0) — skipped by an operator at")

    # Outcomes, also after pruning, and a late event.
    runner.publish(showcase.Scanned("d-cancelled", "Lund"))
    tab.open("delivery", "d-cancelled")
    assert tab.badge == "cancelled"
    tab.shows("#timeline", "Scanned came after the end, and was not applied")
    Admin(runner, actor="tidy").prune(timedelta(hours=10)).unwrap()
    tab.open("checkout", "c-declined")
    assert tab.badge == "failed"
    tab.shows("#timeline", "pruned")

    # A command that a read-only window suggests runs as it is shown.
    monkeypatch.delenv("OCCURRENT_SAGA_STORE")
    monkeypatch.delenv("OCCURRENT_SAGA_APP")
    looking = Tab(page, site.serve(app="examples.showcase:app"))
    looking.open("checkout", "c-unknown")
    _, *words = shlex.split(page.locator(".actions pre").text_content())
    assert "Done. Resolve by" in cli("", *words, answer="y\n").out


@frozen
class Placed:
    id: str


@frozen
class Packed:
    id: str
    parcels: int


@frozen
class Paid:
    reference: str


@frozen
class Ship:
    id: str


def order(*, is_fixed=False):
    def pack(event, _):
        return [] if is_fixed else [Ship(str(1 / event.parcels))]

    return (
        flow("order")
        .correlate_all(lambda event: event.id)
        .starts_on(Placed, lambda event: [Ship(event.id)])
        .step(
            "packing",
            on(Packed, only_if=lambda event, _: event.parcels > 5, then=STAY),
            on(Packed, pack, then=END),
            timeout(lambda _: 1 / 0, after=24 * HOUR, then=END),
        )
        .build()
    )


SHIPPING = {Ship: lambda *_: None}


def test_commands_and_retries_are_the_workers_to_make(page, site, clock):
    runner = site.runner([order()], dispatch=False, clock=clock)
    tab = Tab(page, site.visit(page, runner, clock=clock))
    worker = site.runner([order()], handlers=SHIPPING, clock=clock)
    runner.publish_all([Placed("late"), Placed("dropped"), Placed("guarded")])

    tab.open("order", "dropped")
    tab.shows("#timeline", 'Ship(id="dropped") — queued, not sent yet')
    tab.shows("details.cancel summary", "Drops 1 unsent command: Ship.")
    tab.take("Cancel it")
    tab.shows("#timeline", "dropped by a cancel at 2030-01-01 00:00:00 UTC")

    # The command leaves while the page is open.
    tab.open("order", "late")
    clock.advance(6 * HOUR)
    worker.run_pending()
    tab.take("Cancel it")
    tab.shows("[role=alert]", "Nothing was done", "A command has left")
    tab.shows("#timeline", "sent at 2030-01-01 06:00:00 UTC, 6h later")

    # The first branch's guard is false.
    runner.publish(Packed("guarded", 1))
    tab.open("order", "guarded")
    assert page.locator(".exit").evaluate_all(
        "exits => exits.map(it => it.classList.contains('taken'))"
    ) == [False, True, False]

    runner.publish(Packed("late", 0))
    tab.open("order", "late")
    tab.take("Retry")
    tab.shows("[role=status]", "The retry is queued")
    assert tab.reloads
    worker.run_pending()
    page.reload()
    tab.shows("[role=status]", f"It failed again. Retry by {ACTOR}")
    assert not tab.reloads

    # The workers get the fix, and the window does not.
    worker.close()
    tab.take("Retry")
    site.runner([order(is_fixed=True)], handlers=SHIPPING, clock=clock).run_pending()
    page.reload()
    tab.shows("[role=status]", "Done. Retry by")
    assert tab.badge == "completed"

    runner.publish(Placed("overdue"))
    clock.advance(24 * HOUR)
    site.runner([order()], handlers=SHIPPING, clock=clock).run_pending()
    tab.open("order", "overdue")
    tab.shows("details.skip summary", "Step packing loses its deadline of 2030-01-02 06:00:00 UTC")


def hold(seat, _):
    return Failure("taken") if seat < 0 else Success(seat)


seats = (
    transaction("seats")
    .each("hold", hold, items=lambda n: range(n), rate=Rate(2, per=HOUR), limit=3)
    .build()
)
trip = (
    flow("trip")
    .correlate(Placed, lambda event: event.id)
    .correlate_by(Paid, lambda event: event.reference)
    .starts_on(
        Placed,
        lambda event: [
            Subscribe(Paid, "ref-1"),
            Spawn(seats, 4),
            Spawn("order", Placed("parcel")),
            *(Issue(Ship(id), lane="post") for id in "abc"),
        ],
    )
    .step("paying", on(Paid, then=END))
    .build()
)


def test_relatives_items_lanes_keys_and_limits_are_shown(page, site, clock):
    handlers = {Ship: Handler(lambda *_: None, rate=Rate(1, per=HOUR))}
    runner = site.runner([trip, seats, order()], handlers=handlers, clock=clock)
    runner.publish_all([Placed("t"), Packed("early", 1)])
    runner.run_pending()
    tab = Tab(page, site.visit(page, clock=clock))

    tab.open("trip", "t")
    tab.shows(
        "#pending",
        "Subscribed to Paid with key ref-1",
        "lane post — queued, held back by the limit of 1 call per 1h",
        "lane post — queued behind earlier commands",
    )
    tab.shows("#relatives", "order / parcel active")
    page.get_by_role("link", name="seats").click()
    expect(page.locator("#relatives")).to_contain_text("trip / t")
    tab.shows(
        "#pending",
        "2 of 4 done",
        "run item 3 of hold: 3 — queued, held back by the limit of 2 calls per 1h",
    )
    tab.open("order", "early")
    tab.shows("#timeline", "Packed came before the start")
