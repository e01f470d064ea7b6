import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.kernels.methods import Method
from tests.core.kernels.networks import BUDGET, CPU, LONG_JOB, assert_matches, branch_of, jacobians, solve
from tests.core.maps.networks import Function

ACTIVATIONS = [
    *(nn.Tanh, nn.Sigmoid, nn.ReLU, nn.GELU, nn.SiLU, nn.ELU, nn.SELU, nn.CELU, nn.Softplus, nn.Mish, nn.LeakyReLU),
    *(nn.Hardtanh, nn.ReLU6, nn.Hardswish, nn.Hardsigmoid, nn.LogSigmoid, nn.Softsign, nn.Tanhshrink, nn.PReLU),
    lambda: nn.ReLU(inplace=True),
    lambda: Function(torch.sin),
    lambda: Function(lambda x: 0.5 * x * (1 + torch.erf(x / 2**0.5))),
    lambda: Function(lambda x: torch.where(x > 0, x, 0.2 * x) + x.sin() ** 2),
]


def _randomised(layer):
    for name, value in layer.state_dict().items():
        if value.is_floating_point():
            value.copy_(torch.rand_like(value) + 0.5 if name == "running_var" else torch.randn_like(value))
    return layer


def _block(kind, width, out, activation):
    """A layer that takes `width`, and the width that it gives."""
    match kind:
        case "dense":
            return nn.Linear(width, out, bias=out % 2 == 0), out
        case "layer":
            return nn.Sequential(nn.Linear(width, out), activation()), out
        case "batch_norm":
            return _randomised(nn.BatchNorm1d(width)), width
        case "layer_norm":
            return nn.Sequential(nn.Linear(width, out + 3), _randomised(nn.LayerNorm(out + 3))), out + 3
        case "residual":
            inner = nn.Sequential(nn.Linear(width, out), activation(), nn.Linear(out, width))
            return Function(lambda x, f: x + f(x), inner), width
        case "gate":
            return Function(lambda x, a, b: a(x) * b(x).sigmoid(), nn.Linear(width, out), nn.Linear(width, out)), out
        case "skip_of_activation":
            return Function(
                lambda x, f, g: (h := g(x + 0)) - 0.5 * f(h) + x, nn.Linear(width, width), activation()
            ), width


KINDS = ["dense", "layer", "layer", "batch_norm", "layer_norm", "residual", "gate", "skip_of_activation"]
BLOCKS = st.lists(
    st.tuples(st.sampled_from(KINDS), st.integers(1, 9), st.sampled_from(ACTIVATIONS)), min_size=1, max_size=5
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(inputs=st.integers(1, 9), blocks=BLOCKS, seed=st.integers(0, 999), wide=st.booleans())
def test_random_dense_networks_match_float64_autograd(inputs, blocks, seed, wide):
    torch.manual_seed(seed)
    layers, width = [], inputs
    for kind, out, activation in blocks:
        layer, width = _block(kind, width, out, activation)
        layers.append(layer)
    network, points = nn.Sequential(*layers).eval(), torch.randn(4, inputs, dtype=torch.float64 if wide else None)
    kernel = Method().autograd_kernel(branch_of(network, points), BUDGET, CPU)
    spectra = solve(kernel, points)
    # torch's own slope of hardsigmoid is 1/6 in float32.
    assert_matches(spectra, jacobians(network, points), 1e-7 if wide else 2e-4)
    torch.testing.assert_close(spectra.outputs, network.to(points.dtype)(points), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("sizes", [(3, 8, 20), (20, 8, 3)], ids=["forward", "reverse"])
def test_the_end_with_fewer_directions_is_entered(activation, sizes):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(*sizes[:2]), activation(), nn.Linear(*sizes[1:]))
    points = 4 * torch.randn(3, sizes[0])
    kernel = Method().autograd_kernel(branch_of(network, points), BUDGET, CPU)
    assert kernel.forward_mode == (sizes[0] < sizes[2])
    assert_matches(solve(kernel, points), jacobians(network, points), 1e-5)


@pytest.mark.parametrize("sizes", [(300, 150, 4), (4, 150, 300), (40, 3, 30)])
def test_outer_factors_are_reduced_without_changing_the_spectrum(sizes):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(*sizes[:2]), nn.Tanh(), nn.Linear(*sizes[1:]))
    points = torch.randn(3, 2, sizes[0] // 2)
    spectra, expected = (
        solve(Method().autograd_kernel(branch_of(network, points), BUDGET, CPU), points),
        jacobians(network, points),
    )
    assert spectra.values.shape == (3, min(sizes[0], sizes[2]))
    assert_matches(spectra, expected, 1e-5)
    factor, direction = spectra.at(1).metric_factor(), spectra.at(1).directions(1)[0]
    torch.testing.assert_close(factor.T @ factor, expected[1].T @ expected[1], atol=1e-5, rtol=0)
    assert (expected[1] @ direction).norm() == pytest.approx(float(spectra.values[1, 0]), rel=1e-5)


@pytest.mark.parametrize(
    "network",
    [
        nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1)),
        Function(lambda x, f: torch.cat([x, f(x)], 1), nn.Linear(4, 3)),
        Function(lambda x, f: f(x.view(2, 2)).tanh(), nn.Linear(2, 2)),
        Function(lambda x, f: f(x.view(2, 2).T.reshape(1, 4)).tanh(), nn.Linear(4, 4)),
        Function(lambda x: x * x[:, :1]),
        Function(lambda x: x.view(4, 1) * x),
        Function(lambda x: nn.functional.layer_norm(x.repeat(1, 2).view(2, 4), [4])),
    ],
)
def test_networks_that_rearrange_their_entries(network):
    points = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    kernel = Method().autograd_kernel(branch_of(network, points), BUDGET, CPU)
    assert_matches(solve(kernel, points), jacobians(network, points), 1e-5)


@pytest.mark.parametrize("sizes", [(3, 8, 20), (20, 8, 3)], ids=["forward", "reverse"])
def test_directions_pass_one_at_a_time_when_memory_is_short(sizes):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Tanh(), nn.Linear(*sizes[:2]), nn.Tanh(), nn.Linear(*sizes[1:]))
    points = torch.randn(3, sizes[0])
    kernel = Method().autograd_kernel(branch_of(network, points), MemoryBudget(1, 1), CPU)
    assert_matches(solve(kernel, points), jacobians(network, points), 1e-5)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_an_operator_without_a_forward_derivative_is_taken_in_reverse():
    def distances(x):
        return torch.pdist(x.view(4, 1) * torch.tensor([1.0, 2.0]).to(x.dtype))

    points = torch.randn(2, 4, generator=torch.Generator().manual_seed(0))
    kernel = Method().autograd_kernel(branch_of(distances, points), BUDGET, CPU)
    assert kernel.forward_mode
    assert_matches(solve(kernel, points), jacobians(distances, points), 1e-5)
    assert not kernel.forward_mode


@pytest.mark.parametrize("sizes", [(2, 32, 32, 5), (9, 32, 32, 2)])
@pytest.mark.parametrize("job", [0, LONG_JOB])
def test_large_tiles_agree_with_small_ones(sizes, job):
    torch.manual_seed(0)
    layers = [nn.Linear(*sizes[:2]), nn.Tanh(), nn.Linear(*sizes[1:3]), nn.ReLU(), nn.Linear(*sizes[2:], bias=False)]
    points = torch.randn(600, sizes[0])
    points[7, 0] = torch.nan
    branch = branch_of(nn.Sequential(*layers), points)
    large = solve(Method().autograd_kernel(branch, BUDGET, CPU, job), points)
    small = solve(Method().autograd_kernel(branch, BUDGET, CPU), points[:20])
    torch.testing.assert_close(large.values[:20], small.values, atol=1e-6, rtol=0, equal_nan=True)
    torch.testing.assert_close(large.outputs[:20], small.outputs, equal_nan=True)
