"""A worker's routing of the events that other processes kept for its sagas."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import monotonic

from attrs import define, field
from msgspec.structs import replace

from ..engine.correlation import Route, Routes, route, unroutable
from ..engine.faults import Fault, describe
from ..engine.inputs import AddressedArrived, EventRejected, Input
from ..engine.messages import FROM_A_SAGA, decode, type_name
from ..model.errors import StoreError, UnreadableError
from ..model.events import Event, Key
from ..model.moments import FOREVER
from ..stores.interface import LockedError, RefusedError
from ..stores.values import ANY_SAGA, Kept
from .broadcasts import Cursors, send_page, unfinished
from .delivery import by_key, is_broadcast, load_holders
from .directory import names_of
from .erased_ids import renew_children
from .observe import log
from .repository import Repository
from .routing import Router
from .unit_of_work import BATCH, UnitOfWork

_PAUSE = 0.25
"""Seconds between looks at events that could not be routed."""


@define
class _Locked:
    """The kept events of one saga that wait for open transactions."""

    events: dict[int, set[Key]] = field(factory=dict)
    """By position, each with the rows that it is for."""
    keys: set[Key] = field(factory=set)
    """All of those rows."""
    retry_at: float = 0
    freed: set[Key] = field(factory=set)
    """Instances whose events had to wait, and may not all be routed yet."""

    def add(self, kept: Kept, keys: set[Key]) -> None:
        self.events[kept.position] = keys
        self.keys |= keys

    def release(self, locked: frozenset[Key]) -> None:
        """Give a turn to each that is neither for a locked row, nor behind one that is."""
        events = sorted(self.events.items())
        self.freed |= self.keys
        self.events = {}
        self.keys = set()
        for position, keys in events:
            if not (keys.isdisjoint(locked) and keys.isdisjoint(self.keys)):
                self.events[position] = keys
                self.keys |= keys
        self.retry_at = monotonic() + _PAUSE


class KeptEvents:
    def __init__(self, repository: Repository, router: Router) -> None:
        self._repository = repository
        self._router = router
        self._resume_at: dict[str, float] = {}
        self._locked: dict[str, _Locked] = {}
        self._reached: list[Key] = []
        """The instances that the last attempt at a commit changed."""
        self.blocked: set[str] = set()
        """The sagas whose next event needs a newer release."""

    @property
    def is_waiting(self) -> bool:
        """Whether some events could not be routed when they were last looked at."""
        return bool(self._resume_at)

    @property
    def passed_over(self) -> set[Key]:
        """The instances whose events were passed over. Their timers must wait too."""
        return {key for locked in self._locked.values() for key in locked.keys | locked.freed}

    def is_due(self, sagas: Sequence[str]) -> bool:
        """`sagas` are those that have kept events."""
        if self._resume_at:
            for saga in self._resume_at.keys() - set(sagas):
                del self._resume_at[saga]
                self.blocked.discard(saga)
                self._locked.pop(saga, None)
        return any(self._resume_at.get(saga, 0) <= monotonic() for saga in sagas)

    def route(self, sagas: Sequence[str]) -> dict[str, int]:
        """Route a batch for each saga.

        Gives, for each, the time up to which none of its kept events is left behind.
        """
        if sagas:
            self._router.refresh()
        return {
            saga: self._route_batch(saga)
            for saga in sagas
            if saga not in self.blocked or self._resume_at.get(saga, 0) <= monotonic()
        }

    def _route_batch(self, saga: str) -> int:
        store = self._repository.store
        locked = self._locked.setdefault(saga, _Locked())
        if locked.events and locked.retry_at <= monotonic():
            locked.release(self._repository.locks.known())
        page = store.kept(saga, BATCH, skip=locked.events)
        items: list[tuple[Kept, Routes]] = []
        blocked_on = None
        for kept in page:
            if (routes := self._routes(kept)) is None:
                blocked_on = kept.event
                break
            if broadcast := unfinished(store, kept, routes):
                self._note_blocked(saga, None)
                self._commit(items, locked)
                send_page(self._repository, kept, broadcast, locked.keys)
                self._resume_at[saga] = 0
                return kept.event.arrived - 1
            items.append((kept, routes))
        self._note_blocked(saga, blocked_on)
        # Looked up first, so that an endless exchange of events keeps no timer waiting.
        following = store.kept(saga, 1, page[-1].position, locked.events) if page else []
        self._commit(items, locked)
        is_stuck = not items and (bool(locked.keys) or saga in self.blocked)
        self._resume_at[saga] = monotonic() + _PAUSE if is_stuck else 0
        if not following:
            locked.freed.clear()
        if saga in self.blocked or not page:
            return FOREVER
        if saga == ANY_SAGA:
            return page[0].event.arrived - 1  # They have only been passed on.
        if not following:
            return FOREVER
        event = following[0].event
        # Even on a clock that stands still, timers wait for no event that sagas publish meanwhile.
        return event.arrived if event.source == FROM_A_SAGA else event.arrived - 1

    def _commit(self, items: list[tuple[Kept, Routes]], locked: _Locked) -> None:
        if items:
            work = partial(self._work, locked, None)
            on_failure = partial(self._on_failure, locked)
            self._repository.transact_all(items, work, [], on_failure=on_failure, wait=False)

    def _routes(self, kept: Kept) -> Routes | None:
        """None if only a newer release can route it."""
        if kept.saga == ANY_SAGA:
            return ()
        directory = self._router.directory
        saga = self._repository.registry[kept.saga]
        try:
            message = decode(saga.events, kept.event)
        except UnreadableError as error:
            name = type_name(kept.event)
            if directory.is_dropped(saga, name):
                return ()
            if directory.newer(saga.name):
                return None
            return (unroutable(saga, kept.event, name, error),)
        if saga.name in directory.takers(message.to or message.value.__class__).others:
            return None
        if directory.outdated and directory.is_for_newer_code(saga, message):
            return None
        return route(saga, message)

    def _work(
        self,
        locked: _Locked,
        refusal: Fault | None,
        unit: UnitOfWork,
        items: Sequence[tuple[Kept, Routes]],
    ) -> list[Kept]:
        if unit.is_retry:  # Another worker may have routed some of them.
            self._router.refresh()
            positions = _still_kept(unit, items)
            items = [item for item in items if item[0].position in positions]
        all_routes = [each for _, routes in items for each in routes]
        renew_children(unit, all_routes)
        unit.load([each.key for each in all_routes if not each.subscription], fresh=True)
        load_holders(unit, all_routes, fresh=True)
        for kept, routes in items if locked.keys or unit.locked else ():
            keys = _rows_for(unit, routes)
            if not (keys.isdisjoint(locked.keys) and keys.isdisjoint(unit.locked)):
                locked.add(kept, keys)
        items = [item for item in items if item[0].position not in locked.events]
        broadcasts = any(is_broadcast(each) for _, routes in items for each in routes)
        cursors = Cursors(unit.store, items[0][0].saga) if broadcasts else None
        passed_on: list[Kept] = []
        for kept, routes in items:
            if kept.saga == ANY_SAGA:
                passed_on += [Kept(saga, kept.event) for saga in self._sagas_for(kept.event)]
                unit.batch.generation = self._router.directory.generation
            for each in routes:
                input = _refused(each, kept.event, refusal) if refusal else each.input
                # Its timers run from its arrival, as if its publisher had had the saga.
                if not each.subscription:
                    unit.apply(unit.loaded[each.key], input, kept.event.arrived)
                elif cursors and is_broadcast(each):
                    cursors.finish(unit, kept, each, input)
                else:
                    by_key(unit, each, input, kept.event.arrived)
        if cursors:
            cursors.write(unit)
        self._reached = [key for key, it in unit.loaded.items() if it.instance is not it.stored]
        if not locked.keys.isdisjoint(self._reached):
            raise LockedError("By its key, an event is for an instance whose earlier ones wait.")
        unit.batch.kept = passed_on
        unit.batch.routed = routed = [kept for kept, _ in items]
        return routed

    def _on_failure(
        self, locked: _Locked, item: tuple[Kept, Routes], error: StoreError
    ) -> list[Kept]:
        kept, routes = item
        broadcasts = list(filter(is_broadcast, routes))
        for broadcast in broadcasts:  # In pages, a subscriber at fault holds up no other.
            while send_page(self._repository, kept, broadcast, locked.keys):
                pass
        if broadcasts or isinstance(error, RefusedError):
            fault = None if broadcasts else describe(error, type_name(kept.event))
            work = partial(self._work, locked, fault, items=[item])
            with suppress(LockedError, RefusedError):
                return self._repository.transact(work, wait=False)
        locked.add(kept, {*self._reached, *(each.key for each in routes)})
        locked.retry_at = monotonic() + _PAUSE
        return []

    def _sagas_for(self, event: Event) -> list[str]:
        try:
            message = decode(self._repository.registry.events, event)
        except UnreadableError:
            return self._router.directory.taking(frozenset([type_name(event)]))
        if message.to:
            return [message.to]
        return self._router.directory.taking(names_of(message.value.__class__))

    def _note_blocked(self, saga: str, event: Event | None) -> None:
        if event is None:
            self.blocked.discard(saga)
        elif saga not in self.blocked:
            self.blocked.add(saga)
            log.warning(
                "Saga %r: %s needs a newer release, and the saga's later events and timers wait "
                "for a worker that has it. If that release is withdrawn, call Admin.retire.",
                saga,
                type_name(event),
            )


def _rows_for(unit: UnitOfWork, routes: Routes) -> set[Key]:
    """The rows that routes name, and the holders of those that stand for keys."""
    keys = {each.key for each in routes}
    holders = {
        (key[0], unit.loaded[key].instance.progress.holder) for key in keys if key in unit.loaded
    }
    return keys | {key for key in holders if key[1]}


def _refused(route: Route, event: Event, fault: Fault) -> Input:
    """What to apply when the store refuses what a route's own input leads to."""
    if isinstance(route.input, AddressedArrived):
        return replace(route.input, fault=fault)
    return EventRejected(event, "input", fault)


def _still_kept(unit: UnitOfWork, items: Sequence[tuple[Kept, Routes]]) -> set[int]:
    first = items[0][0]
    last = items[-1][0].position
    positions: set[int] = set()
    after = first.position - 1
    while after < last and (page := unit.store.kept(first.saga, len(items), after)):
        positions.update(kept.position for kept in page)
        after = page[-1].position
    return positions
