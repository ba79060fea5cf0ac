"""An event that is kept for a saga stays, in order, until one writer routes it."""

from contextlib import suppress
from itertools import chain
from time import monotonic, sleep

import pytest

from ...model.errors import ConflictError
from ...stores.interface import Store
from ...stores.values import ANY_SAGA, Batch, Kept
from .samples import ODD_TEXT, SCOPE, Opener, event, logged, quota, race


def _keep(store: Store, saga: str, *ids: str) -> None:
    events = [event(id) for id in ids]
    store.commit(Batch(events, kept=[Kept(saga, each) for each in events]))


def _ids(kept: list[Kept]) -> list[str]:
    return [each.event.id for each in kept]


class KeptEvents:
    def test_kept_events_are_paged_in_the_order_of_keeping(self, open_store: Opener) -> None:
        store = open_store()
        rich = event("rich", time=1, correlation="c", causation="d", headers="{}")
        store.commit(Batch([rich]))
        _keep(store, "s", "c", "b")
        _keep(store, "t", "other")
        store.commit(Batch(kept=[Kept("s", rich), Kept("t", rich)]))
        kept = open_store().kept("s", 10)
        assert [each.event for each in kept] == [event("c"), event("b"), rich]
        assert {each.saga for each in kept} == {"s"}
        assert 0 < kept[0].position < kept[1].position < kept[2].position
        assert store.kept("s", 2) == kept[:2]
        assert store.kept("s", 2, skip={kept[1].position}) == kept[::2]
        assert store.kept("s", 1, after=kept[0].position) == kept[1:2]
        assert store.kept("s", 9, after=kept[2].position) == store.kept("absent", 9) == []
        assert store.kept_for(rich.key) == {"s", "t"}
        assert store.kept_for(("elsewhere", "rich")) == set()
        assert store.count_kept() == {"s": 3, "t": 2}

    def test_a_page_of_large_events_has_at_least_one(self, open_store: Opener) -> None:
        store = open_store()
        events = [event(id, body=f'"{"x" * 9 * 2**20}"') for id in "ab"]
        store.commit(Batch(events, kept=[Kept("s", each) for each in events]))
        assert _ids(store.kept("s", 10)) in (["a"], ["a", "b"])

    def test_an_event_is_routed_once_and_for_one_saga(self, open_store: Opener) -> None:
        store = open_store()
        _keep(store, "s", "a")
        store.commit(Batch(kept=[Kept("t", event("a"))]))
        routed = store.kept("s", 1)
        store.commit(Batch(routed=routed))
        assert (store.count_kept(), store.kept_for(("shop", "a"))) == ({"t": 1}, {"t"})
        with pytest.raises(ConflictError):
            store.commit(Batch(routed=routed))

    def test_a_position_is_not_used_again(self, open_store: Opener) -> None:
        store = open_store()
        _keep(store, "s", "a")
        (first,) = store.kept("s", 1)
        store.commit(Batch(routed=[first]))
        _keep(store, "s", "b")
        assert _ids(store.kept("s", 1, after=first.position)) == ["b"]

    def test_only_what_was_kept_before_a_batch_fails_its_condition(
        self, open_store: Opener
    ) -> None:
        store = open_store()
        store.commit(Batch([event("a")], kept=[Kept("s", event("a"))], none_kept_for=["s"]))
        store.commit(Batch([event("b")], none_kept_for=["t", ANY_SAGA]))
        routed = store.kept("s", 1)
        with pytest.raises(ConflictError):
            store.commit(Batch(routed=routed, none_kept_for=["s"]))
        store.commit(Batch(routed=routed))
        store.commit(Batch([event("c")], none_kept_for=["s"]))

    def test_sagas_with_odd_names_stay_apart(self, open_store: Opener) -> None:
        store = open_store()
        store.commit(Batch([event("a")]))
        names = [ANY_SAGA, *ODD_TEXT]
        for number, name in enumerate(names):
            store.commit(Batch(kept=[Kept(name, event("a"))], none_kept_for=names[number:]))
            with pytest.raises(ConflictError):
                store.commit(Batch(none_kept_for=names[number:]))
        assert store.kept_for(("shop", "a")) == set(names)

    def test_a_poll_names_the_sagas_in_scope_that_have_kept_events(
        self, open_store: Opener
    ) -> None:
        store = open_store()
        worker = store.join()
        for saga in ("t", "foreign", "s"):
            _keep(store, saga, f"{saga}-1", f"{saga}-2")
        assert store.poll(worker, {"t": 0, "s": 0, "idle": 0}, []).kept == ("s", "t")
        _keep(store, ANY_SAGA, "a")
        assert store.poll(worker, SCOPE, [quota(1)]).kept == (ANY_SAGA, "s")
        assert store.poll(worker, {}, []).kept == (ANY_SAGA,)

    def test_an_event_that_another_process_keeps_is_noticed(self, open_store: Opener) -> None:
        store = open_store()
        before = store.changes()
        _keep(open_store(), "s", "a")
        deadline = monotonic() + 30
        while store.changes() == before and monotonic() < deadline:
            sleep(0.01)
        assert store.changes() != before

    def test_an_event_outlives_pruning_while_it_is_kept(self, open_store: Opener) -> None:
        store = open_store()
        _keep(store, "s", "a")
        store.commit(Batch([event("loose")]))
        store.prune(10, 10)
        (kept,) = store.kept("s", 10)
        assert logged(store) == [kept.event] == [event("a")]
        store.commit(Batch(routed=[kept]))
        store.prune(10, None)
        assert logged(store) == []

    def test_one_of_racing_routers_wins(self, open_store: Opener) -> None:
        def route(store: Store, racer: int) -> list[str]:
            won = []
            while kept := store.kept("s", 1 + racer):
                with suppress(ConflictError):
                    store.commit(Batch(routed=kept))
                    won += _ids(kept)
            return won

        ids = [f"{n:02}" for n in range(40)]
        _keep(open_store(), "s", *ids)
        assert sorted(chain(*race(open_store, route))) == ids
