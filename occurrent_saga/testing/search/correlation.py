"""Making events of every type belong to one instance.

A correlator is any function, so it is probed: a field is part of the id if changing it changes the
id, and values for those fields are tried until every type gives the same one.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, product
from typing import Any, TypeAlias
from uuid import UUID

from ...model.saga import Saga
from ...model.text import id_text
from ..values import Path, changed, leaves
from .maker import USUAL, usual

Pins: TypeAlias = dict[Path, Any]
"""The fields that make an event's id, with the values that they must have."""

_MOST_TRIES = 2000


def pin(
    saga: Saga, specimens: Mapping[type, list[Any]], texts: list[str]
) -> tuple[str, dict[type, Pins]]:
    """An id, and pins for the types that can share it. Earlier specimens' ids are preferred."""
    separators = [text for text in texts if not text[-1].isalnum()]
    probes = {cls: _Probe(saga, each, separators) for cls, each in specimens.items()}
    ids = dict.fromkeys(id for probe in probes.values() for id in list(probe.examples)[:4])
    chosen, best = "", dict[type, Pins]()
    for id in ids:
        hints = [value for probe in probes.values() for value in probe.pins_of(id).values()]
        solutions = {cls: probe.solve(id, hints) for cls, probe in probes.items()}
        solved = {cls: pins for cls, pins in solutions.items() if pins is not None}
        if len(solved) > len(best) and any(issubclass(cls, saga.starts) for cls in solved):
            chosen, best = id, solved
        if len(best) == len(probes):
            break
    return chosen, best


class _Probe:
    def __init__(self, saga: Saga, specimens: list[Any], separators: list[str]) -> None:
        self._correlator, self._separators = (
            saga.routing.correlators[type(specimens[0])],
            separators,
        )
        self._specimens = specimens
        self.examples: dict[str, Any] = {}
        """An event for each id that was seen."""
        self._paths: dict[Path, None] = {}
        for specimen in specimens:
            self._id(specimen, {})
        if not self.examples:  # Perhaps the id must have a form, such as digits or "order:1".
            texts = [path for path, value in leaves(specimens[0]) if type(value) is str]
            for text in self._spellings("1"):
                self._id(specimens[0], dict.fromkeys(texts, text))
        others = [dict(leaves(each)) for each in specimens]
        for id, example in list(self.examples.items())[:3]:
            for path, value in leaves(example):
                values = [each[path] for each in others if path in each]
                for other in [*usual(type(value)), *values]:
                    if self._id(example, {path: other}, refused=id) != id:
                        self._paths[path] = None
                        break

    def _id(self, event: object, changes: Pins, refused: str | None = None) -> str | None:
        try:
            event = changed(event, changes)
        except Exception:
            return refused
        with suppress(Exception):
            if self._correlator and (id := self._correlator(event)) not in (None, ""):
                text = id_text(id)
                self.examples.setdefault(text, event)
                return text
        return None

    def pins_of(self, id: str) -> Pins:
        found = leaves(self.examples.get(id))
        return {path: value for path, value in found if path in self._paths}

    def solve(self, id: str, hints: list[Any]) -> Pins | None:
        for base in list(self.examples.values())[:1]:
            texts = [id, *map(str, hints), *re.findall(r"\w+", id), *self._spellings(id)]
            own = {path: value for path, value in leaves(base) if path in self._paths}
            options = [[*_like(value, hints, texts), value] for value in own.values()]
            for values in islice(product(*options), _MOST_TRIES):
                if id in self.examples:
                    break
                self._id(base, dict(zip(own, values, strict=True)))
        return self.pins_of(id) if id in self.examples else None

    def _spellings(self, id: str) -> list[str]:
        joined = (text for each in self._separators for text in (each + id, id + each + id))
        return [id, *joined, str(USUAL[UUID][0])]


def _like(value: object, hints: list[Any], texts: list[str]) -> Iterator[Any]:
    """The hints and texts that can be had as the type of `value`."""
    cls: Any = type(value)
    yield from (hint for hint in hints if type(hint) is cls)
    for text in dict.fromkeys(texts) if cls in (str, int, UUID) else ():
        with suppress(ValueError):
            yield cls(text)
