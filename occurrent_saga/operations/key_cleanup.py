"""Removing the rows of keys and subscribers that name an instance which is erased or forgotten."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

from msgspec.structs import replace

from ..engine.instance import read_progress
from ..engine.keys import row_id
from ..model.events import Key
from ..runtime.repository import Repository
from ..runtime.rows import scan
from ..runtime.unit_of_work import BATCH, UnitOfWork
from ..stores.values import ERASED_ID, KEY, SUBSCRIBER, Query, Row


def drop_keys(unit: UnitOfWork, instances: Sequence[Row]) -> None:
    """Add to a commit the removal of the keys that these instances hold."""
    holders = {instance.key for instance in instances}
    rows = unit.store.load(list({key for instance in instances for key in _key_rows(instance)}))
    _remove(unit, [row for row in rows if _holder(row) in holders])


def drop_orphaned_keys(repository: Repository, changed_by: int) -> int:
    """Remove the rows, last changed by a time, whose instance is gone. Gives their number.

    Among them are the rows of erased ids.
    """
    query = Query(statuses=(KEY, SUBSCRIBER, ERASED_ID), changed_by=changed_by)
    work = partial(_drop_orphans, changed_by)
    keys = (row.key for row in scan(repository.store, query) if not row.held)
    dropped: list[Row] = []
    while batch := list(islice(keys, BATCH)):
        # One that an open transaction has locked is left for the next time.
        repository.transact_all(batch, work, dropped, on_failure=lambda *_: [], wait=False)
    return len(dropped)


def _drop_orphans(changed_by: int, unit: UnitOfWork, keys: Sequence[Key]) -> list[Row]:
    # Whoever takes a key writes its row. So if that happens after this read, the commit fails.
    rows = [row for row in unit.store.load(keys) if row.changed <= changed_by]
    holders = unit.store.load(list({_holder(row) for row in rows}))
    in_use = {key for holder in holders for key in _key_rows(holder)}
    return _remove(unit, [row for row in rows if row.key not in in_use])


def _remove(unit: UnitOfWork, rows: Sequence[Row]) -> list[Row]:
    """Add rows to the commit's removals, except those whose events still wait for a holder."""
    removed = [replace(row, revision=row.revision + 1) for row in rows if not row.held]
    unit.batch.removed += removed
    return removed


def _key_rows(instance: Row) -> list[Key]:
    return [
        (instance.saga, row_id(subscription, instance.id))
        for subscription in read_progress(instance.progress).subscriptions
    ]


def _holder(row: Row) -> Key:
    return row.saga, read_progress(row.progress).holder
