"""The formats of images and sound that the service reads. The client picks a folder's files by the same lists."""

import re
from dataclasses import dataclass
from pathlib import PurePath


@dataclass(frozen=True)
class Medium:
    """A kind of data that has one file for each point."""

    name: str
    """That of the dataset's format, and of its array."""
    formats: tuple[str, ...]
    suffixes: tuple[str, ...]
    signature: bytes
    """A pattern for a file's first bytes."""

    def has(self, name: str, head: bytes) -> bool:
        """The name counts too, since a damaged file must not pass for a stray one: that would shift every later row."""
        return PurePath(name).suffix.lower() in self.suffixes or bool(re.match(self.signature, head, re.DOTALL))


IMAGES = Medium(
    "images",
    ("PNG", "JPEG", "BMP", "WebP"),
    (".png", ".jpg", ".jpeg", ".bmp", ".webp"),
    rb"\x89PNG|\xff\xd8\xff|BM.{4}\0{4}|RIFF.{4}WEBP",
)
SOUND = Medium("sound", ("WAV", "FLAC"), (".wav", ".wave", ".flac"), rb"(RIFF|RIFX|RF64).{4}WAVE|fLaC[\x00\x80]")
MEDIA = (IMAGES, SOUND)

ONNX_START = rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]"
"""How an ONNX file begins: with its IR version, and then another field of a model."""
