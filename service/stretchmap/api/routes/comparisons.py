"""Two analyses side by side."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import HTMLResponse

from stretchmap.api.answers import problems
from stretchmap.api.context import Context, Id, Service, Tenant, checked_id
from stretchmap.api.routes.artifacts import INERT_HEADERS
from stretchmap.judging.baselines import check_comparable, comparison_warnings
from stretchmap.judging.rules import check_succeeded
from stretchmap.schemas.resources import Analysis, Artifact
from stretchmap.store import analyses
from stretchmap.store.files.objects import DamagedBlob
from stretchmap_core.report.html import Comparison, Report, embedded, render_comparison
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.point_views import VIEWS_FILE, read_views

router = APIRouter(prefix="/v1/analyses/{id}", tags=["analyses"])
# Several times what any analysis draws. The process that draws them also runs uploaded programs.
_MOST_PLOTS, _LARGEST_PLOT = 24, 2 * 2**20


@router.get(
    "/comparison",
    summary="Compare two analyses",
    response_class=HTMLResponse,
    response_description="One self-contained page.",
    responses=problems(
        {
            404: "There is no such analysis or baseline.",
            409: "One of them has not succeeded.",
            422: "They are of different kinds.",
        }
    ),
)
def compare_analyses(
    key: Id,
    baseline: Annotated[str, Query(description="The id of the analysis to compare with.", examples=["41d7" * 16])],
    service: Service,
    tenant: Tenant,
) -> Response:
    """Findings, plots and numbers side by side, with the change of each number."""

    def inline(plot: Artifact) -> str:
        return embedded(b"".join(service.store.objects.stream(tenant, plot.sha256)))

    text = render_comparison(compare(service, tenant, baseline, key, inline))
    return HTMLResponse(text, headers=INERT_HEADERS)


def compare(service: Context, tenant: str, baseline: str, key: str, link: Callable[[Artifact], str]) -> Comparison:
    both = [analyses.get(service.store, tenant, checked_id(each)) for each in (baseline, key)]
    old, new = (each.model_dump(mode="json") for each in both)
    check_succeeded(old, "baseline")
    check_succeeded(new, "analysis")
    cautions = []
    try:
        check_comparable(new, old, ())
    except StretchmapError:
        # A gate refuses such a pair, but a person may well want to see two datasets side by side.
        if both[0].request.kind != both[1].request.kind:
            raise
        cautions.append("These two measured different things, so a change need not come from the model.")
    cautions += [notice.message for notice in comparison_warnings(new, old)]
    return Comparison(report_of(service, tenant, both[0], link), report_of(service, tenant, both[1], link), cautions)


def report_of(service: Context, tenant: str, analysis: Analysis, link: Callable[[Artifact], str]) -> Report:
    """What a page shows of an analysis that has succeeded. `link` gives a plot's URL."""
    assert analysis.result is not None
    plots = [each for each in analysis.artifacts if each.media_type == "image/png" and each.size <= _LARGEST_PLOT]
    views = (each for each in analysis.artifacts if each.name == VIEWS_FILE and each.size <= _LARGEST_PLOT)
    content = None
    # The rest of the report stands without it, and its download names the damage.
    with suppress(DamagedBlob):
        content = b"".join(piece for each in views for piece in service.store.objects.stream(tenant, each.sha256))
    return Report(
        analysis.request,
        analysis.result,
        {plot.name: link(plot) for plot in plots[:_MOST_PLOTS]},
        versions=f"Engine {analysis.engine_version}; report.html names the libraries",
        names=analysis.file_names or {},
        date=analysis.finished_at or analysis.created_at,
        views=read_views(content),
    )
