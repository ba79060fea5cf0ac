"""A PostgreSQL server of the tests' own, in a temporary folder."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest


def programs():
    """The folder with PostgreSQL's server programs, which Debian keeps off the path."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
    found = debian[-1] if debian else shutil.which("pg_ctl")
    return Path(found).parent if found else None


class Postgres:
    def __init__(self, **settings):
        self._settings = settings
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="saga-postgres-"))
        if self._user:
            shutil.chown(self.folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.dsn = f"postgresql://saga@127.0.0.1:{self.port}/postgres"
        # Its collation is not bytewise, as that of most databases is not.
        locale = "--locale=C", "--locale-provider=icu", "--icu-locale=en"
        self._run("initdb", "--username=saga", "--auth=trust", "-EUTF8", "--no-sync", *locale)
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, **self._settings}
        with open(self.folder / "data/postgresql.conf", "a") as file:
            file.write("unix_socket_directories = ''\n")
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())
        self.start()
        return self

    def __exit__(self, *_):
        if (self.folder / "data/postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self.folder)

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log=log")

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash: commits that did not wait for the disk may be lost."""
        self._run("pg_ctl", "stop", "--wait", f"--mode={mode}")

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def _run(self, program, *arguments):
        done = subprocess.run(
            [programs() / program, *arguments, "--pgdata=data"],
            cwd=self.folder,
            user=self._user,
            capture_output=True,
            text=True,
        )
        log = self.folder / "log"
        assert done.returncode == 0, done.stderr + (log.read_text()[-2000:] if log.exists() else "")


def require_postgres():
    pytest.importorskip("psycopg_pool", reason="The postgres extra is not installed.")
    if not programs():
        pytest.skip("PostgreSQL is not installed (Debian: apt-get install postgresql).")


@pytest.fixture(scope="session")
def postgres_dsn():
    """A server that many tests share, so none may stop it. Each should use a schema of its own."""
    require_postgres()
    with Postgres(fsync="off", max_connections=300) as server:
        yield server.dsn


@pytest.fixture
def postgres(postgres_dsn):
    """A schema of this test's own."""
    from tests.stores.postgres_support import Sandbox

    with Sandbox(postgres_dsn) as sandbox:
        yield sandbox
