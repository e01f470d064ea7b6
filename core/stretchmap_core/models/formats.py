"""Finds the model among an upload's files, and tells its format by content."""

import zipfile
from collections.abc import Callable
from pathlib import Path

from stretchmap_core.graph.model_limits import check_program
from stretchmap_core.models.archive import unpack
from stretchmap_core.models.companions import Companions
from stretchmap_core.models.exported.model import ExportedModel
from stretchmap_core.models.model import Model
from stretchmap_core.models.onnx.model import OnnxModel, sniff
from stretchmap_core.models.torchscript.model import TorchScriptModel
from stretchmap_core.spec.companions import COMPANIONS, plain_variant
from stretchmap_core.spec.errors import Notice, StretchmapError

_EXPORT_TORCH = (
    "Build the model in Python, load its weights, and export it:\n"
    "    program = torch.export.export(model.eval(), (example_input,))\n"
    '    torch.export.save(program, "model.pt2")'
)
_CHECKPOINT = f"a state dict or a pickled module from torch.save, which holds no computation graph. {_EXPORT_TORCH}"
_NO_MODEL = "If these files are data, upload them as the dataset. A model that is cut short must be copied again."
_KERAS = 'a Keras or HDF5 file. Export it with model.export("model.onnx", format="onnx").'
_ORT = (
    "a file in onnxruntime's own .ort format, which cannot be converted back. Use the .onnx file that it was made from."
)
# (offset, bytes there, what the file is and what to do)
_FOREIGN = (
    (0, b"\x80\x02\x8a\nl\xfc", _CHECKPOINT),
    (0, b"\x80", "a Python pickle. Export a scikit-learn model with skl2onnx.to_onnx(model, X[:1])."),
    (0, b"\x89HDF", _KERAS),
    (4, b"TFL3", "a TensorFlow Lite file. Convert it with python -m tf2onnx.convert --tflite."),
    (4, b"ORTM", _ORT),
    (8, b'{"', f"a safetensors file, which holds weights but no computation graph. {_EXPORT_TORCH}"),
    (0, b"\x93NUMPY", "a NumPy array. Upload it as a dataset."),
    (0, b"version https://git-lfs", "a Git LFS pointer. Fetch the real file with git lfs pull."),
)


def open_model(place: Path, scratch: Path, unpacked_limit: int) -> Model:
    """Open a model's file, or the model in a folder with its companions.

    A zip of the model and its external data is unpacked into `scratch`.
    """
    folder = place if place.is_dir() else None
    files = sorted(path for path in folder.rglob("*") if path.is_file()) if folder else [place]
    if len(files) == 1 and _is_bundle(files[0]):
        folder = scratch / "model"
        try:
            files = unpack(files[0], folder, unpacked_limit)
        except zipfile.BadZipFile as error:
            raise _invalid(
                f"The zip archive cannot be unpacked ({error}). Make it again, without a password."
            ) from None
    if len(files) == 1:
        _refuse_foreign(files[0])
        return _open(files[0], folder)
    top = folder or place
    models = [path for path in files if path.name not in COMPANIONS and (_torch_format(path) or sniff(path))]
    if files and not models:
        _refuse_foreign(max(files, key=lambda path: path.stat().st_size))
    chosen = plain_variant(path.relative_to(top).as_posix() for path in models)
    names = ", ".join(str(path.relative_to(top)) for path in (models or files)[:10])
    if chosen is None:
        raise _invalid(
            f"The upload holds {len(models)} whole ONNX, TorchScript or .pt2 models ({names or 'no files'}). "
            + ("Upload exactly one, with its external data if it has any." if models else _NO_MODEL)
        )
    model = _open(top / chosen, folder)
    model.companions = Companions.among(files, top / chosen)
    if len(models) > 1:
        message = f"Of the models {names}, {chosen} is the one analysed. For another, leave out the rest."
        model.notices = [*model.notices, Notice("assumed_model", message)]
    return model


def _open(path: Path, folder: Path | None) -> Model:
    if opener := _torch_format(path):
        check_program()
        return opener(path)
    return OnnxModel(path, folder)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def _members(path: Path) -> set[str] | None:
    """The names in a zip, below the top folder that torch writes. None when the file is no whole zip."""
    if not _start(path).startswith(b"PK"):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            # A .pt2 file holds smaller zips, and the last of them is found when its own end is lost.
            if min((each.header_offset for each in archive.infolist()), default=0):
                return None
            return {name.split("/", 1)[-1] for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return None


def _torch_format(path: Path) -> Callable[[Path], Model] | None:
    members = _members(path) or set()
    if members & {"archive_format", "serialized_exported_program.json"}:
        return ExportedModel
    return TorchScriptModel if "constants.pkl" in members else None


def _is_bundle(path: Path) -> bool:
    members = _members(path)
    return members is not None and not _torch_format(path) and not members & {"data.pkl", "model.weights.h5"}


def _refuse_foreign(path: Path) -> None:
    start, members = _start(path), _members(path)
    if members is None and start.startswith(b"PK"):
        raise _invalid(
            "The file starts like a zip archive (as TorchScript and .pt2 files do), but is cut short or damaged. "
            "Save and upload it again."
        )
    if members and members & {"data.pkl", "model.weights.h5"} and not _torch_format(path):
        raise _invalid(f"This is {_KERAS if 'model.weights.h5' in members else _CHECKPOINT}")
    # An ONNX file starts with its IR version, field 1.
    for offset, magic, explanation in () if start.startswith(b"\x08") and sniff(path) else _FOREIGN:
        if start[offset:].startswith(magic):
            raise _invalid(f"This is {explanation}")


def _invalid(detail: str) -> StretchmapError:
    return StretchmapError("invalid_model", detail)
