"""What a parent and its children tell each other when one of them spawns, ends or is cancelled.

A parent only counts its live children. Their names are in its journal, where it looks them up if it
has to cancel them.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from msgspec import Raw
from msgspec.structs import replace
from returns.result import Failure, Result, Success

from ..model.effects import Spawn
from ..model.errors import ReactionError
from ..model.events import Event
from ..model.ids import digest
from ..model.inputs import ChildEnded, Metadata
from ..model.text import to_json
from .change import Change
from .child_values import ChildValues
from .instance import Progress
from .journal import Applied, StoredEffect, StoredSpawn
from .messages import Addressed, Message, Parent, addressed, checked_id, metadata_of
from .reading import entries, with_events
from .registry import CompiledSaga

MOST_CHILDREN = 10_000
"""How many live children an instance may have, and how many one input may spawn."""
DEEPEST = 100
FROM_A_CHILD = "child"
"""The source of a `ChildEnded`, whose id is that of its `Spawn`."""
CANCELLED: Result[Any, Any] = Failure("cancelled")


def stored_spawn(change: Change, effect: Spawn, cause: Metadata, number: int) -> StoredEffect:
    """The spawn's id derives from its cause, so it is the same each time that is decided."""
    if number >= MOST_CHILDREN:
        raise _too_many()
    values = change.saga.latest.child_values
    start = values.write(effect.saga, effect.start, change.instance.unknown_fields)
    spawn = StoredSpawn(
        saga=checked_id(effect.saga, "A child's saga"),
        start=Raw(to_json(start)),
        spawn=digest(change.saga.name, change.instance.id, cause.source, cause.id, "spawn", number),
        id=effect.id and checked_id(effect.id, "A child's id"),
        detached=effect.detached,
    )
    return StoredEffect(spawn=spawn)


def _too_many() -> ReactionError:
    return ReactionError(
        f"The instance would have more than {MOST_CHILDREN:,} live children. Spawn further ones as "
        "these end, or let each child handle a group of items."
    )


def with_spawns(
    change: Change, progress: Progress, spawns: Sequence[StoredSpawn], cause: Metadata
) -> tuple[Progress, list[Message]]:
    """An input that ends an instance spawns only detached children."""
    if progress.ended:
        spawns = [replace(spawn, detached=True) for spawn in spawns]
    added = sum(not spawn.detached for spawn in spawns)
    if progress.children + added > MOST_CHILDREN:
        raise _too_many()
    if added and progress.parent and progress.parent.depth >= DEEPEST:
        raise ReactionError(
            f"Children may be nested {DEEPEST} deep, and this instance is. If each is meant to go "
            "on from its parent, spawn it with detached=True."
        )
    if added:
        first = progress.spawned if progress.children else change.instance.version + 1
        progress = replace(progress, children=progress.children + added, spawned=first)
    return progress, [_to_child(change, "spawn", spawn, cause) for spawn in spawns]


def _to_child(change: Change, kind: Any, spawn: StoredSpawn, cause: Metadata) -> Message:
    progress = change.instance.progress
    depth = 0 if spawn.detached else 1 + (progress.parent.depth if progress.parent else 0)
    parent = Parent(change.saga.name, change.instance.id, progress.run, spawn.spawn, depth)
    # A child that is cancelled is found in the same way as when it was started.
    start = spawn.start if kind == "spawn" or spawn.id is None else Raw(b"null")
    return addressed(Addressed(kind, parent, spawn.saga, spawn.id, start), cause, change.now)


def cancels(change: Change, but: str = "") -> Iterator[Message]:
    """A cancel for each live child that is not detached, except the child of the spawn `but`."""
    progress = change.instance.progress
    if not progress.children:
        return
    live: dict[str, tuple[StoredSpawn, Event]] = {}
    for stored in entries(change, progress.spawned, change.instance.version):
        if stored.event and stored.event.source == FROM_A_CHILD and not stored.logged:
            live.pop(stored.event.id, None)
        if stored.event and isinstance(stored.entry, Applied):
            spawns = (it.spawn for it in stored.entry.effects if it.spawn and not it.spawn.detached)
            live |= {spawn.spawn: (spawn, stored.event) for spawn in spawns}
    live.pop(but, None)
    for spawn, event in live.values():
        yield _to_child(change, "cancel", spawn, metadata_of(event))


def result_of(change: Change, compiled: CompiledSaga, state: Any) -> Result[Any, Any]:
    """The result of an instance that has just reached a terminal state. An error here parks it."""
    if change.instance.progress.cancelled:
        return CANCELLED
    if result := compiled.saga.result:
        return with_events(change, compiled, state, partial(result, state))
    return Success(None)


def at_the_end(
    change: Change, progress: Progress, result: Result[Any, Any], cause: Metadata
) -> tuple[Progress, list[Message]]:
    """Cancel its children, and tell its parent."""
    messages = list(cancels(change, but=cause.id))
    if progress.parent:
        ended = ChildEnded(change.saga.name, change.instance.id, result)
        ending = change.saga.latest.child_values.ending(ended, change.instance.unknown_fields)
        report = Addressed("ended", progress.parent, ended.saga, ended.saga_id, ending)
        messages.append(addressed(report, cause, change.now))
    return replace(progress, children=0, spawned=0, reported=bool(progress.parent)), messages


def could_not_start(values: ChildValues, spawn: Message, id: str, why: str, now: int) -> Message:
    """The answer to a spawn. `id` is empty if the child has none."""
    asked: Addressed = spawn.value
    ended = ChildEnded(asked.saga, id, Failure(f"It could not start: {why}"))
    value = Addressed("refused", asked.parent, asked.saga, id, values.ending(ended))
    return addressed(value, spawn.metadata, now)
