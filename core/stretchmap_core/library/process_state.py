"""Sets the caller's process up for an analysis, and puts everything back afterwards."""

import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from stretchmap_core.kernels.devices import full_precision

# Most of these settings belong to the whole process, so two analyses must not overlap.
_LOCK = threading.RLock()
_COMPILER_CACHE = "TORCHINDUCTOR_CACHE_DIR"


@contextmanager
def restoring() -> Iterator[None]:
    """Inside, torch and NumPy behave as in a new process. Afterwards they are as before, even after an error."""
    with _LOCK, ExitStack() as stack:

        def keep(read: Callable[[], Any], write: Callable[[Any], object], *inside: Any) -> None:
            """Restore this setting at the end. Until then it has the value `inside`, if one is given."""
            stack.callback(write, read())
            for value in inside:
                write(value)

        # torch warns of slow batching rules and deprecations, which the caller cannot act on.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(np.errstate(all="ignore"))
        leave_modes(stack)
        stack.enter_context(full_precision())
        # A model runs on the CPU, where its dropout or its own sampling draws from these. So does a DataLoader.
        keep(torch.get_rng_state, torch.set_rng_state)
        keep(np.random.get_state, np.random.set_state)
        keep(random.getstate, random.setstate)
        keep(torch.get_num_threads, torch.set_num_threads)
        keep(torch.get_default_dtype, torch.set_default_dtype, torch.float32)
        # The fast path of attention hides a layer's operators, and gives other values at padded positions.
        keep(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled, False)
        # A point without a finite Jacobian is counted, and must not raise.
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        # torch has no deterministic form of some derivatives, and would raise.
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        set_deterministic = partial(torch._C._set_deterministic_algorithms, warn_only=warn_only)
        keep(torch.are_deterministic_algorithms_enabled, set_deterministic, False)
        # torch may import its compiler on the way, which notes its default folder there.
        if _COMPILER_CACHE not in os.environ:
            stack.callback(os.environ.pop, _COMPILER_CACHE, None)
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def leave_modes(stack: ExitStack) -> None:
    """Step out of the `with` blocks that the calling thread is in."""
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    stack.enter_context(torch._C._DisableAutocast())
    stack.enter_context(_disable_current_modes())
    # `torch.set_default_device` and `with torch.device(...)` are such modes.
    for _ in range(torch._C._len_torch_function_stack()):
        stack.enter_context(torch.overrides._pop_mode_temporarily())
