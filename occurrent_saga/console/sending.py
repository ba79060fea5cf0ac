"""The words for how a command stands."""

from datetime import timedelta
from typing import assert_never

from ..operations.commands import CommandStatus
from ..operations.limits import LimitUse
from .formatting import counted, span, stamp


def standing(command: CommandStatus) -> str:
    words = _words(command)
    must_add = _is_in_doubt(command) and command.status != "failed"
    return f"{words}; an attempt may have had its effect" if must_add else words


def pace(limit: LimitUse) -> str:
    return f"per {span(limit.per)}" if limit.per else "at a time"


def describe_limit(limit: LimitUse) -> str:
    return f"{limit.calls:,} {pace(limit)}, {limit.used:,} used"


def tone_of(command: CommandStatus) -> str:
    if command.status == "parked" or _is_in_doubt(command):
        return "bad"
    return "quiet" if command.status in ("sent", "requeued", None) else "warn"


def _is_in_doubt(command: CommandStatus) -> bool:
    """Whether an attempt may have had its effect, though the status does not suggest one."""
    return command.uncertain and command.status not in ("calling", "retrying", "sent")


def _words(command: CommandStatus) -> str:
    at = f"{stamp(command.at)} UTC" if command.at else ""
    match command.status:
        case "sent":
            assert command.at
            delay = command.at - command.queued
            return f"sent at {at}" + (
                f", {span(delay)} later" if delay >= timedelta(seconds=1) else ""
            )
        case "failed":
            return f"called, outcome unknown at {at}" if command.uncertain else f"refused at {at}"
        case "withdrawn":
            return f"withdrawn at {at}"
        case "skipped":
            return f"skipped by an operator at {at}"
        case "dropped":
            return f"dropped by a cancel at {at}"
        case "requeued":
            return f"queued anew by a migration at {at}"
        case "queued":
            return "queued again" if command.uncertain else "queued, not sent yet"
        case "behind":
            return "queued behind earlier commands"
        case "limited":
            assert command.limit
            limit = command.limit
            return f"queued, held back by the limit of {counted(limit.calls, 'call')} {pace(limit)}"
        case "calling":
            return "with a worker now"
        case "retrying":
            return f"queued, failed {counted(command.attempts, 'time')}, next attempt at {at}"
        case "postponed":
            return f"queued, postponed until {at}"
        case "parked":
            return "parked"
        case "withdrawing":
            return "withdrawn, and gets no further attempt"
        case None:
            return "no longer queued"
    assert_never(command.status)
