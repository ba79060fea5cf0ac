"""A working copy of one instance: what was loaded, what has changed, and the row to commit."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from traceback import format_exception, format_exception_only
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from ..model.errors import StoreError, UnreadableError
from ..model.inputs import NO_METADATA, Metadata
from ..model.moments import to_moment
from ..model.text import to_json
from ..model.trail import Trail
from ..codec import Leftovers
from ..stores.interface import ACTIVE, COMPLETED, EARLY, GONE, PARKED, Event, Key, Row
from .catalog import Definition, Program
from .journal import Doc, EffectDoc, Journal, Line, Read
from .ledger import Ledger, Shape, read_ledger, read_shape
from .messages import Message, metadata_of
from .observe import LOGGED, Kind, Observation

AT_ONCE = 2**59
"""Taken off the time at which work became ready. The order stays, and no clock can be behind it."""

UNREAD: Any = object()


class Outgoing(Struct, gc=False):
    """An unsent command."""

    position: int
    number: int
    """Among the commands of its journal entry."""
    doc: EffectDoc
    cause: Metadata
    command: Any = UNREAD
    """Kept only if no handler can change it. Any other is read anew for each attempt."""


class WorkingCopy:
    __slots__ = (
        "_earlier",
        "_failed_read",
        "_head",
        "_state",
        "_trail",
        "dirty",
        "journal",
        "key",
        "ledger",
        "leftovers",
        "needs",
        "notes",
        "observed",
        "owner",
        "program",
        "row",
        "shape",
        "stale",
        "step",
        "text",
    )

    def __init__(
        self,
        program: Program,
        key: Key,
        row: Row | None,
        read: Read,
        now: int,
        observed: bool = False,
    ) -> None:
        self.program, self.key, self.row, self.observed = program, key, row, observed
        self.dirty = self.stale = False
        self.notes: list[Observation] | None = None
        self.leftovers: Leftovers | None = None
        self._state = UNREAD
        self._head: deque[Outgoing] | None = None
        """The first of the unsent commands, as far as they are in memory."""
        self._trail: Trail | None = None
        self._earlier: tuple[Trail, Row] | None = None
        self._failed_read: Exception | None = None
        if row:
            self.ledger, self.shape = read_ledger(row.ledger), read_shape(row.shape)
            self.journal = Journal(row.saga, row.id, row.born, row.version, read)
            self.text, self.step, self.needs, self.owner = row.state, row.step, row.needs, row.owner
        else:
            self.ledger, self.shape = Ledger(), Shape()
            self.journal = Journal(key[0], key[1], now, 0, read)
            self.text, self.step, self.needs, self.owner = None, "", 0, None

    @property
    def id(self) -> str:
        return self.key[1]

    def definition(self) -> Definition:
        shape, program = self.shape, self.program
        if not shape.version:
            return program.latest
        definition = program.versions.get(shape.version)
        if definition is None:
            raise UnreadableError(f"Version {shape.version} of {program.name!r} is not registered.")
        if definition.saga.outline.rigid and definition.fingerprint != shape.fingerprint:
            raise UnreadableError(f"The steps of {program.name!r} differ from those it began on.")
        return definition

    def state(self) -> Any:
        if self._state is UNREAD:
            self._state = self._read_state(self.definition())
        return self._state

    def _read_state(self, definition: Definition) -> Any:
        saga, ledger, data = definition.saga, self.ledger, json.decode(self.text or "null")
        if (self.step or None) not in definition.steps:
            raise UnreadableError(f"Saga {saga.name!r} has no step {self.step!r}.")
        self.leftovers = definition.serializer.leftovers() if self.is_foreign() else None
        state = definition.serializer.read(data, self.leftovers)
        if saga.attach is None:
            return state
        if self._earlier:
            trail, row = self._earlier
            trail.rewrite(read_ledger(row.ledger).heard, list(self._inputs(row.version + 1)))
            trail.fetch = self._first_inputs
        else:
            trail = Trail([], ledger.heard, self._first_inputs)
        self._trail, self._earlier = trail, None
        return saga.attach(state, trail, ledger.heard)

    def is_foreign(self) -> bool:
        """Whether another release may have written fields that this one does not know."""
        return self.ledger.foreign or self.shape.edition not in (0, self.program.edition)

    def is_outranked(self) -> bool:
        return self.shape.edition > self.program.edition

    def is_left(self) -> bool:
        """Whether it waits for a newer release."""
        return self.needs > self.program.edition

    def fetch_events(self) -> None:
        if self._trail:
            self._trail.events()

    def fetch_start(self) -> None:
        if self._trail:
            self._trail.first()

    def will_look_back(self) -> bool:
        """Whether the next reaction may have to fetch the event that began the instance."""
        return self._state is UNREAD and bool(self.row and self.program.latest.saga.attach)

    def forget_state(self) -> None:
        """Read it anew next time: code that raised may have changed it first."""
        self._state, self._trail = UNREAD, None

    def is_copy_of(self, row: Row) -> bool:
        """Whether this is that very row, but for who has claimed it."""
        return not self.stale and self.row is not None and replace(self.row, owner=row.owner) == row

    def inherit(self, old: "WorkingCopy") -> None:
        """Reuse the events that an outdated copy has read, so only the newer ones are fetched."""
        if old.row and self.row and old.row.born == self.row.born:
            self._earlier = (old._trail, old.row) if old._trail else old._earlier

    def _inputs(self, first: int) -> Iterator[Any]:
        for line in self.journal.lines(first):
            if line.doc.kind == "applied" and not line.doc.timer:
                yield self.message(line).value

    def _first_inputs(self, count: int) -> list[Any]:
        try:
            inputs = list(islice(self._inputs(1), count))
            if len(inputs) < count:
                raise UnreadableError("This instance's history has been pruned.")
        except (StoreError, UnreadableError) as error:
            self._failed_read = error
            raise
        return inputs

    def check_reads(self) -> None:
        """A reaction that swallowed a failed read has decided on events that it did not see."""
        if error := self._failed_read:
            self._failed_read = None
            raise error

    def read_input(self, event: Event, logged: bool, leftovers: Leftovers | None = None) -> Any:
        serializer = self.program.events if logged else self.definition().serializer
        return serializer.read(json.decode(event.body), leftovers)

    def message(self, line: Line) -> Message:
        assert line.event
        value = self.read_input(line.event, line.logged)
        return Message(value, line.event, metadata_of(line.event), line.logged, line.doc.call)

    def write(self, doc: Doc, message: Message | None = None) -> int:
        """Append to the journal."""
        self.dirty = True
        if message is None:
            return self.journal.append(doc)
        doc.call = message.call
        return self.journal.append(doc, message.event, message.logged)

    def note(
        self, kind: Kind, now: int, name: str, metadata: Metadata = NO_METADATA, **more: Any
    ) -> None:
        if self.observed or kind in LOGGED:
            at = to_moment(now)
            self.notes = self.notes or []
            self.notes.append(Observation(kind, at, *self.key, name, metadata, **more))

    def fault(self, side: str, subject: str, error: Exception, now: int) -> None:
        """Park the instance, or leave it alone if a newer release may be able to run it."""
        self.check_store(error)
        self.forget_state()
        if isinstance(error, UnreadableError) and self.is_outranked():
            self.needs, self.dirty = self.shape.edition, True
            self.note("left", now, subject, error=type(error).__name__)
        else:
            self.park(side, {"subject": subject, **describe(error)}, now)

    def check_store(self, error: Exception) -> None:
        failed, self._failed_read = self._failed_read, None
        for each in (failed, error):
            if isinstance(each, StoreError):
                raise each

    def park(self, side: str, trouble: dict[str, Any], now: int) -> None:
        self.ledger.troubles = {**self.ledger.troubles, side: trouble}
        self.write(Doc("parked", now, side=side, trouble=trouble))
        self.note("parked", now, trouble["subject"], error=trouble["class"])

    def status(self) -> str:
        ledger = self.ledger
        if ledger.troubles or ledger.attention:
            return PARKED
        if ledger.ended:
            return COMPLETED if self.shape.version and not self.is_spent() else GONE
        return ACTIVE if self.shape.version or ledger.waiting else EARLY

    def is_spent(self) -> bool:
        """Whether this is a transient instance with nothing left to do."""
        return self.program.transient and self.ledger.is_done()

    def to_row(self, now: int, turn: int) -> Row:
        ledger, journal, old, shape = self.ledger, self.journal, self.row, self.shape
        text, ready, review = to_json(ledger).decode(), None, False
        if ledger.waiting and not ledger.troubles:
            ready = turn - AT_ONCE
        elif ledger.unsent and "command" not in ledger.troubles:
            ready = turn - AT_ONCE if ledger.retry_at is None else ledger.retry_at
        elif ledger.review_at is not None and not ledger.troubles:
            ready, review = ledger.review_at, True
        if old and text == old.ledger:
            ready = old.ready  # It was only handed back, so it keeps its place in the queue.
        needs, owner = self.needs if self.needs and self.is_left() else 0, self.owner
        revision = old.revision + 1 if old else 1
        if old and not journal.fresh:
            return replace(
                old,
                revision=revision,
                ready=ready,
                needs=needs,
                review=review,
                ledger=text,
                owner=owner,
            )
        if self.program.edition > shape.edition:
            shape.edition = self.program.edition
        shape.timers = tuple(ledger.timers) if ledger.timers else ()
        return Row(
            journal.saga,
            journal.id,
            journal.born,
            revision,
            journal.length,
            self.status(),
            self.step,
            to_json(shape).decode(),
            now,
            ledger.next_due() if ledger.timers and not ledger.troubles else None,
            self.text,
            ready,
            needs,
            review,
            text,
            owner,
        )

    def committed(self, row: Row) -> int:
        """Gives roughly the bytes that the commit added to the journal."""
        journal, self.row, self.dirty = self.journal, row, False
        weight, journal.weight = journal.weight, 0
        journal.fresh = journal.page = None
        return weight


def describe(error: BaseException) -> dict[str, str]:
    """An error as storable text of bounded size."""
    name, lines = type(error).__name__, format_exception(error)
    summary = "".join(format_exception_only(error)).strip()
    return {"class": name, "error": printable(summary), "traceback": printable("".join(lines))}


def printable(text: str, limit: int = 16_000) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
