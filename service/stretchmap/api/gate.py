"""Decides who is calling, and whether they may, from the headers alone: before routing, and before any body is read."""

import time

from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stretchmap import logs
from stretchmap.api.answers import refusal
from stretchmap.api.context import Context, unauthorized
from stretchmap.api.keyring import SESSION_COOKIE
from stretchmap.api.origins import check_host, check_origin
from stretchmap.errors import StretchmapError
from stretchmap.store.tables import DEFAULT_TENANT


class Gate:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = await _turned_away(Request(scope)) or self._app
        await answer(scope, receive, send)


async def _turned_away(request: Request) -> Response | None:
    service: Context = request.app.state.context
    try:
        tenant = request.state.tenant = _caller(request, service)
    except StretchmapError as error:
        return refusal(error)
    if tenant is None:
        # Elsewhere a route that asks for the tenant is refused by that, and a page offers to sign in.
        return refusal(unauthorized(request)) if request.scope["path"].split("/")[1:2] == ["v1"] else None
    logs.add(tenant=tenant)
    if service.keyring and (delay := await service.rates.delay(tenant)):
        detail = (
            f"This key is past its limit of {service.settings.max_requests_per_minute:,} requests a minute. Wait as "
            "Retry-After says, poll with `Prefer: wait=N`, or raise STRETCHMAP_MAX_REQUESTS_PER_MINUTE."
        )
        return refusal(StretchmapError("limit_exceeded", detail, status=429), {"Retry-After": str(delay)})
    return None


def _caller(request: Request, service: Context) -> str | None:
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
    return service.keyring.tenant_of_session(request.cookies.get(SESSION_COOKIE, ""), time.time())
