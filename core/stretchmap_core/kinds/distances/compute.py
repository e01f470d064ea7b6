"""The distances analysis: exact paths between few points, and a corrected neighbour graph between many."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stretchmap_core.kinds.distances.estimates import Estimator
from stretchmap_core.kinds.distances.findings import distances_findings
from stretchmap_core.kinds.distances.graph import Graph, sketch
from stretchmap_core.kinds.distances.plots import plot_distances
from stretchmap_core.kinds.distances.spec import MOST_LISTED, DistancesRequest, DistancesResult, GraphError
from stretchmap_core.measure.budget import too_large
from stretchmap_core.measure.runtime import Output, Runtime
from stretchmap_core.measure.significance import rank_correlation
from stretchmap_core.measure.tiles import side_by_side
from stretchmap_core.riemann.latents import Latents
from stretchmap_core.riemann.limits import finest_grid, path_work, refuse_too_many
from stretchmap_core.riemann.neighbours import nearest
from stretchmap_core.riemann.search import Search
from stretchmap_core.spec.errors import Notice, StretchmapError

# 268 MB in float32.
_MOST_IN_MATRIX = 8192
_MOST_EXACT = 64
_MOST_GRAPH_INPUTS = 128
# Exact paths: to correct the graph, and to measure what error is left. Their own is about a tenth of the graph's.
_LEARNT, _TESTED, _SEGMENTS = 224, 64, 64
_PAIRS_AT_ONCE, _BLOCK_ELEMENTS, _COMPARED_PAIRS = 32, 1 << 21, 200_000
_LARGE_ERROR = 0.03


@dataclass(frozen=True)
class _Found:
    matrix: Tensor | None
    pairs: Tensor
    """[k, 2]: the positions of pairs whose distances are known, to compare with the latent ones."""
    distances: Tensor
    graph: Graph | None = None
    error: GraphError | None = None
    notices: list[Notice] = field(default_factory=list)


def compute(request: DistancesRequest, runtime: Runtime) -> Output:
    """Find the distances, list each point's neighbours, and compare both with those of the latent space."""

    def is_exact(count: int) -> bool:
        return request.method == "exact" or (request.method == "auto" and count <= MOST_LISTED)

    def paths(count: int) -> int:
        return count * (count - 1) // 2 if is_exact(count) else _LEARNT + _TESTED

    latents = Latents.open(runtime, request, lambda loaded: path_work(paths(loaded.count))(loaded), fewest=2)
    points, count = latents.points, len(latents.points)
    if is_exact(count) and count > _MOST_EXACT:
        raise too_large(f'Exact paths join at most {_MOST_EXACT} points, not {count:,}. Set `method` to "graph".')
    refuse_too_many(runtime.limits, latents.loaded, paths(count), 0)
    segments = min(finest_grid(runtime.limits, latents.loaded), 1 << 30 if is_exact(count) else _SEGMENTS)
    search = Search(latents.space.evaluator, points, request.stay_on_data, request.seed, segments)
    listed = max(1, min(request.neighbours, (count - 1) // 2))
    found = (
        _exactly(search, points, runtime)
        if is_exact(count)
        else _by_graph(search, latents, listed, request.seed, runtime)
    )
    if not found.distances.isfinite().any():
        raise StretchmapError(
            "no_path", "Between all the points, the map's output is somewhere NaN or infinite. Choose closer points."
        )

    lengths, near = _neighbours(found, listed)
    overlap = (near[:, :, None] == nearest(points, listed)[:, None]).any(2).double().mean(1)
    known = found.distances.isfinite()
    latent, geodesic = points[found.pairs[known]].diff(dim=1)[:, 0].norm(dim=1).numpy(), found.distances[known].numpy()
    arrays = {"neighbours": latents.for_all(latents.rows[near].where(lengths.isfinite(), -1), -1)}
    arrays["neighbour_distances"] = latents.for_all(lengths.nan_to_num(torch.nan, torch.nan))
    if found.matrix is not None:
        arrays["matrix"] = latents.for_all(latents.for_all(found.matrix).T)
    is_listed = latents.loaded.count <= MOST_LISTED
    result = DistancesResult(
        map=latents.loaded.describe("exact" if is_exact(count) else "graph", latents.facts.depth, latents.facts.device),
        checks=latents.facts.checks,
        count=count,
        matrix=np.where(np.isnan(arrays["matrix"]), np.array(None), arrays["matrix"]).tolist() if is_listed else None,
        rank_correlation=rank_correlation(latent, geodesic),
        neighbour_overlap=float(overlap.mean()),
        neighbours=listed,
        graph_error=found.error,
        warnings=[*latents.notices, *found.notices],
    )
    if result.rank_correlation is None:
        message = "rank_correlation is null: it needs at least 3 pairs, whose distances are not all the same."
        result.warnings.append(Notice("no_rank_correlation", message))
    if not known.all():
        message = (
            f"{1 - known.double().mean():.1%} of the pairs have no distance, as the map's output is NaN or infinite"
        )
        result.warnings.append(Notice("non_finite", f"{message} somewhere on every way between them that was tried."))
    result.findings = distances_findings(result, request.stay_on_data)
    samples = {
        "neighbour_overlap": latents.for_all(overlap),
        "neighbour_distance": arrays["neighbour_distances"].mean(1),
    }
    archives = latents.archives(**samples) | {"distances.npz": arrays}
    return Output(result, archives, partial(plot_distances, latent, geodesic, points.numpy(), overlap.numpy(), result))


def _paths(search: Search, ends: Tensor, progress: Callable[[int], None]) -> tuple[Tensor, int]:
    """The shortest paths' lengths between [k, 2, d] ends, NaN where none was found, and how many did not settle."""
    found = []
    for group in ends.split(_PAIRS_AT_ONCE):
        found += search.between(group)
        progress(len(found))
    lengths = ends.new_tensor([path.measured.length if path else torch.nan for path in found])
    return lengths, sum(bool(path and not path.converged) for path in found)


def _exactly(search: Search, points: Tensor, runtime: Runtime) -> _Found:
    pairs = torch.triu_indices(len(points), len(points), 1).T
    runtime.progress(0, len(pairs))
    lengths, unsettled = _paths(search, points[pairs], lambda done: runtime.progress(done, len(pairs)))
    matrix = points.new_zeros(len(points), len(points)).index_put_(tuple(pairs.T), lengths)
    message = f"{unsettled} of {len(pairs)} paths did not converge. Their lengths are those of real paths, so the true"
    notices = [Notice("not_converged", f"{message} distances are no larger.")] if unsettled else []
    return _Found(matrix + matrix.T, pairs, lengths, notices=notices)


def _by_graph(search: Search, latents: Latents, listed: int, seed: int, runtime: Runtime) -> _Found:
    evaluator, points, count = latents.space.evaluator, latents.points, len(latents.points)
    if evaluator.input_dim > _MOST_GRAPH_INPUTS:
        raise too_large(
            f"A neighbour graph takes {_MOST_GRAPH_INPUTS} latents, not {evaluator.input_dim:,}. Use 32 points, or set "
            f"`input` to the latent tensor."
        )
    # The matrix is held twice while it is made symmetric, and once more as an artifact.
    has_matrix = count <= _MOST_IN_MATRIX and 16 * count**2 < runtime.limits.memory_bytes
    total, generator = 2 * (_LEARNT + _TESTED), torch.Generator().manual_seed(seed)
    runtime.progress(0, total)
    outputs = sketch(evaluator, points)
    graph, estimator = Graph.of(evaluator, search.guide, points, outputs, listed), Estimator(evaluator, points, outputs)

    first = torch.randint(count, (_LEARNT + _TESTED,), generator=generator)
    second = (first + torch.randint(1, count, first.shape, generator=generator)) % count
    routes = graph.routes_from(first.numpy())
    # Some near pairs among those learnt from, or the correction would be a guess for them.
    near = torch.arange(_LEARNT // 5)
    second[near] = routes[near].argsort(1)[near, torch.randint(1, min(count, 200), near.shape, generator=generator)]
    pairs, routes = torch.stack([first, second], 1), routes[torch.arange(len(first)), second]
    exact = _paths(search, points[pairs], lambda done: runtime.progress(done, total))[0]
    # A route is a real path too, and where the search has gone the long way round a ridge, it is the shorter.
    exact = exact.minimum(routes) if search.guide is evaluator else exact
    estimator.learn(pairs[:_LEARNT], routes[:_LEARNT], exact[:_LEARNT])
    error = _error(estimator(first, second, routes)[_LEARNT:], routes[_LEARNT:], exact[_LEARNT:])

    everything, rows = torch.arange(count), []
    sources = everything if has_matrix else latents.some(_LEARNT, seed)
    blocks = sources.split(max(1, _BLOCK_ELEMENTS // (count * evaluator.input_dim)))

    def estimated(block: Tensor) -> Tensor:
        return estimator(block[:, None], everything[None], graph.routes_from(block.numpy())).float()

    for start in range(0, len(blocks), 8):
        rows += side_by_side([partial(estimated, block) for block in blocks[start : start + 8]])
        runtime.progress(total // 2 + total // 2 * len(rows) // len(blocks), total)
    matrix = torch.cat(rows).nan_to_num_(torch.nan, torch.nan)
    del rows
    down, across = (torch.randint(size, (_COMPARED_PAIRS,), generator=generator) for size in matrix.shape)
    compared = torch.stack([sources[down], across], 1)
    apart = compared[:, 0] != compared[:, 1]
    notices = _about_estimates(error, has_matrix)
    whole = (matrix + matrix.T).div_(2) if has_matrix else None
    return _Found(whole, compared[apart], matrix[down, across][apart].double(), graph, error, notices)


def _error(estimates: Tensor, routes: Tensor, exact: Tensor) -> GraphError | None:
    known = (exact > 0) & routes.isfinite()
    if not known.any():
        return None
    ours, plain = ((each[known] / exact[known] - 1).abs() for each in (estimates, routes))
    median, p95, uncorrected = (
        float(each.quantile(share)) for each, share in ((ours, 0.5), (ours, 0.95), (plain, 0.5))
    )
    return GraphError(pairs=len(ours), median=median, p95=p95, uncorrected_median=uncorrected)


def _about_estimates(error: GraphError | None, has_matrix: bool) -> list[Notice]:
    notices = []
    if error is None or error.median > _LARGE_ERROR or error.p95 > 5 * _LARGE_ERROR:
        size = (
            f"is {error.median:.1%} for the median pair, and {error.p95:.0%} for one in 20" if error else "is unknown"
        )
        message = f"The distances are estimates, and their error {size}. More points make the graph finer, and up to"
        notices.append(Notice("rough_distances", f'{message} {_MOST_EXACT} can have "method": "exact".'))
    if not has_matrix:
        message = "These are too many points for a matrix, so distances.npz has only each point's neighbours."
        notices.append(
            Notice("no_matrix", f"{message} A matrix holds up to {_MOST_IN_MATRIX:,}, if the memory allows.")
        )
    return notices


def _neighbours(found: _Found, count: int) -> tuple[Tensor, Tensor]:
    """The [n, count] distances of each point's nearest neighbours, and their positions."""
    if found.graph is not None:
        # An edge was measured, where the matrix holds an estimate.
        return found.graph.nearest(count)
    assert found.matrix is not None
    lengths, positions = found.matrix.nan_to_num(torch.inf).fill_diagonal_(torch.inf).topk(count, largest=False)
    return lengths, positions
