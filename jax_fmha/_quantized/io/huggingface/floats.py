"""FP8 and FP4 codes, which lie as `[..., out, in]`: the methods `fp8` and `mxfp4`."""

import functools

import jax.numpy as jnp
import numpy as np

from jax_fmha._quantized.checks import FLOAT_DTYPES
from jax_fmha._quantized.formats.named import FORMATS
from jax_fmha._quantized.io import repack
from jax_fmha._quantized.io.huggingface.layer import (
    ACTIVATION_PARTS,
    PER_CHANNEL,
    PER_TENSOR,
    Layer,
    Method,
    Tile,
    spread,
)
from jax_fmha._quantized.io.huggingface.settings import Settings
from jax_fmha._quantized.io.tensor import Reader, Tensor
from jax_fmha._quantized.layout import Layout
from jax_fmha._quantized.weight import QuantizedWeight

FP8_MARKS, MXFP4_PARTS = (".weight_scale_inv", ".weight_scale"), ("_blocks", "_scales")
_E8M0 = "float8_e8m0fnu"
_SCALE_DTYPES = {"fp8": (*FLOAT_DTYPES, _E8M0), "mxfp4": ("uint8", _E8M0), "nvfp4": ("float8_e4m3fn",)}


def open_floats(layer: Layer, format: str, codes: Tensor, scales_part: str, tile: Tile) -> Reader:
    bits = FORMATS[format].bits
    stack, outputs, inputs = codes.shape[:-2], codes.shape[-2], codes.shape[-1] * 8 // bits
    layout, shape = Layout.blocked(inputs, outputs, bits, tile[1]), (*stack, outputs, inputs)
    scales = layer.tiles(scales_part, _SCALE_DTYPES[format], shape, tile)
    divisor = (
        layer.tiles(".weight_global_scale", ["float32"], shape, PER_TENSOR) if format == "nvfp4" else None
    )

    def read() -> QuantizedWeight:
        arrays = repack.by_outputs(codes, stack, layout, lambda x: {"codes": repack.high_first(x, bits)})
        values = scales.read()
        if format != "fp8":
            values = values.view(np.uint8)
        elif values.dtype.name == _E8M0:
            values = values.astype(jnp.bfloat16)
        arrays["scales"] = spread(values, tile, layout)
        if divisor:
            arrays["output_scales"] = spread(1 / divisor.read(), PER_TENSOR, layout)
        return repack.on_device(layout, format, arrays)

    return read


def open_fp8(tile: Tile, layer: Layer) -> Reader:
    # Despite its name, `weight_scale_inv` multiplies the codes too.
    part = ".weight_scale_inv" if ".weight_scale_inv" in layer.parts else ".weight_scale"
    return open_floats(layer, "fp8", layer.matrix(".weight", ["float8_e4m3fn"], stacked=True), part, tile)


def fp8_method(settings: Settings) -> Method:
    key = "weight_block_size"
    tiles: list[Tile] = [settings.block_shape(key)] if settings.get(key) else [PER_TENSOR, PER_CHANNEL]
    return Method(FP8_MARKS, (".weight", *ACTIVATION_PARTS), [functools.partial(open_fp8, x) for x in tiles])


def _open_gpt_oss(layer: Layer) -> Reader:
    blocks = layer.matrix("_blocks", ["uint8"], stacked=True)
    if len(blocks.shape) < 3 or blocks.shape[-1] != 16:
        raise layer.disagreement(blocks, f"must have shape [..., out, in / 32, 16], but has {blocks.shape}")
    codes = blocks.reshape(*blocks.shape[:-2], blocks.shape[-2] * 16)
    return open_floats(layer, "mxfp4", codes, "_scales", (1, 32))


def mxfp4_method(settings: Settings) -> Method:
    return Method(("_blocks",), ("_scales",), [_open_gpt_oss], entry="")
