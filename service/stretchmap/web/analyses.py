"""The pages that start, list, show and compare analyses."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated

from anyio import from_thread
from fastapi import APIRouter, Query, Request, Response

from stretchmap.api.bodies import parsing
from stretchmap.api.context import Context, Cursor, Id, Service, Tenant, checked_id
from stretchmap.api.routes.comparisons import compare, report_of
from stretchmap.schemas.resources import Analysis
from stretchmap.store import analyses, titles
from stretchmap.store.long_analyses import AbridgedAnalysis, whole_json
from stretchmap.web import form
from stretchmap.web.pages import PageRoute, page
from stretchmap_core.report.request_text import RequestText
from stretchmap_core.spec.catalog import points_of
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.titles import models_title, points_title

router = APIRouter(route_class=PageRoute, include_in_schema=False)
_PAGE, _EARLIER_UPLOADS = 20, 50


@dataclass(frozen=True)
class Entry:
    """An analysis, with its uploads called by their files' names."""

    analysis: Analysis

    @property
    def model(self) -> str:
        return models_title(self.analysis.request, self.analysis.file_names or {})

    @property
    def points(self) -> str:
        return points_title(self.analysis.request, self.analysis.file_names or {})


@dataclass(frozen=True)
class _Listed:
    """One page of a list, and what leads to the others."""

    entries: list[Entry]
    search: str
    cursor: int | None
    next_cursor: str | None


Search = Annotated[str, Query(alias="q", max_length=200, pattern=r"^[^\x00]*$")]


@router.get("/")
def home(
    request: Request,
    service: Service,
    tenant: Tenant,
    cursor: Cursor,
    search: Search = "",
    like: str | None = None,
    against: str | None = None,
) -> Response:
    """`like` fills the form from an analysis. With `against`, a model, it is filled to compare the two models."""
    listed = analyses.listing(service.store, tenant, None, cursor, _PAGE, text=search.strip())
    earlier = analyses.get(service.store, tenant, checked_id(like)) if like else None
    return page(
        request,
        "home.html",
        listed=_Listed([Entry(each) for each in listed.items], search, cursor, listed.next_cursor),
        uploads={kind: titles.newest(service.store, tenant, kind, _EARLIER_UPLOADS) for kind in ("model", "dataset")},
        form=form,
        earlier=_without_defaults(service, tenant, earlier) if earlier else "",
        earlier_kind=earlier.request.kind if earlier else "",
        against=checked_id(against) if against else "",
    )


@router.get("/analyses/{id}")
def show(request: Request, key: Id, service: Service, tenant: Tenant) -> Response:
    analysis = analyses.get(service.store, tenant, key)
    report = report_of(service, tenant, analysis, attrgetter("url")) if analysis.result else None
    text = report.request_text if report else RequestText.of(analysis.request)
    return page(request, "analysis.html", entry=Entry(analysis), shown=report, request_text=text)


@router.get("/analyses/{id}/baselines")
def baselines(
    request: Request, key: Id, service: Service, tenant: Tenant, cursor: Cursor, search: Search = ""
) -> Response:
    """The analyses that this one can be compared with."""
    analysis = analyses.get(service.store, tenant, key)
    alike = analyses.listing(service.store, tenant, "succeeded", cursor, _PAGE, analysis.request.kind, search.strip())
    listed = _Listed([Entry(each) for each in alike.items if each.id != key], search, cursor, alike.next_cursor)
    return page(request, "baselines.html", entry=Entry(analysis), listed=listed)


@router.get("/compare")
def side_by_side(
    request: Request, service: Service, tenant: Tenant, ids: Annotated[list[str] | None, Query(alias="id")] = None
) -> Response:
    if ids is None or len(ids) != 2:
        raise StretchmapError("invalid_request", "A comparison takes two analyses. Tick two in the list.")
    # The list is newest first, and the older one is the baseline.
    key, baseline = ids
    comparison = compare(service, tenant, baseline, key, attrgetter("url"))
    old, new = comparison.baseline.request, comparison.other.request
    models = [getattr(each, "model", None) for each in (old, new)]
    is_pair = len(set(models)) == 2 and points_of(new) is not None and points_of(old) == points_of(new)
    against = models[0] if is_pair else None
    return page(
        request, "comparison.html", comparison=comparison, key=key, baseline=baseline, against=against, form=form
    )


def _without_defaults(service: Context, tenant: str, analysis: Analysis) -> str:
    """The analysis's whole request as JSON, for the form to edit."""
    if not isinstance(analysis, AbridgedAnalysis):
        return analysis.request.model_dump_json(exclude_defaults=True)
    whole = whole_json(service.store, analysis, "request")
    return from_thread.run(service.json_bodies.parse_text, whole, tenant, parsing.without_defaults)
