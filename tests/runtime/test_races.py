"""Keys, children, restarts, fan-outs and waits, raced by separate processes on PostgreSQL."""

import logging
import os
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from datetime import timedelta
from multiprocessing import get_context
from pathlib import Path
from uuid import uuid4

import pytest
from returns.result import Failure, Success

from occurrent_saga import Admin, ChildEnded, Retry, Runner, Status, Succeeded, transaction
from occurrent_saga.stores.postgres import PostgresStore
from tests.runtime.effects import Asked, Began, Paid, Suspended, node, seen
from tests.runtime.support import Do, eventually

ROUNDS = range(40)
SPAWN = get_context("spawn")
QUICKLY = Retry(
    first=timedelta(milliseconds=20), longest=timedelta(milliseconds=20), attempts=10**4
)
barrier = None


class Place:
    """A store, and a file in which every process notes its calls."""

    def __init__(self, dsn, folder):
        self.dsn, self.schema, self.folder = dsn, f"s{uuid4().hex}", Path(folder)
        self.patience = timedelta(minutes=5)
        (self.folder / "calls").touch()

    def note(self, line):
        with (self.folder / "calls").open("a") as file:
            file.write(f"{line}\n")

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def send(self, command, _):
        if command.what == "old" and (self.folder / "down").exists():
            raise ConnectionError
        self.note(f"{command.key} {command.what}")

    def hold(self, line, _):
        self.note(f"hold {line}")
        if line == 150 and (self.folder / "deadly").exists():
            os._exit(1)
        return Success(line)

    def sagas(self):
        told = (
            node()
            .restartable()
            .on_late(ChildEnded, lambda it, ended: [Do(it.id, f"{ended.result}")])
        )
        batch = transaction("batch", entity=int).each("hold", self.hold, items=range, limit=4)
        callback = (
            transaction("callback", entity=str)
            .step("ask", lambda id, _: Success(id), undo=lambda id, _: self.note(f"{id} undone"))
            .wait_for("answer", Do, by=lambda it: it.key, key=str, within=self.patience)
        )
        return [it.build() for it in (told, batch, callback)]

    def runner(self, lease=15, **options):
        store = PostgresStore(self.dsn, schema=self.schema, lease=timedelta(seconds=lease))
        return Runner(self.sagas(), handlers={Do: self.send}, store=store, retry=QUICKLY, **options)


def prepare(shared):
    global barrier
    barrier = shared
    logging.disable(logging.ERROR)


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, SPAWN, prepare, [SPAWN.Barrier(2)]) as pool:
        yield pool


@pytest.fixture
def place(postgres_dsn, tmp_path):
    return Place(postgres_dsn, tmp_path)


@pytest.fixture
def runner(place):
    with place.runner() as runner:
        yield runner


def publish_in_step(place, events):
    with place.runner().start() as runner:
        for event in events:
            barrier.wait(60)
            runner.publish(event)


def race(processes, place, ours, theirs):
    """Two processes, each with a worker, publish their events pair by pair at the same moment."""
    list(processes.map(publish_in_step, [place] * 2, [list(ours), list(theirs)]))


def test_an_event_and_its_subscription_always_meet(processes, place, runner):
    race(
        processes,
        place,
        (Began(f"a{n}", (f"hold k{n}",)) for n in ROUNDS),
        (Paid(f"k{n}", n) for n in ROUNDS),
    )
    assert [seen(runner, f"a{n}") for n in ROUNDS] == [[f"paid {n}"] for n in ROUNDS]
    assert runner.stats().held == {}


def test_of_two_instances_that_take_one_key_exactly_one_parks(processes, place, runner):
    race(processes, place, *([Began(f"{id}{n}", (f"hold k{n}",)) for n in ROUNDS] for id in "ab"))
    for n in ROUNDS:
        statuses = {runner.instance("node", f"{id}{n}").status: f"{id}{n}" for id in "ab"}
        assert statuses.keys() == {Status.ACTIVE, Status.PARKED}
        assert runner.publish(Paid(f"k{n}")).deliveries[0].saga_id == statuses[Status.ACTIVE]


def test_an_event_that_races_an_unsubscribe_is_applied_or_held(processes, place, runner):
    runner.publish_all(Began(f"a{n}", (f"hold k{n}",)) for n in ROUNDS)
    drops = (Asked(f"a{n}", (f"drop k{n}",)) for n in ROUNDS)
    race(processes, place, drops, (Paid(f"k{n}") for n in ROUNDS))
    runner.publish_all(Began(f"b{n}", (f"hold k{n}",)) for n in ROUNDS)
    for n in ROUNDS:
        outcome = seen(runner, f"a{n}"), seen(runner, f"b{n}")
        assert outcome in [(["paid 1", "asked"], []), (["asked"], ["paid 1"])]


def test_a_child_that_ends_as_its_parent_does_is_reported_once(processes, place, runner):
    runner.publish_all(Began(f"p{n}", (f"spawn node c{n}",)) for n in ROUNDS)
    race(processes, place, *([Asked(f"{id}{n}", ("end",)) for n in ROUNDS] for id in "pc"))
    runner.start()
    for n in ROUNDS:
        child = runner.wait_for("node", f"c{n}")
        told = [it.input for it in runner.history("node", f"p{n}") if type(it.input) is ChildEnded]
        result = Failure("cancelled") if child.cancelled else Success(None)
        assert told == [ChildEnded("node", f"c{n}", result)]
        assert child.cancelled != child.state.ended


def cancel_in_step(place, ids):
    with place.runner() as runner:
        for id in ids:
            barrier.wait(60)
            Admin(runner, actor="ann").cancel("node", id).unwrap()


def test_a_child_that_ends_as_its_parent_is_cancelled_is_reported_once(processes, place, runner):
    runner.publish_all(Began(f"p{n}", (f"spawn node c{n}",)) for n in ROUNDS)
    cancels = processes.submit(cancel_in_step, place, [f"p{n}" for n in ROUNDS])
    processes.submit(publish_in_step, place, [Asked(f"c{n}", ("end",)) for n in ROUNDS]).result()
    cancels.result()
    for n in ROUNDS:
        child = runner.instance("node", f"c{n}")
        told = [it.input for it in runner.history("node", f"p{n}") if type(it.input) is ChildEnded]
        assert [it.result for it in told] == [
            Failure("cancelled") if child.cancelled else Success(None)
        ]
        assert child.status is Status.COMPLETED


def test_a_restart_waits_behind_the_last_runs_failing_command(processes, place, runner):
    (place.folder / "down").touch()
    runner.publish_all(Began(f"a{n}", ("send old x", "end")) for n in ROUNDS)
    starts = [Began(f"a{n}", ("send new",)) for n in ROUNDS]
    race(processes, place, starts, starts)
    assert place.calls == []
    (place.folder / "down").unlink()
    runner.start()
    eventually(lambda: len(place.calls) == 3 * len(ROUNDS))
    for n in ROUNDS:
        assert runner.instance("node", f"a{n}").run == 2
        assert [it.split()[1] for it in place.calls if it.split()[0] == f"a{n}"] == [
            "old",
            "new",
            "new",
        ]


def die_at(place, applied):
    """Works until it hears that this many inputs are committed, and then dies."""
    logging.disable(logging.ERROR)
    count = Counter()

    def observe(it):
        count[it.kind] += 1
        if it.kind == "applied" and count[it.kind] == applied:
            os._exit(1)

    runner = place.runner(lease=2, observer=observe)
    while runner.run_pending():
        pass


def kill_a_worker(place, applied):
    with ProcessPoolExecutor(1, SPAWN) as process, pytest.raises(BrokenProcessPool):
        process.submit(die_at, place, applied).result()


def drain_in_step(place):
    with place.runner() as runner:
        barrier.wait(60)
        while runner.run_pending():
            pass


def test_two_workers_finish_a_broadcast_that_a_third_died_in(processes, place, runner):
    runner.publish_all(Began(f"a{n}", ("follow s",)) for n in range(3500))
    runner.publish_all([Suspended("s"), Asked("a999")])
    kill_a_worker(place, applied=500)
    assert Counter(it.state.seen for it in runner.instances("node")) == {
        ("suspended",): 1000,
        (): 2500,
    }
    list(processes.map(drain_in_step, [place] * 2))
    after = Counter(it.state.seen for it in runner.instances("node"))
    assert after == {("suspended",): 3499, ("suspended", "asked"): 1}


def test_a_crash_in_a_fan_out_leaves_one_item_unknown_and_repeats_none(place, runner):
    (place.folder / "deadly").touch()
    runner.begin("batch", 300, id="b")
    kill_a_worker(place, applied=0)
    runner.start()
    eventually(lambda: runner.instance("batch", "b").status is Status.PARKED)
    parked = runner.instance("batch", "b")
    assert list(parked.state.fan_out.doubts) == [150]
    admin = Admin(runner, actor="ann")
    admin.resolve("batch", "b", Succeeded(), at_version=parked.version, item=150).unwrap()
    assert runner.result("batch", "b") == Success(300)
    assert sorted(place.calls) == sorted(f"hold {line}" for line in range(300))


def begin_in_step(place):
    with place.runner().start() as runner:
        for n in ROUNDS:
            barrier.wait(60)
            runner.begin("callback", f"r{n}", id=f"r{n}")


def test_a_callback_that_races_its_wait_is_never_missed(processes, place, runner):
    begins = processes.submit(begin_in_step, place)
    processes.submit(publish_in_step, place, [Do(f"r{n}", "done") for n in ROUNDS]).result()
    begins.result()
    runner.start()
    for n in ROUNDS:
        assert runner.result("callback", f"r{n}") == Success(f"r{n}")


def call_back_around(place, deadlines):
    with place.runner(dispatch=False) as runner:
        for id, deadline in deadlines.items():
            time.sleep(max(deadline - time.time(), 0))
            runner.publish(Do(id, "done"))


def test_a_callback_at_its_deadline_completes_the_run_or_is_kept_and_the_run_undone(
    request, processes, place
):
    place.patience = timedelta(seconds=0.5)
    runner = request.getfixturevalue("runner")
    runner.begin_all("callback", (f"r{n}" for n in ROUNDS))
    runner.run_pending(timers=False)
    runs = {it.state.entity: it for it in runner.instances("callback")}
    deadlines = {
        id: it.timers["step:answer"].timestamp() + (n - len(ROUNDS) / 2) / 200
        for n, (id, it) in enumerate(runs.items())
    }
    runner.start()
    processes.submit(call_back_around, place, deadlines).result()
    unused = 0
    for id, run in runs.items():
        result = runner.result("callback", run.id)
        was_given = any(it.input == Do(id, "done") for it in runner.timeline("callback", run.id))
        assert (result == Success(id)) != (f"{id} undone" in place.calls)
        assert was_given or result != Success(id)
        unused += not was_given
    assert runner.stats().held.get("callback", 0) == unused
