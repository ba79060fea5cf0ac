"""One schema on the tests' server, and a relay that loses what a test tells it to."""

import socket
from contextlib import ExitStack, closing, suppress
from threading import Event, Thread
from uuid import uuid4

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from occurrent_saga import Runner
from occurrent_saga.stores.postgres import PostgresStore
from tests.runtime.support import Do, Sent, eventually, puppet


class Sandbox(ExitStack):
    def __init__(self, dsn):
        super().__init__()
        self.schema, self.sent = f"s{uuid4().hex}", Sent()
        self._server, self.dsn = dsn, make_conninfo(dsn, application_name=self.schema)

    def store(self, dsn=None, **options):
        store = PostgresStore(dsn or self.dsn, **{"schema": self.schema, **options})
        return self.enter_context(closing(store))

    def runner(self, handler=None, *, store=None, **options):
        handlers = {Do: self.sent if handler is None else handler}
        runner = Runner(
            [puppet().build()], handlers=handlers, store=store or self.store(), **options
        )
        return self.enter_context(runner)

    def connect(self, **options):
        return self.enter_context(closing(psycopg.connect(self._server, **options)))

    def sql(self, text):
        """`{}` stands for the schema."""
        with psycopg.connect(self._server, autocommit=True) as connection:
            cursor = connection.execute(text.format(self.schema))
            return cursor.fetchall() if cursor.description else None

    def sessions(self, where="true"):
        return self.sql(
            f"SELECT pid FROM pg_stat_activity WHERE application_name = '{{}}' AND {where}"
        )

    def until_blocked(self):
        eventually(lambda: self.sessions("wait_event_type = 'Lock'"))

    def relay(self):
        return self.enter_context(closing(Relay(self.dsn)))


class Relay:
    """After `cut(text, ...)`, the next request that holds `text` loses its connection.

    The server is not told, as after a fault in the network. With "answer" it carries the request
    out. With "request" it is not given it until `deliver_late`.
    """

    def __init__(self, dsn):
        self._port = int(conninfo_to_dict(dsn)["port"])
        self._door = socket.create_server(("127.0.0.1", 0))
        self.dsn = make_conninfo(dsn, port=self._door.getsockname()[1], sslmode="disable")
        self._sockets, self._planned, self._withheld = [self._door], None, None
        self._answered_late = Event()
        self.cuts = 0
        Thread(target=self._accept, daemon=True).start()

    def cut(self, text, lose, after=b""):
        """It waits for a request that holds `after`, and then cuts only that connection."""
        self._planned = text, lose, after

    def deliver_late(self):
        """Returns when the server has answered."""
        server, request = self._withheld
        server.sendall(request)
        assert self._answered_late.wait(60)

    def drop_clients(self):
        for client in self._sockets[1::2]:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._door.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += client, server
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                muted = []
                for pump in (self._requests, self._answers):
                    Thread(target=pump, args=(client, server, muted), daemon=True).start()

    def _requests(self, client, server, muted):
        armed = None
        with suppress(OSError):
            while request := client.recv(2**16):
                if (planned := self._planned) and planned[2] in request:
                    armed = planned
                if planned and armed is planned and planned[0] in request:
                    lose = planned[1]
                    self._planned = None
                    self.cuts += 1
                    muted.append(True)
                    if lose == "request":
                        self._withheld = server, request
                        return client.shutdown(socket.SHUT_RDWR)
                server.sendall(request)

    def _answers(self, client, server, muted):
        with suppress(OSError):
            while (answer := server.recv(2**16)) and not muted:
                client.sendall(answer)
            if muted:
                self._answered_late.set()
            client.shutdown(socket.SHUT_RDWR)

    def close(self):
        for each in self._sockets:
            with closing(each), suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
