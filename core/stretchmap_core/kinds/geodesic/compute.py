"""The geodesic analysis: compares the straight line, the great circle and the shortest path between pairs of points."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stretchmap_core.kinds.geodesic.findings import geodesic_findings
from stretchmap_core.kinds.geodesic.plots import geodesic_plots
from stretchmap_core.kinds.geodesic.spec import (
    GeodesicPath,
    GeodesicRequest,
    GeodesicResult,
    OffManifold,
    PairPaths,
    Path,
)
from stretchmap_core.kinds.geodesic.summary import length_ratio, summarise_paths
from stretchmap_core.measure.classifier import notices_of
from stretchmap_core.measure.loading import MapWithPoints
from stretchmap_core.measure.point_pass import verify
from stretchmap_core.measure.runtime import Output, Runtime
from stretchmap_core.measure.summaries import about_tails
from stretchmap_core.riemann.curves import LENGTH_TOLERANCE, Measured, great_circles, measure, polylines, uniform
from stretchmap_core.riemann.geodesics import SETTLED, TOLERANCE, Geodesic, LogMap, log_maps
from stretchmap_core.riemann.input_space import InputSpace, about_held_tensors, open_at
from stretchmap_core.riemann.latents import open_among
from stretchmap_core.riemann.limits import finest_grid, path_work, refuse_too_many
from stretchmap_core.riemann.neighbours import distances_to_nearest, reach_of
from stretchmap_core.riemann.path_plots import KINDS
from stretchmap_core.riemann.reporting import rounded_points, warn_of_paths
from stretchmap_core.riemann.search import Search
from stretchmap_core.spec.arrays import Floats
from stretchmap_core.spec.errors import Notice, StretchmapError

_PAIRS_AT_ONCE = 32
# Where a geodesic is tested for lying outside the data, whatever `samples` is, and the share that earns a warning.
_TESTED_POINTS = 51
_MOST_OUTSIDE = 0.4
# A chord under this many eps of the values is mostly their rounding.
_ROUNDING_IN_EPS = 1000


@dataclass(frozen=True)
class _Traced:
    """One path, with what the result leaves out."""

    path: Path
    points: Tensor
    speeds: Tensor
    is_settled: bool


@dataclass(frozen=True)
class _Pair:
    """The result for one pair of ends, with what the warnings and the arrays need besides."""

    result: PairPaths
    traced: dict[str, _Traced | None]
    has_great_circle: bool
    is_regular: bool
    log_map: LogMap | None


def compute(request: GeodesicRequest, runtime: Runtime) -> Output:
    """Trace the three paths between each pair, given or drawn from the points, and summarise how they compare."""
    count = len(request.pairs or ()) or request.pair_count or 0
    space, loaded, reference = _open(runtime, request, count)
    runtime.progress(0, count)
    usable = None if reference is None else reference.isfinite().all(1).nonzero()[:, 0]
    rows = None
    if request.pairs:
        ends = torch.from_numpy(np.reshape(request.pairs, (count, 2, -1)))
    else:
        assert reference is not None
        assert usable is not None
        rows = usable[_draw_pairs(len(usable), count, request.seed)]
        ends = reference[rows]
    space.refuse_unusable(ends, "ends")
    facts = verify(loaded, request.seed, runtime.limits.memory_bytes)

    finite = None if reference is None else reference[usable]
    tracer, pairs = _Tracer(space, request, finite, finest_grid(runtime.limits, loaded)), []
    for group in ends.split(_PAIRS_AT_ONCE):
        pairs += tracer.pairs(group)
        runtime.progress(len(pairs), count)
    _refuse_nothing_found(pairs)
    for pair, (first, second) in zip(pairs, [] if rows is None else rows.tolist(), strict=False):
        pair.result.rows = first, second

    summary = summarise_paths([pair.result for pair in pairs])
    notices = [*facts.notices, *notices_of(space.loaded), *loaded.notices, *_about_paths(pairs)]
    if reference is not None and finite is not None:
        notices += about_held_tensors(space, loaded)
        if lost := len(reference) - len(finite):
            notices.append(Notice("non_finite", f"{lost:,} reference points hold NaN or infinity, and are left out."))
    if summary.rank_correlation is None:
        message = "rank_correlation is null: it needs at least 3 pairs, whose distances are not all the same."
        notices.append(Notice("no_rank_correlation", message))
    result = GeodesicResult(
        map=loaded.describe("gauss_newton", facts.depth, facts.device),
        checks=facts.checks,
        summary=summary,
        paths=[pair.result for pair in pairs],
        warnings=list(dict.fromkeys(notices)),
    )
    result.warnings += about_tails(result)
    result.findings = geodesic_findings(result, request.stay_on_data)
    arrays = _arrays(pairs, request.samples, ends.shape[-1])
    return Output(result, {"paths.npz": arrays}, lambda: geodesic_plots(space, result, arrays, finite))


def _open(runtime: Runtime, request: GeodesicRequest, count: int) -> tuple[InputSpace, MapWithPoints, Tensor | None]:
    """Return the input space, the map with the points to verify it on, and any reference points as [n, d] inputs."""
    work = path_work(count)
    if request.points is None:
        space = open_at(runtime, request, [end for pair in request.pairs or () for end in pair], work)
        refuse_too_many(runtime.limits, space.loaded, count, len(KINDS) * request.samples)
        return space, space.loaded, None
    space, loaded, reference = open_among(runtime, request, request.points, request.labels, work)
    refuse_too_many(runtime.limits, loaded, count, len(KINDS) * request.samples)
    return space, loaded, reference


def _draw_pairs(points: int, count: int, seed: int) -> Tensor:
    """[count, 2]: different pairs of different points, all equally likely."""
    if count > (possible := points * (points - 1) // 2):
        raise StretchmapError(
            "invalid_request",
            f"{points:,} finite points make {possible:,} pairs, and `pair_count` is {count:,}. Ask for fewer.",
        )
    # Pair number k joins the points j < i with k = i (i - 1) / 2 + j.
    drawn = np.random.default_rng(seed).choice(possible, count, replace=False).tolist()
    later = [(1 + math.isqrt(1 + 8 * each)) // 2 for each in drawn]
    return torch.tensor([[each - i * (i - 1) // 2, i] for each, i in zip(drawn, later, strict=True)])


class _Tracer:
    """Finds and measures the paths between pairs of ends, using the reference points if there are any."""

    def __init__(self, space: InputSpace, request: GeodesicRequest, reference: Tensor | None, segments: int) -> None:
        self._space, self._evaluator, self._samples = space, space.evaluator, request.samples
        self._reference, self._is_geodesic = reference, not request.stay_on_data
        self._reach = math.inf if reference is None else reach_of(reference)
        self._search = Search(space.evaluator, reference, request.stay_on_data, request.seed, segments)

    def pairs(self, ends: Tensor) -> list[_Pair]:
        evaluator, everything, times = self._evaluator, torch.arange(len(ends)), uniform(len(ends), self._samples)
        lines, (circles, has_circle) = polylines(ends), great_circles(ends)
        straight, curved = measure(evaluator, lines, everything), everything[has_circle]
        round_about = dict(zip(curved.tolist(), measure(evaluator, circles, curved), strict=True))
        on_lines, on_circles = lines(everything, times), circles(everything, times)
        found = self._search.between(ends, straight, (circles, round_about))
        regular = self._space.has_full_rank(ends[:, 0]).tolist()
        settled = {row: path for row, path in enumerate(found) if path and path.converged and regular[row]}
        # A path that keeps to the data is no geodesic of G, so no first velocity leads along it.
        velocities = (
            dict(zip(settled, log_maps(evaluator, list(settled.values())), strict=True)) if self._is_geodesic else {}
        )
        pairs = []
        for row, path in enumerate(found):
            linear = self._trace(on_lines[row], straight[row])
            spherical = self._trace(on_circles[row], round_about[row]) if row in round_about else None
            geodesic = self._trace(path.points(self._samples), path.measured) if path else None
            shortest = _described(geodesic.path, path, velocities.get(row)) if geodesic and path else None
            if path and shortest and self._reference is not None:
                distances = distances_to_nearest(path.points(_TESTED_POINTS), self._reference)
                shortest.outside_data = float((distances > self._reach).double().mean())
            result = PairPaths(
                latent_distance=math.dist(*ends[row].tolist()),
                geodesic=shortest,
                linear=linear.path if linear else None,
                spherical=spherical.path if spherical else None,
                length_ratio=length_ratio(linear.path if linear else None, shortest),
            )
            traced = {"geodesic": geodesic, "linear": linear, "spherical": spherical}
            pairs.append(_Pair(result, traced, row in round_about, regular[row], velocities.get(row)))
        return pairs

    def _trace(self, points: Tensor, measured: Measured) -> _Traced | None:
        chords = self._evaluator.chords(points[None])[0]
        if not math.isfinite(measured.length + float(chords.sum())):
            return None
        off_manifold = None
        if self._reference is not None:
            distances = distances_to_nearest(points, self._reference)
            off_manifold = OffManifold(mean=float(distances.mean()), max=float(distances.max()))
        speed_cv = float(chords.std(correction=0) / chords.mean()) if chords.any() else None
        path = Path(length=measured.length, speed_cv=speed_cv, points=rounded_points(points), off_manifold=off_manifold)
        rounding = _ROUNDING_IN_EPS * torch.finfo(torch.float64).eps * self._evaluator.values(points[0]).norm()
        is_drowned = 0 < measured.length < len(measured.chords) * rounding
        return _Traced(path, points, chords * len(chords), measured.error <= 3 * LENGTH_TOLERANCE and not is_drowned)


def _described(path: Path, found: Geodesic, log_map: LogMap | None) -> GeodesicPath:
    return GeodesicPath(
        **dict(path),
        converged=found.converged,
        iterations=found.iterations,
        residual=found.residual if math.isfinite(found.residual) else None,
        grid_error=found.grid_error,
        log_map=log_map.velocity.tolist() if log_map and log_map.velocity.isfinite().all() else None,
    )


def _refuse_nothing_found(pairs: Sequence[_Pair]) -> None:
    if not any(pair.result.geodesic for pair in pairs):
        raise StretchmapError(
            "no_path",
            "On every path that was tried, the map's output is somewhere NaN, infinite or outside the metric's range. "
            "Choose closer ends, or give reference `points` that lead around that region.",
        )


def _about_paths(pairs: Sequence[_Pair]) -> list[Notice]:
    def lacks(pair: _Pair, kind: str) -> bool:
        return pair.traced[kind] is None and (kind != "spherical" or pair.has_great_circle)

    geodesics = [pair.result.geodesic for pair in pairs]
    return [
        *warn_of_paths(
            "not_converged",
            [bool(each and not each.converged) for each in geodesics],
            f"The geodesic did not converge for {{paths}}: its residual or its grid error is over {TOLERANCE}, as "
            "happens along ReLU creases, folds and jumps of the map. Its length is that of a real path, so the true "
            "distance is no larger, and length_ratio may be too small. Its log_map is null.",
        ),
        *warn_of_paths(
            "non_finite",
            [any(lacks(pair, kind) for kind in KINDS) for pair in pairs],
            "For {paths}, the map's output is NaN, infinite or outside the metric's range between the ends. The lines "
            "that cross such a place are null, and the summary leaves them out.",
        ),
        *warn_of_paths(
            "leaves_data",
            [_leaves_data(pair.result) for pair in pairs],
            f"For {{paths}}, the geodesic runs outside the reference points for over {_MOST_OUTSIDE:.0%} of its way, "
            "or strays far beyond the straight line. It is shortest for the map, but goes where no data has shaped "
            "the map: across a gap, or along latents that the decoder nearly ignores. `stay_on_data` keeps "
            "paths as near to the points as the gaps between them allow.",
        ),
        *warn_of_paths(
            "length_uncertain",
            [any(each and not each.is_settled for each in pair.traced.values()) for pair in pairs],
            "For {paths}, a length did not settle to 0.1% as its grid was refined: the map is very rough there, or the "
            "output changes by little more than its rounding.",
        ),
        *warn_of_paths(
            "log_map_uncertain",
            [bool(pair.log_map and not pair.log_map.is_settled) for pair in pairs],
            f"For {{paths}}, log_map did not settle to {SETTLED:.1%} as its grid was refined, as happens at ReLU kinks "
            "and along latents that the decoder nearly ignores. An exp_map from it can miss the end by more than the "
            "distance between the ends. The geodesic's length and points are not affected.",
        ),
        *warn_of_paths(
            "singular_metric",
            [not pair.is_regular for pair in pairs],
            "At the start of {paths} the metric is singular or not finite: some direction does not move the output. "
            "Many paths may then be equally short, and log_map is null.",
        ),
        *warn_of_paths(
            "zero_length",
            [bool(each and not each.length) for each in geodesics],
            "For {paths}, the output does not move at all, so speed_cv and length_ratio are null.",
        ),
        *warn_of_paths(
            "no_great_circle",
            [not pair.has_great_circle for pair in pairs],
            "For {paths}, the ends are opposite or one is zero, so no one great circle joins them: spherical is null.",
        ),
    ]


def _leaves_data(pair: PairPaths) -> bool:
    if pair.geodesic and (pair.geodesic.outside_data or 0) > _MOST_OUTSIDE:
        return True
    if not (pair.geodesic and pair.geodesic.off_manifold and pair.linear and pair.linear.off_manifold):
        return False
    # With few reference points their gaps are wide, and only this comparison can tell.
    return pair.geodesic.off_manifold.max > pair.linear.off_manifold.max + pair.latent_distance


def _arrays(pairs: Sequence[_Pair], samples: int, d: int) -> dict[str, Floats]:
    """One row for each pair, NaN where a path is null."""
    arrays: dict[str, Floats] = {}
    for kind in KINDS:
        points, speeds = np.full((len(pairs), samples, d), np.nan), np.full((len(pairs), samples - 1), np.nan)
        for row, pair in enumerate(pairs):
            if traced := pair.traced[kind]:
                points[row], speeds[row] = traced.points.numpy(), traced.speeds.numpy()
        arrays |= {f"{kind}_points": points, f"{kind}_speeds": speeds}
    return arrays
