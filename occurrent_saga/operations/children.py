"""Finding the children that an instance has spawned, without reading the whole store."""

from collections.abc import Iterator
from itertools import islice

from msgspec import json

from ..engine.children import FROM_A_CHILD
from ..engine.instance import read_progress
from ..engine.journal import Applied, StoredEntry, StoredSpawn
from ..model.events import Key
from ..runtime.rows import scan
from ..stores.interface import Store
from ..stores.values import ACTIVE, PARKED, Query, Row
from .editions import descriptions
from .paging import journal_of

_ENTRIES = 1000
_LIVE_ROWS = 2000


def children_of(store: Store, parent: Row, limit: int) -> list[Key]:
    """Up to `limit` children: first those that have not reported their end, then the latest.

    One whose id follows from its start event is missed while it lives, if its saga has thousands
    of live instances. One that could not start is given under the id that it was to have.
    """
    spawns: dict[str, StoredSpawn] = {}
    ended: dict[str, Key] = {}
    for stored in _entries(store, parent):
        if stored.event and stored.event.source == FROM_A_CHILD and not stored.logged:
            child = json.decode(stored.event.body)["$value"]
            ended[stored.event.id] = child["saga"], child["saga_id"]
        if isinstance(stored.entry, Applied):
            spawns |= {it.spawn.spawn: it.spawn for it in stored.entry.effects if it.spawn}
    unheard = [spawn for id, spawn in spawns.items() if id not in ended][:limit]
    keys = [(spawn.saga, spawn.id) for spawn in unheard if spawn.id]
    for saga in dict.fromkeys(spawn.saga for spawn in unheard if not spawn.id):
        unnamed = [spawn.spawn for spawn in unheard if spawn.saga == saga and not spawn.id]
        keys += ((saga, id) for id in _ids(store, saga, unnamed))
    keys += (key for key in reversed(ended.values()) if key[1])
    return list(dict.fromkeys(keys))[:limit]


def _entries(store: Store, row: Row) -> Iterator[StoredEntry]:
    """The entries that follow the first live child's spawn, and the journal's last entries."""
    latest = row.version - _ENTRIES + 1
    if 0 < (first := read_progress(row.progress).spawned) < latest:
        yield from journal_of(store, row, first, min(first + _ENTRIES, latest - 1))
    yield from journal_of(store, row, latest)


def _ids(store: Store, saga: str, spawns: list[str]) -> Iterator[str]:
    """The ids of the children of these spawns, which did not give them one."""
    if prefixes := {it["id_prefix"] for it in descriptions(store, saga) if "id_prefix" in it}:
        derived = [(saga, f"{prefix}-{spawn}") for prefix in prefixes for spawn in spawns]
        rows = iter(sorted(store.load(derived)))
    else:
        rows = islice(scan(store, Query(statuses=(PARKED, ACTIVE), saga=saga)), _LIVE_ROWS)
    for row in rows:
        if (parent := read_progress(row.progress).parent) and parent.spawn in spawns:
            yield row.id
