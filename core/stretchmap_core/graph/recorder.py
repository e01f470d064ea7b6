"""Records the aten operators that a model runs, in one floating-point precision.

`make_fx` would do the recording, but it cannot tell a recurrent layer from its unrolled steps, loses names, and bakes
in float32 casts and the branch taken. Here each of those is dealt with as the operator passes.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from stretchmap_core.graph import marks
from stretchmap_core.graph.model_limits import check_nodes
from stretchmap_core.graph.program import in_precision
from stretchmap_core.graph.rewrites import REWRITES
from stretchmap_core.spec.errors import StretchmapError

aten = torch.ops.aten

# The shapes of these operators' results follow the values of their masks.
_MASKED = {aten.nonzero.default, aten.masked_select.default, aten.index.Tensor, aten.index_put.default}
_MASKED |= {aten.index_put_.default, aten._index_put_impl_.default, aten.masked_scatter.default}
_VIEWS = {aten.view.default, aten._unsafe_view.default}
_MARKS = {marks.NAME, marks.SCOPE, marks.GUARD}
# Names, guards and constants do not count as operators, but a loop of nothing else must end too.
_STEPS_PER_OPERATOR = 8


@dataclass(eq=False, slots=True)
class Step:
    """An operator and its result, with earlier steps in place of tensors; or, without `target`, an input or constant.

    An fx node takes longer to make than a small operator to run, and most steps never become one.
    """

    value: Any
    target: Any = None
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def arguments(self, instead: Callable[["Step"], Any]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = map_arguments(
            (self.args, self.kwargs), lambda each: instead(each) if type(each) is Step else each
        )
        return args, kwargs


class Recorder(TorchDispatchMode):
    """While it is active, lists every operator that runs in `steps`, with all floats in `dtype`.

    Composite operators are split into basic ones, and a value that Python reads becomes a guard.
    """

    def __init__(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        """The inputs come first."""
        self.failure: Exception | None = None
        """The last exception from an operator. TorchScript's interpreter turns each into a blank RuntimeError."""
        self._dtype, self._operators = dtype, 0
        # By id. Each entry holds its tensor, so that the id is not used again.
        self._origins: dict[int, tuple[Tensor, Step]] = {}
        self._casts: dict[int, tuple[Tensor, Tensor]] = {}
        # By the memory that they lie in.
        self._constants: defaultdict[int, list[Step]] = defaultdict(list)
        self._written: set[int] = set()
        for value in inputs:
            self._add(Step(value), value)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its compiler, which takes over a second, only to switch it off. Nothing is compiled
        # in a job, and `analyze` switches it off itself.
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        try:
            return self._dispatch(func, args, kwargs)
        except Exception as error:
            self.failure = error
            raise

    @property
    def casts(self) -> list[tuple[Tensor, Tensor]]:
        """Each of the model's own tensors that is in another precision, with the copy that stood in for it."""
        return list(self._casts.values())

    def finish_writes(self) -> bool:
        """After the run, copy what was written into a cast back to the model. True if any constant was written."""
        with torch.no_grad():
            for original, cast in self._casts.values():
                if _memory(cast) in self._written:
                    original.copy_(cast)
        return bool(self._written)

    def _dispatch(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
        if _is_quantized(func):
            raise StretchmapError(
                "not_differentiable",
                f"The model computes with quantized tensors ({func.name()}), which have no derivative. "
                "Upload the floating-point model that it was made from.",
            )
        if func is aten.empty.memory_format:
            # TorchScript's torch.tensor fills this unseen, in the type asked for. It becomes a constant when used.
            return func(*args, **{**(kwargs or {}), "device": "cpu"})
        args, kwargs = map_arguments((args, kwargs or {}), self._in_working_precision)
        if func in REWRITES:
            with self:
                if (result := REWRITES[func](*args, **kwargs)) is not NotImplemented:
                    return result
        if _is_composite(func):
            with self:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if func is aten._local_scalar_dense.default:
            return self._pin(args[0]).item()
        if func is marks.READ:
            return self._pin(args[0])
        if func in _VIEWS and not _can_view(*args):
            # The model counts on the strides of torch's kernels, and a rewrite may give others.
            args = [self._record(aten.clone.default, args[:1], {"memory_format": torch.contiguous_format}), args[1]]
        elif func in _MASKED:
            args = tree_map_only(Tensor, lambda each: self._pin(each) if each.dtype == torch.bool else each, args)
        elif torch.Tag.dynamic_output_shape in func.tags:
            args = [self._pin(args[0]), *args[1:]]
        return self._record(func, args, kwargs)

    def _record(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._operators += func not in _MARKS
        count = max(self._operators, len(self.steps) // _STEPS_PER_OPERATOR)
        check_nodes(count, "nodes once its loops are unrolled and its layers are split into torch's operators")
        origins = map_arguments((args, kwargs), self._origin)
        if func._schema.is_mutable:
            self._save_constants((args, kwargs))
        result = func(*args, **kwargs)
        if torch.Tag.pointwise in func.tags and _promotes_integers(args, result):
            # Such an operator would give torch's default dtype when the graph is run, whatever ours is.
            with self:
                return func(*(each.to(self._dtype) if isinstance(each, Tensor) else each for each in args), **kwargs)
        step = self._add(Step(result, func, *origins), result)
        if isinstance(result, list | tuple):
            for index, each in enumerate(result):
                if isinstance(each, Tensor):
                    self._add(Step(each, operator.getitem, (step, index)), each)
        return result

    def _save_constants(self, arguments: Any) -> None:
        """Before a write: the graph must keep what a buffer held when the run began."""
        for value in tree_leaves(arguments):
            if isinstance(value, Tensor):
                for step in self._constants.pop(_memory(value), ()):
                    step.value = step.value.clone()
                    self._written.add(_memory(value))

    def _pin(self, value: Tensor) -> Tensor:
        """A constant copy of `value`, with a guard that says for which inputs the copy is right."""
        expected = value.clone()
        self._record(marks.GUARD, (value, expected), {})
        return expected

    def _add(self, step: Step, result: Any) -> Step:
        self.steps.append(step)
        if isinstance(result, Tensor):
            self._origins[id(result)] = (result, step)
        return step

    def _origin(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._origins:
            self._constants[_memory(value)].append(self._add(Step(value.detach()), value))
        return self._origins[id(value)][1]

    def _in_working_precision(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return in_precision(value, self._dtype)
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor):
            return value
        if (dtype := in_precision(value.dtype, self._dtype)) == value.dtype:
            return value
        if id(value) in self._origins:
            return self._record(aten._to_copy.default, (value,), {"dtype": dtype})
        if id(value) not in self._casts:
            self._casts[id(value)] = (value, value.detach().to(dtype))
        return self._casts[id(value)][1]


def map_arguments(value: Any, function: Callable[[Any], Any]) -> Any:
    """With `function` applied to all that lies in an operator's arguments."""
    if isinstance(value, list | tuple):
        return [map_arguments(each, function) for each in value]
    if isinstance(value, dict):
        return {key: map_arguments(each, function) for key, each in value.items()}
    return function(value)


@cache
def _is_quantized(func: Any) -> bool:
    return "quantized" in func.namespace or func.__name__.startswith("quantize")


@cache
def _is_composite(func: Any) -> bool:
    # The operator's own method also counts decompositions written in Python, on which `_op_dk` crashes.
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), DispatchKey.CompositeImplicitAutograd)


def _can_view(value: Tensor, shape: Sequence[int]) -> bool:
    try:
        value.view(shape)
    except RuntimeError:
        return False
    return True


def _memory(value: Tensor) -> int:
    return value.untyped_storage().data_ptr() if value.layout == torch.strided else id(value)


def _promotes_integers(args: Sequence[Any], result: Any) -> bool:
    tensors = [each for each in args if isinstance(each, Tensor)]
    from_integers = bool(tensors) and not any(each.is_floating_point() or each.is_complex() for each in tensors)
    return from_integers and isinstance(result, Tensor) and result.is_floating_point()
