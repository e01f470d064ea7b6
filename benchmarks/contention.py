"""How much longer a job of many small operators takes while another process keeps one core busy.

    python -m benchmarks.contention

Such a job's threads meet at the end of every operator, so it is the first to suffer when one of them has no core.
"""

import subprocess
import sys

import torch
from torch import nn

from benchmarks.jobs import job
from benchmarks.workloads import dense
from stretchmap import Client
from tests.harness import start_service, stopped


def main():
    torch.manual_seed(0)
    decoder, pairs = dense([8, 64, 128, 64], nn.Tanh).eval(), torch.randn(8, 2, 8).tolist()
    with start_service({"STRETCHMAP_DEVICE": "cpu"}) as service:

        def seconds(seed):
            return job(service, decoder, torch.zeros(1, 8), Client.geodesic, pairs=pairs, seed=seed)[1]

        alone = min(seconds(0), seconds(1))
        with stopped(subprocess.Popen([sys.executable, "-c", "while True: pass"])):
            crowded = min(seconds(2), seconds(3))
    print(f"8 geodesics: {alone:.1f} s alone, {crowded:.1f} s beside a busy core ({crowded / alone:.1f}x)")


if __name__ == "__main__":
    main()
