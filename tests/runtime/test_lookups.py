"""A single event is committed without looking first. No answer may change for that."""

import pytest

from occurrent_saga import Disposition, Envelope, Totals
from tests.runtime.support import DAY, Opened, Told


@pytest.fixture
def used(start):
    runner = start()
    runner.publish_all(Envelope(Opened(f"k{n}", end=True), id=n) for n in range(200))
    return runner


def test_a_new_start_is_stored_with_no_lookup(used, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(used.store, "seen", None)
        patch.setattr(used.store, "load", None)
        assert used.publish(Opened("new"), id="new")["puppet"] is Disposition.STARTED


def test_a_duplicate_still_changes_nothing(used, sent):
    again = Envelope(Opened("other", send=("twice",)), id=7)
    assert used.publish_all([again, Opened("new", send=("once",))]) == Totals(1, 1)
    used.run_pending()
    assert (sent, used.instance("puppet", "other")) == (["once"], None)


def test_a_late_start_is_still_ignored(used, sent):
    assert used.publish(Opened("k7", send=("x",)))["puppet"] is Disposition.IGNORED
    used.run_pending()
    assert sent == []


def test_a_start_still_finds_the_event_that_overtook_it(used, start, sent, clock):
    start().publish(Told("new", send=("second",)), time=clock.now())
    used.publish(Opened("new", send=("first",)), time=clock.now() - DAY)
    used.run_pending()
    assert sent == ["first", "second"]
