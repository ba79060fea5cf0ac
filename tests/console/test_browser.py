"""The window as `occurrent-saga ui` serves it, in real Chromium."""

import re
import socket

import httpx
from playwright.sync_api import expect

from tests.console.sites import PATIENCE
from tests.runtime.support import eventually


def test_someone_on_call_finds_an_unknown_checkout_and_sees_it_through(page, spawn, reader):
    address = spawn("ui --allow-actions").stdout.readline().strip()
    requested, complaints = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    page.goto(address)
    page.locator("#attention tr", has_text="may or may not have run").get_by_role("link").click()
    expect(page.locator(".heading .badge")).to_have_text("unknown")
    expect(page.locator("#why")).to_contain_text("the gateway did not answer within 30 s")
    expect(page.locator(".place.stuck .name")).to_have_text("charge-card")

    page.get_by_text("It took effect", exact=True).click()
    page.get_by_label("Fields of the entity").fill('{"charge_id": "ch_81"}')
    page.get_by_role("button", name="Confirm: it took effect").click()
    expect(page.get_by_role("status")).to_contain_text("A worker will send what comes next")
    expect(page.get_by_role("status")).to_contain_text("No worker is running")

    assert spawn("run").stderr.readline().startswith("Running")
    eventually(reader.live_workers)
    page.reload()
    expect(page.locator(".heading .badge")).to_have_text("completed")
    expect(page.locator("#timeline")).to_contain_text("night-shift: resolve")
    expect(page.locator("#state")).to_contain_text("ch_81")
    assert "4000-0000" not in page.content()
    assert complaints == [] and all(it.startswith(address) for it in requested)


def test_pages_fit_a_phone_and_follow_its_colours(page, spawn):
    address = spawn("ui").stdout.readline().strip()
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(address)
    page.get_by_label("Find by id").fill("d-ret")
    page.keyboard.press("Enter")
    expect(page.locator(".listing .id")).to_have_text(["d-retrying", "d-returned"])
    for path in ("", "instances", "instance?saga=checkout&id=c-unrefunded"):
        page.goto(address + path)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 22)")


def test_standing_alone_it_needs_its_secret_and_stops_cleanly(spawn):
    server = spawn("ui")
    address = server.stdout.readline().strip()
    root = re.fullmatch(r"(http://127\.0\.0\.1:\d+/)[0-9a-f]{32}/", address)[1]
    with httpx.Client(trust_env=False, timeout=PATIENCE / 1000) as client:
        assert "Read-only" in client.get(address).text
        for wrong in ("", "instances", "0" * 32 + "/", "é/"):
            assert client.get(root + wrong).status_code == 403
        assert client.get(address, headers={"host": "ops.example"}).status_code == 400
    server.terminate()
    assert server.communicate() == ("", "") and server.returncode == 0


def test_a_port_in_use_is_one_line(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Use another --port" in cli("ui --port", taken.getsockname()[1]).error


def test_actions_need_definitions(cli, monkeypatch):
    monkeypatch.delenv("OCCURRENT_SAGA_APP")
    assert "Add --app" in cli("ui --allow-actions").error
