"""What `frechet_mean` takes and gives."""

from typing import Annotated, Literal

from pydantic import Field

from stretchmap_core.spec.kind import Guard, Kind, Measure
from stretchmap_core.spec.latents import LatentsRequest, StayOnData
from stretchmap_core.spec.markers import Label, Meaning
from stretchmap_core.spec.results import MapResult


class FrechetMeanRequest(LatentsRequest):
    """The place with the least mean squared geodesic distance from the points."""

    kind: Literal["frechet_mean"] = "frechet_mean"
    """The kind of analysis."""
    stay_on_data: StayOnData = False


class FrechetMeanResult(MapResult):
    """The Fréchet mean of the points. `samples.npz` has each one's distance from it."""

    mean: list[float] = Field(examples=[[1.17, -0.14]])
    """Where it lies, as a value of `input`, flattened."""
    variance: Annotated[float, Meaning("the mean squared distance of the points from their mean")] = Field(
        examples=[0.116]
    )
    """The mean squared geodesic distance of the points from it."""
    converged: bool
    """Whether `residual` is at most 0.01, and a fresh search found no shorter paths to the points."""
    residual: float = Field(examples=[4e-4])
    """How far one more step would move the mean, as a share of the root of `variance`."""
    count: Annotated[int, Label("points")] = Field(examples=[600])
    """The points that it is the mean of."""
    latent_mean: list[float] = Field(examples=[[1.23, -0.21]])
    """Their ordinary average, for comparison."""
    latent_mean_distance: float | None = Field(examples=[0.05])
    """The geodesic distance between the two means; null if no path was found."""


def _measures(request: FrechetMeanRequest, result: FrechetMeanResult) -> list[Measure]:
    return [
        Measure("Variance", "variance", "the mean squared distance of the points from their mean"),
        Measure("From the average", "latent_mean_distance", "how far the latents' ordinary average lies from it"),
    ]


KIND = Kind(
    request=FrechetMeanRequest,
    result=FrechetMeanResult,
    question="Where is the middle of some latent points, as the decoder sees them?",
    help="Find the mean of latent points as the decoder sees them.",
    measures=_measures,
    guards=[Guard("variance", "ratio")],
    unit="steps",
    plots={
        "mean.png": (
            "The star is the place from which the points are least far along shortest paths, some of which are drawn. "
            "The cross is their ordinary average. In a flat space the two coincide."
        ),
    },
    overlays=["mean"],
)
