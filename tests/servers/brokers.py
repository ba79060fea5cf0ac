"""Debian's NATS and RabbitMQ servers, on loopback, each started once for a whole test run."""

import fcntl
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

HOST = "127.0.0.1"
NATS = shutil.which("nats-server") or "/usr/sbin/nats-server"
# The wrapper on the PATH insists on being root or the system's rabbitmq user. This does not.
RABBITMQ = "/usr/lib/rabbitmq/bin/rabbitmq-server"


@pytest.fixture(scope="session")
def nats_url(tmp_path_factory):
    yield from shared(tmp_path_factory, NATS, nats_server)


@pytest.fixture(scope="session")
def amqp_url(tmp_path_factory):
    yield from shared(tmp_path_factory, RABBITMQ, rabbitmq_server)


def shared(tmp_path_factory, program, server):
    """The first xdist worker that asks starts the server, and stops it when no other uses it."""
    name, root = Path(program).name, tmp_path_factory.getbasetemp()
    if not os.access(program, os.X_OK):
        pytest.skip(f"{name} is not installed. On Debian: apt-get install {name}")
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
def nats_server(folder):
    """Runs NATS with JetStream, keeping its files in `folder`, and gives its URL."""
    (port,) = free_ports(1)
    command = [NATS, "--addr", HOST, "--port", port, "--jetstream", "--store_dir", folder]
    with listening(port, command, folder):
        yield f"nats://{HOST}:{port}"


@contextmanager
def rabbitmq_server(folder):
    """Runs RabbitMQ, keeping its files in `folder`, and gives its URL."""
    port, cluster, mapper = free_ports(3)
    (folder / "plugins").write_text("[].")
    (folder / "rabbitmq.conf").write_text(
        f"listeners.tcp.1 = {HOST}:{port}\n"
        f"distribution.listener.interface = {HOST}\n"
        "disk_free_limit.absolute = 10MB\n"
    )
    environment = {
        "PATH": os.environ["PATH"],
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
        listening(port, [RABBITMQ], folder, environment),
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
