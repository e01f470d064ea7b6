"""Branches captured from plain modules, and the float64 Jacobians to hold them to."""

import copy

import torch

from stretchmap_core.graph import marks
from stretchmap_core.graph.branch import Branch
from stretchmap_core.graph.capture import capture
from stretchmap_core.graph.program import Program
from stretchmap_core.kernels.devices import MemoryBudget

CPU = torch.device("cpu")
# So many points that every loop is worth compiling.
LONG_JOB = 10**9
BUDGET = MemoryBudget(most_bytes=1 << 28, best_bytes=1 << 25)


def branch_of(module, points):
    """`points` are [count, *sample]; the module gets each as a batch of one."""
    trace = capture(lambda feeds: marks.name(module(feeds["x"]), "y"), {"x": points[:1]}, points.dtype)
    x, y = trace.inputs["x"], trace.names["y"]
    return Branch(("x",), Program.between([x], [x]), (), Program.between([x], [y]), depth=1)


def solve(kernel, points):
    return kernel([points[:, None]], torch.arange(len(points)))


def jacobians(module, points):
    """[count, m, d] by plain float64 autograd on the module itself."""
    wide = copy.deepcopy(module).double() if isinstance(module, torch.nn.Module) else module
    rows = [torch.autograd.functional.jacobian(wide, point[None].double()) for point in points]
    return torch.stack(rows).reshape(len(points), -1, points[0].numel())


def assert_matches(spectra, expected, tolerance):
    """The singular values, and the Jacobian itself as the kernel shows it to the checks."""
    values = torch.linalg.svdvals(expected)[:, : spectra.values.shape[1]]
    assert ((spectra.values.cpu() - values).abs() <= tolerance * values[:, :1]).all()
    for row in range(len(expected)):
        cotangents, pulled_back = spectra.at(row).evidence(torch.Generator().manual_seed(row))
        assert (pulled_back - cotangents @ expected[row]).norm() <= tolerance * values[row, 0] * cotangents.norm()
