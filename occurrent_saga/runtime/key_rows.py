"""Updating the rows of keys and subscribers to what instances hold, just before a commit.

Until then such a row may be out of date. That does no harm, as the instance is always asked too.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..engine.inputs import HolderChanged
from ..engine.keys import row_id
from ..engine.subscriptions import is_shared
from ..model.errors import ConflictError
from ..model.events import Key

if TYPE_CHECKING:
    from .unit_of_work import UnitOfWork


def write_keys(unit: "UnitOfWork", changed: Iterable[tuple[Key, str]]) -> None:
    """`changed` has instances, each with a subscription that it has taken or given up."""
    added: dict[Key, str] = {}
    dropped: list[tuple[Key, str]] = []
    for (saga, id), subscription in changed:
        loaded = unit.loaded[saga, id]
        row = saga, row_id(subscription, id)
        if subscription not in loaded.instance.progress.subscriptions:
            dropped.append((row, id))
        elif is_shared(subscription) and subscription not in loaded.stored.progress.subscriptions:
            added[row] = id
    # A key is taken on the guess that it has no row. If none is written, no conflict would tell.
    guessed = [row for row, _ in dropped if row in unit.loaded and unit.loaded[row].row is None]
    if guessed and unit.store.load(guessed):
        raise ConflictError("A key that was taken for new has a holder, or events that wait.")
    unit.load(added, new=True)
    unit.load(row for row, _ in dropped)
    for row, id in added.items():
        unit.step(row, HolderChanged(id), unit.now)
    for row, id in dropped:
        if unit.loaded[row].instance.progress.holder == id:
            unit.step(row, HolderChanged(""), unit.now)
