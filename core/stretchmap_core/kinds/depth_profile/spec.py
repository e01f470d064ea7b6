"""What `depth_profile` takes and gives."""

from typing import Annotated, Literal

from pydantic import Field

from stretchmap_core.spec.kind import VARIANT_CAPTION, VARIANT_COLUMNS, Kind, Table, variant_guards, variant_overlays
from stretchmap_core.spec.markers import Label, PairsBy
from stretchmap_core.spec.requests import SpectraRequest
from stretchmap_core.spec.results import MapResult, Stage


class DepthProfileRequest(SpectraRequest):
    """The geometry of the map from its input to each weight layer, taken after the layer's activation."""

    kind: Literal["depth_profile"] = "depth_profile"
    """The kind of analysis."""


class Layer(Stage):
    """The map from the input to one weight layer, after its activation."""

    tensor: Annotated[str | None, PairsBy()] = Field(examples=["act1"])
    """A name to give as `output`; null when the tensor lies inside one of the file's operators."""
    depth: int = Field(examples=[1])
    """The weight layers on the longest path to it, which is the horizon of its λ."""
    output_dim: Annotated[int, Label("output size")] = Field(examples=[64])
    """Its size."""


class DepthProfileResult(MapResult):
    """How the geometry builds up through a map."""

    layers: list[Layer]
    """By depth. The last is the map itself."""


KIND = Kind(
    request=DepthProfileRequest,
    result=DepthProfileResult,
    question="Which layers make the model sensitive to small changes of its input?",
    help="Audit the map up to each weight layer.",
    table=Table("layers", {"depth": "depth", "size": "output_dim", **VARIANT_COLUMNS, "tensor": "tensor"}),
    guards=variant_guards("layers"),
    subject=lambda result: {"the layers' depths": [layer["depth"] for layer in result["layers"]]},
    plots={
        "depth_profile.png": (f"Each dot is the model cut off after one layer. {VARIANT_CAPTION}"),
    },
    overlays=variant_overlays("layers"),
)
