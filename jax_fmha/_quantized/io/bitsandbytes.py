"""Imports the weight of a bitsandbytes layer from its state dict."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fmha._quantized import checks
from jax_fmha._quantized.io import flat_blocks
from jax_fmha._quantized.io.entries import Record, check_mapping, entry, join
from jax_fmha._quantized.weight import QuantizedWeight


def _read(state_dict: Mapping[str, Any], key: str, size: int | None = None, dtype: Any = None) -> np.ndarray:
    x = entry(state_dict, key)
    # PyTorch does not convert bfloat16 to NumPy.
    x = np.asarray(jnp.from_dlpack(x) if str(getattr(x, "dtype", "")) == "torch.bfloat16" else x)
    if dtype is not None and x.dtype != dtype:
        raise TypeError(
            f"{key} must be {np.dtype(dtype)}, but got {x.dtype}; load the file again, and do not cast its "
            "arrays"
        )
    if size is not None and x.size != size:
        raise ValueError(
            f"{key} must have {size} values, but got {x.size}; give the whole layer as it was saved, not a "
            "shard of it"
        )
    return x


def flat_scales(state_dict: Mapping[str, Any], key: str, state: Record) -> np.ndarray:
    """Those that are themselves quantized are decoded in bitsandbytes' order of operations."""
    if "nested_blocksize" not in state:
        return _read(state_dict, f"{key}.absmax")
    codes = _read(state_dict, f"{key}.absmax", dtype=np.uint8).ravel()
    size = checks.integer(f"nested_blocksize in {state.key}", state["nested_blocksize"], least=1)
    table = _read(state_dict, f"{key}.nested_quant_map", size=256).astype(np.float32).ravel()
    scales = _read(state_dict, f"{key}.nested_absmax", size=-(-codes.size // size)).astype(np.float32).ravel()
    return table[codes] * np.repeat(scales, min(size, codes.size))[: codes.size] + np.float32(
        state["nested_offset"]
    )


def _from_4bit(state_dict: Mapping[str, Any], key: str, format: str) -> QuantizedWeight:
    state = Record(state_dict, f"{key}.quant_state.bitsandbytes__{format}")
    scales = flat_scales(state_dict, key, state)
    table = checks.table(f"{key}.quant_map", _read(state_dict, f"{key}.quant_map", size=16))
    packed = _read(state_dict, key).ravel().view(np.uint8)  # `quant_storage` only relabels the bytes.
    stored_codes, stored_scales, layout = flat_blocks.rearrange(
        packed, scales, 4, state["shape"], state["blocksize"], names=(key, f"{key}.absmax")
    )
    dtype = checks.float_dtype(f"dtype in {state.key}", state.get("dtype", "float32"))
    return QuantizedWeight(stored_codes, stored_scales, None, table, layout, format, dtype)


def _from_8bit(state_dict: Mapping[str, Any], prefix: str) -> QuantizedWeight:
    key, scales_key, order_key = (join(prefix, name) for name in ("weight", "SCB", "weight_format"))
    if (order := np.asarray(state_dict.get(order_key, 0)).ravel().tolist()) not in ([0], ["row"]):
        raise ValueError(
            f"{order_key} must be 0, for row-major codes, but got {order}, a GPU's tiled order; save the "
            "model again with a current bitsandbytes"
        )
    codes = _read(state_dict, key, dtype=np.int8)
    if codes.ndim != 2:
        raise ValueError(
            f"{key} must have shape [out, in], but got {codes.shape}; give the layer as it was saved"
        )
    scales = _read(state_dict, scales_key, size=len(codes)).astype(np.float32) / np.float32(127)
    stored_codes, stored_scales, layout = flat_blocks.rearrange(
        codes.view(np.uint8) ^ 128, scales, 8, codes.shape, codes.shape[1], names=(key, scales_key)
    )
    return QuantizedWeight(stored_codes, stored_scales, None, None, layout, "int8", np.dtype(np.float32))


def from_bitsandbytes(state_dict: Mapping[str, Any], prefix: str = "") -> QuantizedWeight:
    """Imports the weight of a bitsandbytes `Linear4bit` or `Linear8bitLt`.

    Args:
        state_dict: names to arrays, as from `safetensors.numpy.load_file`, or to PyTorch's CPU tensors.
        prefix: the layer's name, with or without its final dot.

    Returns:
        The weight as `[in, out]`, with its codes unchanged.

    Raises:
        TypeError: for an entry of the wrong dtype.
        ValueError: if the layer is missing or is not one of these two, or its entries disagree.
    """
    check_mapping(state_dict)
    if not isinstance(prefix, str):
        raise TypeError(
            f"prefix must be a str, but got {prefix!r}; give the layer's name, such as "
            '"model.layers.0.mlp.up_proj"'
        )
    prefix = prefix.removesuffix(".")
    key = join(prefix, "weight")
    for format in ("nf4", "fp4"):
        if f"{key}.quant_state.bitsandbytes__{format}" in state_dict:
            return _from_4bit(state_dict, key, format)
    if join(prefix, "SCB") in state_dict:
        return _from_8bit(state_dict, prefix)
    entry(state_dict, key)  # A wrong prefix is the likeliest cause, and this error suggests the right one.
    raise ValueError(
        f"state_dict must have '{key}.quant_state.bitsandbytes__nf4' (or __fp4) for a Linear4bit, or "
        f"{join(prefix, 'SCB')!r} for a Linear8bitLt, but has neither; this layer is in floats, or in "
        "another format, which load_checkpoint may read"
    )
