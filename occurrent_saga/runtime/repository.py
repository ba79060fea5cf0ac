"""Load, decide, commit: the one way in which a runner changes its store.

A commit names the revisions that it was decided on. If another writer came first it is refused
whole, and decided again on what is stored now. So threads and processes share no lock.
"""

import os
from collections.abc import Callable, Sequence
from itertools import count
from random import random
from time import monotonic, sleep
from typing import TypeVar

from msgspec.structs import replace

from ..engine.change import Change
from ..engine.inputs import Proceed
from ..engine.journal import UNREAD
from ..engine.registry import Registry
from ..engine.step import step
from ..model.errors import ConflictError, SagaError, StoreError
from ..model.events import Key
from ..stores.interface import LockedError, RefusedError, RewoundError, Store
from ..stores.values import Claim, Queue, Row
from .cache import Cache
from .clock import Clock, microsecond_clock
from .group_commit import GroupCommit
from .locks import Locks
from .observe import Observer, announce
from .unit_of_work import BATCH_BYTES, UnitOfWork

T = TypeVar("T")
R = TypeVar("R")

_ATTEMPTS_BEFORE_SPLITTING = 2
_PAUSE_WHEN_DISPLACED = 0.005
_CONTENDED_FOR = 5.0
_MOST_CONTENDED = 100
_EVENTS_PER_COMMIT = 100
"""How many events cost about as much as a commit does."""
_LONG_HISTORY = 100


class Repository:
    def __init__(
        self, registry: Registry, store: Store, clock: Clock, observer: Observer | None
    ) -> None:
        self.registry = registry
        self.store = store
        self.clock = clock
        self.now = microsecond_clock(clock)
        self.observer = observer
        self.locks = Locks(store)
        self.closed = False
        self.exchanged = 0
        """The work of commits in which kept events published more that had to be kept."""
        self.inputs = 0
        """How many journal entries have been committed here, which is about one for each input."""
        self.rewinds = 0
        """How often the store has said that it may have lost commits."""
        self.contended: dict[Key, float] = {}
        """Instances over which a race was lost lately, each with the time to forget that."""
        self.on_news: Callable[[dict[Queue, int]], None] = lambda queues: None
        """Told of each commit that moves a timer, keeps an event, or adds to the given queues."""
        self.deliver: Callable[[UnitOfWork], None]
        """Delivers the events in `unit.published`. Set once, before any work."""
        self._cache = Cache(self.registry.sagas)
        self._commits = GroupCommit(store)
        self._turn = 0
        self._pid = os.getpid()

    def check_open(self) -> None:
        if self.closed:
            raise SagaError("This runner is closed.")
        if os.getpid() != self._pid:
            raise SagaError("This runner was made before a fork. Make one in each process.")

    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    def transact(
        self,
        work: Callable[[UnitOfWork], R],
        *,
        wait: bool = True,
        within: Store | None = None,
        can_split: bool = False,
    ) -> R:
        """Run `work` and commit what it changed, again and again until no other writer is first.

        `within` is the store as part of a user's transaction. With `can_split`, it gives up early,
        or if the commit grows too large, so that the caller can try smaller ones.

        Without `wait`, `work` should pass over `unit.locked`, or else it raises `LockedError`.
        """
        unit = None
        has_asked = wait  # Which rows are locked.
        for attempt in count(1):
            commits = self._commits
            cache = self._cache
            unit = UnitOfWork(
                self.registry,
                within or self.store,
                cache,
                self.now(),
                previous=unit,
                is_careful=within is not None,  # A refused commit may cost the user's transaction.
                max_bytes=BATCH_BYTES if can_split else None,
            )
            if not wait:
                unit.batch.wait = False
                unit.locked = self.locks.known()
            try:
                result = work(unit)
                if unit.published:
                    self.deliver(unit)
                if cache is not self._cache:
                    raise RewoundError("The store was rewound during this attempt.")
                if unit.was_displaced:
                    sleep(_PAUSE_WHEN_DISPLACED)
                turn = max(self._turn, unit.now)
                self._turn = turn + len(unit.loaded)
                read = [loaded.row for loaded in unit.loaded.values()] if within else []
                if unit.reaches_further and within is None:
                    unit.batch.wait = False
                unit.commit(turn, within.commit if within else commits.commit)
                break
            except ConflictError as error:
                if isinstance(error, RewoundError):
                    unit.loaded.clear()
                    if commits is self._commits:
                        self.rewind()
                if can_split and attempt >= _ATTEMPTS_BEFORE_SPLITTING:
                    self._keep_histories(unit, cache, within)
                    raise
                sleep(random() * min(max(attempt - 3, 0), 20) / 1000)
            except (LockedError, RefusedError) as error:
                if isinstance(error, LockedError) and unit.reaches_further and within is None:
                    unit.keeps_following = True  # The lock may be on one of those.
                    continue
                if isinstance(error, LockedError) and not has_asked:
                    has_asked = True
                    if self.locks.learn(unit.loaded):
                        continue
                self._keep_histories(unit, cache, within)
                raise
        assert unit
        if within is None:
            cache.keep(unit.loaded)
            self.inputs += len(unit.batch.entries)
            if unit.batch.routed and unit.batch.kept and unit.batch.events:
                self.exchanged += max(len(unit.batch.events), _EVENTS_PER_COMMIT)
            self._spread_news(unit)
        else:
            self._keep_committed_histories(unit, cache, read)
        if unit.observations:
            announce(unit.observations, self.observer)
        return result

    def transact_all(
        self,
        items: Sequence[T],
        work: Callable[[UnitOfWork, Sequence[T]], list[R]],
        into: list[R],
        *,
        on_failure: Callable[[T, StoreError], list[R]] | None = None,
        wait: bool = True,
        within: Store | None = None,
        whole: bool = True,
    ) -> None:
        """Commit items in order: all together if that works, or else in halves.

        What `work` gives is added to `into` after each commit. `on_failure` is given each single
        item that the store refuses, or finds locked. Unless `whole`, items that are too large
        for one commit are cut down to the first that fit.
        """
        try:
            into += self.transact(
                lambda unit: work(unit, items), wait=wait, within=within, can_split=len(items) > 1
            )
        except (ConflictError, LockedError, RefusedError) as error:
            if wait and isinstance(error, LockedError):
                raise  # The store has waited for as long as it may.
            if len(items) <= 1:
                if not (items and on_failure):
                    raise
                into += on_failure(items[0], error)
                return
            is_cut = not whole and isinstance(error, RefusedError)
        else:
            return
        # Outside the handler, whose traceback holds all that the failed attempt built.
        for half in (items[: len(items) // 2], items[len(items) // 2 :])[: 1 if is_cut else 2]:
            self.transact_all(
                half, work, into, on_failure=on_failure, wait=wait, within=within, whole=whole
            )

    def cached_call(self, key: Key, claim: Claim, proceed: Proceed, now: int) -> Change | None:
        """The answer to `proceed`, if that is a call, changes nothing, and needs only the cache."""
        if (loaded := self._cache.peek(key)) is None or loaded.is_outdated:
            return None
        # Without its state, which another thread may be using. Read before the row, which is newer.
        instance = loaded.stored
        if instance.state is not UNREAD or instance.unknown_fields or instance.earlier:
            instance = replace(instance, state=UNREAD, unknown_fields=None, earlier=None)
        row = loaded.row
        if row is None or row.revision != claim.revision or row.born != claim.born:
            return None
        change = step(self.registry.sagas[loaded.saga], instance, proceed, now, loaded.history)
        return (
            change
            if type(change) is Change and change.instance is instance and change.call
            else None
        )

    def rewind(self) -> None:
        """The store may have lost its last commits."""
        self._commits.is_rewound = True
        self._cache = Cache(self.registry.sagas)
        self._commits = GroupCommit(self.store)
        self.rewinds += 1
        self.on_news({})

    def _keep_histories(self, unit: UnitOfWork, cache: Cache, within: Store | None) -> None:
        """After a failure, so that the next attempt need not read them again."""
        self._note_contended(unit)
        if within is None:
            cache.keep({key: it.outdated(unit.sagas[it.saga]) for key, it in unit.loaded.items()})

    def _keep_committed_histories(
        self, unit: UnitOfWork, cache: Cache, read: list[Row | None]
    ) -> None:
        """A user's transaction may yet be rolled back, so only what others can see is cached."""
        long = {row.key: row for row in read if row and row.version > _LONG_HISTORY}
        for committed in self.store.load(list(long)) if long else ():
            key = committed.key
            if known := unit.loaded[key].as_of(unit.sagas[committed.saga], committed, long[key]):
                cache.keep({key: known})

    def _note_contended(self, unit: UnitOfWork) -> None:
        until = monotonic() + _CONTENDED_FOR
        recent = self.contended | dict.fromkeys(unit.contended, until)
        self.contended = dict(list(recent.items())[-_MOST_CONTENDED:])

    def _spread_news(self, unit: UnitOfWork) -> None:
        if unit.contended:
            self._note_contended(unit)
        if unit.queues or unit.moves_timers or unit.batch.kept or unit.batch.routed:
            self.on_news({Queue(*queue): ready for queue, ready in unit.queues.items()})
