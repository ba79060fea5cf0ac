import re
from html import unescape
from pathlib import Path

import pytest
from attrs import asdict
from hypothesis import example, given
from hypothesis import strategies as st

from examples.auction import auction
from examples.checkout import checkout
from examples.lobby import GameCreated, GameFinished, lobby
from examples.orders import by_core, by_flow
from examples.transfer import transfer
from occurrent_saga import END, STAY, Outline, diagram, flow, goto, on, transaction
from tests.testing import shop

ROOT = Path(__file__).parent.parent.parent
games = flow("games").correlate_all(lambda e: e.game_id).starts_on(GameCreated)


def lines(saga):
    return [line.strip() for line in str(diagram(saga)).splitlines()]


def test_the_manual_shows_the_diagrams_that_the_examples_give():
    drawn = [str(diagram(it)) for it in (by_flow, lobby, auction, checkout, by_core, transfer)]
    page = (ROOT / "docs/diagrams.md").read_text(encoding="utf-8")
    assert re.findall(r"```mermaid\n(.*?)\n```", page, re.DOTALL) == drawn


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
