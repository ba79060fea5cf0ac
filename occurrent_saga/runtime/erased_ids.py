"""Giving new idempotency keys to a transaction that is begun again under an erased id.

A transaction's keys derive from its id, and its receivers still know those of the erased run. So an
erasure leaves a row that has a digest of the id, and the number of that erasure as its `version`.
Other sagas need none, as their keys derive from the ids of events, which are never taken twice.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from ..engine.correlation import Route
from ..engine.inputs import AddressedArrived
from ..engine.messages import RESERVED_PREFIX, Message, metadata_of
from ..model.events import Key
from ..model.ids import digest
from ..model.inputs import Begun, BegunAgain
from ..stores.values import ERASED_ID
from .rows import bare_row
from .unit_of_work import UnitOfWork

_ENDED = '{"ended":true}'
"""The `progress` of such a row. It says "ended" so that no runner caches the row."""


def _row_key(instance: Key) -> Key:
    return instance[0], f"{RESERVED_PREFIX}erased {digest(*instance)}"


def note_erased(unit: UnitOfWork, instances: Iterable[Key], erasure: int) -> None:
    """Add to a commit a row for each of these transactions, which says that its id was erased."""
    keys = list(map(_row_key, instances))
    stored = {row.key: row for row in unit.store.load(keys)}
    for key in keys:
        row = replace(bare_row(key, unit.now, ERASED_ID), version=erasure, progress=_ENDED)
        if old := stored.get(key):
            unit.batch.changed.append(replace(row, born=old.born, revision=old.revision + 1))
        else:
            unit.batch.created.append(row)


def load_named(unit: UnitOfWork, instances: list[Key]) -> None:
    """Load transactions whose ids the user chose, and in the same request any note of erasure."""
    unit.load([*instances, *map(_row_key, instances)], fresh=True)


def start_of(unit: UnitOfWork, instance: Key, begun: Message) -> Message:
    """`begun`, or a `BegunAgain` in its place if the id was erased. Call `load_named` first."""
    erasure = unit.instance(_row_key(instance)).version
    if not erasure:
        return begun
    serializer = unit.sagas[instance[0]].latest.serializer
    body, value = serializer.write(BegunAgain(instance[1], begun.value.entity, erasure))
    # The ids of its replies, timers and operators' signals all derive from this one.
    id = digest(*instance, erasure)
    event = replace(begun.event, id=id, body=body, correlation=begun.metadata.correlation_id)
    return replace(begun, value=value, event=event, metadata=metadata_of(event))


def renew_children(unit: UnitOfWork, routes: Iterable[Route]) -> None:
    """Apply `start_of` to each route that spawns a transaction under an id that the user chose."""
    spawns = [
        (route, input, input.start)
        for route in routes
        if isinstance(input := route.input, AddressedArrived)
        if input.start and input.message.value.id and isinstance(input.start.value, Begun)
    ]
    load_named(unit, [route.key for route, _, _ in spawns])
    for route, input, start in spawns:
        route.input = replace(input, start=start_of(unit, route.key, start))
