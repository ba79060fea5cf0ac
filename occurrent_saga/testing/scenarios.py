"""Given-when-then tests of a saga."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from difflib import ndiff
from typing import Any, Self

from attrs import evolve, field, frozen

from ..dsl.run import Phase, RunStep, UndoStep
from ..model.effects import Effect, Issue
from ..model.moments import require_duration, require_zone
from ..model.saga import Saga
from ..model.storage import Codec
from .checks import Invariant, check, with_checks
from .script import START, Playback, Trace
from .simulation import PreparedSaga
from .values import snapshot, source


@frozen(kw_only=True, eq=False)
class Scenario:
    """A run so far. Each method leaves it as it is, so one beginning can serve many tests."""

    trace: Trace
    timers: Mapping[str, datetime]
    """The armed timers, with their due times."""
    _script: tuple[Any, ...] = field(repr=False)
    _start: datetime = field(repr=False)
    _cached: list[Playback] = field(repr=False)
    """The playback of this script. The first continuation reuses it, and later ones replay."""
    _prepared: PreparedSaga = field(repr=False)
    _effects: tuple[Effect, ...] | None = field(default=None, repr=False)

    @property
    def state(self) -> Any:
        return self.trace.state

    def given(self, *inputs: object) -> Self:
        """What has happened so far. Its effects are not checked."""
        __tracebackhide__ = True
        return evolve(self.when(*inputs), effects=None)

    def when(self, *inputs: object) -> Self:
        """What happens now. `then` and its like look at the effects of just this."""
        __tracebackhide__ = True
        playback = self._cached.pop() if self._cached else self._replayed(self._prepared)
        applied = [result for move in inputs for result in playback.take(move)]
        return evolve(
            self,
            trace=playback.trace(),
            timers=playback.timers,
            script=(*self._script, *inputs),
            cached=[playback],
            effects=tuple(effect for result in applied for effect in result.transition.effects),
        )

    def after(self, duration: timedelta) -> Self:
        """Time passes, and each timer that falls due fires."""
        __tracebackhide__ = True
        return self.when(require_duration(duration, "after's duration"))

    def then(self, *effects: Effect) -> Self:
        """Exactly these effects, in this order."""
        __tracebackhide__ = True
        return self._expect("effects", effects, self._latest())

    def then_commands(self, *commands: object) -> Self:
        """Exactly these commands, in this order, whatever happened to timers."""
        __tracebackhide__ = True
        return self._expect("commands", commands, self._issued())

    def then_calls(self, *calls: str) -> Self:
        """A transaction asked for exactly these: a step's name, or "undo " and its name."""
        __tracebackhide__ = True
        verbs = {RunStep: "", UndoStep: "undo "}
        made = [
            verbs[type(command)] + command.step if type(command) in verbs else command
            for command in self._issued()
        ]
        return self._expect("calls", calls, made)

    def then_state(self, state: object) -> Self:
        __tracebackhide__ = True
        return self._expect("state", [state], [self.state])

    def then_step(self, step: str | None) -> Self:
        __tracebackhide__ = True
        return self._expect("step", [step], [self.trace.step])

    def then_phase(self, phase: Phase) -> Self:
        __tracebackhide__ = True
        return self._expect("phase", [phase], [getattr(self.state, "phase", None)])

    def then_completed(self, completed: bool = True) -> Self:
        __tracebackhide__ = True
        return self._expect("completion", [completed], [self.trace.completed])

    def then_holds(self, *invariants: Invariant) -> Self:
        """The whole run passes these invariants, and those that `explore` has of its own."""
        __tracebackhide__ = True
        trace = self._replayed(
            PreparedSaga(with_checks(self._prepared.saga), self._prepared.codec)
        ).trace()
        for invariant in invariants:
            check(invariant, trace)
        return self

    def _replayed(self, prepared: PreparedSaga) -> Playback:
        __tracebackhide__ = True
        playback = Playback(prepared, self._start)
        for move in self._script:
            playback.take(move)
        return playback

    def _latest(self) -> tuple[Effect, ...]:
        if self._effects is None:
            raise TypeError("There are no effects to check yet. Call .when(...) or .after(...).")
        return self._effects

    def _issued(self) -> list[Any]:
        return [effect.command for effect in self._latest() if isinstance(effect, Issue)]

    def _expect(self, what: str, expected: Sequence[object], actual: Sequence[object]) -> Self:
        __tracebackhide__ = True
        if snapshot(list(expected)) != snapshot(list(actual)):
            lines = ndiff(list(map(_line, expected)), list(map(_line, actual)))
            note = "" if self.trace.inputs else "No instance has started.\n"
            raise AssertionError(
                f"Saga {self._prepared.saga.name!r}: wrong {what} (- expected, + actual).\n"
                f"{note}{''.join(lines).rstrip()}"
            )
        return self


def _line(value: object) -> str:
    return f"{value!r}\n" if isinstance(value, Issue) else f"{source(value)}\n"


def scenario(saga: Saga, *, start: datetime = START, codec: Codec | None = None) -> Scenario:
    """Begin a test of a saga, on a simulated clock that reads `start`."""
    prepared = PreparedSaga(saga, codec)
    playback = Playback(prepared, require_zone(start, "start"))
    return Scenario(
        trace=playback.trace(),
        timers={},
        script=(),
        start=start,
        cached=[playback],
        prepared=prepared,
    )
