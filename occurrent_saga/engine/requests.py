"""The rules for an operator's retry and skip."""

from contextlib import suppress

from ..model.errors import UnreadableError
from ..model.inputs import RetryRequested
from ..model.outline import Outline
from ..model.text import timer_words
from .cancelling import end_without_inputs
from .change import Change, refuse, update, update_lane
from .children import CANCELLED, at_the_end
from .departures import record_dropped
from .early import drop_early
from .events import drop_input, receive
from .faults import plain_name
from .inputs import RetryRequest, SkipRequest
from .instance import EMPTY, InstanceState, Progress, lane_of, side_of
from .lanes import pop_command
from .reading import first_unsent, inbox, origin
from .signals import audit, operator_signal


def on_retry(change: Change, request: RetryRequest) -> None:
    progress = change.instance.progress
    about = _about(change)
    if "routing" in progress.troubles:
        # The caller routes the event anew in the same commit, so its stand-in has no more use.
        end_without_inputs(change)
        update(change, troubles=EMPTY)
        audit(change, request.actor, "retry", about=about)
    elif progress.troubles or change.instance.retry_at is not None:
        _clear_troubles(change, request.only_safe)
        audit(change, request.actor, "retry", about=about)
    elif progress.attention:
        unsafe = "It awaits a decision, as a call must not be repeated blindly. Use resolve."
        message = operator_signal(change, RetryRequested(), if_pointless=unsafe)
        audit(change, request.actor, "retry")
        receive(change, message)
    elif change.instance.needs:
        raise refuse("It waits for the newer release that wrote it. Run that release again.")
    else:
        raise refuse("It is not parked, and has no command to retry.")


def _clear_troubles(change: Change, only_safe: bool) -> None:
    progress = change.instance.progress
    lanes = change.instance.lanes
    in_doubt = {side_of(name): lane.calling for name, lane in lanes.items()}
    in_doubt["input"] = progress.order_in_doubt
    staying = {
        side: fault for side, fault in progress.troubles.items() if only_safe and in_doubt.get(side)
    }
    if staying and staying == progress.troubles:
        raise refuse("What parked it is in doubt. Look into it, and retry it by its id.")
    # An operator's word is about the one command that `allowed_actions` names.
    named = side_to_skip(progress) if progress.troubles else None
    staying |= {
        side: fault
        for side, fault in progress.troubles.items()
        if side != named and lane_of(side) is not None and in_doubt.get(side)
    }
    for name, lane in lanes.items():
        fault = progress.troubles.get(side := side_of(name))
        if fault and side not in staying:
            # With no word from an operator on this very call, a `once` handler must not repeat it.
            was_tried = (lane.attempts > 0 or lane.maybe_sent) and not fault.is_refusal
            maybe_sent = was_tried and (only_safe or side != named)
            update_lane(change, name, attempts=0, calling=False, maybe_sent=maybe_sent)
        if lane.retry_at is not None:
            update_lane(change, name, retry_at=None)
    update(change, troubles=staying or EMPTY)


def side_to_skip(progress: Progress) -> str:
    return min(progress.troubles, key=lambda side: lane_of(side) is None)


def _about(change: Change) -> tuple[int, ...]:
    """The position of the input, or position and number of the command, being acted on."""
    instance = change.instance
    delayed = (side_of(name) for name, lane in instance.lanes.items() if lane.retry_at is not None)
    side = side_to_skip(instance.progress) if instance.progress.troubles else next(delayed, None)
    with suppress(UnreadableError):
        if side and (name := lane_of(side)) is not None:
            command = first_unsent(change, name, instance.lanes[name])
            return command.position, command.number
        if side in ("input", "routing"):
            return tuple(stored.position for stored in inbox(change, 1))
    return ()


def why_not_skip(outline: Outline, instance: InstanceState) -> str | None:
    if instance.progress.troubles:
        if outline.rigid:
            return "It cannot go on without what parked it. Fix the cause, and retry."
        return None
    if instance.progress.attention:
        return "It awaits a decision, which cannot be skipped. Use resolve."
    return "It is not parked."


def on_skip(change: Change, request: SkipRequest) -> None:
    if why := why_not_skip(change.saga.latest.saga.outline, change.instance):
        raise refuse(why)
    progress = change.instance.progress
    side = side_to_skip(progress)
    subject = progress.troubles[side].subject
    about = _about(change)
    what = f"{side} {plain_name(subject)}"
    if (lane := lane_of(side)) is not None:
        record_dropped(change, lane, "skipped", limit=1)
        pop_command(change, lane)
    elif side == "timer":
        timers = {name: timer for name, timer in progress.timers.items() if name != subject}
        update(change, timers=timers or EMPTY)
        what = timer_words(subject, [change.instance.step], "timer ")
    elif first := next(inbox(change, 1), None):
        drop_input(change, first)
        if progress.order_in_doubt and first.event:
            drop_early(change, first.event, first.logged)
    troubles = {other: fault for other, fault in progress.troubles.items() if other != side}
    update(change, troubles=troubles or EMPTY)
    if side == "routing" or (change.saga.per_event and not change.instance.started):
        end_without_inputs(change)
    elif progress.ended or not change.instance.started:
        _give_up_spawn(change)
    audit(change, request.actor, "skip", what, about)


def _give_up_spawn(change: Change) -> None:
    """If what was skipped is the start that a parent gave it, tell that parent."""
    progress = change.instance.progress
    if progress.parent and not progress.reported:
        _, change.replies = at_the_end(change, progress, CANCELLED, origin(change))
        update(change, parent=None)
