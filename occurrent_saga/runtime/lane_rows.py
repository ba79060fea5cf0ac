"""A row for each named lane that has unsent commands, so that a worker can claim that lane alone.

Such a row holds only its place in a queue and its claim. All else is in its instance's row, and the
two change in one commit.
"""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from ..engine.messages import RESERVED_PREFIX
from ..engine.registry import SagaVersions
from ..model.events import Key
from ..stores.values import LANE, Batch, Row
from .cache import Loaded
from .rows import Ownership, bare_row, edition_needed, place_after

_PREFIX = f"{RESERVED_PREFIX}lane "


def lane_key(key: Key, lane: str) -> Key:
    return key[0], f"{_PREFIX}{len(lane)} {lane}{key[1]}"


def instance_and_lane(key: Key) -> tuple[Key, str]:
    """The reverse. An instance's own row stands for its default lane."""
    if not key[1].startswith(_PREFIX):
        return key, ""
    size, _, rest = key[1].removeprefix(_PREFIX).partition(" ")
    return (key[0], rest[int(size) :]), rest[: int(size)]


def changed_lanes(loaded: Loaded) -> Iterator[str]:
    """Those whose rows must be written."""
    before, after = loaded.stored, loaded.instance
    is_same = (
        before.needs == after.needs
        and before.progress.troubles == after.progress.troubles
        and before.progress.barriers == after.progress.barriers
    )
    old, new = before.progress.lanes, after.progress.lanes
    yield from (name for name in new if not (is_same and new[name] is old.get(name)))
    yield from (name for name in old if name not in new)


def write_lane(
    batch: Batch,
    key: Key,
    saga: SagaVersions,
    loaded: Loaded,
    old: Row | None,
    claims: Mapping[Key, Ownership],
    turn: int,
) -> Row | None:
    """Add a lane's row to a batch. `claims` has the `owner` and `repeatable` of a worker's own."""
    instance = loaded.instance
    name = instance_and_lane(key)[1]
    row = replace(old, revision=old.revision + 1) if old else bare_row(key, turn, LANE)
    if (lane := instance.progress.lanes.get(name)) is None:
        batch.removed += [row] if old else []
        return None
    if not instance.progress.is_open(name, lane):
        ready = None
    elif (ready := lane.retry_at) is None:
        has_worked = key in claims and lane is not loaded.stored.progress.lanes.get(name)
        ready = place_after(old, has_worked, turn)
    needs = edition_needed(saga, instance)
    delayed = lane.retry_at is not None
    row = replace(row, ready=ready, queue=lane.queue, delayed=delayed, needs=needs)
    if key in claims:
        owner, repeatable = claims[key]
        batch.worked.append(row := replace(row, owner=owner, repeatable=repeatable))
    else:
        (batch.changed if old else batch.created).append(row := replace(row, owner=None))
    return row
