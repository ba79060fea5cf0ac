"""What is wrong with an instance, and when it last made progress.

Both are columns of its row, so that a store can find, count and sort rows by them. Both are NULL
for an instance that is going on as usual.
"""

import re

from ..engine.faults import Fault
from ..engine.instance import InstanceState, Lane, side_of
from ..stores.values import PARKED, RETRYING, UNKNOWN, Row, trouble_text

_WORD_WITH_DIGIT = re.compile(r"[\w-]*\d[\w-]*")
_LONGEST_PART = 120
_NEGLIGIBLE = 60 * 10**6
"""Microseconds. Progress that follows the last journal entry by less is not worth storing."""


def trouble_columns(
    old: Row | None, before: InstanceState, after: InstanceState, changed: int, now: int
) -> tuple[str | None, int | None]:
    """The `trouble` and `progressed` of the row for `after`. `old` is the row for `before`.

    `progressed` is None where it would say no more than the row's `changed` does.
    """
    progress = after.progress
    trouble = None
    if (
        progress.attempts
        or progress.troubles
        or progress.lanes
        or progress.attention
        or progress.doubt
    ):
        trouble = _trouble_of(after)
    elif not old or (old.progressed is None and old.changed == changed > now - _NEGLIGIBLE):
        return None, None  # It is new, or has only just changed.
    moment = _last_progress(old, before, after, now) if old else now
    return trouble, moment if trouble or not 0 <= moment - changed < _NEGLIGIBLE else None


def _trouble_of(instance: InstanceState) -> str | None:
    """A text that instances with like errors have in common. None if nothing is wrong."""
    progress = instance.progress
    if doubt := progress.attention or progress.doubt:
        return _text(UNKNOWN, instance.step, "", doubt, instance.id)
    lanes = instance.lanes
    for name, lane in lanes.items():
        if lane.calling and (fault := progress.troubles.get(side_of(name))):
            return _of_fault(UNKNOWN, fault, instance)
    if progress.troubles:
        return _of_fault(PARKED, next(iter(progress.troubles.values())), instance)
    for lane in lanes.values():
        if lane.attempts:
            fault = lane.failure
            kind, error = (fault.kind, fault.error) if fault else ("", "")
            return _text(RETRYING, lane.call, kind, error, instance.id)
    return None


def _of_fault(kind: str, fault: Fault, instance: InstanceState) -> str:
    return _text(kind, fault.subject, fault.kind, fault.error, instance.id)


def _text(kind: str, subject: str, error_class: str, error: str, id: str) -> str:
    """Ids, amounts and times are left out of the error, as they differ among instances."""
    line = error[: 8 * _LONGEST_PART].partition("\n")[0]
    line = _WORD_WITH_DIGIT.sub("#", re.sub(rf"(?<!\w){re.escape(id)}(?!\w)", "#", line))
    return trouble_text(kind, *(part[:_LONGEST_PART] for part in (subject, error_class, line)))


def _last_progress(old: Row, before: InstanceState, after: InstanceState, now: int) -> int:
    """When the instance last applied an input or sent a command.

    Neither counts while a call is in doubt, or the same command stays stuck. Failed attempts,
    inputs that wait or are turned down, and audit entries never count.
    """
    was, progress = before.progress, after.progress
    has_moved = (
        progress.received != was.received
        or progress.unsent < was.unsent
        or progress.ended != was.ended
        or progress.timers != was.timers
        or (progress.lanes is not was.lanes and after.unsent < before.unsent)
    )
    is_held_up = (
        progress.attention
        or progress.doubt
        or ((old.trouble or old.delayed) and _stuck_commands(before) & _stuck_commands(after))
    )
    if has_moved and not is_held_up:
        return now
    return old.changed if old.progressed is None else old.progressed


def _stuck_commands(instance: InstanceState) -> set[tuple[str, int, int]]:
    def is_stuck(name: str, lane: Lane) -> bool:
        is_parked = side_of(name) in instance.progress.troubles
        return is_parked or lane.attempts > 0 or lane.retry_at is not None

    lanes = instance.lanes.items()
    return {(name, lane.outbox, lane.sent) for name, lane in lanes if is_stuck(name, lane)}
