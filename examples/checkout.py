"""A checkout in four steps, against a payment service that declines or drops its answer.

A declined charge had no effect, so the stock is released. A lost answer proves nothing, so the run
waits as UNKNOWN until the service has been asked what it did.
"""

from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

from attrs import evolve, frozen
from returns.result import Failure, Result, Success

from occurrent_saga import (
    Admin,
    Context,
    Decision,
    Direction,
    FailedNoEffect,
    Runner,
    Status,
    Succeeded,
    Uncertainty,
    UndoContext,
    Unresolved,
    transaction,
)


@frozen
class Order:
    card: str
    amount: int
    gateway: str
    """The host and port of the payment service."""
    address: str = ""
    charge_id: str = ""


def call(order: Order, method: str, charge_id: str) -> int:
    with closing(HTTPConnection(order.gateway, timeout=10)) as gateway:
        terms = {"Card": order.card, "Amount": str(order.amount)}
        gateway.request(method, f"/charges/{charge_id}", headers=terms)
        status = gateway.getresponse().status
    if status not in (HTTPStatus.OK, HTTPStatus.PAYMENT_REQUIRED, HTTPStatus.NOT_FOUND):
        raise ConnectionError(f"The payment service answered {status}.")
    return status


def look_up_address(order: Order, context: Context) -> Result[Order, str]:
    return Success(evolve(order, address="1 Harbour Road"))


def reserve(order: Order, context: Context) -> Result[Order, str]:
    print("  stock reserved")
    return Success(order)


def release(order: Order, context: UndoContext) -> None:
    print(f"  stock released: {context.reason}")


def charge(order: Order, context: Context) -> Result[Order, str]:
    if call(order, "POST", context.idempotency_key) != HTTPStatus.OK:
        return Failure("the card was declined")
    return Success(evolve(order, charge_id=context.idempotency_key))


def refund(order: Order, context: UndoContext) -> None:
    call(order, "DELETE", context.output.charge_id)


def ship(order: Order, context: Context) -> Result[Order, str]:
    print(f"  shipped to {order.address}")
    return Success(order)


def ask_gateway(doubt: Uncertainty) -> Decision:
    if (doubt.step, doubt.direction) != ("charge", Direction.FORWARD):
        return Unresolved()
    if call(doubt.input, "GET", doubt.idempotency_key) == HTTPStatus.OK:
        return Succeeded(evolve(doubt.input, charge_id=doubt.idempotency_key))
    return FailedNoEffect()  # This service answers in order, so no such charge is still under way.


checkout = (
    transaction("checkout", entity=Order)
    .query("address", look_up_address)
    .step("reserve", reserve, undo=release, idempotent=True, undo_idempotent=True)
    .step("charge", charge, undo=refund, undo_idempotent=True, when=lambda order: order.amount > 0)
    .step("ship", ship, idempotent=True)
    .reconcile(ask_gateway)
    .build()
)


def payment_service(charges: dict[str, int]) -> HTTPServer:
    """Declines the card "declined". Charges the card "flaky", and then hangs up."""

    class Payments(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            if self.headers["Card"] == "declined":
                return self.answer(HTTPStatus.PAYMENT_REQUIRED)
            charges[self.path] = int(self.headers["Amount"])
            if self.headers["Card"] != "flaky":
                self.answer(HTTPStatus.OK)

        def do_GET(self) -> None:
            self.answer(HTTPStatus.OK if self.path in charges else HTTPStatus.NOT_FOUND)

        def do_DELETE(self) -> None:
            charges.pop(self.path, None)
            self.answer(HTTPStatus.OK)

        def answer(self, status: HTTPStatus) -> None:
            self.send_response_only(status)
            self.end_headers()

    return HTTPServer(("127.0.0.1", 0), Payments)


def main() -> None:
    charges: dict[str, int] = {}
    with payment_service(charges) as service, Runner([checkout]) as runner:
        Thread(target=service.serve_forever, daemon=True).start()
        for card in ("good", "declined", "flaky"):
            print(f"With a {card} card:")
            run = runner.begin(checkout, Order(card, 100, f"127.0.0.1:{service.server_port}"))
            runner.run_pending()
            for parked in runner.instances(checkout, status=Status.PARKED):
                print(f"  {parked.state.phase.name}: {parked.reason}")
                Admin(runner, actor="night shift").reconcile("checkout", parked.id).unwrap()
                runner.run_pending()
            print(f"  {runner.wait_for(checkout, run).state.phase.name}")
        service.shutdown()
    print(f"Charged in all: {sum(charges.values())}")


if __name__ == "__main__":
    main()
