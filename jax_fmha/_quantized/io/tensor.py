"""A tensor that lies in a file, and is read when it is needed."""

import dataclasses
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jax_fmha._quantized.weight import QuantizedWeight

# Reads one entry of a checkpoint onto the default device.
Reader = Callable[[], QuantizedWeight | Array]
DOWNLOAD_AGAIN = "the file is cut or damaged, so download it again"


class File(NamedTuple):
    """A file as it was when its header was read."""

    path: Path
    size: int
    modified: int

    @classmethod
    def at(cls, path: Path) -> "File":
        status = os.stat(path)
        return cls(path, status.st_size, status.st_mtime_ns)

    def error(self, text: str) -> ValueError:
        return ValueError(f"{self.path}: {text}")

    def check_downloaded(self) -> None:
        with open(self.path, "rb") as stream:
            if stream.read(23) == b"version https://git-lfs":
                raise self.error("is only a Git LFS pointer; run `git lfs pull` to download the file")


@dataclasses.dataclass(frozen=True)
class Tensor:
    file: File
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    def __post_init__(self) -> None:
        if (end := self.offset + self.nbytes) > self.file.size:
            raise self.error(f"ends at byte {end:,}, but the file has {self.file.size:,}; {DOWNLOAD_AGAIN}")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def error(self, text: str) -> ValueError:
        return self.file.error(f"{self.name} {text}")

    def reshape(self, *shape: int) -> "Tensor":
        return dataclasses.replace(self, shape=shape)

    def as_rows(self, count: int) -> "Tensor":
        """Its bytes, as so many rows."""
        return dataclasses.replace(self, dtype=np.dtype(np.uint8), shape=(count, self.nbytes // count))

    def rows(self, start: int, stop: int) -> "Tensor":
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return dataclasses.replace(self, shape=(stop - start, *self.shape[1:]), offset=offset)

    def read(self) -> np.ndarray:
        # Not mapped: mapped pages stay in the process's memory, and a file that shrinks kills it.
        data = np.empty(self.nbytes, np.uint8)
        with open(self.file.path, "rb") as stream:
            stream.seek(self.offset)
            stream.readinto(data.data)
        if File.at(self.file.path) != self.file:
            raise self.error("cannot be read, since the file has changed; call load_checkpoint again")
        return data.view(self.dtype).reshape(self.shape)

    def load(self) -> Array:
        """On the default device, unless JAX would narrow its 64 bits."""
        x = self.read()
        if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
            return x  # type: ignore[return-value]
        return jax.block_until_ready(jax.device_put(x))
