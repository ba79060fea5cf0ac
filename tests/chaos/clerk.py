"""A process that is interrupted all the time, and goes on using the same runner.

It publishes `Counted` for each number on its input, works beside the four workers, and retries all
parked checkouts. When its input ends, it prints how many of those calls were cut short.
"""

import sys
import time
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from random import Random
from threading import Thread

from occurrent_saga import Admin, StoreError
from tests.runtime.alarm import Alarm

from .shop import Counted, World


def read_lines(lines):
    for line in sys.stdin:
        lines.put(line)
    lines.put(None)


def work(dsn, path, seed):
    lines, chance = SimpleQueue(), Random(seed)
    Thread(target=read_lines, args=[lines], daemon=True).start()

    def attempt(name, action):
        with suppress(StoreError):
            return alarm.at_random(name, action, chance)
        time.sleep(0.05)  # PostgreSQL is down.
        return False

    with World(path).runner(dsn).sync as runner, Alarm() as alarm:
        print("ready", flush=True)
        while True:
            with suppress(Empty):
                if (line := lines.get(timeout=0.05)) is None:
                    break
                event = Counted(int(line))
                publish = partial(runner.publish, event, id=f"Counted-{event.number}")
                while not attempt("publish", publish):
                    pass
            if lines.empty() or chance.random() < 0.2:
                # It cannot see the broker's backlog, so it leaves the timers to the workers.
                attempt("run", partial(runner.run_pending, limit=8, timers=False))
            if chance.random() < 0.05:
                attempt("admin", partial(Admin(runner, actor="clerk").retry, "checkout"))
    print(alarm.interrupts)


if __name__ == "__main__":
    work(*sys.argv[1:])
