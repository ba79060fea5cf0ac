"""The rules for moving an instance to a newer version of its saga."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from attrs import evolve
from msgspec import Raw
from msgspec.structs import replace

from ..model.effects import CancelTimeout, Effect, StartTimeoutAt, Transition
from ..model.errors import SagaError, reraise_if_interrupt
from ..model.ids import digest
from ..model.inputs import Metadata
from ..model.moments import to_moment
from ..model.storage import stored_name
from .change import Change, append, refuse, update_lane
from .departures import record_departures
from .inputs import MigrateRequest, Snapshot
from .instance import Progress
from .journal import Migrated, Outgoing, Requeued, key_of
from .messages import Message, encode
from .reading import all_unsent, command_of, compiled_for, inbox, origin, state_of, with_events
from .registry import CompiledSaga
from .signals import audit
from .transitions import enact, prepare

CALL_UNDER_WAY = "A call of it is under way. Migrate again when that has ended."


def on_migrate(change: Change, request: MigrateRequest) -> None:
    try:
        _migrate(change, request)
    except Exception as error:
        reraise_if_interrupt(error)
        raise refuse(str(error) if isinstance(error, SagaError) else repr(error)) from error


def _migrate(change: Change, request: MigrateRequest) -> None:
    instance = change.instance
    progress = instance.progress
    source = compiled_for(change.saga, instance)
    target = change.saga.versions[request.to_version]
    is_calling = any(lane.calling or lane.watched for lane in instance.open_lanes().values())
    if is_calling or any(not stored.logged for stored in inbox(change)):
        raise refuse(CALL_UNDER_WAY)
    if progress.barriers:
        raise refuse("Commands of its earlier run are unsent. Migrate again when they have left.")
    if lost := sorted(set(instance.requirements.topics) - set(target.saga.outline.topics)):
        raise refuse(f"Version {request.to_version} has no correlate_by for its {lost[0]} keys.")
    queued = list(all_unsent(change))
    first = origin(change)
    # With its first input's id, as an instance's own id may be used again.
    cause = replace(first, source="migration", id=digest(instance.id, request.to_version, first.id))
    before = Snapshot(
        saga_id=instance.id,
        state=state_of(change, source),
        timers={name: to_moment(timer.due) for name, timer in progress.timers.items()},
        commands=tuple(command_of(change, outgoing) for outgoing in queued),
    )
    given = evolve(before, timers=dict(before.timers))
    after = with_events(change, source, before.state, partial(request.fn, given))
    commands = _checked_commands(source, target, before, after)
    effects = list(_timer_effects(progress, target, after))
    detail = f"from version {source.saga.version} to {request.to_version}"
    audit(change, request.actor, "migrate", detail)
    change.instance = change.instance.without_state()
    transition = Transition(after.state, tuple(effects))
    message = _empty_input(change, target, cause)
    enact(change, target, prepare(change, target, transition, message, kind=Migrated))
    _requeue(change, target, queued, commands)
    change.instance = change.instance.without_state()


def _timer_effects(progress: Progress, target: CompiledSaga, after: Snapshot) -> Iterator[Effect]:
    for id, timer in progress.timers.items():
        if id not in after.timers:
            yield CancelTimeout(timer.name or id, key=key_of(timer.key))
    for id, at in after.timers.items():
        armed = progress.timers.get(id)
        name = (armed and armed.name) or id
        if name not in target.saga.outline.timers:
            raise refuse(f"Version {target.version} has no handler for timer {name!r}.")
        if not armed or to_moment(armed.due) != at:
            yield StartTimeoutAt(name, at, key=key_of(armed.key) if armed else None)


def _checked_commands(
    source: CompiledSaga, target: CompiledSaga, before: Snapshot, after: Snapshot
) -> tuple[Any, ...]:
    """The commands to send, if the target version can take the instance on."""
    saga = target.saga
    if not isinstance(after, Snapshot):
        raise refuse(f"The migration returned {type(after).__name__}, not a Snapshot.")
    if (step := saga.step_of(after.state)) not in target.steps:
        raise refuse(f"Version {saga.version} has no step {step!r}. Use rename_step.")
    if len(after.commands) != len(before.commands):
        raise refuse("A migration may change unsent commands, but not add or drop any.")
    if saga.supervision is None:
        return after.commands
    old_outline = source.saga.outline
    return saga.supervision.migrated_commands(
        before.state, after.state, after.commands, old_outline
    )


def _requeue(
    change: Change, target: CompiledSaga, queued: list[Outgoing], commands: tuple[Any, ...]
) -> None:
    """Write the commands in the new version's terms, with the causes and numbers of their keys."""
    record_departures(change, queued, "requeued")
    begun = set()
    for outgoing, command in zip(queued, commands, strict=True):
        kind = target.kind_of(command)
        if target.serves(kind):
            target.handler_for(command)
        body = target.serializer.write(command, learn=True)[0]
        effect = replace(outgoing.effect, issue=Raw(body))
        position = change.instance.version + 1
        append(
            change,
            Requeued(change.now, effects=[effect], number=outgoing.number),
            _empty_input(change, target, outgoing.cause).event,
            commands=[Outgoing(position, outgoing.number, effect, outgoing.cause)],
        )
        if (lane := effect.lane) not in begun:
            begun.add(lane)
            update_lane(change, lane, outbox=position, sent=outgoing.number, call=kind, dropped=())
    types = tuple(dict.fromkeys(stored_name(type(command)) for command in commands))
    needed = replace(change.instance.requirements, commands=types)
    change.instance = replace(change.instance, requirements=needed)


def _empty_input(change: Change, target: CompiledSaga, cause: Metadata) -> Message:
    """An input with no content, which only passes its metadata on."""
    return encode(target.serializer, None, cause.id, to_moment(change.now), cause, logged=False)
