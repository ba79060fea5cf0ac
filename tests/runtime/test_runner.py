import threading
from pathlib import Path
from uuid import UUID

import pytest
from attrs import define, frozen

from examples import orders
from occurrent_saga import (
    END,
    STAY,
    DefinitionError,
    Disposition,
    DuplicateRequest,
    EncodingError,
    Envelope,
    Issue,
    Reader,
    Reply,
    Runner,
    SagaError,
    StartTimeout,
    Status,
    Timeout,
    Totals,
    flow,
    on,
    stateless,
    when,
)
from occurrent_saga import event as counted
from tests.runtime.support import HOUR, MINUTE, Count, Do, Opened, Told, puppet


def test_publish_stores_everything_and_calls_no_handler(start, sent, clock):
    with start() as runner:
        receipt = runner.publish(Opened("k", send=("x",), arm=(("A", HOUR),)), id="e-1")
    assert (receipt["puppet"], receipt.id, sent) == (Disposition.STARTED, "e-1", [])
    runner = start()
    instance = runner.instance("puppet", "k")
    assert (instance.status, instance.state, instance.version) == (Status.ACTIVE, Count(1), 1)
    assert instance.timers == {"A": clock.now() + HOUR}
    assert runner.run_pending() == clock.now() + HOUR
    assert sent == ["x"]


def test_a_runner_starts_no_thread():
    before = set(threading.enumerate())
    with Runner([puppet().build()], handlers={Do: lambda *_: None}) as runner:
        runner.publish(Opened("k", send=("x",)))
        runner.run_pending()
        assert set(threading.enumerate()) <= before


def test_an_event_seen_before_changes_nothing(runner):
    runner.publish(Opened("k"), id="1")
    assert runner.publish(Told("k"), id="1")["puppet"] is Disposition.DUPLICATE
    assert runner.publish(Told("k"), id="1", source="other")["puppet"] is Disposition.APPLIED
    again = [Envelope(Told("k"), id=id) for id in "1223"]
    assert runner.publish_all(again) == Totals(stored=2, duplicates=2)
    assert runner.instance("puppet", "k").state == Count(4)


def test_a_completed_instance_ignores_even_a_start(runner, sent):
    runner.publish_all([Opened("k", arm=(("A", HOUR),)), Told("k", end=True)])
    assert runner.publish(Opened("k", send=("x",)))["puppet"] is Disposition.IGNORED
    assert runner.run_pending() is None
    instance = runner.instance("puppet", "k")
    assert (instance.status, instance.timers, instance.version, sent) == (
        Status.COMPLETED,
        {},
        3,
        [],
    )
    assert [it.kind for it in runner.timeline("puppet", "k")] == ["applied", "applied", "late"]
    assert instance.state == Count(2, ended=True)


def test_history_gives_each_input_with_its_effects_and_state(runner, clock):
    opened = Opened("k", send=("x",), arm=(("A", HOUR),))
    runner.publish(opened, id="e-1")
    clock.advance(HOUR)
    runner.run_pending()
    first, second = runner.history("puppet", "k")
    assert (first.input, first.metadata.id, first.state) == (opened, "e-1", Count(1))
    assert first.effects == (Issue(Do("k", "x")), StartTimeout("A", HOUR))
    assert (second.input, second.commands) == (Timeout("k", "A"), (Do("k", "A"),))
    assert (second.before, second.at) == (Count(1), clock.now())


def test_instances_are_listed_by_saga_status_step_and_age(start, clock):
    runner = start(orders.by_flow, puppet().build(), handlers={object: lambda *_: None})
    runner.publish_all([*(orders.OrderPlaced(id, 1) for id in "cab"), Opened("p"), Told("early")])
    clock.advance(HOUR)
    runner.publish_all([orders.PaymentReserved("a"), orders.OrderPlaced("d", 1)])

    def ids(*args, **filters):
        return "".join(instance.id for instance in runner.instances(*args, **filters))

    assert ids() == "abcdp"
    assert ids("puppet") == "p"
    assert ids(status=Status.COMPLETED) == "a"
    assert ids(step="awaiting-payment") == "bcd"
    assert ids("order-fulfillment", stalled_for=MINUTE) == "bc"
    assert ids(after=("order-fulfillment", "b"), limit=2) == "cd"
    assert (ids(id_prefix="c"), ids(id_prefix="c\0")) == ("c", "")
    assert (ids(overdue=True), ids("order-fulfillment", backlog=True)) == ("bc", "abcd")
    stats = runner.stats()
    assert [(it.status, it.count) for it in stats.tallies if it.saga != "puppet"] == [
        (Status.ACTIVE, 3),
        (Status.COMPLETED, 1),
    ]
    assert (stats.overdue["order-fulfillment"], stats.backlog["order-fulfillment"]) == (2, 4)


def test_a_reader_with_no_definitions_gives_json_data(runner, open_store):
    runner.publish(Opened("k"))
    state = Reader(open_store()).instance("puppet", "k").state
    assert state == {"$type": "Count", "inputs": 1, "ended": False}


def test_the_log_reads_back_in_order(runner, clock):
    events = [Envelope(Told(f"k{n}"), id=f"{-n}", source="s", time=clock.now()) for n in range(600)]
    runner.publish_all(events)
    assert [(it.event, it.id) for it in runner.events()] == [(it.event, it.id) for it in events]


def test_keys_are_the_same_on_a_fresh_store_and_differ_otherwise(start, new_store, sent, clock):
    runs = []
    for _ in range(2):
        runner = start(puppet("one").build(), puppet("two").build(), store=new_store()())
        for key in "ab":
            runner.publish(Opened(key, send=("x", "x"), arm=(("A", MINUTE),)), id=key)
        clock.advance(HOUR)
        runner.run_pending()
        runs.append(sorted(sent.keys))
        sent.contexts.clear()
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 12


def test_context_passes_from_event_to_command_to_reply_to_timer(runner, sent, clock):
    sent.script["ask"] = lambda *_: Reply(Told("k", send=("next",), arm=(("A", MINUTE),)))
    runner.publish(Opened("k", send=("ask",)), id="e-1", headers={"tenant": "t"})
    clock.set(runner.run_pending())
    runner.run_pending()
    assert sent == ["ask", "next", "A"]
    assert {(it.saga, it.saga_id, it.correlation_id) for it in sent.contexts} == {
        ("puppet", "k", "e-1")
    }
    assert all(it.headers == {"tenant": "t"} for it in sent.contexts)
    reply = list(runner.events())[1]
    assert (sent.contexts[0].causation_id, reply.causation_id) == ("e-1", sent.keys[0])
    assert sent.contexts[1].causation_id == reply.id


def test_issue_overrides_target_key_and_headers(start, sent):
    issue = Issue(Do("k", "x"), target="till", request_id="r-1", headers={"a": "new"})
    mapper = stateless("mapper").on(Told, lambda _: issue).build()
    with start(mapper) as runner:
        runner.publish(Told("k"), headers={"a": "old", "b": "kept"})
    start(mapper).run_pending()
    (context,) = sent.contexts
    assert (context.target, context.idempotency_key) == ("till", "r-1")
    assert context.headers == {"a": "new", "b": "kept"}


def test_derived_id_is_a_uuid7_at_the_events_time_on_every_attempt(runner, sent, clock):
    sent.script["x"] = lambda _, context: 1 / (context.attempt - 1)
    happened = clock.now() - HOUR
    runner.publish(Opened("k", send=("x", "y")), time=happened)
    clock.set(runner.run_pending())
    runner.run_pending()
    first, again, other = (context.derived_id for context in sent.contexts)
    assert isinstance(first, UUID) and first.version == 7
    assert first == again != other
    assert first.int >> 80 == happened.timestamp() * 1000


def test_a_duplicate_request_counts_as_sent(runner, sent):
    def raises(*_):
        raise DuplicateRequest

    sent.script.update(x=raises, y=lambda *_: DuplicateRequest())
    runner.publish(Opened("k", send=("x", "y", "z")))
    assert (runner.run_pending(), sent) == (None, ["x", "y", "z"])


def test_a_stateless_saga_sends_in_order_and_leaves_nothing(start, sent):
    mapper = stateless("mapper").on(Told, lambda e: (Do(e.key, it) for it in e.send)).build()
    runner = start(mapper)
    runner.publish_all([Told("k", send=("x", "y", "z")), Told("k")])
    runner.run_pending()
    assert sent == ["x", "y", "z"]
    assert runner.store.groups() == []


def test_a_handler_may_publish(runner, sent):
    sent.script["x"] = lambda *_: runner.publish(Told("k", send=("y",)))
    runner.publish(Opened("k", send=("x",)))
    runner.run_pending()
    assert sent == ["x", "y"]


def test_a_declared_command_needs_a_handler():
    with pytest.raises(DefinitionError, match=r"ShipOrder, which has no handler"):
        Runner([orders.by_flow], handlers={orders.ReservePayment | orders.CancelOrder: print})


def test_a_runner_that_only_publishes_needs_no_handlers(start, sent):
    web = start(handlers=None, dispatch=False)
    web.publish(Opened("k", send=("x",)))
    with pytest.raises(SagaError, match="dispatch=False"):
        web.run_pending()
    start().run_pending()
    assert sent == ["x"]


def test_publish_all_commits_batch_by_batch_as_it_reads(runner):
    def events():
        for n in range(2500):
            assert n != 2000 or runner.instance("puppet", "1999")
            yield Opened(str(n))

    assert runner.publish_all(events()).stored == 2500


def test_events_before_a_bad_one_are_stored(runner):
    with pytest.raises(EncodingError, match=r"Opened\.key") as caught:
        runner.publish_all([Opened("a"), Opened(None), Opened("b")])
    assert caught.value.__notes__ == ["The 1 items before it are stored."]
    assert [instance.id for instance in runner.instances()] == ["a"]


@define
class Basket:
    key: str
    items: list[str]


def test_changing_an_event_after_publishing_it_changes_nothing(start):
    runner = start(
        flow("baskets")
        .correlate_all(lambda e: e.key)
        .starts_on(Basket)
        .step("open", on(Told, lambda e, r: [Do(e.key, r.initiating(Basket).items[0])], then=END))
        .build()
    )
    basket = Basket("k", ["tea"])
    runner.publish(basket)
    basket.items[0] = "gin"
    runner.publish(Told("k"))
    assert runner.history("baskets", "k")[-1].commands == (Do("k", "tea"),)


@frozen
class Tick:
    key: str


def counting():
    return (
        flow("counting")
        .correlate_all(lambda e: e.key)
        .starts_on(Opened)
        .step(
            "counting",
            when(counted(Tick, 300), lambda r: [Do("k", f"all {len(r)}")], then=END),
            on(Tick, lambda e, r: [Do("k", f"{r.count(Tick):03}")], then=STAY),
        )
        .build()
    )


def test_a_long_flow_reads_and_writes_no_more_as_it_grows(start, sent, monkeypatch):
    """Two runners take turns, so that each finds its copy out of date every time."""
    runners, read, written = [start(counting()), start(counting())], [], []
    kind = type(runners[0].store)
    journal, commit = kind.journal, kind.commit
    monkeypatch.setattr(kind, "journal", lambda s, it: read.extend(it) or journal(s, it))
    monkeypatch.setattr(kind, "commit", lambda s, it: written.append(len(str(it))) or commit(s, it))
    runners[0].publish(Opened("k"))
    for n in range(299):
        runners[n % 2].publish(Tick("k"))
    assert sum(span.last - span.first + 1 for span in read) < 2 * 299
    assert written[-1] < written[20] * 1.1
    monkeypatch.undo()
    runner = start(counting())
    runner.publish(Tick("k"))
    runner.run_pending()
    assert sent == [*(f"{n:03}" for n in range(1, 300)), "all 300"]
    state = runner.instance("counting", "k").state
    runner.close()
    assert list(state.received) == [Opened("k"), *[Tick("k")] * 300]


def test_a_closed_runner_says_so(runner):
    runner.close()
    with pytest.raises(SagaError, match="closed"):
        runner.publish(Opened("k"))


def test_an_undeclared_command_reads_back_as_its_own_class_among_namesakes(start):
    @frozen
    class Tick:
        key: str

    sent, mapper = [], stateless("mapper").on(Told, lambda e: Tick(e.key)).build()
    handlers = {object: lambda command, _: sent.append(command)}
    start(mapper, handlers=handlers).publish(Told("k"))
    start(mapper, handlers=handlers).run_pending()
    assert sent == [Tick("k")]


def test_each_attempt_gets_the_command_as_it_was_issued(start, clock):
    seen, mapper = [], stateless("mapper").on(Told, lambda e: Basket(e.key, ["tea"])).build()
    runner = start(
        mapper,
        handlers={
            Basket: lambda it, context: seen.append(it.items.pop()) or 1 / (context.attempt - 1)
        },
    )
    runner.publish(Told("k"))
    clock.set(runner.run_pending())
    runner.run_pending()
    assert seen == ["tea", "tea"]


@pytest.mark.parametrize("path", ["sagas.db", Path("sagas.db")])
def test_a_path_is_not_taken_for_a_store(path):
    with pytest.raises(TypeError, match=r"SqliteStore\(path\)"):
        Runner([], store=path)
