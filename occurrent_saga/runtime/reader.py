"""Reading a store, with or without the definitions that wrote it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from itertools import islice
from typing import Any

from msgspec import json

from ..model.errors import UnreadableError
from ..model.inputs import Envelope, Timeout
from ..model.moments import FOREVER, MICROSECOND, to_micros, to_moment
from ..model.saga import Saga, SagaId
from ..model.trail import Trail
from ..codec import Serializer, with_masked_repr
from ..stores.interface import ACTIVE, COMPLETED, VISIBLE, Key, Query, Row, Store
from .catalog import Catalog, Definition, Program
from .clock import Clock, SystemClock
from .engine import Process
from .journal import Journal, Line
from .ledger import read_ledger, read_shape
from .messages import checked_id, metadata_of
from .views import Audit, Instance, Record, Stats, Status, Tally, Trouble
from .working_copy import AT_ONCE

_PAGE = 500
_SENDING = (ACTIVE, COMPLETED)
_EAGER_EVENTS = 1000


def scan(store: Store, query: Query, after: Key | None = None, page: int = _PAGE) -> Iterator[Row]:
    while rows := store.select(query, page, after):
        yield from rows
        if len(rows) < page:
            return
        after, page = rows[-1].key, min(page * 2, 10 * _PAGE)


def key_of(saga: str | Saga, saga_id: SagaId) -> Key:
    return saga if isinstance(saga, str) else saga.name, checked_id(saga_id, "An instance's id")


class Reader:
    """Changes nothing. A value whose class it does not know is given as its JSON data."""

    def __init__(self, store: Store, *, clock: Clock | None = None) -> None:
        self.store, self.clock = store, clock or SystemClock()
        self._catalog: Catalog | None = None

    def instance(self, saga: str | Saga, saga_id: SagaId) -> Instance | None:
        """An instance as it is now, or None if it has not started."""
        row = self._row(saga, saga_id)
        return self._instance(row, eager=True) if row and row.status in VISIBLE else None

    def instances(
        self,
        saga: str | Saga | None = None,
        *,
        status: Status | None = None,
        step: str | None = None,
        stalled_for: timedelta | None = None,
        id_prefix: str | None = None,
        overdue: bool = False,
        backlog: bool = False,
        retrying: bool = False,
        after: Key | None = None,
        limit: int | None = None,
    ) -> Iterator[Instance]:
        """Instances in order of saga and id, from the one that follows `after`, fetched as read.

        `stalled_for` keeps those unchanged for that long, and not completed unless that is asked.
        `overdue` and `backlog` keep those that `stats` counts as such, and `retrying` those with a
        command that has failed and will be tried again.
        """
        statuses: tuple[str, ...] = VISIBLE if status is None else (Status(status).value,)
        now, changed_by = to_micros(self.clock.now()), None
        backlog |= retrying
        if backlog and status is None:
            statuses = _SENDING
        if stalled_for is not None:
            changed_by = now - stalled_for // MICROSECOND
            statuses = statuses if status else tuple(it for it in statuses if it != COMPLETED)
        if any("\0" in text for text in (step, id_prefix, *(after or ())) if text):
            return iter(())  # No name or id holds one, and PostgreSQL cannot be asked about it.
        query = Query(
            statuses=statuses,
            saga=saga.name if isinstance(saga, Saga) else saga,
            step=step,
            id_prefix=id_prefix,
            changed_by=changed_by,
            due_by=now if overdue else None,
            ready_by=FOREVER if backlog else None,
            ready_from=-AT_ONCE // 2 if retrying else None,
        )
        rows = scan(self.store, query, after, min(limit or _PAGE, _PAGE))
        return (self._instance(row, eager=False) for row in islice(rows, limit))

    def history(self, saga: str | Saga, saga_id: SagaId) -> list[Record]:
        """Each input that was applied, with its effects and the state that followed."""
        return [it for it in self.timeline(saga, saga_id) if it.kind == "applied"]

    def audits(self, saga: str | Saga, saga_id: SagaId) -> list[Audit]:
        """What operators have done to an instance."""
        return [it.audit for it in self.timeline(saga, saga_id) if it.audit]

    def timeline(self, saga: str | Saga, saga_id: SagaId, first: int = 1) -> Iterator[Record]:
        """The history from version `first`, with the failures, waits and audits in between.

        When `first` is past the start, the first change of state has no `before`.
        """
        row = self._row(saga, saga_id)
        if row is None:
            return
        definition = self._definition(row)
        own = _lenient(definition.serializer if definition else None)
        attach = definition.saga.attach if definition and first == 1 else None
        trail, heard, state, step = Trail([]), 0, None, None
        for line in Journal(row.saga, row.id, row.born, row.version, self.store.journal).lines(
            first
        ):
            doc, fields = line.doc, _fields(line)
            if line.event and doc.kind not in ("migrated", "requeued"):
                read = self._read_event if line.logged else own
                fields["input"] = input = read(json.decode(line.event.body))
                fields["metadata"] = metadata_of(line.event)
                if doc.timer:
                    fields["input"] = Timeout(row.id, doc.timer)
                elif attach and doc.kind == "applied":
                    trail, heard = trail.extended(heard, input), heard + 1
            if doc.state:
                fields["before"], fields["step_before"] = state, step
                state, step = own(json.decode(doc.state)), doc.step
                fields["state"] = state = attach(state, trail, heard) if attach else state
            fields["effects"] = tuple(it.effect(own) for it in doc.effects)
            yield Record(**fields)

    def events(self, after: int = 0) -> Iterator[Envelope]:
        """The event log in the order it was stored. `time` is the publisher's, or the arrival's."""
        while page := self.store.log(after, _PAGE):
            after = page[-1][0]
            for _, event in page:
                metadata = metadata_of(event)
                value = self._read_event(json.decode(event.body))
                if isinstance(value, dict) and "$hide" in value:
                    value = dict(value)  # export_log takes only an exact dict for a record.
                yield Envelope(
                    value,
                    id=event.id,
                    source=event.source,
                    time=metadata.time,
                    headers=dict(metadata.headers),
                    correlation_id=event.correlation,
                    causation_id=event.causation,
                )

    def stats(self) -> Stats:
        """Counts by saga, status and step, with each saga's overdue timers and backlog."""
        count, now = self.store.count, to_micros(self.clock.now())
        groups = sorted({(it.saga, it.status, it.step) for it in self.store.groups()})
        tallies = tuple(
            Tally(
                saga, Status(at), step or None, count(Query(statuses=(at,), saga=saga, step=step))
            )
            for saga, at, step in groups
            if at in VISIBLE
        )
        sagas = dict.fromkeys(tally.saga for tally in tallies)
        return Stats(
            tallies,
            {saga: count(Query(saga=saga, due_by=now)) for saga in sagas},
            {saga: count(Query(statuses=_SENDING, saga=saga, ready_by=FOREVER)) for saga in sagas},
        )

    def _read_event(self, data: Any) -> Any:
        return _lenient(self._catalog.events if self._catalog else None)(data)

    def _row(self, saga: str | Saga, saga_id: SagaId) -> Row | None:
        return next(iter(self.store.load([key_of(saga, saga_id)])), None)

    def _program(self, row: Row) -> Program | None:
        return self._catalog.programs.get(row.saga) if self._catalog else None

    def _definition(self, row: Row) -> Definition | None:
        program = self._program(row)
        return program.versions.get(read_shape(row.shape).version) if program else None

    def _state(self, row: Row, eager: bool) -> Any:
        if row.state is not None and (program := self._program(row)):
            process = Process(program, row.key, row, self.store.journal, 0)
            with suppress(UnreadableError):
                state = process.state()
                if eager and process.ledger.heard <= _EAGER_EVENTS:
                    process.fetch_events()  # So that the state outlives the store.
                return state
        return with_masked_repr(json.decode(row.state or "null"))

    def _instance(self, row: Row, eager: bool) -> Instance:
        ledger, shape = read_ledger(row.ledger), read_shape(row.shape)
        troubles = tuple(_trouble(side, it) for side, it in ledger.troubles.items())
        reasons = [*(f"{it.subject}: {it.error}" for it in troubles), ledger.attention]
        reasons.append("It waits for the newer release that wrote it." if row.needs else None)
        return Instance(
            saga=row.saga,
            id=row.id,
            status=Status(row.status),
            state=self._state(row, eager),
            step=row.step or None,
            version=row.version,
            timers={name: to_moment(timer.due) for name, timer in ledger.timers.items()},
            reason="\n".join(filter(None, reasons)) or None,
            troubles=troubles,
            waiting=ledger.waiting,
            unsent=ledger.unsent,
            attempts=ledger.attempts,
            retry_at=None if ledger.retry_at is None else to_moment(ledger.retry_at),
            started=to_moment(row.born),
            changed=to_moment(row.changed),
            saga_version=shape.version,
            fingerprint=shape.fingerprint,
        )


def _lenient(serializer: Serializer | None) -> Callable[[Any], Any]:
    def read(data: Any) -> Any:
        try:
            return serializer.read(data) if serializer else with_masked_repr(data)
        except UnreadableError:
            return with_masked_repr(data)

    return read


def _fields(line: Line) -> dict[str, Any]:
    doc, at = line.doc, to_moment(line.doc.at)
    fields: dict[str, Any] = {
        "kind": doc.kind,
        "version": line.position,
        "at": at,
        "step": doc.step,
    }
    if call := doc.call:
        fields["attempt"] = call.attempt
        fields["started"], fields["ended"] = to_moment(call.started), to_moment(call.ended)
    if doc.trouble:
        fields["trouble"] = _trouble(doc.side, doc.trouble)
    if doc.audit:
        fields["audit"] = Audit(at, **doc.audit)
    return fields


def _trouble(side: Any, told: dict[str, str]) -> Trouble:
    return Trouble(side, told["subject"], told["error"], told["traceback"])
