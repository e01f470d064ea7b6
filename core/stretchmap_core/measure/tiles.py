"""Runs a kernel over a batch of points, one tile at a time on each core."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from types import TracebackType
from typing import Self, TypeVar

import torch
from torch import Tensor

from stretchmap_core.kernels.kernel import Kernel, Spectra

_Result = TypeVar("_Result")


class Tiles:
    """Whole tiles on separate threads scale better than torch's own threads inside each small operator.

    Those leave batched decompositions on one core, and pass each tile between the cores' caches.
    """

    def __init__(self) -> None:
        self.threads = torch.get_num_threads()
        self._pool = ThreadPoolExecutor(self.threads, initializer=_use_one_core)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self.threads)

    def solve(self, kernel: Kernel, arguments: list[Tensor], indices: Tensor) -> Iterator[tuple[slice, Spectra]]:
        """The tiles in order, each with its rows. Few are held at once."""
        count = len(indices)
        in_parallel = self.threads > 1 and count > kernel.tile and kernel.thread_safe and arguments[0].is_cpu
        # The caller works between tiles. Operators of its own on several threads would spin against the pool's.
        torch.set_num_threads(1 if in_parallel else self.threads)
        # Equal tiles, as many as the threads can share evenly.
        shares = self.threads if in_parallel else 1
        size = -(-count // (-(-count // (kernel.tile * shares)) * shares))
        pending: deque[tuple[slice, Future[Spectra]]] = deque()
        for start in range(0, count, size):
            rows = slice(start, start + size)
            work = ([each[rows] for each in arguments], indices[rows])
            if not in_parallel:
                yield rows, kernel(*work)
                continue
            pending.append((rows, self._pool.submit(kernel, *work)))
            if len(pending) > 2 * self.threads:
                rows, future = pending.popleft()
                yield rows, future.result()
        while pending:
            rows, future = pending.popleft()
            yield rows, future.result()


def side_by_side(tasks: Sequence[Callable[[], _Result]]) -> list[_Result]:
    """Run tasks that use several cores badly, each on a core of its own. The results are in their order."""
    if (threads := torch.get_num_threads()) == 1 or len(tasks) < 2:
        return [task() for task in tasks]
    try:
        with ThreadPoolExecutor(threads, initializer=_use_one_core) as pool:
            # A task sees the caller's context, as it would in the caller's thread.
            return [each.result() for each in [pool.submit(copy_context().run, task) for task in tasks]]
    finally:
        torch.set_num_threads(threads)


def _use_one_core() -> None:
    # A thread takes the global count when it first asks for it, and would then undo ours.
    torch.get_num_threads()
    torch.set_num_threads(1)
