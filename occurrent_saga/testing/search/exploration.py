"""Searching the runs of some sagas for a fault, guided by coverage.

A state is summarised by its features, such as its step and its armed timers. The shortest script
that reaches each feature is kept, and later runs continue from those scripts. So a deep fault costs
little more to find than one near the start.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any

from ...model.effects import Transition
from ...model.events import Key
from ...model.storage import Codec
from ..checks import Invariant, check, listed, with_checks
from ..report import failure
from ..script import Fault, Impossible
from ..simulation import Applied
from ..system import Sagas, System
from .choices import ChoiceSource, Sampler
from .coverage import Coverage, CoverageRecorder
from .features import features_of
from .input_model import InputModel, Replies, Strategies
from .options import Options
from .shrinking import shrink
from .steering import aim, warm_up
from .walk import Walk, keys_of

_SHRINKING_INPUTS = 30_000
_AIMS_PER_STEP = 30


class _Search:
    def __init__(
        self, model: InputModel, invariants: list[Invariant], choices: ChoiceSource
    ) -> None:
        self._model = model
        self._invariants = invariants
        self._choices = choices
        self._checked_system = with_checks(model.system)
        self._scripts: dict[Hashable, list[Any]] = {}
        """The shortest script that reaches each feature."""
        self._walks: dict[Hashable, Walk] = {}
        """Those scripts already played, for later runs to fork."""
        self._groups: dict[Hashable, list[Hashable]] = {}
        """The features in groups, so that a step with many does not crowd out the others."""
        self._guarded = {
            (saga.name, step.name): [it for it in step.branches if it.guarded]
            for saga in model.system.sagas.values()
            for step in saga.outline.steps
        }
        self._aims = Counter[Hashable]()
        self._met: set[Hashable] = set()
        self._probes: dict[Hashable, int] = {}
        """For core sagas, how often a probe has started from each feature."""
        self.recorder = CoverageRecorder(model)
        self.budget = _SHRINKING_INPUTS
        """How many more inputs may be applied in shrinking."""
        self._latest = Walk(model, self._checked_system)

    def run(self, max_moves: int) -> None:
        """Generate and check one run. Raises `Fault` if it breaks a rule."""
        with suppress(Impossible):  # As when one timer cancels another that is due with it.
            if self._probes and not self._choices.below(10):
                self._probe(max_moves)
            else:
                self._wander(max_moves)
            if recovery := self._latest.recovery():
                self._extend(self._latest, recovery)

    def _wander(self, max_moves: int) -> None:
        choices = self._choices
        moves = choices.among([12, 12, 12, max_moves])
        if self._scripts and choices.below(4):
            group = choices.among(list(self._groups.values()))
            walk = self._resume(choices.among(group), max_moves)
            moves = 1 + choices.below(8)
        else:
            walk = self._play([])
        for _ in range(min(moves, max_moves - len(walk.script))):
            if (move := self._aimed(walk)) is None:
                move = Options(walk).choose(choices)
            if move is None:
                break
            self._extend(walk, move)

    def _probe(self, max_moves: int) -> None:
        """Search for events that lead a core saga to new states.

        Its outline lists no guards to aim at, so any state with a new feature is the target.
        """
        feature = min(reversed(self._probes), key=self._probes.__getitem__)
        self._probes[feature] += 1
        walk = self._resume(feature, max_moves)
        key = next((key for key, features in walk.features.items() if feature in features), None)
        if key is None:
            return
        saga = walk.saga_of(key)

        def is_new(transition: Transition) -> bool:
            return not self._met.issuperset(features_of(self._model, saga, transition.state))

        while len(walk.script) < max_moves:
            if (move := aim(walk, key, self._choices, is_new)) is None:
                return
            self._extend(walk, move)

    def _play(self, script: list[Any]) -> Walk:
        """Begin the next run with these moves."""
        walk = self._latest = Walk(self._model, self._checked_system)
        for move in script:
            walk.take(move)
        return walk

    def _resume(self, feature: Hashable, max_moves: int) -> Walk:
        """Begin the next run where the script for a feature ends."""
        if feature not in self._walks:
            self._walks[feature] = self._play(self._scripts[feature][: max_moves - 1])
        self._latest = self._walks[feature].fork()
        return self._latest

    def _aimed(self, walk: Walk) -> Any:
        """An event that takes a guarded branch which no run has taken yet, or None."""
        for key in walk.states:
            place = key[0], walk.step_of(key) or ""
            if not (guarded := self._guarded.get(place)):
                continue
            missed = [it for it in guarded if (key[0], it) not in self.recorder.branches]
            if missed and self._aims[place] < _AIMS_PER_STEP:
                self._aims[place] += 1
                break
        else:
            return None
        branch = self._choices.among(missed)
        return aim(walk, key, self._choices, lambda it: it.branch == branch, branch.events)

    def _extend(self, walk: Walk, move: object) -> None:
        applied = self._checked(walk, move)
        self._model.learn(applied)
        self.recorder.note(walk, applied)
        for key in keys_of(applied):
            self._met.update(walk.features[key])
        if applied:
            self._keep_script(walk, applied[-1])

    def _checked(self, walk: Walk, move: object) -> list[Applied]:
        applied = walk.take(move)
        if self._invariants and walk.states and not walk.recovery():
            trace = walk.trace()
            for invariant in self._invariants:
                check(invariant, trace)
        return applied

    def _keep_script(self, walk: Walk, latest: Applied) -> None:
        """Keep the script for each feature that it is the first or the shortest to reach."""
        open_keys = [key for key in walk.states if _can_react(walk, key)]
        if not open_keys:
            return
        place = tuple((key[0], walk.step_of(key), type(walk.states[key])) for key in open_keys[:4])
        timers = tuple(it.name for key in open_keys for it in walk.simulation.timers(key))
        sender = walk.simulation.sender
        details = timers, frozenset(walk.issued), latest.transition.branch, walk.recovery()
        self._keep(walk, "counts", [(cls, min(n, 8)) for cls, n in walk.counts.items()])
        if sender.held_back:  # A lost answer must not crowd out a command that never arrived.
            self._keep(walk, "outages", [(place, frozenset(sender.outages.items()))])
        self._keep(walk, walk.features[open_keys[-1]][0], [(place, it) for it in details])
        for key in open_keys:
            features = walk.features[key]
            self._keep(walk, features[0], features)
            if walk.saga_of(key).outline.kind == "core" and not walk.has_ended(key):
                self._probes |= {it: 0 for it in features if it not in self._probes}

    def _keep(self, walk: Walk, group: Hashable, features: list[Hashable]) -> None:
        length = len(walk.script)
        for feature in features:
            shortest = self._scripts.get(feature)
            if shortest is None:
                self._groups.setdefault(group, []).append(feature)
            elif len(shortest) <= length:
                continue
            self._scripts[feature] = list(walk.script)
            self._walks.pop(feature, None)

    def shrunk(self, fault: Fault) -> tuple[list[Any], Fault]:
        """The script of the latest run, made as small as still shows its fault."""
        self._walks.clear()  # The fault may have changed their values, and later runs are shorter.

        def reproduce(script: list[Any]) -> list[Any] | None:
            nonlocal fault
            walk = Walk(self._model, self._checked_system)
            try:
                for move in script if self.budget > 0 else ():
                    self._checked(walk, move)
                    if walk.is_too_early():
                        break
            except Fault as again:
                if again.kind == fault.kind and walk.mismatches <= self._latest.mismatches:
                    fault = again
                    return walk.script
            except (Impossible, TypeError):
                pass
            finally:
                self.budget -= len(walk.applied)
            return None

        return shrink(self._model, self._latest.script, reproduce), fault


def _can_react(walk: Walk, key: Key) -> bool:
    saga = walk.saga_of(key)
    routing = saga.routing
    return not walk.has_ended(key) or bool(saga.late) or routing.per_event or routing.restartable


def explore(
    saga: Sagas,
    invariants: Iterable[Invariant] = (),
    *,
    strategies: Strategies | None = None,
    replies: Replies | None = None,
    instances: int = 1,
    repeats: bool = True,
    runs: int = 1000,
    max_moves: int = 40,
    seed: int = 0,
    codec: Codec | None = None,
) -> Coverage:
    """Search a saga, or a list of them, for a run that breaks an invariant or a general rule.

    Raises `AssertionError` with the shortest such run that it finds, written as a scenario.

    Invariants are checked after each input, except while an outage holds a command back. The
    general rules are:

    - No function of the saga raises, or returns the wrong kind of value.
    - The same input gives the same result, and no clock or global randomness is read. `time.gmtime`
      and `time.localtime` count even when given a time, so use `datetime.fromtimestamp`.
    - No state or event is changed in place, and a replay gives the live state.
    - Every timer has a handler, and none is armed for the past without end.
    - Every state and command can be stored, and no two live instances take the same key.
    - After one input, at most 100 published events each lead to another.

    `traces` describes how the runs are made up.
    """
    __tracebackhide__ = True
    invariants = listed(invariants)
    if runs < 1 or max_moves < 1:
        raise ValueError("runs and max_moves must be 1 or more.")
    system = System(saga, codec)
    sampler = Sampler(seed)
    model = InputModel(system, strategies, replies, sampler, instances=instances, repeats=repeats)
    warm_up(model, sampler.choices, max_moves)
    search = _Search(model, invariants, sampler.choices)
    found: list[tuple[list[Any], Fault]] = []
    left = runs
    while left and max_moves > 0 and search.budget > 0:
        left -= 1
        try:
            search.run(max_moves)
        except Fault as fault:
            found.append(search.shrunk(fault))
            # Shrinking only removes moves, so also search for a different, shorter run.
            max_moves = min(max_moves, len(found[-1][0])) - 1
            left = min(runs, 40 * (max_moves + 1))
    if found:
        script, shown = min(found, key=lambda pair: len(pair[0]))
        raise failure(system, script, shown, model.notes_on(script))
    return search.recorder.coverage(runs)
