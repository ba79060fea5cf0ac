"""Random runs of operations, on the store and on a model made of two dicts and a list."""

from collections import Counter
from contextlib import nullcontext
from typing import Any

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from ...model.errors import ConflictError
from ...model.events import Event, Key
from ...stores.interface import Store
from ...stores.values import (
    EARLY,
    GONE,
    VISIBLE,
    Batch,
    Entry,
    Query,
    Queue,
    Quota,
    Row,
    Scope,
    Work,
)
from .samples import Opener, claim_of, entry, event, groups_of, journal, logged, row, successor

_KEYS = [("s", "a"), ("s", "b"), ("s", "c"), ("t", "a")]
_ALL = Query(statuses=(*VISIBLE, EARLY, GONE))
_NEVER = 2**60

_times = st.integers(0, 3).map(lambda n: n * 10)
_workers = st.integers(0, 1)
_scopes = st.sampled_from([{"s": 1, "t": 1}, {"s": 0}, {"s": 1, "t": 0}])
_queue_names = st.sampled_from(["", "q"])
_queues = st.builds(Queue, st.sampled_from("st"), _queue_names, st.booleans())
_quotas = st.lists(
    st.builds(Quota, _queues, st.integers(0, 2), _times, st.booleans()),
    min_size=3,
    unique_by=lambda quota: quota.queue,
)
_writes = st.tuples(
    st.sampled_from(_KEYS),
    st.sampled_from(["change", "work", "finish", "remove", "stale"]),
    st.builds(
        row,
        st.just(""),
        status=st.sampled_from(_ALL.statuses),
        due=st.none() | _times,
        ready=_times | st.none(),
        needs=st.integers(0, 1),
        queue=_queue_names,
        delayed=st.booleans(),
    ),
)
_commits = st.tuples(
    st.just("commit"), _workers, st.lists(_writes, min_size=1, unique_by=lambda write: write[0])
)
_operations = st.one_of(
    _commits,
    st.tuples(st.just("poll"), _workers, _scopes, _quotas, _times),
    st.tuples(st.just("reserve"), st.sets(st.sampled_from(_KEYS))),
    st.tuples(st.just("release"), _workers, st.sets(st.sampled_from(_KEYS))),
)


class _Model:
    """Each operation is done to the store and to the model, and must give the same in both."""

    def __init__(self, store: Store) -> None:
        self.store, self.workers = store, [store.join(), store.join()]
        self.rows: dict[Key, Row] = {}
        self.journals: dict[Key, list[Entry]] = {}
        self.log: list[Event] = []

    def commit(self, number: int, writes: list[tuple[Key, str, Row]]) -> None:
        cause, worker = event(str(len(self.log))), self.workers[number]
        batch, refused = Batch([cause], worker=worker), False
        for key, how, new in writes:
            # No two rows share a time, so that every order is determined.
            times = {"due": new.due, "ready": new.ready}
            apart = {name: at - _KEYS.index(key) for name, at in times.items() if at is not None}
            new = replace(new, saga=key[0], id=key[1], version=1, **apart)
            if old := self.rows.get(key):
                revision = old.revision + (how != "stale")
                owner = None if how == "finish" else old.owner
                new = replace(new, revision=revision, version=old.version + 1)
                new = replace(new, owner=owner, repeatable=old.repeatable and bool(owner))
                working = how in ("work", "finish")
                refused |= how == "stale" or (working and old.owner != worker)
                rows = batch.removed if how == "remove" else batch.changed
                (batch.worked if working else rows).append(new)
            else:
                batch.created.append(new)
            if new not in batch.removed:
                batch.entries.append(entry(new, new.version, cause))
        with pytest.raises(ConflictError) if refused else nullcontext():
            self.store.commit(batch)
        if not refused:
            self.log.append(cause)
            self.rows |= {new.key: new for new in (*batch.created, *batch.changed, *batch.worked)}
            for line in batch.entries:
                self.journals.setdefault((line.saga, line.id), []).append(line)
            for each in batch.removed:
                del self.rows[each.key], self.journals[each.key]

    def poll(self, number: int, scope: Scope, quotas: list[Quota], now: int) -> None:
        worker = self.workers[number]
        served = [each for each in self.rows.values() if each.needs <= scope.get(each.saga, -1)]
        asked = {quota.queue: quota for quota in quotas}
        taken = Counter[Queue]()
        claims = []
        heads: dict[Queue, int] = {}
        for ready, each in sorted((each.ready, each) for each in served if each.ready is not None):
            queue = Queue(each.saga, each.queue, each.delayed)
            quota = asked.get(queue)
            if each.owner:
                continue
            if quota and taken[queue] < quota.limit and ready <= quota.until:
                taken[queue] += 1
                claims.append(claim_of(each, repeatable=quota.repeatable))
                self.rows[each.key] = replace(each, owner=worker, repeatable=quota.repeatable)
            else:
                heads.setdefault(queue, ready)
        due = sorted((each.due, each.saga, each.id) for each in served if each.due is not None)
        expected = Work(claims, heads, due[0][0] if due else None)
        assert self.store.poll(worker, scope, quotas) == expected
        assert self.store.due(scope, now, 2) == [(*key, at) for at, *key in due if at <= now][:2]

    def reserve(self, keys: set[Key]) -> None:
        reserved = {key: successor(self.rows[key]) for key in keys & self.rows.keys()}
        assert sorted(self.store.reserve(list(keys))) == sorted(reserved.values())
        self.rows |= reserved

    def release(self, number: int, keep: set[Key]) -> None:
        self.store.release(self.workers[number], keep)
        for key, each in self.rows.items():
            if each.owner == self.workers[number] and key not in keep:
                self.rows[key] = replace(each, owner=None, repeatable=False)

    def compare(self) -> None:
        store, rows = self.store, sorted(self.rows.values())
        assert sorted(store.load(_KEYS)) == store.select(_ALL, 10) == rows
        assert store.count(Query()) == sum(each.status in VISIBLE for each in rows)
        assert sorted(store.groups()) == groups_of(rows)
        assert {each.key: journal(store, each) for each in rows} == self.journals
        assert logged(store) == self.log

    def empty(self) -> None:
        for worker in self.workers:
            self.store.leave(worker)
        self.store.commit(Batch(removed=list(map(successor, self.store.load(_KEYS)))))
        self.store.prune(_NEVER, _NEVER)


class Comparison:
    def test_any_run_of_operations_agrees_with_a_simple_model(self, open_store: Opener) -> None:
        store = open_store()

        @settings(
            max_examples=40,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        @given(_commits, st.lists(_operations, min_size=8, max_size=20))
        def agree(first: Any, rest: list[Any]) -> None:
            model = _Model(store)
            try:
                for name, *arguments in (first, *rest):
                    getattr(model, name)(*arguments)
                model.compare()
            finally:
                model.empty()

        agree()
