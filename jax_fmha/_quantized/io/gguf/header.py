"""Parses a GGUF file's header.

`gguf.GGUFReader` takes seconds for a vocabulary, trusts every count, and names no tensor in its errors.
"""

import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from jax_fmha._quantized.io.tensor import DOWNLOAD_AGAIN, File

# Far above any model's, and low enough that a damaged header fails quickly.
_MAX_BYTES, _MAX_COUNT, _MAX_DIMS = 10**8, 2**22, 4
_NUMBERS = {
    kind: np.dtype(kind.name.lower()) for kind in GGUFValueType if kind.name not in ("STRING", "ARRAY")
}


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # Outermost first.
    type: int
    offset: int  # From the file's start.


class _Parser:
    def __init__(self, file: File, stream: BinaryIO) -> None:
        self.file, self.stream = file, stream
        self.position = stream.tell()
        self.subject = "the header"  # What is being read, for errors.

    def error(self, text: str) -> ValueError:
        return self.file.error(f"{self.subject} {text}; {DOWNLOAD_AGAIN}")

    def need(self, size: int) -> None:
        if (end := self.position + size) > self.file.size:
            raise self.error(f"needs {end:,} bytes or more, but the file has {self.file.size:,}")
        if end > _MAX_BYTES:
            raise self.error(f"needs {end:,} bytes or more, but a header may have {_MAX_BYTES:,}")

    def take(self, size: int) -> bytes:
        self.need(size)
        self.position += size
        return self.stream.read(size)

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, things: str) -> int:
        if (count := self.integer(8)) > (most := min(_MAX_COUNT, self.file.size - self.position)):
            raise self.error(f"claims {count:,} {things}, but there can be at most {most:,}")
        return count

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="surrogateescape")

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            self.need(8 * count)
            return [self.string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise self.error(f"must hold numbers or strings, but has the type {kind}")
        dtype = _NUMBERS[GGUFValueType(kind)]
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def value(self) -> Any:
        if (kind := self.integer(4)) == GGUFValueType.ARRAY:
            return self.values(self.integer(4), self.count("values"))
        return self.values(kind, 1)[0]

    def tensor(self) -> TensorInfo:
        if (dims := self.integer(4)) > _MAX_DIMS:
            raise self.error(f"claims {dims:,} dims, but there can be at most {_MAX_DIMS}")
        shape = struct.unpack(f"<{dims}Q", self.take(8 * dims))[::-1]
        return TensorInfo(shape, self.integer(4), self.integer(8))

    def name(self, kind: str, earlier: dict[str, Any]) -> str:
        self.subject = f"the name of {kind} {len(earlier)}"
        name = self.string()
        self.subject = f"the {kind} {name[:200]!r}"
        if name in earlier:
            raise self.error("is there twice")
        return name


def _check_version(file: File, version: int) -> None:
    if version and version % 2**16 == 0:
        raise file.error("is big-endian, which is not supported; convert it with `gguf-convert-endian`")
    if version not in (2, 3):
        raise file.error(f"must have GGUF version 2 or 3, but has {version}; get a current conversion")


def read_header(file: File) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    """The metadata, and where each tensor is."""
    file.check_downloaded()
    metadata: dict[str, Any] = {}
    tensors: dict[str, TensorInfo] = {}
    with open(file.path, "rb") as stream:
        if (magic := stream.read(4)) != b"GGUF":
            raise file.error(
                f"is not a GGUF file, since it starts with {magic!r}; give a model's folder, a .safetensors "
                "file in it, or a whole .gguf file"
            )
        parser = _Parser(file, stream)
        _check_version(file, parser.integer(4))
        tensor_count, key_count = parser.count("tensors"), parser.count("keys")
        for _ in range(key_count):
            key = parser.name("key", metadata)
            metadata[key] = parser.value()
        for _ in range(tensor_count):
            name = parser.name("tensor", tensors)
            tensors[name] = parser.tensor()
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise file.error(f"general.alignment must be a power of two, but is {alignment!r}; {DOWNLOAD_AGAIN}")
    start = parser.position + -parser.position % alignment
    return metadata, {name: x._replace(offset=start + x.offset) for name, x in tensors.items()}
