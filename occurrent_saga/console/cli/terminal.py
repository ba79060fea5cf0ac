"""All that the command line prints goes through here, so no stored text can steer a terminal."""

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
    "active": {"fg": "blue"},
    "operator": {"fg": "magenta"},
    "quiet": {"dim": True},
}
_PASSWORD = re.compile(r"(?<=://)([^:/@\s]*:).*(?=@)|(password\s*=\s*)(?:'[^']*'|\S+)", re.I)
_MEASURED, _WIDEST = 500, 60


def say(*parts: Part) -> None:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    line = ""
    for part in parts:
        text, style = (part, "") if isinstance(part, str) else part
        line += (
            typer.style(visible(text), **_STYLES[style]) if style and coloured else visible(text)
        )
    print(line.rstrip())


def say_lines(indent: str, text: str, style: str = "") -> None:
    """Each line is indented, so that none can pass for a line of ours."""
    for line in text.splitlines():
        say(indent, (line, style))


def say_json(value: object) -> None:
    print(json.dumps(masked(value)))  # In ASCII, which leaves no control character as it is.


def remark(text: str) -> None:
    """For the person, and not for the pipe."""
    print(visible(text), file=sys.stderr)


def complain(message: str) -> None:
    one_line = " ".join(line.strip() for line in message.splitlines())
    remark("Error: " + _PASSWORD.sub(lambda it: f"{it[1] or it[2]}***", one_line))


def table(headings: Sequence[str], rows: Iterable[Sequence[Part]]) -> None:
    """Rows are printed as they come, in columns as wide as the first of them need."""
    lines = chain([[(it.upper(), "heading") for it in headings]], rows)
    first = list(islice(lines, _MEASURED))
    widths = [min(max(map(_width, column)), _WIDEST) for column in zip(*first, strict=True)]
    for row in chain(first, lines):
        gaps = (" " * max(2, width + 2 - _width(it)) for it, width in zip(row, widths, strict=True))
        say(*chain.from_iterable(zip(row, gaps, strict=True)))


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
    """A bar, on a terminal only. Call what it gives with `advance=` or `completed=`."""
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
