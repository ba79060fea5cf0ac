"""`FailedNoEffect(call_again=True)`: evidence that a call never happened has it made again."""

import subprocess
import sys
from datetime import timedelta

import pytest
from returns.result import Failure, Success

from occurrent_saga import (
    Admin,
    CancelRequested,
    FailedNoEffect,
    Outcome,
    Phase,
    Reader,
    Retry,
    Runner,
    call,
    transaction,
)
from occurrent_saga.testing import To, scenario
from occurrent_saga.testing.values import source
from tests.runtime.support import MINUTE, SECOND, drain, eventually

AGAIN = FailedNoEffect(call_again=True)
ITEMS = {"step": None, "each": 0, "parallel": "a"}
every_kind = pytest.mark.parametrize("kind", ITEMS)


class Bank:
    """Loses the first calls that pay "a". In a fan-out, "b" is paid beside it."""

    def __init__(self, losses=1, answer_for_b=None):
        self.losses = losses
        self.answer_for_b = answer_for_b or Success("b")
        self.keys = []
        self.undone = []

    def pay(self, who, context):
        if who == "b":
            return self.answer_for_b
        self.keys.append(context.idempotency_key)
        if len(self.keys) <= self.losses:
            raise TimeoutError
        return Success(who)

    def undo(self, _, context):
        self.undone.append(context.output)

    def payout(self, kind):
        held = transaction("t").step("hold", lambda *_: Success("held"), undo=self.undo)
        if kind == "step":
            return held.step("pay", self.pay, undo=self.undo)
        if kind == "each":
            return held.each("pay", self.pay, items=lambda _: ["a", "b"], undo=self.undo)
        return held.parallel(
            "pay",
            call("a", lambda _, context: self.pay("a", context), undo=self.undo),
            call("b", lambda _, context: self.pay("b", context), undo=self.undo),
        )


def in_doubt(runner):
    runner.begin("t", "claim", id="r")
    runner.run_pending()
    assert runner.instance("t", "r").state.phase is Phase.UNKNOWN
    return runner


def decide(runner, decision=AGAIN, item=None):
    version = runner.instance("t", "r").version
    return Admin(runner, actor="ops").resolve("t", "r", decision, at_version=version, item=item)


def outcome(runner):
    return runner.instance("t", "r").outcome


@every_kind
def test_each_decision_makes_the_call_once_more_under_the_same_key(start, kind):
    bank = Bank(losses=2)
    runner = in_doubt(start(bank.payout(kind).build()))
    for calls in (2, 3):
        assert "call-again" in [it.name for it in runner.actions("t", "r")]
        decide(runner, item=ITEMS[kind]).unwrap()
        assert isinstance(decide(runner, item=ITEMS[kind]), Failure)
        start(bank.payout(kind).build()).run_pending()
        assert bank.keys == [bank.keys[0]] * calls
    assert (outcome(runner), bank.undone) == (Outcome.SUCCEEDED, [])
    audits = [it.audit.detail for it in runner.timeline("t", "r") if it.audit]
    assert [it.endswith(", with call_again=True") for it in audits] == [True, True]


@every_kind
@pytest.mark.parametrize("cancels_first", [True, False])
def test_a_cancelled_run_does_not_make_the_call_again(start, kind, cancels_first):
    bank = Bank()
    runner = in_doubt(start(bank.payout(kind).build()))
    if not cancels_first:
        decide(runner).unwrap()
    Admin(runner, actor="ops").cancel("t", "r").unwrap()
    if cancels_first:
        assert [it.name for it in runner.actions("t", "r")] == ["succeeded", "no-effect"]
        decide(runner).unwrap()
    runner.run_pending()
    assert (outcome(runner), len(bank.keys)) == (Outcome.CANCELLED, 1)
    assert bank.undone == (["held"] if kind == "step" else ["b", "held"])


@pytest.mark.parametrize("kind", ["each", "parallel"])
def test_nor_does_a_fan_out_that_has_failed(start, kind):
    bank = Bank(answer_for_b=Failure("closed"))
    runner = in_doubt(start(bank.payout(kind).build()))
    assert "call-again" not in [it.name for it in runner.actions("t", "r")]
    decide(runner).unwrap()
    runner.run_pending()
    assert (runner.result("t", "r"), len(bank.keys)) == (Failure("closed"), 1)


def test_an_undo_is_called_again_and_its_step_is_not(start):
    bank = Bank()
    held = transaction("t").step("hold", lambda it, _: Success(it), undo=bank.pay)
    runner = in_doubt(start(held.step("pay", lambda *_: Failure("closed")).build()))
    decide(runner).unwrap()
    runner.run_pending()
    assert (runner.result("t", "r"), bank.keys) == (Failure("closed"), [bank.keys[0]] * 2)


@every_kind
def test_a_reconciler_waits_for_each_call_to_settle(start, clock, kind):
    bank = Bank(losses=2)
    runner = in_doubt(start(bank.payout(kind).reconcile(lambda _: AGAIN).build(), reconcile=True))
    for calls in (1, 2):
        clock.advance(5 * MINUTE - SECOND)
        runner.run_pending()
        assert len(bank.keys) == calls
        clock.advance(SECOND)
        runner.run_pending()
        assert len(bank.keys) == calls + 1
    assert (outcome(runner), len(set(bank.keys))) == (Outcome.SUCCEEDED, 1)


@pytest.mark.parametrize("items", [0, 1, 3])
@pytest.mark.parametrize("settle", [timedelta(0), MINUTE])
def test_a_reconciler_leaves_a_call_that_is_always_lost_to_an_operator(clock, items, settle):
    bank = Bank(losses=100)
    builder = bank.payout("step")
    if items:
        builder = transaction("t").each("pay", bank.pay, items=lambda _: ["a"] * items)
    saga = builder.reconcile(lambda _: AGAIN, settle=settle).build()
    with Runner([saga], clock=clock, reconcile=True, retry=Retry(attempts=4)) as runner:
        runner.begin("t", "claim", id="r")
        drain(runner, clock)
        assert runner.instance("t", "r").state.phase is Phase.UNKNOWN
        assert (items or 1) < len(bank.keys) <= (items or 1) * 5
        bank.losses = 0
        Admin(runner, actor="ops").reconcile("t", "r").unwrap()
        drain(runner, clock)
        assert outcome(runner) is Outcome.SUCCEEDED


def test_the_plain_decision_is_printed_and_stored_without_the_flag(start):
    runner = in_doubt(start(Bank().payout("step").build()))
    decide(runner, FailedNoEffect()).unwrap()
    *_, audit, resolved = Reader(runner.store).timeline("t", "r")
    assert resolved.input["decision"] == {"$type": "saga.FailedNoEffect"}
    assert audit.audit.detail == f"FailedNoEffect for step 'pay' at version {audit.version - 1}"
    assert repr(FailedNoEffect()) == source(FailedNoEffect()) == "FailedNoEffect()"
    assert repr(AGAIN) == source(AGAIN) == "FailedNoEffect(call_again=True)"


def test_only_a_bool_asks_for_the_call():
    with pytest.raises(TypeError, match="call_again"):
        FailedNoEffect(call_again="no")


@every_kind
def test_a_scenario_takes_the_decision(kind):
    def lost():
        beside = [] if kind == "step" else [Success("b")]
        saga = Bank().payout(kind).build()
        return scenario(saga).given("claim", Success("held"), TimeoutError(), *beside)

    decision = To(AGAIN, item=ITEMS[kind])
    lost().when(decision).then_phase(Phase.IN_PROGRESS).when(Success("a")).then_completed()
    lost().given(CancelRequested()).when(decision).then_phase(Phase.COMPENSATING)


WORKER = """
import sys
from occurrent_saga import Runner, transaction
from occurrent_saga.stores.postgres import PostgresStore
from tests.runtime.support import SECOND
from tests.runtime.test_call_again import Bank

class Hanging(Bank):
    def pay(self, who, context):
        print(context.idempotency_key, flush=True)
        sys.stdin.read()

store = PostgresStore(sys.argv[1], schema=sys.argv[2], lease=2 * SECOND)
runner = Runner([Hanging().payout("step").build()], store=store)
runner.begin("t", "claim", id="r")
runner.run_pending()
"""


def test_a_payout_is_made_after_its_worker_was_killed(postgres):
    command = [sys.executable, "-c", WORKER, postgres.dsn, postgres.schema]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as worker:
        key = worker.stdout.readline().strip()
        worker.kill()
    assert key
    bank = Bank(losses=0)
    with Runner([bank.payout("step").build()], store=postgres.store()) as runner:
        runner.start()
        eventually(lambda: runner.instance("t", "r").state.phase is Phase.UNKNOWN)
        assert bank.keys == []
        decide(runner).unwrap()
        eventually(lambda: outcome(runner))
        assert (outcome(runner), bank.keys, bank.undone) == (Outcome.SUCCEEDED, [key], [])
