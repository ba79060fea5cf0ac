"""Call an HTTP API that allows ten requests a second, and answers 429 to any more.

`Rate` keeps our own calls within that. Another client can still use up the allowance, so the
handler also turns a 429 into `RetryAfter`. The API here is a small server on this machine.
"""

import math
import time
from collections import deque
from datetime import timedelta
from http import HTTPStatus
from http.client import HTTPConnection, HTTPResponse
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

from attrs import frozen

from occurrent_saga import Context, Handler, Rate, RetryAfter, Runner, stateless

ALLOWANCE = 10


@frozen
class ParcelSent:
    customer: str


@frozen
class SendText:
    customer: str


notices = (
    stateless("notices", events=ParcelSent, commands=SendText)
    .on(ParcelSent, lambda e: SendText(e.customer))
    .build()
)


def post(port: int, path: str, key: str) -> HTTPResponse:
    connection = HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("POST", path, headers={"Idempotency-Key": key})
        response = connection.getresponse()
        response.read()
        return response
    finally:
        connection.close()


def texter(port: int) -> Handler:
    def send_text(command: SendText, context: Context) -> RetryAfter | None:
        response = post(port, f"/texts/{command.customer}", context.idempotency_key)
        if response.status == HTTPStatus.TOO_MANY_REQUESTS:
            # This API gives seconds. Others may give a date.
            return RetryAfter(timedelta(seconds=int(response.headers["Retry-After"])))
        if response.status != HTTPStatus.OK:
            raise ConnectionError(f"The API answered {response.status}.")
        return None

    return Handler(send_text, concurrency=4, rate=Rate(ALLOWANCE, per=timedelta(seconds=1)))


class Api(HTTPServer):
    """Stands in for the provider. It answers one request at a time."""

    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), ApiRequest)
        self.accepted_at = deque([-math.inf] * ALLOWANCE, maxlen=ALLOWANCE)
        self.texts: list[str] = []
        self.refusals = 0


class ApiRequest(BaseHTTPRequestHandler):
    server: Api

    def do_POST(self) -> None:
        now = time.monotonic()
        wait = self.server.accepted_at[0] + 1 - now
        if wait > 0:
            self.server.refusals += 1
            self.send_response(HTTPStatus.TOO_MANY_REQUESTS)
            self.send_header("Retry-After", str(math.ceil(wait)))
        else:
            self.server.accepted_at.append(now)
            if self.path.startswith("/texts/"):
                self.server.texts.append(self.path)
            self.send_response(HTTPStatus.OK)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


def main() -> None:
    with Api() as api:
        Thread(target=api.serve_forever, daemon=True).start()
        with Runner([notices], handlers={SendText: texter(api.server_port)}) as runner:
            receipts = [runner.publish(ParcelSent(f"customer-{number}")) for number in range(25)]
            print("Another client uses half of this second's allowance.")
            for number in range(ALLOWANCE // 2):
                post(api.server_port, "/other", f"other-{number}")
            runner.start()
            for receipt in receipts:
                runner.wait(receipt)
        api.shutdown()
    twice = len(api.texts) - len(set(api.texts))
    print(f"{len(api.texts)} messages arrived, {twice} of them twice. 429 answers: {api.refusals}.")


if __name__ == "__main__":
    main()
