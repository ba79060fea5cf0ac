"""Write the fixtures in this folder, with the last release of format version 1.

    mkdir release && git archive 1c3aded | tar -x -C release
    python -m tests.runtime.upgrade.generate release

Each `.sql` file is a dump of the store that the release left when it was killed. `recorded.json`
has what the release itself read from those stores, and the calls that it made when it went on.
"""

import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from argparse import ArgumentParser
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.servers.postgres import Postgres, programs

HERE = Path(__file__).parent


def dump_sqlite(path):
    with closing(sqlite3.connect(path)) as connection:
        lines = list(connection.iterdump())
        for name in ("application_id", "user_version"):
            lines.append(f"PRAGMA {name} = {connection.execute(f'PRAGMA {name}').fetchone()[0]};")
    return lines


def dump_postgres(dsn):
    command = [programs() / "pg_dump", "--inserts", "--no-owner", "--schema=format_1", dsn]
    lines = subprocess.check_output(command, text=True).splitlines()
    session = ("--", "SET ", "\\", "SELECT pg_catalog.set_config")
    return [line for line in lines if line and not line.startswith(session)]


def without_paths(text, folder):
    """Tracebacks name their files."""
    text = text.replace(f"{folder}/", "")
    assert not re.search(r'File \\*"/', text), "A traceback still has an absolute path."
    return text


def as_lines(data, depth):
    """JSON with a line for each item at that depth, so that a difference can be read."""
    if not (depth and isinstance(data, dict)):
        return json.dumps(data, separators=(",", ":"))
    items = (f"{json.dumps(key)}:{as_lines(data[key], depth - 1)}" for key in sorted(data))
    return "{\n" + ",\n".join(items) + "\n}"


def generate(name, where, dump, folder):
    def live(life, status=0):
        command = [sys.executable, "-B", "-m", "tests.runtime.upgrade.lives", life, where]
        environment = {**os.environ, "PYTHONPATH": str(folder)}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr

    live("past", -signal.SIGKILL)
    live("present", -signal.SIGKILL)
    (HERE / f"{name}.sql").write_text(without_paths("\n".join(dump(where)) + "\n", folder))
    live("looking")
    live("finishing")
    return {it: json.loads((folder / f"{it}.json").read_text()) for it in ("seen", "finished")}


if __name__ == "__main__":
    parser = ArgumentParser("python -m tests.runtime.upgrade.generate")
    parser.add_argument("release", type=Path, help="the folder of the unpacked release")
    package = parser.parse_args().release.resolve() / "occurrent_saga"
    if not package.is_dir():
        parser.error(f"{package} is not a folder")
    with TemporaryDirectory() as scratch, Postgres(fsync="off") as server:
        folder = Path(scratch).resolve()
        (folder / "occurrent_saga").symlink_to(package)
        (folder / "tests").symlink_to(HERE.parents[1])
        recorded = generate("sqlite", str(folder / "store.db"), dump_sqlite, folder)
        assert generate("postgres", server.dsn, dump_postgres, folder) == recorded
        (HERE / "recorded.json").write_text(without_paths(as_lines(recorded, 3) + "\n", folder))
