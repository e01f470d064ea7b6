"""The pictures of shortest paths."""

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from stretchmap_core.kinds.geodesic.spec import GeodesicResult
from stretchmap_core.riemann.input_space import InputSpace
from stretchmap_core.riemann.neighbours import distances_to_nearest, reach_of
from stretchmap_core.riemann.path_plots import (
    KINDS,
    plot_decoded,
    plot_distances_from_data,
    plot_paths,
    plot_speeds,
    plot_strips,
)
from stretchmap_core.riemann.planes import View, box_around, field_on
from stretchmap_core.spec.arrays import Floats
from stretchmap_core.spec.errors import StretchmapError

_SHOWN_PAIRS, _SHOWN_POINTS = 3, 2000
_FRAMES, _GRID, _MOST_DECODED = 11, 33, 20_000_000
# A whole log map is as long as its path, and would hide it.
_ARROW = 0.25
_SMALLEST_SIDE = 7
_LONGEST_SIDE = 256


def geodesic_plots(
    space: InputSpace, result: GeodesicResult, arrays: Mapping[str, Floats], reference: Tensor | None
) -> dict[str, bytes]:
    """Draw the pairs whose straight line is the longest detour, and return the PNGs by file name.

    `arrays` are those of paths.npz, and `reference` holds the reference points, if there are any.
    """
    found = [row for row, pair in enumerate(result.paths) if pair.geodesic]
    rows = sorted(found, key=lambda row: -(result.paths[row].length_ratio or 0))[:_SHOWN_PAIRS]
    worst, points = rows[0], {kind: arrays[f"{kind}_points"] for kind in KINDS}
    plots = _in_planes(space, result, points, rows, reference) if result.map.input_dim > 1 else {}
    plots["speeds.png"] = plot_speeds({kind: arrays[f"{kind}_speeds"][worst] for kind in KINDS}, worst)
    drawn = {kind: torch.from_numpy(each[worst]) for kind, each in points.items() if not np.isnan(each[worst]).any()}
    if reference is not None:
        distances = {kind: distances_to_nearest(each, reference).numpy() for kind, each in drawn.items()}
        plots["from_data.png"] = plot_distances_from_data(distances, reach_of(reference), worst)
    frames = np.unique(np.linspace(0, points["geodesic"].shape[1] - 1, _FRAMES).round().astype(int))
    strips = {kind: _as_images(space.decoded(each[frames].numpy()), space.output_shape) for kind, each in drawn.items()}
    if images := {kind: each for kind, each in strips.items() if each is not None}:
        plots["strips.png"] = plot_strips(images, worst)
    return plots


def _in_planes(
    space: InputSpace, result: GeodesicResult, points: Mapping[str, Floats], rows: list[int], reference: Tensor | None
) -> dict[str, bytes]:
    """The paths at `rows`, in the input space and as outputs. Past two dimensions, only the first of them."""
    view, among = View.whole(result.map.input), np.empty((0, result.map.input_dim))
    title = "Paths over the metric" + (f": the {len(rows)} longest detours" if len(result.paths) > len(rows) else "")
    if result.map.input_dim > 2:
        rows, view = rows[:1], _plane_of(points["geodesic"][rows[0]])
        title = f"Path {rows[0]}, projected on the plane that fits its geodesic"
    elif reference is not None:
        among = reference[:: 1 + len(reference) // _SHOWN_POINTS].numpy()
    flat = {kind: view.project(each[rows]) for kind, each in points.items()}
    unknown = np.full(result.map.input_dim, np.nan)
    velocities = np.array([getattr(result.paths[row].geodesic, "log_map", None) or unknown for row in rows])
    arrows = np.stack([flat["geodesic"][:, 0], _ARROW * velocities @ view.axes.T], 1)
    box = box_around(np.concatenate([each.reshape(-1, 2) for each in (*flat.values(), arrows.sum(1))]))
    named = {f"log map × {_ARROW}": arrows}
    plots = {"paths.png": plot_paths(field_on(space, view, box), flat, view.project(among), title, view.labels, named)}
    if result.map.output_dim > 1 and result.map.output_dim * (_SHOWN_POINTS + _GRID**2) <= _MOST_DECODED:
        # The grid goes where the paths do not, and the model may fail there.
        with suppress(StretchmapError):
            decoded = {kind: space.decoded(each[rows[:1]]) for kind, each in points.items()}
            seen = View.widest(decoded["geodesic"].reshape(-1, decoded["geodesic"].shape[-1]), result.map.output)
            grid = view.origin + np.stack(np.meshgrid(*np.linspace(box[0], box[1], _GRID).T), -1) @ view.axes
            lines = {kind: seen.project(each) for kind, each in decoded.items()}
            grid, among = (seen.project(space.decoded(each)) for each in (grid, among))
            plots["outputs.png"] = plot_decoded(lines, grid, among, seen.labels)
    return plots


def _plane_of(path: Floats) -> View:
    """From the start, with axes along the chord and along the path's main deviation from it."""
    moves = path - path[0]
    along = np.linalg.svd(moves[-1:], full_matrices=False).Vh[0]
    deviation = np.linalg.svd(moves - np.outer(moves @ along, along), full_matrices=False).Vh[0]
    axes = np.linalg.qr(np.stack([along, deviation], 1)).Q.T
    signs = np.where(axes @ (moves[-1] + moves.mean(0)) < 0, -1, 1)[:, None]
    return View(path[0], axes * signs, ("along the straight line", "across it"))


def _as_images(values: Floats, shape: tuple[int, ...]) -> Floats | None:
    """[frames, m] -> [frames, height, width, 1 or 3], if the output looks like an image."""
    sizes = [size for size in shape if size > 1]
    # A flat output is taken for a square picture only if its values could be pixels.
    if len(sizes) == 1 and (side := math.isqrt(sizes[0])) ** 2 == sizes[0] and np.abs(values).max() <= 1:
        sizes = [side, side]
    images = values.reshape(len(values), *sizes)
    if len(sizes) == 2:
        images = images[..., None]
    elif len(sizes) == 3 and sizes[0] == 3:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[-1] not in (1, 3) or min(images.shape[1:3]) < _SMALLEST_SIDE:
        return None
    stride = -(-max(images.shape[1:3]) // _LONGEST_SIDE)
    return images[:, ::stride, ::stride]
