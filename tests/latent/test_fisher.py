from unittest.mock import Mock

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torch import nn

from stretchmap.errors import StretchmapError
from stretchmap.schemas.metric import Metric
from stretchmap_worker.analyses.metric import in_metric, refuse_outside_range
from stretchmap_worker.engine.devices import Room
from stretchmap_worker.engine.jacobians import Autodiff
from stretchmap_worker.engine.paths.embedding import Embedding
from tests.engine.networks import CPU
from tests.jobs import audit
from tests.latent.models import branch_of, network, traced

THETA = [0.5, 1.0, 2.0, 4.0, 8.0, 16.0]
WEIGHTS = {
    "bernoulli": lambda mean: 1 / (mean * (1 - mean)),
    "categorical": lambda mean: 1 / mean,
    "poisson": lambda mean: 1 / mean,
    "negative_binomial": lambda mean: torch.tensor(THETA) / (mean * (torch.tensor(THETA) + mean)),
}
LINKS = {
    "sigmoid": torch.sigmoid,
    "sigmoid, transposed": lambda y: y.reshape(-1, 2, 3).sigmoid().mT,
    "sigmoids, joined": lambda y: torch.cat([y[:, 4:].sigmoid(), y[:, :4].sigmoid()], 1),
    "sigmoid by hand": lambda y: 1 / (1 + (-y).exp()),
    "softmax": lambda y: y.softmax(1),
    "two softmaxes": lambda y: y.reshape(-1, 3, 2).softmax(1).flatten(1),
    "softmax by hand": lambda y: y.exp() / y.exp().sum(1, keepdim=True),
    "exp": torch.exp,
    "exp, transposed": lambda y: y.exp().reshape(-1, 2, 3).mT,
    "softplus": nn.functional.softplus,
    "library times softmax": lambda y: 300 * y.softmax(1) * y[:, :1].exp(),
}
CASES = [
    *(("bernoulli", link) for link in LINKS if "sigmoid" in link),
    *(("categorical", link) for link in LINKS if "softmax" in link and "library" not in link),
    *((family, link) for family in ("poisson", "negative_binomial") for link in list(LINKS)[:3] + list(LINKS)[-4:]),
]


def metric_of(family):
    return Metric(type=family, dispersion=THETA if family == "negative_binomial" else None)


def jacobians(branch, points):
    return Autodiff(branch, Room.on(CPU, 1 << 30)).jacobians([points[:, None]])


@pytest.mark.parametrize(("family", "link"), CASES)
def test_the_jacobian_is_weighted_by_the_root_of_the_fisher_information(family, link):
    body, points = network(2, 6), torch.randn(4, 2, generator=torch.Generator().manual_seed(1))
    plain = branch_of(lambda z: LINKS[link](body(z)), 2)
    refuse_outside_range(plain, [points[:, None]], metric_of(family))
    means, unweighted = jacobians(plain, points)
    expected = WEIGHTS[family](means).sqrt()[..., None] * unweighted
    torch.testing.assert_close(
        jacobians(in_metric(plain, metric_of(family)), points)[1], expected, rtol=1e-4, atol=1e-5
    )


def test_bernoulli_is_exact_where_the_sigmoid_has_rounded_to_0_or_1():
    logits = torch.tensor([-120.0, -40, -17, 0, 17, 40, 120])
    values, slopes = jacobians(in_metric(branch_of(torch.sigmoid, 1), Metric(type="bernoulli")), logits[:, None])
    exact = logits.double().numpy()
    np.testing.assert_allclose(slopes.flatten(), 0.5 / np.cosh(exact / 2), rtol=1e-5)
    np.testing.assert_allclose(values.flatten(), 2 * np.arctan(np.exp(exact / 2)), rtol=1e-5)


def test_a_confident_softmax_keeps_its_metric():
    branch = in_metric(branch_of(lambda z: torch.cat([z, 0 * z], 1).softmax(1), 1), Metric(type="categorical"))
    logits = torch.tensor([-40.0, 40, 120])
    sizes = jacobians(branch, logits[:, None])[1].double().norm(dim=1).flatten()
    np.testing.assert_allclose(sizes, 0.5 / np.cosh(logits.double().numpy() / 2), rtol=1e-5)


def test_counts_beyond_the_range_of_float32_keep_their_metric():
    logs = torch.tensor([-120.0, 0, 40, 41, 120])
    branch = in_metric(branch_of(torch.exp, 1), Metric(type="negative_binomial", dispersion=2))
    means = logs.double().exp()
    np.testing.assert_allclose(jacobians(branch, logs[:, None])[1].flatten(), (2 * means / (2 + means)).sqrt(), 1e-5)


@pytest.mark.parametrize(
    ("family", "function", "words"),
    [
        ("bernoulli", lambda z: z + 1, "one is 2"),
        ("bernoulli", lambda z: 1 / (1 + (-30 * z).exp()), "exactly 1"),
        ("poisson", lambda z: (z - 2).relu(), "exactly 0"),
        ("categorical", lambda z: z.log_softmax(1), "one is -0.69"),
        ("categorical", torch.sigmoid, "sum to 1.46"),
    ],
)
def test_outputs_that_are_not_means_are_refused(family, function, words):
    with pytest.raises(StretchmapError, match=words) as caught:
        refuse_outside_range(branch_of(function, 2), [torch.ones(3, 1, 2)], Metric(type=family))
    assert caught.value.code == "outside_metric_range"


def test_dispersions_must_match_the_outputs():
    with pytest.raises(StretchmapError, match="6 values, and the map has 2 outputs"):
        in_metric(branch_of(torch.exp, 2), metric_of("negative_binomial"))


@pytest.mark.parametrize(
    "fields",
    [
        {"type": "negative_binomial"},
        {"type": "negative_binomial", "dispersion": 0},
        {"type": "negative_binomial", "dispersion": [1, -1]},
        {"type": "poisson", "dispersion": 1},
    ],
)
def test_a_missing_or_misplaced_dispersion_is_invalid(fields):
    with pytest.raises(ValidationError, match="dispersion"):
        Metric(**fields)


def test_a_picture_that_fails_leaves_the_result_and_says_so(monkeypatch):
    monkeypatch.setattr(Embedding, "jacobians", Mock(side_effect=RuntimeError("not positive-definite")))
    done = audit(traced(network(2, 3), 2), torch.randn(5, 2))
    assert done.result.samples.analysed == 5
    assert "metric_ellipses.png" not in done.files
    assert "RuntimeError" in done.warnings["plot_skipped"]


def test_geometry_describes_the_weighted_map_and_draws_its_plane():
    decoder, points = network(2, 8, nn.Tanh(), 5, nn.Sigmoid(), gain=20), torch.randn(20, 2)
    done = audit(traced(decoder, 2), points={"values": points.tolist()}, metric={"type": "bernoulli"})
    body = decoder[:-1].double()
    logits, slopes = body(points.double()), torch.vmap(torch.func.jacrev(body))(points.double())
    assert logits.max() > 17
    expected = torch.linalg.matrix_norm(slopes * (0.5 / (logits / 2).cosh())[..., None], 2).mean()
    assert done.result.spectrum.sigma_max.mean == pytest.approx(expected.item(), rel=1e-4)
    assert {"metric_ellipses.png", "flattening_loss.png"} <= set(done.files)
