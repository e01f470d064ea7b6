"""The curvature section of a geometry result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stretchmap_core.graph.branch import Branch
from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.kernels.kinks.switches import Switches
from stretchmap_core.kinds.geometry.spec import Curvature, GeometryResult
from stretchmap_core.maps.metric import in_metric
from stretchmap_core.measure.budget import too_large
from stretchmap_core.measure.loading import MapWithPoints
from stretchmap_core.measure.summaries import summarise
from stretchmap_core.report.style import png
from stretchmap_core.riemann import flattening
from stretchmap_core.riemann.curvature import Curvatures, flops_per_point
from stretchmap_core.riemann.input_space import InputSpace
from stretchmap_core.riemann.plane_plots import coloured_points
from stretchmap_core.riemann.planes import View
from stretchmap_core.riemann.rulers import ruler_for
from stretchmap_core.spec.arrays import Floats
from stretchmap_core.spec.errors import Notice, StretchmapError

# About half a minute of one core. Past it, only some of the points are measured.
_MOST_FLOPS, _FEWEST_POINTS, _MOST_POINTS, _POINTS_AT_ONCE = 1e12, 32, 100_000, 1024
_FIT_STEPS = 300
# A relative loss under this is rounding, and has no shares.
_FLAT = 1e-6


@dataclass(frozen=True)
class Found:
    section: Curvature
    values: Floats
    """For each point, NaN where it has none."""
    notices: list[Notice]
    draw: Callable[[], dict[str, bytes]] = dict


def refuse_what_has_none(loaded: MapWithPoints) -> None:
    """Raise unless the map is a decoder of a size whose curvature can be found."""
    loaded.refuse_different_lengths("`curvature`")
    branch, name = loaded.map.first.branch, loaded.map.first.input
    if (d := branch.input_dim) > branch.output_dim:
        raise StretchmapError(
            "singular_metric",
            f"The map has {d:,} inputs and only {branch.output_dim:,} outputs, so its metric is singular and has no "
            "`curvature`. That is for decoders: set `input` to the latent tensor.",
        )
    if d > flattening.MOST_INPUTS:
        most = flattening.MOST_INPUTS
        raise too_large(f"`curvature` takes {most} inputs, and {name!r} has {d:,}. Set `input` to the latent tensor.")


def curvature_of(loaded: MapWithPoints, result: GeometryResult, memory_bytes: int) -> Found:
    """Measure the scalar curvature at the points, and fit coordinates briefly to bound its share of the loss."""
    first, seed, notices = loaded.map.first.branch, loaded.request.seed, []
    most = int(np.clip(_MOST_FLOPS / flops_per_point(first), _FEWEST_POINTS, _MOST_POINTS))
    rows = np.sort(np.random.default_rng(seed).permutation(loaded.count)[:most])
    if len(rows) < loaded.count:
        message = f"The curvature is that of {len(rows):,} of the {loaded.count:,} points, drawn by `seed`."
        notices.append(Notice("subsampled", f"{message} The others have none in samples.npz."))
    budget = MemoryBudget.on(loaded.map.device, memory_bytes)
    places, scalars, measurers = _measured(loaded, rows, budget)
    values = np.full(loaded.count, np.nan)
    # With as many outputs as inputs the image is a piece of flat space, creases or not.
    can_crease = 1 < first.input_dim < first.output_dim
    if can_crease and any(branch.expected or Switches(branch.function).has_creases for branch in measurers):
        is_all = not any(each.bends for each in measurers.values())
        notices.append(Notice("curvature_on_creases", _ALL_ON_CREASES if is_all else _SOME_ON_CREASES))
        scalars = scalars * np.nan if is_all else scalars
    elif lost := int(scalars.isnan().sum()):
        message = (
            f"At {lost:,} of {len(rows):,} points the metric is singular or not finite, so they have no curvature."
        )
        notices.append(Notice("singular_metric", message))
    values[rows] = scalars.numpy()
    # Curvature is in 1 / length², and the lengths that matter are those over which the points' outputs spread.
    finite = places[places.isfinite().all(1)]
    spread = (result.flatness.alpha or 0) * float(finite.var(0, correction=0).sum())
    scalar = summarise(values, rounding=1e-6 / spread if spread else 0.0)
    section = Curvature(scalar=scalar, loss_share=_loss_share(loaded, finite, result, budget))
    return Found(
        section, values, notices, partial(_plot, places.numpy(), scalars.numpy(), result.map.input) if scalar else dict
    )


_ALL_ON_CREASES = (
    "The map is piecewise linear (ReLUs, say). All its curvature lies on the creases between the pieces, where no "
    "derivative at a point can see it, so curvature.scalar is null. curvature.loss_share still counts it."
)
_SOME_ON_CREASES = (
    "The map has creases (ReLUs, say), and curvature.scalar is only the curvature between them. The part on the "
    "creases is left out, and may be the larger. curvature.loss_share counts both."
)


def _measured(
    loaded: MapWithPoints, rows: np.ndarray, budget: MemoryBudget
) -> tuple[Tensor, Tensor, dict[Branch, Curvatures]]:
    """The [k, d] values of the map's input at these rows, their curvatures, and what measured each branch."""
    mapped, metric, measurers = loaded.map, loaded.request.metric, {}
    places = torch.empty(len(rows), mapped.first.branch.input_dim, dtype=torch.float64)
    scalars = places.new_empty(len(rows))
    for at in range(0, len(rows), _POINTS_AT_ONCE):
        own = rows[at : at + _POINTS_AT_ONCE].tolist()
        samples = loaded.read(own[0], own[-1] + 1) if len(rows) == loaded.count else loaded.read_rows(own)
        for branch, positions, arguments in mapped.split(samples):
            if branch not in measurers:
                measurers[branch] = Curvatures(in_metric(branch, metric), ruler_for(metric), budget, mapped.device)
            places[at + positions.cpu()] = arguments[0].reshape(len(positions), -1).to("cpu", torch.float64)
            scalars[at + positions.cpu()] = measurers[branch](arguments)
    return places, scalars, measurers


def _loss_share(loaded: MapWithPoints, places: Tensor, result: GeometryResult, budget: MemoryBudget) -> float | None:
    if (result.flatness.relative_loss or 0) < _FLAT or not (space := InputSpace.of(loaded, budget)):
        return None
    if not (fit := flattening.flatten(space.evaluator, places, _FIT_STEPS, loaded.request.seed)):
        return None
    share = flattening.relative_loss(fit.after) / flattening.relative_loss(fit.before)
    return float(share.nan_to_num(1).clamp(0, 1))


def _plot(places: Floats, scalars: Floats, name: str) -> dict[str, bytes]:
    view = View.widest(places[np.isfinite(scalars)], name)
    title = "Curvature: red bends like a sphere, blue like a saddle"
    return {"curvature.png": png(coloured_points(places, scalars, title, view, "scalar curvature", signed=True))}
