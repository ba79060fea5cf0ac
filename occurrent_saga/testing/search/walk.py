"""One generated run, and what the world outside its sagas still owes them."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Self

from ...model.effects import Spawn
from ...model.errors import SagaError
from ...model.events import Key
from ...model.inputs import ChildEnded, CommandFailed, Signal
from ..moves import Recovered, event_of, input_of
from ..script import Fault, Impossible, Playback
from ..simulation import Applied
from ..system import System
from ..values import fields
from .features import features_of
from .generator import SeenValues
from .input_model import InputModel, shared_fields

_LONGEST_EXCHANGE = 100
"""Lower than a scenario's, as each check of a flow reads all the events that it has received."""


class Unanswered(NamedTuple):
    """A command that has been sent, or a `Spawn` of a child that the run does not have."""

    key: Key
    request: Any


class Walk(Playback):
    """A playback that refuses an answer to nothing, as shrinking a script can leave one."""

    def __init__(self, model: InputModel, system: System) -> None:
        super().__init__(system)
        self.simulation.longest_exchange = _LONGEST_EXCHANGE
        self.model = model
        self.seen = SeenValues()
        self.unanswered: list[Unanswered] = []
        self.events: list[Any] = []
        """The moves that were events."""
        self.features: dict[Key, list[Hashable]] = {}
        """Those of each instance's present state."""
        self.visited: set[Hashable] = set()
        self.counts: dict[type, int] = {}
        """How many inputs of each class have been applied, and how many commands issued."""
        self.issued: set[type] = set()
        """The classes of those commands."""
        self.idle = 0
        """How many moves in a row no instance has taken."""
        self.mismatches = 0
        """How many fields of replies differ from their commands'. Shrinking must add none."""
        self._sent: set[tuple[Key, int, int]] = set()
        """The places in their journals of the commands that have been sent."""

    def fork(self) -> Self:
        fork = super().fork()
        values = {cls: list(seen) for cls, seen in self.seen.values.items()}
        fork.seen = SeenValues(self.seen.now, values)
        return fork

    def take(self, move: object) -> list[Applied]:
        self._note_answer(move)
        try:
            applied = super().take(move)
        except SagaError as error:  # An entity that a runner would refuse.
            raise Fault(type(error), str(error)) from error
        self.idle = 0 if applied else self.idle + 1
        self.seen.now = self.simulation.now
        for result in applied:
            commands = result.transition.commands
            self.issued.update(map(type, commands))
            for record in (result.input, *commands):
                self.seen.note(record)
                self.counts[type(record)] = self.counts.get(type(record), 0) + 1
            for effect in () if self.system.runs_children else result.transition.effects:
                if isinstance(effect, Spawn):
                    self.unanswered.append(Unanswered(result.key, effect))
        for call in self.simulation.sender.sent.values():
            place = call.key, call.outgoing.position, call.outgoing.number
            if place not in self._sent and not call.compiled.saga.own_handlers:
                self._sent.add(place)
                self.unanswered.append(Unanswered(call.key, call.command))
        for key in keys_of(applied):
            self.features[key] = features_of(self.model, self.saga_of(key), self.states[key])
            self.visited.update(self.features[key])
        return applied

    def _note_answer(self, move: object) -> None:
        input = event_of(input_of(move))
        if isinstance(input, CommandFailed):
            self._close([it for it in self.unanswered if it.request == input.command])
        elif isinstance(input, ChildEnded):
            self._close([it for it in self.unanswered if _is_end_of(input, it.request)])
        elif not isinstance(input, Signal) and self.system.takes(type(input)):
            is_answer = type(input) in self.model.answers and self.states
            if is_answer and not (self.model.repeats and move in self.events):
                asked = [it for it in self.unanswered if type(input) in self.replies_to(it)]
                asked.sort(key=lambda it: _mismatches(it.request, input))
                self._close(asked)
                self.mismatches += _mismatches(asked[0].request, input)
            self.events.append(move)

    def _close(self, requests: list[Unanswered]) -> None:
        if not requests:
            raise Impossible("That answers no command.")
        self.unanswered.remove(requests[0])

    def replies_to(self, unanswered: Unanswered) -> list[type]:
        return self.model.replies[type(unanswered.request)] or []

    def is_too_early(self) -> bool:
        """Whether an event has come before any start, that a run would not have begun with."""
        if self.states or self.simulation.rejected or not self.events:
            return False
        cls = type(event_of(self.events[-1]))
        is_early = any(cls in it.early for it in self.model.correlations.values())
        return not (is_early and self.model.is_external(cls))

    def recovery(self) -> Recovered | None:
        """The move that ends the outage, if that holds a command back."""
        sender = self.simulation.sender
        return Recovered(tuple(sender.outages)) if sender.held_back else None


def keys_of(applied: list[Applied]) -> dict[Key, None]:
    """The instances that took these inputs, in order."""
    keys: dict[Key, None] = {}
    for each in applied:
        keys[each.key] = None
    return keys


def _is_end_of(ended: ChildEnded, request: object) -> bool:
    if not isinstance(request, Spawn):
        return False
    return request.saga == ended.saga and request.id in (None, ended.saga_id)


def _mismatches(command: object, reply: object) -> int:
    own = fields(reply)
    return sum(own[name] != value for (name,), value in shared_fields(command, reply).items())
