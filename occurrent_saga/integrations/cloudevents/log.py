"""The event log as JSON Lines, one structured CloudEvent on each. Both directions stream."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from io import BufferedReader, TextIOWrapper
from json import detect_encoding
from os import PathLike
from typing import IO, Any, TypeAlias

from attrs import frozen
from msgspec import json

from ...codec import MAX_BYTES
from ...model.errors import UnreadableError
from ...model.inputs import Envelope
from ...operations.reader import Reader
from ...runtime.runner import Runner
from .attributes import FORMAT, STORED
from .reading import MAX_MESSAGE, from_cloudevent, structured
from .writing import parts_of

File: TypeAlias = str | PathLike[str] | IO[bytes] | IO[str]
_BATCH = 1000


@frozen
class BadLine:
    """A line that `import_log` left out, and why."""

    number: int
    """Counted from 1, blank lines included."""
    reason: str


@frozen
class ImportReport:
    """How many events `import_log` stored, how many were duplicates, and its bad lines."""

    stored: int
    duplicates: int
    bad_lines: tuple[BadLine, ...]


def export_log(reader: Reader, file: File) -> int:
    """Write the whole log to a path or an open file, and count its events. Needs no classes.

    Each line is one structured CloudEvent. Its `sagadataformat` is "stored", which means that
    fields are under their Python names. Nested values keep their "$type" tags, and hidden or
    excluded fields are written like any other.

    An empty source is written as `urn:occurrent-saga:local`, and an event with no class has the
    type `saga.Json`. An event that was published with no time gets that of its arrival. An event
    that commits during the export may be missed, so for a complete one, stop publishing.
    """
    count = 0
    with ExitStack() as stack:
        out = _opened(file, "wb", stack)
        is_text = _is_text(out)
        # A reader that knows no classes gives each event just as it is stored.
        for envelope in Reader(reader.store).events():
            attributes, data = parts_of(envelope)
            attributes[FORMAT] = STORED
            attributes["data"] = data
            line = json.encode(attributes) + b"\n"
            out.write(line.decode() if is_text else line)
            count += 1
    return count


def import_log(
    runner: Runner, file: File, *, progress: Callable[[int], object] | None = None
) -> ImportReport:
    """Publish each good line of a path or an open file, in order. Doing so again changes nothing.

    After each commit, `progress` is given the number of lines that are done.

    This is no restore: the sagas react to the events now. A commit takes 1,000 lines. With an
    `AsyncRunner`, call it in a thread with `runner.sync`.

    The file may be UTF-8 or UTF-16, with any line ends. A line is bad if it is not one CloudEvent,
    is longer than 33,554,432 characters, or has a type that the runner does not know.
    """
    stored = duplicates = 0
    bad: list[BadLine] = []
    with ExitStack() as stack:
        opened = _opened(file, "rb", stack)
        text = opened if _is_text(opened) else _as_text(opened, stack)
        for batch, done in _batches(runner, _lines(text), bad):
            totals = runner.publish_all(batch)
            stored = stored + totals.stored
            duplicates = duplicates + totals.duplicates
            if progress:
                progress(done)
    return ImportReport(stored=stored, duplicates=duplicates, bad_lines=tuple(bad))


def _batches(
    runner: Runner, lines: Iterator[str], bad: list[BadLine]
) -> Iterator[tuple[list[Envelope], int]]:
    batch: list[Envelope] = []
    number = size = 0
    try:
        for number, line in enumerate(lines, 1):
            # Files that were joined end to end have a byte-order mark at each seam.
            if text := line if len(line) > MAX_MESSAGE else line.lstrip("\ufeff").strip():
                try:
                    batch.append(from_cloudevent(runner, structured(text)))
                except UnreadableError as error:
                    bad.append(BadLine(number, f"{error!s:.500}{_hint(line)}"))
            size += len(line)
            if number % _BATCH == 0 or size > MAX_BYTES:
                yield batch, number
                batch = []
                size = 0
    except UnicodeDecodeError as error:
        why = f"The file stops being {error.encoding} here ({error.reason}). The rest is not read."
        bad.append(BadLine(number + 1, why))
    if size:
        yield batch, number


def _hint(line: str) -> str:
    if line.startswith("\x1f\udc8b"):
        return " The file is compressed: gunzip it first."
    text = line.lstrip("\ufeff").strip()
    if text == "{" or text.startswith("["):
        return " Put one event on each line: jq -c . unfolds objects, and jq -c '.[]' an array."
    return ""


def _lines(text: IO[str]) -> Iterator[str]:
    """A file's lines. One that is over the limit is cut to one character more than the limit."""
    while line := text.readline(MAX_MESSAGE + 1):
        rest = line
        while len(rest) > MAX_MESSAGE and not rest.endswith("\n"):
            rest = text.readline(MAX_MESSAGE + 1)
        yield line


def _as_text(file: Any, stack: ExitStack) -> IO[str]:
    buffered = BufferedReader(file)
    stack.callback(buffered.detach)  # A file that was given open is left open.
    # Bytes that are not text become surrogates, which fail their own line only.
    text = TextIOWrapper(buffered, detect_encoding(buffered.peek(4)[:4]), "surrogateescape")
    stack.callback(text.detach)
    return text


def _opened(file: File, mode: str, stack: ExitStack) -> Any:
    return stack.enter_context(open(file, mode)) if isinstance(file, str | PathLike) else file


def _is_text(file: object) -> bool:
    return hasattr(file, "encoding")
