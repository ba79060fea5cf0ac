"""The instances that a runner has in memory. A thread takes one out for as long as it uses it."""

from msgspec import Struct
from msgspec.structs import replace

from ..engine.instance import InstanceState
from ..engine.journal import StoredEntry
from ..engine.reading import earlier_events
from ..engine.registry import SagaVersions
from ..model.events import Key
from ..stores.values import Row
from .rows import LARGEST_PAGE, instance_of

_GENERATION_BYTES = 16 * 2**20
_BYTES_PER_INSTANCE = 1200
BYTES_PER_ENTRY = 300
HISTORY_BYTES = 2 * 2**20
"""How much of one instance's journal is fetched, or kept in memory, ahead of need."""


class Loaded(Struct):
    """An instance in memory, with what is known of its journal."""

    saga: SagaVersions
    row: Row | None
    stored: InstanceState
    """As in `row`."""
    instance: InstanceState
    """With the changes that are not yet committed."""
    history: dict[int, StoredEntry | None]
    is_fresh: bool = True
    """Whether the store was seen to have `row` during the present unit of work."""
    is_cached: bool = False
    """Whether `row` is from an earlier unit of work, so that its `owner` may have changed."""
    is_outdated: bool = False
    """Known to be behind the store. It is only good for its history."""
    history_bytes: int = 0
    event_bytes: int = 0
    """Of the events that its state may hold."""
    page: int = 4
    """How many entries to fetch next time."""
    weight: int = 0
    """The bytes that the cache has counted for it."""

    def outdated(self) -> "Loaded":
        """A copy with nothing that is uncommitted, or that a failed attempt may have changed."""
        version = self.stored.version
        earlier = earlier_events(self.saga, self.instance, self.stored)
        stored = replace(self.stored.without_state(), earlier=earlier)
        history = {position: it for position, it in self.history.items() if position <= version}
        return replace(self, stored=stored, instance=stored, history=history, is_outdated=True)

    def as_of(self, committed: Row, read: Row) -> "Loaded | None":
        """An outdated copy that stands for `committed`, if this was made from that or a successor.

        `read` is the row that this was loaded from, which its own transaction has locked since.
        """
        if committed.born != read.born or committed.version > read.version:
            return None
        return replace(self, row=committed, stored=instance_of(committed)).outdated()

    def updated(self, row: Row) -> "Loaded":
        """For a row that was just read, with as much of this as still holds."""
        old = self.row
        if old and old.born == row.born and old.revision == row.revision and not self.is_outdated:
            return replace(self, row=row, is_fresh=True, is_cached=False)
        instance = instance_of(row)
        if not old or old.born != row.born or old.version > row.version:
            return Loaded(self.saga, row, instance, instance, {})
        known = self if self.is_outdated else self.outdated()
        instance = replace(instance, earlier=known.stored.earlier)
        return Loaded(
            self.saga,
            row,
            instance,
            instance,
            known.history,
            history_bytes=known.history_bytes,
            event_bytes=known.event_bytes,
            page=known.page,
        )

    def trim(self) -> None:
        """Let go of the entries that no command or waiting input will soon need."""
        progress = self.instance.progress
        if not (progress.unsent or progress.waiting):
            self.history.clear()
            self.history_bytes = 0
        elif len(self.history) > 2 * LARGEST_PAGE or self.history_bytes > 2 * HISTORY_BYTES:
            position = progress.outbox if progress.unsent else progress.inbox
            history, self.history, self.history_bytes = self.history, {}, 0
            while len(self.history) < LARGEST_PAGE and self.history_bytes < HISTORY_BYTES:
                if (stored := history.get(position)) is None:
                    break
                self.history[position] = stored
                self.history_bytes += stored.size + BYTES_PER_ENTRY
                position += 1


class Cache:
    """Two generations: when the young one is full, the old one goes.

    It has no lock. A race between threads can only miscount its size until the next generation.
    """

    def __init__(self) -> None:
        self._young: dict[Key, Loaded] = {}
        self._old: dict[Key, Loaded] = {}
        self._weight = 0

    def take(self, key: Key) -> Loaded | None:
        if loaded := self._young.pop(key, None):
            self._weight -= loaded.weight
            return loaded
        return self._old.pop(key, None)

    def put(self, key: Key, loaded: Loaded) -> None:
        if not loaded.row:
            return
        size = 2 * len(loaded.row.state or "") + 2 * len(loaded.row.progress)
        size += loaded.history_bytes + loaded.event_bytes + _BYTES_PER_INSTANCE
        # One that is heavier than a generation would otherwise push out all others, each time.
        loaded.weight = size if size < _GENERATION_BYTES // 2 else _GENERATION_BYTES // 2
        loaded.is_fresh = False
        loaded.is_cached = True
        if self._weight + loaded.weight > _GENERATION_BYTES:
            self._old, self._young, self._weight = self._young, {}, 0
        self._young[key] = loaded
        self._weight += loaded.weight
