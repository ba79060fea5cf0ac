"""After many new events in a row, a runner commits without looking first. No answer may change."""

import pytest

from occurrent_saga import Disposition, Envelope, Totals
from tests.runtime.support import DAY, Opened, Told


@pytest.fixture
def trusting(start):
    runner = start()
    runner.publish_all(Envelope(Opened(f"k{n}", end=True), id=n) for n in range(200))
    return runner


def test_a_new_start_is_stored_with_no_lookup(trusting, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trusting.store, "seen", None)
        patch.setattr(trusting.store, "load", None)
        assert trusting.publish(Opened("new"), id="new")["puppet"] is Disposition.STARTED


def test_a_duplicate_still_changes_nothing(trusting, sent):
    again = Envelope(Opened("other", send=("twice",)), id=7)
    assert trusting.publish_all([again, Opened("new", send=("once",))]) == Totals(1, 1)
    trusting.run_pending()
    assert (sent, trusting.instance("puppet", "other")) == (["once"], None)


def test_a_late_start_is_still_ignored(trusting, sent):
    assert trusting.publish(Opened("k7", send=("x",)))["puppet"] is Disposition.IGNORED
    trusting.run_pending()
    assert sent == []


def test_a_start_still_finds_the_event_that_overtook_it(trusting, start, sent, clock):
    start().publish(Told("new", send=("second",)), time=clock.now())
    trusting.publish(Opened("new", send=("first",)), time=clock.now() - DAY)
    trusting.run_pending()
    assert sent == ["first", "second"]
