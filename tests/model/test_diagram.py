import re
from datetime import timedelta
from html import unescape
from pathlib import Path

import pytest
from attrs import asdict
from hypothesis import example, given
from hypothesis import strategies as st

from examples.auction import auction
from examples.checkout import checkout
from examples.lobby import GameCreated, GameFinished, PlayerJoined, lobby
from examples.orders import by_core, by_flow
from examples.transfer import transfer
from occurrent_saga import END, STAY, Outline, call, diagram, flow, goto, on, timeout, transaction
from tests.testing import shop

ROOT = Path(__file__).parent.parent.parent
games = flow("games").correlate_all(lambda e: e.game_id).starts_on(GameCreated)


def lines(saga):
    return [line.strip() for line in str(diagram(saga)).splitlines()]


def test_the_diagrams_of_the_examples():
    drawn = [str(diagram(it)) for it in (by_flow, lobby, auction, checkout, by_core, transfer)]
    expected = (ROOT / "tests/model/example_diagrams.txt").read_text(encoding="utf-8")
    assert drawn == expected.strip().split("\n\n")


def test_loops_share_an_arrow_and_a_flow_with_no_end_shows_none():
    loops = (
        on(GameFinished, then=STAY, only_if=lambda *_: True),
        on(GameCreated, then=goto("open")),
    )
    assert lines(games.step("open", *loops).build())[2:] == [
        's0("open")',
        'start -->|"GameCreated"| s0',
        's0 -->|"GameFinished if ...<br>GameCreated (again)"| s0',
    ]


def test_a_step_with_no_undo_needs_an_operator():
    pay = transaction("pay").step("charge", print).step("ship", print).build()
    assert 'u0["an operator undoes charge"] -.-> failed' in lines(pay)


def test_a_stored_outline_gives_the_same_diagram():
    assert diagram(Outline.from_data(asdict(lobby.outline))) == diagram(lobby)


def test_a_notebook_gets_a_mermaid_block():
    assert diagram(lobby)._repr_markdown_() == f"```mermaid\n{diagram(lobby)}\n```"


@given(st.text(min_size=1, max_size=30).filter(str.isprintable))
@example('"] --> x; <img src=x> `a` **b** %%{init}%% $$c$$ #quot;')
@example("direction TB")
@example("style a:1#b;")
@example("fa:fa-car _x_")
def test_any_name_stays_text(name):
    label = re.fullmatch(
        r's0\("(.*)"\)', lines(games.step(name, on(GameFinished, then=END)).build())[2]
    )[1]
    assert unescape(re.sub(r"#(\d+);", r"&#\1;", label)) == name
    assert not re.search(r":\S*#|direction\s|fa:|\b_", label)
    assert not set(re.sub(r"#\d+;", "", label)) & set('"<>&#;`*$%[]{}|\\')


def test_ordinary_names_are_left_readable():
    plain = games.step("awaiting_payment (2)", on(GameFinished, then=END)).build()
    assert 's0("awaiting_payment (2)")' in lines(plain)


def test_a_builder_is_refused():
    with pytest.raises(TypeError, match=r"Call \.build\(\)"):
        diagram(games)


def test_what_is_answered_after_the_end_is_drawn():
    assert 'done -.->|"late Paid<br>late saga.CommandFailed"| done' in lines(shop.order)
    assert 'i1(["late Paid"]) -.-> s0' in lines(shop.by_core)
    stored = Outline.from_data(asdict(shop.order.outline))
    assert lines(stored) == lines(shop.order)


def test_timeouts_keys_rejections_and_restarts_are_drawn():
    day = timedelta(days=1)
    built = (
        games.correlate_by(GameFinished, str)
        .correlate_by(PlayerJoined, str, many=True)
        .reject(PlayerJoined, lambda *_: None)
        .restartable()
        .step(
            "open",
            timeout(name="nudge", after=day, only_if=bool, then=STAY),
            timeout(name="close", after=lambda _: day, then=END),
        )
        .build()
    )
    assert lines(built)[-3:] == [
        's0 -->|"nudge, after 1 day if ..."| s0',
        's0 -.->|"close, at its deadline"| done',
        'notes>"GameFinished is found by key<br>PlayerJoined (many) is found by key<br>'
        'PlayerJoined may be rejected<br>GameCreated restarts it after the end"]',
    ]


def test_a_failed_fan_out_leads_to_its_own_undo_and_a_wait_shows_its_deadline():
    trip = (
        transaction("trip")
        .parallel("book", call("car", print, undo=print), call("bed", print))
        .wait_for("pay", GameFinished, by=str, key=str, within=timedelta(days=3))
        .each("send", print, items=list, undo=print)
        .build()
    )
    assert lines(trip)[4:12] == [
        's0("book<br>(call car)<br>(call bed)")',
        's0 -.->|"fails"| u0',
        'u0["undo car<br>an operator undoes bed"] -.-> failed',
        's1("pay<br>(waits for GameFinished)")',
        's1 -.->|"fails<br>after 3 days"| u0',
        's2("send<br>(for each item)")',
        's2 -.->|"fails"| u2',
        'u2["undo each item of send"] -.-> u0',
    ]
    assert lines(Outline.from_data(asdict(trip.outline))) == lines(trip)
