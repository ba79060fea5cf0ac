"""A worker meets the locks of one transaction a few times, however many rows that has locked."""

import pytest

from occurrent_saga import Runner
from occurrent_saga.stores import LockedError
from tests.runtime.effects import Asked, Began, Paid, Suspended, node, seen
from tests.runtime.support import HOUR, Do, eventually

LOCKED = [f"locked-{number}" for number in range(150)]
ALL = [*LOCKED[:100], "free", *LOCKED[100:]]


class Shop:
    """A worker, a publisher without definitions, and a connection for open transactions."""

    def __init__(self, postgres, clock):
        self.sent, self.connection, self.waits = postgres.sent, postgres.connect(), 0
        store = postgres.store()
        self._commit, store.commit = store.commit, self._counted
        options = {"handlers": {Do: self.sent}, "clock": clock}
        self.worker = postgres.enter_context(Runner([node().build()], store=store, **options))
        self.app, self.web = (
            postgres.enter_context(Runner(sagas, store=postgres.store(), dispatch=False, **options))
            for sagas in ([node().build()], [])
        )

    def _counted(self, batch):
        try:
            self._commit(batch)
        except LockedError:
            self.waits += 1
            raise

    def lock(self, event=Asked, ids=LOCKED, connection=None):
        self.app.publish_all(map(event, ids), within=connection or self.connection)

    def work_until(self, test):
        eventually(lambda: (self.worker.run_pending(), test())[1])
        assert 0 < self.waits < 10

    def has_seen(self, ids, *notes):
        return all(list(seen(self.app, id)) == list(notes) for id in ids)


@pytest.fixture
def shop(postgres, clock):
    return Shop(postgres, clock)


def test_timers(shop, clock):
    shop.app.publish_all(Began(id, ("arm 1",)) for id in ALL)
    shop.lock()
    clock.advance(HOUR)
    shop.work_until(lambda: shop.has_seen(["free"], "timeout"))
    shop.connection.commit()
    shop.work_until(lambda: shop.has_seen(LOCKED, "asked", "timeout"))


def test_outcomes(shop):
    shop.app.publish_all(Began(id, ("send first", "send second")) for id in ALL)

    def lock_at_the_last(*_):
        if shop.sent.count("first") == len(ALL) - 50:
            shop.lock()

    shop.sent.script["first"] = lock_at_the_last
    shop.work_until(lambda: shop.app.instance("node", "free").unsent == 0)
    shop.connection.commit()
    shop.work_until(lambda: shop.sent.count("second") == len(ALL))
    assert shop.sent.count("first") == len(ALL)


@pytest.mark.parametrize(
    ("events", "note"),
    [
        (lambda: map(Asked, ALL), "asked"),
        (lambda: map(Paid, ALL), "paid 1"),
        (lambda: [Suspended("all")], "suspended"),
    ],
    ids=["by id", "by key", "broadcast"],
)
def test_kept_events(shop, events, note):
    shop.app.publish_all(Began(id, (f"hold {id}", "follow all")) for id in ALL)
    shop.lock()
    shop.web.publish_all([*events(), *(Paid(id, 2) for id in ALL)])
    shop.work_until(lambda: shop.has_seen(["free"], note, "paid 2"))
    shop.connection.commit()
    shop.work_until(lambda: shop.has_seen(LOCKED, "asked", note, "paid 2"))


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_kept_events_for_instances_that_are_being_created(shop, ending):
    shop.lock(Began)
    shop.web.publish_all(Began(id, ("send hello",)) for id in ALL)
    shop.work_until(lambda: shop.sent)
    assert [context.saga_id for context in shop.sent.contexts] == ["free"]
    getattr(shop.connection, ending)()
    shop.work_until(lambda: len(shop.sent) == len(ALL))


def test_one_that_is_freed_does_not_wait_for_the_rest(shop, postgres):
    shop.app.publish_all(map(Began, ALL))
    brief = postgres.connect()
    shop.lock()
    shop.lock(ids=["free"], connection=brief)
    shop.web.publish_all(map(Asked, ALL))
    shop.work_until(lambda: shop.waits)
    brief.commit()
    shop.work_until(lambda: shop.has_seen(["free"], "asked", "asked"))
    assert shop.has_seen(LOCKED)
    shop.connection.commit()
