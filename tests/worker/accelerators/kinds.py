"""A small request of every kind of analysis, by each method, for a service with or without a stand-in."""

import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.core.kinds.geometry.models import exported, mlp, normal, traced
from tests.service.support import succeed, upload

POINTS = {"points": {"normal": {"count": 40}}}
GRID = {"points": {"grid": {"bounds": [[-1, 1]] * 2, "resolution": 9}}}
# name -> the model, the request's other fields, and a number of its result
CASES = {
    "dense": ("plane", POINTS, "ftle.exponent.mean"),
    "field": ("plane", GRID | {"null_draws": 2}, "ftle.g_lambda"),
    "steps": ("plane", POINTS | {"steps": 3}, "ftle.exponent.mean"),
    "convolution": ("image", POINTS, "spectrum.sigma_max.mean"),
    "top_k": ("image", POINTS | {"method": "top_k", "top_k": 2}, "spectrum.sigma_max.mean"),
    "float64": ("decoder", POINTS | {"precision": "float64"}, "flatness.metric_variance"),
    "many": ("decoder", {"points": {"normal": {"count": 12_000}}}, "flatness.loss"),
    "depth_profile": ("image", POINTS | {"kind": "depth_profile"}, "layers.0.ftle.exponent.mean"),
    "gain_sweep": ("plane", POINTS | {"kind": "gain_sweep", "gains": [2]}, "gains.0.ftle.exponent.mean"),
    "diff": ("image", POINTS | {"kind": "diff", "baseline": "tuned"}, "layers.0.share"),
    "robustness": ("image", POINTS | {"kind": "robustness", "bounds": [-5, 5]}, "radius.estimate.mean"),
    "training_profile": (
        None,
        POINTS | {"kind": "training_profile", "checkpoints": ["image", "tuned"]},
        "checkpoints.1.kernel_alignment",
    ),
    "geodesic": ("decoder", {"kind": "geodesic", "pairs": [[[0, 0, 1], [1, 0, 0]]]}, "paths.0.geodesic.length"),
    "exp_map": (
        "decoder",
        {"kind": "exp_map", "starts": [[0, 0, 1]], "velocities": [[0.3, 0, 0]], "transport": [[0, 1, 0]]},
        "paths.0.transported.1",
    ),
    "curvature": ("decoder", {"points": {"normal": {"count": 8}}, "curvature": True}, "curvature.scalar.mean"),
    "distances": ("decoder", {"kind": "distances", "points": {"normal": {"count": 3}}}, "matrix.0.1"),
    "frechet_mean": ("decoder", {"kind": "frechet_mean", "points": {"normal": {"count": 3}}}, "variance"),
    "flatten": ("decoder", POINTS | {"kind": "flatten", "iterations": 10}, "before.relative_loss"),
    "linear_network_geodesic": (
        None,
        {"kind": "linear_network_geodesic", "start": [[1, 0], [0, 1]], "end": [[2, 1], [0, 3]], "depth": 2},
        "length",
    ),
}


@cache
def model(name):
    torch.manual_seed(0)
    image = nn.Sequential(nn.Conv2d(1, 3, 3), nn.GELU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 4))
    if name == "tuned":
        image.load_state_dict({key: 1.05 * value for key, value in image.state_dict().items()})
    save, network, shape = {
        "plane": (exported, mlp(2, 8, 2), [2]),
        "decoder": (traced, mlp(3, 16, 9), [3]),
        "image": (exported, image, [1, 6, 6]),
        "tuned": (traced, image, [1, 6, 6]),
    }[name]
    with tempfile.TemporaryDirectory() as folder:
        return save(network, normal(1, *shape), Path(folder)).read_bytes()


def body(http, name, **fields):
    network, own, _ = CASES[name]
    if "checkpoints" in own:
        own = own | {"checkpoints": [upload(http, "model", model(each)) for each in own["checkpoints"]]}
    own = own | ({"baseline": upload(http, "model", model(own["baseline"]))} if "baseline" in own else {})
    return {"kind": "geometry"} | own | ({"model": upload(http, "model", model(network))} if network else {}) | fields


def checked_result(http, plain, name, **fields):
    """The case's result from `http`, which has passed every check and agrees with that of the `plain` service."""
    found, expected = succeed(http, body(http, name, **fields))["result"], succeed(plain, body(plain, name))["result"]
    assert {check["status"] for check in found["checks"].values() if check["applies"]} == {"passed"}
    assert {each["code"] for each in found["warnings"]} == {each["code"] for each in expected["warnings"]}
    assert _number(found, CASES[name][2]) == pytest.approx(_number(expected, CASES[name][2]), rel=1e-3)
    return found


def _number(result, path):
    for step in path.split("."):
        result = result[int(step) if step.isdigit() else step]
    return result
