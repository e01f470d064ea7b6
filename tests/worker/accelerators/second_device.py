"""Puts the backend of second_device.cpp in CUDA's place. It shows mixed devices, but not CUDA's kernels or speed.

As a plugin, it moves the analyses that tests run in their own process there:

    .venv/bin/pytest -p tests.worker.accelerators.second_device tests/core/kinds tests/core/measure
"""

import os
import signal
import sys
from types import SimpleNamespace

NAME = "second"


def _dead(_):
    raise RuntimeError("CUDA driver initialization failed, you might not have a CUDA gpu.")


def _wrong(change_singular_values):
    change_singular_values(lambda values: values * 1.001)


def _faulty(change_singular_values):
    """It passes its proof, and then fails in a way that the number of points chooses."""

    def after(values):
        if len(values) % 100 == 13:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if len(values) % 100 == 17:
            os.kill(os.getpid(), signal.SIGSEGV)
        return values

    change_singular_values(after)


CARDS = {"good": lambda _: None, "dead": _dead, "wrong": _wrong, "faulty": _faulty}


def install(library):
    import torch
    from torch.utils.backend_registration import _DummyBackendModule

    from stretchmap_core.kernels import devices, kernel

    torch.ops.load_library(library)
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _DummyBackendModule())

    def change_singular_values(change):
        found = kernel.singular_values
        kernel.singular_values = lambda matrices, *rest: (
            found(matrices, *rest) if matrices.is_cpu else change(found(matrices))
        )

    def start_gpu():
        CARDS[os.environ.get("CUDA_VISIBLE_DEVICES") or "good"](change_singular_values)
        return torch.device(NAME, 0)

    devices.has_gpu, devices.start_gpu = lambda: True, start_gpu


def pose_as_a_gpu(library):
    """Called at the start of each of a service's processes, to play the part that this one sees."""
    if "stretchmap_worker.sandbox.forkserver" in sys.orig_argv:
        install(library)
        from stretchmap_core.kernels import devices

        # So that a test's job can be large enough for the GPU.
        devices._CUDA_START_SECONDS = 1e-4
    elif "stretchmap_worker.child.survey" in sys.orig_argv:
        import torch

        torch.version.cuda, torch.cuda.init = "13.0", lambda: None
        torch.cuda.device_count = lambda: len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
        torch.cuda.get_device_properties = lambda _: SimpleNamespace(name="Stand-in", total_memory=2**33)
    else:
        from stretchmap_worker.supervisor import gpus

        gpus.has_driver = lambda: True


def pytest_configure():
    from tests.worker.accelerators.stand_ins import library

    install(library("second_device"))
