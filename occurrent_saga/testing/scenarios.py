"""Given-when-then tests of a saga, or of several together."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from difflib import ndiff
from typing import Any, Generic, Self, cast, overload
from warnings import warn

from attrs import evolve, field, frozen
from typing_extensions import TypeVar

from ..dsl.run import Phase, Run, RunItem, RunStep, UndoItem, UndoStep
from ..engine import InstanceState
from ..model.effects import Effect, Issue
from ..model.events import Key
from ..model.inputs import SagaId
from ..model.moments import require_duration, require_zone
from ..model.saga import Saga
from ..model.storage import Codec
from ..model.text import id_text
from ..model.types import classes, related
from .checks import Invariant, check, with_checks
from .moves import Failing, Recovered
from .script import START, Playback, timer_name
from .simulation import timers_of
from .system import Sagas, System
from .trace import Trace
from .values import snapshot, source

S = TypeVar("S", default=Any)
T = TypeVar("T")


@frozen(kw_only=True)
class _Outcome:
    """What some moves led to."""

    effects: tuple[Effect, ...] = ()
    sent: tuple[Any, ...] = ()
    reasons: tuple[str, ...] = ()
    """Those for which events were rejected."""

    def __add__(self, later: "_Outcome") -> "_Outcome":
        return _Outcome(
            effects=self.effects + later.effects,
            sent=self.sent + later.sent,
            reasons=self.reasons + later.reasons,
        )


@frozen(kw_only=True, eq=False)
class Scenario(Generic[S]):
    """A run so far. Each method leaves it as it is, so one beginning can serve many tests."""

    trace: Trace
    _instances: Mapping[Key, InstanceState] = field(factory=dict, repr=False)
    _system: System = field(repr=False)
    _start: datetime = field(repr=False)
    _script: tuple[Any, ...] = field(default=(), repr=False)
    _cached: list[Playback] = field(repr=False)
    """The playback of this script. The first continuation reuses it, and later ones replay."""
    _latest: _Outcome | None = field(default=None, repr=False)
    """Of the last `when` or `after`, and the recoveries since."""
    _unchecked: tuple[Any, ...] = field(default=(), repr=False)
    """What those recoveries sent, until `then_sent` has seen it."""
    _subject: tuple[str, str | None] | None = field(default=None, repr=False)
    """The saga and the id that `of` was given."""

    @property
    def state(self) -> S:
        """The present state of the first instance to start, or of the one that `of` picked."""
        return cast(S, self._instance().state)

    @property
    def timers(self) -> Mapping[str, datetime]:
        """The armed timers, with their due times. One that has a key is `name[key]`."""
        trace = self._instance()
        instance = self._instances.get((trace.saga, trace.saga_id))
        armed = timers_of(instance) if instance else {}
        return {timer_name(timeout): due for timeout, due in armed.items()}

    @overload
    def of(self, saga: Saga[Any, T, Any], saga_id: SagaId | None = None) -> "Scenario[T]": ...
    @overload
    def of(self, saga: str, saga_id: SagaId | None = None) -> "Scenario[Any]": ...
    def of(self, saga: Saga | str, saga_id: SagaId | None = None) -> "Scenario[Any]":
        """From here on, `state`, `then_step` and their like are about this instance.

        With no id, that is the saga's first to start. Checks of effects, such as `then_commands`,
        still cover every instance.
        """
        id = None if saga_id is None else id_text(saga_id)
        return evolve(self, subject=(self._system.named(saga).name, id))

    def given(self, *inputs: object) -> Self:
        """What has happened so far. Its effects are not checked."""
        __tracebackhide__ = True
        return evolve(self.when(*inputs), latest=None)

    def when(self, *inputs: object) -> Self:
        """What happens now. `then` and its like look at the effects of just this."""
        __tracebackhide__ = True
        after, outcome = self._played(inputs)
        for cls in dict.fromkeys(map(type, inputs)):
            if not self._system.registry.takes(cls) and after._is_command(cls):
                warn(
                    f"{cls.__name__} is a command, and no saga takes it as an input.", stacklevel=2
                )
        return evolve(after, latest=_Outcome(sent=self._unchecked) + outcome, unchecked=())

    def after(self, duration: timedelta) -> Self:
        """Time passes, and each timer that falls due fires."""
        __tracebackhide__ = True
        return self.when(require_duration(duration, "after's duration"))

    def failing(self, command: Any, *, arrives: bool = False) -> Self:
        """The receiver of a class or union of commands is down, so they stay in their lanes.

        With `arrives`, each gets there and only the answer is lost, so it is later sent again.

        An outage uses no attempts. For a command that runs out of them, give an exception as its
        outcome.
        """
        return self._played([Failing(self._command_classes(command), arrives)])[0]

    def recovered(self, command: Any) -> Self:
        """The receiver is up again, and the commands that waited for it leave."""
        __tracebackhide__ = True
        after, outcome = self._played([Recovered(self._command_classes(command))])
        latest = (self._latest or _Outcome()) + outcome
        return evolve(after, latest=latest, unchecked=self._unchecked + outcome.sent)

    def then(self, *effects: Effect) -> Self:
        """Exactly these effects, in this order."""
        __tracebackhide__ = True
        return self._expect("effects", effects, self._outcome().effects)

    def then_commands(self, *commands: object) -> Self:
        """Exactly these commands were issued, in this order, whatever happened to timers."""
        __tracebackhide__ = True
        return self._expect("commands", commands, self._issued())

    def then_sent(self, *commands: object) -> Self:
        """Exactly these commands reached their receivers, in this order.

        It covers the last `when` or `after`, and any recovery since. What a recovery sends counts
        with the next `when` or `after`, unless you check it first.
        """
        __tracebackhide__ = True
        return evolve(self._expect("sent commands", commands, self._outcome().sent), unchecked=())

    def then_calls(self, *calls: str) -> Self:
        """A transaction asked for exactly these, such as "charge" or "undo reserve[0]"."""
        __tracebackhide__ = True
        return self._expect("calls", calls, list(map(_call_name, self._issued())))

    def then_rejected(self, *reasons: str) -> Self:
        """Events were rejected for exactly these reasons."""
        __tracebackhide__ = True
        return self._expect("rejections", reasons, self._outcome().reasons)

    def then_state(self, state: S) -> Self:
        """The instance's state equals this."""
        __tracebackhide__ = True
        return self._expect_of_instance("state", state, self.state)

    def then_step(self, step: str | None) -> Self:
        """The instance is in this step."""
        __tracebackhide__ = True
        return self._expect_of_instance("step", step, self._instance().step)

    def then_phase(self, phase: Phase) -> Self:
        """The transaction is in this phase."""
        __tracebackhide__ = True
        return self._expect_of_instance("phase", phase, getattr(self.state, "phase", None))

    def then_completed(self, completed: bool = True) -> Self:
        """The instance has ended; or, given False, it has not."""
        __tracebackhide__ = True
        return self._expect_of_instance("completion", completed, self._instance().completed)

    def then_holds(self, *invariants: Invariant) -> Self:
        """The whole run passes these invariants, and those that `explore` has of its own."""
        __tracebackhide__ = True
        trace = self._replayed(with_checks(self._system)).trace()
        for invariant in invariants:
            check(invariant, trace)
        return self

    def _played(self, moves: Sequence[object]) -> tuple[Self, _Outcome]:
        __tracebackhide__ = True
        playback = self._cached.pop() if self._cached else self._replayed(self._system)
        simulation = playback.simulation
        sent = simulation.sender.sent
        last_sent = next(reversed(sent), -1)
        rejections = len(simulation.rejected)
        applied = [result for move in moves for result in playback.take(move)]
        outcome = _Outcome(
            effects=tuple(effect for result in applied for effect in result.transition.effects),
            sent=tuple(call.command for serial, call in sent.items() if serial > last_sent),
            reasons=tuple(each.reason for each in simulation.rejected[rejections:]),
        )
        record = playback.record()
        after = evolve(
            self,
            trace=record.trace(),
            instances=record.instances,
            script=(*self._script, *moves),
            cached=[playback],
        )
        return after, outcome

    def _replayed(self, system: System) -> Playback:
        __tracebackhide__ = True
        playback = Playback(system, self._start)
        for move in self._script:
            playback.take(move)
        return playback

    def _instance(self) -> Trace:
        __tracebackhide__ = True
        if self._subject is None:
            return self.trace
        saga, id = self._subject
        for instance in self.trace.instances(saga):
            if id in (None, instance.saga_id):
                return instance
        which = "No instance" if id is None else f"No instance {id!r}"
        raise AssertionError(f"{which} of saga {saga!r} has started.")

    def _command_classes(self, command: Any) -> tuple[type, ...]:
        if not (found := classes(command)):
            raise TypeError(f"Give a command's class, or a union of classes, not {command!r}.")
        sagas = [saga for saga in self._system.sagas.values() if not saga.own_handlers]
        for cls in found:
            if not any(not saga.commands or related(cls, saga.commands) for saga in sagas):
                raise TypeError(f"No saga of this scenario issues {cls.__name__}.")
            if self._system.registry.takes(cls) and not self._is_command(cls):
                raise TypeError(
                    f"{cls.__name__} is an event, and only a command can fail. "
                    "If it is both, declare it in its saga's commands=."
                )
        return found

    def _is_command(self, cls: type) -> bool:
        """Whether a saga declares the class as a command, or has issued one."""
        declared = (it for saga in self._system.sagas.values() for it in saga.commands)
        known = {*declared, *map(type, self.trace.commands)} - {object}
        return related(cls, tuple(known))

    def _outcome(self) -> _Outcome:
        if self._latest is None:
            raise TypeError("There are no effects to check yet. Call .when(...) or .after(...).")
        return self._latest

    def _issued(self) -> list[Any]:
        return [effect.command for effect in self._outcome().effects if isinstance(effect, Issue)]

    def _expect(self, what: str, expected: Sequence[object], actual: Sequence[object]) -> Self:
        """Compare what all the instances have done."""
        __tracebackhide__ = True
        names = ", ".join(map(repr, self._system.sagas))
        sagas = f"Sagas {names}" if len(self._system.sagas) > 1 else f"Saga {names}"
        return self._compare(f"{sagas}: wrong {what}", expected, actual)

    def _expect_of_instance(self, what: str, expected: object, actual: object) -> Self:
        __tracebackhide__ = True
        trace = self._instance()
        return self._compare(
            f"Saga {trace.saga!r}: wrong {what}", [expected], [actual], _why_unfinished(trace.state)
        )

    def _compare(
        self, heading: str, expected: Sequence[object], actual: Sequence[object], note: str = ""
    ) -> Self:
        __tracebackhide__ = True
        if snapshot(list(expected)) != snapshot(list(actual)):
            lines = ndiff(list(map(_line, expected)), list(map(_line, actual)))
            note = note if self.trace.inputs else "No instance has started.\n"
            raise AssertionError(
                f"{heading} (- expected, + actual).\n{note}{''.join(lines).rstrip()}"
            )
        return self


def _why_unfinished(state: object) -> str:
    """A line on a transaction that is parked or being undone. Otherwise it is empty."""
    if isinstance(state, Run) and state.phase is Phase.UNKNOWN:
        return f"{state.doubt}\n"
    if isinstance(state, Run) and state.phase is Phase.COMPENSATING:
        return f"It is undoing step {state.step!r}. Give each undo an outcome: Success(None).\n"
    return ""


def _call_name(command: object) -> object:
    if not isinstance(command, RunStep | UndoStep):
        return command
    verb = "undo " if isinstance(command, UndoStep) else ""
    item = f"[{command.item}]" if isinstance(command, RunItem | UndoItem) else ""
    return f"{verb}{command.step}{item}"


def _line(value: object) -> str:
    return f"{value!r}\n" if isinstance(value, Issue) else f"{source(value)}\n"


@overload
def scenario(
    saga: Saga[Any, T, Any], *, start: datetime = START, codec: Codec | None = None
) -> Scenario[T]: ...
@overload
def scenario(
    saga: Sequence[Saga], *, start: datetime = START, codec: Codec | None = None
) -> Scenario[Any]: ...
def scenario(saga: Sagas, *, start: datetime = START, codec: Codec | None = None) -> Scenario[Any]:
    """Begin a test of a saga, or of a list of them, on a simulated clock that reads `start`.

    The clock starts in the year 2000 by default. An envelope's `time` moves it forward. An input
    that would park the instance fails the test.

    A command succeeds, unless it is given another outcome before its instance's next input. A
    transaction's call waits for its outcome. With no `To`, an outcome goes to the oldest call of a
    transaction, or else to the oldest command.

    In a list, sagas get each other's events, and a `Spawn` starts a child from the list. For one
    saga, a `Spawn` is only an effect, and you give the `ChildEnded`. After 10,000 published events
    that each lead to another, the exchange counts as endless.
    """
    system = System(saga, codec)
    playback = Playback(system, require_zone(start, "start"))
    return Scenario(trace=playback.trace(), system=system, start=start, cached=[playback])
