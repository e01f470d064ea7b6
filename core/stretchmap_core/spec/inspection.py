"""What inspecting an upload finds."""

from typing import Self

from pydantic import Field, model_validator

from stretchmap_core.spec.base import AnswerModel
from stretchmap_core.spec.errors import Notice


class _Entry(AnswerModel):
    """An entry of a list that can have hundreds of thousands."""

    @model_validator(mode="after")
    def _let_other_threads_run(self) -> Self:
        # Python switches threads only in Python code. Without this call, an embedded service's API would stand still
        # for as long as its worker validates the whole list.
        return self


class Port(AnswerModel):
    """An input or output of a model."""

    name: str = Field(examples=["x"])
    """The name to give as `input` or `output`."""
    shape: list[int | None] | None = Field(None, examples=[[None, 64]])
    """As declared, batch axis included, with null for a free axis. Null when the file declares none."""
    dtype: str | None = Field(None, examples=["float32"])
    """The element type, where the file declares it."""


class TensorInfo(_Entry):
    """A tensor inside a model, at which a map can start or end."""

    name: str = Field(examples=["encoder.1"])
    """The name to give as `input` or `output`."""
    aliases: list[str] = Field(default_factory=list, examples=[["/encoder/1/Tanh_output_0", "@hidden"]])
    """Other names of the same tensor."""
    shape: list[int | None] | None = Field(None, examples=[[1, 32]])
    """For a batch of one, with null for an axis that follows the input's size. Null when the file declares none."""
    depth: int | None = Field(None, examples=[2])
    """Weight layers on the longest path from the model's inputs; null when that cannot be told without points."""


class ModelInfo(AnswerModel):
    """What a model holds. Empty until its status is `ready`."""

    format: str | None = Field(None, examples=["onnx"])
    """`onnx`, `torchscript` or `pt2`."""
    inputs: list[Port] = Field(default_factory=list)
    """The model's inputs, in order."""
    outputs: list[Port] = Field(default_factory=list)
    """The model's outputs, in order."""
    tensors: list[TensorInfo] = Field(default_factory=list)
    """The floating-point tensors that depend on the inputs, in the order they are computed."""
    unsupported_operators: list[str] = Field(default_factory=list, examples=[["TreeEnsembleClassifier"]])
    """Operators that a map cannot pass through. Outside the chosen map they are no obstacle."""
    warnings: list[Notice] = Field(default_factory=list)
    """What to know before analysing this model."""


class ArrayInfo(_Entry):
    """One array of a dataset."""

    name: str = Field(examples=["x"])
    """The name to give as `points.array` or `labels`."""
    shape: list[int | None] = Field(examples=[[1000, 64]])
    """The first axis counts the rows. Null marks an axis whose size varies between images or clips."""
    dtype: str = Field(examples=["float32"])
    """The element type."""


class ColumnInfo(_Entry):
    """One column of a table."""

    name: str = Field(examples=["alcohol"])
    """The name to give in `points.columns` or as `labels`."""
    dtype: str = Field(examples=["float64"])
    """The element type; `string` for text."""
    is_index: bool = False
    """Whether it only numbers the rows, and so is no feature unless `points.columns` names it."""


class DatasetInfo(AnswerModel):
    """What a dataset holds. Empty until its status is `ready`."""

    format: str | None = Field(None, examples=["npz"])
    """The file format, told from the content."""
    count: int | None = Field(None, examples=[1000])
    """The number of rows; where arrays differ in length, that of the longest."""
    arrays: list[ArrayInfo] = Field(default_factory=list)
    """The arrays, for array files, AnnData, images and sound."""
    columns: list[ColumnInfo] = Field(default_factory=list)
    """The columns, for tables."""
    first_rows: list[list[str]] = Field(default_factory=list, examples=[[["14.23", "1.04"]]])
    """For a table, its first five rows as they were read, in up to 100 columns. Long cells are cut short."""
    sheets: list[str] = Field(default_factory=list, examples=[[]])
    """For a workbook, the sheets that `points.array` can name. The rest describes the likeliest."""
    warnings: list[Notice] = Field(default_factory=list)
    """What was skipped or assumed while reading."""
