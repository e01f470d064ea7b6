import numpy as np
import pytest
import torch
from torch import nn

from stretchmap import StretchmapError, analyze
from stretchmap_core.kinds.geometry import curvature
from tests.core.kinds.latent.spaces import BY_STD, NORMAL, SPHERE, patch, warned
from tests.core.riemann.models import Formula, log_polar, network, sphere


def by_christoffel_symbols(function, point):
    """The scalar curvature from the metric alone, by float64 autograd."""

    def metric(z):
        jacobian = torch.func.jacfwd(lambda x: function(x[None])[0])(z)
        return jacobian.T @ jacobian

    def symbols(z):
        slopes = torch.func.jacfwd(metric)(z)
        return torch.einsum("il,ljk->ijk", metric(z).inverse(), slopes + slopes.mT - slopes.permute(2, 0, 1)) / 2

    gamma, slopes = symbols(point), torch.func.jacfwd(symbols)(point)
    ricci = torch.einsum("ijki->jk", slopes) - torch.einsum("iijk->jk", slopes)
    ricci += torch.einsum("iip,pjk->jk", gamma, gamma) - torch.einsum("ijp,pik->jk", gamma, gamma)
    return float((metric(point).inverse() * ricci).sum().detach())


@pytest.mark.parametrize(
    ("decoder", "options", "expected"),
    [
        (Formula(lambda z: 0.5 * sphere(z)), {}, 8),
        (Formula(log_polar), {}, 0),
        (NORMAL, BY_STD, -1),
        # Three classes make an octant of the sphere of radius 2.
        (Formula(lambda z: nn.functional.pad(z, (0, 1)).softmax(1)), {"metric": {"type": "categorical"}}, 0.5),
    ],
)
def test_spaces_of_constant_curvature(decoder, options, expected):
    analysis = analyze(decoder, patch(6), curvature=True, **options)
    np.testing.assert_allclose(analysis.samples["curvature"], expected, atol=1e-6)
    assert not analysis.result.curvature.scalar.heavy_tail
    assert "curvature.png" in analysis.plots()


@pytest.mark.parametrize("d", [2, 3, 5])
def test_gausss_equation_agrees_with_the_christoffel_symbols(d):
    decoder, points = network(d, 12, nn.Tanh(), 10, nn.SiLU(), 9, seed=d), torch.randn(3, d)
    found = analyze(decoder, points, curvature=True).samples["curvature"]
    assert found == pytest.approx([by_christoffel_symbols(decoder.double(), each) for each in points.double()], 1e-4)


def test_creases_give_a_warning_and_no_zero():
    analysis = analyze(network(2, 16, nn.ReLU(), 5), patch(6), curvature=True)
    assert analysis.result.curvature.scalar is None
    assert "piecewise linear" in warned(analysis)["curvature_on_creases"]
    partly = analyze(network(2, 16, nn.ReLU(), 5, nn.Sigmoid()), patch(6), curvature=True)
    assert partly.result.curvature.scalar.count == 6
    assert "only the curvature between them" in warned(partly)["curvature_on_creases"]


def test_a_singular_point_has_no_curvature():
    analysis = analyze(SPHERE, [[0.0, 0], [1, 0]], curvature=True)
    np.testing.assert_allclose(analysis.samples["curvature"], [np.nan, 2])
    assert "singular_metric" in warned(analysis)


def test_a_plane_in_bent_coordinates_owes_its_loss_to_them(monkeypatch):
    monkeypatch.setattr(curvature, "_FIT_STEPS", 80)
    result = analyze(Formula(log_polar), patch(100), curvature=True).result
    assert result.curvature.loss_share < 0.05
    assert any("`flatten` removes it" in each for each in result.findings)


def test_a_classifier_is_refused():
    with pytest.raises(StretchmapError, match="set `input` to the latent tensor"):
        analyze(network(4, 2), torch.randn(3, 4), curvature=True)
