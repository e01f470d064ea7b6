"""An ONNX file as a `Model`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from onnx import ModelProto, TensorProto
from torch import Tensor

from stretchmap_core.graph import marks
from stretchmap_core.graph.model_limits import check_nodes
from stretchmap_core.models.companions import NO_COMPANIONS
from stretchmap_core.models.model import Port, Reference, ReferenceUnavailableError
from stretchmap_core.models.onnx import files, interpreter, protos, runtime
from stretchmap_core.models.onnx.graph import Graph, Node
from stretchmap_core.models.onnx.names import layer_names
from stretchmap_core.models.onnx.opaque import OpaqueNodes
from stretchmap_core.models.onnx.registry import NEWEST_OPSET
from stretchmap_core.models.onnx.size import count_nodes
from stretchmap_core.models.onnx.unrolled import unrolled_layers
from stretchmap_core.models.onnx.upgrade import upgrade
from stretchmap_core.models.onnx.values import DTYPES, Blocked, Levels, Value, type_name
from stretchmap_core.spec.errors import Notice, StretchmapError

# No machine holds more, and torch's own arithmetic on sizes overflows not far above it.
_MAX_INPUT_SIZE = 2**40


def sniff(path: Path) -> bool:
    """Whether the file parses as an ONNX model with a graph."""
    try:
        files.read_model(path)
    except StretchmapError:
        return False
    return True


class OnnxModel:
    """The model at `path`. Its external data is looked for among the files in `folder`, or else beside it."""

    format = "onnx"
    sets_attributes = False
    companions = NO_COMPANIONS

    def __init__(self, path: Path, folder: Path | None) -> None:
        self._model = files.read_model(path)
        check_nodes(count_nodes(self._model), "nodes")
        upgrade(self._model)
        self._external, notices = files.resolve_external_data(self._model, path, folder)
        self._graph = graph = protos.convert(self._model, self._external)
        self._layers = layer_names(graph, self._model.producer_name)
        self._unrolled = unrolled_layers(graph)
        self._opaque: list[marks.Opaque] = []
        self._zipped = _zipped(graph)
        varying = graph.downstream(graph.inputs).difference(graph.outputs)

        self.runtime = runtime.ONNXRUNTIME
        """Changes when `reference` has to fall back on onnx's evaluator."""
        self.inputs: Sequence[Port] = [self._port(name) for name in graph.inputs]
        self.outputs: Sequence[Port] = [self._port(name) for name in graph.outputs]
        self.tensor_names: Sequence[str] = [
            self._layers.get(name, [name])[0] for node in graph.nodes for name in node.outputs if name in varying
        ]
        self.unsupported: Sequence[str] = interpreter.unsupported_in(graph)
        """`run` adds the uses that only the values show to be unsupported."""
        self.float_types = _float_types(graph)
        self.notices: Sequence[Notice] = [*notices, *_opset_notices(protos.opsets_of(self._model.opset_import))]
        self.blocked: dict[str, list[str]] = {}
        """After `run`: the tensors that it could not give, under each of their names, with what blocks them."""

    @property
    def nodes(self) -> Sequence[Node]:
        """Those of the main graph."""
        return self._graph.nodes

    def run(self, feeds: Mapping[str, Tensor]) -> None:
        self.blocked = {}
        values = self.evaluate(feeds, self._marking)
        computed = {name for node in self._graph.nodes for name in node.outputs}
        for name in dict.fromkeys(self._graph.outputs):
            if name not in computed:
                self._name(name, values[name])

    def evaluate(self, feeds: Mapping[str, Value], around: interpreter.Around | None = None) -> Mapping[str, Value]:
        """Every value of the main graph, under the file's own names."""
        given = {
            name: feeds.get(name, Blocked((f"input {name!r}, which has no values",))) for name in self._graph.inputs
        }
        opaque = OpaqueNodes(self._model, self._graph, given, self._opaque)
        values = interpreter.evaluate(self._graph, given, opaque, around)
        self.unsupported = sorted({*self.unsupported, *opaque.met})
        return values

    def reference(self, names: Sequence[str]) -> Reference:
        own = self._in_file(names)
        known = {*self._graph.inputs, *self._graph.constants, *(y for node in self._graph.nodes for y in node.outputs)}
        if unknown := [name for name in own if name not in known]:
            raise ReferenceUnavailableError(f"the file has no tensor {unknown[0]!r}")
        part = runtime.Part(self._model, self._graph, self._external, own)
        self.runtime = part.runtime

        def compute(feeds: Mapping[str, Tensor]) -> list[Tensor]:
            given = {tensor: feeds[name] for name, tensor in zip(names[:-1], own, strict=False) if name in feeds}
            results = (part.taking(given) if given else part)({**feeds, **given})
            return [results[name] for name in own]

        return compute

    def excerpt(self, start: str, dtype: torch.dtype, ends: Sequence[str]) -> ModelProto:
        """A model that stands alone, from the tensor `start` of this type to `ends`. Its first input is `start`."""
        (own,), whole = (
            self._in_file([start]),
            runtime.Part(self._model, self._graph, self._external, self._in_file(ends)),
        )
        model = (
            whole if own in self._graph.inputs else whole.taking({own: torch.empty(0, dtype=dtype)})
        ).with_weights()
        model.graph.input.sort(key=lambda port: port.name != own)
        return model

    def _in_file(self, names: Sequence[str]) -> list[str]:
        tensor_of = {layer: name for name, layers in self._layers.items() for layer in layers}
        own = [tensor_of.get(name, name) for name in names]
        return [self._zipped[name][0] if name in self._zipped else name for name in own]

    @contextmanager
    def _marking(self, node: Node, values: Mapping[str, Value]) -> Iterator[None]:
        if any(node is first for first, _ in self._unrolled):
            marks.SCOPE("recurrent", True)
        yield
        if any(node is last for _, last in self._unrolled):
            marks.SCOPE("recurrent", False)
        for name in filter(None, node.outputs):
            self._name(name, values[name])

    def _name(self, name: str, value: Value) -> None:
        tensor = _as_tensor(value)
        for label in (*self._layers.get(name, ()), name):
            if isinstance(tensor, Blocked):
                self.blocked[label] = list(tensor.reasons)
            else:
                marks.name(tensor, label)

    def _port(self, name: str) -> Port:
        if name in self._zipped:
            return Port(name, (None, self._zipped[name][1]), torch.float32)
        declared = self._graph.declared[name]
        shape = None if declared.shape is None else tuple(x if isinstance(x, int) else None for x in declared.shape)
        if name in self._graph.inputs and math.prod(size or 1 for size in shape or ()) > _MAX_INPUT_SIZE:
            detail = f"The input {name!r} has the impossible shape {shape}. Export the model again."
            raise StretchmapError("invalid_model", detail)
        return Port(name, shape, DTYPES.get(declared.element_type), is_text=declared.element_type == TensorProto.STRING)


def _as_tensor(value: Value) -> Tensor | Blocked:
    if isinstance(value, Levels):
        dtype = DTYPES.get(value.element_type)
        return value.values.to(dtype) if dtype else Blocked((f"{type_name(value.element_type)} values",))
    if value is None or isinstance(value, list):
        return Blocked(("a sequence or optional value, which is not a tensor",))
    return value


def _zipped(graph: Graph) -> dict[str, tuple[str, int]]:
    """By the name of a ZipMap's list of dictionaries: the tensor that we give in its place, and its width."""
    zipped = {}
    for node in graph.nodes:
        if not (node.inputs and node.outputs):
            continue
        if node.op_type == "ZipMap":
            labels = node.attributes.get("classlabels_int64s") or node.attributes.get("classlabels_strings", ())
            zipped[node.outputs[0]] = (node.inputs[0], len(labels) if isinstance(labels, list) else 0)
        elif node.op_type == "Identity" and node.inputs[0] in zipped:
            zipped[node.outputs[0]] = zipped[node.inputs[0]]
    return zipped


def _float_types(graph: Graph) -> frozenset[torch.dtype]:
    nodes = list(graph.walk())
    graphs = [graph, *(each for node in nodes for each in node.subgraphs)]
    constants = [
        *(value for each in graphs for value in each.constants.values()),
        *(value for node in nodes for value in node.attributes.values()),
    ]
    codes = [
        *(graph.declared[name].element_type for name in graph.inputs),
        *(to for node in nodes if node.op_type == "Cast" and isinstance(to := node.attributes.get("to"), int)),
    ]
    dtypes = {each.dtype for each in constants if isinstance(each, Tensor)} | {DTYPES[x] for x in codes if x in DTYPES}
    if any(node.domain == "ai.onnx.ml" for node in nodes):
        dtypes.add(torch.float32)  # their weights are attributes, which are always float32
    return frozenset(each for each in dtypes if each.is_floating_point)


def _opset_notices(opsets: Mapping[str, int]) -> list[Notice]:
    if opsets.get("", 0) <= NEWEST_OPSET:
        return []
    message = (
        f"The file uses opset {opsets['']}, and its operators were read as opset {NEWEST_OPSET} defines them. "
        f"If the forward check could not run, export the model again with opset {NEWEST_OPSET} or lower."
    )
    return [Notice("newer_opset", message)]
