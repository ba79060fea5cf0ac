"""The rules for events that arrive before their instance's start. None is ever guessed at."""

from datetime import timedelta
from typing import Literal

from msgspec.structs import replace

from ..model.events import Event, Key
from ..model.moments import MICROSECOND
from .change import Change, append, observe, park, queue, update
from .faults import Fault
from .journal import Early, Unapplied, Waiting
from .messages import HELD, RESERVED_PREFIX, Disposition, Message, metadata_of, time_of, type_name
from .reading import compiled_for, entries, inbox

DOUBT_WINDOW = timedelta(minutes=5)
"""How long before the start an event may arrive and still be in doubt."""
_CLOCK_TOLERANCE = timedelta(seconds=2)

_QUESTION = (
    "It arrived just before the start, and no times show that it happened earlier. Retry applies "
    "it, and skip drops it. To have this decided for you, add .hold_early(duration) to the saga."
)


def hold(change: Change, message: Message) -> Disposition:
    append(change, Early(change.now, call=message.call), message.event, message.logged)
    update(change, has_early=True)
    change.instance = replace(change.instance, held=change.instance.held + 1)
    observe(change, "held", message.name, message.metadata)
    return HELD


def held_events(change: Change) -> list[tuple[Event, bool]]:
    """Those that an unstarted id or a key's row holds, each with whether it is in the log."""
    held: dict[Key, tuple[Event, bool]] = {}
    first = change.instance.progress.inbox if change.instance.id.startswith(RESERVED_PREFIX) else 1
    for stored in entries(change, first, change.instance.version):
        if stored.event and type(stored.entry) is Early:
            held[stored.event.key] = stored.event, stored.logged
        elif stored.event and type(stored.entry) is Unapplied:
            held.pop(stored.event.key, None)
    return list(held.values())


def admit_early(change: Change, start: Message) -> None:
    """Queue the events that the start overtook, in time order, ahead of any that came later."""
    saga = compiled_for(change.saga, change.instance).saga
    held = held_events(change)
    later = list(inbox(change))
    update(change, has_early=False, waiting=0, inbox=0)
    change.instance = replace(change.instance, held=0)
    for event, logged in sorted(held, key=lambda pair: time_of(pair[0])):
        order = _order(event, start.event, saga.routing.hold_early)
        if order == "before" or (change.instance.progress.ended and not saga.late):
            drop_early(change, event, logged)
        else:
            queue(change, Waiting(change.now, in_doubt=order == "unknown"), event, logged)
    for stored in later:
        queue(change, Waiting(change.now), stored.event, stored.logged)


def _order(
    event: Event, start: Event, window: timedelta | None
) -> Literal["before", "after", "unknown"]:
    """Where a held event belongs, seen from the start."""
    if event.time is not None and event.time > time_of(start):
        return "after"
    lead = start.arrived - event.arrived
    if window is not None:
        return "after" if window and lead <= window // MICROSECOND else "before"
    gap = 0 if event.time is None or start.time is None else start.time - event.time
    if gap >= _CLOCK_TOLERANCE // MICROSECOND:
        return "before"
    return "unknown" if lead <= DOUBT_WINDOW // MICROSECOND else "before"


def ask_about_order(change: Change, message: Message) -> bool:
    """Park on an event in doubt. True if an operator has already had it retried."""
    if change.instance.progress.order_in_doubt:
        return True
    update(change, order_in_doubt=True)
    park(change, "input", Fault(message.name, "EarlyEvent", _QUESTION, traceback=""))
    return False


def drop_early(change: Change, event: Event, logged: bool) -> None:
    append(change, Unapplied(change.now), event, logged)
    change.instance = replace(change.instance, held=change.instance.held + 1)
    observe(change, "unapplied", type_name(event), metadata_of(event))
