from copy import deepcopy

import pytest

from occurrent_saga import END, STAY, Metadata, ReactionError, on
from tests.dsl.support import A, B, C, Event, Opened, Say, SpecialA, opened, run

SAGA = opened().correlate(B, lambda e: e.key).step("s", on(A, then=STAY)).build()
EVENTS = [Opened(), A(n=1), SpecialA(n=2), A(n=3)]


@pytest.fixture
def received():
    state = run(SAGA, *EVENTS[1:]).state
    SAGA.handle(state, B())  # What comes later must not show.
    return state.received


def test_it_is_a_sequence_in_arrival_order(received):
    assert (list(received), list(reversed(received))) == (EVENTS, EVENTS[::-1])
    assert (len(received), received[-1], received[1:3]) == (4, A(n=3), (A(n=1), SpecialA(n=2)))
    assert A(n=1) in received and B() not in received
    with pytest.raises(IndexError):
        received[4]


def test_asking_by_type_takes_subclasses(received):
    assert (received.first(A), received.last(A)) == (A(n=1), A(n=3))
    assert (received.all(A), received.all(SpecialA)) == (tuple(EVENTS[1:]), (SpecialA(n=2),))
    assert (received.count(A), received.any(A), received.none(A)) == (3, True, False)
    assert received.count(Event) == received.count(Opened | A) == 4


def test_a_type_that_is_taken_but_has_not_come_is_a_zero(received):
    assert (received.first(B), received.last(B), received.all(B)) == (None, None, ())
    assert (received.count(B), received.any(B), received.none(B)) == (0, False, True)


@pytest.mark.parametrize("question", ["first", "last", "all", "count", "any", "none"])
@pytest.mark.parametrize("asked", [C, A | C])
def test_a_type_that_is_not_taken_is_an_error(received, question, asked):
    with pytest.raises(ReactionError, match=r"does not take C.*events="):
        getattr(received, question)(asked)


def test_initiating_gives_the_start_or_says_what_that_was(received):
    assert received.initiating(Opened) == received.initiating(Event) == Opened()
    with pytest.raises(ReactionError, match="began with Opened, not A"):
        received.initiating(A)


def test_only_events_that_the_saga_takes_are_received():
    assert run(SAGA, C(), B()).state.received == [Opened(), B()]


def test_metadata_is_that_of_the_triggering_event():
    built = opened().step("s", on(A, lambda _, r: [Say(r.metadata.id)], then=END)).build()
    state = built.start(Opened(), Metadata("first")).state
    assert built.handle(state, A(), Metadata("second")).commands == (Say("second"),)


def test_a_state_can_be_copied_and_hashed():
    state = run(SAGA, A()).state
    assert deepcopy(state) in {state}


def test_the_repr_of_a_long_history_is_short():
    assert repr(run(SAGA, *[A()] * 99).state.received).endswith("n=0), and 90 more])")
