"""The fork server: imports torch and warms up once, then forks a child for each job.

It is run as `python -m stretchmap_worker.sandbox.forkserver FD PROGRAM PLAN [cold]`. It never starts a thread or
touches CUDA, since neither survives a fork. PLAN says, in JSON, how children confine themselves. With `cold`
it only imports the program, since a single analysis would never earn the warm-up back.
For each job the supervisor passes three descriptors over the control socket FD:

- `channel`: the job goes down as one line of JSON, and the child's messages come back, one a line;
- `output`: becomes the child's standard output and error;
- `life`: the server writes the child's pid and later its exit code, each on a line. When the supervisor's end closes,
  the server kills the child. Only a parent can do that with no risk that the pid has been reused.

When the control socket closes, the supervisor is gone: the server kills its children and exits.
"""

import gc
import importlib
import os
import selectors
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil
from pydantic import TypeAdapter

from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.problem import Problem
from stretchmap_worker.sandbox.confinement import Confiner, Plan, die_with_parent
from stretchmap_worker.sandbox.progress_watch import watch_progress
from stretchmap_worker.sandbox.protocol import Failed, Job, Outcome, Update

Run = Callable[[Job, Callable[[Update], None]], Outcome]
_JOBS: TypeAdapter[Job] = TypeAdapter(Job)

_NICENESS = 10


class _Server:
    def __init__(self, control: socket.socket, run: Run, confiner: Confiner) -> None:
        self._control, self._run, self._confiner = control, run, confiner
        self._children: dict[int, socket.socket] = {}
        # Python writes to one end when a child exits, which ends the wait in `serve`.
        self._signal_reader, self._signal_writer = socket.socketpair()
        self._selector = selectors.PollSelector()

    def serve(self) -> None:
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector.register(self._control, selectors.EVENT_READ)
        self._selector.register(self._signal_reader, selectors.EVENT_READ)
        try:
            self._control.sendall(b"R")
            while True:
                for key, _ in self._selector.select():
                    if key.fileobj is self._signal_reader:
                        self._signal_reader.recv(4096)
                    elif key.fileobj is not self._control:
                        self._selector.unregister(key.fileobj)
                        _kill(key.data)
                    elif descriptors := socket.recv_fds(self._control, 1, 3)[1]:
                        self._fork(*descriptors)
                    else:
                        return
                self._reap()
        finally:
            for pid in self._children:
                _kill(pid)
                os.waitpid(pid, 0)

    def _fork(self, channel: int, output: int, life: int) -> None:
        server = os.getpid()
        pid = os.fork()
        if pid == 0:
            self._become_child(server, channel, output, life)
        os.close(channel)
        os.close(output)
        self._children[pid] = socket.socket(fileno=life)
        self._selector.register(self._children[pid], selectors.EVENT_READ, pid)
        _send_number(self._children[pid], pid)

    def _reap(self) -> None:
        for pid in list(self._children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                # Whatever the child started goes with it.
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
                with self._children.pop(pid) as life:
                    with suppress(KeyError):
                        self._selector.unregister(life)
                    _send_number(life, os.waitstatus_to_exitcode(status))

    def _become_child(self, server: int, channel: int, output: int, life: int) -> NoReturn:
        code = 1
        try:
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.setsid()
            _lower_priority()
            die_with_parent(server)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            # With these, a child could ask for more children or speak for its siblings.
            for inherited in (self._control, self._signal_reader, self._signal_writer, *self._children.values()):
                inherited.close()
            os.close(output)
            os.close(life)
            _run_job(socket.socket(fileno=channel), self._run, self._confiner)
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            # Never back into the server's loop, nor through exit handlers that belong to the server.
            os._exit(code)


def _lower_priority() -> None:
    """Let the API and the heartbeats run first, so that a busy machine still answers at once."""
    os.nice(_NICENESS)
    # Linux may share the cores between sessions first, and only then between the processes of each.
    with suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(_NICENESS))


def _run_job(channel: socket.socket, run: Run, confiner: Confiner) -> None:
    with channel.makefile("rb") as lines:
        job = _JOBS.validate_json(lines.readline())
    sending = threading.Lock()

    def send(message: Update | Outcome) -> None:
        with sending:
            channel.sendall(message.model_dump_json().encode() + b"\n")

    # CUDA has not started yet, so it will know of no other card. Autograd looks for one even in a job on the CPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = getattr(job, "gpu", None) or ""
    try:
        confiner.confine(job)
    except OSError as error:
        detail = (
            f"The job's process could not confine itself ({error}), so the job was not run. The operator can allow "
            "that call in the container's profile, or set STRETCHMAP_CONFINEMENT=off."
        )
        send(Failed(problem=Problem.of(StretchmapError("unavailable", detail))))
    else:
        if job.limits.stall_seconds:
            watch_progress(job.limits.stall_seconds, send)
        send(run(job, send))


def _kill(pid: int) -> None:
    # By pid as well, since it may have no group of its own yet.
    os.kill(pid, signal.SIGKILL)
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def _send_number(life: socket.socket, number: int) -> None:
    with suppress(OSError):
        life.sendall(b"%d\n" % number)


def _refuse_second_thread() -> None:
    """A child has only the thread that forked, and would wait for ever for a lock or a pool that another one holds."""
    # macOS runs threads of its own in every process, and mends their state after a fork.
    count = psutil.Process().num_threads() if sys.platform == "linux" else threading.active_count()
    if count > 1:
        names = sorted(path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm"))
        raise RuntimeError(f"the fork server has {count} threads, and may have only one: {', '.join(names)}")


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    # Nearly all that the imports make is there to stay, and looking for garbage among it takes a fifth of the start.
    gc.disable()
    program: Any = importlib.import_module(sys.argv[2])
    if sys.argv[4:] != ["cold"]:
        program.warm_up()
        gc.collect()
    _refuse_second_thread()
    confiner = Confiner(Plan.model_validate_json(sys.argv[3]))
    # A child's collector would otherwise walk, and so copy, every object that torch made on import.
    gc.freeze()
    gc.enable()
    _Server(control, program.run, confiner).serve()
    # Tearing torch down takes most of a second.
    os._exit(0)


if __name__ == "__main__":
    main()
