"""A graph that joins each point to its near neighbours, by edges that are as long as their images."""

from dataclasses import dataclass

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor

from stretchmap_core.riemann.evaluator import MapEvaluator
from stretchmap_core.riemann.neighbours import nearest

_FEWEST_EDGES, _LATENT_EDGES = 30, 10
_SKETCH_SIZE, _SKETCH_POINTS = 128, 512
_POINTS_AT_ONCE, _EDGES_AT_ONCE = 1024, 1 << 15
# An edge whose two halves are this much longer than its chord bends, and is measured again in more pieces.
_BENT, _PIECES = 1.1, 8


def sketch(evaluator: MapEvaluator, points: Tensor) -> Tensor:
    """The outputs along their widest axes, as [n, at most 128]. Distances between them are chords, or a little less."""
    some = evaluator.values(points[:: -(-len(points) // _SKETCH_POINTS)])
    middle, towards = some.median(0).values, evaluator.ruler.towards
    axes = torch.linalg.svd(towards(middle, some), full_matrices=False).Vh[:_SKETCH_SIZE].T
    return torch.cat([towards(middle, evaluator.values(each)) @ axes for each in points.split(_POINTS_AT_ONCE)])


@dataclass(frozen=True)
class Graph:
    lengths: "scipy.sparse.csr_array"
    """Symmetric, [n, n]."""
    costs: "scipy.sparse.csr_array"
    """The same edges as the search measures them, which differs for paths that stay on the data."""

    @classmethod
    def of(cls, evaluator: MapEvaluator, guide: MapEvaluator, points: Tensor, outputs: Tensor, listed: int) -> "Graph":
        """Each point gets those with the nearest `outputs`, which are the likeliest to be near along a path too."""
        count = len(points)
        near = [nearest(outputs, min(max(_FEWEST_EDGES, 2 * listed), count - 1))]
        near.append(nearest(points, min(_LATENT_EDGES, count - 1)))
        targets = torch.cat(near, 1).numpy()
        pairs = np.stack([np.repeat(np.arange(count), targets.shape[1]), targets.ravel()])
        pairs = np.unique(np.sort(_connected(pairs, points), 0), axis=1)

        def measured(by: MapEvaluator) -> "scipy.sparse.csr_array":
            pieces = torch.from_numpy(pairs.T).split(_EDGES_AT_ONCE)
            lengths = torch.cat([_lengths(by, points[each]) for each in pieces]).numpy()
            # SciPy takes a length of 0 for a missing edge.
            lengths = np.maximum(np.nan_to_num(lengths, nan=np.inf, posinf=np.inf), np.finfo(float).tiny)
            both = np.concatenate([pairs, pairs[::-1]], 1)
            return scipy.sparse.csr_array((np.tile(lengths, 2), tuple(both)), (count, count))

        lengths = measured(evaluator)
        return cls(lengths, lengths if guide is evaluator else measured(guide))

    def routes_from(self, sources: NDArray[np.int64]) -> Tensor:
        """[sources, n]: the length of the cheapest route to each point, or infinity where there is none."""
        if self.costs is self.lengths:
            return torch.from_numpy(scipy.sparse.csgraph.dijkstra(self.costs, indices=sources))
        costs, before = scipy.sparse.csgraph.dijkstra(self.costs, indices=sources, return_predecessors=True)
        own = np.broadcast_to(np.arange(costs.shape[1]), costs.shape)
        before = np.where(before < 0, own, before)
        lengths = self.lengths[before.ravel(), own.ravel()].reshape(costs.shape)
        # Each round doubles the part of its route that a point has added up.
        for _ in range(costs.shape[1].bit_length()):
            lengths, before = lengths + np.take_along_axis(lengths, before, 1), np.take_along_axis(before, before, 1)
        return torch.from_numpy(np.where(np.isinf(costs), np.inf, lengths))

    def nearest(self, count: int) -> tuple[Tensor, Tensor]:
        """The [n, count] shortest edges of each point: their lengths, and where they lead."""
        edges = self.lengths.tocoo()
        order = np.lexsort((edges.data, edges.row))[self.lengths.indptr[:-1, None] + np.arange(count)]
        return torch.from_numpy(edges.data[order]), torch.from_numpy(edges.col[order]).long()


def _lengths(evaluator: MapEvaluator, ends: Tensor, pieces: int = 2) -> Tensor:
    times = torch.linspace(0, 1, pieces + 1, dtype=torch.float64)[:, None]
    fine, coarse = (each.sum(1) for each in evaluator.chords_twice(ends[:, :1].lerp(ends[:, 1:], times)))
    lengths = fine + (fine - coarse).clamp_min(0) / 3
    if pieces < _PIECES and (bent := fine > _BENT * coarse).any():
        lengths[bent] = _lengths(evaluator, ends[bent], _PIECES)
    return lengths


def _connected(pairs: NDArray[np.int64], points: Tensor) -> NDArray[np.int64]:
    """The [2, edges] pairs, with more that join each cluster to the one nearest to it, until all are joined."""
    while True:
        joined = scipy.sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (len(points),) * 2)
        count, clusters = scipy.sparse.csgraph.connected_components(joined, directed=False)
        if count == 1:
            return pairs
        bridges = []
        for cluster in np.argsort(np.bincount(clusters))[:-1]:
            inside, outside = np.flatnonzero(clusters == cluster), np.flatnonzero(clusters != cluster)
            end = inside[0]
            # Going back and forth between the two finds their nearest points, or nearly.
            for _ in range(3):
                other = outside[int((points[outside] - points[end]).square().sum(1).argmin())]
                end = inside[int((points[inside] - points[other]).square().sum(1).argmin())]
            bridges.append((end, other))
        pairs = np.concatenate([pairs, np.array(bridges).T], 1)
