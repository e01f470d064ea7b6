"""Turns resources and errors into responses."""

import logging
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import compile_path

from stretchmap.api.bodies.parsing import invalid_request
from stretchmap.web.pages import error_page
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.problem import Problem

PROBLEM_JSON = "application/problem+json"
_REFUSAL_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}, 503: {"Retry-After": "1"}}
_log = logging.getLogger(__name__)


def answer(resource: BaseModel | str, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Send a resource or its JSON. It is written once, in the caller's thread: FastAPI would validate it again."""
    text = resource if isinstance(resource, str) else resource.model_dump_json()
    return Response(text, status, headers, "application/json")


def problems(reasons: Mapping[int | str, str]) -> dict[int | str, dict[str, Any]]:
    """A route's errors, for the OpenAPI document."""
    content = {PROBLEM_JSON: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": reason, "content": content} for status, reason in reasons.items()}


def refusal(error: StretchmapError, headers: Mapping[str, str] | None = None) -> Response:
    headers = {**_REFUSAL_HEADERS.get(error.status, {}), **(headers or {})}
    return Response(Problem.of(error).model_dump_json(), error.status, headers, PROBLEM_JSON)


def refusal_or_page(request: Request, error: StretchmapError) -> Response:
    """A person who follows a link to what is gone, unfinished or locked gets a page. A program gets the problem."""
    accepted = request.headers.get("accept", "")
    # Java's own HTTP client also asks for HTML by default, and then for GIF, which no browser does.
    is_browser = "text/html" in accepted and "image/gif" not in accepted and "authorization" not in request.headers
    return error_page(request, error) if is_browser and error.status in (401, 404, 409) else refusal(error)


def install_handlers(app: FastAPI) -> None:
    @app.exception_handler(StretchmapError)
    async def refused(request: Request, error: StretchmapError) -> Response:
        return refusal_or_page(request, error)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        return refusal(invalid_request(error.errors()))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        if error.status_code == 404:
            detail = "There is no such route or page. Check the address: /docs lists the routes."
            return refusal_or_page(request, StretchmapError("not_found", detail))
        if error.status_code == 405:
            allowed = _methods(app, request.scope["path"]) or (error.headers or {}).get("Allow", "GET")
            detail = f"This route does not take {request.method}. Use {allowed}."
            return refusal(StretchmapError("method_not_allowed", detail), {"Allow": allowed})
        return refusal(StretchmapError("invalid_request", error.detail, status=error.status_code), error.headers)

    @app.exception_handler(ClientDisconnect)
    async def abandoned(_: Request, error: ClientDisconnect) -> Response:
        return refusal(StretchmapError("invalid_request", "The connection closed before the body ended.", status=400))

    @app.exception_handler(OSError)
    async def disk_failed(_: Request, error: OSError) -> Response:
        _log.error("A request failed on the disk", exc_info=error)
        return refusal(StretchmapError("unavailable", f"The service's disk failed ({error.strerror}). Try again."))


def _methods(app: FastAPI, path: str) -> str:
    # Starlette's own Allow header names only the first of the routes that share a path.
    routes = app.openapi()["paths"].items()
    return ", ".join(method.upper() for route, item in routes if compile_path(route)[0].match(path) for method in item)
