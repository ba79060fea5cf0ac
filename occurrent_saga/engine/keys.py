"""Finding an instance by key.

A key has a row of its own, which names its holder and keeps the events that came while it had none.
Both an event that finds no holder and an instance that takes the key write that row, so if they
race, one of them is decided again. A key that many may hold has a row for each subscriber.

The functions here only combine steps. `Instances` is whatever keeps the instances between them.
"""

from collections import deque
from collections.abc import Iterable
from itertools import count
from typing import Protocol

from msgspec.structs import replace

from ..model.errors import UnreadableError
from ..model.events import Event, Key
from ..model.ids import digest
from .change import Change, append, observe, update
from .early import held_events
from .faults import describe
from .inputs import (
    DropHeld,
    EventArrived,
    EventRejected,
    ForwardHeld,
    HolderChanged,
    Input,
    KeyUnheld,
    TimerDue,
)
from .instance import InstanceState
from .journal import Early, Forwarded, Unapplied
from .messages import HELD, RESERVED_PREFIX, decode, time_of, type_name
from .reading import entries
from .subscriptions import is_shared

KEY_PREFIX = f"{RESERVED_PREFIX}key "
SUBSCRIBER_PREFIX = f"{RESERVED_PREFIX}subscriber "


def row_id(subscription: str, holder: str = "") -> str:
    """The id of a key's row.

    A key that many may hold has a row for each `holder`. With none, this is their common prefix.
    """
    if is_shared(subscription):
        return f"{SUBSCRIBER_PREFIX}{digest(subscription)} {holder}"
    return f"{KEY_PREFIX}{digest(subscription)} "


def on_holder_changed(change: Change, input: HolderChanged) -> None:
    update(change, ended=True, holder=input.holder)


def on_unheld(change: Change, input: KeyUnheld) -> None:
    message = input.message
    _hold(change, message.event)
    observe(change, "held", message.name, message.metadata)
    change.disposition = HELD


def _hold(change: Change, event: Event) -> None:
    position = append(change, Early(change.now), event, logged=True)
    update(change, ended=True, holder="", inbox=change.instance.progress.inbox or position)
    change.instance = replace(change.instance, held=change.instance.held + 1)


def on_forward(change: Change, _: ForwardHeld) -> None:
    instance = change.instance
    found = entries(change, instance.progress.inbox, instance.held)
    first = next(stored for stored in found if type(stored.entry) is Early)
    append(change, Forwarded(change.now), first.event, logged=True)
    update(change, inbox=first.position + 1 if instance.held > 1 else 0)
    change.instance = replace(change.instance, held=instance.held - 1)


def on_drop(change: Change, input: DropHeld) -> None:
    held = held_events(change)
    kept = [event for event, _ in held if event.key not in input.events]
    if change.instance.id.startswith(KEY_PREFIX):
        # A key forwards every event from its `inbox` on, so those that stay are held anew.
        for event, _ in held:
            append(change, Forwarded(change.now), event, logged=True)
        update(change, inbox=0)
        change.instance = replace(change.instance, held=0)
        for event in kept:
            _hold(change, event)
        return
    for event, logged in held:
        if event.key in input.events:
            append(change, Unapplied(change.now), event, logged)
    update(change, has_early=bool(kept))
    change.instance = replace(change.instance, held=len(kept))


class Instances(Protocol):
    """A runner's access to its instances, within one commit, for the functions that follow keys."""

    def instance(self, key: Key, *, new: bool = False) -> InstanceState:
        """As it is after the steps so far. With `new`, it probably does not exist."""

    def step(self, key: Key, input: Input, now: int) -> Change:
        """Apply an input, with the `holders` of the keys that it takes, and keep the result."""


def holder_of(instances: Instances, saga: str, subscription: str, *, new: bool = False) -> str:
    """The id of the instance that holds a key. Empty if none does."""
    holder = instances.instance((saga, row_id(subscription)), new=new).progress.holder
    holds = holder and subscription in instances.instance((saga, holder)).progress.subscriptions
    return holder if holds else ""


def holders(instances: Instances, change: Change) -> dict[str, str]:
    """The other live instances that hold keys which a change takes.

    If there are any, repeat the step with them. An instance that has ended only keeps a key until
    a live one wants it.
    """
    saga = change.saga.name
    found = {}
    for subscription in _taken(change):
        holder = holder_of(instances, saga, subscription, new=True)
        is_other = holder not in ("", change.instance.id)
        if is_other and not instances.instance((saga, holder)).progress.ended:
            found[subscription] = holder
    return found


def take_keys(instances: Instances, change: Change) -> None:
    """After a change is kept: note the keys that it took, and apply the events that they kept."""
    saga = change.saga
    key = saga.name, change.instance.id
    taken: deque[str] = deque()

    def note(change: Change) -> None:
        for subscription in _taken(change):
            instances.step((saga.name, row_id(subscription)), HolderChanged(key[1]), change.now)
            taken.append(subscription)

    note(change)
    while taken:
        subscription = taken.popleft()
        row = saga.name, row_id(subscription)
        while instances.instance(row).held and holder_of(instances, saga.name, subscription):
            event = instances.step(row, ForwardHeld(), change.now).entries[-1].event
            assert event
            try:
                input: Input = EventArrived(decode(saga.events, event))
            except UnreadableError as error:
                input = EventRejected(event, "input", describe(error, type_name(event)))
            note(instances.step(key, input, change.now))


def _taken(change: Change) -> Iterable[str]:
    """The keys that a change has taken, except those that many instances may hold."""
    held = change.instance.progress.subscriptions
    return [it for it in change.subscriptions if held.get(it) is False]


def target_of(
    instances: Instances, saga: str, subscription: str, input: EventArrived
) -> tuple[Key, Input]:
    """Where an event goes now: to its key's holder, or else to that key's row."""
    holder = holder_of(instances, saga, subscription)
    if holder:
        fire_earlier_timers(instances, (saga, holder), input.message.event)
    if holder and holder_of(instances, saga, subscription):
        return (saga, holder), input
    return (saga, row_id(subscription)), KeyUnheld(input.message)


def fire_earlier_timers(instances: Instances, key: Key, event: Event) -> None:
    """Fire the timers that were due before an event, as one may give up the event's key."""
    until = min(time_of(event), event.arrived)
    before = instances.instance(key)
    for in_a_row in count():
        if before.due is None or before.due > until:
            return
        take_keys(instances, instances.step(key, TimerDue(until, in_a_row), event.arrived))
        if (after := instances.instance(key)).version == before.version:
            return  # It waits for a newer release.
        before = after


def is_subscriber(instance: InstanceState, subscription: str) -> bool:
    """Whether it gets an event that goes to many. One that has been pruned does not."""
    return subscription in instance.progress.subscriptions and instance.text is not None
