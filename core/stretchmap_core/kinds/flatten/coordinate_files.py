"""Writes a change of coordinates as ONNX models, in operators that mean the same in every opset from 7 on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partialmethod

import torch
from onnx import GraphProto, ModelProto, helper, numpy_helper
from torch import Tensor

from stretchmap_core.models.onnx.values import ELEMENT_TYPES
from stretchmap_core.spec.version import VERSION

OPSET, _IR_VERSION = 17, 8


@dataclass(frozen=True)
class Port:
    """An input or output. `shape` is that of one sample."""

    name: str
    shape: Sequence[int]


@dataclass(frozen=True)
class _Value:
    """A tensor of a graph that is being written. Arithmetic on it adds nodes."""

    graph: GraphProto
    name: str
    dtype: torch.dtype

    def through(self, operator: str, *others: "_Value | Tensor") -> "_Value":
        names = [each.name if isinstance(each, _Value) else self._constant(each) for each in others]
        result = f"{self.graph.name}/{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(operator, [self.name, *names], [result]))
        return _Value(self.graph, result, self.dtype)

    def _constant(self, values: Tensor) -> str:
        name = f"{self.graph.name}/constant{len(self.graph.initializer)}"
        array = (values.to(self.dtype) if values.is_floating_point() else values).numpy()
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    __add__, __sub__ = partialmethod(through, "Add"), partialmethod(through, "Sub")
    __mul__, __truediv__ = partialmethod(through, "Mul"), partialmethod(through, "Div")
    __matmul__, sqrt = partialmethod(through, "MatMul"), partialmethod(through, "Sqrt")
    tanh, exp = partialmethod(through, "Tanh"), partialmethod(through, "Exp")


def model_of(formula: Callable[[_Value], _Value], given: Port, found: Port, dtype: torch.dtype) -> ModelProto:
    """A model with a free batch axis that applies `formula`, which is written for [batch, d] tensors."""
    graph = GraphProto(name=f"{given.name}:{found.name}")
    rows = _Value(graph, given.name, dtype).through("Reshape", torch.tensor([-1, torch.Size(given.shape).numel()]))
    formula(rows).through("Reshape", torch.tensor([-1, *found.shape]))
    graph.node[-1].output[0] = found.name
    for ports, port in ((graph.input, given), (graph.output, found)):
        ports.append(helper.make_tensor_value_info(port.name, ELEMENT_TYPES[dtype], ["batch", *port.shape]))
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="stretchmap", producer_version=VERSION
    )
