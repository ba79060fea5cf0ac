"""The two example shops, from the installed wheel, under rollbacks and `kill -9`.

python -m tests.integrations.shops 2000
"""

import os
import random
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import cycle, product
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import httpx
import psycopg
import sqlalchemy as sql

from occurrent_saga import Reader, Status
from occurrent_saga.console.cli.options import open_store
from tests.programs import install_wheel
from tests.servers.postgres import Postgres

ROOT = Path(__file__).parents[2]
PROGRAMS = {
    "django": {
        "set up": ["manage.py", "migrate"],
        "web": ["-m", "uvicorn", "--factory", "django.core.asgi:get_asgi_application"],
        "worker": ["manage.py", "sagas", "run"],
    },
    "fastapi": {
        "set up": ["-c", "import asyncio, database; asyncio.run(database.create_tables())"],
        "web": ["-m", "uvicorn", "web:api"],
        "worker": ["worker.py"],
    },
}
SHOPS = list(product(PROGRAMS, ["sqlite", "postgres"]))


class Shop(ExitStack):
    """A copy of an example, with a web process and two workers. Without `dsn`, on SQLite."""

    def __init__(self, framework, dsn, site, folder):
        super().__init__()
        self._programs = PROGRAMS[framework]
        self._folder = shutil.copytree(
            ROOT / f"examples/{framework}_shop",
            folder / "shop",
            ignore=lambda _, names: [name for name in names if ".db" in name],
        )
        self._env = {"PYTHONPATH": str(site), "DJANGO_SETTINGS_MODULE": "shop.settings"}
        self.store = str(self._folder / "sagas.db")
        url = sql.make_url(f"sqlite:///{self._folder}/shop.db")
        if dsn:
            url = sql.make_url(dsn).set(database=f"shop_{uuid4().hex}")
            with psycopg.connect(dsn, autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {url.database}")
            self.store = str(url)
            self._env |= {
                "PGDATABASE": url.database,
                "PGHOST": url.host,
                "PGPORT": str(url.port),
                "PGUSER": url.username,
                "DATABASE_URL": str(url.set(drivername="postgresql+asyncpg")),
                "OCCURRENT_SAGA_STORE": self.store,
            }
            url = url.set(drivername="postgresql+psycopg")
        self._engine = sql.create_engine(url)
        self._processes = {}

    def __enter__(self):
        self.callback(self._engine.dispose)
        self._log = self.enter_context(open(self._folder / "log", "w"))
        # It outlives the web process, so requests wait while that restarts.
        self._socket = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        assert self._spawn(self._programs["set up"]).wait() == 0, self.log
        return self

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def _spawn(self, arguments):
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self._folder,
            env=self._env | {"PATH": os.environ["PATH"]},
            pass_fds=[self._socket.fileno()],
            stdout=self._log,
            stderr=self._log,
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def restart(self, name):
        if old := self._processes.get(name):
            assert old.poll() is None, self.log
            old.kill()
        web = [*self._programs["web"], f"--fd={self._socket.fileno()}", "--log-level=warning"]
        self._processes[name] = self._spawn(web if name == "web" else self._programs["worker"])

    def query(self, text):
        with self._engine.connect() as connection:
            return connection.exec_driver_sql(text).all()

    def wait_for_none(self, rows):
        deadline = time.monotonic() + 90
        while left := self.query(rows):
            assert time.monotonic() < deadline, (left[:5], self.log[-3000:])
            time.sleep(0.05)


def trade(shop, orders, between_kills):
    """One order in four is rolled back. Gives the answer to each, those paid, and the kills."""
    placed = {}
    paid = set()

    def buy(id):
        chance = random.Random(id)
        quantity = chance.choice([1, 2, 3, 11])
        placed[id] = None
        with suppress(httpx.TransportError):  # Its outcome is unknown.
            placed[id] = client.post(f"/orders/{id}", data={"quantity": quantity}).status_code
            assert placed[id] == (400 if quantity > 10 else 201), shop.log[-3000:]
            if placed[id] == 201 and chance.random() < 0.5:
                assert client.post(f"/orders/{id}/payment").status_code == 202, shop.log[-3000:]
                paid.add(id)

    names = ["worker 1", "web", "worker 2"]
    victims = cycle(names)
    kills = 0
    with httpx.Client(base_url=shop.url, timeout=60, trust_env=False) as client:
        for name in names:
            shop.restart(name)
        placed["first"] = client.post("/orders/first", data={"quantity": 1}).status_code
        shop.wait_for_none("SELECT * FROM occurrent_saga_outbox")
        with ThreadPoolExecutor(4) as customers:
            ids = [f"o-{number}" for number in range(1, orders)]
            for number, _ in enumerate(customers.map(buy, ids), 1):
                if number % between_kills == 0:
                    time.sleep(random.random() / 50)
                    shop.restart(next(victims))
                    kills += 1
    return placed, paid, kills


def run(shop, orders, between_kills, *, until_shipped):
    """`until_shipped` takes up to a lease on PostgreSQL, if a worker died with a claim."""
    placed, paid, kills = trade(shop, orders, between_kills)
    shop.wait_for_none("SELECT * FROM occurrent_saga_outbox")
    committed = {id for (id,) in shop.query("SELECT id FROM shop_order")}
    for id, answer in placed.items():
        assert answer is None or (id in committed) == (answer == 201)
    store = open_store(shop.store, read_only=True)
    shop.callback(store.close)
    reader = Reader(store)
    while reader.stats().waiting:
        time.sleep(0.05)
    sagas = {instance.id: instance.status for instance in reader.instances()}
    assert sagas.keys() == committed
    assert paid and {sagas[id] for id in paid} == {Status.COMPLETED}
    assert Status.PARKED not in sagas.values()
    events = Counter((it.event["$type"], it.event["order_id"]) for it in reader.events())
    assert set(events.values()) == {1}
    assert {id for name, id in events if name == "OrderPlaced"} == committed
    if until_shipped:
        ids = ", ".join(map(repr, paid))
        shop.wait_for_none(f"SELECT id FROM shop_order WHERE id IN ({ids}) AND status != 'shipped'")
    answers = Counter(placed.values())
    return (
        f"{len(placed)} orders: {answers[400]} rolled back, {answers[None]} unanswered, "
        f"{len(committed)} committed, {len(sagas)} sagas, {len(paid)} paid. {kills} kills, "
        f"{shop.log.count('Traceback')} tracebacks."
    )


def main(orders):
    with TemporaryDirectory() as scratch, Postgres() as server:
        site = install_wheel(Path(scratch))
        for framework, database in SHOPS:
            began = time.monotonic()
            dsn = server.dsn if database == "postgres" else None
            with Shop(framework, dsn, site, Path(scratch, framework, database)) as shop:
                report = run(shop, orders, between_kills=100, until_shipped=True)
            print(
                f"{framework} on {database}: {report} {time.monotonic() - began:.0f} s", flush=True
            )


if __name__ == "__main__":
    main(int(sys.argv[1]))
