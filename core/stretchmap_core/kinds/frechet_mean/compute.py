"""The frechet_mean analysis: the place from which the points are, on average, least far along shortest paths."""

import itertools
import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stretchmap_core.kinds.frechet_mean.findings import mean_findings
from stretchmap_core.kinds.frechet_mean.plots import plot_mean
from stretchmap_core.kinds.frechet_mean.spec import FrechetMeanRequest, FrechetMeanResult
from stretchmap_core.kinds.frechet_mean.star import GRIDS, ROUNDS, Star
from stretchmap_core.measure.runtime import Output, Runtime
from stretchmap_core.riemann.curves import at_constant_speed, measure, splines
from stretchmap_core.riemann.evaluator import MapEvaluator
from stretchmap_core.riemann.geodesics import TOLERANCE, halved, through
from stretchmap_core.riemann.latents import Latents
from stretchmap_core.riemann.limits import finest_grid, path_work, refuse_too_many
from stretchmap_core.riemann.neighbours import distances_to_nearest, reach_of
from stretchmap_core.riemann.search import Search
from stretchmap_core.spec.errors import Notice, StretchmapError

_MOST_POINTS, _CHECKED_PATHS, _CANDIDATES = 1000, 32, 256


def compute(request: FrechetMeanRequest, runtime: Runtime) -> Output:
    """Move a centre among the points until it settles, and test its paths against a fresh search."""
    latents = Latents.open(
        runtime, request, lambda loaded: path_work(min(loaded.count, _MOST_POINTS))(loaded), fewest=1
    )
    evaluator, chosen = latents.space.evaluator, latents.some(_MOST_POINTS, request.seed)
    points, total, rounds = latents.points[chosen], len(GRIDS) * ROUNDS + 1, itertools.count(1)
    refuse_too_many(runtime.limits, latents.loaded, len(points), 0)
    runtime.progress(0, total)
    search = Search(
        evaluator, latents.points, request.stay_on_data, request.seed, finest_grid(runtime.limits, latents.loaded)
    )

    def on_round() -> None:
        runtime.progress(min(next(rounds), total - 1), total)

    star = Star(search.guide, _first_paths(search, points, request.stay_on_data))
    star.settle(GRIDS[-1], on_round)
    checked = torch.arange(len(points))[:: -(-len(points) // _CHECKED_PATHS)]
    distances, gain = _distances(evaluator, search, star, checked)
    if gain > TOLERANCE and len(checked) == len(points):
        # The few paths have been replaced by the shorter ones, so the centre has further to go.
        star.settle(GRIDS[-1], on_round)
        distances, gain = _distances(evaluator, search, star, checked)
    if not distances.isfinite().all():
        raise _no_path()
    runtime.progress(total, total)

    mean, average = star.nodes[0, 0], points.mean(0)
    (between,) = search.between(torch.stack([mean, average])[None])
    result = FrechetMeanResult(
        map=latents.loaded.describe("gauss_newton", latents.facts.depth, latents.facts.device),
        checks=latents.facts.checks,
        mean=mean.tolist(),
        variance=float(distances.square().mean()),
        converged=star.residual <= TOLERANCE and gain <= TOLERANCE,
        residual=star.residual if math.isfinite(star.residual) else 1.0,
        count=len(points),
        latent_mean=average.tolist(),
        latent_mean_distance=between.measured.length if between else None,
        warnings=latents.notices,
    )
    result.warnings += _cautions(result, gain, latents.points, request.stay_on_data)
    result.findings = mean_findings(result)
    each = np.full(len(latents.points), np.nan)
    each[chosen.numpy()] = distances.numpy()
    draw = partial(plot_mean, star.nodes.numpy(), distances.numpy(), result)
    return Output(result, latents.archives(distance=latents.for_all(each)), draw)


def _first_paths(search: Search, points: Tensor, stays_on_data: bool) -> Tensor:
    """From the point that is nearest to the others by its chords: straight, or else along the neighbour graph."""
    guide, candidates = search.guide, points[:: -(-len(points) // _CANDIDATES)]
    values = guide.values(candidates)
    centre = candidates[torch.stack([guide.squares(each, values).sum() for each in values]).argmin()]
    ends = torch.stack([centre.expand_as(points), points], 1)
    routes = search.graph.routes(ends) if search.graph and stays_on_data else [None] * len(ends)
    curves = through([pair if route is None else route for pair, route in zip(ends, routes, strict=True)])
    measured = measure(guide, curves, everything := torch.arange(len(ends)))
    if not all(each.length >= 0 for each in measured):
        raise _no_path()
    # A coarse path could leap over a gap in the data.
    return at_constant_speed(curves, everything, measured, GRIDS[-1 if stays_on_data else 0] + 1)


def _distances(evaluator: MapEvaluator, search: Search, star: Star, checked: Tensor) -> tuple[Tensor, float]:
    """The lengths of the star's paths, and the share of the `checked` ones' that a fresh search saves.

    A path that it finds shorter takes the old one's place.
    """
    curves = splines(star.nodes, halved(search.guide, star.nodes)[0])
    lengths = star.nodes.new_tensor([each.length for each in measure(evaluator, curves, torch.arange(len(star.nodes)))])
    before = lengths[checked].sum()
    costs = [each.length for each in measure(search.guide, curves, checked)]
    for row, cost, path in zip(checked, costs, search.between(star.nodes[checked][:, [0, -1]]), strict=True):
        if path and not measure(search.guide, path.curve, torch.arange(1))[0].length >= cost:
            lengths[row], star.nodes[row] = path.measured.length, path.points(star.nodes.shape[1])
    return lengths, float((1 - lengths[checked].sum() / before).abs().nan_to_num(0))


def _cautions(result: FrechetMeanResult, gain: float, points: Tensor, stays_on_data: bool) -> list[Notice]:
    notices, usable = [], len(points)
    away, reach = float(distances_to_nearest(points.new_tensor(result.mean), points)), reach_of(points)
    if away > 2 * reach:
        message = (
            f"The mean lies outside the data: {away:.3g} from the nearest point, while nearly all points have another "
            f"within {reach:.3g}. A decoder was not trained there. That happens around a hole in the data, and along "
            f"latents that it does not use.{' Set `stay_on_data`.' * (not stays_on_data)}"
        )
        notices.append(Notice("leaves_data", message))
    if not result.converged:
        message = (
            f"The mean did not settle: its next step is {result.residual:.1%} of the points' spread, and a fresh "
            f"search changed the lengths of its paths by {gain:.1%}. That happens at ReLU creases, and where paths can "
            f"go either way around a ridge. The variance is that of real paths."
        )
        notices.append(Notice("not_converged", message))
    if usable > result.count:
        message = (
            f"This is the mean of {result.count:,} of the {usable:,} points, drawn by `seed`. That of all lies about "
            f"{result.count**-0.5:.0%} of their spread away. The others have no distance in samples.npz."
        )
        notices.append(Notice("subsampled", message))
    return notices


def _no_path() -> StretchmapError:
    return StretchmapError(
        "no_path",
        "On the way from the middle to some point, the map's output is NaN, infinite or outside the metric's range. "
        "Set `stay_on_data`, or choose closer points.",
    )
