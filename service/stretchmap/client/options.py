"""The keyword arguments of each kind of analysis. They are the request's fields, and None means the default."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from numpy.typing import ArrayLike

from stretchmap.schemas.resources import Progress
from stretchmap_core.kinds.geometry.spec import MatrixName
from stretchmap_core.spec.metric import Metric
from stretchmap_core.spec.points import PointsSpec
from stretchmap_core.spec.requests import Device, Preprocess

OnProgress = Callable[[Progress], object]


class RunOptions(TypedDict, total=False):
    """What goes with any kind."""

    seed: int | None
    depth: int | None
    device: Device | None
    webhook: str | None
    # These four are the client's own.
    timeout: float | None
    on_progress: OnProgress | None
    on_upload: OnProgress | None
    example: Any


class MapOptions(RunOptions, total=False):
    """What chooses a map out of a model."""

    input: str | None
    output: str | None
    input_shape: Sequence[int] | None
    pool: Literal["mean", "first", "last", "none"] | None
    normalize: bool | None
    metric: Metric | Mapping[str, Any] | None
    precision: Literal["float32", "float64"] | None


class PointOptions(MapOptions, total=False):
    """What chooses and prepares the points."""

    points: PointsSpec | Mapping[str, Any] | None
    array: str | None
    columns: Sequence[str | int] | None
    limit: int | None
    at: Literal["model_input", "map_input"] | None
    preprocess: Preprocess | Mapping[str, Any] | None


class DepthProfileOptions(PointOptions, total=False):
    """The options of `Client.depth_profile` and `Client.training_profile`."""

    labels: str | int | None
    bulk: Literal["rms", "mean", "median"] | None
    method: Literal["auto", "exact", "top_k"] | None
    top_k: int | None
    probes: int | None
    tolerance: float | None


class AuditOptions(DepthProfileOptions, total=False):
    """The options of `Client.audit`."""

    groups: str | int | None
    steps: int | None
    null_draws: int | None
    ridge_quantile: float | None
    matrices: Sequence[MatrixName] | None
    curvature: bool | None


class GainSweepOptions(DepthProfileOptions, total=False):
    """The options of `Client.gain_sweep`."""

    gains: ArrayLike | None


class DiffOptions(PointOptions, total=False):
    """The options of `Client.diff`."""

    baseline_input: str | None
    baseline_output: str | None
    labels: str | int | None
    groups: str | int | None
    method: Literal["auto", "exact", "top_k"] | None
    probes: int | None
    tolerance: float | None
    skip_jacobians: bool | None


class RobustnessOptions(PointOptions, total=False):
    """The options of `Client.robustness`."""

    norm: Literal["l2", "linf"] | None
    bounds: Sequence[float] | None
    units: Literal["map_input", "scaled_data"] | None
    labels: str | int | None
    radii: ArrayLike | None
    effort: int | None
    groups: str | int | None


class FlattenOptions(PointOptions, total=False):
    """The options of `Client.flatten`."""

    labels: str | int | None
    iterations: int | None


class FrechetMeanOptions(PointOptions, total=False):
    """The options of `Client.frechet_mean`."""

    labels: str | int | None
    stay_on_data: bool | None


class DistancesOptions(FrechetMeanOptions, total=False):
    """The options of `Client.distances`."""

    method: Literal["auto", "exact", "graph"] | None
    neighbours: int | None


class GeodesicOptions(FrechetMeanOptions, total=False):
    """The options of `Client.geodesic`."""

    pairs: ArrayLike | None
    pair_count: int | None
    samples: int | None


class ExpMapOptions(MapOptions, total=False):
    """The options of `Client.exp_map`."""

    transport: ArrayLike | None
    samples: int | None


class LinearNetworkGeodesicOptions(RunOptions, total=False):
    """The options of `Client.linear_network_geodesic`."""

    via: Sequence[Any] | None
    samples: int | None
