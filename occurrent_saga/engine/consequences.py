"""Which requests an instance allows an operator, and what each would do to this very instance.

It needs only the saga's outline. Given the saga too, it tries a cancel out, and so can name the
calls that would follow.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from msgspec import json

from ..model.errors import UnreadableError
from ..model.features import Action
from ..model.moments import to_moment
from ..model.outline import Outline
from ..model.text import counted, listed, timer_words, what_follows
from .cancelling import answers_late, why_not_cancel, winds_down
from .change import Change, NeedHistory
from .faults import plain_name
from .inputs import CancelRequest
from .instance import EMPTY, InstanceState, lane_of
from .journal import History, Outgoing
from .messages import type_name
from .reading import (
    all_unsent,
    command_of,
    compiled_for,
    first_unsent,
    inbox,
)
from .registry import SagaVersions
from .requests import side_to_skip, why_not_skip
from .step import query
from .trials import calls_to_come, try_out

UNRECORDED_DECISIONS = (
    Action("succeeded", "It took effect", "Counts the call as done."),
    Action("no-effect", "It had no effect", "Counts the call as never made."),
)
"""For an instance that was parked in a store of format 1, which records no decisions."""
_MOST_NAMED = 1000


def allowed_actions(
    outline: Outline,
    instance: InstanceState,
    now: int,
    history: History = EMPTY,
    saga: SagaVersions | None = None,
) -> list[Action] | NeedHistory:
    """What an operator can ask now, the likeliest first. Only `saga` holds any user's code."""
    definitions: Any = saga
    return query(definitions, instance, partial(actions_of, outline, now), history)


def actions_of(outline: Outline, now: int, view: Change) -> list[Action]:
    """`allowed_actions`, in the form that `query` takes."""
    instance = view.instance
    progress = instance.progress
    actions: list[Action] = []
    if progress.troubles:
        actions += _for_trouble(outline, view)
    elif progress.attention:
        actions += progress.actions or UNRECORDED_DECISIONS
    elif instance.retry_at is not None:
        delayed = (name for name, lane in instance.lanes.items() if lane.retry_at is not None)
        names = listed(_name_of(view, _first_command(view, name)) for name in delayed)
        actions.append(Action("retry", "Retry now", f"Calls {names} without waiting any longer."))
    if not why_not_cancel(instance) and (consequence := _cancel(outline, now, view)):
        actions.append(Action("cancel", "Cancel it", consequence))
    return actions


def _for_trouble(outline: Outline, view: Change) -> Iterator[Action]:
    instance = view.instance
    progress = instance.progress
    side = side_to_skip(progress)
    subject = progress.troubles[side].subject
    is_users = plain_name(subject) == subject and " " not in subject
    kind = "event" if side == "routing" else side.split()[0]
    what = f"{kind} {subject}" if is_users else plain_name(subject)
    retry = "Tries {} again. Fix the cause first."
    entry = 0
    if (name := lane_of(side)) is not None:
        lane = instance.lanes[name]
        what += f" in lane {name!r}" if name else ""
        if lane.withdrawn:
            retry = "Drops {}, which is withdrawn. Check first whether it had its effect."
        elif lane.calling:
            retry = "Sends {} again, though it may have had its effect. Check that first."
        command = _first_command(view, name)
        entry = command.position if command else 0
        loss = "It may have had its effect. " * lane.may_have_happened + "The saga is not told."
    elif side == "timer":
        what = timer_words(subject, [instance.step], "timer ")
        loss = _lost_deadline(instance, subject)
    else:
        if progress.order_in_doubt:
            retry = "Applies {}, as having happened after the start."
        with suppress(UnreadableError):
            entry = next((stored.position for stored in inbox(view, 1)), 0)
        behind = progress.waiting - 1
        loss = f"It keeps the {counted(behind, 'input')} behind that one." if behind > 0 else ""
        if side == "input" and not instance.started:
            loss = f"That is its start, so it stays unstarted. {loss}"
    yield Action("retry", "Retry", retry.format(what), entry)
    if not why_not_skip(outline, instance):
        yield Action("skip", "Skip", f"Drops {what} for good, and goes on. {loss}".strip(), entry)


def _lost_deadline(instance: InstanceState, name: str) -> str:
    timers = instance.progress.timers
    if name not in timers:
        return ""
    whose = f"Step {instance.step}" if instance.step else "It"
    due = f"{to_moment(timers[name].due):%Y-%m-%d %H:%M:%S} UTC"
    loss = f"{whose} loses its deadline of {due}, and what was due then is never done."
    return loss if len(timers) > 1 else f"{loss} With no other timer, it may wait for ever."


def _cancel(outline: Outline, now: int, view: Change) -> str | None:
    """None if a trial shows that the cancel would be refused."""
    instance = view.instance
    is_sagas = winds_down(outline, instance)
    if not is_sagas:
        sentences = list(_what_is_dropped(outline, view))
    elif outline.rigid:
        sentences = ["Undoes what has taken effect."]
        if instance.progress.lanes:
            sentences.append("An item that a worker has just taken may still run, and be undone.")
        elif instance.unsent and not view.saga:
            sentences.append("The queued step is still called if it may have begun.")
    else:
        sentences = ["Sends it CancelRequested, so that it winds itself down."]
    if live := instance.progress.children:
        sentences.append(f"Cancels its {counted(live, 'live child', 'live children')}.")
    may_call = is_sagas or (instance.progress.waiting and answers_late(outline, instance))
    if (may_call or live) and not view.saga:
        sentences.append("The calls that follow are named before you confirm.")
    elif may_call:
        if not (after := try_out(view, CancelRequest("trial"), now)):
            return None
        sentences += _what_is_left(after)
    return " ".join(sentences)


def _what_is_dropped(outline: Outline, view: Change) -> Iterator[str]:
    instance = view.instance
    progress = instance.progress
    waiting = 0 if answers_late(outline, instance) else progress.waiting
    commands = (_name_of(view, outgoing) for outgoing in all_unsent(view))
    inputs = (plain_name(type_name(it.event)) for it in inbox(view, _MOST_NAMED) if it.event)
    timers = (timer_words(name, [instance.step]) for name in progress.timers)
    yield "It has ended already." if progress.ended else "Ends it for good."
    for count, noun, names in (
        (len(progress.timers), "timer", timers),
        (instance.unsent, "unsent command", commands),
        (waiting, "waiting input", inputs),
    ):
        if count:
            named = ""
            with suppress(UnreadableError):
                named = f": {listed(islice(names, _MOST_NAMED), count)}"
            yield f"Drops {counted(count, noun)}{named}."
    if any(lane.may_have_happened for lane in instance.lanes.values()):
        yield "An attempt may have had its effect already."
    elif instance.open_lanes():
        yield "One that a worker has just taken may still leave."


def _what_is_left(after: Change) -> Iterator[str]:
    instance = after.instance
    if instance.progress.troubles:
        waiting = instance.progress.waiting
        inputs = f" Only then does it take the {counted(waiting, 'waiting input')}."
        yield "It stays parked until you retry it." + inputs * (waiting > 0)
    try:
        yield what_follows(calls_to_come(after))
    except UnreadableError as error:
        yield f"This code cannot tell which calls follow: {error}"
    if not (instance.progress.ended or instance.progress.winding_down):
        yield "It does not end yet."


def _first_command(view: Change, lane: str) -> Outgoing | None:
    with suppress(UnreadableError):
        return first_unsent(view, lane, view.instance.lanes[lane])
    return None


def _name_of(view: Change, outgoing: Outgoing | None) -> str:
    if outgoing and view.saga:
        with suppress(UnreadableError):
            return compiled_for(view.saga, view.instance).name_of(command_of(view, outgoing))
    data = json.decode(outgoing.effect.issue) if outgoing else None
    return plain_name(data["$type"]) if isinstance(data, dict) and "$type" in data else "a command"
