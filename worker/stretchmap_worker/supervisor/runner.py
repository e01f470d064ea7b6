"""Takes one leased job from the store, through a child, and back into the store."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from stretchmap import logs
from stretchmap.schemas.resources import UploadedFile
from stretchmap.settings import Settings
from stretchmap.store import analyses, uploads
from stretchmap.store.files.objects import DamagedBlob
from stretchmap.store.files.scratch import temporary_folder
from stretchmap.store.keys import kept_key
from stretchmap.store.opening import Store
from stretchmap.store.queue import jobs, shards, sharing
from stretchmap.store.queue.jobs import Lease, LeaseLost, Queue
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.problem import Problem
from stretchmap_core.spec.progress import Progress
from stretchmap_core.spec.requests import Device
from stretchmap_worker.sandbox.control import JobControl
from stretchmap_worker.sandbox.protocol import (
    Analyse,
    Analysed,
    DatasetInspected,
    Failed,
    InspectDataset,
    InspectModel,
    ModelInspected,
    Outcome,
    Progressed,
    ShardFinished,
    ShardsWanted,
    Turn,
    Update,
)
from stretchmap_worker.sandbox.running_child import ChildKilled, ForkServerDied, Stalled
from stretchmap_worker.sandbox.sandbox import Sandbox
from stretchmap_worker.supervisor.blob_cache import BlobCache
from stretchmap_worker.supervisor.capacity import job_limits
from stretchmap_worker.supervisor.heartbeat import Heartbeat
from stretchmap_worker.supervisor.machine_faults import is_shortage, log_failure
from stretchmap_worker.supervisor.slots import Slot
from stretchmap_worker.supervisor.workspace import Workspace

_log = logging.getLogger(__name__)
# A child may send any number, and the database's column has a size.
_MOST_SECONDS_LEFT = 10**9
Expected = TypeVar("Expected", bound=Outcome)

# A job keeps its worker for this many times as long as it took to load, so that taking turns wastes little.
_SLICE_PER_LOAD = 5
# The wait before a lost job is queued again. An outage may pass meanwhile, or the signal that ended the child may reach
# the worker too: systemd sends it to every process of a service.
_PAUSE_SECONDS = 2
# After these, a job is run again on the CPU: a GPU can lack an operator, round differently, or sum in another order.
_GPU_MAY_CAUSE = frozenset(
    {"device_unavailable", "device_failed", "out_of_memory", "crashed", "internal_error"}
    | {"check_failed", "nondeterministic_model", "unsupported_operator"}
)


class _LeftToOthers(Exception):
    """The job has given up its lease between two shards, and other jobs go on with the analysis."""


class _Stopping(Exception):
    """The worker is shutting down."""


@dataclass(frozen=True)
class Runner:
    """Runs the jobs of one slot. `wake` tells the workers of a queue that it has a new job."""

    settings: Settings
    store: Store
    sandbox: Sandbox
    slot: Slot
    stopping: threading.Event
    wake: Callable[[Queue], None]
    cache: BlobCache | None = None

    def run(self, lease: Lease, control: JobControl | None = None) -> bool:
        """End a job, or put it back in its queue. If even that cannot be written, its lease runs out.

        `control` lets another thread pause it. Returns whether the attempt was lost to a fault of this machine or of a
        server, in which case the slot should back off.
        """
        with logs.about(job=lease.job, attempt=lease.attempt):
            try:
                with closing(Heartbeat(self.store, lease, self.settings.lease_seconds)) as heartbeat:
                    return _Attempt(self, lease, heartbeat, control or JobControl()).run_and_record()
            except LeaseLost:
                return False
            except Exception as error:
                log_failure("Running a job", error)
                # A shortage passes by itself, so however long it lasts it uses up no attempts.
                if is_shortage(error):
                    self.stopping.wait(min(_PAUSE_SECONDS, self.settings.lease_seconds / 4))
                    with suppress(LeaseLost, StretchmapError):
                        jobs.hand_back(self.store, lease)
                return True


class _Attempt:
    """One run of one job: its files go into a workspace, a child works on them, and the outcome goes to the store."""

    def __init__(self, runner: Runner, lease: Lease, heartbeat: Heartbeat, control: JobControl) -> None:
        self._runner, self._settings, self._store = runner, runner.settings, runner.store
        self._lease, self._heartbeat, self._control = lease, heartbeat, control
        self._slice_ends: float | None = None
        self._device: Device = "cpu"
        self._title = f"job {lease.job}"

    def run_and_record(self) -> bool:
        """Run the job and record how it ended. Returns whether the attempt was lost through no fault of the job."""
        start = time.monotonic()
        try:
            self._run()
            _log.info("Finished %s in %.2f s", self._title, time.monotonic() - start)
        except LeaseLost:
            _log.info("Dropped %s: it was canceled, deleted or given to another worker", self._title)
        except _LeftToOthers:
            _log.info("Left the rest of %s to other jobs", self._title)
        except Exception as error:
            if is_shortage(error):
                raise
            return self._record_failure(error)
        return False

    def _record_failure(self, error: Exception) -> bool:
        if not isinstance(error, _Stopping):
            problem = _problem(error)
            if problem.code != "unavailable" and not isinstance(error, ChildKilled | ForkServerDied):
                _log.info("Failed %s with %s: %r", self._title, problem.code, problem.detail)
                jobs.fail(self._store, self._lease, problem)
                return False
            if not self._runner.stopping.wait(_PAUSE_SECONDS):
                _log.warning("Lost %s to %s: %r", self._title, problem.code, problem.detail)
                jobs.lose(self._store, self._lease, self._settings.max_attempts, problem)
                return True
        jobs.hand_back(self._store, self._lease)
        _log.info("Handed back %s", self._title)
        return False

    def _run(self) -> None:
        try:
            with self._workspace() as workspace:
                (self._inspect if self._lease.analysis is None else self._analyse)(workspace)
        except StretchmapError as error:
            gpu_may_cause = error.code in _GPU_MAY_CAUSE or isinstance(error, Stalled)
            if self._device != "auto" or not gpu_may_cause or isinstance(error, ChildKilled):
                raise
            _log.warning("Running %s again on the CPU, after %s: %r", self._title, error.code, error.detail)
            with self._workspace() as workspace:
                self._analyse(workspace, gpu_failure=error.detail)

    @contextmanager
    def _workspace(self) -> Iterator[Workspace]:
        blobs = self._runner.cache or self._store.objects
        with (
            temporary_folder(self._store.scratch) as root,
            closing(Workspace(root, blobs, self._raise_if_stopped, self._settings.job_disk)) as workspace,
        ):
            yield workspace

    def _device_for(self, asked: Device | None) -> Device:
        """In a GPU's slot a job may still use the CPU, unless its request, or else the worker, insists on CUDA."""
        if self._runner.slot.gpu is None:
            return "cpu"
        return "cuda" if self._lease.queue == "cuda" or (asked or self._settings.device) == "cuda" else "auto"

    def _raise_if_stopped(self) -> None:
        if self._heartbeat.lost:
            raise LeaseLost
        if self._runner.stopping.is_set():
            raise _Stopping

    def _inspect(self, workspace: Workspace) -> None:
        tenant, kind, key, files = uploads.to_inspect(self._store, self._lease)
        self._title = f"{kind} {key}"
        logs.add(tenant=tenant, upload=key)
        job = (InspectModel if kind == "model" else InspectDataset)(
            folder=self._copy_upload(workspace, tenant, key, files),
            limits=job_limits(self._settings, self._settings.inspect_seconds),
            output=workspace.output,
            scratch=workspace.scratch,
        )
        outcome = self._runner.sandbox.run(job, lambda _: None, self._raise_if_stopped)
        if kind == "model":
            uploads.finish(self._store, self._lease, _expect(outcome, ModelInspected).info)
            return
        inspected = _expect(outcome, DatasetInspected)
        for name in inspected.kept:
            shards.add(self._store, self._lease, tenant, kept_key(key), name, workspace.take(name))
        uploads.finish(self._store, self._lease, inspected.info)

    def _analyse(self, workspace: Workspace, gpu_failure: str | None = None) -> None:
        inputs = analyses.inputs(self._store, self._lease)
        self._title = f"analysis {inputs.id}"
        logs.add(tenant=inputs.tenant, analysis=inputs.id)
        self._device = "cpu" if gpu_failure else self._device_for(inputs.request.device)
        job = Analyse(
            request=inputs.request,
            whole_request=inputs.whole_request,
            device=self._device,
            gpu=None if gpu_failure else self._runner.slot.gpu,
            gpu_failure=gpu_failure,
            shared=True,
            uploads={
                key: self._copy_upload(workspace, inputs.tenant, key, files) for key, files in inputs.uploads.items()
            },
            kept={key: workspace.copy_in(f"kept-{key}", inputs.tenant, {}) for key in inputs.kept},
            shards=workspace.copy_in("shards", inputs.tenant, {}),
            limits=job_limits(self._settings, self._settings.job_seconds, self._settings.stall_seconds),
            output=workspace.output,
            scratch=workspace.scratch,
        )
        copy_shards = partial(self._copy_shards, workspace, inputs.tenant)
        copy_shards(inputs.work_key, job.shards, inputs.shards)
        for key, digests in inputs.kept.items():
            copy_shards(kept_key(key), job.kept[key], digests)

        def on_update(update: Update) -> None:
            if isinstance(update, Progressed):
                total = min(max(update.total, 0), job.limits.points)
                left = update.seconds_left and min(max(update.seconds_left, 0), _MOST_SECONDS_LEFT)
                self._heartbeat.progress = Progress(
                    done=min(max(update.done, 0), total), total=total, seconds_left=left
                )
            elif isinstance(update, ShardFinished):
                spool = workspace.take(update.name)
                shards.add(self._store, self._lease, inputs.tenant, inputs.work_key, update.name, spool)
                spool.path.unlink()
            elif isinstance(update, ShardsWanted):
                assignment = self._assign(update)
                # A damaged shard has been forgotten, so the next assignment gives it out again.
                while not (assignment.shard or copy_shards(inputs.work_key, job.shards, assignment.stored)):
                    assignment = self._assign(update)
                workspace.reply(
                    job.shards / update.reply, Turn(compute=assignment.shard, elsewhere=[*assignment.stored])
                )

        outcome = _expect(self._runner.sandbox.run(job, on_update, self._raise_if_stopped, self._control), Analysed)
        artifacts = {name: workspace.take(name) for name in outcome.artifacts}
        total = self._heartbeat.progress.total if self._heartbeat.progress else 0
        analyses.finish(self._store, self._lease, inputs, outcome.result, artifacts, total)

    def _copy_upload(self, workspace: Workspace, tenant: str, key: str, files: Sequence[UploadedFile]) -> Path:
        try:
            return workspace.copy_in(key, tenant, {file.name: file.sha256 for file in files})
        except DamagedBlob as damage:
            error = uploads.note_damage(self._store, tenant, key, damage)
            _log.error(error.detail)
            raise error from damage

    def _copy_shards(
        self, workspace: Workspace, tenant: str, work_key: str, folder: Path, digests: Mapping[str, str]
    ) -> bool:
        """Copy the shards that `folder` lacks into it, and forget those that are damaged. Returns whether none was."""
        all_whole = True
        for name, sha256 in digests.items():
            try:
                if not (folder / name).exists():
                    workspace.copy_in(folder.name, tenant, {name: sha256})
            except DamagedBlob as damage:
                _log.error("The stored shard %s is %s, and will be computed again", sha256, damage.state)
                shards.forget(self._store, tenant, work_key, name, sha256)
                all_whole = False
        return all_whole

    def _assign(self, wanted: ShardsWanted) -> sharing.Assignment:
        """Answer the child's question for a shard. Past its time slice, the job leaves if another analysis waits."""
        self._control.has_shards = True
        now, runner = self._control.seconds(), self._runner
        # The slice starts at the first question, so that every attempt finishes a shard.
        overdue = self._slice_ends is not None and now >= self._slice_ends
        if self._slice_ends is None:
            loading = min(_SLICE_PER_LOAD * now, 30 * self._settings.slice_seconds)
            self._slice_ends = now + max(self._settings.slice_seconds, loading)
        assignment = sharing.assign(self._store, self._lease, wanted.names, runner.slot.queues if overdue else ())
        if assignment is None:
            raise _LeftToOthers
        for _ in range(assignment.invited):
            runner.wake(self._lease.queue)
        return assignment


def _problem(error: Exception) -> Problem:
    if isinstance(error, StretchmapError):
        return Problem.of(error)
    _log.error("A job failed in its worker", exc_info=error)
    if isinstance(error, OSError):
        detail = f"The worker's system failed ({error.strerror}). Check the space in its data folder, and submit again."
        return Problem.of(StretchmapError("unavailable", detail))
    return Problem.of(StretchmapError("internal_error", "This is a bug. The worker's log has the traceback."))


def _expect(outcome: Outcome, kind: type[Expected]) -> Expected:
    if isinstance(outcome, Failed):
        raise outcome.problem.as_error()
    if not isinstance(outcome, kind):
        raise StretchmapError("crashed", f"The job's process gave the wrong kind of answer ({outcome.kind}).")
    return outcome
