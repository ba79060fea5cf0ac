"""Searching a saga's runs for a fault.

Each run that gets somewhere new is kept. Later runs go on from the kept ones, so a fault that lies
deep costs little more than one near the start.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from enum import Enum
from typing import Any

from attrs import frozen

from ...model.effects import Transition
from ...model.outline import BranchOutline
from ...model.saga import Saga
from ...model.storage import Codec
from ..checks import Invariant, audited, check
from ..script import Fault, Impossible
from ..simulation import Applied, Engine
from ..values import source
from .dice import Dice, Sampler
from .report import failure
from .shrinking import shrink
from .walk import Walk
from .world import Replies, Strategies, World, is_named

_SHRINKING_INPUTS = 30_000
_AIMS = 30


@frozen(kw_only=True)
class Coverage:
    """What a search that found no fault has looked at."""

    runs: int
    reached_steps: tuple[str, ...]
    missed_steps: tuple[str, ...]
    reached_branches: tuple[BranchOutline, ...]
    missed_branches: tuple[BranchOutline, ...]
    waits_forever: tuple[str, ...]
    """Steps that were seen waiting with no timer armed. A core saga's states go by their class."""

    def __str__(self) -> str:
        lines = [
            f"No fault in {self.runs:,} runs. Steps reached: {len(self.reached_steps)}. "
            f"Branches reached: {len(self.reached_branches)}.",
            *(f"Missed step: {step}" for step in self.missed_steps),
            *(f"Missed branch: {it.step or 'any step'}: {it.label}" for it in self.missed_branches),
            *(f"Can wait forever: {step}" for step in self.waits_forever),
        ]
        return "\n".join(lines)


class _Search:
    def __init__(self, world: World, invariants: list[Invariant], dice: Dice) -> None:
        self._world, self._invariants, self._dice = world, invariants, dice
        self._engine = Engine(audited(world.saga), world.engine.codec)
        self._kept: dict[Hashable, list[Any]] = {}
        """The shortest script to each mark."""
        self._untried: list[Hashable] = []
        self._places: dict[Hashable, list[Hashable]] = {}
        """The marks in groups, so that one place with many does not crowd out the others."""
        self._guarded: dict[str | None, list[BranchOutline]] = {
            step.name: [it for it in step.branches if it.guarded]
            for step in world.saga.outline.steps
        }
        self._aims = Counter[str | None]()
        self._met: set[Hashable] = set()
        self._probes: dict[Hashable, int] = {}
        """How often each mark of a core saga's states was probed from."""
        self._steps: set[str | None] = set()
        self._branches: set[BranchOutline | None] = set()
        self._timeless: dict[str, None] = {}
        self.budget = _SHRINKING_INPUTS
        """How many more inputs may be applied in shrinking."""
        self.script: list[Any] = []
        """That of the latest run, with the move that it failed on."""

    def run(self, max_moves: int) -> None:
        """Raises `Fault` if it finds one."""
        dice, walk = self._dice, Walk(self._world, self._engine)
        self.script, moves = walk.script, dice.among([12, 12, 12, max_moves])
        if self._probes and not dice.below(10):
            return self._probe(walk, max_moves)
        if self._kept and dice.below(4):
            if self._untried and dice.below(2):
                mark = self._untried.pop()
            else:
                mark = dice.among(dice.among(list(self._places.values())))
            self._resume(walk, mark, max_moves)
            moves = 1 + dice.below(8)
        steering = dice.below(4)
        for _ in range(min(moves, max_moves - len(walk.script))):
            if (move := self._aimed(walk)) is None:
                move = walk.choose(dice, dice.below(4) < steering)
            if move is None:
                break
            self._extend(walk, move)

    def _probe(self, walk: Walk, max_moves: int) -> None:
        """A core saga's guards are not in its outline, so try hard for any state not yet met."""

        def is_new(transition: Transition) -> bool:
            return not self._met.issuperset(walk.marks_of(transition.state))

        mark = min(reversed(self._probes), key=self._probes.__getitem__)
        self._probes[mark] += 1
        self._resume(walk, mark, max_moves)
        while len(walk.script) < max_moves and (move := walk.aim(self._dice, is_new)) is not None:
            self._extend(walk, move)

    def _resume(self, walk: Walk, mark: Hashable, max_moves: int) -> None:
        for move in self._kept[mark][: max_moves - 1]:
            walk.take(move)

    def _extend(self, walk: Walk, move: object) -> None:
        self._note(walk, self._checked(walk, move))

    def _aimed(self, walk: Walk) -> Any:
        """An event that takes a guarded branch which no run has taken yet, or None."""
        missed = [it for it in self._guarded.get(walk.step, ()) if it not in self._branches]
        if not missed or self._aims[walk.step] >= _AIMS:
            return None
        self._aims[walk.step] += 1
        branch = self._dice.among(missed)
        return walk.aim(self._dice, lambda transition: transition.branch == branch, branch.events)

    def _checked(self, walk: Walk, move: object) -> list[Applied]:
        applied = walk.take(move)
        if applied and self._invariants:
            trace = walk.trace()
            for invariant in self._invariants:
                check(invariant, trace)
        return applied

    def _note(self, walk: Walk, applied: list[Applied]) -> None:
        saga = self._world.saga
        if not applied:
            return
        for each in applied:
            self._steps.add(saga.step_of(each.transition.state))
            self._branches.add(each.transition.branch)
            if each is walk.applied[0] or saga.routing.per_event:
                starts = saga.outline.starts
                self._branches.update(it for it in starts if is_named(type(each.input), it.events))
        self._met.update(walk.marks)
        if walk.completed and not saga.routing.per_event:
            return
        for mark in walk.marks if saga.outline.kind == "core" else ():
            self._probes.setdefault(mark, 0)
        timers = tuple(walk.timers)
        if not (timers or walk.completed or saga.outline.kind == "transaction"):
            self._timeless[walk.step or _kind_of(walk.state)] = None
        inputs = Counter(type(each.input) for each in walk.applied)
        issued = Counter(type(it) for each in walk.applied for it in each.transition.commands)
        place, branch = (walk.step, type(walk.state)), applied[-1].transition.branch
        history: list[Hashable] = [(place, each) for each in (timers, frozenset(issued), branch)]
        self._keep(walk, walk.marks[0], [*walk.marks, *history])
        self._keep(walk, "counts", [(cls, min(n, 8)) for cls, n in (inputs + issued).items()])

    def _keep(self, walk: Walk, place: Hashable, marks: list[Hashable]) -> None:
        for mark in marks:
            if mark not in self._kept:
                self._untried.append(mark)
                self._places.setdefault(place, []).append(mark)
            elif len(self._kept[mark]) <= len(walk.script):
                continue
            self._kept[mark] = list(walk.script)

    def shrunk(self, fault: Fault) -> tuple[list[Any], Fault]:
        def shows(script: list[Any]) -> list[Any] | None:
            nonlocal fault
            walk = Walk(self._world, self._engine)
            for count, move in enumerate(script if self.budget > 0 else (), 1):
                before = len(walk.applied)
                try:
                    self._checked(walk, move)
                except Fault as again:
                    if again.kind != fault.kind:
                        break
                    fault = again
                    return script[:count]
                except (Impossible, TypeError):
                    break
                finally:
                    self.budget -= len(walk.applied) - before
                if not walk.saga_id:
                    break
            return None

        return shrink(self._world, self.script, shows), fault

    def coverage(self, runs: int) -> Coverage:
        outline, branches = self._world.saga.outline, self._world.branches
        steps = [step.name for step in outline.steps]
        if not self._branches:
            raise ValueError(
                f"No input could be made that starts {outline.name!r}. Give strategies= for a "
                "start event that passes its only_if and correlation, or for its entity."
            )
        return Coverage(
            runs=runs,
            reached_steps=tuple(step for step in steps if step in self._steps),
            missed_steps=tuple(step for step in steps if step not in self._steps),
            reached_branches=tuple(it for it in branches if it in self._branches),
            missed_branches=tuple(it for it in branches if it not in self._branches),
            waits_forever=tuple(
                it for it in steps or sorted(self._timeless) if it in self._timeless
            ),
        )


def _kind_of(state: object) -> str:
    return source(state) if isinstance(state, Enum) else type(state).__name__


def explore(
    saga: Saga,
    invariants: Iterable[Invariant] = (),
    *,
    strategies: Strategies | None = None,
    replies: Replies | None = None,
    runs: int = 1000,
    max_moves: int = 40,
    seed: int = 0,
    codec: Codec | None = None,
) -> Coverage:
    """Search for a run that breaks an invariant, or a rule that every saga must keep.

    Raises `AssertionError` with the shortest such run that it finds, written as a scenario.
    """
    __tracebackhide__ = True
    if callable(invariants):
        raise TypeError("Give the invariants in a list, even if there is only one.")
    invariants = list(invariants)
    if not all(map(callable, invariants)):
        raise TypeError("Each invariant must be a function of a trace.")
    if runs < 1 or max_moves < 1:
        raise ValueError("runs and max_moves must be 1 or more.")
    sampler = Sampler(seed)
    search = _Search(World(saga, strategies, replies, codec, sampler), invariants, sampler.dice)
    found, left = None, runs
    while left and max_moves:
        left -= 1
        try:
            search.run(max_moves)
        except Fault as fault:
            found = search.shrunk(fault)
            # Leaving out moves cannot find a shorter way round, so look for one.
            max_moves, left = len(found[0]) - 1, min(runs, 40 * len(found[0]))
            if search.budget <= 0:
                break
    if found:
        raise failure(saga, *found)
    return search.coverage(runs)
