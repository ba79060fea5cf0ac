"""What a search has looked at, and what it noticed that is no fault."""

from collections import defaultdict
from enum import Enum

from attrs import evolve, frozen

from ...dsl.fan_out import call_of
from ...dsl.run import FORWARD, Phase, Run
from ...dsl.steps import EMPTY_UNDO_ADVICE
from ...model.events import Key
from ...model.inputs import Timeout
from ...model.outline import BranchOutline
from ...model.saga import Saga
from ..simulation import Applied, is_late
from ..values import source
from .input_model import InputModel, branches_of, is_named
from .walk import Walk, keys_of

_Place = tuple[str, str | None]
"""A saga's name, with a step or the kind of a core saga's state. None is the end."""


@frozen(kw_only=True)
class Coverage:
    """What a search that found no fault has looked at.

    A core saga's states go by their class. Among several sagas, a step is `saga/step`.
    """

    runs: int
    reached_steps: tuple[str, ...]
    missed_steps: tuple[str, ...]
    reached_branches: tuple[BranchOutline, ...]
    missed_branches: tuple[BranchOutline, ...]
    waits_forever: tuple[str, ...]
    """Steps that were seen waiting with no timer armed."""
    late_replies: tuple[type, ...]
    """The declared replies that can come after the end, and that have no `on_late`."""
    dead_ends: tuple[str, ...]
    """Steps from which no run reached an end."""
    missing_undos: tuple[str, ...]
    """Steps at which a failed transaction waited for an operator, for lack of an undo."""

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
            *(
                f"Late reply: {cls.__name__} can come after the end, and would be ignored. "
                f"Add .on_late({cls.__name__}, ...)."
                for cls in self.late_replies
            ),
            *(
                f"Dead end: no run ended after {step}. "
                "Add a timeout or a branch that leads to an end. "
                "If it has one that takes many inputs to reach, raise max_moves."
                for step in self.dead_ends
            ),
            *(
                f"Missing undo: a failure can park the run at {step}. {EMPTY_UNDO_ADVICE}"
                for step in self.missing_undos
            ),
        ]
        return "\n".join(lines)


class CoverageRecorder:
    def __init__(self, model: InputModel) -> None:
        self._sagas = model.system.sagas
        self._has_replies = bool(model.answers)
        self.branches: set[tuple[str, BranchOutline | None]] = set()
        """Those that were taken, each with its saga's name."""
        self._places: set[_Place] = set()
        self._sources: dict[_Place, set[_Place]] = defaultdict(set)
        """The places from which an instance has gone to each."""
        self._without_timer: set[_Place] = set()
        self._without_undo: set[_Place] = set()
        self._late_replies: dict[type, None] = {}

    def note(self, walk: Walk, applied: list[Applied]) -> None:
        """`applied` is what the walk's latest move led to."""
        first = len(walk.applied) - len(applied)
        for position, result in enumerate(applied, first):
            self._note_transition(result, _previous(walk.applied, position))
        for key in keys_of(applied):
            self._note_wait(walk, key)
        for request in walk.unanswered if self._has_replies else ():
            saga = self._sagas[request.key[0]]
            if walk.has_ended(request.key) and not saga.routing.per_event:
                for cls in walk.replies_to(request):
                    if issubclass(cls, saga.events) and not _counts_after_the_end(saga, cls):
                        self._late_replies[cls] = None

    def _note_transition(self, result: Applied, earlier: Applied | None) -> None:
        saga = self._sagas[result.key[0]]
        place = _place(saga, result.transition.state)
        self._places.add(place)
        if _lacks_undo(saga, result.transition.state):
            self._without_undo.add(place)
        self.branches.add((saga.name, result.transition.branch))
        before = _place(saga, earlier.transition.state) if earlier else (saga.name, None)
        self._sources[place].add(before)
        for step in saga.outline.steps if saga.entity else ():
            if step.name == before[1] != place[1]:  # A transaction does not name its branches.
                taken = (it for it in step.branches if _is_taken_by(it, result.input))
                self.branches.update((saga.name, branch) for branch in taken)
        if before[1] is None and not is_late(result.transition):
            for start in saga.outline.starts:
                if is_named(type(result.input), start.events):
                    self.branches.add((saga.name, start))

    def _note_wait(self, walk: Walk, key: Key) -> None:
        if walk.has_ended(key) or walk.simulation.instances.instance(key).progress.timers:
            return
        saga = self._sagas[key[0]]
        place = _place(saga, walk.states[key])
        waits_for_a_call = any(
            it.name == place[1] and it.kind != "wait" for it in saga.outline.steps
        )
        if not waits_for_a_call:
            self._without_timer.add(place)

    def _leading_to_an_end(self) -> set[_Place]:
        found: list[_Place] = [(name, None) for name in self._sagas]
        for place in found:
            found += self._sources[place].difference(found)
        return set(found)

    def coverage(self, runs: int) -> Coverage:
        if not self._places:
            raise ValueError(
                f"No input could be made that starts {next(iter(self._sagas))!r}. Give strategies= "
                "for a start event that passes its only_if and correlation, or for its entity."
            )
        sagas = self._sagas.values()
        steps = [(saga.name, step.name) for saga in sagas for step in saga.outline.steps]
        kinds = sorted(it for it in self._places.difference(steps) if it[1])
        reached = [place for place in (*steps, *kinds) if place in self._places]
        branches = [(saga.name, it) for saga in sagas for it in branches_of(saga.outline)]
        ending = self._leading_to_an_end()
        return Coverage(
            runs=runs,
            reached_steps=tuple(self._name(*it) for it in steps if it in self._places),
            missed_steps=tuple(self._name(*it) for it in steps if it not in self._places),
            reached_branches=tuple(self._branch(*it) for it in branches if it in self.branches),
            missed_branches=tuple(self._branch(*it) for it in branches if it not in self.branches),
            waits_forever=tuple(self._name(*it) for it in reached if it in self._without_timer),
            late_replies=tuple(sorted(self._late_replies, key=lambda cls: cls.__name__)),
            dead_ends=tuple(self._name(*it) for it in reached if it not in ending),
            missing_undos=tuple(self._name(*it) for it in reached if it in self._without_undo),
        )

    def _name(self, saga: str, name: str | None) -> str:
        return f"{saga}/{name}" if len(self._sagas) > 1 else str(name)

    def _branch(self, saga: str, branch: BranchOutline) -> BranchOutline:
        if branch.step is None:
            return evolve(branch, label=self._name(saga, branch.label))
        return evolve(branch, step=self._name(saga, branch.step))


def _previous(applied: list[Applied], position: int) -> Applied | None:
    """The input that the same instance took before the one at a position."""
    for earlier in reversed(applied[:position]):
        if earlier.key == applied[position].key:
            return earlier
    return None


def _place(saga: Saga, state: object) -> _Place:
    if saga.is_terminal(state):
        return saga.name, None
    kind = source(state) if isinstance(state, Enum) else type(state).__name__
    return saga.name, saga.step_of(state) or kind


def _lacks_undo(saga: Saga, run: object) -> bool:
    """A cancelled run does not count: it can stop even at a last step, which needs no undo."""
    if not isinstance(run, Run) or run.phase is not Phase.UNKNOWN:
        return False
    if run.direction is FORWARD or run.cancelled:
        return False
    step = next(it for it in saga.outline.steps if it.name == run.step)
    if step.calls and run.fan_out:
        return any(call_of(item) not in step.undos for item in run.fan_out.doubts)
    return not step.undoable


def _is_taken_by(branch: BranchOutline, input: object) -> bool:
    if branch.kind == "timeout":
        return isinstance(input, Timeout)
    return is_named(type(input), branch.events)


def _counts_after_the_end(saga: Saga, cls: type) -> bool:
    return saga.restarts_on(cls) or bool(saga.late and issubclass(cls, saga.late.types))
