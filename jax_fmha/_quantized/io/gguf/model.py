"""Opens a GGUF file, or all the shards of a split one."""

import functools
import itertools
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from jax_fmha._quantized.io.gguf.blocks import BLOCK_TYPES
from jax_fmha._quantized.io.gguf.header import TensorInfo, read_header
from jax_fmha._quantized.io.gguf.weights import read_weight
from jax_fmha._quantized.io.tensor import DOWNLOAD_AGAIN, File, Reader, Tensor
from jax_fmha._quantized.layout import Layout

_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}
_DTYPES = {"BF16": "bfloat16"} | {f"F{n}": f"float{n}" for n in (16, 32, 64)}
_DTYPES |= {f"I{n}": f"int{n}" for n in (8, 16, 32, 64)}


def _open_tensor(file: File, name: str, info: TensorInfo) -> tuple[Tensor, Reader]:
    type_name = _TYPE_NAMES.get(info.type, f"number {info.type}")
    if type_name in _DTYPES:
        tensor = Tensor(file, name, jnp.dtype(_DTYPES[type_name]), info.shape, info.offset)
        return tensor, tensor.load
    if type_name not in BLOCK_TYPES:
        raise file.error(
            f"{name} has the GGUF type {type_name}, which is not supported; get a file with only "
            f"{', '.join(BLOCK_TYPES)} and floats, such as a Q4_K_M or a Q8_0"
        )
    kind, (values, block_bytes) = BLOCK_TYPES[type_name], GGML_QUANT_SIZES[GGMLQuantizationType(info.type)]
    if len(info.shape) < 2 or 0 in info.shape or info.shape[-1] % values:
        raise file.error(
            f"{name} must be a matrix whose rows are whole {type_name} blocks of {values}, but has shape "
            f"{info.shape}; {DOWNLOAD_AGAIN}"
        )
    *stack, outputs, inputs = info.shape
    shape = (*stack, outputs, inputs // values, block_bytes)
    layout = Layout.blocked(inputs, outputs, kind.bits, kind.block_size)
    tensor = Tensor(file, name, np.dtype(np.uint8), shape, info.offset)
    return tensor, functools.partial(read_weight, tensor, layout, kind)


def _open_file(path: Path) -> tuple[dict[str, Any], dict[str, Reader]]:
    file = File.at(path)
    metadata, infos = read_header(file)
    opened = [_open_tensor(file, name, info) for name, info in infos.items()]
    in_order = sorted((tensor for tensor, _ in opened), key=lambda x: (x.offset, x.nbytes))
    for tensor, following in itertools.pairwise(in_order):
        if tensor.offset + tensor.nbytes > following.offset:
            raise tensor.error(f"has a type and shape that run into {following.name}; {DOWNLOAD_AGAIN}")
    return metadata, {tensor.name: reader for tensor, reader in opened}


def _open_shards(path: Path, count: Any) -> tuple[dict[str, Any], dict[str, Reader]]:
    named = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)
    if not named or int(named[2]) != count or not count:
        raise ValueError(
            f"{path}: is one of {count} shards, but its name does not lead to the others; name them as "
            "llama.cpp does, as in NAME-00001-of-00003.gguf"
        )
    config: dict[str, Any] = {}
    readers: dict[str, Reader] = {}
    for i in range(count):
        shard = path.with_name(f"{named[1]}-{i + 1:05}-of-{count:05}.gguf")
        if not shard.exists():
            raise FileNotFoundError(f"{shard}: shard {i + 1} of {count} is missing; download it too")
        metadata, own = _open_file(shard)
        if twice := own.keys() & readers.keys():
            raise ValueError(f"{shard}: {min(twice)} is in an earlier shard too; download the shards again")
        config = config or metadata  # Only the first has the model's.
        readers |= own
    if (claimed := config.get("split.tensors.count", len(readers))) != len(readers):
        raise ValueError(
            f"{path}: its shards must have {claimed} tensors, but have {len(readers)}; download them again"
        )
    return config, readers


def open_gguf(path: Path) -> tuple[dict[str, Any], dict[str, Reader]]:
    """The metadata, and a reader for each tensor."""
    metadata, readers = _open_file(path)
    count = metadata.get("split.count", 1)
    return (metadata, readers) if count in (0, 1) else _open_shards(path, count)
