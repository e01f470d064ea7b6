"""The sections that the results of several kinds share. docs/definitions.md defines each number."""

from typing import Annotated, Literal

from pydantic import Field

from stretchmap_core.spec.base import AnswerModel
from stretchmap_core.spec.errors import Notice
from stretchmap_core.spec.markers import ByDifference, DependsOn, Label, Meaning
from stretchmap_core.spec.metric import Metric
from stretchmap_core.spec.requests import Pool, Preprocess


class Summary(AnswerModel):
    """One quantity over the points that have it. A statistic too large for float64 is null."""

    count: int = Field(examples=[1000])
    """The points that have the value."""
    mean: float | None = Field(examples=[1.53])
    """Their mean."""
    stderr: float | None = Field(examples=[0.017])
    """The standard error of the mean; null for a single point, or for two equal values."""
    std: float | None = Field(examples=[0.54])
    """The standard deviation, with ddof 0."""
    min: float | None = Field(examples=[0.41])
    """The smallest value."""
    p05: float | None = Field(examples=[0.72])
    """The 5th percentile, interpolated linearly."""
    p50: float | None = Field(examples=[1.49])
    """The median."""
    p95: float | None = Field(examples=[2.5])
    """The 95th percentile."""
    max: float | None = Field(examples=[3.08])
    """The largest value."""
    heavy_tail: bool = Field(False, examples=[False])
    """Whether a few points dominate `mean`, so that it and `stderr` mislead. Read `p50` then."""

    @property
    def typical(self) -> float | None:
        """The value to lead with: the mean, or the median if a few points dominate the mean."""
        return self.p50 if self.heavy_tail else self.mean


class Means(AnswerModel):
    """A section that has means or variances outside a summary."""

    heavy_tails: dict[str, float | None] = Field(default_factory=dict, examples=[{}])
    """Its numbers that a few points dominate. Each has what its definition gives with medians in place of means."""


class MapInfo(AnswerModel):
    """The map that was analysed, with every model-dependent default resolved."""

    input: str = Field(examples=["x"])
    """The tensor at which the map starts."""
    output: str = Field(examples=["logits"])
    """The tensor at which it ends."""
    input_dim: Annotated[int, Label("input size")] = Field(examples=[64])
    """d, the size of one flattened input; the largest, where points differ in length."""
    output_dim: Annotated[int, Label("output size")] = Field(examples=[10])
    """m, the size of one flattened output; likewise."""
    pool: Pool | None = Field(None, examples=["mean"])
    """How the output's token axis was reduced; null if it was not."""
    normalize: bool = Field(False, examples=[True])
    """Whether the output was then divided by its Euclidean norm."""
    depth: int = Field(examples=[3])
    """L: the weight layers on the longest path, or `steps`, unless the request's `depth` overrides it."""
    steps: int | None = Field(None, examples=[None])
    """How many times the map was iterated."""
    method: str = Field(examples=["exact"])
    """How the spectra were computed."""
    precision: str = Field(examples=["float32"])
    """The arithmetic of the Jacobians."""
    device: str = Field(examples=["cpu"])
    """Where they were computed."""
    metric: Metric = Field(default_factory=Metric)
    """The metric on the output space."""
    preprocess: Preprocess | None = None
    """How the points were prepared."""


class SampleCounts(AnswerModel):
    """What became of the points."""

    requested: int = Field(examples=[1000])
    """Points asked for."""
    analysed: int = Field(examples=[998])
    """Points with a finite output and Jacobian, those with a zero Jacobian included."""
    non_finite: Annotated[
        int, Label("not finite"), Meaning("the number of points where the output or its derivative is NaN or infinite")
    ] = Field(examples=[2])
    """Points left out because their output or Jacobian is not finite."""
    zero_jacobian: Annotated[
        int, Label("zero Jacobian"), Meaning("the number of points where no nudge moves the output")
    ] = Field(examples=[0])
    """Points with s_1 = 0. They have no exponent and no ratios."""
    kinks: Annotated[
        int | None, Meaning("the number of points that lie exactly on a kink, where the model has no derivative")
    ] = Field(default=None, examples=[0])
    """Analysed points exactly on a kink or a jump, where the map has no Jacobian. Null before engine version 3."""
    repaired: Annotated[
        int | None, Meaning("the number of points where a limit replaced a wrong automatic derivative")
    ] = Field(default=None, examples=[0])
    """Analysed points where autograd's Jacobian was wrong or not finite, and a limit replaced it. Null likewise."""


class Spectrum(Means):
    """The singular values s_1 >= ... >= s_r of the Jacobian."""

    sigma_max: Annotated[
        Summary | None,
        Label("largest stretch"),
        Meaning("the largest stretch: how much a nudge to the input grows in the most sensitive direction"),
    ]
    """s_1, the largest stretch."""
    sigma_min: Annotated[
        Summary | None,
        Label("smallest stretch"),
        Meaning("the smallest stretch: how much a nudge to the input grows in the least sensitive direction"),
    ]
    """s_r, the smallest stretch. Values under `noise_floor` are rounding error. `top_k` does not find it."""
    condition_number: Annotated[Summary | None, Meaning("the largest stretch over the smallest")]
    """s_1 / s_r, where s_r is above the noise floor. `top_k` does not find it."""
    stable_rank: Annotated[
        Summary | None, Meaning("how many directions move the output about as much as the most sensitive one")
    ]
    """Σ s_i² / s_1². With `top_k` it needs `probes`."""
    effective_rank: Annotated[Summary | None, Meaning("how many directions really move the output")]
    """exp(entropy of s_i / Σ s). `top_k` does not find it."""
    anisotropy: Annotated[Summary | None, Meaning("the largest stretch over the typical other one, where 1 is even")]
    """s_1 / bulk(s_2..s_r), where r > 1 and the bulk is above the noise floor. Its mean is Γ.

    With `top_k` it needs `probes`, and the bulk `rms`.
    """
    mean_singular_values: list[float | None] = Field(examples=[[1.53, 0.81, 0.32]])
    """The mean of each s_i; with `top_k`, of those found."""
    noise_floor: float | None = Field(examples=[2.2e-6])
    """Singular values under this cannot be told from zero: the largest per-point floor."""


class Ftle(Means):
    """The finite-time Lyapunov exponent λ = ln(s_1) / T, and how much it varies. T is `steps`, or else the depth L."""

    exponent: Annotated[
        Summary | None,
        ByDifference(),
        Meaning("the log of the growth of a nudge per layer or step: above 0 amplifies, below damps"),
    ]
    """λ. Positive where the map expands, negative where it contracts."""
    g_lambda: Annotated[float | None, Label("G_λ"), Meaning("how much the growth per layer varies between points")] = (
        Field(examples=[0.0167])
    )
    """G_λ = Var[λ]."""
    g_lambda_stderr: float | None = Field(examples=[0.0015])
    """Its standard error."""
    g_j: Annotated[float | None, Label("G_J"), Meaning("how much the largest stretch varies between points")] = Field(
        examples=[0.289]
    )
    """G_J = Var[exp(L λ)]; null on overflow."""
    g_j_stderr: float | None = Field(examples=[0.021])
    """Its standard error."""
    log_g_j: Annotated[float | None, ByDifference(), Label("log G_J")] = Field(examples=[-1.24])
    """ln G_J, finite even when G_J overflows; null when G_J is 0."""
    log_stretch_variance: Annotated[
        float | None, Meaning("how much the log of the largest stretch varies between points")
    ] = Field(examples=[0.15])
    """Var[T λ]. Unlike G_λ, it can rank networks of different depth."""
    log_stretch_variance_stderr: float | None = Field(examples=[0.013])
    """Its standard error."""
    lyapunov_spectrum: Annotated[
        list[float | None] | None, ByDifference(), Meaning("the log of the growth per step, in one direction")
    ] = Field(None, examples=[[0.419, -1.623]])
    """With `steps`: every exponent by QR, descending, as means over the points. Null where a direction collapses."""
    lyapunov_spectrum_stderr: list[float | None] | None = Field(None, examples=[[0.001, 0.001]])
    """Their standard errors."""


class Flatness(Means):
    """How far the pullback metric G = JᵀJ is from a multiple of the identity."""

    alpha: Annotated[float | None, Label("α*"), Meaning("the mean squared stretch of a random nudge")] = Field(
        examples=[0.62]
    )
    """α* = E[tr G] / d."""
    alpha_stderr: float | None = Field(examples=[0.02])
    """Its standard error."""
    loss: Annotated[float | None, Meaning("how far the map is from keeping all distances, up to one common scale")] = (
        Field(examples=[9.11])
    )
    """The flattening loss E ‖G - α* I‖²_F."""
    loss_stderr: float | None = Field(examples=[0.69])
    """Its standard error."""
    relative_loss: Annotated[
        float | None, Meaning("how far the map is from keeping all distances, whatever its scale")
    ] = Field(examples=[3.89])
    """loss / (d α*²): free of scale, and 0 when flat."""
    relative_loss_stderr: float | None = Field(examples=[0.11])
    """Its standard error."""
    relative_loss_floor: float = Field(examples=[0.5])
    """The least relative loss that a map of these dimensions can have: d/m - 1 when m < d, else 0."""
    log_volume: Annotated[Summary | None, ByDifference(), Meaning("the log of how much a small volume grows")]
    """½ ln det G, where G is not singular. `top_k` does not find it."""
    metric_variance: Annotated[
        float | None, Meaning("how much the way that distances are distorted varies between points"), DependsOn("seed")
    ] = Field(examples=[0.8])
    """E Σ ln² eig(Ḡ⁻¹ G) on at most 256 points; null when G is singular, d > 256, or with `top_k`."""


class Estimation(AnswerModel):
    """How the `top_k` method fared."""

    not_converged: int = Field(examples=[0])
    """Points that missed the tolerance. They stay in the report, with values that may be too small."""
    iterations: Summary | None
    """Golub-Kahan steps at a point, each one product with J and one with Jᵀ."""
    relative_residual: Summary | None
    """The largest residual at a point, over s_1. A true singular value lies that close to each one found."""


class Check(AnswerModel):
    """One verification of this result. A check that fails, fails the analysis, so none is ever shown as failed."""

    status: Literal["passed", "skipped"]
    """`skipped` when the check could not run; `detail` says why."""
    error: float | None = Field(examples=[2.4e-7])
    """The largest relative error measured."""
    tolerance: float | None = Field(examples=[1e-3])
    """The error that was allowed there."""
    points: int = Field(examples=[6])
    """How many points were checked."""
    detail: str = Field(examples=["Outputs were compared with onnxruntime's."])
    """What was compared with what."""
    applies: bool = True
    """False when the request gives this check nothing to verify. A verdict does not count it as skipped."""


class Checks(AnswerModel):
    """What was verified about this result."""

    forward: Check
    """Our outputs against onnxruntime's or the original module's."""
    derivative: Check
    """The batched Jacobians against an independent derivative."""
    deterministic: Check
    """Two runs on the same points against each other."""


class FieldAxis(AnswerModel):
    """Equally spaced coordinates, both ends included."""

    name: str = Field(examples=["input 0"])
    """What the coordinate measures."""
    low: float = Field(examples=[-1.2])
    """The first coordinate."""
    high: float = Field(examples=[1.2])
    """The last."""
    resolution: int = Field(examples=[161])
    """How many there are."""


class Plane(AnswerModel):
    """Where a slice lies in the data."""

    through: Literal["pca"] | list[int] = Field(examples=[[0, 1, 2]])
    """As requested."""
    anchors: list[list[float]] | None = Field(examples=[[[0, 0], [4.1, 0], [1.9, 3.2]]])
    """The coordinates of the three rows; null for `pca`."""
    explained_variance: float = Field(examples=[0.29])
    """The share of the data's variance that lies along the plane."""


class BaseResult(AnswerModel):
    """What the result of every kind of analysis has."""

    findings: list[str] = Field(default_factory=list, examples=[["On average the map expands: ..."]])
    """The result in plain words, for people. The wording may change between releases."""
    warnings: list[Notice]
    """What to know before relying on the numbers."""


class MapResult(BaseResult):
    """What the result of every analysis of a map has."""

    map: MapInfo
    """What was analysed."""
    checks: Checks
    """What was verified."""


class Stage(AnswerModel):
    """The geometry of one of several maps. Its sections are null when no point has a finite, non-zero Jacobian."""

    samples: SampleCounts
    """What became of the points."""
    spectrum: Spectrum | None
    """How much the map stretches, and how unevenly."""
    ftle: Annotated[Ftle | None, Label("FTLE")]
    """The stretch per layer, and how it varies."""
    flatness: Flatness | None
    """How far the map is from preserving distances up to scale."""
    estimation: Estimation | None = None
    """Present when the method is `top_k`."""
