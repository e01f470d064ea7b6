"""What `flatten` takes and gives."""

from typing import Annotated, Literal

from pydantic import Field

from stretchmap_core.spec.kind import Guard, Kind, Measure
from stretchmap_core.spec.latents import LatentsRequest
from stretchmap_core.spec.markers import Label, Meaning
from stretchmap_core.spec.results import Flatness, MapResult


class FlattenRequest(LatentsRequest):
    """An invertible change of the latent coordinates that makes the decoder as flat as it can, near the points."""

    kind: Literal["flatten"] = "flatten"
    """The kind of analysis."""
    iterations: int = Field(1200, ge=10, le=50_000)
    """The steps of the fit. More take longer, and flatten a little more."""


class FlattenResult(MapResult):
    """The flatness in the old and the new coordinates. The artifacts hold the decoder and both coordinate maps."""

    before: Flatness
    """In the decoder's own coordinates, on points that the fit did not see."""
    after: Flatness
    """In the new coordinates, on the same points."""
    output_error: Annotated[float, Meaning("how far the new decoder's outputs are from the old one's")] = Field(
        examples=[2e-6]
    )
    """The largest difference of decoder(to_flat(z)) in onnxruntime from the model's output, over its largest value."""
    round_trip_error: float = Field(examples=[1e-6])
    """The largest difference of from_flat(to_flat(z)) in onnxruntime from z, over the largest value of z."""
    fitted: Annotated[int, Label("points fitted")] = Field(examples=[1347])
    """How many points the coordinates were fitted to."""
    held_out: Annotated[int, Label("points held out")] = Field(examples=[449])
    """How many others `before` and `after` describe. `held_out` in `samples.npz` marks them."""
    has_decoder: bool
    """Whether there is a `decoder.onnx`. If not, `output_error` is that of your own decoder after `from_flat.onnx`."""


def _measures(request: FlattenRequest, result: FlattenResult) -> list[Measure]:
    return [
        Measure("Relative loss before", "before.relative_loss", "0 when all distances are kept, up to one scale"),
        Measure("Relative loss after", "after.relative_loss", "the same in the new coordinates"),
        Measure("Output error", "output_error", "how far the new decoder's outputs are from the old one's"),
    ]


KIND = Kind(
    request=FlattenRequest,
    result=FlattenResult,
    question="Can a decoder get new latent coordinates in which straight lines are shortest paths?",
    help="Give a decoder coordinates in which straight lines are nearly shortest paths.",
    measures=_measures,
    guards=[Guard(r"(before|after)\.relative_loss", "near_zero", lower=False)],
    unit="steps",
    plots={
        "before.png": (
            "The latent space as it is. Each ellipse holds the steps that move the output equally far. If the metric G "
            "were flat, all would be equal circles on an even colour."
        ),
        "after.png": (
            "The same points in the new coordinates, with an equally wide range of colours. The rounder and the more "
            "alike the ellipses, the better straight lines can be trusted."
        ),
    },
    overlays=["before.relative_loss|after.relative_loss"],
)
