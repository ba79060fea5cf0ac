"""Finding what matters in an incident, in real browsers."""

import os
import shutil
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path
from time import monotonic

import pytest
from playwright.sync_api import Error, expect
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

from examples.showcase import OrderPaid
from occurrent_saga import ManualClock, Runner
from occurrent_saga.stores.postgres import PostgresStore
from tests.console import incident
from tests.console.sites import ACTOR, PATIENCE, Site, chromium_options
from tests.servers.postgres import Postgres, require_postgres


def ids(page):
    return page.locator(".listing td.id")


def search(page, text):
    page.get_by_role("searchbox").fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.get_by_role("searchbox")).to_have_value(text)
    return ids(page).all_inner_texts()


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name).click()


def choose(page, status="", stalled=""):
    page.get_by_role("searchbox").fill("")
    page.get_by_label("Status").select_option(label=status or "Any")
    page.get_by_label("Stalled for").fill(stalled)
    with page.expect_navigation():
        page.get_by_role("button", name="Filter").click()
    return ids(page).all_inner_texts()


def test_an_operator_finds_what_matters_in_an_incident(site, page):
    clock = incident.fill(site.open_store())
    address = site.visit(page, clock=clock)

    expect(ids(page)).to_have_text(["z-doubt", "d-parked", "d-failing"])
    expect(page.locator(".tiles")).to_contain_text("1 Failed 1 Cancelled")
    follow(page, "520 like this")
    expect(page.locator("#total")).to_contain_text("50 of 520 found")
    first = ids(page).all_inner_texts()
    follow(page, "Next page")
    second = ids(page).all_inner_texts()
    assert first + second == ["d-parked", *(f"a-{number:03}" for number in range(99))]
    follow(page, "Next page")
    follow(page, "Previous page")
    expect(ids(page)).to_have_text(second)
    follow(page, "Previous page")
    expect(ids(page)).to_have_text(first)
    expect(page.get_by_role("link", name="Previous page")).to_have_count(0)

    page.goto(address)
    assert search(page, "d-1001") == ["d-1001", "D-1001", "ad-1001", "d-10010"]
    assert search(page, "1001") == ["D-1001", "ad-1001", "d-1001", "d-10010"]
    assert search(page, "MRN-77") == ["k-1"]
    assert search(page, "d-early") == ["d-early"]
    assert search(page, incident.WIDE_ID) == ["山田\\u3000太郎"]

    assert choose(page, stalled="1h5m") == ["z-doubt", "d-parked", "i-overdue", "d-failing"]
    expect(page.locator(".listing .changed").nth(1)).to_have_text("1d 15h ago")
    expect(page.locator(".why").nth(2)).to_contain_text("Timer reminder was due 2h ago")
    expect(page.locator(".why").nth(3)).to_contain_text("BuyLabels: ConnectionError: the carrier")
    assert choose(page, "Unknown") == ["z-doubt"]
    assert choose(page, "Retrying") == ["d-failing"]
    assert choose(page, "Cancelled") == ["d-gone"]
    page.go_back()
    expect(ids(page)).to_have_text(["d-failing"])
    expect(page.get_by_label("Status")).to_have_value("retrying")


def test_unsent_commands_are_a_warning_that_counts_the_workers(site, page, clock):
    publisher = site.runner(**incident.APP, clock=clock)
    publisher.publish_all(OrderPaid(f"d-{number}", 1) for number in range(40))
    clock.advance(timedelta(hours=6))
    site.visit(page, clock=clock)
    warning = page.locator("#delays")
    expect(warning).to_contain_text("40 commands unsent for up to 6h: Pack, of delivery.")
    expect(warning).to_contain_text("No worker is running.")
    site.open_store().join()
    page.reload()
    expect(warning).to_contain_text("1 worker is running.")
    follow(page, "40 commands")
    expect(page.locator(".why").first).to_contain_text("Ready for 6h: Pack.")


TOO_SMALL = """[...document.querySelectorAll("a, button, input, select, summary")]
    .map(it => [it.outerHTML, it.getBoundingClientRect()])
    .filter(([, box]) => box.width && Math.min(box.width, box.height) < 43.5)
    .map(([html]) => html.slice(0, 200))"""
OVERFLOWING = """[document.documentElement, ...document.querySelectorAll(".card, td, th")]
    .filter(it => it.scrollWidth > it.clientWidth + 1).map(it => it.outerHTML.slice(0, 200))"""


def test_long_names_stay_readable_and_links_fit_a_finger(tmp_path, page):
    with Site(tmp_path) as site:
        address = site.visit(page, clock=incident.fill(site.open_store(), parked=60))
        instance = f"instance?saga={incident.customs.name}&id={incident.LONG_IDS[0]}"
        for path in ("", "instances", instance, "instances?id=xxx"):
            page.goto(address + path)
            for width in (1280, 1024, 844, 320):
                page.set_viewport_size({"width": width, "height": 700})
                assert page.evaluate(OVERFLOWING) == [], (path, width)
                assert width > 844 or page.evaluate(TOO_SMALL) == [], (path, width)
        expect(ids(page)).to_have_text(incident.LONG_IDS)
        page.goto(address)
        muted = page.locator("footer").evaluate("it => getComputedStyle(it).color")
        expect(page.locator(".tile.zero b").first).to_have_css("color", muted)


def test_a_stopped_postgres_is_reported_at_once_and_as_no_write(tmp_path, page):
    """The store is a runner's, which waits for ten minutes. A page that did would time out."""
    require_postgres()
    with (
        Postgres(fsync="off") as server,
        Site(tmp_path) as site,
        closing(PostgresStore(server.dsn, busy_timeout=timedelta(minutes=10))) as store,
        Runner(**incident.APP, store=store, clock=ManualClock()) as runner,
    ):
        address = site.visit(page, runner)
        server.stop("immediate")
        for path in ("", "instances", "instance?saga=delivery&id=d-1"):
            assert page.goto(address + path).status == 503
            expect(page.get_by_role("alert")).to_contain_text("was out of reach for 1 s")
            expect(page.get_by_role("alert")).not_to_contain_text("write")
        server.start()
        assert page.goto(address).status == 200


def test_a_page_from_chromiums_back_cache_has_its_own_filters_again(tmp_path, page):
    """Playwright turns that cache off, and loses track of a page that comes from it."""
    launch = page.context.browser.browser_type.launch
    options = {**chromium_options(), "ignore_default_args": ["--disable-back-forward-cache"]}
    with Site(tmp_path) as site, launch(**options) as browser:
        tab = browser.new_page()
        tab.goto(f"{site.serve(site.runner(**incident.APP))}instances?show=retrying")
        tab.evaluate("addEventListener('pageshow', event => window.cached = event.persisted)")
        choose(tab, "Parked", "1h")
        devtools = tab.context.new_cdp_session(tab)
        tab.evaluate("history.back()")
        shown = "window.cached && [show.value, stalled.value].join()"
        deadline = monotonic() + PATIENCE / 1000
        values = None
        while not values and monotonic() < deadline:
            with suppress(Error):  # Between the two pages.
                values = devtools.send("Runtime.evaluate", {"expression": shown})["result"].get(
                    "value"
                )
        assert values == "retrying,"


@pytest.fixture(scope="module")
def firefox():
    """Through Selenium, as Playwright drives only its own build of Firefox."""
    folder = Path(os.environ.get("FIREFOX", "/usr"), "bin")
    program = shutil.which("firefox", path=folder / "FirefoxApp") or shutil.which("firefox")
    driver = shutil.which("geckodriver", path=folder) or shutil.which("geckodriver")
    if not (program and driver):
        pytest.skip("Set FIREFOX to a conda environment with firefox and geckodriver.")
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    options.add_argument("-headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as browser:
        yield browser


def test_after_back_in_firefox_the_form_agrees_with_the_rows(site, firefox):
    def field(name):
        return firefox.find_element(By.NAME, name)

    def leave(action):
        before = firefox.current_url
        action()
        is_loaded = "return document.readyState == 'complete'"
        WebDriverWait(firefox, PATIENCE / 1000, 0.02).until(
            lambda _: firefox.current_url != before and firefox.execute_script(is_loaded)
        )

    def shown():
        rows = firefox.find_elements(By.CSS_SELECTOR, ".listing td.id")
        values = [field(name).get_property("value") for name in ("show", "stalled", "id")]
        return values, [row.text for row in rows]

    address = site.serve(clock=incident.fill(site.open_store(), parked=2))
    firefox.delete_all_cookies()
    firefox.get(address)
    if site.behind_login:
        leave(lambda: field("user").send_keys(ACTOR, Keys.ENTER))
    firefox.get(f"{address}instances?show=retrying")
    Select(field("show")).select_by_value("parked")
    field("stalled").send_keys("1h")
    leave(lambda: field("id").send_keys("D-", Keys.ENTER))
    assert shown() == (["parked", "1h", "D-"], ["d-parked"])
    leave(firefox.back)
    assert shown() == (["retrying", "", ""], ["d-failing"])
    Select(field("show")).select_by_value("failed")
    leave(firefox.find_element(By.LINK_TEXT, "d-failing").click)
    leave(firefox.back)
    assert shown() == (["retrying", "", ""], ["d-failing"])
