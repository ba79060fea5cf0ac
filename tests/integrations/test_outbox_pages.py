"""The Django and SQLAlchemy walk-throughs, followed from a folder with the README's saga."""

import re
import sys
from types import SimpleNamespace

from alembic.config import Config
from sqlalchemy import make_url

from tests.test_docs import PAGES, README, module_of

SECTIONS = {text.partition("\n")[0]: text for text in PAGES["docs/outbox.md"].split("\n## ")}
SQLALCHEMY = SECTIONS["SQLAlchemy and FastAPI"]


def follow(section, newcomer):
    (newcomer.folder / "orders.py").write_text(module_of(README), encoding="utf-8")
    newcomer.follow(section)


def test_the_django_project(newcomer):
    follow(SECTIONS["Django"], newcomer)
    assert "Ran 1 test" in newcomer.output


def test_the_alembic_lines_keep_a_password(monkeypatch):
    url = make_url("postgresql+asyncpg://shop@localhost/shop").set(password="100%@made/up")
    database = SimpleNamespace(Base=SimpleNamespace(metadata=None), engine=SimpleNamespace(url=url))
    monkeypatch.setitem(sys.modules, "database", database)
    config = Config()
    exec("\n".join(re.findall(r"^\+(.*)", SQLALCHEMY, re.MULTILINE)), {"config": config})
    assert make_url(config.get_main_option("sqlalchemy.url")) == url


def test_the_sqlalchemy_project(newcomer):
    follow(SQLALCHEMY, newcomer)
    (migration,) = newcomer.folder.glob("migrations/versions/*.py")
    assert "sqlite_autoincrement=True" in migration.read_text()
    (newcomer.folder / "visit.py").write_text(
        "import time\n"
        "from fastapi.testclient import TestClient\n"
        "from occurrent_saga import Reader, SqliteStore\n"
        "from web import api\n"
        "with TestClient(api) as client:\n"
        "    assert client.post('/orders/o-1').status_code == 200\n"
        "    reader = Reader(SqliteStore('sagas.db', read_only=True))\n"
        "    while not (instance := reader.instance('orders', 'o-1')):\n"
        "        time.sleep(0.01)\n"
        "    print(instance.step)\n"
    )
    assert "awaiting-payment" in newcomer.run("python visit.py")
