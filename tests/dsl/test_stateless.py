from typing import NamedTuple

import pytest

from occurrent_saga import CancelTimeout, Issue, ReactionError, Runner, stateless
from tests.dsl.support import A, B, Event, Say, SpecialA


class Ship(NamedTuple):
    order: str


def answering(answer, **options):
    return stateless("s", **options).on(A, lambda _: answer).build()


@pytest.mark.parametrize(
    ("answer", "effects"),
    [
        (None, ()),
        ([], ()),
        (Say(1), (Issue(Say(1)),)),
        (Ship("o"), (Issue(Ship("o")),)),
        (Issue(Say(1), target="t"), (Issue(Say(1), target="t"),)),
        ([Say(1), Issue(Say(2))], (Issue(Say(1)), Issue(Say(2)))),
        ((Say(1), Say(2)), (Issue(Say(1)), Issue(Say(2)))),
    ],
)
def test_one_event_gives_any_number_of_commands_in_order(answer, effects):
    assert answering(answer).start(A()).effects == effects


def test_a_reaction_may_be_a_generator():
    def each(e):
        yield from map(Say, range(e.n))

    assert stateless("s").on(A, each).build().start(A(n=2)).commands == (Say(0), Say(1))


@pytest.mark.parametrize("answer", [{Say()}, Say, [None], [[Say()]], CancelTimeout("t")], ids=repr)
def test_anything_else_is_an_error_that_names_the_saga_and_the_event(answer):
    with pytest.raises(ReactionError, match="Saga 's': the reaction to A gave"):
        answering(answer).start(A())


def test_the_nearest_base_class_wins():
    built = stateless("s").on(Event, lambda _: Say("any")).on(A, lambda _: Say("a")).build()
    assert [built.start(e).commands for e in (SpecialA(), B())] == [(Say("a"),), (Say("any"),)]


def test_nothing_is_left_behind_even_by_an_event_that_it_only_declares(open_store):
    sent, built = [], answering(Say(), events=A | B)
    with Runner([built], handlers={Say: lambda c, _: sent.append(c)}, store=open_store()) as runner:
        receipts = [runner.publish(e)["s"].name for e in (A(), B(), A())]
        runner.run_pending()
        assert list(runner.instances()) == []
    assert (receipts, sent) == (["STARTED", "IGNORED", "STARTED"], [Say(), Say()])
