from datetime import UTC, datetime
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples import orders
from occurrent_saga import (
    CancelTimeout,
    Issue,
    Metadata,
    ReactionError,
    StartTimeout,
    StartTimeoutAt,
    Timeout,
    Transition,
    saga,
)
from tests.dsl.support import MINUTE, A, B, Event, Opened, Say, SpecialA, run


def counter(**options):
    return (
        saga("c", state=int, initial=0, **options).correlate_all(lambda e: e.key).starts_on(Opened)
    )


def say(what):
    return lambda *_: [Issue(Say(what))]


def test_react_sees_the_state_that_evolve_just_made():
    built = counter().react(A, lambda n, e: [Issue(Say(n))]).evolve(A, lambda n, e: n + e.n).build()
    assert run(built, A(n=2), A(n=3)) == Transition(5, (Issue(Say(5)),))


def test_a_start_gives_on_starts_effects_and_then_reacts():
    built = (
        counter()
        .react(Opened, say("react"))
        .on_start(lambda n, e: [Issue(Say(n))])
        .evolve(Opened, lambda n, e: n + 1)
        .build()
    )
    assert run(built).commands == (Say(1), Say("react"))
    assert run(built, Opened()).commands == (Say("react"),)


def test_a_terminal_state_ignores_every_input():
    built = (
        counter()
        .evolve(Event, lambda n, e: n + 1)
        .react(Event, say("event"))
        .react_on_timeout("t", say("timer"))
        .is_terminal(lambda n: n == 2)
        .build()
    )
    assert run(built, A()) == Transition(2, (Issue(Say("event")),))
    for late in (A(), Opened(), Timeout("k", "t")):
        assert run(built, A(), late) == Transition(2)


def test_the_handler_of_the_nearest_base_class_wins():
    built = counter().react(Event, say("any")).react(A, say("a")).build()
    assert run(built, SpecialA()).commands == (Say("a"),)
    assert run(built, B()).commands == (Say("any"),)


def test_a_union_registers_each_of_its_classes():
    built = counter().starts_on(A | B).evolve(A | B, lambda n, e: n + 1).build()
    assert built.handle(built.start(B()).state, A()).state == 2


def test_an_input_with_no_handler_changes_nothing():
    assert run(counter().build(), A(), Timeout("k", "t")) == Transition(0)


def test_each_timer_has_its_own_handlers():
    built = (
        counter()
        .evolve_on_timeout("up", lambda n, t: n + 1)
        .react_on_timeout("up", lambda n, t: [Issue(Say((n, t.saga_id, t.name)))])
        .evolve_on_timeout("down", lambda n, t: n - 1)
        .build()
    )
    assert run(built, Timeout("k", "up")).commands == (Say((1, "k", "up")),)
    assert run(built, Timeout("k", "down")) == Transition(-1)


def test_with_metadata_adds_a_last_argument():
    def tell(n, _, metadata):
        return [Issue(Say(metadata.source))]

    def add(n, _, metadata):
        return n + int(metadata.id)

    built = (
        counter()
        .on_start(tell, with_metadata=True)
        .evolve(Opened, add, with_metadata=True)
        .react(Opened, tell, with_metadata=True)
        .evolve_on_timeout("t", add, with_metadata=True)
        .react_on_timeout("t", tell, with_metadata=True)
        .build()
    )
    about, told = Metadata("7", "shop"), Issue(Say("shop"))
    assert built.start(Opened(), about) == Transition(7, (told, told))
    assert built.handle(7, Timeout("k", "t"), about) == Transition(14, (told,))


def test_a_transition_holds_all_four_effects_in_order_as_tuples():
    timers = (
        StartTimeout("a", MINUTE),
        StartTimeoutAt("b", datetime(2030, 1, 1, tzinfo=UTC)),
        CancelTimeout("c"),
    )
    issue = Issue(Say(), target="t", request_id="r", headers={"h": "1"})
    transition = run(counter().on_start(lambda *_: [timers[0], issue, *timers[1:]]).build())
    assert transition.effects == (timers[0], issue, *timers[1:])
    assert (transition.commands, transition.timers) == ((Say(),), timers)


def test_replay_evolves_from_the_start_to_the_end_and_calls_no_reaction():
    built = (
        counter()
        .evolve(Event, lambda n, e: n + e.n)
        .on_start(lambda *_: 1 / 0)
        .react(Event, lambda *_: 1 / 0)
        .is_terminal(lambda n: n >= 3)
        .build()
    )
    assert built.replay([A(n=50), Opened(n=1), A(n=2), A(n=60)]) == 3
    assert built.replay([]) == 0


def test_each_method_leaves_its_builder_as_it_was():
    base = counter()
    one, other = base.react(A, say(1)), base.react(A, say(2))
    assert [run(it.build(), A()).commands for it in (base, one, other)] == [
        (),
        (Say(1),),
        (Say(2),),
    ]


class Ping(NamedTuple):
    pass


@pytest.mark.parametrize(
    ("gave", "message"),
    [
        (None, r"None and not a list.*\[\]"),
        (Say(), "a Say and not a list"),
        (Ping(), "a Ping and not a list"),
        (Issue(Say()), "Issue and not a list"),
        ([Say()], r"a Say as an effect. Wrap a command in Issue"),
        ([None], "None as an effect"),
        ([Issue(None)], "None as a command"),
        ([Issue(Say)], "the class Say as a command"),
        ([Issue(CancelTimeout("t"))], "a CancelTimeout as a command"),
    ],
)
def test_a_wrong_reaction_names_the_saga_and_the_input(gave, message):
    built = counter().react(A, lambda *_: gave).react_on_timeout("t", lambda *_: gave).build()
    with pytest.raises(ReactionError, match=f"Saga 'c': the reaction to A gave .*{message}"):
        run(built, A())
    with pytest.raises(ReactionError, match="Saga 'c': the reaction to timer 't' gave"):
        run(built, Timeout("k", "t"))


def test_a_command_that_was_not_declared_is_refused():
    with pytest.raises(ReactionError, match="a Say as a command, which is not among its commands="):
        run(counter(commands=Ping).on_start(say(1)).build())


ORDER_INPUTS = st.one_of(
    st.builds(orders.OrderPlaced, st.just("o"), st.integers()),
    st.builds(orders.PaymentReserved, st.just("o")),
    st.builds(orders.PaymentFailed, st.just("o"), st.text()),
    st.just("the timer"),
)


@given(st.integers(), st.lists(ORDER_INPUTS))
def test_the_two_order_sagas_issue_the_same_commands(amount, inputs):
    def commands(definition):
        steps = [definition.start(orders.OrderPlaced("o", amount))]
        timer = Timeout("o", steps[0].timers[0].name)
        for each in inputs:
            steps.append(definition.handle(steps[-1].state, timer if each == "the timer" else each))
        return [step.commands for step in steps]

    by_core = commands(orders.by_core)
    # A core saga's state cannot change after the end, so it also answers a repeated late payment.
    refund = (orders.RefundPayment("o", "paid too late"),)
    once = [() if it == refund and refund in by_core[:at] else it for at, it in enumerate(by_core)]
    assert once == commands(orders.by_flow)
    assert by_core[0] == (orders.ReservePayment("o", amount),)
    assert sum(len(it) for it in by_core if it != refund) <= 2
    assert not (refund in by_core and (orders.ShipOrder("o"),) in by_core)
