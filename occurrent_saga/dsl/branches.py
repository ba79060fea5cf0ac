"""The branches of a flow's step, and the build-time checks on them."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from enum import Enum
from typing import Any, Generic, TypeAlias

from attrs import field, frozen
from typing_extensions import TypeForm, TypeVar

from ..model.effects import C_co, Issue, UntimedEffect
from ..model.saga import C
from ..model.text import plain
from ..model.types import event_classes, related
from .builder import T, function_problems, is_name
from .conditions import (
    AnyOf,
    Condition,
    Counted,
    condition_problems,
    implies,
    leaves,
    require_condition,
)
from .received import Received

E_co = TypeVar("E_co", covariant=True, default=Any)
Commands: TypeAlias = Sequence[C | Issue[C] | UntimedEffect]


class Move(Enum):
    NEXT = "NEXT"
    END = "END"
    STAY = "STAY"


NEXT = Move.NEXT
END = Move.END
STAY = Move.STAY


@frozen
class Goto:
    step: str


Continuation: TypeAlias = Move | Goto


def goto(step: str) -> Continuation:
    """Enter a step by name, even the current one: its timeout and conditions start anew."""
    return Goto(plain(step))


@frozen
class On(Generic[E_co, C_co]):
    types: tuple[type, ...]
    reaction: Callable[[Any, Received], Any] | None
    then: Continuation
    only_if: Callable[[Any, Received], bool] | None
    form: Any = field(default=None, eq=False)
    """The type as it was written, with any arguments."""

    @property
    def condition(self) -> Counted:
        return Counted(self.types, form=self.form)

    def __str__(self) -> str:
        return f"on({self.condition})"


@frozen
class When(Generic[C_co]):
    condition: Condition
    reaction: Callable[[Received], Any] | None
    then: Continuation

    def __str__(self) -> str:
        return f"when({self.condition})"


def time_label(after: timedelta) -> str:
    return f"after {after}".removesuffix(", 0:00:00")


@frozen
class Deadline(Generic[C_co]):
    reaction: Callable[[Received], Any] | None
    after: timedelta | Callable[[Received], timedelta] | None
    at: Callable[[Received], datetime] | None
    then: Continuation
    name: str | None = None
    only_if: Callable[[Received], bool] | None = None

    def timer(self, step: str) -> str:
        return f"step:{step}" if self.name is None else f"step:{step}:{self.name}"

    @property
    def label(self) -> str:
        time = time_label(self.after) if isinstance(self.after, timedelta) else "at its deadline"
        return time if self.name is None else f"{self.name}, {time}"

    def __str__(self) -> str:
        return "timeout(...)" if self.name is None else f"timeout(name={self.name!r})"


Branch: TypeAlias = On[E_co, C_co] | When[C_co] | Deadline[C_co]


def on(
    cls: TypeForm[T],
    reaction: Callable[[T, Received], Commands[C]] | None = None,
    *,
    then: Continuation,
    only_if: Callable[[T, Received], bool] | None = None,
) -> On[T, C]:
    """A branch for an event of a class, subclass or union.

    The optional reaction is `fn(event, received)`, and returns a list of commands. With
    `only_if=fn(event, received)`, the branch fires only if that passes. `then` is `NEXT`, `END`,
    `STAY` or `goto("step")`.
    """
    return On(types=event_classes(cls), reaction=reaction, then=then, only_if=only_if, form=cls)


def when(
    condition: Condition,
    reaction: Callable[[Received], Commands[C]] | None = None,
    *,
    then: Continuation,
) -> When[C]:
    """A branch that fires when an event arrives and a condition holds.

    Make the condition with `event`, `all_of` or `any_of`. It counts from the moment that the step
    was entered, and leaves out the event that entered it. The optional reaction is `fn(received)`,
    and reads only those events. With `then=STAY`, the branch fires again on each further event that
    it counts.
    """
    return When(condition=require_condition(condition), reaction=reaction, then=then)


def timeout(
    reaction: Callable[[Received], Commands[C]] | None = None,
    *,
    after: timedelta | Callable[[Received], timedelta] | None = None,
    at: Callable[[Received], datetime] | None = None,
    then: Continuation,
    name: str | None = None,
    only_if: Callable[[Received], bool] | None = None,
) -> Deadline[C]:
    """A branch that fires `after` a time in the step, or `at` an instant.

    The optional reaction is `fn(received)`, and returns a list of commands. `after` is a timedelta,
    or a `fn(received)` that gives one. `at` is a `fn(received)` that gives a datetime with a zone.
    `only_if=fn(received)` says whether to arm the timer at all. All three are asked as the step is
    entered, and not again when the timer fires.

    If a step has several timeouts, all but one need a `name`. The timer is called `step:<step>`, or
    `step:<step>:<name>`. With `then=STAY` it fires once, and leaves the others running.
    """
    name = None if name is None else plain(name)
    return Deadline(reaction=reaction, after=after, at=at, then=then, name=name, only_if=only_if)


def branch_problems(branches: Sequence[Branch], steps: Sequence[str]) -> Iterator[str]:
    names = [branch.name for branch in branches if isinstance(branch, Deadline)]
    for name in (name for name in names if names.count(name) > 1):
        if name is None:
            yield "has two timeouts with no name. Give all but one a name=."
        else:
            yield f"has two timeouts named {name!r}. Give each its own name=."
    earlier: list[On | When] = []
    for branch in branches:
        if not isinstance(branch.then, Continuation):
            yield f"has then={branch.then!r} in {branch}. Use NEXT, END, STAY or goto(...)."
        elif isinstance(branch.then, Goto) and branch.then.step not in steps:
            known = ", ".join(map(repr, steps))
            yield f"has a goto to {branch.then.step!r}, which is no step. Use one of {known}."
        arguments = ("event", "received") if isinstance(branch, On) else ("received",)
        if branch.reaction is not None:
            yield from function_problems(branch, branch.reaction, *arguments)
        if not isinstance(branch, When) and branch.only_if is not None:
            yield from function_problems(f"the only_if= of {branch}", branch.only_if, *arguments)
        if isinstance(branch, Deadline):
            yield from _deadline_problems(branch)
            continue
        faults = list(condition_problems(branch.condition))
        yield from faults
        if not faults:
            if winner := _shadowed_by(branch, earlier):
                yield f"has {branch} hidden by the earlier {winner}. Reorder them, or remove one."
            earlier.append(branch)


def _deadline_problems(branch: Deadline) -> Iterator[str]:
    if branch.name is not None and not is_name(branch.name):
        yield f"has a timeout named {branch.name!r}. Give a short, printable string."
    if (branch.after is None) == (branch.at is None):
        yield "has a timeout that needs exactly one of after= and at=. Give one."
    elif branch.at is not None:
        yield from function_problems("the at= of its timeout", branch.at, "received")
    elif callable(branch.after):
        yield from function_problems("the after= of its timeout", branch.after, "received")
    elif not (isinstance(branch.after, timedelta) and branch.after.days >= 0):
        yield f"has a timeout after {branch.after!r}. Give a timedelta of zero or more."


def _shadowed_by(branch: On | When, earlier: list[On | When]) -> str:
    """Describe the earlier branches that always win over this one, or give "" if it can fire."""
    # An unguarded branch that leaves the step wins whenever its condition holds. A branch that
    # stays takes only its own events: a later `on` never sees those, but they still count towards a
    # later `when`.
    leaving: list[On | When] = []
    unguarded: list[On | When] = []
    stayed_on: tuple[type, ...] = ()
    for other in earlier:
        types = tuple(cls for leaf in leaves(other.condition) for cls in leaf.types)
        if other.then is STAY:
            stayed_on += types
        # With `distinct`, a branch that stays passes on the events whose value it has seen.
        if other.then is STAY and any(leaf.distinct for leaf in leaves(other.condition)):
            continue
        if isinstance(other, When) or other.only_if is None:
            unguarded.append(other)
            missed = isinstance(other, On) and any(related(cls, stayed_on) for cls in types)
            if other.then is not STAY and not missed:
                leaving.append(other)
    winners = [other for other in leaving if implies(branch.condition, other.condition)]
    if winners:
        return str(winners[0])
    if leaving and implies(branch.condition, AnyOf(tuple(it.condition for it in leaving))):
        return " and ".join(map(str, leaving))
    takers = [
        next(
            (
                other
                for other in unguarded
                if implies(Counted((cls,), 1, leaf.where), other.condition)
            ),
            "",
        )
        for leaf in leaves(branch.condition)
        for cls in leaf.types
    ]
    return " and ".join(dict.fromkeys(map(str, takers))) if all(takers) else ""
