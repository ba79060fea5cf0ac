"""The rows that meet an operator's filters, the most relevant first, a page at a time."""

from collections.abc import Iterator
from datetime import timedelta
from enum import StrEnum
from operator import gt, itemgetter, lt
from typing import TypeAlias

from attrs import evolve, frozen

from .. import Reader
from ..model.events import Key
from ..model.moments import FOREVER, before, to_micros
from ..model.text import is_storable
from ..stores import values as stored
from ..stores.values import Order, Query, Row, trouble_text
from .search import MOST_SUBSCRIBERS, pattern_of, rows_with_key, spellings

Position: TypeAlias = tuple[int, int, str, str]
"""Where a row stands in a listing: a rank, and then its place in the store's order."""

_FEW = 1000
"""Up to so many matches of a search are read in one pass over the ids, and sorted here."""
_MOST_COUNTED = 20_000
_LARGEST_PAGE = 50_000
_SAME_ID, _SUBSCRIBED, _LIKE_ID, _PART_OF_ID = range(4)


class Condition(StrEnum):
    """What a list can be narrowed to."""

    ATTENTION = "attention"
    UNKNOWN = "unknown"
    PARKED = "parked"
    RETRYING = "retrying"
    OVERDUE = "overdue"
    BACKLOG = "backlog"
    ACTIVE = "active"
    COMPLETED = "completed"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    HELD = "held"
    UNAPPLIED = "unapplied"


_STATUSES = {
    Condition.PARKED: (stored.PARKED,),
    Condition.BACKLOG: (stored.ACTIVE, *stored.ENDED),
    Condition.ACTIVE: (stored.ACTIVE,),
    Condition.COMPLETED: stored.ENDED,
    Condition.SUCCEEDED: (stored.COMPLETED,),
    Condition.FAILED: (stored.FAILED,),
    Condition.CANCELLED: (stored.CANCELLED,),
    Condition.HELD: (stored.EARLY, stored.KEY),
}
_TROUBLES = {
    Condition.ATTENTION: stored.TROUBLES,
    Condition.UNKNOWN: (stored.UNKNOWN,),
    Condition.RETRYING: (stored.RETRYING,),
}


@frozen(kw_only=True)
class Filters:
    conditions: frozenset[Condition] = frozenset()
    saga: str | None = None
    step: str | None = None
    id_prefix: str | None = None
    search: str = ""
    stalled_for: timedelta | None = None
    trouble: str | None = None
    """The `trouble` of an `ErrorGroup`, to list only that group."""


def _queries(filters: Filters, now: int) -> list[tuple[int, Query]]:
    """Queries that have no row in common, each with the urgency of its rows, from 0."""
    conditions = filters.conditions
    texts = filters.saga, filters.step, filters.id_prefix, filters.trouble
    if not all(is_storable(text) for text in texts if text):
        return []
    statuses: tuple[str, ...] = stored.VISIBLE
    if filters.search or Condition.HELD in conditions:
        statuses += _STATUSES[Condition.HELD]
    for condition in conditions:
        statuses = tuple(it for it in statuses if it in _STATUSES.get(condition, stored.VISIBLE))
    query = Query(
        statuses=statuses,
        saga=filters.saga,
        step=filters.step,
        id_prefix=filters.id_prefix,
        trouble_prefix=filters.trouble,
        has_held=bool(conditions & {Condition.HELD, Condition.UNAPPLIED}),
        stalled_by=None if filters.stalled_for is None else before(now, filters.stalled_for),
        due_by=now if Condition.OVERDUE in conditions else None,
        ready_by=FOREVER if Condition.BACKLOG in conditions else None,
    )
    if wanted := [_TROUBLES[it] for it in conditions if it in _TROUBLES]:
        return [
            (urgency, evolve(query, trouble_prefix=filters.trouble or trouble_text(kind)))
            for urgency, kind in enumerate(stored.TROUBLES)
            if all(kind in kinds for kinds in wanted)
            if not filters.trouble or filters.trouble.startswith(trouble_text(kind))
        ]
    if conditions == {Condition.HELD}:
        parked_on_start = evolve(query, statuses=(stored.PARKED,), progress_contains='"early":true')
        return [(0, query), (0, parked_on_start)]
    if query.stalled_by is None or conditions or filters.trouble:
        return [(0, query)]
    # An instance that has ended is only stalled while it has commands to send.
    live = evolve(query, statuses=tuple(it for it in statuses if it not in stored.ENDED))
    return [(0, live), (0, evolve(query, statuses=stored.ENDED, ready_by=FOREVER))]


class Listing:
    """Exact matches of a search come first, and then the most urgent kinds of trouble.

    Stalled and troubled rows are then in order of their last progress, and others of saga and id.
    """

    def __init__(self, reader: Reader, filters: Filters) -> None:
        self._store = reader.store
        self._queries = _queries(filters, to_micros(reader.clock.now()))
        self._read: dict[Key, tuple[Position, Row]] = {}
        """The rows that a search has already fetched, each with its position in the list."""
        self.is_by_age = any(
            query.trouble_prefix or query.stalled_by is not None for _, query in self._queries
        )
        self.note = ""
        """Says what the list leaves out. Empty if it is whole."""
        if filters.search:
            self._search(filters.search)

    def _search(self, typed: str) -> None:
        queries, self._queries = self._queries, []
        for text in spellings(typed):
            subscribed = rows_with_key(self._store, text)
            if len(subscribed) >= MOST_SUBSCRIBERS:
                self.note = f"Only the first {MOST_SUBSCRIBERS:,} that hold this key are listed."
            for urgency, query in queries:
                for row in filter(query.matches, subscribed):
                    self._add(row, _rank(_SUBSCRIBED, urgency))
                self._search_ids(query, urgency, text, typed)
            if self._read or self._queries:
                return

    def _search_ids(self, query: Query, urgency: int, text: str, typed: str) -> None:
        whole = pattern_of(text, whole=True)
        statuses = tuple(it for it in query.statuses if it != stored.KEY)
        query = evolve(query, statuses=statuses, id_pattern=pattern_of(text))
        rows = self._store.select(query, _FEW)
        if len(rows) == _FEW:
            self._queries.append((_rank(_PART_OF_ID, urgency), query))
            rows = self._store.select(evolve(query, id_pattern=whole), _FEW)
        for row in rows:
            closeness = _LIKE_ID if whole.regex.search(row.id) else _PART_OF_ID
            self._add(row, _rank(_SAME_ID if row.id in (text, typed) else closeness, urgency))

    def _add(self, row: Row, rank: int) -> None:
        position = (rank, *Order(by_age=self.is_by_age).place_of(row))
        if row.key not in self._read or position < self._read[row.key][0]:
            self._read[row.key] = position, row

    def total(self) -> str:
        """The number of rows, as text. A slow count stops at 20,000, and gives "more than"."""
        count = 0
        for _, query in self._queries:
            reads_rows = query.id_pattern or query.stalled_by is not None
            most = _MOST_COUNTED + 1 if reads_rows else None
            if (found := self._store.count(query, most)) == most:
                return f"more than {_MOST_COUNTED:,}"
            count += found
        for _, row in self._read.values():
            count += not any(query.matches(row) for _, query in self._queries)
        return f"{count:,}"

    def page(
        self, limit: int, after: Position | None = None, *, backwards: bool = False
    ) -> list[tuple[Position, Row]]:
        """The rows that follow a position, or with `backwards` precede it, the nearest first."""
        order = Order(by_age=self.is_by_age, backwards=backwards)
        follows = lt if backwards else gt
        found = [it for it in self._read.values() if after is None or follows(it[0], after)]
        for rank, query in self._queries:
            if after is None or rank == after[0] or follows(rank, after[0]):
                place = after[1:] if after and rank == after[0] else None
                for row in self._store.page(query, order, limit + len(self._read), place):
                    if row.key not in self._read:
                        found.append(((rank, *order.place_of(row)), row))
        return sorted(found, key=itemgetter(0), reverse=backwards)[:limit]

    def __iter__(self) -> Iterator[Row]:
        """Every row. Pages grow in size, as each may cost the store a pass over all its rows."""
        size = 500
        after = None
        while True:
            page = self.page(size, after)
            yield from (row for _, row in page)
            if len(page) < size:
                return
            after = page[-1][0]
            size = min(4 * size, _LARGEST_PAGE)


def _rank(closeness: int, urgency: int) -> int:
    return closeness * len(stored.TROUBLES) + urgency
