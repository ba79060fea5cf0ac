"""A row as a line of a list: how it stands, and why."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from functools import cache, partial
from typing import TypeAlias

from attrs import frozen
from msgspec import json

from .. import Instance, Reader
from ..model.errors import UnreadableError
from ..model.events import Key
from ..model.moments import to_moment
from ..model.text import timer_words
from ..operations.held import held_by
from ..operations.limits import LimitUse, limits_on
from ..runtime.rows import instance_of
from ..stores.values import EARLY, IN_LANES, UNKNOWN, VISIBLE, Row, trouble_text
from .formatting import clipped, counted, is_now, relative, sentence, span
from .queues import work_names
from .sending import describe_limit
from .timeline import live_children, shown_lanes, status_label, status_note, why_failed
from .values import inline

_LONGEST_SENTENCE = 200
_MOST_NAMED = 3
_Limits: TypeAlias = Callable[[str, str], list[LimitUse]]


@frozen(kw_only=True)
class Line:
    saga: str
    id: str | None
    """None for events that are held for a key, as that names no instance."""
    status: str
    step: str | None = None
    why: list[str]
    """Sentences, the most important first."""
    parent: Key | None = None
    progressed: datetime


def lines_of(reader: Reader, rows: Iterable[Row]) -> Iterator[Line]:
    limits = cache(partial(limits_on, reader))
    names = work_names(reader.store)
    for row in rows:
        is_instance = row.status in VISIBLE
        yield _line(reader, row, limits, names) if is_instance else _held_events(reader, row)


def _line(reader: Reader, row: Row, limits: _Limits, names: dict[str, str]) -> Line:
    instance = reader.instance_in(row)
    now = reader.clock.now()
    sentences = (
        *_trouble(instance, row, why_failed(reader.store, row, instance), now),
        *_held_back(row, limits, names),
        *_delays(instance, row, names.get(row.queue, row.queue), now),
        *_waits(instance, row),
    )
    return Line(
        saga=row.saga,
        id=row.id,
        status=status_label(instance),
        step=instance.step,
        why=[clipped(text, _LONGEST_SENTENCE) for text in sentences if text],
        parent=instance.parent,
        progressed=instance.progressed,
    )


def _held_back(row: Row, limits: _Limits, names: dict[str, str]) -> Iterator[str]:
    lanes = instance_of(row).open_lanes().values() if row.ready is not None else ()
    for kind in dict.fromkeys(lane.call for lane in lanes):
        for limit in limits(row.saga, kind):
            if limit.is_reached:
                yield f"{names.get(kind, kind)} is at its limit: {describe_limit(limit)}."


def _trouble(instance: Instance, row: Row, reason: str, now: datetime) -> Iterator[str]:
    if instance.doubt and not instance.reason:
        yield instance.doubt.partition("\n")[0]
        yield "Its other items go on."
    elif instance.reason or not instance.failures:
        yield status_note(instance, reason)
    if instance.troubles and (row.trouble or "").startswith(trouble_text(UNKNOWN)):
        yield "The call may have had its effect."
    attempts = []
    for failure in instance.failures[:1]:
        lane = f" in lane {failure.lane}" if failure.lane in shown_lanes(instance) else ""
        yield f"{failure.subject}{lane}: {failure.error}".partition("\n")[0]
        attempts.append(f"It has failed {counted(instance.attempts, 'time')}.")
    if instance.retry_at:
        attempts.append(f"The next attempt {_due(instance.retry_at, now)}.")
    yield " ".join(attempts)


def _delays(instance: Instance, row: Row, work: str, now: datetime) -> Iterator[str]:
    if row.due is not None and to_moment(row.due) <= now:
        name = min(instance.timers, key=instance.timers.__getitem__)
        timer = sentence(timer_words(name, [instance.step], "Timer "))
        yield f"{timer} {_due(to_moment(row.due), now)}."
    if row.ready is not None and row.queue != IN_LANES and not instance.failures:
        if not row.delayed:
            yield f"Ready for {span(max(now - to_moment(row.ready), timedelta()))}: {work}."
        elif not instance.reason:
            yield f"{'Failing' if instance.attempts else 'Postponed'}: {work}."
    if lanes := shown_lanes(instance):
        yield f"Lanes: {_some([f'{name} ({unsent:,})' for name, unsent in lanes.items()])}."


def _waits(instance: Instance, row: Row) -> Iterator[str]:
    if instance.waiting:
        yield f"{counted(instance.waiting, 'input')} waiting."
    if instance.children:
        yield f"{live_children(instance)}."
    if instance.subscriptions:
        keys = [f"{type} with key {key}" for type, key in instance.subscriptions]
        yield f"Subscribed to {_some(keys)}."
    if row.held:
        yield f"{counted(row.held, 'event')} not applied."


def _due(moment: datetime, now: datetime) -> str:
    if is_now(moment, now):
        return "is due now"
    return f"{'is' if moment > now else 'was'} due {relative(moment, now)}"


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _held_events(reader: Reader, row: Row) -> Line:
    try:
        events = held_by(reader.store, row)
    except UnreadableError:  # One damaged journal must not hide the other rows.
        events = []
    until = "the instance starts" if row.status == EARLY else "an instance subscribes to the key"
    why = [f"{counted(row.held, 'event')} held until {until}."]
    for first in events[:1]:
        why.append(clipped(f"First: {inline(json.decode(first.body))}", _LONGEST_SENTENCE))
    return Line(
        saga=row.saga,
        id=row.id if row.status == EARLY else None,
        status="held",
        why=why,
        progressed=to_moment(events[0].arrived if events else row.changed),
    )
