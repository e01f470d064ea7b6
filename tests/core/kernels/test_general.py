import pytest
import torch
from torch import nn

from stretchmap_core.graph.folding import fold_scales
from stretchmap_core.graph.rewriting import streamlined
from stretchmap_core.kernels.autodiff import Autodiff
from stretchmap_core.kernels.devices import MemoryBudget
from stretchmap_core.kernels.methods import Method
from stretchmap_core.kernels.spectra import gram_of, singular_values
from stretchmap_core.kernels.top_k.kernel import TopKOptions
from stretchmap_core.measure.tiles import Tiles
from tests.core.kernels.networks import BUDGET, CPU, assert_matches, branch_of, jacobians, solve

TOP_1 = TopKOptions(count=1, probes=0, tolerance=1e-6, seed=0)


def convolutional(outputs):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(3)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2), nn.init.normal_(norm.weight)
    return nn.Sequential(nn.Conv2d(2, 3, 3), norm, nn.Tanh(), nn.Flatten(), nn.Linear(12, outputs)).eval()


@pytest.mark.parametrize("outputs", [5, 40])
@pytest.mark.parametrize("budget", [BUDGET, MemoryBudget(1, 1)], ids=["roomy", "one direction at a time"])
def test_both_modes_match_float64_autograd(outputs, budget):
    network, points = convolutional(outputs), torch.randn(3, 2, 4, 4)
    kernel = Autodiff(branch_of(network, points), budget)
    assert kernel.forward_mode == (outputs > 32)
    assert_matches(solve(kernel, points), jacobians(network, points), 1e-5)


def test_batch_norm_is_folded_into_the_convolution():
    network, points = convolutional(5), torch.randn(1, 2, 4, 4)
    folded = fold_scales(branch_of(network, points).function)
    assert [node.target.__name__.split(".")[0] for node in folded.steps] == ["convolution", "tanh", "reshape", "addmm"]
    torch.testing.assert_close(folded(points)[0], network(points))


@pytest.mark.parametrize("x", [-30.0, -9.5, 7.0, 12.0, 30.0])
@pytest.mark.parametrize("path", ["exact", "general", "top_k"])
def test_saturated_units_keep_their_slope(x, path):
    points, exact = torch.tensor([[x]]), torch.tensor(x, dtype=torch.float64)
    for function, slope in [(torch.tanh, exact.cosh() ** -2), (torch.sigmoid, (2 * (exact / 2).cosh()) ** -2)]:
        branch = branch_of(function, points)
        general = path == "general"
        kernel = (
            Autodiff(branch, BUDGET)
            if general
            else Method(TOP_1 if path == "top_k" else None).kernel(branch, BUDGET, CPU)
        )
        assert float(solve(kernel, points).values) == pytest.approx(float(slope), rel=2e-5, abs=0)


@pytest.mark.parametrize("forward_mode", [False, True])
def test_a_confident_softmax_keeps_its_slope(forward_mode):
    points = torch.tensor([[25.0, 0.0]])
    kernel = Autodiff(branch_of(lambda x: x.softmax(-1), points), BUDGET)
    kernel.forward_mode = forward_mode
    assert float(solve(kernel, points).values[0, 0]) == pytest.approx(2 * 2.718281828459045**-25, rel=1e-5, abs=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1, 7), (2, 9), (9, 2), (6, 6), (30, 5)])
@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e30])
@pytest.mark.parametrize("compiles", [False, True])
def test_planted_spectra_are_found_to_the_noise_floor(dtype, shape, scale, compiles):
    torch.manual_seed(0)
    planted = scale * torch.logspace(0, -10, min(shape), dtype=torch.float64)
    left, right = (torch.linalg.qr(torch.randn(20, size, min(shape), dtype=torch.float64)).Q for size in shape)
    matrices = (left * planted @ right.mT).to(dtype)
    matrices[3, 0, 0], matrices[4, 0, 0] = torch.nan, torch.inf
    values = singular_values(matrices, gram_of(matrices, compiles))
    assert values[3:5].isnan().all()
    assert ((values[5:] - planted).abs() <= 2 * max(shape) * torch.finfo(dtype).eps * scale).all()


def test_tiles_on_several_threads_give_the_same_spectra_in_order():
    network, points = convolutional(5), torch.randn(23, 2, 4, 4)
    kernel, before = Autodiff(branch_of(network, points), BUDGET), torch.get_num_threads()
    whole, kernel.tile = solve(kernel, points).values, 2
    torch.set_num_threads(3)
    try:
        with Tiles() as tiles:
            pieces = list(tiles.solve(kernel, [points[:, None]], torch.arange(23)))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    assert [rows.start for rows, _ in pieces] == list(range(0, 23, 2))
    torch.testing.assert_close(torch.cat([each.values for _, each in pieces]), whole, atol=1e-6, rtol=0)


@pytest.mark.parametrize("forward_mode", [False, True])
def test_parts_of_one_tensor_are_taken_together(forward_mode):
    def function(x):
        parts = x.view(2, 4, 2).sin()
        return parts[:, 0] * parts[:, -1] + parts[:, 0].exp() + parts[1, :2]

    points = torch.randn(3, 16, generator=torch.Generator().manual_seed(0))
    branch = branch_of(function, points)
    assert [node.target for node in streamlined(branch.function).steps].count(torch.ops.aten.unbind.int) == 1
    kernel = Autodiff(branch, BUDGET)
    kernel.forward_mode = forward_mode
    assert_matches(solve(kernel, points), jacobians(function, points), 1e-5)


@pytest.mark.parametrize(
    ("spelt", "is_gelu"),
    [
        (lambda x: x * (torch.erf(x / 2**0.5) + 1) * 0.5, True),
        (lambda x: (0.5 * x) * (1 + torch.erf(x * 0.5**0.5)), True),
        (lambda x: x * (torch.erf(x / 1.415) + 1) * 0.5, False),
        (lambda x: x.flip(1) * (torch.erf(x / 2**0.5) + 1) * 0.5, False),
        (torch.erf, False),
    ],
)
def test_only_a_gelu_that_is_spelt_out_becomes_one_operator(spelt, is_gelu):
    points = torch.randn(3, 5, generator=torch.Generator().manual_seed(0))
    branch = branch_of(spelt, points)
    assert ([node.target for node in streamlined(branch.function).steps] == [torch.ops.aten.gelu.default]) == is_gelu
    assert_matches(solve(Autodiff(branch, BUDGET), points), jacobians(spelt, points), 1e-5)


@pytest.mark.parametrize("repeated", [True, False])
@pytest.mark.parametrize("forward_mode", [True, False])
def test_only_a_repeated_weight_becomes_one_product(repeated, forward_mode):
    weights = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))
    weights = weights[0].expand(3, 4, 5) if repeated else weights

    def function(x):
        return torch.bmm(x[0].transpose(0, 1), weights.to(x.dtype)).tanh()

    points = torch.randn(3, 2, 3, 4, generator=torch.Generator().manual_seed(1))
    branch = branch_of(function, points)
    assert (torch.ops.aten.mm.default in [node.target for node in streamlined(branch.function).steps]) == repeated
    kernel = Autodiff(branch, BUDGET)
    kernel.forward_mode = forward_mode
    assert_matches(solve(kernel, points), jacobians(function, points), 1e-5)
