"""Kill a publishing, dispatching process at random moments, and account for everything.

The full run: python -m tests.runtime.kills 200
"""

import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from datetime import timedelta
from itertools import count, groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from occurrent_saga import Reply, Runner, SqliteStore
from tests.runtime.support import Count, Do, Opened, Told, puppet


def open_runner(folder):
    calls = os.open(folder / "calls", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def handle(command, context):
        os.write(calls, f"{command.key} {command.what} {context.idempotency_key}\n".encode())
        return Reply(Told(command.key, send=("last",), end=True)) if command.what == "A" else None

    return Runner([puppet().build()], handlers={Do: handle}, store=SqliteStore(folder / "db"))


def live(folder, life):
    acknowledged = os.open(folder / "acknowledged", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    runner = open_runner(folder)
    if life % 2:
        runner.start()
    print("up", flush=True)
    for n in count():
        key = f"{life}-{n}"
        runner.publish(Opened(key, send=("x", "y"), arm=(("A", timedelta(milliseconds=5)),)))
        os.write(acknowledged, f"{key}\n".encode())
        if not life % 2 and n % 3 == 0:
            runner.run_pending()


def kill_and_check(folder, kills, seed=0):
    """Gives the number of acknowledged events and of repeated calls."""
    chance = random.Random(seed)
    for life in range(kills):
        command = [sys.executable, "-m", "tests.runtime.kills", "live", folder, str(life)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout.readline() == b"up\n"
            time.sleep(chance.uniform(0, 0.15))
            process.kill()
    time.sleep(0.01)
    with open_runner(folder) as runner:
        assert runner.run_pending() is None
        states = {instance.id: instance.state for instance in runner.instances()}
    acknowledged = (folder / "acknowledged").read_text().split()
    assert set(acknowledged) <= states.keys()
    calls = defaultdict(list)
    for line in (folder / "calls").read_text().splitlines():
        key, *call = line.split()
        calls[key].append(call)
    for key, state in states.items():
        assert state == Count(2, True)
        assert [what for (what, _), _ in groupby(calls[key])] == ["x", "y", "A", "last"]
    return len(acknowledged), sum(map(len, calls.values())) - 4 * len(states)


if __name__ == "__main__":
    if sys.argv[1] == "live":
        live(Path(sys.argv[2]), int(sys.argv[3]))
    with TemporaryDirectory() as scratch:
        events, repeats = kill_and_check(Path(scratch), int(sys.argv[1]))
    print(f"{events} acknowledged events, none lost; {repeats} repeats, each with its first key")
