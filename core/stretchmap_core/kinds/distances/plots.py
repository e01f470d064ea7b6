"""The pictures of latent against geodesic distances."""

import numpy as np

from stretchmap_core.kinds.distances.spec import DistancesResult
from stretchmap_core.report.style import BLUE, ORANGE, new_axes, png
from stretchmap_core.riemann.plane_plots import coloured_points
from stretchmap_core.riemann.planes import View
from stretchmap_core.spec.arrays import Floats

_MOST_PAIRS = 5000


def plot_distances(
    latent: Floats, geodesic: Floats, points: Floats, overlap: Floats, result: DistancesResult
) -> dict[str, bytes]:
    """Draw the two distances of some pairs against each other, and each of the [n, d] points' neighbour overlap."""
    latent, geodesic = latent[:_MOST_PAIRS], geodesic[:_MOST_PAIRS]
    axes = new_axes(
        "Do latent distances tell how far the outputs are?",
        "distance in the latent space",
        "length of the shortest path",
    )
    is_few = len(latent) < 600
    axes.plot(
        latent,
        geodesic,
        "o",
        color=BLUE,
        markersize=4 if is_few else 2,
        alpha=0.7 if is_few else 0.25,
        markeredgewidth=0,
    )
    if latent.any():
        ends = np.array([0, latent.max()])
        axes.plot(ends, ends * (latent @ geodesic) / (latent @ latent), color=ORANGE, label="if the space were flat")
        axes.legend(frameon=False, loc="upper left")
    axes.set(xlim=(0, None), ylim=(0, None))
    title = "Where latent neighbours are the true ones"
    label = f"share of the {result.neighbours} nearest that agree"
    return {
        "distances.png": png(axes),
        "neighbours.png": png(coloured_points(points, overlap, title, View.widest(points, result.map.input), label)),
    }
