"""Turns per-point values into the sections of a geometry result, with a warning for each that is null or partial."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretchmap_core.measure.estimation import estimation_of
from stretchmap_core.measure.quantities import (
    Bulk,
    Dimensions,
    Estimate,
    PointMeasures,
    flattening,
    measure_points,
    metric_variance,
    variance_of,
    variance_of_exponentials,
)
from stretchmap_core.measure.summaries import heavy_columns, summarise
from stretchmap_core.measure.tiles import side_by_side
from stretchmap_core.spec.arrays import Floats
from stretchmap_core.spec.errors import Notice, StretchmapError
from stretchmap_core.spec.results import Estimation, Flatness, Ftle, Means, SampleCounts, Spectrum

# Beyond exp(±this), float64 holds s_1 but perhaps not the values that go with it.
_LARGEST_LOG = 670.0
# The relative error of s_1 that rounding in a network can explain.
_ROUNDING_IN_EPS = 16


@dataclass(frozen=True)
class Sections:
    """The finished sections of one map's result, with the arrays of samples.npz and the warnings."""

    samples: SampleCounts
    spectrum: Spectrum
    ftle: Ftle
    flatness: Flatness
    estimation: Estimation | None
    per_point: dict[str, NDArray[Any]]
    notices: list[Notice]


class Statistics:
    """The statistics of one map over its points. `sections` gives all of them, and the properties a few cheaply."""

    def __init__(
        self,
        arrays: Mapping[str, NDArray[Any]],
        dimensions: Dimensions,
        depth: int,
        bulk: Bulk,
        steps: int | None = None,
    ) -> None:
        """`arrays` are a `PointTable`'s. With `steps`, they describe the product Φ of that many Jacobians.

        If they hold each point's own d and m, those count in place of the `dimensions`.
        """
        count = len(arrays["singular_values"])
        self._d = np.broadcast_to(arrays.get("input_dim", dimensions.inputs), count)
        self._m = np.broadcast_to(arrays.get("output_dim", dimensions.outputs), count)
        if "input_dim" in arrays and count:
            dimensions = Dimensions(int(self._d.max()), int(self._m.max()), dimensions.precision)
        self._values = arrays["singular_values"][:, : dimensions.rank]
        self._dimensions, self._bulk = dimensions, bulk
        self._depth, self._steps, self._horizon = depth, steps, steps or depth
        with np.errstate(divide="ignore"):
            logs = arrays["log_stretch"] if steps else np.log(self._values[:, 0])
        self._finite, self._stretching = ~np.isnan(self._values[:, 0]), np.isfinite(logs)
        self.log_stretch: Floats = np.where(self._stretching, logs, np.nan)
        """ln s_1; NaN where a point has no exponent."""
        self._in_range = not steps or not (np.abs(self.log_stretch) > _LARGEST_LOG).any()
        if steps and self._in_range:
            # The rounding of each factor adds up along the product.
            arrays = {**arrays, "residual": math.sqrt(steps) * dimensions.relative_floor * self._values[:, 0]}
        if self._in_range and np.any(errors := arrays.get("repair_error", 0)):
            arrays = {**arrays, "residual": np.fmax(arrays.get("residual", 0), errors * self._values[:, 0])}
        self._arrays = arrays
        self._marks = {name: self._finite & arrays.get(name, False) for name in ("kink", "repaired")}
        self._overflowed: list[str] = []

    @cached_property
    def counts(self) -> SampleCounts:
        return SampleCounts(
            requested=len(self._values),
            analysed=int(self._finite.sum()),
            non_finite=int((~self._finite).sum()),
            zero_jacobian=int((self._finite & ~self._stretching).sum()),
            kinks=int(self._marks["kink"].sum()),
            repaired=int(self._marks["repaired"].sum()),
        )

    @property
    def is_empty(self) -> bool:
        """Whether no point has a finite, non-zero Jacobian. `sections` then raises."""
        return not self._stretching.any()

    @property
    def anisotropy(self) -> Floats:
        return self._points.anisotropy

    @cached_property
    def rounding(self) -> float:
        """The relative error of s_1 that the arithmetic leaves."""
        return _ROUNDING_IN_EPS * float(np.finfo(self._dimensions.precision).eps) * math.sqrt(self._steps or 1)

    @cached_property
    def _points(self) -> PointMeasures:
        # The points at which Φ is still in range would be a biased sample.
        unknown = {"singular_values": np.broadcast_to(np.nan, self._values.shape)}
        return measure_points(self._arrays if self._in_range else unknown, self._dimensions, self._bulk)

    def sections(self) -> Sections:
        """Compute every section. Raise `not_differentiable` if no point is usable."""
        counts = self.counts
        if self.is_empty:
            raise _nothing_to_report(counts, self._dimensions)
        points = self._points
        # numpy releases the interpreter's lock, and with a million points these take a second.
        parts: list[Any] = side_by_side(
            [
                self._spectrum,
                partial(self._flatness, self._arrays.get("metric_factors", np.empty(0))),
                partial(self._ftle, self.log_stretch[self._stretching]),
            ]
        )
        spectrum, (flatness, point_losses), ftle = parts
        self._overflowed.sort()
        per_point: dict[str, NDArray[Any]] = {
            "singular_values": self._values,
            "ftle": self.log_stretch / self._horizon,
            "anisotropy": points.anisotropy,
            "flatness_loss": point_losses,
            **self._marks,
            **{name: self._arrays[name] for name in ("input_dim", "output_dim") if name in self._arrays},
        }
        notices = [*about_points(counts), *self._about_rank(spectrum), *self._about_range(ftle)]
        notices += _about_two_points(int(self._stretching.sum()))
        estimation = None
        if "converged" in self._arrays:
            estimation, cautions = estimation_of(self._arrays, self._points, self._dimensions, self._bulk)
            per_point |= {name: self._arrays[name] for name in ("converged", "residual")}
            per_point["anisotropy_stderr"] = self._points.anisotropy_stderr + 0 * self._points.anisotropy
            notices += cautions
        return Sections(counts, spectrum, ftle, flatness, estimation, per_point, notices)

    def _spectrum(self) -> Spectrum:
        if not self._in_range:
            unknown = _nulls(Spectrum)
            return Spectrum.model_validate({**unknown, "mean_singular_values": [None] * self._values.shape[1]})
        points = self._points
        floors = np.maximum(self._d, self._m) * float(np.finfo(self._dimensions.precision).eps) * points.sigma_max
        own_error = float(self._arrays["residual"][self._finite].max()) if "residual" in self._arrays else 0.0
        with np.errstate(over="ignore", invalid="ignore"):
            known = ~np.isnan(self._values)
            means = self._values.sum(0, where=known) / known.sum(0)
            # The rounding at a typical point, since the largest would hide the very tail that it belongs to.
            rounding = max(self._dimensions.relative_floor, self.rounding) * float(means[0])
        return Spectrum(
            sigma_max=summarise(points.sigma_max),
            sigma_min=summarise(points.sigma_min, rounding=rounding),
            condition_number=summarise(points.condition_number),
            stable_rank=summarise(points.stable_rank, points.stable_rank_stderr),
            effective_rank=summarise(points.effective_rank),
            anisotropy=summarise(points.anisotropy, points.anisotropy_stderr),
            mean_singular_values=[self._number("mean_singular_values", each) for each in means],
            noise_floor=max(float(np.nanmax(floors)), own_error),
            heavy_tails=heavy_columns("mean_singular_values", self._values, rounding),
        )

    def _ftle(self, log_stretch: Floats) -> Ftle:
        exponents, rounding, power = log_stretch / self._horizon, self._error, self._depth / self._horizon
        g_j, log_g_j = variance_of_exponentials(log_stretch * power, rounding * power)
        return Ftle(
            exponent=summarise(exponents, rounding=rounding / self._horizon),
            log_g_j=log_g_j if math.isfinite(log_g_j) else None,
            **self._fields(
                g_lambda=variance_of(exponents, rounding / self._horizon),
                g_j=g_j,
                log_stretch_variance=variance_of(log_stretch, rounding),
            ),
        )

    def _flatness(self, factors: Floats) -> tuple[Flatness, Floats]:
        dimensions = self._dimensions
        if not self._in_range:
            unknown = {**_nulls(Flatness), "relative_loss_floor": 0.0}
            return Flatness.model_validate(unknown), self._points.sigma_max
        found = flattening(self._points, self._d, self._error)
        # Metrics on spaces of different sizes have no mean.
        has_mean = len(factors) and not np.ptp(self._d)
        factors = factors[:, : dimensions.inputs, : dimensions.inputs] if has_mean else np.empty(0)
        extremes = np.linalg.svd(factors, compute_uv=False)[:, [0, -1]] if len(factors) else np.zeros((1, 2))
        regular = (extremes[:, 1] > dimensions.relative_floor * extremes[:, 0]).all()
        estimates = {"alpha": found.alpha, "loss": found.loss, "relative_loss": found.relative_loss}
        variance = Estimate(np.nan, np.nan)
        if regular:
            # The smallest singular value has the largest relative error.
            variance = metric_variance(factors, self.rounding * float(np.median(extremes[:, 0] / extremes[:, 1])))
        fields = self._fields(**estimates, metric_variance=variance)
        del fields["metric_variance_stderr"]
        flatness = Flatness(
            **fields,
            relative_loss_floor=self._least_relative_loss,
            log_volume=summarise(self._points.log_volume, rounding=dimensions.rank * self.rounding),
        )
        return flatness, found.point_losses

    @cached_property
    def _least_relative_loss(self) -> float:
        return float(self._d.sum(where=self._finite) / np.minimum(self._d, self._m).sum(where=self._finite) - 1)

    @cached_property
    def _error(self) -> float:
        """The relative error of s_1, that of the method top_k included."""
        if "converged" not in self._arrays:
            return self.rounding
        residuals = self._arrays["residual"][self._stretching] / self._values[self._stretching, 0]
        return max(self.rounding, float(np.median(residuals)))

    def _fields(self, **estimates: Estimate) -> dict[str, Any]:
        """A section's fields for these estimates: each value, its standard error, and `heavy_tails`."""
        fields: dict[str, Any] = {"heavy_tails": {}}
        for name, each in estimates.items():
            fields |= {name: self._number(name, each.value), f"{name}_stderr": self._number(name, each.stderr)}
            if each.median is not None:
                fields["heavy_tails"][name] = each.median if math.isfinite(each.median) else None
        return fields

    def _number(self, name: str, value: float) -> float | None:
        if math.isinf(value) and name not in self._overflowed:
            self._overflowed.append(name)
        return float(value) if math.isfinite(value) else None

    def _about_rank(self, spectrum: Spectrum) -> list[Notice]:
        d, m, notices = self._dimensions.inputs, self._dimensions.outputs, []
        differ, least = bool(np.ptp(self._d)), self._least_relative_loss
        if differ:
            message = (
                f"d runs from {self._d.min():,} to {d:,}, so there is no mean metric, and metric_variance is "
                "null. Ranks and log_volume grow with a point's length: compare them between points of one length."
            )
            notices.append(Notice("different_sizes", message))
        if m < d:
            notices.append(
                Notice(
                    "fewer_outputs_than_inputs",
                    f"The map has {'up to ' * differ}{d} inputs and only {m} output{'s' * (m > 1)}, so it cannot be "
                    f"flat: relative_loss is at least {'Σd/Σr' if differ else 'd/m'} - 1 = {least:.4g}, and log_volume"
                    f"{' at such points' * differ} and metric_variance are null.",
                )
            )
        if min(d, m) == 1:
            message = "The Jacobian has a single singular value, with no others to set it against: anisotropy is null."
            notices.append(Notice("single_direction", message))
        stretching = int(self._stretching.sum())
        wanted = {"condition_number": spectrum.condition_number} if spectrum.sigma_min else {}
        if min(d, m) > 1 and spectrum.stable_rank and (spectrum.sigma_min or self._bulk == "rms"):
            wanted["anisotropy"] = spectrum.anisotropy
        lost = {name: stretching - (each.count if each else 0) for name, each in wanted.items()}
        if listed := " and ".join(f"{name} at {count:,}" for name, count in lost.items() if count):
            volume = " So do log_volume and metric_variance." if m >= d and spectrum.sigma_min else ""
            remedy = ' "precision": "float64" lowers the floor.' if self._dimensions.precision == "float32" else ""
            notices.append(
                Notice(
                    "below_noise_floor",
                    "Some singular values are under the noise floor, and cannot be told from zero. That leaves no "
                    f"{listed} of {stretching:,} points, so the summaries leave out the most extreme ones."
                    f"{volume}{remedy}",
                )
            )
        return notices

    def _about_range(self, ftle: Ftle) -> list[Notice]:
        notices, limits = [], np.finfo(self._dimensions.precision)
        if not self._in_range:
            decades = self.log_stretch[np.nanargmax(np.abs(self.log_stretch))] / math.log(10)
            also = f" So is {', '.join(self._overflowed)}." if self._overflowed else ""
            message = (
                f"The product of {self._steps:,} Jacobians reaches 1e{decades:+.0f}, outside float64's range, so all "
                f"of spectrum and flatness is null.{also} The exponents are not affected. Fewer `steps` give them all."
            )
            notices.append(Notice("overflow", message))
        elif self._overflowed:
            message = f"Too large for float64, and so null: {', '.join(self._overflowed)}."
            notices.append(Notice("overflow", f"{message} log_g_j and relative_loss are not affected."))
        if ftle.log_g_j is None:
            is_alone = np.isfinite(self.log_stretch).sum() == 1
            cause = "One point shows no variance" if is_alone else "s_1 is the same at every point"
            notices.append(Notice("constant_stretch", f"{cause}: G_J is 0, and log_g_j is null."))
        if not self._steps and (tiny := int((self.log_stretch < math.log(limits.tiny / limits.eps)).sum())):
            notices.append(
                Notice(
                    "underflow",
                    f"At {tiny:,} points the Jacobian is so small that {self._dimensions.precision} loses digits of it"
                    + ('. Set "precision": "float64".' if self._dimensions.precision == "float32" else "."),
                )
            )
        return notices


def about_points(counts: SampleCounts) -> list[Notice]:
    """Warn of the points that are left out, have a zero Jacobian or lie on a kink."""
    notices = []
    if counts.non_finite:
        notices.append(
            Notice(
                "non_finite",
                f"{counts.non_finite:,} of {counts.requested:,} points are left out: their input, output or Jacobian "
                "holds NaN or infinity. Their rows in samples.npz are NaN.",
            )
        )
    if counts.zero_jacobian:
        notices.append(
            Notice(
                "zero_jacobian",
                f"At {counts.zero_jacobian:,} of {counts.requested:,} points the Jacobian is zero (dead ReLUs, "
                "clipping or underflow). They have no exponent and no ratios, and count in the rest.",
            )
        )
    if counts.kinks:
        notices.append(
            Notice(
                "kink",
                f"{counts.kinks:,} of {counts.requested:,} points lie exactly on a kink or a jump (a ReLU at 0, a tie "
                "in a max-pool, a clamp's bound), where the map has no Jacobian. They stay in the report with one "
                "side's, or a mean of the sides, and another choice would give other values. `kink` in samples.npz "
                "marks them. To see how much it matters, add a little noise to the points.",
            )
        )
    return notices


def _about_two_points(count: int) -> list[Notice]:
    message = "Two points cannot tell how far a variance or a loss is off, so their standard errors are null."
    return [Notice("two_points", message)] if count == 2 else []


def _nulls(section: type[Means]) -> dict[str, None]:
    return {name: None for name, field in section.model_fields.items() if field.is_required()}


def _nothing_to_report(counts: SampleCounts, dimensions: Dimensions) -> StretchmapError:
    wider = ', or try "precision": "float64"' if dimensions.precision == "float32" else ""
    return StretchmapError(
        "not_differentiable",
        f"No point has a finite, non-zero Jacobian: it is zero at {counts.zero_jacobian:,} (dead or saturated units, "
        f"rounding, argmax), and the input, output or Jacobian holds NaN or infinity at {counts.non_finite:,}. "
        f"Check that the points are scaled as in training, choose an earlier `output`{wider}.",
    )
