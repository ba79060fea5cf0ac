"""The releases that share a store, and where this code stands among them.

Each distinct set of definitions for a saga is an edition. Editions are ranked by their highest
version, then by their classes' schema versions, and then by when the store first saw them.
"""

from collections.abc import Iterable
from datetime import timedelta
from enum import Enum
from functools import lru_cache
from itertools import count
from typing import Any

from attrs import asdict
from msgspec import json

from ..codec.enums import values_of
from ..engine.early import DOUBT_WINDOW
from ..engine.registry import CompiledSaga, Registry, SagaVersions
from ..model.ids import digest
from ..model.moments import FOREVER, MICROSECOND
from ..model.outline import Outline
from ..model.storage import schema_of
from ..model.text import to_json
from ..model.types import with_subclasses
from ..runtime.directory import live_editions
from ..runtime.permits import Limits
from ..stores.interface import Store
from ..stores.values import Edition

_VERSION, _RANK = 2**30, 2**8
"""An edition's number is version * _VERSION + rank * _RANK, with room between for latecomers."""

PLACES = " places"


def outlines(store: Store) -> dict[tuple[str, int], Outline]:
    """The newest outline that the store has seen for each saga and version."""
    return {
        (edition.saga, outline.version): outline
        for edition in sorted(store.editions())
        for outline in _outlines_in(edition.doc)
    }


@lru_cache(maxsize=1024)
def _outlines_in(doc: str) -> tuple[Outline, ...]:
    return tuple(map(Outline.from_data, json.decode(doc)["outlines"]))


def rank(registry: Registry, registrations: list[Edition]) -> list[Edition]:
    """Set each saga's edition. Gives the registrations to add, for what the store lacks."""
    generation = max((edition.generation for edition in registrations), default=0)
    live = {(edition.saga, edition.number) for edition in live_editions(registrations)}
    new: list[Edition] = []
    for name, saga in registry.sagas.items():
        doc = describe(registry, saga)
        known = {it.number: json.decode(it.doc) for it in registrations if it.saga == name}
        saga.edition = _number(saga.latest.saga.version, doc, known)
        recorded = known.get(saga.edition, doc)
        # These do not set editions apart, and a wider one only keeps more.
        widest = recorded | {
            "takes": sorted({*doc["takes"], *recorded.get("takes", ())}),
            "hold_early": max(doc["hold_early"], recorded.get("hold_early", 0)),
        }
        if limits := _limits(registry, saga, recorded.get("limits", {})):
            widest["limits"] = limits
        if entity := saga.latest.saga.entity:
            widest["id_prefix"] = entity.id_prefix
        if (name, saga.edition) not in live or widest != recorded:
            text = to_json(widest).decode()
            new.append(Edition(name, saga.edition, text, generation + len(new) + 1))
    return new


def _limits(registry: Registry, saga: SagaVersions, recorded: dict[str, Any]) -> dict[str, Any]:
    """For each limited kind of call: the queue, size and period of each set of permits.

    What is `recorded` stays for the kinds that this runner has no handler for.
    """
    limits = Limits(registry)
    kinds = (kind for it in saga.versions.values() for kind in it.kinds) if limits.all else ()
    kept: dict[str, Any] = {
        kind: [] if saga.latest.handler_of_kind(kind) else it for kind, it in recorded.items()
    }
    return kept | {
        kind: [[limit.queue.name, limit.size, limit.period] for limit in found]
        for kind in kinds
        if (found := limits.of(saga.name, kind))
    }


def descriptions(store: Store, saga: str) -> list[dict[str, Any]]:
    """What the live editions of a saga have recorded about themselves, the latest last."""
    editions = sorted(live_editions(store.editions()), key=lambda edition: edition.generation)
    return [json.decode(edition.doc) for edition in editions if edition.saga == saga]


def longest_holds(store: Store) -> dict[str, timedelta]:
    """For each saga, how long an early event may still count, under any live release."""
    editions = live_editions(store.editions())
    recorded: dict[str, list[timedelta]] = {edition.saga: [] for edition in editions}
    for edition in editions:
        if (window := json.decode(edition.doc).get("hold_early")) is not None:
            recorded[edition.saga].append(timedelta(microseconds=window))
    return {saga: max(known, default=timedelta.max) for saga, known in recorded.items()}


def _number(version: int, doc: dict[str, Any], known: dict[int, dict[str, Any]]) -> int:
    same = [
        number
        for number, other in known.items()
        if other["hash"] == doc["hash"] and doc["handled"] in (None, other["handled"])
    ]
    if recorded := [number for number in same if _has_enums(known[number], doc)]:
        return max(recorded)
    if same:
        return next(number for number in count(max(same)) if number not in known)
    floor = version * _VERSION
    peers = {number: other for number, other in known.items() if floor <= number < floor + _VERSION}
    if newer := [number for number, other in peers.items() if _is_behind(doc, other)]:
        return next(number for number in range(min(newer), floor, -1) if number not in known)
    return max(peers, default=floor) + _RANK


def layout_of(compiled: CompiledSaga, types: Iterable[Any]) -> dict[str, Any]:
    return compiled.names_of(types).layout()


def _longest_hold(saga: SagaVersions) -> timedelta:
    """How long before its start an event may come, and still be applied or asked about."""
    declared = (compiled.saga.routing.hold_early for compiled in saga.versions.values())
    return max(DOUBT_WINDOW if window is None else window for window in declared)


def _taken_names(saga: SagaVersions) -> list[str]:
    """The names, present and former, of the events that a saga takes and of their subclasses."""
    classes = (cls for compiled in saga.versions.values() for cls in compiled.saga.events)
    schemas = map(schema_of, with_subclasses(classes))
    return sorted({name for schema in schemas for name in (schema.name, *schema.former)})


def describe(registry: Registry, saga: SagaVersions) -> dict[str, Any]:
    """What an edition records about itself."""
    definitions = [saga.versions[version] for version in sorted(saga.versions)]
    shown = [asdict(each.saga.outline) for each in definitions]
    layouts = layouts_of(saga)
    handled = None
    if registry.handlers is not None:
        handled = digest(layout_of(saga.latest, registry.handlers.registered))
    enums = {
        scope: {name: values_of(cls) for name, cls in found.items()}
        for scope, found in enums_of(saga).items()
    }
    schemas = {name: shape[0] for layout in layouts for name, shape in layout.items()}
    return {
        "hash": digest(shown, layouts),
        "handled": handled,
        "schemas": schemas,
        "outlines": shown,
        "enums": enums,
        "takes": _taken_names(saga),
        "hold_early": min(_longest_hold(saga) // MICROSECOND, FOREVER),
    }


def enums_of(saga: SagaVersions) -> dict[str, dict[str, type[Enum]]]:
    """A saga's enums by scope: "events", and the number of each version for that version's data.

    A scope has its enums by name. A second scope, such as "events places", has the same enums by
    the fields that hold them, since those stay the same when an enum is renamed or replaced.
    """
    found: dict[str, dict[str, type[Enum]]] = {}
    for compiled in saga.versions.values():
        for scope, names in compiled.declared_names.items():
            found.setdefault(scope, {}).update(names.enums())
            found.setdefault(f"{scope}{PLACES}", {}).update(names.enum_places())
    return found


def _has_enums(edition: dict[str, Any], doc: dict[str, Any]) -> bool:
    """Whether an edition records all the enums of `doc`, with the same values."""
    return "enums" in edition and all(
        edition["enums"].get(scope, {}).get(name) == values
        for scope, enums in doc["enums"].items()
        for name, values in enums.items()
    )


def layouts_of(saga: SagaVersions) -> list[dict[str, Any]]:
    return [
        layout_of(compiled, types)
        for compiled in (saga.versions[version] for version in sorted(saga.versions))
        for types in (compiled.saga.events, (*compiled.saga.commands, *compiled.saga.stored_types))
    ]


def _is_behind(doc: dict[str, Any], other: dict[str, Any]) -> bool:
    """A lower schema version shows that code is older, even if the store met it later."""
    ours, theirs = doc["schemas"], other["schemas"]
    gaps = [theirs[name] - ours[name] for name in ours.keys() & theirs.keys()]
    return any(gap > 0 for gap in gaps) and not any(gap < 0 for gap in gaps)
