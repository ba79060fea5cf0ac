"""Serving the trace window by itself, on loopback and under a secret path."""

import signal
import socket
from secrets import compare_digest, token_hex

from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from ... import Runner, Store
from ...model.extras import needs_extra
from ..formatting import RequestError
from .app import trace_window

with needs_extra("ui"):
    import uvicorn


def serve(
    store: Store, actions: Runner | None, actor: str, port: int, definitions: str | None
) -> None:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise RequestError(f"Cannot listen on port {port}: {error}. Use another --port.") from None
    secret = token_hex(16)
    app = _behind(secret, trace_window(store, actions=actions, actor=actor, app=definitions))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))
    # A signal may come before uvicorn listens for it, and is passed on after it has stopped.
    for stop_signal in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop_signal, lambda *_: setattr(server, "should_exit", True))
    with listener:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/{secret}/", flush=True)
        server.run([listener])


def _behind(secret: str, app: ASGIApp) -> ASGIApp:
    """Serve `app` under /<secret>/. A cookie would be sent to every port of this machine."""
    mounted = Router([Mount(f"/{secret}", app)])
    refusal = PlainTextResponse("Open the whole address that `occurrent-saga ui` printed.", 403)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        given = scope["path"].removeprefix("/").partition("/")[0]
        known = compare_digest(given.encode(), secret.encode())
        await (mounted if known else refusal)(scope, receive, send)

    return guarded
