"""The instances that a runner has in memory. A thread takes one out for as long as it uses it."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from ..engine.instance import InstanceState
from ..engine.journal import StoredEntry
from ..engine.reading import remembered
from ..engine.registry import SagaVersions
from ..model.events import Key
from ..stores.values import Row
from .rows import LARGEST_PAGE, Ownership, instance_of

_GENERATION_BYTES = 16 * 2**20
_BYTES_PER_INSTANCE = 600
BYTES_PER_ENTRY = 300
HISTORY_BYTES = 2 * 2**20
"""How much of one instance's journal is fetched, or kept in memory, ahead of need."""
_MOST_ENTRIES = 2 * LARGEST_PAGE
_MOST_BYTES = 2 * HISTORY_BYTES


class Loaded(Struct, eq=False, gc=False):
    """An instance in memory, with what is known of its journal.

    The garbage collector does not see it. So it only names its saga, whose handlers may lead back
    to the runner.
    """

    saga: str
    row: Row | None
    stored: InstanceState
    """As in `row`."""
    instance: InstanceState
    """With the changes that are not yet committed."""
    history: dict[int, StoredEntry | None]
    history_bytes: int = 0
    event_bytes: int = 0
    """Of the entries that have left `history`, if its state may still hold their events."""
    page: int = 4
    """How many entries to fetch next time."""
    weight: int = 0
    """The bytes that the cache has counted for it. 0 if `row` has just been read."""
    is_outdated: bool = False
    """Known to be behind the store. It is only good for its history."""

    is_confirmed: bool = False
    """Whether the store has just reported the revision of this cached copy."""
    claim: Ownership | None = None
    """If given, it is written as a worker's."""

    def outdated(self, saga: SagaVersions) -> "Loaded":
        """A copy with nothing that is uncommitted, or that a failed attempt may have changed."""
        version = self.stored.version
        earlier = remembered(saga, self.instance, self.stored)
        stored = replace(self.stored.without_state(), earlier=earlier)
        history = {position: it for position, it in self.history.items() if position <= version}
        return replace(self, stored=stored, instance=stored, history=history, is_outdated=True)

    def as_of(self, saga: SagaVersions, committed: Row, read: Row) -> "Loaded | None":
        """An outdated copy that stands for `committed`, if this was made from that or a successor.

        `read` is the row that this was loaded from, which its own transaction has locked since.
        """
        if committed.born != read.born or committed.version > read.version:
            return None
        return replace(self, row=committed, stored=instance_of(committed)).outdated(saga)

    def updated(self, saga: SagaVersions, row: Row) -> "Loaded":
        """For a row that was just read, with as much of this as still holds."""
        old = self.row
        if old and old.born == row.born and old.revision == row.revision and not self.is_outdated:
            self.row = row
            self.weight = 0
            return self
        instance = instance_of(row)
        if not old or old.born != row.born or old.version > row.version:
            return Loaded(self.saga, row, instance, instance, {})
        known = self if self.is_outdated else self.outdated(saga)
        instance = replace(instance, earlier=known.stored.earlier)
        return Loaded(
            self.saga,
            row,
            instance,
            instance,
            known.history,
            known.history_bytes,
            known.event_bytes,
            known.page,
        )

    def trim(self, saga: SagaVersions) -> None:
        """Let go of the entries that no command or waiting input will soon need."""
        progress = self.instance.progress
        position = min((it.outbox for it in self.instance.lanes.values()), default=progress.inbox)
        history = self.history
        before = self.history_bytes
        self.history = {}
        self.history_bytes = 0
        while position and (stored := history.get(position)) and len(self.history) < LARGEST_PAGE:
            self.history[position] = stored
            self.history_bytes += stored.size + BYTES_PER_ENTRY
            position = position + 1 if self.history_bytes < HISTORY_BYTES else 0
        if saga.has_memory or progress.summarised:
            self.event_bytes += before - self.history_bytes


class Cache:
    """Two generations: when the young one is full, the old one goes.

    It has no lock. A race between threads can only miscount its size until the next generation.
    """

    def __init__(self, sagas: Mapping[str, SagaVersions]) -> None:
        self._sagas = sagas
        self._young: dict[Key, Loaded] = {}
        self._old: dict[Key, Loaded] = {}
        self._weight = 0

    def take(self, key: Key) -> Loaded | None:
        if loaded := self._young.pop(key, None):
            self._weight -= loaded.weight
            return loaded
        return self._old.pop(key, None)

    def peek(self, key: Key) -> Loaded | None:
        """Only to read. Another thread may take it at any moment."""
        return self._young.get(key) or self._old.get(key)

    def keep(self, instances: Mapping[Key, Loaded]) -> None:
        """Each must be as it is stored, or outdated. Those that are done are let go."""
        # One that is heavier than a generation would otherwise push out all others, each time.
        heaviest = _GENERATION_BYTES // 2
        young = self._young
        total = self._weight
        for key, loaded in instances.items():
            progress = loaded.instance.progress
            if progress.unsent or progress.waiting or progress.lanes:
                if len(loaded.history) > _MOST_ENTRIES or loaded.history_bytes > _MOST_BYTES:
                    loaded.trim(self._sagas[loaded.saga])
            elif progress.ended:
                continue
            elif loaded.history:
                loaded.history.clear()
                if self._sagas[loaded.saga].has_memory:
                    loaded.event_bytes += loaded.history_bytes
                loaded.history_bytes = 0
            if (row := loaded.row) is None:
                continue
            size = 2 * (len(row.state or "") + len(row.progress)) + _BYTES_PER_INSTANCE
            size += loaded.history_bytes + loaded.event_bytes
            loaded.weight = size = size if size < heaviest else heaviest
            loaded.stored = loaded.instance
            if loaded.claim or loaded.is_confirmed:
                loaded.claim = None
                loaded.is_confirmed = False
            total += size
            if total > _GENERATION_BYTES:
                self._old = young
                self._young = young = {}
                total = size
            young[key] = loaded
        self._weight = total
