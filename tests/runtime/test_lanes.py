"""Order holds within a lane, and an instance's lanes run side by side."""

import asyncio
from threading import Barrier

import pytest
from returns.result import Failure

from occurrent_saga import Admin, AsyncRunner, Issue, Status, Withdraw, stateless
from occurrent_saga.stores import Query
from tests.runtime.scripted import Answer, Command, Mail, do, mail
from tests.runtime.support import DAY, Do, boom, drain

TEN = [str(number) for number in range(10)]


def refuse(*_):
    return Failure("no")


def lane_rows(runner):
    return runner.store.count(Query(statuses=("lane",)))


def test_order_holds_within_each_lane(play, script, sent):
    runner = play()
    for turn in ("01", "23"):
        runner.publish(
            script.cue(*(do(f"{lane}{n}", lane) for n in turn for lane in (None, *"ab")))
        )
    instance = runner.instance("s", "k")
    assert (instance.unsent, instance.lanes) == (12, {"a": 4, "b": 4})
    assert [it.id for it in runner.instances()] == ["k"]
    assert runner.stats().backlog == {"s": 1}
    assert runner.run_pending() is None
    for lane in ("None", "a", "b"):
        assert [it[-1] for it in sent if it[:-1] == lane] == [*"0123"]
    assert (len(set(sent.keys)), lane_rows(runner), runner.stats().backlog) == (12, 0, {"s": 0})


@pytest.mark.parametrize("once", [False, True])
def test_ten_lanes_run_at_once_in_a_started_runner(play, script, sent, once):
    everyone = Barrier(10, timeout=10)
    sent.script.update(dict.fromkeys(TEN, lambda *_: everyone.wait() and None))
    runner = play(once=once).start()
    runner.wait(runner.publish(script.cue(*(do(it, it) for it in TEN))), timeout=15)
    assert (sorted(sent), lane_rows(runner)) == (TEN, 0)


def test_ten_lanes_run_at_once_in_an_async_runner(open_store, script, clock):
    async def main():
        everyone = asyncio.Barrier(10)

        async def handle(*_):
            await asyncio.wait_for(everyone.wait(), 10)

        sagas, handlers = [script.builder().build()], {Command: handle}
        async with AsyncRunner(sagas, handlers=handlers, store=open_store(), clock=clock) as runner:
            await runner.publish(script.cue(*(do(it, it) for it in TEN)))
            assert await runner.run_pending() is None
            assert (await runner.instance("s", "k")).unsent == 0

    asyncio.run(main())


def test_two_workers_share_an_instances_lanes(play, script, sent):
    both = Barrier(2, timeout=10)
    sent.script.update(dict.fromkeys(["a0", "b0"], lambda *_: both.wait() and None))
    first = play(concurrency=1).start()
    play(concurrency=1).start()
    cue = script.cue(*(do(lane + n, lane) for n in TEN for lane in "ab"))
    first.wait(first.publish(cue), timeout=15)
    assert sorted(sent, key=lambda it: it[0]) == [lane + n for lane in "ab" for n in TEN]
    assert lane_rows(first) == 0


@pytest.mark.parametrize("stuck", [None, "a"])
@pytest.mark.parametrize(("action", "then"), [("retry", "xy"), ("skip", "y"), ("cancel", "")])
def test_a_failing_or_parked_lane_holds_up_no_other(play, script, sent, clock, stuck, action, then):
    sent.script.update(x=boom)
    runner = play()
    runner.publish(script.cue(do("x", stuck), do("y", stuck), do("1", "b"), do("2", "b")))
    assert runner.run_pending() == runner.instance("s", "k").retry_at
    assert sorted(sent) == ["1", "2", "x"]
    drain(runner, clock)
    assert [it.lane for it in runner.instance("s", "k").troubles] == [stuck]
    sent.script.clear()
    sent.clear()
    getattr(Admin(runner, actor="ops"), action)("s", "k").unwrap()
    assert runner.run_pending() is None
    assert (sent, lane_rows(runner)) == ([*then], 0)


def test_lanes_go_on_while_their_instance_is_parked(play, script, sent, clock):
    sent.script.update(x=refuse, slow=boom)
    runner = play()
    runner.publish(script.cue(do("x", "a"), do("slow", "b"), do("next", "b")))
    wake = runner.run_pending()
    assert runner.instance("s", "k").status is Status.PARKED
    del sent.script["slow"]
    clock.set(wake)
    assert (runner.run_pending(), sent[2:]) == (None, ["slow", "next"])


def test_an_operators_retry_repeats_one_once_call_at_a_time(play, script, sent):
    sent.script.update(x=boom, y=boom)
    runner = play(once=True)
    admin = Admin(runner, actor="ops")
    runner.publish(script.cue(do("x", "a"), do("y", "b")))
    runner.run_pending()
    sent.script.clear()
    assert admin.retry("s").unwrap() == 0
    for calls in (3, 4):
        admin.retry("s", "k").unwrap()
        runner.run_pending()
        assert len(sent) == calls
    assert (sorted(sent), runner.instance("s", "k").status) == ([*"xxyy"], Status.ACTIVE)


@pytest.mark.parametrize("once", [False, True])
def test_a_crash_casts_doubt_on_one_lane(play, script, sent, crash, once):
    runner = play(once=once)
    runner.publish(script.cue(do("x", "a"), do("y", "a"), do("z", "b")))
    crash("x", once=once)
    runner.run_pending()
    assert sorted(sent) == [*("xz" if once else "xxyz")]
    assert [it.lane for it in runner.instance("s", "k").troubles] == ["a"] * once


def test_a_cancel_during_a_call_leaves_nothing(play, script, sent):
    runner = play()
    sent.script["x"] = lambda *_: Admin(runner, actor="ops").cancel("s", "k") and None
    runner.publish(script.cue(do("x", "a"), do("y", "a")))
    assert (runner.run_pending(), sent, lane_rows(runner)) == (None, ["x"], 0)


def test_a_migration_keeps_lanes_keys_and_withdrawals(play, script, sent, clock):
    sent.script["x"] = boom
    old = play()
    old.publish(script.cue(do("x", "a"), mail("gone", "a"), do("y", "a")))
    old.run_pending()
    old.publish(script.cue(mail("first", "b"), do("z", "b"), do("w")))
    old.publish(script.cue(Withdraw(Mail)))
    sent.script.clear()
    new = play(script.builder(), script.builder(version=2))
    report = Admin(new, actor="ops").migrate("s", lambda it: it, from_version=1).unwrap()
    assert (report.migrated, report.refused) == (1, {})
    drain(new, clock)
    assert (sorted(sent), sent[-2:], lane_rows(new)) == ([*"wxxyz"], ["x", "y"], 0)
    assert sent.keys[0] == sent.keys[-2]


def test_pruning_and_waiting_allow_for_unsent_lanes(play, script, sent, clock):
    runner = play()
    admin = Admin(runner, actor="ops")
    receipt = runner.publish(script.cue(do("x", "a"), end=True))
    clock.advance(2 * DAY)
    assert admin.prune(DAY, forget_after=DAY).unwrap() == 0
    with pytest.raises(TimeoutError):
        runner.wait(receipt, timeout=0.01)
    runner.run_pending()
    runner.wait(receipt, timeout=0.01)
    assert (sent, admin.prune(DAY).unwrap(), lane_rows(runner)) == (["x"], 1, 0)


def test_a_stateless_saga_has_lanes_and_leaves_no_row(play, sent):
    runner = play(stateless("s").on(Answer, lambda _: [do("x", "a"), do("y", "b"), do("z")]))
    runner.publish(Answer("k"))
    assert runner.run_pending() is None
    assert (sorted(sent), lane_rows(runner), list(runner.instances())) == ([*"xyz"], 0, [])


def test_an_instance_may_have_a_thousand_lanes(play, script, sent):
    runner = play()
    runner.publish(script.cue(*(do("x", f"{n} é") for n in range(1000))))
    runner.publish(script.cue(do("y", "one more")))
    assert "the limit is 1,000" in runner.instance("s", "k").reason
    runner.run_pending()
    Admin(runner, actor="ops").retry("s", "k").unwrap()
    runner.run_pending()
    assert (sent, lane_rows(runner)) == (["x"] * 1000 + ["y"], 0)


@pytest.mark.parametrize("lane", ["", "é" * 101, 1.5])
def test_a_bad_name_parks_the_input(play, script, lane):
    runner = play()
    runner.publish(script.cue(Issue(Do("k", "x"), lane=lane)))
    assert "lane" in runner.instance("s", "k").reason


def test_withdrawing_makes_room_for_new_lanes_in_the_same_reaction(play, script, sent):
    runner = play()
    runner.publish(script.cue(*(do("old", str(number)) for number in range(1000))))
    runner.publish(script.cue(Withdraw(Do), mail("new", "another")))
    runner.run_pending()
    assert sent == ["new"]
