"""A simulation's instances: what a store and a unit of work are to a runner."""

from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from ..engine import (
    Change,
    EventArrived,
    Input,
    InstanceState,
    Proceed,
    Refusal,
    Registry,
    Route,
    StoredEntry,
    holders,
    is_subscriber,
    step,
    take_keys,
    target_of,
)
from ..engine.instance import Progress
from ..engine.subscriptions import is_shared
from ..model.events import Key

_ENDED = Progress(ended=True)


class RequestRefused(Exception):
    """The engine refuses an operator's request, and nothing has changed."""


class MemoryInstances:
    """Keeps instances and their journals between the engine's steps, and reports each change."""

    def __init__(self, registry: Registry, on_change: Callable[[Key, Change], None]) -> None:
        self.states: dict[Key, InstanceState] = {}
        self._registry = registry
        self._on_change = on_change
        self._journals: dict[Key, dict[int, StoredEntry]] = defaultdict(dict)
        self._subscribers: dict[tuple[str, str], set[str]] = defaultdict(set)
        """By saga and subscription, for the keys that many may hold."""
        self._forgotten: dict[str, dict[str, None]] = defaultdict(dict)
        """Ids by saga. Unlike a set, a dict of strings is no work for the garbage collector."""

    def fork(self, on_change: Callable[[Key, Change], None]) -> "MemoryInstances":
        fork = MemoryInstances(self._registry, on_change)
        fork.states |= self.states
        fork._forgotten |= {saga: dict(ids) for saga, ids in self._forgotten.items()}
        fork._journals |= {key: dict(entries) for key, entries in self._journals.items()}
        fork._subscribers |= {key: set(ids) for key, ids in self._subscribers.items()}
        return fork

    def instance(self, key: Key, *, new: bool = False) -> InstanceState:
        if instance := self.states.get(key):
            return instance
        if key[1] in self._forgotten[key[0]]:
            return InstanceState(key[1], progress=_ENDED)
        return InstanceState(key[1])

    def step(self, key: Key, input: Input, now: int) -> Change:
        """One step of the engine. The keys that it takes are left to the caller."""
        saga = self._registry.sagas[key[0]]
        instance = self.instance(key)
        journal = self._journals[key]
        change = step(saga, instance, input, now, journal)
        known: dict[str, str] = {}
        while type(change) is Change and change.subscriptions and (held := holders(self, change)):
            known |= held
            change = step(saga, instance.without_state(), input, now, journal, known)
        if not isinstance(change, Change):
            assert isinstance(change, Refusal), "The whole journal was given."
            raise RequestRefused(change.reason)
        instance = change.instance
        if change.applied and instance.progress.ended and change.saga.has_memory:
            # A trace's states hold all their events, and a state that is read anew would not.
            instance = replace(instance, state=change.applied[-1].transition.state)
        self.states[key] = instance
        for stored in change.entries:
            journal[stored.position] = stored
        if change.subscriptions:
            self._note_subscribers(key, change)
        self._on_change(key, change)
        return change

    def _note_subscribers(self, key: Key, change: Change) -> None:
        held = change.instance.progress.subscriptions
        for subscription in filter(is_shared, change.subscriptions):
            ids = self._subscribers[key[0], subscription]
            (ids.add if subscription in held else ids.discard)(key[1])

    def apply(self, key: Key, input: Input, now: int) -> Change:
        """Apply an input, and then the events that waited for it or for the keys that it takes."""
        change = latest = self.step(key, input, now)
        while True:
            if latest.subscriptions:
                take_keys(self, latest)
            progress = self.states[key].progress
            if not (latest.entries and progress.waiting) or progress.troubles:
                return change
            latest = self.step(key, Proceed(calls=False), now)

    def deliver(self, route: Route, now: int) -> None:
        """Apply an event to the instance, the holder or the subscribers that a route stands for."""
        saga = route.key[0]
        if not route.subscription:
            self.apply(route.key, route.input, now)
        elif is_shared(route.subscription):
            for id in sorted(self._subscribers.get((saga, route.subscription), ())):
                if is_subscriber(self.instance((saga, id)), route.subscription):
                    self.apply((saga, id), route.input, now)
        else:
            assert isinstance(route.input, EventArrived)
            self.apply(*target_of(self, saga, route.subscription, route.input), now)

    def drop_journal(self, key: Key) -> None:
        self._journals.pop(key, None)

    def forget(self, key: Key) -> None:
        """To save memory, keep of an instance only the fact that it has ended."""
        self.drop_journal(key)
        del self.states[key]
        if not self._registry.sagas[key[0]].per_event:
            self._forgotten[key[0]][key[1]] = None
