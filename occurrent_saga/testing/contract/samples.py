"""Values for the contract's tests, and ways to read a whole store back."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import replace

from ...model.events import Event
from ...stores.interface import Store
from ...stores.values import ACTIVE, Batch, Claim, Entry, Group, Queue, Quota, Row, Span, Work

T = TypeVar("T")
Opener: TypeAlias = Callable[[], Store]

SCOPE = {"s": 0}
QUEUE = Queue("s", "", False)
"""The queue that `row` puts a row in, unless it is told another."""
NO_WORK = Work(claims=[], queues={}, due=None)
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
    new = Row(
        saga="s",
        id=id,
        born=1,
        revision=1,
        version=0,
        status=ACTIVE,
        step="",
        requirements="[]",
        changed=10,
        due=None,
        state="{}",
        held=0,
        ready=None,
        queue="",
        delayed=False,
        needs=0,
        progress="{}",
        trouble=None,
        progressed=None,
        owner=None,
        repeatable=False,
    )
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


def quota(limit: int, until: int = 1000, queue: Queue = QUEUE, repeatable: bool = False) -> Quota:
    return Quota(queue=queue, limit=limit, until=until, repeatable=repeatable)


def claim_of(row: Row, *, orphaned: bool = False, repeatable: bool = False) -> Claim:
    assert row.ready is not None
    return Claim(row.saga, row.id, row.born, row.revision, row.ready, orphaned, repeatable)


def take(store: Store, worker: str, limit: int = 100) -> list[Row]:
    """Claim rows of `QUEUE`, and load them in the order of the claims."""
    claims = store.poll(worker, SCOPE, [quota(limit)]).claims
    return [store.load([(claim.saga, claim.id)])[0] for claim in claims]


def ids(rows: Iterable[Row | Claim]) -> list[str]:
    return [each.id for each in rows]


def groups_of(rows: Iterable[Row]) -> list[Group]:
    return sorted({Group(each.status, each.saga, each.step, each.requirements) for each in rows})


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
