"""Commands that go on until they are stopped."""

import logging
import signal
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Annotated

from typer import Option

from ... import Runner
from ..formatting import RequestError
from .options import APP, Actor, Definitions, StoreAt, open_reader, open_runner
from .terminal import print_note

_STOPS = signal.SIGTERM, signal.SIGINT


def run(app: Definitions, store: StoreAt) -> None:
    """Fire timers and send commands until stopped.

    On SIGTERM or Ctrl-C it lets running handlers finish and stores their outcomes. A second signal
    ends it at once. Creates the store if there is none.

    \b
    occurrent-saga run shop.sagas:app --store sagas.db
    """
    with open_runner(app, store, create=True, work=True) as runner:
        work_until_stopped(runner)


def work_until_stopped(runner: Runner) -> None:
    """Start the runner, and return at the first SIGTERM or Ctrl-C. The caller stops it."""
    stops = SimpleQueue[int]()  # Unlike an Event, it is safe to use in a signal handler.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for stop_signal in _STOPS:
        signal.signal(stop_signal, lambda number, _: stops.put(number))
    runner.start()
    print_note(f"Running {', '.join(dict.fromkeys(it.name for it in runner.sagas))}.")
    stops.get()
    for stop_signal in _STOPS:
        signal.signal(stop_signal, signal.SIG_DFL)
    print_note("Stopping, once the running handlers have finished.")


def ui(
    *,
    store: StoreAt,
    port: Annotated[int, Option(min=0, max=65535, show_default="any free one")] = 0,
    allow_actions: Annotated[
        bool, Option("--allow-actions", help="Offer retry, skip, cancel and resolve. Needs --app.")
    ] = False,
    app: Annotated[str | None, APP] = None,
    actor: Actor,
) -> None:
    """Serve the trace window, and print its address.

    It listens on loopback only, and the address holds a secret that is new each time.

    \b
    occurrent-saga ui --store sagas.db --port 8700
    occurrent-saga ui --store sagas.db --app shop.sagas:app --allow-actions
    """
    from ..window.standalone import serve

    if allow_actions and not app:
        raise RequestError("--allow-actions needs the definitions. Add --app module:attribute.")
    with ExitStack() as stack:
        reader = stack.enter_context(open_reader(store))
        runner = stack.enter_context(open_runner(app, store)) if app and allow_actions else None
        serve(reader.store, runner, actor, port, app)
