"""A thread cannot be stopped, so a call that has passed its time limit may run on."""

from datetime import timedelta
from threading import Event

from returns.result import Success

from occurrent_saga import Admin, Phase, Status, Succeeded, transaction
from tests.runtime.support import eventually


def test_the_reconciler_is_not_asked_while_the_call_still_runs(start, clock):
    asked, answered = [], Event()
    hanging = transaction("t").step("pay", lambda *_: answered.wait(60), time_limit=timedelta(0))
    runner = start(hanging.reconcile(lambda doubt: asked.append(doubt) or Succeeded()).build())
    runner.begin("t", 1, id="r")
    runner.run_pending()
    doubted = clock.now()
    clock.advance(timedelta(minutes=1))
    assert "still running" in Admin(runner, actor="ops").reconcile("t", "r").failure()
    answered.set()
    eventually(lambda: isinstance(Admin(runner, actor="ops").reconcile("t", "r"), Success))
    assert [it.since for it in asked] == [doubted]


def test_no_more_calls_begin_while_too_many_of_a_step_hang(start, clock, monkeypatch):
    monkeypatch.setattr("occurrent_saga.runtime.executor.MOST_TIMED_OUT", 2)
    answered = Event()
    hanging = transaction("t").step("pay", lambda *_: answered.wait(60), time_limit=timedelta(0))
    runner = start(hanging.build())
    runner.begin_all("t", range(3))
    wake = runner.run_pending()
    (waiting,) = runner.instances(status=Status.ACTIVE)
    assert (waiting.attempts, waiting.retry_at, waiting.state.phase) == (0, wake, Phase.STARTED)
    answered.set()
    eventually(lambda: clock.advance(timedelta(minutes=1)) or not runner.run_pending())
    assert not list(runner.instances(status=Status.ACTIVE))
