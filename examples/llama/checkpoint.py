"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import functools
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
from jax import Array
from jax.typing import DTypeLike

from examples.llama.config import Config
from examples.llama.model import Llama, Quantization

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "chat_template.jinja", _INDEX]
_STORED_DTYPES = ("BF16", "F16", "F32")


class Checkpoint:
    """It downloads the weights only in `load`, so a model that cannot run is refused before that."""

    def __init__(self, source: str = DEFAULT_MODEL) -> None:
        if Path(source).is_file():
            raise ValueError(f"the model must be a checkpoint's folder, but {source} is a file")
        self._hub_name = None if Path(source).is_dir() else source
        self.folder = self._download(_SMALL_FILES) if self._hub_name else Path(source)
        self.config = Config.from_json(self.read_json("config.json"))

    def _download(self, files: list[str]) -> Path:
        assert self._hub_name
        try:
            return Path(huggingface_hub.snapshot_download(self._hub_name, allow_patterns=files))
        except (OSError, ValueError) as error:
            raise ValueError(
                f"{self._hub_name} is no folder, and the hub did not give it: {error}"
            ) from error

    def read_json(self, name: str, optional: bool = False) -> dict[str, Any]:
        path = self.folder / name
        if optional and not path.exists():
            return {}
        try:
            entries = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON: {error}") from error
        if not isinstance(entries, dict):
            raise ValueError(f"{path} must hold a JSON object, but holds a {type(entries).__name__}")
        return entries

    @functools.cached_property
    def _shards(self) -> dict[str, str]:
        """Each tensor's shard file; empty if there is only one file. The first use downloads the weights."""
        shards = self.read_json(_INDEX, optional=True).get("weight_map", {})
        if self._hub_name:
            self.folder = self._download(sorted(set(shards.values())) or [_WEIGHTS])
        return shards

    def load(self, dtype: DTypeLike, quantization: Quantization | None = None, seed: int = 0) -> Llama:
        shards = self._shards

        def tensor(name: str, shape: tuple[int, ...]) -> Array:
            if shards and name not in shards:
                raise ValueError(f"{self.folder / _INDEX} has no tensor {name}")
            return _read_tensor(self.folder / shards.get(name, _WEIGHTS), name, shape).astype(dtype)

        return Llama(self.config, tensor, quantization, seed)


def _read_tensor(path: Path, name: str, shape: tuple[int, ...]) -> Array:
    try:
        with safetensors.safe_open(path, framework="flax") as file:
            stored = file.get_slice(name)
            if stored.get_dtype() not in _STORED_DTYPES or tuple(stored.get_shape()) != shape:
                raise ValueError(
                    f"{name} in {path} must be {' or '.join(_STORED_DTYPES)} {list(shape)} to fit "
                    f"config.json, but is {stored.get_dtype()} {stored.get_shape()}"
                )
            return file.get_tensor(name)
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot read {name} from {path}: {error}") from error
