"""The command line, and in `window` the trace window."""

import gc
import sys

from ..model.extras import needs_extra


def main() -> None:
    """The `occurrent-saga` program."""
    gc.freeze()  # What is imported lives as long as the process, so no collection need visit it.
    try:
        with needs_extra("cli"):
            from .cli import run
    except ModuleNotFoundError as error:
        sys.exit(str(error))
    sys.exit(run(sys.argv[1:]))
