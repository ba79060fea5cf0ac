"""Searching every path of a saga, the shortest runs first, and replaying an example of each."""

from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from time import monotonic

from attrs import frozen

from ...codec.names import Names
from ...model.errors import SagaError
from ...model.moments import require_duration
from ...model.saga import Saga
from ...model.storage import Codec
from ..checks import Invariant, Nondeterminism, call_pure, check, listed, with_checks
from ..report import failure
from ..script import Fault, Impossible, Playback
from ..search.choices import Sampler
from ..system import System
from ..values import snapshot, source
from .paths import Gaps, OutOfTime, Path, each_path
from .run import Example, SymbolicRun, outcome_of

_MOST_REASONS = 5


@frozen(kw_only=True)
class Proof:
    """What a search that found no fault has shown. It is true if it `holds`."""

    holds: bool
    """Whether every path was covered, to the depth that was asked for."""
    reason: str | None
    """If not: why not, and how far the search got."""
    depth: int
    """Every run of up to this many inputs was covered."""
    paths: int
    """How many paths were followed."""

    def __bool__(self) -> bool:
        return self.holds

    def __str__(self) -> str:
        return self.reason or f"Proved to a depth of {self.depth}, in {self.paths:,} paths."


def prove(
    saga: Saga,
    invariants: Iterable[Invariant] = (),
    *,
    depth: int = 4,
    time_limit: timedelta = timedelta(minutes=1),
    codec: Codec | None = None,
) -> Proof:
    """Check every run of one instance with up to `depth` inputs, for every value of each.

    Raises `AssertionError` with a run that has a fault, written as a scenario. Otherwise check the
    result's `holds`, as a search that was cut short proves nothing.

    The start counts as an input. Each next one can be any event that the saga takes, the timer that
    is due first, `CancelRequested` or `CommandFailed` if the saga takes them, or any outcome or
    decision for a transaction's call. No step is called.

    Values are covered for `int`, `str`, `bool`, `None`, enums, `Literal`, `NewType`, unions, tuples
    of a fixed length, and attrs classes, dataclasses, msgspec structs and named tuples of these.
    Values for which a constructor raises `ValueError` or `AssertionError` are left out.

    A proof says nothing of other instances, handlers, outages, events before the start, an
    operator's skip or migration, or code that reads a mutable global. Purity and storability are
    checked on one example of each path. `time_limit` cannot interrupt an endless loop of yours.

    Each of these makes `holds` false, though a fault may still be found:

    - The time limit, any other type, or a field with `init=False`.
    - Code for which the solver has to try single values, such as `hash`, `/` or a computed delay,
      or a question that it cannot answer, such as some products of unknowns.
    - An input's value that reaches a regular expression or compiled code, such as msgspec,
      pydantic, `decimal` or `json`, even in a validator.
    - A path that replays differently on plain values, as a decision on a formatted number can.
    - An invariant that reads `trace.sent`, `times`, `events` or `instances`, a clock or randomness.
    - Reading an input's metadata, or a transaction's id, keys or hints.
    - A key, a child, a fan-out, a signal of your own, or an event that the saga publishes to
      itself.
    - A timer for an instant, or timing that decides whether a timer or another input comes first.
    """
    __tracebackhide__ = True
    if isinstance(saga, list | tuple):
        raise TypeError("prove takes one saga. For several together, use explore.")
    if depth < 1:
        raise ValueError("depth must be 1 or more.")
    deadline = monotonic() + require_duration(time_limit, "time_limit").total_seconds()
    search = _Search(System(saga, codec), listed(invariants))
    covered = 0
    try:
        for length in range(1, depth + 1):
            found_runs = search.cover(length, deadline)
            if not search.gaps:
                covered = length if found_runs else depth
            if not found_runs:
                break
    except OutOfTime:
        search.gaps.add(f"The time limit of {time_limit.total_seconds():g} s ran out.")
    reason = None
    if search.gaps:
        progress = f"It covered depth {covered} of {depth}, and followed {search.paths:,} paths."
        reason = " ".join(["Not proved.", *list(search.gaps)[:_MOST_REASONS], progress])
    return Proof(holds=reason is None, reason=reason, depth=covered, paths=search.paths)


class _Search:
    def __init__(self, system: System, invariants: list[Invariant]) -> None:
        self.gaps = Gaps()
        self.paths = 0
        self._system = system
        self._checked = with_checks(system)
        self._invariants = invariants
        self._has_started = False
        self._sampler = Sampler(0)
        self._names = Names(())
        saga = system.first
        for form in (*saga.events, *saga.stored_types):
            self._names.declare(form)
        if saga.routing.by_key:
            self.gaps.add("It finds events by key, and keys are not modelled.")

    def cover(self, length: int, deadline: float) -> bool:
        """Follow every path of exactly this many inputs. False if there is none."""
        __tracebackhide__ = True
        before = self.paths
        for example in each_path(partial(self._play, length), deadline, self.gaps):
            self.paths += 1
            self._replay(example)
        if not (self._has_started or self.gaps):
            self.gaps.add("No input starts it.")
        return self.paths > before

    def _play(self, length: int, path: Path) -> Example:
        run = SymbolicRun(self._system, self._names, self._sampler, path)
        return run.play(length, self._invariants)

    def _replay(self, example: Example) -> None:
        """Run an example on the plain engine, with all the checks of `explore`."""
        __tracebackhide__ = True
        playback = Playback(self._checked)
        try:
            for move in example.script:
                playback.take(move)
                if len(playback.states) > 1:
                    raise Impossible("its events are for different instances")
                for invariant in self._invariants if playback.states else ():
                    call_pure(check, invariant, playback.trace())
        except Nondeterminism as error:
            return self.gaps.add(f"An invariant is not pure. {error}")
        except Fault as fault:
            raise failure(self._system, playback.script, fault) from fault.__cause__
        except (Impossible, SagaError) as error:
            return self._did_not_replay(example, f"The engine refused an example ({error})")
        self._has_started |= bool(playback.states)
        outcome = outcome_of(self._system.first, playback.trace().transitions)
        if example.suspicion:
            self._did_not_replay(example, f"A possible fault ({example.suspicion}) did not replay")
        elif example.outcome not in (None, snapshot(outcome)):
            self._did_not_replay(example, "The solver and the plain engine disagreed")

    def _did_not_replay(self, example: Example, what: str) -> None:
        if not any(reason.startswith(what) for reason in self.gaps):
            self.gaps.add(f"{what} on {source(example.script)}.")
