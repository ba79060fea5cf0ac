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
from .generator import COMMON_VALUES, common_values

IdFields: TypeAlias = dict[Path, Any]
"""The fields that make an event's id, with the values that they must have."""

_MAX_TRIES = 2000


def find_shared_id(
    saga: Saga, samples: Mapping[type, list[Any]], texts: list[str]
) -> tuple[str, dict[type, IdFields]]:
    """Find the id that the most event types can share, and the field values that give it.

    Of two ids that are equally good, the one from an earlier sample wins.
    """
    separators = [text for text in texts if not text[-1].isalnum()]
    probes = {cls: _Probe(saga, events, separators) for cls, events in samples.items()}
    ids = dict.fromkeys(id for probe in probes.values() for id in list(probe.examples)[:4])
    chosen = ""
    best = dict[type, IdFields]()
    for id in ids:
        hints = [value for probe in probes.values() for value in probe.id_fields_of(id).values()]
        solutions = {cls: probe.solve(id, hints) for cls, probe in probes.items()}
        solved = {cls: id_fields for cls, id_fields in solutions.items() if id_fields is not None}
        if len(solved) > len(best) and any(issubclass(cls, saga.starts) for cls in solved):
            chosen = id
            best = solved
        if len(best) == len(probes):
            break
    return chosen, best


class _Probe:
    """Finds out, by calling one event type's correlator, which fields make up its id."""

    def __init__(self, saga: Saga, samples: list[Any], separators: list[str]) -> None:
        self._correlator = saga.routing.correlators[type(samples[0])]
        self._separators = separators
        self._samples = samples
        self.examples: dict[str, Any] = {}
        """An event for each id that was seen."""
        self._paths: dict[Path, None] = {}
        for sample in samples:
            self._id(sample, {})
        if not self.examples:  # Perhaps the id must have a form, such as digits or "order:1".
            texts = [path for path, value in leaves(samples[0]) if type(value) is str]
            for text in self._spellings("1"):
                self._id(samples[0], dict.fromkeys(texts, text))
        others = [dict(leaves(each)) for each in samples]
        for id, example in list(self.examples.items())[:3]:
            for path, value in leaves(example):
                values = [each[path] for each in others if path in each]
                for other in [*common_values(type(value)), *values]:
                    if self._id(example, {path: other}, refused=id) != id:
                        self._paths[path] = None
                        break

    def _id(self, event: object, changes: IdFields, refused: str | None = None) -> str | None:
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

    def id_fields_of(self, id: str) -> IdFields:
        found = leaves(self.examples.get(id))
        return {path: value for path, value in found if path in self._paths}

    def solve(self, id: str, hints: list[Any]) -> IdFields | None:
        """The field values that give this id, or None if none were found."""
        for base in list(self.examples.values())[:1]:
            texts = [id, *map(str, hints), *re.findall(r"\w+", id), *self._spellings(id)]
            own = {path: value for path, value in leaves(base) if path in self._paths}
            options = [[*_like(value, hints, texts), value] for value in own.values()]
            for values in islice(product(*options), _MAX_TRIES):
                if id in self.examples:
                    break
                self._id(base, dict(zip(own, values, strict=True)))
        return self.id_fields_of(id) if id in self.examples else None

    def _spellings(self, id: str) -> list[str]:
        joined = (
            text for separator in self._separators for text in (separator + id, id + separator + id)
        )
        return [id, *joined, str(COMMON_VALUES[UUID][0])]


def _like(value: object, hints: list[Any], texts: list[str]) -> Iterator[Any]:
    """Candidates of the same type as `value`: the hints of that type, and the texts converted."""
    cls: Any = type(value)
    yield from (hint for hint in hints if type(hint) is cls)
    for text in dict.fromkeys(texts) if cls in (str, int, UUID) else ():
        with suppress(ValueError):
            yield cls(text)
