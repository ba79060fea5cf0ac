"""The sagas under test."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

from ..engine import Registry
from ..model.saga import Saga
from ..model.storage import Codec

Sagas: TypeAlias = Saga | Sequence[Saga]
"""One saga by itself, or a list of sagas that run together."""


class System:
    """Sagas with their registry and serializers. Building those is slow, so runs share it."""

    def __init__(self, sagas: Sagas, codec: Codec | None) -> None:
        listed: list[Any] = list(sagas) if isinstance(sagas, list | tuple) else [sagas]
        for saga in listed:
            if not isinstance(saga, Saga):
                raise TypeError(f"A {type(saga).__name__} is not a saga. Call .build() on it.")
        if not listed:
            raise ValueError("The list of sagas is empty. Give at least one.")
        self.given = sagas
        self.codec = codec
        self.runs_children = not isinstance(sagas, Saga)
        """If false, a `Spawn` starts nothing, and the test gives the `ChildEnded`."""
        self.registry = Registry(listed, codec=codec, fallback=lambda command, context: None)
        self.sagas = {name: versions.latest.saga for name, versions in self.registry.sagas.items()}
        self.first = next(iter(self.sagas.values()))
        self.takes: Callable[[type], bool] = cache(self.registry.takes)
        """Whether any of the sagas takes events of a class."""

    def check(self, event: object) -> None:
        """Raises `EncodingError` if a runner would refuse the event."""
        self.registry.events.write(event, learn=True)

    def named(self, saga: Saga | str) -> Saga:
        name = name_of(saga)
        if name not in self.sagas:
            known = ", ".join(map(repr, self.sagas))
            raise ValueError(f"The test has no saga {name!r}. It has {known}.")
        return self.sagas[name]


def name_of(saga: Saga | str) -> str:
    return saga if isinstance(saga, str) else saga.name
