"""A store's counts, saga by saga."""

from attrs import frozen

from .. import Outline, Reader, Status
from ..operations.editions import outlines

COUNTED = ("parked", "overdue", "backlog", "active", "completed")


@frozen
class SagaCensus:
    name: str
    outline: Outline | None
    counts: dict[str, int]
    steps: dict[str, dict[str, int]]
    """The live instances in each step, with the steps in their declared order."""


def census(reader: Reader) -> list[SagaCensus]:
    """Includes the sagas that the store knows of and that have no instance."""
    stats = reader.stats()
    newest = {name: outline for (name, _), outline in sorted(outlines(reader.store).items())}

    def of(name: str) -> SagaCensus:
        outline = newest.get(name)
        counts = dict.fromkeys(COUNTED, 0)
        counts.update(overdue=stats.overdue.get(name, 0), backlog=stats.backlog.get(name, 0))
        steps = {it.name: {"parked": 0, "active": 0} for it in (outline.steps if outline else ())}
        for tally in (it for it in stats.tallies if it.saga == name):
            counts[tally.status.value] += tally.count
            if tally.step and tally.status is not Status.COMPLETED:
                live = steps.setdefault(tally.step, {"parked": 0, "active": 0})
                live[tally.status.value] += tally.count
        return SagaCensus(name, outline, counts, steps)

    return list(map(of, sorted({*newest, *(it.saga for it in stats.tallies)})))
