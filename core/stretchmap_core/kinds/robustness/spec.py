"""What `robustness` takes and gives."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from stretchmap_core.spec.base import AnswerModel
from stretchmap_core.spec.groups import Group, GroupsField
from stretchmap_core.spec.kind import ANY_GROUP, GROUPS_CAPTION, Guard, Kind, Measure, Table, accuracy_guard
from stretchmap_core.spec.markers import (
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
from stretchmap_core.spec.points import GridPoints, PointsSpec, SlicePoints
from stretchmap_core.spec.requests import MapRequest
from stretchmap_core.spec.results import Check, Checks, MapResult, SampleCounts, Summary

# The same for every model, so that a position in `robust_accuracy` means one radius in a baseline too.
RADII = [0.0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0]
NORM_NAMES = {"l2": "L2", "linf": "L∞"}


class RobustnessRequest(MapRequest):
    """How small a change of the input alters a classifier's decision at each point."""

    kind: Literal["robustness"] = "robustness"
    """The kind of analysis."""
    points: PointsSpec
    """The inputs to change."""
    norm: Literal["l2", "linf"] = "l2"
    """The size of a change: its Euclidean length, or its largest entry."""
    bounds: Annotated[tuple[float, float] | None, Flag("LOW,HIGH")] = Field(None, examples=[[0, 1]])
    """The range that every changed value must keep to. Default: that of pixels for image files, and otherwise none."""
    units: Literal["map_input", "scaled_data"] | None = None
    """Whether radii and bounds apply after the mean and std of `preprocess`, or before. Default: before for images."""
    labels: str | int | None = Field(None, examples=["label"])
    """The dataset's label column or array. It is left out of the features, and adds `robust_accuracy`."""
    radii: Annotated[list[NonNegativeFloat], StatisticsOnly(), MayDiffer(), Flag("R,...")] = Field(
        RADII, min_length=1, max_length=32
    )
    """The radii at which to give the robust accuracy, in this order."""
    effort: Annotated[int, Label("search effort")] = Field(1, ge=1, le=100)
    """Multiplies the steps and the starts of the search, and its time."""
    groups: GroupsField = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.bounds and self.bounds[0] >= self.bounds[1]:
            raise ValueError("`bounds` must be [low, high] with low < high")
        if self.metric.type != "euclidean":
            raise ValueError("a class does not depend on the output's `metric`: leave that out, and choose a `norm`")
        if self.labels is None and self.radii != RADII:
            raise ValueError("`radii` are those of the robust accuracy, which needs `labels`")
        if self.labels is not None and isinstance(self.points, GridPoints | SlicePoints):
            raise ValueError("the points of a grid or a slice have no `labels`: give the dataset's own rows")
        return self


class SearchCounts(SampleCounts):
    """What became of the points. Those with a zero Jacobian have no estimate, but are searched."""

    not_found: Annotated[int, Meaning("the number of points where no change of class was found")] = Field(examples=[0])
    """Analysed points where no change was found, or the model's own runtime confirmed none."""


class Radius(AnswerModel):
    """How large a change of the input alters the class that the model gives."""

    estimate: Annotated[Summary | None, Meaning("how large a change of the input alters the class, to first order")]
    """The least, over the other classes, of the logits' gap over the dual norm of its gradient. It ignores `bounds`."""
    found: Annotated[Summary | None, Meaning("the size of the smallest change found that alters the class")]
    """The size of the smallest change found, where one was. It is an upper bound, and never a guarantee."""


class RobustAccuracy(AnswerModel):
    """The accuracy under changes up to one size."""

    radius: Annotated[float, PairsBy()] = Field(examples=[0.03])
    """That size."""
    accuracy: Annotated[
        float, ByDifference(), Meaning("the share of points that stay right under the changes found up to a size")
    ] = Field(examples=[0.81])
    """The share of the labelled points that are right, with no change found of at most that size. An upper bound."""
    accuracy_stderr: float | None = Field(examples=[0.012])
    """Its standard error."""


class FragilePoint(AnswerModel):
    """One of the points with the smallest found radius."""

    index: int = Field(examples=[412])
    """Its position among the points, from 0."""
    id: str | None = Field(examples=["cats/0412.png"])
    """Its id or file name, if the dataset has them."""
    radius: float = Field(examples=[0.004])
    """The size of its change."""
    predicted: int = Field(examples=[7])
    """The model's class for it."""
    changed_to: int = Field(examples=[9])
    """The class after the change."""
    predicted_name: str | None = Field(examples=["tabby"])
    """The name of its class, if the model's config.json or the labels give names."""
    changed_to_name: str | None = Field(examples=["lynx"])
    """The name of the class after the change."""
    label: str | None = Field(examples=["7"])
    """Its label, as text."""


class Fragility(AnswerModel):
    """How far some points are from another class."""

    samples: SearchCounts
    """What became of the points."""
    radius: Radius
    """How large a change alters the class."""
    accuracy: Annotated[float | None, ByDifference(), Meaning("the share of points that get their label's class")] = (
        Field(None, examples=[0.97])
    )
    """With `labels`: the share of the labelled points that are right as they are."""
    accuracy_stderr: float | None = Field(None, examples=[0.005])
    """Its standard error."""
    robust_accuracy: Annotated[list[RobustAccuracy] | None, DependsOn("radii")] = None
    """With `labels`: the accuracy at each of `radii`. A misclassified point is wrong at all of them."""


class RobustnessGroup(Fragility, Group):
    """How far the points of one group are from another class."""


class RobustnessChecks(Checks):
    """What was verified about this result."""

    confirmed: Check
    """Each found change, run on its own in the format's own runtime."""


class RobustnessResult(Fragility, MapResult):
    """How small a change of the input alters a classifier's decisions."""

    checks: RobustnessChecks
    """What was verified."""
    norm: Literal["l2", "linf"]
    """How the size of a change is measured."""
    bounds: tuple[float, float] | None = Field(examples=[[0, 1]])
    """The range that the changed values keep to."""
    units: Literal["map_input", "scaled_data"]
    """Those of radii and bounds: the map's input, or the data before the `mean` and `std` of `preprocess`."""
    most_fragile: Annotated[list[FragilePoint], ListsPoints()]
    """The ten points with the smallest found radius, the smallest first. `perturbed.npz` has their changed inputs."""
    groups: list[RobustnessGroup] | None = None
    """Present with `groups`."""


def _measures(_: RobustnessRequest, result: RobustnessResult) -> Iterator[Measure]:
    nothing, norm = "no change of class was found", NORM_NAMES[result.norm]
    yield Measure("Median radius", "radius.found.p50", f"half the points change class within this ({norm})", nothing)
    yield Measure("5th percentile", "radius.found.p05", "one point in twenty does within this", nothing)
    yield Measure("Median estimate", "radius.estimate.p50", "the radius if the model were linear", "no logit moves")
    # Of a run of equal accuracies, one says all.
    levels = result.robust_accuracy or []
    for at, level in enumerate(levels):
        if at == 0 or level.accuracy != levels[at - 1].accuracy or [each.radius for each in levels] != RADII:
            meaning = "at most this share stays right" if level.radius else "the share that is right as it is"
            yield Measure(f"Accuracy at {level.radius:.3g}", f"robust_accuracy.{at}.accuracy", meaning)


KIND = Kind(
    request=RobustnessRequest,
    result=RobustnessResult,
    question="How small a change of the input is enough to alter a classifier's decision?",
    help="""Find how small a change of the input alters a classifier's decisions.

    Each change is confirmed in the model's own runtime. A smaller one may exist, so a radius proves no safety.
    """,
    measures=_measures,
    table=Table(
        "most_fragile",
        {
            "row": "index",
            "id": "id",
            "radius": "radius",
            "label": "label",
            "class": "predicted",
            "name": "predicted_name",
            "changed to": "changed_to",
            "new name": "changed_to_name",
        },
    ),
    guards=[
        Guard(r"samples\.non_finite", "count", why="Other numbers leave such points out."),
        Guard(r"samples\.not_found", "points", why="A model that only defeats the search would look robust."),
        accuracy_guard(f"{ANY_GROUP}accuracy"),
        Guard(
            rf"{ANY_GROUP}radius\.found\.p50",
            "ratio",
            upper=False,
            why="A fall makes decisions easier to flip, even if none has changed. A rise, as from hardening, passes.",
        ),
    ],
    plots={
        "accuracy.png": (
            "The share of points that hold out against changes up to each size. The sooner the blue line falls, the "
            "more fragile the model. A better search could only move it further down."
        ),
        "most_fragile.png": (
            "The inputs whose class was easiest to alter, with the change that did it. For images, the rows show the "
            "input, its changed twin and their difference. Otherwise, the bars show the features that moved most."
        ),
        "groups.png": GROUPS_CAPTION,
    },
    overlays=["radius.found.mean", "robust_accuracy.*.accuracy"],
)
