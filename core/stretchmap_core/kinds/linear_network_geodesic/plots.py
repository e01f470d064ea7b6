"""The plots of a linear network's geodesic, and of a training run beside it."""

import numpy as np

from stretchmap_core.kinds.linear_network_geodesic.geodesic import Geodesic
from stretchmap_core.kinds.linear_network_geodesic.roots import Frames
from stretchmap_core.report.style import BLUE, ORANGE, logarithmic, new_axes, png
from stretchmap_core.riemann.planes import View
from stretchmap_core.spec.arrays import Floats


def linear_network_plots(path: Geodesic | None, run: Floats | None) -> dict[str, bytes]:
    """`run` holds the [checkpoints, d, d] matrices of any training run."""
    plots = {"path.png": plot_singular_values(path)} if path else {}
    return plots if run is None else {"trajectory.png": _plot_run(path, run), **plots}


def _plot_run(path: Geodesic | None, run: Floats) -> bytes:
    lines = {"training run": run} | ({"geodesic": path.matrices(np.linspace(0, 1, 101))} if path else {})
    flat = {name: each.reshape(len(each), -1) for name, each in lines.items()}
    view = View.widest(np.concatenate(list(flat.values())), "end-to-end matrix")
    axes = new_axes("The training run beside the shortest path", *view.labels)
    for (name, points), style, colour in zip(flat.items(), ("o-", "-"), (ORANGE, BLUE), strict=False):
        axes.plot(*view.project(points).T, style, color=colour, markersize=3.5, label=name)
    for name, place in zip(("start", "end"), view.project(flat["training run"][[0, -1]]), strict=True):
        axes.annotate(name, place, xytext=(4, 4), textcoords="offset points")
    axes.set_aspect("equal", "datalim")
    axes.legend(frameon=False)
    return png(axes)


def plot_singular_values(path: Geodesic) -> bytes:
    """Draw the singular values along the geodesic, and along the straight line between its ends."""
    times = np.linspace(0, 1, 101)
    matrices = path.matrices(times)
    along = path.curve.frames(times).values ** path.depth
    straight = Frames.of(matrices[0] + times[:, None, None] * (matrices[-1] - matrices[0])).values
    width = 1.8 if along.shape[1] <= 8 else 0.8

    axes = new_axes(
        f"Singular values along the path (depth {path.depth}, length {path.length:.4g})",
        "time, from start to end",
        "singular value of the end-to-end matrix",
    )
    axes.plot(times, along, color=BLUE, linewidth=width)[0].set_label("geodesic")
    # With one layer the geodesic is the straight line, and may pass through zero.
    if path.depth > 1:
        lines = axes.plot(times, straight, color=ORANGE, linestyle="--", linewidth=width * 0.6, zorder=1)
        lines[0].set_label("straight line between the matrices")
        low, high = along.min(), along.max()
        # The straight line may touch zero, which would squeeze the geodesic flat.
        low = max(min(low, straight.min()), low / 10)
        high = max(high, straight.max())
        axes.set_yscale("log")
        axes.set_ylim(low / 1.5, high * 1.5 * (high / low) ** 0.12)
        logarithmic(axes.yaxis, *axes.get_ylim())
        axes.legend(frameon=False, loc="upper center", ncols=2)
    axes.set_xlim(0, 1)
    return png(axes)
