"""The trace window on a real socket, served by a thread of the test's own process."""

import shutil
import socket
from contextlib import ExitStack, closing
from threading import Thread
from uuid import uuid4

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse
from starlette.routing import Mount, Route

from occurrent_saga import Runner
from occurrent_saga.console.cli.options import open_store
from occurrent_saga.console.window import trace_window

PATIENCE = 60_000
SITES = ["sqlite", "postgres", "mounted"]
ACTOR = "night-shift"
_MOUNT = "/ops/sagas"


def chromium_options():
    if (program := shutil.which("chromium")) is None:
        pytest.skip("Chromium is not installed.")
    return {"executable_path": program, "args": ["--disable-background-networking"]}


class Site(ExitStack):
    """All that it opens is closed at the end of the test."""

    def __init__(self, folder, dsn=None, *, behind_login=False):
        super().__init__()
        self.behind_login = behind_login
        self.store_address = f"{dsn}?schema=s{uuid4().hex}" if dsn else str(folder / "site.db")
        """What `--store` takes."""

    def open_store(self, *, read_only=False):
        return self.enter_context(closing(open_store(self.store_address, read_only=read_only)))

    def runner(self, *sagas, **options):
        return self.enter_context(Runner(*sagas, store=self.open_store(), **options))

    def serve(self, actions=None, **options):
        """Give the window's address, which ends with a slash. Its user is `ACTOR`."""
        store = actions.store if actions else self.open_store(read_only=True)
        actor = (lambda request: request.cookies["user"]) if self.behind_login else ACTOR
        app = trace_window(store, actions=actions, actor=actor, **options)
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        config = uvicorn.Config(
            _with_login(app) if self.behind_login else app,
            log_config=None,
            lifespan="off",
            ws="none",
        )
        server = uvicorn.Server(config)
        thread = Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(setattr, server, "should_exit", True)
        port = listener.getsockname()[1]
        return f"http://127.0.0.1:{port}{_MOUNT if self.behind_login else ''}/"

    def visit(self, page, actions=None, **options):
        """Serve the window, log in if it asks, and leave the page on the overview."""
        address = self.serve(actions, **options)
        page.goto(address)
        if self.behind_login:
            page.get_by_label("User").fill(ACTOR)
            page.keyboard.press("Enter")
            page.wait_for_url(address)
        return address


def _with_login(window):
    async def log_in(request):
        if request.method == "GET":
            return HTMLResponse('<form method="post"><input name="user" aria-label="User"></form>')
        response = RedirectResponse(f"{_MOUNT}/", 303)
        response.set_cookie("user", (await request.form())["user"])
        return response

    def require_login(app):
        async def guarded(scope, receive, send):
            known = "user" in Request(scope).cookies
            await (app if known else RedirectResponse("/login", 303))(scope, receive, send)

        return guarded

    return Starlette(
        routes=[
            Route("/login", log_in, methods=["GET", "POST"]),
            Mount(_MOUNT, window, middleware=[Middleware(require_login)]),
        ]
    )
