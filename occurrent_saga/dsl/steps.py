"""A transaction's steps, as its builder gives them to its rules."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal

from attrs import field, frozen

from ..model.effects import MOST_LANES
from ..model.features import Correlator
from ..model.handlers import Handler
from ..model.inputs import Signal, Timeout
from ..model.outline import BranchOutline, StepOutline
from ..model.storage import stored_name
from ..model.text import id_text, plain
from .annotations import runtime_classes, unknown_names
from .branches import time_label
from .builder import UNDECLARED, function_problems, is_name

EMPTY_UNDO_ADVICE = (
    "If it never leaves anything to undo, give it undo=lambda *_: None, undo_idempotent=True."
)
LACKS_UNDO = (
    "must be undone, and has no undo. Undo it by other means, and resolve it as succeeded. "
    + EMPTY_UNDO_ADVICE
)
"""The reason for parking a run, after the name of the step or call."""


@frozen
class Calls:
    """A function with side effects, and the undo that reverses it."""

    run: Handler
    undo: Handler | None


@frozen(kw_only=True)
class Wait:
    event_type: Any
    types: tuple[type, ...]
    by: Correlator
    key: Callable[[Any], Any]
    within: timedelta | None
    apply: Callable[[Any, Any], Any] | None

    def key_of(self, input: object) -> str | None:
        """None for an input of another type, or one that has no key."""
        key = self.by(input) if isinstance(input, self.types) else None
        return None if key is None else id_text(key)


@frozen(kw_only=True)
class Step:
    name: str = field(converter=plain)
    kind: Literal["query", "command", "each", "parallel", "wait"]
    when: Callable[[Any], bool] | None
    calls: Mapping[str, Calls] = field(factory=dict)
    """By name. Only those of a `parallel` have one that is not empty."""
    call_names: tuple[str, ...] = ()
    """Those of a `parallel`, as they were given."""

    entity_type: Any = UNDECLARED
    """The annotation of the entity that it gives."""
    part_types: tuple[Any, ...] = ()
    """The annotations of a fan-out's items and of their outputs."""
    named_types: Any = UNDECLARED
    """A fan-out's `output=`, which may name any of those three."""

    items: Callable[[Any], Iterable[Any]] | None = None
    collect: Callable[[Any, Any], Any] | None = None
    limit: int = 1
    wait: Wait | None = None

    entity_classes: tuple[type, ...] = field(init=False)
    """Empty if they are not declared."""

    @entity_classes.default
    def _entity_classes(self) -> tuple[type, ...]:
        return runtime_classes(self.entity_type)

    @property
    def output_types(self) -> Iterator[tuple[str, Any]]:
        """What each of its calls gives, by the call's name."""
        return zip(self.calls, self.part_types or (self.entity_type,), strict=False)

    @property
    def stored_types(self) -> tuple[Any, ...]:
        return self.entity_type, self.named_types, *self.part_types

    @property
    def timer(self) -> str:
        return f"step:{self.name}"

    @property
    def is_undoable(self) -> bool:
        return any(calls.undo for calls in self.calls.values())

    def outline(self) -> StepOutline:
        branches = []
        if wait := self.wait:
            names = tuple(map(stored_name, wait.types))
            label = " | ".join(names)
            branches.append(BranchOutline(self.name, "on", label, events=names, then="goto"))
            if wait.within is not None:
                label = time_label(wait.within)
                branches.append(BranchOutline(self.name, "timeout", label, then="end", position=1))
        return StepOutline(
            self.name,
            branches=tuple(branches),
            kind=self.kind,
            undoable=self.is_undoable,
            conditional=self.when is not None,
            calls=self.call_names,
            undos=tuple(name for name in self.call_names if self.calls[name].undo),
        )

    def problems(self) -> Iterator[str]:
        for name in unknown_names(self.stored_types):
            yield (
                f"is annotated to give {name}, which cannot be found at run time. "
                "Import it outside TYPE_CHECKING, or name the class in output=."
            )
        if self.kind == "each":
            yield from function_problems("items=", self.items, "entity")
            if type(self.limit) is not int or not 1 <= self.limit <= MOST_LANES:
                yield f"has limit={self.limit!r}. Give a whole number from 1 to {MOST_LANES:,}."
        elif self.kind == "parallel":
            if not 1 <= self.limit <= MOST_LANES:
                yield f"has {self.limit:,} calls. Give it 1 to {MOST_LANES:,} of call(name, fn)."
            for name, count in Counter(self.call_names).items():
                if count > 1:
                    yield f"has two calls named {name!r}. Rename one."
                if not is_name(name):
                    yield f"has a call named {name!r}. Give a short, printable string."
        if self.collect is not None:
            yield from function_problems("collect=", self.collect, "entity", "outputs")
        if wait := self.wait:
            yield from function_problems("by=", wait.by, "event")
            yield from function_problems("key=", wait.key, "entity")
            if wait.apply is not None:
                yield from function_problems("apply=", wait.apply, "entity", "event")
            for cls in (cls for cls in wait.types if issubclass(cls, Signal | Timeout)):
                yield f"waits for {cls.__name__}, which is never published. Wait for an event."
