"""The manual's runner on `step` does what ours does."""

from datetime import timedelta

from hypothesis import given, settings
from hypothesis import strategies as st

from examples.orders import CancelOrder, OrderCommand, OrderPlaced, ReservePayment, by_flow
from occurrent_saga import Admin, Envelope, Handler, ManualClock, Reply, Retry, Runner, engine
from tests.runtime.support import MINUTE, Do, Opened, Told, boom, puppet
from tests.test_docs import BLOCK, PAGES

CODE = BLOCK.search(PAGES["docs/extending.md"])[2]
defined = {}
exec(CODE, defined)
MiniRunner = defined["MiniRunner"]

keys = st.sampled_from("ab")
minutes = st.integers(0, 3).map(MINUTE.__mul__)
events = st.builds(
    lambda cls, key, send, arm, end: cls(key, tuple(send), tuple(arm), end=end),
    st.sampled_from([Opened, Told]),
    keys,
    st.lists(st.sampled_from(["x", "x", "ask", "flaky", "down", "poison"]), max_size=3),
    st.lists(st.tuples(st.sampled_from("AB"), minutes), max_size=2),
    st.sampled_from([False] * 7 + [True]),
)
moves = st.one_of(
    st.builds(Envelope, events, id=st.integers(0, 12)),
    minutes,
    st.just("run"),
    st.tuples(st.sampled_from(["retry", "skip"]), keys),
)


def test_it_is_under_a_hundred_lines():
    assert len(CODE.splitlines()) < 100


@settings(max_examples=150)
@given(st.lists(moves, min_size=8, max_size=30), st.booleans())
def test_it_makes_the_same_calls_and_ends_in_the_same_place(script, once):
    def options(calls):
        def handle(command, context):
            calls[command.key].append((command.what, context.idempotency_key, context.attempt))
            if command.what == "down" or (command.what == "flaky" and context.attempt == 1):
                boom()
            return Reply(Told(command.key, send=("x",))) if command.what == "ask" else None

        handlers = {Do: Handler(handle, once=once)}
        return {"handlers": handlers, "clock": clock, "retry": Retry(attempts=3)}

    clock, sagas = ManualClock(), [puppet(poison={"poison"}).build()]
    our_calls, its_calls = {"a": [], "b": []}, {"a": [], "b": []}
    ours = Runner(sagas, **options(our_calls))
    its = MiniRunner(":memory:", sagas, **options(its_calls))
    for move in [*script, "run"]:
        if isinstance(move, Envelope):
            ours.publish(move)
            its.publish(move)
        elif isinstance(move, timedelta):
            clock.advance(move)
        elif move == "run":
            # One thing at a time, so that ours too fires what is due before it makes a call.
            while ours.run_pending(limit=1) == clock.now():
                pass
            its.run_pending()
        elif (
            getattr(Admin(ours, actor="ops"), move[0])("puppet", move[1]).value_or(False)
            is not False
        ):
            request = engine.RetryRequest if move[0] == "retry" else engine.SkipRequest
            its.commit(("puppet", move[1]), request("ops"))
            its.commit(("puppet", move[1]), engine.Proceed(calls=False))
    assert its_calls == our_calls
    for instance in ours.instances():
        twin = its.instance("puppet", instance.id)
        assert (twin.version, twin.is_parked) == (instance.version, bool(instance.troubles))
    its.db.close()


def test_it_keeps_its_commands_timers_and_event_ids_across_a_restart(tmp_path, clock):
    sent, placed = [], Envelope(OrderPlaced("o-1", 9), id="e-1")
    handlers = {OrderCommand: lambda command, context: sent.append(command)}
    for _ in range(2):
        runner = MiniRunner(tmp_path / "db", [by_flow], handlers, clock)
        runner.publish(placed)
        runner.db.close()
    runner = MiniRunner(tmp_path / "db", [by_flow], handlers, clock)
    runner.run_pending()
    clock.advance(timedelta(minutes=30))
    runner.run_pending()
    runner.db.close()
    assert sent == [ReservePayment("o-1", 9), CancelOrder("o-1", "payment timeout")]
