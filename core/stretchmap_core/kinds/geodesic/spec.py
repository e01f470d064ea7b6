"""What `geodesic` takes and gives."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from stretchmap_core.spec.base import AnswerModel
from stretchmap_core.spec.kind import Guard, Kind, Table
from stretchmap_core.spec.latents import LeftOutLabels, StayOnData
from stretchmap_core.spec.markers import ByDifference, DependsOn, Label, Long, Meaning
from stretchmap_core.spec.paths import MOST_PATHS, PATH_LENGTH, Vectors
from stretchmap_core.spec.points import PointsSpec
from stretchmap_core.spec.requests import MapRequest
from stretchmap_core.spec.results import MapResult, Summary

_DEFAULT_PAIR_COUNT = 16
_LENGTH_RATIO = Meaning("how much longer the straight line is than the shortest path")


def _paired(pairs: list[Any]) -> list[Any]:
    if len(pairs[0]) != 2 or not isinstance(pairs[0][0], list):
        raise ValueError("each pair must be [start, end], as in [[[0.0, 1.0], [0.5, -1.0]]]")
    return pairs


class GeodesicRequest(MapRequest):
    """The straight line, the great-circle line and the shortest path between pairs of points of the map's input."""

    kind: Literal["geodesic"] = "geodesic"
    """The kind of analysis."""
    pairs: Annotated[Annotated[Vectors, AfterValidator(_paired)] | None, Long([[[0], [0]]])] = Field(
        None, examples=[[[[-1.0, 0.5], [1.0, 0.5]]]]
    )
    """`[start, end]` for each path: values of `input` itself, flat or nested. `preprocess` does not touch them."""
    points: PointsSpec | None = None
    """Reference points. Paths are measured against them, and start a second time along their neighbour graph."""
    pair_count: Annotated[int | None, DependsOn("seed"), Label("pairs to draw")] = Field(
        None, ge=1, le=MOST_PATHS, examples=[32]
    )
    """Instead of `pairs`: how many pairs to draw from `points`, by `seed`. Default: 16."""
    samples: int = Field(51, ge=3, le=1001)
    """How many equally timed points of each path are given, and go into its `speed_cv` and `off_manifold`."""
    stay_on_data: StayOnData = False
    labels: LeftOutLabels = None

    @model_validator(mode="after")
    def _one_source_of_pairs(self) -> Self:
        if self.pairs is not None and self.pair_count is not None:
            raise ValueError("give `pairs` or `pair_count`, not both")
        if self.pairs is None and self.points is None:
            raise ValueError("give `pairs`, or `points` to draw `pair_count` pairs from")
        if self.points is None and (self.stay_on_data or self.labels is not None):
            raise ValueError(
                "`stay_on_data` and `labels` are about `points`, and there are none: give the data's latents"
            )
        if self.preprocess is not None and self.points is None:
            raise ValueError("`preprocess` prepares `points`, and there are none: `pairs` are values of `input` itself")
        if self.pairs is None and self.pair_count is None:
            self.pair_count = _DEFAULT_PAIR_COUNT
        return self


class OffManifold(AnswerModel):
    """The Euclidean distance, in the map's input space, from a path's points to the nearest reference point."""

    mean: float = Field(examples=[0.31])
    """Its mean over the path's `points`."""
    max: float = Field(examples=[0.74])
    """Its largest value."""


class Path(AnswerModel):
    """One way from a pair's start to its end."""

    length: Annotated[float, PATH_LENGTH] = Field(examples=[2.82])
    """The length of the path's image, in the chosen metric."""
    speed_cv: float | None = Field(examples=[0.43])
    """std / mean of the distances between the images of successive `points`; null when the image does not move."""
    points: Annotated[list[list[float]], Long()] = Field(examples=[[[-1.0, 0.5], [0.0, 0.5], [1.0, 0.5]]])
    """`samples` equally timed points, flattened, ends included."""
    off_manifold: OffManifold | None = None
    """How far the path strays from the reference points; null without them."""


class GeodesicPath(Path):
    """The shortest path that was found. Without `stay_on_data`, it is never longer than the straight line."""

    converged: bool
    """Whether `residual` and `grid_error` are both at most 0.01. If not, `length` is only an upper bound."""
    iterations: int = Field(examples=[12])
    """Gauss-Newton steps, over all grids."""
    residual: float | None = Field(examples=[2.1e-4])
    """The relative change of velocity that one more undamped step would make; null where the Jacobian is not finite."""
    grid_error: float = Field(examples=[8e-4])
    """The share of `length` that the chords of the optimised grid miss."""
    log_map: list[float] | None = Field(examples=[[1.7, -0.9]])
    """The velocity at the start, for `exp_map`; null with `stay_on_data`, at a singular metric, or if not converged."""
    outside_data: float | None = Field(None, examples=[0.12])
    """The share of `length` that runs outside the reference points; null without them."""


class PairPaths(AnswerModel):
    """The paths between one pair of points. A path is null if the map is not finite all along it."""

    rows: tuple[int, int] | None = Field(None, examples=[[17, 402]])
    """For a pair that was drawn from `points`: the positions of its ends among them."""
    latent_distance: float = Field(examples=[2.0])
    """The Euclidean distance between the ends, in the map's input space."""
    geodesic: GeodesicPath | None
    """The shortest path under the pullback metric, at constant speed."""
    linear: Path | None
    """The straight line (LERP)."""
    spherical: Path | None
    """The great-circle line (SLERP), with the norm interpolated linearly; null for opposite or zero vectors."""
    length_ratio: Annotated[float | None, _LENGTH_RATIO] = Field(examples=[1.18])
    """linear.length / geodesic.length: 1 where the line is a shortest path, and less only with `stay_on_data`."""


class PathSummary(AnswerModel):
    """The paths of all pairs in a few numbers that a policy can gate on."""

    pairs: int = Field(examples=[32])
    """How many pairs there are."""
    converged_fraction: Annotated[
        float, ByDifference(), Meaning("the share of the paths for which the search for the shortest settled")
    ] = Field(examples=[1.0])
    """The share of them whose geodesic converged."""
    length_ratio: Annotated[Summary | None, _LENGTH_RATIO]
    """linear.length / geodesic.length."""
    spherical_length_ratio: Summary | None
    """spherical.length / geodesic.length."""
    linear_speed_cv: Annotated[Summary | None, Meaning("how unevenly the output moves along a straight line")]
    """The speed CV of the straight lines."""
    spherical_speed_cv: Summary | None
    """The speed CV of the great-circle lines."""
    rank_correlation: Annotated[float | None, ByDifference()] = Field(examples=[0.93])
    """Spearman's correlation of latent with geodesic distance; null for under 3 pairs, or if either is constant."""


class GeodesicResult(MapResult):
    """Whether straight lines in the map's input space can be trusted, and what the shortest paths are."""

    summary: PathSummary
    """Over all pairs."""
    paths: list[PairPaths]
    """One entry for each pair, in order."""


KIND = Kind(
    request=GeodesicRequest,
    result=GeodesicResult,
    question="Are straight lines in a decoder's latent space the shortest way between two outputs?",
    help="Compare straight lines with shortest paths.",
    table=Table(
        "paths",
        {
            "shortest": "geodesic.length",
            "straight": "linear.length",
            "great circle": "spherical.length",
            "straight / shortest": "length_ratio",
            "straight speed CV": "linear.speed_cv",
            "converged": "geodesic.converged",
        },
    ),
    guards=[
        Guard(r"summary\.converged_fraction", "ratio", upper=False),
        Guard(r"summary\.length_ratio\.mean", "ratio", lower=False),
        Guard(r"summary\.linear_speed_cv\.mean", "near_zero", lower=False),
    ],
    unit="paths",
    plots={
        "paths.png": (
            "The shortest path (orange) beside the straight line, from the white dot to the orange one. Equal times "
            "lie between the dots, so the shortest path's dots crowd where the output changes fast. The arrow is its "
            "first velocity. In darker places the metric G makes distances longer."
        ),
        "outputs.png": (
            "One pair's paths after the model has decoded them, seen along the two directions in which the shortest "
            "one spreads most. This is the space in which it is shortest, and its dots are evenly spaced. The thin "
            "lines are a regular grid of the input, decoded too."
        ),
        "speeds.png": (
            "How fast the output moves along the pair with the longest detour. A flat line is an even interpolation, "
            "and a peak is a sudden jump. The mean height is the path's length."
        ),
        "from_data.png": (
            "How far each path is from the nearest reference point as it goes. Above the shaded band it runs where the "
            "decoder has seen no data."
        ),
        "strips.png": (
            "The outputs at equal steps along each path, from left to right. Along the shortest path, they change by "
            "the same amount at every step."
        ),
    },
    overlays=["summary.length_ratio.mean", "paths.*.geodesic.length"],
)
