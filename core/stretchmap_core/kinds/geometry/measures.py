"""The measures of a geometry result, each with its meaning, or with the reason why it has no value."""

# The declaration imports this module, so its schemas are imported here only for their types.
from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from stretchmap_core.spec.kind import Measure

if TYPE_CHECKING:
    from stretchmap_core.kinds.geometry.spec import GeometryRequest, GeometryResult

_IN_NOISE = "squeezed to rounding error"
_NOT_FOUND = "the method top_k finds only the largest stretches; --method exact gives it"


def measures(request: GeometryRequest, result: GeometryResult) -> Iterator[Measure]:
    spectrum, ftle, flatness = result.spectrum, result.ftle, result.flatness

    def row(name: str, path: str, meaning: str, text: str | None = None) -> Measure:
        return Measure(name, path, meaning, _why_null(result, request, path.split(".")[1]), text)

    smallest = "how much it grows in the least sensitive direction"
    if spectrum.sigma_min and spectrum.noise_floor and (spectrum.sigma_min.typical or 0) < spectrum.noise_floor:
        smallest = f"cannot be told from 0: rounding error reaches {_number(spectrum.noise_floor)}"
    yield row("Largest stretch", "spectrum.sigma_max.mean", "how much a nudge grows in the most sensitive direction")
    yield row("Smallest stretch", "spectrum.sigma_min.mean", smallest)
    yield row("Condition number", "spectrum.condition_number.mean", "largest over smallest stretch")
    yield row("Anisotropy Γ", "spectrum.anisotropy.mean", "largest stretch over the typical other one; 1 is even")
    yield row("Effective rank", "spectrum.effective_rank.mean", "how many directions really move the output")
    unit = "step" if result.map.steps else "layer"
    yield row(
        "Lyapunov exponent λ", "ftle.exponent.mean", f"log of the growth per {unit}: above 0 amplifies, below damps"
    )
    if exponents := ftle.lyapunov_spectrum:
        listed = ", ".join(map(_number, exponents[:4])) + ", ..." * (len(exponents) > 4)
        yield row("Lyapunov spectrum", "ftle.lyapunov_spectrum", "λ in each direction, the largest first", listed)
    yield row("G_λ", "ftle.g_lambda", "variance of λ; 0 when all points are alike")
    overflowed = ftle.g_j is None and ftle.log_g_j is not None
    by_its_log = f"exp({_number(ftle.log_g_j)})" if overflowed else None
    yield row("G_J", "ftle.g_j", "variance of the largest stretch between points", by_its_log)
    yield row("Log-stretch variance", "ftle.log_stretch_variance", "like G_λ, but comparable between depths")
    yield row("Scale α*", "flatness.alpha", "mean squared stretch of a random nudge")
    yield row("Flattening loss", "flatness.loss", "0 when all distances are kept, up to one common scale")
    relative = "the same, free of scale"
    if flatness.relative_loss_floor > 0:
        relative += f"; at least {_number(flatness.relative_loss_floor)} with fewer outputs than inputs"
    yield row("Relative loss", "flatness.relative_loss", relative)
    if result.curvature:
        yield Measure(
            "Curvature", "curvature.scalar.mean", "above 0 like a sphere, below like a saddle", "see the warnings"
        )


def _why_null(result: GeometryResult, request: GeometryRequest, name: str) -> str:
    """Why the field `name` has no value."""
    spectrum = result.spectrum
    if name == "anisotropy" and min(result.map.input_dim, result.map.output_dim) == 1:
        return "there is only one direction"
    if spectrum.sigma_max and not spectrum.sigma_min:
        if name in ("sigma_min", "condition_number", "effective_rank"):
            return _NOT_FOUND
        if name == "anisotropy" and request.bulk != "rms":
            return "the method top_k gives it only with --bulk rms"
        if not spectrum.stable_rank:
            return "the method top_k needs --probes above 0 to estimate it"
    if spectrum.sigma_max and name == "condition_number":
        return f"some direction is {_IN_NOISE}"
    if spectrum.sigma_max and name == "anisotropy":
        return f"the other directions are {_IN_NOISE}"
    return "outside the range of float64"


def _number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3g}"
