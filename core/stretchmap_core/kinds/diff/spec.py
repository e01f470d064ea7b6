"""What `diff` takes and gives."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from stretchmap_core.spec.base import AnswerModel, ModelRef
from stretchmap_core.spec.groups import Group, GroupsField
from stretchmap_core.spec.kind import ANY_GROUP, GROUPS_CAPTION, Guard, Kind, Measure, Table, left_out_guards
from stretchmap_core.spec.markers import ByDifference, Flag, Label, ListsPoints, MayDiffer, Meaning, PairsBy
from stretchmap_core.spec.points import PointsSpec
from stretchmap_core.spec.requests import MapRequest
from stretchmap_core.spec.results import MapInfo, MapResult, SampleCounts, Summary

_SHOWN_LAYERS = 5


class DiffRequest(MapRequest):
    """How a model differs from a baseline on the same points, and which layers cause that."""

    kind: Literal["diff"] = "diff"
    """The kind of analysis."""
    baseline: Annotated[ModelRef, Flag(help="The model to compare with, such as the one that MODEL was made from.")]
    """The id of the model to compare with, in any format."""
    points: PointsSpec
    """Where to compare the two."""
    baseline_input: Annotated[str | None, MayDiffer(), Flag("TENSOR")] = Field(None, examples=["pixel_values"])
    """Where the baseline's map starts, if not at `input`."""
    baseline_output: Annotated[str | None, MayDiffer(), Flag("TENSOR")] = Field(None, examples=["fc"])
    """Where the baseline's map ends, if not at `output`."""
    labels: str | int | None = Field(None, examples=["label"])
    """The dataset's label column or array. It is left out of the features, and adds `accuracy` to the result."""
    groups: GroupsField = None
    method: Annotated[Literal["auto", "exact", "top_k"], MayDiffer()] = "auto"
    """`exact` forms each Jacobian whole, `top_k` only its products with vectors. `auto` chooses by cost."""
    probes: Annotated[int, MayDiffer()] = Field(8, ge=2, le=1024)
    """With method `top_k`: the random output directions, shared by both models, along which Jacobians are compared."""
    tolerance: Annotated[float, MayDiffer()] = Field(1e-4, ge=1e-12, le=0.1)
    """With method `top_k`: the relative error aimed for in each largest stretch."""
    skip_jacobians: Annotated[bool, MayDiffer()] = False
    """Compare only outputs, decisions and layers, which is several times faster on a large model."""


class OutputDifference(AnswerModel):
    """The model's output f against the baseline's f₀."""

    relative_error: Annotated[Summary | None, Meaning("how far the output is from the baseline's, over its size")]
    """‖f - f₀‖ / ‖f₀‖, where f₀ is not zero."""
    agreement: Annotated[
        float | None, ByDifference(), Meaning("the share of points where both models choose the same class")
    ] = Field(examples=[0.994])
    """The share of points with the same class; null unless the outputs can be scores of classes."""
    agreement_stderr: float | None = Field(examples=[0.002])
    """Its standard error."""
    newly_non_finite: Annotated[
        int, Label("newly not finite"), Meaning("the number of points where only the model gives NaN or infinity")
    ] = Field(examples=[0])
    """Points where the baseline's output is finite and the model's is not. They are left out of all else."""


class JacobianDifference(AnswerModel):
    """The model's Jacobian J against the baseline's J₀. With the method `top_k`, these are estimates."""

    relative_error: Annotated[
        Summary | None, Meaning("how far the response to a nudge is from the baseline's, over its size")
    ]
    """‖J - J₀‖_F / ‖J₀‖_F, where J₀ is not zero."""
    cosine: Annotated[
        Summary | None, ByDifference(), Meaning("how alike the two models respond to a nudge, where 1 is the same")
    ]
    """The Frobenius cosine of J and J₀, where neither is zero."""


class StretchDifference(AnswerModel):
    """The model's largest stretch against the baseline's."""

    log_ratio: Annotated[
        Summary | None,
        ByDifference(),
        Meaning("the log of the largest stretch over the baseline's: above 0 is more sensitive"),
    ]
    """ln(s_1 / the baseline's s_1), where neither is zero."""


class AccuracyDifference(AnswerModel):
    """Both models against the labels, on the same points."""

    model: Annotated[float, Meaning("the share of points that the model classifies rightly")] = Field(examples=[0.971])
    """The model's accuracy."""
    baseline: Annotated[float, Meaning("the share of points that the baseline classifies rightly")] = Field(
        examples=[0.974]
    )
    """The baseline's."""
    difference: Annotated[float, ByDifference(), Meaning("the model's accuracy minus the baseline's")] = Field(
        examples=[-0.003]
    )
    """The model's minus the baseline's."""
    difference_stderr: float | None = Field(examples=[0.002])
    """Its paired standard error."""
    lost: int = Field(examples=[4])
    """Points that only the baseline gets right."""
    gained: int = Field(examples=[1])
    """Points that only the model gets right."""
    count: int = Field(examples=[1000])
    """The analysed points that have a label."""


class LayerShare(AnswerModel):
    """One of the baseline's weight layers, and its part in the outputs' difference."""

    tensor: Annotated[str, PairsBy()] = Field(examples=["encoder.2.dense"])
    """Its result in the baseline: the module's path, where the file has one."""
    node: str | None = Field(examples=["/encoder.2/dense/MatMul"])
    """In an ONNX baseline, the name of its node, as onnxruntime's `nodes_to_exclude` takes it."""
    share: Annotated[float, ByDifference(), Meaning("this layer's part in the difference of the outputs")] = Field(
        examples=[0.62]
    )
    """Its effect E ‖(∂f₀/∂z) e‖² over the sum of all effects. e is the change of its result z on the same input."""
    share_stderr: float | None = Field(examples=[0.03])
    """Its standard error."""
    local_error: float | None = Field(examples=[0.012])
    """‖e‖ / ‖z‖ over all points: the layer's own error, whatever becomes of it."""


class WorstPoint(AnswerModel):
    """One of the points where the outputs differ most."""

    index: int = Field(examples=[412])
    """Its row in the dataset, from 0."""
    id: str | None = Field(examples=["cats/0412.jpg"])
    """Its id or file name, if the dataset has any."""
    output_error: float = Field(examples=[0.21])
    """‖f - f₀‖ / ‖f₀‖."""
    jacobian_error: float | None = Field(examples=[0.34])
    """‖J - J₀‖_F / ‖J₀‖_F."""
    predicted: int | None = Field(examples=[3])
    """The model's class."""
    baseline_predicted: int | None = Field(examples=[8])
    """The baseline's."""


class Comparison(AnswerModel):
    """The two models on one set of points."""

    samples: SampleCounts
    """What became of the points. One counts as not finite, as zero or as a kink if it is so in either model."""
    output: OutputDifference
    """How the outputs and decisions differ."""
    jacobian: Annotated[JacobianDifference | None, Label("Jacobian")]
    """How the Jacobians differ; null with `skip_jacobians`."""
    stretch: StretchDifference | None
    """How the largest stretch differs; null with `skip_jacobians`."""
    accuracy: AccuracyDifference | None = None
    """Present with `labels`, for classifiers."""


class DiffGroup(Comparison, Group):
    """The two models on one group of points."""


class DiffResult(Comparison, MapResult):
    """How a model differs from a baseline."""

    baseline_map: MapInfo
    """What the model's `map` was compared with."""
    layers: list[LayerShare] | None
    """The baseline's weight layers, in order. Null when they do not explain the difference: a warning says why."""
    explained: Annotated[float | None, Meaning("the sum of the layers' effects over the real difference")] = Field(
        examples=[0.91]
    )
    """The sum of the layers' effects over E ‖f - f₀‖². It is near 1 when their errors are small and independent."""
    worst_points: Annotated[list[WorstPoint], ListsPoints()]
    """The ten points with the largest relative error of the output, the largest first."""
    groups: list[DiffGroup] | None = None
    """With `groups`: the same numbers for each of its values, in sorted order."""


def _measures(request: DiffRequest, result: DiffResult) -> Iterator[Measure]:
    yield Measure("Output error", "output.relative_error.mean", "distance from the baseline's output, over its size")
    if result.output.agreement is not None:
        yield Measure("Agreement", "output.agreement", "share of points with the same class")
    if result.accuracy:
        both = f"{result.accuracy.model:.2%} against the baseline's {result.accuracy.baseline:.2%}"
        yield Measure("Accuracy change", "accuracy.difference", both)
    if result.jacobian:
        zero = "a Jacobian is zero at every point"
        yield Measure("Jacobian error", "jacobian.relative_error.mean", "likewise for the response to a nudge", zero)
        # The usual four digits would round it to 1.
        cosine = result.jacobian.cosine and result.jacobian.cosine.mean
        text = None if cosine is None else f"{cosine:.6f}"
        yield Measure("Jacobian cosine", "jacobian.cosine.mean", "1 when both respond in the same way", zero, text)
        yield Measure("Log stretch ratio", "stretch.log_ratio.mean", "above 0 when the model is more sensitive", zero)
    ranked = sorted(enumerate(result.layers or []), key=lambda each: -each[1].share)
    for at, layer in ranked[:_SHOWN_LAYERS]:
        yield Measure(f"Share of layer {at}", f"layers.{at}.share", layer.node or layer.tensor)


KIND = Kind(
    request=DiffRequest,
    result=DiffResult,
    question="Did an export, a quantisation or more training change the model, and in which layer?",
    help="""Compare a model with a baseline, and find the layers that cause the difference.

    Use it after an export, a quantisation, pruning or fine-tuning. The two may be in different formats. The flag
    --baseline is something else: an earlier diff, for rules on how this one's numbers may change.
    """,
    measures=_measures,
    table=Table(
        "groups",
        {
            "value": "value",
            "points": "samples.analysed",
            "output error": "output.relative_error.mean",
            "agreement": "output.agreement",
            "Jacobian error": "jacobian.relative_error.mean",
        },
    ),
    guards=[
        *left_out_guards(),
        # The same quantiser's error differs between trainings by more than a model's own numbers do.
        Guard(rf"{ANY_GROUP}output\.relative_error\.mean", "near_zero", lower=False, slack=4),
        Guard(r"jacobian\.relative_error\.mean", "near_zero", lower=False, slack=4),
        Guard(rf"{ANY_GROUP}(output\.agreement|accuracy\.difference)", "share", upper=False, slack=0.4),
    ],
    unit="measurements",
    plots={
        "layers.png": (
            "The longer a layer's bar, the more of the difference between the two models comes from it. Keep the top "
            "layers as they were to win most of it back."
        ),
        "differences.png": (
            "How many points differ by how much: in the output f, in the Jacobian J, and in the largest stretch s₁. "
            "The baseline's are f₀ and J₀. 0 means no difference, and orange marks points that get another class."
        ),
        "groups.png": GROUPS_CAPTION,
    },
    overlays=["output.relative_error.mean", "layers.*.share"],
)
