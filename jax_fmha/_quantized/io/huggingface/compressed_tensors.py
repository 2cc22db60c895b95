"""compressed-tensors, as llm-compressor writes it: integers, packed or not, FP8, NVFP4 and MXFP4."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_fmha._quantized.checks import FLOAT_DTYPES
from jax_fmha._quantized.io import repack
from jax_fmha._quantized.io.huggingface.floats import open_floats, open_fp8
from jax_fmha._quantized.io.huggingface.layer import (
    ACTIVATION_PARTS,
    PER_CHANNEL,
    PER_TENSOR,
    Layer,
    Method,
    Tile,
    needs_zero_points,
    spread,
)
from jax_fmha._quantized.io.huggingface.settings import Settings
from jax_fmha._quantized.io.tensor import DOWNLOAD_AGAIN, Reader, Tensor
from jax_fmha._quantized.layout import Layout
from jax_fmha._quantized.weight import QuantizedWeight

MARKS = (".weight_packed", ".weight_scale")
_OTHERS = (".weight", ".weight_shape", ".weight_zero_point", ".weight_g_idx", ".weight_global_scale")
_FORMATS = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack")),
    "mixed-precision",
)


class _Scheme(NamedTuple):
    format: str  # Ours.
    bits: int
    tile: Tile
    symmetric: bool
    act_order: bool


def _unsigned(tensor: Tensor, values: np.ndarray, bits: int) -> np.ndarray:
    codes = values.view(np.uint8) + 2 ** (bits - 1)
    if bits == 4 and codes.max() > 15:
        raise tensor.error("has values outside -8 to 7, but the config gives it 4 bits; check its num_bits")
    return codes


def _packed_codes(layer: Layer, bits: int) -> tuple[Tensor, tuple[int, ...]]:
    """The words, and the weight's shape."""
    words = layer.matrix(".weight_packed", ["int32"], stacked=True)
    sizes = layer.part(
        ".weight_shape", ["int64", "int32"], (len(words.shape),), f"weight_packed {words.shape}"
    )
    *rows, inputs = sizes.read().tolist()
    why = f"weight_shape {(*rows, inputs)} with num_bits {bits}"
    return layer.part(".weight_packed", ["int32"], (*rows, -(-inputs * bits // 32)), why), (*rows, inputs)


def _open_zero_points(scheme: _Scheme, layer: Layer, scales: Tensor) -> Callable[[], np.ndarray]:
    """Reads them unsigned, in the scales' shape. They are int8, or words of consecutive outputs."""
    part, bits, why = ".weight_zero_point", scheme.bits, f"weight_scale {scales.shape}"
    if layer.part(part, ["int8", "int32"]).dtype == np.int8:
        signed = layer.part(part, ["int8"], scales.shape, why)
        return lambda: _unsigned(signed, signed.read(), bits)
    *stack, rows, blocks = scales.shape
    words = layer.part(part, ["int32"], (*stack, -(-rows * bits // 32), blocks), why)
    return lambda: repack.fields(words.read().swapaxes(-1, -2), bits)[..., :rows].swapaxes(-1, -2)


def _open_integers(scheme: _Scheme, layer: Layer) -> Reader:
    bits, tile, is_packed = scheme.bits, scheme.tile, ".weight_packed" in layer.parts
    if is_packed:
        codes, shape = _packed_codes(layer, bits)
    else:
        codes = layer.matrix(".weight", ["int8"], stacked=True)
        shape = codes.shape
    layout = Layout.blocked(shape[-1], shape[-2], bits, tile[1])
    scales = layer.tiles(".weight_scale", FLOAT_DTYPES, shape, tile)
    has_zero_points = ".weight_zero_point" in layer.parts or not scheme.symmetric
    read_zero_points = _open_zero_points(scheme, layer, scales) if has_zero_points else None
    g_idx = None
    if ".weight_g_idx" in layer.parts or scheme.act_order:
        g_idx = layer.part(".weight_g_idx", ["int32", "int64"], shape[-1:], f"a weight {shape}")
        if len(shape) > 2:
            raise g_idx.error("orders a stack of weights, which is not supported; get one without act-order")

    def convert(x: np.ndarray) -> repack.Arrays:
        if is_packed:
            return {"codes": repack.high_first(x[: layout.rows], bits)}
        x = _unsigned(codes, x, bits)
        return {"codes": repack.packed(x) if bits == 4 else x}

    def read() -> QuantizedWeight:
        arrays = repack.by_outputs(codes, shape[:-2], layout, convert)
        arrays["scales"] = spread(scales.read(), tile, layout)
        if read_zero_points and needs_zero_points(zero_points := read_zero_points(), bits, scheme.symmetric):
            arrays["zero_points"] = spread(zero_points, tile, layout)
        if g_idx and (g_idx.read() != -1).any():  # It is all -1 if it was never set.
            repack.sort_by_group(arrays, g_idx, layout)
        if scheme.act_order:
            repack.keep_order(arrays, layout)
        return repack.on_device(layout, scheme.format, arrays)

    return read


def _open(scheme: _Scheme, layer: Layer) -> Reader:
    # The library would apply these, so they must not be passed over.
    for part, format in ((".weight_global_scale", "nvfp4"), (".weight_g_idx", "int")):
        if part in layer.parts and not scheme.format.startswith(format):
            raise layer.disagreement(layer.parts[part], f"has no meaning for {scheme.format} weights")
    if ".weight_packed" in layer.parts and ".weight" in layer.parts:
        raise layer.parts[".weight"].error(f"is there beside weight_packed; {DOWNLOAD_AGAIN}")
    if scheme.format == "fp8":
        return open_fp8(scheme.tile, layer)
    if scheme.format in ("nvfp4", "mxfp4"):
        codes = layer.matrix(".weight_packed", ["uint8"], stacked=True)
        return open_floats(layer, scheme.format, codes, ".weight_scale", scheme.tile)
    return _open_integers(scheme, layer)


def _tile(weights: Settings) -> Tile:
    # The library infers a strategy that is not given from the group size.
    usual = "tensor" if weights.get("group_size") is None else "group"
    strategy = weights.choice("strategy", ["tensor", "channel", "group", "tensor_group", "block"], usual)
    if strategy == "block":
        return weights.block_shape("block_structure")
    return {"tensor": PER_TENSOR, "channel": PER_CHANNEL}.get(strategy) or (1, weights.group_size())


def _scheme(weights: Settings) -> _Scheme:
    bits, tile = weights.choice("num_bits", [4, 8], 8), _tile(weights)
    weights.choice("dynamic", [False], False)
    if weights.choice("type", ["int", "float"], "int") == "int":
        order = weights.choice("actorder", [False, "weight", "static", True, "group", "dynamic"], False)
        symmetric = weights.flag("symmetric", True)
        return _Scheme(f"int{bits}", bits, tile, symmetric, order in (True, "group", "dynamic"))
    weights.choice("symmetric", [True], True)
    if bits == 8:
        return _Scheme("fp8", bits, tile, symmetric=True, act_order=False)
    size = weights.choice("group_size", [16, 32])
    return _Scheme("nvfp4" if size == 16 else "mxfp4", bits, (1, size), symmetric=True, act_order=False)


def method(settings: Settings) -> Method:
    # Transforms rotate the weights, and need the same rotation of the activations.
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.get(key):
            raise settings.error(key, "empty")
    settings.section("sparsity_config").choice("format", ["dense"], "dense")
    # A config may quantize only the activations or the KV cache.
    groups = [group for group in settings.sections("config_groups") if group.get("weights")]
    for section in [settings, *groups] if groups else []:
        section.choice("format", _FORMATS, _FORMATS[0])
    # A layer's tensors tell its group, so the patterns of `targets` and `ignore` are not needed. Only codes
    # that are not packed fit either width, and 8 bits hold both. A group that needs more parts goes first.
    schemes = list(dict.fromkeys(_scheme(x.section("weights")) for x in groups))
    schemes.sort(key=lambda x: (-x.bits, x.symmetric, not x.act_order))
    for axis in (0, 1):
        settings.check_distinct("config_groups", (scheme.tile[axis] for scheme in schemes))
    return Method(MARKS, (*_OTHERS, *ACTIVATION_PARTS), [functools.partial(_open, x) for x in schemes])
