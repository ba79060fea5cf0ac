"""Limited calls: how closely four workers keep to a limit, and what a backlog costs other work."""

import time
from datetime import timedelta
from statistics import median

from examples import orders
from examples.orders import OrderCommand
from occurrent_saga import Handler, Rate, Runner
from tests.runtime.limited import Receiver, four_workers
from tests.runtime.support import Do, Opened, eventually, puppet

from .ours import count, fulfil, new_ids
from .places import place, store_at

_TROUBLES = {"": "", "kill": ", one killed", "outage": ", receiver down for 2 s"}


def _run(receiver: Receiver, n: int, trouble: str, **limits: int) -> float:
    """The seconds from the first call's arrival to the last one's."""
    with place("postgres") as where, four_workers(receiver, where, "saga", n, **limits) as workers:
        eventually(lambda: len(receiver.done) > n * 0.45)
        if trouble == "kill":
            workers[0].kill()
        elif trouble == "outage":
            receiver.is_down = True
            time.sleep(2)
            receiver.is_down = False
        eventually(lambda: len(receiver.done) == n)
    return receiver.arrivals[-1] - receiver.arrivals[0]


def limited_rate(n: int = 1000, rate: int = 100) -> dict[str, str]:
    """The ideal is a full burst each second, for as many calls as arrived, failed ones included."""
    rows = {}
    for trouble, suffix in _TROUBLES.items():
        receiver = Receiver()
        seconds = _run(receiver, n, trouble, rate=rate)
        ideal = (len(receiver.arrivals) - 1) // rate
        most = receiver.most_within(1)
        rows[f"Four PostgreSQL workers, {n:,} calls at `Rate({rate})`{suffix}"] = (
            f"at most {most} in a second, {seconds / ideal:.0%} of the ideal time"
        )
    return rows


def limited_concurrency(n: int = 300, limit: int = 3, each: float = 0.1) -> dict[str, str]:
    rows = {}
    for trouble, suffix in _TROUBLES.items():
        receiver = Receiver(each)
        seconds = _run(receiver, n, trouble, concurrency=limit)
        ideal = (len(receiver.arrivals) - 1) // limit * each
        name = f"Four PostgreSQL workers, {n} calls of {each * 1000:.0f} ms, `concurrency={limit}`"
        rows[name + suffix] = (
            f"at most {receiver.most_running} at once, {seconds / ideal:.0%} of the ideal time"
        )
    return rows


def limited_backlog(n: int = 100_000) -> dict[str, str]:
    def runner(kind: str, where: str) -> Runner:
        handlers = {OrderCommand: count, Do: Handler(count, rate=Rate(10, timedelta(hours=1)))}
        sagas = [orders.by_flow, puppet().build()]
        return Runner(sagas, handlers=handlers, store=store_at(kind, where))

    rows = {}
    for kind, name in ("sqlite", "SQLite"), ("postgres", "PostgreSQL"):
        with (
            place(kind) as full,
            place(kind) as empty,
            runner(kind, full) as loaded,
            runner(kind, empty) as unloaded,
        ):
            loaded.publish_all(Opened(id, send=("call",)) for id in new_ids(n))
            loaded.run_pending()
            ratio = median(
                fulfil(loaded, new_ids(50), 1) / fulfil(unloaded, new_ids(50), 1) for _ in range(15)
            )
        measure = f"{n:,} limited commands waiting on {name}: other work, against an empty store"
        rows[measure] = f"{ratio:.0%}"
    return rows
