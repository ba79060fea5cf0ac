"""An event in the form in which it is stored."""

from typing import TypeAlias

from msgspec import Struct

Key: TypeAlias = tuple[str, str]
"""A saga's name and an instance's id, or an event's source and id."""


class Event(Struct, frozen=True, gc=False, array_like=True):
    """A stored event. Times are microseconds since 1970; `body` and `headers` are JSON."""

    source: str
    id: str
    body: str
    time: int | None
    """The publisher's, if it gave one."""
    arrived: int
    correlation: str | None
    """None if it is the event's own id."""
    causation: str | None
    headers: str | None

    @property
    def key(self) -> Key:
        """Its source and id, by which a duplicate is recognised."""
        return self.source, self.id
