"""A backlog is worked off in batches, and not with a request to the store for each instance."""

import pytest

from occurrent_saga import END, RetryAfter, Withdraw, flow, on
from tests.runtime.support import DAY, Do, Opened, Told

KEYS = [f"k{number}" for number in range(600)]


@pytest.fixture
def requests(monkeypatch):
    """Gives the list that will hold the arguments of each call of a store's method."""

    def requests(runner, name):
        made, method = [], getattr(runner.store, name)
        monkeypatch.setattr(runner.store, name, lambda *given: made.append(given) or method(*given))
        return made

    return requests


def told_once(reaction, first=lambda _: []):
    return (
        flow("s")
        .correlate_all(lambda event: event.key)
        .starts_on(Opened, first)
        .step("open", on(Told, reaction, then=END))
        .build()
    )


def recall(event, received):
    return [Do(event.key, received.initiating(Opened).key)] if event.send else []


def test_instances_that_look_back_share_their_reads(start, sent, requests):
    start(told_once(recall)).publish_all(map(Opened, KEYS))
    runner = start(told_once(recall))
    reads = requests(runner, "journal")
    runner.publish_all(Told(key, send=("yes",)) for key in reversed(KEYS))
    assert len(reads) < 10
    runner.run_pending()
    assert sorted(sent) == sorted(KEYS)


def test_one_that_looks_back_causes_no_reads_for_the_others(start, requests):
    start(told_once(recall)).publish_all(map(Opened, KEYS))
    runner = start(told_once(recall))
    reads = requests(runner, "journal")
    runner.publish_all(Told(key, send=("yes",) if key == "k7" else ()) for key in KEYS)
    assert [span.id for (spans,) in reads for span in spans] == ["k7"]


@pytest.mark.parametrize("following", [[], ["cancel"]], ids=["alone", "before a command"])
def test_withdrawn_commands_are_dropped_many_at_a_time(start, sent, requests, clock, following):
    runner = start(
        told_once(
            lambda event, _: [Withdraw(Do), *(Do(event.key, what) for what in following)],
            first=lambda event: [Do(event.key, "charge")],
        )
    )
    sent.script["charge"] = lambda *_: RetryAfter(DAY)
    runner.publish_all(map(Opened, KEYS))
    runner.run_pending()
    runner.publish_all(map(Told, KEYS))
    polls = requests(runner, "poll")
    runner.run_pending()
    assert max(quota.limit for *_, quotas in polls for quota in quotas) > 50
    clock.advance(DAY)
    assert runner.run_pending() is None
    assert sent == ["charge"] * len(KEYS) + following * len(KEYS)
