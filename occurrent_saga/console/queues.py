"""The work that is ready for a worker, and the limits that hold it back."""

from datetime import datetime
from itertools import product
from operator import attrgetter

from attrs import frozen

from .. import Reader, Store
from ..dsl.run import handler_name, words_for
from ..model.moments import to_micros, to_moment
from ..operations.editions import outlines
from ..operations.limits import LimitUse, limits_on
from ..stores.values import IN_LANES, LIMITS, RECONCILE, Count


@frozen(kw_only=True)
class Backlog:
    """The calls of one kind that are due. Commands behind the first of a lane do not count."""

    saga: str
    name: str
    count: int
    since: datetime
    limits: list[LimitUse]


def backlogs(reader: Reader) -> list[Backlog]:
    """Each kind of call that is due or under way. The one that has waited longest is first."""
    now = to_micros(reader.clock.now())
    counts: dict[tuple[str, str], list[Count]] = {}
    for queue, count in reader.store.count_ready(now).items():
        if queue.saga != LIMITS and queue.name != IN_LANES:
            counts.setdefault((queue.saga, queue.name), []).append(count)
    names = work_names(reader.store)
    found = (
        Backlog(
            saga=saga,
            name=names.get(queue, queue),
            count=sum(it.rows for it in parts),
            since=to_moment(min(now, *(it.earliest for it in parts))),
            limits=limits_on(reader, saga, queue),
        )
        for (saga, queue), parts in counts.items()
    )
    return sorted(found, key=attrgetter("since", "saga", "name"))


def work_names(store: Store) -> dict[str, str]:
    """The words for each queue whose name is not simply that of a command."""
    names = {"": "queued work", RECONCILE: "the reconciler"}
    for outline in outlines(store).values():
        for step, verb in product(outline.steps, ("step", "undo")):
            for call in step.calls or [""]:
                queue = f"{outline.name} {handler_name(verb, step.name, call)}"
                names[queue] = words_for(step.name, call, undo=verb == "undo")
    return names
