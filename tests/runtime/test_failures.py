import pytest
from returns.io import IOFailure
from returns.result import Failure, Success

from occurrent_saga import (
    END,
    STAY,
    Admin,
    CommandFailed,
    Disposition,
    Handler,
    Reply,
    Retry,
    StartTimeout,
    Status,
    StoreError,
    flow,
    on,
    saga,
    stateless,
)
from tests.runtime.support import HOUR, MINUTE, SECOND, Count, Do, Opened, Told, boom, drain, puppet

ONCE = Retry(attempts=1)


def admin(runner):
    return Admin(runner, actor="ops")


def test_a_poison_event_parks_only_its_instance_and_inputs_wait_in_order(start, sent):
    with start(puppet(poison={"bad"}).build()) as runner:
        runner.publish(Opened("a", send=("a0",)))
        assert runner.publish(Told("a", send=("bad",)))["puppet"] is Disposition.PARKED
        assert runner.publish(Told("a", send=("a2",)))["puppet"] is Disposition.WAITING
        runner.publish(Opened("b", send=("b0",)))
        assert (runner.run_pending(), sorted(sent)) == (None, ["a0", "b0"])
        (parked,) = runner.instances(status=Status.PARKED)
        assert (parked.id, parked.waiting, parked.reason) == ("a", 2, "Told: ValueError: poisoned")
        assert "in react" in parked.troubles[0].traceback
        assert admin(runner).retry("puppet", "a").unwrap().status is Status.PARKED
    runner = start()
    assert admin(runner).retry("puppet", "a").unwrap().state == Count(3)
    runner.run_pending()
    assert sent[2:] == ["bad", "a2"]
    assert [(it.actor, it.action) for it in runner.audits("puppet", "a")] == [("ops", "retry")] * 2


def test_waiting_inputs_keep_their_place_among_timers(start, sent, clock):
    with start(puppet(poison={"bad"}).build()) as runner:
        runner.publish_all([Opened("k", arm=(("A", HOUR),)), Told("k", send=("bad",))])
        clock.advance(2 * HOUR)
        runner.publish(Told("k", send=("late",)))
        assert (runner.run_pending(), sent) == (None, [])
    runner = start()
    admin(runner).retry("puppet", "k")
    runner.run_pending()
    assert sent == ["bad", "A", "late"]


def test_a_start_that_raises_is_kept(start, sent, clock):
    with start(puppet(poison={"bad"}).build()) as runner:
        runner.publish(Told("k", send=("early",)), time=clock.now())
        runner.publish(Opened("k", send=("bad",)), time=clock.now() - HOUR)
        runner.publish(Told("k", send=("late",)))
    runner = start()
    assert admin(runner).retry("puppet") == Success(1)
    runner.run_pending()
    assert sent == ["bad", "early", "late"]


@pytest.mark.parametrize("fault", ["input", "timer", "command"])
def test_skip_drops_only_what_is_at_fault(start, sent, clock, fault):
    sent.script["fails"] = boom
    runner = start(puppet(poison={"bad", "A"}).build(), retry=ONCE)
    told = {
        "input": {"send": ("bad",)},
        "timer": {"arm": (("A", SECOND),)},
        "command": {"send": ("fails",)},
    }
    runner.publish_all([Opened("k"), Told("k", **told[fault])])
    drain(runner, clock)
    runner.publish(Told("k", send=("next",)))
    assert runner.instance("puppet", "k").troubles[0].side == fault
    assert admin(runner).skip("puppet", "k").unwrap().status is Status.ACTIVE
    drain(runner, clock)
    assert sent == ["fails", "next"][fault != "command" :]
    assert runner.audits("puppet", "k")[0].action == "skip"


def test_cancel_ends_an_instance_with_its_timers_and_commands(runner, sent):
    runner.publish(Opened("k", send=("x",), arm=(("A", HOUR),)))
    assert admin(runner).cancel("puppet", "k").unwrap().status is Status.COMPLETED
    runner.publish(Opened("k", send=("y",)))
    assert (runner.run_pending(), sent) == (None, [])
    assert "1 unsent" in runner.audits("puppet", "k")[0].detail


@pytest.mark.parametrize(
    ("request_", "why"),
    [
        (lambda it: it.retry("puppet", "k"), "not parked"),
        (lambda it: it.skip("puppet", "k"), "not parked"),
        (lambda it: it.cancel("puppet", "k", at_version=7), "at version 1, not 7"),
        (lambda it: it.cancel("puppet", "other"), "no such instance"),
        (lambda it: it.cancel("other", "k"), "no such saga"),
        (lambda it: it.reconcile("puppet", "k"), "no call of unknown outcome"),
    ],
)
def test_a_request_that_makes_no_sense_fails_and_changes_nothing(runner, request_, why):
    runner.publish(Opened("k"))
    assert why in request_(admin(runner)).failure()
    assert runner.instance("puppet", "k").version == 1


def test_a_half_sent_list_goes_on_from_the_failure_with_the_same_keys(start, sent, clock):
    sent.script["y"] = lambda _, context: context.attempt < 3 and boom()
    with start() as runner:
        runner.publish(Opened("k", send=("x", "y", "z")))
        runner.run_pending()
    drain(start(), clock)
    assert sent == ["x", "y", "y", "y", "z"]
    assert [context.attempt for context in sent.contexts] == [1, 1, 2, 3, 1]
    assert len(set(sent.keys)) == 3


def test_default_retries_back_off_with_jitter_for_hours_and_then_park(runner, sent, clock):
    sent.script["x"], began, wakes = boom, clock.now(), []
    runner.publish(Opened("k", send=("x",), end=True))
    while wake := runner.run_pending():
        wakes.append(wake - clock.now())
        clock.set(wake)
    assert wakes[0] <= SECOND < wakes[1] < wakes[2] and len(set(wakes[-20:])) > 10
    assert max(wakes) <= 10 * MINUTE and 8 * HOUR < clock.now() - began < 10 * HOUR
    assert runner.instance("puppet", "k").status is Status.PARKED
    sent.script.clear()
    admin(runner).retry("puppet", "k")
    runner.run_pending()
    assert (runner.instance("puppet", "k").status, len(set(sent.keys))) == (Status.COMPLETED, 1)


@pytest.mark.parametrize(
    ("terms", "script", "calls"),
    [
        ({"retry": Retry(attempts=2)}, boom, 2),
        ({"once": True}, boom, 1),
        ({}, lambda *_: Failure("no"), 1),
        ({}, lambda *_: Reply(Told(None)), 1),
    ],
)
def test_a_handlers_terms_and_answer_bound_its_attempts(start, sent, clock, terms, script, calls):
    sent.script["x"] = script
    runner = start(handlers={Do: Handler(sent, **terms)})
    runner.publish(Opened("k", send=("x", "y")))
    drain(runner, clock)
    instance = runner.instance("puppet", "k")
    assert (sent, instance.status, instance.unsent) == (["x"] * calls, Status.PARKED, 2)


def test_a_saga_that_takes_command_failed_gets_it_and_is_not_parked(start, sent):
    sent.script["pay"] = lambda *_: Failure("declined")
    paying = (
        flow("paying")
        .correlate(Opened, lambda e: e.key)
        .starts_on(Opened, lambda e: [Do(e.key, "pay")])
        .step("paying", on(CommandFailed, lambda e, _: [Do(e.command.key, e.reason)], then=END))
    )
    runner = start(paying.build())
    runner.publish(Opened("k"))
    runner.run_pending()
    assert (sent, runner.instance("paying", "k").status) == (["pay", "declined"], Status.COMPLETED)


def test_a_failing_correlator_keeps_the_event_and_holds_up_nothing(start, sent):
    with start(puppet().correlate(Opened, boom).build(), puppet("other").build()) as runner:
        receipt = runner.publish(Opened("k", send=("x",)))
        assert (receipt["puppet"], receipt["other"]) == (Disposition.PARKED, Disposition.STARTED)
        (parked,) = runner.instances(status=Status.PARKED)
        assert "still fails" in admin(runner).retry("puppet", parked.id).failure()
    runner = start()
    assert admin(runner).retry("puppet") == Success(1)
    assert [instance.id for instance in runner.instances("puppet")] == ["k"]
    assert runner.audits("puppet", parked.id)[0].action == "retry"


def test_a_stateless_sagas_failure_is_kept_and_retried(start, sent):
    sent.script["x"] = boom
    mapper = stateless("mapper").on(Told, lambda e: [Do(e.key, it) for it in e.send]).build()
    runner = start(mapper, retry=ONCE)
    runner.publish(Told("k", send=("x", "y")), id="e-1")
    runner.run_pending()
    sent.script.clear()
    assert admin(runner).retry("mapper") == Success(1)
    runner.run_pending()
    assert (sent, list(runner.instances())) == (["x", "x", "y"], [])
    assert runner.audits("mapper", "e-1")[0].action == "retry"


def test_a_state_that_cannot_be_stored_parks_naming_the_field(start):
    broken = saga("broken", state=Count).correlate_all(lambda e: e.key).starts_on(Opened)
    runner = start(broken.evolve(Opened, lambda *_: Count(1.9)).build())
    runner.publish(Opened("k"))
    assert "Count.inputs cannot be stored" in runner.instance("broken", "k").reason


def test_a_timer_with_no_handler_parks(start, clock):
    typo = saga("typo").correlate_all(lambda e: e.key).starts_on(Opened)
    runner = start(typo.on_start(lambda *_: [StartTimeout("paymnet", HOUR)]).build())
    runner.publish(Opened("k"))
    drain(runner, clock)
    assert "'paymnet' has no handler" in runner.instance("typo", "k").reason


def test_a_store_fault_inside_a_reaction_is_not_the_sagas(start, monkeypatch):
    def careless(_, received):
        try:
            return [Do("k", str(received.count(Told)))]
        except Exception:
            return []

    def down(*_):
        raise StoreError("down")

    counting = flow("f").correlate_all(lambda e: e.key).starts_on(Opened)
    counting = counting.step("s", on(Told, careless, then=STAY)).build()
    start(counting).publish(Opened("k"))
    runner = start(counting)
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(runner.store, "journal", down)
        runner.publish(Told("k"))
    runner.publish(Told("k"))
    assert [record.commands for record in runner.history("f", "k")] == [(), (Do("k", "2"),)]


def test_the_log_says_what_parked_and_how_to_resume_but_no_payload(start, sent, caplog):
    sent.script["secret payload"] = boom
    runner = start(retry=ONCE)
    runner.publish(Opened("k", send=("secret payload",)))
    runner.run_pending()
    assert "'puppet' instance 'k' is parked" in caplog.text and "Admin.retry" in caplog.text
    assert "secret" not in caplog.text


def test_the_observer_hears_of_each_thing_and_cannot_break_it(start, sent, clock):
    heard = []
    sent.script["x"] = lambda _, context: context.attempt == 1 and boom()
    runner = start(observer=lambda it: heard.append((it.kind, it.name)) or boom())
    runner.publish(Opened("k", send=("x",), arm=(("A", HOUR),)), id="1")
    runner.publish(Opened("k"), id="1")
    drain(runner, clock)
    admin(runner).cancel("puppet", "k")
    assert heard == [
        ("published", "Opened"),
        ("started", "Opened"),
        ("duplicate", "Opened"),
        ("failed", "Do"),
        ("dispatched", "Do"),
        ("timer_fired", "A"),
        ("dispatched", "Do"),
        ("audit", "cancel"),
    ]


def test_a_store_fault_that_a_handler_meets_never_parks_it(start, sent, clock):
    def publishes(_, context):
        if context.attempt < 4:
            raise StoreError("busy")

    sent.script["x"] = publishes
    runner = start(retry=ONCE)
    runner.publish(Opened("k", send=("x",)))
    drain(runner, clock)
    assert (len(sent), runner.instance("puppet", "k").status) == (4, Status.ACTIVE)


async def exits(*_):
    raise SystemExit


@pytest.mark.parametrize("handler", [lambda *_: (yield), lambda *_: IOFailure("no"), exits])
def test_a_handler_that_did_not_do_its_work_is_not_taken_for_sent(start, handler):
    runner = start(handlers={Do: handler}, retry=ONCE)
    runner.publish_all(Opened(key, send=("x",)) for key in "ab")
    runner.run_pending()
    assert [instance.status for instance in runner.instances()] == [Status.PARKED] * 2
