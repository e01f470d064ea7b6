"""Gives the library a job's files, device and shards, and tells the supervisor how it gets on."""

import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from stretchmap_core.inputs.dataset import Dataset
from stretchmap_core.inputs.opening import open_dataset
from stretchmap_core.kernels.devices import choose_device, ends_before_cuda_starts
from stretchmap_core.measure.point_table import PointTable
from stretchmap_core.measure.runtime import Runtime
from stretchmap_core.models.formats import open_model
from stretchmap_core.models.model import Model
from stretchmap_core.spec.errors import Notice
from stretchmap_worker.sandbox.protocol import Analyse, Progressed, ShardFinished, ShardsWanted, Turn, Update


class JobRuntime(Runtime):
    def __init__(self, job: Analyse, send: Callable[[Update], None]) -> None:
        self._job, self._send, self.limits = job, send, job.limits
        self.notices = [_about_the_gpu(job.gpu_failure)] if job.gpu_failure else []

    def model(self, key: str) -> Model:
        return open_model(self._job.uploads[key], self._new_folder(), self.limits.unpacked_bytes)

    def dataset(self, key: str) -> Dataset:
        return open_dataset(
            self._job.uploads[key], self._new_folder(), self.limits.unpacked_bytes, self._job.kept.get(key)
        )

    def device(self, flops: float) -> torch.device:
        job = self._job
        is_small = job.device == "auto" and job.gpu is not None and ends_before_cuda_starts(flops)
        device = choose_device("cpu" if is_small else job.device)
        self.forecast.expect(flops, device)
        return device

    def progress(self, done: int, total: int) -> None:
        self._send(Progressed(done=done, total=total, seconds_left=self.forecast.at(done, total).seconds_left))

    def has_shard(self, name: str) -> bool:
        return (self._job.shards / name).exists()

    def load_shard(self, name: str) -> PointTable:
        return PointTable.load(self._job.shards / name)

    def keep_shard(self, name: str, shard: PointTable) -> None:
        shard.save(self._job.output / name)
        self._send(ShardFinished(name=name))

    def next_shard(self, lacking: Sequence[str]) -> tuple[str | None, Sequence[str]]:
        """In a shared job the supervisor decides, and ends this process if other children have the rest in hand."""
        if not self._job.shared:
            return super().next_shard(lacking)
        reply = self._job.shards / f"turn-{uuid.uuid4().hex}.json"
        self._send(ShardsWanted(names=list(lacking), reply=reply.name))
        while not reply.exists():
            time.sleep(0.002)
        turn = Turn.model_validate_json(reply.read_bytes())
        return turn.compute, turn.elsewhere

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._job.scratch))


def _about_the_gpu(failure: str) -> Notice:
    return Notice(
        "gpu_failed",
        f"The analysis failed on the GPU, so it was run again on the CPU, where it was verified as usual. The failure "
        f"was: {failure} `stretchmap doctor` on the worker's machine tests its GPU.",
    )
