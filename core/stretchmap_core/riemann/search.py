"""Finds shortest paths from every first guess that the data offers, on the data if that is asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stretchmap_core.riemann.curves import Curves, Measured, measure, polylines
from stretchmap_core.riemann.density import OnData
from stretchmap_core.riemann.evaluator import MapEvaluator
from stretchmap_core.riemann.geodesics import Geodesic, shortest_paths
from stretchmap_core.riemann.neighbours import NeighbourGraph
from stretchmap_core.spec.errors import StretchmapError

_GRAPH_POINTS = 1000


class Search:
    """`guide` is the evaluator whose lengths are minimised. Those that are given out are always the map's own."""

    def __init__(
        self, evaluator: MapEvaluator, reference: Tensor | None, stays_on_data: bool, seed: int, most_segments: int
    ) -> None:
        """`reference` holds finite [n, d] points, if there are any."""
        self._evaluator, self.guide, self._most_segments, self.graph = evaluator, evaluator, most_segments, None
        if stays_on_data:
            if reference is None or (reference == reference[0]).all():
                raise StretchmapError(
                    "invalid_dataset", "`stay_on_data` needs `points` that show where the data lies. Give two or more."
                )
            self.guide = OnData(evaluator, reference, seed)
        # On a line there is only one way to go.
        if reference is not None and evaluator.input_dim > 1:
            chosen = np.random.default_rng(seed).permutation(len(reference))[:_GRAPH_POINTS]
            self.graph = NeighbourGraph(self.guide, reference[chosen])

    def between(
        self,
        ends: Tensor,
        straight: Sequence[Measured] | None = None,
        rivals: tuple[Curves, Mapping[int, Measured]] | None = None,
    ) -> list[Geodesic | None]:
        """As `shortest_paths`, for [pairs, 2, d] ends. `straight` and `rivals` have the map's own lengths."""
        is_plain, one = self.guide is self._evaluator, torch.arange(1)
        if straight is None or not is_plain:
            straight = measure(self.guide, polylines(ends), torch.arange(len(ends)))
        routes = self.graph.routes(ends) if self.graph else ()
        found = shortest_paths(self.guide, ends, straight, routes, rivals if is_plain else None, self._most_segments)
        if is_plain:
            return found
        return [path and replace(path, measured=measure(self._evaluator, path.curve, one)[0]) for path in found]
