"""What tells one state from another, without details such as ids and free text."""

from collections.abc import Hashable, Iterator, Mapping, Set
from enum import Enum
from typing import Any

from ...dsl.fan_out import FanOut
from ...dsl.machine import FlowState
from ...model.saga import Saga
from ..values import fields
from .input_model import InputModel

_MAX_COUNT = 30
_MAX_VISITS = 5


def features_of(model: InputModel, saga: Saga, state: Any) -> list[Hashable]:
    """The first is the coarsest, and stands for the place that the instance is in."""
    step = saga.step_of(state)
    place: Hashable = saga.name, step
    if isinstance(state, FlowState):
        features = [place, (place, min(state.received.visits, _MAX_VISITS))]
        if awaited := model.awaited.get((saga.name, step or "")):
            received = list(map(type, state.received[state.entered :]))
            features += [(place, cls, received.count(cls)) for cls in awaited]
        return features
    traits = list(_traits(state, (), model.generator.constants[str]))
    place = place, *(trait for trait in traits if isinstance(trait[1], type | bool | Enum))
    return [place, *((place, trait) for trait in traits)]


def _traits(value: Any, path: tuple[Any, ...], texts: list[str]) -> Iterator[tuple[Any, Any]]:
    """`texts` are the constants of the sagas' code."""
    if isinstance(value, bool | Enum):
        yield path, value
    elif isinstance(value, int):
        yield path, max(-1, min(value, _MAX_COUNT))
    elif isinstance(value, str):
        yield path, value if value in texts else ""
    elif isinstance(value, FanOut):
        order = tuple(position for chunk in value.outcomes[:1] for position, _ in chunk[:3])
        yield path, (order, len(value.open), len(value.doubts), value.failure is None)
    elif parts := fields(value):
        yield path, type(value)
        for name, part in parts.items():
            yield from _traits(part, (*path, name), texts)
    elif isinstance(value, Mapping):
        yield path, len(value)
        for key in texts:
            yield from _traits(value[key], (*path, key), texts) if key in value else ()
    elif isinstance(value, list | tuple | Set):
        yield path, len(value)
    else:
        yield path, type(value)
