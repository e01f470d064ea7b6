"""Whole jobs over HTTP, with upload, checks, plots and storage, against a script that only computes spectra.

    python -m benchmarks.jobs [WORKLOAD ...] [scaling] [resnet] [table]

Each workload is sized so that the script takes at least 10 s, not counting its imports. `scaling` runs two of them at
one and ten times the points. `resnet` downloads timm/resnet18.a1_in1k and microsoft/resnet-50. `table` analyses one
large CSV file twice.
"""

import argparse
import math
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks import peers
from benchmarks.workloads import WORKLOADS, grid, photographs
from stretchmap import Client
from tests.core.maps.networks import Function
from tests.harness import start_service

SCRIPT_SECONDS = 12


def sized(points, count):
    """The same kind of points, about `count` of them, and the audit's arguments for them."""
    if points.shape[1:] == (2,):
        resolution = round(count**0.5)
        return grid(resolution), {"points": {"grid": {"bounds": [[-1.2, 1.2]] * 2, "resolution": resolution}}}
    points = torch.randn(count, *points.shape[1:])
    return points, {"data": points.numpy()}


def job(service, network, example, ask=Client.audit, **arguments):
    """The analysis, its seconds from the first byte sent, and the peak resident memory of its process."""
    peak, finished = 0, threading.Event()

    def watch():
        nonlocal peak
        while not finished.wait(0.25):
            with suppress(psutil.Error):
                peak = max([peak, *(each.memory_info().rss for each in service.job_processes())])

    with tempfile.TemporaryDirectory() as folder, Client(service.url) as client:
        path = Path(folder, "model.onnx")
        torch.backends.mha.set_fastpath_enabled(False)
        torch.onnx.export(network, (example,), path, dynamo=False)
        threading.Thread(target=watch, daemon=True).start()
        start = time.perf_counter()
        analysis = ask(client, path, **arguments)
        finished.set()
        return analysis, time.perf_counter() - start, peak


def against_the_script(service, name):
    network, points = WORKLOADS[name].build()
    mode, chunk, speed = peers.best_setting(network, points)
    script_seconds = 0
    while script_seconds < 10:
        points, arguments = sized(points, int(SCRIPT_SECONDS * speed))
        start = time.perf_counter()
        expected = float(peers.spectra(network, points, mode, chunk)[:, 0].double().mean())
        script_seconds = time.perf_counter() - start
        speed = len(points) / script_seconds
    analysis, seconds, _ = job(service, network, points[:1], **arguments)
    if not math.isclose(analysis.result.spectrum.sigma_max.mean, expected, rel_tol=1e-4):
        raise SystemExit(f"{name}: mean s_1 is {analysis.result.spectrum.sigma_max.mean}, the script's {expected}")
    print(f"| {name} | {len(points):,} | {seconds:.1f} s | {script_seconds:.1f} s | {script_seconds / seconds:.2f}x |")


def scaling(service):
    for name, count in (("narrow-field", 250_000), ("classifier", 20_000)):
        network, example = WORKLOADS[name].build()
        runs = [job(service, network, example[:1], **sized(example, each)[1]) for each in (count, 10 * count)]
        (_, small, low), (analysis, large, high) = runs
        added = (high - low) / (0.9 * analysis.result.samples.requested)
        print(
            f"{name}, {count:,} points and ten times as many: {small:.1f} s -> {large:.1f} s ({large / small:.1f}x), "
            f"{low / 1e6:.0f} MB -> {high / 1e6:.0f} MB ({added:.0f} bytes for each added point)"
        )


def resnets(service):
    from tests.core.maps.test_pretrained import resnet

    images = photographs(4)
    analysis, seconds, peak = job(service, resnet().eval(), images[:1], data=images.numpy())
    print(f"ResNet-18, 4 images, defaults (method {analysis.result.map.method}): {seconds:.1f} s, {peak / 1e6:.0f} MB")
    from transformers import ResNetForImageClassification

    network = Function(
        lambda x, own: own(x).logits, ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    )
    before = cpu_seconds(service)
    _, seconds, peak = job(service, network.eval(), images[:1], data=images[:1].numpy())
    print(f"ResNet-50, 1 image: {seconds:.1f} s, {cpu_seconds(service) - before:.1f} CPU s, {peak / 1e6:.0f} MB")


def cpu_seconds(service):
    """Of the service and of all the jobs that it has finished."""
    return sum(sum(each.cpu_times()[:4]) for each in (psutil.Process(service.process.pid), *service.fork_servers()))


def table(service):
    network, example = WORKLOADS["classifier"].build()
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(path := Path(folder, "table.csv"), np.random.default_rng(0).random((40_000, 784)), "%.4f", ",")
        first, second = (job(service, network, example[:1], data=path, seed=seed)[1] for seed in range(2))
    print(f"A CSV file of 40,000 x 784: {first:.1f} s for the first analysis, and {second:.1f} s for another")


def main():
    others = {"scaling": scaling, "resnet": resnets, "table": table}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join([*WORKLOADS, *others]))
    with start_service() as service:
        print("| work | points | job | script | speed-up |\n" + "| --- " * 5 + "|")
        for name in parser.parse_args().names or [*WORKLOADS, *others]:
            if name in others:
                others[name](service)
            else:
                against_the_script(service, name)


if __name__ == "__main__":
    main()
