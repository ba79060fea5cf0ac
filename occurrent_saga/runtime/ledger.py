"""The runner's bookkeeping for one instance. Its size does not grow with the instance's history."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from msgspec import Struct, json

from ..model.moments import FOREVER

NOTHING: Mapping[str, Any] = MappingProxyType({})


class Timer(Struct, frozen=True, gc=False, array_like=True):
    """An armed timer, with what it inherits from the input that armed it."""

    due: int
    source: str
    cause: str
    correlation: str | None
    headers: str | None


class Ledger(Struct, gc=False, omit_defaults=True):
    """Its mappings are replaced, and never changed."""

    foreign: bool = False
    """Its state holds fields that the last writer did not know."""
    ended: bool = False
    heard: int = 0
    """How many inputs it has applied, timers aside."""
    timers: Mapping[str, Timer] = NOTHING

    early: bool = False
    """Its journal holds events that came before the start."""
    waiting: int = 0
    """How many inputs wait their turn, from journal position `inbox`."""
    inbox: int = 0
    doubted: int = 0

    unsent: int = 0
    """How many commands are yet to leave, from number `sent` of journal position `outbox`."""
    outbox: int = 0
    sent: int = 0
    attempts: int = 0
    retry_at: int | None = None
    calling: bool = False
    """A call that must not be repeated has begun, and its outcome is not recorded."""
    deaths: int = 0
    """How many workers have died with the first unsent command among their claims."""
    watched: bool = False
    """As `calling`, for a call that is suspected of those deaths."""

    troubles: Mapping[str, dict[str, str]] = NOTHING
    """What parked it: at most one "input", "timer" or "routing", and at most one "command"."""
    attention: str | None = None
    doubted_at: int = 0
    review_at: int | None = None
    review_key: str = ""
    reviews: int = 0
    audited: bool = False

    def is_done(self) -> bool:
        """Whether it has ended, and its last command has left."""
        return self.ended and not self.unsent

    def begin_command(self) -> None:
        self.attempts, self.retry_at, self.deaths = 0, None, 0
        self.calling = self.watched = False

    def next_due(self) -> int:
        due = FOREVER
        for timer in self.timers.values():
            if timer.due < due:
                due = timer.due
        return due

    def next_timer(self) -> tuple[str, Timer]:
        return min(self.timers.items(), key=lambda it: it[1].due)


class Shape(Struct, gc=False, array_like=True):
    """What code must have to run an instance. Many instances have the same."""

    version: int = 0
    """Of the definition that it began on, as is `fingerprint`. 0 until it has started."""
    fingerprint: str = ""
    edition: int = 0
    """The newest release that has written it."""
    kind: str = ""
    """The stored name of its state's class."""
    timers: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()
    """The stored names of all unsent commands, and perhaps of some that have left."""


read_ledger, read_shape = json.Decoder(Ledger).decode, json.Decoder(Shape).decode
