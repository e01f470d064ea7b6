"""The ways to say where a map is analysed."""

import math
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, NonNegativeInt, Tag, model_validator

from stretchmap_core.spec.base import RequestModel, ResourceId
from stretchmap_core.spec.markers import Label, Long
from stretchmap_core.spec.vectors import as_floats


class _Points(RequestModel):
    at: Annotated[Literal["model_input", "map_input"], Label("the points are")] = "model_input"
    """`model_input`: the points feed the model and run forward to `input`. `map_input`: they are values of `input`."""


class _RowChoice(RequestModel):
    array: str | None = Field(None, examples=["x"])
    """Which array, or which sheet of a workbook, holds the points, when the dataset has several."""
    columns: Annotated[list[str | int], Field(fail_fast=True), Long([0]), Label("feature columns")] | None = Field(
        None, min_length=1, examples=[["alcohol", "hue"]]
    )
    """The feature columns in the model's order, by name or by position from 0. Default: all but index and labels."""
    limit: Annotated[int | None, Label("first rows only")] = Field(None, ge=1, examples=[1000])
    """Use only the first so many rows."""


class DatasetPoints(_RowChoice, _Points):
    """The rows of an uploaded dataset."""

    dataset: ResourceId
    """The dataset's id."""


class ValuePoints(_Points):
    """Points written into the request."""

    values: Annotated[list[Any], AfterValidator(partial(as_floats, noun="point")), Long([[0]]), Label("the points")] = (
        Field(min_length=1, examples=[[[0.0, 1.0], [0.5, -1.0]]])
    )
    """One entry per point: a list of finite numbers, flat or nested, all of one shape."""


class Grid(_RowChoice):
    """A regular grid. Both ends of each axis are included, and the first axis varies fastest."""

    bounds: Annotated[list[tuple[float, float]], Label("low and high of each input")] = Field(
        min_length=1, max_length=8, examples=[[[-1, 1], [-1, 1]]]
    )
    """`[low, high]` for each input dimension."""
    resolution: Annotated[int, Label("points along each axis")] = Field(101, ge=2, examples=[161])
    """Points along each axis."""
    dataset: ResourceId | None = None
    """Data to draw on the field, and to take `labels` from. `array`, `columns` and `limit` choose its rows."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if any(not 0 < high - low < math.inf for low, high in self.bounds):
            raise ValueError("each pair of bounds must be [low, high] with low < high")
        if self.dataset is None and (self.array, self.columns, self.limit) != (None, None, None):
            raise ValueError("`array`, `columns` and `limit` choose rows of the grid's `dataset`, and it has none")
        return self


class GridPoints(_Points):
    """Points on a grid over the whole input space."""

    grid: Grid
    """The grid."""


class Slice(_RowChoice):
    """A regular grid on a plane through the data, as the model sees it after `preprocess`."""

    dataset: ResourceId
    """The dataset's id."""
    through: Annotated[
        Literal["pca"] | tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt], Label("through the rows")
    ] = Field("pca", examples=[[0, 1, 2]])
    """The indices of three rows, or `pca` for the plane of the top two principal components."""
    resolution: Annotated[int, Label("points along each axis")] = Field(101, ge=2, examples=[101])
    """Points along each of the two axes."""
    margin: float = Field(0.2, ge=0, le=100)
    """How far the grid reaches past the three rows, or the projected data, as a share of their extent."""

    @model_validator(mode="after")
    def _three_rows(self) -> Self:
        if self.through != "pca" and len(set(self.through)) < 3:
            raise ValueError('a plane needs three different rows in `through`, or "through": "pca"')
        return self


class SlicePoints(_Points):
    """Points on a plane through high-dimensional data. The Jacobian at each is still the full one."""

    slice: Slice
    """The plane."""


class Normal(RequestModel):
    """Independent standard normal values, fixed by the request's `seed`."""

    count: Annotated[int, Label("random points")] = Field(1000, ge=1, examples=[1000])
    """How many points to draw."""


class NormalPoints(_Points):
    """Random points, for a first look at a model without data."""

    normal: Normal
    """The draw."""


_KINDS = ("dataset", "values", "grid", "slice", "normal")


def _kind(points: Any) -> str | None:
    keys = points if isinstance(points, dict) else getattr(type(points), "model_fields", ())
    return next((kind for kind in _KINDS if kind in keys), None)


PointsSpec = Annotated[
    Annotated[DatasetPoints, Tag("dataset")]
    | Annotated[ValuePoints, Tag("values")]
    | Annotated[GridPoints, Tag("grid")]
    | Annotated[SlicePoints, Tag("slice")]
    | Annotated[NormalPoints, Tag("normal")],
    Discriminator(
        _kind,
        custom_error_type="points_kind",
        custom_error_message=f"points must be an object with one of the keys {', '.join(_KINDS)}",
    ),
]


def dataset_of(points: PointsSpec | None) -> str | None:
    """The id of the upload that the points come from, or that a grid or a slice is set against, if any."""
    return rows.dataset if (rows := data_of(points)) else None


def stated_count(points: PointsSpec | None) -> int | None:
    """How many points the request itself asks for; None when that depends on a dataset."""
    match points:
        case ValuePoints():
            return len(points.values)
        case GridPoints():
            return int(points.grid.resolution ** len(points.grid.bounds))
        case SlicePoints():
            return points.slice.resolution**2
        case NormalPoints():
            return points.normal.count
    return None


def data_of(points: PointsSpec | None) -> DatasetPoints | None:
    """The uploaded rows that the points are, or that a grid or a slice is set against."""
    if isinstance(points, GridPoints | SlicePoints):
        own = points.grid if isinstance(points, GridPoints) else points.slice
        if own.dataset is not None:
            # These were validated already, and `columns` may be long or abridged.
            return DatasetPoints.model_construct(
                at=points.at, dataset=own.dataset, array=own.array, columns=own.columns, limit=own.limit
            )
    return points if isinstance(points, DatasetPoints) else None
