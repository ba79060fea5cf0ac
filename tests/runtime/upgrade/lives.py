"""The processes that `generate` runs on the old release, one after another on one store."""

import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path
from threading import Thread

from returns.result import Success

import occurrent_saga
from occurrent_saga import Admin, ManualClock, SqliteStore, Status
from occurrent_saga.stores.postgres import PostgresStore
from tests.runtime.support import DAY, HOUR, MINUTE, Opened, Told, boom, drain

from .shop import (
    NOW,
    Basket,
    Invoiced,
    Paid,
    Placed,
    Shop,
    SignedUp,
    billing,
    ends,
    finish,
    look,
)

LEASE = timedelta(seconds=2)


def open_store(where):
    if where.startswith("postgresql:"):
        return PostgresStore(where, schema="format_1", lease=LEASE)
    return SqliteStore(where)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def outlive_the_dead(runner):
    for _ in range(3):
        runner.run_pending()
        time.sleep(LEASE.total_seconds())
    runner.run_pending()


def past(where):
    """Days before the stop. It is killed in a `once` call, which the next life parks."""
    shop, clock = Shop(is_broken=True), ManualClock(NOW - 3 * DAY)
    shop.runner(open_store(where), clock, [billing(1, "open")]).close()
    runner = shop.runner(open_store(where), clock)
    runner.publish(Opened("pruned", send=("first",), end=True), id="pruned")
    runner.begin("transfer", Basket("pruned-run"), id="pruned-run")
    runner.run_pending()
    clock.advance(DAY)
    assert Admin(runner, actor="ops").prune(HOUR) == Success(2)

    shop.script["parked-command", "second"] = boom
    runner.publish(Opened("parked-command", send=("first", "second", "third"), end=True), id="pc")
    shop.script["once-raised", "pay"] = boom
    runner.publish(SignedUp("once-raised"), id="once-raised")
    drain(runner, clock)
    shop.script["once-parked", "pay"] = die
    runner.publish(SignedUp("once-parked"), id="once-parked")
    runner.run_pending()


def present(where):
    """It leaves each kind of work in mid-run, and is killed with calls under way."""
    shop, clock = Shop(is_broken=True), ManualClock(NOW)

    def open_runner(*names, **options):
        sagas = [saga for saga in shop.sagas() if saga.name in names]
        return shop.runner(open_store(where), clock, sagas, **options)

    def begin(saga, key, *, at=None, fault=boom):
        shop.script[key, at] = fault
        runner.begin(saga, Basket(key), id=key)

    def hang_in_a_worker():
        Thread(target=open_runner().run_pending, daemon=True).start()
        assert shop.hanging.wait(30)
        shop.hanging.clear()

    runner = open_runner()
    outlive_the_dead(runner)
    assert len(list(runner.instances("welcome", status=Status.PARKED))) == 2

    runner.publish(Placed("expiring"), id="expiring")
    runner.publish(Paid("expiring"), id="expiring-paid")
    runner.publish(Placed("unrouted"), id="unrouted")
    runner.publish(Opened("core", send=("first",), arm=(("A", HOUR),)), id="core", source="till")
    runner.publish(Opened("parked-input", send=("first",)), id="pi-0")
    runner.publish(Told("parked-input", send=("poison",)), id="pi-1")
    runner.publish(Told("parked-input", send=("behind",)), id="pi-2")
    runner.publish(Told("early", send=("second",), end=True), id="early-2", time=NOW - MINUTE)
    runner.publish(Told("early", send=("first",)), id="early-1", time=NOW - 2 * MINUTE)
    runner.publish(Told("stale", send=("never",)), id="stale", time=NOW - HOUR)
    runner.publish(Told("untimed", send=("unsure",)), id="untimed")
    shop.script["retrying", "greet"] = boom
    runner.publish(SignedUp("retrying"), id="retrying")
    begin("checkout", "step-retrying", at="deliver")
    begin("checkout", "undo-retrying", at="free")
    begin("transfer", "unknown", at="charge")
    begin("checkout", "asked", at="charge")
    begin("checkout", "asked-no-effect", at="charge")
    with open_runner(reconcile=True) as asking:
        asking.run_pending()
    begin("checkout", "unasked", at="charge")
    runner.run_pending()

    for key, at in [("step-killed", "hold"), ("once-step-killed", "charge")]:
        begin("checkout", key, at=at, fault=shop.hang)
        hang_in_a_worker()
    begin("checkout", "once-undo-killed", at="refund", fault=shop.hang)
    hang_in_a_worker()
    shop.script["once-killed", "pay"] = shop.hang
    runner.publish(SignedUp("once-killed"), id="once-killed")
    hang_in_a_worker()

    runner.publish(Placed("half-met"), id="half-met")
    runner.publish(Paid("half-met"), id="half-met-paid")
    open_runner("order").run_pending(limit=1)
    begin("transfer", "between-steps")
    open_runner("transfer").run_pending(limit=1)
    begin("transfer", "begun")

    first_release = shop.runner(open_store(where), clock, [billing(1, "open")])
    first_release.publish(Invoiced("migrated"), id="migrated")
    first_release.run_pending(limit=1)
    moved = Admin(runner, actor="release").migrate(
        "billing", lambda it: it.rename_step("open", "awaiting-payment"), from_version=1
    )
    assert moved.unwrap().migrated == 1
    first_release.publish(Invoiced("unmigrated"), id="unmigrated")
    die()


def report(name, data):
    Path(f"{name}.json").write_text(json.dumps(data))


def looking(where):
    report("seen", look(open_store(where), ManualClock(NOW)))


def finishing(where):
    shop, clock = Shop(), ManualClock(NOW)
    with shop.runner(open_store(where), clock, reconcile=True) as runner:
        with shop.runner(open_store(where), clock) as heir:
            outlive_the_dead(heir)
        finish(runner, clock)
        report("finished", {"calls": shop.calls, "ends": ends(runner)})


if __name__ == "__main__":
    assert Path(occurrent_saga.__file__).is_relative_to(Path.cwd()), "This is not the old release."
    globals()[sys.argv[1]](sys.argv[2])
