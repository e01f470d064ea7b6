"""The object that `analyze` returns."""

import io
import json
import math
import re
import sys
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from examples import training_loop
from stretchmap import StretchmapError, analyze
from stretchmap.judging.metrics import read
from stretchmap_core.library.flat import flat_numbers
from stretchmap_core.spec.catalog import KINDS
from tests.core.kinds.geometry.models import mlp, normal, traced
from tests.core.kinds.geometry.support import jacobians, linear
from tests.jobs import audit
from tests.service.cli.command import code_blocks

NETWORK, POINTS = mlp(3, 6, 4), normal(20, 3)
CALLS = {
    "geometry": {"model": NETWORK, "points": POINTS},
    "depth_profile": {"model": NETWORK, "points": POINTS},
    "gain_sweep": {"model": NETWORK, "points": POINTS, "gains": [0.5, 1]},
    "geodesic": {"model": NETWORK, "pairs": 0.2 * POINTS[:4].reshape(2, 2, 3), "samples": 9},
    "exp_map": {"model": NETWORK, "starts": 0.2 * POINTS[:2], "velocities": 0.05 * POINTS[2:4], "samples": 9},
    "linear_network_geodesic": {"start": np.eye(2), "end": np.diag([2.0, 3.0]), "depth": 2, "samples": 7},
}
ROWS = dict(zip(CALLS, [20, 20, 20, 2, 2, 7], strict=True))


@cache
def analysis_of(kind):
    return analyze(kind=kind, **CALLS[kind])


@pytest.mark.parametrize("kind", CALLS)
def test_metrics_are_what_a_policy_reads_under_names_that_trackers_take(kind):
    analysis = analysis_of(kind)
    document = {"request": {"kind": kind}, "result": analysis.result.model_dump(mode="json")}
    metrics = analysis.metrics()
    assert 5 < len(metrics) < 400
    for name, value in metrics.items():
        assert read(document, name).value == value
        assert type(value) is float
        assert math.isfinite(value)
        # MLflow's rule, as on Windows.
        assert re.fullmatch(r"[/\w.\- ]{1,250}", name)
    # Weights & Biases sorts and filters only by such names.
    plain = analysis.metrics("val_", "_")
    assert all(re.fullmatch(r"val_[_a-zA-Z0-9]+", name) for name in plain)
    assert list(plain.values()) == list(metrics.values())


def test_metrics_of_a_known_map_have_no_nulls():
    metrics = analyze(linear([[3.0, 4.0]]), normal(5, 2)).metrics()
    assert metrics["spectrum.sigma_max.mean"] == pytest.approx(5)
    assert metrics["ftle.exponent.p50"] == pytest.approx(math.log(5))
    assert (metrics["samples.analysed"], metrics["checks.skipped"]) == (5, 0)
    assert not [name for name in metrics if "anisotropy" in name]


def test_flat_numbers_leave_out_coordinates_flags_and_names_with_brackets():
    tails = {"g_j": 1.0, "mean_singular_values[0]": 2.0}
    found = flat_numbers({"tails": tails, "points": [[1.0]], "ok": True, "s": [0.5] * 99, "layers": [{"a": 1}] * 40})
    assert list(found) == ["tails.g_j", *(f"s.{i}" for i in range(32)), *(f"layers.{i}.a" for i in range(40))]


@pytest.mark.parametrize("kind", CALLS)
def test_every_kind_has_a_table_and_shows_itself_without_drawing(kind, monkeypatch):
    analysis = analysis_of(kind)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: pytest.fail("a plot was drawn"))
    assert len(analysis.to_dataframe()) == ROWS[kind]
    text = " ".join(repr(analysis).split())
    assert text.startswith(KINDS[kind].title)
    assert all(each in text for each in [*analysis.result.findings, *(w.message for w in analysis.result.warnings)])
    assert "All numbers" in analysis._repr_html_()


def test_the_table_has_a_row_for_each_point_and_columns_for_each_layer():
    table = analysis_of("depth_profile").to_dataframe()
    values = np.linalg.svd(jacobians(NETWORK, POINTS), compute_uv=False)
    first = np.linalg.svd(jacobians(NETWORK[:2], POINTS), compute_uv=False)
    np.testing.assert_allclose(table[[f"singular_values.{i}" for i in range(3)]], values, rtol=1e-4)
    np.testing.assert_allclose(table["ftle"], np.log(values[:, 0]) / 2, atol=1e-5)
    np.testing.assert_allclose(table["layers.0.ftle"], np.log(first[:, 0]), atol=1e-5)
    assert table["kink"].dtype == bool
    layers = analysis_of("depth_profile").to_dataframe("layers")
    assert layers["ftle.exponent.mean"][0] == pytest.approx(np.log(first[:, 0]).mean(), abs=1e-5)


def test_a_table_of_paths_has_their_numbers_and_their_points():
    analysis = analysis_of("geodesic")
    table = analysis.to_dataframe()
    assert table["geodesic.length"].tolist() == [path.geodesic.length for path in analysis.result.paths]
    np.testing.assert_allclose(table["geodesic_points"][1][[0, -1]], CALLS["geodesic"]["pairs"][1], atol=1e-6)


def test_what_is_missing_is_named_with_its_remedy(monkeypatch):
    with pytest.raises(StretchmapError, match=r"matrices=\["):
        _ = analysis_of("geometry").matrices
    with pytest.raises(StretchmapError, match=r"no 'samples'.*has 'paths'"):
        _ = analysis_of("geodesic").samples
    field = analyze(mlp(2, 4, 2), {"grid": {"bounds": [[-1, 1], [-1, 1]], "resolution": 5}})
    field.arrays["field"]["extra"] = np.zeros(2)
    with pytest.raises(StretchmapError, match="make no table"):
        field.to_dataframe("field")
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        field.to_dataframe()


def test_saving_gives_the_services_files(tmp_path):
    model = traced(NETWORK, POINTS[:1], tmp_path)
    served = audit(model, POINTS, matrices=["jacobians"])
    analysis = analyze(model, POINTS, matrices=["jacobians"])
    saved = {path.name: path for path in analysis.save(tmp_path / "new/folder")}
    assert saved.keys() == served.files.keys() - served.shards.keys()
    np.testing.assert_allclose(analysis.matrices["jacobians"], jacobians(NETWORK, POINTS), atol=1e-5)
    for name in ("samples.npz", "directions.npz", "matrices.npz"):
        with np.load(saved[name]) as ours:
            assert ours.keys() == served.arrays(name).keys()
            for key, values in served.arrays(name).items():
                np.testing.assert_allclose(ours[key], values, rtol=1e-4, atol=1e-6)
    assert saved["ftle.png"].read_bytes() == analysis.plots()["ftle.png"]._repr_png_()
    assert Image.open(io.BytesIO(analysis.plots()["ftle.png"])).format == "PNG"


def test_plots_that_are_drawn_later_show_the_model_and_the_points_as_they_were():
    network, points = mlp(2, 5, 3), normal(10, 2)
    at_once, later = analyze(network, points).plots(), analyze(network, points)
    with torch.no_grad():
        for each in (*network.parameters(), points):
            each.mul_(3)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        plots = later.plots()
    assert "metric_ellipses.png" in plots
    assert plots == at_once
    assert later.plots() is plots
    assert torch.equal(state, torch.get_rng_state())


def test_a_name_with_control_codes_stays_text():
    class Named(nn.Module):
        def forward(self, x):
            return {"\x1b[2J\nout": x.softmax(1)}

    text = repr(analyze(Named(), normal(4, 3)))
    assert "[2J" in text
    assert all(line.isprintable() for line in text.split("\n"))


def test_the_training_loop_example(tmp_path, capsys):
    with torch.random.fork_rng():
        training_loop.main(tmp_path, steps=200, every=200)
    before, after = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert before["alignment.accuracy"] < 0.75 < 0.95 < after["alignment.accuracy"]
    assert before["ftle.exponent.mean"] < 0 < after["ftle.exponent.mean"]
    assert "is stretched" in capsys.readouterr().out
    assert (tmp_path / "report.html").exists()


def test_the_manuals_example_runs(capsys):
    (code,) = [each for each in code_blocks("python.md") if "to_dataframe" in each]
    with torch.random.fork_rng():
        exec(code, {})
    assert "(200, 3, 8)" in capsys.readouterr().out
