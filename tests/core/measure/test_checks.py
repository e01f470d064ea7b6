"""Each check catches a fault planted where it looks, and lets a kink pass."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
import torch
from torch import nn

from stretchmap_core.graph import saturation
from stretchmap_core.graph.rewrites import REWRITES
from stretchmap_core.kernels.linear import elementwise, kernel
from stretchmap_core.kernels.top_k import kernel as top_k
from stretchmap_core.measure.discrepancies import combine, skipped
from stretchmap_core.measure.oracle import Oracle
from stretchmap_core.models.model import ReferenceUnavailableError
from stretchmap_core.models.torchscript.model import TorchScriptModel
from stretchmap_core.spec.results import Check, Checks
from tests.core.kinds.geometry.models import exported, mlp, normal, traced
from tests.jobs import audit, refusal

aten = torch.ops.aten


@pytest.mark.parametrize(("save", "runtime"), [(exported, "onnxruntime"), (traced, "the original TorchScript module")])
def test_the_forward_check_catches_a_wrong_operator(save, runtime, tmp_path, monkeypatch):
    path = save(mlp(4, 8, 3), normal(1, 4), tmp_path)
    monkeypatch.setitem(REWRITES, aten.tanh.default, lambda x: 2 * (2.01 * x).sigmoid() - 1)
    error = refusal(path, normal(20, 4))
    assert error.code == "check_failed"
    assert f"differs from that of {runtime}" in error.detail


def test_the_derivative_check_catches_a_wrong_slope_in_a_rule(tmp_path, monkeypatch):
    monkeypatch.setattr(elementwise, "diagonal", lambda slope, right=elementwise.diagonal: right(slope.sqrt()))
    error = refusal(traced(mlp(4, 8, 3), normal(1, 4), tmp_path), normal(20, 4))
    assert error.code == "check_failed"
    assert "batched Jacobian differs" in error.detail


@pytest.mark.parametrize("factor", [0, 1.01])
def test_the_derivative_check_catches_a_fault_that_starts_after_the_first_chunk(factor, tmp_path, monkeypatch):
    calls, exact_spectra = [], kernel.exact_spectra

    def faulty(outputs, matrices, *options):
        calls.append(len(outputs))
        return exact_spectra(outputs, matrices * (factor if len(calls) > 1 else 1), *options)

    monkeypatch.setattr(kernel, "exact_spectra", faulty)
    path = traced(nn.Sequential(mlp(40, 80, 30), nn.Softmax(-1)), normal(1, 40), tmp_path)
    error = refusal(path, normal(60, 40), limits={"memory_bytes": 1 << 21})
    assert len(calls) > 1
    assert error.code == "check_failed"


def test_the_checks_catch_rows_that_changed_places(tmp_path, monkeypatch):
    call = kernel.Exact.__call__

    def shifted(self, arguments, indices):
        return replace(call(self, [arguments[0].roll(1, 0)], indices), outputs=call(self, arguments, indices).outputs)

    monkeypatch.setattr(kernel.Exact, "__call__", shifted)
    assert refusal(traced(mlp(4, 8, 3), normal(1, 4), tmp_path), normal(20, 4)).code == "check_failed"


def test_differences_catch_a_rule_that_is_wrong_in_autograd_too(tmp_path, monkeypatch):
    monkeypatch.setitem(saturation.FIRST_ORDER, aten.sin.default, lambda x: 0.99 * x.sin() + 0.01 * x.sin().detach())
    error = refusal(traced(torch.sin, normal(1, 4), tmp_path), normal(20, 4))
    assert "autograd differs from central differences" in error.detail


def test_the_derivative_check_covers_the_matrix_free_path(tmp_path, monkeypatch):
    for name in ("pull_back", "push"):
        right = getattr(top_k._Linearised, name)
        monkeypatch.setattr(top_k._Linearised, name, lambda self, vectors, right=right: 1.01 * right(self, vectors))
    path = traced(mlp(9, 20, 12), normal(1, 9), tmp_path)
    assert "batched Jacobian differs" in refusal(path, normal(5, 9), method="top_k", top_k=2).detail


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_the_determinism_check_catches_a_model_that_keeps_state(tmp_path):
    torch.jit.script(Counting()).save(tmp_path / "model.pt")
    error = refusal(tmp_path / "model.pt", normal(5, 3))
    assert error.code == "nondeterministic_model"
    assert "keeps state" in error.detail


def test_a_float32_runtime_may_round_differently_twice_in_a_float64_analysis(tmp_path, monkeypatch):
    steady, factors = TorchScriptModel.reference, cycle([1, 1 + 2e-7, 1 + 4e-7, 1 + 6e-7, 1 + 8e-7])

    def unsteady(self, names):
        return lambda feeds: [each * next(factors) for each in steady(self, names)(feeds)]

    monkeypatch.setattr(TorchScriptModel, "reference", unsteady)
    found = audit(traced(mlp(4, 8, 3), normal(1, 4), tmp_path), normal(3, 4), precision="float64")
    assert found.result.checks.deterministic.status == "passed"
    assert found.result.checks.deterministic.error > 1e-8


def test_a_check_that_cannot_run_says_why(tmp_path, monkeypatch):
    def unavailable(self, names):
        raise ReferenceUnavailableError("it needs a kernel that is missing")

    monkeypatch.setattr(TorchScriptModel, "reference", unavailable)
    found = audit(traced(mlp(4, 8, 3), normal(1, 4), tmp_path), normal(5, 4))
    assert (found.result.checks.forward.status, found.result.checks.derivative.status) == ("skipped", "passed")
    assert "a kernel that is missing" in found.result.checks.forward.detail
    assert "a kernel that is missing" in found.warnings["check_skipped"]


def test_a_derivative_check_that_cannot_run_says_why(tmp_path, monkeypatch):
    def unavailable(*_):
        raise NotImplementedError("no float64 kernel")

    monkeypatch.setattr(Oracle, "pull_back", unavailable)
    found = audit(traced(mlp(4, 8, 3), normal(1, 4), tmp_path), normal(5, 4))
    assert found.result.checks.derivative.status == "skipped"
    assert "no float64 kernel" in found.warnings["check_skipped"]


def test_a_switch_within_rounding_passes_with_a_warning(tmp_path):
    # In float32 the sum is exactly 0, and in float64 just above it.
    path = traced(lambda x: x + (x[:, :1] + x[:, 1:] - 1).relu(), normal(1, 2), tmp_path)
    found = audit(path, np.array([[1, 1e-9]], np.float32))
    assert found.result.checks.derivative.status == "passed"
    assert "kink" in found.warnings


def test_ties_in_real_data_do_not_fail_the_checks(tmp_path):
    network = nn.Sequential(nn.Conv2d(1, 2, 3, bias=False), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), mlp(18, 3))
    images = torch.zeros(4, 1, 8, 8)
    images[:, :, 2:7, :5] = 1
    assert audit(traced(network, images[:1], tmp_path), images).result.checks.derivative.error < 1e-5


def chaotic(x):
    for _ in range(20):
        x = (4 * x).sin()
    return x


def test_a_check_that_must_allow_too_much_is_skipped(tmp_path):
    found = audit(traced(chaotic, normal(1, 1), tmp_path), normal(1, 1).double())
    assert found.result.checks.derivative.status == "skipped"
    assert "over 0.05" in found.warnings["check_skipped"]


def test_a_point_that_decides_nothing_is_replaced_by_another(tmp_path, monkeypatch):
    pull_back, points = Oracle.pull_back, torch.arange(1.0, 21)[:, None]

    def lost_at_the_ends(self, arguments, cotangents):
        return pull_back(self, arguments, cotangents) * (1 if 1 < arguments[0].item() < 20 else torch.inf)

    monkeypatch.setattr(Oracle, "pull_back", lost_at_the_ends)
    path = traced(torch.square, points[:1], tmp_path)
    check = audit(path, points).result.checks.derivative
    assert (check.status, check.points) == ("passed", 2)
    assert audit(path, points[:1]).result.checks.derivative.status == "skipped"


def test_a_skipped_shard_makes_the_whole_check_skipped():
    passed = Check(status="passed", error=1e-7, tolerance=1e-3, points=2, detail="")
    shards = [Checks(forward=passed, derivative=each, deterministic=passed) for each in (passed, skipped("no"), passed)]
    merged = combine(shards)
    assert (merged.forward.status, merged.derivative.status, merged.derivative.detail) == ("passed", "skipped", "no")
