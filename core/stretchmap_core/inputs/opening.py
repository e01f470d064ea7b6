"""Tells what an upload holds, from its content, and hands it to the right reader."""

import posixpath
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import numpy as np

from stretchmap_core.inputs.arrays.npy import read_npy
from stretchmap_core.inputs.arrays.tensors import read_pt, read_safetensors
from stretchmap_core.inputs.dataset import Dataset, Unusable
from stretchmap_core.inputs.images.files import ImageRows, describe_image
from stretchmap_core.inputs.rows import ArrayRows, Rows
from stretchmap_core.inputs.scratch import Scratch
from stretchmap_core.inputs.sound import SoundRows, describe_clip
from stretchmap_core.inputs.tables.json_rows import read_json
from stretchmap_core.inputs.tables.parquet import read_parquet
from stretchmap_core.inputs.text.files import read_text
from stretchmap_core.inputs.wording import invalid, listing, quoted
from stretchmap_core.models.archive import is_litter
from stretchmap_core.spec.errors import Notice
from stretchmap_core.spec.media import IMAGES, MEDIA, ONNX_START, SOUND, Medium

_MEDIA_FORMATS = ", ".join(name for medium in MEDIA for name in medium.formats)
_FORMATS = f".npy, .npz, safetensors, .pt, Parquet, .xlsx, .h5ad, {_MEDIA_FORMATS}. Save a table as CSV UTF-8"

_SIGNATURES = {
    "npy": rb"\x93NUMPY",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "parquet": rb"PAR1[\x00-\x1f]",
    **{medium.name: medium.signature for medium in MEDIA},
    "hdf5": rb"\x89HDF",
    "safetensors": rb".{4}\0{4}\{",
    # The number that opens the format that torch.save wrote before it used zip.
    "pt": rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19",
}
# Files that people take for datasets, and what to tell them.
_FOREIGN = {
    ONNX_START: "an ONNX model, not a dataset. Upload it as the model, and its inputs as the dataset",
    rb"\x80[\x02-\x05]": "a Python pickle, which could run code and is never loaded. Save the array with numpy.save",
    rb"MATLAB \d": "a MATLAB file. Save the array with numpy.save",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|.{257}ustar": (
        "compressed or archived, but not as a zip. Unpack it, or pack it as a zip"
    ),
    rb"ARROW1|\xff{4}": "an Arrow or Feather file. Save the table as Parquet",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook that is .xls or has a password. Save it as a plain .xlsx or as CSV UTF-8",
    rb"ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]|OggS\0|.{4}ftypM4A|FORM.{4}AIF": (
        "sound in another format, such as MP3. Save it as WAV or FLAC, without ID3 tags"
    ),
    rb"II\*\0|MM\0\*|GIF8[79]a": "a TIFF or GIF image. Save it as PNG",
    rb"%PDF-|\s*<(?i:!doctype|html|\?xml)": "a PDF, HTML or XML document. Upload the data itself",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
}
# A code fence or a comment before it does not make JSON a table: the parser will point at it.
_JSON = rb'(\xef\xbb\xbf)?\s*+((```|//|/\*).*+\s*+)*+(\{\s*["\'}]|\[\s*([-\[\]{"\'0-9]|null|true|false|NaN|Infinity|$))'
_COMPANION = re.compile(r"(.*/)?(\..*|(readme|licen[cs]e|citation)[^/]*|.*\.md)", re.IGNORECASE)


def open_dataset(
    place: Path, scratch: Path, unpacked_limit: int, kept: Path | None = None, may_keep: bool = False
) -> Dataset:
    """Open a file or a folder. Up to `unpacked_limit` bytes go into `scratch`, which must outlive the dataset.

    `kept` and `may_keep` are as for a `Scratch`.
    """
    files = {path.relative_to(place).as_posix(): path for path in [place, *place.rglob("*")] if path.is_file()}
    space = Scratch(scratch, unpacked_limit, kept, may_keep)
    if len(files) == 1:
        return _open_file(next(iter(files.values())), space)
    return _open_files({name: path for name, path in files.items() if not is_litter(PurePosixPath(name))}, space)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _kind(head: bytes) -> str | None:
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)


def _open_file(path: Path, scratch: Scratch, *, archives_left: int = 2) -> Dataset:
    head = _head(path)
    match _kind(head):
        case "npy":
            return Dataset("npy", {"array": read_npy(path, "The file")})
        case "zip":
            return _open_zip(path, scratch, archives_left)
        case "images" | "sound" as kind:
            return Dataset(kind, {kind: _media_rows(IMAGES if kind == IMAGES.name else SOUND, [(path, "The file")])})
        case "hdf5":
            # This library and the one for workbooks take long to load, and few jobs need them.
            from stretchmap_core.inputs.arrays.h5ad import read_h5ad

            return read_h5ad(path, scratch)
        case "parquet":
            return read_parquet(path, scratch)
        case "safetensors":
            return read_safetensors(path)
        case "pt":
            return read_pt(path, scratch)
    if not head:
        raise invalid("The file is empty. Save it again, and upload that.")
    for signature, description in _FOREIGN.items():
        if re.match(signature, head, re.DOTALL):
            raise invalid(f"The file is {description}.")
    unknown = invalid(f"The file is not UTF-8 text, and is in no other format that can be read: {_FORMATS}.")
    if b"\0" in head:
        raise unknown
    try:
        return (read_json if re.match(_JSON, head) else read_text)(path, scratch)
    except UnicodeDecodeError as error:
        raise unknown from error


def _open_zip(path: Path, scratch: Scratch, archives_left: int) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
        raise invalid(
            "The file starts as a zip, .npz or .pt archive, but is cut short or damaged. Copy or save it again."
        ) from error
    inner = {name.partition("/")[2] for name in names}
    if inner & {"constants.pkl", "archive_format"}:
        raise invalid("The file is a model, not a dataset. Upload it as a model.")
    if "data.pkl" in inner and inner & {"version", ".data/version"}:
        return read_pt(path, scratch)
    if "xl/workbook.xml" in names:
        from stretchmap_core.inputs.tables.workbook import read_workbook

        return read_workbook(path, scratch)
    if {"[Content_Types].xml", "content.xml"} & set(names):
        raise invalid("The file is an office document, but not .xlsx. Save the sheet as .xlsx or as CSV UTF-8.")
    if {"format.npy", "shape.npy", "data.npy"} <= set(names):
        raise invalid("The file is a SciPy sparse matrix. Save matrix.toarray() with numpy.save.")
    if not archives_left:
        raise invalid("The file is a zip archive inside two others. Upload the innermost one.")
    return _open_files(scratch.unpack(path), scratch, archives_left - 1)


def _open_files(files: Mapping[str, Path], scratch: Scratch, archives_left: int = 2) -> Dataset:
    if not files:
        raise invalid("The upload holds no files, or only those that an operating system leaves behind.")
    heads = {name: _head(files[name])[:64] for name in sorted(files, key=_natural_order)}
    kinds = {name: _kind(head) for name, head in heads.items()}
    media = {each: found for each in MEDIA if (found := [name for name in heads if each.has(name, heads[name])])}
    arrays = [name for name, kind in kinds.items() if kind == "npy" or (not kind and _suffix(name) == ".npy")]
    others = [name for name in kinds if not _COMPANION.fullmatch(name)] or list(kinds)
    if len(media) > 1:
        both = listing(names[0] for names in media.values())
        raise invalid(f"The upload has both images and sound, such as {both}. Upload one or the other.")
    if media:
        medium, names = media.popitem()
        dataset, used = _open_media(files, medium, names, arrays), names + arrays
    elif arrays:
        named = zip(_array_names(arrays), arrays, strict=True)
        dataset = Dataset("npz", {key: read_npy(files[name], f"The file {quoted(name)}") for key, name in named})
        used = arrays
    elif len(others) == 1:
        dataset, used = _open_file(files[others[0]], scratch, archives_left=archives_left), others
    else:
        raise invalid(f"Several files must be images, sound or .npy arrays. Upload one of {listing(others)} by itself.")
    if skipped := sorted(kinds.keys() - used):
        dataset.notices.append(Notice("skipped_files", f"These files were not read: {listing(skipped)}."))
    return dataset


def _media_rows(medium: Medium, files: list[tuple[Path, str]]) -> Rows:
    """`files` are the paths, each with what messages call it."""
    if medium is SOUND:
        return SoundRows([describe_clip(*each) for each in files])
    return ImageRows([describe_image(*each) for each in files])


def _open_media(files: Mapping[str, Path], medium: Medium, names: list[str], beside: list[str]) -> Dataset:
    arrays: dict[str, Rows | Unusable] = {
        medium.name: _media_rows(medium, [(files[name], f"The file {quoted(name)}") for name in names])
    }
    # A file's name may hold bytes that are no text.
    ids = [name.encode(errors="backslashreplace").decode() for name in _without_common_folder(names)]
    folders = [PurePosixPath(name).parent.as_posix() for name in ids]
    if len(set(folders)) > 1:
        arrays["folder"] = ArrayRows(np.array(folders))
    for key, name in zip(_array_names(beside), beside, strict=True):
        arrays[name if key in arrays else key] = read_npy(files[name], f"The file {quoted(name)}")
    dataset = Dataset(medium.name, arrays, ids=np.array(ids))
    if len(set(folders)) > 1:
        message = f"The files lie in the folders {listing(sorted(set(folders)), 6)}. If those are classes, give"
        dataset.hints.append(Notice("class_folders", f'{message} "labels": "folder".'))
    return dataset


def _array_names(names: list[str]) -> list[str]:
    keys = _without_common_folder(names)
    stems = [key[:-4] if _suffix(key) == ".npy" else key for key in keys]
    return stems if len(set(stems)) == len(stems) else keys


def _without_common_folder(names: list[str]) -> list[str]:
    common = posixpath.commonpath([posixpath.dirname(name) for name in names] or [""])
    return [name.removeprefix(f"{common}/") for name in names]


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def _natural_order(name: str) -> tuple[list[list[str | int]], str]:
    """Sorts folder by folder, with runs of digits as numbers: 2.png comes before 10.png."""
    parts = [re.split(r"([0-9]+)", part) for part in name.split("/")]
    return [[int(run) if at % 2 else run for at, run in enumerate(runs)] for runs in parts], name
