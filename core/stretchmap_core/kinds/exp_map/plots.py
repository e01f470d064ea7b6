"""The picture of the followed geodesics."""

import numpy as np

from stretchmap_core.riemann.input_space import InputSpace
from stretchmap_core.riemann.path_plots import plot_paths
from stretchmap_core.riemann.planes import View, box_around, field_on
from stretchmap_core.spec.arrays import Floats

_SHOWN_SHOTS = 64


def exp_map_plots(space: InputSpace, points: Floats, velocities: Floats, carried: Floats | None) -> dict[str, bytes]:
    """Draw the geodesics beside straight lines, if the input has two values.

    `points` is [paths, samples, d], with NaN for a path that was lost. `carried` [paths, 2, d] holds any transported
    vector at the start and at the end.
    """
    rows = np.flatnonzero(~np.isnan(points[:, 0, 0]))[:_SHOWN_SHOTS]
    if points.shape[-1] != 2 or not len(rows):
        return {}
    times, view = np.linspace(0, 1, points.shape[1])[:, None], View.whole(space.loaded.map.first.input)
    paths = {"geodesic": points[rows], "linear": points[rows, :1] + times * velocities[rows, None]}
    shown, arrows = [each.reshape(-1, 2) for each in paths.values()], {}
    if carried is not None:
        for name, end in (("vector at the start", 0), ("carried to the end", -1)):
            arrows[name] = np.stack([points[rows, end], carried[rows, end]], 1)
            shown.append(arrows[name].sum(1))
    field = field_on(space, view, box_around(np.concatenate(shown)))
    title = "Geodesics, and straight lines with the same first velocity"
    return {"paths.png": plot_paths(field, paths, np.empty((0, 2)), title, view.labels, arrows)}
