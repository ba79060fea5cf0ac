"""What an instance is waiting for, and who its relatives are, for the terminal and the browser."""

from contextlib import suppress
from functools import cached_property

from attrs import frozen
from msgspec import json

from .. import Issue, Reader, Status, UnreadableError
from ..engine.reading import inbox
from ..model.events import Key
from ..model.moments import to_micros
from ..model.text import is_storable
from ..operations.children import children_of
from ..operations.commands import Commands
from ..operations.reader import key_of
from ..runtime.rows import instance_of, read
from ..stores.values import VISIBLE, Row
from .formatting import counted
from .sending import standing, tone_of
from .timeline import effect_words, input_name, status_label, why_failed
from .values import inline

SHOWN = 20
NO_WORKER = "No worker is running, so nothing is sent or applied until one starts."


@frozen
class Pending:
    """An unsent command or a waiting input, with the version of the entry that has it."""

    version: int
    what: str
    note: str = ""
    tone: str = ""
    is_parked: bool = False


@frozen
class Relative:
    key: Key
    status: str
    """As `status_label` gives it. Empty if the store has no such instance."""

    def __str__(self) -> str:
        return f"{' '.join(self.key)} ({self.status or 'not in the store'})"


class Situation:
    """An instance as of one reading of its row. Each list has only its first `SHOWN` items."""

    def __init__(self, reader: Reader, row: Row) -> None:
        self._reader = reader
        self._row = row
        self.instance = reader.instance_in(row)

    @cached_property
    def failure(self) -> str:
        return why_failed(self._reader.store, self._row, self.instance)

    @cached_property
    def commands(self) -> list[Pending]:
        return [
            Pending(
                version=it.version,
                what=" ".join(effect_words(Issue(it.command, lane=it.lane or None))),
                note=standing(it),
                tone=tone_of(it),
                is_parked=it.status == "parked",
            )
            for it in Commands(self._reader, self._row).unsent(SHOWN)
        ]

    @cached_property
    def inputs(self) -> list[Pending]:
        with suppress(UnreadableError):
            found = read(self._reader.store, None, self._row, lambda it: [*inbox(it, SHOWN)])
            return [Pending(it.position, _input(it.event.body)) for it in found if it.event]
        return []

    def subject_at(self, version: int) -> str:
        """The words for the waiting input, or the parked command, that is in this entry."""
        parked = (it for it in self.commands if it.is_parked)
        return next((it.what for it in (*self.inputs, *parked) if it.version == version), "")

    @cached_property
    def parent(self) -> Relative | None:
        return self._relative(self.instance.parent) if self.instance.parent else None

    @cached_property
    def children(self) -> list[Relative]:
        keys = children_of(self._reader.store, self._row, SHOWN)
        return list(map(self._relative, keys))

    def _relative(self, key: Key) -> Relative:
        instance = self._reader.instance(*key)
        return Relative(key, status_label(instance) if instance else "")

    @cached_property
    def has_work(self) -> bool:
        """Whether a worker has something to do for it now."""
        state = instance_of(self._row)
        now = to_micros(self._reader.clock.now())
        return any(due is not None and due <= now for due in (state.ready_at, state.due))

    @cached_property
    def lacks_worker(self) -> bool:
        return self.has_work and not self._reader.live_workers()

    @property
    def is_cancelling(self) -> bool:
        return self.instance.cancelled and self.instance.status is not Status.COMPLETED

    @cached_property
    def notes(self) -> list[str]:
        """Sentences about events that it has not applied, other than its waiting inputs."""
        notes = []
        if held := self._row.held:
            fate = "held for its start" if self._row.state is None else "never applied"
            notes.append(f"{counted(held, 'event')} in its timeline {_are(held)} {fate}.")
        if kept := self._reader.store.count_kept().get(self.instance.saga):
            notes.append(
                f"{counted(kept, 'event')} for this saga {_are(kept)} waiting for a worker, "
                "which alone can tell the instance."
            )
        return notes


def situation_of(reader: Reader, saga: str, id: str) -> Situation | None:
    """None if there is no such instance."""
    rows = reader.store.load([key_of(saga, id)]) if is_storable(saga) else []
    return next((Situation(reader, row) for row in rows if row.status in VISIBLE), None)


def _are(count: int) -> str:
    return "is" if count == 1 else "are"


def _input(body: str) -> str:
    data = json.decode(body)
    is_ours = isinstance(data, dict) and str(data.get("$type")).startswith("saga.")
    return input_name(data) if is_ours else inline(data)
