"""Turns a dataset's rows into a model's inputs."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from stretchmap_core.inputs.images.files import ImageRows
from stretchmap_core.inputs.images.framing import Framing, Size
from stretchmap_core.inputs.images.pixels import pixel_notices
from stretchmap_core.inputs.layout import Misfit, Plan, Wanted, channels_last, plan, plan_images
from stretchmap_core.inputs.rows import Array, DerivedRows, Rows
from stretchmap_core.inputs.sound import SoundRows
from stretchmap_core.inputs.table import FeatureRows
from stretchmap_core.inputs.wording import dimensions, invalid, mismatch
from stretchmap_core.spec.errors import Notice
from stretchmap_core.spec.requests import Preprocess


class PreparedRows(DerivedRows):
    """Preprocessed rows, which remember their last two steps so that a distance can be given in the data's units."""

    def __init__(
        self,
        source: Rows,
        convert: Callable[[Array], Array],
        shape: tuple[int, ...],
        dtype: DTypeLike,
        mean: Array | None,
        std: Array | None,
    ) -> None:
        super().__init__(source, convert, shape, dtype)
        self.source = source
        if (lengths := getattr(source, "lengths", None)) is not None:
            if shape[-1] != source.shape[-1]:
                raise mismatch(
                    "The points differ in length, and time is not the model's last axis. Give them one length."
                )
            self.lengths = lengths
        self.mean, self.std = np.zeros(1) if mean is None else mean, np.ones(1) if std is None else std
        """Each has one value, or the shape of a row."""


def prepare(rows: Rows, preprocess: Preprocess | None, wanted: Wanted | None) -> tuple[Rows, list[Notice]]:
    """`rows` in the model's shape, preprocessed as they are read.

    `wanted` is the model's shape for one sample, with None for a free axis; None when the model declares no shape.
    """
    options = preprocess or Preprocess()
    framing, notices = Framing.of(options), list[Notice]()
    if isinstance(rows, SoundRows):
        rows, notices = rows.for_model(options.sample_rate, bool(options.standardize), wanted)
    elif options.sample_rate or options.standardize:
        raise invalid("`preprocess.sample_rate` and `standardize` apply only to WAV and FLAC files.")
    try:
        if isinstance(rows, ImageRows):
            rows = ImageRows(rows.files, _image_channels(rows, wanted, framing), framing)
            rows.require_one_size()
            framing, notices = None, rows.notices()
            arranged = plan_images(rows.shape, wanted, options.layout)
        else:
            size = _framed(rows.shape, framing, options.layout) if framing else None
            arranged = plan(rows.shape, wanted, options.layout, size)
    except Misfit as misfit:
        raise mismatch(_explain(rows, wanted, str(misfit))) from None
    if arranged.notice:
        notices.append(arranged.notice)
    notices += pixel_notices(rows, options, arranged.shape)

    channels = arranged.channels
    mean, std = (_spread(name, getattr(options, name), rows, arranged, options.layout) for name in ("mean", "std"))
    computes = framing is not None or options.scale is not None or mean is not None or std is not None
    if not computes and channels is None and arranged.shape == rows.shape:
        return rows, notices
    dtype = np.dtype(np.float32 if isinstance(rows, ImageRows) else np.float64) if computes else rows.dtype

    def convert(batch: Array) -> Array:
        if channels:
            if channels.stored_last:
                batch = np.moveaxis(batch.reshape(-1, *channels.extent, channels.count), -1, 1)
            batch = batch.reshape(-1, channels.count, *channels.extent)
            if framing:
                batch = framing.apply(batch, dtype)
            if channels.wanted_last:
                batch = np.moveaxis(batch, 1, -1)
        batch = batch.astype(dtype, copy=False).reshape(len(batch), *arranged.shape)
        # The analysis counts and reports the values that are not finite.
        with np.errstate(over="ignore", invalid="ignore"):
            if options.scale is not None:
                batch *= options.scale
            if mean is not None:
                batch -= mean
            if std is not None:
                batch /= std
        return batch

    return PreparedRows(rows, convert, arranged.shape, dtype, mean, std), notices


def _framed(shape: tuple[int, ...], framing: Framing, layout: str | None) -> Size:
    """The height and width that an array's images get."""
    is_last = len(shape) > 2 and (layout == "nhwc" if layout else channels_last(shape[-3:]))
    height, width = shape[-3:-1] if is_last else (1, 1, *shape)[-2:]
    return framing.size((height, width))


def _image_channels(rows: ImageRows, wanted: Wanted | None, framing: Framing | None) -> int | None:
    """How many channels to decode; None for the images' own."""
    if wanted is None:
        return None
    if len(wanted) == 1:
        pixels = math.prod(framing.size(rows.files[0].size) if framing else rows.shape[1:])
        return next((count for count in (1, 3, 4) if wanted[0] == count * pixels), None)
    if len(wanted) == 2:
        return 1
    count = wanted[-1] if channels_last(wanted[-3:]) else wanted[-3]
    return count if count in (1, 3, 4) else None


def _spread(name: str, values: list[float] | None, rows: Rows, arranged: Plan, layout: str | None) -> Array | None:
    """A mean or std as an array that broadcasts against one finished row."""
    if values is None:
        return None
    given, shape, channels = np.array(values), arranged.shape, arranged.channels
    size = math.prod(shape)
    if len(given) == 1:
        return given
    if len(rows.shape) == 1 and len(given) == size:
        # One per column of the file, so they move with the columns.
        if channels and channels.stored_last != channels.wanted_last:
            given = given.reshape((-1, channels.count) if channels.stored_last else (channels.count, -1)).T
        return given.reshape(shape)
    last: bool | None = None
    if channels:
        last = channels.wanted_last if len(given) == channels.count else None
    elif len(shape) == 1:
        if len(given) == size:
            return given
        last = layout == "nhwc" if layout and len(given) in (3, 4) and size % len(given) == 0 else None
    elif shape:
        ends = [end for end, axis in ((False, 0), (True, -1)) if shape[axis] == len(given)]
        if len(ends) == 2:
            raise mismatch(
                f"`preprocess.{name}` could run along the first or the last axis of {dimensions(shape)}. "
                "Give `preprocess.layout`."
            )
        # Three means must not land on the width of a grey image that happens to be three pixels wide.
        if ends and (len(shape) == 2 or channels_last(shape) in (None, ends[0])):
            last = ends[0]
    if last is None:
        raise mismatch(
            f"`preprocess.{name}` has {len(given)} values, but each point has the shape {dimensions(shape)}. "
            "Give one value, or one per channel (for a table, per column)."
        )
    return (np.tile if last else np.repeat)(given, size // len(given)).reshape(shape)


def _explain(rows: Rows, wanted: Wanted | None, advice: str) -> str:
    takes = (
        "cannot be prepared as asked" if wanted in (None, rows.shape) else f"the model takes {dimensions(wanted or ())}"
    )
    sentences = [f"Each point has the shape {dimensions(rows.shape or (1,))}, but {takes}.", advice]
    if isinstance(rows, FeatureRows):
        sentences.append(rows.explanation)
    fixed = tuple(size for size in wanted or () if size is not None)
    if fixed and fixed == wanted:
        surplus = math.prod(rows.shape) - math.prod(fixed)
        if (rows.count, *rows.shape) == fixed:
            sentences.append("If the whole array is one point, save it with a leading axis, as x[None].")
        elif len(rows.shape) == 1 and surplus == 1:
            sentences.append(
                "If one column holds labels, name it in `labels`; or list the features in `points.columns`."
            )
        elif len(rows.shape) == 1 and rows.count == math.prod(fixed):
            sentences.append("If the points are the columns of the data, save it transposed.")
        elif len(rows.shape) == 1 and surplus > 0:
            sentences.append("List the features in `points.columns`.")
        elif not advice:
            sentences.append(
                f"Give data with {math.prod(fixed):,} values in each row, prepared as it was for training. If these "
                f"are "
                'values of a tensor inside the model, name that as `input`, and set "at": "map_input".'
            )
    return " ".join(filter(None, sentences))
