import re
from datetime import timedelta
from decimal import Decimal
from threading import Event

import pytest
from attrs import evolve, frozen
from returns.result import Failure, Success

from occurrent_saga import (
    Admin,
    Begun,
    DefinitionError,
    Direction,
    Envelope,
    FailedNoEffect,
    ParkedError,
    Phase,
    ReactionError,
    Retry,
    Runner,
    RunStep,
    Status,
    StepSucceeded,
    Succeeded,
    Unresolved,
    transaction,
)
from tests.runtime.support import Do, Opened, boom, drain, puppet


@frozen
class Order:
    amount: int = 1
    trail: tuple[str, ...] = ()


@frozen
class Invoice:
    total: Decimal


class World(list):
    """Steps a, b and c, which leave their mark on the order unless a test scripts them."""

    def __init__(self):
        self.script, self.given = {}, {}

    def call(self, name):
        def call(order, context):
            self.append(name)
            self.given[name] = order, context
            if name in self.script:
                return self.script[name](order, context)
            return None if "undo" in name else Success(evolve(order, trail=(*order.trail, name)))

        return call

    def builder(self, options=None, **each):
        builder = transaction("checkout", entity=Order, **(options or {}))
        for name in "abc":
            terms = {"undo": self.call(f"undo {name}"), **each.get(name, {})}
            builder = builder.step(name, self.call(name), **terms)
        return builder


def refuse(*_):
    return Failure("declined")


@pytest.fixture
def world():
    return World()


@pytest.fixture
def start(open_store, clock):
    runners = []

    def start(builder, **options):
        options = {"retry": Retry(attempts=3), **options}
        runners.append(Runner([builder.build()], store=open_store(), clock=clock, **options))
        return runners[-1]

    yield start
    for runner in runners:
        runner.close()


@pytest.fixture
def run(start, clock):
    def run(builder, **options):
        runner = start(builder, **options)
        runner.begin("checkout", Order(), id="r")
        drain(runner, clock)
        return runner

    return run


def state(runner):
    return runner.instance("checkout", "r").state


def admin(runner):
    return Admin(runner, actor="ops")


def test_the_value_is_pure_and_calls_nothing(world):
    checkout = world.builder().build()
    first = checkout.start(Begun("r", Order()))
    second = checkout.handle(first.state, StepSucceeded("a", Order(2)))
    assert (first.state.phase, first.commands) == (Phase.STARTED, (RunStep("a", Order()),))
    assert (second.state.phase, second.commands) == (Phase.IN_PROGRESS, (RunStep("b", Order(2)),))
    assert world == []


def test_each_step_gets_the_last_ones_result_and_history_shows_it(run, world, clock):
    world.script["b"] = lambda order, context: Success(order) if context.attempt > 1 else boom()
    runner = run(world.builder(b={"idempotent": True}))
    assert runner.result("checkout", "r") == Success(Order(1, ("a", "c")))
    begun, *steps = runner.history("checkout", "r")
    assert begun.state.entity == Order()
    assert [
        (it.input.step, it.attempt, it.before.entity.trail, it.state.entity.trail) for it in steps
    ] == [
        ("a", 1, (), ("a",)),
        ("b", 2, ("a",), ("a",)),
        ("c", 1, ("a",), ("a", "c")),
    ]
    assert begun.at < steps[1].started <= steps[1].ended == clock.now()


def test_steps_may_be_async_skipped_queries_or_change_the_entitys_type(run, world):
    async def bill(order, _):
        return Success(Invoice(Decimal(order.amount)))

    builder = (
        transaction("checkout", entity=Order)
        .query("look", world.call("look"))
        .step("never", boom, when=lambda order: order.amount > 1)
        .step("bill", bill, output=Invoice)
    )
    assert run(builder).result("checkout", "r") == Success(Invoice(Decimal(1)))


def test_a_steps_return_annotation_declares_its_output(run):
    def bill(order, _) -> Success[Invoice]:
        return Success(Invoice(Decimal(1)))

    runner = run(transaction("checkout", entity=Order).step("bill", bill))
    assert state(runner).entity == Invoice(Decimal(1))


def test_a_failure_undoes_finished_steps_in_reverse_with_their_context(run, world):
    world.script.update({"c": refuse, "undo b": lambda *_: {"refund": Decimal("1.50")}})
    runner = run(world.builder())
    assert world == ["a", "b", "c", "undo b", "undo a"]
    assert (state(runner).phase, state(runner).entity) == (Phase.FAILED, Order(1, ("a", "b")))
    assert runner.result("checkout", "r") == Failure("declined")
    given, context = world.given["undo a"]
    assert (given, context.output, context.last_entity) == (
        Order(),
        Order(1, ("a",)),
        Order(1, ("a", "b")),
    )
    assert (context.reason, context.hints) == ("declined", {"refund": Decimal("1.50")})
    assert len({context.idempotency_key for _, context in world.given.values()}) == 5


@pytest.mark.parametrize(
    ("terms", "script", "calls", "why"),
    [
        ({}, boom, 1, "ConnectionError"),
        ({"idempotent": True}, boom, 3, "ConnectionError"),
        ({"idempotent": True, "retry": Retry(attempts=2)}, boom, 2, "ConnectionError"),
        ({}, lambda order, _: order, 1, "returned Order, not a Result"),
        ({}, lambda *_: Success(Invoice(Decimal(1))), 1, "not a declared entity"),
        ({}, lambda *_: Success(Order("x")), 1, "amount cannot be stored"),
        ({"time_limit": timedelta(seconds=0.2)}, lambda *_: Event().wait(5), 1, "time limit"),
    ],
)
def test_what_proves_nothing_makes_the_run_unknown(run, world, terms, script, calls, why):
    world.script["b"] = script
    runner = run(world.builder(b=terms))
    (parked,) = runner.instances(status=Status.PARKED)
    assert (world, parked.state.phase, parked.step) == (["a", *"b" * calls], Phase.UNKNOWN, "b")
    assert why in parked.reason
    with pytest.raises(ParkedError):
        runner.result("checkout", "r")


def test_an_uncertain_call_is_neither_retried_nor_skipped_by_an_operator(run, world):
    world.script["b"] = boom
    runner = run(world.builder())
    assert "resolve" in admin(runner).retry("checkout", "r").failure()
    assert "resolve" in admin(runner).skip("checkout", "r").failure()
    assert runner.audits("checkout", "r") == []


def test_a_refused_undo_stops_the_run_until_it_is_retried(run, world):
    world.script.update({"c": refuse, "undo b": refuse})
    runner = run(world.builder())
    assert (world[-1], runner.instance("checkout", "r").status) == ("undo b", Status.PARKED)
    del world.script["undo b"]
    admin(runner).retry("checkout", "r").unwrap()
    runner.run_pending()
    assert (world[3:], state(runner).phase) == (["undo b", "undo b", "undo a"], Phase.FAILED)


def test_a_step_with_no_undo_is_left_to_an_operator(run, world):
    world.script["c"] = refuse
    runner = run(world.builder(b={"undo": None}))
    instance = runner.instance("checkout", "r")
    assert (instance.state.phase, "no undo" in instance.reason) == (Phase.UNKNOWN, True)
    admin(runner).resolve("checkout", "r", Succeeded(), at_version=instance.version).unwrap()
    runner.run_pending()
    assert (world[-1], state(runner).phase) == ("undo a", Phase.FAILED)


def test_a_decision_holds_only_for_its_version_and_is_audited_without_payload(run, world):
    world.script["b"] = boom
    runner = run(world.builder())
    version, decision = runner.instance("checkout", "r").version, Succeeded(Order(1, ("secret",)))
    resolve = admin(runner).resolve
    assert "Look again" in resolve("checkout", "r", decision, at_version=version - 1).failure()
    assert "Unresolved" in resolve("checkout", "r", Unresolved(), at_version=version).failure()
    assert "declared" in resolve("checkout", "r", Succeeded("x"), at_version=version).failure()
    resolve("checkout", "r", decision, at_version=version).unwrap()
    assert isinstance(resolve("checkout", "r", FailedNoEffect(), at_version=version), Failure)
    runner.run_pending()
    assert state(runner).entity.trail == ("secret", "c")
    (audit,) = runner.audits("checkout", "r")
    assert (audit.actor, audit.action, "secret" in repr(audit)) == ("ops", "resolve", False)


def test_a_reconciler_is_asked_only_on_an_operators_authority(run, start, world):
    world.script["b"], asked = boom, []
    builder = world.builder().reconcile(
        lambda it: asked.append(it) or FailedNoEffect(), settle=timedelta(0)
    )
    runner = run(builder)
    version = runner.instance("checkout", "r").version
    assert asked == []
    start(builder, reconcile=True).run_pending()
    (doubt,), (given, context) = asked, world.given["b"]
    assert (doubt.saga_id, doubt.step, doubt.direction) == ("r", "b", Direction.FORWARD)
    assert (doubt.idempotency_key, doubt.input, doubt.version) == (
        context.idempotency_key,
        given,
        version,
    )
    assert (world[-1], state(runner).phase) == ("undo a", Phase.FAILED)


def test_evidence_gathered_for_an_older_version_is_refused(run, world):
    def slow(_):
        admin(runner).cancel("checkout", "r")
        return Succeeded()

    world.script["b"] = boom
    runner = run(world.builder().reconcile(slow))
    assert "Look again" in admin(runner).reconcile("checkout", "r").failure()


@pytest.mark.parametrize("answer", [Unresolved, boom, lambda: None])
def test_an_unresolved_run_stays_unknown_and_does_not_spin(run, world, answer):
    world.script["b"], asked = boom, []
    runner = run(world.builder().reconcile(lambda it: asked.append(it) or answer()), reconcile=True)
    assert (len(asked), state(runner).phase) == (3, Phase.UNKNOWN)


def test_an_undo_that_always_refuses_does_not_spin_with_the_reconciler(run, world):
    world.script.update({"b": refuse, "undo a": refuse})
    builder = world.builder().reconcile(lambda _: FailedNoEffect(), settle=timedelta(0))
    runner = run(builder, reconcile=True)
    assert (world.count("undo a"), state(runner).phase) == (4, Phase.UNKNOWN)


def test_cancel_waits_for_the_step_in_flight_and_then_compensates(start, world):
    def cancelled_meanwhile(order, _):
        admin(runner).cancel("checkout", "r").unwrap()
        runner.run_pending()
        assert world == ["a", "b"]
        return Success(order)

    world.script["b"] = cancelled_meanwhile
    runner = start(world.builder())
    runner.begin("checkout", Order(), id="r")
    runner.run_pending()
    assert world == ["a", "b", "undo b", "undo a"]
    assert runner.result("checkout", "r") == Failure("cancelled")


def test_cancel_never_starts_a_step_that_was_only_queued(start, world):
    runner = start(world.builder())
    runner.begin("checkout", Order(), id="r")
    runner.run_pending(limit=1)
    admin(runner).cancel("checkout", "r").unwrap()
    runner.run_pending()
    assert (world, state(runner).phase) == (["a", "undo a"], Phase.FAILED)


def test_a_restart_resumes_at_the_exact_step(start, world):
    for _ in range(4):
        with start(world.builder()) as runner:
            runner.begin("checkout", Order(), id="r")
            runner.run_pending(limit=1)
    assert world == ["a", "b", "c"]


def test_ids_have_a_prefix_and_a_uuid7(start, world):
    uuid7 = "[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"
    first, given = start(world.builder()).begin_all("checkout", [Order(), Envelope(Order(), id=7)])
    assert re.fullmatch(f"chec-{uuid7}", first) and given == "7"
    assert start(world.builder({"prefix": "Web-2"})).begin("checkout", Order()).startswith("web-2-")
    with pytest.raises(DefinitionError, match="prefix"):
        world.builder({"prefix": "a b"}).build()


def test_a_custom_key_sees_only_run_step_and_direction(run, world):
    world.script["b"] = refuse
    run(world.builder({"key": lambda *parts: "/".join(map(str, parts))}))
    assert world.given["undo a"][1].idempotency_key == "r/a/Direction.UNDO"


def test_begin_refuses_a_foreign_entity(start, world):
    with pytest.raises(ReactionError, match="Invoice"):
        start(world.builder()).begin("checkout", Invoice(Decimal(1)))


def test_a_handler_can_begin_a_run_and_a_caller_wait_for_it(world):
    checkout = world.builder().build()
    handlers = {Do: lambda _, context: runner.begin(checkout, Order(), id=context.saga_id)}
    with Runner([checkout, puppet().build()], handlers=handlers).start() as runner:
        runner.publish(Opened("r", send=("x",)))
        assert runner.result(checkout, "r") == Success(Order(1, ("a", "b", "c")))


def test_an_undo_gets_its_steps_own_output_across_queries(run, world):
    builder = transaction("checkout", entity=Order)
    for name in "ab":
        builder = builder.step(name, world.call(name), undo=world.call(f"undo {name}"))
        builder = builder.query(name.upper(), world.call(name.upper()))
    run(builder.step("c", refuse))
    outputs = [world.given[f"undo {name}"][1].output.trail for name in "ab"]
    assert outputs == [("a",), ("a", "A", "b")]


def test_cancel_gets_past_a_condition_that_raises(run, world):
    runner = run(world.builder(b={"when": boom}))
    admin(runner).cancel("checkout", "r").unwrap()
    runner.run_pending()
    assert (world, state(runner).phase) == (["a", "undo a"], Phase.FAILED)


def test_a_step_keeps_its_derived_id_when_an_operator_retries_it(run, world):
    ids = []
    world.script["b"] = lambda _, context: ids.append(context.derived_id) or boom()
    runner = run(world.builder(b={"idempotent": True}))
    admin(runner).retry("checkout", "r").unwrap()
    runner.run_pending()
    assert (len(ids), len(set(ids))) == (4, 1)


def test_a_step_that_is_no_longer_idempotent_is_not_retried(start, world, clock):
    world.script["a"] = boom
    first = start(world.builder(a={"idempotent": True}))
    first.begin("checkout", Order(), id="r")
    first.run_pending()
    drain(start(world.builder()), clock)
    assert (world, state(first).phase) == (["a"], Phase.UNKNOWN)


def test_a_decision_must_give_what_the_step_would_have(run):
    runner = run(transaction("checkout", entity=Order).step("bill", boom, output=Invoice))
    version = runner.instance("checkout", "r").version
    refusal = admin(runner).resolve("checkout", "r", Succeeded(), at_version=version).failure()
    assert "gave the type Order" in refusal


def test_a_step_with_no_undo_names_the_remedy_and_can_be_retried_once_it_has_one(world):
    world.script["c"] = refuse
    before = Runner([world.builder(b={"undo": None}).build()])
    before.begin("checkout", Order(), id="r")
    before.run_pending()
    assert "undo=lambda *_: None, undo_idempotent=True" in before.instance("checkout", "r").reason

    fixed = world.builder(b={"undo": lambda *_: None, "undo_idempotent": True})
    after = Runner([fixed.build()], store=before.store)
    admin(after).retry("checkout", "r").unwrap()
    after.run_pending()
    assert (world[-1], state(after).phase) == ("undo a", Phase.FAILED)


@pytest.mark.parametrize("wrong", [lambda: None, lambda order: None, lambda a, b, c: None])
def test_a_step_or_undo_with_other_parameters_is_refused_at_once(wrong):
    builder = transaction("checkout", entity=Order)
    with pytest.raises(TypeError, match=r"Step 'a' needs a function of \(entity, context\)"):
        builder.step("a", wrong)
    with pytest.raises(TypeError, match=r"undo of 'a' must be a function of \(entity, context\)"):
        builder.each("a", refuse, items=list, undo=wrong)
