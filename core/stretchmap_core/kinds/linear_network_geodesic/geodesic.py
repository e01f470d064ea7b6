"""The shortest path between two end-to-end matrices: a closed form where there is one, else a search."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from stretchmap_core.kinds.linear_network_geodesic.curves import Curve
from stretchmap_core.kinds.linear_network_geodesic.relaxation import CONVERGED, Relaxed, relax
from stretchmap_core.kinds.linear_network_geodesic.roots import EPS, Frames, halves, log_ratios
from stretchmap_core.kinds.linear_network_geodesic.starts import starting_curves
from stretchmap_core.spec.arrays import Floats
from stretchmap_core.spec.errors import StretchmapError

Progress = Callable[[int, int], None]
UNDEFINED = ("singular_matrix", "no_path")
"""The codes of the errors for ends that no path joins."""

# Squares of entries, and products of many layers, stay well inside float64.
_SMALLEST, _LARGEST = 1e-100, 1e100
# Residuals: enough to rank the starts, and the aim for the best of them.
_ROUGH, _FINE = 5e-3, 1e-5
# A numerical path replaces the closed form only if it is shorter by this share, well above the solver's error.
_CLEARLY_SHORTER = 1e-6
# Roots are near if they differ by less than this share of the distance of either from the singular matrices.
_NEAR = 0.5


@dataclass(frozen=True)
class Geodesic:
    """The shortest path found between two matrices, with a length that no path can be under."""

    curve: Curve
    """The path of the roots."""
    depth: int
    length: float
    lower_bound: float
    rounding: float
    """About how far float64 rounding of the ends can move the length."""
    closed_form_length: float | None
    is_closed_form: bool = True
    residual: float = 0.0
    iterations: int = 0

    @property
    def converged(self) -> bool:
        return self.residual <= CONVERGED

    @property
    def proven_shortest(self) -> bool:
        return self.is_closed_form and self.length <= self.lower_bound * (1 + 1e-9) + self.rounding

    def matrices(self, times: Floats) -> Floats:
        """The end-to-end matrices, [times, d, d]."""
        return self.curve.at(times)[0] if self.depth == 1 else self.curve.frames(times).power(self.depth)


def shortest_path(
    start: Floats,
    end: Floats,
    depth: int,
    seed: int = 0,
    progress: Progress = lambda done, total: None,
    *,
    tries_straight: bool = False,
) -> Geodesic:
    """The shortest path found between two d x d matrices in the metric tr(Zᵀ A⁻¹(Z)) of a network of `depth` layers.

    With `tries_straight`, ends that are near each other get no search from several starts.
    """
    _refuse_what_has_no_path(start, end, depth)
    if depth == 1:
        distance = float(np.linalg.norm(end - start))
        return Geodesic(Curve.straight(start, end), depth, distance, distance, 0.0, distance)
    ends = [Frames.of(start), Frames.of(end)]
    line = Curve.straight(*(each.power(1 / depth) for each in ends))
    # An SVD finds each σ to within eps σ_1, and λ = σ^(1/N) magnifies that where σ is small.
    errors = [EPS * each.values ** (1 / depth) * (4 + each.values[0] / each.values / depth) for each in ends]
    rounding = 0.0 if np.array_equal(start, end) else float(np.sqrt(depth) * np.linalg.norm(errors))
    length = float(np.sqrt(depth) * np.linalg.norm(line.end - line.start))
    closed = length if _share_singular_vectors(line, rounding) else None
    bound = lower_bound(start, end, depth)
    straight = Geodesic(line, depth, length, min(bound, length), rounding, closed)
    if closed is not None and straight.proven_shortest:
        return straight

    is_near = np.linalg.norm(line.end - line.start, 2) <= _NEAR * min(each.values[-1] for each in ends) ** (1 / depth)
    found = search(line, depth, seed, progress, only_straight=tries_straight and bool(is_near))
    if not found.length >= bound * (1 - _CLEARLY_SHORTER) - 4 * rounding:
        raise StretchmapError(
            "check_failed",
            f"The search gave a length of {found.length:.9g}, but no path is shorter than {bound:.9g}. No result is "
            "given. Try another `seed`, and please report this.",
        )
    if closed is not None and found.length > closed * (1 - _CLEARLY_SHORTER):
        return replace(straight, iterations=found.iterations)
    return replace(
        straight,
        curve=found.curve,
        length=found.length,
        lower_bound=min(bound, found.length),
        is_closed_form=False,
        residual=found.residual,
        iterations=found.iterations,
    )


def search(line: Curve, depth: int, seed: int, progress: Progress, only_straight: bool = False) -> Relaxed:
    """Relax several curves between the line's ends roughly, and the shortest of them finely."""
    size = len(line.start)
    count = 8 if size <= 8 else 4
    # The action's condition number is about N², and a descent's steps grow with its square root.
    steps = 200 + 40 * depth
    # The metric is the same at every scale of the roots. A power of two changes no digit of the ends.
    scale = 2.0 ** np.round(np.log2(max(np.abs(line.start).max(), np.abs(line.end).max())))
    unit = line.scaled(1 / scale)

    rough: list[Relaxed] = []

    def tick() -> None:
        progress(len(rough), count + 1)

    for curve in [unit] if only_straight else starting_curves(unit.start, unit.end, count, np.random.default_rng(seed)):
        rough.append(relax(curve, depth, _ROUGH, steps, tick))
    fine: list[Relaxed] = []
    iterations = sum(each.iterations for each in rough)
    for candidate in sorted(rough, key=lambda each: each.length)[:3]:
        if fine and candidate.length > min(each.length for each in fine) * (1 - _ROUGH**2):
            break
        relaxed = relax(candidate.curve, depth, _FINE, 3 * steps, tick)
        iterations += relaxed.iterations
        if relaxed.trespass <= _FINE:
            fine.append(relaxed)
    if not fine:
        raise StretchmapError(
            "check_failed",
            "Every path that the search found passes through a singular matrix, so no result is given. "
            "Try another `seed`, or ends that are further from singular.",
        )
    best = min(fine, key=lambda each: each.length)
    return replace(best, curve=best.curve.scaled(scale), length=float(best.length * scale), iterations=iterations)


def _refuse_what_has_no_path(start: Floats, end: Floats, depth: int) -> None:
    for name, matrix in {"start": start, "end": end}.items():
        if (largest := np.abs(matrix).max()) != 0 and not _SMALLEST <= largest <= _LARGEST:
            raise StretchmapError(
                "limit_exceeded",
                f"The largest entry of `{name}` has size {largest:.3g}, outside the range {_SMALLEST:g} to "
                f"{_LARGEST:g}. Multiply both ends by some c: that multiplies the length by c^(1/depth).",
            )
        values = Frames.of(matrix).values
        if depth > 1 and values[-1] <= len(matrix) * EPS * values[0]:
            raise StretchmapError(
                "singular_matrix",
                f"`{name}` is singular as far as float64 can tell: its singular values run from {values[0]:.3g} down "
                f"to {values[-1]:.3g}. For more than one layer the metric is defined at full rank only. Restrict both "
                "ends to a subspace on which they have full rank, or raise the smallest singular values.",
            )
    if depth > 1 and Frames.of(start).orientation != Frames.of(end).orientation:
        raise StretchmapError(
            "no_path",
            "The determinants of `start` and `end` have opposite signs, so every path between them passes through a "
            "singular matrix, where the metric of more than one layer is not defined. Negate one row of either end "
            "if the sign of that output is arbitrary.",
        )


def _share_singular_vectors(line: Curve, rounding: float) -> bool:
    """Whether the roots are O P_A and O P_B with commuting positive-definite P. Then the line is a geodesic."""
    frames, change = Frames.of(line.start), line.end - line.start
    stretch, turn = halves(frames.inside(change))
    # The commutator's entry ij is (λ_i - λ_j) S_ij. Over λ_i + λ_j, small singular values count as much as large ones.
    defect = np.linalg.norm([turn, np.tanh(log_ratios(frames.values) / 2) * stretch])
    size = np.linalg.norm(change)
    positive = np.linalg.eigvalsh(halves(frames.inside(line.end))[0]).min() > 0
    return bool(positive and defect <= np.clip(4 * rounding, 1e-9 * size, 1e-5 * size))


def lower_bound(first: Floats, last: Floats, depth: int) -> float:
    """A path is as long as the way its balanced layers go, and each of them goes at least a straight line.

    The last layer is W Q and the first is Q W for some orthogonal Q, so each goes at least a Procrustes distance. An
    inner layer goes at least the distance between the ends' sorted singular values.
    """
    start, end = (Frames.of(each).power(1 / depth) for each in (first, last))
    outer = sum(np.sum((a - b @ Frames.of(b.T @ a).polar) ** 2) for a, b in ((start, end), (start.T, end.T)))
    inner = np.sum((Frames.of(start).values - Frames.of(end).values) ** 2)
    return float(np.sqrt(outer + (depth - 2) * inner))
