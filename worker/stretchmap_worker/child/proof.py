"""The test job of a device: small networks by both methods, verified as usual, and compared with the CPU's answers."""

from itertools import product

import numpy as np

from stretchmap_core.kernels.devices import choose_device
from stretchmap_core.kernels.methods import Method
from stretchmap_core.kernels.top_k.kernel import TopKOptions
from stretchmap_core.measure.loading import MapWithPoints, load_map
from stretchmap_core.measure.point_pass import PointPass
from stretchmap_core.measure.point_table import PointTable
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_worker.child.runtime import JobRuntime
from stretchmap_worker.child.warmup import REQUEST, convolutional_model, dense_model, job_on
from stretchmap_worker.sandbox.protocol import Prove, Proved

# Of s_1. Rounding in float32 stays under it, and TF32's does not.
_TOLERANCE = 5e-5
_METHODS = (Method(), Method(TopKOptions(count=3, probes=2, tolerance=1e-6, seed=0)))


def prove(job: Prove) -> Proved:
    """Between them, the networks use both modes of both methods, and so cuBLAS, cuDNN and cuSOLVER."""
    device, errors = choose_device(job.device), []
    for model, method in product((dense_model(64, 8, "Tanh"), convolutional_model()), _METHODS):
        loaded = load_map(JobRuntime(job_on(model, job.scratch), lambda _: None), REQUEST, REQUEST.points, None)
        expected = _spectra(loaded, Method(), job).arrays["singular_values"]
        loaded.map.move_to(device)
        found = _spectra(loaded, method, job).arrays["singular_values"]
        errors.append(np.abs(found - expected[:, : found.shape[1]]).max() / expected.max())
    if not (error := float(np.max(errors))) <= _TOLERANCE:
        detail = f"Its singular values differ from the CPU's by {error:.1e}, where {_TOLERANCE:g} is allowed."
        raise StretchmapError("check_failed", detail)
    return Proved(error=error)


def _spectra(loaded: MapWithPoints, method: Method, job: Prove) -> PointTable:
    shard = PointPass(loaded, method, job.limits.memory_bytes)(range(loaded.count), lambda _: None)
    for name, check in shard.facts.checks:
        if check.status != "passed":
            raise StretchmapError("check_failed", f"The {name} check did not run. {check.detail}")
    return shard
