"""All output of the command line. It is escaped here, so stored text cannot control a terminal."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any, TypeAlias

import typer

from ..formatting import visible
from ..values import masked

Part: TypeAlias = str | tuple[str, str]
"""Text, or text and the name of its style."""

_STYLES: dict[str, dict[str, Any]] = {
    **{name: {"fg": "red"} for name in ("bad", "parked", "unknown")},
    **{name: {"fg": "yellow"} for name in ("warn", "failed", "retrying", "compensating")},
    **{name: {"fg": "green"} for name in ("good", "completed")},
    **{name: {"bold": True} for name in ("plain", "heading")},
    **{name: {"fg": "blue"} for name in ("active", "postponed", "held")},
    **{name: {"fg": "magenta"} for name in ("operator", "cancelled", "cancelling")},
    "quiet": {"dim": True},
}
_PASSWORD = re.compile(r"(?<=://)([^:/@\s]*:).*(?=@)|(password\s*=\s*)(?:'[^']*'|\S+)", re.I)
_encode = json.JSONEncoder(check_circular=False).encode
_ROWS_MEASURED = 500
_MAX_WIDTH = 60


def print_line(*parts: Part) -> None:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    line = ""
    for part in parts:
        text, style = (part, "") if isinstance(part, str) else part
        line += (
            typer.style(visible(text), **_STYLES[style]) if style and coloured else visible(text)
        )
    print(line.rstrip())


def print_lines(indent: str, text: str, style: str = "") -> None:
    """Print text with every line indented, so that none can be mistaken for our own output."""
    for line in text.splitlines():
        print_line(indent, (line, style))


def print_json(*values: object) -> None:
    """Print a line for each value."""
    # In ASCII, which leaves no control character as it is. One write, as it may be unbuffered.
    sys.stdout.write("".join([f"{_encode(masked(value))}\n" for value in values]))


def print_note(text: str) -> None:
    """Print to standard error, which keeps the note out of piped output."""
    print(visible(text), file=sys.stderr)


def print_error(message: str) -> None:
    one_line = " ".join(line.strip() for line in message.splitlines())
    print_note("Error: " + _PASSWORD.sub(lambda match: f"{match[1] or match[2]}***", one_line))


def table(headings: Sequence[str], rows: Iterable[Sequence[Part]]) -> None:
    """Print rows as they come. The first few hundred decide the columns' widths."""
    lines = chain([[(it.upper(), "heading") for it in headings]], rows)
    first = list(islice(lines, _ROWS_MEASURED))
    widths = [min(max(map(_width, column)), _MAX_WIDTH) for column in zip(*first, strict=True)]
    for row in chain(first, lines):
        gaps = (
            " " * max(2, width + 2 - _width(cell)) for cell, width in zip(row, widths, strict=True)
        )
        print_line(*chain.from_iterable(zip(row, gaps, strict=True)))


def _width(part: Part) -> int:
    return len(visible(part if isinstance(part, str) else part[0]))


def confirm(question: str, yes: bool) -> None:
    if not yes:
        sys.stdout.flush()
        typer.confirm(visible(question), abort=True, err=True)


@contextmanager
def progress(
    label: str, total: int | None = None, *, counts: bool = False
) -> Iterator[Callable[..., None]]:
    """Show a progress bar on a terminal. Yields a function of `advance=` or `completed=`."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    done = TaskProgressColumn(text_format_no_percentage="{task.completed:,}" if counts else "")
    columns = label, BarColumn(), done, TimeElapsedColumn()
    with Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    ) as bar:
        yield partial(bar.update, bar.add_task(label, total=total))
