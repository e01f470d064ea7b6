"""Decides which rows feed which of a model's inputs, and in what shape and type."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stretchmap_core.inputs.dataset import Dataset
from stretchmap_core.inputs.preprocess import prepare
from stretchmap_core.inputs.rows import Array, ArrayRows, JoinedRows, Rows
from stretchmap_core.maps.cut import POINT
from stretchmap_core.maps.feedback import feed_back
from stretchmap_core.maps.fitting import Candidate, fit, without_copies
from stretchmap_core.maps.map import Map, Selection
from stretchmap_core.maps.mask_effects import about_padding, padding_value
from stretchmap_core.maps.masks import ATTENTION_MASK
from stretchmap_core.maps.padding import MASK
from stretchmap_core.maps.reference import MapReference
from stretchmap_core.maps.roles import main_input
from stretchmap_core.maps.sequences import Sequences, zeros
from stretchmap_core.maps.synthetic import GridRows, NormalRows
from stretchmap_core.models.layouts import Layout, arbitrary, layouts, show
from stretchmap_core.models.model import Model, Port
from stretchmap_core.spec.errors import Notice, StretchmapError
from stretchmap_core.spec.points import DatasetPoints, GridPoints, NormalPoints, PointsSpec, ValuePoints
from stretchmap_core.spec.requests import MapRequest

# How many combinations of the other inputs' layouts are tried with each layout of the main one. Each costs a capture.
_MOST_COMBINATIONS = 9


@dataclass(frozen=True)
class Feed:
    """The rows for one input, and the type that it takes them in."""

    name: str
    rows: Rows
    dtype: torch.dtype

    def read(self, start: int, stop: int) -> Tensor:
        """Return the rows `start:stop` in the input's type. Raise if it takes whole numbers and they hold others."""
        values = self.rows.read(start, stop)
        stored = torch.from_numpy(values.astype(np.float64) if values.dtype == np.longdouble else values)
        fed = stored.to(self.dtype)
        if not self.dtype.is_floating_point and not torch.equal(fed.double(), stored.double()):
            raise StretchmapError(
                "invalid_dataset",
                f"The model's input {self.name!r} takes whole numbers ({str(self.dtype).removeprefix('torch.')}), but "
                'the points hold other values. For points in the embedding space, set "input": "@embeddings" and '
                '"at": "map_input".',
            )
        return fed


def read_feeds(feeds: Mapping[str, Feed], start: int, stop: int) -> dict[str, Tensor]:
    return {name: feed.read(start, stop) for name, feed in feeds.items()}


@dataclass(frozen=True)
class MapWithFeeds:
    """A captured map, the rows for each of its inputs, and the runtime that its outputs are checked against."""

    map: Map
    reference: MapReference
    feeds: Mapping[str, Feed]
    count: int
    notices: list[Notice]
    lengths: Array | None
    """Each point's unmasked positions, if any has padding."""


@dataclass(frozen=True)
class _Attempt(Candidate):
    """One way of feeding the model, with the rows and the warnings that go with it."""

    feeds: Mapping[str, Feed]
    notices: list[Notice]


class FeedBuilder:
    """Fits a request's points to a model.

    A file seldom says where its batch axis is or what shape it takes, so `build` tries the likely ways in turn.
    """

    def __init__(
        self,
        request: MapRequest,
        points: PointsSpec,
        labels: str | int | None,
        model: Model,
        dataset: Dataset | None,
        padded_to: int | None = None,
    ) -> None:
        """With `padded_to`, points of different lengths are run on that many positions, and not each on its own."""
        self._points, self._labels, self._padded_to = points, labels, padded_to
        self._request, self._model, self._dataset = request, model, dataset
        self._dtype: torch.dtype = getattr(torch, request.precision)
        self._port = main_input(model.inputs, request.input)
        starts_inside = request.input != self._port.name and (request.input is not None or _takes_integers(self._port))
        self._at_input = points.at == "map_input" and starts_inside
        names = dataset.names if dataset else []
        others = [port.name for port in model.inputs if port is not self._port]
        # A mask tells the points' lengths also to a model that takes none.
        self._others = [name for name in dict.fromkeys([*others, ATTENTION_MASK]) if name in names]

    def build(self) -> MapWithFeeds:
        """Capture the map in the first layout that suits the model, and return it with the rows for every input."""
        attempt, declared, lined_up = self._fit()
        feeds, notices = dict(attempt.feeds), [*attempt.notices, *lined_up.notices(is_masked=MASK in attempt.feeds)]
        if self._at_input:
            shape = declared.point_shape
            wanted = shape[1:] if len(shape) > 1 and shape[0] == 1 else shape
            rows, prepared = prepare(self._rows(wanted), self._request.preprocess, wanted)
            feeds[POINT], notices = Feed(POINT, rows, self._dtype), notices + prepared
        count = self._count({name: feed.rows for name, feed in feeds.items()})
        if self._dataset and self._labels is not None:
            self._dataset.labels(self._labels)
        sample = attempt.sample
        if getattr(self._request, "steps", None):
            declared, sample, states = feed_back(declared, sample)
            if len(states) > 1:
                name = declared.selection.fed
                feeds[name] = Feed(name, JoinedRows([feeds.pop(each).rows for each in states]), self._dtype)
        notices = [*(self._dataset.notices if self._dataset else ()), *notices, *self._cautions(declared)]
        reference, lengths = MapReference(declared, sample), None
        if declared.selection.padding and lined_up.positions:
            lengths = lined_up.positions.counts
            shortest = int(lengths.argmin())
            notices += about_padding(declared, reference, lined_up, read_feeds(feeds, shortest, shortest + 1))
        return MapWithFeeds(without_copies(declared, sample), reference, feeds, count, notices, lengths)

    def _fit(self) -> tuple[_Attempt, Map, Sequences]:
        """Fit the points to the model with their mask, if it has one that is about padding."""
        given = {name: self._dataset.array(name) for name in self._others} if self._dataset else {}
        rows = self._rows(None)
        count = self._count({self._port.name: rows, **given})
        if self._at_input:
            # The points say nothing of the model's own input.
            shape = self._shape(layouts(self._port, self._request.input_shape)[0], ())
            rows = zeros(rows.count, shape, np.int64 if _takes_integers(self._port) else np.float32)
        line_up = partial(Sequences, self._model.inputs, self._port, rows, given, count, width=self._padded_to)
        lined_up = line_up(0)
        if lined_up.mask and lined_up.is_in_doubt:
            plain = fit(self._model, self._attempts(lined_up, is_masked=False), self._dtype)[1]
            lined_up = line_up(padding_value(plain, lined_up.mask))
        if lined_up.positions and lined_up.has_padding:
            lined_up.positions.refuse_empty(lined_up.mask if lined_up.positions.is_given else None)
        attempts = self._attempts(lined_up, lined_up.has_padding, may_trim=self._padded_to is None)
        attempt, found = fit(self._model, attempts, self._dtype)
        if (padding := attempt.selection.padding) and padding.trims and lined_up.positions:
            try:
                for row in lined_up.positions.trial_rows():
                    found.cut_at(read_feeds(attempt.feeds, row, row + 1))
            except StretchmapError as error:
                # The file does not say so, but its length is fixed.
                if error.code != "invalid_dataset":
                    raise
                attempt, found = fit(self._model, self._attempts(lined_up, True, may_trim=False), self._dtype)
        return attempt, found, lined_up

    def _count(self, rows: Mapping[str, Rows]) -> int:
        counts, points = {each.count for each in rows.values()}, self._points
        if len(counts) > 1:
            lengths = ", ".join(f"{name!r} has {each.count:,}" for name, each in rows.items())
            raise StretchmapError("shape_mismatch", f"Each input needs one row for each point, but {lengths}.")
        return min(counts | {points.limit} if isinstance(points, DatasetPoints) and points.limit else counts)

    def _attempts(
        self, lined_up: Sequences, is_masked: bool, may_trim: bool = True
    ) -> Iterator[_Attempt | StretchmapError]:
        """Each way of feeding the model, or why the points do not fit it."""
        port, request = self._port, self._request
        pool = None if request.pool == "none" else request.pool
        others = [self._other(each, lined_up) for each in self._model.inputs if each.name in lined_up.others]
        for layout, combination in _combinations(layouts(port, request.input_shape), others):
            feeds = {feed.name: feed for _, feed in combination}
            chosen = {port.name: layout, **{feed.name: own for own, feed in combination}}
            selection = Selection(
                port.name,
                chosen,
                request.input,
                request.output,
                pool=pool,
                normalize=bool(request.normalize),
                spread=request.metric.spread,
            )
            try:
                if self._at_input:
                    blank = arbitrary((1, *self._shape(layout)), port.dtype or port.likely_dtype)
                    found = [_Attempt(replace(selection, blank=blank), read_feeds(feeds, 0, 1), feeds, [])]
                else:
                    rows, notices = self._prepared_rows(layout, lined_up.rows if lined_up.positions else None)
                    variants = [{port.name: Feed(port.name, rows, each), **feeds} for each in self._dtypes(rows)]
                    found = [_Attempt(selection, read_feeds(each, 0, 1), each, notices) for each in variants]
            except StretchmapError as error:
                if error.code != "shape_mismatch":
                    raise
                yield error
            else:
                for each in found:
                    yield from self._masked(each, lined_up, may_trim) if is_masked else [each]

    def _masked(self, attempt: _Attempt, lined_up: Sequences, may_trim: bool) -> list[_Attempt]:
        """The attempt with the mask, on the longest point: at its own length if that may work, then padded."""
        positions, blank = lined_up.positions, attempt.selection.blank
        assert positions is not None
        feeds, longest = {**attempt.feeds, MASK: Feed(MASK, positions.kept, torch.bool)}, int(positions.counts.argmax())
        shapes = {self._port.name: lined_up.rows.shape} | {name: feed.rows.shape for name, feed in feeds.items()}
        sample, paddings = (
            read_feeds(feeds, longest, longest + 1),
            lined_up.paddings(shapes, may_trim and blank is None),
        )
        masked = [
            _Attempt(replace(attempt.selection, padding=each), sample, feeds, attempt.notices) for each in paddings
        ]
        return masked or [attempt]

    def _prepared_rows(self, layout: Layout, lined_up: Rows | None) -> tuple[Rows, list[Notice]]:
        wanted = self._shape(layout) if isinstance(self._points, NormalPoints) else layout.sample
        rows, notices = prepare(lined_up or self._rows(wanted), self._request.preprocess, wanted)
        traced = self._port.example_shape
        reordered = traced is not None and sorted(rows.shape) == sorted(traced[1:]) and rows.shape != traced[1:]
        # With a channel axis, a text that is too long for the model would run, with every token at position 0.
        are_tokens = lined_up is not None and _takes_integers(self._port) and len(rows.shape) == 1
        if layout.sample is None and (reordered or (layout.channel and (are_tokens or len(rows.shape) > 2))):
            raise StretchmapError("shape_mismatch", f"Points of shape {show(rows.shape)} do not fit the model.")
        return rows, notices

    def _rows(self, shape: tuple[int | None, ...] | None) -> Rows:
        points = self._points
        match points:
            case ValuePoints():
                return ArrayRows(np.array(points.values))
            case GridPoints():
                return GridRows(points.grid)
            case NormalPoints():
                return NormalRows(points.normal.count, tuple(size or 1 for size in shape or ()), self._request.seed)
        # A slice comes here as the dataset that it is cut through.
        assert isinstance(points, DatasetPoints)
        assert self._dataset is not None
        prefer = self._request.input if self._at_input else self._port.name
        return self._dataset.points(points.array, points.columns, self._labels, prefer=prefer, exclude=self._others)

    def _shape(self, layout: Layout, otherwise: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """The shape of a sample where no points show it."""
        if layout.concrete is not None:
            return layout.concrete
        if self._port.likely_shape and (likely := Layout(self._port.likely_shape[1:]).concrete):
            return likely
        if self._at_input and _takes_integers(self._port) and not isinstance(self._points, NormalPoints):
            embedded = self._rows(None).shape
            if len(embedded) == 2:
                return embedded[:1]
        if otherwise is not None:
            return otherwise
        declared = "no shape" if self._port.shape is None else f"the shape {show(self._port.shape)}"
        raise StretchmapError(
            "shape_mismatch",
            f"The model declares {declared} for {self._port.name!r}, and the points do not show the size of a sample. "
            "Set `input_shape` to the shape of one sample, without the batch axis.",
        )

    def _dtypes(self, rows: Rows) -> list[torch.dtype]:
        if self._port.dtype is not None:
            return [self._port.dtype if _takes_integers(self._port) else self._dtype]
        # Whole numbers may be pixels or token ids. Only the model can tell.
        first = rows.read(0, 1)
        if not (first == np.rint(first)).all():
            return [self._dtype]
        return [torch.int64, self._dtype] if _takes_integers(self._port) else [self._dtype, torch.int64]

    def _other(self, port: Port, lined_up: Sequences) -> list[tuple[Layout, Feed]]:
        """The ways in which the rows of the same name could feed `port`."""
        stored, misfit, found = lined_up.others[port.name], None, []
        dtype = port.dtype or {"f": self._dtype, "b": torch.bool}.get(stored.dtype.kind, torch.int64)
        dtype = self._dtype if dtype.is_floating_point else dtype
        if port.name in lined_up.constants:
            return [(Layout(stored.shape, batch_axis=None), Feed(port.name, stored, dtype))]
        # One number for each point is a label or a time step before it is a feature.
        scalars = [Layout(())] if port.shape is None and port.example_shape is None and not stored.shape else []
        for layout in [*scalars, *(each for each in layouts(port) if not each.channel)]:
            try:
                rows = prepare(stored, None, layout.sample)[0]
            except StretchmapError as error:
                misfit = misfit or error
            else:
                found.append((layout, Feed(port.name, rows, dtype)))
        if not found:
            raise StretchmapError("shape_mismatch", f"For the model's input {port.name!r}: {misfit}")
        return found

    def _cautions(self, declared: Map) -> Iterator[Notice]:
        if isinstance(self._points, NormalPoints):
            yield Notice(
                "synthetic_points",
                f"The points are standard normal noise ({declared.first.branch.input_dim} values in each), not data. "
                "Unless the input is a latent space with that prior, the geometry on real data may be very different.",
            )
        if self._dtype == torch.float32 and self._model.float_types == {torch.float64}:
            yield Notice(
                "precision_reduced",
                'The weights are float64, but the model was analysed in float32. Set "precision": "float64".',
            )


def _combinations(
    main: Sequence[Layout], others: Sequence[Sequence[tuple[Layout, Feed]]]
) -> Iterator[tuple[Layout, Sequence[tuple[Layout, Feed]]]]:
    for layout in main:
        # Inputs of one model tend to share their batch size and its axis.
        def unlikeness(option: tuple[Layout, Feed], like: Layout = layout) -> tuple[bool, bool]:
            return option[0].copies != like.copies, option[0].batch_axis != like.batch_axis

        ranked = [sorted(options, key=unlikeness) for options in others]
        for combination in itertools.islice(itertools.product(*ranked), _MOST_COMBINATIONS):
            yield layout, combination


def _takes_integers(port: Port) -> bool:
    dtype = port.dtype or port.likely_dtype
    return dtype is not None and not dtype.is_floating_point
