"""Masked positions belong to neither end of a map."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

from stretchmap_core.graph.program import example, is_constant
from stretchmap_core.maps import kept_cuts
from stretchmap_core.maps import map as maps
from stretchmap_core.measure import shards
from stretchmap_core.models.companions import Companions
from tests.core.maps.sequence_models import WIDTH, Encoder, assert_spectra, jacobians, padded
from tests.core.maps.truth import double, refusal
from tests.jobs import audit

LENGTHS = [3, 1, WIDTH, 3]
FREE = {name: {0: "batch", 1: "tokens"} for name in ("input_ids", "attention_mask")}


def first(data):
    return [each[:1] for each in data.values()]


@pytest.fixture
def module():
    return Encoder()


@pytest.fixture
def captures(monkeypatch):
    """The shape of the first input in each capture of a map."""
    seen, capture = [], maps.capture_model

    def watched(model, feeds, *rest):
        seen.append(next(iter(feeds.values())).shape[1])
        return capture(model, feeds, *rest)

    monkeypatch.setattr(maps, "capture_model", watched)
    return seen


@pytest.mark.parametrize(("how", "left"), [("onnx", False), ("onnx", True), ("traced", False), ("scripted", True)])
def test_each_length_is_captured_once_and_without_its_padding(how, left, module, save, captures):
    data = padded(LENGTHS, 9, left)
    found = audit(save(module, how, *first(padded([5], 6)), **{"dynamic_axes": FREE}), data)
    assert_spectra(found, jacobians(module, padded(LENGTHS, 9)))
    assert sorted(captures) == [1, 3, WIDTH]
    assert (found.result.map.input_dim, found.result.map.output_dim, found.result.map.depth) == (16, 16, 3)
    # The model itself counts positions from the padding.
    assert ("padding_matters" in found.warnings) == left


class Baked(Encoder):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids.reshape(-1, 6), attention_mask)


@pytest.mark.parametrize(("how", "batch", "width"), [("pt2", 1, 9), ("onnx", 2, 5), ("traced", 1, 6)])
def test_a_model_of_fixed_length_holds_its_padding_fixed(how, batch, width, save):
    module = Baked()
    found = audit(save(module, how, *padded([6] * batch, 6).values()), padded(LENGTHS, width))
    assert_spectra(found, jacobians(module, padded(LENGTHS, 6)))
    assert "all 6 positions" in found.warnings["masked_positions"]


@pytest.mark.parametrize(("method", "dtype"), [("exact", torch.float32), ("top_k", torch.bool)])
def test_holes_keep_their_places_and_share_a_capture(method, dtype, module, save, captures):
    data = padded([5, 5, 5, 2], 7)
    data["attention_mask"][[0, 1, 2], [1, 2, 3]] = 0
    data["attention_mask"] = data["attention_mask"].to(dtype)
    found = audit(save(module, "scripted"), data, method=method, tolerance=1e-5)
    assert_spectra(found, jacobians(module, data))
    assert sorted(captures) == [2, 5]
    assert {each.index: each.positions for each in found.result.token_directions}[1] == [0, 1, 3, 4]


@pytest.mark.parametrize("outputs", [2, 6])
def test_statistics_use_each_points_own_sizes(outputs, save, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_FLOPS", 1)
    monkeypatch.setattr(shards, "_FEWEST_POINTS", 2)
    module, data = Encoder(outputs), padded([2, 1, 3, 2], 5)
    found = audit(save(module, "scripted"), data, precision="float64", matrices=["jacobians"])
    matrices, result = jacobians(module, data), found.result
    metrics, spectra = [j.T @ j for j in matrices], [np.linalg.svd(j, compute_uv=False) for j in matrices]
    d = np.array([len(each) for each in metrics])
    alpha = sum(map(np.trace, metrics)) / d.sum()
    losses = [((each - alpha * np.eye(len(each))) ** 2).sum() for each in metrics]
    flatness = result.flatness
    assert (flatness.alpha, flatness.relative_loss) == pytest.approx((alpha, np.mean(losses) / d.mean() / alpha**2))
    assert flatness.relative_loss_floor == pytest.approx(max(WIDTH / outputs - 1, 0))
    assert flatness.metric_variance is None
    if outputs > WIDTH:
        assert flatness.log_volume.mean == pytest.approx(np.mean([np.log(s).sum() for s in spectra]))
    np.testing.assert_allclose(found.samples["flatness_loss"], losses)
    np.testing.assert_allclose(found.samples["anisotropy"], [s[0] / np.sqrt((s[1:] ** 2).mean()) for s in spectra])
    assert found.samples["input_dim"].tolist() == d.tolist()
    means = [np.mean([s[i] for s in spectra if i < len(s)]) for i in range(len(spectra[2]))]
    assert result.spectrum.mean_singular_values == pytest.approx(means)
    floors = [max(j.shape) * s[0] for j, s in zip(matrices, spectra, strict=True)]
    assert result.spectrum.noise_floor / np.finfo(float).eps == pytest.approx(max(floors))
    for kept, matrix in zip(found.arrays("matrices.npz")["jacobians"], matrices, strict=True):
        np.testing.assert_allclose(kept[~np.isnan(kept)], matrix.ravel(), atol=1e-12)
    for point in result.token_directions:
        direction = np.linalg.svd(matrices[point.index]).Vh[0].reshape(-1, WIDTH)
        assert point.shares == pytest.approx((direction**2).sum(1), abs=1e-5)
        assert point.tokens == [f"id {each}" for each in data["input_ids"][point.index, : len(direction)].tolist()]


def test_top_k_joins_a_shard_whose_points_have_fewer_values_than_it_seeks(module, save, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_FLOPS", 1)
    monkeypatch.setattr(shards, "_FEWEST_POINTS", 2)
    data = padded([1, 1, 3, 1], 4)
    found, matrices = audit(save(module, "scripted"), data, method="top_k", probes=200), jacobians(module, data)
    assert_spectra(found, matrices, 1e-3)
    assert found.result.flatness.alpha == pytest.approx(sum((j**2).sum() for j in matrices) / (6 * WIDTH), rel=0.02)


def test_padding_does_not_reach_the_scales_of_an_int8_model(module, save, tmp_path):
    path = save(module, "onnx", *first(padded([5], 6)), dynamic_axes=FREE)
    quantize_dynamic(onnx.load(path), tmp_path / "int8.onnx")
    narrow, wide = (audit(tmp_path / "int8.onnx", padded([3, 2], width)) for width in (3, 12))
    assert "quantized" in wide.warnings
    np.testing.assert_array_equal(narrow.singular_values, wide.singular_values)


def test_lengths_share_their_weights_and_only_so_many_are_kept(save, monkeypatch):
    seen, add = [], kept_cuts.KeptCuts.add
    monkeypatch.setattr(kept_cuts.KeptCuts, "add", lambda *given: (add(*given), seen.append(given))[0])
    monkeypatch.setattr(kept_cuts, "_MOST_BYTES", 0)
    module, data = Encoder(300), padded([3, 2, 1], 3)
    # Each capture converts the weights anew.
    assert_spectra(audit(save(module, "scripted"), data, precision="float64"), jacobians(module, data))
    constants = [example(node) for *_, made in seen for node in made.branch.function.graph.nodes if is_constant(node)]
    assert len({each.data_ptr() for each in constants if each.numel() == 300 * WIDTH}) == 1
    assert sum(bool(seen[0][0].of((n, n))) for n in (1, 2, 3)) == 2


class Inverted(Encoder):
    def forward(self, input_ids, src_key_padding_mask):
        return self.after(self.words(input_ids), ~src_key_padding_mask)


class Plain(Encoder):
    def forward(self, input_ids, mask):
        return self.after(self.words(input_ids), mask)


class Added(Encoder):
    def forward(self, input_ids, attention_mask):
        return self.after(self.words(input_ids), attention_mask == 0)


class Unmasked(Encoder):
    def forward(self, input_ids):
        return self.after(self.words(input_ids), input_ids >= 0)


@pytest.mark.parametrize(
    ("build", "name", "written"),
    [
        (Inverted, "src_key_padding_mask", lambda mask: mask == 0),
        (Plain, "mask", lambda mask: mask),
        (Added, "attention_mask", lambda mask: (mask - 1) * 1e4),
        (Unmasked, "attention_mask", lambda mask: mask),
    ],
)
def test_other_ways_to_write_a_mask(build, name, written, save):
    module, data = build(), padded([3, 2], 5)
    found = audit(save(module, "scripted"), {"input_ids": data["input_ids"], name: written(data["attention_mask"])})
    assert_spectra(found, jacobians(module, data))
    assert ("padding_matters" in found.warnings) == (build is Unmasked)


class Weighted(nn.Module):
    def forward(self, x, mask):
        return (x.sin() * (1 + mask[..., None])).cumsum(1)


def test_a_mask_that_hides_nothing_is_an_input_like_any_other(save):
    data = {"x": torch.randn(2, 5, 2), "mask": padded([3, 2], 5)["attention_mask"]}
    found = audit(save(Weighted(), "scripted"), data)
    assert found.result.map.input_dim == 10
    assert "every position counts" in found.warnings["padding_matters"]


class Ear(nn.Module):
    """Its normalisation takes in the padding, as wav2vec2's does."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(1, 3, 4, 2), nn.GroupNorm(3, 3), nn.Tanh())

    def forward(self, input_values, attention_mask):
        return self.body((input_values * attention_mask)[:, None])


def test_sound_is_run_at_its_own_length_and_pooled_over_its_frames(save):
    module, lengths = Ear(), [12, 8]
    data = {"input_values": torch.randn(2, 16), "attention_mask": padded(lengths, 16)["attention_mask"]}
    found, body = audit(save(module, "scripted"), data, pool="last"), double(module).body
    clips = [data["input_values"][row, :length].double() for row, length in enumerate(lengths)]
    exact = [torch.autograd.functional.jacobian(lambda x: body(x[None, None])[0, :, -1], clip) for clip in clips]
    assert_spectra(found, exact)
    assert "axis 2" in found.warnings["assumed_token_axis"]
    assert found.result.token_directions is None


class Decoder(Encoder):
    def __init__(self):
        super().__init__()
        self.types = nn.Embedding(2, WIDTH)

    def forward(self, input_ids, attention_mask, token_type_ids, position_ids, past_key):
        words = self.words(input_ids) + self.types(token_type_ids) * position_ids[..., None]
        return self.after(torch.cat([past_key, words], 1), attention_mask)


def test_inputs_that_follow_from_the_ids_are_made(save):
    module, (ids, mask) = Decoder(), padded([3, 3], 3).values()
    names = {"input_ids": 1, "attention_mask": 1, "token_type_ids": 1, "position_ids": 1, "past_key": 1}
    sample = ids[:1], mask[:1], 0 * ids[:1], mask[:1], torch.zeros(1, 0, WIDTH)
    path = save(module, "onnx", *sample, dynamic_axes={name: {1: f"{name}_length"} for name in names})

    def after(exact, words, mask):
        return exact.after(words + exact.types.weight[0] * torch.arange(words.shape[1])[:, None], mask)

    found = audit(path, ids)
    assert_spectra(found, jacobians(module, padded([3, 3], 3), after=after))
    assert all(repr(name) in found.warnings["made_inputs"] for name in list(names)[1:])
    assert not {"assumed_input", "masked_positions"} & set(found.warnings)
    assert_spectra(audit(path, padded([2, 3], 5, left=True)), jacobians(module, padded([2, 3], 5), after=after))


@pytest.mark.parametrize("how", ["scripted", "pt2"])
def test_a_depth_profile_leaves_padding_out_of_every_layer(how, module, save):
    data = padded([3, 2], WIDTH)
    found = audit(save(module, how, *first(data)), data, kind="depth_profile")
    module_before_head = copy.deepcopy(module)
    module_before_head.head = nn.Identity()
    expected = np.mean([np.linalg.norm(each, 2) for each in jacobians(module_before_head, data)])
    assert found.result.layers[1].output_dim == 3 * WIDTH
    assert found.result.layers[1].spectrum.sigma_max.mean == pytest.approx(expected, rel=1e-4)
    assert_spectra(found, jacobians(module, data))


def test_gains_and_shuffles_do_not_depend_on_the_padding(module, save):
    path = save(module, "scripted")
    sweep = audit(path, padded([3, 2], 6), kind="gain_sweep", gains=[2.0]).result
    with torch.no_grad():
        for layer in (module.qkv, module.inner, module.head):
            layer.weight *= 2
    expected = np.mean([np.linalg.norm(each, 2) for each in jacobians(module, padded([3, 2], 3))])
    assert sweep.gains[0].spectrum.sigma_max.mean == pytest.approx(expected, rel=1e-4)
    narrow, wide = (audit(path, padded([3, 2], width), null_draws=2).result.null_baseline for width in (3, 6))
    assert narrow.anisotropy.draws == wide.anisotropy.draws


def test_points_in_the_embedding_space_are_masked_too(module, save):
    data = padded([3, 2], 5)
    words = {"words": module.words(data["input_ids"]).detach(), "attention_mask": data["attention_mask"]}
    found = audit(save(module, "scripted"), words, input="@embeddings", points={"at": "map_input"})
    assert_spectra(found, jacobians(module, data))


def test_a_path_between_points_of_one_length_leaves_their_padding_out(module, save):
    narrow, wide = (
        audit(save(module, how, *first(data)), data, kind="geodesic", pair_count=1, samples=5).result
        for how, data in [("scripted", padded([1, 1], 1)), ("pt2", padded([1, 1], 3))]
    )
    assert wide.map.input_dim == WIDTH
    assert wide.paths[0].linear.length == pytest.approx(narrow.paths[0].linear.length)


def test_the_report_shows_tokens_as_text(module, save, monkeypatch):
    monkeypatch.setattr(Companions, "token_texts", lambda _, ids: ["<b>"] * len(ids))
    page = audit(save(module, "scripted"), padded([2, 1], 3)).files["report.html"].decode()
    assert page.count("&lt;b&gt;</bdi>") >= 3
    assert "<b></bdi>" not in page


def test_what_lengths_rule_out_is_refused(module, save):
    path = save(module, "scripted")
    assert "Row 1 is masked at every position" in refusal("invalid_dataset", path, padded([3, 0], 5))
    assert "2 to 3 unmasked" in refusal("shape_mismatch", path, padded([3, 2], 5), steps=2)
    assert "2 to 3 unmasked" in refusal("shape_mismatch", path, padded([3, 2], 5), kind="geodesic", pair_count=1)
