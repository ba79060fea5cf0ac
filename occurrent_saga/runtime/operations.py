"""The engine's rules for an operator's requests. Each changes its instance, or raises `Refusal`."""

from typing import Any

from msgspec.structs import replace

from ..model.errors import SagaError, StoreError
from ..model.ids import digest
from ..model.inputs import (
    NO_METADATA,
    CancelRequested,
    CommandFailed,
    FailedNoEffect,
    Metadata,
    Resolved,
    RetryRequested,
    Signal,
    Succeeded,
)
from ..model.moments import to_moment
from .engine import Process
from .journal import Doc
from .ledger import NOTHING
from .messages import Message, metadata_of, seal
from .working_copy import printable


class Refusal(SagaError):
    """Why a request cannot be granted. Nothing has changed."""


def audit(process: Process, actor: str, action: str, now: int, detail: str = "") -> None:
    process.ledger.audited = True
    record = {"actor": printable(actor), "action": action, "detail": detail}
    process.write(Doc("audit", now, audit=record))
    process.note("audit", now, action)


def retry(process: Process, actor: str, now: int) -> None:
    ledger = process.ledger
    if ledger.troubles or ledger.retry_at is not None:
        if "command" in ledger.troubles:
            ledger.attempts = 0
        ledger.troubles, ledger.retry_at = NOTHING, None
        audit(process, actor, "retry", now)
    elif ledger.attention:
        refusal = "Its last call must not be repeated blindly. Use resolve or reconcile."
        message = _tried(process, RetryRequested(), refusal, now)
        audit(process, actor, "retry", now)
        process.receive(message, now)
    elif process.needs:
        raise Refusal("It waits for the newer release that wrote it. Run that release again.")
    else:
        raise Refusal("It is not parked, and has no command to retry.")


def skip(process: Process, actor: str, now: int) -> None:
    ledger = process.ledger
    if not ledger.troubles:
        raise Refusal(
            "Its last call has an unknown outcome, which cannot be skipped. Use resolve."
            if ledger.attention
            else "It is not parked."
        )
    side = "command" if "command" in ledger.troubles else next(iter(ledger.troubles))
    subject = ledger.troubles[side]["subject"]
    if process.program.latest.saga.outline.rigid:
        raise Refusal("It cannot go on without what parked it. Fix the cause, and retry.")
    if side == "command":
        process.pop_command()
    elif side == "timer":
        ledger.timers = {name: it for name, it in ledger.timers.items() if name != subject}
    elif first := next(process.inbox(), None):
        process.drop_input(first)
    ledger.troubles = {name: it for name, it in ledger.troubles.items() if name != side}
    if side == "routing" or (not process.shape.version and process.program.transient):
        process.end()
    audit(process, actor, "skip", now, f"{side} {subject}")


def cancel(process: Process, actor: str, now: int) -> None:
    ledger = process.ledger
    if ledger.is_done():
        raise Refusal("It has already completed.")
    if (
        process.shape.version
        and not ledger.ended
        and CancelRequested in process.definition().signals
    ):
        message = _tried(process, CancelRequested(), "It is already being wound down.", now)
        unbegun = _unbegun(process)
        audit(process, actor, "cancel", now)
        # It goes ahead of inputs that wait, as one of them may be what it must get past.
        process.apply(process.definition(), message, now)
        ledger.troubles = {side: it for side, it in ledger.troubles.items() if side == "command"}
        if unbegun is not None:
            process.pop_command()
            failure = CommandFailed(unbegun, "cancelled", certain=True)
            process.receive(_tried(process, failure, None, now), now)
        return
    detail = f"dropped {ledger.unsent} unsent commands and {ledger.waiting} waiting inputs"
    if not process.shape.version and "routing" not in ledger.troubles:
        process.shape.version = process.program.latest.saga.version  # To count as completed.
    process.drop_commands()
    process.end()
    ledger.troubles, ledger.attention, ledger.review_at = NOTHING, None, None
    audit(process, actor, "cancel", now, detail)


def _unbegun(process: Process) -> Any:
    """The one unsent command, if it is sure never to have been tried, and the saga can be told."""
    ledger = process.ledger
    if ledger.unsent != 1 or ledger.calling or ledger.attempts or ledger.troubles or ledger.waiting:
        return None
    definition, command = process.definition(), process.command(process.head())
    handler = definition.saga.handler_for(command)
    # Only a call that is marked before it is made is known not to have been.
    return command if handler and handler.once and CommandFailed in definition.signals else None


def resolve(
    process: Process, decision: Succeeded | FailedNoEffect, actor: str, action: str, now: int
) -> None:
    if not process.ledger.attention or process.ledger.troubles or process.ledger.waiting:
        raise Refusal("It has no call of unknown outcome to decide.")
    detail = (
        f"{type(decision).__name__} for step {process.step!r} at version {process.journal.length}"
    )
    message = _tried(process, Resolved(decision), None, now)
    audit(process, actor, action, now, detail)
    process.receive(message, now)


def origin(process: Process) -> Metadata:
    """Of the instance's first input. An operator's input carries on its headers and correlation."""
    first = next((line.event for line in process.journal.lines() if line.event), None)
    return metadata_of(first) if first else NO_METADATA


def _tried(process: Process, signal: Signal, pointless: str | None, now: int) -> Message:
    """An operator's input, once a trial run has shown that the saga makes use of it."""
    usual = replace(origin(process), source="operator", causation_id=None)
    id = digest(*process.key, process.journal.length)
    try:
        definition = process.definition()
        message = seal(definition.serializer, signal, id, to_moment(now), usual, logged=False)
        state = process.state()
        after = definition.saga.handle(state, message.value, message.metadata)
        if pointless and after.state == state and not after.effects:
            raise Refusal(pointless)
    except (StoreError, Refusal):
        raise
    except Exception as error:
        raise Refusal(str(error)) from error
    return message
