"""NATS and RabbitMQ servers, on loopback, each started once for a whole test run.

They are Debian's, and RabbitMQ 4 from the conda prefix that the variable RABBITMQ4 names.
"""

import fcntl
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

HOST = "127.0.0.1"
NATS = shutil.which("nats-server") or "/usr/sbin/nats-server"
# The wrapper on the PATH insists on being root or the system's rabbitmq user. This does not.
RABBITMQ = "/usr/lib/rabbitmq/bin/rabbitmq-server"


@pytest.fixture(scope="session")
def nats_url(tmp_path_factory):
    require_debian(NATS)
    yield from shared(tmp_path_factory, "nats", nats_server)


@pytest.fixture(scope="session")
def amqp_url(tmp_path_factory):
    require_debian(RABBITMQ)
    yield from shared(tmp_path_factory, "rabbitmq", rabbitmq_server)


@pytest.fixture(scope="session")
def amqp4_url(tmp_path_factory):
    """RabbitMQ 4, where a queue that names no type is a quorum queue."""
    prefix = os.environ.get("RABBITMQ4")
    if not prefix:
        pytest.skip(
            "RABBITMQ4 is not set. Set it to DIR, after: "
            "micromamba create -p DIR -c conda-forge rabbitmq-server"
        )
    server = partial(rabbitmq_server, prefix=Path(prefix), settings="default_queue_type = quorum")
    yield from shared(tmp_path_factory, "rabbitmq4", server)


def require_debian(program):
    name = Path(program).name
    if not os.access(program, os.X_OK):
        pytest.skip(f"{name} is not installed. On Debian: apt-get install {name}")


def shared(tmp_path_factory, name, server):
    """The first xdist worker that asks starts the server, and stops it when no other uses it."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    address = root / f"{name}.url"
    with ExitStack() as stack:
        gate = stack.enter_context((root / f"{name}.gate").open("w"))
        users = stack.enter_context((root / f"{name}.users").open("w"))
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(users, fcntl.LOCK_SH)
        if owner := not address.exists():
            address.write_text(stack.enter_context(server(tmp_path_factory.mktemp(name))))
        fcntl.flock(gate, fcntl.LOCK_UN)
        yield address.read_text()
        if owner:
            fcntl.flock(users, fcntl.LOCK_EX)
            address.unlink()


@contextmanager
def nats_server(folder, settings="", jetstream=True):
    """Runs NATS, keeping its files in `folder`, and gives its URL."""
    (port,) = free_ports(1)
    folder.mkdir(exist_ok=True)
    (folder / "nats.conf").write_text(settings)
    command = [NATS, "--addr", HOST, "--port", port, "--config", folder / "nats.conf"]
    if jetstream:
        command += ["--jetstream", "--store_dir", folder]
    with listening(port, command, folder):
        yield f"nats://{HOST}:{port}"


@contextmanager
def rabbitmq_server(folder, prefix=None, settings=""):
    """Runs RabbitMQ, Debian's or a conda prefix's, with its files in `folder`. Gives its URL."""
    program = prefix / "lib/rabbitmq/sbin/rabbitmq-server" if prefix else RABBITMQ
    path = f"{prefix / 'bin'}:{os.environ['PATH']}" if prefix else os.environ["PATH"]
    port, cluster, mapper = free_ports(3)
    (folder / "plugins").write_text("[].")
    (folder / "rabbitmq.conf").write_text(
        f"listeners.tcp.1 = {HOST}:{port}\n"
        f"distribution.listener.interface = {HOST}\n"
        "disk_free_limit.absolute = 10MB\n"
        f"{settings}\n"
    )
    environment = {
        "PATH": path,
        "LANG": "C.UTF-8",
        "HOME": folder,
        "ERL_EPMD_ADDRESS": HOST,
        "ERL_EPMD_PORT": mapper,
        # Also for the short-lived node that RabbitMQ starts. Schedulers that spin starve tests.
        "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} "
        "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none",
        "RUNNING_UNDER_SYSTEMD": "true",  # So that the script becomes the server, not its parent.
        "RABBITMQ_NODENAME": "rabbit@localhost",
        "RABBITMQ_DIST_PORT": cluster,
        "RABBITMQ_CONF_ENV_FILE": folder / "absent",
        "RABBITMQ_CONFIG_FILE": folder / "rabbitmq.conf",
        "RABBITMQ_ADVANCED_CONFIG_FILE": folder / "absent.config",
        "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
        "RABBITMQ_MNESIA_BASE": folder / "data",
        "RABBITMQ_LOG_BASE": folder,
        "RABBITMQ_LOGS": "-",
    }
    environment = {name: str(value) for name, value in environment.items()}
    # Left to itself, Erlang would start its port mapper as a daemon that outlives the tests.
    with (
        listening(mapper, ["epmd"], folder, environment),
        listening(port, [program], folder, environment),
    ):
        yield f"amqp://guest:guest@{HOST}:{port}/"


@contextmanager
def listening(port, command, folder, environment=None):
    """Runs a program from when its port answers. At the end, kills it and all that it started."""
    log = folder / f"{Path(command[0]).name}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 180
        while not answers(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.05)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]
