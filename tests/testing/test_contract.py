"""The contract must fail a store that breaks a promise."""

import pytest
from msgspec.structs import replace

from occurrent_saga import MemoryStore
from occurrent_saga.stores import Batch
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
    def poll(self, worker, scope, quotas):
        return super().poll(worker, dict.fromkeys(scope, 9), quotas)


class FoldsCase(MemoryStore):
    def select(self, *args):
        return sorted(super().select(*args), key=lambda row: (row.saga.lower(), row.id.lower()))


class ForgetsAtOnce(MemoryStore):
    def prune(self, before, forget_before, early_before=None):
        return super().prune(before, before, early_before)


class Overtakes(MemoryStore):
    def commit(self, batch):
        super().commit(replace(batch, none_kept_for=()))


class LoadsAnySize(MemoryStore):
    def load(self, keys, max_bytes=None):
        return super().load(keys)


@pytest.mark.parametrize(
    ("broken", "test", "arguments"),
    [
        (NotAtomic, "a_conflict_refuses_the_whole_batch", ["a stale change"]),
        (Unfenced, "a_worker_that_lost_its_claim_is_fenced_off", ["left"]),
        (IgnoresEditions, "a_worker_sees_only_the_sagas_and_editions_it_has", []),
        (FoldsCase, "pages_follow_the_order_of_code_points", [None]),
        (ForgetsAtOnce, "what_is_pruned_is_still_known_until_it_is_forgotten", []),
        (Overtakes, "only_what_was_kept_before_a_batch_fails_its_condition", []),
        (LoadsAnySize, "a_load_is_refused_if_its_rows_are_too_large_together", []),
    ],
)
def test_a_broken_store_fails(broken, test, arguments):
    store = broken()
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        getattr(StoreContract(), f"test_{test}")(lambda: store, *arguments)
