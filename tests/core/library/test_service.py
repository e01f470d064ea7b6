"""`analyze` gives what a real service gives, for every kind, and on the module's own device."""

import pytest
import torch
from torch import nn

from stretchmap import Client, analyze
from stretchmap_core.spec.catalog import KINDS
from tests.core.kinds.geometry.models import mlp, normal
from tests.core.kinds.training_profile.networks import moved
from tests.core.library.test_state import python
from tests.worker.accelerators.stand_ins import library

POINTS = normal(40, 3)
LABELLED = {"x": POINTS.numpy(), "y": (POINTS[:, 0] > 0).numpy()}
CASES = {
    "geometry": ("geometry", LABELLED, {"labels": "y", "null_draws": 2}),
    "field": ("geometry", LABELLED, {"labels": "y", "points": {"slice": {"resolution": 5}}, "output": "1"}),
    "top_k": ("geometry", None, {"method": "top_k", "top_k": 2, "points": {"normal": {"count": 9}}, "seed": 4}),
    "depth_profile": ("depth_profile", POINTS.numpy(), {}),
    "gain_sweep": ("gain_sweep", POINTS.numpy(), {"gains": [0.5, 2]}),
    "diff": ("diff", LABELLED, {"labels": "y", "baseline": mlp(3, 8, 5, activation=nn.Softsign)}),
    "robustness": ("robustness", LABELLED, {"labels": "y", "output": "@logits"}),
    "training_profile": ("training_profile", LABELLED, {"labels": "y"}),
    "geodesic": ("geodesic", None, {"pairs": [[[0, 0, 1], [1, 0, 0]]], "samples": 9}),
    "exp_map": ("exp_map", None, {"starts": [[0, 0, 1]], "velocities": [[0.3, 0, 0]], "samples": 9}),
    "distances": ("distances", POINTS[:4].numpy(), {}),
    "frechet_mean": ("frechet_mean", POINTS[:6].numpy(), {}),
    "flatten": ("flatten", LABELLED, {"labels": "y", "iterations": 10}),
    "linear_network_geodesic": ("linear_network_geodesic", None, {"end": [[2, 1], [0, 3]], "samples": 5}),
}


def network_for(kind):
    if kind != "linear_network_geodesic":
        return mlp(3, 8, 5)
    network = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    for layer in network:
        nn.init.eye_(layer.weight)
    return network


def assert_same(found, expected, path="result"):
    """To rounding, since the service's child may use another number of threads."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for key in expected:
            assert_same(found[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list):
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{path}.{at}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5), path
    elif path.endswith("detail"):
        # It names the runtime that was compared with, and ends with a rounding error.
        live = found.replace("the model called directly", "the original TorchScript module")
        assert live.partition("(error")[0] == expected.partition("(error")[0], path
    else:
        assert found == expected, path


def test_every_kind_has_a_case():
    assert {kind for kind, _, _ in CASES.values()} == set(KINDS)


@pytest.mark.parametrize("name", CASES)
def test_a_module_and_its_file_give_the_services_result(name, service, tmp_path):
    (kind, data, options), path = CASES[name], tmp_path / "model.pt"
    network = network_for(kind)
    torch.jit.script(network).save(path)
    if kind == "training_profile":
        torch.jit.script(later := moved(network)).save(tmp_path / "later.pt")
        network, path = [network, later], [path, tmp_path / "later.pt"]
    with Client(service.url) as client:
        expected = client.analyze(path, data, kind=kind, **options).result
    own = dict(options)
    points = own.pop("points", None)
    for model in (network, path):
        found = analyze(model, points, kind, data=data, **own).result
        assert type(found) is type(expected)
        assert_same(found.model_dump(), expected.model_dump())


def test_a_module_is_analysed_on_its_own_device():
    script = f"""
import copy, types, torch, numpy
from stretchmap import analyze
from tests.core.kinds.geometry.models import mlp, normal
from tests.worker.accelerators import second_device

second_device.install({str(library("second_device"))!r})
network, points = mlp(3, 8, 5), normal(40, 3)
moved, there = copy.deepcopy(network).to("second"), points.to("second")
holder, expected = types.SimpleNamespace(net=moved), analyze(network, points).samples["singular_values"]
for model, data, options in [
    (moved, there, {{}}),
    (moved, points, {{}}),
    (lambda x: holder.net(x.to("second")), points, {{}}),
    (network, points, {{"device": torch.device("second", 0)}}),
    (moved, there, {{"device": "cpu"}}),
    (network, there, {{}}),
]:
    found = analyze(model, data, **options)
    numpy.testing.assert_allclose(found.samples["singular_values"], expected, atol=1e-5)
    assert all(check.status == "passed" for _, check in found.result.checks)
    print(found.result.map.device)
print(analyze(moved, there, "gain_sweep", gains=[2]).result.map.device, moved[0].weight.device.type)
"""
    assert python(script).split() == [*["second"] * 4, "cpu", "cpu", "second", "second"]
