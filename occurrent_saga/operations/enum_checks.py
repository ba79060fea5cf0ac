"""Finding the enums whose stored values this code would read as other members."""

from collections.abc import Iterator
from enum import Enum
from typing import Any

from msgspec import json

from ..codec.enums import Values, is_numbered_by_position, misreading, resembles
from ..engine.instance import read_requirements
from ..engine.registry import Registry, SagaVersions
from ..model.ids import digest
from ..stores.interface import Store
from .editions import PLACES, describe, enums_of, layout_of, layouts_of

_LATER_FIELDS = {
    "saga.Flow": "visits",
    "saga.Run": "fan_out",
    "saga.Resolved": "item",
    "saga.FailedNoEffect": "call_again",
}
_LATER_CLASSES = {
    "saga.FanOut",
    "saga.FinishedItems",
    "saga.Item",
    "saga.ItemSucceeded",
    "saga.ItemUndone",
    "saga.OpenItem",
    "saga.RunItem",
    "saga.UndoItem",
}

_PIN = (
    "Write out the numbers that its members had, in place of auto(). Or first start a runner once "
    "with the previous release's sagas, handlers and classes, which records them"
)


def enum_faults(registry: Registry, saga: SagaVersions, store: Store) -> Iterator[tuple[str, str]]:
    """A cause and a remedy for each enum whose stored values could be misread."""
    editions = [json.decode(it.doc) for it in store.editions() if it.saga == saga.name]
    unverified = _unverified(registry, saga, store, editions)
    faults: list[tuple[str, str] | None] = []
    for scope, enums in enums_of(saga).items():
        for edition in editions:
            recorded = edition.get("enums", {}).get(scope, {})
            faults += [misreading(cls, recorded.get(name, {})) for name, cls in enums.items()]
            if not scope.endswith(PLACES):
                faults += [misreading(cls, values) for cls, values in _renamed(enums, recorded)]
        for name, cls in enums.items():
            if name in unverified and is_numbered_by_position(cls):
                cause = (
                    f"{cls.__name__} is numbered by position, and was stored by a release "
                    "that did not record its numbers, so they may have shifted."
                )
                faults.append((cause, _PIN))
    yield from dict.fromkeys(filter(None, faults))


def _renamed(
    enums: dict[str, type[Enum]], recorded: dict[str, Values]
) -> Iterator[tuple[type[Enum], Values]]:
    """Pairs of a new enum and the recorded values of a lost one that it may have replaced."""
    known = {cls for name, cls in enums.items() if name in recorded}
    for name, values in recorded.items():
        for cls in () if name in enums else enums.values():
            if cls not in known and resembles(cls, values):
                yield cls, values


def _unverified(
    registry: Registry, saga: SagaVersions, store: Store, editions: list[dict[str, Any]]
) -> set[str]:
    """The names of the classes that may have changed since a format 1 store last saw them.

    An edition of format 1 records no enum's values. It has one digest of the saga's classes and one
    of its handlers' commands, and each changes with the order of an enum's members.
    """
    names: set[str] = set()
    if editions and not any("enums" in edition for edition in editions):
        layouts = list(map(_as_in_format_1, layouts_of(saga)))
        if all(edition["hash"] != digest(edition["outlines"], layouts) for edition in editions):
            names.update(name for edition in editions for name in edition["schemas"])
            present = {name for layout in layouts for name in layout}
            if any(edition["schemas"].keys() - present for edition in editions):
                names |= present  # A class that has gone may be here under a new name.
    workers = [edition for edition in editions if edition["handled"]]
    if registry.handlers is not None and workers and not any("enums" in it for it in workers):
        layout = layout_of(saga.latest, registry.handlers.registered)
        requirements = (
            read_requirements(it.requirements) for it in store.groups() if it.saga == saga.name
        )
        changed = all(edition["handled"] != digest(layout) for edition in workers)
        if changed and any(needed.commands != () for needed in requirements):
            names.update(layout.keys() - describe(registry, saga)["schemas"].keys())
    return names


def _as_in_format_1(layout: dict[str, Any]) -> dict[str, Any]:
    """A layout without the classes and fields that this library has added since format 1."""
    kept = {name: shape for name, shape in layout.items() if name not in _LATER_CLASSES}
    for name in kept.keys() & _LATER_FIELDS:
        version, fields = kept[name]
        kept[name] = [
            version,
            {it: form for it, form in fields.items() if it != _LATER_FIELDS[name]},
        ]
    return kept
