import pytest
import torch

from stretchmap_core.kernels.methods import Method
from stretchmap_core.kernels.top_k.kernel import TopK, TopKOptions
from stretchmap_core.kernels.top_k.lanczos import GolubKahan, Operator
from tests.core.kernels.networks import BUDGET, CPU, assert_matches, branch_of, jacobians, solve
from tests.core.kernels.test_general import convolutional


def planted(spectrum, batch=3, columns=90, dtype=torch.float32):
    torch.manual_seed(0)
    spectrum = torch.as_tensor(spectrum, dtype=torch.float64)
    sizes = (len(spectrum), columns)
    left, right = (torch.linalg.qr(torch.randn(batch, n, len(spectrum), dtype=torch.float64)).Q for n in sizes)
    return (left * spectrum @ right.mT).to(dtype)


def operator(matrices, transposed=None):
    transposed = matrices if transposed is None else transposed
    return Operator(
        lambda v: (matrices @ v[..., None])[..., 0],
        lambda u: (u[:, None] @ transposed)[:, 0],
        matrices.shape[1:],
        matrices,
    )


def generators(count, start=0):
    return [torch.Generator().manual_seed(start + each) for each in range(count)]


def run(matrices, count, tolerance=1e-4, most_steps=100):
    return GolubKahan(operator(matrices), count, tolerance, most_steps, generators(len(matrices)))


SPECTRA = {
    "decaying": [0.8**i for i in range(60)],
    "close pair": [1, 0.998, *[0.5 * 0.9**i for i in range(58)]],
    "nearly flat": [1 - i / 200 for i in range(60)],
    "orthogonal": [2.0] * 60,
    "repeated": [3, 3, 2, *[1] * 57],
    "rank two": [5, 1, *[0] * 58],
    "steep": [10.0**-i for i in range(60)],
    "tiny": [1e-25 * 0.8**i for i in range(60)],
    "huge": [1e25 * 0.8**i for i in range(60)],
    "zero": [0.0] * 60,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", SPECTRA)
def test_planted_spectra_are_found(name, dtype):
    spectrum = torch.tensor(SPECTRA[name], dtype=torch.float64)
    kernel = run(planted(spectrum, dtype=dtype), count=3)
    assert kernel.converged.all()
    error = (kernel.values - spectrum[:3]).abs()
    assert (error <= 1e-4 * spectrum[:3] + 1e-6 * spectrum[0]).all()
    assert (error <= kernel.residual[:, None] + 1e-6 * spectrum[0]).all()


def test_a_clear_gap_takes_few_steps():
    assert run(planted([1, *[0.4 * 0.97**i for i in range(59)]]), count=1).steps.max() <= 7


def test_too_few_steps_are_not_called_converged():
    kernel = run(planted(SPECTRA["nearly flat"]), count=3, most_steps=5)
    assert not kernel.converged.any()
    assert (kernel.values[:, 0] < 1).all()


def test_products_of_different_matrices_never_converge():
    matrices = planted(SPECTRA["decaying"])
    assert not GolubKahan(operator(1.05 * matrices, matrices), 1, 1e-4, 30, generators(3)).converged.any()


def test_a_matrix_is_not_affected_by_the_rest_of_its_batch():
    matrices = torch.cat(
        [planted(SPECTRA[name], batch=1) for name in ("decaying", "orthogonal", "nearly flat", "zero")]
    )
    matrices[3, 0, 0] = torch.nan
    together, alone = run(matrices, 2), run(matrices[:1], 2)
    assert together.steps[0] == alone.steps[0] < together.steps[2]
    torch.testing.assert_close(together.values[0], alone.values[0], atol=1e-6, rtol=0)
    assert together.values[3].isnan().all()
    assert together.remainder(operator(matrices), 4, generators(4)).squares[:3].isfinite().all()


@pytest.mark.parametrize("power", [2, 4])
def test_the_remainder_is_unbiased_and_its_error_is_honest(power):
    spectrum = torch.tensor([3, *[1 / (1 + i / 20) for i in range(79)]], dtype=torch.float64)
    matrices = planted(spectrum, batch=1).expand(300, -1, -1)
    remainder = run(matrices, count=1).remainder(operator(matrices), 8, generators(300, start=1000))
    name = {2: "squares", 4: "fourths"}[power]
    estimates, errors = getattr(remainder, name), getattr(remainder, f"{name}_stderr")
    assert abs(estimates.mean() - ((spectrum[1:] / 3) ** power).sum()) < 3.5 * estimates.std() / 300**0.5
    assert errors.square().mean().sqrt() == pytest.approx(float(estimates.std()), rel=0.2)


def test_the_remainder_of_an_orthogonal_map_is_exact():
    matrices = planted(SPECTRA["orthogonal"])
    remainder = run(matrices, count=2).remainder(operator(matrices), 2, generators(3, start=9))
    assert [*remainder.squares, *remainder.fourths] == pytest.approx([59] * 6, rel=1e-5)


@pytest.mark.parametrize("outputs", [20, 50], ids=["wide", "tall"])
def test_a_network_matches_float64_autograd(outputs):
    network, points = convolutional(outputs), torch.randn(3, 2, 4, 4)
    spectra = solve(TopK(branch_of(network, points), BUDGET, TopKOptions(3, 0, 1e-5, seed=0), CPU), points)
    expected = jacobians(network, points)
    assert_matches(spectra, expected, 2e-5)
    overlaps = spectra.at(2).directions(3) @ torch.linalg.svd(expected[2]).Vh[:3].T
    torch.testing.assert_close(overlaps.abs(), torch.eye(3, dtype=torch.float64), atol=1e-2, rtol=0)


def test_auto_gives_up_exact_spectra_only_for_a_large_saving_on_a_long_job():
    options = TopKOptions(5, 8, 1e-4, seed=0)
    square = branch_of(torch.nn.Sequential(torch.nn.Linear(1000, 1000), torch.nn.Tanh()), torch.zeros(1, 1000))
    narrow = branch_of(torch.nn.Linear(1000, 10), torch.zeros(1, 1000))
    chosen = [Method.cheapest(*case, options).name for case in [(square, 10), (square, 10_000), (narrow, 10**7)]]
    assert chosen == ["exact", "top_k", "exact"]
