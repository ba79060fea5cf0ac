"""The threads that call handlers side by side, shared fairly among the kinds of call.

Some threads are kept in reserve. A kind may use one of those only while it has fewer calls running
than there are threads free. So when one receiver hangs, every other still has room.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from threading import Condition, Thread
from time import monotonic
from typing import Generic, Protocol, TypeVar

from ..engine.registry import Registry
from ..model.types import subclasses


class Job(Protocol):
    @property
    def kind(self) -> str: ...


J = TypeVar("J", bound=Job)


class Pool(Generic[J]):
    """Its threads start when they are needed, and do not keep the process alive."""

    def __init__(self, size: int, kinds: float) -> None:
        """`kinds` is how many kinds of call there can be."""
        if size < 1:
            raise ValueError("concurrency must be 1 or more.")
        self.size = size
        self._reserve = int(min(max(kinds - 1, 0), max(size // 4, 1)))
        self._changed = Condition()
        self._waiting: dict[str, deque[tuple[J, Callable[[J], None], float]]] = {}
        self._running = Counter[str]()
        self._free = size
        self._threads = 0
        self._closed = False

    def room(self, kind: str, ahead: int) -> int:
        """How many more jobs of a kind could start now, or wait with no more than `ahead`."""
        with self._changed:
            in_reserve = (self._free - self._running[kind] + 1) // 2
            startable = max(self._free - self._reserve, in_reserve, 0)
            return max(startable, ahead) - len(self._waiting.get(kind, ()))

    def submit(self, jobs: Iterable[J], run: Callable[[J], None]) -> None:
        """`run` must not raise."""
        now = monotonic()
        with self._changed:
            for job in jobs:
                self._waiting.setdefault(job.kind, deque()).append((job, run, now))
            self._call_a_thread()

    def withdraw(self, run: Callable[[J], None], waited: float = 0) -> list[J]:
        """Take back the jobs for `run` of each kind whose first has waited that many seconds."""
        withdrawn = []
        with self._changed:
            for kind, waiting in list(self._waiting.items()):
                if waiting[0][2] <= monotonic() - waited:
                    withdrawn += [job for job, runs, _ in waiting if runs == run]
                    self._waiting[kind] = deque(item for item in waiting if item[1] != run)
                    if not self._waiting[kind]:
                        del self._waiting[kind]
        return withdrawn

    def _next_kind(self) -> str | None:
        """Of those that may start a job, the one that has the fewest running."""
        if not (self._waiting and self._free):
            return None
        kind = min(self._waiting, key=self._running.__getitem__)
        return kind if self._free > self._reserve or self._running[kind] < self._free else None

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
                    job = run = None
                    self._changed.wait()
                waiting = self._waiting.pop(kind)
                job, run, _ = waiting.popleft()
                if waiting:
                    self._waiting[kind] = waiting  # Now last among its equals.
                self._running[kind] += 1
                self._free -= 1
                self._call_a_thread()
            run(job)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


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
