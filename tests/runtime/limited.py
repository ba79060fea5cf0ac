"""Worker processes that make limited calls, and a receiver that notes what it sees of them."""

import logging
import socket
import subprocess
import sys
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from socketserver import StreamRequestHandler, ThreadingTCPServer
from threading import Lock, Thread

from occurrent_saga import Handler, Rate, Runner
from occurrent_saga.stores.postgres import PostgresStore
from tests.runtime.support import Do, Opened, puppet


class Receiver(ThreadingTCPServer):
    """Each call takes `seconds`. While it `is_down`, calls still count, and fail."""

    request_queue_size = 256

    def __init__(self, seconds: float = 0) -> None:
        super().__init__(("127.0.0.1", 0), _Request)
        self.seconds = seconds
        self.is_down = False
        self.lock = Lock()
        self.arrivals: list[float] = []
        self.done: set[bytes] = set()
        self.running = 0
        self.most_running = 0

    def most_within(self, seconds: float) -> int:
        times = sorted(self.arrivals)
        return max(bisect_left(times, first + seconds) - at for at, first in enumerate(times))

    def handle_error(self, *_: object) -> None:
        """A worker that is killed leaves its calls unfinished."""


class _Request(StreamRequestHandler):
    server: Receiver

    def handle(self) -> None:
        receiver = self.server
        if not (key := self.rfile.readline()):
            return
        with receiver.lock:
            receiver.arrivals.append(time.monotonic())
            receiver.running += 1
            receiver.most_running = max(receiver.most_running, receiver.running)
        time.sleep(receiver.seconds)
        with receiver.lock:
            receiver.running -= 1
        if not receiver.is_down:
            receiver.done.add(key)
            self.wfile.write(b"!")


@contextmanager
def four_workers(
    receiver: Receiver, dsn: str, schema: str, calls: int, *, rate: int = 0, concurrency: int = 0
) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Starts them, and then publishes the work. A limit of 0 is none."""
    arguments = map(str, (dsn, schema, receiver.server_address[1], rate, concurrency))
    command = [sys.executable, "-m", __name__, *arguments]
    with ExitStack() as stack:
        stack.enter_context(receiver)
        Thread(target=receiver.serve_forever, args=[0.05]).start()
        stack.callback(receiver.shutdown)
        store = PostgresStore(dsn, schema=schema)
        publisher = stack.enter_context(Runner([puppet().build()], store=store, dispatch=False))
        workers = []
        for _ in range(4):
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        for worker in workers:
            assert worker.stdout and worker.stdout.readline()
        publisher.publish_all(Opened(str(key), send=("call",)) for key in range(calls))
        yield workers


def _work(dsn: str, schema: str, port: int, rate: int, concurrency: int) -> None:
    def call(command: Do, _: object) -> None:
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(f"{command.key}\n".encode())
            if not connection.recv(1):
                raise ConnectionError("The receiver is down.")

    handler = Handler(call, rate=Rate(rate) if rate else None, concurrency=concurrency or None)
    store = PostgresStore(dsn, schema=schema)
    with Runner([puppet().build()], handlers={Do: handler}, store=store).start():
        print("started", flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    _work(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
