"""A store's counts of instances and events, saga by saga."""

from collections import Counter

from attrs import frozen

from .. import Outline, Reader, Stats, Status
from ..operations.editions import outlines
from ..stores.sql import SqlStore
from ..stores.values import trouble_parts

INSTANCE_COUNTS = (
    "parked",
    "overdue",
    "backlog",
    "active",
    "completed",
    "succeeded",
    "failed",
    "cancelled",
    "unknown",
    "retrying",
)
"""Those that succeeded, failed or were cancelled add up to the completed ones."""
EVENT_COUNTS = ("waiting", "held", "unapplied")


@frozen(kw_only=True)
class SagaCounts:
    name: str
    """Empty for the events that were published before the store had any saga."""
    outline: Outline | None
    instances: dict[str, int]
    """By the names in `INSTANCE_COUNTS`."""
    events: dict[str, int]
    """By the names in `EVENT_COUNTS`."""
    steps: dict[str, dict[str, int]]
    """The live instances in each step, with the steps in their declared order."""

    @property
    def label(self) -> str:
        return self.name or "(any saga)"


def count_sagas(reader: Reader) -> list[SagaCounts]:
    """The counts of every saga that the store knows of, even one that has no instance."""
    stats = reader.stats()
    newest = {name: outline for (name, _), outline in sorted(outlines(reader.store).items())}
    names = {tally.saga for tally in stats.tallies}
    names.update(newest, stats.waiting, stats.held, stats.unapplied)
    troubled = Counter[tuple[str, str]]()
    for (saga, trouble), count in reader.store.count_troubles().items():
        troubled[saga, trouble_parts(trouble)[0]] += count.rows
    return [_counts_of(name, newest.get(name), stats, troubled) for name in sorted(names)]


def format_note(reader: Reader) -> str:
    """What the counts and filters get wrong until the store is migrated. Empty once it is."""
    if isinstance(reader.store, SqlStore) and not reader.store.is_migrated:
        return (
            "This store is still in the format of 0.1.0, which has no outcomes. Until a runner's "
            "first write migrates it, failed and cancelled instances count and filter as succeeded."
        )
    return ""


def _counts_of(
    name: str, outline: Outline | None, stats: Stats, troubled: Counter[tuple[str, str]]
) -> SagaCounts:
    instances = dict.fromkeys(INSTANCE_COUNTS, 0)
    instances.update(
        overdue=stats.overdue.get(name, 0),
        backlog=stats.backlog.get(name, 0),
        failed=stats.failed.get(name, 0),
        cancelled=stats.cancelled.get(name, 0),
        unknown=troubled[name, "unknown"],
        retrying=troubled[name, "retrying"],
    )
    steps = {step.name: {"parked": 0, "active": 0} for step in (outline.steps if outline else ())}
    for tally in stats.tallies:
        if tally.saga != name:
            continue
        instances[tally.status.value] += tally.count
        if tally.step and tally.status is not Status.COMPLETED:
            live = steps.setdefault(tally.step, {"parked": 0, "active": 0})
            live[tally.status.value] += tally.count
    instances["succeeded"] = instances["completed"] - instances["failed"] - instances["cancelled"]
    events = {
        "waiting": stats.waiting.get(name, 0),
        "held": stats.held.get(name, 0),
        "unapplied": stats.unapplied.get(name, 0),
    }
    return SagaCounts(name=name, outline=outline, instances=instances, events=events, steps=steps)
