"""What needs an operator: groups of like errors, and work that has waited too long."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from attrs import frozen

from .. import Reader
from ..model.moments import to_micros, to_moment
from ..stores.values import TROUBLES, Count, Order, Query, trouble_parts, trouble_text
from .counts import SagaCounts
from .formatting import counted, span
from .lines import Line, lines_of
from .listing import Condition
from .queues import Backlog
from .sending import describe_limit

_GROUPS_OF_A_KIND = 8
_MESSAGES_OF_A_CLASS = 5
"""An error with more different messages than this probably quotes data, and makes one group."""
_LATE = timedelta(minutes=1)
_ANY_EDITION = 2**62


@frozen(kw_only=True)
class ErrorGroup:
    trouble: str
    count: int
    oldest: Line

    @property
    def size(self) -> str:
        """Its count in words. Rows from format 1 name no error, so their errors may differ."""
        if self.count == 1:
            return "1 instance"
        is_alike = len(trouble_parts(self.trouble)) > 1
        return (
            f"{self.count:,} {'like this' if is_alike else 'from an earlier release, of any error'}"
        )


@frozen(kw_only=True)
class ErrorGroups:
    """Calls of unknown outcome, other parked instances, then failing commands. The oldest first."""

    shown: list[ErrorGroup]
    others: int
    """How many instances are in further groups."""


def error_groups(reader: Reader, saga: str | None = None) -> ErrorGroups:
    counts = {
        key: it for key, it in reader.store.count_troubles().items() if saga in (None, key[0])
    }
    oldest_first = sorted(_merged(counts).items(), key=lambda it: (it[1].earliest, it[0]))
    shown = []
    others = 0
    for kind in TROUBLES:
        groups = [it for it in oldest_first if it[0][1].startswith(trouble_text(kind))]
        others += sum(count.rows for _, count in groups[_GROUPS_OF_A_KIND:])
        for (name, trouble), count in groups[:_GROUPS_OF_A_KIND]:
            query = Query(saga=name, trouble_prefix=trouble, stalled_by=count.earliest)
            for oldest in lines_of(reader, reader.store.page(query, Order(by_age=True), 1)):
                shown.append(ErrorGroup(trouble=trouble, count=count.rows, oldest=oldest))
    return ErrorGroups(shown=shown, others=others)


def _merged(counts: dict[tuple[str, str], Count]) -> dict[tuple[str, str], Count]:
    by_class: dict[tuple[str, str], dict[tuple[str, str], Count]] = {}
    for (saga, trouble), count in counts.items():
        without_message = trouble_text(*trouble_parts(trouble)[:3])
        by_class.setdefault((saga, without_message), {})[saga, trouble] = count
    merged = {}
    for key, groups in by_class.items():
        if len(groups) > _MESSAGES_OF_A_CLASS:
            rows, times = zip(*groups.values(), strict=True)
            merged[key] = Count(sum(rows), min(times))
        else:
            merged |= groups
    return merged


@frozen(kw_only=True)
class Delay:
    """Work that a worker should have done by now."""

    text: str
    saga: str
    condition: Condition | None
    """The filter that lists its instances, if it has any."""
    since: datetime


def delays(
    reader: Reader, sagas: list[SagaCounts], backlogs: list[Backlog], workers: int
) -> list[Delay]:
    """Work that is over a minute late, or all that is due if no worker runs. Oldest first."""
    now = reader.clock.now()
    found = [_unsent(backlog, now) for backlog in backlogs]
    found += [delay for saga in sagas for delay in _overdue_and_waiting(reader, saga, now)]
    late = (delay for delay in found if not workers or now - delay.since >= _LATE)
    return sorted(late, key=lambda delay: delay.since)


def _unsent(backlog: Backlog, now: datetime) -> Delay:
    age = _up_to(backlog.count, backlog.since, now)
    text = (
        f"{counted(backlog.count, 'command')} unsent for {age}: {backlog.name}, of {backlog.saga}."
    )
    for limit in backlog.limits:
        verdict = "A limit holds it back" if limit.is_reached else "It has a limit"
        text += f" {verdict}: {describe_limit(limit)}."
    return Delay(text=text, saga=backlog.saga, condition=Condition.BACKLOG, since=backlog.since)


def _overdue_and_waiting(reader: Reader, saga: SagaCounts, now: datetime) -> Iterator[Delay]:
    store = reader.store
    if count := saga.instances["overdue"]:
        for _, _, due in store.due({saga.name: _ANY_EDITION}, to_micros(now), 1):
            since = to_moment(due)
            text = (
                f"A timer is overdue in {counted(count, 'instance')} of {saga.name}, "
                f"by {_up_to(count, since, now)}."
            )
            yield Delay(text=text, saga=saga.name, condition=Condition.OVERDUE, since=since)
    if count := saga.events["waiting"]:
        for kept in store.kept(saga.name, 1):
            since = to_moment(kept.event.arrived)
            text = (
                f"{counted(count, 'event')} waiting for {_up_to(count, since, now)}, "
                f"for a worker that has {saga.name or 'any saga'}."
            )
            yield Delay(text=text, saga=saga.name, condition=None, since=since)


def _up_to(count: int, since: datetime, now: datetime) -> str:
    return f"{'up to ' if count > 1 else ''}{span(now - since)}"


def workers_note(workers: int) -> str:
    if workers:
        return f"{counted(workers, 'worker')} {'is' if workers == 1 else 'are'} running."
    return "No worker is running."
