"""`load_checkpoint`, and the lazy mapping that it returns."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jax import Array

from jax_fmha._quantized.io.huggingface.model import open_model
from jax_fmha._quantized.io.tensor import Reader
from jax_fmha._quantized.weight import QuantizedWeight


class Checkpoint(Mapping[str, QuantizedWeight | Array]):
    """A model's tensors by name, as `load_checkpoint` gives them.

    It is a read-only mapping. Each look-up reads its entry from the files, and nothing is kept.

    Attributes:
        config: the folder's `config.json`, or a GGUF file's metadata, as plain Python values.
    """

    def __init__(self, path: Path, config: dict[str, Any], readers: dict[str, Reader]) -> None:
        self.config = config
        self._path, self._readers = path, readers

    def __getitem__(self, name: str) -> QuantizedWeight | Array:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self)} entries at {self._path}>"


def load_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a Hugging Face or GGUF checkpoint, quantized or not.

    It checks the files' headers against each other and against the config, and reads a tensor only when it is
    asked for. A quantized layer `NAME` becomes one `QuantizedWeight`, `NAME.weight`, of shape
    `[..., in, out]`, with its codes unchanged. GGUF tensors keep their names. Other tensors come as they are
    stored, so a float layer's weight is usually `[out, in]`.

    Args:
        path: a folder as Hugging Face stores a model, one `.safetensors` file in such a folder, or a GGUF
            file. The folder may hold GPTQ, AWQ, compressed-tensors, FP8, MXFP4 or bitsandbytes layers.

    Returns:
        A mapping that reads an entry onto the default device when it is asked for. Its `config` holds the
            model's metadata.

    Raises:
        FileNotFoundError: if the path, the config or a shard is missing.
        ValueError: for a file that is cut or damaged, a format that is not supported, or a config that
            disagrees with its tensors.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path must be a str or a path, but got {type(path).__name__}; give a model's folder or GGUF file"
        )
    # Links are not followed: in the hub's cache, only the link has the file's name and its neighbours.
    path = Path(path).expanduser().absolute()
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist; give a model's folder or GGUF file. To get one from the hub, use "
            "huggingface_hub.snapshot_download"
        )
    if path.is_dir() or path.suffix == ".safetensors":
        return Checkpoint(path, *open_model(path))
    from jax_fmha._quantized.io.gguf.model import open_gguf  # The gguf package is slow to import.

    return Checkpoint(path, *open_gguf(path))
