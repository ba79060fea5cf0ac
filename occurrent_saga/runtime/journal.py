"""One instance's journal: everything that happened to it, in order.

The inbox and the outbox are cursors into it, so neither is ever stored or rewritten as a whole.
"""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeAlias

import orjson
from orjson import Fragment

from ..model.effects import CancelTimeout, Effect, Issue, StartTimeout, StartTimeoutAt
from ..model.inputs import Metadata
from ..model.moments import MICROSECOND, to_micros, to_moment
from ..stores.interface import Entry, Event, Span
from .messages import checked_headers, checked_id

Page: TypeAlias = list[tuple[Entry, Event | None]]
Read: TypeAlias = Callable[[Sequence[Span]], list[Page]]


class Line(NamedTuple):
    """An entry, parsed. `event` is its input; `logged` says whether that is an event of the log."""

    position: int
    doc: dict[str, Any]
    event: Event | None
    logged: bool


class Outgoing(NamedTuple):
    position: int
    number: int
    """Among the commands of its journal entry."""
    issue: Issue | dict[str, Any]
    """Or as it is stored."""
    cause: Metadata


class Journal:
    __slots__ = ("_read", "born", "fresh", "id", "length", "page", "saga", "weight")

    def __init__(self, saga: str, id: str, born: int, length: int, read: Read) -> None:
        self.saga, self.id, self.born, self.length, self._read = saga, id, born, length, read
        self.fresh: Page | tuple[()] = ()
        """Appended, and not yet committed."""
        self.weight = 0
        """Roughly the bytes of those entries and their events."""
        self.page: Page | tuple[()] = ()
        """Committed entries that were fetched ahead of need."""

    def append(self, doc: dict[str, Any], event: Event | None = None, logged: bool = False) -> int:
        source = id = None
        if event and logged:
            source, id = event.source, event.id
        elif event:
            doc["input"], doc["meta"] = Fragment(event.body), event[:2] + event[3:]
        self.length += 1
        text = orjson.dumps(doc).decode()
        entry = Entry(self.saga, self.id, self.born, self.length, source, id, text)
        self.fresh = fresh = self.fresh or []
        fresh.append((entry, event if logged else None))
        self.weight += len(text) + (len(event.body) if event else 0)
        return self.length

    def span(self, first: int, count: int) -> Span:
        last = min(first + count - 1, self.length - len(self.fresh))
        return Span(self.saga, self.id, self.born, first, last)

    def lines(self, first: int = 1) -> Iterator[Line]:
        """From a position to the present end, fetched in pages that grow as the reader goes on."""
        size, last = 4, self.length
        while first <= last:
            page = _from(self.fresh, first) or _from(self.page, first)
            page = page or self._read([self.span(first, size)])[0]
            if not page:
                return  # Pruned.
            for entry, event in page:
                if entry.position <= last:
                    yield _parse(entry, event)
            first, size = page[-1][0].position + 1, min(size * 4, 1000)


def _from(page: Page | tuple[()], position: int) -> Page:
    if not page or position < page[0][0].position:
        return []
    start = position - page[0][0].position
    return list(page[start : start + 64])


def _parse(entry: Entry, event: Event | None) -> Line:
    doc = orjson.loads(entry.doc)
    if meta := doc.get("meta"):
        body = orjson.dumps(doc["input"]).decode()
        return Line(entry.position, doc, Event._make([*meta[:2], body, *meta[2:]]), False)
    return Line(entry.position, doc, event, event is not None)


def issue_doc(issue: Issue, command: str) -> dict[str, Any]:
    doc: dict[str, Any] = {"issue": Fragment(command)}
    if issue.target is not None:
        doc["target"] = checked_id(issue.target, "A command's target")
    if issue.request_id is not None:
        doc["request_id"] = checked_id(issue.request_id, "A command's request_id")
    if issue.headers is not None:
        doc["headers"] = orjson.loads(checked_headers(issue.headers))
    return doc


def is_as_stored(issue: Issue, doc: dict[str, Any]) -> bool:
    """Whether an issue's options are immutable, and just as they will be read back."""
    return len(doc) == 1 or (
        issue.headers is None
        and issue.target is doc.get("target")
        and issue.request_id is doc.get("request_id")
    )


def parsed(doc: dict[str, Any]) -> dict[str, Any]:
    """A doc as it will be read back."""
    read: dict[str, Any] = orjson.loads(orjson.dumps(doc))
    return read


def timer_doc(effect: StartTimeout | StartTimeoutAt, now: int) -> dict[str, Any]:
    name = checked_id(effect.name, "A timer's name")
    if isinstance(effect, StartTimeoutAt):
        doc: dict[str, Any] = {"arm": name, "due": to_micros(effect.at)}
    else:
        after = effect.after // MICROSECOND
        doc = {"arm": name, "due": now + after, "after": after}
    if not _FIRST <= doc["due"] <= _LAST:
        raise ValueError(f"Timer {name!r} would be due outside the years 1 to 9999.")
    return doc


def effect_of(doc: dict[str, Any], read: Callable[[Any], Any]) -> Effect:
    if "issue" in doc:
        return issue_of(doc, read(doc["issue"]))
    if "cancel" in doc:
        return CancelTimeout(doc["cancel"])
    if "after" in doc:
        return StartTimeout(doc["arm"], doc["after"] * MICROSECOND)
    return StartTimeoutAt(doc["arm"], to_moment(doc["due"]))


def issue_of(doc: dict[str, Any], command: object) -> Issue:
    get = doc.get
    return Issue(
        command, target=get("target"), request_id=get("request_id"), headers=get("headers")
    )


_FIRST, _LAST = (to_micros(it.replace(tzinfo=UTC)) for it in (datetime.min, datetime.max))  # noqa: DTZ901
