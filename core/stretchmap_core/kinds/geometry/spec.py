"""What `geometry` takes and gives."""

from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, field_validator, model_validator

from stretchmap_core.kinds.geometry.captions import CAPTIONS
from stretchmap_core.kinds.geometry.guards import GUARDS, role_of
from stretchmap_core.kinds.geometry.measures import measures
from stretchmap_core.spec.base import AnswerModel
from stretchmap_core.spec.groups import Group, GroupsField
from stretchmap_core.spec.kind import VARIANT_COLUMNS, Kind, Table
from stretchmap_core.spec.markers import (
    AnyMethod,
    ByDifference,
    DependsOn,
    Flag,
    Label,
    ListsPoints,
    MayDiffer,
    Meaning,
    PairsBy,
    StatisticsOnly,
)
from stretchmap_core.spec.requests import SpectraRequest
from stretchmap_core.spec.results import (
    Estimation,
    FieldAxis,
    Flatness,
    Ftle,
    MapResult,
    Plane,
    SampleCounts,
    Spectrum,
    Summary,
)

MatrixName: TypeAlias = Literal["jacobians", "pullback_metrics", "singular_vectors"]


class GeometryRequest(SpectraRequest):
    """The Jacobian's spectrum, the finite-time Lyapunov exponent and the flatness of a map over a set of points."""

    kind: Literal["geometry"] = "geometry"
    """The kind of analysis."""
    labels: str | int | None = Field(None, examples=["label"])
    """The dataset's label column or array. It is left out of the features, and adds `alignment` to the result."""
    groups: GroupsField = None
    steps: int | None = Field(None, ge=1, le=10_000_000, examples=[2000])
    """Iterate the map so many times. It must have as many outputs as inputs."""
    null_draws: Annotated[int, StatisticsOnly(), MayDiffer(), Label("shuffled copies to compare with")] = Field(
        0, ge=0, le=1000, examples=[20]
    )
    """Repeat the analysis so many times with each layer's weights shuffled, and add `null_baseline`."""
    ridge_quantile: Annotated[
        float,
        StatisticsOnly(),
        MayDiffer(),
        Flag("Q", "On a grid or slice, ridges lie above this quantile of λ. Default: 0.8."),
    ] = Field(0.8, ge=0.5, lt=1)
    """On a field, ridges lie above this quantile of λ, and valleys below one minus it."""
    # Answers repeat the request, and 0.1.0's schema of it refuses unknown fields. So they show this only if it is used.
    matrices: Annotated[list[MatrixName] | None, MayDiffer()] = Field(
        None, max_length=3, examples=[["jacobians", "singular_vectors"]], exclude_if=lambda names: names is None
    )
    """What to keep of each point in the artifact `matrices.npz`, in float64. The service keeps at most 512 MiB."""
    curvature: Annotated[bool, StatisticsOnly(), MayDiffer()] = Field(False, exclude_if=lambda on: not on)
    """Add the scalar curvature of a decoder's latent space: the distortion that no change of coordinates removes."""

    @property
    def keeps_whole_matrices(self) -> bool:
        """Whether `matrices` asks for something that the method `top_k` never forms."""
        return any(name != "singular_vectors" for name in self.matrices or ())

    @field_validator("matrices")
    @classmethod
    def _in_order(cls, names: list[MatrixName] | None) -> list[MatrixName] | None:
        # So that requests for the same arrays get the same id.
        return sorted(set(names)) if names else None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.null_draws == 1:
            raise ValueError("one shuffle has no spread to compare with: set `null_draws` to 0, or to 2 or more")
        if self.steps is not None and self.curvature:
            raise ValueError("`curvature` is that of the map itself, not of its iteration: leave out `steps`")
        if self.steps is not None and self.method == "top_k":
            raise ValueError('`steps` multiplies whole Jacobians: set `method` to "auto" or "exact"')
        if self.keeps_whole_matrices and self.method == "top_k":
            raise ValueError(
                'top_k never forms a whole Jacobian: set `method` to "auto" or "exact", or `matrices` to '
                '["singular_vectors"]'
            )
        return self


class Crests(AnswerModel):
    """The ridges or the valleys of λ: its local extremes across the strongest direction of its Hessian."""

    cells: int = Field(examples=[412])
    """How many cells lie on one."""
    threshold: Annotated[float, ByDifference()] = Field(examples=[0.21])
    """The quantile of λ that they lie beyond."""
    mean_exponent: Annotated[float | None, ByDifference()] = Field(examples=[0.3])
    """The mean of λ on them."""


class FieldResult(AnswerModel):
    """λ over a grid or a slice. Arrays are indexed [second axis][first axis]; `field.npz` always has them all."""

    axes: list[FieldAxis]
    """First the one that varies fastest."""
    plane: Plane | None = None
    """For a slice."""
    ridges: Crests | None
    """Where the map stretches more than on either side; null unless there are two axes."""
    valleys: Crests | None
    """Where it stretches less."""
    ftle: Annotated[list[list[float | None]] | None, Label("FTLE")] = Field(None, examples=[[[0.1, 0.2], [0.3, 0.2]]])
    """λ in each cell, to six digits. This and the next three are given here for two axes of at most 32 points."""
    anisotropy: list[list[float | None]] | None = Field(None, examples=[[[2.1, 3.0], [2.4, 1.8]]])
    """The anisotropy in each cell."""
    flatness_loss: list[list[float | None]] | None = Field(None, examples=[[[0.5, 0.7], [1.1, 0.2]]])
    """The flattening loss in each cell."""
    direction: list[list[list[float | None]]] | None = Field(None, examples=[[[[0.6, 0.8]]]])
    """The unit input direction that is stretched most, along the two axes. On a slice it is shorter than 1."""


class NullComparison(AnswerModel):
    """One statistic of the network against the same of its shuffled copies."""

    observed: float = Field(examples=[14.2])
    """The network's own value."""
    draws: list[float | None] = Field(examples=[[2.4, 3.1, 2.2]])
    """The value for each shuffle; null where it has none."""
    median: float = Field(examples=[2.4])
    """Their median."""
    z: Annotated[float | None, ByDifference()] = Field(examples=[8.5])
    """How many standard deviations of a new draw's logarithm `observed` lies above their mean; null without spread."""
    p_value: float = Field(examples=[0.0004])
    """The two-sided chance of so large a `z` for one more shuffle, by Student's t."""
    position: Literal["above", "within", "below"]
    """`within`, unless `p_value` is under 0.02 and `observed` lies beyond 99% of the draws."""


class NullBaseline(AnswerModel):
    """The network against copies of itself in which each layer's weights are shuffled."""

    draws: int = Field(examples=[20])
    """How many copies."""
    verdict: Literal["structured", "indistinguishable", "flatter"] | None
    """`structured` if a statistic lies above the draws, else `flatter` if one lies below. Null if none compares."""
    anisotropy: NullComparison | None
    """Γ, the mean anisotropy."""
    log_stretch_variance: NullComparison | None
    """Var[T λ]."""
    evidence: str = Field(examples=["Γ is 14.2, above the shuffled copies (median 2.4, p = 0.0004)."])
    """The comparisons in words."""
    caveat: str = Field(examples=["The verdict says only whether the arrangement of the weights ..."])
    """What the verdict cannot tell."""


class ClassExponent(AnswerModel):
    """λ over the points of one class."""

    label: Annotated[str, PairsBy()] = Field(examples=["7"])
    """The class, as text."""
    exponent: Annotated[
        Summary | None,
        ByDifference(),
        Meaning("the log of the growth of a nudge per layer or step: above 0 amplifies, below damps"),
    ]
    """λ."""


class SensitivePoint(AnswerModel):
    """One of the points with the largest λ."""

    index: int = Field(examples=[412])
    """Its row in the dataset, from 0."""
    ftle: Annotated[float, Label("FTLE")] = Field(examples=[0.92])
    """λ."""
    label: str | None = Field(examples=["7"])
    """Its label, as text."""
    margin: float | None = Field(examples=[0.4])
    """The model's margin there."""
    misclassified: bool | None = Field(examples=[True])
    """Whether the model's class differs from the label."""


class Alignment(AnswerModel):
    """Whether the map stretches where the task is hard. On a field, all but the ridges describe the dataset's rows."""

    classes: list[ClassExponent]
    """λ by class, for at most the 100 most frequent."""
    accuracy: Annotated[
        float | None, ByDifference(), Meaning("the share of points that get their label's class"), AnyMethod()
    ] = Field(examples=[0.97])
    """The share of points whose largest model output is the one of their label."""
    radius: Annotated[
        Summary | None, Meaning("how large a change of the input alters the class, to first order"), AnyMethod()
    ] = None
    """For a classifier: the least, over the other classes, of the logits' gap over the L2 norm of its gradient."""
    margin_correlation: Annotated[float | None, ByDifference()] = Field(examples=[-0.62])
    """Spearman's correlation of λ with the margin: the largest logit minus the next, or a single logit's size."""
    error_auroc: Annotated[float | None, ByDifference()] = Field(examples=[0.84])
    """The chance that a misclassified point has a larger λ than a correct one. 0.5 is no signal."""
    ridge_boundary_share: Annotated[float | None, DependsOn("ridge_quantile")] = Field(None, examples=[0.93])
    """On a field: the share of ridge cells within `boundary_reach` cells of the decision boundary."""
    ridge_boundary_chance: Annotated[float | None, DependsOn("ridge_quantile")] = Field(None, examples=[0.12])
    """The share of all cells that are as near: what ridges placed at random would get."""
    boundary_reach: int | None = Field(None, examples=[4])
    """What counts as near, in cells along each axis: 2.5% of an axis, and at least one."""
    most_sensitive: Annotated[list[SensitivePoint], ListsPoints()]
    """The ten points with the largest λ, the largest first."""


class GeometryGroup(Group):
    """The geometry of one group. Its sections are null if none of its points has a finite, non-zero Jacobian."""

    samples: SampleCounts
    """What became of its points."""
    spectrum: Spectrum | None
    """How much the map stretches there."""
    ftle: Annotated[Ftle | None, Label("FTLE")]
    """The stretch per layer."""
    flatness: Flatness | None
    """How far the map is from preserving distances up to the group's own scale."""


class TokenDirection(AnswerModel):
    """On which tokens the most stretched direction lies, at one point."""

    index: int = Field(examples=[412])
    """Its row in the dataset, from 0."""
    stretch: float = Field(examples=[2.5])
    """s_1 there."""
    tokens: list[str] = Field(examples=[["not", "bad"]])
    """The unmasked tokens: their texts if the model has its tokenizer, else their ids or positions."""
    positions: list[int] = Field(examples=[[0, 1]])
    """Where each stands in the row, from 0."""
    shares: list[float] = Field(examples=[[0.8, 0.2]])
    """The share of the direction's squared length that lies on each."""


class Curvature(AnswerModel):
    """How the space that the metric G describes is curved, whatever its coordinates."""

    scalar: Annotated[
        Summary | None,
        ByDifference(),
        Meaning("how the latent space bends: above 0 like a sphere, below like a saddle"),
    ]
    """The scalar curvature of G, which is 2/R² on a sphere of radius R. It is null for a piecewise-linear map."""
    loss_share: Annotated[float | None, ByDifference(), DependsOn("seed")] = Field(examples=[0.14])
    """At most this share of the flattening loss is curvature: a short `flatten` removed the rest. Needs 20 points."""


class GeometryResult(MapResult):
    """The geometry of a map over a set of points."""

    samples: SampleCounts
    """What became of the points."""
    spectrum: Spectrum
    """How much the map stretches, and how unevenly."""
    ftle: Annotated[Ftle, Label("FTLE")]
    """The stretch per layer, and how it varies."""
    flatness: Flatness
    """How far the map is from preserving distances up to scale."""
    estimation: Estimation | None = None
    """Present when the method is `top_k`."""
    curvature: Curvature | None = None
    """Present with `curvature`."""
    token_directions: list[TokenDirection] | None = None
    """Present when the points are sequences of tokens: for the four most sensitive, the most sensitive first."""
    field: Annotated[FieldResult | None, DependsOn("ridge_quantile")] = None
    """Present when the points are a grid or a slice."""
    null_baseline: Annotated[NullBaseline | None, DependsOn("seed", "null_draws")] = None
    """Present with `null_draws`."""
    alignment: Alignment | None = None
    """Present with `labels`."""
    groups: list[GeometryGroup] | None = None
    """With `groups`: the same numbers for each of its values, in sorted order."""


KIND = Kind(
    request=GeometryRequest,
    result=GeometryResult,
    question="How much does the model amplify small changes of its input, and where?",
    command="audit",
    help="""Measure how a model stretches its inputs.

    Without DATA or other points, 1,000 normal points are used. Exits with 0 when the audit succeeded and every rule
    passed, with 1 when a rule failed, and with 2 when the audit could not be done.
    """,
    measures=measures,
    table=Table("groups", {"value": "value", "points": "samples.analysed", **VARIANT_COLUMNS}),
    guards=GUARDS,
    role=role_of,
    plots=CAPTIONS,
    overlays=["spectrum.mean_singular_values", "ftle.exponent.mean"],
)
