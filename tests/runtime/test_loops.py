import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from occurrent_saga import (
    Admin,
    ConflictError,
    Handler,
    MemoryStore,
    ParkedError,
    Reply,
    Retry,
    Runner,
    StartTimeout,
    Status,
    saga,
)
from occurrent_saga.runtime import worker
from occurrent_saga.stores import RewoundError
from tests.runtime.support import HOUR, Count, Do, Opened, Sent, Told, boom, eventually, puppet


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


def test_limit_bounds_the_work_of_one_call(runner, sent, clock):
    runner.publish_all(Opened(key, send=("x", "y")) for key in "abc")
    assert (runner.run_pending(limit=4), len(sent)) == (clock.now(), 4)
    assert (runner.run_pending(), len(sent)) == (None, 6)


def test_sagas_that_trigger_each_other_for_ever_do_not_wedge_the_loop(
    runner, sent, clock, monkeypatch
):
    monkeypatch.setattr(worker, "CHAIN", 50)
    sent.script["ping"] = lambda command, _: Reply(Opened(command.key + "'", send=("ping",)))
    runner.publish_all([Opened("a", send=("ping",)), Opened("b", send=("other",))])
    assert runner.run_pending() == clock.now()
    assert "other" in sent


def test_a_long_backlog_is_not_taken_for_an_endless_chain(runner, sent, clock, monkeypatch):
    monkeypatch.setattr(worker, "CHAIN", 5)
    sent.script["A"] = sent.script["x"] = lambda command, _: Reply(Told(command.key, send=("y",)))
    runner.publish_all(Opened(str(n), send=("x",), arm=(("A", HOUR),)) for n in range(150))
    assert (runner.run_pending(), len(sent)) == (clock.now() + HOUR, 300)
    clock.advance(HOUR)
    assert (runner.run_pending(), len(sent)) == (None, 600)


def test_waiting_on_a_duplicate_waits_for_the_originals_commands(runner):
    runner.publish(Opened("k", send=("x",)), id="1")
    with pytest.raises(TimeoutError):
        runner.wait(runner.publish(Opened("k", send=("x",)), id="1"), timeout=0)


def test_a_timer_that_rearms_at_once_wedges_neither_loop_nor_publish(start, clock, monkeypatch):
    monkeypatch.setattr(worker, "CHAIN", 50)
    monkeypatch.setattr("occurrent_saga.engine.events.TIMERS_IN_A_ROW", 50)
    again = lambda *_: [StartTimeout("A", timedelta(0))]  # noqa: E731
    spin = saga("spin").correlate_all(lambda e: e.key).starts_on(Opened).on_start(again)
    runner = start(spin.react_on_timeout("A", again).build())
    runner.publish(Opened("k"))
    assert runner.run_pending() == clock.now()
    runner.publish(Opened("k"))
    assert "keeps being armed" in runner.instance("spin", "k").reason


def test_a_started_runner_wakes_for_its_own_work_anothers_and_the_clock(start, sent, clock):
    worker, web = start().start(), start()
    worker.wait(worker.publish(Opened("k", send=("own",))))
    web.wait(web.publish(Told("k", send=("other's",), arm=(("A", HOUR),))))
    clock.advance(HOUR)
    eventually(lambda: sent == ["own", "other's", "A"])


def test_a_slow_handler_holds_up_only_its_own_instance(start, sent, gate):
    sent.script["slow"] = lambda *_: gate.wait()
    runner = start().start()
    slow = runner.publish(Opened("a", send=("slow", "after")))
    runner.wait(runner.publish(Opened("b", send=("quick",))))
    with pytest.raises(TimeoutError):
        runner.wait(slow, timeout=0.05)
    assert "after" not in sent
    gate.set()
    runner.wait(slow)
    assert sent[-1] == "after"


def test_handlers_run_together_up_to_the_limit(start, sent, gate):
    sent.script["x"] = lambda *_: gate.wait()
    runner = start(concurrency=3)
    receipts = [runner.publish(Opened(key, send=("x",))) for key in "abcde"]
    runner.start()
    eventually(lambda: len(sent) >= 3)
    with pytest.raises(TimeoutError):
        runner.wait(receipts[0], timeout=0.1)
    assert len(sent) == 3
    gate.set()
    eventually(lambda: len(sent) == 5)


def test_a_hung_handler_is_retried_and_its_late_result_refused(start, sent, clock, gate):
    returned = threading.Event()

    def hangs_first(_, context):
        if context.attempt == 1:
            gate.wait()
            returned.set()
        return Reply(Told("k", send=(f"attempt {context.attempt}",)))

    sent.script["x"] = hangs_first
    runner = start(handlers={Do: Handler(sent, time_limit=timedelta(seconds=0.5))})
    runner.publish(Opened("k", send=("x",)))
    clock.set(runner.run_pending())
    gate.set()
    returned.wait()
    runner.run_pending()
    assert sent == ["x", "x", "attempt 2"]


def test_stop_lets_a_running_handler_finish_and_saves_its_outcome(start, sent, gate):
    sent.script["x"] = lambda *_: gate.wait() and Reply(Told("k"))
    runner = start().start()
    runner.publish(Opened("k", send=("x", "y")))
    eventually(lambda: sent)
    with pytest.raises(TimeoutError):
        runner.stop(timeout=0.05)
    gate.set()
    runner.close()
    runner = start()
    assert (runner.instance("puppet", "k").state, sent) == (Count(2), ["x"])
    runner.run_pending()
    assert sent == ["x", "y"]


def test_ctrl_c_lets_the_running_handler_finish(runner, sent):
    if threading.current_thread() is not threading.main_thread():
        pytest.fail("Signals need the main thread.")
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    sent.script["x"] = lambda *_: signal.raise_signal(signal.SIGINT) or Reply(Told("k"))
    runner.publish(Opened("k", send=("x", "y")))
    with pytest.raises(KeyboardInterrupt):
        runner.run_pending()
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    assert (runner.instance("puppet", "k").state, sent) == (Count(2), ["x"])
    runner.run_pending()
    assert sent == ["x", "y"]


def test_waiting_for_follow_ups_and_for_the_end(start, sent, gate):
    sent.script["ask"] = lambda *_: Reply(Opened("b", send=("slow",), end=True))
    sent.script["slow"] = lambda *_: gate.wait()
    runner = start().start()
    receipt = runner.publish(Opened("a", send=("ask",)))
    runner.wait(receipt)
    with pytest.raises(TimeoutError):
        runner.wait(receipt, until="settled", timeout=0.1)
    with pytest.raises(TimeoutError):
        runner.wait_for("puppet", "a", timeout=timedelta(0))
    gate.set()
    runner.wait(receipt, until="settled")
    assert runner.wait_for("puppet", "b").unsent == 0


def test_waiting_for_a_parked_instance_says_so(start, sent):
    sent.script["x"] = boom
    runner = start(retry=Retry(attempts=1)).start()
    with pytest.raises(ParkedError):
        runner.wait(runner.publish(Opened("k", send=("x",))))
    sent.script.clear()
    Admin(runner, actor="ops").retry("puppet", "k")
    runner.publish(Told("k", end=True))
    assert runner.wait_for("puppet", "k").status is Status.COMPLETED


def test_racing_starts_make_one_instance_and_lose_no_event(start):
    runners = [start() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda it: [it.publish(Opened(str(n % 5))) for n in range(25)], runners))
    assert [instance.state for instance in runners[0].instances()] == [Count(20)] * 5


def test_several_workers_send_each_command_once_and_in_order(start):
    sent = {str(n): [] for n in range(20)}
    handlers = {Do: lambda command, _: sent[command.key].append(command.what)}
    workers = [start(handlers=handlers).start() for _ in range(3)]
    for turn, what in enumerate(["abc", "def", "ghi"]):
        workers[turn].publish_all(Opened(key, send=tuple(what)) for key in sent)
    eventually(lambda: workers[0].stats().backlog == {"puppet": 0})
    assert {"".join(each) for each in sent.values()} == {"abcdefghi"}


def test_a_plain_runner_awaits_async_handlers():
    async def handle(command, _):
        return Reply(Told(command.key, end=True))

    with Runner([puppet().build()], handlers={Do: handle}) as runner:
        runner.publish(Opened("k", send=("x",)))
        runner.run_pending()
        assert runner.instance("puppet", "k").status is Status.COMPLETED


@pytest.mark.parametrize("who", ["another thread", "the handler"])
def test_close_saves_the_outcome_of_a_call_in_run_pending(start, sent, gate, who):
    runner = start()
    wait = gate.wait if who == "another thread" else runner.close
    sent.script["x"] = lambda *_: [wait(), Reply(Told("k"))][1]
    runner.publish(Opened("k", send=("x",)))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(runner.run_pending)
        eventually(lambda: sent)
        threading.Timer(0.05, gate.set).start()
        runner.close()
        running.result()
    assert start().instance("puppet", "k").state == Count(2)


def test_a_runner_starts_again_while_its_last_calls_are_still_running(start, sent, gate):
    sent.script["slow"] = lambda *_: gate.wait()
    runner = start().start()
    runner.publish(Opened("a", send=("slow",)))
    eventually(lambda: sent)
    with pytest.raises(TimeoutError):
        runner.stop(timeout=0)
    runner.start().wait(runner.publish(Opened("b", send=("x",))))
    gate.set()
    assert sent == ["slow", "x"]


def test_a_limit_does_not_starve_timers(runner, sent, clock):
    runner.publish_all([Opened("busy", send=("x",) * 50), Opened("k", arm=(("A", HOUR),))])
    clock.advance(HOUR)
    for _ in range(4):
        runner.run_pending(limit=1)
    assert "A" in sent


def test_a_wide_fan_out_is_sent_whole_and_its_entry_read_once(start, sent, clock, monkeypatch):
    monkeypatch.setattr(worker, "CHAIN", 5)
    sent.script["x"] = lambda _, context: Reply(Told("other")) if context.attempt > 1 else boom()
    start().publish(Opened("k", send=("x",) * 40))
    runner, reads = start(retry=Retry(first=timedelta(0))), []
    journal = runner.store.journal
    monkeypatch.setattr(runner.store, "journal", lambda spans: reads.append(1) or journal(spans))
    assert (runner.run_pending(), len(sent), len(reads)) == (None, 80, 1)


def test_calls_queued_behind_hung_handlers_go_to_another_worker(start, sent, gate):
    sent.script["hang"] = lambda *_: gate.wait()
    stuck = start(concurrency=2).start()
    stuck.publish_all(Opened(f"quick {n}", send=("x",) * 5) for n in range(20))
    eventually(lambda: len(sent) == 100)
    stuck.publish_all([Opened("a", ("hang",)), Opened("b", ("hang",)), Opened("c", ("behind",))])
    eventually(lambda: sent.count("hang") == 2)
    other = start()
    eventually(lambda: other.run_pending() or "behind" in sent)
    gate.set()


def test_outcomes_are_stored_in_smaller_commits_while_others_keep_coming_first(
    runner, sent, monkeypatch
):
    commit = runner.store.commit

    def contended(batch):
        if len(batch.worked) > 2:
            raise ConflictError
        commit(batch)

    runner.publish_all(Opened(str(n), send=("x", "y")) for n in range(12))
    monkeypatch.setattr(runner.store, "commit", contended)
    assert (runner.run_pending(), len(sent)) == (None, 24)


def test_a_claim_that_the_store_lost_leads_to_no_second_call(start):
    class Forgetful(MemoryStore):
        claims, rewound, claimed_again = 0, False, threading.Event()

        def holds(self, worker):
            if threading.current_thread().name.startswith("saga-handler"):
                self.claimed_again.wait(60)
            return super().holds(worker)

        def poll(self, worker, *terms):
            if self.claims == 1 and not self.rewound:
                self.rewound = True
                self.release(worker, ())
                raise RewoundError
            if self.claims == 2:
                self.claimed_again.set()
            work = super().poll(worker, *terms)
            self.claims += len(work.claims)
            return work

    sent = Sent(x=lambda *_: time.sleep(0.2))
    runner = start(store=Forgetful(), handlers={Do: Handler(sent, once=True)}).start()
    runner.wait(runner.publish(Opened("k", send=("x",))))
    runner.stop()
    assert (sent, runner.store.claims) == (["x"], 2)
