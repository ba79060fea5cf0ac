"""One instance's journal: everything that happened to it, in order.

The inbox and the outbox are cursors into it, so neither is ever stored or rewritten as a whole.
"""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, TypeAlias

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from ..model.effects import CancelTimeout, Effect, Issue, StartTimeout, StartTimeoutAt
from ..model.moments import MICROSECOND, to_micros, to_moment
from ..model.text import to_json
from ..stores.interface import Entry, Event, Span
from .messages import Timing, checked_headers, checked_id

Read: TypeAlias = Callable[[Sequence[Span]], list[list[Entry]]]

_ABSENT = Raw()
_FIRST, _LAST = (to_micros(it.replace(tzinfo=UTC)) for it in (datetime.min, datetime.max))  # noqa: DTZ901


class EffectDoc(Struct, gc=False, omit_defaults=True):
    """An effect as it is stored. It has one of `issue`, `cancel` and `arm`."""

    issue: Raw = _ABSENT
    target: str | None = None
    request_id: str | None = None
    headers: dict[str, str] | None = None
    cancel: str = ""
    arm: str = ""
    due: int = 0
    after: int | None = None

    def effect(self, read: Callable[[Any], Any]) -> Effect:
        if self.issue:
            command, target = read(json.decode(self.issue)), self.target
            return Issue(command, target=target, request_id=self.request_id, headers=self.headers)
        if self.cancel:
            return CancelTimeout(self.cancel)
        if self.after is None:
            return StartTimeoutAt(self.arm, to_moment(self.due))
        return StartTimeout(self.arm, self.after * MICROSECOND)


def issue_doc(issue: Issue, command: str) -> EffectDoc:
    doc = EffectDoc(Raw(command))
    if issue.target is not None:
        doc.target = checked_id(issue.target, "A command's target")
    if issue.request_id is not None:
        doc.request_id = checked_id(issue.request_id, "A command's request_id")
    if issue.headers is not None:
        doc.headers = json.decode(checked_headers(issue.headers))
    return doc


@lru_cache(maxsize=1024, typed=True)
def timer_name(name: str) -> str:
    return checked_id(name, "A timer's name")


def timer_doc(effect: StartTimeout | StartTimeoutAt, now: int) -> EffectDoc:
    doc = EffectDoc(arm=timer_name(effect.name))
    if isinstance(effect, StartTimeout):
        doc.after = effect.after // MICROSECOND
        doc.due = now + doc.after
    else:
        doc.due = to_micros(effect.at)
    if not _FIRST <= doc.due <= _LAST:
        raise ValueError(f"Timer {doc.arm!r} would be due outside the years 1 to 9999.")
    return doc


class Doc(Struct, gc=False, omit_defaults=True):
    """What an entry says. Its `kind` decides which of the other fields it has."""

    kind: str
    at: int
    timer: str | None = None
    """The one whose firing is the input."""
    effects: Sequence[EffectDoc] = ()
    state: Raw = _ABSENT
    step: str | None = None
    input: Raw = _ABSENT
    meta: Event | None = None
    """With `input` as its body: an input that is not an event of the log."""
    call: Timing | None = None
    number: int = 0
    """Of its first command, among those of the input that caused them."""
    doubt: bool = False
    side: str = "command"
    trouble: dict[str, str] | None = None
    audit: dict[str, str] | None = None


class Line(Struct, frozen=True, gc=False):
    """An entry, parsed. `event` is its input; `logged` says whether that is an event of the log."""

    position: int
    doc: Doc
    event: Event | None
    logged: bool


class Journal(Struct, gc=False):
    saga: str
    id: str
    born: int
    length: int
    read: Read
    fresh: list[Entry] | None = None
    """Appended, and not yet committed."""
    weight: int = 0
    """Roughly the bytes of those entries and their events."""
    page: list[Entry] | None = None
    """Committed entries that were fetched ahead of need."""

    def append(self, doc: Doc, event: Event | None = None, logged: bool = False) -> int:
        if event and logged:
            self.weight += len(event.body)
        elif event:
            doc.input, doc.meta, event = Raw(event.body), replace(event, body=""), None
        text = to_json(doc).decode()
        self.length = position = self.length + 1
        self.weight += len(text)
        entry = Entry(self.saga, self.id, self.born, position, text, event)
        if self.fresh:
            self.fresh.append(entry)
        else:
            self.fresh = [entry]
        return position

    def span(self, first: int, count: int) -> Span:
        last = min(first + count - 1, self.length - len(self.fresh or ()))
        return Span(self.saga, self.id, self.born, first, last)

    def lines(self, first: int = 1) -> Iterator[Line]:
        """From a position to the present end, fetched in pages that grow as the reader goes on."""
        size, last = 4, self.length
        while first <= last:
            page = _from(self.fresh, first) or _from(self.page, first)
            page = page or self.read([self.span(first, size)])[0]
            if not page:
                return  # Pruned.
            for entry in page:
                if entry.position <= last:
                    yield _parse(entry)
            first, size = page[-1].position + 1, min(size * 4, 1000)


def _from(page: list[Entry] | None, position: int) -> list[Entry]:
    if not page or position < page[0].position:
        return []
    start = position - page[0].position
    return page[start : start + 64]


_read_doc = json.Decoder(Doc).decode


def _parse(entry: Entry) -> Line:
    doc = _read_doc(entry.doc)
    if doc.meta:
        return Line(entry.position, doc, replace(doc.meta, body=str(doc.input, "utf-8")), False)
    return Line(entry.position, doc, entry.event, entry.event is not None)
