"""An instance's unsent commands, which leave one at a time and in order."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec import json

from ..codec import Leftovers
from .messages import metadata_of
from .working_copy import UNREAD, Outgoing, WorkingCopy

_IN_MEMORY = 1000


class Outbox(WorkingCopy):
    __slots__ = ()

    def enqueue(self, outgoing: Outgoing, name: str) -> None:
        """`name` is the stored name of its command's class."""
        ledger, shape = self.ledger, self.shape
        if not ledger.unsent:
            ledger.outbox, self._head = outgoing.position, deque((outgoing,))
        elif self._head and len(self._head) == ledger.unsent < _IN_MEMORY:
            self._head.append(outgoing)
        ledger.unsent += 1
        if name not in shape.commands:
            shape.commands += (name,)

    def unsent(self) -> Iterator[Outgoing]:
        """All of them, from the journal."""
        ledger = self.ledger
        for line in self.journal.lines(ledger.outbox) if ledger.unsent else ():
            issues = [it for it in line.doc.effects if it.issue]
            if issues and line.event:
                cause = metadata_of(line.event)
                first = ledger.sent if line.position == ledger.outbox else 0
                for number, issue in enumerate(issues, line.doc.number):
                    if number >= first:
                        yield Outgoing(line.position, number, issue, cause)

    def head(self) -> Outgoing:
        if not self._head:
            head: deque[Outgoing] = deque()
            for outgoing in islice(self.unsent(), self.ledger.unsent):
                # An entry is taken whole, so that a long one is parsed only once.
                if len(head) >= _IN_MEMORY and outgoing.position != head[-1].position:
                    break
                head.append(outgoing)
            self._head = head
        return self._head[0]

    def is_cold(self) -> bool:
        return not self._head and self.ledger.unsent > 0

    def command(self, outgoing: Outgoing, leftovers: Leftovers | None = None) -> Any:
        if outgoing.command is not UNREAD:
            return outgoing.command
        return self.definition().serializer.read(json.decode(outgoing.doc.issue), leftovers)

    def pop_command(self) -> None:
        ledger = self.ledger
        if ledger.unsent == 1:
            return self.drop_commands()
        head = self.head()
        assert self._head
        self._head.popleft()
        ledger.outbox, ledger.sent = head.position, head.number + 1
        ledger.unsent -= 1
        ledger.begin_command()
        self.dirty = True

    def drop_commands(self) -> None:
        ledger = self.ledger
        ledger.outbox = ledger.sent = ledger.unsent = 0
        ledger.begin_command()
        self.shape.commands, self._head, self.dirty = (), None, True
