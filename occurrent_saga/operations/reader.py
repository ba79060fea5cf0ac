"""Reading a store, with or without the definitions that wrote it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import islice, starmap
from os import PathLike
from typing import Any

from msgspec import json

from ..codec import with_masked_repr
from ..engine.consequences import actions_of
from ..engine.instance import InstanceState, side_of
from ..engine.messages import checked_id, is_addressed, metadata_of
from ..engine.reading import compiled_for
from ..engine.registry import Registry
from ..engine.subscriptions import topic_and_key
from ..model.errors import UnreadableError
from ..model.events import Key
from ..model.features import MANY, Action
from ..model.inputs import Envelope, SagaId
from ..model.moments import FOREVER, before, to_micros, to_moment
from ..model.saga import Saga
from ..model.text import is_storable
from ..runtime.clock import Clock, SystemClock
from ..runtime.rows import RemovedError, instance_of, read, scan, state_in
from ..stores.interface import Store
from ..stores.values import (
    ACTIVE,
    CANCELLED,
    COMPLETED,
    EARLY,
    ENDED,
    FAILED,
    KEY,
    VISIBLE,
    Query,
    Row,
)
from .audit_trail import audit_trail
from .editions import outlines
from .held import HeldEvent, list_held
from .paging import logged_events
from .previews import cancel_in_children, with_sentence
from .timeline import read_event, timeline_of
from .views import Audit, Instance, Outcome, Record, Stats, Status, Tally, Trouble, trouble_of

_PAGE = 500
_SENDING = (ACTIVE, *ENDED)
_OUTCOMES = {COMPLETED: Outcome.SUCCEEDED, FAILED: Outcome.FAILED, CANCELLED: Outcome.CANCELLED}
_EAGER_EVENTS = 1000


def key_of(saga: str | Saga, saga_id: SagaId) -> Key:
    return saga if isinstance(saga, str) else saga.name, checked_id(saga_id, "An instance's id")


class Reader:
    """Changes nothing. A value whose class it does not know is given as its JSON data."""

    def __init__(self, store: Store, *, clock: Clock | None = None) -> None:
        if isinstance(store, str | PathLike):
            raise TypeError("Give a store, such as SqliteStore(path) or PostgresStore(dsn).")
        self.store = store
        self.clock = clock or SystemClock()
        self._registry: Registry | None = None

    def instance(self, saga: str | Saga, saga_id: SagaId) -> Instance | None:
        """An instance as it is now, or None if it has not started."""
        row = self._row(saga, saga_id)
        return self._instance(row, eager=True) if row and row.status in VISIBLE else None

    def instances(
        self,
        saga: str | Saga | None = None,
        *,
        status: Status | None = None,
        outcome: Outcome | None = None,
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

        `after` is the `(saga, id)` of the last instance seen.
        `stalled_for` keeps those with no progress for that long, and not completed unless asked.
        `overdue` and `backlog` keep those that `stats` counts as such, and `retrying` those with a
        command that has failed or was postponed, and will be tried again.
        """
        if after is not None:
            after = _checked_after(after)
        statuses = tuple(
            it
            for it in VISIBLE
            if status is None or _status_of(it) is Status(status)
            if outcome is None or _OUTCOMES.get(it) is Outcome(outcome)
        )
        is_narrowed = status is not None or outcome is not None
        now = to_micros(self.clock.now())
        stalled_by = None
        backlog |= retrying
        if backlog and not is_narrowed:
            statuses = _SENDING
        if stalled_for is not None:
            stalled_by = before(now, stalled_for)
            statuses = tuple(it for it in statuses if is_narrowed or it not in ENDED)
        name = saga.name if isinstance(saga, Saga) else saga
        if not all(is_storable(text) for text in (name, step, id_prefix, *(after or ())) if text):
            return iter(())
        query = Query(
            statuses=statuses,
            saga=name,
            step=step,
            id_prefix=id_prefix,
            stalled_by=stalled_by,
            due_by=now if overdue else None,
            ready_by=FOREVER if backlog else None,
            delayed=True if retrying else None,
        )
        rows = scan(self.store, query, after, min(limit or _PAGE, _PAGE))
        return (self._instance(row, eager=False) for row in islice(rows, limit))

    def instance_in(self, row: Row) -> Instance:
        """The instance that a row of its store holds, for a tool that makes its own queries."""
        return self._instance(row, eager=False)

    def actions(self, saga: str | Saga, saga_id: SagaId) -> list[Action]:
        """What an operator can ask of an instance now, the likeliest first.

        A runner, which has the definitions, also names the calls that would follow a cancel, in
        the instance and in its first 100 children.
        """
        row = self._row(saga, saga_id)
        if row is None or row.status not in VISIBLE:
            return []
        instance = instance_of(row)
        saga_versions = self._registry.sagas.get(row.saga) if self._registry else None
        known = {key[1]: it for key, it in outlines(self.store).items() if key[0] == row.saga}
        outline = known.get(instance.requirements.version) or known[max(known)]
        now = to_micros(self.clock.now())
        try:
            actions = read(self.store, saga_versions, row, partial(actions_of, outline, now))
        except RemovedError:
            return []
        for index, action in enumerate(actions):
            if self._registry and saga_versions and action.name == "cancel":
                in_children = cancel_in_children(self.store, self._registry, row, now)
                actions[index] = with_sentence(action, in_children)
        return actions

    def history(self, saga: str | Saga, saga_id: SagaId) -> list[Record]:
        """Each input that was applied, with its effects and the state that followed."""
        return [it for it in self.timeline(saga, saga_id) if it.kind == "applied"]

    def audits(self, saga: str | Saga, saga_id: SagaId) -> list[Audit]:
        """What operators have done to an instance."""
        return [it.audit for it in self.timeline(saga, saga_id) if it.audit]

    def erasures(self) -> list[Audit]:
        """Who has erased an instance or dropped held events, oldest first. No instance is named."""
        trail = audit_trail(self.store)
        records = timeline_of(self.store, None, trail) if trail else ()
        return [record.audit for record in records if record.audit]

    def held(self, saga: str | Saga | None = None) -> Iterator[HeldEvent]:
        """The events that wait for a start or for a key's holder, fetched as read."""
        name = saga.name if isinstance(saga, Saga) else saga
        if not is_storable(name or ""):
            return iter(())
        return list_held(self.store, name, partial(read_event, self._registry))

    def timeline(self, saga: str | Saga, saga_id: SagaId, first: int = 1) -> Iterator[Record]:
        """The history from version `first`, with the failures, waits and audits in between.

        When `first` is past the start, the first change of state has no `before`.
        """
        if row := self._row(saga, saga_id):
            yield from timeline_of(self.store, self._registry, row, first)

    def events(self, after: int = 0) -> Iterator[Envelope]:
        """The event log in the order it was stored. `time` is the publisher's, or the arrival's."""
        for event in logged_events(self.store, after=after):
            if not is_addressed(event):
                metadata = metadata_of(event)
                yield Envelope(
                    read_event(self._registry, json.decode(event.body)),
                    id=event.id,
                    source=event.source,
                    time=metadata.time,
                    headers=dict(metadata.headers),
                    correlation_id=event.correlation,
                    causation_id=event.causation,
                )

    def stats(self) -> Stats:
        """Counts by saga, status and step, with what is overdue, unsent, kept or held."""
        count = self.store.count
        now = to_micros(self.clock.now())
        totals = Counter[tuple[str, str, str]]()
        by_status = {status: Counter[str]() for status in VISIBLE}
        for status, saga, step in {it[:3] for it in self.store.groups() if it.status in VISIBLE}:
            found = count(Query(statuses=(status,), saga=saga, step=step))
            totals[saga, _status_of(status).value, step] += found
            by_status[status][saga] += found
        tallies = tuple(
            Tally(saga=saga, status=Status(status), step=step or None, count=total)
            for (saga, status, step), total in sorted(totals.items())
        )
        held, unapplied = Counter[str](), Counter[str]()
        for (saga, status), events in self.store.count_held().items():
            (held if status in (EARLY, KEY) else unapplied)[saga] += events
        sagas = dict.fromkeys(tally.saga for tally in tallies)
        return Stats(
            tallies=tallies,
            overdue={it: count(Query(saga=it, due_by=now)) for it in sagas},
            backlog={
                it: count(Query(statuses=_SENDING, saga=it, ready_by=FOREVER)) for it in sagas
            },
            waiting=self.store.count_kept(),
            held=dict(held),
            unapplied=dict(unapplied),
            failed=dict(by_status[FAILED]),
            cancelled=dict(by_status[CANCELLED]),
        )

    def live_workers(self) -> int:
        """How many workers are alive. On PostgreSQL, a dead one counts until its lease ends."""
        return len(self.store.live_workers())

    def _row(self, saga: str | Saga, saga_id: SagaId) -> Row | None:
        key = key_of(saga, saga_id)
        return next(iter(self.store.load([key])), None) if is_storable(key[0]) else None

    def _state(self, row: Row, instance: InstanceState, eager: bool) -> Any:
        data = json.decode(row.state or "null")
        saga = self._registry.sagas.get(row.saga) if self._registry else None
        if saga is None or row.state is None:
            return with_masked_repr(data)

        with suppress(UnreadableError):
            state = state_in(self.store, saga, instance, row)
            memory = compiled_for(saga, instance).saga.memory
            if memory and eager and instance.progress.received <= _EAGER_EVENTS:
                memory.events(state).events()  # So that the state outlives the store.
            return state
        return with_masked_repr(data)

    def _instance(self, row: Row, eager: bool) -> Instance:
        instance = instance_of(row)
        progress = instance.progress
        lanes = instance.lanes.values()
        retry_at = instance.retry_at if lanes else None
        troubles = tuple(starmap(trouble_of, progress.troubles.items()))
        return Instance(
            saga=row.saga,
            id=row.id,
            status=_status_of(row.status),
            outcome=_OUTCOMES.get(row.status),
            state=self._state(row, instance, eager),
            step=row.step or None,
            version=row.version,
            timers={name: to_moment(timer.due) for name, timer in progress.timers.items()},
            reason=_reason(troubles, progress.attention, row),
            troubles=troubles,
            waiting=progress.waiting,
            unsent=instance.unsent if lanes else 0,
            lanes={name: lane.unsent for name, lane in progress.lanes.items()},
            attempts=max(lane.attempts for lane in lanes) if lanes else 0,
            retry_at=None if retry_at is None else to_moment(retry_at),
            started=to_moment(row.born),
            changed=to_moment(row.changed),
            progressed=to_moment(row.stalled_since),
            failures=_failures(instance) if lanes else (),
            doubt=progress.doubt,
            saga_version=instance.requirements.version,
            fingerprint=instance.requirements.fingerprint,
            run=progress.run + 1,
            subscriptions=tuple(map(_type_and_key, progress.subscriptions)),
            parent=(progress.parent.saga, progress.parent.id) if progress.parent else None,
            children=progress.children,
            cancelled=progress.cancelled,
            winding_down=progress.winding_down,
            etag=instance.etag,
        )


def _reason(troubles: tuple[Trouble, ...], attention: str | None, row: Row) -> str | None:
    reasons = [f"{it.subject}: {it.error}" for it in troubles]
    if attention:
        reasons.append(attention)
    if row.needs:
        reasons.append("It waits for the newer release that wrote it.")
    return "\n".join(reasons) or None


def _failures(instance: InstanceState) -> tuple[Trouble, ...]:
    return tuple(
        trouble_of(side_of(name), lane.failure)
        for name, lane in instance.open_lanes().items()
        if lane.attempts and lane.failure
    )


def _type_and_key(subscription: str) -> tuple[str, str]:
    topic, key = topic_and_key(subscription)
    return topic.removesuffix(MANY), key


def _status_of(stored: str) -> Status:
    return Status.COMPLETED if stored in ENDED else Status(stored)


def _checked_after(after: object) -> Key:
    match after:
        case (str(saga), str(id)):
            return saga, id
    raise TypeError(
        f"after= must be a saga's name and an id, not {after!r}. "
        "Give (last.saga, last.id), of the last instance that you read."
    )
