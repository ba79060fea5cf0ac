"""What comes after an instance's end."""

import pytest
from returns.result import Failure

from occurrent_saga import (
    END,
    Admin,
    CommandFailed,
    Disposition,
    Reply,
    StartTimeout,
    Status,
    flow,
    on,
)
from tests.runtime.scripted import Answer, Cue, Mail, do, mail, records, report
from tests.runtime.support import DAY, boom, drain


def refund(*_):
    return [mail("refund")]


def test_a_core_saga_answers_and_stays_completed(play, script, sent):
    seen = []
    builder = script.builder().on_late(Answer, lambda state, _: [mail(f"ended: {state}")])
    runner = play(builder, observer=seen.append)
    sent.script["a"] = lambda *_: Reply(Answer("k"))
    runner.publish(script.cue(do("a"), end=True))
    runner.run_pending()
    assert runner.publish(Answer("k"))["s"] is Disposition.APPLIED
    runner.run_pending()
    assert sent == ["a", "ended: True", "ended: True"]
    assert runner.instance("s", "k").status is Status.COMPLETED
    kinds = [it.kind for it in seen]
    assert (kinds.count("late"), kinds.count("completed")) == (2, 1)
    assert runner.stats().unapplied == {}


def test_a_flow_sees_its_late_events_so_far_even_after_a_restart(play, sent):
    builder = (
        flow("s")
        .correlate_all(lambda event: event.key)
        .starts_on(Cue)
        .step("waiting", on(Answer, then=END))
        .on_late(Answer, lambda _, received: [Mail("k", str(len(list(received))))])
    )
    play(builder).publish_all([Cue("k", 0), Answer("k"), Answer("k")])
    runner = play(builder)
    runner.publish(Answer("k"))
    runner.run_pending()
    assert sent == ["3", "4"]
    assert [it.step for it in runner.history("s", "k")] == ["waiting", None, None, None]


@pytest.mark.parametrize(
    ("handler", "told"), [(boom, "a in doubt"), (lambda *_: Failure("no"), "a failed")]
)
@pytest.mark.parametrize("is_answered", [True, False])
def test_a_failure_is_answered_or_parks(play, script, sent, clock, handler, told, is_answered):
    builder = script.builder(takes_failures=True)
    runner = play(builder.on_late(CommandFailed, report) if is_answered else builder)
    sent.script["a"] = handler
    runner.publish(script.cue(do("a"), end=True))
    drain(runner, clock)
    expected = (told, Status.COMPLETED) if is_answered else ("a", Status.PARKED)
    assert (sent[-1], runner.instance("s", "k").status) == expected


def test_on_late_does_not_take_failures_before_the_end(play, script, sent):
    runner = play(script.builder().on_late(CommandFailed, report))
    sent.script["a"] = lambda *_: Failure("no")
    runner.publish(script.cue(do("a")))
    runner.run_pending()
    assert (sent, runner.instance("s", "k").status) == (["a"], Status.PARKED)


@pytest.mark.parametrize("is_answered", [True, False])
def test_an_input_that_the_end_overtook_is_late(play, script, sent, is_answered):
    builder = script.builder()
    runner = play(builder.on_late(Answer, refund) if is_answered else builder)
    runner.publish_all([script.cue(), script.cue("no effect"), script.cue(end=True), Answer("k")])
    assert runner.instance("s", "k").waiting == 3
    Admin(runner, actor="ops").skip("s", "k").unwrap()
    runner.run_pending()
    assert (sent, len(records(runner, "late"))) == ((["refund"], 0) if is_answered else ([], 1))
    assert runner.instance("s", "k").status is Status.COMPLETED


def test_with_no_function_it_is_recorded_and_counted_once(play, script):
    runner = play()
    runner.publish(script.cue(end=True))
    assert runner.publish(Answer("k"), id="late")["s"] is Disposition.IGNORED
    assert runner.publish(Answer("k"), id="late").duplicate
    assert [(it.input, it.metadata.id) for it in records(runner, "late")] == [(Answer("k"), "late")]
    assert runner.stats().unapplied == {"s": 1}


def test_a_function_that_fails_parks_until_it_is_skipped(play, script, sent):
    runner = play(script.builder().on_late(Cue, script.answer))
    runner.publish_all([script.cue(end=True), script.cue(StartTimeout("A", DAY))])
    runner.publish(script.cue(do("a")))
    assert runner.instance("s", "k").status is Status.PARKED
    assert Admin(runner, actor="ops").skip("s", "k").unwrap().status is Status.COMPLETED
    assert (runner.run_pending(), sent) == (None, ["a"])


def test_it_is_answered_after_an_operators_cancel(play, script, sent):
    runner = play(script.builder().on_late(Answer, refund))
    runner.publish(script.cue(do("a")))
    Admin(runner, actor="ops").cancel("s", "k").unwrap()
    runner.publish(Answer("k"))
    runner.run_pending()
    assert (sent, runner.instance("s", "k").status) == (["refund"], Status.COMPLETED)


def test_late_events_neither_put_off_pruning_nor_undo_it(play, script, clock):
    runner = play()
    admin = Admin(runner, actor="ops")
    runner.publish(script.cue(end=True))
    for _ in range(2):
        clock.advance(2 * DAY)
        runner.publish(Answer("k"))
        assert runner.stats().unapplied == {"s": 1}
        assert admin.prune(DAY).unwrap() == 1
        assert (list(runner.timeline("s", "k")), runner.stats().unapplied) == ([], {})
    runner.publish(Answer("k"))
    assert runner.instance("s", "k").state is None
    assert [it.kind for it in runner.timeline("s", "k")] == ["late"]


def test_a_pruned_instance_parks_on_what_it_would_have_answered(play, script, sent, clock):
    runner = play(script.builder().on_late(Answer, refund))
    admin = Admin(runner, actor="ops")
    runner.publish(script.cue(end=True))
    clock.advance(2 * DAY)
    admin.prune(DAY).unwrap()
    assert runner.publish(Answer("k"))["s"] is Disposition.PARKED
    assert "pruned" in runner.instance("s", "k").reason
    assert admin.skip("s", "k").unwrap().status is Status.COMPLETED
    clock.advance(2 * DAY)
    assert (admin.prune(DAY).unwrap(), sent) == (1, [])
