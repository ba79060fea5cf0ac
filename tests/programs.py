"""Running a page of the manual, or an example, the way a reader would."""

import os
import subprocess
import sys

SERVERS = {"POSTGRES_DSN": "postgres_dsn", "NATS_URL": "nats_url", "AMQP_URL": "amqp_url"}


def run_python(request, source, *arguments):
    """Run Python in an empty folder, with a server for each address that `source` names."""
    addresses = {
        variable: request.getfixturevalue(fixture)
        for variable, fixture in SERVERS.items()
        if variable in source
    }
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=request.getfixturevalue("tmp_path"),
        env={**os.environ, **addresses},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
