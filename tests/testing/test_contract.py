"""The contract must fail a store that breaks a promise."""

import pytest
from msgspec.structs import replace

from occurrent_saga import MemoryStore
from occurrent_saga.stores import Batch, Scope
from occurrent_saga.testing import StoreContract


class NotAtomic(MemoryStore):
    def commit(self, batch):
        super().commit(Batch(batch.events))
        super().commit(replace(batch, events=[]))


class Unfenced(MemoryStore):
    def commit(self, batch):
        owners = [row.owner for row in self.load([row.key for row in batch.worked])]
        super().commit(replace(batch, worker=owners[0]) if owners else batch)


class IgnoresEditions(MemoryStore):
    def poll(self, worker, scope, now, limit):
        return super().poll(worker, Scope(dict.fromkeys(scope.editions, 9)), now, limit)


class FoldsCase(MemoryStore):
    def select(self, *args):
        return sorted(super().select(*args), key=lambda row: (row.saga.lower(), row.id.lower()))


class ForgetsAtOnce(MemoryStore):
    def prune(self, before, forget_before):
        return super().prune(before, before)


@pytest.mark.parametrize(
    ("broken", "test", "arguments"),
    [
        (NotAtomic, "a_conflict_refuses_the_whole_batch", ["a stale change"]),
        (Unfenced, "a_worker_that_lost_its_claim_is_fenced_off", ["left"]),
        (IgnoresEditions, "a_worker_sees_only_the_sagas_and_editions_it_has", []),
        (FoldsCase, "pages_follow_the_order_of_code_points", [None]),
        (ForgetsAtOnce, "what_is_pruned_is_still_known_until_it_is_forgotten", []),
    ],
)
def test_a_broken_store_fails(broken, test, arguments):
    store = broken()
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        getattr(StoreContract(), f"test_{test}")(lambda: store, *arguments)
