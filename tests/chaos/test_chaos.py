import os
from datetime import UTC, datetime, timedelta

import pytest

from occurrent_saga import Phase
from tests.chaos.audit import checkout_problems, order_problems, tally_problems
from tests.chaos.run import run
from tests.servers.brokers import NATS
from tests.servers.postgres import require_postgres

DEADLINE = datetime(2030, 1, 1, tzinfo=UTC)
EARLY, LATE = DEADLINE - timedelta(hours=1), DEADLINE + timedelta(microseconds=1)


def test_four_workers_finish_every_order_and_checkout_under_each_kind_of_fault(tmp_path):
    require_postgres()
    if not os.access(NATS, os.X_OK):
        pytest.skip("nats-server is not installed. On Debian: apt-get install nats-server")
    problems, counts = run(240, tmp_path)
    assert problems == []
    assert counts["call: ship"] + counts["call: cancel"] == counts["call: hold"] == 240
    assert all(counts[f"fault: {it}"] for it in ("kill", "freeze", "restart", "crash"))
    assert all(counts[f"fault: {it}"] for it in ("hot instance", "stranger", "interrupt"))


def calls(names):
    return [(name.rstrip("'"), name) for name in names.split()]


@pytest.mark.parametrize(
    ("made", "paid"),
    [
        ("bill ship cancel", EARLY),
        ("bill", None),
        ("ship bill", EARLY),
        ("bill cancel", EARLY),
        ("bill ship", LATE),
        ("bill ship ship'", EARLY),
    ],
)
def test_the_audit_finds_a_wrong_order(made, paid):
    assert len(list(order_problems(calls(made), DEADLINE, paid))) == 1


@pytest.mark.parametrize(
    ("made", "number", "phase"),
    [
        ("hold charge charge deliver", 1, Phase.COMPLETED),
        ("hold charge refund refund free", 7, Phase.FAILED),
        ("hold charge free", 7, Phase.FAILED),
        ("hold free", 1, Phase.FAILED),
        ("hold charge deliver", 1, Phase.UNKNOWN),
        ("", 1, None),
    ],
)
def test_the_audit_finds_a_wrong_checkout(made, number, phase):
    assert len(list(checkout_problems(calls(made), number, phase, False))) == 1


@pytest.mark.parametrize(
    ("made", "counted"),
    [
        ("count-0", [0]),
        ("count-0 count-0'", [0, 0]),
        ("count-0", [0, 1]),
        ("count-1 count-0", [0, 1]),
        ("count-0 count-1 count-1'", [0, 1]),
    ],
)
def test_the_audit_finds_a_wrong_tally(made, counted):
    assert len(list(tally_problems(calls(made), counted, 2))) == 1
