from datetime import UTC, datetime
from typing import NamedTuple

import pytest

from occurrent_saga import (
    END,
    NEXT,
    STAY,
    CancelTimeout,
    Issue,
    ReactionError,
    StartTimeout,
    StartTimeoutAt,
    Timeout,
    all_of,
    any_of,
    event,
    flow,
    goto,
    on,
    timeout,
    when,
)
from tests.dsl.support import MINUTE, A, B, C, Opened, Say, SpecialA, opened, run


def say(what):
    return lambda *_: [Say(what)]


def tell(*arguments):
    return [Say(list(arguments[-1]))]


TIMED = (
    flow("f")
    .correlate_all(lambda e: e.key)
    .starts_on(Opened, say("start"))
    .step(
        "one",
        on(A, say("a"), then=NEXT),
        on(B, say("b"), then=goto("one")),
        on(C, say("c"), then=STAY),
        timeout(say("late"), after=MINUTE, then=NEXT),
    )
    .step("two", on(A, then=NEXT), timeout(after=2 * MINUTE, then=goto("two")))
    .build()
)
ARM_ONE, ARM_TWO = StartTimeout("step:one", MINUTE), StartTimeout("step:two", 2 * MINUTE)


@pytest.mark.parametrize(
    ("inputs", "step", "effects"),
    [
        ([], "one", (Issue(Say("start")), ARM_ONE)),
        ([A()], "two", (Issue(Say("a")), CancelTimeout("step:one"), ARM_TWO)),
        ([B()], "one", (Issue(Say("b")), CancelTimeout("step:one"), ARM_ONE)),
        ([C()], "one", (Issue(Say("c")),)),
        ([Timeout("k", "step:one")], "two", (Issue(Say("late")), ARM_TWO)),
        ([A(), Timeout("k", "step:two")], "two", (ARM_TWO,)),
        ([A(), Timeout("k", "step:one")], "two", ()),
        ([A(), A()], None, (CancelTimeout("step:two"),)),
        ([A(), A(), B()], None, ()),
        ([Opened()], "one", ()),
    ],
    ids=[
        *("start", "next", "same step again", "stay", "timer", "timer loop"),
        *("timer of a left step", "next from the last step", "after the end", "start again"),
    ],
)
def test_effects_come_as_commands_then_cancel_then_start(inputs, step, effects):
    transition = run(TIMED, *inputs)
    assert (transition.state.step, transition.effects) == (step, effects)
    assert TIMED.is_terminal(transition.state) == (step is None)
    assert TIMED.replay([Opened(), *inputs]) == transition.state


def test_the_first_satisfied_branch_wins_and_anytime_comes_last():
    built = (
        opened()
        .anytime(on(A | B, say("anytime"), then=END))
        .step(
            "s",
            on(A, say("big"), only_if=lambda e, _: e.n > 9, then=END),
            when(event(A, 2), say("second"), then=END),
            on(A, say("plain"), then=STAY),
        )
        .build()
    )
    assert run(built, A(), A(n=10)).commands == (Say("big"),)
    assert run(built, A(), SpecialA()).commands == (Say("second"),)
    assert run(built, A()).commands == (Say("plain"),)
    assert run(built, B()).commands == (Say("anytime"),)


def test_conditions_count_from_the_entry_and_not_the_event_that_entered():
    built = (
        opened()
        .step("one", on(A, then=NEXT))
        .step("two", when(event(A, 2), then=END), on(B, then=goto("two")), on(C, then=STAY))
        .build()
    )
    assert run(built, A(), A()).state.step == "two"
    assert run(built, A(), A(), C(), A()).state.step is None
    assert run(built, A(), A(), B(), A()).state.step == "two"


def test_the_start_event_does_not_count_towards_a_condition():
    built = opened().step("s", when(any_of(event(Opened, 2), event(A)), then=END)).build()
    assert run(built, Opened()).state.step == "s"


def test_a_condition_that_stays_fires_again_only_for_its_own_events():
    built = (
        opened().step("s", when(all_of(event(A), event(B)), say(1), then=STAY), on(C, then=END))
    ).build()
    assert run(built, A(), B()).commands == run(built, A(), B(), A()).commands == (Say(1),)
    assert run(built, A(), B(), C()).state.step is None


def test_when_reads_its_step_and_everything_else_reads_the_whole_instance():
    built = (
        opened()
        .step("one", on(A, then=NEXT))
        .step(
            "two",
            when(event(B, 2), lambda r: [Say(list(r)), Say(r.initiating(Opened))], then=END),
            on(C, tell, only_if=lambda e, r: r == [Opened(), A(), B(), e], then=END),
            timeout(tell, after=MINUTE, then=END),
        )
        .build()
    )
    assert run(built, A(), B(), B()).commands == (Say([B(), B()]), Say(Opened()))
    assert run(built, A(), B(), C()).commands == (Say([Opened(), A(), B(), C()]),)
    assert run(built, A(), B(), Timeout("k", "step:two")).commands == (Say([Opened(), A(), B()]),)


def test_an_absolute_deadline_is_worked_out_at_each_entry():
    def deadline(received):
        return datetime(2030, 1, len(received), tzinfo=UTC)

    built = opened().step("s", on(A, then=goto("s")), timeout(at=deadline, then=END)).build()
    assert run(built, A()).timers[-1] == StartTimeoutAt("step:s", datetime(2030, 1, 2, tzinfo=UTC))


@pytest.mark.parametrize("moment", [datetime(2030, 1, 1), None])  # noqa: DTZ001
def test_a_deadline_with_no_zone_is_refused(moment):
    built = opened().step("s", timeout(at=lambda _: moment, then=END)).build()
    with pytest.raises(ReactionError, match=r"'f' entering step 's' on Opened.*(zone|datetime)"):
        run(built)


def test_each_start_type_has_its_own_reaction():
    built = opened().starts_on(A, say("a")).step("s", on(B, then=END)).build()
    assert (run(built).commands, built.start(SpecialA()).commands) == ((), (Say("a"),))


def test_a_reaction_may_give_an_issue_with_options():
    issue = Issue(Say(), target="t")
    built = opened().step("s", on(A, lambda *_: (issue, Say()), then=END)).build()
    assert run(built, A()).effects == (issue, Issue(Say()))


class Ship(NamedTuple):
    order: str


@pytest.mark.parametrize(
    "gave",
    [None, Say(), Ship("o"), {Say()}, [None], [Say], [[Say()]], [(Say(),)], [CancelTimeout("t")]],
    ids=repr,
)
def test_a_wrong_reaction_names_the_saga_the_step_and_the_input(gave):
    built = opened().step("s", on(A, lambda *_: gave, then=END)).build()
    with pytest.raises(ReactionError, match="Saga 'f' in step 's': the reaction to A gave"):
        run(built, A())


def test_replay_calls_no_reaction():
    built = opened().step("s", on(A, lambda *_: 1 / 0, then=END)).build()
    assert built.replay([Opened(), A()]).step is None


def test_two_futures_of_one_state_do_not_disturb_it_or_each_other():
    built = opened(events=B).step("s", when(event(A, 3), tell, then=END)).build()
    fork = run(built, A()).state
    left, right = built.handle(fork, A(n=1)).state, built.handle(fork, B()).state
    assert built.handle(right, A()).state.step == "s"
    assert built.handle(left, A()).commands == (Say([A(), A(n=1), A()]),)
    assert [it.received.count(A) for it in (fork, left, right)] == [1, 2, 1]
    assert fork == run(built, A()).state != left


def test_a_long_history_is_kept_whole_and_each_event_is_tested_once():
    tested = []
    built = (
        opened()
        .step(
            "s",
            when(event(A, where=lambda e: tested.append(e)), then=END),
            on(B, lambda _, r: [Say(r.count(A))], then=END),
        )
        .build()
    )
    assert run(built, *[A()] * 5000, B()).commands == (Say(5000),)
    assert len(tested) == 5000
