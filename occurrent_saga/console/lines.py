"""A row as a line of a list: how it stands, and why."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from attrs import frozen
from msgspec import json

from .. import Instance, Reader
from ..engine.instance import read_progress
from ..engine.journal import Early, read_entry
from ..model.events import Key
from ..model.moments import to_moment
from ..stores.values import EARLY, IN_LANES, KEY, Row, Span
from .formatting import clipped, counted, relative, span
from .queues import work_name
from .timeline import status_label, status_note
from .transactions import run_of
from .values import inline

_LONGEST_SENTENCE = 200
_MOST_NAMED = 3
_WORTH_TELLING = timedelta(seconds=1)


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


def line_of(reader: Reader, row: Row) -> Line:
    if row.status in (EARLY, KEY):
        return _held_events(reader, row)
    instance = reader.instance_in(row)
    now = reader.clock.now()
    sentences = *_trouble(instance, now), *_delays(instance, row, now), *_waits(instance, row)
    return Line(
        saga=row.saga,
        id=row.id,
        status="unknown" if instance.doubt else status_label(instance),
        step=instance.step,
        why=[clipped(sentence, _LONGEST_SENTENCE) for sentence in sentences if sentence],
        parent=instance.parent,
        progressed=instance.progressed,
    )


def _trouble(instance: Instance, now: datetime) -> Iterator[str]:
    if instance.doubt and not instance.reason:
        yield instance.doubt.partition("\n")[0]
        yield "Its other items go on."
    elif instance.reason or not instance.failures:
        yield status_note(instance)
    for failure in instance.failures[:1]:
        in_lane = (
            f" in lane {failure.lane}" if failure.lane and failure.lane in _lanes(instance) else ""
        )
        error = failure.error.partition("\n")[0]
        yield f"{failure.subject}{in_lane}: {error}"
        yield f"It has failed {counted(instance.attempts, 'time')}."
    if instance.retry_at:
        yield f"The next attempt {_due(instance.retry_at, now)}."


def _delays(instance: Instance, row: Row, now: datetime) -> Iterator[str]:
    if row.due is not None and to_moment(row.due) <= now:
        name = min(instance.timers, key=instance.timers.__getitem__)
        yield f"Timer {name} {_due(to_moment(row.due), now)}."
    if row.ready is not None and row.queue != IN_LANES and not instance.failures:
        name = work_name(row.saga, row.queue)
        if row.delayed:
            yield "" if instance.reason or instance.attempts else f"Postponed: {name}."
        elif (waited := now - to_moment(row.ready)) >= _WORTH_TELLING:
            yield f"Ready for {span(waited)}: {name}."
    if lanes := _lanes(instance):
        yield f"Lanes: {_some([f'{name} ({unsent:,})' for name, unsent in lanes.items()])}."


def _waits(instance: Instance, row: Row) -> Iterator[str]:
    if instance.waiting:
        yield f"{counted(instance.waiting, 'input')} waiting."
    if instance.children:
        yield f"{instance.children:,} live {'child' if instance.children == 1 else 'children'}."
    if instance.subscriptions:
        yield f"Awaits {_some([f'{type} with key {key}' for type, key in instance.subscriptions])}."
    if row.held:
        yield f"{counted(row.held, 'event')} not applied."


def _lanes(instance: Instance) -> dict[str, int]:
    """A transaction's lanes are only how it calls its items side by side."""
    return {} if run_of(instance) else dict(sorted(instance.lanes.items()))


def _due(moment: datetime, now: datetime) -> str:
    return f"{'is' if moment > now else 'was'} due {relative(moment, now)}"


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _held_events(reader: Reader, row: Row) -> Line:
    first = max(read_progress(row.progress).inbox, 1)
    page = reader.store.journal([Span(row.saga, row.id, row.born, first, first + _MOST_NAMED)])[0]
    entries = (read_entry(it.position, it.doc, it.event) for it in page)
    oldest = next((it for it in entries if isinstance(it.entry, Early)), None)
    until = "the instance starts" if row.status == EARLY else "an instance subscribes to the key"
    why = [f"{counted(row.held, 'event')} held until {until}."]
    if oldest and oldest.event and oldest.event.body:
        why.append(clipped(f"First: {inline(json.decode(oldest.event.body))}", _LONGEST_SENTENCE))
    return Line(
        saga=row.saga,
        id=row.id if row.status == EARLY else None,
        status="held",
        why=why,
        progressed=to_moment(oldest.entry.at if oldest else row.changed),
    )
