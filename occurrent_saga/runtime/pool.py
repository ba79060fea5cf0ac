"""The threads that call handlers side by side, shared fairly among the kinds of call.

Some threads are kept in reserve. A kind may use one of those only while it has fewer calls running
than there are threads free. So when one receiver hangs, every other still has room. If no size was
asked for, a kind that has no call running always gets a thread, however many others hang.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from threading import Condition, Thread
from time import monotonic
from typing import Generic, Protocol, TypeAlias, TypeVar

from ..engine.registry import Registry
from ..model.types import subclasses

_MOMENT = 0.002
_USUAL_SIZE = 16


class Job(Protocol):
    @property
    def kind(self) -> str: ...


J = TypeVar("J", bound=Job)
_Item: TypeAlias = tuple[J, Callable[[J], None], float]
"""A job, the function that runs it, and when it was submitted."""


class Pool(Generic[J]):
    """Its threads start when they are needed, and do not keep the process alive."""

    def __init__(self, size: int | None, kinds: float) -> None:
        """`kinds` is how many kinds of call there can be."""
        self._is_bounded = size is not None
        size = _USUAL_SIZE if size is None else size
        if size < 1:
            raise ValueError("concurrency must be 1 or more.")
        self.size = size
        self._reserve = int(min(max(kinds - 1, 0), max(size // 4, 1)))
        self._changed = Condition()
        self._waiting: dict[str, deque[_Item[J]]] = {}
        self._running = Counter[str]()
        self._free = size
        self._threads = 0
        self._closed = False

    def room(self, kind: str, ahead: int) -> int:
        """How many more jobs of a kind could start now, or wait with no more than `ahead`."""
        with self._changed:
            in_reserve = (self._free - self._running[kind] + 1) // 2
            startable = max(self._free - self._reserve, in_reserve, self._is_owed(kind))
            return max(startable, ahead) - len(self._waiting.get(kind, ()))

    def submit(self, jobs: Iterable[J], run: Callable[[J], None]) -> None:
        """`run` must not raise."""
        now = monotonic()
        with self._changed:
            for job in jobs:
                if job.kind not in self._waiting:
                    self._waiting[job.kind] = deque()
                self._waiting[job.kind].append((job, run, now))
            self._call_a_thread()

    def withdraw(self, run: Callable[[J], None], waited: float = 0) -> list[J]:
        """Take back the jobs for `run` of each kind whose first has waited that many seconds."""
        withdrawn = []
        with self._changed:
            for waiting in self._waiting.values():
                with suppress(IndexError):  # A thread has just taken the last one.
                    if waiting[0][2] > monotonic() - waited:
                        continue
                items = list(_drain(waiting))
                withdrawn += [job for job, runs, _ in items if runs == run]
                waiting += [item for item in items if item[1] != run]
            self._call_a_thread()
        return withdrawn

    def _next_kind(self) -> str | None:
        """Of those that may start a job, the one that has the fewest running."""
        for kind in [kind for kind, waiting in self._waiting.items() if not waiting]:
            del self._waiting[kind]
        if not self._waiting:
            return None
        kind = min(self._waiting, key=self._running.__getitem__)
        has_room = self._free > self._reserve or self._running[kind] < self._free
        return kind if has_room or self._is_owed(kind) else None

    def _is_owed(self, kind: str) -> bool:
        return not (self._is_bounded or self._running[kind])

    def _call_a_thread(self) -> None:
        if self._next_kind() is None:
            return
        if self._threads > self.size - self._free:
            self._changed.notify()
        else:
            Thread(target=self._serve, name="saga-handler", daemon=True).start()
            self._threads += 1

    def _serve(self) -> None:
        kind = None
        while True:
            with self._changed:
                if kind is not None:
                    self._running[kind] -= 1
                    self._free += 1
                while (kind := self._next_kind()) is None:
                    if self._closed:
                        return
                    self._changed.wait()
                self._waiting[kind] = waiting = self._waiting.pop(kind)  # Last among its equals.
                self._running[kind] += 1
                self._free -= 1
                self._call_a_thread()
            self._run_jobs(waiting)

    def _run_jobs(self, waiting: deque[_Item[J]]) -> None:
        """One job, or as many quick ones as fit in a moment. That saves taking the lock."""
        end = monotonic() + _MOMENT
        for job, run, _ in _drain(waiting):
            run(job)
            if monotonic() > end:
                return

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


def _drain(waiting: deque[_Item[J]]) -> Iterator[_Item[J]]:
    """Safe while other threads take from it too."""
    while True:
        try:
            item = waiting.popleft()
        except IndexError:
            return
        yield item


def count_kinds(registry: Registry, reconcile: bool) -> float:
    """How many kinds of call a runner can have."""
    kinds: set[object] = set()
    for compiled in registry.compiled:
        saga = compiled.saga
        if reconcile and saga.supervision and saga.supervision.reconciler:
            kinds.add(saga.name)
        if saga.own_handlers:
            kinds.update((saga.name, name) for name in saga.own_handlers.by_name)
            continue
        classes = list(
            saga.commands or (registry.handlers.registered if registry.handlers is not None else ())
        )
        if object in classes:
            return float("inf")
        for cls in classes:
            classes += subclasses(cls)
        kinds.update(classes)
    return len(kinds)
