"""What `distances` takes and gives."""

from typing import Annotated, Literal

from pydantic import Field

from stretchmap_core.spec.base import AnswerModel
from stretchmap_core.spec.kind import Guard, Kind, Measure
from stretchmap_core.spec.latents import LatentsRequest, StayOnData
from stretchmap_core.spec.markers import ByDifference, Label, Meaning
from stretchmap_core.spec.results import MapResult

MOST_LISTED = 32


class DistancesRequest(LatentsRequest):
    """The length of the shortest path between every two points."""

    kind: Literal["distances"] = "distances"
    """The kind of analysis."""
    stay_on_data: StayOnData = False
    method: Literal["auto", "exact", "graph"] = "auto"
    """`exact` finds a path for every pair. `graph` estimates from a neighbour graph, as `auto` does past 32 points."""
    neighbours: int = Field(15, ge=1, le=100)
    """How many nearest neighbours of each point are listed and compared."""


class GraphError(AnswerModel):
    """The estimated distances against exact paths, on random pairs that were not used to correct them."""

    pairs: int = Field(examples=[64])
    """How many pairs were compared."""
    median: Annotated[float, Meaning("the typical relative error of a distance")] = Field(examples=[0.024])
    """The median of |estimate / exact - 1|."""
    p95: Annotated[float, Label("95th percentile")] = Field(examples=[0.09])
    """Its 95th percentile."""
    uncorrected_median: float = Field(examples=[0.31])
    """The same median for the graph's shortest routes as they are, which zigzag."""


class DistancesResult(MapResult):
    """Distances as the output measures them. `distances.npz` has the matrix and each point's neighbours."""

    count: Annotated[int, Label("points")] = Field(examples=[5000])
    """The points that have distances."""
    matrix: list[list[float | None]] | None = Field(examples=[[[0.0, 1.2], [1.2, 0.0]]])
    """The distance of every point from every other, for up to 32 points; null where no path was found."""
    rank_correlation: Annotated[
        float | None,
        ByDifference(),
        Meaning("how well latent distances put pairs of points in the right order, where 1 is perfect"),
    ] = Field(examples=[0.87])
    """Spearman's correlation of latent with geodesic distance, over up to 200,000 pairs; null if one is constant."""
    neighbour_overlap: Annotated[
        float,
        ByDifference(),
        Meaning("the share of a point's true nearest neighbours that are also its nearest in the latent space"),
    ] = Field(examples=[0.71])
    """The mean share of each point's `neighbours` nearest that latent and geodesic distance agree on."""
    neighbours: int = Field(examples=[15])
    """How many were compared: as requested, but at most half of the other points."""
    graph_error: GraphError | None = Field(examples=[None])
    """Null when every distance is that of an exact path."""


def _measures(request: DistancesRequest, result: DistancesResult) -> list[Measure]:
    error = [Measure("Error of the estimates", "graph_error.median", "the median, against exact paths")]
    return [
        Measure("Rank correlation", "rank_correlation", "of latent with geodesic distances; 1 is the same order"),
        Measure("Neighbour overlap", "neighbour_overlap", "the share of nearest neighbours that the two agree on"),
        *(error if result.graph_error else []),
    ]


KIND = Kind(
    request=DistancesRequest,
    result=DistancesResult,
    question="How far apart are latent points as the decoder sees them, and do plain distances agree?",
    help="Measure the distances between latent points as the decoder sees them.",
    measures=_measures,
    guards=[Guard("rank_correlation|neighbour_overlap", "share", upper=False)],
    unit="steps",
    plots={
        "distances.png": (
            "Each dot is a pair of points. If plain latent distances told the truth, all dots would lie on the orange "
            "line. The wider the cloud, the more they mislead."
        ),
        "neighbours.png": (
            "Each dot is a point. Where it is yellow, its nearest neighbours in the latent space are its true ones. "
            "Where it is dark, clustering on the latents would join the wrong points."
        ),
    },
    overlays=["rank_correlation|neighbour_overlap"],
)
