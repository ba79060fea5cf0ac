"""Instances of each builder go through three releases and a rollback, and end the same."""

import shutil
import sys
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

from attrs import evolve
from returns.result import Failure, Success

from occurrent_saga import (
    END,
    NEXT,
    Admin,
    Issue,
    ManualClock,
    Runner,
    SqliteStore,
    StartTimeout,
    Status,
    flow,
    on,
    saga,
    stateless,
    timeout,
    transaction,
)
from tests.runtime.support import HOUR, Do, drain
from tests.runtime.test_releases import record

FIXTURE = Path(__file__).with_name("format-1.sqlite")
START = datetime(2030, 1, 1, tzinfo=UTC)


def release(number, done):
    """1 adds a field, 2 renames a class, and 3 renames a step in a new version."""
    placed = record("Placed", key=str, amount=int)
    renamed = {
        "name": "Paid",
        "former": ["Settled"],
    }  # The stored name stays, so a rollback reads it.
    paid = record("Settled", schema=renamed, key=str) if number >= 2 else record("Paid", key=str)
    shipped = record("Shipped", key=str)
    order = record("Order", key=str, amount=int, **({"note": (str, "")} if number else {}))

    def by_flow(version, step):
        return (
            flow("flow", version=version)
            .correlate_all(lambda e: e.key)
            .starts_on(placed)
            .step("paying", on(paid, lambda e, _: [Do(e.key, "flow: paid")], then=NEXT))
            .step(
                step,
                on(
                    shipped,
                    lambda e, r: [Do(e.key, f"flow: {r.initiating(placed).amount}")],
                    then=END,
                ),
                timeout(lambda r: [Do(r.first(paid).key, "flow: late")], after=HOUR, then=END),
            )
        )

    def call(what):
        def call(order, _):
            done.append((order.key, f"transaction: {what} {order.amount}"))
            refused = what == "last" and order.amount % 2
            return Failure("odd") if refused else Success(evolve(order, amount=order.amount + 2))

        return call

    def by_steps(version, step):
        builder = transaction("transaction", entity=order, version=version)
        builder = builder.step("first", call("first"), undo=call("undo first"))
        return builder.step(step, call("middle"), undo=call("undo middle")).step(
            "last", call("last")
        )

    builders = [
        by_flow(1, "shipping"),
        by_steps(1, "shipping"),
        saga("core", state=order | str)
        .correlate_all(lambda e: e.key)
        .starts_on(placed)
        .evolve(placed, lambda _, e: order(e.key, e.amount))
        .react(placed, lambda *_: [StartTimeout("close", 2 * HOUR)])
        .evolve(paid, lambda state, _: evolve(state, amount=state.amount * 10))
        .react(paid, lambda state, e: [Issue(Do(e.key, f"core: {state.amount}"))])
        .evolve_on_timeout("close", lambda state, _: f"closed at {state.amount}")
        .is_terminal(lambda state: isinstance(state, str)),
        stateless("stateless").on(paid, lambda e: Do(e.key, "stateless: paid")),
    ]
    if number == 3:
        builders += [by_flow(2, "delivering"), by_steps(2, "delivering")]
    return SimpleNamespace(
        sagas=[it.build() for it in builders],
        placed=placed,
        paid=paid,
        shipped=shipped,
        order=order,
    )


def start(number, store, clock, done):
    code = release(number, done)
    handlers = {Do: lambda command, _: done.append((command.key, command.what))}
    code.runner = Runner(code.sagas, handlers=handlers, store=store, clock=clock)
    return code


def place(code, n):
    code.runner.publish(code.placed(f"k{n}", n))
    code.runner.begin("transaction", code.order(f"k{n}", n), id=f"k{n}")


def ending(code, clock, done):
    drain(code.runner, clock)
    instances = list(code.runner.instances())
    assert {instance.status for instance in instances} == {Status.COMPLETED}
    results = [
        it.state if it.saga == "core" else getattr(it.state, "phase", None) for it in instances
    ]
    return results, sorted(done, key=lambda it: (it[0], it[1].partition(":")[0]))


def live_through(open_store, pairs):
    """Each pair of releases runs side by side for a while."""
    clock, done = ManualClock(START), []
    for n, pair in enumerate(pairs):
        one, other = (start(number, open_store(), clock, done) for number in pair)
        if pair == (3, 3):
            for name in ("flow", "transaction"):
                report = Admin(one.runner, actor="ops").migrate(
                    name, lambda it: it.rename_step("shipping", "delivering"), from_version=1
                )
                assert report.unwrap().migrated and not report.unwrap().refused
        place(one, 2 * n), place(other, 2 * n + 1)
        for code, key in ((one, 2 * n - 1), (other, 2 * n - 2)) if n else ():
            code.runner.publish(code.paid(f"k{key}"))
        if n > 1:
            one.runner.publish(one.shipped(f"k{2 * n - 3}"))
        one.runner.run_pending(limit=3), other.runner.run_pending(limit=3)
    for key in (2 * n, 2 * n + 1):
        other.runner.publish(other.paid(f"k{key}"))
    return ending(other, clock, done)


def test_every_instance_ends_as_on_an_unchanged_system(new_store):
    pairs = [(0, 0), (0, 1), (1, 0), (1, 2), (1, 1), (2, 1), (2, 3), (3, 2), (3, 3)]
    assert live_through(new_store(), pairs) == live_through(new_store(), [(0, 0)] * len(pairs))


def leave_in_mid_run(path):
    code = start(0, SqliteStore(path), ManualClock(START), [])
    with code.runner as runner:
        place(code, 0), place(code, 1)
        runner.run_pending(limit=1), runner.run_pending(limit=1)
        runner.publish_all([code.paid("k0"), code.paid("k1"), code.shipped("k1")])


def test_a_store_of_format_1_opens_and_its_sagas_finish(tmp_path):
    endings = []
    for name, make in {
        "kept": lambda to: shutil.copy(FIXTURE, to),
        "new": leave_in_mid_run,
    }.items():
        make(tmp_path / name)
        clock, done = ManualClock(START), []
        code = start(0, SqliteStore(tmp_path / name), clock, done)
        with code.runner:
            assert len({instance.saga for instance in code.runner.instances()}) == 4
            endings.append(ending(code, clock, done))
    assert endings[0] == endings[1] and len(endings[0][1]) == 14


if __name__ == "__main__":
    leave_in_mid_run(sys.argv[1])
