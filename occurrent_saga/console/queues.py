"""The work that is ready for a worker, and the limits that hold it back."""

import re
from collections.abc import Iterable
from datetime import datetime
from itertools import groupby
from operator import attrgetter

from attrs import frozen

from .. import Reader
from ..dsl.run import words_for
from ..model.moments import MICROSECOND, to_micros, to_moment
from ..runtime.permits import period_of
from ..runtime.rows import scan
from ..stores.values import IN_LANES, LIMITS, PERMIT, RECONCILE, Count, Query, Row
from .formatting import span


@frozen(kw_only=True)
class LimitUse:
    description: str
    is_reached: bool


@frozen(kw_only=True)
class Backlog:
    """The calls of one kind that are due. Only the first command of a lane is."""

    saga: str
    name: str
    count: int
    since: datetime
    limits: list[LimitUse]


def backlogs(reader: Reader, workers: int) -> list[Backlog]:
    """The longest wait first. A call that is under way still counts."""
    now = to_micros(reader.clock.now())
    counts: dict[tuple[str, str], list[Count]] = {}
    for queue, count in reader.store.count_ready(now).items():
        if queue.saga != LIMITS and queue.name != IN_LANES:
            counts.setdefault((queue.saga, queue.name), []).append(count)
    limits = _limits(reader, now, workers) if counts else {}
    found = (
        Backlog(
            saga=saga,
            name=work_name(saga, queue),
            count=sum(it.rows for it in parts),
            since=to_moment(min(now, *(it.earliest for it in parts))),
            limits=limits.get(_limit_name(saga, queue), []),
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


def _limit_name(saga: str, queue: str) -> str:
    """A step and its undo share their limits."""
    return f"{saga} {call[2]}" if (call := _own_call(saga, queue)) else queue


def _limits(reader: Reader, now: int, workers: int) -> dict[str, list[LimitUse]]:
    found: dict[str, list[LimitUse]] = {}
    permits = scan(reader.store, Query(statuses=(PERMIT,), saga=LIMITS))
    by_queue = attrgetter("queue")
    for queue, rows in groupby(sorted(permits, key=by_queue), by_queue):
        found.setdefault(queue.partition(" ")[2], []).append(_use_of(rows, now, workers))
    return found


def _use_of(rows: Iterable[Row], now: int, workers: int) -> LimitUse:
    permits = list(rows)
    period = max(map(period_of, permits))
    used = sum(
        bool((workers and row.owner) or (period and (row.ready or 0) > now - period))
        for row in permits
    )
    pace = f"per {span(period * MICROSECOND)}" if period else "at a time"
    return LimitUse(
        description=f"{len(permits):,} {pace}, {used:,} used", is_reached=used == len(permits)
    )
