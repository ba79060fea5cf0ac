"""The arguments that commands share, and opening what they name."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial
from getpass import getuser
from importlib import import_module
from inspect import signature
from operator import attrgetter
from typing import Annotated, Any, TypeAlias
from urllib.parse import unquote

import typer
from typer import Argument, Option

from ... import Reader, Runner, Saga, SqliteStore, Store, StoreError
from ...operations.editions import outlines
from ..formatting import RequestError, duration

_APP = "A saga, a list of sagas, or a dict of Runner's arguments, as module:attribute."


def _login() -> str:
    try:
        return getuser()
    except (KeyError, OSError):  # A container may run as a user that has no name.
        return f"uid {os.getuid()}"


def _ask_for_app() -> str:
    """A suggested command lacks --app if whoever suggested it had only the store."""
    if not sys.stdin.isatty():
        raise RequestError(f"Missing option '--app'. {_APP}")
    return str(typer.prompt("The definitions, as module:attribute", err=True))


STORE = Option(
    "--store",
    envvar="OCCURRENT_SAGA_STORE",
    metavar="PATH|URL",
    help="A SQLite file or a PostgreSQL URL.",
)
StoreAt: TypeAlias = Annotated[str, STORE]
_app_option = partial(
    Option, "--app", envvar="OCCURRENT_SAGA_APP", metavar="MODULE:NAME", help=_APP
)
APP = _app_option()
App: TypeAlias = Annotated[str, _app_option(default_factory=_ask_for_app, show_default=False)]
Definitions: TypeAlias = Annotated[
    str, Argument(envvar="OCCURRENT_SAGA_APP", metavar="MODULE:NAME", help=_APP)
]
SagaName: TypeAlias = Annotated[str, Argument(metavar="SAGA", help="The saga's name.")]
Id: TypeAlias = Annotated[str, Argument(metavar="ID", help="The instance's id.")]
Which: TypeAlias = Annotated[
    str | None,
    Option("--saga", metavar="NAME", help="Which saga, if the definitions have several."),
]
Json: TypeAlias = Annotated[bool, Option("--json", help="Print one JSON object per line.")]
Yes: TypeAlias = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]
Actor: TypeAlias = Annotated[
    str,
    Option(
        envvar="OCCURRENT_SAGA_ACTOR",
        default_factory=_login,
        show_default="your login",
        metavar="NAME",
        help="The name for the audit record.",
    ),
]


def duration_option(help: str) -> Any:
    def parse(text: str) -> timedelta:
        try:
            return duration(text)
        except RequestError as error:
            raise typer.BadParameter(str(error)) from None

    return Option(parser=parse, metavar="DURATION", help=help)


def is_postgres_url(address: str) -> bool:
    """False for a file's path. Anything else is refused."""
    if address.startswith(("postgresql://", "postgres://")):
        return True
    # Refuse libpq's key=value form. Read as a path, it would make `run` create an empty store.
    if not address or re.search(r"://|(^|\s)(host|dbname|service|password) *=", address):
        raise RequestError("--store takes a file's path, or a URL that begins with postgresql://.")
    return False


def open_store(address: str, *, read_only: bool) -> Store:
    if is_postgres_url(address):
        try:
            return _open_postgres(address, read_only)
        except StoreError as error:
            if "no password supplied" not in str(error) or not sys.stdin.isatty():
                raise
        os.environ["PGPASSWORD"] = typer.prompt("Password", hide_input=True, err=True)
        return _open_postgres(address, read_only)
    return SqliteStore(os.path.expanduser(address), read_only=read_only)


def _open_postgres(address: str, read_only: bool) -> Store:
    from ...stores.postgres import PostgresStore

    # The schema is our own parameter, and libpq refuses any that it does not know.
    if named := re.search(r"(?<=[?&])schema=([^&]*)&?", address):
        dsn = (address[: named.start()] + address[named.end() :]).rstrip("?&")
        return PostgresStore(dsn, schema=unquote(named[1]), read_only=read_only)
    return PostgresStore(address, read_only=read_only)


@contextmanager
def open_reader(address: str, saga: str | None = None, step: str | None = None) -> Iterator[Reader]:
    """Open a store read-only.

    An unknown `saga` or `step` is refused, as an empty result would suggest that all is well.
    """
    with closing(open_store(address, read_only=True)) as store:
        reader = Reader(store)
        known = outlines(store).values()
        if saga is not None:
            _require("saga", saga, {it.name for it in known})
        # Instances may have ended in a step that has since been taken out.
        if step is not None and not list(reader.instances(saga, step=step, limit=1)):
            steps = (it.steps for it in known if saga in (None, it.name))
            _require("step", step, {outline.name for declared in steps for outline in declared})
        yield reader


def _require(kind: str, name: str, known: set[str]) -> None:
    if name not in known:
        names = ", ".join(map(repr, sorted(known))) or "none"
        raise RequestError(f"This store has no {kind} {name!r}. It has {names}.")


@contextmanager
def open_runner(
    app: str, address: str, *, create: bool = False, work: bool = False
) -> Iterator[Runner]:
    """Open a runner with the definitions that `app` names. It calls handlers only with `work`."""
    arguments = {**load_app(app), "dispatch": work}
    if create:
        Runner(**arguments).close()  # Wrong definitions must not leave an empty store behind.
    else:
        open_store(address, read_only=True).close()
    with (
        closing(open_store(address, read_only=False)) as store,
        Runner(**arguments, store=store) as runner,
    ):
        yield runner


def load(name: str) -> Any:
    module, _, attribute = name.partition(":")
    if not (module and attribute) or module.endswith(".py"):
        raise RequestError(f"{name!r} is not module:attribute. Write it like shop.sagas:app.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return attrgetter(attribute)(import_module(module))
    except (Exception, SystemExit) as error:  # A module that exits with 0 must not pass `check`.
        raise RequestError(f"Cannot load {name}: {type(error).__name__}: {error}") from None


def load_app(name: str) -> dict[str, Any]:
    """The arguments for a `Runner`, with `sagas` as a list."""
    found = load(name)
    arguments = dict(found) if isinstance(found, Mapping) else {"sagas": found}
    sagas = arguments.get("sagas")
    sagas = list(sagas) if isinstance(sagas, list | tuple | set | frozenset) else [sagas]
    if not sagas or not all(isinstance(it, Saga) for it in sagas):
        remedy = "Name a saga, a list of sagas, or a dict like {'sagas': [...], 'handlers': {...}}"
        if any(hasattr(it, "build") for it in sagas):
            remedy = "Call .build() on each builder"
        raise RequestError(f"{name} is not a set of definitions. {remedy}.")
    allowed = signature(Runner).parameters.keys() - {"store"}
    if extra := arguments.keys() - allowed:
        raise RequestError(f"{name} has {extra.pop()!r}. It may have {', '.join(sorted(allowed))}.")
    return arguments | {"sagas": sagas}


def newest(app: str, name: str | None) -> Saga:
    sagas: list[Saga] = load_app(app)["sagas"]
    highest = {saga.name: saga for saga in sorted(sagas, key=lambda saga: saga.version)}
    if name is None and len(highest) == 1:
        return highest.popitem()[1]
    if name is None or name not in highest:
        raise RequestError(f"{app} has {', '.join(map(repr, highest))}. Choose one with --saga.")
    return highest[name]
