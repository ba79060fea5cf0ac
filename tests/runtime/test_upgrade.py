"""A store that the last release of format version 1 left in mid-run opens whole, and runs on.

`upgrade/lives.py` shows how each instance came to be, and `upgrade/generate.py` writes the stores.
"""

import json
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from returns.result import Failure, Success

from occurrent_saga import (
    Admin,
    Disposition,
    ManualClock,
    Phase,
    Reader,
    SqliteStore,
    Status,
    check_release,
    transaction,
)
from tests.runtime.support import HOUR, MINUTE, Count, Opened, Told, drain
from tests.runtime.test_erase import contents
from tests.runtime.upgrade.shop import (
    NOW,
    Approved,
    Basket,
    Paid,
    Placed,
    Shop,
    SignedUp,
    ends,
    finish,
    look,
)

FIXTURES = Path(__file__).parent / "upgrade"
RECORDED = json.loads((FIXTURES / "recorded.json").read_text())
ONCE_IN_DOUBT = ["once-killed", "once-parked", "once-raised"]
CALLS = {
    "half-met": "bill notify ship close",
    "expiring": "cancel",
    "unrouted": "reserve bill notify cancel",
    "core": "second A",
    "parked-input": "poison behind later",
    "parked-command": "second third",
    "early": "start first second",
    "stale": "start",
    "retrying": "greet pay",
    "migrated": "print post thank",
    "unmigrated": "draft print post remind",
    "begun": "hold charge deliver",
    "between-steps": "charge deliver",
    "step-killed": "hold charge deliver",
    "step-retrying": "deliver",
    "undo-retrying": "free",
    "unknown": "deliver",
    "unasked": "ask:charge deliver",
    "asked": "ask:charge deliver",
    "asked-no-effect": "ask:charge free",
    "once-step-killed": "ask:charge deliver",
    "once-undo-killed": "ask:charge free",
}
"""What is left to call, by instance."""


class OldFile(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.path = folder / "sagas.db"
        with closing(sqlite3.connect(self.path)) as connection:
            connection.executescript((FIXTURES / "sqlite.sql").read_text())
            connection.execute("PRAGMA journal_mode = WAL")

    def store(self, **options):
        return self.enter_context(closing(SqliteStore(self.path, **options)))

    def format(self):
        with closing(sqlite3.connect(self.path)) as connection:
            return connection.execute("PRAGMA user_version").fetchone()[0]


class OldSchema:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.store = sandbox.store
        dump = (FIXTURES / "postgres.sql").read_text()
        sandbox.connect(autocommit=True).execute(dump.replace("format_1", sandbox.schema))

    def format(self):
        return self.sandbox.sql("SELECT format FROM {}.saga_store")[0][0]


@pytest.fixture(params=["sqlite", "postgres"])
def old(request, tmp_path):
    if request.param == "postgres":
        yield OldSchema(request.getfixturevalue("postgres"))
    else:
        with OldFile(tmp_path) as old:
            yield old


@pytest.fixture
def clock():
    return ManualClock(NOW)


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def runner(old, shop, clock):
    with shop.runner(old.store(), clock) as runner:
        yield runner


def called(shop, key):
    return " ".join(what for what, _, _ in shop.calls[key])


def migrate(old, clock):
    """By a write that touches no instance."""
    with Shop().runner(old.store(), clock) as runner:
        assert runner.publish(Placed("expiring"), id="expiring").duplicate
    assert old.format() == 2


def test_every_instance_ends_with_the_calls_and_keys_of_the_old_release(old, shop, clock):
    with shop.runner(old.store(), clock, reconcile=True) as runner:
        finish(runner, clock)
        # A reconciler's word that a call had no effect counts only once the call has settled.
        calls = {
            key: [
                call for n, call in enumerate(made) if "ask" not in call[0] or call not in made[:n]
            ]
            for key, made in shop.calls.items()
        }
        assert {key: " ".join(it[0] for it in made) for key, made in calls.items()} == CALLS
        assert calls == RECORDED["finished"]["calls"]
        assert ends(runner) == RECORDED["finished"]["ends"]
        assert {it.status for it in runner.instances()} == {Status.COMPLETED}
        runs = [*runner.instances("checkout"), *runner.instances("transfer")]
        failed = {it.id for it in runs if it.state and it.state.phase is Phase.FAILED}
        assert failed == {"asked-no-effect", "once-undo-killed", "undo-retrying"}
        whole = Basket("between-steps", ("hold", "charge", "deliver"))
        assert runner.result("transfer", "between-steps") == Success(whole)
        assert runner.result("checkout", "undo-retrying") == Failure("no such address")
        assert runner.instance("puppet", "parked-input").state == Count(4, True)
    assert old.format() == 2


def test_an_instance_of_the_old_release_can_be_erased(old, runner, clock):
    admin = Admin(runner, actor="dpo")
    admin.cancel("transfer", "between-steps").unwrap()
    runner.run_pending()
    assert admin.erase("transfer", "between-steps") == Success(1)
    assert "between-steps" not in contents(runner.store)


def test_a_reader_sees_what_the_old_release_saw_before_and_after_the_migration(old, clock):
    read_only = old.store(read_only=True)
    assert look(read_only, clock) == look(old.store(), clock) == RECORDED["seen"]
    assert old.format() == 1
    migrate(old, clock)
    assert look(read_only, clock) == look(old.store(), clock) == RECORDED["seen"]


def test_a_request_that_would_change_nothing_is_refused_as_for_a_new_run(runner):
    admin = Admin(runner, actor="ann")
    assert "repeated blindly" in admin.retry("transfer", "unknown").failure()
    assert "already being wound down" in admin.cancel("checkout", "undo-retrying").failure()
    assert not runner.instance("checkout", "undo-retrying").cancelled


@pytest.mark.parametrize("is_migrated", [False, True])
def test_an_operator_sees_the_held_events_and_the_allowed_actions(old, clock, is_migrated):
    if is_migrated:
        migrate(old, clock)
    reader = Reader(old.store(read_only=True), clock=clock)
    stats = reader.stats()
    assert (stats.held, stats.waiting, stats.unapplied) == ({"puppet": 4}, {}, {})
    assert [it.kind for it in reader.timeline("puppet", "early")] == ["early", "early"]
    expected = {
        ("order", "half-met"): "cancel",
        ("order", "unrouted:unrouted"): "retry skip cancel",
        ("puppet", "parked-input"): "retry skip cancel",
        ("puppet", "parked-command"): "retry skip cancel",
        ("puppet", "pruned"): "",
        ("welcome", "retrying"): "retry cancel",
        ("welcome", "once-parked"): "retry skip cancel",
        ("transfer", "unknown"): "succeeded no-effect cancel",
        ("checkout", "asked"): "succeeded no-effect cancel",
    }
    assert {key: " ".join(it.name for it in reader.actions(*key)) for key in expected} == expected
    assert old.format() == 1 + is_migrated


@pytest.mark.parametrize("read_only", [False, True])
def test_a_release_is_checked_without_a_migration(old, shop, read_only):
    store, sagas = old.store(read_only=read_only), shop.sagas()
    report = check_release(sagas, store, handlers=shop.handlers())
    assert report.ok, str(report)
    newest = [it for it in sagas if (it.name, it.version) != ("billing", 1)]
    assert "version 1, which is not registered" in str(check_release(newest, store))
    assert old.format() == 1


def test_timers_and_retries_keep_their_times(runner, shop, clock):
    seen = RECORDED["seen"]["instances"]
    wake = runner.run_pending()
    retrying = ["welcome/retrying", "checkout/step-retrying", "checkout/undo-retrying"]
    assert str(wake) == min(seen[key]["retry_at"] for key in retrying)
    assert [called(shop, key.split("/")[1]) for key in retrying] == ["", "", ""]
    clock.advance(HOUR - MINUTE)
    assert runner.run_pending() == NOW + HOUR
    assert (called(shop, "retrying"), called(shop, "core")) == ("greet pay", "")
    clock.advance(MINUTE)
    runner.run_pending()
    assert called(shop, "core") == "A"


def test_a_half_met_condition_needs_exactly_the_rest(runner):
    runner.publish(Approved("half-met"))
    assert runner.instance("order", "half-met").step == "open"
    runner.publish(Paid("half-met"))
    assert runner.instance("order", "half-met").step == "shipping"


def test_what_was_published_or_begun_is_still_a_duplicate(runner, shop):
    before = {(it.saga, it.id): it.version for it in runner.instances()}
    for event, id, source in [
        (Paid("half-met"), "half-met-paid", ""),
        (Opened("core"), "core", "till"),
        (Opened("pruned"), "pruned", ""),
        (Told("early"), "early-1", ""),
        (Placed("unrouted"), "unrouted", ""),
        (SignedUp("retrying"), "retrying", ""),
    ]:
        assert runner.publish(event, id=id, source=source).duplicate
    assert runner.publish(Opened("pruned", send=("again",)))["puppet"] is Disposition.IGNORED
    for id in ("pruned-run", "between-steps"):
        runner.begin("transfer", Basket("again"), id=id)
    assert [it.kind for it in runner.timeline("puppet", "pruned")] == ["late"]
    before["puppet", "pruned"] += 1
    assert {(it.saga, it.id): it.version for it in runner.instances()} == before
    runner.run_pending()
    assert not {"pruned", "again"} & shop.calls.keys()


def test_an_old_early_event_that_is_in_doubt_parks_its_instance(runner, shop):
    runner.publish(Opened("untimed", send=("start",)))
    assert "hold_early" in runner.instance("puppet", "untimed").reason
    Admin(runner, actor="ops").retry("puppet", "untimed").unwrap()
    runner.run_pending()
    assert called(shop, "untimed") == "start unsure"


def test_a_step_that_a_kill_cut_short_is_in_doubt_once_it_is_not_idempotent(old, shop, clock):
    checkout = (
        transaction("checkout", entity=Basket)
        .step("hold", shop.step("hold"), undo=shop.step("free"), undo_idempotent=True)
        .step("charge", shop.step("charge"), undo=shop.step("refund"))
        .step("deliver", shop.step("deliver"), idempotent=True)
    )
    with shop.runner(old.store(), clock, [checkout.reconcile(shop.ask).build()]) as runner:
        runner.run_pending()
        assert runner.instance("checkout", "step-killed").state.phase is Phase.UNKNOWN
    assert called(shop, "step-killed") == ""


def test_a_bulk_retry_repeats_no_call_that_may_have_happened(runner, shop, clock):
    admin = Admin(runner, actor="ops")
    for _ in range(2):  # The calls that the kill cut short are only found out by the first run.
        for saga in ("welcome", "checkout", "transfer", "puppet"):
            admin.retry(saga).unwrap()
        drain(runner, clock)
    runs = [
        "asked",
        "asked-no-effect",
        "once-step-killed",
        "once-undo-killed",
        "unasked",
        "unknown",
    ]
    assert not {*ONCE_IN_DOUBT, *runs} & shop.calls.keys()
    parked = {it.id for it in runner.instances(status=Status.PARKED)}
    assert parked == {*ONCE_IN_DOUBT, *runs, "unrouted:unrouted"}
    assert called(shop, "parked-command") == "second third"

    for id in ONCE_IN_DOUBT:
        admin.retry("welcome", id).unwrap()
    runner.run_pending()
    assert [called(shop, id) for id in ONCE_IN_DOUBT] == ["pay"] * 3
