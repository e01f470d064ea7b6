"""The plots of paths, as PNG bytes."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stretchmap_core.report.style import BLUE, GREY, ORANGE, new_axes, png
from stretchmap_core.riemann.plane_plots import INK, plane_axes, scatter, shade
from stretchmap_core.riemann.planes import MetricField
from stretchmap_core.spec.arrays import Floats

KINDS = ("geodesic", "linear", "spherical")
_NAMES = {"geodesic": "geodesic", "linear": "straight line", "spherical": "great circle"}
_COLOURS = {"geodesic": ORANGE, "linear": INK, "spherical": GREY}
_DASHES = {"geodesic": "-", "linear": "--", "spherical": ":"}
_GREEN = "#1a7f4b"
# Equal times lie between a path's dots. Of a decoded grid's lines, only every so many are drawn.
_DOTS, _GRID_STRIDE = 10, 4


def plot_paths(
    field: MetricField | None,
    paths: Mapping[str, Floats],
    among: Floats,
    title: str,
    labels: tuple[str, str],
    arrows: Mapping[str, Floats],
) -> bytes:
    """Draw paths in a plane, over the metric's log volume if there is a `field`.

    `paths` holds [paths, samples, 2] points of each kind of path, and `among` holds [n, 2] reference points.
    `arrows` holds, by their name in the legend, [paths, 2, 2] places and vectors.
    """
    axes = _with_paths(plane_axes(title, labels), paths)
    for (name, own), colour in zip(arrows.items(), (BLUE, _GREEN), strict=False):
        places, vectors = own[np.isfinite(own).all((1, 2))].transpose(1, 2, 0)
        if places.size:
            axes.quiver(*places, *vectors, color=colour, angles="xy", scale_units="xy", scale=1, width=0.005, zorder=3)
            axes.plot([], [], color=colour, marker=">", markersize=4, label=name)
    if field is not None:
        shade(axes, field, field.log_volume(), "log volume in this plane, ½ ln det G", "YlGnBu", strongest=0.55)
    scatter(axes, among)
    return _with_legend(axes)


def plot_decoded(paths: Mapping[str, Floats], grid: Floats, among: Floats, labels: tuple[str, str]) -> bytes:
    """Draw the outputs of paths and of reference points, as for `plot_paths`, over those of a [k, k, 2] grid."""
    axes = plane_axes("The longest detour, as the model outputs it", labels)
    axes.plot(
        *_joined(np.concatenate([grid[::_GRID_STRIDE], grid.swapaxes(0, 1)[::_GRID_STRIDE]])).T,
        color=BLUE,
        linewidth=0.5,
        alpha=0.4,
        label="input grid",
    )
    scatter(_with_paths(axes, paths), among)
    return _with_legend(axes)


def _with_paths(axes: Axes, paths: Mapping[str, Floats]) -> Axes:
    for kind, points in reversed(list(paths.items())):
        if not np.isnan(points).all():
            width = 2 if kind == "geodesic" else 1.2
            axes.plot(*_joined(points).T, _DASHES[kind], color=_COLOURS[kind], linewidth=width, label=_NAMES[kind])
            timed = points[:, :: max(1, round((points.shape[1] - 1) / _DOTS))]
            axes.plot(*timed.reshape(-1, 2).T, "o", color=_COLOURS[kind], markersize=2.2 * width, markeredgewidth=0)
    for end, face in ((0, "white"), (-1, ORANGE)):
        axes.plot(*paths["geodesic"][:, end].T, "o", markerfacecolor=face, markeredgecolor=ORANGE, markersize=5)
    return axes


def _joined(lines: Floats) -> Floats:
    """[lines, points, 2] as one line with gaps."""
    return np.pad(lines, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan).reshape(-1, 2)


def _with_legend(axes: Axes) -> bytes:
    axes.figure.legend(loc=(0.01, 0.9), ncols=5, frameon=False, fontsize=9, columnspacing=1)
    return png(axes)


def plot_speeds(speeds: Mapping[str, Floats], pair: int) -> bytes:
    """Draw how fast the output moves between one pair of ends. `speeds` holds [samples - 1] for each kind of path."""
    axes = new_axes(f"How fast the output moves along path {pair}", "time", "speed (its mean is the length)")
    steps = len(speeds["geodesic"])
    return _over_time(axes, (np.arange(steps) + 0.5) / steps, speeds)


def plot_distances_from_data(distances: Mapping[str, Floats], reach: float, pair: int) -> bytes:
    """Draw how far each kind of path is from the reference points, at [samples] times. Up to `reach` is inside them."""
    axes = new_axes(f"How far path {pair} strays from the data", "time", "distance to the nearest point")
    if np.isfinite(reach):
        axes.axhspan(0, reach, color=BLUE, alpha=0.08, linewidth=0, label="among the data")
    return _over_time(axes, np.linspace(0, 1, len(distances["geodesic"])), distances)


def _over_time(axes: Axes, times: Floats, lines: Mapping[str, Floats]) -> bytes:
    for kind, values in lines.items():
        if not np.isnan(values).any():
            axes.plot(times, values, _DASHES[kind], color=_COLOURS[kind], label=_NAMES[kind])
    axes.set(xlim=(0, 1), ylim=(0, 1.2 * float(np.nanmax(list(lines.values()))) or 1))
    axes.legend(frameon=False, loc="upper center", ncols=4, fontsize=9, columnspacing=1)
    return png(axes)


def plot_strips(images: Mapping[str, Floats], pair: int) -> bytes:
    """Draw the outputs between one pair of ends as a row of images for each kind of path.

    `images` holds [frames, height, width, 1 or 3] for each kind. All share one scale of brightness.
    """
    grid = np.stack(list(images.values()))
    kinds, frames, height, width, _ = grid.shape
    gap = max(1, width // 16)
    grid = (grid - grid.min()) / (np.ptp(grid) or 1)
    grid = np.pad(grid, ((0, 0), (0, 0), (0, gap), (0, gap), (0, 0)), constant_values=1)
    mosaic = grid.transpose(0, 2, 1, 3, 4).reshape(kinds * (height + gap), frames * (width + gap), -1)
    tall = min(6.0, 5.3 * mosaic.shape[0] / mosaic.shape[1])
    axes = Figure(figsize=(6.4, tall + 0.45), dpi=130).add_axes(
        (0.16, 0.05 / (tall + 0.45), 0.83, tall / (tall + 0.45))
    )
    axes.imshow(np.broadcast_to(mosaic, (*mosaic.shape[:2], 3)), interpolation="nearest")
    axes.set_title(f"The outputs along path {pair}, as {height} × {width} images", loc="left", fontsize=11)
    axes.set_xticks([])
    axes.set_yticks(np.arange(kinds) * (height + gap) + (height - 1) / 2, [_NAMES[kind] for kind in images])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return png(axes)
