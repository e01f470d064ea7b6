"""What a worker has seats for: inspections, its share of the CPU, and one job on each GPU."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from stretchmap.errors import StretchmapError
from stretchmap.schemas.requests import Device
from stretchmap.settings import Settings
from stretchmap.store.jobs import Queue

# NVIDIA, NVIDIA under WSL, and ROCm, which torch also calls CUDA.
_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")


@dataclass(frozen=True)
class Seat:
    """Room for one job at a time."""

    queues: tuple[Queue, ...]
    device: Device = "cpu"
    gpu: str | None = None


def plan_seats(settings: Settings, gpus: list[str]) -> list[Seat]:
    if settings.device == "cuda" and not gpus:
        detail = "STRETCHMAP_DEVICE is cuda, but torch finds no CUDA device here. Set it to auto or cpu."
        raise StretchmapError("device_unavailable", detail)
    on_cpu = Seat(("cpu",) if gpus else ("analysis", "cpu"))
    return [Seat(("short",)), *[on_cpu] * settings.concurrency, *(Seat(("analysis", "cuda"), "cuda", g) for g in gpus)]


def find_gpus(settings: Settings) -> list[str]:
    """The GPUs to use, as `CUDA_VISIBLE_DEVICES` names them."""
    if settings.device == "cpu" or not any(Path(driver).exists() for driver in _DRIVERS):
        return []
    # Only torch knows whether its build can use the driver, and this process must not import it.
    probe = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    ended = subprocess.run([sys.executable, "-P", "-c", probe], capture_output=True, text=True, check=False)
    count = int(ended.stdout.split()[-1]) if ended.returncode == 0 else 0
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in visible.split(",")][:count]
    return [str(index) for index in range(count)]
