"""Removing the rows of keys and subscribers that name an instance which is erased or forgotten."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from operator import attrgetter

from msgspec.structs import replace

from ..engine.instance import read_progress
from ..model.events import Key
from ..model.text import to_json
from ..runtime.repository import Repository
from ..runtime.rows import scan
from ..runtime.unit_of_work import BATCH, UnitOfWork
from ..stores.interface import Store
from ..stores.values import ERASED_ID, KEY, SUBSCRIBER, Query, Row


def keys_naming(store: Store, instances: Sequence[Row]) -> Iterator[Row]:
    """The rows of the keys that these instances hold, or were the last to hold."""
    for saga, group in groupby(sorted(instances, key=attrgetter("saga")), attrgetter("saga")):
        ids = {instance.id for instance in group}
        text = f'"holder":{to_json(*ids).decode()}' if len(ids) == 1 else None
        query = Query(statuses=(KEY, SUBSCRIBER), saga=saga, progress_contains=text)
        yield from (row for row in scan(store, query) if _holder(row)[1] in ids)


def drop_orphaned_keys(repository: Repository, changed_by: int) -> int:
    """Remove the rows, last changed by a time, whose instance is gone. Gives their number.

    Among them are the rows of erased ids.
    """
    query = Query(statuses=(KEY, SUBSCRIBER, ERASED_ID), changed_by=changed_by)
    keys = (row.key for row in scan(repository.store, query) if not row.held)
    work = partial(_drop_orphans, changed_by)
    dropped: list[Row] = []
    while batch := list(islice(keys, BATCH)):
        # One that an open transaction has locked is left for the next time.
        repository.transact_all(batch, work, dropped, on_failure=lambda *_: [], wait=False)
    return len(dropped)


def _drop_orphans(changed_by: int, unit: UnitOfWork, keys: Sequence[Key]) -> list[Row]:
    # Whoever takes a key writes its row. So if that happens after this read, the commit fails.
    rows = [row for row in unit.store.load(keys) if row.changed <= changed_by and not row.held]
    existing = {holder.key for holder in unit.store.load(list(set(map(_holder, rows))))}
    orphans = [row for row in rows if _holder(row) not in existing]
    unit.batch.removed += [replace(row, revision=row.revision + 1) for row in orphans]
    return orphans


def _holder(row: Row) -> Key:
    return row.saga, read_progress(row.progress).holder
