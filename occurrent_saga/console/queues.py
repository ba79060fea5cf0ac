"""The work that is ready for a worker, and the limits that hold it back."""

import re
from datetime import datetime
from operator import attrgetter

from attrs import frozen

from .. import Reader
from ..dsl.run import words_for
from ..model.moments import to_micros, to_moment
from ..operations.limits import LimitUse, limits_on
from ..stores.values import IN_LANES, LIMITS, RECONCILE, Count


@frozen(kw_only=True)
class Backlog:
    """The calls of one kind that are due. Only the first command of a lane is."""

    saga: str
    name: str
    count: int
    since: datetime
    limits: list[LimitUse]


def backlogs(reader: Reader) -> list[Backlog]:
    """The longest wait first. A call that is under way still counts."""
    now = to_micros(reader.clock.now())
    counts: dict[tuple[str, str], list[Count]] = {}
    for queue, count in reader.store.count_ready(now).items():
        if queue.saga != LIMITS and queue.name != IN_LANES:
            counts.setdefault((queue.saga, queue.name), []).append(count)
    found = (
        Backlog(
            saga=saga,
            name=work_name(saga, queue),
            count=sum(it.rows for it in parts),
            since=to_moment(min(now, *(it.earliest for it in parts))),
            limits=limits_on(reader, saga, queue),
        )
        for (saga, queue), parts in counts.items()
    )
    return sorted(found, key=attrgetter("since", "saga", "name"))


def work_name(saga: str, queue: str) -> str:
    """The command, or the step of a transaction, that a queue's rows wait to call."""
    if call := _own_call(saga, queue):
        step, _, parallel_call = call[2].partition(":")
        return words_for(step, parallel_call, undo=call[1] == "undo")
    return {"": "queued work", RECONCILE: "the reconciler"}.get(queue, queue)


def _own_call(saga: str, queue: str) -> re.Match[str] | None:
    return re.fullmatch(rf"{re.escape(saga)} (step|undo):(.*)", queue, re.DOTALL)
