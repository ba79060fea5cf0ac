"""The largest durations and the oddest text work, or are refused up front."""

from datetime import timedelta

import pytest

from occurrent_saga import Admin, EncodingError, Retry, Runner, Status
from tests.runtime.support import Do, Opened, boom, puppet

FOR_EVER = timedelta.max


def test_the_longest_duration_means_for_ever(start, sent):
    sent.script["fails"] = boom
    runner = start(time_limit=FOR_EVER, retry=Retry(first=FOR_EVER, longest=FOR_EVER))
    runner.publish_all([Opened("done", send=("x",), end=True), Opened("k", send=("fails",))])
    assert runner.run_pending().year == 9999
    assert runner.wait_for("puppet", "done", timeout=FOR_EVER).status is Status.COMPLETED
    assert Admin(runner, actor="cron").prune(FOR_EVER, forget_after=FOR_EVER).unwrap() == 0
    assert list(runner.instances(stalled_for=FOR_EVER)) == []
    runner.start().stop(timeout=FOR_EVER)


@pytest.mark.parametrize("text", ["\ud800", "a\0"])
def test_text_that_no_store_can_hold_matches_nothing(runner, text):
    runner.publish(Opened("k"))
    for option in ({"id_prefix": text}, {"step": text}, {"saga": text}, {"after": (text, text)}):
        assert list(runner.instances(**option)) == []
    assert runner.instance(text, "k") is None
    assert "no saga" in Admin(runner, actor="ops").retire(text).failure()
    with pytest.raises(EncodingError, match="not text"):
        runner.instance("puppet", text)


@pytest.mark.parametrize("after", ["o-1", "o1", ("puppet",), ("puppet", 1), 7])
def test_a_listing_goes_on_only_after_a_saga_and_an_id(runner, after):
    with pytest.raises(TypeError, match=r"Give \(last.saga, last.id\)"):
        runner.instances("puppet", after=after)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_longest_lease_is_held(postgres):
    store = postgres.store(lease=FOR_EVER, busy_timeout=FOR_EVER)
    with Runner([puppet().build()], handlers={Do: lambda *_: None}, store=store) as runner:
        runner.publish(Opened("k", send=("x",)))
        runner.run_pending()
        assert runner.instance("puppet", "k").unsent == 0
