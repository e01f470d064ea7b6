"""The matrix-free method, shards, memory and time."""

import numpy as np
import pytest
import torch
from torch import nn

from stretchmap_core.kernels.linear.kernel import Exact
from stretchmap_core.kernels.methods import Method
from stretchmap_core.kernels.top_k.kernel import TopKOptions
from stretchmap_core.measure import shards
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_worker.sandbox.protocol import Progressed, ShardFinished
from tests.core.kernels.networks import jacobians
from tests.core.kinds.geometry.models import by_definition, look_up, mlp, normal, traced
from tests.jobs import audit

POINTS = normal(40, 90)


@pytest.fixture(scope="module")
def network():
    return mlp(90, 120, 70)


@pytest.fixture(scope="module")
def path(network, tmp_path_factory):
    return traced(network, POINTS[:1], tmp_path_factory.mktemp("large"))


def test_top_k_estimates_lie_within_their_errors_of_the_exact_values(network, path):
    matrices = jacobians(network, POINTS)
    found, exact = audit(path, POINTS, method="top_k", top_k=3, probes=16), by_definition(matrices, depth=2)
    result = found.result
    np.testing.assert_allclose(found.singular_values, torch.linalg.svdvals(matrices)[:, :3], rtol=1e-4)
    for name in ("ftle.exponent.mean", "ftle.g_lambda", "ftle.g_j"):
        assert look_up(result, name) == pytest.approx(exact[name], rel=1e-3)
    for name in ("spectrum.anisotropy.mean", "spectrum.stable_rank.mean", "flatness.alpha", "flatness.relative_loss"):
        stderr = look_up(result, name.replace(".mean", ".stderr") if ".mean" in name else f"{name}_stderr")
        assert abs(look_up(result, name) - exact[name]) < 3 * stderr < 0.1 * exact[name], name
    assert (result.map.method, result.estimation.not_converged) == ("top_k", 0)
    assert (result.spectrum.sigma_min, result.spectrum.condition_number, result.spectrum.effective_rank) == (None,) * 3
    assert result.spectrum.noise_floor >= found.samples["residual"].max()


def test_a_single_point_has_the_error_of_its_probes(path):
    assert audit(path, POINTS[:1], method="top_k").result.spectrum.anisotropy.stderr > 0


@pytest.mark.parametrize(("fields", "remedy"), [({"probes": 0}, "`probes`"), ({"bulk": "median"}, '"bulk": "rms"')])
def test_what_cannot_be_estimated_is_null(path, fields, remedy):
    found = audit(path, POINTS[:2], method="top_k", **fields)
    assert found.result.spectrum.anisotropy is None
    assert (found.result.flatness.alpha is None) == ("probes" in fields)
    assert remedy in found.warnings["estimated"]
    assert "below_noise_floor" not in found.warnings


def test_points_that_did_not_converge_are_counted(path, monkeypatch):
    monkeypatch.setattr(TopKOptions, "most_steps", 6)
    found = audit(path, POINTS[:5], method="top_k")
    assert found.result.estimation.not_converged == 5
    assert not found.samples["converged"].any()
    assert "5 of 5 points" in found.warnings["not_converged"]


@pytest.mark.parametrize("method", ["exact", "top_k"])
def test_shards_tiles_and_threads_do_not_change_the_result(path, method, monkeypatch):
    whole = audit(path, POINTS, method=method)
    monkeypatch.setattr(shards, "_SHARD_FLOPS", 1)
    split = audit(path, POINTS, method=method, limits={"memory_bytes": 1 << 22, "threads": 2})
    assert sum(isinstance(each, ShardFinished) for each in split.updates) == 3
    progress = [each.done for each in split.updates if isinstance(each, Progressed)]
    assert progress == sorted(progress)
    assert progress[-1] == 40
    for name in ("singular_values", "anisotropy", "flatness_loss"):
        np.testing.assert_allclose(split.samples[name], whole.samples[name], rtol=2e-3)


def test_a_change_of_bulk_or_depth_computes_no_jacobian(path, monkeypatch):
    first = audit(path, POINTS)
    stored = {each.name: first.files[each.name] for each in first.updates if isinstance(each, ShardFinished)}
    monkeypatch.setattr(Method, "kernel", None)
    second = audit(path, POINTS, shards=stored, bulk="median", depth=4)
    values = first.singular_values
    np.testing.assert_allclose(second.samples["anisotropy"], values[:, 0] / np.median(values[:, 1:], axis=1))
    np.testing.assert_allclose(second.samples["ftle"], first.samples["ftle"] / 2)
    assert second.result.checks == first.result.checks


def test_tiles_shrink_until_they_fit_the_memory(network, tmp_path, monkeypatch):
    path = traced(nn.Sequential(network, nn.Softmax(-1)), POINTS[:1], tmp_path)
    expected, call, sizes = audit(path, POINTS), Exact.__call__, []

    def cramped(self, arguments, indices):
        sizes.append(len(indices))
        if len(indices) > 6:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return call(self, arguments, indices)

    monkeypatch.setattr(Exact, "__call__", cramped)
    np.testing.assert_allclose(audit(path, POINTS).singular_values, expected.singular_values, atol=1e-7)
    assert sizes[0] > 12


@pytest.mark.parametrize(
    ("count", "limits", "remedy"),
    [
        (10, {"memory_bytes": 50_000}, '"method": "top_k"'),
        (10**6, {"memory_bytes": 1 << 28}, "Use at most"),
        (10**6, {"seconds": 10}, "at least"),
    ],
)
def test_what_cannot_fit_is_refused_before_any_work(path, count, limits, remedy, monkeypatch):
    monkeypatch.setattr(Method, "kernel", None)
    with pytest.raises(StretchmapError, match=remedy) as failure:
        audit(path, points={"normal": {"count": count}}, method="exact", limits=limits, device="cpu")
    assert failure.value.code == "limit_exceeded"
