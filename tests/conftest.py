import os
from datetime import UTC, datetime
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, settings

from occurrent_saga import ManualClock, MemoryStore, SqliteStore
from tests.programs import ROOT, Newcomer, install_wheel

STORES = ["memory", "sqlite", "postgres"]

pytest_plugins = ["tests.servers.brokers", "tests.servers.postgres"]

# Programs that tests start must find this checkout's package and examples.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs every program that a test needs, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report


@pytest.fixture
def clock():
    return ManualClock(datetime(2030, 1, 1, tzinfo=UTC))


@pytest.fixture(params=STORES)
def new_store(request, tmp_path):
    """Makes an empty store of each kind, and gives a function that opens it, again and again."""
    opened = []
    dsn = request.getfixturevalue("postgres_dsn") if request.param == "postgres" else None

    def connect(name):
        if dsn is None:
            return SqliteStore(tmp_path / name)
        from occurrent_saga.stores.postgres import PostgresStore

        return PostgresStore(dsn, schema=name)

    def new():
        name, memory = f"s{uuid4().hex}", MemoryStore()

        def reopen():
            opened.append(memory if request.param == "memory" else connect(name))
            return opened[-1]

        return reopen

    yield new
    for store in opened:
        store.close()


@pytest.fixture
def open_store(new_store):
    """Each call opens the same store, as another process or a restart would."""
    return new_store()


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder with the wheel installed in it."""
    return install_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def newcomer(tmp_path, site):
    with Newcomer(tmp_path, site) as newcomer:
        yield newcomer
