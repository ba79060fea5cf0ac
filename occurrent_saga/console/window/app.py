"""The window's routes. All pages are siblings and all links relative, so it mounts anywhere."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from ... import Admin, AsyncRunner, Clock, Reader, Runner, SagaError, Store, StoreError
from ...model.text import timer_words
from .. import formatting, sending, timeline, values
from ..actions import perform
from ..reports import act_after
from . import instance_page, pages

_HERE = Path(__file__).parent
LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; {pages.SCRIPT_POLICY}; style-src 'self'; img-src data:;"
        " form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def trace_window(
    store: Store,
    *,
    actions: Runner | AsyncRunner | None = None,
    actor: str | Callable[[Request], str | None] = "trace window",
    hosts: Sequence[str] = LOOPBACK,
    clock: Clock | None = None,
    app: str | None = None,
) -> Starlette:
    """An ASGI app that shows a store. It has no login: mount it behind yours.

    With a runner as `actions`, it offers retry, skip, cancel and resolve. `actor` is the name for
    their audit records, or a function of the request that gives it, or None for someone who may
    only look. `hosts` are the names that it answers to. `app` is the command line's `--app`, for
    the commands that it suggests.
    """
    if isinstance(hosts, str):
        raise TypeError(f"hosts takes a list of names. Write hosts=[{hosts!r}].")
    reader = Reader(store, clock=clock)
    runner = actions.sync if isinstance(actions, AsyncRunner) else actions
    templates = _templates()

    def actor_of(request: Request) -> str | None:
        if actions is None:
            return None
        return actor if isinstance(actor, str) else actor(request)

    def render(request: Request, name: str, code: int = 200, **context: Any) -> Response:
        shared = {"page": name, "now": reader.clock.now(), "actor": actor_of(request)}
        html = templates.get_template(f"{name}.html").render(shared | context)
        return HTMLResponse(html, code, _HEADERS)

    def overview(request: Request) -> Response:
        return render(request, "overview", **pages.overview(reader))

    def instances(request: Request) -> Response:
        context = pages.instances(reader, request.query_params)
        return render(request, "instances", 400 if "mistake" in context else 200, **context)

    def instance(request: Request, refused: instance_page.Refused | None = None) -> Response:
        context = instance_page.instance(reader, runner, app, request.query_params, refused)
        return render(request, "instance", 409 if refused else 200, **context)

    def operate(request: Request, form: FormData) -> Response:
        name = actor_of(request)
        if runner is None or not name:
            raise HTTPException(403, "Actions are not switched on for you.")
        asked = instance_page.action_request(request.query_params, form)
        page = {"saga": asked.saga, "id": asked.id, "after": asked.version}
        try:
            # This process may have been running since before the workers' code was fixed.
            perform(runner, Admin(runner, actor=name, apply_inputs=False), asked)
        except StoreError:
            raise
        except SagaError as refusal:
            earlier = act_after(reader, asked.saga, asked.id, asked.version or 0)
            if earlier and earlier.is_same_as(name, asked.action, asked.item or ""):
                return RedirectResponse(_link("instance", **page, repeated=1), 303)
            return instance(request, instance_page.Refused(asked, str(refusal), earlier))
        return RedirectResponse(_link("instance", **page), 303)

    async def act(request: Request) -> Response:
        if not _is_from_own_page(request):
            raise HTTPException(403, "This form was not sent from the trace window.")
        return await run_in_threadpool(operate, request, await request.form(max_files=0))

    def problem(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            code = error.status_code
            message = error.detail
        else:
            code = 503 if isinstance(error, StoreError) else 400
            message = str(error)
        # Below a page that does not exist, relative links need a way back up.
        path = request.url.path.removeprefix(request.scope.get("root_path", ""))
        return render(request, "problem", code, message=message, up="../" * (path.count("/") - 1))

    return Starlette(
        routes=[
            Route("/", overview),
            Route("/instances", instances),
            Route("/instance", instance),
            Route("/instance", act, methods=["POST"]),
            Route("/style.css", lambda _: FileResponse(_HERE / "style.css")),
        ],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=hosts, www_redirect=False)],
        exception_handlers={HTTPException: problem, SagaError: problem},
    )


def _is_from_own_page(request: Request) -> bool:
    """Check for cross-site request forgery, by headers that no page can forge.

    Unlike a token, this needs no state that a site's processes would have to share.
    """
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    return urlsplit(request.headers.get("origin", "")).netloc == request.headers["host"]


def _link(page: str, **query: object) -> str:
    return f"{page}?{urlencode({name: it for name, it in query.items() if it})}".rstrip("?")


def _shown(value: object) -> object:
    if isinstance(value, str) and not (value.isprintable() or isinstance(value, Markup)):
        return "\n".join(map(formatting.visible, value.split("\n")))
    return value


def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(_HERE / "templates"),
        auto_reload=False,
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["link"] = _link
    templates.filters["verbatim"] = pages.verbatim
    templates.filters["number"] = "{:,}".format
    for function in (
        *(formatting.clipped, formatting.counted, formatting.relative, formatting.stamp),
        *(formatting.sentence, timer_words, timeline.why_parked),
        *(timeline.status_label, sending.describe_limit, values.inline, values.leaves),
    ):
        templates.filters[function.__name__] = function
    return templates
