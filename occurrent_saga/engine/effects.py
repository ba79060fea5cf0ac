"""A transition's effects: as they are stored, and what they do to its timers and lanes."""

from msgspec import Raw
from msgspec.structs import replace

from ..model.effects import (
    CancelTimeout,
    Issue,
    Publish,
    Spawn,
    StartTimeout,
    StartTimeoutAt,
    Transition,
    Withdraw,
)
from ..model.errors import ReactionError
from ..model.events import Key
from ..model.ids import digest
from ..model.inputs import Metadata, checked_event
from ..model.moments import to_moment
from ..model.storage import stored_name
from .change import Change
from .children import stored_spawn
from .instance import EMPTY, Progress, Timer
from .journal import (
    UNREAD,
    Applied,
    Outgoing,
    StoredEffect,
    stored_cancel,
    stored_issue,
    stored_key,
    stored_timer,
    stored_withdraw,
    timer_id,
)
from .lanes import to_withdraw, with_commands
from .messages import FROM_A_SAGA, Message, encode
from .registry import CompiledSaga
from .subscriptions import stored_subscription

MOST_TIMERS = 10_000
_FEW_TIMERS = 100
_TIMERS = (StartTimeout, StartTimeoutAt)


def take_on(
    change: Change,
    compiled: CompiledSaga,
    transition: Transition,
    cause: Message,
    fired: str | None,
    kind: type[Applied],
    published: list[Message],
    withdrawn: list[Outgoing],
) -> tuple[tuple[StoredEffect, ...], tuple[Outgoing, ...], Progress, tuple[str, ...] | None, bool]:
    """Gives the stored effects, the commands among them, the progress and the unsent types.

    The last value says whether any effect is about a subscription or a child. It also adds to
    `published` and `withdrawn`.
    """
    instance = change.instance
    progress = instance.progress
    unknown = instance.unknown_fields
    position = instance.version + 1
    timers = dict(progress.timers) if progress.timers else {}
    if fired:
        del timers[fired]
    types = instance.requirements.commands if progress.unsent or progress.lanes else ()
    has_lanes = has_links = must_sort = False
    spawned = 0
    effects: list[StoredEffect] = []
    commands: list[Outgoing] = []
    for effect in transition.effects:
        if isinstance(effect, Issue):
            command = effect.command
            body, checked = compiled.serializer.write(command, learn=True, copy=False)
            kept = command
            if unknown or checked is not command:
                kept = UNREAD
                body = compiled.serializer.restored(command, unknown) if unknown else body
                command = command if checked is None else checked
            name = stored_name(type(command))
            call = compiled.kind_of(command) if compiled.saga.own_handlers else name
            if types is not None and name not in types:
                types += (name,)
            stored = stored_issue(effect, body)
            if stored.lane:
                has_lanes = True
            commands.append(Outgoing(position, len(commands), stored, cause.metadata, kept, call))
        elif isinstance(effect, CancelTimeout):
            stored = stored_cancel(effect.name)
            if effect.key is None:
                timers.pop(stored.cancel, None)
            else:
                stored = replace(stored, key=stored_key(effect.key))
                timers.pop(timer_id(stored.cancel, stored.key), None)
        elif isinstance(effect, _TIMERS):
            stored = stored_timer(effect, change.now)
            event = cause.event
            timer = Timer(stored.due, event.source, event.id, event.correlation, event.headers)
            if stored.key is None:
                timers[stored.arm] = timer
            else:
                keyed = replace(timer, name=stored.arm, key=stored.key)
                timers[timer_id(stored.arm, stored.key)] = keyed
            if stored.key is not None or progress.timer_names:
                must_sort = True
        elif isinstance(effect, Publish):
            published.append(_published(change, effect, cause.metadata, len(published)))
            stored = StoredEffect(publish=Raw(published[-1].event.body))
        elif isinstance(effect, Withdraw):
            stored = stored_withdraw(effect, compiled.serializer)
            withdrawn += to_withdraw(change, compiled, effect, commands)
        elif isinstance(effect, Spawn):
            stored = stored_spawn(change, effect, cause.metadata, spawned)
            spawned += 1
            has_links = True
        else:
            stored = stored_subscription(compiled.saga, effect)
            has_links = True
        effects.append(stored)
    ends = progress.ended or compiled.saga.is_terminal(transition.state)
    added = 0 if has_lanes else len(commands)
    is_first = added and not progress.unsent
    progress = replace(
        progress,
        received=progress.received + (kind is Applied and not fired),
        ended=ends,
        timers=timers if timers and not ends else EMPTY,
        unsent=progress.unsent + added,
        outbox=position if is_first else progress.outbox,
        call=commands[0].kind if is_first else progress.call,
    )
    # Among many timers, a name that is no longer used stays listed, as finding that out is slow.
    if must_sort or (progress.timer_names and (len(timers) <= _FEW_TIMERS or kind is not Applied)):
        progress = _with_sorted_timers(progress)
    if has_lanes:
        progress = with_commands(progress, commands, withdrawn)
    return tuple(effects), tuple(commands), progress, types, has_links


def _with_sorted_timers(progress: Progress) -> Progress:
    if len(progress.timers) > MOST_TIMERS:
        raise ReactionError(
            f"The instance would have more than {MOST_TIMERS:,} armed timers. Spawn children."
        )
    timers = dict(sorted(progress.timers.items(), key=lambda item: item[1].due))
    names = tuple(sorted({timer.name or id for id, timer in timers.items()}))
    return replace(progress, timers=timers or EMPTY, timer_names=names)


def published_id(instance: Key, cause: Key, number: int) -> str:
    """It follows from the event's cause, so it is the same however often that is decided."""
    return digest(*instance, *cause, "publish", number)


def _published(change: Change, effect: Publish, cause: Metadata, number: int) -> Message:
    id = published_id((change.saga.name, change.instance.id), (cause.source, cause.id), number)
    usual = Metadata("", FROM_A_SAGA, None, cause.headers, cause.correlation_id, cause.id)
    message = encode(change.saga.events, effect.event, id, to_moment(change.now), usual)
    if unknown := change.instance.unknown_fields:
        body = change.saga.events.restored(checked_event(effect.event), unknown)
        return replace(message, event=replace(message.event, body=body))
    return message
