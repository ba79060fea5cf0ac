"""How each of an instance's commands stands: what became of it, or what it is waiting for."""

from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import islice, zip_longest
from typing import Any, Literal, TypeAlias

from attrs import evolve, frozen
from msgspec import json

from ..codec import with_masked_repr
from ..engine.change import Change
from ..engine.instance import side_of
from ..engine.journal import Applied, Departed, Departure, Fate, Outgoing, StoredEntry
from ..engine.reading import first_unsent, unsent
from ..model.errors import UnreadableError
from ..model.moments import to_micros, to_moment
from ..runtime.lane_rows import lane_key
from ..runtime.rows import instance_of, read
from ..stores.values import Row
from .limits import LimitUse, limits_on
from .paging import journal_of
from .reader import Reader

Standing: TypeAlias = Literal[
    "queued", "behind", "limited", "calling", "retrying", "postponed", "parked", "withdrawing"
]
"""The status of an unsent command. One that is `behind` waits for earlier commands."""

_FARTHEST = 10_000
"""How many later entries are searched for a command's fate."""


@frozen(kw_only=True)
class CommandStatus:
    version: int
    """The version of the timeline's entry that issued it."""
    number: int
    command: Any
    """As its JSON data."""
    lane: str
    queued: datetime
    status: Standing | Fate | None = None
    """None if it has left, and no record says how. Version 1 of the store's format kept none."""
    at: datetime | None = None
    """When it left, to the second; or when its next attempt is due."""
    uncertain: bool = False
    """It does not count as sent, but an attempt may have had its effect."""
    attempts: int = 0
    """How many attempts have failed, if it is unsent."""
    limit: LimitUse | None = None
    """The limit that holds it back, if it is `limited`."""


class Commands:
    """The commands of one instance, as they stood when its row was read."""

    def __init__(self, reader: Reader, row: Row) -> None:
        self._reader = reader
        self._store = reader.store
        self._row = row
        self._instance = instance_of(row)
        self._limits: dict[str, list[LimitUse]] = {}

    def issued(self, first: int, last: int) -> list[CommandStatus]:
        """The commands that were issued from version `first` to `last`, in order."""
        entries = journal_of(self._store, self._row, first, last)
        found = [(it, stored) for stored in entries for it in stored.commands]
        left = self._departures({_place(it) for it, _ in found if not self._is_unsent(it)})
        return [self._status(it, stored, left.get(_place(it))) for it, stored in found]

    def unsent(self, limit: int) -> list[CommandStatus]:
        """Up to `limit` unsent commands: the first of each lane, then the second, and so on."""

        def foremost(view: Change) -> list[CommandStatus]:
            lanes = [unsent(view, name) for name in islice(self._instance.lanes, limit)]
            in_turn = (it for turn in zip_longest(*lanes) for it in turn if it)
            return [
                self._status(it, stored, None)
                for it in islice(in_turn, limit)
                if (stored := view.history[it.position])
            ]

        with suppress(UnreadableError):
            return read(self._store, None, self._row, foremost)
        return []

    def _is_unsent(self, outgoing: Outgoing) -> bool:
        lane = self._instance.lanes.get(outgoing.effect.lane)
        place = _place(outgoing)
        return lane is not None and place >= (lane.outbox, lane.sent) and place not in lane.dropped

    def _departures(self, wanted: set[tuple[int, int]]) -> dict[tuple[int, int], Departure]:
        """What became of the commands at these places. If one has two records, the later counts."""
        latest = {_place(it): it for it in self._instance.progress.departures}
        found: dict[tuple[int, int], Departure] = {}
        if missing := wanted - latest.keys():
            last = max(missing)[0] + _FARTHEST
            for stored in journal_of(self._store, self._row, min(missing)[0], last):
                if isinstance(stored.entry, Applied | Departed) and stored.entry.departures:
                    found |= {_place(it): it for it in stored.entry.departures}
                    missing.difference_update(map(_place, stored.entry.departures))
                    if not missing:
                        break
        return found | latest

    def _status(
        self, outgoing: Outgoing, stored: StoredEntry, departure: Departure | None
    ) -> CommandStatus:
        status = CommandStatus(
            version=outgoing.position,
            number=outgoing.number,
            command=with_masked_repr(json.decode(outgoing.effect.issue)),
            lane=outgoing.effect.lane,
            queued=to_moment(stored.entry.at),
        )
        if departure:
            at = to_moment(departure.second * 10**6)
            fate, uncertain = departure.unsent or ("sent", False)
            return evolve(status, status=fate, at=at, uncertain=uncertain)
        if not self._is_unsent(outgoing):
            return status
        if self._heads.get(status.lane) != _place(outgoing):
            return evolve(status, status="behind")
        return self._as_first_of_its_lane(status)

    def _as_first_of_its_lane(self, status: CommandStatus) -> CommandStatus:
        progress = self._instance.progress
        name = status.lane
        lane = self._instance.lanes[name]
        status = evolve(status, attempts=lane.attempts, uncertain=lane.may_have_happened)
        if side_of(name) in progress.troubles:
            return evolve(status, status="parked")
        if lane.withdrawn:
            return evolve(status, status="withdrawing")
        if not progress.is_open(name, lane):
            return evolve(status, status="behind")
        if owner := self._owners.get(name):
            if owner in self._live_workers:
                return evolve(status, status="calling")
            status = evolve(status, uncertain=True)  # Its worker has died.
        if lane.retry_at is not None:
            status = evolve(status, at=to_moment(lane.retry_at))
        is_due = lane.retry_at is None or lane.retry_at <= self._now
        if is_due and (limit := self._reached_limit(lane.call)):
            return evolve(status, status="limited", limit=limit)
        if lane.retry_at is None:
            return evolve(status, status="queued")
        return evolve(status, status="retrying" if lane.attempts else "postponed")

    @cached_property
    def _now(self) -> int:
        return to_micros(self._reader.clock.now())

    @cached_property
    def _heads(self) -> dict[str, tuple[int, int]]:
        def heads(view: Change) -> dict[str, tuple[int, int]]:
            lanes = self._instance.lanes.items()
            return {name: _place(first_unsent(view, name, lane)) for name, lane in lanes}

        with suppress(UnreadableError):
            return read(self._store, None, self._row, heads)
        return {}

    @cached_property
    def _live_workers(self) -> set[str]:
        return self._store.live_workers()

    @cached_property
    def _owners(self) -> dict[str, str | None]:
        """The worker, alive or dead, that has claimed each lane."""
        keys = {lane_key(self._row.key, name): name for name in self._instance.progress.lanes}
        rows = [self._row, *(self._store.load(list(keys)) if keys else ())]
        return {keys.get(row.key, ""): row.owner for row in rows}

    def _reached_limit(self, kind: str) -> LimitUse | None:
        if kind not in self._limits:
            self._limits[kind] = limits_on(self._reader, self._row.saga, kind)
        return next((limit for limit in self._limits[kind] if limit.is_reached), None)


def commands_of(reader: Reader, saga: str, id: str) -> Commands | None:
    return next((Commands(reader, row) for row in reader.store.load([(saga, id)])), None)


def _place(command: Outgoing | Departure) -> tuple[int, int]:
    return command.position, command.number
