"""An instance's unsent commands, which leave one at a time and in order."""

from collections.abc import Iterator
from itertools import islice

from ..model.effects import Issue
from ..model.inputs import Metadata
from ..model.storage import stored_name
from .journal import Outgoing, issue_of
from .messages import metadata_of
from .working_copy import WorkingCopy

_IN_MEMORY = 1000


class Outbox(WorkingCopy):
    __slots__ = ()

    def enqueue(self, position: int, issues: list[Issue], cause: Metadata) -> None:
        ledger = self.ledger
        if not ledger.unsent:
            ledger.outbox, self._head = position, []
        head = self._head
        if head is not None and len(head) == ledger.unsent < _IN_MEMORY:
            for number, issue in enumerate(issues):
                head.append(Outgoing(position, number, issue, cause))
        ledger.unsent += len(issues)
        for issue in issues:
            if (name := stored_name(type(issue.command))) not in ledger.commands:
                ledger.commands = (*ledger.commands, name)

    def unsent(self) -> Iterator[Outgoing]:
        """All of them, from the journal."""
        ledger = self.ledger
        for line in self.journal.lines(ledger.outbox) if ledger.unsent else ():
            issues = [it for it in line.doc.get("effects", ()) if "issue" in it]
            if issues and line.event:
                cause = metadata_of(line.event)
                first = ledger.sent if line.position == ledger.outbox else 0
                for number in range(first, len(issues)):
                    yield Outgoing(line.position, number, issues[number], cause)

    def head(self) -> Outgoing:
        if not self._head:
            self._head = list(islice(self.unsent(), min(self.ledger.unsent, _IN_MEMORY)))
        return self._head[0]

    def is_cold(self) -> bool:
        return bool(self.ledger.unsent) and not self._head

    def issue(self, outgoing: Outgoing) -> Issue:
        doc = outgoing.issue
        if isinstance(doc, Issue):
            return doc
        return issue_of(doc, self.definition().serializer.read(doc["issue"]))

    def pop_command(self) -> None:
        ledger = self.ledger
        if ledger.unsent == 1:
            return self.drop_commands()
        head = self.head()
        assert self._head
        del self._head[0]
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

    def reread_commands(self) -> None:
        """A handler may have changed the object that it was given."""
        self._head = None
