"""Shortest paths under a pullback metric, coarse to fine.

A chord can leap over a ridge that the path itself must climb. So a length is always measured on a much finer grid
than the one that was optimised, and a path has converged only if the two agree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stretchmap_core.riemann.curves import (
    LENGTH_TOLERANCE,
    Curves,
    Measured,
    at_constant_speed,
    measure,
    polylines,
    splines,
    uniform,
)
from stretchmap_core.riemann.evaluator import MapEvaluator
from stretchmap_core.riemann.relaxation import FIRST_DAMPING, relax

# For the residual and for the grid error.
TOLERANCE = 1e-2
FEWEST_SEGMENTS, MOST_SEGMENTS = 32, 256
# Work goes on to these where it can.
_RESIDUAL_AIM, _GRID_AIM = 1e-3, 3e-3
COARSE_STEPS, _FINE_STEPS = 12, 30
_POLISH_AIM, _POLISH_STEPS, _POLISH_DAMPING = 1e-6, 15, 1e-6
FIRST_SEGMENTS, _ROUTE_SEGMENTS, _CAREFUL_SEGMENTS = 8, 16, 64
# Another start's path must be shorter by this share to replace one that converged.
_CLEAR_GAIN = 2e-3
# On trained decoders, Exp came back to within about 1% wherever refining moved the velocity by less than this share.
SETTLED = 2e-3


@dataclass(frozen=True)
class Geodesic:
    """The shortest path that was found between two ends, and how well it converged."""

    nodes: Tensor
    """[N + 1, d], with equal chords between their images."""
    curve: Curves
    """The one curve that was measured."""
    measured: Measured
    residual: float
    grid_error: float
    """The share of the length that the optimised chords miss."""
    iterations: int
    converged: bool
    is_smooth: bool = False
    """Whether it behaved as on a map without kinks."""

    def points(self, count: int) -> Tensor:
        """Return [count, d] points along the path, between which the output moves equally far."""
        return at_constant_speed(self.curve, torch.arange(1), [self.measured], count)[0]


def shortest_paths(
    evaluator: MapEvaluator,
    ends: Tensor,
    straight: Sequence[Measured],
    routes: Sequence[Tensor | None] = (),
    rivals: tuple[Curves, Mapping[int, Measured]] | None = None,
    most_segments: int = MOST_SEGMENTS,
) -> list[Geodesic | None]:
    """For [pairs, 2, d] ends, the shortest path found; None where the map is not finite along any that was tried.

    `straight` is the measure of each straight line. `routes` may hold a second guess for each pair, as [n, d] corners.
    `rivals` are other curves, with their measures by pair; one that beats the path found is tried as a start too.
    """
    found: list[Geodesic | None] = [None] * len(ends)

    def start(
        curves: Curves, pairs: list[int], measured: Sequence[Measured] | Mapping[int, Measured], segments: int
    ) -> None:
        if pairs := [pair for pair in pairs if measured[pair].length >= 0]:
            nodes = at_constant_speed(curves, torch.tensor(pairs), [measured[pair] for pair in pairs], segments + 1)
            for pair, path in zip(pairs, _refine(evaluator, nodes, most_segments), strict=True):
                found[pair] = _better(found[pair], path)

    lines, everything = polylines(ends), list(range(len(ends)))
    start(lines, everything, straight, FIRST_SEGMENTS)
    if routed := [pair for pair, route in enumerate(routes) if route is not None]:
        curves = through([end if route is None else route for end, route in zip(ends, routes, strict=True)])
        start(curves, routed, measure(evaluator, curves, torch.arange(len(ends))), _ROUTE_SEGMENTS)
    # A coarse grid may have led these astray.
    astray = [pair for pair, path in enumerate(found) if _is_astray(path, straight[pair])]
    start(lines, astray, straight, min(_CAREFUL_SEGMENTS, most_segments))
    if rivals:
        beaten = [pair for pair, rival in rivals[1].items() if _is_beaten(found[pair], rival)]
        start(rivals[0], beaten, rivals[1], FEWEST_SEGMENTS)
    return [_at_most_straight(evaluator, *each) for each in zip(found, ends, straight, strict=True)]


@dataclass(frozen=True)
class LogMap:
    """The velocity with which a geodesic leaves its start, to reach its end at time 1."""

    velocity: Tensor
    """[d]"""
    is_settled: bool
    """Whether a finer grid gave nearly the same."""


def log_maps(evaluator: MapEvaluator, paths: Sequence[Geodesic]) -> list[LogMap]:
    """Find the starting velocity of each path. The Jacobian must have full column rank at each start.

    The exponential map can magnify the velocity's error a thousandfold. So where the map is smooth, the path is solved
    closely on its own grid and on one twice as fine, and the error of second order is taken out by Richardson's rule.
    """
    found: dict[int, LogMap] = {}
    for points in {len(path.nodes) for path in paths}:
        rows = torch.tensor([row for row, path in enumerate(paths) if len(path.nodes) == points])
        nodes = torch.stack([paths[row].nodes for row in rows])
        velocities, settled = _first_velocities(evaluator, nodes), torch.zeros(len(rows), dtype=torch.bool)
        smooth = torch.tensor([paths[row].is_smooth for row in rows]).nonzero()[:, 0]
        if len(smooth):
            damping = nodes.new_full((len(smooth),), _POLISH_DAMPING)
            coarse = relax(evaluator, nodes[smooth], damping, _POLISH_AIM, _POLISH_STEPS)
            fine = relax(evaluator, halved(evaluator, coarse.nodes)[1], damping, _POLISH_AIM, _POLISH_STEPS)
            first, second = (_first_velocities(evaluator, each.nodes) for each in (coarse, fine))
            # A path that slid far away is no longer the one that is reported.
            lengths = nodes.new_tensor([paths[row].measured.length for row in rows[smooth]])
            stayed = (fine.chord_lengths - lengths).abs() <= _GRID_AIM * lengths
            is_exact = coarse.residuals.maximum(fine.residuals)[:, None] <= _RESIDUAL_AIM / 10
            refined = second + is_exact * (second - first) / 3
            settled[smooth] = stayed & ((refined - velocities[smooth]).norm(dim=1) <= SETTLED * refined.norm(dim=1))
            velocities[smooth[stayed]] = refined[stayed]
        found |= dict(zip(rows.tolist(), map(LogMap, velocities, settled.tolist()), strict=True))
    return [found[row] for row in range(len(paths))]


def _first_velocities(evaluator: MapEvaluator, nodes: Tensor) -> Tensor:
    """Estimate the starting velocities of [paths, N + 1, d] nodes from their first chords.

    The image of a geodesic bends only away from the map's image, so the chord's tangential part is its heading.
    """
    jacobians = evaluator.jacobians(nodes[:, 0], wide=True).cpu()
    first_chords = evaluator.ruler.towards(*evaluator.values(nodes[:, :2]).unbind(1))[..., None]
    directions: Tensor = torch.linalg.lstsq(jacobians, first_chords, driver="gels").solution
    fine, coarse = (each.sum(1) for each in evaluator.chords_twice(nodes))
    lengths = fine + (fine - coarse) / 3
    scales: Tensor = lengths / (jacobians @ directions).norm(dim=(1, 2))
    return directions[..., 0] * scales.nan_to_num(0, 0)[:, None]


def _refine(evaluator: MapEvaluator, nodes: Tensor, most_segments: int) -> list[Geodesic | None]:
    """Relax the paths and halve their segments in turn, until each has converged or has `most_segments`."""
    found: list[Geodesic | None] = [None] * len(nodes)
    paths, damping = torch.arange(len(nodes)), nodes.new_full((len(nodes),), FIRST_DAMPING)
    iterations = torch.zeros_like(paths)
    while len(paths):
        segments = nodes.shape[1] - 1
        is_fine = segments >= FEWEST_SEGMENTS
        aim, steps = (_RESIDUAL_AIM, _FINE_STEPS) if is_fine else (TOLERANCE, COARSE_STEPS)
        relaxed = relax(evaluator, nodes, damping.clamp_max(FIRST_DAMPING), aim, steps)
        iterations[paths] += relaxed.iterations
        smooth, nodes = halved(evaluator, relaxed.nodes)
        goes_on = torch.ones(len(paths), dtype=torch.bool)
        if is_fine:
            measures = measure(evaluator, splines(relaxed.nodes, smooth), torch.arange(len(paths)), 4 * segments)
            for row, (path, measured) in enumerate(zip(paths.tolist(), measures, strict=True)):
                residual, own = float(relaxed.residuals[row]), relaxed.nodes[row].clone()
                gap = max(0, 1 - float(relaxed.chord_lengths[row]) / measured.length) if measured.length > 0 else 0.0
                converged = residual <= TOLERANCE and gap <= TOLERANCE
                if measured.length >= 0:
                    curve = splines(own[None], smooth[row, None])
                    is_smooth = residual <= _RESIDUAL_AIM and gap <= _GRID_AIM and 2 * segments <= most_segments
                    taken = int(iterations[path])
                    found[path] = Geodesic(own, curve, measured, residual, gap, taken, converged, is_smooth)
                # Across kinks the grid error falls only as 1 / N, and the aim would cost too much.
                is_done = converged and measured.length >= 0 and (gap <= _GRID_AIM or segments >= MOST_SEGMENTS // 2)
                goes_on[row] = not is_done and segments < most_segments
        paths, nodes, damping = paths[goes_on], nodes[goes_on], relaxed.damping[goes_on]
    return found


def halved(evaluator: MapEvaluator, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """For each path whether cubics suit it better than lines, and its nodes with one more between each two."""
    count, points = nodes.shape[:2]
    everything, times = torch.arange(count), uniform(count, 2 * points - 1)
    lines, cubics = (splines(nodes, torch.full((count,), each))(everything, times) for each in (False, True))
    smooth = evaluator.chords(cubics).square().sum(1) < evaluator.chords(lines).square().sum(1)
    return smooth, cubics.where(smooth[:, None, None], lines)


def through(corners: Sequence[Tensor]) -> Curves:
    """Return the curves that run straight between their [n, d] corners."""

    def at(chosen: Tensor, times: Tensor) -> Tensor:
        pairs = zip(chosen.tolist(), times, strict=True)
        return torch.cat([polylines(corners[each][None])(torch.arange(1), own[None]) for each, own in pairs])

    return at


def _better(old: Geodesic | None, new: Geodesic | None) -> Geodesic | None:
    if old is None or new is None:
        return old or new
    return min(old, new, key=lambda path: path.measured.length * (1 - _CLEAR_GAIN * path.converged))


def _is_astray(path: Geodesic | None, straight: Measured) -> bool:
    return path is None or path.grid_error > TOLERANCE or _is_beaten(path, straight)


def _is_beaten(path: Geodesic | None, rival: Measured) -> bool:
    return path is None or path.measured.length * (1 - path.grid_error - LENGTH_TOLERANCE) > rival.length


def _at_most_straight(
    evaluator: MapEvaluator, path: Geodesic | None, ends: Tensor, straight: Measured
) -> Geodesic | None:
    """Return `path`, or the straight line if that is shorter."""
    if not straight.length >= 0 or (path is not None and path.measured.length <= straight.length):
        return path
    line = polylines(ends[None])
    if path is not None and not _is_astray(path, straight):
        # The two differ by less than the error of the search, so the line is the path that it was closing in on.
        return replace(path, curve=line, measured=straight)
    nodes = at_constant_speed(line, torch.arange(1), [straight], FEWEST_SEGMENTS + 1)
    state = relax(evaluator, nodes, nodes.new_full((1,), FIRST_DAMPING), 0, 0)
    gap = max(0, 1 - float(state.chord_lengths) / straight.length) if straight.length else 0.0
    residual, iterations = float(state.residuals), path.iterations if path else 0
    return Geodesic(nodes[0], line, straight, residual, gap, iterations, residual <= TOLERANCE and gap <= TOLERANCE)
