"""Signing in with an API key, and out. The browser keeps a token that scripts cannot read, and never the key."""

import re
import time
from datetime import timedelta
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from stretchmap.api.access.keyring import SESSION_COOKIE, SESSION_SECONDS
from stretchmap.api.bodies.files import read_body
from stretchmap.api.context import Context, Service
from stretchmap.store import sessions
from stretchmap.store.sql import tables
from stretchmap.web.pages import PageRoute, error_page, page
from stretchmap_core.spec.errors import StretchmapError

router = APIRouter(route_class=PageRoute, include_in_schema=False)
# Only our own pages, so that no link can send someone elsewhere after they sign in.
_TARGET = re.compile(r"/(\w[\w.-]*(/\w[\w.-]*)*)?(\?[\w=&]*)?", re.ASCII)


@router.post("/sign-in")
async def sign_in(request: Request, service: Service) -> Response:
    form = dict(parse_qsl((await read_body(request, 8192, "Send only the key.")).decode("latin-1")))
    target = form["target"] if _TARGET.fullmatch(form.get("target", "")) else "/"
    token = service.keyring.start_session(form.get("key", "").strip(), time.time())
    if token is None:
        return page(request, "sign_in.html", 401, target=target, refused=True)
    # Once its cookie is replaced, the earlier session could never be signed out.
    await run_in_threadpool(_end_session, request, service)
    answer = RedirectResponse(target, 303)
    # A proxy that ends TLS may not say so, but the browser's Origin does.
    secure = request.scope["scheme"] == "https" or request.headers.get("origin", "").startswith("https:")
    # Lax, so that a link to a report works from a CI page. The gate refuses other sites' writes.
    answer.set_cookie(SESSION_COOKIE, token, SESSION_SECONDS, secure=secure, httponly=True, samesite="lax")
    return answer


@router.get("/sign-in")
async def sign_in_again() -> Response:
    """A refused key leaves this address in the browser's bar."""
    return RedirectResponse("/", 303)


@router.post("/sign-out")
def sign_out(request: Request, service: Service) -> Response:
    answer: Response = RedirectResponse("/", 303)
    try:
        _end_session(request, service)
    except StretchmapError:
        detail = (
            "This browser is signed out, but the database could not record that. If anyone may have copied its cookie, "
            "have the key replaced: the copy works for up to seven days."
        )
        answer = error_page(request, StretchmapError("unavailable", detail))
    answer.delete_cookie(SESSION_COOKIE)
    return answer


def _end_session(request: Request, service: Context) -> None:
    token = request.cookies.get(SESSION_COOKIE, "")
    # Only a real token is recorded, so that a stranger cannot fill the table.
    if service.keyring.tenant_of_session(token, time.time()):
        sessions.end(service.store, token, tables.now() + timedelta(seconds=SESSION_SECONDS))
