"""Recording what became of each command, as it leaves its lane.

A command that is sent adds no journal entry, which would cost a write. Its record stays in the
instance's progress, which is written anyway, until a later entry takes several records along.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from ..model.errors import UnreadableError
from .change import Change, append, lane_in, update
from .journal import Departed, Departure, Fate, Outgoing
from .reading import unsent

ALONG_WITH_AN_INPUT = 8
"""From this many records, the next input that is applied takes them into its entry."""
MOST_IN_PROGRESS = 64


def record_departures(
    change: Change, commands: Iterable[Outgoing], fate: Fate, uncertain: bool = False, at: int = 0
) -> None:
    """Record that these commands have left their lane. `at` is when, if that was not now."""
    second = (at or change.now) // 10**6
    loss = None if fate == "sent" else (fate, uncertain)
    departures = change.instance.progress.departures
    departures += tuple([Departure(it.position, it.number, second, loss) for it in commands])
    if len(departures) >= MOST_IN_PROGRESS:
        append(change, Departed(change.now, departures))
        departures = ()
    update(change, departures=departures)


def record_dropped(change: Change, lane: str, fate: Fate, limit: int | None = None) -> None:
    """Record a lane's first `limit` commands, or all, just before an operator drops them.

    If the journal is damaged it records nothing, so that the request can still be granted.
    """
    with suppress(UnreadableError):
        commands = list(islice(unsent(change, lane), limit))
        record_departures(change, commands[:1], fate, lane_in(change, lane).may_have_happened)
        record_departures(change, commands[1:], fate)
