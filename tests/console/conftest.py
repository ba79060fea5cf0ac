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
