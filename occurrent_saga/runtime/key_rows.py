"""Updating the rows of subscribers to the shared keys that instances hold, just before a commit.

Until then such a row may be out of date. That does no harm, as the instance is always asked too.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..engine.inputs import HolderChanged
from ..engine.keys import row_id
from ..engine.subscriptions import is_shared
from ..model.events import Key

if TYPE_CHECKING:
    from .unit_of_work import UnitOfWork


def write_keys(unit: "UnitOfWork", changed: Iterable[tuple[Key, str]]) -> None:
    """`changed` has instances, each with a subscription that it has taken or given up."""
    added: dict[Key, str] = {}
    dropped: list[Key] = []
    for (saga, id), subscription in changed:
        if not is_shared(subscription):
            continue  # Its row was written as it was taken, and goes on naming its last holder.
        loaded = unit.loaded[saga, id]
        row = saga, row_id(subscription) + id
        if subscription not in loaded.instance.progress.subscriptions:
            dropped.append(row)
        elif subscription not in loaded.stored.progress.subscriptions:
            added[row] = id
    unit.load(added, new=True)
    unit.load(dropped)
    for row, id in added.items():
        unit.step(row, HolderChanged(id), unit.now)
    for row in dropped:
        if unit.loaded[row].row:
            unit.step(row, HolderChanged(""), unit.now)
