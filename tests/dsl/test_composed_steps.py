"""The rules of `each`, `parallel` and `wait_for`, with no runner."""

from itertools import count

import pytest
from attrs import frozen
from returns.result import Failure, Result, Success

from occurrent_saga import (
    Begun,
    CancelRequested,
    CancelTimeout,
    ChildEnded,
    CommandFailed,
    DefinitionError,
    FailedNoEffect,
    Phase,
    ReactionError,
    Resolved,
    RetryRequested,
    StartTimeout,
    StepSucceeded,
    StepUndone,
    Subscribe,
    Succeeded,
    Timeout,
    Unsubscribe,
    call,
    transaction,
)
from occurrent_saga.dsl.run import ItemSucceeded, ItemUndone
from tests.dsl.support import MINUTE, A, B, SpecialA

FIRST = transaction("t").step("first", print, undo=print)


class Driver:
    """A run that has finished its step "first". Each method gives the calls that follow."""

    def __init__(self, builder, entity="abcd"):
        self.saga = builder.build()
        self.state = self.saga.start(Begun("r", entity)).state
        self.issued = {}
        self.give(StepSucceeded("first", entity))

    def give(self, input):
        transition = self.saga.handle(self.state, input)
        self.state, self.effects = transition.state, transition.effects
        calls = {
            f"{'undo' if hasattr(it, 'hints') else 'run'} {getattr(it, 'item', it.step)}": it
            for it in transition.commands
        }
        self.issued |= calls
        return list(calls)

    def succeed(self, item, output=None):
        return self.give(ItemSucceeded("s", output, item))

    def undone(self, item, **hints):
        return self.give(ItemUndone("s", hints, item=item))

    def fail(self, name, certain=True):
        return self.give(CommandFailed(self.issued[name], "no", certain))


def each(**options):
    return FIRST.each("s", print, **{"items": list, "undo": print, "limit": 2} | options)


def parallel(**options):
    return FIRST.parallel("s", call("x", print, undo=print), call("y", print), **options)


def waiting(**options):
    return FIRST.wait_for("s", A, **{"by": lambda e: e.key, "key": str} | options)


def test_items_begin_as_lanes_come_free_and_are_collected_in_their_order():
    run = Driver(each(collect=lambda entity, outputs: (entity, outputs)), "abc")
    assert [(it.command.entity, it.lane) for it in run.effects] == [
        ("a", "item 0"),
        ("b", "item 1"),
    ]
    assert len({it.request_id for it in run.effects}) == 2
    assert run.succeed(1, "B") == ["run 2"]
    assert run.effects[0].lane == "item 1"
    assert run.succeed(2, "C") == run.succeed(0, "A") == []
    assert run.saga.result(run.state) == Success(("abc", ["A", "B", "C"]))


def test_with_no_items_the_step_is_done_at_once():
    assert Driver(each(items=lambda _: [])).state.phase is Phase.COMPLETED
    assert Driver(each(items=lambda _: [], collect=lambda _, outputs: outputs)).state.entity == []


@pytest.mark.parametrize("cancel", [False, True])
def test_after_a_failure_or_a_cancel_no_item_begins_and_what_succeeded_is_undone(cancel):
    run = Driver(each())
    run.succeed(0, "A")
    if cancel:
        assert run.give(CancelRequested()) == []
    assert run.fail("run 1") == []
    assert run.succeed(2, "C") == ["undo 2", "undo 0"]
    assert (run.issued["undo 2"].entity, run.issued["undo 2"].output) == ("c", "C")
    assert run.undone(0, a=1) == []
    assert run.undone(2, c=3) == ["undo first"]
    assert run.issued["undo first"].hints == {"a": 1, "c": 3}
    run.give(StepUndone("first"))
    assert run.saga.result(run.state) == Failure("cancelled" if cancel else "no")


def test_an_outcome_that_no_open_call_waits_for_changes_nothing():
    run = Driver(each())
    run.succeed(0)
    run.fail("run 1", certain=False)
    before = run.state
    for stray in (
        ItemSucceeded("s", None, 0),
        ItemSucceeded("s", None, 1),
        ItemSucceeded("s", None, 3),
        ItemSucceeded("first", None, 2),
        ItemUndone("s", item=2),
        StepSucceeded("s", "x"),
        CommandFailed(run.issued["run 0"], "no", True),
    ):
        assert (run.give(stray), run.state) == ([], before)


def test_an_unknown_item_holds_up_no_other_and_is_decided_by_itself():
    run = Driver(each(collect=lambda _, outputs: outputs), "abc")
    assert run.fail("run 0", certain=False) == []
    assert run.succeed(1, "B") == ["run 2"]
    assert run.state.phase is Phase.IN_PROGRESS
    run.fail("run 2", certain=False)
    assert run.state.phase is Phase.UNKNOWN
    for item in (None, 1):
        with pytest.raises(ReactionError, match=r"Say with item= .* in doubt are: 0, 2"):
            run.give(Resolved(Succeeded(), item))
    run.give(Resolved(Succeeded("C"), "2"))
    run.give(Resolved(Succeeded()))
    assert run.state.entity == ["a", "B", "C"]


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_retry_repeats_an_unknown_item_only_if_that_is_safe_and_under_its_key(idempotent):
    run = Driver(each(idempotent=idempotent), "a")
    (first,) = run.effects
    run.fail("run 0", certain=False)
    run.give(RetryRequested())
    assert [it.request_id for it in run.effects] == [first.request_id] * idempotent


def test_an_undo_is_repeated_once_it_is_known_to_have_had_no_effect():
    run = Driver(each(), "ab")
    run.succeed(0)
    assert run.fail("run 1") == ["undo 0"]
    run.fail("undo 0", certain=False)
    assert run.state.doubt == "Item 0 of step 's': its undo may or may not have run: no"
    assert run.give(RetryRequested()) == []
    assert run.give(Resolved(FailedNoEffect(), 0)) == ["undo 0"]
    run.fail("undo 0")
    assert run.give(RetryRequested()) == ["undo 0"]


def test_the_outputs_of_parallel_calls_are_collected_by_name():
    for options, entity in ({}, "abcd"), ({"collect": lambda _, by: by}, {"x": 1, "y": 2}):
        run = Driver(parallel(**options))
        assert [it.command.entity for it in run.effects] == ["abcd", "abcd"]
        run.succeed("y", 2)
        run.succeed("x", 1)
        assert run.saga.result(run.state) == Success(entity)


def test_a_parallel_call_with_no_undo_is_left_to_an_operator():
    run = Driver(parallel().step("last", print))
    run.succeed("x")
    run.succeed("y")
    assert run.fail("run last") == ["undo x"]
    assert run.undone("x") == []
    assert run.state.doubt.startswith("Call 'y' of step 's' must be undone, and has no undo")
    assert "undo=lambda *_: None" in run.state.doubt
    assert run.give(Resolved(Succeeded(), "y")) == ["undo first"]


@pytest.mark.parametrize("make", [each, parallel, waiting])
def test_each_kind_of_step_can_be_conditional(make):
    assert Driver(make(when=lambda _: False)).state.phase is Phase.COMPLETED


def test_a_wait_is_a_subscription_and_a_timer_and_ends_only_on_its_key():
    run = Driver(waiting(within=MINUTE, apply=lambda entity, e: Success((entity, e.n))))
    assert run.effects == (Subscribe(A, "abcd"), StartTimeout("step:s", MINUTE))
    for other in A("other"), B("abcd"), Timeout("r", "step:first"):
        run.give(other)
        assert (run.effects, run.state.step) == ((), "s")
    run.give(SpecialA("abcd", 7))
    assert run.effects == (Unsubscribe(A, "abcd"), CancelTimeout("step:s"))
    assert run.saga.result(run.state) == Success(("abcd", 7))


def test_with_no_apply_the_entity_stays_and_an_event_with_no_key_ends_no_wait():
    run = Driver(waiting(by=lambda e: e.key or None), "None")
    assert run.effects == (Subscribe(A, "None"),)
    run.give(A(""))
    assert run.state.step == "s"
    run.give(A("None"))
    assert run.saga.result(run.state) == Success("None")


@pytest.mark.parametrize(
    ("input", "reason"),
    [
        (A("abcd"), "declined"),
        (Timeout("r", "step:s"), "Step 's' timed out: no A came in time."),
        (CancelRequested(), "cancelled"),
    ],
)
def test_a_wait_that_fails_gives_up_its_key_and_undoes_the_earlier_steps(input, reason):
    run = Driver(waiting(within=MINUTE, apply=lambda *_: Failure("declined")))
    assert run.give(input) == ["undo first"]
    assert (run.effects[0], run.state.reason) == (Unsubscribe(A, "abcd"), reason)


@frozen
class Ticket:
    seat: int = 0


def issue(entity, outputs) -> Ticket:
    return entity


def confirm(entity, event) -> Result[Ticket, str]:
    return Success(entity)


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        (each(items=set), "items= of step 's' gave a set. Return a list of items, in order"),
        (each(items=str), "items= of step 's' gave a str. Return a list"),
        (each(items=lambda _: None), "items= of step 's' gave None. Return a list"),
        (each(items=lambda _: count()), "more than 100,000. Let an item be a group"),
        (each(items=lambda _: [], collect=print), "collect= of step 's' gave the type NoneType"),
        (each(items=lambda _: [], collect=issue), "collect= of step 's' gave the type str"),
        (waiting(key=lambda _: None), "key= of step 's' gave None. Return a str, int or UUID"),
        (waiting(key=lambda _: ""), "key= of step 's' gave an empty string. Return a str"),
        (waiting(apply=lambda entity, _: entity), "apply= of step 's' gave a str. Return Success"),
        (waiting(apply=confirm), "apply= of step 's' gave the type str.* Name it in"),
    ],
)
def test_a_bad_value_names_its_function_and_the_remedy(builder, message):
    with pytest.raises(ReactionError, match=message):
        Driver(builder).give(A("abcd"))


def test_the_classes_of_items_and_outputs_are_stored_but_are_no_entities():
    def tickets(entity) -> list[Ticket]:
        return []

    def book(ticket, context) -> Result[A, str]: ...

    built = transaction("t", entity=str).each("s", book, items=tickets, output=B).build()
    assert {list[Ticket], A, B} <= set(built.stored_types)
    with pytest.raises(ReactionError, match="begin gave the type A"):
        built.start(Begun("r", A()))


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        (each(limit=0), "limit=0. Give a whole number from 1 to 1,000"),
        (each(limit=True), "limit=True. Give a whole number"),
        (each(items=[1]), r"items= a list. Give it a function of \(entity\)"),
        (each(collect=lambda _: 1), r"collect= .* Give it a function of \(entity, outputs\)"),
        (FIRST.parallel("s"), r"0 calls. Give it 1 to 1,000 of call\(name, fn\)"),
        (FIRST.parallel("s", *[call("x", print)] * 2), "two calls named 'x'. Rename one"),
        (FIRST.parallel("s", call("", print)), "a call named ''. Give a short"),
        (parallel().step("s:x", print), "steps 's' and 's:x' that are both 's:x'. Rename one"),
        (
            FIRST.parallel("a", call("b:c", print)).parallel("a:b", call("c", print)),
            "that are both 'a:b:c'. Rename one",
        ),
        (waiting(by="key"), r"by= a str. Give it a function of \(event\)"),
        (waiting(key=lambda: 1), r"key= .* Give it a function of \(entity\)"),
        (waiting(apply=lambda e: e), r"apply= .* Give it a function of \(entity, event\)"),
        (FIRST.wait_for("s", ChildEnded, by=str, key=str), "never published. Wait for an event"),
        (waiting().wait_for("t", SpecialA, by=str, key=str), "its base class. Use A for both"),
    ],
)
def test_a_wrong_step_names_its_remedy(builder, message):
    with pytest.raises(DefinitionError, match=message):
        builder.build()


def test_what_cannot_be_part_of_a_step_is_refused_at_once():
    with pytest.raises(TypeError, match=r"Step 's' takes call\(name, fn\), not a tuple"):
        FIRST.parallel("s", ("x", print))
    with pytest.raises(TypeError, match="wait_for's within"):
        waiting(within=30)
