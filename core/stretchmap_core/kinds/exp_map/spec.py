"""What `exp_map` takes and gives."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from stretchmap_core.spec.base import AnswerModel
from stretchmap_core.spec.kind import Guard, Kind, Table
from stretchmap_core.spec.markers import Long
from stretchmap_core.spec.paths import PATH_LENGTH, Vectors
from stretchmap_core.spec.requests import MapRequest
from stretchmap_core.spec.results import MapResult


class ExpMapRequest(MapRequest):
    """Where geodesics with given starts and velocities are after one unit of time."""

    kind: Literal["exp_map"] = "exp_map"
    """The kind of analysis."""
    starts: Vectors = Field(examples=[[[1.5, 0.0]]])
    """Where each path starts: values of `input` itself, flat or nested."""
    velocities: Vectors = Field(examples=[[[0.6, 0.8]]])
    """One for each start, in the same coordinates. A geodesic's `log_map` leads to its end."""
    # Answers repeat the request, and 0.1.0's schema of it refuses unknown fields. So they show this only if it is used.
    transport: Vectors | None = Field(None, examples=[[[0.0, 1.0]]], exclude_if=lambda vectors: vectors is None)
    """One vector for each start, to be carried in parallel to the path's end."""
    samples: int = Field(51, ge=3, le=1001)
    """How many equally timed points of each path are given."""

    @model_validator(mode="after")
    def _one_velocity_each(self) -> Self:
        starts = np.reshape(self.starts, (len(self.starts), -1)).shape
        for name, one, vectors in (
            ("velocities", "velocity", self.velocities),
            ("transport", "vector", self.transport),
        ):
            if vectors and starts != (shape := np.reshape(vectors, (len(vectors), -1)).shape):
                raise ValueError(
                    f"each start needs one {one} of its size, but `starts` is {starts[0]} x {starts[1]} "
                    f"and `{name}` is {shape[0]} x {shape[1]}"
                )
        if self.preprocess is not None:
            raise ValueError("`preprocess` prepares data, and there is none: `starts` are values of `input` itself")
        return self


class ExpPath(AnswerModel):
    """The geodesic from one start. If it could not be followed to the end, `end`, `length` and `points` are null."""

    end: list[float] | None = Field(examples=[[2.1, 0.89]])
    """Where it is after one unit of time, flattened."""
    length: Annotated[float | None, PATH_LENGTH] = Field(examples=[1.0])
    """The length of its image, in the chosen metric."""
    points: Annotated[list[list[float]] | None, Long()] = Field(examples=[[[1.5, 0.0], [1.8, 0.41], [2.1, 0.89]]])
    """`samples` equally timed points, flattened, ends included."""
    converged: bool
    """Whether it was followed to the end with a residual of at most 0.01."""
    residual: float | None = Field(examples=[3e-7])
    """The estimated relative error: how far finer steps moved the end, or the speed drifted, whichever is more."""
    transported: list[float] | None = Field(None, examples=[[-0.21, 0.66]])
    """With `transport`: that vector at the end, after it was carried there without turning."""


class ExpMapResult(MapResult):
    """Geodesics from given starts and velocities."""

    paths: list[ExpPath]
    """One entry for each start, in order."""


KIND = Kind(
    request=ExpMapRequest,
    result=ExpMapResult,
    question="Where in a latent space do you end up if you set off in one direction and never turn?",
    help="Follow geodesics from given starts.",
    table=Table("paths", {"end": "end", "length": "length", "residual": "residual", "converged": "converged"}),
    guards=[Guard(r"paths\.\d+\.length", "ratio")],
    unit="paths",
    plots={
        "paths.png": (
            "Each orange path leaves its white dot with the given velocity, and goes straight on as the output sees "
            "it. The dashed line goes straight in the latent coordinates instead. Equal times lie between the dots. In "
            "darker places the metric G makes distances longer."
        ),
    },
    overlays=["paths.*.length"],
)
