"""Searching a saga's runs for a fault, guided by coverage.

A state is summarised by its features, such as its step and its armed timers. The shortest script
that reaches each feature is kept, and later runs continue from those scripts. So a deep fault costs
little more to find than one near the start.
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
from ..checks import Invariant, check, with_checks
from ..script import Fault, Impossible
from ..simulation import Applied, PreparedSaga
from ..values import source
from .choices import ChoiceSource, Sampler
from .input_model import InputModel, Replies, Strategies, is_named
from .report import failure
from .shrinking import shrink
from .walk import Walk

_SHRINKING_INPUTS = 30_000
_AIMS_PER_STEP = 30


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
            *(
                f"Missed branch: {branch.step or 'any step'}: {branch.label}"
                for branch in self.missed_branches
            ),
            *(f"Can wait forever: {step}" for step in self.waits_forever),
        ]
        return "\n".join(lines)


class _Search:
    def __init__(
        self, model: InputModel, invariants: list[Invariant], choices: ChoiceSource
    ) -> None:
        self._model = model
        self._invariants = invariants
        self._choices = choices
        self._prepared = PreparedSaga(with_checks(model.saga), model.prepared.codec)
        self._scripts: dict[Hashable, list[Any]] = {}
        """The shortest script that reaches each feature."""
        self._untried: list[Hashable] = []
        self._groups: dict[Hashable, list[Hashable]] = {}
        """The features in groups, so that a step with many does not crowd out the others."""
        self._guarded: dict[str | None, list[BranchOutline]] = {
            step.name: [it for it in step.branches if it.guarded]
            for step in model.saga.outline.steps
        }
        self._aims = Counter[str | None]()
        self._met: set[Hashable] = set()
        self._probes: dict[Hashable, int] = {}
        """For a core saga, how often a probe has started from each feature."""
        self._steps: set[str | None] = set()
        self._branches: set[BranchOutline | None] = set()
        self._without_timer: dict[str, None] = {}
        self.budget = _SHRINKING_INPUTS
        """How many more inputs may be applied in shrinking."""
        self.script: list[Any] = []
        """The script of the latest run, with the move that it failed on."""

    def run(self, max_moves: int) -> None:
        """Generate and check one run. Raises `Fault` if it breaks a rule."""
        choices = self._choices
        walk = Walk(self._model, self._prepared)
        self.script = walk.script
        moves = choices.among([12, 12, 12, max_moves])
        if self._probes and not choices.below(10):
            return self._probe(walk, max_moves)
        if self._scripts and choices.below(4):
            if self._untried and choices.below(2):
                feature = self._untried.pop()
            else:
                feature = choices.among(choices.among(list(self._groups.values())))
            self._resume(walk, feature, max_moves)
            moves = 1 + choices.below(8)
        steering = choices.below(4)
        for _ in range(min(moves, max_moves - len(walk.script))):
            if (move := self._aimed(walk)) is None:
                move = walk.choose(choices, choices.below(4) < steering)
            if move is None:
                break
            self._extend(walk, move)

    def _probe(self, walk: Walk, max_moves: int) -> None:
        """Search for events that lead a core saga to new states.

        Its outline lists no guards to aim at, so any state with a new feature is the target.
        """

        def is_new(transition: Transition) -> bool:
            return not self._met.issuperset(walk.features_of(transition.state))

        feature = min(reversed(self._probes), key=self._probes.__getitem__)
        self._probes[feature] += 1
        self._resume(walk, feature, max_moves)
        while (
            len(walk.script) < max_moves and (move := walk.aim(self._choices, is_new)) is not None
        ):
            self._extend(walk, move)

    def _resume(self, walk: Walk, feature: Hashable, max_moves: int) -> None:
        for move in self._scripts[feature][: max_moves - 1]:
            walk.take(move)

    def _extend(self, walk: Walk, move: object) -> None:
        self._note(walk, self._checked(walk, move))

    def _aimed(self, walk: Walk) -> Any:
        """An event that takes a guarded branch which no run has taken yet, or None."""
        missed = [
            branch for branch in self._guarded.get(walk.step, ()) if branch not in self._branches
        ]
        if not missed or self._aims[walk.step] >= _AIMS_PER_STEP:
            return None
        self._aims[walk.step] += 1
        branch = self._choices.among(missed)
        return walk.aim(
            self._choices, lambda transition: transition.branch == branch, branch.events
        )

    def _checked(self, walk: Walk, move: object) -> list[Applied]:
        applied = walk.take(move)
        if applied and self._invariants:
            trace = walk.trace()
            for invariant in self._invariants:
                check(invariant, trace)
        return applied

    def _note(self, walk: Walk, applied: list[Applied]) -> None:
        saga = self._model.saga
        if not applied:
            return
        for result in applied:
            self._steps.add(saga.step_of(result.transition.state))
            self._branches.add(result.transition.branch)
            if result is walk.applied[0] or saga.routing.per_event:
                starts = saga.outline.starts
                self._branches.update(
                    start for start in starts if is_named(type(result.input), start.events)
                )
        self._met.update(walk.features)
        if walk.completed and not saga.routing.per_event:
            return
        for feature in walk.features if saga.outline.kind == "core" else ():
            self._probes.setdefault(feature, 0)
        timers = tuple(walk.timers)
        if not (timers or walk.completed or saga.outline.kind == "transaction"):
            self._without_timer[walk.step or _kind_of(walk.state)] = None
        inputs = Counter(type(each.input) for each in walk.applied)
        issued = Counter(
            type(command) for result in walk.applied for command in result.transition.commands
        )
        place = (walk.step, type(walk.state))
        branch = applied[-1].transition.branch
        history: list[Hashable] = [
            (place, detail) for detail in (timers, frozenset(issued), branch)
        ]
        self._keep(walk, walk.features[0], [*walk.features, *history])
        self._keep(walk, "counts", [(cls, min(n, 8)) for cls, n in (inputs + issued).items()])

    def _keep(self, walk: Walk, place: Hashable, features: list[Hashable]) -> None:
        for feature in features:
            if feature not in self._scripts:
                self._untried.append(feature)
                self._groups.setdefault(place, []).append(feature)
            elif len(self._scripts[feature]) <= len(walk.script):
                continue
            self._scripts[feature] = list(walk.script)

    def shrunk(self, fault: Fault) -> tuple[list[Any], Fault]:
        def reproduce(script: list[Any]) -> list[Any] | None:
            nonlocal fault
            walk = Walk(self._model, self._prepared)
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

        return shrink(self._model, self.script, reproduce), fault

    def coverage(self, runs: int) -> Coverage:
        outline = self._model.saga.outline
        branches = self._model.branches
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
                step for step in steps or sorted(self._without_timer) if step in self._without_timer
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
    search = _Search(
        InputModel(saga, strategies, replies, codec, sampler), invariants, sampler.choices
    )
    found = None
    left = runs
    while left and max_moves:
        left -= 1
        try:
            search.run(max_moves)
        except Fault as fault:
            found = search.shrunk(fault)
            # Shrinking only removes moves, so also search for a different, shorter run.
            max_moves = len(found[0]) - 1
            left = min(runs, 40 * len(found[0]))
            if search.budget <= 0:
                break
    if found:
        raise failure(saga, *found)
    return search.coverage(runs)
