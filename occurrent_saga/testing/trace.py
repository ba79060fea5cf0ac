"""A run, as invariants see it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from attrs import field, frozen

from ..engine import Call, InstanceState
from ..model.effects import Effect, Transition
from ..model.events import Key
from ..model.saga import Saga
from .simulation import Applied, TurnedDown
from .system import System, name_of


@frozen
class Trace:
    """A run of one instance or of several, in the order in which things happened.

    `inputs`, `transitions` and `times` have one item for each input that was applied. `saga`,
    `saga_id`, `state`, `step` and `completed` are those of the first instance to start.
    """

    inputs: tuple[Any, ...]
    transitions: tuple[Transition, ...]
    times: tuple[datetime, ...]
    state: Any
    step: str | None
    completed: bool
    sent: tuple[Any, ...] = ()
    """The commands that reached their receivers. One that was sent again is here again."""
    events: tuple[Any, ...] = ()
    """Every event of the whole run, also one that was held, rejected or too late."""
    rejected: tuple[tuple[Any, str], ...] = ()
    """The events that were rejected, each with the reason."""
    saga: str = ""
    saga_id: str = ""
    _record: "Record | None" = field(default=None, repr=False, eq=False)
    """Only if it has several instances."""
    _system: System | None = field(default=None, repr=False, eq=False)

    @property
    def effects(self) -> tuple[Effect, ...]:
        """The effects of all the transitions, in order."""
        return tuple(effect for transition in self.transitions for effect in transition.effects)

    @property
    def commands(self) -> tuple[Any, ...]:
        """Every command that was issued, in order, even one that was later withdrawn."""
        return tuple(command for transition in self.transitions for command in transition.commands)

    def instances(self, saga: Saga | str | None = None) -> list["Trace"]:
        """A trace for each instance, or for each of one saga, in the order of their starts."""
        started = self._record.by_instance if self._record else [self] if self.inputs else []
        if saga is None:
            return list(started)
        name = self._system.named(saga).name if self._system else name_of(saga)
        return [trace for trace in started if trace.saga == name]


@frozen(kw_only=True)
class Record:
    """What has happened in a simulation, up to one moment. Traces are views of it."""

    system: System
    applied: Sequence[Applied]
    sent: Sequence[Call]
    rejected: Sequence[TurnedDown]
    events: tuple[Any, ...]
    states: Mapping[Key, Any]
    """Each instance's, in the order of their starts."""
    instances: Mapping[Key, InstanceState]

    def trace(self) -> Trace:
        record = self if len(self.states) > 1 else None
        return self._trace(self.applied, self.sent, self.rejected, record)

    @cached_property
    def by_instance(self) -> list[Trace]:
        applied, sent, rejected = map(_grouped, (self.applied, self.sent, self.rejected))
        return [self._trace(applied[key], sent[key], rejected[key], None) for key in self.states]

    def _trace(
        self,
        applied: Sequence[Applied],
        sent: Sequence[Call],
        rejected: Sequence[TurnedDown],
        record: "Record | None",
    ) -> Trace:
        key = applied[0].key if applied else None
        saga = self.system.sagas[key[0]] if key else self.system.first
        return Trace(
            inputs=tuple([each.input for each in applied]),
            transitions=tuple([each.transition for each in applied]),
            times=tuple([each.time for each in applied]),
            state=self.states[key] if key else saga.initial,
            step=saga.step_of(self.states[key]) if key else None,
            completed=self.instances[key].progress.ended if key else False,
            sent=tuple([call.command for call in sent]),
            events=self.events,
            rejected=tuple([(each.event, each.reason) for each in rejected]),
            saga=saga.name,
            saga_id=key[1] if key else "",
            record=record,
            system=self.system,
        )


def _grouped(items: Sequence[Any]) -> dict[Key, list[Any]]:
    grouped: dict[Key, list[Any]] = defaultdict(list)
    for item in items:
        grouped[item.key].append(item)
    return grouped
