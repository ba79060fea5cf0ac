from enum import StrEnum
from uuid import UUID

import pytest
from attrs import asdict
from attrs.exceptions import FrozenInstanceError
from msgspec import json

from examples import checkout, lobby, orders, transfer
from occurrent_saga import Metadata, Outline, ReactionError, saga
from tests.dsl.support import A, B, Opened, SpecialA


def keyed(key):
    return saga("s").correlate_all(lambda _: key).starts_on(Opened)


def test_correlate_wins_over_correlate_all_and_takes_subclasses():
    built = keyed("all").correlate(A, lambda _: "a").build()
    assert [built.correlate(e) for e in (Opened(), A(), SpecialA(), B())] == ["all", "a", "a", None]


@pytest.mark.parametrize(
    ("key", "id"),
    [
        (0, "0"),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (StrEnum("Region", "north").north, "north"),
        (None, None),
    ],
)
def test_a_key_stands_for_its_text(key, id):
    found = keyed(key).build().correlate(Opened())
    assert (found, type(found)) == (id, type(id))


@pytest.mark.parametrize("key", ["", True, 1.5, ("a", "b")])
def test_any_other_key_is_an_error(key):
    with pytest.raises(ReactionError, match=r"Saga 's' correlated Opened to .* Return a str"):
        keyed(key).build().correlate(Opened())


def test_an_event_must_pass_every_only_if():
    built = keyed("k").only_if(lambda e, _: e.n > 0).only_if(lambda _, m: m.source == "us").build()
    assert built.correlate(Opened(n=1), Metadata(source="us")) == "k"
    assert built.correlate(Opened(n=0), Metadata(source="us")) is None
    assert built.correlate(Opened(n=1), Metadata(source="them")) is None


def test_only_a_start_event_starts():
    with pytest.raises(ReactionError, match="starts on Opened, not on A"):
        keyed("k").build().start(A())


def test_a_saga_cannot_be_changed():
    with pytest.raises(FrozenInstanceError):
        orders.by_flow.initial = None


def test_the_repr_reads_as_a_summary():
    assert repr(orders.by_core) == (
        "<Saga 'order-fulfillment' v1 (core); starts on OrderPlaced; timers payment>"
    )
    assert "steps gathering, playing" in repr(lobby.lobby)


def test_the_outline_gives_each_steps_branches_and_where_they_lead():
    gathering, playing = lobby.lobby.outline.steps
    assert [(it.kind, it.label, it.then, it.target) for it in gathering.branches] == [
        ("when", "all of (2 x PlayerJoined, RefereeAssigned)", "goto", "playing"),
        ("timeout", "after 0:10:00", "end", None),
        ("on", "GameAbandoned", "end", None),
    ]
    assert playing.branches[0].then == "stay"
    assert lobby.lobby.outline.timers == ("step:gathering",)
    assert lobby.lobby.outline.commands == ("CloseGame", "StartGame", "TurnAway")


@pytest.mark.parametrize("it", [orders.by_core, lobby.lobby, transfer.transfer, checkout.checkout])
def test_an_outline_is_plain_data(it):
    assert Outline.from_data(json.decode(json.encode(asdict(it.outline)))) == it.outline
