"""Read a model file, and find its external data among the files of the same upload."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import AttributeProto, ModelProto, SparseTensorProto, TensorProto

from stretchmap_core.spec.errors import Notice, StretchmapError
from stretchmap_core.spec.media import ONNX_START

_PROTOBUF_LIMIT = 2**31
# Smaller tensors may be shapes or axes, whose values shape inference has to see.
_INLINE_BYTES = 4096


@dataclass(frozen=True)
class Extent:
    """Where a tensor's bytes lie."""

    path: Path
    offset: int
    length: int

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.length)


def read_model(path: Path) -> ModelProto:
    """Parse an ONNX file without its external data, or raise `invalid_model` with the likely cause."""
    size = path.stat().st_size
    if size == 0:
        raise StretchmapError("invalid_model", f"{path.name} is empty. Upload it again.")
    if size >= _PROTOBUF_LIMIT:
        raise StretchmapError(
            "invalid_model", f"{path.name} is over 2 GB, which no ONNX file can be. Export it with external data."
        )
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except Exception as error:  # protobuf's DecodeError, or UnicodeDecodeError, depending on its backend
        raise StretchmapError("invalid_model", _no_onnx(path)) from error
    if not model.graph.output:
        raise StretchmapError("invalid_model", _no_onnx(path))
    return model


def _no_onnx(path: Path) -> str:
    with path.open("rb") as file:
        if re.match(ONNX_START, file.read(8), re.DOTALL):
            return f"{path.name} starts like an ONNX file, but is cut short or damaged. Copy or export it again."
    return f"{path.name} is no ONNX, TorchScript or .pt2 model. If it holds data, give it as the dataset instead."


def resolve_external_data(model: ModelProto, path: Path, folder: Path | None) -> tuple[dict[str, Extent], list[Notice]]:
    """Where the main graph's large initializers lie. All other external tensors are read into `model`."""
    outer = [each for each in model.graph.initializer if each.data_location == TensorProto.EXTERNAL]
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    defaults = [each for function in model.functions for each in function.attribute_proto]
    nested = _tensors_in([*defaults, *(each for node in nodes for each in node.attribute)])
    others = (*_parts(model.graph.sparse_initializer), *nested)
    inner = [each for each in others if each.data_location == TensorProto.EXTERNAL]
    spans = [_span(each) for each in (*outer, *inner)]
    sizes: dict[str, int] = {}
    for location, offset, length in spans:
        sizes[location] = max(sizes.get(location, 0), offset + length)
    files, notices = _locate(sizes, path, folder) if folder else (_beside(sizes, path), [])
    for location, file in files.items():
        if (size := file.stat().st_size) < sizes[location]:
            raise StretchmapError(
                "invalid_model",
                f"{file.name} is cut short, or belongs to another export: it has {size} bytes, and {path.name} "
                f"needs {sizes[location]}.",
            )

    large: dict[str, Extent] = {}
    for index, (tensor, (location, offset, length)) in enumerate(zip((*outer, *inner), spans, strict=True)):
        extent = Extent(files[location], offset, length)
        if index < len(outer) and length > _INLINE_BYTES:
            large[tensor.name] = extent
        else:
            inline(tensor, extent)
    return large, notices


def inline(tensor: TensorProto, extent: Extent) -> None:
    tensor.raw_data = extent.read()
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def _tensors_in(attributes: Iterable[AttributeProto]) -> Iterator[TensorProto]:
    """Every one: onnx and onnxruntime would themselves open the location of any that was missed."""
    for attribute in attributes:
        yield from (attribute.t, *attribute.tensors, *_parts([attribute.sparse_tensor, *attribute.sparse_tensors]))
        for graph in (attribute.g, *attribute.graphs):
            yield from (*graph.initializer, *_parts(graph.sparse_initializer))
            yield from _tensors_in(each for node in graph.node for each in node.attribute)


def _parts(tensors: Iterable[SparseTensorProto]) -> Iterator[TensorProto]:
    return (part for each in tensors for part in (each.values, each.indices))


def _span(tensor: TensorProto) -> tuple[str, int, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries["length"]) if "length" in entries else _byte_size(tensor)
        if offset < 0 or length < 0:
            raise ValueError("it is negative")
        return entries["location"], offset, length
    except (KeyError, ValueError) as error:
        raise StretchmapError(
            "invalid_model", f"Tensor {tensor.name!r} has no valid place in an external file: {entries}."
        ) from error


def _byte_size(tensor: TensorProto) -> int:
    name = TensorProto.DataType.Name(tensor.data_type)
    packed = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}
    bits = packed.get(name, 8 * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)
    for size in tensor.dims:
        bits *= size
    return -(-bits // 8)


def _locate(sizes: dict[str, int], path: Path, folder: Path) -> tuple[dict[str, Path], list[Notice]]:
    """The uploaded file for each location. A location is only compared with the upload's files, never opened."""
    if not sizes:
        return {}, []
    model = path.parent.resolve() / path.name
    listed = (Path(parent, name) for parent, _, names in os.walk(folder.resolve()) for name in names)
    uploaded = [each for each in listed if each.is_file() and not each.is_symlink() and each != model]
    places = {location: Path(os.path.normpath(model.parent / location.replace("\\", "/"))) for location in sizes}
    namesakes = Counter(place.name for place in set(places.values()))

    found: dict[str, Path] = {}
    for location, place in places.items():
        same_name = [each for each in uploaded if each.name == place.name]
        if place in same_name:
            found[location] = place
        elif len(same_name) == 1 and namesakes[place.name] == 1:
            found[location] = same_name[0]

    notices = []
    # Any bytes read as weights give some numbers, so a file under another name must match to the byte.
    if not found and len(sizes) == len(uploaded) == 1 and uploaded[0].stat().st_size in sizes.values():
        (location,) = sizes
        found[location] = uploaded[0]
        message = (
            f"The model expects its weights in {location!r}. They were read from {uploaded[0].name!r}, the only "
            "other file, which has the right size. Check that the two come from the same export."
        )
        notices.append(Notice("renamed_external_data", message))

    if missing := [location for location in sizes if location not in found]:
        shown = ", ".join(repr(each) for each in missing[:5]) + (f" and {len(missing) - 5} more" * (len(missing) > 5))
        raise StretchmapError(
            "missing_external_data",
            f"{path.name} keeps its weights in {shown}, which the upload lacks. Send the files together, as parts "
            f"of one request (curl -F file=@{path.name} -F file=@{places[missing[0]].name}) or in a zip.",
        )
    return found, notices


def _beside(locations: Iterable[str], path: Path) -> dict[str, Path]:
    """The file for each location of a model on the caller's own disk. None may lie outside the model's folder."""
    # When the model is a link, as in a Hugging Face cache, its weights may lie beside the link or beside its target.
    folders, found = [path.parent.resolve(), path.resolve().parent], {}
    for location in locations:
        places = [(each / location.replace("\\", "/")).resolve() for each in folders]
        inside = [place for place in places if any(map(place.is_relative_to, folders)) and place.is_file()]
        if not inside:
            raise StretchmapError(
                "missing_external_data",
                f"{path.name} keeps its weights in {location!r}, and its folder has no such file. Put it there.",
            )
        found[location] = inside[0]
    return found
