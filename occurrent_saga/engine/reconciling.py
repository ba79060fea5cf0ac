"""The rules for a call whose outcome is not known. Only evidence settles it."""

from attrs import evolve

from ..model.handlers import Handler
from ..model.inputs import NO_METADATA, Direction, FailedNoEffect, Resolved, Succeeded, Unresolved
from ..model.moments import LATEST, MICROSECOND, to_moment
from .change import Change, Refusal, Stop, append, observe, refuse, update
from .events import receive
from .faults import Fault, printable
from .inputs import Call, CallEnded, Ending, ResolveRequest
from .journal import Failed, Outgoing, StoredEffect
from .reading import compiled_for, state_of
from .signals import audit, operator_signal
from .transitions import plan_reconciling

_NO_COMMAND = Outgoing(0, 0, StoredEffect(), NO_METADATA)
_NOT_ASKED = (Ending.NOT_STARTED, Ending.POSTPONED, Ending.INTERRUPTED)


def reconciler_of(saga: str) -> str:
    """The kind of the calls that ask a saga's reconciler."""
    return f"{saga} reconciler"


def reconciling_calls(change: Change) -> list[Call]:
    """The calls that ask the saga's reconciler, if it has one, about each of its uncertainties."""
    instance = change.instance
    compiled = compiled_for(change.saga, instance)
    supervision = compiled.saga.supervision
    if not (supervision and (ask := supervision.reconciler) and instance.text):
        return []
    attention = supervision.attention(state_of(change, compiled))
    change.instance = change.instance.without_state()  # The reconciler is given part of it.
    since = to_moment(instance.progress.uncertain_since)
    return [
        Call(
            key=(change.saga.name, instance.id),
            compiled=compiled,
            handler=Handler(lambda uncertainty, _: ask(uncertainty)),
            command=evolve(uncertainty, version=instance.version, since=since),
            outgoing=_NO_COMMAND,
            attempt=1,
            kind=reconciler_of(change.saga.name),
            reconciles=True,
        )
        for uncertainty in (attention.uncertainties if attention else ())
    ]


def on_reconciled(change: Change, outcome: CallEnded) -> None:
    """Take in the answer to a question that the runner asked by itself."""
    progress = change.instance.progress
    if outcome.call.command.version != change.instance.version or outcome.ending in _NOT_ASKED:
        return
    under_way_at = max(progress.under_way_at, outcome.under_way_at)
    update(change, reconciled=progress.reconciled + 1, under_way_at=under_way_at)
    plan_reconciling(change)

    supervision = outcome.call.compiled.saga.supervision
    assert supervision
    settled_at = max(progress.uncertain_since, under_way_at) + supervision.settle // MICROSECOND
    fault = outcome.fault
    if isinstance(outcome.decision, FailedNoEffect) and outcome.started < settled_at:
        update(change, reconcile_at=min(settled_at, LATEST))  # The call may yet arrive.
    elif isinstance(outcome.decision, Succeeded | FailedNoEffect):
        try:
            item = outcome.call.command.item
            return on_resolve(
                change, ResolveRequest("reconciler", outcome.decision, "reconcile", item)
            )
        except Stop as stop:
            if not isinstance(stop.answer, Refusal):
                raise
            fault = Fault("the reconciler", "Refusal", printable(stop.answer.reason), traceback="")
    if fault:
        if progress.reconciled:
            fault = Fault(fault.subject, fault.kind, fault.error, traceback="")
        append(change, Failed(change.now, fault))
        observe(change, "failed", fault.subject, error=fault.kind)


def on_resolve(change: Change, request: ResolveRequest) -> None:
    instance = change.instance
    decision = request.decision
    if isinstance(decision, Unresolved):
        raise refuse("The decision is Unresolved, so it stays as it is.")
    if not isinstance(decision, Succeeded | FailedNoEffect):
        raise refuse(f"{decision!r} is not Succeeded(...) or FailedNoEffect().")
    progress = instance.progress
    nothing = "It has no call of unknown outcome to decide."
    # One item can be in doubt while others are still being called.
    may_be_in_doubt = progress.attention or (request.item is not None and not progress.ended)
    if not may_be_in_doubt or progress.troubles or progress.waiting:
        raise refuse(nothing)
    pointless = None if progress.attention else nothing
    message = operator_signal(change, Resolved(decision, request.item), if_pointless=pointless)
    what = f"step {instance.step!r}" + ("" if request.item is None else f" item {request.item}")
    what = f"the undo of {what}" if _is_about_an_undo(change) else what
    detail = f"{type(decision).__name__} for {what} at version {instance.version}"
    if isinstance(decision, FailedNoEffect) and decision.call_again:
        detail += ", with call_again=True"
    audit(change, request.actor, request.action, detail)
    receive(change, message)


def _is_about_an_undo(change: Change) -> bool:
    compiled = compiled_for(change.saga, change.instance)
    supervision = compiled.saga.supervision
    attention = supervision.attention(state_of(change, compiled)) if supervision else None
    return attention is not None and attention.uncertainties[0].direction is Direction.UNDO
