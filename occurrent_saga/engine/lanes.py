"""An instance's lanes of unsent commands: adding to them, going on in them, and withdrawing.

The first command of a lane may be in a worker's hands. So withdrawing only marks it, and whoever
next has that lane drops it. Any later command is dropped at once.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

from msgspec.structs import replace

from ..model.effects import MOST_LANES, Withdraw
from ..model.errors import ReactionError
from ..model.storage import stored_name
from ..model.types import with_subclasses
from .change import Change, append, lane_in, observe, set_lane, update_lane
from .departures import MOST_IN_PROGRESS, record_departures
from .instance import EMPTY, NO_COMMANDS, Lane, Progress, at_command, untried
from .journal import Departure, Outgoing, Withdrawn
from .reading import all_unsent, command_from, command_of, first_unsent, kind_of
from .registry import CompiledSaga


def with_commands(
    progress: Progress, commands: Iterable[Outgoing], withdrawn: Iterable[Outgoing]
) -> Progress:
    """`progress` with each command at the back of its lane.

    A lane that has `withdrawn` commands may soon be empty, so it does not count towards the limit.
    """
    lanes: dict[str, Lane] = {"": progress, **progress.lanes}
    for outgoing in commands:
        lane = lanes.get(outgoing.effect.lane, NO_COMMANDS)
        if lane.unsent:
            lane = replace(lane, unsent=lane.unsent + 1)
        else:
            lane = at_command(lane, 1, outgoing.position, outgoing.number, outgoing.kind)
        lanes[outgoing.effect.lane] = lane
    default = lanes.pop("")
    assert isinstance(default, Progress)
    leaving = {outgoing.effect.lane for outgoing in withdrawn} - {""}
    if len(lanes) > MOST_LANES + min(len(leaving), MOST_LANES):
        raise ReactionError(
            f"The instance would have unsent commands in {len(lanes):,} lanes, and the limit is "
            f"{MOST_LANES:,}. Let commands share lanes."
        )
    return replace(default, lanes=lanes or EMPTY)


def without_waits(progress: Progress, names: Iterable[str]) -> Progress:
    """Make each of these lanes ready now if its first command is untried, so a worker drops it."""
    lanes = dict(progress.lanes)
    for name in names:
        if not lanes[name].may_have_happened:
            lanes[name] = replace(lanes[name], retry_at=None, call="")
    return replace(progress, lanes=lanes)


def open_lane(change: Change, name: str) -> Lane | None:
    """The lane, or None if it has no command or its first may not leave."""
    progress = change.instance.progress
    lane = progress.lanes.get(name, NO_COMMANDS) if name else progress
    if (progress.troubles or progress.barriers) and not progress.is_open(name, lane):
        return None
    return lane if lane.unsent else None


def pop_command(change: Change, name: str, first: Outgoing | None = None) -> None:
    """Go on to a lane's next command. Giving its `first` one saves looking that up."""
    lane = lane_in(change, name)
    set_lane(change, name, at_command(lane, *_after_first(change, name, lane, first)))


def pop_sent(change: Change, sent: Outgoing, started: int) -> None:
    """Record that a lane's first command was sent, and go on to the next."""
    name = sent.effect.lane
    instance = change.instance
    progress = instance.progress
    if name or progress.barriers or len(progress.departures) >= MOST_IN_PROGRESS - 1:
        pop_command(change, name, sent)
        return record_departures(change, [sent], "sent", at=started)
    # The usual case, with fewer copies.
    unsent, position, number, call = _after_first(change, name, progress, sent)
    departure = Departure(sent.position, sent.number, (started or change.now) // 10**6)
    departures = (*progress.departures, departure)
    progress = replace(
        progress, unsent=unsent, outbox=position, sent=number, call=call, departures=departures
    )
    change.instance = replace(instance, progress=untried(progress))


def _after_first(
    change: Change, name: str, lane: Lane, first: Outgoing | None
) -> tuple[int, int, int, str]:
    """How many commands follow the first, and the next one's position, number and kind."""
    if lane.unsent == 1:
        return 0, 0, 0, ""
    first = first or first_unsent(change, name, lane)
    following = command_from(change, name, first.position, first.number + 1, lane.dropped)
    kind = following.kind or kind_of(change, following)
    return lane.unsent - 1, following.position, following.number, kind


def to_withdraw(
    change: Change, compiled: CompiledSaga, effect: Withdraw, issued: Sequence[Outgoing]
) -> list[Outgoing]:
    """The commands that it names. `issued` are those that came before it in its own transition."""
    named = effect.classes
    classes = named or (type(effect.what),)
    for cls in classes:
        if not compiled.may_issue(cls):
            raise ReactionError(f"Withdraw names {cls.__name__}, which this saga never issues.")
    progress = change.instance.progress
    if not (issued or progress.unsent or progress.lanes):
        return []
    kinds = {stored_name(cls) for cls in with_subclasses(classes)}
    return [
        outgoing
        for outgoing in chain(all_unsent(change), issued)
        if outgoing.position >= progress.run_start
        if object in classes or kind_of(change, outgoing) in kinds
        if named or command_of(change, outgoing) == effect.what
    ]


def withdraw(change: Change, commands: Iterable[Outgoing], issued_at: int) -> None:
    """Drop these commands, but only mark one that is first in its lane, as a worker may have it.

    Those of journal position `issued_at` are not stored yet, so even a first one is dropped.
    """
    by_lane: dict[str, dict[tuple[int, int], Outgoing]] = {}
    for outgoing in commands:
        by_lane.setdefault(outgoing.effect.lane, {})[outgoing.position, outgoing.number] = outgoing
    dropped: list[Outgoing] = []
    for name, named in by_lane.items():
        lane = lane_in(change, name)
        head = first_unsent(change, name, lane)
        first = named.pop((head.position, head.number), None)
        dropped += named.values()
        update_lane(change, name, unsent=lane.unsent - len(named), dropped=(*lane.dropped, *named))
        if first and first.position == issued_at:
            dropped.append(first)
            pop_command(change, name)
        elif first:
            update_lane(change, name, withdrawn=True, retry_at=None)
    record_withdrawn(change, sorted(dropped, key=lambda it: (it.position, it.number)))


def record_withdrawn(change: Change, commands: Sequence[Outgoing], uncertain: bool = False) -> None:
    if commands:
        append(change, Withdrawn(change.now, [it.effect for it in commands], uncertain))
        record_departures(change, commands, "withdrawn", uncertain)
    for outgoing in commands:
        observe(change, "withdrawn", kind_of(change, outgoing), outgoing.cause)
