"""The shortest path between two deep linear networks. docs/training.md explains it."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from stretchmap_core.spec.base import AnswerModel, RequestModel, ResourceId
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.kind import Guard, Kind
from stretchmap_core.spec.markers import Flag, Long, MayDiffer, Meaning, NamesModel, StatisticsOnly
from stretchmap_core.spec.paths import PATH_LENGTH
from stretchmap_core.spec.requests import BaseRequest
from stretchmap_core.spec.results import BaseResult, Check

LARGEST_SIZE = 32
LARGEST_DEPTH = 100
LARGEST_WIDTH = 512
_MOST_VIA = 200


def _within_limit(rows: Any) -> Any:
    if isinstance(rows, list) and len(rows) > LARGEST_SIZE:
        raise StretchmapError(
            "limit_exceeded",
            f"A matrix has {len(rows):,} rows, and the limit is {LARGEST_SIZE} x {LARGEST_SIZE}. "
            "Project both ends onto a smaller subspace.",
        )
    return rows


def _square(rows: list[list[float]]) -> list[list[float]]:
    if any(len(row) != len(rows) for row in rows):
        raise ValueError(f"the matrix must be square: each row needs as many numbers as there are rows ({len(rows)})")
    return rows


class LinearModel(RequestModel):
    """An uploaded model that is a chain of dense layers with no activations, and has as many outputs as inputs."""

    model: ResourceId
    """The model's id."""


Matrix = Annotated[
    list[Annotated[list[Annotated[float, Field(strict=True)]], Field(fail_fast=True)]],
    Field(min_length=1, max_length=LARGEST_SIZE),
    BeforeValidator(_within_limit),
    AfterValidator(_square),
]
End = Annotated[
    Annotated[Matrix, Tag("matrix")] | Annotated[LinearModel, Tag("model")],
    Discriminator(lambda end: "model" if isinstance(end, dict | LinearModel) else "matrix"),
    NamesModel(or_values=True, in_order=True),
    Flag(help="A linear model's file, or a square matrix as JSON or in a .npy or .json file."),
]


class LinearNetworkGeodesicRequest(BaseRequest):
    """The shortest path between two end-to-end matrices, in the metric that a balanced linear network induces."""

    kind: Literal["linear_network_geodesic"] = "linear_network_geodesic"
    """The kind of analysis."""
    start: End = Field(examples=[[[4.0, 0.0], [0.0, 1.0]]])
    """Where the path starts: a square matrix X of y = X x, as a list of at most 32 rows, or `{"model": id}`."""
    end: End = Field(examples=[[[2.5, 1.5], [1.5, 2.5]]])
    """Where it ends, in the same way and of the same size."""
    # Answers repeat the request, and 0.1.0's schema of it refuses unknown fields. So they show this only if it is used.
    via: Annotated[
        list[End] | None,
        Long([[[1]]]),
        Flag(help="A checkpoint between the two, in the order of training. Give it once for each."),
    ] = Field(None, max_length=_MOST_VIA, examples=[[[[3.0, 0.5], [0.5, 2.0]]]], exclude_if=lambda ends: ends is None)
    """The checkpoints of a training run between the two, in order. It adds `trajectory`."""
    depth: Annotated[int | None, StatisticsOnly(), MayDiffer()] = Field(None, ge=1, le=LARGEST_DEPTH, examples=[3])
    """N, the number of layers. Default: that of the uploaded models; two matrices need it."""
    samples: int = Field(51, ge=2, le=201, examples=[51])
    """How many equally timed points of the path `factors.npz` holds, the ends included."""
    seed: Annotated[int, MayDiffer()] = Field(0, ge=0, lt=2**63, examples=[0])
    """Fixes the random paths from which the search also starts."""

    @model_validator(mode="after")
    def _has_depth(self) -> Self:
        if self.depth is None and not self.model_ids():
            raise ValueError("`depth`, the number of layers, is required when both ends are matrices")
        return self


class LinearModelInfo(AnswerModel):
    """What was read from an uploaded linear model."""

    depth: int = Field(examples=[3])
    """Its number of dense layers."""
    imbalance: float = Field(examples=[0.42])
    """The largest ‖W_(p+1)ᵀW_(p+1) - W_p W_pᵀ‖ over the larger norm of the two terms (Frobenius): 0 when balanced."""
    balanced: bool = Field(examples=[False])
    """Whether `imbalance` is at most 1e-5, which allows for float32 weights."""
    has_bias: bool = Field(examples=[False])
    """Whether a layer adds a bias that is not zero. Biases are no part of the path."""


class WeightLine(AnswerModel):
    """The straight line between the weights of two models of the same shape."""

    length: float = Field(examples=[1.9])
    """Its Euclidean length over all layers' weights."""
    max_imbalance: float = Field(examples=[0.31])
    """The largest imbalance at 101 points of it, the ends included."""
    stays_balanced: bool = Field(examples=[False])
    """Whether `max_imbalance` is at most 1e-5."""


class Trajectory(AnswerModel):
    """The way of a training run from `start` through `via` to `end`, beside the shortest."""

    length: Annotated[float | None, Meaning("how far the run went")] = Field(examples=[4.24])
    """The sum of the distances between neighbours; null if a step touches or crosses a singular matrix."""
    excess: Annotated[float | None, Meaning("how many times as far the run went as it had to")] = Field(examples=[1.34])
    """That over the shortest path's `length`: 1 for a run that follows it."""
    steps: list[float | None] = Field(examples=[[2.83, 1.41]])
    """Each of those distances, null where there is none."""
    measured_length: float = Field(examples=[4.24])
    """The sum of those that are not null."""
    weight_length: float | None = Field(examples=[4.24])
    """The Euclidean distance that the weights themselves travel, if all are models of one shape."""


class LinearNetworkChecks(AnswerModel):
    """What was verified about this path."""

    ends: Check
    """The path's first and last matrix against `start` and `end`."""
    length: Check
    """`length` against another quadrature, of the metric as defined, on differences of the path's matrices."""
    factor_length: Check
    """`length` against the distance that the layers' weights travel."""
    constant_speed: Check
    """The standard deviation of the speed over its mean."""
    factor_product: Check
    """The product of the factors against the path's matrices."""
    factor_balance: Check
    """The imbalance of the factors."""
    model_jacobian: Check
    """The product of the layers read from each uploaded model against that model's Jacobian."""
    model_forward: Check
    """The outputs of those layers against onnxruntime's or the original module's."""


class LinearNetworkGeodesicResult(BaseResult):
    """The shortest path found between two end-to-end matrices.

    With `via`, or with wide hidden layers, ends that no path joins are no error: what needs the path is then null.
    """

    length: Annotated[float | None, PATH_LENGTH] = Field(examples=[0.982462])
    """The path's length in the metric g(Z, Z) = tr(Zᵀ A⁻¹(Z))."""
    lower_bound: float = Field(examples=[0.972])
    """No path between these ends is shorter than this."""
    method: Literal["closed_form", "numerical"] | None = Field(examples=["numerical"])
    """How the path was found."""
    proven_shortest: bool = Field(examples=[False])
    """True for a closed form that meets `lower_bound`. Any other path is only the shortest found."""
    converged: bool = Field(examples=[True])
    """Whether the path is a geodesic: `residual` is at most 1e-4. If not, `length` is only an upper bound."""
    residual: float | None = Field(examples=[3.1e-7])
    """How far the path is from solving Hamilton's equations, relative to its momentum; 0 for a closed form."""
    iterations: int = Field(examples=[120])
    """The solver's steps, over all the paths that it started from."""
    closed_form_length: float | None = Field(examples=[None])
    """The length of the closed-form geodesic, where the ends have one. A rotating path can be shorter."""
    depth: int = Field(examples=[3])
    """N, the number of layers."""
    size: int = Field(examples=[2])
    """d: the matrices are d x d."""
    times: list[float] = Field(examples=[[0.0, 1.0]])
    """When the path passes each matrix of `path`: equally spaced from 0 to 1."""
    path: list[list[list[float]]] = Field(examples=[[[[4.0, 0.0], [0.0, 1.0]], [[2.5, 1.5], [1.5, 2.5]]]])
    """The end-to-end matrices: `samples` of them, or as many as 3,500 numbers hold. `factors.npz` has them all."""
    start_model: LinearModelInfo | None
    """Null when `start` is a matrix."""
    end_model: LinearModelInfo | None
    """Null when `end` is a matrix."""
    weight_line: WeightLine | None
    """Null unless both ends are models of the same shape."""
    trajectory: Trajectory | None = None
    """Present with `via`."""
    checks: LinearNetworkChecks
    """What was verified."""


KIND = Kind(
    request=LinearNetworkGeodesicRequest,
    result=LinearNetworkGeodesicResult,
    question="How little must the weights of a linear network move to turn one matrix into another?",
    help="Join two linear networks by the shortest path.",
    guards=[Guard("length", "ratio"), Guard(r"trajectory\.excess", "ratio", lower=False)],
    subject=lambda result: {"size": result["size"], "depth": result["depth"]},
    unit="steps",
    plots={
        "trajectory.png": (
            "Each orange dot is a checkpoint's end-to-end matrix, seen along the two directions in which they spread "
            "most. The blue line is the shortest path between the first and the last."
        ),
        "path.png": (
            "Each blue line is one singular value of the end-to-end matrix along the shortest path. The dashed lines "
            "are those of the straight line between the two matrices."
        ),
    },
    overlays=["lower_bound|length|trajectory.length"],
)
