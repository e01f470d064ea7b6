"""The picture of the mean among its points."""

import numpy as np

from stretchmap_core.kinds.frechet_mean.spec import FrechetMeanResult
from stretchmap_core.report.style import ORANGE, png
from stretchmap_core.riemann.plane_plots import INK, coloured_points
from stretchmap_core.riemann.planes import View
from stretchmap_core.spec.arrays import Floats

_SHOWN_PATHS = 16


def plot_mean(nodes: Floats, distances: Floats, result: FrechetMeanResult) -> dict[str, bytes]:
    """Draw the points, both means and some of the paths, from the [n, N + 1, d] nodes of all."""
    points = nodes[:, -1]
    view = View.widest(points, result.map.input)
    axes = coloured_points(points, distances, "The mean, and shortest paths from it", view, "distance from the mean")
    for path in nodes[:: -(-len(nodes) // _SHOWN_PATHS)]:
        axes.plot(*view.project(path).T, color=ORANGE, linewidth=0.8, alpha=0.8)
    marks = {"Fréchet mean": (result.mean, "*", ORANGE, 16), "ordinary average": (result.latent_mean, "X", INK, 9)}
    for label, (place, shape, colour, size) in marks.items():
        axes.plot(
            *view.project(np.array([place])).T,
            shape,
            color=colour,
            markeredgecolor="white",
            markersize=size,
            label=label,
        )
    axes.figure.legend(loc=(0.02, 0.895), ncols=2, frameon=False, fontsize=9)
    return {"mean.png": png(axes)}
