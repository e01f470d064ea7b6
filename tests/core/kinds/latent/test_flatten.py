import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from stretchmap import StretchmapError, analyze
from stretchmap_core.riemann.coordinates import Coordinates, Learnable
from tests.core.kinds.latent.spaces import BY_STD, NORMAL, patch, warned
from tests.core.riemann.models import Formula, log_polar, network

POINTS = patch(40).astype("f4")


def run(analysis, name, *inputs):
    onnx.checker.check_model(analysis.files[name], full_check=True)
    session = onnxruntime.InferenceSession(analysis.files[name])
    return session.run(None, {port.name: each for port, each in zip(session.get_inputs(), inputs, strict=True)})[0]


def test_a_plane_in_bent_coordinates_becomes_flat_and_its_file_audits_so(tmp_path):
    points = patch(200).astype("f4")
    analysis = analyze(Formula(log_polar), points, "flatten", iterations=200)
    result, unseen = analysis.result, analysis.samples["held_out"]
    assert result.after.relative_loss < 0.004 < 0.3 < result.before.relative_loss
    assert (result.fitted, result.held_out, unseen.sum()) == (150, 50, 50)
    flat, outputs = run(analysis, "to_flat.onnx", points), log_polar(torch.tensor(points))
    np.testing.assert_allclose(flat, analysis.samples["flat"], atol=1e-4)
    np.testing.assert_allclose(run(analysis, "from_flat.onnx", flat), points, atol=1e-4)
    np.testing.assert_allclose(run(analysis, "decoder.onnx", flat), outputs, atol=3e-4)
    np.testing.assert_allclose(torch.pdist(torch.tensor(flat)), torch.pdist(outputs), rtol=0.1, atol=0.02)

    assert {"before.png", "after.png", "decoder.onnx"} <= {each.name for each in analysis.save(tmp_path)}
    before, after = analyze(Formula(log_polar), points[unseen]), analyze(tmp_path / "decoder.onnx", flat[unseen])
    assert before.result.flatness.relative_loss == pytest.approx(result.before.relative_loss, rel=1e-4)
    assert after.result.flatness.relative_loss == pytest.approx(result.after.relative_loss, rel=1e-2)


@pytest.mark.parametrize("d", [1, 2, 5])
def test_any_coordinates_invert_everywhere_and_carry_the_metric_as_autograd_does(d):
    generator = torch.Generator().manual_seed(d)
    learnable, identity = Learnable(d, generator), torch.eye(d)
    for each in learnable.parameters():
        each.data += 0.3 * torch.randn(each.shape, generator=generator)
    coordinates = Coordinates(identity[0], 2 * identity, list(learnable.blocks()), torch.tensor(3.0)).double()
    z, factors = (torch.randn(4, *shape, generator=generator, dtype=torch.float64) for shape in ([d], [d, d]))
    torch.testing.assert_close(coordinates.from_flat(coordinates.to_flat(1000 * z)), 1000 * z)
    inverses = torch.vmap(torch.func.jacrev(coordinates.from_flat))(coordinates.to_flat(z))
    torch.testing.assert_close(coordinates.factors(z, factors), factors @ inverses)


def images():
    layers = nn.Unflatten(1, (2, 4, 4)), nn.ConvTranspose2d(2, 4, 4, 2, 1), nn.BatchNorm2d(4), nn.LeakyReLU()
    return network(2, 32, nn.ELU(), *layers, nn.Upsample(scale_factor=2), nn.Conv2d(4, 1, 3), nn.Softmax(-1))


@pytest.mark.parametrize("form", ["module", "script", "onnx", "onnx of batch 3", "onnx with external data"])
def test_each_format_gives_a_decoder_for_any_batch(form, tmp_path):
    model = decoder = images()
    if form == "script":
        torch.jit.script(decoder).save(model := tmp_path / "m.pt")
    elif form != "module":
        torch.onnx.export(
            decoder, (torch.ones(3 if "3" in form else 1, 2),), model := tmp_path / "m.onnx", dynamo=False
        )
    if "external" in form:
        onnx.save(onnx.load(model), model, save_as_external_data=True, location="m.onnx.data", size_threshold=100)
    analysis = analyze(model, POINTS, "flatten", iterations=10)
    found = run(analysis, "decoder.onnx", run(analysis, "to_flat.onnx", POINTS))
    np.testing.assert_allclose(found, decoder(torch.tensor(POINTS)).detach(), atol=1e-5)
    assert analysis.result.output_error < 1e-4


def test_the_decoder_is_cut_out_of_an_autoencoder(tmp_path):
    both, data = network(5, 2, 16, nn.Tanh(), 5), torch.randn(40, 5)
    torch.onnx.export(both, (data[:1],), tmp_path / "m.onnx", dynamo=False)
    analysis = analyze(tmp_path / "m.onnx", data, "flatten", input="0", iterations=10)
    found = run(analysis, "decoder.onnx", run(analysis, "to_flat.onnx", both[0](data).detach().numpy()))
    np.testing.assert_allclose(found, both(data).detach(), atol=1e-4)


def test_a_condition_stays_an_input_and_a_spread_an_output():
    decoder = Formula(lambda z, condition: log_polar(z) * condition)
    decoder.forward, conditions = decoder.function, np.linspace(1, 2, 40, dtype="f4")[:, None]
    analysis = analyze(decoder, {"z": POINTS, "condition": conditions}, "flatten", input="z", iterations=10)
    found = run(analysis, "decoder.onnx", run(analysis, "to_flat.onnx", POINTS), conditions)
    np.testing.assert_allclose(found, log_polar(torch.tensor(POINTS)) * torch.tensor(conditions), atol=1e-3)
    assert "held_at_first_point" in warned(analysis)
    gaussian = analyze(NORMAL, POINTS, "flatten", iterations=10, **BY_STD)
    assert len(onnx.load_from_string(gaussian.files["decoder.onnx"]).graph.output) == 2


def test_a_decoder_that_onnx_cannot_hold_gives_the_two_maps():
    analysis = analyze(Formula(lambda z: z.sin() if z[0, 1] > 0 else z.tanh()), POINTS, "flatten", iterations=10)
    assert analysis.files.keys() == {"to_flat.onnx", "from_flat.onnx"}
    assert "branches" in warned(analysis)["no_decoder_file"]
    assert (analysis.result.has_decoder, analysis.result.output_error < 1e-4) == (False, True)


@pytest.mark.parametrize(
    ("decoder", "points", "code"),
    [
        (network(2, 3), POINTS[:19], "invalid_dataset"),
        (network(2, 1), POINTS, "singular_metric"),
        (network(65, 70), np.ones((20, 65)), "limit_exceeded"),
    ],
)
def test_what_cannot_be_flattened_is_refused(decoder, points, code):
    with pytest.raises(StretchmapError) as raised:
        analyze(decoder, points, "flatten")
    assert raised.value.code == code
