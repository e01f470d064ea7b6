"""Loads what an analysis is about: the map, the points that feed it, and the runtime that it is checked against."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from stretchmap_core.graph.branch import Branch
from stretchmap_core.inputs.dataset import Dataset
from stretchmap_core.inputs.rows import Array
from stretchmap_core.maps.cut import POINT
from stretchmap_core.maps.feeds import Feed, FeedBuilder, read_feeds
from stretchmap_core.maps.lattices import Lattice, PlaneRows, RepeatedRow, grid_lattice, slice_lattice
from stretchmap_core.maps.map import Map
from stretchmap_core.maps.metric import metric_for
from stretchmap_core.maps.padding import MASK
from stretchmap_core.maps.reference import MapReference
from stretchmap_core.maps.serving import Serving
from stretchmap_core.measure.groups import Groups
from stretchmap_core.measure.runtime import Runtime
from stretchmap_core.models.model import Model
from stretchmap_core.spec.errors import Notice, StretchmapError
from stretchmap_core.spec.points import DatasetPoints, GridPoints, PointsSpec, Slice, SlicePoints, data_of
from stretchmap_core.spec.requests import MapRequest
from stretchmap_core.spec.results import MapInfo

_SAMPLED = 64


@dataclass(frozen=True)
class MapWithPoints:
    """A request's map with its points, ready to be measured. `read` gives the model's inputs for a span of them."""

    request: MapRequest
    map: Map
    reference: MapReference
    feeds: Mapping[str, Feed]
    count: int
    notices: list[Notice]
    labels: Array | None = None
    """One for each point, when the points are a dataset's rows."""
    lattice: Lattice | None = None
    """When the points are a grid or a slice."""
    data: "MapWithPoints | None" = None
    """The same map on the rows of the lattice's dataset."""
    lengths: Array | None = None
    """Each point's unmasked positions, if any has padding."""
    groups: Groups | None = None
    archives: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)
    """`rows.npz`, with each point's `id`, `label` and `group`, if the dataset has any. It goes beside samples.npz."""

    @property
    def main_feed(self) -> Feed:
        """The one that the points are for."""
        return self.feeds[POINT if POINT in self.feeds else self.map.selection.fed]

    @property
    def count_option(self) -> str:
        """The option that sets the number of points, for messages."""
        return "`points.limit`" if self.lattice is None else "a lower `resolution`"

    @property
    def share_of_work(self) -> float:
        """Roughly what the mean point costs, as a share of what the longest does, on which `map.first` is captured."""
        padding = self.map.selection.padding
        return (
            float(self.lengths.mean() / self.lengths.max())
            if self.lengths is not None and padding and padding.trims
            else 1.0
        )

    def points_on(self, branch: Branch) -> int:
        """How many of the points may take this branch."""
        return (
            self.count if self.lengths is None or branch.length is None else int((self.lengths == branch.length).sum())
        )

    def refuse_different_lengths(self, what: str) -> None:
        """Raise unless all points lie in one space, as `what` needs."""
        if self.lengths is not None and self.lengths.min() < self.lengths.max():
            raise StretchmapError(
                "shape_mismatch",
                f"{what} needs points of one size, and these have {self.lengths.min():,} to {self.lengths.max():,} "
                "unmasked positions. Choose points of one length.",
            )

    def read(self, start: int, stop: int) -> dict[str, Tensor]:
        return read_feeds(self.feeds, start, stop)

    def read_rows(self, rows: Iterable[int]) -> dict[str, Tensor]:
        """The same for points that need not be neighbours."""
        each = [self.read(row, row + 1) for row in rows]
        return {name: torch.cat([point[name] for point in each]) for name in each[0]}

    def sample(self) -> dict[str, Tensor]:
        """A few points from all over the rows, always the same ones, for what must be decided before the shards."""
        return self.read_rows(sorted({step * (self.count - 1) // (_SAMPLED - 1) for step in range(_SAMPLED)}))

    def describe(self, method: str, depth: int, device: str) -> MapInfo:
        """`depth` is the counted one, which the request may override."""
        first, request = self.map.first, self.request
        return MapInfo(
            input=first.input,
            output=first.output,
            input_dim=first.branch.input_dim,
            output_dim=first.branch.output_dim,
            pool=self.map.selection.pool,
            normalize=self.map.selection.normalize,
            depth=request.depth or depth,
            method=method,
            precision=request.precision,
            device=device,
            metric=request.metric,
            preprocess=request.preprocess,
        )


def load_map(
    runtime: Runtime,
    request: MapRequest,
    points: PointsSpec,
    work: Callable[[MapWithPoints], float] | None,
    labels: str | int | None = None,
    groups: str | int | None = None,
    model: Model | None = None,
    dataset: Dataset | None = None,
    padded_to: int | None = None,
) -> MapWithPoints:
    """Load the model and the points, and move the map to the device that suits `work`: the analysis's rough flops.

    Without `work`, the map stays on the CPU. `model` and `dataset` are the request's, if they are open already. With
    `padded_to`, a dataset's points of different lengths are run on that many positions.
    """
    limits = runtime.limits
    if groups is not None and not isinstance(points, DatasetPoints):
        raise StretchmapError("invalid_request", "`groups` divides a dataset's rows, so the points must be those rows.")
    model = model or runtime.model(request.model)
    if rows := data_of(points):
        dataset = (dataset or runtime.dataset(rows.dataset)).sheet(rows.array)
        dataset.groups = groups
    elif labels is not None:
        remedy = " Give the labelled data as `grid.dataset`." if isinstance(points, GridPoints) else ""
        raise StretchmapError(
            "invalid_request", f"`labels` names a part of a dataset, but the points come from none.{remedy}"
        )
    if isinstance(points, GridPoints):
        loaded = _on_grid(request, points, labels, model, dataset)
    elif isinstance(points, SlicePoints) and rows:
        loaded = _on_slice(_fitted(request, rows, labels, model, dataset), points.slice)
    else:
        loaded = _fitted(request, points, labels, model, dataset, padded_to)
        loaded = _with_rows(loaded, dataset) if dataset else loaded
    loaded.notices.extend(runtime.notices)
    device = runtime.device(work(loaded)) if work else torch.device("cpu")
    for each in filter(None, [loaded, loaded.data if labels is not None else None]):
        if each.count > limits.points:
            raise StretchmapError(
                "limit_exceeded",
                f"The analysis has {each.count:,} points, and the limit is {limits.points:,}. Set {each.count_option}.",
            )
        each.map.move_to(device)
    return loaded


def _fitted(
    request: MapRequest,
    points: PointsSpec,
    labels: str | int | None,
    model: Model,
    dataset: Dataset | None,
    padded_to: int | None = None,
) -> MapWithPoints:
    serving = Serving(model, request, points, labels, dataset)
    request = serving.request
    fitted = FeedBuilder(request, serving.points, labels, model, dataset, padded_to).build()
    fitted.notices.extend(serving.notices)
    values = dataset.labels(labels)[: fitted.count] if dataset and labels is not None else None
    loaded = MapWithPoints(request, fitted.map, fitted.reference, fitted.feeds, fitted.count, fitted.notices, values)
    loaded = replace(loaded, lengths=fitted.lengths)
    metric, notices = metric_for(loaded.map, request.metric, loaded.sample)
    return replace(loaded, request=request.model_copy(update={"metric": metric}), notices=fitted.notices + notices)


def _with_rows(loaded: MapWithPoints, dataset: Dataset) -> MapWithPoints:
    """Add what the dataset says of each point besides its features."""
    column = None if dataset.groups is None else dataset.labels(dataset.groups, "groups")[: loaded.count]
    known = {"id": dataset.ids(), "label": loaded.labels, "group": column}
    rows = {name: values[: loaded.count] for name, values in known.items() if values is not None}
    groups = None if column is None else Groups.of(column)
    return replace(loaded, groups=groups, archives={"rows.npz": rows} if rows else {})


def _on_grid(
    request: MapRequest, points: GridPoints, labels: str | int | None, model: Model, dataset: Dataset | None
) -> MapWithPoints:
    try:
        loaded = _fitted(request, points, None, model, None)
    except StretchmapError as error:
        if error.code != "shape_mismatch":
            raise
        raise StretchmapError(
            "shape_mismatch",
            f"A grid needs one pair of `bounds` for each input dimension, and has {len(points.grid.bounds)}. "
            f'{error.detail} For a high-dimensional input, use a plane through the data: "points": {{"slice": ...}}.',
        ) from error
    rows = data_of(points)
    if dataset is None or rows is None:
        return replace(loaded, lattice=grid_lattice(points.grid, None))
    data = _fitted(request, rows, labels, model, dataset)
    # The grid's coordinates are those before `preprocess`.
    raw = dataset.points(rows.array, rows.columns, labels, prefer=loaded.main_feed.name)
    if math.prod(raw.shape) != len(points.grid.bounds):
        raise StretchmapError(
            "shape_mismatch",
            f"The grid has {len(points.grid.bounds)} axes, but each row of `grid.dataset` has {math.prod(raw.shape)} "
            "values. Choose the matching ones with `grid.columns`.",
        )
    notices = list(dict.fromkeys([*loaded.notices, *data.notices]))
    return replace(loaded, notices=notices, lattice=grid_lattice(points.grid, raw), data=data)


def _on_slice(data: MapWithPoints, wanted: Slice) -> MapWithPoints:
    main, count = data.main_feed, wanted.resolution**2
    if not main.dtype.is_floating_point:
        raise StretchmapError(
            "shape_mismatch",
            f"The model's input {main.name!r} takes whole numbers, and a plane runs between them. Upload values of the "
            'tensor where the map starts (the embeddings, say), and set `input` and "at": "map_input".',
        )
    lattice, notices = slice_lattice(wanted, main.rows, data.count)
    row = 0 if wanted.through == "pca" else wanted.through[0]
    feeds = {name: replace(feed, rows=RepeatedRow(feed.rows, row, count)) for name, feed in data.feeds.items()}
    feeds[main.name] = replace(main, rows=PlaneRows(lattice, main.rows.shape))
    if others := ", ".join(repr(name) for name in feeds if name not in (main.name, MASK)):
        message = f"Only {main.name!r} varies over the slice. {others} keeps its value from row {row}."
        notices.append(Notice("inputs_held", message))
    return MapWithPoints(
        data.request, data.map, data.reference, feeds, count, [*data.notices, *notices], None, lattice, data
    )
