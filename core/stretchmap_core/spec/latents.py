"""What the requests that work among a set of latent points share. docs/latent.md explains them."""

from typing import Annotated

from pydantic import Field

from stretchmap_core.spec.markers import Label
from stretchmap_core.spec.points import PointsSpec
from stretchmap_core.spec.requests import MapRequest

# Answers repeat the request, and 0.1.0's schema of a geodesic refuses unknown fields. So these show only if used.
StayOnData = Annotated[
    bool,
    Label("keep paths on the data"),
    Field(
        exclude_if=lambda on: not on,
        description="Make paths avoid places where `points` are sparse. Their lengths are still those of the output.",
    ),
]
LeftOutLabels = Annotated[
    str | int | None,
    Field(
        examples=["label"],
        exclude_if=lambda name: name is None,
        description="The dataset's label column or array. It is left out of the features.",
    ),
]


class LatentsRequest(MapRequest):
    """A decoder, and the latent points of some data."""

    points: PointsSpec
    """The latent points. Those that feed the model run forward to `input` first."""
    labels: LeftOutLabels = None
