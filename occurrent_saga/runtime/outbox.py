"""An instance's unsent commands, which leave one at a time and in order."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..model.effects import Issue
from ..model.inputs import Metadata
from ..model.storage import stored_name
from ..stores.codec import Leftovers
from .journal import Outgoing, issue_of
from .messages import metadata_of
from .working_copy import WorkingCopy

_IN_MEMORY = 1000


class Outbox(WorkingCopy):
    __slots__ = ()

    def enqueue(
        self, position: int, issues: list[Issue | dict[str, Any]], cause: Metadata, first: int = 0
    ) -> None:
        ledger = self.ledger
        if not ledger.unsent:
            ledger.outbox, self._head = position, deque()
        head = self._head if len(self._head or ()) == ledger.unsent < _IN_MEMORY else None
        for number, issue in enumerate(issues, first):
            if head is not None:
                head.append(Outgoing(position, number, issue, cause))
            if (name := _name(issue)) not in ledger.commands:
                ledger.commands = (*ledger.commands, name)
        ledger.unsent += len(issues)

    def unsent(self) -> Iterator[Outgoing]:
        """All of them, from the journal."""
        ledger = self.ledger
        for line in self.journal.lines(ledger.outbox) if ledger.unsent else ():
            issues = [it for it in line.doc.get("effects", ()) if "issue" in it]
            if issues and line.event:
                cause = metadata_of(line.event)
                first = ledger.sent if line.position == ledger.outbox else 0
                for number, issue in enumerate(issues, line.doc.get("number", 0)):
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
        return bool(self.ledger.unsent) and not self._head

    def issue(self, outgoing: Outgoing, leftovers: Leftovers | None = None) -> Issue:
        doc = outgoing.issue
        if isinstance(doc, Issue):
            return doc
        return issue_of(doc, self.definition().serializer.read(doc["issue"], leftovers))

    def pop_command(self) -> None:
        ledger = self.ledger
        if ledger.unsent == 1:
            return self.drop_commands()
        head = self.head()
        assert self._head
        self._head.popleft()
        ledger.outbox, ledger.sent, ledger.unsent = (
            head.position,
            head.number + 1,
            ledger.unsent - 1,
        )
        ledger.reset("attempts", "retry_at", "calling")
        self.dirty = True

    def drop_commands(self) -> None:
        self.ledger.reset("outbox", "sent", "unsent", "attempts", "retry_at", "calling")
        self.ledger.commands, self._head, self.dirty = (), None, True


def _name(issue: Issue | dict[str, Any]) -> str:
    if isinstance(issue, Issue):
        return stored_name(type(issue.command))
    data = issue["issue"]
    return str(data.get("$type", "dict") if type(data) is dict else type(data).__name__)
