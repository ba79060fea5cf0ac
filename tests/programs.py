"""Running a page of the manual, or an example, the way a reader would."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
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


def install_wheel(folder):
    """Gives the folder to import it from."""

    def python(*arguments):
        subprocess.run(
            [sys.executable, "-m", *arguments], cwd=ROOT, check=True, capture_output=True
        )

    python("hatchling", "build", "--target=wheel", f"--directory={folder}")
    (wheel,) = folder.glob("*.whl")
    python("pip", "install", "--no-deps", "--no-index", f"--target={folder / 'site'}", wheel)
    return folder / "site"


class Newcomer(ExitStack):
    """Follows a page in an empty folder, with the installed wheel and nothing of the checkout."""

    def __init__(self, folder, site):
        super().__init__()
        self.folder = folder
        self.output = ""
        """What the last `sh` block printed."""
        self._site = site
        path = [str(site / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
        self._options = {
            "cwd": folder,
            "env": {
                **os.environ,
                "PATH": os.pathsep.join(path),
                "PYTHONPATH": str(site),
                "PYTEST_ADDOPTS": "-p no:returns",
            },
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "text": True,
        }

    def follow(self, page):
        actions = {"sh": self.run, "py": self.add, "diff": self.change, "text": self.expect}
        for language, block in BLOCK.findall(page):
            if language in actions:
                actions[language](block)

    def add(self, code):
        """Adds a block to the end of the file that its first line names."""
        name = re.match(r"# (\S+\.py)\n", code)[1]
        with open(self.folder / name, "a", encoding="utf-8") as file:
            file.write(code)

    def change(self, diff):
        """Applies a diff, whose first line is `--- name`."""
        heading, *lines = diff.splitlines(keepends=True)
        path = self.folder / heading.removeprefix("--- ").strip()
        old = "".join(line[1:] for line in lines if line[0] != "+")
        new = "".join(line[1:] for line in lines if line[0] != "-")
        code = path.read_text(encoding="utf-8")
        assert code.count(old) == 1, old
        path.write_text(code.replace(old, new), encoding="utf-8")

    def expect(self, text):
        """Each line was printed, in this order. Spacing may differ, and `...` is any text."""
        lines = (" ".join(line.split()) for line in text.splitlines())
        parts = [re.escape(part) for line in lines for part in line.split("...")]
        assert re.search(".*?".join(parts), " ".join(self.output.split())), self.output

    def run(self, commands):
        """Runs each line. Its comment can say that it `fails`, or to `leave it running`."""
        self.output = ""
        for line in commands.splitlines():
            command, _, comment = line.partition("  # ")
            if "pip install" in command:
                self._check_extras(command)
            elif "leave it running" in comment:
                self._start(command)
            else:
                done = subprocess.run(command, shell=True, timeout=120, **self._options)
                assert (done.returncode != 0) == (comment == "fails"), done.stdout
                self.output += done.stdout
        return self.output

    def _start(self, command):
        process = self.enter_context(subprocess.Popen(shlex.split(command), **self._options))
        self.callback(process.terminate)
        self.output += process.stdout.readline()

    def _check_extras(self, command):
        (wheel,) = distributions(path=[str(self._site)])
        extras = re.search(r"\[(.*)\]", command)[1].split(",")
        assert set(extras) <= set(wheel.metadata.get_all("Provides-Extra"))
