"""One commit for the small batches that threads have ready at the same time.

Each thread has decided its own batch, so a slow reaction delays no other. One of them, the leader,
commits all that wait. If the store refuses them together, each thread commits its own.
"""

from copy import copy
from threading import Lock, get_ident, main_thread

from ..model.errors import ConflictError, StoreError
from ..stores.interface import Instances, LockedError, RefusedError, RewoundError
from ..stores.values import Batch

_MOST_ENTRIES = 20
"""A batch with more gains little from sharing, and would delay the others."""
_PATIENCE = 0.1
"""Seconds to wait for the commit that is under way. After that a thread commits by itself."""
_CUT_SHORT = "A commit that this call shared was interrupted. It may or may not be stored."


class _Member:
    __slots__ = ("batch", "error", "is_stored", "signal")

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.is_stored = False
        self.error: StoreError | None = None
        self.signal = Lock()
        """Released when its batch has been tried, or when it is made the leader."""
        self.signal.acquire()


class GroupCommit:
    def __init__(self, store: Instances) -> None:
        self._store = store
        self._lock = Lock()
        self._waiting: list[_Member] = []
        self._leader: _Member | None = None
        self.is_rewound = False
        """Once the store has lost commits, the batches that were decided before are refused."""

    def commit(self, batch: Batch) -> None:
        # A signal handler's exception can end the main thread's commit, so it carries no others.
        if get_ident() != main_thread().ident and _can_share(batch):
            member = _Member(batch)
            self._share(member)
            if member.is_stored:
                return
            if member.error:
                raise copy(member.error) from member.error.__cause__
        self._write(batch)

    def _write(self, batch: Batch) -> None:
        if self.is_rewound:
            raise RewoundError("The store was rewound during this attempt.")
        try:
            self._store.commit(batch)
        except RewoundError:
            self.is_rewound = True
            raise

    def _share(self, member: _Member) -> None:
        try:
            with self._lock:
                if is_first := self._leader is None:
                    self._leader = member
                else:
                    self._waiting.append(member)
            if not (is_first or member.signal.acquire(timeout=_PATIENCE) or self._leave(member)):
                member.signal.acquire()
            if self._leader is member:
                self._lead(member)
        except BaseException:
            self._leave(member)
            self._hand_over(member)
            raise

    def _leave(self, member: _Member) -> bool:
        """False if a leader has taken its batch, or it has been made the leader."""
        with self._lock:
            if is_waiting := member in self._waiting:
                self._waiting.remove(member)
        return is_waiting

    def _hand_over(self, leader: _Member) -> None:
        with self._lock:
            if self._leader is leader:
                self._leader = self._waiting.pop(0) if self._waiting else None
                if self._leader:
                    self._leader.signal.release()

    def _lead(self, leader: _Member) -> None:
        with self._lock:
            members = [leader, *self._waiting]
            self._waiting = []
        group = _without_rivals(members)
        error: StoreError | None = StoreError(_CUT_SHORT)
        is_stored = False
        try:
            self._write(_merged([member.batch for member in group]))
            is_stored = True
        except (ConflictError, LockedError, RefusedError) as refusal:
            error = refusal if len(group) == 1 and not isinstance(refusal, LockedError) else None
        except StoreError as failure:
            error = failure
        finally:
            for member in group:
                member.is_stored = is_stored
                member.error = error
            self._hand_over(leader)
            for member in members[1:]:
                member.signal.release()


def _without_rivals(members: list[_Member]) -> list[_Member]:
    """Of those that write the same row or event, only the first can succeed."""
    group = []
    written: set[object] = set()
    for member in members:
        batch = member.batch
        keys = [(row.saga, row.id) for row in batch.created + batch.changed]
        keys += [(event.source, event.id) for event in batch.events]
        if written.isdisjoint(keys):
            written.update(keys)
            group.append(member)
    return group


def _can_share(batch: Batch) -> bool:
    is_plain = not (batch.worker or batch.removed or batch.kept or batch.routed or batch.emptied)
    return is_plain and len(batch.entries) + len(batch.events) <= _MOST_ENTRIES


def _merged(batches: list[Batch]) -> Batch:
    """It waits for no lock, as that would hold up all of them."""
    generations = [batch.generation for batch in batches if batch.generation is not None]
    return Batch(
        events=[event for batch in batches for event in batch.events],
        entries=[entry for batch in batches for entry in batch.entries],
        created=[row for batch in batches for row in batch.created],
        changed=[row for batch in batches for row in batch.changed],
        generation=min(generations, default=None),
        none_kept_for=sorted({saga for batch in batches for saga in batch.none_kept_for}),
        durable=any(batch.durable for batch in batches),
        wait=False,
    )
