"""The only code that opens uploads. It runs in a process of its own, with no database, broker or network."""

import errno
import os
import tempfile
import traceback
import warnings
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch

from stretchmap_core.graph.failures import is_gpu_failure, is_out_of_memory
from stretchmap_core.graph.model_limits import ModelLimits, enforcing
from stretchmap_core.inputs.opening import open_dataset
from stretchmap_core.kernels.devices import full_precision
from stretchmap_core.kinds import running
from stretchmap_core.maps.inspection import list_tensors
from stretchmap_core.measure.artifacts import write_artifacts
from stretchmap_core.models.formats import open_model
from stretchmap_core.models.model import Port as ModelPort
from stretchmap_core.spec.catalog import REQUEST_TYPES
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.inspection import ModelInfo, Port, TensorInfo
from stretchmap_core.spec.problem import Problem
from stretchmap_core.spec.titles import upload_title
from stretchmap_worker.child.allocator import keep_freed_memory
from stretchmap_worker.child.proof import prove
from stretchmap_worker.child.runtime import JobRuntime
from stretchmap_worker.child.warmup import warm_up_jobs
from stretchmap_worker.sandbox.protocol import (
    MOST_KEPT_FILES,
    Analyse,
    Analysed,
    DatasetInspected,
    Failed,
    InspectDataset,
    InspectModel,
    Job,
    ModelInspected,
    Outcome,
    Prove,
    Update,
)


def warm_up() -> None:
    """Pay for lazy imports and caches once, before forking. It starts no thread and leaves CUDA alone.

    A backward pass starts a thread for each accelerator in sight, and torch then refuses one in every forked child.
    So these jobs stop where they would call autograd's engine, and their derivative check is skipped.
    """
    for kind in REQUEST_TYPES:
        running.compute_of(kind)
    # The library loads these on first use, which every child would pay for again.
    for part in ("ndimage", "sparse.csgraph", "special"):
        import_module(f"scipy.{part}")
    # So does torch's forward mode, which only some jobs need.
    torch.func.jvp(torch.addmm, *[(torch.ones(1, 1),) * 3] * 2)
    import_module("torch._dynamo")
    closed = SimpleNamespace(run_backward=Mock(side_effect=NotImplementedError("no backward pass before a fork")))
    with tempfile.TemporaryDirectory() as folder, patch.object(torch.autograd.Variable, "_execution_engine", closed):
        for job in warm_up_jobs(Path(folder)):
            if isinstance(outcome := run(job, lambda _: None), Failed):
                raise outcome.problem.as_error()
    _check_that_a_child_can_differentiate()


def _check_that_a_child_can_differentiate() -> None:
    if (pid := os.fork()) == 0:
        try:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            torch.ones(1, requires_grad=True).backward()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    if os.waitpid(pid, 0)[1]:
        raise RuntimeError("a forked child cannot run a backward pass, as when the fork server has run one")


def run(job: Job, send: Callable[[Update], None]) -> Outcome:
    keep_freed_memory()
    torch.set_num_threads(job.limits.threads)
    try:
        # torch warns of slow batching rules and deprecations, which nobody who uploads a model can act on.
        with (
            warnings.catch_warnings(action="ignore"),
            full_precision(),
            enforcing(ModelLimits(job.limits.programs, job.limits.graph_nodes)),
        ):
            if isinstance(job, InspectModel):
                return ModelInspected(info=_inspect_model(job))
            if isinstance(job, InspectDataset):
                return _inspect_dataset(job)
            if isinstance(job, Prove):
                return prove(job)
            output = running.run(job.request, JobRuntime(job, send))
            artifacts = write_artifacts(job.output, job.request, output, _names(job), datetime.now(UTC))
            return Analysed(result=output.result, artifacts=artifacts)
    except StretchmapError as error:
        return Failed(problem=Problem.of(error))
    except Exception as error:
        return Failed(problem=Problem.of(_unforeseen(error, job)))


def _names(job: Analyse) -> dict[str, str]:
    def names(folder: Path) -> list[str]:
        return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())

    return {key: upload_title(names(folder)) for key, folder in job.uploads.items()}


def _inspect_dataset(job: InspectDataset) -> DatasetInspected:
    info = open_dataset(job.folder, job.scratch, job.limits.unpacked_bytes, job.output, may_keep=True).info()
    return DatasetInspected(info=info, kept=sorted(each.name for each in job.output.iterdir())[:MOST_KEPT_FILES])


def _inspect_model(job: InspectModel) -> ModelInfo:
    model = open_model(job.folder, job.scratch, job.limits.unpacked_bytes)
    tensors, notices = list_tensors(model)
    return ModelInfo(
        format=model.format,
        inputs=[_port(each) for each in model.inputs],
        outputs=[_port(each) for each in model.outputs],
        tensors=[TensorInfo(**asdict(each)) for each in tensors],
        unsupported_operators=list(model.unsupported),
        warnings=notices,
    )


def _port(port: ModelPort) -> Port:
    shape = None if port.shape is None else list(port.shape)
    return Port(name=port.name, shape=shape, dtype=str(port.dtype).removeprefix("torch.") if port.dtype else None)


def _unforeseen(error: Exception, job: Job) -> StretchmapError:
    if is_out_of_memory(error):
        return StretchmapError(
            "out_of_memory",
            f"The job needed more memory than the {job.limits.memory_bytes / 1e9:.2g} GB that it may use, or than the "
            "GPU has free. Use a smaller model or input, or have the worker's memory limit raised.",
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return StretchmapError("unavailable", "The worker's disk is full. Free space in its data folder, and retry.")
    traceback.print_exception(error)
    if is_gpu_failure(error):
        cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
        return StretchmapError("device_failed", f'The GPU failed ({cause}). The CPU may do: set "device" to "auto".')
    return StretchmapError(
        "internal_error",
        f"{type(error).__name__}: {str(error)[:300]}. This is a fault in Stretchmap: please report it.",
    )
