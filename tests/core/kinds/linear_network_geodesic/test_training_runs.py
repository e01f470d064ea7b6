"""Networks as they come out of training: wide hidden layers, and checkpoints on the way."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from stretchmap import StretchmapError, analyze

KIND = "linear_network_geodesic"


def wide(values, seed=0):
    """A balanced 3-5-3 network whose end-to-end matrix is diag(values)."""
    hidden = torch.linalg.qr(torch.randn(5, 3, generator=torch.Generator().manual_seed(seed))).Q
    network, values = nn.Sequential(nn.Linear(3, 5, bias=False), nn.Linear(5, 3, bias=False)), torch.tensor(values)
    network[0].weight.data, network[1].weight.data = (
        hidden * values.abs().sqrt(),
        (hidden * values / values.abs().sqrt()).T,
    )
    return network.eval()


def test_wide_networks_have_the_closed_form_of_their_matrices(tmp_path):
    torch.onnx.export(wide([1.0, 4, 9]), (torch.ones(1, 3),), tmp_path / "m.onnx", dynamo=False)
    result = analyze(tmp_path / "m.onnx", kind=KIND, end=wide([4.0, 9, 16])).result
    assert result.length == pytest.approx(6**0.5, rel=1e-6)
    assert result.weight_line.length == pytest.approx(6**0.5, rel=1e-6)
    assert result.start_model.balanced


def test_a_detour_adds_up_its_steps():
    analysis = analyze(wide([1.0, 1, 1]), kind=KIND, via=[wide([16.0, 1, 1])], end=wide([16.0, 25, 1]))
    run = analysis.result.trajectory
    assert run.steps == pytest.approx([3 * 2**0.5, 4 * 2**0.5], rel=1e-6)
    assert (run.length, run.weight_length, run.excess) == pytest.approx((7 * 2**0.5, 7 * 2**0.5, 1.4), rel=1e-6)
    assert analysis.plots().keys() == {"trajectory.png", "path.png"}


def test_the_geodesic_itself_has_no_excess():
    ends = {"end": [[2, 1], [-1, 3]], "depth": 3, "kind": KIND}
    path = analyze([[1, 0.5], [0, 1]], **ends, samples=12).result.path
    assert analyze(path[0], via=path[1:-1], **ends).result.trajectory.excess == pytest.approx(1, abs=1e-6)


def test_a_run_through_a_singular_matrix_gives_what_is_defined():
    analysis = analyze(wide([-1.0, 1, 1]), kind=KIND, via=[wide([1.0, 1, 1])], end=wide([4.0, 1, 1]))
    result, run = analysis.result, analysis.result.trajectory
    assert (result.length, result.path, run.length, run.excess) == (None, [], None, None)
    assert (run.steps, run.measured_length) == ([None, pytest.approx(2**0.5)], pytest.approx(2**0.5))
    assert 0 < result.lower_bound <= result.weight_line.length <= run.weight_length
    assert {each.code for each in result.warnings} == {"no_path"}
    assert analysis.plots().keys() == {"trajectory.png"}


def test_a_checkpoint_of_another_size_is_named():
    with pytest.raises(StretchmapError, match=r"`via\.1` is 1 x 1"):
        analyze(np.eye(2), kind=KIND, via=[np.eye(2), [[1.0]]], end=np.eye(2), depth=2)


def test_gradient_descent_moves_a_balanced_networks_weights_as_far_as_the_metric_says():
    example = runpy.run_path(Path(__file__).parents[4] / "examples/linear_training.py")
    start, *via, end = example["checkpoints_of_training"]()
    run = analyze(start, kind=KIND, via=via, end=end).result.trajectory
    assert run.length == pytest.approx(run.weight_length, rel=2e-3)
    assert run.excess > 1.1
