"""A PostgreSQL server and a PgBouncer of the tests' own, each in a temporary folder."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest


def programs():
    """The folder with PostgreSQL's server programs, which Debian keeps off the path."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
    found = debian[-1] if debian else shutil.which("pg_ctl")
    return Path(found).parent if found else None


def pgbouncer_program():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Postgres:
    def __init__(self, **settings):
        self._settings = settings
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="saga-postgres-"))
        if self._user:
            shutil.chown(self.folder, self._user)
        self.port = free_port()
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


class PgBouncer:
    """In transaction mode, before a `Postgres`. It hands out its sessions in turn."""

    def __init__(self, server, sessions=3):
        self._server = server
        self._sessions = sessions

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="saga-pgbouncer-"))
        self._folder.chmod(0o755)
        port = free_port()
        self.dsn = f"postgresql://saga@127.0.0.1:{port}/postgres"
        (self._folder / "pgbouncer.ini").write_text(
            "[databases]\n"
            f"* = host=127.0.0.1 port={self._server.port} user=saga\n"
            "[pgbouncer]\n"
            "listen_addr = 127.0.0.1\n"
            f"listen_port = {port}\n"
            "unix_socket_dir =\n"
            "auth_type = any\n"
            "pool_mode = transaction\n"
            f"default_pool_size = {self._sessions}\n"
            "server_round_robin = 1\n"
            "server_login_retry = 0.2\n"
        )
        log = self._folder / "log"
        with open(log, "w") as output:
            self._process = subprocess.Popen(
                [pgbouncer_program(), "pgbouncer.ini"],
                cwd=self._folder,
                user="nobody" if os.geteuid() == 0 else None,  # It refuses to run as root.
                stderr=output,
            )
        while "process up" not in log.read_text():
            assert self._process.poll() is None, log.read_text()
            time.sleep(0.01)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)


def require_pgbouncer():
    require_postgres()
    if not pgbouncer_program():
        pytest.skip("PgBouncer is not installed (Debian: apt-get install pgbouncer).")


def require_postgres():
    pytest.importorskip("psycopg", reason="The postgres extra is not installed.")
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
