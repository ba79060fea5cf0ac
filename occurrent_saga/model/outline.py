"""A saga's structure as plain data, for diagrams, coverage and release checks."""

from typing import Any, Literal

from attrs import Attribute, asdict, field, fields_dict, frozen

from .ids import digest

_OPTIONAL = {"optional": True}
"""Marks a field that changes no fingerprint while it has its default."""


@frozen
class BranchOutline:
    """One way to react. `step` is None where it is open at any time, or the saga has no steps."""

    step: str | None
    kind: Literal["start", "on", "when", "timeout", "late"]
    label: str
    events: tuple[str, ...] = ()
    then: Literal["goto", "stay", "end"] = "stay"
    target: str | None = None
    guarded: bool = False
    position: int = 0


@frozen
class StepOutline:
    """One step of a flow or a transaction, in an `Outline`."""

    name: str
    branches: tuple[BranchOutline, ...] = ()
    kind: Literal["wait", "query", "command", "each", "parallel"] = "wait"
    undoable: bool = False
    conditional: bool = False
    calls: tuple[str, ...] = field(default=(), metadata=_OPTIONAL)
    """The names of a parallel step's calls."""
    undos: tuple[str, ...] = field(default=(), metadata=_OPTIONAL)
    """Those of them that have an undo."""

    def has_undo(self, item: int | str | None = None) -> bool:
        """Whether the call that `item` names has an undo, or else any call of the step."""
        return item in self.undos if item in self.calls else self.undoable or bool(self.undos)


@frozen
class Outline:
    """A saga's structure as plain data, from which diagrams and release checks are made.

    Types appear under their stored names. `branches` are those that belong to no one step.
    """

    name: str
    version: int
    kind: Literal["core", "flow", "stateless", "transaction"]
    starts: tuple[BranchOutline, ...]
    events: tuple[str, ...]
    commands: tuple[str, ...]
    timers: tuple[str, ...] = ()
    steps: tuple[StepOutline, ...] = ()
    branches: tuple[BranchOutline, ...] = ()
    rigid: bool = False
    """Whether an instance must finish on the very steps that it began on, and can skip nothing."""
    topics: tuple[str, ...] = field(default=(), metadata=_OPTIONAL)
    """The events that are found by key. Those that many instances can get end in " (many)"."""
    rejects: tuple[str, ...] = field(default=(), metadata=_OPTIONAL)
    restartable: bool = field(default=False, metadata=_OPTIONAL)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Outline":
        """The reverse of `attrs.asdict`, after a trip through JSON."""

        def build(kind: type, fields: dict[str, Any]) -> Any:
            nested = {"starts": BranchOutline, "branches": BranchOutline, "steps": StepOutline}
            values = {name: fields[name] for name in fields_dict(kind) if name in fields}
            for name, value in values.items():
                if isinstance(value, list | tuple):
                    values[name] = tuple(
                        build(nested[name], it) if name in nested else it for it in value
                    )
            return kind(**values)

        outline: Outline = build(cls, data)
        return outline

    @property
    def fingerprint(self) -> str:
        """The same on every machine and Python version, for the same structure."""
        if self.rigid:
            return digest([(step.name, step.kind, *step.calls) for step in self.steps])[:12]
        return digest(asdict(self, filter=_counts))[:12]


def _counts(attribute: "Attribute[Any]", value: object) -> bool:
    return not attribute.metadata.get("optional") or value != attribute.default
