"""Bringing a kept event to more subscribers than fit in one commit.

The event stays first among its saga's kept events, so that later ones wait behind it, while it goes
to one page of subscribers after another. Each commit also moves a cursor, in a row that all of the
saga's broadcasts write. So after a crash, or with several workers, nobody gets the event twice.
"""

from collections.abc import Container, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

from msgspec import Struct, json
from msgspec.structs import replace

from ..engine.correlation import Route
from ..engine.faults import describe
from ..engine.inputs import EventRejected, Input
from ..engine.messages import RESERVED_PREFIX, type_name
from ..model.errors import StoreError
from ..model.events import Key
from ..model.text import to_json
from ..stores.interface import LockedError, RefusedError, Store
from ..stores.values import CURSOR, Kept
from .delivery import by_key, is_broadcast, is_large, subscribers, to_subscribers
from .repository import Repository
from .rows import bare_row
from .unit_of_work import BATCH, UnitOfWork

_ID = f"{RESERVED_PREFIX}broadcasts"


class _Cursor(Struct):
    after: str = ""
    """The last subscriber that has had its turn."""
    passed: list[str] = []
    """Those that were locked then. They get the event as it leaves the kept ones."""
    done: bool = False


_read_cursors = json.Decoder(dict[str, _Cursor]).decode


class Cursors:
    """Those of one saga, as one commit changes them."""

    def __init__(self, store: Store, saga: str) -> None:
        self._key = saga, _ID
        self._row = next(iter(store.load([self._key])), None)
        self._cursors = _read_cursors(self._row.progress) if self._row else {}

    def of(self, kept: Kept, route: Route) -> _Cursor:
        return self._cursors.setdefault(f"{kept.position} {route.key[1]}", _Cursor())

    def finish(self, unit: UnitOfWork, kept: Kept, route: Route, input: Input) -> None:
        """Bring the event to those who have not had it, in the commit that stops keeping it."""
        cursor = self.of(kept, route)
        if cursor.after or cursor.done:
            rest = () if cursor.done else subscribers(unit.store, route, cursor.after)
            to_subscribers(unit, route, [*cursor.passed, *rest], input, kept.event.arrived)
        else:
            by_key(unit, route, input, kept.event.arrived)
        self._cursors = {name: it for name, it in self._cursors.items() if it is not cursor}

    def write(self, unit: UnitOfWork) -> None:
        old = self._row
        row = (
            replace(old, revision=old.revision + 1)
            if old
            else bare_row(self._key, unit.now, CURSOR)
        )
        row = replace(row, progress=to_json(self._cursors).decode())
        (unit.batch.changed if old else unit.batch.created).append(row)


def unfinished(store: Store, kept: Kept, routes: Sequence[Route]) -> Route | None:
    """The route of a kept event, if it has pages left."""
    for route in filter(is_broadcast, routes):
        cursor = Cursors(store, kept.saga).of(kept, route)
        if not cursor.done and (cursor.after or is_large(store, route)):
            return route
    return None


def send_page(repository: Repository, kept: Kept, route: Route, locked: Container[Key]) -> bool:
    """True if it had a page to send. `locked` are the instances for which earlier events wait."""
    store = repository.store
    start = Cursors(store, kept.saga).of(kept, route)
    if start.done:
        return False
    ids = list(islice(subscribers(store, route, start.after, BATCH), BATCH))

    def work(input: Input | None, unit: UnitOfWork, ids: Sequence[str]) -> list[str]:
        """With no input, they are passed over. With no ids, the last page has been sent."""
        cursors = Cursors(store, kept.saga)
        # Asked second: if it is routed after this, the cursors change, and the commit fails.
        if kept not in store.kept(kept.saga, 1, kept.position - 1):
            return []
        cursor = cursors.of(kept, route)
        new = [] if cursor.done else [id for id in ids if id > cursor.after]
        if ids and not new:
            return []  # Another worker has been here.
        keys = [(kept.saga, id) for id in new] if input else []
        free = [key[1] for key in keys if key not in locked and key not in unit.locked]
        cursor.passed += sorted({*new} - {*free})
        cursor.after = new[-1] if new else cursor.after
        cursor.done = not ids
        if input:
            to_subscribers(unit, route, free, input, kept.event.arrived)
        cursors.write(unit)
        return new

    def on_failure(id: str, error: StoreError) -> list[str]:
        inputs: list[Input | None] = [None]
        if isinstance(error, RefusedError):
            fault = describe(error, type_name(kept.event))
            inputs.insert(0, EventRejected(kept.event, "input", fault))
        for input in inputs:
            with suppress(LockedError, RefusedError):
                return repository.transact(partial(work, input, ids=[id]), wait=False)
        raise error

    deliver = partial(work, route.input)
    sent: list[str] = []
    repository.transact_all(ids, deliver, sent, on_failure=on_failure, wait=False)
    return bool(sent)
