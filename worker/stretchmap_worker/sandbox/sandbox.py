"""The supervisor's handle on the fork server: starts it clean, replaces it when it dies, and asks it for children."""

import logging
import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from stretchmap.schemas.health import Confinement
from stretchmap.settings import Settings
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_worker.sandbox import landlock, seccomp
from stretchmap_worker.sandbox.confinement import Plan
from stretchmap_worker.sandbox.control import JobControl
from stretchmap_worker.sandbox.protocol import Job, Outcome, Update
from stretchmap_worker.sandbox.running_child import Child, ForkServerDied

_log = logging.getLogger(__name__)
_WARM_UP_SECONDS = 600
# After a failed start, trying again costs seconds of CPU and will probably fail too.
_RETRY_SECONDS = 30

_KEPT = frozenset(
    {"PATH", "HOME", "USER", "LOGNAME", "TZ", "LANG", "LANGUAGE"}
    | {"PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYTHONDONTWRITEBYTECODE"}
    | {"PYTHONPYCACHEPREFIX", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "DYLD_FALLBACK_LIBRARY_PATH"}
    | {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_HOME", "CUDA_PATH", "CUDA_MODULE_LOADING"}
    | {"CUDA_MPS_PIPE_DIRECTORY", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}
)
_FIXED = {
    # onnxruntime reports home by default.
    "ORT_DISABLE_TELEMETRY": "1",
    # A thread pool does not survive a fork. A child raises its own thread count afterwards.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Apple's Accelerate, which does torch's and NumPy's products on a Mac, reads only this one.
    "VECLIB_MAXIMUM_THREADS": "1",
    # Asking whether there is a GPU would otherwise start the driver, which no forked child could then use.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # torch sends some products to Triton, which runs a C compiler. A child can start no program.
    "TORCH_DISABLE_NATIVE_JIT": "1",
    # Kernels that are compiled inside the process are not kept: a child may not write where a later one reads.
    "USE_PYTORCH_KERNEL_CACHE": "0",
    "CUDA_CACHE_DISABLE": "1",
    # OpenMP's threads otherwise spin for milliseconds at each operator's end, for a partner that may have no core.
    # The count is for Linux's libgomp, where it takes precedence: idle cores lose nothing by so short a spin.
    "OMP_WAIT_POLICY": "PASSIVE",
    "GOMP_SPINCOUNT": "1000",
    # Loading pyarrow starts a thread for jemalloc, used or not, and a fork server must have none.
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    # mimalloc, Arrow's default, reserves 1 GiB at its first allocation, all of which counts against RLIMIT_DATA.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    # macOS otherwise aborts a forked child that uses Objective-C.
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
    "MPLBACKEND": "agg",
    # Uploaded names are UTF-8 on disk whatever the locale, and a crash says where it happened.
    "PYTHONUTF8": "1",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
}


def clean_environment(inherited: Mapping[str, str], cache_dir: Path) -> dict[str, str]:
    """Only what Python, CUDA and the locale need: an uploaded program can read its environment."""
    kept = {name: value for name, value in inherited.items() if name in _KEPT or name.startswith("LC_")}
    # Without a lasting folder, matplotlib lists the machine's fonts on every start.
    return kept | _FIXED | {"MPLCONFIGDIR": str(cache_dir / "matplotlib")}


class _ForkServer:
    """One fork server process, from its start to its end. `warm` is set once it can fork."""

    def __init__(self, program: str, plan: Plan, environment: Mapping[str, str], warms_up: bool) -> None:
        self.started = time.monotonic()
        self.warm = False
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the process
        # It is killed if it is still warming up at the end, and could then not remove its own files.
        self._folder = tempfile.TemporaryDirectory(prefix="stretchmap-", ignore_cleanup_errors=True)
        self.control, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), program, plan.model_dump_json(), *([] if warms_up else ["cold"])]
            self.process = subprocess.Popen(
                # -P: a torch.py in the working directory is not imported.
                [sys.executable, "-P", "-m", "stretchmap_worker.sandbox.forkserver", *arguments],
                env={**environment, "TMPDIR": self._folder.name},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                # Ctrl-C is for the supervisor, which hands its jobs back before it ends this process.
                start_new_session=True,
            )

    def poll(self, timeout: float = 0) -> bool:
        """Note whether it has warmed up, waiting that long at most. Returns whether it is alive."""
        if not self.warm:
            watch = select.poll()
            watch.register(self.control, select.POLLIN)
            if watch.poll(timeout * 1000):
                self.warm = self.control.recv(1) == b"R"
                if not self.warm:
                    self._end(patience=2)
            elif time.monotonic() - self.started > _WARM_UP_SECONDS:
                self._end(patience=0)
        return self.process.poll() is None

    def last_output(self) -> str:
        size = os.fstat(self._output.fileno()).st_size
        return os.pread(self._output.fileno(), 4000, max(0, size - 4000)).decode(errors="replace").strip()

    def close(self) -> None:
        self.control.close()
        # One that is warming up has no children, and is not listening yet.
        self._end(patience=5 if self.warm else 0)
        self._output.close()
        self._folder.cleanup()

    def _end(self, patience: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        self.process.kill()
        self.process.wait()


class Sandbox:
    """Runs jobs in children. `program` is the module with their `warm_up` and `run`; it is never imported here.

    `reachable` says whether uploads may come from beyond this machine. Without `warms_up`, it is ready sooner and each
    job is slower.
    """

    def __init__(
        self,
        settings: Settings,
        program: str = "stretchmap_worker.child.jobs",
        *,
        reachable: bool = True,
        warms_up: bool = True,
    ) -> None:
        wanted = settings.confinement == "auto"
        plan = Plan(
            landlock_abi=landlock.version() if wanted else 0,
            seccomp=wanted and seccomp.is_available(),
            data_dir=settings.data_dir,
        )
        enforced = bool(plan.landlock_abi and plan.seccomp)
        # Keys mean several users, and further host names mean a proxy.
        shared = reachable or settings.api_keys is not None or bool(settings.allowed_hosts)
        self._allows_programs = enforced or settings.allow_unconfined or not shared
        self.confinement = Confinement(
            enforced=enforced,
            landlock_abi=plan.landlock_abi or None,
            seccomp=plan.seccomp,
            model_formats=["onnx", "torchscript", "pt2"] if self._allows_programs else ["onnx"],
        ).model_dump(mode="json")
        if shared and not enforced:
            _log.warning(
                "Jobs are not confined, because %s. TorchScript and .pt2 files %s.",
                "this system lacks Landlock or seccomp" if wanted else "STRETCHMAP_CONFINEMENT is off",
                "run with this user's rights" if self._allows_programs else "are refused",
            )
        self._start = partial(_ForkServer, program, plan, clean_environment(os.environ, settings.cache_dir), warms_up)
        self._lock = threading.Lock()
        self._server = self._start()

    def check(self) -> None:
        """Raise unless a child can start at once."""
        if not self._warm(timeout=0):
            raise StretchmapError("unavailable", "The worker is warming up. Jobs are accepted, and will start shortly.")

    def revive(self) -> None:
        """Replace a dead fork server now, so that the next job does not wait for one."""
        with suppress(StretchmapError):
            self._warm(timeout=0)

    def run(
        self,
        job: Job,
        on_update: Callable[[Update], None],
        checkpoint: Callable[[], None],
        control: JobControl | None = None,
    ) -> Outcome:
        """Run a job to its end. `checkpoint` is called several times a second; if it raises, the child is killed.

        The child is stopped for as long as `control` is paused.
        """
        while not self._warm(timeout=0.02):
            checkpoint()
            # Waiting outside the lock gives other threads their turn.
            time.sleep(0.005)
        job = job.model_copy(update={"limits": job.limits.model_copy(update={"programs": self._allows_programs})})
        with closing(self._fork()) as child:
            return child.supervise(job, on_update, checkpoint, control or JobControl())

    def close(self) -> None:
        with self._lock:
            self._server.close()

    def _warm(self, timeout: float) -> bool:
        """Whether the fork server is ready. A dead one is replaced, and one that died while warming up is an error."""
        with self._lock:
            server = self._server
            if server.poll(timeout):
                return server.warm
            output, code = server.last_output(), server.process.returncode
            if server.warm or time.monotonic() - server.started > _RETRY_SECONDS:
                _log.warning("The fork server ended with code %s; starting another. %s", code, output)
                self._server = self._start()
                server.close()
            if server.warm:
                return False
            cause = output.rpartition("\n")[2] or f"exit code {code}"
            raise StretchmapError("unavailable", f"The worker's engine cannot start ({cause}). Check its installation.")

    def _fork(self) -> Child:
        with ExitStack() as theirs, ExitStack() as ours:
            pairs = [socket.socketpair() for _ in range(3)]
            channel, output, life = (ours.enter_context(near) for near, _ in pairs)
            descriptors = [theirs.enter_context(far).fileno() for _, far in pairs]
            with self._lock:
                try:
                    socket.send_fds(self._server.control, [b"F"], descriptors)
                except OSError as error:
                    raise ForkServerDied from error
                server = self._server.process.pid
            ours.pop_all()
            # The far ends stay open until the child exists: macOS may drop a socket that is only in flight.
            return Child(channel, output, life, server)
