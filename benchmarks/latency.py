"""How long a warm service takes to answer, each figure beside a peer from the same run.

    python -m benchmarks.latency

A new audit is timed from the upload of the model and points to the finished result, plots included. Its peer is the
script that one would write instead, as a process of its own. The command is timed as a whole process, on another
new model, with a policy, against that service and then cold, with one of its own.
A cached answer's peer is the emptiest route there is.
"""

import argparse
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import httpx
import numpy as np
import onnx
from onnx import numpy_helper

from stretchmap import Client, example
from tests.harness import environment, start_service

Value = TypeVar("Value")

POINTS = 1000

PEER = """
import sys
import matplotlib.figure, numpy as np, torch

weights = [torch.from_numpy(array) for array in np.load(sys.argv[1]).values()]

def network(x):
    for weight, bias in zip(weights[:-2:2], weights[1:-2:2]):
        x = torch.tanh(weight @ x + bias)
    return weights[-2] @ x + weights[-1]

spectra = torch.linalg.svdvals(torch.func.vmap(torch.func.jacrev(network))(torch.from_numpy(np.load(sys.argv[2]))))
exponents = spectra[:, 0].log() / (len(weights) // 2)
for plot, values in [("semilogy", spectra.mean(0)), ("hist", exponents)]:
    figure = matplotlib.figure.Figure()
    getattr(figure.subplots(), plot)(values.numpy())
    figure.savefig(f"{sys.argv[2]}.{plot}.png")
print(float(exponents.mean()))
"""


def write_case(folder: Path, seed: int) -> tuple[Path, Path, Path]:
    """The example network with its weights nudged, and new points: nothing of it can be in a cache."""
    random = np.random.default_rng(seed)
    model = onnx.load(example.MODEL)
    arrays = {}
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        arrays[tensor.name] = values + random.normal(scale=0.01, size=values.shape).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(arrays[tensor.name], tensor.name))
    paths = folder / "model.onnx", folder / "weights.npz", folder / "points.npy"
    onnx.save(model, paths[0])
    np.savez(paths[1], *(arrays[name] for node in model.graph.node for name in node.input[1:]))
    np.save(paths[2], random.random((POINTS, 64), dtype=np.float32))
    return paths


def audit_command(server: list[str], model: Path, points: Path) -> dict[str, Any]:
    policy = model.with_name("policy.toml")
    policy.write_text('[[rules]]\nmetric = "samples.non_finite"\nmax = 0\n')
    command = [sys.executable, "-m", "stretchmap", "audit", model, points, *server, "--policy", policy]
    process = subprocess.run([*command, "--json"], capture_output=True, text=True, env=environment(), check=False)
    if process.returncode:
        sys.exit(f"The command failed:\n{process.stderr}")
    return json.loads(process.stdout)


def timed(times: list[float], call: Callable[[], Value]) -> Value:
    start = time.perf_counter()
    value = call()
    times.append(time.perf_counter() - start)
    return value


def report(name: str, times: list[float], target: float | None = None) -> None:
    median = statistics.median(times)
    verdict = "" if target is None else f"  target {target * 1000:g} ms: {'met' if median < target else 'MISSED'}"
    print(f"{name:<42}{median * 1000:>9.1f}{min(times) * 1000:>9.1f}{max(times) * 1000:>9.1f}{verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--audits", type=int, default=7, help="new audits to time (default: 7)")
    parser.add_argument("--requests", type=int, default=200, help="cached answers to time (default: 200)")
    arguments = parser.parse_args()
    audits, commands, cold, scripts, cached, health = [], [], [], [], [], []

    with tempfile.TemporaryDirectory() as name, start_service() as service, Client(service.url) as client:
        client.audit(example.MODEL, example.DATA)
        for seed in range(arguments.audits):
            model, weights, points = write_case(Path(name), seed)
            analysis = timed(audits, partial(client.audit, model, points))
            peer = timed(scripts, partial(subprocess.check_output, [sys.executable, "-c", PEER, weights, points]))
            if analysis.cached or not any(artifact.name.endswith(".png") for artifact in analysis.artifacts):
                sys.exit("The audit was cached or drew no plot, so its time means nothing.")
            if not math.isclose(analysis.result.ftle.exponent.mean, float(peer), rel_tol=1e-4):
                sys.exit(f"The mean exponent is {analysis.result.ftle.exponent.mean}, but {float(peer)} for the peer.")
            model, _, points = write_case(Path(name), arguments.audits + seed)
            if timed(commands, partial(audit_command, ["--server", client.url], model, points))["cached"]:
                sys.exit("The command's audit was cached, so its time means nothing.")
            timed(cold, partial(audit_command, [], model, points))

        request = analysis.document["request"]
        with httpx.Client(base_url=client.url, trust_env=False) as http:
            for _ in range(arguments.requests):
                answer = timed(cached, partial(http.post, "/v1/analyses", json=request)).raise_for_status().json()
                timed(health, partial(http.get, "/healthz")).raise_for_status()
                if not (answer["cached"] and answer["result"]):
                    sys.exit("The repeated request was not answered from the cache.")

    print(f"{platform.machine()}, {os.cpu_count()} CPUs, Python {platform.python_version()}")
    print(f"{'ms':<42}{'median':>9}{'min':>9}{'max':>9}")
    report(f"new audit, 64-48-32-10 tanh, {POINTS:,} points", audits, target=2)
    report("the same by `stretchmap audit --server`", commands, target=3)
    report("the same with no service running", cold, target=round(1.5 * statistics.median(scripts), 1))
    report("  torch.func script, as its own process", scripts)
    report("cached answer", cached, target=0.02)
    report("  GET /healthz", health)


if __name__ == "__main__":
    main()
