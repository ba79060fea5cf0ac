"""The runner's bookkeeping for one instance. Its size does not grow with the instance's history."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import orjson

from ..model.moments import FOREVER
from ..stores.interface import Row


class Timer(NamedTuple):
    """An armed timer, with what it inherits from the input that armed it."""

    due: int
    source: str
    cause: str
    correlation: str | None
    headers: str | None


class Ledger:
    """The slots are stored in the row's `shape`. Other fields are stored only once they are set.

    Containers are replaced, and never changed.
    """

    __slots__ = ("__dict__", "commands", "edition", "fingerprint", "kind", "version")

    version: int
    """Of the definition that it began on, as is `fingerprint`. 0 until it has started."""
    fingerprint: str
    edition: int
    """The newest release that has written it."""
    kind: str
    """The stored name of its state's class."""
    foreign: bool = False
    """Its state holds fields that the last writer did not know."""
    ended: bool = False
    heard: int = 0
    """How many inputs it has applied, timers aside."""
    timers: Mapping[str, Any] = {}

    early: bool = False
    """Its journal holds events that came before the start."""
    waiting: int = 0
    """How many inputs wait their turn, from journal position `inbox`."""
    inbox: int = 0

    unsent: int = 0
    """How many commands are yet to leave, from number `sent` of journal position `outbox`."""
    outbox: int = 0
    sent: int = 0
    commands: tuple[str, ...]
    """The stored names of all those commands, and perhaps of some that have left."""
    attempts: int = 0
    retry_at: int | None = None
    calling: bool = False
    """A call that must not be repeated has begun, and its outcome is not recorded."""

    troubles: Mapping[str, Mapping[str, str]] = {}
    """What parked it: at most one "input", "timer" or "routing", and at most one "command"."""
    attention: str | None = None
    review_at: int | None = None
    review_key: str = ""
    reviews: int = 0
    audited: bool = False

    def __init__(self, row: Row | None = None) -> None:
        shape = Shape.parse(row.shape) if row else _UNSTARTED
        self.version, self.fingerprint, self.edition, self.kind, _, self.commands = shape
        if row:
            self.__dict__ = orjson.loads(row.ledger)

    def reset(self, *names: str) -> None:
        fields = self.__dict__
        for name in names:
            if name in fields:
                del fields[name]

    def text(self) -> str:
        return orjson.dumps(self.__dict__, list).decode()

    def is_done(self) -> bool:
        """Whether it has ended, and its last command has left."""
        return self.ended and not self.unsent

    def next_due(self) -> int:
        due = FOREVER
        for timer in self.timers.values():
            due = timer[0] if timer[0] < due else due
        return due

    def next_timer(self) -> tuple[str, Timer]:
        name = min(self.timers, key=lambda name: self.timers[name][0])
        return name, Timer(*self.timers[name])

    def shape(self) -> str:
        return _shape_text(
            self.version,
            self.fingerprint,
            self.edition,
            self.kind,
            tuple(self.timers),
            self.commands,
        )


class Shape(NamedTuple):
    """What code must have to run an instance. Many instances share one."""

    version: int
    fingerprint: str
    edition: int
    kind: str
    timers: tuple[str, ...]
    commands: tuple[str, ...]

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(text: str) -> "Shape":
        return Shape._make(tuple(it) if type(it) is list else it for it in orjson.loads(text))


_UNSTARTED = Shape(0, "", 0, "", (), ())


@lru_cache(maxsize=1024)
def _shape_text(*parts: object) -> str:
    return orjson.dumps(parts).decode()
