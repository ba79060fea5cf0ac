"""The engine: (instance, input, now) -> what to commit. It has no I/O, clock or randomness.

- An input is applied whole or not at all. One that fails parks its instance, and stays first in
  the inbox.
- Inputs are applied in the order they came, after the timers that were due by their time.
- An instance that has ended takes no input and has no timers. Its commands still leave.
"""

from collections.abc import Iterator
from datetime import timedelta
from itertools import islice
from typing import Any

from msgspec import Raw

from ..model.effects import CancelTimeout, Issue, Transition
from ..model.errors import ReactionError, UnreadableError
from ..model.ids import digest
from ..model.inputs import Timeout
from ..model.moments import MICROSECOND
from ..model.storage import stored_name
from ..stores.interface import Event
from .catalog import Definition, Misroute, Route
from .journal import Doc, EffectDoc, Line, issue_doc, timer_doc, timer_name
from .ledger import NOTHING, Timer
from .messages import (
    APPLIED,
    HELD,
    IGNORED,
    PARKED,
    STARTED,
    WAITING,
    Disposition,
    Message,
    metadata_of,
    time_of,
)
from .outbox import Outbox
from .working_copy import AT_ONCE, UNREAD, Outgoing

TIMERS_IN_A_ROW = 10_000
_INPUTS_AT_ONCE = 1000


class Process(Outbox):
    """One instance. It reads its own journal through a function it is given, and nothing else."""

    __slots__ = ()

    def deliver(self, route: Route, message: Message, now: int) -> Disposition:
        if type(route) is Misroute:
            self._wait(message, now)
            self.fault("routing", message.name, route.error, now)
            return PARKED
        if route.versions is not None:
            version = self.shape.version or self.program.latest.saga.version
            if version in self.program.versions and version not in route.versions:
                return IGNORED if self.shape.version else self._hold(message, now)
        return self.receive(message, now)

    def receive(self, message: Message, now: int) -> Disposition:
        ledger = self.ledger
        disposition = None
        if ledger.ended:
            disposition = IGNORED
        elif not (ledger.troubles or ledger.waiting):
            disposition = self._consume(message, now)
            if disposition is None and ledger.troubles:
                self._wait(message, now)
                return PARKED
        if disposition is None:
            self._wait(message, now)
            return WAITING
        if disposition is IGNORED:
            self.note("ignored", now, message.name, message.metadata)
        elif ledger.early and self.shape.version:
            self._admit_early(message, now)
            self.resume(now)
        return disposition

    def resume(self, now: int) -> bool:
        """Apply a batch of the inputs that wait. True if more could be applied at once."""
        ledger = self.ledger
        if not ledger.waiting or ledger.troubles or self.is_left():
            return False
        for line in islice(self.inbox(), _INPUTS_AT_ONCE):
            try:
                message = self.message(line)
            except Exception as error:
                self.fault("input", "a waiting input", error, now)
                return False
            if line.doc.doubt and ledger.doubted != line.position:
                ledger.doubted = line.position
                why = "It arrived just before the start. Retry or skip it, and declare hold_early."
                trouble = {"class": "EarlyEvent", "error": why, "traceback": "", "doubt": "order"}
                self.park("input", {"subject": message.name, **trouble}, now)
                return False
            if self._consume(message, now) is None:
                return False
            self.drop_input(line)
            if ledger.ended:
                break
            if ledger.early and self.shape.version:
                self._admit_early(message, now)
                return self.resume(now)
        return ledger.waiting > 0

    def inbox(self) -> Iterator[Line]:
        lines = self.journal.lines(self.ledger.inbox)
        return islice((it for it in lines if it.doc.kind == "waiting"), self.ledger.waiting)

    def drop_input(self, line: Line) -> None:
        ledger = self.ledger
        ledger.inbox, ledger.waiting = line.position + 1, ledger.waiting - 1
        if ledger.waiting <= 0:
            ledger.inbox = ledger.waiting = 0

    def tick(self, now: int, until: int | None = None) -> bool:
        """Fire the earliest timer, if it is due by `until`, or else by now."""
        ledger = self.ledger
        while self.resume(now):
            pass
        if ledger.troubles or ledger.waiting or not ledger.timers:
            return False
        return ledger.next_due() <= (now if until is None else until) and self._fire(now)

    def _consume(self, message: Message, now: int) -> Disposition | None:
        """None if it could not be applied, and must wait."""
        ledger, event = self.ledger, message.event
        if ledger.timers:
            time = min(time_of(event), event.arrived)
            fired = 0
            while ledger.next_due() <= time:
                if not self._fire(now, fired):
                    return None
                fired += 1
        if ledger.ended:
            return IGNORED
        try:
            definition, starting = self.definition(), not self.shape.version
            if starting and not isinstance(message.value, definition.saga.starts):
                return self._hold(message, now)
            if not isinstance(message.value, definition.saga.events):
                self.write(Doc("ignored", now), message)
                return IGNORED
            self.apply(definition, message, now)
        except Exception as error:
            self.fault("input", message.name, error, now)
            return None
        return STARTED if starting else APPLIED

    def _fire(self, now: int, in_a_row: int = 0) -> bool:
        name, timer = self.ledger.next_timer()
        try:
            definition = self.definition()
            if name not in definition.saga.outline.timers:
                raise UnreadableError(
                    f"Timer {name!r} has no handler. Add .react_on_timeout({name!r}, ...)."
                )
            if in_a_row >= TIMERS_IN_A_ROW:
                raise ReactionError(f"Timer {name!r} keeps being armed for a time that has passed.")
            body, value = definition.serializer.write(Timeout(self.id, name))
            id = digest(*self.key, timer.source, timer.cause, name)
            correlation = timer.correlation or timer.cause
            event = Event(
                "timer", id, body, timer.due, now, correlation, timer.cause, timer.headers
            )
            self.apply(definition, Message(value, event, metadata_of(event), False), now, name)
        except Exception as error:
            self.fault("timer", name, error, now)
            return False
        return True

    def apply(
        self, definition: Definition, message: Message, now: int, timer: str | None = None
    ) -> None:
        """Run one input through the saga. If this raises, nothing has changed."""
        saga, ledger, starting = definition.saga, self.ledger, not self.shape.version
        if starting:
            transition = saga.on_start(message.value, message.metadata, True)
        else:
            state, value = self.state(), message.value
            if self.leftovers is not None:
                value = self.read_input(message.event, message.logged, self.leftovers)
            transition = saga.on_input(state, value, message.metadata, True)
        self.check_reads()
        self.enact(definition, Doc("applied", now, timer), transition, message)
        if starting:
            self.shape.version, self.shape.fingerprint = saga.version, definition.fingerprint
        if not timer:
            ledger.heard += 1
        if self.observed:
            kind: Any = "timer_fired" if timer else "started" if starting else "applied"
            self.note(kind, now, timer or message.name, message.metadata)
            if ledger.ended:
                self.note("completed", now, timer or message.name, message.metadata)

    def enact(
        self, definition: Definition, doc: Doc, transition: Transition, cause: Message
    ) -> None:
        """Take on a state and its effects. All that can fail comes before the first change."""
        saga, serializer, ledger = definition.saga, definition.serializer, self.ledger
        state, leftovers, event = transition.state, self.leftovers, cause.event
        saved = saga.detach(state) if saga.detach else state
        text = serializer.write(saved, copy=False)[0]
        if leftovers:
            leftovers.inherit(None if saga.detach else self._state, saved)
            text = serializer.restored(saved, leftovers)
        ended, step, attention = saga.is_terminal(state), saga.step_of(state), saga.attention(state)
        timers = dict(ledger.timers) if ledger.timers else {}
        if doc.timer:
            del timers[doc.timer]
        effects, position = [], self.journal.length + 1
        issues: list[tuple[Outgoing, str]] = []
        for effect in transition.effects:
            if isinstance(effect, Issue):
                body, command = serializer.write(effect.command, learn=True)
                if leftovers:
                    body = serializer.restored(effect.command, leftovers)
                stored = issue_doc(effect, body)
                kept = command if command is effect.command and not leftovers else UNREAD
                outgoing = Outgoing(position, len(issues), stored, cause.metadata, kept)
                issues.append((outgoing, stored_name(type(command))))
            elif isinstance(effect, CancelTimeout):
                stored = EffectDoc(cancel=timer_name(effect.name))
                timers.pop(stored.cancel, None)
            else:
                stored = timer_doc(effect, doc.at)
                timers[stored.arm] = Timer(
                    stored.due, event.source, event.id, event.correlation, event.headers
                )
            effects.append(stored)

        doc.effects, doc.state, doc.step = effects, Raw(text), step
        self.write(doc, cause)
        self._state, self.text, self.step = state, text, step or ""
        self.shape.kind, ledger.timers = stored_name(type(saved)), timers or NOTHING
        for outgoing, name in issues:
            self.enqueue(outgoing, name)
        if leftovers:
            ledger.foreign = True
            self.forget_state()
        if ended:
            self.end()
        if attention or ledger.attention:
            self._attend(definition, state, attention, doc.at)

    def _attend(self, definition: Definition, state: Any, attention: str | None, now: int) -> None:
        ledger, saga = self.ledger, definition.saga
        if attention and attention != ledger.attention:
            ledger.doubted_at = now
            self.note("parked", now, f"step {self.step!r}", error="its outcome is not known")
        ledger.attention, ledger.review_at = attention, None
        if saga.reconciler and (doubt := saga.uncertainty(state, 0)):
            if doubt.idempotency_key != ledger.review_key:
                ledger.review_key, ledger.reviews = doubt.idempotency_key, 0
            self.plan_review(now)

    def plan_review(self, now: int) -> None:
        """The first review of a call comes at once, and further ones as retries do."""
        ledger, retry = self.ledger, self.program.retry
        if ledger.reviews >= retry.attempts:
            ledger.review_at = None
        elif ledger.reviews:
            ledger.review_at = now + retry.pause(ledger.reviews, self.id) // MICROSECOND
        else:
            ledger.review_at = now - AT_ONCE

    def end(self) -> None:
        ledger = self.ledger
        ledger.ended, ledger.early, ledger.inbox, ledger.waiting = True, False, 0, 0
        ledger.timers = NOTHING
        self.forget_state()

    def _wait(self, message: Message, now: int) -> None:
        self._queue_input(self.write(Doc("waiting", now), message))
        self.note("waiting", now, message.name, message.metadata)

    def _queue_input(self, position: int) -> None:
        ledger = self.ledger
        ledger.inbox, ledger.waiting = ledger.inbox or position, ledger.waiting + 1

    def _hold(self, message: Message, now: int) -> Disposition:
        self.write(Doc("early", now), message)
        self.ledger.early = True
        self.note("held", now, message.name, message.metadata)
        return HELD

    def _admit_early(self, start: Message, now: int) -> None:
        """Queue the events that the start overtook, in time order, ahead of any that came later."""
        hold, admitted = self.definition().saga.hold_early, []
        for line in self.journal.lines():
            if line.doc.kind == "early" and line.event:
                verdict = _verdict(line.event, start.event, hold)
                if verdict != "before":
                    admitted.append((time_of(line.event), verdict == "doubt", line))
        admitted.sort(key=lambda it: it[0])
        admitted += [(0, False, line) for line in self.inbox()]
        self.ledger.early, self.ledger.inbox, self.ledger.waiting = False, 0, 0
        for _, doubt, line in admitted:
            doc = Doc("waiting", now, doubt=doubt)
            self._queue_input(self.journal.append(doc, line.event, line.logged))


def _verdict(event: Event, start: Event, hold: timedelta | None) -> str:
    if event.time is not None and event.time > time_of(start):
        return "after"
    lead = start.arrived - event.arrived
    if hold is not None:
        return "after" if hold and lead <= hold // MICROSECOND else "before"
    if event.time is not None and start.time is not None and start.time - event.time >= 2 * 10**6:
        return "before"
    return "doubt" if lead <= 300 * 10**6 else "before"
