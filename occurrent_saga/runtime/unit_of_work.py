"""One attempt at one commit: load instances, give them to the engine, and store what changed."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from ..engine.change import Change, NeedHistory, Refusal
from ..engine.inputs import Input
from ..engine.instance import EMPTY, InstanceState
from ..engine.keys import holders, take_keys
from ..engine.messages import RESERVED_PREFIX, Message
from ..engine.observations import Observation
from ..engine.registry import Registry
from ..engine.step import step
from ..model.errors import ConflictError, SagaError
from ..model.events import Key
from ..stores.interface import LockedError, RefusedError, Store
from ..stores.values import Batch, Claim, Entry, Row, Span
from .cache import BYTES_PER_ENTRY, HISTORY_BYTES, Cache, Loaded
from .key_rows import write_keys
from .lane_rows import changed_lanes, instance_and_lane, lane_key, write_lane
from .rows import LARGEST_PAGE, Ownership, history_of, instance_of, is_spent, row_of

BATCH = 1000
"""The most events, timers or outcomes in one commit."""
BATCH_BYTES = 16 * 2**20
"""The most that a commit reads or writes, unless it is for a single item."""
_SHORT_SPAN = 16
"""The most entries of a journal that are fetched only because another instance needs its own."""


class RequestRefused(SagaError):
    """The engine refuses a request, and nothing has changed."""


class UnitOfWork:
    """Nothing is locked while it decides. Its commit fails if what it read has changed since."""

    __slots__ = (
        "_cache",
        "_max_bytes",
        "_peers",
        "_previous",
        "_resubscribed",
        "_room",
        "batch",
        "contended",
        "is_careful",
        "is_retry",
        "keeps_following",
        "lane_claims",
        "loaded",
        "locked",
        "moves_timers",
        "now",
        "observations",
        "parents_to_tell",
        "published",
        "queues",
        "reaches_further",
        "sagas",
        "store",
        "was_displaced",
    )

    def __init__(
        self,
        registry: Registry,
        store: Store,
        cache: Cache,
        now: int,
        previous: "UnitOfWork | None",
        *,
        is_careful: bool,
        max_bytes: int | None,
    ) -> None:
        """`previous` is the attempt that lost a race, if this is not the first."""
        self.sagas = registry.sagas
        self._cache = cache
        self._previous = previous
        self._max_bytes = max_bytes
        self._room = max_bytes or sys.maxsize
        """How many more bytes of entries it may write."""
        self._peers: dict[str, tuple[Iterator[Loaded], int]] = {}
        """By saga: the instances left to consider for reading ahead, and how many to take."""
        self._resubscribed: dict[tuple[Key, str], None] = {}
        """Instances, each with a subscription that it has taken or given up."""
        self.store = store
        self.now = now
        self.is_retry = previous is not None
        self.is_careful = is_careful or previous is not None
        """Whether to look everything up first, and not to leave it to the commit to object."""
        self.batch = Batch()
        self.loaded: dict[Key, Loaded] = {}
        self.locked: frozenset[Key] = frozenset()
        """Rows that open transactions are known to have locked, if it is not to wait for them."""
        self.lane_claims: dict[Key, Ownership] = {}
        """For the rows of lanes that a worker has."""
        self.published: list[Message] = []
        """The events that instances and handlers have given, until they are delivered."""
        self.reaches_further = False
        """Whether it changes instances that a worker could just as well reach later."""
        self.keeps_following: bool = previous is not None and previous.keeps_following
        """Whether to keep broadcasts, and what follows from events, for a worker."""
        self.parents_to_tell: set[Key] = set()
        """The instances to which one of those is addressed by a child."""
        self.observations: list[Observation] = []
        self.queues: dict[tuple[str, str, bool], int] = {}
        """Those to which the commit adds a row for any worker to claim, with its `ready`."""
        self.moves_timers = False
        self.contended: Collection[Key] = ()
        """The instances that another writer changed during the previous attempt."""
        self.was_displaced = False
        """Whether another writer reserved one of them."""

    def load(
        self,
        keys: Iterable[Key],
        *,
        fresh: bool = False,
        new: bool = False,
        claims: Mapping[Key, Claim] = EMPTY,
    ) -> None:
        """Fill `loaded`. An instance that is not stored has no `row`.

        With `fresh`, no cached copy is trusted. With `new`, one that is not cached is expected not
        to exist. `claims` have the revisions that the store has just reported.
        """
        loaded = self.loaded
        take = self._cache.take
        earlier = self._previous.loaded if self._previous else EMPTY
        trusting = not (fresh or self.is_careful)
        wanted: dict[Key, Loaded | None] = {}
        for key in keys:
            if key in loaded or key in wanted:
                continue
            if earlier and key in earlier:
                cached: Loaded | None = earlier[key].outdated(self.sagas[key[0]])
            else:
                cached = take(key)
            if not (trusting and (cached or new)):
                wanted[key] = cached
            elif cached is None:
                loaded[key] = self._absent(key)
            elif cached.is_outdated or not (row := cached.row):
                wanted[key] = cached
            elif not claims or (claim := claims.get(key)) is None:
                loaded[key] = cached
            elif claim.revision == row.revision and claim.born == row.born:
                cached.is_confirmed = True
                loaded[key] = cached
            else:
                wanted[key] = cached
        if wanted:
            self._fetch(wanted)

    def _fetch(self, wanted: dict[Key, Loaded | None]) -> None:
        rows = self.store.load(list(wanted), self._max_bytes)
        if self._previous:
            rows = self._after_lost_race(rows, self._previous)
        for row in rows:
            key = row.saga, row.id
            if cached := wanted.pop(key):
                self.loaded[key] = cached.updated(self.sagas[row.saga], row)
            else:
                instance = instance_of(row)
                self.loaded[key] = Loaded(row.saga, row, instance, instance, {})
        for key in wanted:
            self.loaded[key] = self._absent(key)

    def _absent(self, key: Key) -> Loaded:
        instance = InstanceState(key[1])
        return Loaded(key[0], None, instance, instance, {})

    def _after_lost_race(self, rows: list[Row], previous: "UnitOfWork") -> list[Row]:
        """Reserve the rows over which this has lost twice, so that a busy writer cannot starve it.

        A writer that lost only to a reservation makes none itself, so two never displace each other
        for ever.
        """
        changed = []
        for row in rows:
            before = previous.loaded.get(row.key)
            if before and before.row and before.row.revision != row.revision:
                if (before.row.version, before.row.progress) == (row.version, row.progress):
                    self.was_displaced = True
                else:
                    changed.append(row.key)
        self.contended = {*self.contended, *changed}
        if again := [key for key in changed if key in previous.contended]:
            try:
                return [row for row in rows if row.key not in again] + self.store.reserve(again)
            except LockedError:
                if not self.batch.wait:  # Otherwise the commit waits for the lock.
                    raise
        return rows

    def instance(self, key: Key, *, new: bool = False) -> InstanceState:
        """For following a key to its holder. A key's row is never cached."""
        if key not in self.loaded:
            previous = self._previous.loaded if self._previous else EMPTY
            self.load([key, *previous] if key in previous else [key], new=new)
        elif not key[1].startswith(RESERVED_PREFIX):
            # It may be older than the key's row, so the commit checks it as it would a cached copy.
            self.loaded[key].weight |= 1
        return self.loaded[key].instance

    def step(self, key: Key, input: Input, now: int) -> Change:
        self.load([key])
        return self.apply(self.loaded[key], input, now, takes_keys=False)

    def apply(self, loaded: Loaded, input: Input, now: int, takes_keys: bool = True) -> Change:
        """Give the engine an input, and whatever it has to know about history and keys."""
        change = step(self.sagas[loaded.saga], loaded.instance, input, now, loaded.history)
        if type(change) is not Change or change.subscriptions:
            change = self._with_what_it_needs(loaded, input, now, change)
        loaded.instance = instance = change.instance
        for stored in change.entries:
            born = self.now if loaded.row is None else loaded.row.born
            event = stored.event if stored.logged else None
            self.batch.entries.append(
                Entry(loaded.saga, instance.id, born, stored.position, stored.text, event)
            )
            loaded.history[stored.position] = stored
            size = len(stored.text) + BYTES_PER_ENTRY
            loaded.history_bytes += size if event is None else size + len(event.body)
            self._room -= size
            if self._room < 0:
                raise RefusedError("The batch is too large for one commit.")
        if change.replies:
            self.published += change.replies
            if (parent := instance.progress.parent) and instance.progress.ended:
                self.parents_to_tell.add((parent.saga, parent.id))
        if change.observations:
            self.observations += change.observations
        if change.subscriptions:
            key = loaded.saga, instance.id
            self._resubscribed |= {(key, it): None for it in change.subscriptions}
            if takes_keys:
                take_keys(self, change)
        return change

    def _with_what_it_needs(
        self, loaded: Loaded, input: Input, now: int, answer: Change | NeedHistory | Refusal
    ) -> Change:
        """Repeat a step until it has its history, and knows who holds the keys that it takes."""
        saga = self.sagas[loaded.saga]
        known: dict[str, str] = {}
        while True:
            if isinstance(answer, Change):
                if not (found := holders(self, answer)):
                    return answer
                known |= found
            # A user's function may have changed the state in place, unless that holds only events.
            if not saga.has_memory:
                loaded.instance = loaded.instance.without_state()
            if isinstance(answer, Refusal):
                raise RequestRefused(answer.reason)
            if isinstance(answer, NeedHistory):
                self._read_with_peers(loaded, answer.first, answer.last)
            answer = step(saga, loaded.instance, input, now, loaded.history, known)

    def _read_with_peers(self, loaded: Loaded, first: int, last: int) -> None:
        """Fetch part of a journal, and the same part for some other instances of its saga.

        The instances of a batch tend to need the same history. Each request takes more of them
        than the last, so a batch needs few requests, and a lone need wastes nothing.
        """
        saga = loaded.saga
        if last - first >= _SHORT_SPAN:
            return self.read_ahead([(loaded, first, last)])
        peers, count = self._peers.get(saga) or (iter(list(self.loaded.values())), 0)
        lacking = (
            peer
            for peer in peers
            if peer.saga == saga and peer is not loaded and first not in peer.history
            if peer.row and peer.row.version >= first
        )
        group = [loaded, *islice(lacking, count)]
        self.read_ahead([(member, first, last) for member in group])
        size = sum([member.history_bytes for member in group]) // len(group)
        self._peers[saga] = peers, min(4 * len(group), HISTORY_BYTES // (size or 1))

    def read_ahead(self, wanted: Sequence[tuple[Loaded, int, int]]) -> None:
        """Fetch parts of many journals in one request, each from one position to another."""
        spans = []
        for loaded, first, last in wanted:
            assert loaded.row
            last = min(max(last, first + loaded.page - 1), loaded.row.version)
            spans.append(Span(loaded.row.saga, loaded.row.id, loaded.row.born, first, last))
        pages = self.store.journal(spans) if spans else []
        for (loaded, _, _), span, page in zip(wanted, spans, pages, strict=True):
            if len(page) <= span.last - span.first and loaded.row:
                self._verify([loaded.row])  # It may have been removed since it was read.
            loaded.history |= history_of(span, page)
            size = sum([len(it.doc) + len(it.event.body if it.event else "") for it in page])
            size += BYTES_PER_ENTRY * len(page)
            loaded.history_bytes += size
            fitting = HISTORY_BYTES * len(page) // (size or 1)
            loaded.page = max(min(4 * loaded.page, LARGEST_PAGE, fitting), 1)

    def discard(self) -> None:
        """Leave the commit with nothing to store."""
        self.loaded.clear()
        self.published.clear()
        self._resubscribed.clear()
        self.observations.clear()
        self.batch = Batch()

    def commit(self, turn: int, write: Callable[[Batch], None]) -> None:
        """`turn` is the first of the places to give to the instances that queue anew."""
        if self._resubscribed:
            write_keys(self, self._resubscribed)
        batch = self.batch
        written = []
        rows = []
        unverified = []
        removed = set()
        lanes = dict.fromkeys(self.lane_claims)
        now = self.now
        for key, loaded in self.loaded.items():
            instance = loaded.instance
            stored = loaded.stored
            old = loaded.row
            claim = loaded.claim
            progress = instance.progress
            if (
                progress is stored.progress
                and claim is None
                and (instance.version, instance.needs) == (stored.version, stored.needs)
            ):
                if not loaded.is_confirmed and old and loaded.weight:
                    unverified.append(old)
                continue
            if progress.lanes or stored.progress.lanes:
                lanes |= {lane_key(key, name): None for name in changed_lanes(loaded)}
            saga = self.sagas[loaded.saga]
            row = row_of(saga, stored, instance, old, now, turn, claim)
            turn += 1
            written.append(loaded)
            rows.append(row)
            if progress.ended and is_spent(saga, instance):
                removed.add(key)
                batch.removed += [row] if old else []
            elif claim is not None:
                batch.worked.append(row)
            elif old is not None:
                batch.changed.append(row)
            else:
                batch.created.append(row)
            if row.ready is not None and row.owner is None:
                self.queues.setdefault((row.saga, row.queue, row.delayed), row.ready)
            elif row.due != (old and old.due):
                self.moves_timers = True
        if self.locked and any(row.key in self.locked for row in rows):
            raise LockedError("An open transaction has locked an instance.")
        if lanes:
            self._write_lanes(list(lanes), turn)
        if unverified:
            self._verify(unverified)
        if removed:
            batch.entries = [it for it in batch.entries if (it.saga, it.id) not in removed]
        batch.durable = batch.durable or bool(batch.events or batch.entries or batch.kept)
        if (
            batch.worked
            or batch.durable
            or batch.changed
            or batch.removed
            or batch.routed
            or batch.created
        ):
            write(batch)
        for loaded, row in zip(written, rows, strict=True):
            loaded.row = row

    def _write_lanes(self, keys: list[Key], first_turn: int) -> None:
        stored = {row.key: row for row in self.store.load(keys)}
        for turn, key in enumerate(keys, first_turn):
            old = stored.get(key)
            if key in self.lane_claims and not (old and old.owner == self.batch.worker):
                raise ConflictError("Another worker has taken a lane.")
            loaded = self.loaded[instance_and_lane(key)[0]]
            row = write_lane(
                self.batch, key, self.sagas[key[0]], loaded, old, self.lane_claims, turn
            )
            if row and row.ready is not None and row.owner is None:
                self.queues.setdefault((row.saga, row.queue, row.delayed), row.ready)

    def _verify(self, rows: list[Row]) -> None:
        """An answer from a cached copy must be as true as one that was written."""
        found = {(it.key, it.born, it.revision) for it in self.store.load([it.key for it in rows])}
        if any((row.key, row.born, row.revision) not in found for row in rows):
            raise ConflictError("Another writer changed an instance.")
