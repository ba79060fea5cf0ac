"""Every example runs as a script, from any folder."""

import re
from datetime import date
from pathlib import Path

import pytest

from examples import auction, cart, checkout, lobby, traffic_fines, transfer
from tests.programs import run_python

EXAMPLES = Path(__file__).parent.parent / "examples"
SOURCES = {path.name: path.read_text(encoding="utf-8") for path in sorted(EXAMPLES.glob("*.py"))}


@pytest.mark.parametrize("name", [name for name, code in SOURCES.items() if '"__main__"' in code])
def test_an_example_runs_with_no_arguments(name, request):
    run_python(request, SOURCES[name], EXAMPLES / name)


def output(request, name, *arguments):
    return run_python(request, "", EXAMPLES / name, *arguments)


def test_orders_are_shipped_cancelled_and_timed_out_across_a_restart(request):
    by_flow, by_core = output(request, "orders.py").split("As a core saga:\n")
    assert by_flow == f"As a flow:\n{by_core}"
    assert [line.strip() for line in by_core.splitlines()[3:]] == [
        "ShipOrder(order_id='paid')",
        "CancelOrder(order_id='declined', reason='no funds')",
        "... the process restarts, 30 minutes later ...",
        "CancelOrder(order_id='forgotten', reason='payment timeout')",
        "... and the gateway reports a payment after all ...",
        "RefundPayment(order_id='forgotten', reason='paid too late')",
    ]


def test_limited_calls_all_arrive_once_although_the_server_refuses_some(request):
    last = output(request, "rate_limit.py").splitlines()[-1]
    assert re.fullmatch(r"25 messages arrived, 0 of them twice\. 429 answers: [1-9]\d*\.", last)


def test_a_full_lobby_starts_and_a_quiet_one_closes(capsys):
    lobby.main()
    assert capsys.readouterr().out.splitlines() == [
        "StartGame(game_id='busy', players=('north', 'south'))",
        "TurnAway(game_id='busy', player='west')",
        "CloseGame(game_id='quiet')",
    ]


def test_a_late_bid_puts_off_the_close(capsys):
    auction.main()
    assert capsys.readouterr().out.splitlines() == [
        "12:00 Withdraw(auction_id='lamp')",
        "12:01 Sell(auction_id='vase', bidder='sniper', amount=110)",
    ]


def test_a_transfer_to_a_closed_account_is_refunded(capsys):
    transfer.main()
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "Credit 30 at closed-account",
        "Refund 30 at checking",
        "  Balances: {'checking': 70, 'savings': 30}",
    ]


def test_only_an_order_from_the_cart_empties_it(capsys):
    cart.main()
    assert capsys.readouterr().out.splitlines() == [
        "RemoveFromCart(product='tea') for c-7, of tenant north",
        "RemoveFromCart(product='honey') for c-7, of tenant north",
    ]


def test_a_declined_checkout_is_undone_and_a_lost_answer_is_charged_once(capsys):
    checkout.main()
    printed = capsys.readouterr().out
    assert re.findall("COMPLETED|released|FAILED|UNKNOWN|Charged.*", printed) == [
        *("COMPLETED", "released", "FAILED", "UNKNOWN", "COMPLETED"),
        "Charged in all: 200",
    ]


FINES = """\
case,activity,date
on-the-day,Create Fine,2030-01-01
in-time,Create Fine,2030-01-01
at-once,Payment,2030-01-01
at-once,Create Fine,2030-01-01
in-time,Send Fine,2030-03-31
on-the-day,Send Fine,2030-04-01
in-time,Insert Fine Notification,2030-04-02
in-time,Payment,2030-12-01
"""


def fines(text):
    return traffic_fines.read(text.splitlines(keepends=True))


@pytest.mark.parametrize("reopen_every", [None, 1, 2])
def test_fines_are_flagged_and_penalised_on_the_very_day(reopen_every, tmp_path):
    assert traffic_fines.replay(fines(FINES), tmp_path / "db", reopen_every) == {
        traffic_fines.FlagOverdue: {("on-the-day", date(2030, 4, 1))},
        traffic_fines.AddPenalty: {("in-time", date(2030, 6, 1))},
    }


def test_a_log_saved_by_a_spreadsheet_reads_the_same():
    untidy = "Fines\n\n" + FINES.replace(",", " ;").replace("case", "Case").replace("Pay", "PAY")
    assert fines((untidy + ";;\n").replace("\n", "\r\n")) == fines(FINES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "No row names the columns"),
        ("case,activity,date,date\n", "Line 1 must name"),
        (FINES + "x,Payment\n", "Line 10 needs"),
        (FINES + "x,Payment,01/02/2030\n", "Line 10: the date '01/02/2030'.*--date-format"),
    ],
)
def test_a_log_that_cannot_be_read_is_refused_by_line(text, message):
    with pytest.raises(ValueError, match=message):
        fines(text)
