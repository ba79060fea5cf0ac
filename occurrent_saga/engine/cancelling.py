"""The rules for a cancel, by an operator or by a parent."""

from typing import Any

from msgspec.structs import replace

from ..model.errors import UnreadableError
from ..model.inputs import CancelRequested, CommandFailed
from ..model.outline import Outline
from ..model.storage import stored_name
from .change import Change, Refusal, Stop, is_on_newer_version, refuse, update
from .children import cancels
from .departures import record_dropped
from .events import observe_applied, receive, resume
from .inputs import CancelRequest
from .instance import EMPTY, InstanceState, lane_of
from .lanes import pop_command
from .reading import command_of, compiled_for, first_unsent
from .signals import audit, operator_signal, signal_message
from .transitions import decide, enact, end, prepare

_WINDING_DOWN = "It is already being wound down."


def why_not_cancel(instance: InstanceState) -> str | None:
    if instance.is_done:
        return "It has already completed."
    return _WINDING_DOWN if instance.progress.winding_down else None


def winds_down(outline: Outline, instance: InstanceState) -> bool:
    """Whether a cancel goes to the saga as `CancelRequested`, and does not end it at once."""
    takes_it = stored_name(CancelRequested) in outline.events
    return takes_it and instance.started and not instance.progress.ended


def on_cancel(change: Change, request: CancelRequest) -> None:
    instance = change.instance
    if why := why_not_cancel(instance):
        raise refuse(why)
    is_live = instance.started and not instance.progress.ended
    if is_live and winds_down(compiled_for(change.saga, instance).saga.outline, instance):
        return _wind_down(change, request.actor)
    progress = instance.progress
    outline = change.saga.or_latest(instance.requirements.version).saga.outline
    keeps_inputs = answers_late(outline, instance)
    dropped = 0 if keeps_inputs else progress.waiting
    detail = f"dropped {instance.unsent} unsent commands and {dropped} waiting inputs"
    for lane in instance.lanes:
        record_dropped(change, lane, "dropped")
    change.instance = change.instance.without_commands().without_state()
    (end if keeps_inputs else end_without_inputs)(change)
    if "routing" not in progress.troubles:
        _count_as_completed(change)
    update(
        change,
        troubles=EMPTY,
        order_in_doubt=False,
        doubt=None,
        attention=None,
        actions=(),
        reconcile_at=None,
    )
    audit(change, request.actor, "cancel", detail)


def _count_as_completed(change: Change) -> None:
    if not change.instance.started:
        needed = replace(change.instance.requirements, version=change.saga.latest.saga.version)
        change.instance = replace(change.instance, requirements=needed)


def cancel_child(change: Change, parent: str) -> None:
    """Unlike an operator's cancel, it cannot be refused, and drops no command or event."""
    instance = change.instance
    actor = f"parent {parent}"
    compiled = change.saga.or_latest(instance.requirements.version)
    if is_on_newer_version(change):
        _queue_cancel(change, actor)
    elif not winds_down(compiled.saga.outline, instance):
        (end if instance.started else end_without_inputs)(change)
        _count_as_completed(change)
        _keep_command_troubles(change)
        audit(change, actor, "cancel")
        resume(change)
    elif not instance.progress.winding_down:
        try:
            _wind_down(change, actor)
        except (Stop, UnreadableError) as error:
            if isinstance(error, Stop) and not isinstance(error.answer, Refusal):
                raise
            _queue_cancel(change, actor)


def _queue_cancel(change: Change, actor: str) -> None:
    """Give the cancel as an ordinary input, which may park or wait for a newer release."""
    _begin_cancelling(change, actor)
    receive(change, signal_message(change, CancelRequested()))


def _begin_cancelling(change: Change, actor: str) -> None:
    change.replies = [*change.replies, *cancels(change)]
    update(change, cancelled=True)
    audit(change, actor, "cancel")


def _keep_command_troubles(change: Change) -> None:
    troubles = change.instance.progress.troubles
    on_command = {side: fault for side, fault in troubles.items() if lane_of(side) is not None}
    update(change, troubles=on_command or EMPTY, order_in_doubt=False)


def _wind_down(change: Change, actor: str) -> None:
    compiled = compiled_for(change.saga, change.instance)
    message = operator_signal(change, CancelRequested(), if_pointless=_WINDING_DOWN)
    withdrawn = _never_called(change)
    _begin_cancelling(change, actor)
    # It goes ahead of inputs that wait, as one of them may be what it must get past.
    enact(change, compiled, prepare(change, compiled, decide(change, compiled, message), message))
    observe_applied(change, "applied", message.name, message)
    _keep_command_troubles(change)
    if withdrawn is not None:
        record_dropped(change, "", "dropped", limit=1)
        pop_command(change, "")
        failure = CommandFailed(withdrawn, "cancelled", certain=True)
        receive(change, operator_signal(change, failure))


def _never_called(change: Change) -> Any:
    """The saga's own unsent command, if it is the only one and is sure never to have been tried."""
    progress = change.instance.progress
    was_tried = progress.calling or progress.attempts or progress.maybe_sent
    compiled = compiled_for(change.saga, change.instance)
    if progress.unsent != 1 or was_tried or progress.troubles or progress.waiting:
        return None
    if not compiled.saga.own_handlers or CommandFailed not in compiled.signals:
        return None
    command = command_of(change, first_unsent(change, "", progress))
    # Only a call whose intent is stored first is known not to have been made.
    return command if compiled.handler_for(command).once else None


def answers_late(outline: Outline, instance: InstanceState) -> bool:
    """Whether the inputs that wait outlast a cancel, as inputs that came after the end."""
    is_live = instance.started and not instance.progress.ended
    return is_live and any(branch.kind == "late" for branch in outline.branches)


def end_without_inputs(change: Change) -> None:
    end(change)
    update(change, waiting=0, inbox=0, order_in_doubt=False)
