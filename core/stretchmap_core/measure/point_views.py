"""Makes the views of the points that a result lists, so that its report can show their inputs."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from stretchmap_core.inputs.table import FeatureRows
from stretchmap_core.maps.padding import MASK
from stretchmap_core.measure.loading import MapWithPoints
from stretchmap_core.report.html import embedded
from stretchmap_core.report.images import as_image
from stretchmap_core.report.quantities import label_of
from stretchmap_core.spec.arrays import Floats
from stretchmap_core.spec.point_views import MOST_VALUES, MOST_VIEWS, VIEWS, VIEWS_FILE, PointView

_LONGEST_SIDE, _WAVE_SIZE = 160, (320, 80)
_SMALLEST_SIDE = 7


def point_views(loaded: MapWithPoints, listed: Sequence[Any]) -> dict[str, bytes]:
    """The artifact, for entries of a result that each have an `index`. It shows what the model is fed."""
    views = [_view(loaded, entry) for entry in listed[:MOST_VIEWS]]
    return {VIEWS_FILE: VIEWS.dump_json(views)} if views else {}


def _view(loaded: MapWithPoints, entry: Any) -> PointView:
    feed, sample, ids = loaded.main_feed, loaded.read(entry.index, entry.index + 1), loaded.archives.get("rows.npz", {})
    facts = {"id": str(ids["id"][entry.index])} if "id" in ids else {}
    facts |= {label_of([entry], name): value for name, value in entry if name != "index" and value is not None}
    point = sample[feed.name][0]
    if MASK in sample and point.shape == sample[MASK][0].shape:
        point = point[sample[MASK][0].bool()]
    view, values = PointView(index=entry.index, facts=facts, size=point.numel()), point.double().numpy()
    is_ids = not point.is_floating_point() and point.ndim == 1
    if is_ids and (tokens := loaded.map.model.companions.token_texts(point.tolist())):
        view.text = " ".join(tokens)
    elif (picture := _picture(np.nan_to_num(values, posinf=0, neginf=0))) is not None:
        picture.save(file := io.BytesIO(), "PNG", compress_level=3)
        view.picture = embedded(file.getvalue())
    source = getattr(feed.rows, "source", feed.rows)
    is_named = isinstance(source, FeatureRows) and len(source.headings) == values.size
    if view.text is None and (view.picture is None or values.size <= MOST_VALUES or is_named):
        names = source.headings if is_named else map(str, range(values.size))  # type: ignore[union-attr]
        view.values = [
            (name[:60], value) for name, value in zip(names, values.ravel()[:MOST_VALUES].tolist(), strict=False)
        ]
    return view


def _picture(values: Floats) -> Image.Image | None:
    """An image as it is, flat values that could be pixels as a square, and any other long row as a curve."""
    side = math.isqrt(values.size)
    if (
        values.ndim == 1
        and side**2 == values.size
        and side >= _SMALLEST_SIDE
        and 0 <= values.min() <= values.max() <= 255
    ):
        values = values.reshape(side, side)
    scaled = (values - values.min()) / (np.ptp(values) or 1)
    if (image := as_image(scaled[None] if scaled.ndim == 2 else scaled)) is not None:
        picture = Image.fromarray(np.round(255 * image).astype(np.uint8))
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        return picture
    if values.squeeze().ndim != 1 or values.size <= MOST_VALUES:
        return None
    (width, height), picture = _WAVE_SIZE, Image.new("L", _WAVE_SIZE, 255)
    heights = (1 - scaled.ravel()[:: 1 + values.size // (16 * width)]) * (height - 1)
    ImageDraw.Draw(picture).line(np.stack([np.linspace(0, width - 1, len(heights)), heights], 1).ravel().tolist(), 60)
    return picture
