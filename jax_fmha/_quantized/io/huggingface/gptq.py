"""GPTQ: int32 words of consecutive inputs' codes, and of consecutive outputs' zero points."""

import dataclasses
import functools
import warnings
from typing import NamedTuple

import numpy as np

from jax_fmha._quantized.checks import FLOAT_DTYPES
from jax_fmha._quantized.io import repack
from jax_fmha._quantized.io.huggingface.layer import Layer, Method, needs_zero_points
from jax_fmha._quantized.io.huggingface.settings import Settings
from jax_fmha._quantized.io.tensor import Reader, Tensor
from jax_fmha._quantized.layout import Layout
from jax_fmha._quantized.weight import QuantizedWeight

MARKS = (".qweight", ".qzeros", ".g_idx")


class _Scheme(NamedTuple):
    bits: int
    group_size: int | None
    symmetric: bool
    act_order: bool  # Whether it scatters the groups, which `static_groups` prevents.
    less_one: bool  # The first format stores each zero point less one.
    borrows: bool  # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next.


def _zero_points(words: np.ndarray, scheme: _Scheme) -> np.ndarray:
    top = 2**scheme.bits - 1
    if scheme.less_one and scheme.borrows:
        return repack.fields(words.view(np.uint32) + np.uint32((2**32 - 1) // top), scheme.bits)
    return (repack.fields(words, scheme.bits) + np.uint8(scheme.less_one)) & top


def _read_zero_points(qzeros: Tensor, scheme: _Scheme, outputs: int) -> np.ndarray:
    """Warns if they depend on a writer that the config does not name."""
    words = qzeros.read()
    values, borrowed = (_zero_points(words, x)[:, :outputs] for x in (scheme, scheme._replace(borrows=True)))
    if count := np.count_nonzero(values != borrowed):
        doubt = qzeros.error(
            f"has zero points of 0, which can spoil their neighbours, so {count:,} of {values.size:,} may "
            'be wrong. If GPTQModel wrote it, add "meta": {"quantizer": ["gptqmodel"]} to the quantization '
            "config; otherwise get the model as gptq_v2, or symmetric"
        )
        warnings.warn(str(doubt), stacklevel=4)
    return values


def _clear_scales_of_zeros(arrays: repack.Arrays, zero_points: np.ndarray, layout: Layout) -> None:
    """GPTQ gives a group of zeros, such as padding, the range -1 to 1. An int8 MMA would round the output's
    other weights to steps of that range."""
    if layout.blocks == 1 or layout.block_size % 2:
        return
    rows = layout.block_size * layout.bits // 8
    for block, zeros in enumerate(zero_points * np.uint8(255 // (2**layout.bits - 1))):
        codes = arrays["codes"][block * rows : (block + 1) * rows, : layout.outputs]
        (likely,) = (codes[:4] == zeros).all(0).nonzero()
        arrays["scales"][block, likely[(codes[:, likely] == zeros[likely]).all(0)]] = 0


def _open(scheme: _Scheme, layer: Layer) -> Reader:
    bits, per_word = scheme.bits, 32 // scheme.bits
    qweight = layer.matrix(".qweight", ["int32"])
    inputs, outputs = qweight.shape[0] * per_word, qweight.shape[1]
    layout = Layout.blocked(inputs, outputs, bits, scheme.group_size)
    why = f"qweight {qweight.shape} with bits {bits} and group_size {scheme.group_size or -1}"
    scales = layer.part(".scales", FLOAT_DTYPES, (layout.blocks, outputs), why)
    qzeros = layer.part(".qzeros", ["int32"], (layout.blocks, -(-outputs // per_word)), why)
    has_groups = ".g_idx" in layer.parts or (scheme.act_order and layout.blocks > 1)
    g_idx = layer.part(".g_idx", ["int32", "int64"], (inputs,), why) if has_groups else None
    if scheme.symmetric:
        first, middle = _zero_points(qzeros.rows(0, 1).read(), scheme)[:, :outputs], 2 ** (bits - 1)
        if (first == (wrong := middle + 1 if scheme.less_one else middle - 1)).all():
            raise qzeros.error(
                f"gives zero points of {wrong}, but a symmetric layer's are {middle}; set checkpoint_format "
                f"to {'gptq_v2' if scheme.less_one else 'gptq'!r} in {layer.settings.path}"
            )

    def convert(words: np.ndarray) -> np.ndarray:
        return repack.high_first(words.reshape(-1, outputs, 4).swapaxes(1, 2).reshape(-1, outputs), bits)

    def read() -> QuantizedWeight:
        arrays = {"codes": repack.by_inputs(qweight, layout, convert)}
        arrays["scales"] = repack.padded(scales.read(), layout)
        zero_points = _read_zero_points(qzeros, scheme, outputs)
        if needs_zero_points(zero_points, bits, scheme.symmetric):
            arrays["zero_points"] = repack.padded(zero_points, layout)
        # Without act-order, some writers leave it as zeros.
        if g_idx and (scheme.act_order or g_idx.read().any()):
            repack.sort_by_group(arrays, g_idx, layout)
        if scheme.act_order:
            repack.keep_order(arrays, layout)
        _clear_scales_of_zeros(arrays, zero_points, layout)
        return repack.on_device(layout, f"int{bits}", arrays)

    return read


def _scheme(settings: Settings) -> _Scheme:
    settings.choice("is_marlin_format", [False], False)
    keys = [key for key in ("checkpoint_format", "format") if settings.get(key)]  # Writers differ.
    versions = {settings.choice(key, ["gptq", "gptq_v2"]) for key in keys}
    if len(versions) > 1:
        raise settings.error("format", "the same as checkpoint_format")
    return _Scheme(
        settings.choice("bits", [4, 8]),
        settings.group_size(default=-1),
        settings.flag("sym", True),
        settings.flag("desc_act", False) and not settings.flag("static_groups", False),
        less_one="gptq_v2" not in versions,
        borrows="gptqmodel" in str(settings.section("meta").get("quantizer")).lower(),
    )


def _merged(schemes: list[_Scheme]) -> list[_Scheme]:
    """Shapes tell only the bits and the group size, so schemes that share those become their most general."""
    merged: dict[tuple[int, int | None], _Scheme] = {}
    for x in schemes:
        first = merged.get(key := (x.bits, x.group_size), x)
        merged[key] = first._replace(
            symmetric=first.symmetric and x.symmetric, act_order=first.act_order or x.act_order
        )
    return list(merged.values())


def method(settings: Settings) -> Method:
    # `dynamic` changes some layers' settings. Their shapes tell which, so its patterns are not needed.
    overrides = [
        dataclasses.replace(x, fields=settings.fields | x.fields) for x in settings.sections("dynamic")
    ]
    schemes = _merged([_scheme(x) for x in (settings, *overrides)])
    settings.check_distinct("dynamic", (scheme.group_size for scheme in schemes))
    return Method(MARKS, (".scales",), [functools.partial(_open, scheme) for scheme in schemes])
