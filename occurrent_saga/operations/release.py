"""Whether this code can run what a store holds.

What a newer edition wrote and this one cannot run is left for it. What an older one wrote and this
one cannot run would be stranded, so this one refuses to start.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from attrs import evolve, frozen

from ..engine.calls import call_for
from ..engine.change import Change
from ..engine.correlation import route
from ..engine.instance import Requirements, lane_of, read_progress, read_requirements
from ..engine.journal import Early
from ..engine.messages import decode, is_addressed
from ..engine.reading import (
    all_unsent,
    command_of,
    compiled_for,
    entries,
    inbox,
    kind_of,
    message_of,
    received_events,
    state_of,
)
from ..engine.registry import Handlers, Registry, SagaVersions
from ..engine.relatives import is_understood
from ..model.errors import ConflictError, ReleaseError, StoreError, UnreadableError
from ..model.moments import FOREVER
from ..model.saga import Saga
from ..model.storage import Codec
from ..runtime.observe import log
from ..runtime.rows import RemovedError, all_kept, read, scan
from ..stores.interface import Store
from ..stores.values import ACTIVE, EARLY, ENDED, KEY, PARKED, VISIBLE, Group, Query, Row
from .editions import rank
from .enum_checks import enum_faults

_SAMPLE = 200

_KEEP = "Keep the old definition registered under its version, and give the new one a higher one"
_HANDLE_TIMER = f"Handle it again. Or: {_KEEP}"
_KEEP_KEYS = (
    f"Keep its correlate_by, and a renamed class's first name first in former=. Or: {_KEEP}"
)
_KEEP_COMMAND = "Keep that command and its handler until they have left"
_KEEP_FOR_LATE = "They have ended, but its on_late needs them. Register it until they are pruned"
_UPCAST = "Give new fields defaults, or declare former names and upcasters with @stored"


@frozen
class Finding:
    """One reason why some code cannot run `count` of the stored instances, with its remedy."""

    saga: str
    cause: str
    count: int
    remedy: str
    blocking: bool
    """If not, a newer release wrote these instances, and this code would leave them for it."""

    def __str__(self) -> str:
        instances = "1 instance" if self.count == 1 else f"{self.count:,} instances"
        if not self.count:
            return f"Saga {self.saga!r}: {self.cause} {self.remedy}."
        verdict = "would be stranded" if self.blocking else "must wait for a newer release"
        remedy = f" {self.remedy}." if self.blocking else ""
        return f"Saga {self.saga!r}: {instances} {verdict}. {self.cause}{remedy}"


@frozen
class Report:
    """What `check_release` found. Test `ok`, and print it to read the findings."""

    findings: tuple[Finding, ...]
    checked: int
    """The number of live instances."""
    unchecked: tuple[str, ...] = ()
    """Sagas that have live instances in the store, and are not among the definitions."""

    @property
    def ok(self) -> bool:
        """Whether this code can run every live instance, with no help from another release.

        It is not, if all of them belong to other sagas: one may have been renamed.
        """
        return not self.findings and bool(self.checked or not self.unchecked)

    def __str__(self) -> str:
        fine = f"All {self.checked:,} live instances can go on with these definitions."
        lines = list(map(str, self.findings)) or [fine] * self.ok
        lines += [
            f"Saga {it!r} has live instances, and is not defined here." for it in self.unchecked
        ]
        return "\n".join(lines)


def check_release(
    sagas: Iterable[Saga],
    store: Store,
    *,
    handlers: Handlers | None = None,
    codec: Codec | None = None,
    serves: Any = None,
) -> Report:
    """Read every live instance of these sagas as this code would. Changes nothing.

    It also compares enums with the values that earlier runners recorded, even with no live
    instance, since the event log holds such values too. A value that would now be read as another
    member is a finding. Renaming a member is accepted if its value is written out, but not with
    `auto()`, where it may be a shift. If the store has recorded no values yet, the classes have
    changed and an enum uses `auto()`, write out its numbers, or first start a runner with the
    unchanged classes.
    """
    registry = Registry(sagas, handlers, codec=codec, serves=serves)
    rank(registry, store.editions())
    live = (Query(statuses=(ACTIVE, PARKED), saga=name) for name in registry.sagas)
    others = {it.saga for it in store.groups() if it.status in (ACTIVE, PARKED)} - {*registry.sagas}
    findings = _findings(registry, store, thorough=True)
    return Report(findings, sum(map(store.count, live)), tuple(sorted(others)))


def enrol(registry: Registry, store: Store) -> None:
    """Give each saga its edition, or refuse to start."""
    while True:
        unknown = rank(registry, store.editions())
        findings = _findings(registry, store, thorough=False)
        if blocking := [str(finding) for finding in findings if finding.blocking]:
            raise ReleaseError(*blocking)
        with suppress(ConflictError):
            for edition in unknown:
                store.register(edition)
            break
    for finding in findings:
        log.warning("%s", finding)


def _findings(registry: Registry, store: Store, *, thorough: bool) -> tuple[Finding, ...]:
    counts = Counter[tuple[str, str, str, bool]]()
    for group in store.groups():
        saga = registry.sagas.get(group.saga)
        if saga is None or group.status not in (*VISIBLE, *[EARLY, KEY] * thorough):
            continue
        needed = read_requirements(group.requirements)
        if thorough or needed.edition != saga.edition:
            survey = _Survey(saga, store, group, needed, registry.handlers is not None)
            for (cause, remedy), total in survey.run(thorough).items():
                counts[group.saga, cause, remedy, needed.edition <= saga.edition] += total
    for kept in all_kept(store) if thorough else ():
        saga = registry.sagas.get(kept.saga)
        if (
            saga
            and is_addressed(kept.event)
            and not is_understood(saga, decode(saga.events, kept.event))
        ):
            cause = "A child's start or result waits for a worker, and cannot be read whole."
            counts[kept.saga, cause, _UPCAST, True] += 1
    findings = [
        Finding(saga, cause, total, remedy, blocking)
        for (saga, cause, remedy, blocking), total in counts.items()
        if total
    ]
    for name, saga in registry.sagas.items():
        # The log is read too, so these count even when no instance is live.
        for cause, remedy in dict.fromkeys(enum_faults(registry, saga, store)):
            live = store.count(Query(statuses=(ACTIVE, PARKED), saga=name))
            findings.append(Finding(name, cause, live, remedy, blocking=True))
    return tuple(findings)


@frozen
class _Survey:
    """The instances of one group, which all need the same of the code."""

    saga: SagaVersions
    store: Store
    group: Group
    needed: Requirements
    has_handlers: bool

    def run(self, thorough: bool) -> Counter[tuple[str, str]]:
        status, name, step, text = self.group
        everyone = Query(statuses=(status,), saga=name, step=step, requirements=text)
        sending = everyone if status == PARKED else evolve(everyone, ready_by=FOREVER)
        live = sending if status in ENDED else everyone
        if status == KEY:
            rows = scan(self.store, evolve(everyone, has_held=True))
            return self._faults(rows, {_KEEP_KEYS: _route_held})
        if thorough and status in ENDED and _answers_late(self.saga, self.needed):
            # A late event would have them read again.
            return self._inspect((row for row in scan(self.store, everyone) if row.state), thorough)
        if causes := list(self._structural()):
            return Counter(dict.fromkeys(causes, self.store.count(live)))
        if not thorough and self.needed.timers is not None:
            sample = list(islice(scan(self.store, live, page=_SAMPLE), _SAMPLE))
            found = self._inspect(sample, False)
            if len(sample) < _SAMPLE or not (found or self._lacks_a_command()):
                return found
            if len(found) == 1 and found.total() == _SAMPLE and next(iter(found))[1] == _UPCAST:
                return Counter(dict.fromkeys(found, self.store.count(live)))
            live = live if found else sending
        return self._inspect(scan(self.store, live), thorough)

    def _structural(self) -> Iterator[tuple[str, str]]:
        needed = self.needed
        step = self.group.step
        if not needed.version:
            return
        compiled = self.saga.versions.get(needed.version)
        if compiled is None:
            remedy = "Register it again until they have finished, or have been migrated"
            yield f"They run on version {needed.version}, which is not registered.", remedy
        elif self.group.status in ENDED:
            return
        elif lost := sorted(set(needed.topics) - set(compiled.saga.outline.topics)):
            yield f"They hold keys for {lost[0]}, which is no longer found by them.", _KEEP_KEYS
        elif compiled.saga.outline.rigid and compiled.fingerprint != needed.fingerprint:
            yield f"The steps of version {needed.version} differ from those they began on.", _KEEP
        elif (step or None) not in compiled.steps:
            yield f"They wait in step {step!r}, which is gone.", _KEEP
        else:
            for timer in sorted(set(needed.timers or ()) - set(compiled.saga.outline.timers)):
                yield f"Their timer {timer!r} has no handler.", _HANDLE_TIMER

    def _lacks_a_command(self) -> bool:
        compiled = self.saga.or_latest(self.needed.version)
        return not all(map(compiled.may_handle, self.needed.commands or ()))

    def _inspect(self, rows: Iterable[Row], thorough: bool) -> Counter[tuple[str, str]]:
        checks: dict[str, Callable[[Change], object]] = {
            _UPCAST: partial(_read_inputs, thorough=thorough)
        }
        if self.needed.version and self.needed.version not in self.saga.versions:
            checks = {_KEEP_FOR_LATE: lambda view: compiled_for(view.saga, view.instance)}
        if self.needed.timers is None and self.group.status not in ENDED:
            checks[_HANDLE_TIMER] = _check_timers
        if self.has_handlers:
            checks[_KEEP_COMMAND] = _prepare_calls
        elif thorough and self.saga.or_latest(self.needed.version).saga.commands:
            checks[_KEEP_COMMAND] = _read_commands
        return self._faults(rows, checks)

    def _faults(
        self, rows: Iterable[Row], checks: dict[str, Callable[[Change], object]]
    ) -> Counter[tuple[str, str]]:
        """`checks` are by the remedy for what they raise."""
        found = Counter[tuple[str, str]]()
        for row in rows:
            for remedy, check in checks.items():
                try:
                    read(self.store, self.saga, row, check)
                except RemovedError:
                    break
                except StoreError:
                    raise
                except Exception as error:
                    if not _is_parked_by(row, error, in_commands=remedy is _KEEP_COMMAND):
                        found[str(error), remedy] += 1
                    break
        return found


def _is_parked_by(row: Row, error: Exception, *, in_commands: bool) -> bool:
    """Whether such an error has already parked the instance's commands, or else its inputs."""
    return any(
        fault.kind == type(error).__name__ and (lane_of(side) is not None) == in_commands
        for side, fault in read_progress(row.progress).troubles.items()
    )


def _answers_late(saga: SagaVersions, needed: Requirements) -> bool:
    return saga.or_latest(needed.version).saga.late is not None


def _read_inputs(view: Change, thorough: bool) -> None:
    instance = view.instance
    is_read_late = thorough and _answers_late(view.saga, instance.requirements)
    if instance.text is not None and (is_read_late or not instance.progress.ended):
        compiled = compiled_for(view.saga, instance)
        state_of(view, compiled)
        if compiled.saga.memory:
            received_events(view, instance.progress.received if thorough else 1)
    waiting = list(inbox(view)) if thorough else []
    if instance.progress.has_early and not instance.progress.waiting:
        waiting = [stored for stored in entries(view, 1, instance.version) if stored.event]
    for stored in waiting:
        message_of(view, stored)


def _route_held(view: Change) -> None:
    """The events that wait for a key's subscriber must still have that key."""
    instance = view.instance
    for stored in entries(view, instance.progress.inbox, instance.version):
        if type(stored.entry) is Early:
            message = message_of(view, stored)
            if all(each.key[1] != instance.id for each in route(view.saga, message)):
                raise UnreadableError(f"A {message.name} waits under a key that nobody could take.")


def _check_timers(view: Change) -> None:
    """For an instance with too many to list in its requirements."""
    handled = compiled_for(view.saga, view.instance).saga.outline.timers
    armed = {timer.name or id for id, timer in view.instance.progress.timers.items()}
    if lost := sorted(armed - set(handled)):
        raise UnreadableError(f"Their timer {lost[0]!r} has no handler.")


def _read_commands(view: Change) -> None:
    for outgoing in list(all_unsent(view)):
        command_of(view, outgoing)


def _prepare_calls(view: Change) -> None:
    for outgoing in list(all_unsent(view)):
        if view.saga.serves(kind_of(view, outgoing)):
            call_for(view, outgoing)
