"""What is committed reads back, and what is refused leaves no trace."""

from contextlib import suppress
from itertools import chain
from threading import Thread
from time import monotonic, sleep

import pytest
from msgspec.structs import replace

from ...model.errors import ConflictError
from ...stores.interface import LockedError, RefusedError, Store
from ...stores.values import COMPLETED, PARKED, Batch, Edition, Kept, Query, Span
from .samples import (
    NO_WORK,
    ODD_TEXT,
    SCOPE,
    Opener,
    entry,
    event,
    filled,
    journal,
    logged,
    quota,
    race,
    row,
    stored,
    successor,
)

_OLD, _SEEN = row("old", revision=5), event("seen")
_CONFLICTS = {
    "an event that is stored": Batch(events=[_SEEN]),
    "one event twice": Batch(events=[event("twin"), event("twin")]),
    "a row that exists": Batch(created=[row("old", born=2)]),
    "a stale change": Batch(changed=[_OLD]),
    "a change that skips a revision": Batch(changed=[successor(_OLD, revision=7)]),
    "a change to an earlier life": Batch(changed=[successor(_OLD, born=0)]),
    "a change to no row": Batch(changed=[successor(row("absent"))]),
    "a stale removal": Batch(removed=[_OLD]),
    "the removal of an earlier life": Batch(removed=[successor(_OLD, born=0)]),
    "the removal of no row": Batch(removed=[successor(row("absent"))]),
    "work with no claim": Batch(worked=[successor(_OLD)]),
    "routing an event that is not kept": Batch(routed=[Kept("s", _SEEN, position=2**40)]),
    "an old generation": Batch(generation=0),
    "a saga with a kept event": Batch(none_kept_for=["other", "waiting"]),
}


class Commits:
    def test_a_new_store_is_empty(self, open_store: Opener) -> None:
        store = open_store()
        store.commit(Batch())
        assert (store.load([("s", "a")]), store.load([]), store.journal([])) == ([], [], [])
        assert store.seen([("shop", "e")]) == store.seen([]) == set()
        assert not any([logged(store), store.groups(), store.editions(), store.count(Query())])
        assert store.poll(store.join(), SCOPE, [quota(10)]) == NO_WORK

    @pytest.mark.parametrize("durable", [True, False])
    def test_every_field_reads_back_after_reopening(
        self, open_store: Opener, durable: bool
    ) -> None:
        text, far = '{"z":  1.10, "a": "\\u0000 \u00e9"}', 2**62 + 1
        full = row("full", born=far, version=2, status=PARKED, step="pay", requirements=text)
        full = replace(full, changed=-far, due=far, state=text, held=4, progress=text)
        full = replace(full, ready=-far, queue=text, delayed=True, needs=3)
        bare = row("bare", state=None)
        rich = event("rich", body=text, time=-far, correlation="c", causation="d", headers=text)
        events = [rich, event("plain", source="", arrived=far)]
        entries = [replace(entry(full, 1, rich), doc=text), entry(full, 2, events[1])]
        first = open_store()
        first.commit(Batch(events, entries, [full, bare], durable=durable))
        first.close()
        store = open_store()
        assert sorted(store.load([full.key, ("s", "absent"), bare.key])) == [bare, full]
        assert store.load([full.key])[0].delayed is True
        assert store.load([bare.key])[0].repeatable is False
        assert journal(store, full) == entries
        assert logged(store) == events

    def test_a_change_replaces_the_row(self, open_store: Opener) -> None:
        store = filled(open_store, old := row("a", due=5))
        new = successor(old, version=1, status=COMPLETED, step="x", requirements="[1]")
        new = replace(new, changed=20, due=None, state="2", held=1, progress="[]")
        new = replace(new, ready=7, queue="q", delayed=True, needs=1)
        store.commit(Batch(changed=[new], entries=[entry(new, 1)]))
        assert stored(open_store(), old) == new

    @pytest.mark.parametrize("conflict", _CONFLICTS)
    def test_a_conflict_refuses_the_whole_batch(self, open_store: Opener, conflict: str) -> None:
        kept, doomed, new = row("kept"), row("doomed", version=1), row("new", version=1)
        store, bad, fresh = open_store(), _CONFLICTS[conflict], event("fresh")
        store.register(Edition("s", 1, "{}", generation=1))
        store.commit(Batch([_SEEN], [entry(doomed, 1)], [_OLD, kept, doomed]))
        store.commit(Batch(kept=[Kept("waiting", _SEEN), Kept("s", _SEEN)]))
        routed = store.kept("s", 1)

        def batch(more: Batch) -> Batch:
            return Batch(
                events=[fresh, *more.events],
                entries=[entry(new, 1, fresh)],
                created=[new, *more.created],
                changed=[successor(kept, ready=1), *more.changed],
                worked=more.worked,
                removed=[successor(doomed), *more.removed],
                kept=[Kept("t", fresh)],
                routed=[*routed, *more.routed],
                generation=1 if more.generation is None else more.generation,
                none_kept_for=more.none_kept_for,
                worker=store.join(),
            )

        with pytest.raises(ConflictError):
            store.commit(batch(bad))
        assert store.select(Query(), 10) == [doomed, kept, _OLD]
        assert (logged(store), store.seen([fresh.key])) == ([_SEEN], set())
        assert (journal(store, new), journal(store, doomed)) == ([], [entry(doomed, 1)])
        assert store.count_kept() == {"waiting": 1, "s": 1}
        store.commit(batch(Batch()))
        assert store.count_kept() == {"waiting": 1, "t": 1}
        assert stored(store, new) == new

    def test_a_removed_row_takes_its_journal_and_can_be_made_anew(self, open_store: Opener) -> None:
        store, old, cause = open_store(), row("a", version=1, due=1, ready=1), event("e")
        store.commit(Batch([cause], [entry(old, 1, cause)], [old]))
        store.commit(Batch(removed=[successor(old)]))
        assert (stored(store, old), journal(store, old), logged(store)) == (None, [], [cause])
        assert store.poll(store.join(), SCOPE, [quota(10)]) == NO_WORK
        new = row("a", born=2, version=1)
        store.commit(Batch(created=[new], entries=[entry(new, 1)]))
        assert (journal(store, old), journal(store, new)) == ([], [entry(new, 1)])

    def test_an_event_is_known_by_its_source_and_id_together(self, open_store: Opener) -> None:
        store, keys = open_store(), [("a", "bc"), ("ab", "c"), ("", "abc"), ("b", "bc")]
        store.commit(Batch([event(id, source=source) for source, id in keys]))
        assert store.seen([*keys, ("a", "c"), ("bc", "a")]) == set(keys)

    def test_each_span_gets_its_own_entries_in_order(self, open_store: Opener) -> None:
        store, cause = open_store(), event("e")
        a, b = row("a", version=12), row("a", saga="t", version=1)
        lines = [entry(a, n, cause if n % 2 else None) for n in range(1, 13)]
        store.commit(Batch([cause], [*lines, entry(b, 1, cause)], [a, b]))
        spans = [(b, 1, 1), (a, 8, 11), (row("absent"), 1, 5), (a, 12, 99), (a, 3, 2), (a, 8, 11)]
        assert store.journal(
            [Span(*of.key, of.born, first, last) for of, first, last in spans]
        ) == [
            [entry(b, 1, cause)],
            *(lines[7:11], [], lines[11:], [], lines[7:11]),
        ]

    def test_the_log_is_paged_in_the_order_of_commits(self, open_store: Opener) -> None:
        store = open_store()
        events = [event(f"e{9 - n}", arrived=-n, correlation="xy"[n % 2]) for n in range(7)]
        store.commit(Batch(events[:4]))
        store.commit(Batch(events[4:]))
        whole = store.log(0, 100)
        assert [each for _, each in whole] == events
        assert [store.log(after, 3) for after in (0, whole[2][0])] == [whole[:3], whole[3:6]]
        assert store.log(whole[-1][0], 3) == []
        assert store.log(whole[0][0], 2, "x") == [whole[2], whole[4]]

    def test_odd_text_stays_as_it_is_and_apart(self, open_store: Opener) -> None:
        rows = [row(text, step=text, version=1, ready=n) for n, text in enumerate(ODD_TEXT)]
        events = [event(text, source=text, correlation=text) for text in ODD_TEXT]
        entries = [entry(of, 1, cause) for of, cause in zip(rows, events, strict=True)]
        store = open_store()
        store.commit(Batch(events, entries, rows))
        assert sorted(store.load([each.key for each in rows])) == sorted(rows)
        assert store.seen([each.key for each in events]) == {each.key for each in events}
        for of, line, cause in zip(rows, entries, events, strict=True):
            assert (stored(store, of), journal(store, of)) == (of, [line])
            assert [each for _, each in store.log(0, 100, cause.correlation)] == [cause]
            assert store.select(Query(step=of.step), 100) == [of]

    def test_a_large_batch_and_a_large_state_are_stored(self, open_store: Opener) -> None:
        rows = [row(f"{n:04}") for n in range(3000)]
        rows[0] = replace(rows[0], state=f'"{"x" * 2**20}"')
        store = filled(open_store, *rows)
        assert sorted(store.load([each.key for each in rows])) == rows

    def test_a_load_is_refused_if_its_rows_are_too_large_together(self, open_store: Opener) -> None:
        rows = [row("a", state='"' + "x" * 96 + '"'), row("b", state=None, progress='"\u00e9"')]
        store = filled(open_store, *rows)
        keys = [("s", "a"), ("s", "b"), ("s", "absent")]
        assert sorted(store.load(keys, max_bytes=104)) == rows
        with pytest.raises(RefusedError):
            store.load(keys, max_bytes=103)
        assert store.load(keys[1:], max_bytes=4) == rows[1:]
        assert store.load(keys[2:], max_bytes=0) == []

    def test_reserving_outdates_other_copies_and_changes_nothing_else(
        self, open_store: Opener
    ) -> None:
        old = row("a", ready=1, due=2, delayed=True)
        store = filled(open_store, old, row("b"))
        assert store.reserve([]) == []
        assert store.reserve([old.key, ("s", "absent")]) == [successor(old)]
        assert open_store().select(Query(), 10) == [successor(old), row("b")]
        with pytest.raises(ConflictError):
            store.commit(Batch(changed=[successor(old)]))
        store.commit(Batch(changed=[successor(successor(old))]))

    def test_no_row_is_locked_once_its_commit_is_over(self, open_store: Opener) -> None:
        store = filled(open_store, row("a"))
        keys = [("s", "a"), ("s", "absent")]
        assert store.locked([]) == store.locked(keys) == store.locked(keys, again=True) == set()
        assert store.select(Query(), 10) == [row("a")]

    def test_racing_reservations_each_get_a_revision_of_their_own(self, open_store: Opener) -> None:
        def reserve(store: Store, racer: int) -> list[int]:
            revisions: list[int] = []
            while len(revisions) < 10:
                with suppress(LockedError):
                    (reserved,) = store.reserve([("s", "a")])
                    revisions.append(reserved.revision)
            return revisions

        filled(open_store, row("a"))
        assert sorted(chain(*race(open_store, reserve))) == list(range(2, 42))

    def test_a_generation_is_registered_once(self, open_store: Opener) -> None:
        editions = [
            Edition("t", 1, "{}", generation=1),
            Edition("s", 2, "[]", generation=2),
            Edition("s", 1, "{}", generation=3),
            Edition("s", 2, "[]", generation=4, retired=True),
        ]
        store = open_store()
        for each in editions:
            store.register(each)
        with pytest.raises(ConflictError):
            store.register(Edition("u", 1, "null", generation=4))
        assert open_store().editions() == editions

    def test_a_batch_holds_only_until_a_later_registration(self, open_store: Opener) -> None:
        store = open_store()
        store.commit(Batch([event("a")], generation=0))
        open_store().register(Edition("s", 1, "{}", generation=1))
        for stale in (Batch([event("b")], generation=0), Batch(generation=0)):
            with pytest.raises(ConflictError):
                store.commit(stale)
        store.commit(Batch([event("b")], generation=1))
        store.commit(Batch([event("c")]))

    def test_work_that_another_process_commits_is_noticed(self, open_store: Opener) -> None:
        store = open_store()
        store.poll(store.join(), SCOPE, [])
        before, deadline = store.changes(), monotonic() + 30
        filled(open_store, row("a", ready=1))
        while store.changes() == before and monotonic() < deadline:
            sleep(0.01)  # The news may have to cross a network.
        assert store.changes() != before

    def test_one_of_racing_creators_wins(self, open_store: Opener) -> None:
        def create(store: Store, racer: int) -> list[tuple[str, int]]:
            won = []
            for id in map(str, range(15)):
                with suppress(ConflictError):
                    store.commit(Batch([event(f"{id}-{racer}")], created=[row(id, born=racer)]))
                    won.append((id, racer))
            return won

        winners, store = sorted(chain(*race(open_store, create))), open_store()
        assert [(each.id, each.born) for each in store.select(Query(), 100)] == winners
        assert len(logged(store)) == len(winners) == 15

    def test_racing_writers_lose_no_change(self, open_store: Opener) -> None:
        def bump(store: Store, racer: int) -> None:
            for _ in range(10):
                while True:
                    # Racers name the rows in opposite orders, as a deadlock would need.
                    old = sorted(store.load([("s", "a"), ("s", "b")]), reverse=bool(racer % 2))
                    new = [successor(each, version=each.version + 1) for each in old]
                    with suppress(ConflictError):
                        store.commit(Batch([], [entry(of, of.version) for of in new], [], new))
                        break

        store = filled(open_store, row("a"), row("b"))
        race(open_store, bump)
        for each in (row("a"), row("b")):
            assert stored(store, each) == replace(each, revision=41, version=40)
            assert [line.position for line in journal(store, each)] == list(range(1, 41))

    def test_paging_the_log_while_others_write_repeats_nothing(self, open_store: Opener) -> None:
        def write(store: Store, racer: int) -> None:
            for n in range(15):
                store.commit(Batch([event(f"{racer}-{n}-{k}") for k in range(1 + 9 * (racer % 2))]))

        store, writers = open_store(), Thread(target=race, args=(open_store, write))
        writers.start()
        read = store.log(0, 1000)
        while True:
            finished = not writers.is_alive()
            read += store.log(read[-1][0] if read else 0, 1000)
            if finished:
                break
            writers.join(0.001)
        whole = store.log(0, 1000)
        assert len(whole) == 330
        # An event may commit after one with a higher position, and so be missed by a live reader.
        positions = {position for position, _ in read}
        assert read == [item for item in whole if item[0] in positions]
        assert read[-1] == whole[-1]
