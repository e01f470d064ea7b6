"""Faults that random networks have found, each in the smallest network that shows it."""

import pytest
import torch

from tests.core.maps.saving import Saver
from tests.core.random_networks.judge import REFUSED, RIGHT, WARNED, WRONG, Judge, Outcome, Trial
from tests.core.random_networks.networks import network_of, random_network
from tests.jobs import audit

TRACED = Trial("traced", "exact", "float32")
INDEX = "`torch.tensor([0, 0, 3, 0])`.expand(x.shape[0], 3, 4)"


@pytest.mark.parametrize("method", ["exact", "top_k"])
@pytest.mark.parametrize(
    "layer",
    [
        "F.hardsigmoid(x * 0.7)",
        "y = x.clone(); y[:, -1] = torch.sin(x[:, 0]); y",
        f"x.scatter_reduce(2, {INDEX}, torch.sin(x), 'prod')",
        f"x.scatter_reduce(2, {INDEX}, torch.sin(x), 'prod', include_self=False)",
        "x.index_reduce(-2, `torch.tensor([2, 2])`, torch.sin(x[:, :2]), 'prod')",
        "x * torch.heaviside(x.detach() - 0.3, torch.ones_like(x))",
        "F.soft_margin_loss(x * 0.25, torch.sin(x.flip(2)), reduction='none')",
        "torch.linalg.householder_product(torch.sin(x).transpose(1, 2), torch.cos(x[:, :, 0] * 1e-9))",
        "x.logcumsumexp(1)",
    ],
)
def test_an_operator_whose_own_derivative_is_wrong_or_missing(layer, method):
    outcome = Judge(network_of([layer], outputs=14)).outcome(Trial("traced", method, "float32"))
    assert outcome.kind == RIGHT, outcome


@pytest.mark.parametrize("method", ["exact", "top_k"])
def test_a_power_whose_base_is_a_constant(method):
    outcome = Judge(network_of(["2.0 ** (x * 0.25)"], outputs=14)).outcome(Trial("onnx", method, "float32"))
    assert outcome.kind == RIGHT, outcome


@pytest.mark.parametrize(
    ("layer", "value", "trial"),
    [
        ("F.hardsigmoid(x)", 3, Trial("onnx", "exact", "float64")),
        ("F.multi_margin_loss(-x[:, 0], torch.ones(x.shape[0]).long(), 1, 0.0, reduction='none')[:, None]", 1, TRACED),
        ("F.relu(torch.linalg.cross(x[:, :, 0], x[:, :, 1]))", 0.3, TRACED),
        ("torch.fft.rfft(x).abs()[:, :, 2]", 1, Trial("onnx_dynamo", "exact", "float64")),
        ("torch.special.i0e(x)", 0, TRACED),
        ("torch.renorm(x[:, :1], 2, 0, 2.0)", 1, TRACED),
    ],
)
def test_a_kink_inside_an_operator_is_reported(layer, value, trial):
    network = network_of([layer], outputs=3)
    network.points = torch.stack([network.points[0] + 0.1, torch.full((3, 4), float(value))])
    outcome = Judge(network).outcome(trial)
    assert (outcome.kind, outcome.cause) == (WARNED, "kink"), outcome


@pytest.mark.parametrize("result", ["torch.det(a)[:, None]", "torch.logdet(a)[:, None]", "torch.linalg.solve(a, x)"])
def test_determinants_and_solves_in_a_decomposed_program(result):
    network = network_of([f"a = torch.sin(x[:, :, :3]) + `4 * torch.eye(3)`; {result}"], outputs=14)
    outcome = Judge(network).outcome(Trial("pt2_decomposed", "exact", "float32"))
    assert outcome.kind == RIGHT, outcome


def test_a_limit_that_loses_digits_passes_the_float64_check():
    layers = [
        "torch.where(x == 0, torch.ones_like(x), torch.expm1(x * 0.25) / (x * 0.25))",
        "torch.addcdiv(x, x.flip(1), x * x + 1, value=0.5)",
    ]
    outcome = Judge(network_of(layers, seed=2109)).outcome(Trial("traced", "top_k", "float64"))
    assert outcome.kind == RIGHT, outcome


@pytest.mark.parametrize("exporter", ["scripted", "onnx", "pt2"])
def test_the_edge_of_a_boolean_index_is_reported(exporter):
    network = network_of(["y = x.clone(); y[x < 0] = 0.25 * x[x < 0]; y"], outputs=3)
    trial, clear = Trial(exporter, "exact", "float32"), torch.linspace(-1, 1, 12).reshape(3, 4)
    network.points = torch.stack([clear, -clear])
    assert Judge(network).outcome(trial) == Outcome(RIGHT)
    network.points = torch.stack([clear, clear.round()])
    assert Judge(network).outcome(trial) == Outcome(WARNED, "branch_edge")


@pytest.mark.parametrize("exporter", ["scripted", "traced"])
def test_a_codebook_does_not_make_the_input_token_ids(exporter):
    network = network_of(["x + `nn.Embedding(4, 4)`(x.argmax(2))"], outputs=3)
    network.points = torch.linspace(-1, 1, 24).reshape(2, 3, 4)
    assert Judge(network).outcome(Trial(exporter, "exact", "float32")) == Outcome(RIGHT)


def test_a_defective_matrix_is_refused_with_its_cause():
    network = network_of(["torch.linalg.eigvals(x[:, :, :3]).pow(2).real.sum(1, keepdim=True)"])
    network.points = torch.eye(3, 4).roll(1, 1)[None]
    outcome = Judge(network).outcome(Trial("traced", "top_k", "float32"))
    assert (outcome.kind, outcome.cause) == (REFUSED, "unsupported_operator"), outcome
    assert "singular" in outcome.detail


def test_a_constant_map_is_refused_and_its_noise_is_not_reported():
    outcome = Judge(random_network(1353)).outcome(TRACED)
    assert (outcome.kind, outcome.cause) == (REFUSED, "not_differentiable"), outcome


def test_every_checked_point_that_is_only_noise_is_named():
    outcome = Judge(random_network(2651)).outcome(TRACED)
    assert outcome.kind != WRONG, outcome


def test_a_zero_jacobian_does_not_keep_the_smallest_other_one_from_being_checked():
    outcome = Judge(random_network(3671)).outcome(TRACED)
    assert outcome.kind != WRONG, outcome


def test_the_cosine_of_parallel_vectors_has_the_jacobian_zero(tmp_path):
    # At the origin this network takes the cosine of parallel vectors. That is its maximum, so the slope is zero.
    network = random_network(4776)
    assert not network.points[2].any()
    done = audit(Saver(tmp_path)(network.module, "traced", network.points[:1]), network.points)
    assert done.singular_values[2, 0] == 0
    assert not done.samples["kink"][2]


def test_a_quotient_whose_terms_vanish_to_a_higher_order_is_not_left_out():
    assert Judge(random_network(2876)).outcome(Trial("traced", "top_k", "float64")) == Outcome(RIGHT)
