"""What `POST /v1/analyses` takes."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from stretchmap_core.spec.base import ModelRef, RequestModel
from stretchmap_core.spec.markers import Flag, Label, Long, MayDiffer, NamesModel, StatisticsOnly, is_list, marked
from stretchmap_core.spec.metric import Metric
from stretchmap_core.spec.points import PointsSpec

Device: TypeAlias = Literal["auto", "cpu", "cuda"]
Pool: TypeAlias = Literal["mean", "first", "last"]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, int | float) else value


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


class Preprocess(RequestModel):
    """Prepares the points in this order: layout, resize, crop, `(x * scale - mean) / std`. It is not part of the map.

    The model's companion files give the defaults.
    """

    layout: Annotated[Literal["nchw", "nhwc"] | None, BeforeValidator(_lowered), Flag(any_case=True)] = Field(
        None, examples=["nhwc"]
    )
    """How the data is stored: channels first (`nchw`) or last (`nhwc`). It is transposed to suit the model."""
    resize: Annotated[
        tuple[PositiveInt, PositiveInt] | None, Label("resize images to"), Flag("HEIGHT,WIDTH", "Resize images.")
    ] = Field(None, examples=[[224, 224]])
    """`[height, width]` to resize images to (bilinear, antialiased, unless `resample` is given)."""
    shortest_edge: PositiveInt | None = Field(None, examples=[None])
    """In place of `resize`: resize images so that the shorter side has this many pixels, keeping their proportions."""
    resample: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] | None = Field(
        None, examples=["bicubic"]
    )
    """Resize with this filter of Pillow's, which rounds 8-bit pixels, as transformers does."""
    crop: Annotated[tuple[PositiveInt, PositiveInt] | None, Flag("HEIGHT,WIDTH", "Cut out the images' centre.")] = (
        Field(None, examples=[[224, 224]])
    )
    """`[height, width]` to cut out of the centre, after resizing. A smaller image gets a black border."""
    scale: Annotated[float | None, Label("multiply by"), Flag(help="Multiply the data by this, such as 1/255.")] = (
        Field(None, examples=[1 / 255])
    )
    """Multiplies every value."""
    mean: Annotated[
        Annotated[list[float], Field(fail_fast=True), Long([0])] | None,
        BeforeValidator(_listed),
        Label("then subtract"),
    ] = Field(None, examples=[[0.485, 0.456, 0.406]])
    """Subtracted after scaling: one value, or one per channel (for a table, per column)."""
    std: Annotated[
        Annotated[list[PositiveFloat], Field(fail_fast=True), Long([1])] | None,
        BeforeValidator(_listed),
        Label("then divide by"),
    ] = Field(None, examples=[[0.229, 0.224, 0.225]])
    """Divides last: one value, or one per channel (for a table, per column)."""
    max_tokens: PositiveInt | None = Field(None, examples=[None])
    """Cut each text to this many tokens, special ones included."""
    sample_rate: Annotated[PositiveInt | None, Label("the model's sample rate"), Flag("HZ")] = Field(
        None, examples=[None]
    )
    """The rate at which the model takes sound. Files of another rate are resampled."""
    standardize: Annotated[bool | None, Label("standardise sound")] = Field(None, examples=[None])
    """Give each sound a mean of 0 and a variance of 1, as Wav2Vec2 expects."""

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if self.resize and self.shortest_edge:
            raise ValueError("give `resize` or `shortest_edge`, not both")
        return self


class BaseRequest(RequestModel):
    """What may go with a request of any kind."""

    if TYPE_CHECKING:
        # Each kind declares this itself, with its name as the only value.
        kind: str = ""

    device: Device | None = Field(None, examples=["cpu"])
    """Where to compute. Default: the worker's setting. It is no part of the analysis's identity."""
    webhook: Annotated[str | None, Flag("URL", "Have the service call this when the analysis ends.")] = Field(
        None, max_length=2000, pattern=r"^https?://[!-~]+$", examples=["https://ci.example.com/hooks/stretchmap"]
    )
    """Gets a signed POST when the analysis has a final status, also a cached one. The operator must allow its host.
    It is no part of the analysis's identity, and answers show it as null, since others may share the analysis."""

    def model_ids(self) -> list[str]:
        """The uploaded models that the request names, in order and each once."""
        named: list[Any] = []
        for name in marked(type(self), NamesModel):
            value = getattr(self, name)
            named += (value or []) if is_list(type(self).model_fields[name]) else [value]
        ids = (each if isinstance(each, str) else getattr(each, "model", None) for each in named)
        return list(dict.fromkeys(filter(None, ids)))


class _OneModel(BaseRequest):
    model: ModelRef
    """The model's id."""


class MapChoice(BaseRequest):
    """The options that choose a map out of a model. A kind that takes a list of models adds that field to these."""

    input: Annotated[
        str | None, Label("from tensor"), MayDiffer(), Flag("TENSOR", "Where the map starts; see `stretchmap inspect`.")
    ] = Field(None, examples=["@embeddings"])
    """Where the map starts: a name from the model's `inputs` or `tensors`. Default: the first float input."""
    output: Annotated[
        str | None, Label("to tensor"), MayDiffer(), Flag("TENSOR", "Where the map ends, such as @logits or @hidden.")
    ] = Field(None, examples=["@logits"])
    """Where the map ends: a name from `outputs` or `tensors`. Default: the first output differentiable in `input`."""
    input_shape: Annotated[list[PositiveInt] | None, Label("shape of one sample"), MayDiffer()] = Field(
        None, min_length=1, max_length=8, examples=[[1, 28, 28]]
    )
    """The shape of one sample, without the batch axis, for a file that declares none."""
    # A baseline must agree in what these two come to, which is in `result.map`. Answers show them only if they are set.
    pool: Annotated[Literal["mean", "first", "last", "none"] | None, Label("pool the tokens"), MayDiffer()] = Field(
        None, examples=["mean"], exclude_if=lambda pool: pool is None
    )
    """Reduces the output's token axis over the unmasked positions. Default: as the model's folder says, or `none`."""
    normalize: Annotated[bool | None, Label("normalise the output"), MayDiffer()] = Field(
        None, examples=[True], exclude_if=lambda on: on is None
    )
    """Then divides the output by its Euclidean norm. Default: only if the model's folder says so."""
    depth: Annotated[int | None, StatisticsOnly(), MayDiffer(), Flag("L")] = Field(
        None, ge=1, le=1_000_000, examples=[3]
    )
    """Overrides the depth L, which is otherwise counted from the graph."""
    metric: Metric = Field(default_factory=Metric)
    """The metric on the output space."""
    preprocess: Preprocess | None = None
    """Prepares the points before they enter the model."""
    precision: Annotated[Literal["float32", "float64"], MayDiffer()] = "float32"
    """The arithmetic of the model and its Jacobians. Statistics are always float64."""
    seed: Annotated[int, MayDiffer()] = Field(0, ge=0, lt=2**63)
    """Fixes everything random: `normal` points, probes and subsamples."""

    @model_validator(mode="after")
    def _spread_stays_beside_its_mean(self) -> Self:
        if self.metric.spread and (self.pool not in (None, "none") or self.normalize or getattr(self, "steps", None)):
            raise ValueError("the gaussian metric takes the output as it is: leave out `pool`, `normalize` and `steps`")
        return self


class MapRequest(MapChoice, _OneModel):
    """One model, and the options that choose a map out of it."""


class SpectraChoice(MapChoice):
    """The options of every analysis that finds singular values at a set of points."""

    points: PointsSpec
    """Where to analyse the map."""
    bulk: Annotated[Literal["rms", "mean", "median"], Label("bulk average"), StatisticsOnly()] = "rms"
    """The average of s_2..s_r that anisotropy divides s_1 by."""
    method: Annotated[Literal["auto", "exact", "top_k"], MayDiffer()] = "auto"
    """`exact` forms each Jacobian whole, `top_k` only its largest singular values. `auto` chooses by cost."""
    top_k: Annotated[int, Label("singular values to find"), MayDiffer(), Flag("K")] = Field(5, ge=1, le=100)
    """With method `top_k`: how many singular values to find at each point."""
    probes: Annotated[int, MayDiffer()] = Field(8, ge=0, le=1024)
    """With method `top_k`: random vectors for anisotropy, stable rank and flatness. 0 leaves those null."""
    tolerance: Annotated[float, MayDiffer()] = Field(1e-4, ge=1e-12, le=0.1)
    """With method `top_k`: the relative error aimed for in each singular value."""
    labels: str | int | None = Field(None, examples=["label"])
    """The dataset's label column or array. It is left out of the features."""

    @field_validator("probes")
    @classmethod
    def _enough_for_an_error(cls, probes: int) -> int:
        if probes == 1:
            raise ValueError("one probe gives no standard error: use 0, or 2 or more")
        return probes


class SpectraRequest(SpectraChoice, MapRequest):
    """One model, and the options for finding its singular values at a set of points."""


# Fields that change how an analysis is run, but not its answer.
DELIVERY_FIELDS = frozenset({"device", "webhook"})
