"""Whose fault a failure is, and what is said of a machine."""

import platform
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

from stretchmap.settings import Settings
from stretchmap_core.kernels.linear.kernel import Exact
from stretchmap_core.measure.oracle import Oracle
from stretchmap_worker.sandbox.protocol import Survey
from stretchmap_worker.sandbox.sandbox import clean_environment
from stretchmap_worker.supervisor import gpus
from tests.core.kinds.geometry.models import mlp, normal, traced
from tests.jobs import audit, refusal
from tests.service.cli.command import call

POINTS = normal(40, 4)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return traced(nn.Sequential(mlp(4, 8, 3), nn.Softmax(-1)), POINTS[:1], tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    "words",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: out of memory",
    ],
)
def test_a_cuda_librarys_lack_of_memory_halves_the_tile(path, monkeypatch, words):
    solve = Exact.__call__

    def cramped(self, arguments, indices):
        if len(indices) > 20:
            raise RuntimeError(words)
        return solve(self, arguments, indices)

    expected = audit(path, POINTS, device="cpu").singular_values
    monkeypatch.setattr(Exact, "__call__", cramped)
    monkeypatch.setattr("stretchmap_core.measure.point_pass._SMALLEST_BUDGET", 1)
    np.testing.assert_allclose(audit(path, POINTS, device="cpu").singular_values, expected, atol=1e-6)


@pytest.mark.parametrize("part", [(Exact, "each_output"), (Oracle, "pull_back")])
@pytest.mark.parametrize(
    ("error", "code"),
    [
        (RuntimeError("Unable to handle autograd's threading in combination with fork"), "internal_error"),
        (RuntimeError("Expected all tensors to be on the same device"), "internal_error"),
        (IndexError("index 3 is out of bounds"), "internal_error"),
        (torch.linalg.LinAlgError("linalg.eigh: The algorithm failed to converge"), "internal_error"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"), "device_failed"),
    ],
)
def test_a_fault_of_ours_is_not_blamed_on_the_model(path, monkeypatch, capsys, part, error, code):
    monkeypatch.setattr(*part, Mock(side_effect=error))
    assert refusal(path, POINTS).code == code
    assert "Traceback" in capsys.readouterr().err


def test_what_torch_lacks_or_the_model_refuses_is_named(tmp_path):
    assert refusal(traced(lambda x: torch.special.zeta(x * x + 2, x * x + 1), POINTS[:1], tmp_path), POINTS).code == (
        "unsupported_operator"
    )
    lookup = traced(lambda x: x * torch.arange(9.0)[x.abs().long()], POINTS[:1], tmp_path)
    failure = refusal(lookup, torch.cat([POINTS, torch.full((1, 4), 50)]))
    assert (failure.code, "out of bounds" in failure.detail) == ("invalid_dataset", True)


@pytest.mark.skipif(not hasattr(torch, "_native"), reason="this torch sends no operator to Triton")
def test_torch_compiles_no_triton_kernel_in_a_jobs_environment(monkeypatch, tmp_path):
    from torch._native.common_utils import check_native_jit_disabled

    assert not check_native_jit_disabled.__wrapped__()
    for name, value in clean_environment({}, tmp_path).items():
        monkeypatch.setenv(name, value)
    assert check_native_jit_disabled.__wrapped__()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_driver_that_torch_cannot_use_is_explained(monkeypatch, caplog):
    monkeypatch.setattr(gpus, "has_driver", lambda: True)
    assert gpus.usable_gpus(Settings(device="auto"), None) == []
    assert ("NVIDIA driver" if torch.version.cuda else "not compiled with CUDA") in caplog.text


def test_an_old_driver_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(gpus, "_NVIDIA_VERSION", tmp_path / "version")
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 2024")
    assert "needs driver 580 or newer, not 550.54.15" in gpus.why_no_gpu(Survey(cuda="13.0"))
    assert "nvidia-smi" in gpus.why_no_gpu(Survey(cuda="12.8"))


def test_the_doctor_passes_a_sound_machine():
    ended = call("doctor", STRETCHMAP_DEVICE="cpu")
    assert ended.returncode == 0, ended.stdout
    assert f"torch {torch.__version__.partition('+')[0]}" in ended.stdout
    assert "the test job passed" in ended.stdout


@pytest.mark.parametrize("command", [["doctor"], ["serve"], ["worker"], ["demo"]])
def test_on_windows_only_the_client_runs(monkeypatch, command):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr("signal.signal", Mock())
    ended = call(*command)
    assert (ended.returncode, "--server" in ended.stderr) == (2, True)


def test_the_command_line_needs_no_module_that_windows_lacks():
    code = "import sys; sys.modules.update(fcntl=None, resource=None, pwd=None, grp=None); import stretchmap.cli.app"
    subprocess.run([sys.executable, "-c", code], check=True)
