"""Uploaded linear models as the ends."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from stretchmap_core.kinds.linear_network_geodesic import models
from stretchmap_core.kinds.linear_network_geodesic.chain import read_chain
from stretchmap_core.spec.errors import StretchmapError
from tests.core.kinds.linear_network_geodesic.matrices import conditioned, rotation, run


def network(weights, bias=False):
    model = nn.Sequential(*(nn.Linear(len(each), len(each), bias=bias) for each in weights))
    for layer, weight in zip(model, weights, strict=True):
        layer.weight.data = torch.tensor(weight, dtype=torch.float32)
    return model


def save(model, path, shape=(1, 3)):
    x = torch.ones(shape)
    if path.suffix == ".onnx":
        torch.onnx.export(model.eval(), (x,), path, dynamo=False)
    elif path.suffix == ".pt2":
        torch.export.save(torch.export.export(model.eval(), (x,)), path)
    else:
        torch.jit.trace(model.eval(), x).save(path)
    return path


def unbalanced(depth, seed=0):
    generator = np.random.default_rng(seed)
    return np.array([conditioned(3, 2, generator) for _ in range(depth)])


def balanced(values, inner_seed=1):
    """Three layers. The seed changes the layers, but not their product."""
    first, last = (rotation(3, np.random.default_rng(seed)) for seed in (10, 11))
    generator = np.random.default_rng(inner_seed)
    frames = [first, rotation(3, generator), rotation(3, generator), last]
    return np.array([frames[p + 1] * values @ frames[p].T for p in range(3)])


@pytest.mark.parametrize(
    ("name", "shape", "bias"),
    [("m.onnx", (1, 3), True), ("m.onnx", (1, 1, 3), False), ("m.pt", (4, 3), False), ("m.pt2", (1, 3), True)],
)
def test_every_format_gives_the_product_of_its_layers(tmp_path, name, shape, bias):
    first, second = weights = unbalanced(2)
    job = run(save(network(weights, bias), tmp_path / name, shape), 4 * second @ first)
    result, gap = job.result, np.linalg.norm(second.T @ second - first @ first.T) / np.linalg.norm(first @ first.T)
    assert result.path[0] == pytest.approx(second @ first, abs=1e-6)
    assert result.length == pytest.approx(np.sqrt(2 * np.linalg.norm(second @ first, "nuc")), rel=1e-6)
    assert (result.depth, result.start_model.has_bias, result.end_model, result.weight_line) == (2, bias, None, None)
    assert result.start_model.imbalance == pytest.approx(gap, rel=1e-5)
    assert job.warnings.keys() - {"shortest_found"} == {"unbalanced_model", *["biases_ignored"] * bias}
    assert {check.status for _, check in result.checks} == {"passed"}


@pytest.mark.parametrize("inner_seed", [1, 2])
def test_the_line_between_balanced_weights_stays_balanced_only_if_their_inner_frames_agree(tmp_path, inner_seed):
    first, last = balanced([3, 2, 1]), balanced([2, 1.5, 0.5], inner_seed)
    job = run(save(network(first), tmp_path / "a.onnx"), save(network(last), tmp_path / "b.onnx"))
    result = job.result
    assert result.start_model.balanced
    assert result.end_model.balanced
    assert result.length == pytest.approx(np.sqrt(3 * 1.5), rel=1e-6)
    assert result.weight_line.length == pytest.approx(np.linalg.norm(last - first), rel=1e-6)
    assert result.weight_line.stays_balanced == (inner_seed == 1)
    assert job.arrays("factors.npz")["factors"][0] == pytest.approx(first, abs=1e-5)
    assert job.arrays("factors.npz")["factors"][-1] == pytest.approx(balanced([2, 1.5, 0.5]), abs=1e-5)


def test_models_of_different_depth_need_a_depth(tmp_path):
    ends = [save(network(unbalanced(depth, depth)), tmp_path / f"{depth}.onnx") for depth in (1, 3)]
    with pytest.raises(StretchmapError, match="Set `depth`"):
        run(*ends)
    job = run(*ends, depth=3)
    assert "depth_overridden" in job.warnings
    assert (job.result.start_model.depth, job.result.end_model.depth, job.result.weight_line) == (1, 3, None)


def test_weights_multiplied_beforehand_count_as_one_layer_with_a_warning(tmp_path):
    class Multiplied(nn.Sequential):
        def forward(self, x):
            return x @ (self[1].weight @ self[0].weight).T

    job = run(save(Multiplied(*network(unbalanced(2))), tmp_path / "m.pt"), np.eye(3))
    assert (job.result.depth, set(job.warnings)) == (1, {"single_layer"})


def test_a_layer_shared_between_positions_is_refused(tmp_path):
    with pytest.raises(StretchmapError, match="not one matrix that acts on the whole sample"):
        run(save(network(unbalanced(2)), tmp_path / "m.onnx", (1, 2, 3)), np.eye(6))


class Skipping(nn.Linear):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(
    ("layers", "code", "words"),
    [
        (lambda: [nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3)], "not_linear_network", "relu"),
        (lambda: [nn.Linear(3, 2), nn.Linear(2, 3)], "not_linear_network", "3 values into 2"),
        (lambda: [nn.Linear(3, 5), nn.Linear(5, 4)], "not_linear_network", "3 values into 4"),
        (lambda: [nn.Linear(3, 513), nn.Linear(513, 3)], "limit_exceeded", "513 units"),
        (lambda: [Skipping(3, 3)], "not_linear_network", "skip connection"),
        (lambda: [nn.Linear(33, 33)], "limit_exceeded", "33 inputs"),
    ],
)
def test_other_models_are_refused(tmp_path, layers, code, words):
    model = nn.Sequential(*layers())
    with pytest.raises(StretchmapError, match=f"In `end`: .*{words}") as raised:
        run(np.eye(3), save(model, tmp_path / "m.onnx", (1, model[0].in_features)))
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("misread", "words"),
    [
        (lambda chain: replace(chain, weights=[each.T for each in chain.weights]), "Jacobian"),
        (lambda chain: replace(chain, biases=[each + 0.1 for each in chain.biases]), "onnxruntime"),
    ],
)
def test_a_misread_model_fails_its_check(tmp_path, monkeypatch, misread, words):
    monkeypatch.setattr(models, "read_chain", lambda branch: misread(read_chain(branch)))
    with pytest.raises(StretchmapError, match=words) as raised:
        run(save(network(unbalanced(2)), tmp_path / "m.onnx"), np.eye(3))
    assert raised.value.code == "check_failed"
