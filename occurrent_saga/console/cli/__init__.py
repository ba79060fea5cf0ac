"""The command line. Only the command that is run is loaded, so that it starts quickly."""

import os
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated

import typer

from ... import SagaError
from ..actions import PROGRAM
from .terminal import print_error

_FUNCTIONS = {
    "reading": ("list_", "stats", "erasures", "export"),
    "showing": ("show",),
    "serving": ("ui", "run"),
    "operating": ("retry", "skip", "cancel", "resolve", "reconcile", "prune", "erase", "retire"),
    "holding": ("held", "drop_held"),
    "releasing": ("diagram", "check", "migrate", "import_"),
    "backtesting": ("backtest",),
}
COMMANDS = {
    function.rstrip("_").replace("_", "-"): (module, function)
    for module, functions in _FUNCTIONS.items()
    for function in functions
}
_SHARED = {"--store": 2, "--app": 2, "--actor": 2, "--json": 1, "--yes": 1, "-y": 1}
"""The options that may come before the command, and how many words each takes up."""


def _app_for(words: list[str]) -> typer.Typer:
    """It has the command that the words begin with, or else all of them."""
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(overall)
    for name in COMMANDS.keys() & words[:1] or COMMANDS:
        module, function = COMMANDS[name]
        app.command(name)(getattr(import_module(f".{module}", __name__), function))
    return app


def overall(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """See what is stuck in a saga store, why, and put it right.

    \b
    export OCCURRENT_SAGA_STORE=sagas.db OCCURRENT_SAGA_APP=shop.sagas:app
    occurrent-saga list --attention
    occurrent-saga show checkout c-17
    occurrent-saga resolve checkout c-17 succeeded
    """
    if show_version:
        from importlib.metadata import version

        print(version("occurrent-saga"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def command_first(words: list[str]) -> list[str]:
    """`--store sagas.db list` means `list --store sagas.db`."""
    at = 0
    while at < len(words) and (name := words[at].partition("=")[0]) in _SHARED:
        at += 1 if "=" in words[at] else _SHARED[name]
    return [words[at], *words[:at], *words[at + 1 :]] if at < len(words) else words


def run(arguments: list[str]) -> int:
    """Run a command, and give its exit status."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # It may not be in UTF-8.
    try:
        words = command_first(arguments)
        status = _app_for(words)(words, prog_name=PROGRAM.get(), standalone_mode=False)
        sys.stdout.flush()
        return status or 0
    except typer.TyperException as error:
        print_error(error.format_message())
        return error.exit_code
    except typer.Abort:
        print_error("Nothing was done. To go ahead without being asked, add --yes.")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
    except (SagaError, ModuleNotFoundError, OSError) as error:
        print_error(str(error))
    except Exception as error:
        print_error(f"{type(error).__name__}: {error}")
    return 1
