"""Values for the contract's tests, and ways to read a whole store back."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import replace

from ...stores.interface import ACTIVE, Batch, Entry, Event, Row, Scope, Span, Store

T = TypeVar("T")
Opener: TypeAlias = Callable[[], Store]

SCOPE = Scope({"s": 0})
ODD_TEXT = (
    *(
        "a",
        "A",
        "a ",
        " a",
        "0",
        "1",
        "01",
        "1.0",
        "null",
        "NULL",
        "%",
        "a%",
        "a_",
        "ab",
        "?",
        "%s",
    ),
    *("'", '"', "\\", "a\\", "{a,b}", "[1]", "$1", "a\nb", "\t", "\x01", "\x7f"),
    *("\u00e9", "e\u0301", "\u00df", "\u65e5\u672c", "\uffff", "\U0001f600", "x" * 1000),
)
"""Ids that a database may fold together, take for a pattern or a number, or sort its own way."""


def row(id: str, **fields: Any) -> Row:
    new = Row("s", id, 1, 1, 0, ACTIVE, "", "[]", 10, None, "{}", None, 0, False, "{}", None)
    return replace(new, **fields)


def successor(old: Row, **fields: Any) -> Row:
    return replace(old, **{"revision": old.revision + 1, **fields})


def event(id: str, **fields: Any) -> Event:
    return replace(Event("shop", id, '{"n": 1}', None, 10, None, None, None), **fields)


def entry(of: Row, position: int, names: Event | None = None) -> Entry:
    return Entry(of.saga, of.id, of.born, position, f'{{"position": {position}}}', names)


def filled(open_store: Opener, *rows: Row) -> Store:
    store = open_store()
    store.commit(Batch(created=list(rows)))
    return store


def ids(rows: Iterable[Row]) -> list[str]:
    return [each.id for each in rows]


def stored(store: Store, of: Row) -> Row | None:
    return next(iter(store.load([of.key])), None)


def journal(store: Store, of: Row) -> list[Entry]:
    return store.journal([Span(of.saga, of.id, of.born, 1, 10_000)])[0]


def logged(store: Store) -> list[Event]:
    return [each for _, each in store.log(0, 10_000)]


def race(open_store: Opener, work: Callable[[Store, int], T]) -> list[T]:
    """Run `work` in four threads, two on each of two openings of the store."""
    stores = [open_store(), open_store()] * 2
    with ThreadPoolExecutor(len(stores)) as pool:
        return list(pool.map(work, stores, range(len(stores))))
