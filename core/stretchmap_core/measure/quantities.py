"""Computes the quantities of the report from singular values. docs/definitions.md defines them.

All arrays are float64, NaN means that a point has no such value, and whatever could overflow is scaled first.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stretchmap_core.measure.tails import is_dominated
from stretchmap_core.measure.tiles import side_by_side
from stretchmap_core.spec.arrays import Floats

Bulk = Literal["rms", "mean", "median"]

_BLOCK_ELEMENTS = 1 << 16
# numpy sums rows this short several times faster when it can go down whole columns.
_SHORT_ROW = 16


@dataclass(frozen=True)
class Dimensions:
    """The size of the Jacobian and the precision that it was computed in, which together set the noise floor."""

    inputs: int
    outputs: int
    precision: str

    @property
    def rank(self) -> int:
        return min(self.inputs, self.outputs)

    @property
    def relative_floor(self) -> float:
        """The noise floor as a share of s_1."""
        return max(self.inputs, self.outputs) * float(np.finfo(self.precision).eps)


@dataclass(frozen=True)
class PointMeasures:
    """The quantities that follow from one point's singular values, as arrays with an entry for each point."""

    sigma_max: Floats
    sigma_min: Floats
    condition_number: Floats
    stable_rank: Floats
    effective_rank: Floats
    anisotropy: Floats
    log_volume: Floats
    unevenness: Floats
    """‖G - (tr G / d) I‖²_F / s_1⁴: the part of the flattening loss that no choice of α removes."""
    stable_rank_stderr: Floats
    """This and the next two come from random probes, and are 0 for exact spectra."""
    anisotropy_stderr: Floats
    unevenness_stderr: Floats


def measure_points(arrays: Mapping[str, NDArray[Any]], dimensions: Dimensions, bulk: Bulk) -> PointMeasures:
    """Compute each point's quantities from `singular_values` [points, k] and the other arrays of a kernel.

    `bulk` says how the values after s_1 are averaged for the anisotropy. The work is done in blocks, so that temporary
    arrays stay small.
    """
    names = {"singular_values", "residual", "squares", "squares_stderr", "fourths", "fourths_stderr"} & set(arrays)
    if "input_dim" in arrays:
        sizes = np.stack([arrays["input_dim"], arrays["output_dim"]], 1)
        return _measure_each_size({name: arrays[name] for name in names}, sizes, dimensions, bulk)
    count, found = arrays["singular_values"].shape
    measure = _measure_whole if found == dimensions.rank else _measure_leading
    step, measures = max(1, _BLOCK_ELEMENTS // found), {each.name: np.empty(count) for each in fields(PointMeasures)}

    def measure_block(start: int) -> None:
        block = {name: arrays[name][start : start + step] for name in names}
        if found <= _SHORT_ROW:
            block["singular_values"] = np.asfortranarray(block["singular_values"])
        with np.errstate(divide="ignore", invalid="ignore"):
            floor = np.fmax(dimensions.relative_floor, block.get("residual", 0) / block["singular_values"][:, 0])
            measured = measure(block, floor, dimensions, bulk)
        for name, target in measures.items():
            target[start : start + step] = measured.get(name, 0 if name.endswith("_stderr") else np.nan)

    side_by_side([partial(measure_block, start) for start in range(0, count, step)])
    return PointMeasures(**measures)


def _measure_each_size(
    arrays: Mapping[str, NDArray[Any]], sizes: NDArray[np.int64], largest: Dimensions, bulk: Bulk
) -> PointMeasures:
    measures = {each.name: np.empty(len(sizes)) for each in fields(PointMeasures)}
    distinct, members, counts = np.unique(sizes, axis=0, return_inverse=True, return_counts=True)
    for (d, m), rows in zip(distinct.tolist(), np.split(members.ravel().argsort(), counts.cumsum()[:-1]), strict=True):
        own = {name: each[rows] for name, each in arrays.items()}
        own["singular_values"] = own["singular_values"][:, : min(d, m)]
        for name, values in vars(measure_points(own, replace(largest, inputs=d, outputs=m), bulk)).items():
            measures[name][rows] = values
    return PointMeasures(**measures)


def _measure_whole(block: Mapping[str, Floats], floor: Floats, dimensions: Dimensions, bulk: Bulk) -> dict[str, Floats]:
    values, d, r = block["singular_values"], dimensions.inputs, dimensions.rank
    ratios = values / values[:, :1]
    squares = ratios**2
    stable_rank = squares.sum(1)
    shares = ratios / ratios.sum(1, keepdims=True)
    full_rank = ratios[:, -1] >= floor
    if r == 1:
        rest = np.full(len(values), np.nan)
    elif bulk == "rms":
        rest = np.sqrt(squares[:, 1:].mean(1))
    else:
        rest = ratios[:, 1:].mean(1) if bulk == "mean" else np.median(ratios[:, 1:], axis=1)
    return {
        "sigma_max": values[:, 0],
        "sigma_min": values[:, -1],
        "condition_number": np.where(full_rank, 1 / ratios[:, -1], np.nan),
        "stable_rank": stable_rank,
        "effective_rank": np.exp(-np.where(shares == 0, 0, shares * np.log(shares)).sum(1)),
        "anisotropy": np.where(rest >= floor, 1 / rest, np.nan),
        "log_volume": np.where(full_rank & (r == d), np.log(values).sum(1), np.nan),
        "unevenness": ((squares - stable_rank[:, None] / d) ** 2).sum(1) + (d - r) * (stable_rank / d) ** 2,
    }


def _measure_leading(
    block: Mapping[str, Floats], floor: Floats, dimensions: Dimensions, bulk: Bulk
) -> dict[str, Floats]:
    """What follows from s_1 and, if there were probes, the sums of (s_i / s_1)² and (s_i / s_1)⁴ over the rest."""
    sigma_max = block["singular_values"][:, 0]
    if "squares" not in block:
        return {"sigma_max": sigma_max}
    squares = np.where(sigma_max > 0, block["squares"], np.nan)
    rest = np.sqrt(squares / (dimensions.rank - 1))
    anisotropy = np.where((rest >= floor) & (bulk == "rms"), 1 / rest, np.nan)
    return {
        "sigma_max": sigma_max,
        "stable_rank": 1 + squares,
        "stable_rank_stderr": block["squares_stderr"],
        "anisotropy": anisotropy,
        "anisotropy_stderr": anisotropy * block["squares_stderr"] / (2 * squares),
        "unevenness": np.maximum(0, 1 + block["fourths"] - (1 + squares) ** 2 / dimensions.inputs),
        "unevenness_stderr": block["fourths_stderr"],
    }


@dataclass(frozen=True)
class Estimate:
    """A statistic of the points, with its standard error."""

    value: float
    stderr: float
    """NaN where the points are too few to tell it."""
    median: float | None = None
    """Only when a few points dominate the value: what its definition gives with medians in place of means."""

    @classmethod
    def of(cls, value: float, influence: Floats, noise: Floats | None = None) -> "Estimate":
        """The standard error by the delta method, from each point's first-order effect on the value.

        `noise` is the standard error of each effect. The spread between points includes it, but few may understate it.
        """
        stderr = influence.std() / np.sqrt(len(influence)) if len(influence) > 1 else np.nan
        if noise is not None and noise.any():
            stderr = np.fmax(stderr, np.sqrt((noise**2).sum()) / len(noise))
        # Two values that happen to agree show nothing about their spread.
        return cls(float(value), np.nan if len(influence) == 2 and not stderr else float(stderr))

    def of_spread(self, count: int, variance: float) -> "Estimate":
        """Raise the standard error of a value that contains the `variance` of `count` points about their own mean.

        Two points are equally far from their mean, and so are two groups of equal size. The delta method then finds no
        error at all. What is left is the error of the mean itself, which two points are too few to tell.
        """
        if count == 1:
            return self
        least = variance * np.sqrt(2 / (count * (count - 1))) if count > 2 else np.nan
        return replace(self, stderr=float(np.maximum(self.stderr, least)))

    @np.errstate(over="ignore", divide="ignore")
    def scaled(self, log_factor: float) -> "Estimate":
        """Every number times exp(log_factor), which may itself be too large to hold."""
        numbers = (each for each in (self.value, self.stderr, self.median) if each is not None)
        return Estimate(*(float(np.exp(np.log(each) + log_factor)) for each in numbers))


def mean_of(values: Floats, noise: Floats | None = None) -> Estimate:
    return Estimate.of(values.mean(), values, noise)


def variance_of(values: Floats, rounding: float = 0.0) -> Estimate:
    """Estimate the variance of the values. Differences under `rounding` are not taken for a heavy tail."""
    # Taking one value off first makes the variance of equal values exactly 0.
    shifted = values - values[0]
    squares = (shifted - shifted.mean()) ** 2
    found = mean_of(squares)
    if is_dominated(squares, rounding**2, squares=True):
        found = replace(found, median=float(np.median((values - np.median(values)) ** 2)))
    return found.of_spread(len(values), found.value)


@np.errstate(divide="ignore")
def variance_of_exponentials(logs: Floats, rounding: float = 0.0) -> tuple[Estimate, float]:
    """Return Var[exp(logs)], and its logarithm, which stays finite when the variance itself overflows."""
    top = logs.max()
    relative = variance_of(np.expm1(logs - top), rounding)
    found = relative.scaled(2 * top)
    if found.median is not None:
        # Beside the largest, the typical values may all round to 0. Their own median is the scale that keeps them.
        middle = np.median(logs)
        with np.errstate(over="ignore"):
            median = np.exp(2 * (np.log(np.median(np.abs(np.expm1(logs - middle)))) + middle))
        found = replace(found, median=float(median))
    return found, float(np.log(relative.value) + 2 * top)


@dataclass(frozen=True)
class Flattening:
    """How far the metric G is from the nearest flat one, α I: on average, relative to α, and at each point."""

    alpha: Estimate
    loss: Estimate
    relative_loss: Estimate
    point_losses: Floats


@np.errstate(over="ignore")
def flattening(points: PointMeasures, input_dims: NDArray[np.int64], rounding: float = 0.0) -> Flattening:
    """Find the best α and the loss ‖G - α I‖²_F. `rounding` is the relative error of a singular value.

    The loss is computed as ‖G - μ I‖²_F + d (μ - α)² with μ = tr G / d, a sum in which nothing cancels. `input_dims`
    holds each point's d. The best α is Σ tr G / Σ d, the mean of μ weighted by d.
    """
    top = np.nanmax(points.sigma_max)
    squares = (points.sigma_max / top) ** 2

    def times(factor: Floats, values: Floats) -> Floats:
        """A zero Jacobian has no ratios, but it does have a metric."""
        return np.where(squares == 0, 0, factor * values)

    means = times(squares / input_dims, points.stable_rank)
    kept = ~np.isnan(means)
    if not (squares[kept] > 0).any():
        unknown = Estimate(np.nan, np.nan)
        return Flattening(unknown, unknown, unknown, np.full(len(means), np.nan))
    input_dim = float(input_dims[kept].mean())
    weights = input_dims[kept] / input_dim
    mean_noise = times(squares / input_dim, points.stable_rank_stderr)[kept]
    loss_noise = times(squares**2, points.unevenness_stderr)[kept]
    best = float((weights * means[kept]).mean())
    pulls = weights * (means[kept] - best)
    alpha = Estimate.of(best, pulls, mean_noise)
    uneven = times(squares**2, points.unevenness)
    losses = uneven + input_dims * (means - alpha.value) ** 2
    count, spread = int(kept.sum()), input_dim * float((pulls * (means[kept] - best)).mean())
    loss = mean_of(losses[kept], loss_noise).of_spread(count, spread)
    unit = input_dim * alpha.value**2
    relative = loss.value / unit
    influence = losses[kept] / unit - relative * (weights + 2 * pulls / alpha.value)
    noise = np.hypot(loss_noise / unit, 2 * relative * mean_noise / alpha.value)
    relative_loss = Estimate.of(relative, influence, noise).of_spread(count, spread / unit)
    # α is a mean of squared stretches, and as skewed as a variance.
    if is_dominated(means[kept], squares=True):
        alpha = replace(alpha, median=float(np.median(means[kept])))
    if is_dominated(losses[kept], unit * (2 * rounding) ** 2, squares=True):
        middle = np.median(means[kept])
        median = np.median(uneven[kept] + input_dims[kept] * (means[kept] - middle) ** 2)
        loss = replace(loss, median=float(median))
        with np.errstate(divide="ignore", invalid="ignore"):
            relative_loss = replace(relative_loss, median=float(median / (input_dim * middle**2)))
    return Flattening(
        alpha=alpha.scaled(2 * np.log(top)),
        loss=loss.scaled(4 * np.log(top)),
        relative_loss=relative_loss,
        point_losses=losses * top * top * top * top,
    )


@np.errstate(divide="ignore")
def metric_variance(factors: Floats, rounding: float = 0.0) -> Estimate:
    """Estimate E Σ ln² eig(Ḡ⁻¹ G), which tells how far the metric G strays from its mean Ḡ.

    `factors` holds [points, d, d] matrices R with G = RᵀR. The eigenvalues are the squared singular values of R R̄⁻¹.
    """
    count, d, _ = factors.shape
    mean_factor = np.linalg.qr(factors.reshape(-1, d), mode="r") / np.sqrt(count)
    relative = np.linalg.svd(np.linalg.solve(mean_factor.T, factors.mT), compute_uv=False)
    squares = ((2 * np.log(relative)) ** 2).sum(1)
    is_heavy = is_dominated(squares, d * (2 * rounding) ** 2, squares=True)
    return Estimate(float(squares.mean()), np.nan, float(np.median(squares)) if is_heavy else None)
