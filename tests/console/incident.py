"""A store in the middle of an incident, and the sagas that it needs besides the showcase's."""

import logging
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from attrs import frozen

from examples import showcase
from examples.showcase import BuyLabels, InvoiceSent, Order, OrderPaid, Pack, Packed, Scanned
from occurrent_saga import END, Admin, ManualClock, Retry, Runner, Subscribe, flow, on

LONG_STEP = "waiting_for_the_customs_broker_to_confirm"
LONG_IDS = ["x" * 990 + ending for ending in ("-a", "-b")]
WIDE_ID = "山田\u3000太郎"


@frozen
class Declared:
    id: str
    reference: str


@frozen
class Cleared:
    reference: str


customs = (
    flow("customs-clearance-for-international-freight", commands=Pack)
    .correlate(Declared, lambda e: e.id)
    .correlate_by(Cleared, lambda e: e.reference)
    .starts_on(Declared, lambda e: [Subscribe(Cleared, e.reference)])
    .step(LONG_STEP, on(Cleared, then=END))
    .build()
)


def buy_labels(command, context):
    raise ConnectionError(f"the carrier answered 503 for {command.id}")


APP = {
    "sagas": [*showcase.app["sagas"], customs],
    "handlers": {Pack | showcase.Notify: showcase.send, BuyLabels: buy_labels},
    "retry": Retry(attempts=1000, first=timedelta(minutes=10), longest=timedelta(minutes=10)),
}


def fill(store, parked=520):
    """Gives a clock that stands at the end of it."""
    now = datetime(2030, 1, 3, tzinfo=UTC)
    clock = ManualClock(now - timedelta(hours=41))
    logging.disable()
    try:
        with Runner(**APP, store=store, clock=clock) as runner:

            def at(hours_ago, *events):
                clock.set(now - timedelta(hours=hours_ago))
                runner.publish_all(events)
                runner.run_pending(timers=False)

            runner.begin(showcase.checkout, Order("Ada", Decimal(5), showcase.SILENT), id="z-doubt")
            runner.begin(showcase.checkout, Order("Ada", Decimal(5), showcase.DECLINED), id="c-no")
            at(41)
            at(39, OrderPaid("d-parked", 1), Packed("d-parked", 0))
            at(14, InvoiceSent("i-overdue", Decimal(5)))
            at(6, OrderPaid("d-failing", 1), Packed("d-failing", 1))
            many = [f"a-{number:03}" for number in range(parked - 1)]
            at(0.5, *(event for id in many for event in (OrderPaid(id, 1), Packed(id, 0))))
            ids = ["d-1001", "D-1001", "d-10010", "ad-1001", "d-gone", WIDE_ID]
            at(0.4, *(OrderPaid(id, 1) for id in ids), Scanned("d-early", "Lund"))
            declared = [Declared(id, f"ref-{id[-1]}") for id in LONG_IDS]
            at(0.3, *declared, Declared("k-1", "MRN-77"), Cleared("MRN-88"))
            Admin(runner, actor="day-shift").cancel("delivery", "d-gone").unwrap()
            at(0.1, Scanned("d-parked", "Lund"), Scanned("d-failing", "Lund"))
    finally:
        logging.disable(logging.NOTSET)
    clock.set(now)
    return clock
