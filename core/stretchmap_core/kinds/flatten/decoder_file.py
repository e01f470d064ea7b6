"""Writes the decoder, with the change of coordinates before it, as one ONNX model.

An ONNX decoder keeps its own nodes. Any other is exported from the captured map. Whatever else the decoder reads, such
as a condition, stays an input. Nothing is given out that onnxruntime has not run.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from onnx import ModelProto, helper, numpy_helper
from torch import Tensor, nn

from stretchmap_core.graph.program import Program, ancestors, aten, example
from stretchmap_core.kinds.flatten.coordinate_files import OPSET
from stretchmap_core.measure.loading import MapWithPoints
from stretchmap_core.models.onnx.model import OnnxModel
from stretchmap_core.models.onnx.runtime import open_session
from stretchmap_core.models.onnx.values import DTYPES
from stretchmap_core.spec.arrays import Floats

# Beyond this share of the largest output, a file computes something else. Half precision stays under it.
_WRONG = 0.02


class NoDecoderError(Exception):
    """The decoder cannot be written as ONNX. The message says why."""


def decoder_file(loaded: MapWithPoints, from_flat: ModelProto, flat: Floats, expected: Floats) -> tuple[bytes, float]:
    """Return the file, and its relative error on the [k, d] points `flat`, whose outputs are `expected` [k, m].

    Its batch axis is free if the decoder allows that, and else as the decoder fixes it.
    """
    reason = "it branches on the values of its tensors"
    for write, batch in _ways(loaded):
        try:
            model = _joined(from_flat, write(), loaded, batch)
            error = relative_error(_run(model, loaded, flat, batch), expected)
            if error <= _WRONG:
                return model.SerializeToString(), error
            reason = f"the exported file's outputs were off by {error:.2g}"
        # The exporter and onnxruntime have no common class of error, and any failure only means: try the next way.
        except Exception as failure:
            reason = str(failure).strip().partition("\n")[0][:200].rstrip(". ")
    raise NoDecoderError(reason)


def relative_error(found: Floats, expected: Floats) -> float:
    return float(np.abs(found.reshape(expected.shape) - expected).max() / (np.abs(expected).max() or 1))


def _ways(loaded: MapWithPoints) -> Iterator[tuple[Callable[[], ModelProto], int | None]]:
    """Each way to get the decoder alone, with the size of its batch axis: None where that is free."""
    mapped, made = loaded.map, loaded.map.first
    ends = [made.output, *filter(None, [mapped.selection.spread])]
    is_named = not any(name.startswith("@") for name in (made.input, *ends))
    if isinstance(mapped.model, OnnxModel) and is_named and not (mapped.selection.pool or mapped.selection.normalize):
        dtype = next((port.dtype for port in mapped.model.inputs if port.name == made.input), None)
        dtype = dtype or max(mapped.model.float_types, key=lambda each: torch.finfo(each).bits)
        for batch in (None, loaded.reference.map.first.input_copies.count):
            yield partial(mapped.model.excerpt, made.input, dtype, ends), batch
    if not made.branch.expected:
        for batch in (None, 1):
            yield partial(_exported, loaded, ends, batch is None), batch


class _Captured(nn.Module):
    """The captured map as a module that torch can export. It takes the latent, and then the inputs named in `feeds`."""

    def __init__(self, loaded: MapWithPoints, frees_batch: bool) -> None:
        super().__init__()
        branch = loaded.map.first.branch.to(torch.device("cpu"), loaded.map.dtype)
        self._function, self._has_spread = branch.function, loaded.map.selection.spread is not None
        held = branch.prepare.outputs[1 : len(branch.function.inputs)]
        needed = ancestors(held)
        self.feeds = {
            name: node for name, node in zip(branch.feeds, branch.prepare.inputs, strict=True) if node in needed
        }
        self._prepare = Program.between(list(self.feeds.values()), held) if held else None
        self._instead = _EXPORTABLE | (_ANY_BATCH if frees_batch else {})

    def forward(self, x: Tensor, *feeds: Tensor) -> tuple[Tensor, ...]:
        held = self._prepare(*feeds, instead=self._instead) if self._prepare else []
        (y,) = self._function(x, *held, instead=self._instead)
        return y.unbind(-1) if self._has_spread else (y,)


# The exporter knows these only by their public names.
_EXPORTABLE: dict[Any, Callable[..., Any]] = {
    aten._softmax.default: lambda x, axis, _: x.softmax(axis),
    aten._log_softmax.default: lambda x, axis, _: x.log_softmax(axis),
    aten._to_copy.default: lambda x, dtype=None, **_: x.to(dtype or x.dtype),
    aten.upsample_nearest2d.default: lambda x, size, *_: nn.functional.interpolate(x, size),
    aten.upsample_bilinear2d.default: lambda x, size, corners, *_: nn.functional.interpolate(
        x, size, mode="bilinear", align_corners=corners
    ),
}
# The capture was of one sample, and its shapes say so. The batch is nearly always the slow part of the first axis.
_ANY_BATCH: dict[Any, Callable[..., Any]] = {
    aten.reshape.default: lambda x, shape: x.reshape(-1, *x.reshape(shape).shape[1:] if -1 in shape else shape[1:]),
    aten.expand.default: lambda x, shape: x.expand(-1, *shape[1:]) if x.ndim == len(shape) else x.expand(shape),
}


def _exported(loaded: MapWithPoints, ends: Sequence[str], frees_batch: bool) -> ModelProto:
    module, made, file = _Captured(loaded, frees_batch), loaded.map.first, io.BytesIO()
    feeds, names = loaded.map.branch_feeds(loaded.read(0, 1)), [made.input, *module.feeds]
    x = torch.zeros_like(example(made.branch.function.inputs[0]), device="cpu")
    torch.onnx.export(
        module,
        (x, *(feeds[name] for name in module.feeds)),
        file,  # type: ignore[arg-type]
        input_names=names,
        output_names=list(ends),
        dynamic_axes={name: {0: "batch"} for name in names} if frees_batch else None,
        opset_version=OPSET,
        dynamo=False,
    )
    return onnx.load_from_string(file.getvalue())


def _joined(from_flat: ModelProto, decoder: ModelProto, loaded: MapWithPoints, batch: int | None) -> ModelProto:
    """The decoder, whose latent input is now computed from the flat one."""
    graph, first, made = decoder.graph, from_flat.graph, loaded.map.first
    latent, *others = graph.input
    shape, sized, shaped = list(loaded.map.point_shape), f"{first.name}/shape", f"{first.name}/latent"
    shape[made.input_copies.axis] = -1
    nodes = [
        *first.node[:-1],
        helper.make_node("Reshape", [first.node[-1].input[0], sized], [shaped]),
        helper.make_node("Cast", [shaped], [latent.name], to=latent.type.tensor_type.elem_type),
        *graph.node,
    ]
    inputs = [first.input[0], *others]
    weights = [*first.initializer[:-1], numpy_helper.from_array(np.array(shape), sized), *graph.initializer]
    joined = helper.make_graph(nodes, "flat decoder", inputs, graph.output, weights)
    joined.sparse_initializer.extend(graph.sparse_initializer)
    if batch:
        joined.input[0].type.tensor_type.shape.dim[0].dim_value = batch
    decoder.graph.CopyFrom(joined)
    # A reader would look for the old exporter's names of layers.
    decoder.producer_name, decoder.producer_version = from_flat.producer_name, from_flat.producer_version
    return decoder


def _run(model: ModelProto, loaded: MapWithPoints, flat: Floats, batch: int | None) -> Floats:
    """The outputs, with the other inputs as at the first point. The model's outputs are declared as they are found."""
    session, first = open_session(model), model.graph.input[0].name
    feeds = (loaded.reference.map if batch else loaded.map).model_feeds(loaded.read(0, 1))

    def at(rows: Floats) -> Sequence[Any]:
        given = {first: rows}
        for port in model.graph.input[1:]:
            values = feeds[port.name].to(DTYPES[port.type.tensor_type.elem_type]).numpy()
            is_free = not batch and any(each.dim_param for each in port.type.tensor_type.shape.dim[:1])
            given[port.name] = values[:1].repeat(len(rows), 0) if is_free else values
        outputs: list[Any] = session.run(None, given)
        for port, values in zip(model.graph.output, outputs, strict=True):
            sizes = values.shape if batch or len(values) != len(rows) else ["batch", *values.shape[1:]]
            port.CopyFrom(
                helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(values.dtype), sizes)
            )
        return np.broadcast_arrays(*outputs)

    if not batch:
        return np.stack(at(flat), -1)
    copies = loaded.reference.map.first.output_copies
    alone = (np.stack(at(row[None].repeat(batch, 0)), -1) for row in flat)
    return np.stack([np.split(each, batch, copies.axis)[0] for each in alone])
