"""A ready row goes to one live worker that can serve it, and only that worker can finish it."""

from itertools import chain

import pytest
from msgspec.structs import replace

from ...model.errors import ConflictError
from ...stores.interface import Store
from ...stores.values import RECONCILE, Batch, Queue, Work
from .samples import (
    NO_WORK,
    ODD_TEXT,
    QUEUE,
    SCOPE,
    Opener,
    claim_of,
    entry,
    filled,
    ids,
    quota,
    race,
    row,
    stored,
    successor,
    take,
)


class Claims:
    def test_workers_are_told_apart_and_hold_their_claims(self, open_store: Opener) -> None:
        store, other = open_store(), open_store()
        first, second, third = store.join(), store.join(), other.join()
        assert len({first, second, third}) == 3
        store.leave(first)
        assert store.holds(second) and other.holds(third) and not store.holds(first)
        assert store.live_workers() == other.live_workers() == {second, third}

    def test_a_poll_claims_what_is_ready_earliest_first(self, open_store: Opener) -> None:
        a, b, c = row("a", ready=30), row("b", ready=-(2**59)), row("c", ready=20)
        store = filled(open_store, a, b, c, row("d", ready=31), row("idle", due=99))
        worker = store.join()
        first, second = [claim_of(b), claim_of(c)], [claim_of(a)]
        assert store.poll(worker, SCOPE, []) == Work([], {QUEUE: -(2**59)}, 99)
        assert store.poll(worker, SCOPE, [quota(0)]) == Work([], {QUEUE: -(2**59)}, 99)
        assert store.poll(worker, SCOPE, [quota(2, until=30)]) == Work(first, {QUEUE: 30}, 99)
        assert store.poll(worker, SCOPE, [quota(2, until=30)]) == Work(second, {QUEUE: 31}, 99)
        assert store.poll(worker, SCOPE, [quota(2, until=30)]) == Work([], {QUEUE: 31}, 99)
        assert stored(store, a) == replace(a, owner=worker)

    def test_each_queue_has_its_own_head_and_its_own_quota(self, open_store: Opener) -> None:
        queues = [
            Queue(saga, name, delayed)
            for saga in ("s", "t")
            for name in ("", RECONCILE, "Ship")
            for delayed in (False, True)
        ]
        rows = [
            row(f"{ready}", saga=saga, queue=name, delayed=delayed, ready=ready)
            for number, (saga, name, delayed) in enumerate(queues)
            for ready in (number, number + 100)
        ]
        store = filled(open_store, *rows)
        worker, scope = store.join(), {"s": 0, "t": 0}
        heads = {queue: number for number, queue in enumerate(queues)}
        assert store.poll(worker, scope, []).queues == heads
        quotas = [quota(5, queue=queues[9]), quota(1, queue=queues[2]), quota(5, 50, queues[3])]
        work = store.poll(worker, scope, quotas)
        assert ids(work.claims) == ["2", "3", "9", "109"]
        del heads[queues[9]]
        assert work.queues == heads | {queues[2]: 102, queues[3]: 103}

    def test_queues_and_sagas_with_odd_names_stay_apart(self, open_store: Opener) -> None:
        names = [text[:100] for text in ODD_TEXT]
        rows = [row("a", saga=name, queue=name, ready=n) for n, name in enumerate(names)]
        store = filled(open_store, *rows)
        worker, scope = store.join(), dict.fromkeys(names, 0)
        heads = {Queue(name, name, False): n for n, name in enumerate(names)}
        assert store.poll(worker, scope, []).queues == heads
        work = store.poll(worker, scope, [quota(9, queue=queue) for queue in heads])
        assert work == Work(list(map(claim_of, rows)), {}, None)

    def test_a_row_that_moves_to_another_queue_leaves_the_first(self, open_store: Opener) -> None:
        store = filled(open_store, old := row("a", ready=1))
        store.commit(Batch(changed=[successor(old, queue="q", delayed=True)]))
        work = store.poll(store.join(), SCOPE, [quota(1)])
        assert work == Work([], {Queue("s", "q", True): 1}, None)

    @pytest.mark.parametrize("dead", [False, True])
    @pytest.mark.parametrize("asked", [False, True])
    def test_a_claim_tells_what_a_dead_owner_may_have_done(
        self, open_store: Opener, dead: bool, asked: bool
    ) -> None:
        store = filled(open_store, orphan := row("a", ready=1), released := row("b", ready=2))
        first, second = store.join(), store.join()
        store.poll(first, SCOPE, [quota(2, repeatable=dead)])
        assert stored(store, orphan) == replace(orphan, owner=first, repeatable=dead)
        store.release(first, [orphan.key])
        assert stored(store, released) == released
        store.leave(first)
        assert store.poll(second, SCOPE, [quota(2, repeatable=asked)]).claims == [
            claim_of(orphan, orphaned=True, repeatable=dead or asked),
            claim_of(released, repeatable=asked),
        ]
        assert stored(store, orphan) == replace(orphan, owner=second, repeatable=dead or asked)

    def test_a_worker_that_has_left_claims_nothing(self, open_store: Opener) -> None:
        store = filled(open_store, free := row("a", ready=1))
        store.leave(worker := store.join())
        assert take(store, worker) == []
        assert stored(store, free) == free

    def test_a_claim_keeps_other_workers_off_until_its_owner_leaves(
        self, open_store: Opener
    ) -> None:
        store, other = filled(open_store, row("a", ready=1, due=50)), open_store()
        first, second = store.join(), other.join()
        take(store, first, 10)
        assert other.poll(second, SCOPE, [quota(10, until=2**60)]) == Work([], {}, 50)
        store.leave(first)
        assert take(other, second, 10) == [row("a", ready=1, due=50, owner=second)]

    def test_a_release_gives_up_only_that_workers_other_claims(self, open_store: Opener) -> None:
        store = filled(open_store, *(row(id, ready=n) for n, id in enumerate("abcd")))
        first, second, third = store.join(), store.join(), store.join()
        take(store, first, 3)
        take(store, second, 1)
        store.release(first, {("s", "b")})
        assert ids(take(store, third, 10)) == ["a", "c"]
        store.release(first, ())
        assert ids(take(store, third, 10)) == ["b"]

    def test_a_release_covers_a_row_that_is_no_longer_ready(self, open_store: Opener) -> None:
        store = filled(open_store, old := row("a", ready=1))
        worker = store.join()
        take(store, worker, 1)
        store.commit(Batch(changed=[idle := successor(old, ready=None)]))
        store.release(worker, ())
        store.commit(Batch(changed=[successor(idle, ready=2)]))
        assert ids(take(store, worker, 1)) == ["a"]

    def test_claims_on_odd_ids_can_be_kept(self, open_store: Opener) -> None:
        store = filled(open_store, *(row(text, ready=n) for n, text in enumerate(ODD_TEXT)))
        worker = store.join()
        assert ids(take(store, worker, 100)) == list(ODD_TEXT)
        store.release(worker, [("s", text) for text in ODD_TEXT[::2]])
        assert ids(take(store, worker, 100)) == list(ODD_TEXT[1::2])

    @pytest.mark.parametrize("journalled", [True, False])
    def test_work_keeps_or_ends_its_claim(self, open_store: Opener, journalled: bool) -> None:
        store = filled(open_store, row("a", ready=1))
        worker, rival = store.join(), store.join()
        (new,) = take(store, worker, 1)
        for owner, claimable in ((worker, []), (None, ["a"])):
            new = successor(new, owner=owner, repeatable=bool(owner), progress=f'"{owner}"')
            new = replace(new, ready=5, queue="q", delayed=True, needs=2)
            if journalled:
                new = replace(new, version=new.version + 1, state=f'"{owner}"', due=new.revision)
            entries = [entry(new, new.version)] if journalled else []
            store.commit(Batch(worked=[new], entries=entries, worker=worker))
            assert stored(store, new) == new
            work = store.poll(rival, {"s": 2}, [quota(1, queue=Queue("s", "q", True))])
            assert ids(work.claims) == claimable

    def test_one_batch_holds_work_with_and_without_entries(self, open_store: Opener) -> None:
        store = filled(open_store, row("a", ready=1), row("b", ready=2), idle := row("c"))
        worker = store.join()
        a, b = (successor(each, owner=None, ready=None) for each in take(store, worker))
        a, c = replace(a, version=1, state="1"), successor(idle, version=1, state="3")
        store.commit(Batch([], [entry(a, 1), entry(c, 1)], [], [c], [a, b], worker=worker))
        assert sorted(store.load([a.key, b.key, c.key])) == [a, b, c]

    def test_a_change_leaves_the_claim_alone_and_makes_work_stale(self, open_store: Opener) -> None:
        store = filled(open_store, old := row("a", ready=1))
        worker, rival = store.join(), store.join()
        store.poll(worker, SCOPE, [quota(1, repeatable=True)])
        (claimed,) = store.load([old.key])
        store.commit(Batch(changed=[successor(old, ready=2)]))
        assert stored(store, old) == successor(claimed, ready=2)
        assert take(store, rival, 1) == []
        with pytest.raises(ConflictError):
            store.commit(Batch(worked=[successor(claimed, owner=None)], worker=worker))
        assert stored(store, old) == successor(claimed, ready=2)

    def test_a_change_cannot_bring_back_a_claim(self, open_store: Opener) -> None:
        store = filled(open_store, row("a", ready=1))
        worker = store.join()
        (claimed,) = take(store, worker, 1)
        store.release(worker, ())
        store.commit(Batch(changed=[successor(claimed)]))
        assert ids(take(store, store.join(), 1)) == ["a"]

    @pytest.mark.parametrize("how", ["released", "left"])
    def test_a_worker_that_lost_its_claim_is_fenced_off(self, open_store: Opener, how: str) -> None:
        store, other = filled(open_store, row("a", ready=1)), open_store()
        first, second = store.join(), other.join()
        (claimed,) = take(store, first, 1)
        store.leave(first) if how == "left" else store.release(first, ())
        take(other, second, 1)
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
        worker, scope = store.join(), {"s": 2, "t": 0}
        quotas = [quota(10, queue=Queue(saga, "", False)) for saga in "stu"]
        assert store.poll(worker, {}, quotas) == NO_WORK
        assert store.due({}, 10, 10) == []
        assert store.due(scope, 10, 10) == [("s", "ours", 3), ("t", "also", 4)]
        assert store.poll(worker, scope, []) == Work([], {QUEUE: 3, Queue("t", "", False): 4}, 3)
        work = store.poll(worker, scope, quotas)
        assert (ids(work.claims), work.queues, work.due) == (["ours", "also"], {}, 3)

    def test_due_rows_come_earliest_first_claimed_or_not(self, open_store: Opener) -> None:
        a, b, c = row("a", due=30), row("b", due=10, ready=1), row("c", due=20)
        store = filled(open_store, a, b, c, row("d", due=31), row("e"))
        take(store, store.join(), 10)
        assert store.due(SCOPE, 30, 10) == [("s", "b", 10), ("s", "c", 20), ("s", "a", 30)]
        assert store.due(SCOPE, 30, 1) == [("s", "b", 10)]
        moved = [successor(b, version=1, due=None), successor(a, version=1, due=5)]
        store.commit(Batch(changed=moved, entries=[entry(each, 1) for each in moved]))
        assert store.due(SCOPE, 30, 10) == [("s", "a", 5), ("s", "c", 20)]

    def test_racing_workers_never_share_a_row(self, open_store: Opener) -> None:
        def claim(store: Store, _: int) -> list[str]:
            worker, claimed = store.join(), []
            while rows := take(store, worker, 3):
                claimed += ids(rows)
            return claimed

        rows = [row(f"{n:03}", ready=n) for n in range(120)]
        filled(open_store, *rows)
        assert sorted(chain(*race(open_store, claim))) == ids(rows)
