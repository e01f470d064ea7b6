"""The other kinds of analysis, and the commands for earlier work."""

import json
import re
import shlex

import numpy as np
import pandas
import pytest
import scipy.io.wavfile
import torch
from torch import nn

from stretchmap import Client, example
from tests.service.cli.command import MANY_POINTS, call


@pytest.fixture
def command(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*arguments, status=0):
        process = call(*arguments, STRETCHMAP_SERVER=service.url)
        assert process.returncode == status, process.stderr
        return process

    return command


def export(network):
    torch.onnx.export(network.eval(), (torch.zeros(1, 2),), "model.onnx", dynamo=False)


LINES = """\
audit model.onnx table.csv --labels species --output @hidden --artifacts report/
depth-profile model.onnx points.npy
gain-sweep model.onnx points.npy --gains 1/2,1,2
geodesic model.onnx points.npy --pair-count 2
exp-map model.onnx --starts '[[0.5, 0]]' --velocities '[[0, 0.1]]'
linear-network-geodesic '[[4, 0], [0, 1]]' '[[1, 0], [0, 2]]' --depth 3
inspect model.onnx
"""


def test_each_command_prints_its_numbers(command, tmp_path):
    torch.manual_seed(3)
    export(nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 3)))
    points = np.random.default_rng(3).normal(size=(30, 2))
    np.save("points.npy", points)
    rows = [f"{x},{y},{'abc'[at % 3]}" for at, (x, y) in enumerate(points)]
    (tmp_path / "table.csv").write_text("\n".join(["x,y,species", *rows]))
    shown = {
        "audit": lambda answer: f"{answer['result']['flatness']['loss']:.4g}",
        "depth-profile": lambda answer: f"{answer['result']['layers'][0]['ftle']['exponent']['mean']:.4g} ±",
        "gain-sweep": lambda answer: f"{answer['result']['gains'][2]['spectrum']['sigma_max']['mean']:.4g} ±",
        "geodesic": lambda answer: f"{answer['result']['paths'][1]['geodesic']['length']:.4g}",
        "exp-map": lambda answer: f"{answer['result']['paths'][0]['length']:.4g}",
        "linear-network-geodesic": lambda answer: f"Length {answer['result']['length']:.4g}",
        "inspect": lambda answer: answer["id"],
    }
    lines = map(shlex.split, LINES.splitlines())
    for line in lines:
        saved = command(*line, "--json").stdout
        printed = command(*(word for word in line if word != "--json")).stdout
        assert shown[line[0]](json.loads(saved)) in " ".join(printed.split()), printed
        if line[0] != "inspect":
            # A first policy of any kind passes the analysis that it was written from.
            (tmp_path / "good.json").write_text(saved)
            for baseline in ([], ["--baseline", "good.json"]):
                command("policy", "init", "good.json", "--force", *(["--relative"] if baseline else []))
                assert "Passed" in command("verdict", "good.json", "--policy", "policy.toml", *baseline).stdout
    assert (tmp_path / "report/report.html").exists()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("audit M --grid -1:1,0:2 --resolution 3", {"bounds": [[-1, 1], [0, 2]], "resolution": 3, "dataset": None}),
        ("audit M rows.npy --grid 0:3,0:3 --limit 2", {"bounds": [[0, 3], [0, 3]], "limit": 2}),
        ("audit M rows.npy --slice pca --margin 0.5 --array q", {"through": "pca", "margin": 0.5, "array": "q"}),
        ("audit M --values rows.npy --at map_input", {"values": [[0, 1], [2, 3]], "at": "map_input"}),
        ("audit M rows.npy --columns b,0 --labels kind", {"columns": ["b", 0], "labels": "kind"}),
        ("audit M rows.npy --columns -2,a-1 --labels -1", {"columns": [-2, "a-1"], "labels": -1}),
        ("audit M --normal 4 --steps 3 --null-draws 2", {"count": 4, "steps": 3, "null_draws": 2}),
        (
            "depth-profile M --metric negative_binomial --dispersion [2,3] --method top_k",
            {"kind": "depth_profile", "metric": {"type": "negative_binomial", "dispersion": [2, 3]}, "method": "top_k"},
        ),
        ("gain-sweep M --gains 1/4,3 --bulk mean", {"gains": [0.25, 3], "bulk": "mean"}),
        ("geodesic M --pairs pairs.json --samples 5", {"pairs": [[[0, 1], [1, 0]]], "samples": 5, "points": None}),
        ("geodesic M rows.npy --pair-count 7 --input z", {"pair_count": 7, "input": "z"}),
        (
            "exp-map M --starts [[0,1]] --velocities [[1,0]] --samples 4 --output y",
            {"starts": [[0, 1]], "velocities": [[1, 0]], "samples": 4, "output": "y"},
        ),
        (
            "linear-network-geodesic M rows.npy --depth 2 --samples 3 --seed 4",
            {"end": [[0, 1], [2, 3]], "depth": 2, "samples": 3, "seed": 4},
        ),
    ],
)
def test_flags_reach_the_request(command, tmp_path, line, expected):
    # The service echoes the request of a failed analysis too, and this one costs no work.
    (tmp_path / "M").write_text("no model")
    (tmp_path / "pairs.json").write_text("[[[0, 1], [1, 0]]]", encoding="utf-8-sig")
    np.save("rows.npy", [[0, 1], [2, 3]])
    request = json.loads(command(*line.split(), "--json", status=2).stdout)["request"]
    points = request.get("points") or {}
    sent = request | points | points.get("grid", {}) | points.get("slice", {}) | points.get("normal", {})
    assert {name: sent[name] for name in expected} == expected


def test_earlier_work_is_listed_shown_downloaded_and_deleted(command, tmp_path, monkeypatch):
    export(nn.Linear(2, 5))
    np.save("points.npy", np.random.default_rng().normal(size=(7, 2)))
    monkeypatch.setattr("stretchmap.cli.display.progress._WORTH_SHOWING_BYTES", 0)
    audit = command("audit", "model.onnx", "points.npy", "--json")
    assert re.search(r"(\d+ bytes) of \1 uploaded", audit.stderr)
    assert "uploaded" not in command("audit", "model.onnx", "points.npy").stderr
    analysis = json.loads(audit.stdout)
    ids = analysis["id"], analysis["request"]["model"], analysis["request"]["points"]["dataset"]

    for collection, id, name, shown in zip(
        ("analyses", "models", "datasets"),
        ids,
        ("Audit  model.onnx on points.npy", "model.onnx", "points.npy"),
        ("7 of 7 analysed", "Format +onnx", "Rows +7"),
        strict=True,
    ):
        assert re.fullmatch(rf"{id} .* (succeeded|ready) +{name}\n", command("list", collection, "--limit", 1).stdout)
        assert re.search(shown, command("show", id).stdout)
    assert json.loads(command("list", "--json").stdout)[0] == json.loads(command("show", ids[0], "--json").stdout)
    assert ids[0] not in command("list", "--status", "failed").stdout

    command("download", ids[0], "samples.npz", "--artifacts", "one")
    command("download", ids[0], "--artifacts", "all")
    assert [path.name for path in (tmp_path / "one").iterdir()] == ["samples.npz"]
    assert {path.name for path in (tmp_path / "all").iterdir()} == {each["name"] for each in analysis["artifacts"]}

    assert "not_found" in command("delete", ids[0], "0" * 64, status=2).stderr
    command("delete", *ids)
    for id in ids:
        assert "not_found" in command("show", id, status=2).stderr


def test_artifacts_never_replace_the_data(command):
    np.savez("samples.npz", x=np.load(example.DATA)[:3])
    refused = command("audit", example.MODEL, "samples.npz", "--artifacts", ".", status=2)
    assert "would overwrite samples.npz" in refused.stderr
    with np.load("samples.npz") as kept:
        assert list(kept) == ["x"]


def test_an_unfinished_analysis_is_canceled(command, service):
    left = command("audit", example.MODEL, *MANY_POINTS, "--seed", 5, "--timeout", 0, status=2)
    id = re.search("[0-9a-f]{64}", left.stderr)[0]
    try:
        assert "conflict" in command("download", id, status=2).stderr
    finally:
        command("cancel", id)
    assert re.search("Status +canceled", command("show", id).stdout)
    with Client(service.url) as client:
        assert id in [each.id for each in client.list_analyses(status="canceled")]


@pytest.mark.parametrize("where", [[], ["--data-dir", "absent"]])
def test_earlier_work_is_not_looked_for_in_an_empty_service(where):
    process = call("list", *where)
    assert process.returncode == 2
    assert "--data-dir" in process.stderr
    assert "Starting" not in process.stderr


def test_class_folders_of_sound_give_labels_groups_and_a_table_with_the_files_names(command, tmp_path):
    network = nn.Linear(2, 2, bias=False)
    network.weight.data = 2 * torch.eye(2)
    export(network)
    for name, samples in {"high/=a.wav": [900, 0], "high/b.wav": [0, 900], "low/é.wav": [0, 900]}.items():
        (tmp_path / "clips" / name).parent.mkdir(parents=True, exist_ok=True)
        scipy.io.wavfile.write(tmp_path / "clips" / name, 8000, np.array(samples, np.int16))
    flags = ["--labels", "folder", "--groups", "folder", "--table", "points.csv", "--json"]
    analysis = json.loads(command("audit", "model.onnx", "clips", *flags).stdout)
    assert analysis["result"]["alignment"]["accuracy"] == pytest.approx(2 / 3)
    assert re.search(r"1 +low +1 +2 ", command("show", analysis["id"]).stdout)
    command("download", analysis["id"], "--table", "points.parquet")
    for table in (pandas.read_csv("points.csv"), pandas.read_parquet("points.parquet")):
        assert table["id"].tolist() == ["high/=a.wav", "high/b.wav", "low/é.wav"]
        assert table["label"].tolist() == table["group"].tolist() == ["high", "high", "low"]
        assert table["singular_values.1"].tolist() == pytest.approx([2, 2, 2])
    assert ".csv or .parquet" in command("audit", "model.onnx", "clips", "--table", "points.xlsx", status=2).stderr
