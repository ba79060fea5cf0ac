import subprocess
import sys

import pytest
from attrs import astuple, evolve, field, frozen, make_class
from returns.result import Failure, Success

from examples import orders
from occurrent_saga import (
    END,
    NEXT,
    STAY,
    Admin,
    Codec,
    DefinitionError,
    Disposition,
    ReleaseError,
    Runner,
    Status,
    check_release,
    event,
    flow,
    on,
    saga,
    stateless,
    stored,
    timeout,
    transaction,
    when,
)
from tests.runtime.support import HOUR, MINUTE, Do, Opened, Told, boom, drain, puppet


def record(name, *, schema=None, **fields):
    """A class as one release defines it. A field is its type, or its type and its default."""
    specs = {
        key: field(type=it[0], default=it[1]) if isinstance(it, tuple) else field(type=it)
        for key, it in fields.items()
    }
    return stored(**(schema or {}))(make_class(name, specs, frozen=True, slots=True))


def waiter(step="wait", *, say="done", version=1, deadline=True, branches=()):
    late = [timeout(lambda _: [Do("k", "late")], after=HOUR, then=END)] * deadline
    done = on(Told, lambda e, _: [Do(e.key, say)], then=END)
    return (
        flow("f", version=version)
        .correlate_all(lambda e: e.key)
        .starts_on(Opened)
        .step(step, *branches, done, *late)
    )


def keeper(state, initial, change=lambda state: state):
    return (
        saga("keeper", state=state)
        .correlate_all(lambda e: e.key)
        .starts_on(Opened)
        .evolve(Opened, lambda *_: initial)
        .evolve(Told, lambda state, _: change(state))
        .build()
    )


def steps(*names, version=1, called=None):
    builder = transaction("t", entity=int, version=version)
    for name in names:
        builder = builder.step(
            name, lambda n, context: called.append(context.idempotency_key) or Success(n + 1)
        )
    return builder.build()


def test_the_fingerprint_does_not_depend_on_the_process():
    code = "from examples.orders import by_flow; print(by_flow.outline.fingerprint)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == (
        orders.by_flow.outline.fingerprint
    )
    assert (
        waiter(say="a").build().outline.fingerprint == waiter(say="b").build().outline.fingerprint
    )
    assert waiter("other").build().outline.fingerprint != waiter().build().outline.fingerprint


def test_old_instances_finish_on_their_version_and_new_ones_begin_on_the_highest(start, sent):
    old, new = waiter(say="old").build(), waiter("other", say="new", version=2).build()
    start(old).publish(Opened("a"))
    runner = start(new, old)
    runner.publish_all([Opened("b"), Told("a"), Told("b")])
    runner.run_pending()
    assert sent == ["old", "new"]
    assert [(it.saga_version, it.fingerprint) for it in runner.instances()] == [
        (1, old.outline.fingerprint),
        (2, new.outline.fingerprint),
    ]


def test_a_changed_reaction_and_an_added_step_simply_work(start, sent):
    start(waiter().build()).publish(Opened("k"))
    added = waiter(say="changed", branches=[on(Opened, then=NEXT)]).step("more", on(Told, then=END))
    runner = start(added.build())
    runner.publish(Told("k"))
    runner.run_pending()
    assert sent == ["changed"]


def test_a_changed_condition_counts_afresh(start):
    def counting(what):
        wanted = event(Told, 2, where=lambda e: e.send == (what,))
        begun = flow("f").correlate_all(lambda e: e.key).starts_on(Opened)
        return begun.step("s", when(wanted, then=END)).build()

    start(counting("x")).publish_all([Opened("k"), Told("k", ("x",))])
    runner = start(counting("y"))
    runner.publish(Told("k", ("y",)))
    assert runner.instance("f", "k").status is Status.ACTIVE


V1, V2 = record("State", n=int), record("State", n=int, needed=str)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (waiter().build(), waiter("renamed").build(), "step 'wait', which is gone"),
        (waiter().build(), waiter(deadline=False).build(), "timer 'step:wait' has no handler"),
        (waiter().build(), waiter(version=2).build(), "version 1, which is not registered"),
        (keeper(V1, V1(1)), keeper(V2, None), "State.needed cannot be read"),
        (steps("a", "b"), steps("a", "new", "b"), "steps of version 1 differ"),
    ],
)
@pytest.mark.parametrize("count", [2, 250])
def test_code_that_would_strand_instances_is_refused(start, open_store, old, new, cause, count):
    runner = start(old)
    if old.name == "t":
        runner.begin_all(old, range(count))
    else:
        runner.publish_all(Opened(str(n)) for n in range(count))
    editions = runner.store.editions()
    report = check_release([new], open_store())
    assert (report.ok, report.checked, report.findings[0].count) == (False, count, count)
    with pytest.raises(ReleaseError, match=f"Saga '{old.name}': {count} instances .*{cause}"):
        start(new)
    assert runner.store.editions() == editions
    assert check_release([old], open_store()).ok


def test_a_queued_command_must_keep_its_handler_even_after_the_end(start):
    old = start(waiter().build())
    old.publish_all([Opened("k"), Told("k")])
    with pytest.raises(ReleaseError, match=r"1 instance .*'Do'"):
        start(waiter().build(), handlers={})
    old.run_pending()
    start(waiter("anything", version=9).build(), handlers={})


@pytest.mark.parametrize("new", [record("Ship2", key=str), record("Ship", key=str, added=int)])
def test_the_check_reads_declared_commands_without_handlers(start, open_store, new):
    def issuing(cls):
        builder = flow("f", commands=cls).correlate_all(lambda e: e.key)
        return builder.starts_on(Opened, lambda e: [cls(e.key)]).step("s", on(Told, then=END))

    old = record("Ship", key=str)
    start(issuing(old).build(), handlers={old: print}).publish(Opened("k"))
    assert check_release([issuing(old).build()], open_store()).ok
    (finding,) = check_release([issuing(new).build()], open_store()).findings
    assert finding.blocking and finding.cause.startswith("Ship")


def test_two_classes_under_one_name_are_refused():
    twins = [
        saga(name).correlate_all(str).starts_on(record("Twin", key=str)).build() for name in "ab"
    ]
    with pytest.raises(DefinitionError, match="stored as 'Twin'"):
        Runner(twins)


def test_old_records_are_upcast_under_their_former_names_and_never_rewritten(start):
    def flow_of(cls):
        return (
            flow("f")
            .correlate_all(lambda e: e.key)
            .starts_on(cls)
            .step("s", on(Told, then=STAY))
            .build()
        )

    paid = record("Paid", key=str, euros=int)
    start(flow_of(paid)).publish(paid("k", 2))
    chain = {
        1: lambda d: {"key": d["key"], "cents": d["euros"] * 100},
        2: lambda d: {**d, "unit": "EUR"},
    }
    schema = {"name": "billing.Settled", "former": ["Paid"], "version": 3, "upcasters": chain}
    settled = record("Settled", schema=schema, key=str, cents=int, unit=str)
    runner = start(flow_of(settled))
    runner.publish(Told("k"))
    assert runner.instance("f", "k").state.received[0] == settled("k", 200, "EUR")
    assert '"euros":2' in runner.store.log(0, 1)[0][1].body


def test_a_saga_can_bring_its_own_codec(start):
    codec = Codec().convert(complex, dump=str, load=complex)
    own = saga("own", state=complex).codec(codec).correlate_all(lambda e: e.key).starts_on(Opened)
    own = own.evolve(Opened, lambda *_: 1 + 2j).build()
    start(own).publish(Opened("k"))
    assert start(own).instance("own", "k").state == 1 + 2j


def carts():
    old_item, new_item = (
        record("Item", sku=str, n=int),
        record("Item", sku=str, n=int, tax=(int, 0)),
    )
    old = record("Cart", items=tuple[old_item, ...], top=old_item)
    new = record("Cart", items=tuple[new_item, ...], top=new_item, note=(str, ""))
    return old, old_item, new, new_item


@pytest.mark.parametrize("old_first", [True, False])
def test_fields_that_old_code_does_not_know_survive_its_changes(start, old_first):
    old, old_item, new, item = carts()

    def change(cart):
        *_, a, b = cart.items
        return old((old_item("c", 1), a, evolve(b, n=b.n + 1)), evolve(cart.top, sku="z"))

    if old_first:
        start(keeper(old, None, change))
    newer = start(keeper(new, new((item("a", 1, 5), item("b", 1, 6)), item("t", 1, 7), "gift")))
    newer.publish(Opened("k"))
    start(keeper(old, None, change)).publish_all([Told("k"), Told("k")])
    assert newer.instance("keeper", "k").state == new(
        (item("c", 1), item("a", 1, 5), item("b", 3, 6)), item("z", 1, 7), "gift"
    )


def test_old_code_leaves_a_change_that_it_cannot_carry_fields_through(start):
    old, old_item, new, item = carts()
    older = start(keeper(old, None, lambda cart: evolve(cart, items=(old_item("other", 1),))))
    newer = start(
        keeper(new, new((item("a", 1, 5),), item("t", 1)), lambda it: evolve(it, note="new"))
    )
    newer.publish(Opened("k"))
    assert older.publish(Told("k"))["keeper"] is Disposition.WAITING
    newer.run_pending()
    assert newer.instance("keeper", "k").state.note == "new"


def test_a_downcaster_lets_old_code_change_a_newer_schema_and_lose_nothing(start):
    down = {2: lambda d: {"euros": d["cents"] // 100}}
    up = {1: lambda d: {"cents": d["euros"] * 100, "unit": "EUR"}}
    old = record("Sum", schema={"downcasters": down}, euros=int)
    new = record("Sum", schema={"version": 2, "upcasters": up}, cents=int, unit=str)
    newer = start(keeper(new, new(300, "USD")))
    newer.publish(Opened("k"))
    start(keeper(old, None, lambda it: old(it.euros + 1))).publish_all([Told("k"), Told("k")])
    assert newer.instance("keeper", "k").state == new(500, "USD")


@pytest.mark.parametrize("version", [1, 2])
def test_what_old_code_cannot_run_it_leaves_in_order(start, sent, clock, version):
    old = waiter().build()
    new = (
        flow("f", version=version)
        .correlate_all(lambda e: e.key)
        .starts_on(Opened)
        .step(
            "added",
            on(Told, lambda e, _: [Do(e.key, *e.send)], then=STAY),
            timeout(lambda _: [Do("k", "due")], after=MINUTE, then=NEXT),
        )
        .step("wait", on(Told, then=END))
        .build()
    )
    start(old)
    start(new).publish_all([Opened("a"), Opened("b")])
    older = start(old)
    older.publish_all([Told("a", ("1",)), Told("a", ("2",))])
    clock.advance(HOUR)
    assert (older.run_pending(), sent) == (None, [])
    assert {instance.status for instance in older.instances()} == {Status.ACTIVE}
    report = check_release([old], older.store)
    assert not report.ok and "2 instances must wait for a newer release" in str(report)
    start(new).run_pending()
    assert [
        (it.saga_id, what)
        for it, what in zip(sent.contexts, sent, strict=True)
        if it.saga_id == "a"
    ] == [
        ("a", "1"),
        ("a", "2"),
        ("a", "due"),
    ]
    assert len(sent) == 4


def test_a_migration_moves_steps_and_timers_with_a_dry_run_and_an_audit(start, sent, clock):
    old, new = waiter().build(), waiter("renamed", version=2).build()
    start(old).publish_all(Opened(key) for key in "abc")
    runner, due = start(old, new), clock.now() + HOUR
    clock.advance(MINUTE)

    def migrate(spare, **options):
        def move(it):
            return it if it.saga_id == spare else it.rename_step("wait", "renamed")

        return Admin(runner, actor="ops").migrate("f", move, from_version=1, **options).unwrap()

    dry = migrate("b", dry_run=True)
    assert (dry.migrated, list(dry.refused)) == (2, ["b"])
    assert {(it.step, it.version) for it in runner.instances()} == {("wait", 1)}
    assert "no step 'wait'" in migrate("b").refused["b"]
    assert migrate(None).migrated == 1
    runner = start(new)
    assert runner.instance("f", "a").timers == {"step:renamed": due}
    assert [audit.action for audit in runner.audits("f", "a")] == ["migrate"]
    drain(runner, clock)
    assert (sent, clock.now()) == (["late"] * 3, due)


def test_a_migrated_transaction_keeps_the_key_of_its_queued_step(start, new_store):
    unchanged, migrated = [], []
    plain = start(steps("a", "b", called=unchanged), store=new_store()())
    old, new = steps("a", "b", called=migrated), steps("a", "z", version=2, called=migrated)
    for runner in (plain, start(old)):
        runner.begin("t", 0, id="r")
        runner.run_pending(limit=1)
    plain.run_pending()
    admin = Admin(start(old, new), actor="ops")
    assert admin.migrate("t", lambda it: it.rename_step("b", "z"), from_version=1).unwrap().migrated
    runner = start(new)
    runner.run_pending()
    assert (runner.result("t", "r"), migrated) == (Success(2), unchanged)


@frozen
class Unknown:
    key: str


def test_a_waiting_input_that_cannot_be_decoded_parks_and_can_be_skipped(start):
    def taking(cls):
        return puppet(poison={"bad"}).evolve(cls, lambda state, _: state).build()

    start(taking(Unknown)).publish_all([Opened("k"), Told("k", ("bad",)), Unknown("k")])
    admin = Admin(start(taking(record("Other", key=str))), actor="ops")
    assert "'Unknown'" in admin.skip("puppet", "k").unwrap().reason
    assert admin.skip("puppet", "k").unwrap().status is Status.ACTIVE


def test_one_that_is_parked_as_unreadable_blocks_no_release_whatever_the_words(start, open_store):
    def taking(cls):
        return puppet(poison={"bad"}).evolve(cls, lambda state, _: state).build()

    start(taking(Unknown)).publish_all([Opened("k"), Told("k", ("bad",)), Unknown("k")])
    lacking = taking(record("Other", key=str))
    assert not check_release([lacking], open_store()).ok  # A reaction's error has parked it.
    Admin(start(lacking), actor="ops").skip("puppet", "k").unwrap()
    assert check_release([lacking], open_store()).ok
    assert check_release([taking(record("Unknown", key=str, added=int))], open_store()).ok


def test_an_unreadable_input_does_not_excuse_a_command_that_lost_its_handler(start, open_store):
    def taking(cls):
        return waiter(branches=[on(cls, boom, then=STAY), on(Opened, say, then=STAY)]).build()

    def say(*_):
        return [Do("k", "unsent")]

    start(taking(Unknown)).publish_all([Opened("k"), Opened("k"), Unknown("k")])
    lacking = taking(record("Other", key=str))
    parked = Admin(start(lacking), actor="ops").retry("f", "k").unwrap()
    assert "'Unknown'" in parked.reason and parked.unsent
    assert check_release([taking(Unknown)], open_store(), handlers={Do: print}).ok
    (finding,) = check_release([taking(Unknown)], open_store(), handlers={}).findings
    assert "Keep that command" in finding.remedy


def test_unknown_fields_stay_with_their_members_of_a_set(start):
    _, old_item, _, item = carts()
    old = record("Bag", n=int, items=frozenset[old_item])
    new = record("Bag", n=int, items=frozenset[item])
    items = frozenset(item(str(n), 1, n) for n in range(20))
    older, newer = (
        start(keeper(old, None, lambda it: evolve(it, n=1))),
        start(keeper(new, new(0, items))),
    )
    newer.publish(Opened("k"))
    older.publish(Told("k"))
    assert newer.instance("keeper", "k").state == new(1, items)


def test_an_entitys_unknown_fields_survive_the_steps_and_reach_the_undos_of_old_code(start):
    undone = []

    def release(cls, first):
        return (
            transaction("t", entity=cls)
            .step("a", first, undo=lambda it, context: undone.append((it, context.output)))
            .step("b", lambda it, _: Success(evolve(it, n=it.n + 1)), undo=lambda *_: None)
            .step("c", lambda *_: Failure("no"))
            .build()
        )

    old, new = record("Order", n=int), record("Order", n=int, auth=(str, ""))
    older = start(release(old, boom))
    newer = start(release(new, lambda it, _: Success(evolve(it, auth="A-1"))))
    newer.begin("t", new(0, "none"), id="r")
    newer.run_pending(limit=1)
    older.run_pending(limit=3)
    newer.run_pending()
    assert newer.instance("t", "r").state.entity == new(1, "A-1")
    assert undone == [(new(0, "none"), new(0, "A-1"))]


def test_old_code_does_not_send_a_command_without_its_new_fields(start):
    sent = []

    def release(cls, *fields):
        paying = stateless("pay", commands=cls).on(Told, lambda _: cls(*fields)).build()
        return start(paying, handlers={cls: lambda command, _: sent.append(astuple(command))})

    older = release(record("Pay", sum=int), 5)
    newer = release(record("Pay", sum=int, unit=(str, "EUR")), 5, "JPY")
    newer.publish(Told("k"))
    assert (older.run_pending(), sent) == (None, [])
    (left,) = older.instances()
    assert "newer release" in left.reason
    assert "newer release" in Admin(older, actor="ops").retry("pay", left.id).failure()
    report = check_release(older.sagas, older.store, handlers={older.sagas[0].commands: print})
    assert "A Pay has fields that this code would not send" in str(report) and not report.ok
    assert (newer.run_pending(), sent) == (None, [(5, "JPY")])


@pytest.mark.parametrize(
    ("names", "step", "why"),
    [("bac", "b", "repeat a step: 'a'"), ("acb", "b", "skip a step: 'c'"), ("abc", "c", "move to")],
)
def test_a_migration_cannot_repeat_or_skip_a_step(start, names, step, why):
    runner = start(steps(*"abc", called=[]))
    runner.begin("t", 0, id="r")
    runner.run_pending(limit=1)
    admin = Admin(start(steps(*"abc"), steps(*names, version=2)), actor="ops")
    report = admin.migrate(
        "t", lambda it: evolve(it, state=evolve(it.state, step=step)), from_version=1
    )
    assert why in report.unwrap().refused["r"]


def test_a_migrated_entity_reaches_the_queued_step(start):
    start(steps("a")).begin("t", 0, id="r")
    runner = start(steps("a"), steps("a", version=2, called=[]))
    Admin(runner, actor="ops").migrate(
        "t", lambda it: evolve(it, state=evolve(it.state, entity=100)), from_version=1
    )
    runner.run_pending()
    assert runner.result("t", "r") == Success(101)


def test_migrated_commands_keep_their_whole_context(start, new_store, sent):
    def contexts(store, migrating):
        old = start(puppet().build(), store=store())
        old.publish(Opened("k", send=("x", "y")), id="1", headers={"by": "one"})
        old.publish(Told("k", send=("z",)), id="2", headers={"by": "other"})
        old.run_pending(limit=1)
        if migrating:
            both = start(puppet().build(), puppet(version=2).build(), store=store())
            assert (
                Admin(both, actor="ops")
                .migrate("puppet", lambda it: it, from_version=1)
                .unwrap()
                .migrated
            )
        start(puppet().build(), puppet(version=2).build(), store=store()).run_pending()
        names = "idempotency_key", "headers", "causation_id", "correlation_id", "derived_id"
        return [[getattr(it, name) for name in names] for it in sent.contexts[-3:]]

    assert contexts(new_store(), True) == contexts(new_store(), False)
    assert sent == [*"xyzxyz"]


def test_the_check_reads_early_events_and_names_sagas_that_it_was_not_given(start):
    runner = start(puppet().evolve(Unknown, lambda state, _: state).build(), waiter().build())
    runner.publish_all([Unknown("early"), Opened("k")])
    report = check_release([puppet().build()], runner.store)
    assert ("'Unknown'" in str(report), report.ok, report.unchecked) == (True, False, ("f",))


def test_the_check_fails_for_a_renamed_saga(runner):
    runner.publish(Opened("k"))
    report = check_release([puppet("renamed").build()], runner.store)
    assert (report.ok, str(report)) == (
        False,
        "Saga 'puppet' has live instances, and is not defined here.",
    )


class Overtaken:
    """A store in which a worker runs just before each read of a journal."""

    def __init__(self, store, worker):
        self.store, self.worker = store, worker

    def __getattr__(self, name):
        if name == "journal":
            self.worker.run_pending()
        return getattr(self.store, name)


@pytest.mark.parametrize("reading", ["start", "check_release"])
def test_an_instance_that_ends_while_a_release_is_checked_is_not_stranded(
    start, open_store, sent, reading
):
    mails = stateless("mails").on(Opened, lambda e: Do(e.key, "mail"))
    worker = start(mails.build())
    worker.publish(Opened("a"))
    newer = mails.on(record("Returned", key=str), lambda e: Do(e.key, "label")).build()
    store = Overtaken(open_store(), worker)
    if reading == "start":
        start(newer, store=store)
    else:
        assert check_release([newer], store, handlers={Do: sent}).findings == ()
    assert sent == ["mail"]
