"""Only evidence repeats a call that may have happened."""

from datetime import timedelta
from threading import Event

import pytest
from returns.result import Failure, Success

from occurrent_saga import (
    Admin,
    FailedNoEffect,
    Handler,
    Phase,
    Retry,
    Runner,
    Status,
    Succeeded,
    transaction,
)
from occurrent_saga.stores import Span
from tests.runtime.faulty import Crash, Faulty
from tests.runtime.support import MINUTE, SECOND, Do, Opened, boom, drain, eventually, puppet


@pytest.mark.parametrize("knows_handlers", [True, False])
def test_a_bulk_retry_passes_over_once_calls_that_may_have_happened(
    start, open_store, sent, knows_handlers
):
    sent.script.update(timeout=boom, refused=lambda *_: Failure("closed"))
    runner = start(handlers={Do: Handler(sent, once=True)})
    runner.publish_all(Opened(what, send=(what,)) for what in sent.script)
    runner.run_pending()
    sent.script.clear()
    operator = runner if knows_handlers else start(handlers=None, dispatch=False)
    assert Admin(operator, actor="ops").retry("puppet").unwrap() == 1
    runner.run_pending()
    assert sent == ["timeout", "refused", "refused"]
    assert "may have had its effect" in runner.actions("puppet", "timeout")[0].consequence
    Admin(operator, actor="ops").retry("puppet", "timeout").unwrap()
    runner.run_pending()
    assert sent[3:] == ["timeout"]


def test_a_bulk_retry_does_not_repeat_a_call_that_has_since_become_once(start, sent):
    sent.script["x"] = boom
    old = start(retry=Retry(attempts=1))
    old.publish(Opened("k", send=("x",)))
    old.run_pending()
    new = start(handlers={Do: Handler(sent, once=True)})
    Admin(new, actor="ops").retry("puppet")
    new.run_pending()
    assert (sent, new.instance("puppet", "k").status) == (["x"], Status.PARKED)


def paying(pay, idempotent=False, **options):
    builder = transaction("t").step("hold", lambda it, _: Success(it), undo=lambda *_: None)
    return builder.step("pay", pay, idempotent=idempotent, **options)


@pytest.mark.parametrize("was_idempotent", [True, False])
def test_a_crash_casts_doubt_only_on_what_was_repeatable_when_claimed(
    start, open_store, clock, was_idempotent
):
    calls, store = [], Faulty(open_store())

    def dies(entity, context):
        calls.append(context.saga_id)
        store.fuse = 0
        raise Crash

    def step(pay, idempotent):
        return transaction("t").step("pay", pay, idempotent=idempotent).build()

    old = Runner([step(dies, was_idempotent)], store=store, clock=clock)
    old.begin("t", 1, id="called")
    old.begin("t", 1, id="claimed")
    with pytest.raises(Crash):
        old.run_pending()
    store.die()
    new = start(step(lambda it, context: calls.append(context.saga_id) or Success(it), False))
    new.begin("t", 1, id="later")
    new.run_pending()
    phases = {it.id: it.state.phase for it in new.instances()}
    claimed = Phase.UNKNOWN if was_idempotent else Phase.COMPLETED
    assert phases == {"called": Phase.UNKNOWN, "claimed": claimed, "later": Phase.COMPLETED}
    assert calls.count("called") == 1


def test_retry_does_not_repeat_a_step_that_is_no_longer_idempotent(start):
    old = start(paying(boom, idempotent=True, retry=Retry(attempts=1)).build())
    old.begin("t", 1, id="r")
    old.run_pending()
    assert "blindly" in Admin(start(paying(boom).build()), actor="ops").retry("t", "r").failure()
    assert Admin(old, actor="ops").retry("t", "r").unwrap().state.phase is Phase.IN_PROGRESS


@pytest.mark.parametrize("attempts", [1, 70])
@pytest.mark.parametrize(("lands", "phase"), [(True, Phase.COMPLETED), (False, Phase.FAILED)])
def test_no_effect_counts_only_once_the_call_has_settled(start, clock, lands, phase, attempts):
    began, asked = clock.now(), []

    def look(_):
        asked.append(clock.now() - began)
        return Succeeded() if lands and asked[-1] >= 3 * SECOND else FailedNoEffect()

    retry = Retry(attempts=attempts)
    runner = start(paying(boom).reconcile(look).build(), reconcile=True, retry=retry)
    runner.begin("t", 1, id="r")
    drain(runner, clock)
    assert (asked, runner.instance("t", "r").state.phase) == ([0 * SECOND, 5 * MINUTE], phase)


def test_success_and_an_operators_own_question_count_at_once(start):
    builder = paying(boom).reconcile(lambda it: Succeeded() if it.input else FailedNoEffect())
    runner = start(builder.build(), reconcile=True)
    runner.begin("t", 1, id="landed")
    runner.begin("t", 0, id="lost")
    runner.run_pending()
    assert [it.state.phase for it in runner.instances()] == [Phase.COMPLETED, Phase.UNKNOWN]
    after = Admin(runner, actor="ops").reconcile("t", "lost").unwrap()
    assert after.state.phase is Phase.COMPENSATING


def test_settling_counts_from_the_end_of_a_call_that_ran_on(start, clock):
    release, asked = Event(), []
    builder = paying(lambda *_: release.wait(60), time_limit=timedelta(0))
    builder = builder.reconcile(lambda _: asked.append(1) or FailedNoEffect(), settle=MINUTE)
    runner = start(builder.build(), reconcile=True)
    runner.begin("t", 1, id="r")
    runner.run_pending()
    clock.advance(10 * MINUTE)
    release.set()
    eventually(lambda: clock.advance(SECOND) or (runner.run_pending() and asked))
    assert runner.instance("t", "r").state.phase is Phase.UNKNOWN
    drain(runner, clock)
    assert runner.instance("t", "r").state.phase is Phase.FAILED


def test_a_negative_settle_is_refused():
    with pytest.raises(ValueError, match="settle is negative"):
        paying(boom).reconcile(lambda _: Succeeded(), settle=-SECOND)


def test_an_outage_stores_its_traceback_once_and_shows_it_for_each_attempt(start, sent, clock):
    sent.script["x"] = boom
    runner = start(puppet().build())
    runner.publish(Opened("k", send=("x",)))
    drain(runner, clock)
    failures = [it.trouble for it in runner.timeline("puppet", "k") if it.kind == "failed"]
    assert len(failures) == 70 and all("in boom" in it.traceback for it in failures)
    (row,) = runner.store.load([("puppet", "k")])
    (entries,) = runner.store.journal([Span(*row.key, row.born, 1, row.version)])
    assert sum("in boom" in entry.doc for entry in entries) == 2  # The first, and the parking.
