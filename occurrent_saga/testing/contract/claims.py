"""A ready row goes to one live worker that can serve it, and only that worker can finish it."""

import pytest
from msgspec.structs import replace

from ...model.errors import ConflictError
from ...stores.interface import Batch, Scope, Store, Work
from .samples import (
    ODD_TEXT,
    SCOPE,
    Opener,
    entry,
    filled,
    ids,
    race,
    row,
    stored,
    successor,
)


class Claims:
    def test_workers_are_told_apart_and_hold_their_claims(self, open_store: Opener) -> None:
        store, other = open_store(), open_store()
        first, second, third = store.join(), store.join(), other.join()
        assert len({first, second, third}) == 3
        store.leave(first)
        assert store.holds(second) and other.holds(third) and not store.holds(first)

    def test_a_poll_claims_what_is_ready_earliest_first(self, open_store: Opener) -> None:
        a, b, c = row("a", ready=30), row("b", ready=-(2**59)), row("c", ready=20)
        store = filled(open_store, a, b, c, row("d", ready=31), row("idle", due=99))
        worker = store.join()
        claimed = [replace(each, owner=worker) for each in (b, c, a)]
        assert store.poll(worker, SCOPE, 30, 0) == Work([], b.ready, 99)
        assert store.poll(worker, SCOPE, 30, 2) == Work(claimed[:2], 30, 99)
        assert store.poll(worker, SCOPE, 30, 2) == Work(claimed[2:], 31, 99)
        assert store.poll(worker, SCOPE, 30, 2) == Work([], 31, 99)
        assert stored(store, a) == claimed[2]

    def test_a_claim_keeps_other_workers_off_until_its_owner_leaves(
        self, open_store: Opener
    ) -> None:
        store, other = filled(open_store, row("a", ready=1, due=50)), open_store()
        first, second = store.join(), other.join()
        store.poll(first, SCOPE, 10, 10)
        assert other.poll(second, SCOPE, 2**60, 10) == Work([], None, 50)
        store.leave(first)
        assert other.poll(second, SCOPE, 10, 10).rows == [row("a", ready=1, due=50, owner=second)]

    def test_a_release_gives_up_only_that_workers_other_claims(self, open_store: Opener) -> None:
        store = filled(open_store, *(row(id, ready=n) for n, id in enumerate("abcd")))
        first, second, third = store.join(), store.join(), store.join()
        store.poll(first, SCOPE, 10, 3)
        store.poll(second, SCOPE, 10, 1)
        store.release(first, {("s", "b")})
        assert ids(store.poll(third, SCOPE, 10, 10).rows) == ["a", "c"]
        store.release(first, ())
        assert ids(store.poll(third, SCOPE, 10, 10).rows) == ["b"]

    def test_a_release_covers_a_row_that_is_no_longer_ready(self, open_store: Opener) -> None:
        store = filled(open_store, old := row("a", ready=1))
        worker = store.join()
        store.poll(worker, SCOPE, 10, 1)
        store.commit(Batch(changed=[idle := successor(old, ready=None)]))
        store.release(worker, ())
        store.commit(Batch(changed=[successor(idle, ready=2)]))
        assert ids(store.poll(worker, SCOPE, 10, 1).rows) == ["a"]

    def test_claims_on_odd_ids_can_be_kept(self, open_store: Opener) -> None:
        store = filled(open_store, *(row(text, ready=n) for n, text in enumerate(ODD_TEXT)))
        worker = store.join()
        assert ids(store.poll(worker, SCOPE, 100, 100).rows) == list(ODD_TEXT)
        store.release(worker, [("s", text) for text in ODD_TEXT[::2]])
        assert ids(store.poll(worker, SCOPE, 100, 100).rows) == list(ODD_TEXT[1::2])

    @pytest.mark.parametrize("journalled", [True, False])
    def test_work_keeps_or_ends_its_claim(self, open_store: Opener, journalled: bool) -> None:
        store = filled(open_store, row("a", ready=1))
        worker, rival = store.join(), store.join()
        (new,) = store.poll(worker, SCOPE, 10, 1).rows
        for owner, claimable in ((worker, []), (None, ["a"])):
            new = successor(new, owner=owner, ready=5, needs=2, review=True, ledger=f'"{owner}"')
            if journalled:
                new = replace(new, version=new.version + 1, state=f'"{owner}"', due=new.revision)
            entries = [entry(new, new.version)] if journalled else []
            store.commit(Batch(worked=[new], entries=entries, worker=worker))
            assert stored(store, new) == new
            assert ids(store.poll(rival, Scope({"s": 2}, reviews=True), 10, 1).rows) == claimable

    def test_a_change_leaves_the_claim_alone_and_makes_work_stale(self, open_store: Opener) -> None:
        store = filled(open_store, old := row("a", ready=1))
        worker, rival = store.join(), store.join()
        (claimed,) = store.poll(worker, SCOPE, 10, 1).rows
        store.commit(Batch(changed=[successor(old, ready=2)]))
        assert stored(store, old) == successor(old, ready=2, owner=worker)
        assert store.poll(rival, SCOPE, 10, 1).rows == []
        with pytest.raises(ConflictError):
            store.commit(Batch(worked=[successor(claimed, owner=None)], worker=worker))
        assert stored(store, old) == successor(old, ready=2, owner=worker)

    def test_a_change_cannot_bring_back_a_claim(self, open_store: Opener) -> None:
        store = filled(open_store, row("a", ready=1))
        worker = store.join()
        (claimed,) = store.poll(worker, SCOPE, 10, 1).rows
        store.release(worker, ())
        store.commit(Batch(changed=[successor(claimed)]))
        assert ids(store.poll(store.join(), SCOPE, 10, 1).rows) == ["a"]

    @pytest.mark.parametrize("how", ["released", "left"])
    def test_a_worker_that_lost_its_claim_is_fenced_off(self, open_store: Opener, how: str) -> None:
        store, other = filled(open_store, row("a", ready=1)), open_store()
        first, second = store.join(), other.join()
        (claimed,) = store.poll(first, SCOPE, 10, 1).rows
        store.leave(first) if how == "left" else store.release(first, ())
        other.poll(second, SCOPE, 10, 1)
        done = successor(claimed, ready=None, owner=None)
        with pytest.raises(ConflictError):
            store.commit(Batch(worked=[done], created=[row("b")], worker=first))
        assert stored(store, row("b")) is None
        other.commit(Batch(worked=[done], worker=second))
        assert stored(store, done) == done

    def test_a_worker_sees_only_the_sagas_and_editions_it_has(self, open_store: Opener) -> None:
        store = filled(
            open_store,
            row("foreign", saga="u", ready=1, due=1),
            row("newer", needs=3, ready=2, due=2),
            row("ours", needs=2, ready=3, due=3),
            row("also", saga="t", ready=4, due=4),
            row("later", saga="t", needs=1, ready=5, due=5),
        )
        worker, scope = store.join(), Scope({"s": 2, "t": 0})
        assert store.poll(worker, Scope({}), 10, 10) == Work([], None, None)
        assert store.due(Scope({}), 10, 10) == []
        assert store.due(scope, 10, 10) == [("s", "ours", 3), ("t", "also", 4)]
        work = store.poll(worker, scope, 10, 10)
        assert (ids(work.rows), work.ready, work.due) == (["ours", "also"], None, 3)

    def test_only_a_worker_that_reconciles_claims_a_review(self, open_store: Opener) -> None:
        store = filled(open_store, row("a", ready=1, review=True, due=7), row("b", ready=2))
        worker = store.join()
        assert store.poll(worker, SCOPE, 0, 10) == Work([], 2, 7)
        assert ids(store.poll(worker, Scope({"s": 0}, reviews=True), 10, 10).rows) == ["a", "b"]

    def test_due_rows_come_earliest_first_claimed_or_not(self, open_store: Opener) -> None:
        a, b, c = row("a", due=30), row("b", due=10, ready=1), row("c", due=20)
        store = filled(open_store, a, b, c, row("d", due=31), row("e"))
        store.poll(store.join(), SCOPE, 10, 10)
        assert store.due(SCOPE, 30, 10) == [("s", "b", 10), ("s", "c", 20), ("s", "a", 30)]
        assert store.due(SCOPE, 30, 1) == [("s", "b", 10)]
        moved = [successor(b, version=1, due=None), successor(a, version=1, due=5)]
        store.commit(Batch(changed=moved, entries=[entry(each, 1) for each in moved]))
        assert store.due(SCOPE, 30, 10) == [("s", "a", 5), ("s", "c", 20)]

    def test_racing_workers_never_share_a_row(self, open_store: Opener) -> None:
        def claim(store: Store, _: int) -> list[str]:
            worker, claimed = store.join(), []
            while rows := store.poll(worker, SCOPE, 1000, 3).rows:
                claimed += ids(rows)
            return claimed

        rows = [row(f"{n:03}", ready=n) for n in range(120)]
        filled(open_store, *rows)
        assert sorted(id for claimed in race(open_store, claim) for id in claimed) == ids(rows)
