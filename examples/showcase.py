"""Fill a store with sagas in every condition, to have something to look at.

python -m examples.showcase showcase.db
occurrent-saga ui --store showcase.db --app examples.showcase:app --allow-actions
occurrent-saga run examples.showcase:app --store showcase.db
"""

import logging
import sys
from argparse import ArgumentParser
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory

from attrs import evolve, field, frozen
from returns.result import Failure, Result, Success

from occurrent_saga import (
    END,
    NEXT,
    STAY,
    Admin,
    Context,
    FailedNoEffect,
    Issue,
    ManualClock,
    Retry,
    Runner,
    SqliteStore,
    StartTimeout,
    Stats,
    Store,
    UndoContext,
    flow,
    goto,
    on,
    saga,
    stateless,
    timeout,
    transaction,
)

# A transaction. The card's last digits decide what the gateway does.

GOOD, DECLINED, SILENT, NO_REFUND = (f"4000-0000-0000-000{n}" for n in range(4))


@frozen
class Order:
    customer: str
    total: Decimal
    card: str = field(default=GOOD, repr=False)
    country: str = "SE"
    charge_id: str | None = None


def check_address(order: Order, context: Context) -> Result[Order, str]:
    return Success(order)


def reserve(order: Order, context: Context) -> Result[Order, str]:
    return Success(order)


def release(order: Order, context: UndoContext) -> None:
    pass


def charge(order: Order, context: Context) -> Result[Order, str]:
    if order.card == SILENT:
        raise TimeoutError("the gateway did not answer within 30 s")
    if order.card == DECLINED:
        return Failure("card declined")
    return Success(evolve(order, charge_id=f"ch_{context.idempotency_key[:8]}"))


def refund(order: Order, context: UndoContext) -> Result[dict[str, str], str]:
    if order.card == NO_REFUND:
        return Failure("the card has been closed")
    return Success({"refund_id": f"re_{context.idempotency_key[:8]}"})


def book_courier(order: Order, context: Context) -> Result[Order, str]:
    return Failure("no courier serves AQ") if order.country == "AQ" else Success(order)


checkout = (
    transaction("checkout", entity=Order)
    .query("check-address", check_address)
    .step("reserve-stock", reserve, undo=release, idempotent=True, undo_idempotent=True)
    .step("charge-card", charge, undo=refund, when=lambda order: order.total > 0)
    .step("book-courier", book_courier, idempotent=True)
    .build()
)

# A flow, and a stateless saga that takes one of its events.


@frozen
class OrderPaid:
    id: str
    kilos: int


@frozen
class Packed:
    id: str
    parcels: int


@frozen
class Scanned:
    id: str
    depot: str


@frozen
class Returned:
    id: str


@frozen
class Delivered:
    id: str


@frozen
class Pack:
    id: str


@frozen
class BuyLabels:
    id: str
    kilos_each: float


@frozen
class Notify:
    id: str
    text: str


def buy_labels(event: Packed, received) -> list[BuyLabels]:
    # Wrong on purpose: no parcels raise here, which shows what a poison event looks like.
    return [BuyLabels(event.id, received.initiating(OrderPaid).kilos / event.parcels)]


def report_lost(received) -> list[Notify]:
    return [Notify(received.initiating(OrderPaid).id, "Your parcel is lost.")]


delivery = (
    flow("delivery", commands=Pack | BuyLabels | Notify)
    .correlate_all(lambda e: e.id)
    .starts_on(OrderPaid, lambda e: [Pack(e.id)])
    .step(
        "packing",
        on(Packed, buy_labels, then=NEXT),
        timeout(after=timedelta(days=2), then=END),
    )
    .step(
        "in-transit",
        on(Scanned, then=STAY),
        on(Returned, lambda e, _: [Pack(e.id)], then=goto("packing")),
        on(Delivered, then=END),
        timeout(report_lost, after=timedelta(days=7), then=END),
    )
    .build()
)

thanks = (
    stateless("thank-you", commands=Notify).on(Delivered, lambda e: Notify(e.id, "Enjoy!")).build()
)

# A core saga.


@frozen
class InvoiceSent:
    id: str
    amount: Decimal


@frozen
class InvoicePaid:
    id: str


@frozen
class Unpaid:
    amount: Decimal
    reminders: int = 0


@frozen
class Settled:
    pass


REMIND = StartTimeout("reminder", timedelta(hours=12))

dunning = (
    saga("dunning", state=Unpaid | Settled | None, commands=Notify)
    .correlate_all(lambda e: e.id)
    .starts_on(InvoiceSent)
    .evolve(InvoiceSent, lambda _, e: Unpaid(e.amount))
    .react(InvoiceSent, lambda _, e: [REMIND])
    .evolve_on_timeout("reminder", lambda state, _: evolve(state, reminders=state.reminders + 1))
    .react_on_timeout("reminder", lambda _, t: [Issue(Notify(t.saga_id, "Please pay.")), REMIND])
    .evolve(InvoicePaid, lambda _, e: Settled())
    .is_terminal(lambda state: isinstance(state, Settled))
    .build()
)


def send(command: object, context: Context) -> None:
    pass


def send_in_an_outage(command: Pack | BuyLabels | Notify, context: Context) -> None:
    if isinstance(command, BuyLabels) and command.id in ("d-refused", "d-retrying"):
        raise ConnectionError("the carrier answered 503 Service Unavailable")


app = {
    "sagas": [checkout, delivery, thanks, dunning],
    "handlers": {Pack | BuyLabels | Notify: send},
    "retry": Retry(attempts=3, first=timedelta(minutes=10), longest=timedelta(hours=1)),
}
"""A runner's arguments, which is how the command line is told of an application."""


def fill(store: Store, now: datetime) -> Stats:
    """Play the day that ends at `now`, and close the store."""
    clock = ManualClock(now - timedelta(hours=26))
    troubled = app | {"handlers": {Pack | BuyLabels | Notify: send_in_an_outage}}
    with Runner(**troubled, store=store, clock=clock) as runner:

        def at(hours_ago: float, *events: object, **orders: Order) -> None:
            clock.set(now - timedelta(hours=hours_ago))
            runner.publish_all(events)
            for id, order in orders.items():
                runner.begin(checkout, order, id=f"c-{id}")
            runner.run_pending()

        ada, price = Order("Ada", Decimal("49.90")), Decimal(120)
        usual = [f"d-{n}" for n in range(1001, 1061)]
        odd = ["d-returned", "d-poisoned", "d-refused", "d-retrying", "d-cancelled"]
        at(26, InvoiceSent("i-paid", price), InvoiceSent("i-overdue", price))
        at(25, *(OrderPaid(id, 4) for id in usual + odd))
        at(22, *(Packed(id, 1) for id in [*usual[:52], "d-returned"]))
        at(20, **{str(n): evolve(ada, total=Decimal(n - 2001)) for n in range(2001, 2041)})
        at(14, Scanned("d-returned", "Malmö"), declined=evolve(ada, card=DECLINED))
        at(12, InvoicePaid("i-paid"), InvoiceSent("i-new", price), *map(Delivered, usual[:38]))
        at(9, Returned("d-returned"), undone=evolve(ada, country="AQ"))
        at(8, Packed("d-returned", 2), resolved=evolve(ada, card=SILENT))
        at(7.5, InvoicePaid("i-new"), InvoiceSent("i-open", price))
        admin, doubtful = Admin(runner, actor="on-call"), runner.instance(checkout, "c-resolved")
        admin.resolve("checkout", "c-resolved", FailedNoEffect(), at_version=doubtful.version)
        admin.cancel("delivery", "d-cancelled")
        at(5, Packed("d-refused", 1), unknown=evolve(ada, card=SILENT))
        at(4, Packed("d-poisoned", 0), unrefunded=evolve(ada, card=NO_REFUND, country="AQ"))
        at(3, Packed("d-poisoned", 2), Scanned("d-early", "Lund"))
        # From here on no timer fires, as if the worker that serves them had stopped.
        clock.set(now - timedelta(minutes=2))
        runner.publish(Packed("d-retrying", 1))
        runner.run_pending(timers=False)
        runner.publish(Delivered(usual[38]), id="e-unsent")
        runner.begin(checkout, ada, id="c-unsent")
        clock.set(now)
        return runner.stats()


def main(path: Path) -> None:
    if path.exists():
        sys.exit(f"{path} exists already. Name a new file.")
    logging.disable()  # The failures are on purpose.
    for tally in fill(SqliteStore(path), datetime.now(UTC)).tallies:
        print(f"{tally.count:4} {tally.saga} {tally.status.value} {tally.step or ''}")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("store", nargs="?", type=Path, help="a new file in which to keep it")
    if store := parser.parse_args().store:
        main(store)
        print(f"Now try: occurrent-saga ui --store {store} --app examples.showcase:app")
    else:
        with TemporaryDirectory() as folder:
            main(Path(folder, "showcase.db"))
        print("To keep the store, name a file: python -m examples.showcase showcase.db")
