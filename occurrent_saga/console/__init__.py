"""The command line, and in `window` the trace window."""

import sys

from ..model.extras import needs_extra


def main() -> None:
    """The `occurrent-saga` program."""
    try:
        with needs_extra("cli"):
            from .cli import run
    except ModuleNotFoundError as error:
        sys.exit(str(error))
    sys.exit(run(sys.argv[1:]))
