import asyncio
import json
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from io import StringIO
from typing import NamedTuple

import pytest

from examples import showcase
from occurrent_saga import Reader, SqliteStore
from occurrent_saga.console.cli import run
from tests.console.sites import PATIENCE, SITES, Site, chromium_options


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def objects(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def error(self):
        """The one line with which a command failed."""
        assert self.status != 0
        (line,) = self.err.splitlines()
        return line


@pytest.fixture(scope="session")
def filled(tmp_path_factory):
    path = tmp_path_factory.mktemp("showcase") / "sagas.db"
    showcase.fill(SqliteStore(path), datetime.now(UTC))
    return path


@pytest.fixture
def db(filled, tmp_path, monkeypatch):
    """A copy of the showcase's store, in the current folder and named in the environment."""
    path = shutil.copy(filled, tmp_path / "sagas.db")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("OCCURRENT_SAGA_STORE", str(path))
    monkeypatch.setenv("OCCURRENT_SAGA_APP", "examples.showcase:app")
    monkeypatch.setenv("OCCURRENT_SAGA_ACTOR", "night-shift")
    return path


@pytest.fixture
def reader(db):
    store = SqliteStore(db, read_only=True)
    yield Reader(store)
    store.close()


@pytest.fixture
def cli(db, capsys, monkeypatch):
    """Runs a command in this process. Its words are split at spaces, and `more` are not."""

    def call(words, *more, answer=""):
        monkeypatch.setattr(sys, "stdin", StringIO(answer) if isinstance(answer, str) else answer)
        capsys.readouterr()
        return Outcome(run([*words.split(), *map(str, more)]), *capsys.readouterr())

    return call


@pytest.fixture
def spawn(db):
    """Starts a command as a process of its own."""
    started = []

    def start(words, **streams):
        command = [sys.executable, "-m", "occurrent_saga.console", *words.split()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        started.append(subprocess.Popen(command, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        with process:
            pass


@pytest.fixture(scope="session")
def chromium():
    """The browser, and the event loop that Playwright runs it on.

    Playwright marks that loop as this thread's running one, which would break `asyncio.run` in
    every later test. So it is only marked while a test has a page.
    """
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE)
    options = chromium_options()
    with sync_playwright() as playwright, playwright.chromium.launch(**options) as browser:
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)
        yield browser, loop
        asyncio._set_running_loop(loop)


@pytest.fixture
def page(chromium):
    """A tab with cookies and a history of its own."""
    browser, loop = chromium
    asyncio._set_running_loop(loop)
    try:
        with browser.new_context() as context:
            context.set_default_timeout(PATIENCE)
            yield context.new_page()
    finally:
        asyncio._set_running_loop(None)


@pytest.fixture(params=SITES)
def site(request, tmp_path):
    """An empty store and a window to serve on it: SQLite, PostgreSQL, and behind a login."""
    dsn = request.getfixturevalue("postgres_dsn") if request.param == "postgres" else None
    with Site(tmp_path, dsn, behind_login=request.param == "mounted") as site:
        yield site
