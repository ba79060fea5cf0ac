"""Kill publishing and dispatching processes at random moments, and account for everything.

In each life, a runner and a publisher without definitions both start instances, and both feed one
hot instance. In two lives of three, their calls are also interrupted.

The full run: python -m tests.runtime.kills 200
"""

import os
import random
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from itertools import count, groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from occurrent_saga import Reply, Retry, Runner, SqliteStore
from tests.runtime.alarm import Alarm
from tests.runtime.support import Count, Do, Opened, Told, puppet

ROLES = ("runner", "stranger")
RETRY = Retry(attempts=10**6, first=timedelta(0))
"""An interrupt inside a handler is a failed attempt."""


def open_log(path):
    """The kernel has each line at once, so a kill loses none."""
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    return lambda line: os.write(file, f"{line}\n".encode())


def open_runner(folder):
    note = open_log(folder / "calls")

    def handle(command, context):
        note(f"{command.key} {command.what} {context.idempotency_key}")
        return Reply(Told(command.key, send=("last",), end=True)) if command.what == "A" else None

    store = SqliteStore(folder / "db")
    return Runner([puppet().build()], handlers={Do: handle}, store=store, retry=RETRY)


def live(folder, life, role):
    acknowledge, tally = open_log(folder / "acknowledged"), open_log(folder / "faults")
    chance = random.Random(f"{role}{life}")
    if role == "stranger":
        runner = Runner([], store=SqliteStore(folder / "db"), dispatch=False)
    else:
        runner = open_runner(folder)
    print("up", flush=True)
    sys.stdin.readline()
    if role == "runner" and life % 2:
        runner.start()

    def insist(name, action):
        """After an interrupt, the same runner is asked again."""
        if not life % 3:
            return action()
        while not alarm.at_random(name, action, chance):
            tally("interrupts")

    with Alarm() as alarm:
        for n in count():
            key = f"{role}-{life}-{n}"
            start = Opened(key, send=("x", "y"), arm=(("A", timedelta(milliseconds=5)),))
            for id, event in [(key, start), (f"hot-{key}", Told("hot", send=(key,)))]:
                insist("publish", partial(runner.publish, event, id=id))
                acknowledge(id)
            if role == "stranger":
                time.sleep(chance.uniform(0, 0.04))  # So that not every event is kept behind its.
            elif not life % 2 and n % 3 == 0:
                insist("run", runner.run_pending)


def kill_and_check(folder, kills, seed=0):
    """Gives counts of what happened."""
    chance = random.Random(seed)
    with open_runner(folder) as runner:
        runner.publish(Opened("hot"))
    for life in range(kills):
        live_and_die(folder, life, chance)
    time.sleep(0.01)
    with open_runner(folder) as runner:
        assert runner.run_pending() is None
        assert not runner.stats().waiting
        states = {instance.id: instance.state for instance in runner.instances()}
        hot = [it.id.removeprefix("hot-") for it in runner.events() if it.id.startswith("hot-")]
    acknowledged = (folder / "acknowledged").read_text().split()
    assert set(acknowledged) <= {*states, *(f"hot-{key}" for key in hot)}
    calls = defaultdict(list)
    for line in (folder / "calls").read_text().splitlines():
        key, *call = line.split()
        calls[key].append(call)
    assert states.pop("hot") == Count(1 + len(hot))
    assert [what for (what, _), _ in groupby(calls["hot"])] == hot
    for key, state in states.items():
        assert state == Count(2, True)
        assert [what for (what, _), _ in groupby(calls[key])] == ["x", "y", "A", "last"]
    counts = Counter((folder / "faults").read_text().split())
    counts["acknowledged"] = len(acknowledged)
    counts["hot"] = sum(id.startswith("hot-") for id in acknowledged)
    counts["stranger"] = sum("stranger" in id for id in acknowledged)
    counts["repeats"] = sum(map(len, calls.values())) - 4 * len(states) - len(hot)
    return counts


def live_and_die(folder, life, chance):
    command = [sys.executable, "-m", "tests.runtime.kills", "live", folder, str(life)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with ExitStack() as stack, open(folder / "errors", "w+") as errors:
        processes = []
        for role in ROLES:
            process = stack.enter_context(
                subprocess.Popen([*command, role], stderr=errors, **pipes)
            )
            stack.callback(process.kill)
            processes.append(process)
        for process in processes:
            assert process.stdout.readline() == b"up\n", Path(errors.name).read_text()
        for process in processes:
            process.stdin.write(b"go\n")
        for process in chance.sample(processes, len(processes)):
            time.sleep(chance.uniform(0, 0.1))
            assert process.poll() is None, Path(errors.name).read_text()
            process.kill()


if __name__ == "__main__":
    if sys.argv[1] == "live":
        live(Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    with TemporaryDirectory() as scratch:
        counts = kill_and_check(Path(scratch), int(sys.argv[1]))
    print(
        "{acknowledged} acknowledged events, none lost: {hot} for one hot instance, and {stranger} "
        "from a publisher without definitions. {interrupts} interrupts. {repeats} repeats, each "
        "with its first key.".format_map(counts)
    )
