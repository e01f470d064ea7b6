"""Runs parts of a model in onnxruntime, or in onnx's own evaluator, so that our lowering can be checked."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as bindings
from torch import Tensor

from stretchmap_core.models.model import ReferenceUnavailableError
from stretchmap_core.models.onnx import repairs, tensors
from stretchmap_core.models.onnx.files import Extent, inline
from stretchmap_core.models.onnx.graph import Declared, Graph, Node
from stretchmap_core.models.onnx.protos import opsets_of
from stretchmap_core.models.onnx.values import DTYPES, ELEMENT_TYPES

Arrays = Mapping[str, NDArray[Any]]
ONNXRUNTIME = "onnxruntime"
EVALUATOR = "onnx's reference evaluator"
# onnxruntime refuses an IR version newer than it knows, even where the file uses nothing that came with it.
_IR_VERSION = 10
# onnxruntime's own errors share no base class but Exception, and its Python layer adds the two plain ones.
ERRORS: tuple[type[Exception], ...] = (
    *(each for each in vars(bindings).values() if isinstance(each, type) and issubclass(each, Exception)),
    RuntimeError,
    ValueError,
)


class Part:
    """What a model needs to compute some of its tensors."""

    def __init__(self, model: ModelProto, graph: Graph, external: Mapping[str, Extent], names: Sequence[str]) -> None:
        self._names, self._whole = list(dict.fromkeys(names)), (model, graph, external)
        self._taking: dict[tuple[str, ...], Part] = {}
        nodes, needed = graph.upstream(self._names)
        self._types = {name: graph.declared[name].element_type for name in graph.inputs if name in needed}
        self._weights: dict[str, NDArray[Any]] = {}
        ports = {each.name: each for each in model.graph.input}
        inputs = [
            ports.get(name) or helper.make_tensor_value_info(name, kind, None) for name, kind in self._types.items()
        ]
        self._model = submodel(model, nodes, inputs, names)
        part = self._model.graph
        part.sparse_initializer.extend(each for each in model.graph.sparse_initializer if each.values.name in needed)
        for each in model.graph.initializer:
            if each.name not in needed:
                continue
            value = graph.constants[each.name]
            if each.name in external and isinstance(value, Tensor) and each.data_type != TensorProto.BFLOAT16:
                # Fed like inputs, large weights are shared with torch and stay clear of protobuf's 2 GB limit.
                self._weights[each.name] = tensors.to_array(value, each.data_type)
                part.input.append(helper.make_tensor_value_info(each.name, each.data_type, each.dims))
            else:
                part.initializer.append(each)
                if each.name in external:
                    inline(part.initializer[-1], external[each.name])

        self.runtime = ONNXRUNTIME
        self._run: Callable[[Arrays], Sequence[Any]]
        try:
            session = open_session(self._model)
            if any("bfloat16" in each.type for each in (*session.get_inputs(), *session.get_outputs())):
                raise ValueError("its Python interface takes no bfloat16")
            self._run = lambda feeds: session.run(self._names, feeds)
        except ERRORS as refusal:
            self._use_evaluator(refusal)

    def __call__(self, feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
        arrays = dict(self._weights)
        for name, element_type in self._types.items():
            if name not in feeds or element_type not in DTYPES:
                raise ReferenceUnavailableError(f"{self.runtime} needs numbers for input {name!r}")
            arrays[name] = tensors.to_array(feeds[name], element_type)
        try:
            outputs = self._run(arrays)
        except Exception as error:
            raise ReferenceUnavailableError(f"{self.runtime} failed on these inputs: {error}") from error
        results = {}
        for name, output in zip(self._names, outputs, strict=True):
            value = tensors.from_array(np.asarray(output)) if isinstance(output, np.ndarray | np.generic) else None
            if not isinstance(value, Tensor):
                raise ReferenceUnavailableError(f"{name!r} is not a tensor of ordinary numbers")
            results[name] = value
        return results

    def taking(self, given: Mapping[str, Tensor]) -> "Part":
        """The same part with these inner tensors as further inputs, in place of the nodes that compute them."""
        model, graph, external = self._whole
        if (key := tuple(given)) not in self._taking:
            declared = {name: Declared(ELEMENT_TYPES[each.dtype], None) for name, each in given.items()}
            nodes = [node for node in graph.nodes if given.keys().isdisjoint(node.outputs)]
            cut = replace(graph, inputs=[*graph.inputs, *given], nodes=nodes, declared={**graph.declared, **declared})
            self._taking[key] = Part(model, cut, external, self._names)
        return self._taking[key]

    def with_weights(self) -> ModelProto:
        """The part as a model that holds all its weights, those from external files too."""
        model = deepcopy(self._model)
        del model.graph.input[len(self._types) :]
        model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in self._weights.items())
        return model

    def _use_evaluator(self, refusal: Exception) -> None:
        try:
            evaluator = ReferenceEvaluator(self._model)
        except Exception as error:
            raise ReferenceUnavailableError(
                f"onnxruntime cannot run the model ({refusal}), nor can {EVALUATOR} ({str(error).splitlines()[0]})"
            ) from error

        def run(feeds: Arrays) -> Sequence[Any]:
            with warnings.catch_warnings(action="ignore"):  # numpy's, about overflow: the values show it
                return list(evaluator.run(self._names, dict(feeds)))

        self.runtime, self._run = EVALUATOR, run


def open_session(model: ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    # The optimiser would remove dropout that is on, and so hide that a model is random.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


def submodel(
    model: ModelProto, nodes: Sequence[Node], inputs: Iterable[ValueInfoProto], outputs: Iterable[str]
) -> ModelProto:
    """A model of `nodes` alone, with only the functions and operator sets that they use."""
    used = list(Graph([], [], nodes).walk())
    called = {(node.proto.domain, node.op_type) for node in used if node.body}
    declared = opsets_of(model.opset_import)
    opsets = {"": declared.get("", 18)} | {node.domain: declared.get(node.domain, node.opset) for node in used}
    part = ModelProto(
        ir_version=_IR_VERSION,
        opset_import=[helper.make_opsetid(domain, version) for domain, version in opsets.items()],
        functions=[each for each in model.functions if (each.domain, each.name) in called],
        graph=GraphProto(
            name="part",
            node=[node.proto for node in nodes],
            input=inputs,
            output=[ValueInfoProto(name=name) for name in dict.fromkeys(outputs)],
        ),
    )
    repairs.repair(part.graph, {each.name: each.data_type for each in model.graph.initializer})
    return part
