"""What an operator can do. Each request is one commit, and leaves an audit record."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, overload

from attrs import field, frozen
from returns.result import Failure, Result, Success

from ..engine.children import could_not_start
from ..engine.correlation import route
from ..engine.inputs import (
    CancelRequest,
    EventRejected,
    MigrateRequest,
    Proceed,
    Request,
    ResolveRequest,
    RetryRequest,
    SkipRequest,
    Snapshot,
)
from ..engine.instance import read_requirements
from ..engine.messages import decode, is_addressed
from ..engine.migration import CALL_UNDER_WAY
from ..engine.reading import inbox, message_of
from ..engine.reconciling import reconciling_calls
from ..model.errors import ConflictError, UnreadableError
from ..model.events import Key
from ..model.inputs import Decision, FailedNoEffect, SagaId, Succeeded
from ..model.moments import before, require_duration
from ..runtime.cache import Loaded
from ..runtime.delivery import by_key
from ..runtime.directory import live_editions
from ..runtime.executor import Control
from ..runtime.lane_rows import lane_key
from ..runtime.observe import log
from ..runtime.rows import read, scan
from ..runtime.runner import Runner
from ..runtime.unit_of_work import BATCH, RequestRefused, UnitOfWork
from ..stores.interface import LockedError, RefusedError
from ..stores.values import ACTIVE, PARKED, VISIBLE, Kept, Query
from .editions import longest_holds
from .erasure import erase
from .held import drop_held
from .key_cleanup import drop_orphaned_keys
from .reader import key_of
from .views import Instance

if TYPE_CHECKING:
    from ..runtime.async_runner import AsyncRunner

Answer = Result[Instance | None, str]
"""The instance afterwards, or None if nothing is left of it; or why nothing was done."""

_APPLY_INPUTS = Proceed(calls=False)


@frozen
class MigrationReport:
    """`refused` gives the reason for each instance that stays as it was."""

    migrated: int
    refused: Mapping[str, str] = field(hash=False)
    dry_run: bool


class Admin:
    """With `at_version`, a request is refused unless the instance is still at that version.

    Commands that a request frees are sent by the next `run_pending`, or by a started runner.
    Inputs that it frees are applied at once. With `apply_inputs=False` they too are left to a
    worker, which is right for a process that may have older code than the workers.
    """

    def __init__(
        self, runner: "Runner | AsyncRunner", *, actor: str, apply_inputs: bool = True
    ) -> None:
        if not isinstance(actor, str) or not actor.strip():
            raise ValueError("Admin needs actor=, the name that its audit records will carry.")
        self.actor = actor
        self._applies_inputs = apply_inputs
        self._runner = runner if isinstance(runner, Runner) else runner.sync
        self._repository = self._runner.services.repository
        self._store = self._repository.store
        self._sagas = self._repository.registry.sagas

    @overload
    def retry(self, saga_name: str) -> Result[int, str]: ...
    @overload
    def retry(
        self, saga_name: str, saga_id: SagaId, *, at_version: int | None = None
    ) -> Answer: ...
    def retry(
        self, saga_name: str, saga_id: SagaId | None = None, *, at_version: int | None = None
    ) -> Answer | Result[int, str]:
        """Try again what parked an instance.

        With no id, it retries all of a saga's and gives their number. That leaves alone each call
        that may have happened and must not be repeated, each early event that is in doubt, and each
        instance that an open transaction has locked.
        """
        if saga_id is not None:
            return self._request(key_of(saga_name, saga_id), at_version, RetryRequest(self.actor))
        if saga_name not in self._sagas:
            return Failure(f"This runner has no saga {saga_name!r}.")
        request = RetryRequest(self.actor, only_safe=True)
        parked = scan(self._store, Query(statuses=(PARKED,), saga=saga_name))
        keys: Iterable[Key] = (row.key for row in parked)
        retried = 0
        for _ in range(2):  # A lock may only be a worker's, for a moment.
            locked = []
            for key in keys:
                try:
                    retried += isinstance(self._request(key, None, request, wait=False), Success)
                except LockedError:
                    locked.append(key)
            keys = locked
        return Success(retried)

    def skip(self, saga_name: str, saga_id: SagaId, *, at_version: int | None = None) -> Answer:
        """Drop the input, timer or command that parked an instance, and go on."""
        return self._request(key_of(saga_name, saga_id), at_version, SkipRequest(self.actor))

    def cancel(
        self,
        saga_name: str,
        saga_id: SagaId,
        *,
        at_version: int | None = None,
        etag: str | None = None,
    ) -> Answer:
        """End an instance, dropping its timers, inputs and unsent commands.

        A saga that takes `CancelRequested`, as every transaction does, is sent that instead.
        With the `etag` of an `Instance`, it is refused if a command has since left or been begun.

        A transaction's queued step is withdrawn, unless it is idempotent: that one might have been
        called before a crash, so it is run and then undone. If a saga has an `on_late`, its waiting
        inputs count as late. A call that a worker has already claimed may still be made.
        """
        key = key_of(saga_name, saga_id)
        return self._request(key, at_version, CancelRequest(self.actor), etag=etag)

    def resolve(
        self,
        saga_name: str,
        saga_id: SagaId,
        decision: Decision,
        *,
        at_version: int,
        item: int | str | None = None,
    ) -> Answer:
        """Decide an uncertain call, from evidence gathered when the instance was `at_version`.

        In a fan-out, `item` is the item's index or the call's name. It is needed if several are in
        doubt, or others are still being called.
        """
        if type(at_version) is not int:
            return Failure("A decision needs at_version=, the version that the evidence is for.")
        request = ResolveRequest(self.actor, decision, item=item)
        return self._request(key_of(saga_name, saga_id), at_version, request)

    def reconcile(self, saga_name: str, saga_id: SagaId) -> Answer:
        """Ask the saga's reconciler about an uncertain call, and act on its decision.

        Of several items that are in doubt, it settles the first about which it has one.
        """
        key = key_of(saga_name, saga_id)
        try:
            row = self._repository.transact(lambda unit: self._find(unit, key, None).row)
            assert row
            calls = read(self._store, self._sagas[saga_name], row, reconciling_calls)
        except (RequestRefused, UnreadableError) as refusal:
            return _failure(key, refusal)
        if not calls:
            return _failure(key, "It has no call of unknown outcome, or its saga no reconciler.")
        for call in calls:
            outcome = self._runner.services.executor.perform(call, Control(copy_context()))
            if isinstance(outcome.decision, Succeeded | FailedNoEffect):
                break
        if outcome.decision is None:
            why = outcome.fault.error if outcome.fault else "It could not be called."
            return _failure(key, f"The reconciler failed: {why}")
        request = ResolveRequest(self.actor, outcome.decision, "reconcile", call.command.item)
        return self._request(key, row.version, request)

    def migrate(
        self,
        saga_name: str,
        fn: Callable[[Snapshot], Snapshot],
        *,
        from_version: int,
        to_version: int | None = None,
        dry_run: bool = False,
        progress: Callable[[int], object] | None = None,
    ) -> Result[MigrationReport, str]:
        """Move live instances to `to_version`, or the highest. Run it again to take up the rest."""
        self._repository.check_open()
        if (saga := self._sagas.get(saga_name)) is None:
            return Failure(f"This runner has no saga {saga_name!r}.")
        to_version = to_version or saga.latest.saga.version
        if from_version == to_version or not {from_version, to_version} <= saga.versions.keys():
            return Failure(
                f"The runner needs both versions of {saga_name!r}, and they must differ."
            )
        if to_version < from_version:
            return Failure("A migration goes to a newer version.")
        request = MigrateRequest(self.actor, to_version, fn)

        def work(unit: UnitOfWork, keys: Sequence[Key]) -> list[tuple[str, str | None]]:
            """Gives each id with the reason for its refusal, if there is one."""
            unit.load(keys, fresh=True)
            results = []
            for key in keys:
                loaded = unit.loaded[key]
                instance = loaded.instance
                if instance.requirements.version == from_version and not instance.progress.ended:
                    results.append((key[1], _migrate(unit, loaded, request)))
            if dry_run:
                unit.discard()
            return results

        rows = scan(self._store, Query(statuses=(ACTIVE, PARKED), saga=saga_name))
        keys = (it.key for it in rows if read_requirements(it.requirements).version == from_version)
        migrated = 0
        refused: dict[str, str] = {}
        while batch := list(islice(keys, 200)):
            results: list[tuple[str, str | None]] = []
            self._repository.transact_all(
                batch, work, results, on_failure=lambda key, error: [(key[1], str(error))]
            )
            migrated += sum(why is None for _, why in results)
            refused |= {id: why for id, why in results if why}
            if progress:
                progress(len(batch))
        return Success(MigrationReport(migrated=migrated, refused=refused, dry_run=dry_run))

    def retire(self, saga_name: str) -> Result[int, str]:
        """Stop keeping events for a saga that is gone, and give the number that are dropped.

        If this runner has the saga, only its newer releases are retired, as after a rollback, and
        no event is dropped. A runner that starts with what was retired brings it back.
        """
        self._repository.check_open()
        own = self._sagas.get(saga_name)
        while True:
            registrations = self._store.editions()
            gone = [
                edition
                for edition in live_editions(registrations)
                if edition.saga == saga_name and (own is None or edition.number > own.edition)
            ]
            with suppress(ConflictError):
                for generation, edition in enumerate(gone, len(registrations) + 1):
                    self._store.register(edition._replace(generation=generation, retired=True))
                break
        if own:
            return (
                Success(0)
                if gone
                else Failure(
                    f"This runner has the newest release of {saga_name!r}, so it is not gone."
                )
            )
        if not any(edition.saga == saga_name for edition in registrations):
            return Failure(f"The store has no saga {saga_name!r}.")
        dropped = 0
        while self._store.kept(saga_name, 1):
            dropped += self._repository.transact(partial(self._drop_kept, saga_name))
        log.warning(
            "%s retired saga %r, and dropped %d kept events.", self.actor, saga_name, dropped
        )
        return Success(dropped)

    def _drop_kept(self, saga_name: str, unit: UnitOfWork) -> int:
        """Drop a batch of kept events, and tell a parent of each child that now cannot start."""
        registry = self._repository.registry
        unit.batch.routed = kept = self._store.kept(saga_name, BATCH)
        unit.batch.durable = True
        for message in (decode(registry.events, it.event) for it in kept if is_addressed(it.event)):
            if message.value.kind == "spawn":
                why = f"saga {saga_name!r} was retired."
                unit.published.append(
                    could_not_start(
                        registry.child_values, message, message.value.id or "", why, unit.now
                    )
                )
        return len(kept)

    def prune(
        self, older_than: timedelta, *, forget_after: timedelta | None = None
    ) -> Result[int, str]:
        """Remove the history of instances completed `older_than` ago, and give their number.

        Their ids and their events' stay, so that duplicates and late starts are still recognised:
        for ever, or until they are `forget_after` old.

        It also removes the events that no remaining history names, and early events that have
        waited that long and longer than their `hold_early`. Events that wait for a key are never
        pruned. An instance that is forgotten loses the keys that it kept for `on_late`.
        """
        self._repository.check_open()
        now = self._repository.now()
        cutoff = before(now, require_duration(older_than, "older_than"))
        forget = None
        if forget_after is not None:
            if require_duration(forget_after, "forget_after") < older_than:
                return Failure("forget_after must be at least as long as older_than.")
            forget = before(now, forget_after)
        holds = longest_holds(self._store)
        held_since = {saga: before(now, hold) - 1 for saga, hold in holds.items()}
        pruned = self._store.prune(cutoff, forget, held_since)
        if forget is not None and drop_orphaned_keys(self._repository, forget):
            pruned += self._store.prune(cutoff, forget, held_since)  # The events that they named.
        return Success(pruned)

    def erase(self, saga_name: str, saga_id: SagaId) -> Result[int, str]:
        """Remove a completed instance and its children for good, and give their number.

        Their events lose their content, unless another instance has them too. The events' ids stay,
        so that repeats are still duplicates. The audit record is in `Reader.erasures`.

        On SQLite it then rewrites the whole file, while other writers wait. If it is interrupted or
        raises `StoreError`, call it again: it clears the files even if the instance is gone.

        One commit removes all its runs, with their states, commands, errors, audits and keys. It is
        refused while the instance or a child is live, has unsent commands, has an event or a result
        on its way, or has not started and only holds early events. These remain:

        - Each event's source, id and times, until `prune` forgets them.
        - An event that another instance has, or that waits for a worker or a key. One that another
          instance has is emptied when the last of them is erased or pruned.
        - An event that no journal ties to the instance, until it is pruned: one that only stateless
          sagas took, or one whose envelope had its own correlation or causation id.
        - A surviving parent's record of the child's id, start and result.
        - A child that has restarted, if its parent was pruned or is stateless.
        - Old bytes: none in a SQLite file or its WAL. On PostgreSQL they stay until VACUUM FULL, in
          `pg_statistic` until the next ANALYZE and its vacuum, and in the WAL, archives and
          standbys.

        A transaction that is begun again under an erased id is a new run, with new idempotency
        keys. A `key=` function's get the suffix `-again<N>`. For that, a digest of the id stays
        until `prune` forgets it.

        SQLite needs free disk space of up to twice the file's size. Erasing five related instances
        among 100,000 took 1.1 s on SQLite (94 MiB), 0.2 s on PostgreSQL and 0.7 s in memory. Among
        5,000 it took 0.09 s, 0.02 s and 0.02 s. These are medians of three, on two shared cores.
        """
        self._repository.check_open()
        key = key_of(saga_name, saga_id)
        if saga_name not in self._sagas:
            return _failure(key, "This runner has no such saga.")
        try:
            erased = self._repository.transact(partial(erase, key, self.actor, self._sagas))
        except (RequestRefused, RefusedError) as refusal:
            return _failure(key, refusal)
        self._store.scrub()
        if not erased:
            return _failure(key, "There is no such instance, or it has been erased.")
        return Success(erased)

    def drop_held(
        self,
        saga_name: str,
        event_id: SagaId | None = None,
        *,
        source: str = "",
        older_than: timedelta | None = None,
    ) -> Result[int, str]:
        """Drop events that `Reader.held` lists, so that no instance gets them. Gives their number.

        Name one by its id and `source`, or all that arrived `older_than` ago. They stay in the log,
        so repeats are still duplicates. The audit record is in `Reader.erasures`.
        """
        return drop_held(self._repository, self.actor, saga_name, event_id, source, older_than)

    def _find(self, unit: UnitOfWork, key: Key, at_version: int | None) -> Loaded:
        self._repository.check_open()
        if key[0] not in self._sagas:
            raise RequestRefused("This runner has no such saga.")
        unit.load([key], fresh=True)
        loaded = unit.loaded[key]
        if loaded.row is None or loaded.row.status not in VISIBLE:
            raise RequestRefused("There is no such instance.")
        if at_version not in (None, loaded.row.version):
            raise RequestRefused(
                f"It is at version {loaded.row.version}, not {at_version}. Look again."
            )
        return loaded

    def _request(
        self,
        key: Key,
        at_version: int | None,
        request: Request,
        *,
        etag: str | None = None,
        wait: bool = True,
    ) -> Answer:
        def grant(unit: UnitOfWork) -> bool:
            loaded = self._find(unit, key, at_version)
            if etag not in (None, loaded.instance.etag):
                raise RequestRefused("A command has left, or its call has begun. Look again.")
            if isinstance(request, RetryRequest) and "routing" in loaded.instance.progress.troubles:
                self._route_again(unit, loaded)
            unit.apply(loaded, request, unit.now)
            return self._applies_inputs and resume(unit)

        def resume(unit: UnitOfWork) -> bool:
            """Apply a batch of the inputs that wait. True if there are more."""
            unit.load([key])
            waiting = unit.loaded[key].instance.progress.waiting
            after = unit.apply(unit.loaded[key], _APPLY_INPUTS, unit.now).instance
            return after.next_work() == ("inputs", None) and after.progress.waiting != waiting

        try:
            has_more = self._repository.transact(grant, wait=wait)
        except (RequestRefused, UnreadableError, RefusedError) as refusal:
            return _failure(key, refusal)
        with suppress(RefusedError):  # A worker parks the instance for that.
            while has_more:
                has_more = self._repository.transact(resume)
        return Success(self._runner.instance(*key))

    def _route_again(self, unit: UnitOfWork, stand_in: Loaded) -> None:
        assert stand_in.row
        saga = unit.sagas[stand_in.saga]
        stored = read(self._store, saga, stand_in.row, lambda view: next(inbox(view)))
        if stored.event and not self._applies_inputs:
            unit.batch.kept = [Kept(saga.name, stored.event)]
            return
        message = read(self._store, saga, stand_in.row, lambda view: message_of(view, stored))
        for each in route(saga, message):
            if isinstance(each.input, EventRejected):
                raise RequestRefused(f"Its correlator still fails: {each.input.fault.error}")
            if each.subscription:
                by_key(unit, each, each.input, unit.now)
            else:
                unit.load([each.key])
                unit.apply(unit.loaded[each.key], each.input, unit.now)


def _migrate(unit: UnitOfWork, loaded: Loaded, request: MigrateRequest) -> str | None:
    """Migrate one instance. Gives the reason if that is refused."""
    assert loaded.row
    lanes = [lane_key(loaded.row.key, name) for name in loaded.instance.progress.lanes]
    if loaded.row.owner or (lanes and any(row.owner for row in unit.store.load(lanes))):
        return CALL_UNDER_WAY
    try:
        unit.apply(loaded, request, unit.now)
    except RequestRefused as refusal:
        return str(refusal)
    return None


def _failure(key: Key, why: object) -> Failure[str]:
    return Failure(f"Saga {key[0]!r} instance {key[1]!r}: {why}")
