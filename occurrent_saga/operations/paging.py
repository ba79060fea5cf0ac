"""Going through a journal or the event log, a page at a time."""

from collections.abc import Iterator

from ..engine.journal import StoredEntry, read_entry
from ..model.events import Event
from ..runtime.rows import LARGEST_PAGE
from ..stores.interface import EventLog, Instances
from ..stores.values import Row, Span

_FIRST_ENTRIES = 16
_EVENTS = 500


def journal_of(
    store: Instances, row: Row, first: int = 1, last: int | None = None
) -> Iterator[StoredEntry]:
    """A row's entries from `first` to `last`, or to its end. Pruned ones are left out.

    The pages start small and grow, as many callers stop early.
    """
    first = max(first, 1)
    last = row.version if last is None else min(last, row.version)
    size = _FIRST_ENTRIES
    while first <= last:
        span = Span(row.saga, row.id, row.born, first, min(first + size - 1, last))
        (page,) = store.journal([span])
        yield from (read_entry(entry.position, entry.doc, entry.event) for entry in page)
        first = span.last + 1
        size = min(4 * size, LARGEST_PAGE)


def logged_events(
    store: EventLog, *, after: int = 0, correlation: str | None = None
) -> Iterator[Event]:
    """The events after a position of the log, or only those that have a correlation id."""
    while page := store.log(after, _EVENTS, correlation):
        yield from (event for _, event in page)
        after = page[-1][0]
