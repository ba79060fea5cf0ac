"""Listing, counting, grouping and pruning."""

import pytest
from msgspec.structs import replace

from ...model.errors import ConflictError
from ...stores.interface import Store
from ...stores.values import (
    ACTIVE,
    COMPLETED,
    EARLY,
    ENDED,
    GONE,
    IN_LANES,
    PARKED,
    Batch,
    Count,
    IdPattern,
    Order,
    Query,
    Queue,
    Row,
)
from .samples import (
    ODD_TEXT,
    Opener,
    entry,
    event,
    filled,
    groups_of,
    ids,
    journal,
    logged,
    row,
    stored,
    successor,
)


def _with_history(open_store: Opener, *rows: Row) -> Store:
    """Each row gets one journal entry, which names an event of the same id and age."""
    store, events = open_store(), [event(each.id, arrived=each.changed) for each in rows]
    entries = [entry(of, 1, cause) for of, cause in zip(rows, events, strict=True)]
    store.commit(Batch(events, entries, list(rows)))
    return store


class Queries:
    def test_each_part_of_a_query_narrows_it(self, open_store: Opener) -> None:
        store = filled(
            open_store,
            row("a", step="pay", changed=1, due=5),
            row("b", status=PARKED, step="pay", requirements="[1]", changed=2, ready=5),
            row("c", status=COMPLETED, changed=3, ready=6, delayed=True),
            row("d", status=EARLY),
            row("e", status=GONE),
            row("f", saga="t", step="ship", due=6),
        )
        for query, expected in {
            Query(): "abcf",
            Query(statuses=(EARLY, GONE)): "de",
            Query(saga="t"): "f",
            Query(step="pay"): "ab",
            Query(step=""): "c",
            Query(requirements="[1]"): "b",
            Query(id_prefix="c"): "c",
            Query(id_prefix=""): "abcf",
            Query(changed_by=2): "ab",
            Query(changed_by=0): "",
            Query(due_by=5): "a",
            Query(ready_by=5): "b",
            Query(due_by=6): "af",
            Query(ready_by=6): "bc",
            Query(ready_by=6, delayed=False): "b",
            Query(ready_by=6, delayed=True): "c",
            Query(ready_by=5, delayed=True): "",
            Query(statuses=(ACTIVE,), saga="s", step="pay", changed_by=9, due_by=9): "a",
        }.items():
            assert ids(store.select(query, 10)) == list(expected), query
            assert store.count(query) == len(expected), query

    @pytest.mark.parametrize("saga", [None, "s"])
    def test_pages_follow_the_order_of_code_points(
        self, open_store: Opener, saga: str | None
    ) -> None:
        rows = [row(text, saga=name) for text in ODD_TEXT for name in ("s", "T", "t")]
        store, query = filled(open_store, *rows), Query(saga=saga)
        expected = sorted(each for each in rows if saga in (None, each.saga))
        for start in range(0, len(expected) + 7, 7):
            after = expected[:start][-1].key if start else None
            assert store.select(query, 7, after) == expected[start : start + 7]

    def test_a_pattern_takes_every_character_as_plain_text(self, open_store: Opener) -> None:
        texts = [*ODD_TEXT, *"*?[]^-.\\", "a]", "x\n", "xA\u3000y"]
        store = filled(open_store, *map(row, set(texts)))
        patterns = [tuple(text) for text in texts] + [
            ("^]-",),
            ("^a",),
            ("z-A",),
            ("aA", " \u3000"),
        ]
        for choices in patterns:
            for whole in (False, True):
                query = Query(id_pattern=IdPattern(choices, whole))
                expected = sorted(text for text in set(texts) if query.matches(row(text)))
                assert ids(store.select(query, 100)) == expected, query
        assert (
            ids(store.select(Query(id_pattern=IdPattern(("aA", " \u3000", "y"))), 9)) == texts[-1:]
        )

    def test_rows_are_found_and_paged_by_their_last_progress(self, open_store: Opener) -> None:
        rows = [
            row("parked", changed=9, trouble="parked|a|", progressed=1),
            row("unsent", changed=9, ready=2),
            row("idle", changed=3, held=1),
            row("retry", changed=9, ready=1, delayed=True, trouble="retrying|", progressed=3),
            row("z", changed=9, trouble="parked|a|", progressed=3),
            row("idle", saga="t", changed=3),
            row("lanes", changed=4, ready=1, queue=IN_LANES),
            row("sent", changed=1, progressed=5),
        ]
        store = filled(open_store, *rows)
        assert [store.count(Query(stalled_by=3), most) for most in (None, 7, 2)] == [6, 6, 2]
        assert store.select(Query(has_held=True), 9) == [rows[2]]
        for query, by_age, expected in (
            (Query(), True, rows),
            (Query(), False, sorted(rows)),
            (Query(trouble_prefix="parked|"), True, [rows[0], rows[4]]),
        ):
            for backwards in (False, True):
                order = Order(by_age=by_age, backwards=backwards)
                listed = expected[::-1] if backwards else expected
                for start, after in enumerate([None, *map(order.place_of, listed)]):
                    assert store.page(query, order, 2, after) == listed[start : start + 2]
        assert store.count_troubles() == {("s", "parked|a|"): (2, 1), ("s", "retrying|"): (1, 3)}
        at_once = {Queue("s", "", False): Count(1, 2), Queue("s", IN_LANES, False): Count(1, 1)}
        assert store.count_ready(0) == at_once
        assert store.count_ready(1) == at_once | {Queue("s", "", True): Count(1, 1)}

    def test_a_prefix_is_plain_text(self, open_store: Opener) -> None:
        store = filled(open_store, *map(row, ODD_TEXT))
        for prefix in ODD_TEXT:
            expected = sorted(text for text in ODD_TEXT if text.startswith(prefix))
            assert ids(store.select(Query(id_prefix=prefix), 100)) == expected

    def test_a_prefix_may_end_at_any_code_point(self, open_store: Opener) -> None:
        last = "\U0010ffff"
        texts = ["a", f"a{last}", f"a{last}z", "b", "\ud7ff", "\ud7ffz", "\ue000", last, last * 2]
        store = filled(open_store, *map(row, texts))
        for prefix in texts:
            expected = [text for text in texts if text.startswith(prefix)]
            assert ids(store.select(Query(saga="s", id_prefix=prefix), 100)) == expected

    def test_pages_of_a_prefix_follow_rows_as_they_come_and_go(self, open_store: Opener) -> None:
        rows = [row(f"k{number * 7 % 3000:04}") for number in range(3000)]
        others = [row("j"), row("l"), row("k1", saga="r"), row("k1", saga="t")]
        store = filled(open_store, *rows[:400], *others, row("k2", status=GONE))
        query = Query(saga="s", id_prefix="k")
        assert store.select(query, 5000) == sorted(rows[:400])
        store.commit(Batch(created=rows[400:]))
        assert store.select(query, 5000) == sorted(rows)
        gone = [each for each in rows if "k0400" < each.id < "k2100"]
        store.commit(Batch(removed=list(map(successor, gone))))
        store.commit(Batch(created=gone[:1]))
        left = sorted({*rows} - {*gone[1:]})
        keys = [("s", id) for id in ("a", "k", "k0000", "k0500", "k2500", "k2999", "l")]
        for after in (*keys, ("r", "z"), ("t", "a")):
            expected = [each for each in left if each.key > after]
            assert store.select(query, 600, after) == expected[:600], after

    def test_groups_are_those_that_some_row_has_now(self, open_store: Opener) -> None:
        rows = [row("a"), row("b"), row("c", step="x"), row("d", step="x", requirements="[1]")]
        rows += [row("e", saga="t"), row("f", status=EARLY), row("g", status=GONE, requirements="")]
        store = filled(open_store, *rows)
        assert sorted(store.groups()) == groups_of(rows)
        moved = successor(rows[2], version=1, status=PARKED)
        removed = list(map(successor, [rows[0], *rows[3:]]))
        store.commit(Batch(changed=[moved], entries=[entry(moved, 1)], removed=removed))
        assert sorted(store.groups()) == [(ACTIVE, "s", "", "[]"), (PARKED, "s", "x", "[]")]

    def test_pruning_empties_only_old_rows_with_nothing_left_to_do(
        self, open_store: Opener
    ) -> None:
        old = row("old", version=1, status=COMPLETED, held=2)
        kept = [
            replace(old, id="active", status=ACTIVE),
            replace(old, id="parked", status=PARKED),
            replace(old, id="recent", changed=11),
            replace(old, id="unsent", ready=1),
        ]
        store = _with_history(open_store, old, *kept)
        assert store.prune(10, None) == 1
        assert stored(store, old) == replace(old, state=None, held=0)
        assert journal(store, old) == []
        for each in kept:
            cause = event(each.id, arrived=each.changed)
            assert stored(store, each) == each
            assert journal(store, each) == [entry(each, 1, cause)]
        assert [each.id for each in logged(store)] == ids(kept)
        assert store.prune(10, None) == 0

    def test_pruning_treats_every_outcome_alike(self, open_store: Opener) -> None:
        ended = [row(status, version=1, status=status) for status in sorted(ENDED)]
        store = _with_history(open_store, *ended)
        assert store.prune(10, None) == len(ended)
        assert store.select(Query(), 10) == [replace(each, state=None) for each in ended]
        assert store.prune(10, 10) == len(ended)
        assert store.select(Query(), 10) == []

    def test_pruning_deletes_early_and_gone_rows(self, open_store: Opener) -> None:
        early, gone = row("early", version=1, status=EARLY), row("gone", version=1, status=GONE)
        recent = replace(early, id="recent", changed=11)
        store = _with_history(open_store, early, gone, recent)
        assert store.prune(10, None) == 2
        assert store.select(Query(statuses=(EARLY, GONE)), 10) == [recent]
        assert journal(store, early) == journal(store, gone) == []

    def test_an_early_row_stays_for_as_long_as_its_saga_holds_events(
        self, open_store: Opener
    ) -> None:
        early = row("held", version=1, status=EARLY, changed=6)
        store = _with_history(
            open_store,
            early,
            replace(early, id="expired", changed=5),
            replace(early, id="gone", status=GONE),
            replace(early, id="unnamed", saga="t"),
            replace(early, id="recent", saga="u", changed=11),
        )
        assert store.prune(10, 10, {"s": 5, "u": 99}) == 3
        assert ids(store.select(Query(statuses=(EARLY, GONE)), 10)) == ["held", "recent"]
        assert [each.id for each in logged(store)] == ["held", "recent"]

    def test_held_events_are_summed_by_saga_and_status(self, open_store: Opener) -> None:
        store = filled(
            open_store,
            row("a", status=EARLY, held=2),
            row("b", status=EARLY, held=3),
            row("c", held=1),
            row("d", status=PARKED),
            row("e", saga="t", held=4),
        )
        assert store.count_held() == {("s", EARLY): 5, ("s", ACTIVE): 1, ("t", ACTIVE): 4}

    def test_what_is_pruned_is_still_known_until_it_is_forgotten(self, open_store: Opener) -> None:
        older, old = (row(f"r{n}", version=1, status=COMPLETED, changed=n) for n in (5, 6))
        store, keys = _with_history(open_store, older, old), [("shop", "r5"), ("shop", "r6")]
        assert store.prune(10, None) == 2
        assert store.seen(keys) == set(keys)
        with pytest.raises(ConflictError):
            store.commit(Batch([event("r5")]))
        assert store.prune(10, 5) == 1
        assert (ids(store.select(Query(), 10)), store.seen(keys)) == (["r6"], {keys[1]})
        store.commit(Batch([event("r5")], created=[row("r5")]))
        assert logged(store) == [event("r5")]

    def test_an_event_outlives_pruning_while_any_journal_names_it(self, open_store: Opener) -> None:
        done, live = row("done", version=1, status=COMPLETED), row("live", version=1)
        shared, loose, recent = event("shared"), event("loose"), event("recent", arrived=11)
        store, entries = open_store(), [entry(done, 1, shared), entry(live, 1, shared)]
        store.commit(Batch([loose, shared, recent], entries, [done, live]))
        positions = store.log(0, 10)
        store.prune(10, 10)
        assert journal(store, live) == [entries[1]]
        assert store.log(0, 10) == positions[1:]

    def test_log_positions_are_not_used_again_after_pruning(self, open_store: Opener) -> None:
        store = open_store()
        store.commit(Batch([event("a"), event("b")]))
        last = store.log(0, 10)[-1][0]
        store.prune(10, 10)
        store.commit(Batch([event("c")]))
        assert [each for _, each in store.log(last, 10)] == [event("c")]
