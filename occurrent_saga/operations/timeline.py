"""A journal as the `Record`s of a timeline. A value of an unknown class stays JSON data."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from operator import or_
from typing import Any

from attrs import evolve
from msgspec import json

from ..codec import Serializer, with_masked_repr
from ..engine import journal
from ..engine.faults import plain_name
from ..engine.messages import is_event, metadata_of
from ..engine.registry import CompiledSaga, Registry
from ..model.errors import UnreadableError
from ..model.features import MANY
from ..model.history import EventHistory
from ..model.inputs import NO_METADATA, Timeout
from ..model.moments import to_moment
from ..runtime.rows import instance_of
from ..stores.interface import Store
from ..stores.values import FAILED, Row
from .paging import journal_of
from .views import Audit, Record, trouble_of

_LAST_ENTRIES = 4


def timeline_of(
    store: Store, registry: Registry | None, row: Row, first: int = 1
) -> Iterator[Record]:
    saga = registry.sagas.get(row.saga) if registry else None
    instance = instance_of(row)
    compiled = saga.versions.get(instance.requirements.version) if saga else None
    read_own = partial(_read, compiled.serializer if compiled else None)
    read_logged = partial(read_event, registry)
    readers = read_own, read_logged, partial(_read_start, registry), partial(_type_of, compiled)
    memory = compiled.saga.memory if compiled and first == 1 else None
    events = EventHistory([])
    received = 0
    run = 1 if first < instance.progress.run_start else instance.progress.run + 1
    state = step = None
    is_whole = False
    tracebacks: dict[str, str] = {}
    for stored in journal_of(store, row, first):
        entry = stored.entry
        if isinstance(entry, journal.Applied) and entry.run:
            run = entry.run + 1
            events = EventHistory([])
            received = 0
            state = step = None
        record = evolve(_record(stored, tracebacks), run=run)
        if stored.event and not isinstance(entry, journal.Migrated | journal.Requeued):
            read_input = read_logged if is_event(stored.event, stored.logged) else read_own
            input = read_input(json.decode(stored.event.body))
            if isinstance(entry, journal.Applied) and entry.timer:
                input = input if type(input) is Timeout else Timeout(row.id, entry.timer)
            elif memory and isinstance(entry, journal.Applied):
                events = events.extended(received, input)
                received += 1
            record = evolve(record, input=input, metadata=metadata_of(stored.event))
        if isinstance(entry, journal.Applied | journal.Requeued | journal.Withdrawn):
            effects = tuple(it.effect(*readers) for it in entry.effects)
            record = evolve(record, effects=effects)
        if isinstance(entry, journal.Applied):
            record = evolve(record, before=state, step_before=step, branch=entry.branch)
            if entry.summary and compiled and is_whole:
                state = compiled.saga.on_input(state, record.input, NO_METADATA, False).state
            else:
                state = read_own(json.decode(entry.state))
                is_whole = not (entry.summary or isinstance(state, dict))
                state = memory.attach(state, events, received) if memory else state
            step = entry.step
            record = evolve(record, state=state, step=step)
        yield record


def _record(stored: journal.StoredEntry, tracebacks: dict[str, str]) -> Record:
    """An entry's record, with only the fields that can be read without the user's classes.

    A repeated error is stored without its traceback, so `tracebacks` keeps the last of each class.
    """
    entry = stored.entry
    kind: Any = entry.__struct_config__.tag
    record = Record(kind=kind, version=stored.position, at=to_moment(entry.at))
    if isinstance(entry, journal.InputEntry | journal.Failed | journal.Postponed) and (
        call := entry.call
    ):
        started, ended = to_moment(call.started), to_moment(call.ended)
        record = evolve(record, attempt=call.attempt, started=started, ended=ended)
    if isinstance(entry, journal.Failed):
        fault = entry.trouble
        tracebacks[fault.kind] = traceback = fault.traceback or tracebacks.get(fault.kind, "")
        trouble = evolve(trouble_of("command", fault), traceback=traceback)
        return evolve(record, trouble=trouble, step=entry.step)
    if isinstance(entry, journal.Parked):
        return evolve(record, trouble=trouble_of(entry.side, entry.trouble))
    if isinstance(entry, journal.Withdrawn):
        return evolve(record, uncertain=entry.uncertain)
    if isinstance(entry, journal.Applied) and entry.failure is not None:
        return evolve(record, reason=entry.failure)
    if isinstance(entry, journal.Rejected):
        return evolve(record, reason=entry.reason)
    if isinstance(entry, journal.Postponed):
        return evolve(record, subject=plain_name(entry.command), until=to_moment(entry.until))
    if isinstance(entry, journal.Audit):
        return evolve(record, audit=Audit(record.at, **entry.audit), about=entry.about)
    return record


def failure_of(store: Store, row: Row) -> str | None:
    """The `Failure` that a failed instance ended with. None once it has been pruned."""
    last = row.version if row.status == FAILED and row.state is not None else 0
    size = _LAST_ENTRIES
    while last > 0:
        for stored in reversed(list(journal_of(store, row, last - size + 1, last))):
            if isinstance(stored.entry, journal.Applied) and stored.entry.failure is not None:
                return stored.entry.failure
        last -= size
        size *= 4
    return None


def read_event(registry: Registry | None, data: Any) -> Any:
    return _read(registry.events if registry else None, data)


def _read(serializer: Serializer | None, data: Any) -> Any:
    with suppress(UnreadableError):
        if serializer:
            return serializer.read(data)
    return with_masked_repr(data)


def _read_start(registry: Registry | None, saga: str, data: Any) -> Any:
    with suppress(UnreadableError):
        if registry:
            return registry.child_values.read(saga, data)
    return with_masked_repr(data)


def _type_of(compiled: CompiledSaga | None, topics: Sequence[str]) -> Any:
    """The class or union that a subscription named, or else its name."""
    known = {rule.topic: rule.cls for rule in compiled.saga.routing.by_key} if compiled else {}
    if known.keys() >= set(topics):
        return reduce(or_, map(known.get, topics))
    return " | ".join(topic.removesuffix(MANY) for topic in topics)
