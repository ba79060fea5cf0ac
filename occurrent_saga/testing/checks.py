"""The rules that every saga must keep, beyond those for which the engine parks an instance."""

import os
import random
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from copy import deepcopy
from functools import partial
from itertools import takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any, TypeAlias, TypeVar

from attrs import evolve
from returns.result import Failure

from ..dsl.machine import FlowState
from ..model.effects import CancelTimeout, Transition
from ..model.inputs import Metadata
from ..model.saga import Saga
from .script import Fault
from .simulation import Unsound
from .system import System
from .trace import Trace
from .values import snapshot, source

T = TypeVar("T")
Invariant: TypeAlias = Callable[[Trace], object]


class Mutation(Unsound):
    pass


class Nondeterminism(Unsound):
    pass


class ReplayMismatch(Unsound):
    pass


class UnknownTimer(Unsound):
    pass


def with_checks(system: System) -> System:
    """The same sagas, with each of their decisions checked as it is made."""
    given = system.given
    checked = _checked(given) if isinstance(given, Saga) else list(map(_checked, given))
    return System(checked, system.codec)


def _checked(saga: Saga) -> Saga:
    def on_start(input: object, metadata: Metadata, _: bool) -> Transition:
        return _check_decision(saga, partial(saga.on_start, input, metadata), saga.initial, input)

    def checked(
        react: Callable[..., Transition], state: object, input: object, metadata: Metadata, _: bool
    ) -> Transition:
        # A first state may share parts with `initial`, so a mutation must hit a copy.
        state = detached(saga, state)
        return _check_decision(saga, partial(react, state, input, metadata), state, input)

    filters = tuple(partial(call_pure, accepts) for accepts in saga.routing.filters)
    return evolve(
        saga,
        on_start=on_start,
        on_input=partial(checked, saga.on_input),
        late=saga.late and evolve(saga.late, react=partial(checked, saga.late.react)),
        routing=evolve(saga.routing, filters=filters),
        result=saga.result and partial(call_pure, saga.result),
    )


def detached(saga: Saga, state: Any) -> Any:
    """A copy of a state that user code may safely mutate.

    A flow's state is immutable and may hold many events, so it is not copied.
    """
    return state if saga.memory else deepcopy(state)


def _check_decision(
    saga: Saga, decide: Callable[[bool], Transition], state: object, input: object
) -> Transition:
    """Make a decision, and check that it is pure and that a replay gives the same state.

    `decide(reacting)` applies the input, and calls the reactions only if `reacting` is true.
    """
    if isinstance(state, FlowState):  # Only its events can change, and many are there twice.
        state = list({id(event): event for event in state.received}.values())
    given = snapshot(state), snapshot(input)
    live = decide(True)
    _require_unchanged(state, input, given)
    if not saga.memory:  # A flow's is not the user's code.
        call_pure(saga.is_terminal, live.state)
    new_state = _made(saga, live)
    effects = snapshot(live.effects)
    again = call_pure(decide, True)
    if _made(saga, again) != new_state or snapshot(again.effects) != effects:
        raise Nondeterminism(
            "The same input gave a different result the second time. "
            f"Use only the state and the input.\n  first:  {live}\n  second: {again}"
        )
    replayed = decide(False)
    _require_unchanged(state, input, given)
    if _made(saga, replayed) != new_state:
        raise ReplayMismatch(
            "A replay does not give the live state. Only evolve may make a state: a reaction must "
            f"not mutate it.\n  live:   {source(live.state)}\n  replay: {source(replayed.state)}"
        )
    for effect in live.effects:
        if isinstance(effect, CancelTimeout) and effect.name not in saga.outline.timers:
            known = ", ".join(map(repr, saga.outline.timers)) or "none"
            raise UnknownTimer(f"It cancels {effect.name!r}, but its timers are: {known}.")
    return live


def _require_unchanged(state: object, input: object, snapshots: tuple[object, object]) -> None:
    if snapshot(state) != snapshots[0]:
        raise Mutation("It changed its state in place. Return a new one, and leave the old as is.")
    if snapshot(input) != snapshots[1]:
        raise Mutation("It changed its input in place. Make a new value.")


def _made(saga: Saga, transition: Transition) -> object:
    """A snapshot of the new state. A flow's events are left out, as they were given to it."""
    if saga.memory is None:
        return snapshot(transition.state)
    return saga.memory.detach(transition.state), type(transition)


_CLOCKS = (time.time, time.time_ns, time.monotonic, time.perf_counter, time.localtime, time.gmtime)
_IMPURE_CALLS = {it.__name__ for it in (*_CLOCKS, os.urandom)} | {"datetime.now", "datetime.utcnow"}
_IMPURE_CALLS |= {"date.today", "datetime.today"}
_IMPURE_NAMES = {name.rpartition(".")[2] for name in _IMPURE_CALLS}
_EXEMPT_PACKAGES = "logging", "structlog", "loguru", "hypothesis"
_GLOBAL_RANDOM: object = random.random.__self__  # type: ignore[attr-defined]


def call_pure(decide: Callable[..., T], *args: object) -> T:
    """Call a function that must read no clock and no randomness."""
    result, reads = _call_traced(decide, *args)
    # What happens only once, such as an import or a garbage collection, is not the saga's doing.
    if reads and _call_traced(decide, *args)[1]:
        raise Nondeterminism(
            f"It called {reads[0]}(), so the same input can give a different result. "
            "Take times and ids from the event or its metadata."
        )
    return result


def _call_traced(decide: Callable[..., T], *args: object) -> tuple[T, list[str]]:
    """Call a function, and also give the names of the clock and random functions that it called.

    Comparing two results is not enough, as two calls in a row may read the same time.
    """
    reads: list[str] = []

    def watch(frame: FrameType, event: str, fn: Any) -> None:
        if event != "c_call":
            return
        # A builtin's qualified name is slow to get, so its plain name is tried first.
        is_listed = fn.__name__ in _IMPURE_NAMES and fn.__qualname__ in _IMPURE_CALLS
        if is_listed or fn.__self__ is _GLOBAL_RANDOM:
            callers = (caller.f_globals.get("__name__", "") for caller, _ in walk_stack(frame))
            if not any(
                module.startswith(_EXEMPT_PACKAGES)
                for module in takewhile(__name__.__ne__, callers)
            ):
                reads.append(fn.__qualname__)

    # Python allows one profile function, so leave a running profiler alone.
    if sys.getprofile():
        return decide(*args), reads
    sys.setprofile(watch)
    try:
        return decide(*args), reads
    finally:
        sys.setprofile(None)


def listed(invariants: Iterable[Invariant]) -> list[Invariant]:
    if callable(invariants):
        raise TypeError("Give the invariants in a list, even if there is only one.")
    invariants = list(invariants)
    if not all(map(callable, invariants)):
        raise TypeError("Each invariant must be a function of a trace.")
    return invariants


def check(invariant: Invariant, trace: Trace) -> None:
    """An invariant holds unless it raises, or returns something false other than None."""
    __tracebackhide__ = True
    try:
        verdict = invariant(trace)
    except Exception as error:
        why = f"{type(error).__name__}: {error}".removesuffix(": ")
        raise Fault(invariant, f"{_broken(invariant, trace)}\n{why}") from error
    # These are truthy whatever they hold, so the invariant would always pass.
    if isinstance(verdict, Iterator | Awaitable | Failure):
        raise TypeError(
            f"An invariant gave a {type(verdict).__name__}, which would always pass. "
            "Return a bool, as all(...) does, or assert."
        )
    if verdict is not None and not verdict:
        raise Fault(invariant, _broken(invariant, trace))


def _broken(invariant: Invariant, trace: Trace) -> str:
    name = getattr(invariant, "__name__", invariant)
    commands = source(list(trace.commands))
    sent = source(list(trace.sent))
    left = "" if sent == commands else f" Those sent were {sent}."
    return f"The invariant {name} does not hold. The commands were {commands}.{left}"
