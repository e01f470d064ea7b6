"""Tells whose fault an exception from torch is: the machine's, the GPU's, torch's or the model's.

Whatever is none of these is a fault in Stretchmap, and must reach the caller unchanged.
"""

import re
import traceback

import torch

from stretchmap_core.graph.program import run_operator

# Only torch's own GPU allocator has a class for this. The others raise plain exceptions, told apart by their text.
_NO_MEMORY = re.compile(
    "can't allocate memory|bad_alloc|Failed to allocate memory|not enough memory|CUDA (driver )?error: out of memory"
    # cuBLAS, cuSOLVER, cuSPARSE, cuFFT and cuDNN 8; then cuDNN 9 and cuRAND.
    "|_ALLOC_FAILED|_ALLOCATION_FAILED"
    # What these libraries say when they have no room for a handle or a workspace.
    "|CUSOLVER_STATUS_INTERNAL_ERROR|CUBLAS_STATUS_NOT_INITIALIZED|CUDNN_STATUS_NOT_INITIALIZED"
    "|unable to find an engine to execute"
)
_GPU_FAILED = re.compile(
    r"CUDA (driver |unknown |NVRTC )?error|CUDA driver initialization|\bCU(BLAS|DNN|SOLVER|SPARSE|RAND)_STATUS_"
    r"|cuFFT error|\bnvrtc:|NVIDIA driver|No CUDA GPUs|from cudaGetDeviceCount|HIP error"
)
_TORCH_CANNOT = re.compile(
    "not (yet )?(implemented|supported)|does not support|do not (yet )?support|is not differentiable|^vmap: |^NYI: "
    "|[Bb]atching rule",
)
_BAD_INDEX = re.compile("out of (range|bounds)")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_NO_MEMORY.search(str(error)))


def is_gpu_failure(error: BaseException) -> bool:
    """Whether the GPU, its driver or one of CUDA's libraries failed."""
    return isinstance(error, torch.AcceleratorError) or bool(_GPU_FAILED.search(str(error)))


def is_beyond_torch(error: BaseException) -> bool:
    """Whether torch lacks something that the model needs: a derivative, a batching rule or a kernel for a type."""
    lacking = isinstance(error, NotImplementedError) or bool(_TORCH_CANNOT.search(str(error)))
    # The derivative of `eig` solves with the eigenvectors, and a defective matrix has too few.
    lacking |= "torch.linalg.solve" in str(error) and "singular" in str(error)
    return lacking and not is_out_of_memory(error) and not is_gpu_failure(error)


def is_refused_value(error: BaseException) -> bool:
    """Whether one of the model's own operators refused its values, such as a singular matrix or a bad index."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [frame for frame in frames if frame.f_globals.get("__name__", "").startswith("stretchmap")]
    in_the_model = bool(ours) and ours[-1].f_code is run_operator.__code__
    is_singular = isinstance(error, torch.linalg.LinAlgError)  # type: ignore[attr-defined]
    return in_the_model and (is_singular or bool(_BAD_INDEX.search(str(error))))


def cause_of(error: Exception) -> str:
    """The line that says what went wrong, for a message that blames the model.

    A lack of memory and a failure of the GPU are raised again instead, since the model is not to blame for them.
    """
    if is_out_of_memory(error) or is_gpu_failure(error):
        raise error
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    # TorchScript puts two tracebacks before its message; other errors put theirs first.
    in_script = "TorchScript" in lines[0] and len(lines) > 1
    message = next((line for line in reversed(lines) if "Error: " in line), lines[-1]) if in_script else lines[0]
    return message.removeprefix("RuntimeError: ").rstrip(".")[:400]


# What torch's operators and a scripted `raise` give. Any other exception while a model runs comes from our own code.
MODEL_ERRORS = (RuntimeError, IndexError, ValueError, ArithmeticError, torch.jit.Error)
