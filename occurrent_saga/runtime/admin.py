"""What an operator can do. Each request is one commit, and leaves an audit record."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import islice
from typing import TYPE_CHECKING, overload

from returns.result import Failure, Result, Success

from ..model.errors import EncodingError, SagaError, StoreError, UnreadableError
from ..model.inputs import Decision, FailedNoEffect, Succeeded, Unresolved
from ..model.moments import MICROSECOND, require_duration
from ..model.saga import SagaId
from ..stores.interface import ACTIVE, PARKED, VISIBLE, Key, Query
from . import operations
from .calls import review_call
from .catalog import Misroute, route
from .desk import Unit
from .engine import Process
from .ledger import NOTHING, read_ledger, read_shape
from .migration import MigrationReport, Snapshot, migrate
from .operations import Refusal
from .reader import key_of, scan
from .runner import Runner
from .views import Instance

if TYPE_CHECKING:
    from .async_runner import AsyncRunner

Answer = Result[Instance | None, str]
"""The instance afterwards, or None if nothing is left of it; or why nothing was done."""


class Admin:
    """With `at_version`, a request is refused unless the instance is still at that version.

    Commands that a request frees are sent by the next `run_pending`, or by a started runner.
    """

    def __init__(self, runner: "Runner | AsyncRunner", *, actor: str) -> None:
        if not isinstance(actor, str) or not actor.strip():
            raise ValueError("Admin needs actor=, the name that its audit records will carry.")
        self._runner = runner if isinstance(runner, Runner) else runner.sync
        self._desk, self.actor = self._runner._desk, actor

    @overload
    def retry(self, saga_name: str) -> Result[int, str]: ...
    @overload
    def retry(
        self, saga_name: str, saga_id: SagaId, *, at_version: int | None = None
    ) -> Answer: ...
    def retry(
        self, saga_name: str, saga_id: SagaId | None = None, *, at_version: int | None = None
    ) -> Answer | Result[int, str]:
        """Try again what parked an instance. With no id: all of a saga's, giving their number."""
        if saga_id is not None:
            return self._request(key_of(saga_name, saga_id), at_version, self._retry)
        if saga_name not in self._desk.catalog.programs:
            return Failure(f"This runner has no saga {saga_name!r}.")
        parked = scan(self._desk.store, Query(statuses=(PARKED,), saga=saga_name))
        sure = (
            row
            for row in parked
            if not any("doubt" in it for it in read_ledger(row.ledger).troubles.values())
        )
        answers = (self.retry(*row.key, at_version=row.version) for row in sure)
        return Success(sum(isinstance(answer, Success) for answer in answers))

    def _retry(self, unit: Unit, process: Process) -> None:
        if "routing" not in process.ledger.troubles:
            return operations.retry(process, self.actor, unit.now)
        try:
            message = process.message(next(process.inbox()))
        except UnreadableError as error:
            raise Refusal(str(error)) from error
        routes = route(process.program, message)
        if routes and isinstance(routes[0], Misroute):
            raise Refusal(f"Its correlator still fails: {routes[0].error!r}")
        unit.load(each.key for each in routes)
        for each in routes:
            unit.processes[each.key].deliver(each, message, unit.now)
        process.ledger.troubles = NOTHING
        process.end()
        operations.audit(process, self.actor, "retry", unit.now)

    def skip(self, saga_name: str, saga_id: SagaId, *, at_version: int | None = None) -> Answer:
        """Drop the input, timer or command that parked an instance, and go on."""
        return self._request(
            key_of(saga_name, saga_id),
            at_version,
            lambda unit, process: operations.skip(process, self.actor, unit.now),
        )

    def cancel(self, saga_name: str, saga_id: SagaId, *, at_version: int | None = None) -> Answer:
        """End an instance, dropping its timers, inputs and unsent commands.

        A saga that takes `CancelRequested`, as every transaction does, is sent that instead.
        """
        return self._request(
            key_of(saga_name, saga_id),
            at_version,
            lambda unit, process: operations.cancel(process, self.actor, unit.now),
        )

    def resolve(
        self, saga_name: str, saga_id: SagaId, decision: Decision, *, at_version: int
    ) -> Answer:
        """Decide an uncertain call, from evidence gathered when the instance was `at_version`."""
        if type(at_version) is not int:
            return Failure("A decision needs at_version=, the version that the evidence is for.")
        return self._decide(key_of(saga_name, saga_id), decision, at_version, "resolve")

    def reconcile(self, saga_name: str, saga_id: SagaId) -> Answer:
        """Ask the saga's reconciler about an uncertain call, and act on its decision."""
        key = key_of(saga_name, saga_id)
        try:
            call = self._desk.transact(lambda unit: review_call(self._find(unit, key, None)))
        except (Refusal, UnreadableError) as refusal:
            return _refused(key, refusal)
        if call is None:
            return _refused(key, "It has no call of unknown outcome, or its saga no reconciler.")
        outcome = self._runner._crew.perform(call)
        if outcome.trouble:
            return _refused(key, f"The reconciler failed: {outcome.trouble['error']}")
        return self._decide(key, outcome.decision, call.command.version, "reconcile")

    def _decide(self, key: Key, decision: Decision, version: int, action: str) -> Answer:
        def decide(unit: Unit, process: Process) -> None:
            if isinstance(decision, Unresolved):
                raise Refusal("The decision is Unresolved, so it stays as it is.")
            if not isinstance(decision, Succeeded | FailedNoEffect):
                raise Refusal(f"{decision!r} is not Succeeded(...) or FailedNoEffect().")
            operations.resolve(process, decision, self.actor, action, unit.now)

        return self._request(key, version, decide)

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
        desk = self._desk
        desk.check_open()
        if (program := desk.catalog.programs.get(saga_name)) is None:
            return Failure(f"This runner has no saga {saga_name!r}.")
        target = program.versions.get(to_version or program.latest.saga.version)
        if target is None or from_version not in program.versions.keys() - {target.saga.version}:
            return Failure(
                f"The runner needs both versions of {saga_name!r}, and they must differ."
            )
        if target.saga.version < from_version:
            return Failure("A migration goes to a newer version.")

        def work(unit: Unit, keys: Sequence[Key]) -> list[tuple[str, str | None]]:
            unit.load(keys, fresh=True)
            results: list[tuple[str, str | None]] = []
            for key in keys:
                process, why = unit.processes[key], None
                if process.shape.version != from_version or process.ledger.ended:
                    continue
                try:
                    migrate(process, target, fn, self.actor, unit.now)
                except StoreError:
                    raise
                except Exception as error:
                    why = str(error) if isinstance(error, SagaError) else repr(error)
                if why or dry_run:
                    unit.processes.pop(key).stale = True
                results.append((key[1], why))
            return results

        rows = scan(desk.store, Query(statuses=(ACTIVE, PARKED), saga=saga_name))
        keys = (row.key for row in rows if read_shape(row.shape).version == from_version)
        migrated, refused = 0, dict[str, str]()
        while batch := list(islice(keys, 200)):
            results: list[tuple[str, str | None]] = []
            desk.transact_all(batch, work, results)
            migrated += sum(why is None for _, why in results)
            refused |= {id: why for id, why in results if why}
            if progress:
                progress(len(batch))
        return Success(MigrationReport(migrated, refused, dry_run))

    def prune(
        self, older_than: timedelta, *, forget_after: timedelta | None = None
    ) -> Result[int, str]:
        """Remove the history of instances completed `older_than` ago, and give their number.

        Their ids and their events' stay, so that duplicates and late starts are still recognised:
        for ever, or until they are `forget_after` old.
        """
        self._desk.check_open()
        now = self._desk.now()
        before, forget = now - require_duration(older_than, "older_than") // MICROSECOND, None
        if forget_after is not None:
            if forget_after < older_than:
                return Failure("forget_after must be at least as long as older_than.")
            forget = now - forget_after // MICROSECOND
        return Success(self._desk.store.prune(before, forget))

    def _find(self, unit: Unit, key: Key, at_version: int | None) -> Process:
        self._desk.check_open()
        if key[0] not in self._desk.catalog.programs:
            raise Refusal("This runner has no such saga.")
        unit.load([key], fresh=True)
        process = unit.processes[key]
        if process.row is None or process.row.status not in VISIBLE:
            raise Refusal("There is no such instance.")
        if at_version not in (None, process.row.version):
            raise Refusal(f"It is at version {process.row.version}, not {at_version}. Look again.")
        return process

    def _request(
        self, key: Key, at_version: int | None, change: Callable[[Unit, Process], None]
    ) -> Answer:
        def work(unit: Unit, first: bool) -> bool:
            if first:
                change(unit, self._find(unit, key, at_version))
            unit.load([key])
            return unit.processes[key].resume(unit.now)

        try:
            more = self._desk.transact(lambda unit: work(unit, True))
        except (Refusal, UnreadableError, EncodingError) as refusal:
            return _refused(key, refusal)
        while more:
            more = self._desk.transact(lambda unit: work(unit, False))
        return Success(self._runner.instance(*key))


def _refused(key: Key, why: object) -> Failure[str]:
    return Failure(f"Saga {key[0]!r} instance {key[1]!r}: {why}")
