"""Tiny models and jobs that touch what real ones will, to warm a fork server up and to test a device."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from stretchmap_core.kinds.geometry.spec import GeometryRequest
from stretchmap_core.spec.limits import Limits
from stretchmap_core.spec.points import Normal, NormalPoints
from stretchmap_worker.sandbox.protocol import Analyse

REQUEST = GeometryRequest(model="0" * 64, points=NormalPoints(normal=Normal(count=8)))
_LIMITS = Limits(memory_bytes=1 << 30, seconds=60, threads=1, points=100, unpacked_bytes=1 << 20)


def warm_up_jobs(folder: Path) -> list[Analyse]:
    """One job in forward mode and one in reverse. Their operators have rules that need no backward pass."""
    return [job_on(model, folder) for model in (dense_model(3, 4, "Softmax"), dense_model(3, 2, "Tanh"))]


def job_on(model: bytes, folder: Path) -> Analyse:
    """The job for `REQUEST` on the CPU, with its files in `folder`."""
    upload, output = (Path(tempfile.mkdtemp(dir=folder)) for _ in range(2))
    (upload / "model.onnx").write_bytes(model)
    folders = {"output": output, "scratch": output, "shards": output, "uploads": {REQUEST.model: upload}}
    return Analyse(limits=_LIMITS, request=REQUEST, device="cpu", **folders)


def dense_model(inputs: int, outputs: int, activation: str) -> bytes:
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["h"]), helper.make_node(activation, ["h"], ["y"])]
    return _model(nodes, [inputs], outputs, {"w": (inputs, outputs), "b": (outputs,)})


def convolutional_model() -> bytes:
    nodes = [
        helper.make_node("Conv", ["x", "k"], ["c"]),
        helper.make_node("Tanh", ["c"], ["t"]),
        helper.make_node("Flatten", ["t"], ["f"]),
        helper.make_node("MatMul", ["f", "w"], ["y"]),
    ]
    return _model(nodes, [8, 6, 6], 5, {"k": (8, 8, 3, 3), "w": (128, 5)})


def _model(nodes: Sequence[NodeProto], shape: list[int], outputs: int, weights: Mapping[str, tuple[int, ...]]) -> bytes:
    """An ONNX file from `x` to `y`, with seeded weights of the given shapes."""
    random = np.random.default_rng(0)
    graph = helper.make_graph(
        nodes,
        "warm-up",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, *shape])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, outputs])],
        [numpy_helper.from_array(random.standard_normal(size, np.float32) / 8, name) for name, size in weights.items()],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    content: bytes = model.SerializeToString()
    return content
