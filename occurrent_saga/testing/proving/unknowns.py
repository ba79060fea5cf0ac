"""Placeholders for what a proof does not model, so that reading one cannot go unnoticed."""

from collections.abc import Mapping
from typing import Any, NoReturn

from attrs import evolve, fields
from msgspec.structs import replace

from ...dsl.run import Run, StepUndone, UndoStep
from ...model.effects import Issue, Transition
from ...model.inputs import Begun, CommandFailed
from ..trace import Trace
from .paths import Path

_OF_A_TRANSACTION: dict[type, tuple[str, ...]] = {
    Begun: ("saga_id",),
    Run: ("id", "key", "hints"),
    Issue: ("request_id",),
    UndoStep: ("hints",),
    StepUndone: ("hints",),
}


class Unknown:
    """Ends the path if it is used in any way."""

    def __init__(self, path: Path, what: str) -> None:
        self._path = path
        self._what = what

    def _refuse(self, *_: object) -> NoReturn:
        self._path.abandon(f"It reads {self._what}, which is not modelled.")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # CrossHair asks every object for its own hooks.
            raise AttributeError(name)
        self._refuse()

    __eq__ = __hash__ = __bool__ = __repr__ = __reduce_ex__ = _refuse
    __len__ = __iter__ = __getitem__ = __contains__ = _refuse


def trace_of(path: Path, known: Mapping[str, Any]) -> Trace:
    """A trace in which every other field is unknown."""
    unknown: dict[str, Any] = {}
    for field in fields(Trace):
        # Its private fields are what the method `instances` reads.
        name = "instances" if field.name.startswith("_") else field.name
        unknown[field.alias] = Unknown(path, f"trace.{name}")
    return Trace(**{**unknown, **known})


def masked(path: Path, value: Any) -> Any:
    """A transaction's input, state or transition, with its id, keys and hints unknown."""
    if isinstance(value, Transition):
        effects = tuple(masked(path, effect) for effect in value.effects)
        return replace(value, state=masked(path, value.state), effects=effects)
    if isinstance(value, Issue | CommandFailed):
        value = evolve(value, command=masked(path, value.command))
    for cls, names in _OF_A_TRANSACTION.items():
        if isinstance(value, cls):
            record: Any = value
            return evolve(record, **{it: Unknown(path, f"a transaction's {it}") for it in names})
    return value
