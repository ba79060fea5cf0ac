"""Events that sagas publish."""

import pytest
from attrs import frozen

from occurrent_saga import (
    Admin,
    EncodingError,
    Envelope,
    MemoryStore,
    Publish,
    StartTimeout,
    Status,
    stateless,
)
from tests.runtime.scripted import Answer, Cue, Mail, do
from tests.runtime.support import MINUTE


@frozen
class News:
    what: str


@frozen
class Ball:
    copies: int


LISTENER = stateless("listener").on(News, lambda news: Mail("k", news.what))
RALLY = stateless("rally").on(Ball, lambda ball: [Publish(ball)] * ball.copies)


def news(what):
    return Publish(News(what))


def published(runner):
    return [it for it in runner.events() if isinstance(it.event, News)]


def test_it_is_delivered_in_the_same_commit_with_its_causes_metadata(play, script, sent):
    runner = play(script.builder(), LISTENER)
    cue = script.cue(news("a"), news("b"))
    runner.publish(cue, id="e-1", headers={"tenant": "t"}, correlation_id="c")
    assert runner.stats().backlog["listener"] == 2
    runner.run_pending()
    assert sent == ["a", "b"]
    for event, context in zip(published(runner), sent.contexts, strict=True):
        assert (event.causation_id, context.causation_id) == ("e-1", event.id)
        assert (context.correlation_id, context.headers) == ("c", {"tenant": "t"})
    assert runner.history("s", "k")[0].effects == (news("a"), news("b"))


def test_its_id_is_the_same_on_a_replay_and_is_no_commands(play, script, sent):
    cue = script.cue(news("a"), news("a"), do("x"))
    ids = []
    for runner in (play(), play(store=MemoryStore())):
        runner.publish(cue, id="e-1")
        runner.publish(cue, id="e-1")
        runner.run_pending()
        ids.append([it.id for it in runner.events() if it.source == "saga"])
    assert ids[0] == ids[1]
    assert len({*ids[0], *sent.keys}) == 3


def test_an_envelope_with_an_id_is_published_once(play, script, sent):
    runner = play(script.builder(), LISTENER)
    effect = Publish(Envelope(News("a"), id="n-1", headers={"own": "1"}))
    runner.publish(script.cue(effect, effect))
    runner.publish(script.cue(effect))
    runner.run_pending()
    assert (sent, sent.contexts[0].headers) == (["a"], {"own": "1"})


def test_a_reaction_that_fails_publishes_nothing_until_it_is_retried(play, script, sent):
    runner = play(script.builder(), LISTENER)
    runner.publish(script.cue(news("a"), Publish(News(object()))))
    assert (runner.instance("s", "k").status, published(runner)) == (Status.PARKED, [])
    script.effects[0].pop()
    Admin(runner, actor="ops").retry("s", "k").unwrap()
    runner.run_pending()
    assert sent == ["a"]


def test_timers_stateless_sagas_and_late_reactions_publish(play, script, sent, clock):
    builder = script.builder().react_on_timeout("A", lambda *_: [news("timer")])
    relay = stateless("relay").on(Answer, lambda _: news("stateless"))
    runner = play(builder.on_late(Cue, script.answer), relay, LISTENER)
    for _ in range(2):
        runner.publish(script.cue(StartTimeout("A", MINUTE)))
        clock.advance(MINUTE)
        runner.run_pending()
    runner.publish_all([script.cue(end=True), script.cue(news("late")), Answer("k")])
    runner.run_pending()
    assert sorted(sent) == ["late", "stateless", "timer", "timer"]


def test_an_instance_hears_its_own_event_after_the_reaction(play, script, sent):
    runner = play()
    runner.publish(script.cue(Publish(Answer("k")), do("first")))
    runner.run_pending()
    assert sent == ["first", "answered"]


def test_it_is_kept_for_a_saga_that_only_another_process_has(play, script, sent):
    other, runner = play(LISTENER), play()
    receipt = runner.publish(script.cue(news("a")))
    assert (runner.run_pending(), runner.stats().waiting) == (None, {"listener": 1})
    with pytest.raises(TimeoutError):
        runner.wait(receipt, until="settled", timeout=0.01)
    other.run_pending()
    runner.wait(receipt, until="settled", timeout=1)
    assert sent == ["a"]


@pytest.mark.parametrize("new_store", ["postgres"], indirect=True)
def test_it_stands_or_falls_with_the_users_transaction(play, script, sent, postgres_dsn):
    import psycopg

    runner = play(script.builder(), LISTENER)
    with psycopg.connect(postgres_dsn) as connection:
        for end in ("rollback", "commit"):
            connection.execute("SELECT 1")
            runner.publish(script.cue(news(end)), within=connection)
            getattr(connection, end)()
    runner.run_pending()
    assert sent == ["commit"]


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("limit", [None, 5])
def test_an_endless_exchange_wedges_and_starves_nothing(play, script, sent, clock, copies, limit):
    builder = script.builder().react_on_timeout("A", lambda *_: [do("timer")])
    runner = play(builder, RALLY, LISTENER)
    runner.publish(script.cue(StartTimeout("A", MINUTE)))
    runner.publish(Ball(copies))
    runner.publish(News("other"))
    clock.advance(MINUTE)
    assert runner.run_pending(limit=limit) == clock.now()
    assert sorted(sent) == ["other", "timer"]


def test_an_exchange_that_branches_is_cut_short_in_its_first_commit(play):
    runner = play(RALLY)
    runner.publish(Ball(4))
    assert 1000 < len(list(runner.events())) < 2000


def test_a_long_chain_comes_to_its_end(play, sent):
    def count_down(ball):
        return Publish(Ball(ball.copies - 1)) if ball.copies else Mail("k", "zero")

    runner = play(stateless("countdown").on(Ball, count_down))
    runner.publish(Ball(25))
    assert (runner.run_pending(), sent) == (None, ["zero"])


@pytest.mark.parametrize("event", [None, News, [News("a")], Publish(News("a"))])
def test_what_is_no_event_is_refused_at_once(event):
    with pytest.raises(
        (EncodingError, TypeError), match=r"cannot be published|takes (one|an) event"
    ):
        Publish(event)
