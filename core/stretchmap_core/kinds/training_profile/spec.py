"""What `training_profile` takes and gives."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field, field_validator

from stretchmap_core.spec.base import AnswerModel, ResourceId
from stretchmap_core.spec.kind import (
    VARIANT_CAPTION,
    Guard,
    Kind,
    Table,
    accuracy_guard,
    left_out_guards,
    variant_overlays,
)
from stretchmap_core.spec.markers import AnyMethod, ByDifference, DependsOn, Flag, Meaning, NamesModel
from stretchmap_core.spec.requests import SpectraChoice
from stretchmap_core.spec.results import MapResult, Stage

Regime: TypeAlias = Literal["lazy", "intermediate", "rich"]

LAZY_FROM, RICH_UP_TO = 0.95, 0.85
_MOST_CHECKPOINTS = 64


class TrainingProfileRequest(SpectraChoice):
    """The geometry of a network over its training, and whether it learned features or kept those that it began with."""

    kind: Literal["training_profile"] = "training_profile"
    """The kind of analysis."""
    checkpoints: Annotated[
        list[Annotated[ResourceId, NamesModel(in_order=True)]],
        Flag("MODEL", "The checkpoints in the order of training, the untrained one first."),
    ] = Field(max_length=_MOST_CHECKPOINTS)
    """The ids of 2 to 64 models of one architecture, in the order of training. The first is the untrained one."""

    @field_validator("checkpoints")
    @classmethod
    def _enough_to_compare(cls, checkpoints: list[str]) -> list[str]:
        if len(checkpoints) < 2:
            raise ValueError(
                "a training profile compares checkpoints with the first, so it needs at least two: the untrained "
                "network, then a trained one"
            )
        return checkpoints


class Checkpoint(Stage):
    """The map of one checkpoint, and how near the network still is to the first."""

    index: int = Field(examples=[2])
    """Its position in the request's `checkpoints`."""
    feature_alignment: Annotated[
        float | None,
        ByDifference(),
        Meaning("how much the last hidden layer still sees the points as the untrained network did, where 1 is fully"),
        AnyMethod(),
        DependsOn("seed"),
    ] = Field(examples=[0.62])
    """The linear CKA of `@hidden` with the first checkpoint's; null when it is the same at every point."""
    feature_alignment_stderr: float | None = Field(examples=[0.014])
    """Its standard error."""
    kernel_alignment: Annotated[
        float | None,
        ByDifference(),
        Meaning("how much a training step still acts as it did on the untrained network, where 1 is fully"),
        AnyMethod(),
        DependsOn("seed"),
    ] = Field(examples=[0.58])
    """The Frobenius cosine of its tangent kernel with the first checkpoint's; null when a kernel is zero."""
    kernel_alignment_stderr: float | None = Field(examples=[0.021])
    """Its standard error, from the choice of points and of any probes."""
    accuracy: Annotated[
        float | None, ByDifference(), Meaning("the share of points that are classified rightly"), AnyMethod()
    ] = Field(examples=[0.98])
    """The share of the points whose label the model predicts; null without `labels`, or for no classifier."""


class Compared(AnswerModel):
    """What the two alignments were measured on."""

    points: int = Field(examples=[256])
    """How many points: all of them, or a seeded 256."""
    features: str = Field(examples=["layers.4"])
    """The tensor that `@hidden` stands for."""
    outputs: list[str] = Field(examples=[["logits"]])
    """The model's outputs that the tangent kernel sums over."""
    weights: int = Field(examples=[4928])
    """How many stored weights its gradients are in."""
    probes: int = Field(examples=[0])
    """The random probes, shared by all checkpoints, that estimate the tangent kernel. 0 when it is exact."""
    probe_error: float | None = Field(examples=[None])
    """The largest standard error that the probes give a `kernel_alignment`; null without probes."""


class TrainingProfileResult(MapResult):
    """How the geometry, the features and the tangent kernel change over training."""

    regime: Annotated[Regime | None, AnyMethod()]
    """`lazy` when the last `feature_alignment` is at least 0.95, `rich` when it is at most 0.85. Null with it."""
    checkpoints: list[Checkpoint]
    """In the request's order."""
    compared: Compared
    """What the two alignments were measured on."""


KIND = Kind(
    request=TrainingProfileRequest,
    result=TrainingProfileResult,
    question="Did training change the network's features, or did they stay as they began?",
    help="Audit checkpoints, and tell whether training was rich or lazy.",
    table=Table(
        "checkpoints",
        {
            "feature alignment": "feature_alignment",
            "kernel alignment": "kernel_alignment",
            "accuracy": "accuracy",
            "exponent λ": "ftle.exponent.mean",
            "anisotropy Γ": "spectrum.anisotropy.mean",
        },
    ),
    # Only where training ends: two sound runs may get there at different paces, or with more checkpoints.
    guards=[
        *left_out_guards(r"checkpoints\.-1\."),
        accuracy_guard(r"checkpoints\.-1\.accuracy"),
        Guard(r"checkpoints\.-1\.spectrum\.sigma_max\.mean", "ratio", slack=2.5),
        Guard(r"checkpoints\.-1\.feature_alignment", "share", slack=4, why="A rise is lazier training, a fall richer."),
    ],
    unit="measurements",
    plots={
        "training.png": (
            "How alike each checkpoint is to the first, where 1 means unchanged. If the blue line of the features "
            "(CKA) stays above the upper dashed line, training was lazy. If it falls under the lower one, the network "
            "learned new features. The orange line says the same of how the outputs respond to the weights."
        ),
        "geometry.png": (f"Each dot is one checkpoint. {VARIANT_CAPTION}"),
    },
    overlays=["checkpoints.*.feature_alignment", *variant_overlays("checkpoints")],
)
