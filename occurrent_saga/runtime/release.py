"""Whether this code can run what a store holds, and where it stands among other releases.

Each distinct set of definitions for a saga is an edition, ranked by its highest version and then
by when the store first saw it. What a newer edition wrote and this one cannot run is left for it.
What an older one wrote and this one cannot run would be stranded, so this one refuses to start.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from itertools import count, islice
from typing import Any

from attrs import asdict, evolve, frozen
from msgspec import json

from ..model.errors import ConflictError, ReleaseError, StoreError
from ..model.ids import digest
from ..model.moments import FOREVER
from ..model.outline import Outline
from ..model.saga import Saga
from ..model.storage import Codec
from ..model.text import to_json
from ..codec.enums import is_numbered_by_position, misreading, values_of
from ..stores.interface import (
    ACTIVE,
    COMPLETED,
    EARLY,
    GONE,
    PARKED,
    Edition,
    Group,
    Query,
    Row,
    Store,
)
from .calls import call_for
from .catalog import Catalog, Handlers, Program, event_types
from .engine import Process
from .ledger import Shape, read_shape
from .observe import log
from .reader import scan

_SAMPLE = 200
_VERSION, _RANK = 2**30, 2**8
"""An edition's number is version * _VERSION + rank * _RANK, with room between for latecomers."""

_KEEP = "Keep the old definition registered under its version, and give the new one a higher one"
_UPCAST = "Give new fields defaults, or declare former names and upcasters with @stored"
_PIN = (
    "Write out the numbers that its members had, in place of auto(). Or first start a runner once "
    "with the previous release's sagas, handlers and classes, which records them"
)


@frozen
class Finding:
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
) -> Report:
    """Read every live instance of these sagas as this code would. Changes nothing."""
    catalog = Catalog(sagas, handlers, codec)
    _rank(catalog, store)
    live = (Query(statuses=(ACTIVE, PARKED), saga=name) for name in catalog.programs)
    others = {it.saga for it in store.groups() if it.status in (ACTIVE, PARKED)} - {
        *catalog.programs
    }
    findings = _findings(catalog, store, thorough=True)
    return Report(findings, sum(map(store.count, live)), tuple(sorted(others)))


def enrol(catalog: Catalog, store: Store) -> None:
    """Give each saga its edition, or refuse to start."""
    while True:
        unknown = _rank(catalog, store)
        findings = _findings(catalog, store, thorough=False)
        if blocking := [str(finding) for finding in findings if finding.blocking]:
            raise ReleaseError(*blocking)
        with suppress(ConflictError):
            for edition in unknown:
                store.register(edition)
            break
    for finding in findings:
        log.warning("%s", finding)


def outlines(store: Store) -> dict[tuple[str, int], Outline]:
    """The newest outline that the store has seen for each saga and version."""
    return {
        (edition.saga, data["version"]): Outline.from_data(data)
        for edition in sorted(store.editions())
        for data in json.decode(edition.doc)["outlines"]
    }


def _rank(catalog: Catalog, store: Store) -> list[Edition]:
    """Set each program's edition, and give those that the store has not seen."""
    editions, unknown = store.editions(), []
    for program in catalog.programs.values():
        doc = _describe(catalog, program)
        known = {it.number: json.decode(it.doc) for it in editions if it.saga == program.name}
        same = [
            number
            for number, other in known.items()
            if other["hash"] == doc["hash"] and doc["handled"] in (None, other["handled"])
        ]
        if recorded := [number for number in same if _has_enums(known[number], doc)]:
            program.edition = max(recorded)
            continue
        floor = program.latest.saga.version * _VERSION
        peers = {n: other for n, other in known.items() if floor <= n < floor + _VERSION}
        if same:
            program.edition = next(n for n in count(max(same)) if n not in known)
        elif newer := [n for n, other in peers.items() if _is_behind(doc, other)]:
            program.edition = next(n for n in range(min(newer), floor, -1) if n not in known)
        else:
            program.edition = max(peers, default=floor) + _RANK
        unknown.append(Edition(program.name, program.edition, to_json(doc).decode()))
    return unknown


def _describe(catalog: Catalog, program: Program) -> dict[str, Any]:
    definitions = [program.versions[version] for version in sorted(program.versions)]
    shown = [asdict(each.saga.outline) for each in definitions]
    layouts = _layouts(catalog, program)
    handled = None
    if catalog.handlers is not None:
        handled = digest(catalog.layout(program.latest.saga, catalog.handlers.registered))
    enums = {
        scope: {name: values_of(cls) for name, cls in found.items()}
        for scope, found in _enums(catalog, program).items()
    }
    schemas = {name: shape[0] for layout in layouts for name, shape in layout.items()}
    return {
        "hash": digest(shown, layouts),
        "handled": handled,
        "schemas": schemas,
        "outlines": shown,
        "enums": enums,
    }


def _enums(catalog: Catalog, program: Program) -> dict[str, dict[str, type[Enum]]]:
    """The enums of a saga's events, and those of each version, which reads only its own data."""
    found: dict[str, dict[str, type[Enum]]] = {"events": {}}
    for version, definition in program.versions.items():
        found["events"] |= catalog.enums(definition.saga, event_types(definition.saga))
        found[str(version)] = catalog.enums(definition.saga, definition.types)
    return found


def _has_enums(edition: dict[str, Any], doc: dict[str, Any]) -> bool:
    """Whether an edition records all the enums of `doc`, with the same values."""
    return "enums" in edition and all(
        edition["enums"].get(scope, {}).get(name) == values
        for scope, enums in doc["enums"].items()
        for name, values in enums.items()
    )


def _enum_faults(catalog: Catalog, program: Program, store: Store) -> Iterator[tuple[str, str]]:
    """A cause and a remedy for each enum whose stored values could be misread."""
    editions = [json.decode(it.doc) for it in store.editions() if it.saga == program.name]
    unverified = _unverified(catalog, program, store, editions)
    for scope, enums in _enums(catalog, program).items():
        for name, cls in enums.items():
            for edition in editions:
                if fault := misreading(cls, edition.get("enums", {}).get(scope, {}).get(name, {})):
                    yield fault
            if name in unverified and is_numbered_by_position(cls):
                cause = (
                    f"{cls.__name__} is numbered by position, and was stored by a release "
                    "that did not record its numbers, so they may have shifted."
                )
                yield cause, _PIN


def _unverified(
    catalog: Catalog, program: Program, store: Store, editions: list[dict[str, Any]]
) -> set[str]:
    """The classes that may have changed, if the store's editions record no enums yet.

    Such an edition has only digests, which cover the order of each enum's members: one of the
    saga's own classes, and one of its handlers' commands.
    """
    names: set[str] = set()
    if not any("enums" in edition for edition in editions):
        layouts = _layouts(catalog, program)
        if all(edition["hash"] != digest(edition["outlines"], layouts) for edition in editions):
            names.update(name for edition in editions for name in edition["schemas"])
    workers = [edition for edition in editions if edition["handled"]]
    if catalog.handlers is not None and workers and not any("enums" in it for it in workers):
        layout = catalog.layout(program.latest.saga, catalog.handlers.registered)
        shapes = (read_shape(it.shape) for it in store.groups() if it.saga == program.name)
        changed = all(edition["handled"] != digest(layout) for edition in workers)
        if changed and any(shape.commands for shape in shapes):
            names.update(layout.keys() - _describe(catalog, program)["schemas"].keys())
    return names


def _layouts(catalog: Catalog, program: Program) -> list[dict[str, Any]]:
    return [
        catalog.layout(saga, types)
        for saga in (program.versions[version].saga for version in sorted(program.versions))
        for types in (saga.events, (*saga.commands, *saga.stored_types))
    ]


def _is_behind(doc: dict[str, Any], other: dict[str, Any]) -> bool:
    """A lower schema version shows that code is older, even if the store met it later."""
    ours, theirs = doc["schemas"], other["schemas"]
    gaps = [theirs[name] - ours[name] for name in ours.keys() & theirs.keys()]
    return any(gap > 0 for gap in gaps) and not any(gap < 0 for gap in gaps)


def _findings(catalog: Catalog, store: Store, *, thorough: bool) -> tuple[Finding, ...]:
    counts = Counter[tuple[str, str, str, bool]]()
    for group in store.groups():
        program = catalog.programs.get(group.saga)
        if program is None or group.status == GONE or (group.status == EARLY and not thorough):
            continue
        shape = read_shape(group.shape)
        if thorough or shape.edition != program.edition:
            survey = _Survey(program, store, group, shape, catalog.handlers is not None)
            for (cause, remedy), total in survey.run(thorough).items():
                counts[group.saga, cause, remedy, shape.edition <= program.edition] += total
    findings = [
        Finding(saga, cause, total, remedy, blocking)
        for (saga, cause, remedy, blocking), total in counts.items()
        if total
    ]
    for name, program in catalog.programs.items():
        # The log is read too, so these count even when no instance is live.
        for cause, remedy in dict.fromkeys(_enum_faults(catalog, program, store)):
            live = store.count(Query(statuses=(ACTIVE, PARKED), saga=name))
            findings.append(Finding(name, cause, live, remedy, blocking=True))
    return tuple(findings)


@frozen
class _Survey:
    """The instances of one group, which all need the same of the code."""

    program: Program
    store: Store
    group: Group
    shape: Shape
    has_handlers: bool

    def run(self, thorough: bool) -> Counter[tuple[str, str]]:
        status, saga, step, shape = self.group
        everyone = Query(statuses=(status,), saga=saga, step=step, shape=shape)
        sending = everyone if status == PARKED else evolve(everyone, ready_by=FOREVER)
        live = sending if status == COMPLETED else everyone
        if causes := list(self._structural()):
            return Counter(dict.fromkeys(causes, self.store.count(live)))
        if not thorough:
            sample = list(islice(scan(self.store, live, page=_SAMPLE), _SAMPLE))
            found = self._inspect(sample, False)
            if len(sample) < _SAMPLE or not (found or self._lacks_a_command()):
                return found
            if len(found) == 1 and found.total() == _SAMPLE and next(iter(found))[1] == _UPCAST:
                return Counter(dict.fromkeys(found, self.store.count(live)))
            live = live if found else sending
        return self._inspect(scan(self.store, live), thorough)

    def _structural(self) -> Iterator[tuple[str, str]]:
        shape, step = self.shape, self.group.step
        if not shape.version:
            return
        definition = self.program.versions.get(shape.version)
        if definition is None:
            remedy = "Register it again until they have finished, or have been migrated"
            yield f"They run on version {shape.version}, which is not registered.", remedy
        elif self.group.status == COMPLETED:
            return
        elif definition.saga.outline.rigid and definition.fingerprint != shape.fingerprint:
            yield f"The steps of version {shape.version} differ from those they began on.", _KEEP
        elif (step or None) not in definition.steps:
            yield f"They wait in step {step!r}, which is gone.", _KEEP
        else:
            for timer in sorted(set(shape.timers) - set(definition.saga.outline.timers)):
                yield f"Their timer {timer!r} has no handler.", f"Handle it again. Or: {_KEEP}"

    def _lacks_a_command(self) -> bool:
        definition = self.program.versions.get(self.shape.version, self.program.latest)
        return not all(map(definition.may_handle, self.shape.commands))

    def _inspect(self, rows: Iterable[Row], thorough: bool) -> Counter[tuple[str, str]]:
        found = Counter[tuple[str, str]]()
        for row in rows:
            process, remedy = Process(self.program, row.key, row, self.store.journal, 0), _UPCAST
            try:
                if row.state is not None and not process.ledger.ended:
                    process.state()
                    if thorough:
                        process.fetch_events()
                    else:
                        process.fetch_start()
                for line in process.inbox() if thorough else ():
                    process.message(line)
                for line in process.journal.lines() if row.status == EARLY else ():
                    process.message(line)
                remedy = "Keep that command and its handler until they have left"
                for outgoing in process.unsent() if self.has_handlers else ():
                    call_for(process, outgoing)
            except StoreError:
                raise
            except Exception as error:
                # One that this very fault has parked is in an operator's hands already.
                if not any(str(error) in it["error"] for it in process.ledger.troubles.values()):
                    found[str(error), remedy] += 1
        return found
