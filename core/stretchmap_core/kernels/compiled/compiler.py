"""Compiles a function that is written in `language`, once for each shape of its tensors, and calls it."""

import ctypes
import struct
import threading
from collections.abc import Callable, Hashable
from functools import cache, lru_cache, wraps
from typing import Any

import torch
from llvmlite import binding, ir
from torch import Tensor

from stretchmap_core.kernels.compiled.language import BYTE, DOUBLE, FLOAT, INDEX, TARGET, WORD, Array, Target, Value

_KINDS = {torch.float32: FLOAT, torch.float64: DOUBLE, torch.int32: WORD, torch.int64: INDEX, torch.bool: BYTE}
# Each tensor is passed as its address, and the sizes and strides of its first two axes.
_NUMBERS_PER_TENSOR = 5
_KEPT_FUNCTIONS = 512
# LLVM may be used by one thread at a time.
_LOCK = threading.Lock()


@cache
def can_compile() -> bool:
    """False where the system forbids a process to run code that it has written, as SELinux can."""
    try:
        binding.check_jit_execution()
    except OSError:
        return False
    return True


def compiled(function: Callable[..., None]) -> Callable[..., None]:
    """Make `function` callable with CPU tensors, where it expects `Array`s. Its keywords are constants.

    The first two axes of each tensor may have any size. The others are fixed in the code, so each new shape is compiled
    anew, in some tens of milliseconds. No index is checked: the caller gives tensors of the shapes that are documented.
    """

    @wraps(function)
    def call(*tensors: Tensor, **constants: Hashable) -> None:
        numbers: list[int] = []
        layouts = []
        for each in tensors:
            shape, strides = tuple(each.shape), each.stride()
            # An axis of size 1 is repeated, as in broadcasting.
            steps = strides[0] * (shape[0] > 1), strides[1] * (shape[1] > 1)
            numbers += (each.data_ptr(), *shape[:2], *steps)
            layouts.append((each.dtype, shape[2:], strides[2:]))
        with _LOCK:
            code = _machine_code(function, tuple(layouts), tuple(constants.items()))
        code(struct.pack(f"{len(numbers)}q", *numbers))

    return call


@lru_cache(_KEPT_FUNCTIONS)
def _machine_code(
    function: Callable[..., None], layouts: tuple[Any, ...], constants: tuple[tuple[str, Hashable], ...]
) -> Callable[[bytes], None]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features()
    machine = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), features.flatten(), opt=2, jit=True
    )
    registers, width = (32, 16) if features.get("avx512f") else (16, 8) if features.get("avx") else (16, 4)
    module = binding.parse_assembly(str(_written(function, layouts, dict(constants), registers, width)))
    # The loops are vectorised as they are written, and LLVM's own attempts would double the time to compile.
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    # ctypes releases the interpreter's lock during the call.
    code: Any = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(engine.get_function_address("run"))
    code.owner = engine
    return code  # type: ignore[no-any-return]


def _written(
    function: Callable[..., None], layouts: tuple[Any, ...], constants: dict[str, Hashable], registers: int, width: int
) -> ir.Module:
    module, pointer = ir.Module(), ir.PointerType()
    run = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer]), "run")
    entry, body = ir.IRBuilder(run.append_basic_block()), ir.IRBuilder(run.append_basic_block())
    entry.branch(body.block)
    given, arrays = Array(run.args[0], INDEX, (), (_NUMBERS_PER_TENSOR, 1)), []
    token = TARGET.set(Target(body, registers, width))
    try:
        for position, (dtype, shape, strides) in enumerate(layouts):
            address, *rest = (given[position, each] for each in range(_NUMBERS_PER_TENSOR))
            start = Value(body.inttoptr(address.raw, pointer))
            arrays.append(Array(start.raw, _KINDS[dtype], (*rest[:2], *shape), (*rest[2:], *strides)))
        function(*arrays, **constants)
    finally:
        TARGET.reset(token)
    body.ret_void()
    return module
