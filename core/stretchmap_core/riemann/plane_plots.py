"""The metric over a plane, as PNG bytes."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import EllipseCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stretchmap_core.report.style import png
from stretchmap_core.riemann.planes import MetricField, View
from stretchmap_core.spec.arrays import Floats

_ELLIPSES_ALONG, _SHOWN_POINTS = 9, 4000
INK = "#1c2330"
# Differences this small are rounding, and should not look like a landscape.
_LEAST_RANGE = 0.01


def plot_metric_ellipses(field: MetricField, points: Floats, view: View, note: str, span: float = 0.0) -> bytes:
    """Draw ellipses over the metric's log volume. Each holds the steps that move the output equally far.

    `note` goes under the title, and the colours cover a range of at least `span`.
    """
    axes = plane_axes(_noted("Equal steps of the output: narrow where the map stretches", note), view.labels)
    shade(axes, field, field.log_volume(), "log volume, ½ ln det G", "YlGnBu", 0.65, span)
    scatter(axes, points)
    values, vectors = field.eigen()
    count = len(field.across)
    picked = ((np.arange(_ELLIPSES_ALONG) + 0.5) * count / _ELLIPSES_ALONG).astype(int)
    values, vectors = values[np.ix_(picked, picked)].reshape(-1, 2), vectors[np.ix_(picked, picked)].reshape(-1, 2, 2)
    centres = np.stack(np.meshgrid(field.across[picked], field.up[picked]), -1).reshape(-1, 2)
    if (kept := values[:, 1] > 0).any():
        radii = np.maximum(values[kept], 1e-12 * values[kept, 1:]) ** -0.5
        cell = min(np.ptp(field.across), np.ptp(field.up)) / _ELLIPSES_ALONG
        sizes = radii * 0.9 * cell / np.quantile(radii[:, 0], 0.7)
        # Those that would cover their neighbours keep their shape, not their size, and are dashed.
        shrink = np.minimum(1, 1.25 * cell / sizes[:, :1])
        angles = np.degrees(np.arctan2(vectors[kept, 1, 0], vectors[kept, 0, 0]))
        widths, heights = (sizes * shrink).T
        ellipses = EllipseCollection(
            widths, heights, angles, units="xy", offsets=centres[kept], offset_transform=axes.transData
        )
        ellipses.set(facecolor="none", edgecolor=INK, linewidth=0.9)
        ellipses.set_linestyle([(0, (2.5, 1.5)) if each < 1 else "-" for each in shrink[:, 0]])
        axes.add_collection(ellipses, autolim=False)
        if (shrink < 1).any():
            axes.set_xlabel(f"{view.labels[0]}      (dashed: drawn smaller than it is)")
    return png(axes)


def plot_flattening_loss(field: MetricField, alpha: float, points: Floats, view: View, note: str) -> bytes:
    """Draw how far the metric is from `alpha` times the identity, over the plane."""
    axes = plane_axes(_noted("Where the metric is far from flat", note), view.labels)
    # Under the square of the noise floor, the loss is rounding.
    with np.errstate(all="ignore"):
        losses = np.log10(np.maximum(field.flattening_loss(alpha) / (2 * alpha * alpha), (100 * field.floor) ** 2))
    shade(axes, field, losses, "log₁₀ of the relative loss, ‖G − α*I‖² / 2α*²", "YlOrRd", strongest=0.85)
    scatter(axes, points)
    return png(axes)


def plane_axes(title: str, labels: tuple[str, str]) -> Axes:
    """Return the axes of a new figure with equal scales, and space beside them for a colour bar."""
    figure = Figure(figsize=(6.4, 5), dpi=130)
    axes = figure.add_axes((0.11, 0.11, 0.71, 0.79), aspect="equal")
    figure.text(0.02, 0.975, title, fontsize=11, va="top", parse_math=False)
    axes.set_xlabel(labels[0], parse_math=False)
    axes.set_ylabel(labels[1], parse_math=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
    return axes


def shade(
    axes: Axes, field: MetricField, values: Floats, label: str, colours: str, strongest: float, span: float = 0.0
) -> None:
    """Fill the plane with [up, across] values. The colours stay light, since lines go on top."""
    axes.set(xlim=field.across[[0, -1]], ylim=field.up[[0, -1]])
    if not (finite := np.isfinite(values)).any():
        return
    low, high = np.quantile(values[finite], [0.005, 1])
    margin = max(0, max(_LEAST_RANGE, span) - (high - low)) / 2
    half_x, half_y = (np.diff(each[:2])[0] / 2 for each in (field.across, field.up))
    image = axes.imshow(
        np.where(finite, values, np.nan),
        origin="lower",
        extent=(field.across[0] - half_x, field.across[-1] + half_x, field.up[0] - half_y, field.up[-1] + half_y),
        cmap=ListedColormap(colormaps[colours](np.linspace(0, strongest, 32))),
        vmin=low - margin,
        vmax=high + margin,
        interpolation="bilinear",
        interpolation_stage="data",
    )
    axes.set(xlim=field.across[[0, -1]], ylim=field.up[[0, -1]])
    _colour_bar(axes, image, label)


def coloured_points(points: Floats, values: Floats, title: str, view: View, label: str, signed: bool = False) -> Axes:
    """Draw some of the [n, d] points in the colours of their values. `signed` ones are white at 0."""
    axes, known = plane_axes(title, view.labels), np.flatnonzero(np.isfinite(values))
    rows = known[:: 1 + len(known) // _SHOWN_POINTS]
    most = float(np.quantile(np.abs(values[rows]), 0.95)) if signed else 0
    scale: dict[str, Any] = {"cmap": "coolwarm", "vmin": -most, "vmax": most} if most else {"cmap": "viridis"}
    across, up = view.project(points[rows]).T
    dots = axes.scatter(across, up, c=values[rows], s=9 if len(rows) > 200 else 40, linewidths=0, **scale)
    axes.set_adjustable("datalim")
    _colour_bar(axes, dots, label)
    return axes


def _colour_bar(axes: Axes, colours: ScalarMappable, label: str) -> None:
    bar = axes.figure.add_axes((0.845, 0.11, 0.025, 0.79))
    axes.figure.colorbar(colours, cax=bar, label=label, ticks=MaxNLocator(5), format="{x:.4g}")


def scatter(axes: Axes, points: Floats) -> None:
    style = {"markersize": 2.2, "markeredgewidth": 0, "alpha": 0.35 if len(points) > 100 else 0.8}
    axes.plot(*points.T, "o", color=INK, scalex=False, scaley=False, **style)  # type: ignore[arg-type]


def _noted(title: str, note: str) -> str:
    return f"{title}\n({note})" if note else title
