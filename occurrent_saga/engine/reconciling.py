"""The rules for a call whose outcome is not known. Only evidence settles it."""

from attrs import evolve

from ..model.handlers import Handler
from ..model.inputs import NO_METADATA, FailedNoEffect, Resolved, Succeeded, Unresolved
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


def reconciling_call(change: Change) -> Call | None:
    """The call that asks the saga's reconciler about its uncertainty, if it has both."""
    instance = change.instance
    compiled = compiled_for(change.saga, instance)
    supervision = compiled.saga.supervision
    if not (supervision and (ask := supervision.reconciler) and instance.text):
        return None
    attention = supervision.attention(state_of(change, compiled))
    change.instance = instance.without_state()  # The reconciler is given part of it.
    if attention is None:
        return None
    since = to_moment(instance.progress.uncertain_since)
    return Call(
        key=(change.saga.name, instance.id),
        compiled=compiled,
        handler=Handler(lambda uncertainty, _: ask(uncertainty)),
        command=evolve(attention.uncertainty, version=instance.version, since=since),
        outgoing=_NO_COMMAND,
        attempt=1,
        kind=reconciler_of(change.saga.name),
        reconciles=True,
    )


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
            return on_resolve(change, ResolveRequest("reconciler", outcome.decision, "reconcile"))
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
    if not instance.progress.attention or instance.progress.troubles or instance.progress.waiting:
        raise refuse("It has no call of unknown outcome to decide.")
    message = operator_signal(change, Resolved(decision))
    detail = f"{type(decision).__name__} for step {instance.step!r} at version {instance.version}"
    audit(change, request.actor, request.action, detail)
    receive(change, message)
