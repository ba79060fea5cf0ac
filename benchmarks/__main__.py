"""Time us beside the peers, or at scale. Every measurement has a process of its own."""

import argparse
import os
from statistics import median

from tests.servers.postgres import Postgres

from .jobs import Job, measure

ORDER = "ours", "order"
CHECKOUT = "ours", "checkout"
EVENTSOURCING = "peer_eventsourcing", "order"
DBOS = "peer_dbos", "checkout"
ABSURD = "peer_absurd", "checkout"

# Each is a workload, our job, and the jobs to compare it with by name. The fastest of those counts.
COMPARISONS: list[tuple[str, Job, list[tuple[str, Job]]]] = [
    *(
        (
            f"order, pure, {style}",
            ("ours", "pure", f"by_{style}", 100_000),
            [("transitions", ("peer_transitions", "order", 20_000))],
        )
        for style in ("flow", "core")
    ),
    *(
        (
            f"order, {mode}, {kind}",
            (*ORDER, kind, *ours),
            [("eventsourcing", (*EVENTSOURCING, kind, *theirs))],
        )
        for kind, mode, ours, theirs in (
            ("memory", "bulk", (10_000, 1000), (5000, 500)),
            ("sqlite", "one", (1000, 1), (400, 1)),
            ("sqlite", "bulk", (10_000, 1000), (1000, 500)),
            ("postgres", "one", (1000, 1), (400, 1)),
            ("postgres", "bulk", (10_000, 1000), (1000, 500)),
        )
    ),
    ("checkout, one, sqlite", (*CHECKOUT, "sqlite", 600, 1), [("DBOS", (*DBOS, "sqlite", 200, 1))]),
    (
        "checkout, bulk, sqlite",
        (*CHECKOUT, "sqlite", 5000, 1000),
        [("DBOS", (*DBOS, "sqlite", 200, window)) for window in (1, 4, 50)],
    ),
    (
        "checkout, one, postgres",
        (*CHECKOUT, "postgres", 600, 1),
        [("DBOS", (*DBOS, "postgres", 200, 1)), ("Absurd", (*ABSURD, 300, 1, 1))],
    ),
    *(
        (
            f"checkout, bulk, postgres{threads}",
            (*CHECKOUT, "postgres", 5000, *ours),
            [
                ("DBOS", (*DBOS, "postgres", 200, 4)),
                *(("Absurd", (*ABSURD, 1200, 100, workers)) for workers in (2, 4)),
            ],
        )
        for threads, ours in (("", (1000, 1)), (", from two threads", (500, 2)))
    ),
    (
        "order, bulk, postgres, as deployed",
        ("deployed", "order", 20_000),
        [("our plain bulk", (*ORDER, "postgres", 20_000, 1000))],
    ),
    *(
        (
            f"`publish` from 32 threads, {kind}",
            ("deployed", "publish", kind, 8000, 32),
            [("one thread", ("deployed", "publish", kind, 2000, 1))],
        )
        for kind in ("sqlite", "postgres")
    ),
    (
        "order, 200 async callers, sqlite",
        ("ours", "order_async", "sqlite", 10_000, 200),
        [("our plain bulk", (*ORDER, "sqlite", 10_000, 1000))],
    ),
]

SCALE: list[Job] = [
    ("scale", "million"),
    ("scale", "timer_storm"),
    ("scale", "punctuality"),
    ("scale", "long_life"),
    ("scale", "workers"),
    ("deployed", "delay", "sqlite"),
    ("deployed", "delay", "postgres"),
    ("limits", "limited_rate"),
    ("limits", "limited_concurrency"),
    ("limits", "limited_backlog"),
    *(
        ("composing", name, kind)
        for name in ("by_key", "broadcast", "fan_out", "children")
        for kind in ("sqlite", "postgres")
    ),
    ("composing", "fan_out", "postgres", 2),
    ("features", "features"),
    ("feeds", "feeds"),
    ("tools", "wheel"),
    ("tools", "exploring"),
    ("proofs", "proving"),
    ("tools", "logs"),
    ("tools", "importing"),
]


def compare(only: str, rounds: int) -> None:
    print("| Workload | Ours, per second | Against | Theirs | Ratio |\n|---|--:|---|--:|--:|")
    for name, ours, rivals in COMPARISONS:
        if only in name:
            names, jobs = zip(*rivals, strict=True)
            samples = [[measure(job) for job in (ours, *jobs)] for _ in range(rounds)]
            mine, *theirs = map(median, zip(*samples, strict=True))
            best, rival = max(zip(theirs, names, strict=True))
            ratio = f"{mine / best:.{1 if mine > best else 2}f}x"
            print(f"| {name} | {mine:,.0f} | {rival} | {best:,.0f} | {ratio} |", flush=True)


def scale(only: str) -> None:
    print("| Measure | Result |\n|---|--:|")
    for job in SCALE:
        if only in job[1]:
            for name, result in measure(job).items():
                print(f"| {name} | {result} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=["peers", "scale"], default="peers")
    parser.add_argument("--only", default="", help="run the workloads with this in their name")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with Postgres() as server:
        os.environ["POSTGRES_DSN"] = server.dsn
        compare(options.only, options.rounds) if options.suite == "peers" else scale(options.only)
