"""Decides who is calling, and whether they may, from the headers alone: before routing, and before any body is read."""

import time

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from stretchmap import logs
from stretchmap.api.access.keyring import SESSION_COOKIE
from stretchmap.api.access.origins import check_host, check_origin
from stretchmap.api.access.revoking import answer_until_sign_out
from stretchmap.api.answers import refusal, refusal_or_page
from stretchmap.api.context import Context, unauthorized
from stretchmap.store import sessions
from stretchmap.store.sql.tables import DEFAULT_TENANT
from stretchmap.web.pages import error_page
from stretchmap_core.spec.errors import StretchmapError

# These need no session, and must answer although the database is down or the tenant is past its rate.
_WITHOUT_SESSION = ("/sign-out", "/static/", "/healthz", "/metrics")


class Gate:
    """Sets `request.state.tenant`, and `request.state.session` to the token of a browser that has signed in."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        request.state.tenant = request.state.session = None
        if refused := await _refusal_for(request):
            await refused(scope, receive, send)
        elif request.state.session:
            await answer_until_sign_out(self._app, request, receive, send)
        else:
            await self._app(scope, receive, send)


async def _refusal_for(request: Request) -> Response | None:
    service: Context = request.app.state.context
    under_v1 = request.scope["path"].split("/")[1:2] == ["v1"]
    try:
        tenant = request.state.tenant = await _caller(request, service)
    except StretchmapError as error:
        return error_page(request, error) if error.code == "unavailable" and not under_v1 else refusal(error)
    if tenant is None:
        # Elsewhere a route that asks for the tenant is refused by that, and a page offers to sign in.
        return refusal_or_page(request, unauthorized(request)) if under_v1 else None
    logs.add(tenant=tenant)
    if service.keyring and (delay := await service.rates.delay(tenant)):
        detail = (
            f"This key is past its limit of {service.settings.max_requests_per_minute:,} requests a minute. Wait as "
            "Retry-After says, poll with `Prefer: wait=N`, or raise STRETCHMAP_MAX_REQUESTS_PER_MINUTE."
        )
        return refusal(StretchmapError("limit_exceeded", detail, status=429), {"Retry-After": str(delay)})
    return None


async def _caller(request: Request, service: Context) -> str | None:
    """The tenant that a request's key or cookie belongs to, or None. Raises if another site's page made it."""
    headers = request.headers
    if not service.keyring:
        # Only HTTP/1.0 may leave Host out, and no browser speaks that.
        host = headers.get("host", "localhost")
        check_host(host, service.settings.allowed_hosts, beyond_loopback=service.beyond_loopback)
        check_origin(headers)
        return DEFAULT_TENANT
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return service.keyring.tenant_of_key(key.strip())
    # A browser sends its cookie whichever page makes the request.
    check_origin(headers)
    return None if request.scope["path"].startswith(_WITHOUT_SESSION) else await _signed_in(request, service)


async def _signed_in(request: Request, service: Context) -> str | None:
    token = request.cookies.get(SESSION_COOKIE, "")
    tenant = service.keyring.tenant_of_session(token, time.time())
    if tenant is None or await run_in_threadpool(sessions.has_ended, service.store, token):
        return None
    # All of a browser's tabs share one cookie, so each page's script names the tenant that the page was made for.
    if request.headers.get("stretchmap-tenant", tenant) != tenant:
        detail = f"This browser has signed in as {tenant} since the page was opened. Reload the page to go on."
        raise StretchmapError("tenant_changed", detail)
    request.state.session = token
    return tenant
