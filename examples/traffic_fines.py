"""Replay a log of traffic fines through two durable sagas, on a clock that follows the log.

The log is a CSV file in UTF-8 with the columns case, activity and date. The activities are those
of the Road Traffic Fine Management log (de Leoni and Mannhardt, 4TU.ResearchData).
"""

import csv
from argparse import ArgumentParser
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from attrs import frozen

from occurrent_saga import END, Context, ManualClock, Runner, SqliteStore, flow, on, timeout


@frozen
class FineCreated:
    case: str


@frozen
class FineSent:
    case: str


@frozen
class FinePaid:
    case: str


@frozen
class OffenderNotified:
    case: str


@frozen
class Noted:
    """Any other row. It is stored, and no saga takes it."""

    case: str
    activity: str


@frozen
class AddPenalty:
    case: str


@frozen
class FlagOverdue:
    case: str


penalty = (
    flow("penalty", commands=AddPenalty)
    .correlate_all(lambda e: e.case)
    .starts_on(OffenderNotified)
    .step(
        "grace-period",
        timeout(
            lambda received: [AddPenalty(received.initiating(OffenderNotified).case)],
            after=timedelta(days=60),
            then=END,
        ),
    )
    .build()
)

overdue = (
    flow("overdue", commands=FlagOverdue)
    .correlate_all(lambda e: e.case)
    .starts_on(FineCreated)
    .hold_early(timedelta(hours=12))  # The rows of one day may come in any order.
    .step(
        "unsent",
        on(FineSent, then=END),
        on(FinePaid, then=END),
        timeout(
            lambda received: [FlagOverdue(received.initiating(FineCreated).case)],
            after=timedelta(days=90),
            then=END,
        ),
    )
    .build()
)

Log = dict[date, list[object]]
Findings = dict[type, set[tuple[str, date]]]

COLUMNS = ("case", "activity", "date")
ACTIVITIES = {
    "create fine": FineCreated,
    "send fine": FineSent,
    "payment": FinePaid,
    "insert fine notification": OffenderNotified,
}
SAMPLE = """\
case,activity,date
A1,Create Fine,2030-01-01
A2,Create Fine,2030-01-01
A3,Create Fine,2030-01-02
A1,Payment,2030-01-20
A2,Send Fine,2030-02-01
A2,Insert Fine Notification,2030-02-10
A2,Add penalty,2030-04-11
"""


def read(lines: Sequence[str], date_format: str = "%Y-%m-%d") -> Log:
    """Each day's events. Raises ValueError, naming the line, for a row that it cannot read."""
    titles = next((it for it in lines if all(name in it.lower() for name in COLUMNS)), None)
    if titles is None:
        raise ValueError("No row names the columns case, activity and date. Add a header.")
    reader = csv.reader(lines, delimiter=csv.Sniffer().sniff(titles, ",;\t|").delimiter)
    rows = ([" ".join(cell.split()) for cell in row] for row in reader)
    header = [cell.lower() for cell in next(islice(rows, lines.index(titles), None), [])]
    if any(header.count(name) != 1 for name in COLUMNS):
        raise ValueError(f"Line {reader.line_num} must name case, activity and date, once each.")
    log: Log = defaultdict(list)
    for row in filter(any, rows):
        cells = dict(zip(header, row, strict=False))
        case, activity, day = (cells.get(name, "") for name in COLUMNS)
        if not (case and activity and day):
            raise ValueError(f"Line {reader.line_num} needs a case, an activity and a date.")
        try:
            moment = datetime.strptime(day, date_format).replace(tzinfo=UTC)
        except ValueError:
            raise ValueError(
                f"Line {reader.line_num}: the date {day!r} is not {date_format}. "
                "Correct it, or give --date-format."
            ) from None
        kind = ACTIVITIES.get(activity.lower())
        log[moment.date()].append(kind(case) if kind else Noted(case, activity.lower()))
    return log


def replay(log: Log, path: Path, reopen_every: int | None = None) -> Findings:
    """The cases and dates of each kind of command. Reopens the store every so many log days."""
    found: Findings = {AddPenalty: set(), FlagOverdue: set()}
    clock, days = ManualClock(), sorted(log)

    def note(command: AddPenalty | FlagOverdue, context: Context) -> None:
        found[type(command)].add((command.case, clock.now().date()))

    def live_through(days: Iterable[date]) -> None:
        handlers, store = {AddPenalty | FlagOverdue: note}, SqliteStore(path)
        with Runner([penalty, overdue], handlers=handlers, store=store, clock=clock) as runner:
            for day in days:
                midnight = datetime.combine(day, time(), UTC)
                while (wake_at := runner.run_pending()) and wake_at <= midnight:
                    clock.set(wake_at)
                clock.set(midnight)
                runner.publish_all(log[day])

    stint = reopen_every or len(days) or 1
    for first in range(0, len(days), stint):
        live_through(days[first : first + stint])
    return found


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, help="default: a tiny built-in log")
    parser.add_argument("--date-format", default="%Y-%m-%d", help="default: %(default)s")
    parser.add_argument("--reopen-every", type=int, metavar="DAYS", help="restart the runner")
    options = parser.parse_args()
    if options.reopen_every is not None and options.reopen_every < 1:
        parser.error("--reopen-every must be 1 or more")
    try:
        text = options.csv.read_text(encoding="utf-8-sig") if options.csv else SAMPLE
        log = read(text.splitlines(keepends=True), options.date_format)
    except UnicodeError:
        parser.exit(1, f"{options.csv} is not UTF-8. Save it as CSV UTF-8.\n")
    except (OSError, ValueError, csv.Error) as error:
        parser.exit(1, f"{options.csv}: {error}\n")
    with TemporaryDirectory() as folder:
        found = replay(log, Path(folder, "fines.db"), options.reopen_every)

    noted = [(e, day) for day, events in log.items() for e in events if isinstance(e, Noted)]
    logged = {(e.case, day) for e, day in noted if e.activity == "add penalty"}
    added = found[AddPenalty]
    print(f"Events: {sum(map(len, log.values())):,}")
    for activity, count in sorted(Counter(e.activity for e, _ in noted).items()):
        print(f"  taken by no saga: {count:,} of {activity!a}")
    print(f"Penalties added: {len(added):,}")
    print(f"  differing from the log's {len(logged):,} in case or date: {len(added ^ logged):,}")
    print(f"Fines neither sent nor paid within 90 days: {len(found[FlagOverdue]):,}")


if __name__ == "__main__":
    main()
