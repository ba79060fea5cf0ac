"""What every request of an operator needs: an audit record, and perhaps a signal for the saga."""

from msgspec.structs import replace

from ..model.errors import reraise_if_interrupt
from ..model.ids import digest
from ..model.inputs import Signal
from ..model.moments import to_moment
from .change import Change, append, observe, refuse, update
from .faults import printable
from .journal import Audit
from .messages import Message, encode
from .reading import compiled_for, origin, state_of
from .transitions import decide, prepare


def audit(
    change: Change, actor: str, action: str, detail: str = "", about: tuple[int, ...] = ()
) -> None:
    update(change, audited=True)
    record = {"actor": printable(actor), "action": action, "detail": detail}
    append(change, Audit(change.now, record, about))
    observe(change, "audit", action)


def signal_message(change: Change, signal: Signal) -> Message:
    instance = change.instance
    usual = replace(origin(change), source="operator", causation_id=None)
    # With its first input's id, as an instance's own id may be used again once it is erased.
    id = digest(change.saga.name, instance.id, instance.version, usual.id)
    compiled = change.saga.or_latest(instance.requirements.version)
    return encode(compiled.serializer, signal, id, to_moment(change.now), usual, logged=False)


def operator_signal(change: Change, signal: Signal, *, if_pointless: str | None = None) -> Message:
    """A signal from an operator, once a trial run has shown that the saga can take it.

    The request is refused with `if_pointless` if the saga would do nothing.
    """
    instance = change.instance
    try:
        compiled = compiled_for(change.saga, instance)
        message = signal_message(change, signal)
        trial = Change(
            change.saga, instance.without_state(), change.now, change.history, change.holders
        )
        trial.entries = change.entries
        state = state_of(trial, compiled)
        transition = decide(trial, compiled, message)
        after = prepare(trial, compiled, transition, message).instance
    except Exception as error:
        reraise_if_interrupt(error)
        raise refuse(str(error)) from error
    has_events = compiled.saga.memory is not None
    is_same = transition.state is state or (not has_events and transition.state == state)
    # A state may have been changed in place. A run never is, and an older format spells it anew.
    is_same = is_same and (after.text == instance.text or compiled.saga.supervision is not None)
    if if_pointless and is_same and not transition.effects:
        raise refuse(if_pointless)
    return message
