"""`audit` and `inspect` against a running server."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
from contextlib import suppress

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

from stretchmap import Client, example
from tests.service.cli.command import MANY_POINTS, STRETCHMAP, call, environment, read_until, run, started


@pytest.fixture
def audit(service):
    return lambda *arguments: call("audit", *arguments, "--server", service.url)


def resource(process, status=0):
    assert process.returncode == status, process.stderr
    return json.loads(process.stdout)


def exported(path, network, *shape):
    torch.onnx.export(network.eval(), (torch.zeros(1, *shape),), path, dynamo=False)
    return path


def test_the_summary_shows_the_numbers_of_the_json(audit, tmp_path):
    shown = audit(example.MODEL, example.DATA, "--artifacts", tmp_path / "out")
    assert shown.returncode == 0, shown.stderr
    analysis = resource(audit(example.MODEL, example.DATA, "--json"))
    assert analysis["cached"]

    result = analysis["result"]
    for label, value, stderr in [
        ("Largest stretch", result["spectrum"]["sigma_max"]["mean"], result["spectrum"]["sigma_max"]["stderr"]),
        ("Anisotropy Γ", result["spectrum"]["anisotropy"]["mean"], result["spectrum"]["anisotropy"]["stderr"]),
        ("Lyapunov exponent λ", result["ftle"]["exponent"]["mean"], result["ftle"]["exponent"]["stderr"]),
        ("G_λ", result["ftle"]["g_lambda"], result["ftle"]["g_lambda_stderr"]),
        ("G_J", result["ftle"]["g_j"], result["ftle"]["g_j_stderr"]),
        ("Relative loss", result["flatness"]["relative_loss"], result["flatness"]["relative_loss_stderr"]),
    ]:
        printed = re.search(rf"^  {label} +(\S+) ± (\S+)", shown.stdout, re.MULTILINE)
        assert float(printed[1]) == pytest.approx(value, rel=1e-3)
        assert float(printed[2]) == pytest.approx(stderr, rel=0.05)
    assert len(re.findall(r"(Forward|Derivative|Deterministic) +passed", shown.stdout)) == 3
    assert result["findings"][0] in " ".join(shown.stdout.split())
    assert "at least 5.4 with fewer outputs than inputs" in shown.stdout
    assert "450 of 450 points done" in shown.stderr
    assert {path.name for path in (tmp_path / "out").iterdir()} == {item["name"] for item in analysis["artifacts"]}


def test_without_data_normal_points_are_used_with_a_warning_even_in_an_ascii_log(service):
    shown = run("audit", example.MODEL, "--server", service.url, PYTHONIOENCODING="ascii")
    assert shown.returncode == 0, shown.stderr
    assert "1,000 of 1,000 analysed" in shown.stdout
    assert "synthetic_points" in shown.stdout


def test_a_terminal_gets_a_progress_bar_while_standard_output_stays_json(service):
    terminal, device = pty.openpty()
    command = [STRETCHMAP, "audit", example.MODEL, example.DATA, "--server", service.url, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=device, env=environment(TERM="xterm")) as process:
        os.close(device)
        drawn = b""
        # Linux reports the end of a terminal's output as an error.
        with suppress(OSError):
            while chunk := os.read(terminal, 4096):
                drawn += chunk
        os.close(terminal)
        assert json.load(process.stdout)["status"] == "succeeded"
    assert re.search("━+.*450 of 450 points done", drawn.decode())


@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")
def test_external_data_is_sent_and_its_absence_is_named(audit, tmp_path):
    layer = nn.Linear(32, 24).eval()
    torch.onnx.export(layer, (torch.zeros(2, 32),), tmp_path / "net.onnx", verbose=False)
    spectrum = resource(audit(tmp_path / "net.onnx", "--normal", 5, "--json"))["result"]["spectrum"]
    assert spectrum["mean_singular_values"] == pytest.approx(torch.linalg.svdvals(layer.weight).tolist(), rel=1e-3)

    (tmp_path / "net.onnx.data").unlink()
    refused = audit(tmp_path / "net.onnx")
    assert refused.returncode == 2
    assert "error[missing_external_data]" in refused.stderr
    assert "net.onnx.data" in refused.stderr
    assert "beside the model" in refused.stderr


def test_a_folder_of_images_with_every_option_reaches_the_request(audit, tmp_path):
    model = exported(tmp_path / "net.onnx", nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.Flatten()), 3, 4, 6)
    graph = onnx.load(model).graph
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)):
        folder = tmp_path / "images" / ("cats", "dögs")[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index // 2}.png")

    flags = (
        f"--input {graph.input[0].name} --output {graph.output[0].name} --input-shape 3,4,6 --depth 5 --seed 9 "
        "--metric euclidean --precision float64 --device cpu --bulk median --method exact --limit 3 "
        "--top-k 2 --probes 4 --tolerance 0.01 --ridge-quantile 0.9 "
        "--layout NHWC --resize 4,6 --scale 1/255 --mean 0.1,0.2,0.3 --std 0.5"
    )
    analysis = resource(audit(model, tmp_path / "images", *flags.split(), "--json"))
    preprocess = {"layout": "nhwc", "resize": [4, 6], "scale": 1 / 255, "mean": [0.1, 0.2, 0.3], "std": [0.5]}
    expected = {
        "input": graph.input[0].name,
        "output": graph.output[0].name,
        "input_shape": [3, 4, 6],
        "depth": 5,
        "seed": 9,
        "metric": {"type": "euclidean", "dispersion": None},
        "precision": "float64",
        "device": "cpu",
        "bulk": "median",
        "method": "exact",
        "top_k": 2,
        "probes": 4,
        "tolerance": 0.01,
        "ridge_quantile": 0.9,
    }
    assert {name: value for name, value in analysis["request"]["preprocess"].items() if value is not None} == preprocess
    assert {name: analysis["request"][name] for name in expected} == expected
    assert analysis["result"]["samples"]["analysed"] == 3


def test_a_slice_gets_the_data_and_the_choice_of_its_rows(audit, tmp_path):
    model = exported(tmp_path / "net.onnx", nn.Linear(2, 3), 2)
    table = tmp_path / "table.csv"
    table.write_text("a,b,c\n0,0,9\n1,0,9\n0,2,9\n3,3,9\n")
    result = resource(audit(model, table, "--columns", "b,0", "--slice", "0,1,2", "--resolution", 4, "--json"))[
        "result"
    ]
    assert result["samples"]["analysed"] == 16
    assert result["field"]["plane"]["through"] == [0, 1, 2]


def test_a_failed_analysis_is_still_the_only_thing_on_standard_output(audit):
    process = audit(example.MODEL, "--values", "[[1, 2, 3]]", "--json")
    analysis = resource(process, status=2)
    assert (analysis["status"], analysis["error"]["code"]) == ("failed", "shape_mismatch")
    assert "error[shape_mismatch]" in process.stderr
    assert analysis["error"]["detail"] in process.stderr


def test_names_from_a_file_are_printed_as_text(audit, service, tmp_path):
    name = "[red]x[/nope]:smile:\x1b[2J\x9b\n::error::"
    spelt = r"[red]x[/nope]:smile:\x1b[2J\x9b\n::error::"
    model = tmp_path / "[bold]\x9b31m.onnx"
    torch.onnx.export(nn.Linear(1, 1), (torch.zeros(1, 1),), tmp_path / "net.onnx", input_names=[name], dynamo=False)
    (tmp_path / "net.onnx").rename(model)

    summary, listing = audit(model, "--values", "[[1]]"), call("inspect", model, "--server", service.url)
    refusal = audit(model, "--output", name + "?")
    assert [process.returncode for process in (summary, listing, refusal)] == [0, 0, 2]
    assert spelt in summary.stdout
    assert spelt in listing.stdout
    assert "[red]x[/nope]:smile:" in refusal.stderr
    for process in (summary, listing, refusal):
        assert not re.search("[\x1b\x9b]|^::error", process.stdout + process.stderr, re.MULTILINE)
    # One point of a 1 x 1 map has neither standard errors nor an anisotropy.
    assert re.search(r"Anisotropy Γ +n/a +there is only one direction", summary.stdout)
    assert "None" not in summary.stdout


def test_a_tensor_that_inspect_lists_can_end_a_map(audit, service):
    model = resource(call("inspect", example.MODEL, "--server", service.url, "--json"))
    hidden = next(tensor["name"] for tensor in model["tensors"] if tensor["shape"] == [1, 48])
    listing = call("inspect", example.MODEL, "--server", service.url).stdout
    assert re.search(r"pixels +\[\?, 64\] +float32", listing)
    assert re.search(rf"{re.escape(hidden)} +\[1, 48\] +1", listing)
    result = resource(audit(example.MODEL, example.DATA, "--output", hidden, "--limit", 5, "--json"))["result"]
    assert (result["map"]["output_dim"], result["map"]["depth"]) == (48, 1)


def test_ctrl_c_and_a_timeout_only_detach(audit, service):
    with started("audit", example.MODEL, *MANY_POINTS, "--server", service.url) as process:
        read_until(process.stderr, "Analysing")
        os.killpg(process.pid, signal.SIGINT)
        farewell = process.stderr.read()
        assert process.wait() == 130
    analysis_id = re.search("/v1/analyses/([0-9a-f]{64})", farewell)[1]
    with Client(service.url) as client:
        try:
            impatient = audit(example.MODEL, *MANY_POINTS, "--timeout", 0)
            assert impatient.returncode == 2
            assert re.search(rf"error\[timed_out\].*{analysis_id}", impatient.stderr, re.DOTALL)
            assert client.get_analysis(analysis_id).status in {"queued", "running"}
        finally:
            client.cancel(analysis_id)


def test_a_closed_pipe_does_not_look_like_a_failed_rule(service):
    with started("audit", example.MODEL, example.DATA, "--server", service.url, "--json") as process:
        process.stdout.close()
        assert process.wait() == 2


def test_an_unreachable_server_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        process = call("audit", example.MODEL, "--server", url, "--json", "--retry-for", 1)
    assert (process.returncode, process.stdout) == (2, "")
    assert "Trying again for up to 1 s" in process.stderr
    assert re.search(rf"error\[unavailable\].*{url}", process.stderr, re.DOTALL)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.onnx"], "absent.onnx cannot be read"),
        ([example.MODEL, "--polcy"], "No such option"),
        ([example.MODEL, example.DATA, "--normal", 5], "DATA and --normal"),
        ([example.MODEL, "--grid", "1,2"], "Write it like --grid -1:1,-1:1"),
        ([example.MODEL, "--scale", "nan"], "preprocess.scale: Input should be a finite number"),
        ([example.MODEL, "--artifacts", example.MODEL], "Choose another place"),
        ([example.MODEL, "--slice", "pca"], "through DATA, and there is none"),
        ([example.MODEL, "--margin", 1], "--margin belongs to --slice"),
        ([example.MODEL, "--values", "absent.npy"], "absent.npy cannot be read as an array"),
        ([example.MODEL, "--dispersion", 2], "only negative_binomial takes `dispersion`"),
        ([example.MODEL, "--webhook", "http://127.0.0.1:1/"], "--webhook needs --server"),
    ],
)
def test_a_mistake_is_refused_before_a_service_is_started(arguments, cause):
    process = call("audit", *arguments)
    assert (process.returncode, process.stdout) == (2, "")
    assert cause in process.stderr
    assert "Starting" not in process.stderr
    assert "Traceback" not in process.stderr
