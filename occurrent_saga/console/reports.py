"""What came of an operator's action, as the instance's timeline tells it."""

from typing import Literal, TypeAlias

from attrs import frozen

from .. import Audit, Reader, Record
from ..model.moments import FOREVER
from ..operations.commands import commands_of
from .formatting import stamp
from .situation import NO_WORKER, Situation
from .timeline import Entry, decided, read_entries
from .transactions import calls_again
from .values import name_of, type_of

_Result: TypeAlias = Literal["passed", "failed"]
_ENTRIES = 100
_DECISIONS = {"Succeeded": "succeeded", "FailedNoEffect": "no-effect"}


@frozen
class Act:
    """What an operator did, with the first entries that followed."""

    audit: Audit
    about: tuple[int, ...]
    later: list[Entry]

    @property
    def _decision(self) -> Entry | None:
        first = self.later[0] if self.later else None
        return first if first and type_of(first.record.input) == "saga.Resolved" else None

    @property
    def is_retry(self) -> bool:
        """Whether it was a retry, or a decision that had a call made again."""
        if decision := self._decision:
            return calls_again(decision.record, decision.record.before or {})
        return self.audit.action == "retry"

    def is_same_as(self, actor: str, action: str, item: str) -> bool:
        name = self.audit.action
        decided_item = None
        if decision := self._decision:
            said = decision.record.input["decision"]
            name = "call-again" if said.get("call_again") else _DECISIONS[name_of(said)]
            decided_item = decision.record.input.get("item")
        is_same_item = not item or item == str(decided_item)
        return (self.audit.actor, name) == (actor, action) and is_same_item

    def __str__(self) -> str:
        audit = self.audit
        detail = audit.detail
        if decision := self._decision:
            detail = decided(decision.record, decision.record.before)
        what = f"{audit.action.capitalize()} by {audit.actor} at {stamp(audit.at)} UTC"
        return f"{what} ({detail})." if detail else f"{what}."


@frozen
class Report:
    headline: str
    text: str
    is_bad: bool = False
    is_under_way: bool = False
    """A worker is running, and has more to do for the instance."""


def act_after(reader: Reader, saga: str, id: str, version: int, last: int = FOREVER) -> Act | None:
    """An operator's first act after `version`. No entry after `last` is read."""
    entries = list(read_entries(reader, saga, id, version + 1, min(last, version + _ENTRIES)))
    for index, entry in enumerate(entries):
        if audit := entry.record.audit:
            return Act(audit, entry.record.about, entries[index + 1 :])
    return None


def report(
    reader: Reader, saga: str, id: str, version: int, situation: Situation | None
) -> Report | None:
    """What came of the first act after `version`, up to when `situation` was read."""
    last = situation.instance.version if situation else FOREVER
    if not (act := act_after(reader, saga, id, version, last)):
        return None
    is_retry = act.is_retry
    result = _result_of_retry(reader, saga, id, act) if is_retry else None
    if result == "failed":
        return Report("It failed again.", str(act), is_bad=True)
    # With no instance, it may be an event that could not be routed, which is kept for a worker.
    has_work = situation.has_work if situation else is_retry and saga in reader.store.count_kept()
    if not has_work:
        is_stuck = bool(situation and situation.instance.reason)
        return Report("Done.", f"{act} It needs an operator again." if is_stuck else str(act))
    if is_retry and result is None:
        headline, text = "The retry is queued.", f"{act} A worker will make it."
    else:
        headline, text = "Done.", f"{act} A worker will send what comes next."
    if reader.live_workers():
        return Report(headline, text, is_under_way=True)
    return Report(headline, f"{text} {NO_WORKER}")


def _result_of_retry(reader: Reader, saga: str, id: str, act: Act) -> _Result | None:
    """How the retried call or input fared. None if no attempt is known to have ended."""
    records = [entry.record for entry in act.later if _is_a_result(entry.record)]
    if len(act.about) == 2:
        version, number = act.about
        commands = commands_of(reader, saga, id)
        issued = commands.issued(version, version) if commands else []
        if any((it.number, it.status) == (number, "sent") for it in issued):
            return "passed"
        return "failed" if any(record.trouble for record in records) else None
    if not records:
        return None
    return "failed" if records[0].trouble else "passed"


def _is_a_result(record: Record) -> bool:
    is_the_request = type_of(record.input) in ("saga.RetryRequested", "saga.Resolved")
    return record.kind in ("applied", "failed", "parked") and not is_the_request
