"""Reference points: how far a path is from them, and routes that stay among them."""

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor

from stretchmap_core.riemann.evaluator import MapEvaluator
from stretchmap_core.spec.arrays import Floats

_NEIGHBOURS = 8
_BLOCK_ELEMENTS = 1 << 22
_MEASURED_POINTS = 500
# Data on a thin curve or sheet has almost no gaps, yet a path this near it, as a share of its spread, still follows it.
_LEAST_REACH = 0.1


def distances_to_nearest(points: Tensor, reference: Tensor) -> Tensor:
    """Return the distance from each of the [..., d] points to the nearest of the [n, d] reference points.

    It compares all pairs by one matrix product, since a k-d tree does not help in many dimensions.
    """
    centre, rows = reference.mean(0), points.reshape(-1, points.shape[-1])
    centred = reference - centre
    halves = centred.square().sum(1) / 2
    # The product only picks the neighbour. Its distance is taken directly, so that 0 comes out as 0.
    blocks = (rows - centre).split(max(1, _BLOCK_ELEMENTS // len(reference)))
    closest = torch.cat([torch.addmm(halves, block, centred.T, alpha=-1).argmin(1) for block in blocks])
    distances: Tensor = (rows - reference[closest]).norm(dim=1)
    return distances.reshape(points.shape[:-1])


def nearest(points: Tensor, count: int) -> Tensor:
    """[n, count]: the positions of the others that are nearest to each of the [n, d] points, the nearest first."""
    centred = points - points.mean(0)
    halves, found = centred.square().sum(1) / 2, []
    for rows in torch.arange(len(points)).split(max(1, _BLOCK_ELEMENTS // len(points))):
        apart = torch.addmm(halves, centred[rows], centred.T, alpha=-1)
        apart[torch.arange(len(rows)), rows] = torch.inf
        found.append(apart.topk(count, largest=False).indices)
    return torch.cat(found)


def reach_of(reference: Tensor) -> float:
    """How far from the nearest of the [n, d] points a place still counts as inside the data.

    That is the distance within which 95% of the points themselves have another, so it follows their density and units.
    """
    distinct = reference.unique(dim=0)
    if len(distinct) < 2:
        return torch.inf
    chosen = distinct[:: -(-len(distinct) // _MEASURED_POINTS)]
    blocks = chosen.split(max(1, _BLOCK_ELEMENTS // len(distinct)))
    # The nearest of all is the point itself.
    gaps = torch.cat([_distances(block, distinct).topk(2, largest=False).values[:, 1] for block in blocks])
    return max(float(gaps.quantile(0.95)), _LEAST_REACH * float(distinct.var(0, correction=0).sum().sqrt()))


class NeighbourGraph:
    """A graph of reference points, whose shortest routes are starting guesses for geodesics.

    Each point is joined to those nearest to it in the input space, and a minimum spanning tree ties together clusters
    that have no neighbours in common. An edge is as long as its image under the map.
    """

    def __init__(self, evaluator: MapEvaluator, points: Tensor) -> None:
        self._evaluator, self._points = evaluator, points
        apart = _distances(points, points)
        # SciPy takes a distance of 0 for a missing edge.
        candidates = scipy.sparse.csr_array(apart.clamp_min(torch.finfo(apart.dtype).tiny).triu(1).numpy())
        joined = scipy.sparse.csgraph.minimum_spanning_tree(candidates, overwrite=True).toarray() > 0
        near = apart.topk(min(_NEIGHBOURS + 1, len(points)), largest=False).indices.numpy()
        joined[np.arange(len(points))[:, None], near] = True
        first, second = np.triu(joined | joined.T, 1).nonzero()
        lengths = self._lengths(points[first], points[second]) if len(first) else np.empty(0)
        self._edges = scipy.sparse.csr_array((lengths, (first, second)), joined.shape)

    def routes(self, ends: Tensor) -> list[Tensor | None]:
        """For each of the [pairs, 2, d] ends, return the corners [n, d] of the shortest route along the graph.

        A route includes its ends, each of which joins the graph at one of its nearest points. It is None if the map
        is not finite somewhere on every route.
        """
        flat, count = ends.flatten(0, 1), min(_NEIGHBOURS, len(self._points))
        near = _distances(flat, self._points).topk(count, largest=False).indices.numpy().reshape(-1, 2, count)
        ramps = self._lengths(flat.repeat_interleave(count, 0), self._points[near.ravel()]).reshape(near.shape)
        return [self._route(*each) for each in zip(ends, near, ramps, strict=True)]

    def _route(self, ends: Tensor, near: NDArray[np.int64], ramps: Floats) -> Tensor | None:
        """`near` [2, k] holds the points nearest to each end, and `ramps` the lengths of the edges to them."""
        lengths, before = scipy.sparse.csgraph.dijkstra(self._edges, False, near[0], return_predecessors=True)
        totals = ramps[0, :, None] + lengths[:, near[1]] + ramps[1]
        if totals.min() == np.inf:
            return None
        on, off = np.unravel_index(totals.argmin(), totals.shape)
        way = [near[1, off]]
        while before[on, way[0]] >= 0:
            way.insert(0, before[on, way[0]])
        return torch.cat([ends[:1], self._points[np.array(way)], ends[1:]])

    def _lengths(self, starts: Tensor, stops: Tensor) -> Floats:
        # With the midpoint, an edge cannot leap over a ridge for free.
        chords = self._evaluator.chords(torch.stack([starts, starts.lerp(stops, 0.5), stops], 1))
        return chords.sum(1).nan_to_num(torch.inf, torch.inf).numpy()


def _distances(left: Tensor, right: Tensor) -> Tensor:
    centre = right.mean(0)
    return torch.cdist(left - centre, right - centre)
